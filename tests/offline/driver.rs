mod causes;
mod failures;
mod scheduling;
mod seeing;
mod sources;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{Stream, StreamExt, channel::mpsc};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Resource, ResourceExt,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Driver, Error, ErrorKind,
    driver::{Failure, Reconciled},
    gate::Readiness,
    testing::{MemoryCache, MemoryGate},
};
use serde_json::json;
use support::{
    driving::{describe, idle, never_again},
    soon,
};

/// In virtual time: everything that happens in the next hour.
async fn rest<Key: ToString>(
    outcomes: &mut (impl Stream<Item = Reconciled<Key, Error>> + Unpin),
) -> Vec<String> {
    outcomes
        .take_until(tokio::time::sleep(Duration::from_secs(3600)))
        .map(|it| describe(it, |key| key.to_string()))
        .collect()
        .await
}

/// In virtual time: everything that happens to objects in the next `seconds`.
async fn within<K: Resource>(
    seconds: u64,
    outcomes: &mut (impl Stream<Item = Reconciled<ObjectRef<K>, Error>> + Unpin),
) -> Vec<String> {
    outcomes
        .take_until(tokio::time::sleep(Duration::from_secs(seconds)))
        .map(|it| describe(it, |key| key.name))
        .collect()
        .await
}

/// An object in the namespace `ns`, for a cache with no server.
fn object<K: serde::de::DeserializeOwned>(name: &str, mut fields: serde_json::Value) -> K {
    fields["metadata"]["name"] = name.into();
    if fields["metadata"]["namespace"].is_null() {
        fields["metadata"]["namespace"] = "ns".into();
    }
    serde_json::from_value(fields).unwrap()
}

fn broken() -> Error {
    Error::new(ErrorKind::Unavailable, "on purpose")
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[tokio::test(start_paused = true)]
async fn waits_for_a_syncing_secondary_and_for_a_closed_gate() {
    let (secondary, leadership) = (
        MemoryCache::<Secret>::new(|it| it),
        MemoryGate::new(Readiness::standby()),
    );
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
    let mut outcomes =
        Driver::for_keys(keys).run(reconcile, |_, error, _| error.action(), Arc::default());
    assert_eq!(
        rest(&mut outcomes).await,
        ["key", "key", "key timeout", "key"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_graceful_shutdown_lets_a_running_reconcile_finish() {
    let slow = async |_, _: Arc<()>| {
        tokio::time::sleep(Duration::from_secs(10))
            .map(|()| Ok(Action::requeue(Duration::ZERO)))
            .await
    };
    use futures::FutureExt;
    let driver = Driver::for_keys(futures::stream::iter([1]))
        .graceful_shutdown_on(tokio::time::sleep(Duration::from_secs(1)));
    let outcomes: Vec<_> = soon(driver.run(slow, never_again, Arc::new(())).collect()).await;
    assert!(matches!(outcomes[..], [Ok((1, _))]));
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_news_once_and_only_its_end_retries_what_failed() {
    let (secondary, broken) = (MemoryGate::default(), Arc::new(AtomicBool::new(true)));
    let reconcile = async |key, broken: Arc<AtomicBool>| match key == "bad" && broken.load(SeqCst) {
        true => Err(Error::new(ErrorKind::Invalid, "")),
        false => Ok(Action::await_change()),
    };
    let mut outcomes = Driver::for_keys(futures::stream::iter(["good", "bad"]))
        .depends_on(secondary.clone())
        .run(reconcile, never_again, broken.clone());
    assert_eq!(rest(&mut outcomes).await.len(), 2);
    let mut after = async |readiness| {
        secondary.set_readiness(readiness);
        rest(&mut outcomes).await
    };
    let error = |kind| Error::new(kind, "on purpose");
    assert!(
        after(Readiness::degraded(error(ErrorKind::Timeout)))
            .await
            .is_empty()
    );
    assert_eq!(
        after(Readiness::failed(error(ErrorKind::Forbidden))).await,
        ["source forbidden"]
    );
    assert!(
        after(Readiness::failed(error(ErrorKind::Forbidden)))
            .await
            .is_empty()
    );
    broken.store(false, SeqCst);
    assert_eq!(after(Readiness::ready()).await, ["bad"]);
}

#[tokio::test(start_paused = true)]
async fn keys_that_print_alike_are_reconciled_apart() {
    #[derive(Clone, PartialEq, Eq, Hash)]
    struct Quiet(u8);
    impl std::fmt::Debug for Quiet {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("_")
        }
    }
    let keys = futures::stream::iter([Quiet(1), Quiet(2)]);
    let outcomes = Driver::for_keys(keys).run(idle, never_again, Arc::new(()));
    assert_eq!(soon(outcomes.take(2).count()).await, 2);
}

#[tokio::test(start_paused = true)]
async fn an_object_that_does_not_decode_is_loud_and_one_out_of_scope_is_not() {
    #[derive(Clone, Debug, Default, serde::Deserialize, serde::Serialize, Resource)]
    #[resource(inherit = ConfigMap)]
    struct Strict {
        metadata: kube::core::ObjectMeta,
        #[serde(skip_serializing)]
        _required: u8,
    }
    let (maps, mut broken) = (
        MemoryCache::<Strict>::new(|it| it.namespaces(["ns"])),
        Strict::default(),
    );
    (broken.metadata.namespace, broken.metadata.name) = (Some("ns".into()), Some("a".into()));
    let (trigger, keys) = mpsc::unbounded();
    let mut outcomes =
        Driver::new(&maps.cache())
            .trigger(keys)
            .run(idle, never_again, Arc::new(()));
    trigger
        .unbounded_send(ObjectRef::new("a").within("elsewhere"))
        .unwrap();
    assert!(rest(&mut outcomes).await.is_empty());
    maps.insert(&broken).unwrap();
    assert_eq!(rest(&mut outcomes).await[0], "source invalid");
}

#[test]
fn a_failure_reads_as_its_error() {
    use std::error::Error as _;
    let error = || Error::new(ErrorKind::Timeout, "slow").with_source(std::io::Error::other("why"));
    for failure in [Failure::Reconcile(1, error()), Failure::Source(error())] {
        assert_eq!(failure.to_string(), error().to_string());
        assert_eq!(failure.source().unwrap().to_string(), "why");
    }
}

#[test]
fn debug_shows_what_it_drives() {
    assert!(
        format!("{:?}", Driver::for_keys(futures::stream::iter([1])))
            .starts_with(r#"Driver { kind: "Key""#)
    );
}
