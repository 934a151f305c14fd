//! The last look after a removal that was cancelled, or whose outcome is not known.

use kube_steady::{
    gate::Readiness,
    testing::{MemoryGate, Request},
};

use super::*;
use support::soon;

fn is_the_write(request: &Request) -> bool {
    request.is("update", "configmaps")
}

/// Cancels a pass after it has removed `old`, and starts a pod that needs that key.
async fn cancel_after_the_removal(
    cluster: &Cluster<'_>,
    faults: &Faults,
    projector: &Projector<ConfigMap, Workloads>,
) {
    let mut written = false;
    let last_look = faults.inject(Fault::Hang, move |request| {
        written |= is_the_write(request);
        written && request.verb() == "list"
    });
    tokio::select! {
        result = projector.reconcile(wanted(cluster, &["a"])) => panic!("it ended: {result:?}"),
        () = soon(last_look.reached()) => {}
    }
    assert_eq!(keys(cluster).await, ["a"]);
    start_user(cluster).await;
}

#[tokio::test]
async fn after_a_cancellation_the_next_call_makes_the_look_first_and_only_once() {
    let (cluster, faults, projector, _blind) = arrange().await;
    cancel_after_the_removal(&cluster, &faults, &projector).await;

    let desired = || wanted(&cluster, &["a", "b"]);
    let report = projector.reconcile(desired()).await.unwrap();
    assert_eq!(report.entries()[0].reason(), Reason::Restored);
    assert_eq!(keys(&cluster).await, ["a", "b", "old"]);

    let desired = || wanted(&cluster, &["a", "b", "old"]);
    faults.clear();
    drop(projector.reconcile(desired()).await.unwrap());
    assert!(faults.requests().iter().all(|it| it.verb() != "list"));
}

#[tokio::test]
async fn a_look_that_is_owed_outlasts_a_standby_and_a_refusal_and_holds_up_no_update() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let gate = MemoryGate::default();
    let projector = projector.gate(gate.clone());
    cancel_after_the_removal(&cluster, &faults, &projector).await;
    let desired = || wanted(&cluster, &["a", "b"]);

    gate.set_readiness(Readiness::standby());
    projector.reconcile(desired()).await.unwrap_err();
    gate.set_readiness(Readiness::ready());
    let _refused = faults.inject_once(Fault::Status(422), is_the_write);
    projector.reconcile(desired()).await.unwrap_err();
    assert_eq!(keys(&cluster).await, ["a", "b"]);

    drop(projector.reconcile(desired()).await.unwrap());
    assert_eq!(keys(&cluster).await, ["a", "b", "old"]);
}

#[tokio::test]
async fn a_value_is_never_put_into_a_successor_of_its_object() {
    let (cluster, faults, projector, _blind) = arrange().await;
    cancel_after_the_removal(&cluster, &faults, &projector).await;
    cluster.delete::<ConfigMap>(NAME).await;
    let other = eager(&cluster.client, &cluster).await;
    drop(other.reconcile(wanted(&cluster, &["a"])).await.unwrap());

    drop(projector.reconcile(wanted(&cluster, &["a"])).await.unwrap());
    assert_eq!(keys(&cluster).await, ["a"]);
}

#[tokio::test]
async fn a_removal_that_lands_behind_any_error_gets_its_look() {
    // A proxy or kube's own retry can answer anything for a write that went through.
    for code in [500, 409, 401, 422] {
        let (cluster, faults, _, _blind) = arrange().await;
        let mut removal = cluster.get::<ConfigMap>(NAME).await.unwrap();
        removal.data.as_mut().unwrap().remove("old");
        let outer = Faults::new();
        let client = outer.client(faults.client(cluster.client.clone()));
        let projector = eager(&client, &cluster).await;
        let pause = outer.inject_once(Fault::Pause, is_the_write);
        let _answer = faults.inject_once(Fault::Status(code), is_the_write);
        let land = async {
            pause.reached().await;
            start_user(&cluster).await;
            let api = cluster.api::<ConfigMap>();
            api.replace(NAME, &Default::default(), &removal)
                .await
                .unwrap();
            drop(pause);
        };
        let pass = projector.reconcile(wanted(&cluster, &["a"]));
        drop(soon(async { tokio::join!(pass, land) }).await);
        assert_eq!(keys(&cluster).await, ["a", "old"], "after a {code}");
    }
}

#[tokio::test]
async fn a_removal_that_lands_after_its_pass_has_ended_gets_its_look() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let desired = || wanted(&cluster, &["a"]);
    let _timeout = faults.inject_once(Fault::Status(504), is_the_write);
    projector.reconcile(desired()).await.unwrap_err();

    start_user(&cluster).await;
    let late = json!({"data": {"old": null}});
    cluster.patch::<ConfigMap>(NAME, late).await;
    drop(projector.reconcile(desired()).await.unwrap());
    assert_eq!(keys(&cluster).await, ["a", "old"]);
}
