//! One reconcile of one cluster: its reads and writes, and their order.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::PartialObjectMeta,
    runtime::reflector::ObjectRef,
};
use kube_steady::{
    Cache, Error, ErrorKind, Report, Result,
    gate::{Gates, guarded},
    projection::{Desired, Projector, Workloads},
};
use serde_json::json;

use crate::{
    cluster::FoundationDBCluster,
    common,
    desired::{bad_spec, choose_stage, desired_config_map, desired_pods, desired_status},
    pods::{self, Rollout},
    stage::Stage,
};

/// A higher count is surely a typing error.
const MAX_PROCESSES: i64 = 1000;

pub struct Operator {
    pub client: Client,
    pub projector: Projector<ConfigMap, Workloads>,
    pub config_maps: Cache<ConfigMap>,
    pub pods: Cache<PartialObjectMeta<Pod>>,
    pub leadership: Gates,
    pub dry_run: bool,
}

impl Operator {
    pub async fn reconcile(&self, cluster: &FoundationDBCluster) -> Result<Report> {
        if cluster.metadata.deletion_timestamp.is_some() {
            return Ok(Report::default());
        }
        match self.converge(cluster).await {
            Err(error) if error.kind() == ErrorKind::NotOwned => {
                tracing::warn!(
                    cluster = cluster.name_any(),
                    "leaving this cluster alone: {error}"
                );
                Ok(Report::default())
            }
            result => result.inspect(common::warn_of_problems),
        }
    }

    async fn converge(&self, cluster: &FoundationDBCluster) -> Result<Report> {
        if cluster
            .counts()
            .values()
            .any(|count| *count > MAX_PROCESSES)
        {
            let why = format!("a process count is above {MAX_PROCESSES}");
            return Err(bad_spec(cluster, &why));
        }
        let config = self.own_config_map(cluster).await?;
        let existing = self.own_pods(cluster).await?;
        let target = Stage::target(cluster).map_err(|why| bad_spec(cluster, why))?;
        let stage = choose_stage(cluster, config.as_deref(), &existing, target)?;

        let config = desired_config_map(cluster, stage, config.as_deref())?;
        let desired = Desired::new(config).owned_by(cluster);
        let report = self.projector.reconcile(desired).await?;

        // The pods come after the ConfigMap, so that every key which a new pod lists is there.
        let desired = desired_pods(cluster, stage)?;
        let rollout = Rollout::new(&desired, &existing);
        self.roll(cluster, &desired, &rollout).await?;

        // The status comes last. The projector removes no key for a cluster that has changed since
        // it was read, and a new status is such a change.
        let is_done = stage == target && rollout.is_complete();
        self.update_status(cluster, stage, is_done).await?;
        Ok(report)
    }

    /// The ConfigMap, read live, since the stage is derived from it.
    async fn own_config_map(
        &self,
        cluster: &FoundationDBCluster,
    ) -> Result<Option<Arc<ConfigMap>>> {
        let name = cluster.config_map_name();
        let reference = ObjectRef::new(&name).within(&namespace(cluster));
        match self.config_maps.get_live(&reference).await? {
            Some(config) if !pods::is_ours(&*config, cluster) => Err(not_ours("ConfigMap", &name)),
            config => Ok(config),
        }
    }

    /// The pods, read live, since replacing one pod at a time must not rest on a cache.
    async fn own_pods(&self, cluster: &FoundationDBCluster) -> Result<Vec<Pod>> {
        let selector = format!("{}={}", pods::CLUSTER_NAME, cluster.name_any());
        let labelled = ListParams::default().labels(&selector);
        let api = self.pod_api(cluster);
        let existing = common::request("list pods", api.list(&labelled))
            .await?
            .items;
        if let Some(pod) = existing.iter().find(|pod| !pods::is_ours(*pod, cluster)) {
            return Err(not_ours("pod", &pod.name_any()));
        }
        // Someone else's pod may have one of our names without having the label.
        for process in cluster.processes() {
            let name = &process.pod_name;
            if !existing.iter().any(|pod| pod.name_any() == *name)
                && let Some(namesake) = self.read_pod(cluster, name).await?
                && !pods::is_ours(&*namesake, cluster)
            {
                return Err(not_ours("pod", name));
            }
        }
        Ok(existing)
    }

    /// Creates the missing pods, and replaces at most one.
    async fn roll(
        &self,
        cluster: &FoundationDBCluster,
        desired: &[Pod],
        rollout: &Rollout<'_>,
    ) -> Result<()> {
        for pod in &rollout.missing {
            self.create_pod(cluster, pod).await?;
        }
        let Some(victim) = rollout.next_victim() else {
            return Ok(());
        };
        // The spec that condemns the pod comes from a cache. If it is stale, the newer one will
        // trigger another reconcile.
        if !self.spec_is_current(cluster).await? {
            return Ok(());
        }
        self.delete_pod(cluster, victim).await?;

        // A pod that no node runs is gone at once. Otherwise its last event brings us back.
        let name = victim.name_any();
        if let Some(replacement) = desired.iter().find(|pod| pod.name_any() == name)
            && self.read_pod(cluster, &name).await?.is_none()
        {
            self.create_pod(cluster, replacement).await?;
        }
        Ok(())
    }

    /// A list by name is a consistent read, and needs only the right that the cache has anyway.
    async fn spec_is_current(&self, cluster: &FoundationDBCluster) -> Result<bool> {
        let by_name =
            ListParams::default().fields(&format!("metadata.name={}", cluster.name_any()));
        let api = self.cluster_api(cluster);
        let found = common::request("read the cluster", api.list_metadata(&by_name)).await?;
        Ok(found.iter().any(|live| {
            live.metadata.uid == cluster.metadata.uid
                && live.metadata.generation == cluster.metadata.generation
        }))
    }

    async fn read_pod(
        &self,
        cluster: &FoundationDBCluster,
        name: &str,
    ) -> Result<Option<Arc<PartialObjectMeta<Pod>>>> {
        let reference = ObjectRef::new(name).within(&namespace(cluster));
        self.pods.get_live(&reference).await
    }

    async fn create_pod(&self, cluster: &FoundationDBCluster, pod: &Pod) -> Result<()> {
        let api = self.pod_api(cluster);
        let what = format!("create pod {}", pod.name_any());
        self.write(&what, api.create(&PostParams::default(), pod))
            .await
    }

    #[expect(clippy::disallowed_methods, reason = "the delete has preconditions")]
    async fn delete_pod(&self, cluster: &FoundationDBCluster, pod: &Pod) -> Result<()> {
        let if_unchanged = DeleteParams::default().preconditions(Preconditions {
            uid: pod.uid(),
            resource_version: pod.resource_version(),
        });
        let api = self.pod_api(cluster);
        let name = pod.name_any();
        let what = format!("delete pod {name}");
        self.write(&what, api.delete(&name, &if_unchanged)).await
    }

    async fn update_status(
        &self,
        cluster: &FoundationDBCluster,
        stage: Stage,
        is_done: bool,
    ) -> Result<()> {
        let mut stored = cluster.status.clone().unwrap_or_default();
        let status = desired_status(cluster, stage, is_done, &stored);
        // The real CRD prunes the stage. Writing it again would not bring it back.
        if stored.stage.is_none() {
            stored.stage.clone_from(&status.stage);
        }
        if status == stored {
            return Ok(());
        }
        let api = self.cluster_api(cluster);
        let name = cluster.name_any();
        let patch = Patch::Merge(json!({"status": status}));
        let what = format!("show stage {stage:?} in the status of {name}");
        self.write(
            &what,
            api.patch_status(&name, &PatchParams::default(), &patch),
        )
        .await
    }

    /// Sends one of the operator's own writes, but not in a dry run or without the Lease.
    async fn write<T>(
        &self,
        what: &str,
        write: impl Future<Output = kube::Result<T>>,
    ) -> Result<()> {
        if !self.dry_run {
            guarded(&self.leadership, common::request(what, write)).await??;
        }
        tracing::info!(dry_run = self.dry_run, "{what}");
        Ok(())
    }

    fn pod_api(&self, cluster: &FoundationDBCluster) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &namespace(cluster))
    }

    fn cluster_api(&self, cluster: &FoundationDBCluster) -> Api<FoundationDBCluster> {
        Api::namespaced(self.client.clone(), &namespace(cluster))
    }
}

fn namespace(cluster: &FoundationDBCluster) -> String {
    cluster.namespace().unwrap_or_default()
}

fn not_ours(kind: &str, name: &str) -> Error {
    Error::new(
        ErrorKind::NotOwned,
        format!("this operator did not create the {kind} {name}"),
    )
}
