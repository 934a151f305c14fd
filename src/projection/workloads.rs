//! The [`KeyUsage`] of pods, and of the built-in kinds that make pods.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures::future;
use kube_client::Client;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    KeySource, KeyUsage, KeyUse,
    spec::{Reference, Spec, Template},
};
use crate::{
    Access, Error, ReadinessGate, Result,
    gate::{Gates, delegate_gate},
    internal::{
        client::{Endpoint, Query, ResourceClient, UNFINISHED},
        informer::{EventHandler, Informer, Settings, common_settings, namespace_set},
        json::cursor::{Cursor, Meta, Stop},
    },
};

/// Group, resource, kind and round. Live reads go round by round, in the order in which one kind
/// makes the next, so that no use can slip from a kind not yet read to one that has been.
const KINDS: [(&str, &str, &str, u8); 9] = [
    ("apps", "deployments", "Deployment", 0),
    ("apps", "statefulsets", "StatefulSet", 0),
    ("apps", "daemonsets", "DaemonSet", 0),
    ("batch", "cronjobs", "CronJob", 0),
    ("", "replicationcontrollers", "ReplicationController", 0),
    ("apps", "replicasets", "ReplicaSet", 1),
    ("batch", "jobs", "Job", 1),
    ("apps", "controllerrevisions", REVISION, 1),
    ("", "pods", "Pod", 2),
];

const REVISION: &str = "ControllerRevision";

/// Which keys pods use, and which the pods of the future will. It is a [`KeyUsage`] and a
/// [`ReadinessGate`], and keeps only each object's key references.
///
/// These hold keys: pods that have not finished, Deployments (also paused or scaled to zero),
/// ReplicaSets with replicas, StatefulSets and the revisions that they still make pods from,
/// DaemonSets, unfinished Jobs, CronJobs (also suspended) and ReplicationControllers.
///
/// Clones share the watches, which stop when the last is dropped.
#[derive(Clone)]
pub struct Workloads {
    kinds: Arc<[Watched]>,
    gate: Gates,
}

struct Watched {
    round: u8,
    live: ResourceClient,
    query: Query,
    informer: Informer<Summaries>,
}

/// Sets up [`Workloads`].
#[must_use = "nothing is watched until start()"]
pub struct WorkloadsBuilder {
    client: Client,
    settings: Settings,
}

struct Summaries;

impl EventHandler for Summaries {
    type Value = Arc<Summary>;
}

#[derive(Default)]
struct Summary {
    references: Vec<Reference>,
    /// The revisions that a StatefulSet may make pods from.
    revisions: Vec<String>,
    /// A revision that holds something other than a pod template, as other controllers' do.
    opaque: bool,
}

#[derive(Default)]
struct Workload<'a> {
    spec: Spec,
    status: Status,
    data: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Option<Vec<Condition>>,
    current_revision: Option<String>,
    update_revision: Option<String>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: Word,
    status: Word,
}

/// The words of a condition that matter here, read without allocating.
#[derive(Deserialize, PartialEq)]
enum Word {
    Complete,
    Failed,
    True,
    #[serde(other)]
    Other,
}

impl<'a> Workload<'a> {
    /// The name and the summary of the next object, in one pass over its bytes.
    fn read(cursor: &mut Cursor<'a>, kind: &str) -> Result<(String, Summary), Stop> {
        let mut workload = Self::default();
        let (meta, _) = cursor.object_with(|cursor, member| match member {
            "spec" => cursor.value().map(|spec| workload.spec = spec),
            "status" if kind != "Pod" => cursor.value().map(|status| workload.status = status),
            "data" => cursor.value().map(|data| workload.data = data),
            _ => cursor.skip(),
        })?;
        Ok((meta.name.into(), workload.summary(kind)))
    }

    fn summary(self, kind: &str) -> Summary {
        let Self { spec, status, data } = self;
        let ended = |it: &Condition| {
            matches!(it.r#type, Word::Complete | Word::Failed) && it.status == Word::True
        };
        match kind {
            "ReplicaSet" if spec.replicas == Some(0) => Summary::default(),
            "Job" if status.conditions.iter().flatten().any(ended) => Summary::default(),
            REVISION => {
                match data.and_then(|data| serde_json::from_str::<Template>(data.get()).ok()) {
                    Some(template) => Summary {
                        references: template.spec.references(),
                        ..Summary::default()
                    },
                    None => Summary {
                        opaque: true,
                        ..Summary::default()
                    },
                }
            }
            _ => {
                // With OnDelete every new pod is of the newest revision, and `current` may never move on.
                let rolls = spec
                    .update_strategy
                    .as_ref()
                    .is_none_or(|it| it.r#type != "OnDelete");
                let revisions = status
                    .current_revision
                    .filter(|_| rolls)
                    .into_iter()
                    .chain(status.update_revision)
                    .collect();
                Summary {
                    references: spec.references(),
                    revisions,
                    opaque: false,
                }
            }
        }
    }
}

/// Gathers the uses of one object's keys, round by round.
struct Uses<'a> {
    source: &'a KeySource,
    uses: Vec<KeyUse>,
    /// Each revision that is in use, and by which StatefulSet.
    revisions: Vec<(String, String)>,
}

impl<'a> Uses<'a> {
    fn new(source: &'a KeySource) -> Self {
        Self {
            source,
            uses: Vec::new(),
            revisions: Vec::new(),
        }
    }

    /// `Err` for a summary that could not be made.
    fn add(&mut self, kind: &str, name: &str, summary: Result<&Summary, &Error>) -> Result<()> {
        let set = self
            .revisions
            .iter()
            .find(|(revision, _)| kind == REVISION && revision == name)
            .map(|(_, set)| set);
        if kind == REVISION && set.is_none() {
            return Ok(());
        }
        let summary = summary.map_err(Error::clone)?;
        if summary.opaque {
            return Err(Error::invalid(format!(
                "{kind} {}/{name} holds no pod template",
                self.source.namespace()
            )));
        }
        let holder = || {
            set.map_or_else(
                || format!("{kind}/{name}"),
                |set| format!("StatefulSet/{set} (revision {name})"),
            )
        };
        self.uses
            .extend(self.source.among(&summary.references, holder));
        self.revisions.extend(
            summary
                .revisions
                .iter()
                .map(|revision| (revision.clone(), name.to_owned())),
        );
        Ok(())
    }
}

impl WorkloadsBuilder {
    common_settings!();

    /// Starts the tasks on the current tokio runtime, and returns at once. Bad input fails the gate
    /// with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(self) -> Workloads {
        let prefix = self.settings.name.as_deref().unwrap_or("workloads");
        let kinds = KINDS.map(|(group, resource, kind, round)| {
            let endpoint = Endpoint::new(group, "v1", resource, kind);
            let live = ResourceClient {
                client: self.client.clone(),
                endpoint,
                timeout: self.settings.timeouts.request,
            };
            let query = Query {
                fields: if kind == "Pod" {
                    UNFINISHED.into()
                } else {
                    String::new()
                },
                ..Query::default()
            };
            let settings = Settings {
                query: query.clone(),
                name: Some(format!("{prefix}/{resource}")),
                ..self.settings.clone()
            };
            let decode = Box::new(move |_: &Meta<'_>, json: &[u8]| {
                let read = Workload::read(&mut Cursor::whole(json), kind);
                read.map(|(_, summary)| Arc::new(summary))
                    .map_err(|stop| stop.why("it is cut off"))
            });
            let informer = Informer::start(
                Some(live.clone()),
                live.endpoint.access(&["list", "watch"]),
                settings,
                Summaries,
                decode,
            );
            Watched {
                round,
                live,
                query,
                informer,
            }
        });
        let gate = kinds.iter().fold(Gates::new(), |gates, kind| {
            gates.with(kind.informer.clone())
        });
        Workloads {
            kinds: kinds.into(),
            gate,
        }
    }
}

impl Workloads {
    /// Begins an index of the whole cluster.
    pub fn builder(client: Client) -> WorkloadsBuilder {
        WorkloadsBuilder {
            client,
            settings: Settings::default(),
        }
    }

    /// Changes the scope, as [`Cache::set_namespaces`](crate::Cache::set_namespaces) does.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for an empty set or a bad name; the scope is then unchanged.
    pub fn set_namespaces(
        &self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let namespaces = namespace_set(namespaces.into_iter().map(Into::into))?;
        self.kinds
            .iter()
            .try_for_each(|kind| kind.informer.set_namespaces(&namespaces))
    }
}

impl Watched {
    async fn list(&self, namespace: &str) -> Result<(&str, Vec<(String, Summary)>)> {
        self.informer.check_scope(namespace)?;
        let kind = &*self.live.endpoint.kind;
        Ok((
            kind,
            self.live
                .list_as(namespace, &self.query, |cursor| {
                    Workload::read(cursor, kind)
                })
                .await?,
        ))
    }
}

#[async_trait]
impl KeyUsage for Workloads {
    async fn live(&self, source: &KeySource) -> Result<Vec<KeyUse>> {
        let mut uses = Uses::new(source);
        for round in self.kinds.chunk_by(|a, b| a.round == b.round) {
            let needed = round
                .iter()
                .filter(|it| it.live.endpoint.kind != REVISION || !uses.revisions.is_empty());
            let lists: Vec<_> = needed.map(|kind| kind.list(source.namespace())).collect();
            for (kind, found) in future::try_join_all(lists).await? {
                found
                    .iter()
                    .try_for_each(|(name, summary)| uses.add(kind, name, Ok(summary)))?;
            }
        }
        Ok(uses.uses)
    }

    fn cached(&self, source: &KeySource) -> Result<Vec<KeyUse>> {
        let mut uses = Uses::new(source);
        for Watched { informer, live, .. } in &*self.kinds {
            let table = informer.read(Some(source.namespace()))?;
            for (name, entry) in table.spaces.get(source.namespace()).into_iter().flatten() {
                uses.add(&live.endpoint.kind, name, entry.value.as_deref())?;
            }
        }
        Ok(uses.uses)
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
