//! One reconcile of one cluster: its reads and writes, and their order.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::reflector::ObjectRef,
};
use kube_steady::{
    Cache, Error, ErrorKind, Report, Result,
    gate::{Gates, guarded},
    projection::{Desired, Projector, Workloads},
    write::{Observed, Outcome, Writer},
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

pub struct Context {
    pub client: Client,
    pub projector: Projector<ConfigMap, Workloads>,
    pub config_maps: Cache<ConfigMap>,
    pub pods: Writer<Pod>,
    pub lease: Gates,
    pub dry_run: bool,
}

impl Context {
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
        let api = Api::<Pod>::namespaced(self.client.clone(), &namespace(cluster));
        let existing = request("list pods", api.list(&labelled)).await?.items;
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
            self.create_pod(pod).await?;
        }
        let Some(victim) = rollout.next_victim() else {
            return Ok(());
        };
        if !self.delete_pod(cluster, victim).await? {
            return Ok(());
        }

        // A pod that no node runs is gone at once. Otherwise its last event brings us back.
        let name = victim.name_any();
        if let Some(replacement) = desired.iter().find(|pod| pod.name_any() == name)
            && self.read_pod(cluster, &name).await?.is_none()
        {
            self.create_pod(replacement).await?;
        }
        Ok(())
    }

    /// A list by name is a consistent read, and needs only the right that the cache has anyway.
    async fn spec_is_current(&self, cluster: &FoundationDBCluster) -> Result<bool> {
        let by_name =
            ListParams::default().fields(&format!("metadata.name={}", cluster.name_any()));
        let api = self.cluster_api(cluster);
        let found = request("read the cluster", api.list_metadata(&by_name)).await?;
        Ok(found.iter().any(|live| {
            live.metadata.uid == cluster.metadata.uid
                && live.metadata.generation == cluster.metadata.generation
        }))
    }

    async fn read_pod(
        &self,
        cluster: &FoundationDBCluster,
        name: &str,
    ) -> Result<Option<Observed<Pod>>> {
        let reference = ObjectRef::new(name).within(&namespace(cluster));
        self.pods.observe(&reference).await
    }

    async fn create_pod(&self, pod: &Pod) -> Result<()> {
        self.pods.create(pod).await?.into_result()?;
        tracing::info!(dry_run = self.dry_run, "create pod {}", pod.name_any());
        Ok(())
    }

    /// Whether the pod was deleted. It stays if it or the cluster's spec has changed since it was
    /// chosen, and that change triggers another reconcile.
    async fn delete_pod(&self, cluster: &FoundationDBCluster, victim: &Pod) -> Result<bool> {
        let name = victim.name_any();
        let Some(observed) = self.read_pod(cluster, &name).await? else {
            return Ok(false);
        };
        let is_unwanted = async |pod: &Pod| {
            let is_unchanged = pod.resource_version() == victim.resource_version();
            // The spec that condemns the pod comes from a cache.
            Ok(is_unchanged && self.spec_is_current(cluster).await?)
        };
        let outcome = self.pods.delete_if(observed, is_unwanted).await?;
        if let Outcome::Kept(_) = outcome {
            return Ok(false);
        }
        outcome.into_result()?;
        tracing::info!(dry_run = self.dry_run, "delete pod {name}");
        Ok(true)
    }

    /// A `StatusWriter` does not fit here. It needs `get` on clusters, which deployed Roles may
    /// lack, and it takes a field that the CRD prunes for an error.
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
        if !self.dry_run {
            let options = PatchParams::default();
            let write = api.patch_status(&name, &options, &patch);
            guarded(&self.lease, request(&what, write)).await??;
        }
        tracing::info!(dry_run = self.dry_run, "{what}");
        Ok(())
    }

    fn cluster_api(&self, cluster: &FoundationDBCluster) -> Api<FoundationDBCluster> {
        Api::namespaced(self.client.clone(), &namespace(cluster))
    }
}

/// One of the operator's own requests. kube sets no deadline.
async fn request<T>(what: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let Ok(result) = tokio::time::timeout(Duration::from_secs(15), request).await else {
        let message = format!("cannot {what}: no answer in time");
        return Err(Error::new(ErrorKind::Timeout, message));
    };
    result.map_err(|error| Error::from_kube(what, error))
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
