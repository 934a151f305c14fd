//! Objects with so many keys that the projector's own annotation nears the server's limit.

use kube::ResourceExt;

use super::*;

/// A ConfigMap with `count` keys of 40 characters, and the key `wanted`.
fn with_keys(cluster: &Cluster<'_>, prefix: char, count: usize, wanted: &str) -> ConfigMap {
    let mut map: ConfigMap = cluster.object(NAME, json!({"data": {"wanted": wanted}}));
    let keys = (0..count).map(|n| (format!("{prefix}{n:039}"), String::new()));
    map.data.get_or_insert_default().extend(keys);
    map
}

#[tokio::test]
async fn thousands_of_retired_keys_hold_up_no_update_and_all_go_in_the_end() {
    let cluster = Cluster::shared().await;
    let hour = Duration::from_secs(3600);
    let projector = eager(&cluster.client, &cluster).await.grace(hour);
    let pass = async |count, wanted| {
        let desired = with_keys(&cluster, 'a', count, wanted);
        projector.reconcile(desired).await.unwrap()
    };
    drop(pass(2300, "1").await);

    let report = pass(0, "2").await;
    let waiting = report.count(Reason::Marked) + report.count(Reason::Deferred);
    assert_eq!(waiting, 2300);
    assert_eq!(pass(0, "2").await.changed(), 0, "it has converged for now");
    assert_eq!(subjects(&pass(0, "3").await, Reason::Updated), ["wanted"]);
    assert_eq!(
        cluster.data(NAME).await.len(),
        2301,
        "each key has its grace"
    );

    let projector = projector.grace(Duration::from_millis(1));
    eventually("the retired keys are gone", async || {
        let desired = with_keys(&cluster, 'a', 0, "3");
        let report = projector.reconcile(desired).await.unwrap();
        let is_done = cluster.data(NAME).await.len() == 1;
        assert_eq!(report.requeue_after().is_none(), is_done);
        is_done
    })
    .await;
}

#[tokio::test]
async fn too_many_desired_keys_are_refused_before_any_request() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let refused = projector
        .reconcile(with_keys(&cluster, 'a', 6100, "1"))
        .await;
    let error = refused.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.message().contains("255 KiB"), "{error}");
    assert!(faults.requests().iter().all(|it| it.verb() == "watch"));
}

#[tokio::test]
async fn new_keys_that_do_not_fit_beside_the_retired_ones_come_when_those_have_gone() {
    let cluster = Cluster::shared().await;
    let grace = Duration::from_millis(1);
    let projector = eager(&cluster.client, &cluster).await.grace(grace);
    let old = with_keys(&cluster, 'a', 4000, "1");
    drop(projector.reconcile(old).await.unwrap());

    let new = || with_keys(&cluster, 'b', 4000, "1");
    let error = projector.reconcile(new()).await.unwrap_err();
    assert!(error.message().contains("255 KiB"), "{error}");
    assert!(error.message().len() < 1000, "it names only a few keys");
    eventually("only the new keys are there", async || {
        drop(projector.reconcile(new()).await);
        Some(cluster.data(NAME).await) == new().data
    })
    .await;
}

#[tokio::test]
async fn annotations_that_leave_no_room_for_a_mark_are_an_error_that_holds_up_no_update() {
    let (cluster, _, projector, _blind) = arrange().await;
    let stored = cluster.get::<ConfigMap>(NAME).await.unwrap();
    let annotations = stored.annotations().iter();
    let taken: usize = annotations
        .map(|(name, value)| name.len() + value.len())
        .sum();
    let filler = "x".repeat(256 * 1024 - taken - "theirs".len());
    let patch = json!({"metadata": {"annotations": {"theirs": filler}}});
    cluster.patch::<ConfigMap>(NAME, patch).await;

    let projector = projector.grace(Duration::from_secs(30));
    let desired = cluster.object::<ConfigMap>(NAME, json!({"data": {"a": "new"}}));
    let error = projector.reconcile(desired).await.unwrap_err();
    assert!(error.message().contains("no room"), "{error}");
    let data = cluster.data(NAME).await;
    assert_eq!(data["a"], "new");
    assert!(data.contains_key("old"));
}
