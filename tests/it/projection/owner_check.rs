//! The live read of the owner before a removal.

use k8s_openapi::api::{core::v1::Namespace, rbac::v1::Role};
use kube::Resource;
use kube_steady::Access;

use super::*;

/// The name needs escaping in a field selector.
const OWNER: &str = r"a,b=c\d";

fn desired(
    cluster: &Cluster<'_>,
    owner: &impl Resource<DynamicType = ()>,
    keys: &[&str],
) -> Desired<ConfigMap> {
    Desired::new(wanted(cluster, keys)).owned_by(owner)
}

#[tokio::test]
async fn a_key_goes_only_for_the_owner_as_it_is_now() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let stale = cluster.create::<Role>(OWNER, json!({})).await;
    let pass = async |owner: &Role, keys: &[&str]| {
        let desired = desired(&cluster, owner, keys);
        projector.reconcile(desired).await.unwrap()
    };
    drop(pass(&stale, &["a", "old"]).await);
    let lists = faults
        .requests()
        .iter()
        .filter(|it| it.verb() == "list")
        .count();
    assert_eq!(lists, 0, "there is nothing to remove");

    let change = json!({"metadata": {"annotations": {"wants": "old"}}});
    let changed = cluster.patch::<Role>(OWNER, change).await;
    let report = pass(&stale, &["a", "b"]).await;
    assert_eq!(subjects(&report, Reason::Deferred), ["old"]);
    assert!(report.requeue_after().is_some());
    assert_eq!(keys(&cluster).await, ["a", "b", "old"]);

    assert_eq!(
        subjects(&pass(&changed, &["a", "b"]).await, Reason::Removed),
        ["old"]
    );
    cluster.delete::<Role>(OWNER).await;
    assert_eq!(
        subjects(&pass(&changed, &["a"]).await, Reason::Deferred),
        ["b"]
    );
}

#[tokio::test]
async fn an_owner_that_was_never_read_is_refused_on_the_first_pass() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let never_read = cluster.object::<Role>("owner", json!({"metadata": {"uid": "1"}}));
    let all = ["a", "b", "old"];
    let error = projector
        .reconcile(desired(&cluster, &never_read, &all))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.message().contains("as it was read"), "{error}");
    assert_eq!(faults.writes(), []);
}

#[tokio::test]
async fn the_check_needs_list_on_the_owners_and_an_error_keeps_the_key() {
    let (cluster, _, unchecked, _blind) = arrange().await;
    let account = cluster
        .plane
        .account(unchecked.required_access())
        .await
        .unwrap();
    let client = account.client().unwrap();
    let projector = eager(&client, &cluster).await;
    let owner = cluster.namespace().await.unwrap();
    let pass = async || {
        projector
            .reconcile(desired(&cluster, &owner, &["a", "b"]))
            .await
    };

    let list = Access::to::<Namespace>(["list"]);
    let error = pass().await.unwrap_err();
    assert!(error.missing_access().contains(&list), "{error}");
    assert_eq!(keys(&cluster).await, ["a", "b", "old"]);

    account.grant([list]).await.unwrap();
    assert_eq!(pass().await.unwrap().count(Reason::Removed), 1);
}
