//! The caches of one context share their watches.

use k8s_openapi::api::core::v1::{Secret, Service};
use kube_steady::{
    ErrorKind,
    children::Children,
    testing::{Fault, Faults},
    write::Barrier,
};
use serde_json::json;
use support::soon;

use super::*;

fn shared(barrier: &Barrier, cluster: &Cluster<'_>) -> CacheBuilder<ConfigMap> {
    Cache::builder(barrier).namespaces([&cluster.ns])
}

fn count(faults: &Faults, verb: &str) -> usize {
    faults
        .requests()
        .iter()
        .filter(|it| it.is(verb, "configmaps"))
        .count()
}

#[tokio::test]
async fn pieces_that_need_the_same_objects_share_one_list_and_one_watch() {
    let cluster = Cluster::shared().await;
    cluster.config_map("old", json!({})).await;
    let (faults, client) = cluster.faulty();
    let barrier = Barrier::new(client);
    let plain = shared(&barrier, &cluster).start();
    let renamed = shared(&barrier, &cluster)
        .name("other")
        .transform(|it| it.data = None)
        .start();
    let of_services = Children::<Service>::builder(&barrier, "test")
        .namespaces([&cluster.ns])
        .kind::<ConfigMap>()
        .start();
    let of_secrets = Children::<Secret>::builder(&barrier, "test")
        .namespaces([&cluster.ns])
        .kind::<ConfigMap>()
        .start();
    of_services.ready(LONG).await.unwrap();
    of_secrets.ready(LONG).await.unwrap();
    cluster.config_map("new", json!({"key": "value"})).await;
    holds(&plain, &["new", "old"]).await;
    holds(&renamed, &["new", "old"]).await;

    // The children have a selector of their own.
    assert_eq!((count(&faults, "list"), count(&faults, "watch")), (2, 2));
    let has_data = |cache: &Cache<ConfigMap>| {
        cache
            .get(&cluster.reference("new"))
            .unwrap()
            .unwrap()
            .data
            .is_some()
    };
    assert!(has_data(&plain) && !has_data(&renamed));
}

#[tokio::test]
async fn a_cache_that_comes_later_is_whole_and_outlives_the_first() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let barrier = Barrier::new(client);
    let first = synced(shared(&barrier, &cluster)).await;
    let mut changes = first.changes();
    let lag = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    cluster.config_map("before", json!({})).await;

    let second = synced(shared(&barrier, &cluster)).await;
    assert_eq!(names(second.list()), ["before"]);
    assert_eq!(drain(&mut changes), ["before"]);
    drop((lag, first));
    cluster.config_map("after", json!({})).await;
    holds(&second, &["after", "before"]).await;
    // One of these lists has a single object, and only shows that lists work.
    assert_eq!(count(&faults, "list"), 3);
}

#[tokio::test]
async fn the_barrier_covers_every_cache_of_a_shared_watch() {
    let cluster = Cluster::shared().await;
    let barrier = Barrier::new(cluster.client.clone());
    let writer = Cluster {
        client: barrier.client(),
        ..cluster.clone()
    };
    let mut caches = Vec::new();
    for round in 0..20 {
        caches.push(synced(shared(&barrier, &cluster)).await);
        caches.drain(..caches.len().saturating_sub(3));
        let name = format!("map-{round}");
        writer.config_map(&name, json!({})).await;
        barrier.caught_up().await.unwrap();
        assert!(
            caches
                .iter()
                .all(|it| it.get(&cluster.reference(&name)).unwrap().is_some())
        );
    }
}

#[tokio::test]
async fn a_panic_in_one_cache_leaves_the_other_running() {
    let cluster = Cluster::shared().await;
    let barrier = Barrier::new(cluster.client.clone());
    let sound = shared(&barrier, &cluster).start();
    let faulty =
        synced(shared(&barrier, &cluster).transform(|_| panic!("a bug of the user's"))).await;
    for name in ["a", "b"] {
        cluster.config_map(name, json!({})).await;
    }
    assert_eq!(failure(&faulty).await.kind(), ErrorKind::Stopped);
    holds(&sound, &["a", "b"]).await;
}

#[tokio::test]
async fn a_cache_that_joins_a_forbidden_watch_gets_its_own_manifest_and_heals_with_it() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let barrier = Barrier::new(client);
    let forbidden = faults.inject(Fault::Forbidden, |it| it.resource() == "configmaps");
    let cache = shared(&barrier, &cluster)
        .labels("kube-steady/children=test")
        .start();
    let mut verbs = failure(&cache).await.missing_access()[0].verbs().count();
    assert_eq!(verbs, 3);
    let children = Children::<Service>::builder(&barrier, "test")
        .namespaces([&cluster.ns])
        .kind::<ConfigMap>()
        .start();
    verbs = failure(&children).await.missing_access()[0].verbs().count();
    assert_eq!(verbs, 6);
    drop(forbidden);
    reaches(&cache, State::Ready).await;
    reaches(&children, State::Ready).await;
}

#[tokio::test]
async fn a_write_outside_the_selector_costs_no_list_unless_it_may_have_removed_a_label() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let barrier = Barrier::new(client);
    let writer = Cluster {
        client: barrier.client(),
        ..cluster.clone()
    };
    let cache = synced(shared(&barrier, &cluster).labels("app=web")).await;
    writer.config_map("other", json!({})).await;
    writer
        .patch::<ConfigMap>("other", json!({"data": {"key": "value"}}))
        .await;
    soon(barrier.caught_up()).await.unwrap();
    assert_eq!(count(&faults, "list"), 1);

    // The cache has yet to hear that the object got the label which we then remove.
    let _lag = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    for (lists, removal) in [(2, json!({"app": null})), (3, json!(null))] {
        cluster
            .patch::<ConfigMap>("other", json!({"metadata": {"labels": {"app": "web"}}}))
            .await;
        writer
            .patch::<ConfigMap>("other", json!({"metadata": {"labels": removal}}))
            .await;
        soon(barrier.caught_up()).await.unwrap();
        assert_eq!(
            (count(&faults, "list"), cache.list().unwrap().len()),
            (lists, 0)
        );
    }
}

#[tokio::test]
async fn a_cache_that_comes_later_and_cannot_list_leaves_the_first_one_working() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let barrier = Barrier::new(client);
    let first = synced(shared(&barrier, &cluster)).await;
    let outage = faults.inject(Fault::Status(500), |it| it.verb() == "list");
    let second = shared(&barrier, &cluster).start();
    support::eventually("the second cache has a cause", async || {
        second.readiness().cause().is_some()
    })
    .await;

    cluster.config_map("new", json!({})).await;
    holds(&first, &["new"]).await;
    assert!(first.readiness().cause().is_none());
    drop(outage);
    holds(&second, &["new"]).await;
}
