//! What an external provisioner does with claims and volumes. kube-controller-manager does the
//! rest: it asks for a volume, binds it, protects what is in use, and releases the volume.

use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube_client::{Client, Result, api::Patch};
use serde_json::{Value, json};

use super::{api, dispatch::NextStep};
use crate::testing::yaml::text;

const DRIVER: &str = "kube-steady.test";

/// kube-controller-manager puts this annotation on a claim for which it wants a new volume.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

/// The scheduler puts this annotation on a claim that was waiting for its first consumer.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

pub(super) async fn create_default_class(client: &Client) -> Result<()> {
    let annotations = json!({"storageclass.kubernetes.io/is-default-class": "true"});
    let class = json!({
        "metadata": {"name": "standard", "annotations": annotations},
        "provisioner": DRIVER,
        "allowVolumeExpansion": true,
    });
    api::create::<StorageClass>(client, class).await
}

async fn class_of(client: &Client, claim: &Value) -> Result<Option<Value>> {
    match text(&claim["spec"]["storageClassName"]) {
        "" => Ok(None),
        name => api::get(&api::of::<StorageClass>(client, ""), name).await,
    }
}

/// Whether the claim gets no volume until a node is selected for it.
pub(super) async fn awaits_consumer(client: &Client, claim: &Value) -> Result<bool> {
    if !claim["metadata"]["annotations"][SELECTED_NODE].is_null() || is_assigned(claim) {
        return Ok(false);
    }
    let class = class_of(client, claim).await?;
    Ok(class.is_some_and(|class| class["volumeBindingMode"] == "WaitForFirstConsumer"))
}

pub(super) async fn select_node(client: &Client, claim: &Value, node: &str) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {SELECTED_NODE: node}}}));
    api::of::<PersistentVolumeClaim>(client, api::namespace(claim))
        .patch(api::name(claim), &Default::default(), &patch)
        .await
        .map(drop)
}

fn is_assigned(claim: &Value) -> bool {
    claim["spec"]["volumeName"].is_string()
}

pub(super) async fn step_claim(client: &Client, claim: &Value) -> Result<NextStep> {
    let volume = format!("pvc-{}", text(&claim["metadata"]["uid"]));
    let size = json!({"storage": claim["spec"]["resources"]["requests"]["storage"]});
    let wants_volume = claim["metadata"]["annotations"][PROVISIONER].is_string()
        && !is_assigned(claim)
        && !api::is_being_deleted(claim);
    // Our volumes have exactly the size that was requested, and the server lets a request only
    // grow, under a class that allows it. So any difference is an expansion.
    let wants_more = claim["spec"]["volumeName"] == volume
        && claim["status"]["phase"] == "Bound"
        && claim["status"]["capacity"] != size;
    if wants_volume {
        provision(client, claim, &volume, size).await?;
    } else if wants_more {
        let patch = Patch::Merge(json!({"spec": {"capacity": size}}));
        api::of::<PersistentVolume>(client, "")
            .patch(&volume, &Default::default(), &patch)
            .await?;
        api::set_status::<PersistentVolumeClaim>(client, claim, json!({"capacity": size})).await?;
    }
    Ok(NextStep::OnChange)
}

/// Creates a volume that is reserved for the claim, whichever provisioner its class names.
async fn provision(client: &Client, claim: &Value, name: &str, size: Value) -> Result<()> {
    let Some(class) = class_of(client, claim).await? else {
        return Ok(());
    };
    let volume = json!({
        "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER}},
        "spec": {
            "capacity": size,
            "accessModes": claim["spec"]["accessModes"],
            "volumeMode": claim["spec"]["volumeMode"],
            "volumeAttributesClassName": claim["spec"]["volumeAttributesClassName"],
            "storageClassName": api::name(&class),
            "persistentVolumeReclaimPolicy": class["reclaimPolicy"],
            "csi": {"driver": DRIVER, "volumeHandle": name},
            "claimRef": {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "namespace": api::namespace(claim),
                "name": api::name(claim),
                "uid": claim["metadata"]["uid"],
            },
        },
    });
    api::create::<PersistentVolume>(client, volume).await
}

pub(super) async fn step_volume(client: &Client, volume: &Value) -> Result<NextStep> {
    if volume["spec"]["csi"]["driver"] == DRIVER
        && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
        && volume["status"]["phase"] == "Released"
        && !api::is_being_deleted(volume)
    {
        api::delete::<PersistentVolume>(client, volume).await?;
    }
    Ok(NextStep::OnChange)
}
