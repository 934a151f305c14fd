//! The driver on a real server. Most of its tests need none, and are in `tests/offline`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Resource, ResourceExt,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{Cache, Driver, Error, ReadinessGate, testing::Fault};
use serde_json::json;
use support::{
    Cluster,
    driving::{idle, never_again, next},
};

#[tokio::test]
async fn reconciles_objects_and_the_owners_that_gain_or_lose_a_child() {
    let cluster = Cluster::shared().await;
    let (a, b) = (
        cluster.config_map("a", json!({})).await,
        cluster.config_map("b", json!({})).await,
    );
    let maps = Cache::<ConfigMap>::builder(cluster.client.clone())
        .namespaces([&cluster.ns])
        .start();
    let secrets = Cache::<Secret>::builder(cluster.client.clone())
        .namespaces([&cluster.ns])
        .start();
    let mut outcomes = Driver::new(&maps)
        .owns(&secrets)
        .run(idle, never_again, Arc::new(()));
    assert_eq!(next(&mut outcomes, 2).await, ["a", "b"]);

    let owned_by =
        |owner: &ConfigMap| json!({"metadata": {"ownerReferences": [owner.owner_ref(&())]}});
    cluster.create::<Secret>("child", owned_by(&a)).await;
    assert_eq!(next(&mut outcomes, 1).await, ["a"]);
    cluster.patch::<Secret>("child", owned_by(&b)).await;
    assert_eq!(next(&mut outcomes, 2).await, ["a", "b"]);
    cluster.delete::<ConfigMap>("a").await;
    cluster.delete::<Secret>("child").await;
    assert_eq!(next(&mut outcomes, 1).await, ["b"]);
}

#[tokio::test]
async fn a_forbidden_namespace_is_loud_and_holds_up_no_other() {
    let (allowed, forbidden) = (Cluster::shared().await, Cluster::shared().await);
    allowed.config_map("a", json!({})).await;
    forbidden.config_map("b", json!({})).await;
    let account = allowed.account::<ConfigMap>(&["list", "watch"]).await;
    let maps = Cache::<ConfigMap>::builder(account.client().unwrap())
        .namespaces([&allowed.ns, &forbidden.ns])
        .start();
    let mut outcomes = Driver::new(&maps)
        .concurrency(1)
        .run(idle, never_again, Arc::new(()));
    assert_eq!(next(&mut outcomes, 2).await, ["a", "source forbidden"]);
    account.grant(maps.required_access()).await.unwrap();
    assert_eq!(next(&mut outcomes, 1).await, ["b"]);
}

#[tokio::test]
async fn a_forbidden_secondary_reaches_the_error_policy_and_healing_retries() {
    let cluster = Cluster::shared().await;
    cluster.config_map("a", json!({})).await;
    let account = cluster.account::<ConfigMap>(&["list", "watch"]).await;
    let maps = Cache::<ConfigMap>::builder(account.client().unwrap())
        .namespaces([&cluster.ns])
        .start();
    let secrets = Cache::<Secret>::builder(account.client().unwrap())
        .namespaces([&cluster.ns])
        .start();
    let reconcile = async |map: Arc<ConfigMap>, secrets: Arc<Cache<Secret>>| {
        secrets
            .list_in(&map.namespace().unwrap())
            .map(|_| Action::await_change())
    };
    let policies = Arc::new(AtomicUsize::new(0));
    let counted = policies.clone();
    let policy = move |_, _: &Error, _| (counted.fetch_add(1, SeqCst), Action::await_change()).1;
    let mut outcomes =
        Driver::new(&maps)
            .owns(&secrets)
            .run(reconcile, policy, Arc::new(secrets.clone()));
    assert_eq!(
        next(&mut outcomes, 2).await,
        ["a forbidden", "source forbidden"]
    );
    assert_eq!(policies.load(SeqCst), 1);
    account.grant(secrets.required_access()).await.unwrap();
    assert_eq!(next(&mut outcomes, 1).await, ["a"]);
}

#[tokio::test]
async fn owners_and_references_are_followed_on_a_real_server() {
    let cluster = Cluster::shared().await;
    let a = cluster.config_map("a", json!({})).await;
    let b = cluster.config_map("b", json!({})).await;
    let maps = Cache::<ConfigMap>::builder(cluster.client.clone());
    let maps = maps.namespaces([&cluster.ns]).start();
    let secrets = Cache::<Secret>::builder(cluster.client.clone());
    let secrets = secrets.namespaces([&cluster.ns]).start();
    let mut outcomes = Driver::new(&maps)
        .owns(&secrets)
        .references(&secrets, |map| [ObjectRef::new(&map.name_any())])
        .drive(idle, Arc::new(()));
    assert_eq!(next(&mut outcomes, 2).await, ["a", "b"]);

    let owned_by = |map: &ConfigMap| json!({"metadata": {"ownerReferences": [map.owner_ref(&())]}});
    cluster.create::<Secret>("child", owned_by(&a)).await;
    assert_eq!(next(&mut outcomes, 1).await, ["a"]);
    cluster.patch::<Secret>("child", owned_by(&b)).await;
    assert_eq!(next(&mut outcomes, 2).await, ["a", "b"]);
    cluster.create::<Secret>("a", json!({})).await;
    assert_eq!(next(&mut outcomes, 1).await, ["a"]);
    cluster.delete::<Secret>("child").await;
    assert_eq!(next(&mut outcomes, 1).await, ["b"]);
}

#[tokio::test]
async fn a_secondary_in_another_namespace_is_waited_for_and_another_tenants_is_not() {
    let (home, tenant, shared) = (
        Cluster::shared().await,
        Cluster::shared().await,
        Cluster::shared().await,
    );
    home.config_map("a", json!({})).await;
    let (faults, client) = home.faulty();
    let slow_in = |cluster: &Cluster<'_>| {
        let namespace = cluster.ns.clone();
        faults.inject(Fault::Pause, move |it| {
            it.is("list", "secrets") && it.namespace() == Some(&namespace)
        })
    };
    let _slow_tenant = slow_in(&tenant);
    let maps = Cache::<ConfigMap>::builder(client.clone())
        .namespaces([&home.ns, &tenant.ns])
        .start();
    maps.ready(support::LONG).await.unwrap();

    for scope in [vec![&shared.ns], vec![&home.ns, &tenant.ns, &shared.ns]] {
        let slow = slow_in(&shared);
        let secrets = Cache::<Secret>::builder(client.clone())
            .namespaces(scope)
            .start();
        let namespace = shared.ns.clone();
        let reconcile = move |_, secrets: Arc<Cache<Secret>>| {
            std::future::ready(secrets.list_in(&namespace).map(|_| Action::await_change()))
        };
        let driver = Driver::new(&maps).depends_on(secrets.clone());
        let mut outcomes = driver.run(reconcile, never_again, Arc::new(secrets.clone()));
        support::eventually("home has synced", async || {
            secrets.readiness_in(&home.ns).state().is_open()
        })
        .await;
        for _ in 0..10 {
            assert!(futures::poll!(outcomes.next()).is_pending());
        }
        drop(slow);
        assert_eq!(next(&mut outcomes, 1).await, ["a"]);
    }
}
