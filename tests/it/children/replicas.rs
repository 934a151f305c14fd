//! Interchangeable children.

use super::*;

#[tokio::test]
async fn a_stale_cache_or_a_lost_reply_makes_and_deletes_no_replica_too_many() {
    let family = Family::new().await;
    let frozen = family.freeze();
    let _lost = family
        .faults
        .inject_once(Fault::LoseReply, |it| it.is_write());
    failure(family.stale_pass(workers(3)).await, ErrorKind::Unavailable);
    for created in [2, 0] {
        let report = family.stale_pass(workers(3)).await.unwrap();
        assert_eq!(report.count(Reason::Created), created);
    }
    drop(frozen);
    family.assert_converged(workers(3)).await;

    let _frozen = family.freeze();
    for removed in [2, 0] {
        let report = family.stale_pass(workers(1)).await.unwrap();
        assert_eq!(report.count(Reason::Removed), removed);
    }
    assert_eq!(family.names::<Pod>().await.len(), 1);
}

#[tokio::test]
async fn a_surplus_goes_least_ready_and_newest_first() {
    let family = Family::new().await;
    let mut names: Vec<String> = Vec::new();
    for count in 1..=4 {
        family.pass(workers(count)).await.unwrap();
        let all = family.names::<Pod>().await;
        names.extend(all.into_iter().find(|it| !names.contains(it)));
    }
    let ready = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    for (position, status) in [
        (0, json!({"phase": "Running"})),
        (2, ready.clone()),
        (3, ready),
    ] {
        family
            .cluster
            .set_pod_status(&names[position], status)
            .await
            .unwrap();
    }
    for (count, position) in [(3, 1), (2, 0), (1, 3)] {
        assert_eq!(
            family.outcome(workers(count)).await,
            [format!("removed Pod {}", names[position])]
        );
    }
}

#[tokio::test]
async fn one_that_is_terminating_is_replaced_and_one_without_its_labels_is_not() {
    let family = Family::new().await;
    family.pass(workers(2)).await.unwrap();
    let names = family.names::<Pod>().await;
    family.barrier.caught_up().await.unwrap();
    let frozen = family.freeze();
    family
        .cluster
        .patch::<Pod>(&names[0], json!({"metadata": {"labels": null}}))
        .await;
    family
        .cluster
        .patch::<Pod>(
            &names[1],
            json!({"metadata": {"finalizers": ["steady.test/hold"]}}),
        )
        .await;
    family.cluster.delete::<Pod>(&names[1]).await;
    let report = family.stale_pass(workers(3)).await.unwrap();
    assert_eq!(
        (report.count(Reason::Created), report.count(Reason::Adopted)),
        (2, 1),
        "{report}"
    );
    drop(frozen);
    family.assert_converged(workers(3)).await;
}

#[tokio::test]
async fn a_new_template_reaches_the_replicas_in_place_or_is_reported() {
    let family = Family::new().await;
    let mut labelled = worker("old");
    labelled.labels_mut().insert("dropped".into(), "".into());
    family
        .pass(ChildSet::new().replicas(labelled, 1))
        .await
        .unwrap();
    let name = family.names::<Pod>().await.remove(0);

    let desired = || ChildSet::new().replicas(worker("new"), 1);
    assert_eq!(
        family.outcome(desired()).await,
        [format!("updated Pod {name}")]
    );
    let pod = family.json::<Pod>(&name).await;
    assert_eq!(pod["spec"]["containers"][0]["image"], "new");
    assert!(pod["metadata"]["labels"]["dropped"].is_null());
    family.restarted().await.assert_converged(desired()).await;

    let mut other = worker("new");
    other.spec.as_mut().unwrap().containers[0].env = None;
    let desired = || ChildSet::new().replicas(other.clone(), 1);
    assert_eq!(
        family.outcome(desired()).await,
        [format!("immutable Pod {name}")]
    );

    let recreating = |it: ChildrenBuilder<Parent>| it.kind_with(Kind::of::<Pod>().recreate(true));
    let family = Family::start(family.cluster.clone(), family.parent.clone(), recreating).await;
    assert_eq!(
        family.outcome(desired()).await,
        [format!("removed Pod {name}")]
    );
    assert_eq!(
        family.pass(desired()).await.unwrap().count(Reason::Created),
        1
    );
}

#[tokio::test]
async fn an_immutable_difference_is_asked_about_once_and_quotes_nothing() {
    let family = Family::new().await;
    family.pass(workers(2)).await.unwrap();
    let report = family.pass(with_variable("hunter2", 2)).await.unwrap();
    assert_eq!(report.count(Reason::Immutable), 2);
    assert_eq!(
        report.entries()[0].detail(),
        "spec differs, and cannot be changed"
    );
    let again = family.pass(with_variable("hunter2", 2)).await.unwrap();
    assert_eq!(again.to_string(), report.to_string());
    assert_eq!(family.requests(), NOTHING);
}

#[tokio::test]
async fn replicas_are_recreated_one_at_a_time() {
    let pods = Kind::of::<Pod>().recreate(true);
    let family = Family::with(Cluster::shared().await, |it| it.kind_with(pods)).await;
    family.pass(workers(3)).await.unwrap();
    let old = family.names::<Pod>().await;
    let changes = |report: Result<Report>| {
        let report = report.unwrap();
        (report.count(Reason::Removed), report.count(Reason::Created))
    };
    family.barrier.caught_up().await.unwrap();
    let frozen = family.freeze();
    for expected in [(1, 0), (0, 1), (0, 0)] {
        assert_eq!(
            changes(family.stale_pass(with_variable("b", 3)).await),
            expected
        );
    }
    drop(frozen);
    assert_eq!(changes(family.pass(with_variable("b", 3)).await), (0, 0));

    let all = family.names::<Pod>().await;
    let new = all.iter().find(|it| !old.contains(it)).unwrap();
    family
        .cluster
        .set_pod_status(new, ready_pod())
        .await
        .unwrap();
    assert_eq!(changes(family.pass(with_variable("b", 3)).await), (1, 0));
}

fn with_variable(value: &str, count: usize) -> ChildSet {
    let mut pod = json!(worker("app"));
    pod["spec"]["containers"][0]["env"][0]["value"] = value.into();
    ChildSet::new().replicas(serde_json::from_value::<Pod>(pod).unwrap(), count)
}

#[tokio::test]
async fn one_pass_makes_or_deletes_a_hundred_at_most() {
    let family = Family::new().await;
    let template = || {
        serde_json::from_value::<ConfigMap>(json!({"metadata": {"generateName": "m-"}})).unwrap()
    };
    for (count, changed, is_due) in [
        (101, 100, true),
        (101, 1, false),
        (0, 100, true),
        (0, 1, false),
    ] {
        let report = family
            .pass(ChildSet::new().replicas(template(), count))
            .await
            .unwrap();
        assert_eq!(
            (report.changed(), report.requeue_after().is_some()),
            (changed, is_due)
        );
    }
}

#[tokio::test]
async fn a_negative_count_is_invalid() {
    let family = Family::new().await;
    failure(
        family.pass(workers(-1_i32 as usize)).await,
        ErrorKind::Invalid,
    );
}
