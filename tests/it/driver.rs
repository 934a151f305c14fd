use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{Stream, StreamExt, channel::mpsc};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Resource, ResourceExt,
    runtime::{
        controller::{Action, Config},
        reflector::ObjectRef,
    },
};
use kube_steady::{
    Cache, Driver, Error, ErrorKind,
    driver::{Failure, Outcome},
    gate::Readiness,
    testing::{MemoryCache, MemoryGate},
};
use serde_json::json;

use crate::support::{Cluster, soon};

async fn idle<T>(_: T, _: Arc<()>) -> Result<Action, Error> {
    Ok(Action::await_change())
}

fn never_again<T, C>(_: T, _: &Error, _: Arc<C>) -> Action {
    Action::await_change()
}

fn describe<Key>(outcome: Outcome<Key, Error>, name: impl Fn(Key) -> String) -> String {
    match outcome {
        Ok((key, _)) => name(key),
        Err(Failure::Reconcile(key, error)) => format!("{} {}", name(key), error.kind().as_str()),
        Err(Failure::Source(error)) => format!("source {}", error.kind().as_str()),
        Err(other) => panic!("{other}"),
    }
}

/// The next `count` outcomes, sorted.
async fn next(
    outcomes: &mut (impl Stream<Item = Outcome<ObjectRef<ConfigMap>, Error>> + Unpin),
    count: usize,
) -> Vec<String> {
    let mut next: Vec<String> =
        soon(outcomes.take(count).map(|it| describe(it, |key| key.name)).collect()).await;
    next.sort();
    next
}

/// In virtual time: everything that happens in the next hour.
async fn rest<Key: ToString>(
    outcomes: &mut (impl Stream<Item = Outcome<Key, Error>> + Unpin),
) -> Vec<String> {
    outcomes
        .take_until(tokio::time::sleep(Duration::from_secs(3600)))
        .map(|it| describe(it, |key| key.to_string()))
        .collect()
        .await
}

#[tokio::test]
async fn reconciles_objects_and_the_owners_that_gain_or_lose_a_child() {
    let cluster = Cluster::shared().await;
    let (a, b) = (cluster.config_map("a", json!({})).await, cluster.config_map("b", json!({})).await);
    let maps = Cache::<ConfigMap>::builder(cluster.client.clone()).namespaces([&cluster.ns]).start();
    let secrets = Cache::<Secret>::builder(cluster.client.clone()).namespaces([&cluster.ns]).start();
    let mut outcomes = Driver::new(&maps).owns(&secrets).run(idle, never_again, Arc::new(()));
    assert_eq!(next(&mut outcomes, 2).await, ["a", "b"]);

    let owned_by = |owner: &ConfigMap| json!({"metadata": {"ownerReferences": [owner.owner_ref(&())]}});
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
    let mut outcomes =
        Driver::new(&maps).with_config(Config::default().concurrency(1)).run(idle, never_again, Arc::new(()));
    assert_eq!(next(&mut outcomes, 2).await, ["a", "source forbidden"]);
    account.grant(maps.required_access()).await.unwrap();
    assert_eq!(next(&mut outcomes, 1).await, ["b"]);
}

#[tokio::test]
async fn a_forbidden_secondary_reaches_the_error_policy_and_healing_retries() {
    let cluster = Cluster::shared().await;
    cluster.config_map("a", json!({})).await;
    let account = cluster.account::<ConfigMap>(&["list", "watch"]).await;
    let maps = Cache::<ConfigMap>::builder(account.client().unwrap()).namespaces([&cluster.ns]).start();
    let secrets = Cache::<Secret>::builder(account.client().unwrap()).namespaces([&cluster.ns]).start();
    let reconcile = async |map: Arc<ConfigMap>, secrets: Arc<Cache<Secret>>| {
        secrets.list_in(&map.namespace().unwrap()).map(|_| Action::await_change())
    };
    let policies = Arc::new(AtomicUsize::new(0));
    let counted = policies.clone();
    let policy = move |_, _: &Error, _| (counted.fetch_add(1, SeqCst), Action::await_change()).1;
    let mut outcomes = Driver::new(&maps).owns(&secrets).run(reconcile, policy, Arc::new(secrets.clone()));
    assert_eq!(next(&mut outcomes, 2).await, ["a forbidden", "source forbidden"]);
    assert_eq!(policies.load(SeqCst), 1);
    account.grant(secrets.required_access()).await.unwrap();
    assert_eq!(next(&mut outcomes, 1).await, ["a"]);
}

#[tokio::test(start_paused = true)]
async fn waits_for_a_syncing_secondary_and_for_a_closed_gate() {
    let (secondary, leadership) =
        (MemoryCache::<Secret>::new(|it| it), MemoryGate::new(Readiness::standby()));
    secondary.set_readiness(Readiness::syncing());
    let driver = Driver::for_keys(futures::stream::iter([1, 1]))
        .watches(&secondary.cache(), |_| None)
        .gate(leadership.clone());
    let mut outcomes = driver.run(idle, never_again, Arc::new(()));
    assert!(rest(&mut outcomes).await.is_empty());
    leadership.set_readiness(Readiness::ready());
    assert!(rest(&mut outcomes).await.is_empty());
    secondary.set_readiness(Readiness::ready());
    assert_eq!(rest(&mut outcomes).await, ["1"]);
}

#[tokio::test(start_paused = true)]
async fn requeues_and_never_loses_a_trigger_that_comes_during_a_reconcile() {
    let (trigger, keys) = mpsc::unbounded();
    trigger.unbounded_send("key").unwrap();
    let reconcile = move |key, runs: Arc<AtomicUsize>| {
        let trigger = trigger.clone();
        async move {
            let run = runs.fetch_add(1, SeqCst);
            if run == 0 {
                trigger.unbounded_send(key).unwrap();
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            match run {
                1 => Ok(Action::requeue(Duration::from_secs(60))),
                2 => Err(Error::new(ErrorKind::Timeout, "")),
                _ => Ok(Action::await_change()),
            }
        }
    };
    let mut outcomes = Driver::for_keys(keys).run(reconcile, |_, error, _| error.action(), Arc::default());
    assert_eq!(rest(&mut outcomes).await, ["key", "key", "key timeout", "key"]);
}

#[tokio::test(start_paused = true)]
async fn a_graceful_shutdown_lets_a_running_reconcile_finish() {
    let slow = async |_, _: Arc<()>| {
        tokio::time::sleep(Duration::from_secs(10)).map(|()| Ok(Action::requeue(Duration::ZERO))).await
    };
    use futures::FutureExt;
    let driver = Driver::for_keys(futures::stream::iter([1]))
        .graceful_shutdown_on(tokio::time::sleep(Duration::from_secs(1)));
    let outcomes: Vec<_> = soon(driver.run(slow, never_again, Arc::new(())).collect()).await;
    assert!(matches!(outcomes[..], [Ok((1, _))]));
}
