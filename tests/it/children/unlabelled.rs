//! The cache watches only what has our label. These children lack it.

use super::*;

/// Pods that the operator made before it used this crate.
async fn add_old_pods(family: &Family, count: usize) {
    let mut pod = worker("1");
    pod.owner_references_mut()
        .extend(family.parent.controller_owner_ref(&()));
    for _ in 0..count {
        family
            .cluster
            .api()
            .create(&Default::default(), &pod)
            .await
            .unwrap();
    }
}

fn pods(count: usize) -> ChildSet {
    ChildSet::new().replicas(worker("1"), count)
}

async fn assert_settles_at(family: &Family, count: usize) {
    family
        .until(
            "a pass changes nothing",
            || pods(count),
            async |it| it.changed() == 0,
        )
        .await;
    assert_eq!(family.names::<Pod>().await.len(), count);
}

#[tokio::test]
async fn get_finds_a_password_that_the_operator_stored_before() {
    let family = Family::new().await;
    let stored = json!({"metadata": family.controlled(), "data": {"password": "b2xk"}});
    family.cluster.create::<Secret>("ours", stored).await;
    family.cluster.create::<Secret>("foreign", json!({})).await;
    let get = async |name| {
        family
            .children
            .get::<Secret>(&family.parent, name)
            .await
            .unwrap()
    };
    assert_eq!(json!(get("ours").await)["data"]["password"], "b2xk");
    assert_eq!((get("foreign").await, get("absent").await), (None, None));
}

#[tokio::test]
async fn old_replicas_go_when_none_is_wanted() {
    let family = Family::new().await;
    add_old_pods(&family, 3).await;
    assert_settles_at(&family, 0).await;
}

#[tokio::test]
async fn a_takeover_that_scales_down_survives_a_restart() {
    let family = Family::new().await;
    add_old_pods(&family, 5).await;
    let _outage = family
        .faults
        .inject(Fault::Status(503), |it| it.verb() == "delete");
    family.pass(pods(3)).await.unwrap_err();
    assert_settles_at(&family.restarted().await, 3).await;
}

#[tokio::test]
async fn a_replica_that_the_old_operator_makes_late_is_counted() {
    let family = Family::new().await;
    add_old_pods(&family, 2).await;
    assert_settles_at(&family, 2).await;
    add_old_pods(&family, 1).await;
    assert_settles_at(&family, 3).await;
}

#[tokio::test]
async fn an_old_child_that_cannot_be_updated_is_not_recreated_but_is_pruned() {
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind_with(Kind::of::<ConfigMap>().recreate(true))
    })
    .await;
    let old = json!({"metadata": family.controlled(), "immutable": true, "data": {"key": "old"}});
    family.cluster.create::<ConfigMap>("first", old).await;
    let desired = |name| one(object::<ConfigMap>(name, json!({"data": {"key": "new"}})));
    for _ in 0..2 {
        assert_eq!(
            family.outcome(desired("first")).await,
            ["immutable ConfigMap first"]
        );
    }
    family.pass(desired("second")).await.unwrap();
    assert_eq!(family.names::<ConfigMap>().await, ["second"]);
}
