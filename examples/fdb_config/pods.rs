//! The cluster's pods, and which one to replace next.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use serde_json::json;

use crate::{
    cluster::{FoundationDBCluster, Process},
    stage::{CA_FILE, CLUSTER_FILE, Stage, monitor_key},
};

pub const CLUSTER_NAME: &str = "foundationdb.org/fdb-cluster-name";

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

pub fn is_ours(pod: &impl Resource, cluster: &FoundationDBCluster) -> bool {
    let owned = pod
        .owner_references()
        .iter()
        .any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref());
    owned && pod.labels().get(MANAGED_BY).is_some_and(|it| it == MANAGER)
}

pub fn made_for(pod: &Pod) -> Option<Stage> {
    Stage::parse(pod.annotations().get(STAGE)?)
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

/// An evicted pod never runs again.
fn has_finished(pod: &Pod) -> bool {
    pod.status
        .as_ref()
        .is_some_and(|it| matches!(it.phase.as_deref(), Some("Failed" | "Succeeded")))
}

pub fn build(
    cluster: &FoundationDBCluster,
    process: &Process,
    stage: Stage,
) -> serde_json::Result<Pod> {
    let mut labels = labels(cluster);
    labels.insert(
        "foundationdb.org/fdb-process-class".into(),
        process.class.clone(),
    );
    labels.insert(
        "foundationdb.org/fdb-process-group-id".into(),
        process.id.clone(),
    );
    let mut items = vec![
        json!({"key": CLUSTER_FILE, "path": "fdb.cluster"}),
        json!({"key": monitor_key(&process.class), "path": "fdbmonitor.conf"}),
    ];
    items.extend(
        stage
            .has_certificates()
            .then(|| json!({"key": CA_FILE, "path": "ca.pem"})),
    );
    let listeners = [
        ("tls", 4500, stage.listens_with_tls()),
        ("non-tls", 4501, stage.listens_without_tls()),
    ];
    let ports: Vec<_> = listeners
        .iter()
        .filter(|(.., open)| *open)
        .map(|(name, port, _)| json!({"name": name, "containerPort": port}))
        .collect();
    let (version, mounts) = (
        &cluster.spec.version,
        json!([{"name": "config-map", "mountPath": "/var/input-files"}]),
    );
    let sidecar_args: Vec<&str> = (cluster.spec.sidecar_container.enable_tls
        && stage.has_certificates())
    .then_some("--tls")
    .into_iter()
    .collect();
    serde_json::from_value(json!({
        "metadata": {
            "name": process.pod,
            "namespace": cluster.namespace(),
            "labels": labels,
            "annotations": {STAGE: format!("{stage:?}"), INPUTS: format!("{version} {}", sidecar_args.join(" "))},
            "ownerReferences": [cluster.controller_owner_ref(&())],
        },
        "spec": {
            "hostname": process.pod.replace('.', "-"),
            "volumes": [{"name": "config-map", "configMap": {"name": cluster.config_map_name(), "items": items}}],
            "containers": [
                {"name": "foundationdb", "image": format!("foundationdb/foundationdb:{version}"), "ports": ports, "volumeMounts": mounts},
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

/// How the pods that exist compare with those that should.
pub struct Rollout<'a> {
    pub missing: Vec<&'a Pod>,
    current: Vec<&'a Pod>,
    /// Outdated, finished, or one too many.
    unwanted: Vec<&'a Pod>,
}

impl<'a> Rollout<'a> {
    pub fn new(expected: &'a [Pod], existing: &'a [Pod]) -> Self {
        let same_name = |a: &Pod, b: &Pod| a.metadata.name == b.metadata.name;
        let same_make = |a: &Pod, b: &Pod| {
            [STAGE, INPUTS]
                .iter()
                .all(|name| a.annotations().get(*name) == b.annotations().get(*name))
        };
        let (current, unwanted) = existing.iter().partition(|pod| {
            !has_finished(pod)
                && expected
                    .iter()
                    .any(|it| same_name(it, pod) && same_make(it, pod))
        });
        let missing = expected
            .iter()
            .filter(|pod| !existing.iter().any(|it| same_name(it, pod)))
            .collect();
        Self {
            missing,
            current,
            unwanted,
        }
    }

    /// Every expected pod exists, is up to date and is Ready, and there is no other.
    pub fn is_complete(&self) -> bool {
        self.is_steady() && self.unwanted.is_empty()
    }

    /// The one pod that may go now: none until the last replacement is Ready, and one that is down
    /// anyway before one that serves.
    pub fn next_victim(&self) -> Option<&'a Pod> {
        let leaving = self
            .unwanted
            .iter()
            .any(|pod| pod.metadata.deletion_timestamp.is_some());
        self.unwanted
            .iter()
            .copied()
            .min_by_key(|pod| is_ready(pod))
            .filter(|_| self.is_steady() && !leaving)
    }

    fn is_steady(&self) -> bool {
        self.missing.is_empty() && self.current.iter().all(|pod| is_ready(pod))
    }
}
