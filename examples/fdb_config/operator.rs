//! One reconcile of one cluster.

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, Preconditions},
    core::PartialObjectMeta,
    runtime::reflector::ObjectRef,
};
use kube_steady::{
    Cache, Error, ErrorKind, Report, Result,
    gate::{Gates, guarded},
    projection::{Desired, Projector, Workloads, not_mounting},
};
use serde_json::json;

use crate::{
    cluster::{FoundationDBCluster, Generations, RequiredAddresses, Status},
    common,
    pods::{self, Rollout},
    stage::{CA_FILE, Stage},
};

/// More is surely a typing error.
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
        let namespace = cluster.namespace().unwrap_or_default();
        let refuse = |why: &str| {
            let message = format!(
                "refusing the spec of {namespace}/{}: {why}; its running configuration stays",
                cluster.name_any()
            );
            Error::new(ErrorKind::Invalid, message)
        };
        if cluster
            .counts()
            .values()
            .any(|count| *count > MAX_PROCESSES)
        {
            return Err(refuse(&format!("a process count is above {MAX_PROCESSES}")));
        }
        let config = self
            .config_maps
            .get_live(&ObjectRef::new(&cluster.config_map_name()).within(&namespace))
            .await?;
        if config
            .as_ref()
            .is_some_and(|config| !pods::is_ours(&**config, cluster))
        {
            return Err(not_ours("ConfigMap", &cluster.config_map_name()));
        }
        let existing = self.own_pods(cluster).await?;
        let target = Stage::target(cluster).map_err(refuse)?;

        // A new cluster has nothing to stay compatible with.
        let observed = config
            .as_deref()
            .and_then(Stage::observed)
            .or_else(|| existing.iter().filter_map(pods::made_for).min());
        let mut stage = observed.unwrap_or(target);
        let have_the_ca =
            not_mounting::<ConfigMap>(&existing, &cluster.config_map_name(), CA_FILE).is_empty();
        let next = stage.towards(target);
        if next != stage
            && Rollout::new(&expected(cluster, stage)?, &existing).is_complete()
            && (have_the_ca || !next.listens_with_tls())
        {
            tracing::info!(cluster = cluster.name_any(), "entering stage {next:?}");
            stage = next;
        }

        let mut data = stage.config(cluster);
        // On the way down the spec may have no CA any more, and new pods still mount it. Once no new
        // pod does, the key is no longer desired, and the projector keeps it for the old ones.
        let last_ca = config
            .as_ref()
            .and_then(|it| it.data.as_ref()?.get(CA_FILE).cloned())
            .filter(|_| stage.has_certificates());
        match cluster.ca().or(last_ca) {
            Some(ca) => drop(data.insert(CA_FILE.into(), ca)),
            None if stage.has_certificates() => {
                return Err(refuse(
                    "pods still need a CA, and the ConfigMap has lost it; put it back in trustedCAs",
                ));
            }
            None => {}
        }
        let metadata = ObjectMeta {
            name: Some(cluster.config_map_name()),
            namespace: Some(namespace.clone()),
            labels: Some(pods::labels(cluster)),
            ..Default::default()
        };
        let desired = Desired::new(ConfigMap {
            metadata,
            data: Some(data),
            ..Default::default()
        })
        .owned_by(cluster);
        let report = self.projector.reconcile(desired).await?;

        // Only now: every key that the new pods list is there.
        let expected = expected(cluster, stage)?;
        let rollout = Rollout::new(&expected, &existing);
        self.roll(cluster, &expected, &rollout).await?;
        self.publish(cluster, stage, stage == target && rollout.is_complete())
            .await?;
        Ok(report)
    }

    /// Read live, since replacing one pod at a time must not rest on a cache.
    async fn own_pods(&self, cluster: &FoundationDBCluster) -> Result<Vec<Pod>> {
        let labelled =
            ListParams::default().labels(&format!("{}={}", pods::CLUSTER_NAME, cluster.name_any()));
        let existing = common::request("list pods", self.api(cluster).list(&labelled))
            .await?
            .items;
        if let Some(pod) = existing.iter().find(|pod| !pods::is_ours(*pod, cluster)) {
            return Err(not_ours("pod", &pod.name_any()));
        }
        for process in cluster
            .processes()
            .iter()
            .filter(|it| !existing.iter().any(|pod| pod.name_any() == it.pod))
        {
            let namesake = self
                .pods
                .get_live(
                    &ObjectRef::new(&process.pod).within(&cluster.namespace().unwrap_or_default()),
                )
                .await?;
            if namesake.is_some_and(|pod| !pods::is_ours(&*pod, cluster)) {
                return Err(not_ours("pod", &process.pod));
            }
        }
        Ok(existing)
    }

    async fn roll(
        &self,
        cluster: &FoundationDBCluster,
        expected: &[Pod],
        rollout: &Rollout<'_>,
    ) -> Result<()> {
        let (api, options) = (self.api(cluster), Default::default());
        for pod in &rollout.missing {
            self.write(
                &format!("create pod {}", pod.name_any()),
                api.create(&options, pod),
            )
            .await?;
        }
        let Some(victim) = rollout.next_victim() else {
            return Ok(());
        };
        let (name, unchanged) = (
            victim.name_any(),
            Preconditions {
                uid: victim.uid(),
                resource_version: victim.resource_version(),
            },
        );
        #[expect(clippy::disallowed_methods, reason = "it has preconditions")]
        self.write(
            &format!("delete pod {name}"),
            api.delete(&name, &DeleteParams::default().preconditions(unchanged)),
        )
        .await?;

        // A pod that no node runs is gone at once. Otherwise its last event brings us back.
        let gone = self
            .pods
            .get_live(&ObjectRef::new(&name).within(&victim.namespace().unwrap_or_default()))
            .await?
            .is_none();
        match expected.iter().find(|pod| gone && pod.name_any() == name) {
            Some(pod) => {
                self.write(&format!("create pod {name}"), api.create(&options, pod))
                    .await
            }
            None => Ok(()),
        }
    }

    async fn publish(&self, cluster: &FoundationDBCluster, stage: Stage, done: bool) -> Result<()> {
        let (generation, old) = (
            cluster.metadata.generation,
            cluster.status.clone().unwrap_or_default(),
        );
        let required_addresses = RequiredAddresses {
            tls: stage.listens_with_tls(),
            non_tls: stage.listens_without_tls(),
        };
        let generations = Generations {
            reconciled: if done {
                generation
            } else {
                old.generations.reconciled
            },
            has_extra_listeners: generation
                .filter(|_| required_addresses.tls && required_addresses.non_tls),
        };
        let (connection_string, name) =
            (stage.connection_string(cluster), Some(format!("{stage:?}")));
        let status = Status {
            required_addresses,
            connection_string,
            generations,
            stage: name.clone(),
        };
        if status
            == (Status {
                stage: old.stage.or(name),
                ..old
            })
        {
            return Ok(());
        }
        let api: Api<FoundationDBCluster> = Api::namespaced(
            self.client.clone(),
            &cluster.namespace().unwrap_or_default(),
        );
        let (name, patch) = (cluster.name_any(), Patch::Merge(json!({"status": status})));
        self.write(
            &format!("show stage {stage:?} in the status of {name}"),
            api.patch_status(&name, &Default::default(), &patch),
        )
        .await
    }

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

    fn api(&self, cluster: &FoundationDBCluster) -> Api<Pod> {
        Api::namespaced(
            self.client.clone(),
            &cluster.namespace().unwrap_or_default(),
        )
    }
}

fn expected(cluster: &FoundationDBCluster, stage: Stage) -> Result<Vec<Pod>> {
    let pods: Result<_, _> = cluster
        .processes()
        .iter()
        .map(|process| pods::build(cluster, process, stage))
        .collect();
    pods.map_err(|error| Error::new(ErrorKind::Invalid, "cannot build a pod").with_source(error))
}

fn not_ours(kind: &str, name: &str) -> Error {
    Error::new(
        ErrorKind::NotOwned,
        format!("this operator did not create the {kind} {name}"),
    )
}
