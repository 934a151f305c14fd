//! What a released version stored in a cluster, every later one reads.

use std::time::Duration;

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::ResourceExt;
use kube_steady::{
    Cache, ErrorKind, ReadinessGate, Reason,
    gate::State,
    leadership::Leadership,
    projection::{Desired, Projector, Workloads},
    propagation::Propagator,
};
use serde_json::json;
use support::{Cluster, LONG};

use crate::{cache::reaches, propagation::Routes};

const PROJECTED_OWNER: &str = "0b5e6c0e-3c1f-4f0a-9c55-6f1d2f0f7a11";

async fn stored(sample: &str) -> (Cluster<'static>, Cluster<'static>) {
    let (cluster, origin) = (Cluster::shared().await, Cluster::shared().await);
    cluster
        .plane
        .apply(
            &sample
                .replace("NAMESPACE", &cluster.ns)
                .replace("ORIGIN", &origin.ns),
        )
        .await
        .unwrap();
    (cluster, origin)
}

#[tokio::test]
async fn reads_a_projected_object_of_format_1() {
    // The owner is read live before a key goes, so the sample gets the UID of a real owner.
    let owners = Cluster::shared().await;
    let owner = owners.namespace().await.unwrap();
    let sample = include_str!("../format-1/projected.json");
    let (cluster, _) =
        stored(&sample.replace(PROJECTED_OWNER, owner.metadata.uid.as_ref().unwrap())).await;
    let usage = Workloads::builder(cluster.client.clone())
        .namespaces([&cluster.ns])
        .start();
    let projector = Projector::new(cluster.client.clone(), "my-operator", usage)
        .grace(Duration::from_secs(3600));
    let desired = |generation: i64| {
        Desired::new(cluster.object::<ConfigMap>("projected", json!({"data": {"wanted": "1"}})))
            .owned_by(&owner)
            .generation(generation)
    };
    assert_eq!(
        projector.reconcile(desired(6)).await.unwrap_err().kind(),
        ErrorKind::Conflict
    );
    assert_eq!(
        projector
            .reconcile(desired(7))
            .await
            .unwrap()
            .count(Reason::Removed),
        1,
        "the mark's grace period is long over"
    );
    assert!(
        cluster
            .data("projected")
            .await
            .keys()
            .eq(["theirs", "wanted"])
    );
}

#[tokio::test]
async fn reads_a_copy_of_format_1() {
    let (cluster, origin) = stored(include_str!("../format-1/copy.json")).await;
    origin
        .create::<ConfigMap>("copy", json!({"metadata": {"labels": {"team": "a"}, "annotations": {"note": "a"}}, "data": {"key": "value"}}))
        .await;
    let cache = || {
        Cache::<ConfigMap>::builder(cluster.client.clone()).namespaces([&cluster.ns, &origin.ns])
    };
    let sweep = async || {
        Propagator::new(cache(), "my-operator", Routes::from(&origin, &[&cluster]))
            .sweep()
            .await
            .unwrap()
    };
    assert_eq!(
        sweep().await.to_string(),
        "0 changed, 1 kept, 0 failed (1 current)"
    );

    origin
        .patch::<ConfigMap>(
            "copy",
            json!({"metadata": {"labels": null, "annotations": null}}),
        )
        .await;
    assert_eq!(sweep().await.count(Reason::Updated), 1);
    let copy = cluster.get::<ConfigMap>("copy").await.unwrap();
    assert!(
        copy.labels()
            .keys()
            .eq(["kube-steady/propagator", "theirs"])
            && !copy.annotations().contains_key("note")
    );
    origin.delete::<ConfigMap>("copy").await;
    assert_eq!(sweep().await.count(Reason::Removed), 1);
}

#[tokio::test]
async fn reads_a_lease_of_format_1_and_does_not_trust_its_clock() {
    let (cluster, _) = stored(include_str!("../format-1/lease.json")).await;
    let leadership = Leadership::builder(cluster.client.clone(), &cluster.ns, "lease").start();
    reaches(&leadership, State::Standby).await;
    leadership.ready(LONG).await.unwrap();
    assert_eq!(
        cluster
            .get::<Lease>("lease")
            .await
            .unwrap()
            .spec
            .unwrap()
            .lease_transitions,
        Some(5)
    );
}

#[tokio::test]
async fn the_marks_of_a_projector_that_prunes_metadata_are_still_format_1() {
    let cluster = Cluster::shared().await;
    let usage = Workloads::builder(cluster.client.clone())
        .namespaces([&cluster.ns])
        .start();
    let projector = Projector::new(cluster.client.clone(), "my-operator", usage);
    let fields = json!({"metadata": {"labels": {"team": "a"}}, "data": {"key": "1"}});
    let desired = cluster.object::<ConfigMap>("projected", fields);
    let marks_after = async |projector: &Projector<ConfigMap, Workloads>| {
        drop(projector.reconcile(desired.clone()).await.unwrap());
        let stored = cluster.get::<ConfigMap>("projected").await.unwrap();
        stored.annotations()["kube-steady/projection"].clone()
    };
    let marks = marks_after(&projector).await;
    assert_eq!(marks, r#"{"format":1,"keys":["key"],"labels":["team"]}"#);
}

#[tokio::test]
async fn reads_a_child_of_format_1() {
    use k8s_openapi::api::core::v1::Secret;
    use kube::api::{Patch, PatchParams};
    use kube_steady::children::{ChildSet, Children};

    // The digest covers the namespace and the parent's UID, so both are those of the sample.
    let cluster = Cluster::shared().await.sibling_named("format-1").await;
    let sample: ConfigMap = serde_json::from_str(include_str!("../format-1/child.json")).unwrap();
    let metadata = json!({"uid": sample.owner_references()[0].uid, "resourceVersion": "1"});
    let parent: Secret = cluster.object("parent", json!({"metadata": metadata}));
    let manager = PatchParams::apply("my-operator");
    let api = cluster.api::<ConfigMap>();
    api.patch("child", &manager, &Patch::Apply(sample))
        .await
        .unwrap();

    let builder =
        Children::builder(cluster.client.clone(), "my-operator").namespaces([&cluster.ns]);
    let desired = ChildSet::new().with(crate::children::map("child", json!({"key": "value"})));
    let report = builder
        .kind::<ConfigMap>()
        .start()
        .reconcile(&parent, desired)
        .await;
    assert_eq!(report.unwrap().count(Reason::Current), 1);
}
