//! The [`KeyUsage`] of pods, and of the built-in kinds that make pods.

mod summary;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures::future;

use self::summary::{REVISION, Summary, UseCollector};
use super::{KeySource, KeyUsage, KeyUse};
use crate::{
    Access, Context, ReadinessGate, Result,
    gate::{Gates, delegate_gate},
    internal::{
        client::{Endpoint, Query, ResourceClient, UNFINISHED},
        informer::{EventHandler, Informer, Settings, Timeouts, namespace_set},
        json::cursor::{Cursor, Meta},
    },
};

/// The group, resource and name of each kind, in tiers. The objects of one tier create the objects
/// of a later tier.
///
/// A live read goes tier by tier. In any other order it could miss a use that moves, during the
/// read, from a kind that has not been read yet to a kind that has.
const TIERS: [&[(&str, &str, &str)]; 3] = [
    &[
        ("apps", "deployments", "Deployment"),
        ("apps", "statefulsets", "StatefulSet"),
        ("apps", "daemonsets", "DaemonSet"),
        ("batch", "cronjobs", "CronJob"),
        ("", "replicationcontrollers", "ReplicationController"),
    ],
    &[
        ("apps", "replicasets", "ReplicaSet"),
        ("batch", "jobs", "Job"),
        ("apps", "controllerrevisions", REVISION),
    ],
    &[("", "pods", "Pod")],
];

/// Knows which keys the current pods use, and which keys future pods will use. `Workloads` is a
/// [`KeyUsage`] and a [`ReadinessGate`], and keeps only the key references of each object.
///
/// These objects count as users of a key: pods that have not finished, Deployments (also paused or
/// scaled to zero), ReplicaSets with replicas, StatefulSets and the revisions that they still make
/// pods from, DaemonSets, unfinished Jobs, CronJobs (also suspended) and ReplicationControllers.
///
/// Clones share the watches, which stop when the last clone is dropped.
#[derive(Clone)]
pub struct Workloads {
    /// In the order of [`TIERS`].
    kinds: Arc<[WatchedKind]>,
    gate: Gates,
}

struct WatchedKind {
    tier: usize,
    api: ResourceClient,
    query: Query,
    informer: Informer<Summaries>,
}

/// Sets up [`Workloads`].
#[must_use = "nothing is watched until start()"]
pub struct WorkloadsBuilder {
    context: Context,
    settings: Settings,
}

struct Summaries;

impl EventHandler for Summaries {
    type Value = Arc<Summary>;
}

impl WorkloadsBuilder {
    /// Watches only these namespaces, as [`CacheBuilder::namespaces`](crate::cache::CacheBuilder::namespaces) does.
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.set_namespaces(namespaces);
        self
    }

    /// Sets the timeouts.
    pub fn timeouts(mut self, timeouts: Timeouts) -> Self {
        self.settings.timeouts = timeouts;
        self
    }

    /// Sets the prefix of its caches' names in logs, probes and metrics. The default is `workloads`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// Starts the tasks on the current tokio runtime, and returns at once. Bad input fails the gate
    /// with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(self) -> Workloads {
        let mut kinds = Vec::new();
        let mut gate = Gates::new();
        for (tier, members) in TIERS.into_iter().enumerate() {
            for (group, resource, kind) in members {
                let watched = self.watch(tier, group, resource, kind);
                gate = gate.with(watched.informer.clone());
                kinds.push(watched);
            }
        }
        Workloads {
            kinds: kinds.into(),
            gate,
        }
    }

    fn watch(&self, tier: usize, group: &str, resource: &str, kind: &'static str) -> WatchedKind {
        let endpoint = Endpoint::new(group, "v1", resource, kind);
        let api = self
            .settings
            .client(&self.context, endpoint, &["list", "watch"]);
        let mut query = Query::default();
        if kind == "Pod" {
            query.fields = UNFINISHED.into();
        }
        let prefix = self.settings.name.as_deref().unwrap_or("workloads");
        let settings = Settings {
            query: query.clone(),
            name: Some(format!("{prefix}/{resource}")),
            ..self.settings.clone()
        };
        let decode = Box::new(move |_: &Meta<'_>, json: &[u8]| {
            match Summary::read(&mut Cursor::whole(json), kind) {
                Ok((_name, summary)) => Ok(Arc::new(summary)),
                Err(stop) => Err(stop.why("it is cut off")),
            }
        });
        let informer = Informer::start(
            Some(api.clone()),
            api.endpoint.access(&["list", "watch"]),
            settings,
            Summaries,
            decode,
        );
        WatchedKind {
            tier,
            api,
            query,
            informer,
        }
    }
}

impl Workloads {
    /// Begins an index of the namespaces of a [`Context`], which for a plain `Client` is the whole
    /// cluster.
    pub fn builder(context: impl Into<Context>) -> WorkloadsBuilder {
        let context = context.into();
        WorkloadsBuilder {
            settings: Settings::of(&context),
            context,
        }
    }

    /// Changes the scope, as [`Cache::set_namespaces`](crate::Cache::set_namespaces) does.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for an empty set or a bad name; the scope is then
    /// unchanged.
    pub fn set_namespaces(
        &self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let namespaces = namespace_set(namespaces.into_iter().map(Into::into))?;
        for kind in &*self.kinds {
            kind.informer.set_namespaces(&namespaces)?;
        }
        Ok(())
    }
}

impl WatchedKind {
    fn name(&self) -> &str {
        &self.api.endpoint.kind
    }

    /// The name and the summary of each object in `namespace`, read live.
    async fn list(&self, namespace: &str) -> Result<Vec<(String, Summary)>> {
        self.informer.check_scope(namespace)?;
        let read = |cursor: &mut Cursor<'_>| Summary::read(cursor, self.name());
        self.api.list_as(namespace, &self.query, read).await
    }
}

#[async_trait]
impl KeyUsage for Workloads {
    async fn live(&self, source: &KeySource) -> Result<Vec<KeyUse>> {
        let mut uses = UseCollector::new(source);
        for tier in self.kinds.chunk_by(|a, b| a.tier == b.tier) {
            let kinds: Vec<&WatchedKind> = tier
                .iter()
                .filter(|kind| kind.name() != REVISION || uses.needs_revisions())
                .collect();
            let lists: Vec<_> = kinds.iter().map(|it| it.list(source.namespace())).collect();
            let lists = future::try_join_all(lists).await?;
            for (kind, objects) in kinds.iter().zip(lists) {
                for (name, summary) in &objects {
                    uses.add(kind.name(), name, Ok(summary))?;
                }
            }
        }
        Ok(uses.finish())
    }

    fn cached(&self, source: &KeySource) -> Result<Vec<KeyUse>> {
        let mut uses = UseCollector::new(source);
        for kind in &*self.kinds {
            let table = kind.informer.read(Some(source.namespace()))?;
            for (name, entry) in table.spaces.get(source.namespace()).into_iter().flatten() {
                uses.add(kind.name(), name, entry.value.as_deref())?;
            }
        }
        Ok(uses.finish())
    }

    fn required_access(&self) -> Vec<Access> {
        self.kinds
            .iter()
            .flat_map(|kind| kind.informer.required_access())
            .collect()
    }
}

impl ReadinessGate for Workloads {
    delegate_gate!(self => self.gate);
}

impl fmt::Debug for Workloads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workloads")
            .field("state", &self.readiness().state())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for WorkloadsBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkloadsBuilder")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
