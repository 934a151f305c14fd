//! What a cluster should look like next. Nothing in here sends a request.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{ResourceExt, api::ObjectMeta};
use kube_steady::Result;

use crate::{
    cluster::{FoundationDBCluster, Status},
    pods::{self, Rollout},
    stage::Stage,
};

/// The stage that the cluster is in. Once every pod is up to date and Ready, it is the next stage on the way to the
/// target.
pub fn choose_stage(
    cluster: &FoundationDBCluster,
    config: Option<&ConfigMap>,
    existing: &[Arc<Pod>],
) -> Result<Stage> {
    let target = Stage::target(cluster);
    let from_config = config.and_then(Stage::observed);
    let from_pods = existing.iter().filter_map(|pod| pods::made_for(pod)).min();
    // A new cluster has nothing to stay compatible with, so it starts at its target.
    let stage = from_config.or(from_pods).unwrap_or(target);
    let mounts_ca = stage.ca(cluster, config).is_some();
    if stage == target || !Rollout::new(cluster, stage, mounts_ca, existing)?.is_complete() {
        return Ok(stage);
    }
    let next = stage.towards(target);
    tracing::info!(cluster = cluster.name_any(), "entering stage {next:?}");
    Ok(next)
}

/// Once the CA is `None`, the projector keeps its key for as long as an old pod mounts it.
pub fn desired_config_map(
    cluster: &FoundationDBCluster,
    stage: Stage,
    ca: Option<&str>,
) -> ConfigMap {
    ConfigMap {
        metadata: ObjectMeta {
            name: Some(cluster.config_map_name()),
            namespace: cluster.namespace(),
            labels: Some(pods::labels(cluster)),
            ..ObjectMeta::default()
        },
        data: Some(stage.config(cluster, ca)),
        ..ConfigMap::default()
    }
}

pub fn status_edit(
    cluster: &FoundationDBCluster,
    stage: Stage,
    is_done: bool,
) -> impl Fn(&mut Status) + use<> {
    let generation = cluster.metadata.generation;
    let connection_string = stage.connection_string(cluster);
    let has_both_listeners = stage.listens_with_tls() && stage.listens_without_tls();
    move |status| {
        status.required_addresses.tls = stage.listens_with_tls();
        status.required_addresses.non_tls = stage.listens_without_tls();
        status.connection_string.clone_from(&connection_string);
        status.generations.has_extra_listeners = generation.filter(|_| has_both_listeners);
        if is_done {
            status.generations.reconciled = generation;
        }
    }
}
