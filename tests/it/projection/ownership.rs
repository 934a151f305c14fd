//! Whose object and whose keys; generations; bad input.

use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, ResourceExt};

use super::*;

async fn version(cluster: &Cluster<'_>) -> Option<String> {
    cluster
        .get::<ConfigMap>(NAME)
        .await
        .unwrap()
        .resource_version()
}

#[tokio::test]
async fn touches_only_what_it_manages() {
    let cluster = Cluster::shared().await;
    let projector = eager(&cluster.client, &cluster).await;
    drop(
        projector
            .reconcile(wanted(&cluster, &["a", "old"]))
            .await
            .unwrap(),
    );
    let theirs = json!({"metadata": {"labels": {"theirs": "1"}}, "data": {"theirs": "value of theirs", "a": "edited"}});
    cluster.patch::<ConfigMap>(NAME, theirs).await;

    let mut desired = wanted(&cluster, &["a"]);
    desired.annotations_mut().insert("ours".into(), "1".into());
    let report = projector.reconcile(desired).await.unwrap();
    assert_eq!(
        subjects(&report, Reason::Updated),
        [&*format!("ConfigMap {}/{NAME}", cluster.ns), "a"]
    );
    let stored = cluster.get::<ConfigMap>(NAME).await.unwrap();
    assert!(
        keys(&cluster).await == ["a", "theirs"]
            && stored.labels().contains_key("theirs")
            && stored.annotations().contains_key("ours")
    );
}

#[tokio::test]
async fn adopts_only_on_request_and_never_from_another_owner() {
    let cluster = Cluster::shared().await;
    let uid = cluster
        .api()
        .create(
            &Default::default(),
            &wanted(&cluster, &["a", "old", "theirs"]),
        )
        .await
        .unwrap()
        .uid();
    let (before, desired) = (version(&cluster).await, || wanted(&cluster, &["a"]));
    let projector = eager(&cluster.client, &cluster).await;
    assert_eq!(
        projector.reconcile(desired()).await.unwrap_err().kind(),
        ErrorKind::NotOwned
    );
    assert_eq!(version(&cluster).await, before);

    let projector = projector.adopt(|key| key != "theirs");
    assert_eq!(
        projector
            .reconcile(desired())
            .await
            .unwrap()
            .count(Reason::Adopted),
        1
    );
    assert_eq!(
        (keys(&cluster).await, cluster.uid::<ConfigMap>(NAME).await),
        (vec!["a".into(), "theirs".into()], uid)
    );
    let rival = Projector::new(
        cluster.client.clone(),
        "rival",
        usage(&cluster.client, &cluster).await,
    )
    .adopt(|_| true);
    assert!(
        rival
            .reconcile(desired())
            .await
            .unwrap_err()
            .message()
            .contains(r#"projector of "test""#)
    );

    let controller = cluster
        .config_map("controller", json!({}))
        .await
        .controller_owner_ref(&());
    cluster
        .patch::<ConfigMap>(NAME, json!({"metadata": {"ownerReferences": [controller]}}))
        .await;
    assert!(
        projector
            .reconcile(desired())
            .await
            .unwrap_err()
            .message()
            .contains("its controller is")
    );
}

#[tokio::test]
async fn an_older_generation_cannot_remove_what_a_newer_one_wants() {
    let cluster = Cluster::shared().await;
    let projector = eager(&cluster.client, &cluster).await;
    let reconcile = async |owner: &ConfigMap, generation, keys: &[&str]| {
        let mut owner = owner.clone();
        owner.metadata.generation = Some(generation);
        projector
            .reconcile(Desired::new(wanted(&cluster, keys)).owned_by(&owner))
            .await
    };
    let owner = cluster.config_map("owner", json!({})).await;
    for generation in [1, 3, 3] {
        drop(reconcile(&owner, generation, &["a", "ca"]).await.unwrap());
    }
    assert_eq!(
        reconcile(&owner, 2, &["a"]).await.unwrap_err().kind(),
        ErrorKind::Conflict
    );
    assert_eq!(keys(&cluster).await, ["a", "ca"]);
    assert_eq!(
        cluster
            .get::<ConfigMap>(NAME)
            .await
            .unwrap()
            .owner_references(),
        [owner.controller_owner_ref(&()).unwrap()]
    );

    // The owner is deleted with its dependents orphaned, and made again.
    let successor = cluster.config_map("successor", json!({})).await;
    assert_eq!(
        reconcile(&successor, 1, &["a"]).await.unwrap_err().kind(),
        ErrorKind::NotOwned
    );
    cluster
        .patch::<ConfigMap>(NAME, json!({"metadata": {"ownerReferences": null}}))
        .await;
    assert_eq!(
        reconcile(&successor, 1, &["a"])
            .await
            .unwrap()
            .count(Reason::Removed),
        1
    );
    assert_eq!(
        reconcile(&owner, 4, &[]).await.unwrap_err().kind(),
        ErrorKind::NotOwned
    );
}

#[tokio::test]
async fn bad_input_is_a_clear_error_and_nothing_is_lost() {
    let cluster = Cluster::shared().await;
    let projector = eager(&cluster.client, &cluster).await;
    drop(projector.reconcile(wanted(&cluster, &["a"])).await.unwrap());
    let (before, map) = (version(&cluster).await, |fields| {
        Desired::new(cluster.object::<ConfigMap>(NAME, fields))
    });
    for (desired, words) in [
        (map(json!({"data": {"a/b": ""}})), r#"invalid key "a/b""#),
        (
            map(json!({})).fallback("..data", ""),
            r#"invalid key "..data""#,
        ),
        (
            map(json!({"data": {"a": ""}, "binaryData": {"a": ""}})),
            "both data and binaryData",
        ),
        (
            map(json!({"data": {"a": "x".repeat((1 << 20) + 1)}})),
            "1 MiB",
        ),
        (map(json!({"immutable": true})), "immutable"),
        (
            map(json!({})).owned_by(&ConfigMap::default()),
            "invalid owner",
        ),
        (Desired::new(ConfigMap::default()), "invalid namespace"),
        (Desired::new(cluster.get(NAME).await.unwrap()), "own label"),
    ] {
        let error = projector.reconcile(desired).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.message().contains(words),
            "{error}"
        );
    }
    let unnamed = Projector::new(
        cluster.client.clone(),
        "",
        usage(&cluster.client, &cluster).await,
    );
    assert!(
        unnamed
            .reconcile(wanted(&cluster, &[]))
            .await
            .unwrap_err()
            .message()
            .contains("invalid owner")
    );
    assert_eq!(version(&cluster).await, before);

    cluster
        .patch::<ConfigMap>(NAME, json!({"immutable": true}))
        .await;
    assert_eq!(
        projector
            .reconcile(wanted(&cluster, &["a"]))
            .await
            .unwrap()
            .changed(),
        0
    );
    for keys in [&["a", "b"][..], &[]] {
        assert!(
            projector
                .reconcile(wanted(&cluster, keys))
                .await
                .unwrap_err()
                .message()
                .ends_with("it is immutable")
        );
    }
    for marks in ["{", r#"{"format":2,"keys":["a"]}"#] {
        cluster
            .patch::<ConfigMap>(
                NAME,
                json!({"metadata": {"annotations": {"kube-steady/projection": marks}}}),
            )
            .await;
        assert!(
            projector
                .reconcile(wanted(&cluster, &[]))
                .await
                .unwrap_err()
                .message()
                .contains("cannot read the annotation")
        );
    }
    assert_eq!(keys(&cluster).await, ["a"]);

    let secrets = eager(&cluster.client, &cluster).await;
    drop(
        secrets
            .reconcile(cluster.object::<Secret>(NAME, json!({"type": "example.test/a"})))
            .await
            .unwrap(),
    );
    assert_eq!(
        secrets
            .reconcile(cluster.object::<Secret>(NAME, json!({"type": "example.test/b"})))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test]
async fn a_retired_key_that_fills_the_object_is_named_and_makes_room_when_it_goes() {
    let cluster = Cluster::shared().await;
    start_user(&cluster).await;
    let projector = eager(&cluster.client, &cluster).await;
    let large =
        |key: &str| cluster.object::<ConfigMap>(NAME, json!({"data": {key: "x".repeat(1 << 20)}}));
    drop(projector.reconcile(large("old")).await.unwrap());
    assert!(
        projector
            .reconcile(large("new"))
            .await
            .unwrap_err()
            .message()
            .contains("must stay (old)")
    );

    cluster.delete::<Pod>("user").await;
    let due = async || {
        projector
            .reconcile(large("new"))
            .await
            .unwrap_err()
            .report()
            .unwrap()
            .requeue_after()
    };
    eventually("the old key goes", async || due().await.is_some()).await;
    assert_eq!(
        subjects(
            &projector.reconcile(large("new")).await.unwrap(),
            Reason::Created
        ),
        ["new"]
    );
}

#[tokio::test]
async fn an_object_that_was_orphaned_is_not_tied_to_its_dying_owner_again() {
    let cluster = Cluster::shared().await;
    let (projector, owner) = (
        eager(&cluster.client, &cluster).await,
        cluster.config_map("owner", json!({})).await,
    );
    let owners_after = async |keys: &[&str]| {
        drop(
            projector
                .reconcile(Desired::new(wanted(&cluster, keys)).owned_by(&owner))
                .await
                .unwrap(),
        );
        cluster
            .get::<ConfigMap>(NAME)
            .await
            .unwrap()
            .owner_references()
            .len()
    };
    drop(projector.reconcile(wanted(&cluster, &["a"])).await.unwrap());
    assert_eq!(owners_after(&["a"]).await, 1);
    // What the garbage collector does for `--cascade=orphan`, before it lets the owner go.
    cluster
        .patch::<ConfigMap>(NAME, json!({"metadata": {"ownerReferences": null}}))
        .await;
    assert_eq!(
        (owners_after(&["a", "b"]).await, keys(&cluster).await.len()),
        (0, 2)
    );
}

#[tokio::test]
async fn an_owner_in_another_namespace_is_refused_and_a_cluster_scoped_one_is_not() {
    let cluster = Cluster::shared().await;
    let projector = eager(&cluster.client, &cluster).await;
    let desired = || Desired::new(wanted(&cluster, &["a"]));

    let elsewhere = cluster.sibling().await;
    let owner = elsewhere.config_map("owner", json!({})).await;
    let refused = projector.reconcile(desired().owned_by(&owner)).await;
    let error = refused.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.message().contains(&elsewhere.ns), "{error}");
    assert_eq!(cluster.get::<ConfigMap>(NAME).await, None);

    let owner = elsewhere.namespace().await.unwrap();
    let report = projector.reconcile(desired().owned_by(&owner)).await;
    assert_eq!(report.unwrap().count(Reason::Created), 1);
}

#[tokio::test]
async fn a_controller_is_known_by_its_group_kind_name_and_uid_whatever_its_version() {
    let cluster = Cluster::shared().await;
    let projector = eager(&cluster.client, &cluster).await;
    let owner = cluster.config_map("owner", json!({})).await;
    let desired = || Desired::new(wanted(&cluster, &["a"])).owned_by(&owner);
    drop(projector.reconcile(desired()).await.unwrap());

    for (field, value, expected) in [
        ("apiVersion", "v2", Ok(())),
        ("apiVersion", "example.test/v1", Err(ErrorKind::NotOwned)),
        ("kind", "Secret", Err(ErrorKind::NotOwned)),
        ("name", "another", Err(ErrorKind::NotOwned)),
    ] {
        let mut reference = json!(owner.controller_owner_ref(&()));
        reference[field] = value.into();
        let patch = json!({"metadata": {"ownerReferences": [reference]}});
        cluster.patch::<ConfigMap>(NAME, patch).await;
        let result = projector.reconcile(desired()).await;
        let outcome = result.map(drop).map_err(|error| error.kind());
        assert_eq!(outcome, expected, "{field}: {value}");
    }
}
