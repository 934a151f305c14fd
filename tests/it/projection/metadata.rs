//! Labels and annotations that the desired object drops, and how a fallback is stored.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::*;

/// A ConfigMap that has each of `names` as a label and as an annotation.
fn tagged(cluster: &Cluster<'_>, names: &[&str]) -> ConfigMap {
    let mut map = wanted(cluster, &["a"]);
    for name in names {
        map.labels_mut().insert(name.to_string(), "1".into());
        map.annotations_mut().insert(name.to_string(), "1".into());
    }
    map
}

/// The stored labels but for the projector's own, having checked that the annotations agree.
async fn tags(cluster: &Cluster<'_>) -> Vec<String> {
    let mut stored = cluster.get::<ConfigMap>(NAME).await.unwrap();
    stored.labels_mut().remove("kube-steady/projector").unwrap();
    stored
        .annotations_mut()
        .remove("kube-steady/projection")
        .unwrap();
    assert_eq!(stored.labels(), stored.annotations());
    stored.labels().keys().cloned().collect()
}

async fn tag_by_hand(cluster: &Cluster<'_>, name: &str) {
    let patch = json!({"metadata": {"labels": {name: "1"}, "annotations": {name: "1"}}});
    cluster.patch::<ConfigMap>(NAME, patch).await;
}

#[tokio::test]
async fn dropped_labels_and_annotations_go_only_if_they_are_ours() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    // Each pass is by a new projector, so all that it knows is on the object.
    let pass = async |names: &[&str]| {
        let projector = eager(&client, &cluster).await;
        projector.reconcile(tagged(&cluster, names)).await.unwrap()
    };

    drop(pass(&["dropped", "kept"]).await);
    tag_by_hand(&cluster, "theirs").await;
    assert_eq!(pass(&["kept"]).await.count(Reason::Updated), 1);
    assert_eq!(tags(&cluster).await, ["kept", "theirs"]);

    // A name that we have given up is free for others.
    tag_by_hand(&cluster, "dropped").await;
    faults.clear();
    drop(pass(&["kept"]).await);
    assert_eq!(faults.writes(), []);

    assert_eq!(tags(&cluster).await, ["dropped", "kept", "theirs"]);
}

#[tokio::test]
async fn a_fallback_is_text_where_it_can_be_and_binary_where_it_cannot() {
    let cluster = Cluster::shared().await;
    let user = json!({"spec": mounting(NAME, &["text", "bytes"])});
    cluster.pod_with("user", user).await;
    let desired = Desired::new(wanted(&cluster, &[]))
        .fallback("text", "é")
        .fallback("bytes", [0xff]);
    let projector = eager(&cluster.client, &cluster).await;
    drop(projector.reconcile(desired).await.unwrap());
    let stored = json!(cluster.get::<ConfigMap>(NAME).await);
    assert_eq!(stored["data"], json!({"text": "é"}));
    assert_eq!(stored["binaryData"], json!({"bytes": "/w=="}));
}

#[tokio::test]
async fn a_secrets_fallback_of_any_bytes_serves_an_environment_variable() {
    let cluster = Cluster::shared().await;
    let from = json!({"secretKeyRef": {"name": NAME, "key": "bytes"}});
    let container = json!({"env": [{"name": "V", "valueFrom": from}]});
    cluster
        .pod_with("user", json!({"spec": {"containers": [container]}}))
        .await;
    let desired = Desired::new(cluster.object::<Secret>(NAME, json!({}))).fallback("bytes", [0xff]);
    let projector = eager(&cluster.client, &cluster).await;
    drop(projector.reconcile(desired.clone()).await.unwrap());
    let report = projector.reconcile(desired).await.unwrap();
    assert_eq!(report.count(Reason::Missing), 0);
    let stored = json!(cluster.get::<Secret>(NAME).await);
    assert_eq!(stored["data"], json!({"bytes": "/w=="}));
}
