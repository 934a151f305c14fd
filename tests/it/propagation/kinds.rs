//! Kinds and copies that others write to as well.

use k8s_openapi::api::apps::v1::Deployment;
use kube_steady::{Reason::*, testing::Faults};

use super::*;
use support::cluster::{crd, pod_spec};

#[tokio::test]
async fn copies_a_typed_custom_kind() {
    #[derive(
        kube::CustomResource, Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize,
    )]
    #[kube(
        group = "typed.example.test",
        version = "v1",
        kind = "Gadget",
        namespaced,
        schema = "disabled"
    )]
    struct GadgetSpec {
        size: u8,
    }
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent
        .plane
        .apply(&crd("typed.example.test", "v1", "Gadget"))
        .await
        .unwrap();
    parent
        .create::<Gadget>("g", json!({"spec": {"size": 7}}))
        .await;
    assert_eq!(
        (
            family.sweep::<Gadget>().await,
            family.sweep::<Gadget>().await
        ),
        (vec![Created], vec![])
    );
    assert_eq!(
        child.get::<Gadget>("g").await.unwrap().spec,
        GadgetSpec { size: 7 }
    );
}

#[tokio::test]
async fn does_not_fight_the_deployment_controller_over_its_revision() {
    const REVISION: &str = "deployment.kubernetes.io/revision";
    let parent = Cluster::with_controllers().await;
    let child = parent.sibling().await;
    let family @ Family { parent, child, .. } = &Family {
        routes: Routes::from(&parent, &[&child]),
        parent,
        child,
    };
    let reaches = async |cluster: &Cluster<'_>, revision: &str| {
        let annotations = async || {
            cluster
                .get::<Deployment>("d")
                .await
                .unwrap()
                .annotations()
                .clone()
        };
        eventually("the controller has been there", async || {
            annotations()
                .await
                .get(REVISION)
                .is_some_and(|it| it == revision)
        })
        .await;
    };
    let template = json!({"metadata": {"labels": {"app": "d"}}, "spec": pod_spec(json!({}))});
    parent
        .create::<Deployment>(
            "d",
            json!({"spec": {"replicas": 0, "selector": {"matchLabels": {"app": "d"}}, "template": template}}),
        )
        .await;
    reaches(parent, "1").await;
    parent
        .patch::<Deployment>(
            "d",
            json!({"spec": {"template": {"metadata": {"labels": {"next": "1"}}}}}),
        )
        .await;
    reaches(parent, "2").await;
    assert_eq!(family.sweep::<Deployment>().await, [Created]);
    reaches(child, "1").await;
    assert_eq!(family.sweep::<Deployment>().await, []);
}

#[tokio::test]
async fn recreating_waits_quietly_for_a_finalizer_on_the_old_copy() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent
        .create::<Secret>("s", json!({"type": "example.test/old"}))
        .await;
    family.sweep::<Secret>().await;
    child
        .patch::<Secret>("s", json!({"metadata": {"finalizers": ["example.test/x"]}}))
        .await;
    parent.delete::<Secret>("s").await;
    parent
        .create::<Secret>("s", json!({"type": "example.test/new"}))
        .await;

    let faults = Faults::new();
    let sweep = async || {
        family
            .through::<Secret>(&faults.client(parent.client.clone()))
            .recreate(true)
            .sweep()
            .await
    };
    let waiting = sweep().await.unwrap();
    assert_eq!(
        (waiting.count(Deferred), waiting.requeue_after()),
        (1, None)
    );
    assert_eq!(
        faults
            .writes()
            .iter()
            .filter(|it| it.verb() == "delete")
            .count(),
        1
    );
    child
        .patch::<Secret>("s", json!({"metadata": {"finalizers": null}}))
        .await;
    assert_eq!(reasons(sweep().await), [Created]);
    assert_eq!(
        child.get::<Secret>("s").await.unwrap().type_.unwrap(),
        "example.test/new"
    );
}

#[tokio::test]
async fn a_copy_whose_marks_cannot_be_read_is_kept_and_reported() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    family.sweep::<ConfigMap>().await;
    parent.delete::<ConfigMap>("a").await;
    for marks in [json!("{"), json!(r#"{"format":2}"#), json!(null)] {
        let copy = child
            .patch::<ConfigMap>(
                "a",
                json!({"metadata": {"annotations": {"kube-steady/propagation": marks}}}),
            )
            .await;
        assert_eq!(
            (family.sweep::<ConfigMap>().await, child.get("a").await),
            (vec![NameTaken], Some(copy))
        );
    }
}

#[tokio::test]
async fn a_cache_that_shrinks_its_objects_is_refused() {
    let cache =
        Cache::<Secret>::builder(kube_steady::offline_client()).transform(|it| it.data = None);
    let error = support::soon(Propagator::new(cache, "test", Routes::default()).sweep())
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Invalid && error.message().contains("whole objects"),
        "{error}"
    );
}
