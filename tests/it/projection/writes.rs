//! What a pass sends and reports, and when it stops trying.

use kube::{Resource, ResourceExt};

use super::*;
use support::soon;

fn live_looks(faults: &Faults) -> usize {
    faults
        .requests()
        .iter()
        .filter(|it| it.is("list", "pods"))
        .count()
}

#[tokio::test]
async fn each_key_is_reported_once_and_a_finished_pass_asks_for_no_other() {
    let (cluster, _, projector, _blind) = arrange().await;
    let report = projector
        .reconcile(wanted(&cluster, &["a", "b", "c"]))
        .await
        .unwrap();
    let reasons = [
        Reason::Current,
        Reason::Created,
        Reason::Removed,
        Reason::Updated,
        Reason::Adopted,
    ];
    assert_eq!(
        (reasons.map(|it| report.count(it)), report.requeue_after()),
        ([1, 2, 1, 0, 0], None)
    );

    cluster
        .patch::<ConfigMap>(NAME, json!({"immutable": true}))
        .await;
    let error = projector
        .reconcile(wanted(&cluster, &["a", "b", "c", "d"]))
        .await
        .unwrap_err();
    assert_eq!(
        error
            .report()
            .map(|it| (it.count(Reason::Current), it.requeue_after())),
        Some((3, None))
    );
    assert!(format!("{projector:?}").contains(r#"owner: "test""#));
}

#[tokio::test]
async fn only_a_conflict_is_tried_again_and_not_for_ever() {
    let (cluster, faults, projector, _blind) = arrange().await;
    for (code, kind, writes) in [
        (409, ErrorKind::Conflict, 5),
        (500, ErrorKind::Unavailable, 1),
    ] {
        faults.clear();
        let _refused = faults.inject(Fault::Status(code), |it| it.is_write());
        let error = soon(projector.reconcile(wanted(&cluster, &["a", "b", "old"])))
            .await
            .unwrap_err();
        assert_eq!((error.kind(), faults.writes().len()), (kind, writes));
    }
}

#[tokio::test]
async fn the_last_look_is_taken_only_if_a_value_may_have_gone() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let looks = async |projector: &Projector<ConfigMap, Workloads>, keys| {
        faults.clear();
        drop(projector.reconcile(wanted(&cluster, keys)).await);
        live_looks(&faults)
    };
    let projector = projector.dry_run(true);
    assert_eq!(looks(&projector, &["a"]).await, 1, "a dry run");
    let (projector, refused) = (
        projector.dry_run(false),
        faults.inject(Fault::Status(422), |it| it.is_write()),
    );
    assert_eq!(looks(&projector, &["a"]).await, 1, "a clear refusal");
    drop(refused);
    start_user(&cluster).await;
    assert_eq!(looks(&projector, &["a"]).await, 1, "the key is held");
    assert_eq!(looks(&projector, &["old"]).await, 2);
}

#[tokio::test]
async fn a_put_back_that_is_clearly_refused_is_loud_at_once() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let (mut looks, mut writes) = (0, 0);
    let _faults = (
        faults.inject(Fault::Status(500), move |it| {
            it.is("list", "pods") && (looks += 1, looks > 1).1
        }),
        faults.inject(Fault::Status(422), move |it| {
            it.is_write() && (writes += 1, writes > 1).1
        }),
    );
    let error = projector
        .reconcile(wanted(&cluster, &["a"]))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), faults.writes().len()),
        (ErrorKind::Invalid, 2)
    );
}

#[tokio::test]
async fn finalizers_go_on_a_new_object_and_plain_owners_on_any() {
    let cluster = Cluster::shared().await;
    let projector = eager(&cluster.client, &cluster).await;
    let (controller, other) = (
        cluster.config_map("controller", json!({})).await,
        cluster.config_map("other", json!({})).await,
    );
    let mut desired = wanted(&cluster, &["a"]);
    desired.finalizers_mut().push("example.test/x".into());
    for owners in 1..=2 {
        drop(
            projector
                .reconcile(Desired::new(desired.clone()).owned_by(&controller))
                .await
                .unwrap(),
        );
        let stored = cluster.get::<ConfigMap>(NAME).await.unwrap();
        assert_eq!(
            (stored.finalizers(), stored.owner_references().len()),
            (desired.finalizers(), owners)
        );
        desired.owner_references_mut().extend(other.owner_ref(&()));
    }
}

#[tokio::test]
async fn a_generation_starts_over_only_when_its_source_changes() {
    let cluster = Cluster::shared().await;
    let (projector, mut owner) = (
        eager(&cluster.client, &cluster).await,
        cluster.config_map("owner", json!({})).await,
    );
    let desired = || Desired::new(wanted(&cluster, &["a"]));
    let is_stale = async |desired| {
        projector
            .reconcile(desired)
            .await
            .is_err_and(|it| it.kind() == ErrorKind::Conflict)
    };
    let orphan = async || {
        cluster
            .patch::<ConfigMap>(NAME, json!({"metadata": {"ownerReferences": null}}))
            .await
    };
    assert!(!is_stale(desired().generation(5)).await && is_stale(desired().generation(4)).await);

    owner.metadata.generation = Some(3);
    assert!(!is_stale(desired().owned_by(&owner)).await);
    orphan().await;
    assert!(
        !is_stale(desired()).await,
        "it has no generation, and leaves the stored one alone"
    );
    assert!(is_stale(desired().owned_by(&owner).generation(2)).await);
    assert!(
        !is_stale(desired().generation(1)).await,
        "the count was the controller's"
    );
}
