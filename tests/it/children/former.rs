//! The children of a kind that is no longer declared.

use support::unique;

use super::*;

/// One pass of a release that has just started, and its requests.
async fn release(
    family: &Family,
    owner: &str,
    kinds: &[Kind],
    desired: ChildSet,
    denied: &'static str,
) -> (Vec<String>, usize) {
    let (faults, client) = family.cluster.faulty();
    let _denied = faults.inject(Fault::Forbidden, move |it| it.is(denied, "secrets"));
    let builder = Children::builder(client, owner).namespaces([&family.cluster.ns]);
    let children = kinds
        .iter()
        .cloned()
        .fold(builder, ChildrenBuilder::kind_with)
        .start();
    let report = in_scope(&family.cluster, children.reconcile(&family.parent, desired))
        .await
        .unwrap();
    (family.lines(&report), faults.writes().len())
}

#[tokio::test]
async fn they_are_pruned_where_permitted_and_reported_otherwise() {
    let family = Family::new().await;
    let (owner, few, all) = (
        unique("owner"),
        [Kind::of::<ConfigMap>()],
        [Kind::of::<ConfigMap>(), Kind::of::<Secret>()],
    );
    release(&family, &owner, &few, maps(&["m"]), "").await;
    release(
        &family,
        &owner,
        &all,
        maps(&["m"]).with(object::<Secret>("s", json!({}))),
        "",
    )
    .await;

    let changed = one(map("m", json!({"k": "new"})));
    assert_eq!(
        release(&family, &owner, &few, changed, "list").await.0,
        ["updated ConfigMap m", "cannot_tell Secret *"]
    );
    let desired = || one(map("m", json!({"k": "new"})));
    assert_eq!(
        release(&family, &owner, &few, desired(), "delete").await.0,
        ["cannot_tell Secret s"]
    );
    assert_eq!(
        release(&family, &owner, &few, desired(), "").await,
        (vec!["removed Secret s".into()], 1)
    );
    assert_eq!(
        release(&family, &owner, &few, desired(), "").await,
        (Vec::new(), 0)
    );
}

#[tokio::test]
async fn a_kind_that_was_kept_or_has_moved_to_other_children_is_not_pruned() {
    for is_moved in [false, true] {
        let family = Family::new().await;
        let (owner, secrets) = (unique("owner"), Kind::of::<Secret>().prune(is_moved));
        release(
            &family,
            &owner,
            &[Kind::of::<ConfigMap>(), secrets],
            maps(&["m"]).with(object::<Secret>("s", json!({}))),
            "",
        )
        .await;
        let _others = is_moved.then(|| {
            Children::<Parent>::builder(family.cluster.client.clone(), &owner)
                .kind::<Secret>()
                .start()
        });
        release(
            &family,
            &owner,
            &[Kind::of::<ConfigMap>()],
            maps(&["m"]),
            "",
        )
        .await;
        assert_eq!(family.names::<Secret>().await, ["s"]);
    }
}
