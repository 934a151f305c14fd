//! The cluster's pods, and which one to replace next.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use kube_steady::{
    Error, ErrorKind, Result,
    children::{Child, ChildSet},
};
use serde_json::{Value, json};

use crate::{
    cluster::{FoundationDBCluster, Process},
    stage::{CA_FILE, CLUSTER_FILE, Stage, monitor_key},
};

pub const CLUSTER_NAME: &str = "foundationdb.org/fdb-cluster-name";
const PROCESS_CLASS: &str = "foundationdb.org/fdb-process-class";
const PROCESS_GROUP_ID: &str = "foundationdb.org/fdb-process-group-id";

/// The real operator's objects have the same owner and labels as ours, except for this label.
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "fdb-config";

/// The stage that a pod was made for.
const STAGE: &str = "fdb-config/stage";

/// The other parts of the spec that a pod was made from.
const INPUTS: &str = "fdb-config/inputs";

pub fn labels(cluster: &FoundationDBCluster) -> BTreeMap<String, String> {
    BTreeMap::from([
        (CLUSTER_NAME.into(), cluster.name_any()),
        (MANAGED_BY.into(), MANAGER.into()),
    ])
}

/// Whether this operator made `object`.
pub fn is_ours(object: &impl Resource) -> bool {
    object
        .labels()
        .get(MANAGED_BY)
        .is_some_and(|it| it == MANAGER)
}

pub fn made_for(pod: &Pod) -> Option<Stage> {
    Stage::parse(pod.annotations().get(STAGE)?)
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|it| it.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

/// An evicted pod never runs again.
fn has_finished(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
    matches!(phase, Some("Failed" | "Succeeded"))
}

fn build(
    cluster: &FoundationDBCluster,
    process: &Process,
    stage: Stage,
    mounts_ca: bool,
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
            "labels": labels,
            "annotations": {
                STAGE: format!("{stage:?}"),
                INPUTS: format!("{version} {}", sidecar_args.join(" ")),
            },
        },
        "spec": {
            "hostname": process.pod_name.replace('.', "-"),
            "volumes": [{
                "name": "config-map",
                "configMap": {"name": cluster.config_map_name(), "items": items(process, mounts_ca)},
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

/// The keys that a pod requires. If one of them goes missing, the kubelet stops updating the whole volume.
fn items(process: &Process, mounts_ca: bool) -> Vec<Value> {
    let mut items = vec![
        json!({"key": CLUSTER_FILE, "path": "fdb.cluster"}),
        json!({"key": monitor_key(&process.class), "path": "fdbmonitor.conf"}),
    ];
    if mounts_ca {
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

/// The pods that should exist, beside those that do.
pub struct Rollout<'a> {
    /// Each desired pod, with the existing pod of that name.
    desired: Vec<(Pod, Option<&'a Pod>)>,
    surplus: Vec<&'a Pod>,
}

impl<'a> Rollout<'a> {
    pub fn new(
        cluster: &FoundationDBCluster,
        stage: Stage,
        mounts_ca: bool,
        existing: &'a [Arc<Pod>],
    ) -> Result<Self> {
        let mut by_name: BTreeMap<String, &Pod> = existing
            .iter()
            .map(|pod| (pod.name_any(), &**pod))
            .collect();
        let mut desired = Vec::new();
        for process in cluster.processes() {
            let pod = build(cluster, &process, stage, mounts_ca).map_err(|error| {
                Error::new(ErrorKind::Invalid, "cannot build a pod").with_source(error)
            })?;
            desired.push((pod, by_name.remove(&process.pod_name)));
        }
        Ok(Self {
            desired,
            surplus: by_name.into_values().collect(),
        })
    }

    /// Every desired pod exists, is up to date and is Ready, and there is no other.
    pub fn is_complete(&self) -> bool {
        let is_done = |(desired, pod): &(Pod, Option<&Pod>)| {
            pod.is_some_and(|pod| is_up_to_date(pod, desired) && is_ready(pod))
        };
        self.surplus.is_empty() && self.desired.iter().all(is_done)
    }

    /// The set for `Children`. A pod is replaced by leaving it out: `Children` deletes it once every
    /// pod in the set is Ready, and a later reconcile creates it again. The outdated pods that are
    /// down anyway go first, and then the others one at a time.
    pub fn next_step(self, children: &[Pod]) -> ChildSet {
        // `Children` prunes only what has its label, so a pod stays in the set until it has been taken over.
        let is_child = |pod: &Pod| children.iter().any(|it| it.uid() == pod.uid());
        let outdated = self.desired.iter().filter_map(|(desired, pod)| {
            pod.filter(|pod| is_child(pod) && !is_up_to_date(pod, desired))
        });
        let (serving, mut left_out): (Vec<&Pod>, Vec<&Pod>) =
            outdated.partition(|pod| is_ready(pod));
        if left_out.is_empty() && self.surplus.is_empty() {
            left_out.extend(serving.first());
        }

        let desired = self.desired.into_iter().map(|(desired, _)| desired);
        let kept = desired.filter(|desired| {
            !left_out
                .iter()
                .any(|it| it.name_any() == desired.name_any())
        });
        let not_taken_over = self
            .surplus
            .into_iter()
            .filter(|pod| !is_child(pod))
            .cloned();
        let pods = kept
            .chain(not_taken_over)
            .map(|pod| Child::from(pod).create_only());
        ChildSet::new().with_all(pods).then()
    }
}

fn is_up_to_date(pod: &Pod, desired: &Pod) -> bool {
    let agree_on = |name| pod.annotations().get(name) == desired.annotations().get(name);
    let keys = |pod: &Pod| json!(pod.spec)["volumes"][0]["configMap"]["items"].take();
    agree_on(STAGE) && agree_on(INPUTS) && keys(pod) == keys(desired) && !has_finished(pod)
}
