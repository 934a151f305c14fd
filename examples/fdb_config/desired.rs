//! What a cluster should look like next. Nothing in here sends a request.

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{ResourceExt, api::ObjectMeta};
use kube_steady::{Error, ErrorKind, Result, projection::not_mounting};

use crate::{
    cluster::{FoundationDBCluster, Generations, RequiredAddresses, Status},
    pods::{self, Rollout},
    stage::{CA_FILE, Stage},
};

/// The stage that the cluster is in, or the next on the way to `target` if its pods are ready for
/// that.
pub fn choose_stage(
    cluster: &FoundationDBCluster,
    config: Option<&ConfigMap>,
    existing: &[Pod],
    target: Stage,
) -> Result<Stage> {
    let from_config = config.and_then(Stage::observed);
    let from_pods = existing.iter().filter_map(pods::made_for).min();
    // A new cluster has nothing to stay compatible with, so it starts at its target.
    let stage = from_config.or(from_pods).unwrap_or(target);
    if stage == target || !Rollout::new(&desired_pods(cluster, stage)?, existing).is_complete() {
        return Ok(stage);
    }
    let next = stage.towards(target);
    let without_ca = not_mounting::<ConfigMap>(existing, &cluster.config_map_name(), CA_FILE);
    if next.listens_with_tls() && !without_ca.is_empty() {
        return Ok(stage);
    }
    tracing::info!(cluster = cluster.name_any(), "entering stage {next:?}");
    Ok(next)
}

pub fn desired_config_map(
    cluster: &FoundationDBCluster,
    stage: Stage,
    stored: Option<&ConfigMap>,
) -> Result<ConfigMap> {
    let mut data = stage.config(cluster);
    if let Some(ca) = cluster.ca() {
        data.insert(CA_FILE.into(), ca);
    } else if stage.has_certificates() {
        // On the way down the spec may have no CA any more, while new pods still mount it. Once no
        // new pod does, the key is no longer desired, and the projector keeps it for the old ones.
        let Some(last_ca) = stored.and_then(|it| it.data.as_ref()?.get(CA_FILE)) else {
            let why = "pods still need a CA, and the ConfigMap has lost it; put it back in \
                       trustedCAs";
            return Err(bad_spec(cluster, why));
        };
        data.insert(CA_FILE.into(), last_ca.clone());
    }
    Ok(ConfigMap {
        metadata: ObjectMeta {
            name: Some(cluster.config_map_name()),
            namespace: cluster.namespace(),
            labels: Some(pods::labels(cluster)),
            ..ObjectMeta::default()
        },
        data: Some(data),
        ..ConfigMap::default()
    })
}

pub fn desired_pods(cluster: &FoundationDBCluster, stage: Stage) -> Result<Vec<Pod>> {
    let failed = |error| Error::new(ErrorKind::Invalid, "cannot build a pod").with_source(error);
    cluster
        .processes()
        .iter()
        .map(|process| pods::build(cluster, process, stage).map_err(failed))
        .collect()
}

pub fn desired_status(
    cluster: &FoundationDBCluster,
    stage: Stage,
    is_done: bool,
    stored: &Status,
) -> Status {
    let mut generations = Generations {
        reconciled: stored.generations.reconciled,
        has_extra_listeners: None,
    };
    if is_done {
        generations.reconciled = cluster.metadata.generation;
    }
    if stage.listens_with_tls() && stage.listens_without_tls() {
        generations.has_extra_listeners = cluster.metadata.generation;
    }
    Status {
        required_addresses: RequiredAddresses {
            tls: stage.listens_with_tls(),
            non_tls: stage.listens_without_tls(),
        },
        connection_string: stage.connection_string(cluster),
        generations,
        stage: Some(format!("{stage:?}")),
    }
}

pub fn bad_spec(cluster: &FoundationDBCluster, why: &str) -> Error {
    let message = format!(
        "refusing the spec of {}/{}: {why}; its running configuration stays",
        cluster.namespace().unwrap_or_default(),
        cluster.name_any()
    );
    Error::new(ErrorKind::Invalid, message)
}
