//! A CRD that cannot hold the status gives a clear error, and no loop.

use std::time::Duration;

use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use kube_steady::{
    ErrorKind,
    write::{StatusUpdate, StatusWriter},
};
use serde_json::{Value, json};
use support::{cluster::crd, eventually};

use super::{GROUP, NOTHING, cluster, sent};

/// Installs a CRD whose version `break_it` has edited, sees the error, and then mends the CRD.
async fn is_named_and_heals(kind: &str, break_it: fn(&mut Value), error: (ErrorKind, &str)) {
    let cluster = cluster().await;
    let sound = crd(GROUP, "v1", kind);
    let mut broken: Value = serde_json::from_str(&sound).unwrap();
    break_it(&mut broken["spec"]["versions"][0]);
    cluster.plane.apply(&broken.to_string()).await.unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", kind));
    let api = Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &cluster.ns, &resource);
    let new = DynamicObject::new("a", &resource);
    api.create(&Default::default(), &new).await.unwrap();

    let (faults, client) = cluster.faulty();
    let status = StatusWriter::new_with(client, resource).events("tester");
    let reconcile = async || {
        let update = StatusUpdate::new().condition("Ready", true, "Checked", "");
        let object = api.get("a").await.unwrap();
        status.set(&object, update.field("url", "a")).await
    };
    let first = reconcile().await.unwrap_err();
    assert_eq!(first.kind(), error.0, "{first}");
    assert!(first.message().contains(error.1), "{first}");
    assert_eq!(faults.writes().len(), 1);
    faults.clear();
    assert_eq!(reconcile().await.unwrap_err().message(), first.message());
    assert_eq!(sent(&faults), NOTHING);

    cluster.plane.apply(&sound).await.unwrap();
    eventually("the mended CRD takes the status", async || {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(60)).await;
        tokio::time::resume();
        reconcile().await.is_ok()
    })
    .await;
    assert_eq!(api.get("a").await.unwrap().data["status"]["url"], "a");
}

#[tokio::test]
async fn a_missing_status_subresource_is_named() {
    let break_it = |version: &mut Value| version["subresources"] = json!({});
    let error = (ErrorKind::NotServed, "has no status subresource");
    is_named_and_heals("Plain", break_it, error).await;
}

#[tokio::test]
async fn the_fields_that_a_schema_prunes_are_named() {
    let break_it = |version: &mut Value| {
        let object = |fields: Value| json!({"type": "object", "properties": fields});
        let text = json!({"type": "string"});
        let condition = object(json!({"type": text, "status": text, "lastTransitionTime": text}));
        let status = object(json!({"conditions": {"type": "array", "items": condition}}));
        version["schema"]["openAPIV3Schema"] = object(json!({"status": status}));
    };
    let fields = "status.conditions[].observedGeneration, status.conditions[].reason, status.url";
    is_named_and_heals("Strict", break_it, (ErrorKind::Invalid, fields)).await;
}

#[tokio::test]
async fn a_status_that_is_pruned_whole_is_named() {
    let break_it = |version: &mut Value| {
        version["schema"]["openAPIV3Schema"] = json!({"type": "object"});
    };
    let fields = "status.conditions, status.url";
    is_named_and_heals("Blank", break_it, (ErrorKind::Invalid, fields)).await;
}
