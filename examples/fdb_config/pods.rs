//! The cluster's pods, and which one to replace next.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::{
    cluster::{FoundationDBCluster, Process},
    stage::{CA_FILE, CLUSTER_FILE, Stage, monitor_key},
};

pub const CLUSTER_NAME: &str = "foundationdb.org/fdb-cluster-name";
const PROCESS_CLASS: &str = "foundationdb.org/fdb-process-class";
const PROCESS_GROUP_ID: &str = "foundationdb.org/fdb-process-group-id";

/// The real operator's objects have the same owner and labels as ours, but for this one.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "fdb-config";

/// The stage that a pod was made for.
const STAGE: &str = "fdb-config/stage";

/// Whatever else of the spec a pod was made from.
const INPUTS: &str = "fdb-config/inputs";

pub fn labels(cluster: &FoundationDBCluster) -> BTreeMap<String, String> {
    BTreeMap::from([
        (CLUSTER_NAME.into(), cluster.name_any()),
        (MANAGED_BY.into(), MANAGER.into()),
    ])
}

/// Whether this operator made `object` for `cluster`.
pub fn is_ours(object: &impl Resource, cluster: &FoundationDBCluster) -> bool {
    // As for the garbage collector, the version in a reference does not matter.
    let group = format!("{}/", FoundationDBCluster::group(&()));
    let is_owned = object.owner_references().iter().any(|owner| {
        owner.api_version.starts_with(&group)
            && owner.kind == FoundationDBCluster::kind(&())
            && Some(&owner.name) == cluster.metadata.name.as_ref()
            && Some(&owner.uid) == cluster.metadata.uid.as_ref()
    });
    is_owned
        && object
            .labels()
            .get(MANAGED_BY)
            .is_some_and(|it| it == MANAGER)
}

pub fn made_for(pod: &Pod) -> Option<Stage> {
    Stage::parse(pod.annotations().get(STAGE)?)
}

fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|it| it.conditions.iter().flatten());
    !is_terminating(pod) && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

/// An evicted pod never runs again.
fn has_finished(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
    matches!(phase, Some("Failed" | "Succeeded"))
}

pub fn build(
    cluster: &FoundationDBCluster,
    process: &Process,
    stage: Stage,
) -> serde_json::Result<Pod> {
    let mut labels = labels(cluster);
    labels.insert(PROCESS_CLASS.into(), process.class.clone());
    labels.insert(PROCESS_GROUP_ID.into(), process.id.clone());
    let mut sidecar_args = Vec::new();
    if cluster.spec.sidecar_container.enable_tls && stage.has_certificates() {
        sidecar_args.push("--tls");
    }
    let version = &cluster.spec.version;
    let mounts = json!([{"name": "config-map", "mountPath": "/var/input-files"}]);
    serde_json::from_value(json!({
        "metadata": {
            "name": process.pod_name,
            "namespace": cluster.namespace(),
            "labels": labels,
            "annotations": {
                STAGE: format!("{stage:?}"),
                INPUTS: format!("{version} {}", sidecar_args.join(" ")),
            },
            "ownerReferences": [cluster.controller_owner_ref(&())],
        },
        "spec": {
            "hostname": process.pod_name.replace('.', "-"),
            "volumes": [{
                "name": "config-map",
                "configMap": {"name": cluster.config_map_name(), "items": items(process, stage)},
            }],
            "containers": [
                {
                    "name": "foundationdb",
                    "image": format!("foundationdb/foundationdb:{version}"),
                    "ports": ports(stage),
                    "volumeMounts": mounts,
                },
                {
                    "name": "foundationdb-kubernetes-sidecar",
                    "image": format!("foundationdb/foundationdb-kubernetes-sidecar:{version}-1"),
                    "args": sidecar_args,
                    "volumeMounts": mounts,
                },
            ],
        },
    }))
}

/// The keys that a pod requires. If one of them goes missing, its whole volume freezes.
fn items(process: &Process, stage: Stage) -> Vec<Value> {
    let mut items = vec![
        json!({"key": CLUSTER_FILE, "path": "fdb.cluster"}),
        json!({"key": monitor_key(&process.class), "path": "fdbmonitor.conf"}),
    ];
    if stage.has_certificates() {
        items.push(json!({"key": CA_FILE, "path": "ca.pem"}));
    }
    items
}

fn ports(stage: Stage) -> Vec<Value> {
    let mut ports = Vec::new();
    if stage.listens_with_tls() {
        ports.push(json!({"name": "tls", "containerPort": 4500}));
    }
    if stage.listens_without_tls() {
        ports.push(json!({"name": "non-tls", "containerPort": 4501}));
    }
    ports
}

/// How the pods that exist compare with those that should.
pub struct Rollout<'a> {
    pub missing: Vec<&'a Pod>,
    current: Vec<&'a Pod>,
    /// Outdated, finished, or one too many.
    unwanted: Vec<&'a Pod>,
}

impl<'a> Rollout<'a> {
    pub fn new(desired: &'a [Pod], existing: &'a [Pod]) -> Self {
        let mut missing: Vec<&Pod> = desired.iter().collect();
        let mut current = Vec::new();
        let mut unwanted = Vec::new();
        for pod in existing {
            let position = missing
                .iter()
                .position(|it| it.metadata.name == pod.metadata.name);
            match position.map(|at| missing.remove(at)) {
                Some(desired) if is_up_to_date(pod, desired) => current.push(pod),
                _ => unwanted.push(pod),
            }
        }
        Self {
            missing,
            current,
            unwanted,
        }
    }

    /// Every desired pod exists, is up to date and is Ready, and there is no other.
    pub fn is_complete(&self) -> bool {
        self.is_steady() && self.unwanted.is_empty()
    }

    /// The one pod that may go now: none until the last replacement is Ready, and one that is down
    /// anyway before one that serves.
    pub fn next_victim(&self) -> Option<&'a Pod> {
        if !self.is_steady() || self.unwanted.iter().any(|pod| is_terminating(pod)) {
            return None;
        }
        self.unwanted
            .iter()
            .copied()
            .min_by_key(|pod| is_ready(pod))
    }

    fn is_steady(&self) -> bool {
        self.missing.is_empty() && self.current.iter().all(|pod| is_ready(pod))
    }
}

fn is_up_to_date(pod: &Pod, desired: &Pod) -> bool {
    let agree_on = |name| pod.annotations().get(name) == desired.annotations().get(name);
    agree_on(STAGE) && agree_on(INPUTS) && !has_finished(pod)
}
