//! One reconcile of one cluster: its reads and writes, and their order.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{ResourceExt, runtime::reflector::ObjectRef};
use kube_steady::{
    Cache, Report, Result,
    children::Children,
    projection::{Desired, Projector, Workloads},
    write::{StatusUpdate, StatusWriter},
};

use crate::{
    cluster::FoundationDBCluster,
    common,
    desired::{choose_stage, desired_config_map, status_edit},
    pods::{self, Rollout},
    stage::Stage,
};

pub struct Context {
    /// These two caches have every object with a cluster's label, whichever operator made it.
    pub config_maps: Cache<ConfigMap>,
    pub pods: Cache<Pod>,
    pub projector: Projector<ConfigMap, Workloads>,
    pub children: Children<FoundationDBCluster>,
    pub status: StatusWriter<FoundationDBCluster>,
}

impl Context {
    pub async fn reconcile(&self, cluster: &FoundationDBCluster) -> Result<Report> {
        let name = cluster.name_any();
        let namespace = cluster.namespace().unwrap_or_default();
        let config = ObjectRef::new(&cluster.config_map_name()).within(&namespace);
        let config = self.config_maps.get(&config)?;
        let existing = self.pods.by_index_in(&namespace, "cluster", &name)?;

        // The real operator's objects have the same controller as ours, so `Children` would take them over.
        if !config.as_deref().is_none_or(pods::is_ours)
            || !existing.iter().all(|it| pods::is_ours(&**it))
        {
            tracing::warn!(
                cluster = name,
                "leaving this cluster alone: another operator made its ConfigMap or pods"
            );
            return Ok(Report::default());
        }
        if cluster.metadata.deletion_timestamp.is_some() {
            return Ok(Report::default());
        }
        let report = self.converge(cluster, config.as_deref(), &existing).await?;
        common::warn_of_problems(&report);
        Ok(report)
    }

    async fn converge(
        &self,
        cluster: &FoundationDBCluster,
        config: Option<&ConfigMap>,
        existing: &[Arc<Pod>],
    ) -> Result<Report> {
        cluster.validate()?;
        let stage = choose_stage(cluster, config, existing)?;
        let ca = stage.ca(cluster, config);
        let ca = ca.as_deref();

        // The ConfigMap comes first, so that every key which a new pod lists is there.
        let config = Desired::new(desired_config_map(cluster, stage, ca)).owned_by(cluster);
        let keys = self.projector.reconcile(config).await?;

        let rollout = Rollout::new(cluster, stage, ca.is_some(), existing)?;
        let is_done = stage == Stage::target(cluster) && rollout.is_complete();
        let desired = rollout.next_step(&self.children.list(cluster)?);
        let pods = self.children.reconcile(cluster, desired).await;

        // Version 0.2 of this operator stored `stage`, which would now go out of date.
        let update = StatusUpdate::new()
            .field("stage", ())
            .edit(status_edit(cluster, stage, is_done));
        self.status.set(cluster, update).await?;
        Report::combine([Ok(keys), pods])
    }
}
