//! A reconcile's own reasons, and a typed status.

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentStatus};
use kube_steady::{
    Driver,
    write::{StatusUpdate, StatusWriter},
};
use tokio::time::Instant;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_blocked_reconcile_comes_back_when_it_said_and_a_failed_report_is_tried_again() {
    let reconcile = async |key: u8, _| -> anyhow::Result<Action> {
        let blocked = Error::blocked("NoStore", "wait", Duration::from_secs(90));
        let mut report = Report::default();
        report.push(Reason::Failed, "x", "y");
        match key {
            0 => Err(anyhow::Error::from(blocked).context("while provisioning")),
            1 => Ok(report.action()),
            2 => {
                let _later_one = Error::blocked("NoZone", "wait", Duration::from_secs(7));
                Err(blocked.into())
            }
            _ => anyhow::bail!("another error"),
        }
    };
    for (key, seconds) in [(0, 90), (1, 5), (2, 90), (3, 0)] {
        let runs = Driver::for_keys(futures::stream::iter([key]))
            .drive(reconcile, std::sync::Arc::new(()));
        let times: Vec<Instant> = runs.take(2).map(|_| Instant::now()).collect().await;
        assert_eq!((times[1] - times[0]).as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_blocked_error_from_another_task_keeps_its_time() {
    let check =
        async || Err::<Action, _>(Error::blocked("NoStore", "wait", Duration::from_secs(90)));
    let reconcile = move |(), _| async move { tokio::spawn(check()).await.unwrap() };
    let runs =
        Driver::for_keys(futures::stream::iter([()])).drive(reconcile, std::sync::Arc::new(()));
    let times: Vec<Instant> = runs.take(2).map(|_| Instant::now()).collect().await;
    assert_eq!((times[1] - times[0]).as_secs(), 90);
}

#[tokio::test]
async fn an_edit_of_a_stale_copy_keeps_what_others_wrote_and_is_not_repeated() {
    let cluster = Cluster::shared().await;
    let template =
        json!({"metadata": {"labels": {"a": "b"}}, "spec": support::cluster::pod_spec(json!({}))});
    let stale: Deployment = cluster
        .create(
            "d",
            json!({"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}}),
        )
        .await;
    let theirs = kube::api::Patch::Merge(json!({"status": {"replicas": 5, "collisionCount": 7}}));
    cluster
        .api::<Deployment>()
        .patch_status("d", &Default::default(), &theirs)
        .await
        .unwrap();
    let (faults, client) = cluster.faulty();
    let status = StatusWriter::<Deployment>::new(client);
    let update = || {
        StatusUpdate::new().edit(|it: &mut DeploymentStatus| {
            it.collision_count = Some(it.collision_count.unwrap_or(0).max(2) | 8)
        })
    };
    status.set(&stale, update()).await.unwrap();
    assert_eq!(
        json!(cluster.get::<Deployment>("d").await)["status"],
        json!({"replicas": 5, "collisionCount": 15})
    );
    faults.clear();
    status.set(&stale, update()).await.unwrap();
    assert_eq!(faults.requests(), []);
    let conditions = StatusUpdate::new()
        .edit(|it: &mut DeploymentStatus| it.conditions = Some(vec![Default::default()]));
    assert_eq!(
        status.set(&stale, conditions).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
}
