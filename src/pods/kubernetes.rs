//! The [`PodInventory`] that asks the API server.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{Stream, StreamExt, future};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube_client::Client;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;

use super::{PodInventory, PodRef, Presence, Sighting, roster::Roster};
use crate::{
    Access, Error, ErrorKind, ReadinessGate, Result,
    gate::delegate_gate,
    internal::{
        client::{Endpoint, Query, ResourceClient, Shape, UNFINISHED},
        informer::{Informer, Settings, common_settings},
        json::cursor::Meta,
    },
};

const VERBS: &[&str] = &["get", "list", "watch"];

/// How long a check of the cluster's identity holds.
const PIN_LIFETIME: Duration = Duration::from_secs(10);

/// The pods of a cluster, or of some namespaces. It is a [`PodInventory`] and a [`ReadinessGate`].
///
/// It watches only metadata, and keeps only each pod's name and UID. Clones share the watches, which
/// stop when the last is dropped.
#[derive(Clone)]
pub struct Pods {
    informer: Informer<Roster>,
    live: ResourceClient,
    finished_is_gone: bool,
    pin: Option<Arc<Pin>>,
}

/// Sets up [`Pods`].
#[must_use = "nothing is watched until start()"]
pub struct PodsBuilder {
    client: Client,
    settings: Settings,
    finished_is_gone: bool,
    cluster_uid: Option<String>,
}

struct Pin {
    uid: String,
    verified: Mutex<Option<Instant>>,
}

#[derive(Deserialize)]
struct Slim {
    metadata: SlimMeta,
    #[serde(default)]
    status: SlimStatus,
}

#[derive(Deserialize)]
struct SlimMeta {
    uid: String,
}

#[derive(Default, Deserialize)]
struct SlimStatus {
    phase: Option<String>,
}

impl PodsBuilder {
    common_settings!();

    /// Caches only pods that match a label selector. Live reads ignore it, so a pod that stops
    /// matching keeps its tokens; each sweep then spends a read on it.
    pub fn labels(mut self, selector: impl Into<String>) -> Self {
        self.settings.query.labels = selector.into();
        self
    }

    /// Counts a pod that has Succeeded or Failed as gone. By default it exists until it is deleted.
    pub fn finished_is_gone(mut self, gone: bool) -> Self {
        self.finished_is_gone = gone;
        self
    }

    /// Pins the cluster by the UID of its namespace `kube-system`. In any other cluster, every live
    /// read is a [`Halted`](ErrorKind::Halted) error. It needs `get` on that namespace.
    pub fn cluster_uid(mut self, uid: impl Into<String>) -> Self {
        self.cluster_uid = Some(uid.into());
        self
    }

    /// Starts the task on the current tokio runtime, and returns at once. Bad input fails the gate
    /// with [`Invalid`](ErrorKind::Invalid).
    pub fn start(self) -> Pods {
        let Self {
            client,
            mut settings,
            finished_is_gone,
            cluster_uid,
        } = self;
        let live = ResourceClient {
            client,
            endpoint: Endpoint::of::<Pod>(&()),
            timeout: settings.timeouts.request,
        };
        settings.query = Query {
            labels: settings.query.labels,
            ..query(finished_is_gone)
        };
        settings.name.get_or_insert_with(|| "pod-inventory".into());
        let uid = Box::new(|meta: &Meta<'_>, _: &[u8]| Ok(Arc::from(&*meta.uid)));
        let informer = Informer::start(
            Some(live.clone()),
            live.endpoint.access(VERBS),
            settings,
            Roster::default(),
            uid,
        );
        let pin = cluster_uid.map(|uid| {
            Arc::new(Pin {
                uid,
                verified: Mutex::new(None),
            })
        });
        Pods {
            informer,
            live,
            finished_is_gone,
            pin,
        }
    }
}

fn query(finished_is_gone: bool) -> Query {
    let fields = if finished_is_gone {
        UNFINISHED.into()
    } else {
        String::new()
    };
    Query {
        labels: String::new(),
        fields,
        shape: Shape::Metadata,
    }
}

impl Pods {
    /// Begins an inventory of the whole cluster.
    pub fn builder(client: Client) -> PodsBuilder {
        PodsBuilder {
            client,
            settings: Settings::default(),
            finished_is_gone: false,
            cluster_uid: None,
        }
    }

    /// Each pod that leaves the cache from now on, or is replaced by a namesake: a hint to call
    /// [`TokenReaper::reconcile`](crate::tokens::TokenReaper::reconcile). A slow reader may miss
    /// some, which a sweep makes up for. The stream ends when the inventory stops.
    pub fn departures(&self) -> impl Stream<Item = PodRef> + Send + Unpin + use<> {
        self.informer.subscribe(false).filter_map(|delta| {
            let uid = delta
                .before
                .filter(|before| Some(before) != delta.after.as_ref());
            future::ready(uid.and_then(|uid| {
                Some(
                    PodRef::new(&*delta.key.namespace, &*delta.key.name)
                        .ok()?
                        .with_uid(&*uid),
                )
            }))
        })
    }

    /// Changes the scope, as [`Cache::set_namespaces`](crate::Cache::set_namespaces) does.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for an empty set or a bad name; the scope is then unchanged.
    pub fn set_namespaces(
        &self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        self.informer.set_namespaces(namespaces)
    }

    async fn check_pin(&self) -> Result<()> {
        let due = |pin: &&Arc<Pin>| {
            pin.verified
                .lock()
                .is_none_or(|at| at.elapsed() > PIN_LIFETIME)
        };
        let Some(pin) = self.pin.as_ref().filter(due) else {
            return Ok(());
        };
        let namespaces = ResourceClient {
            endpoint: Endpoint::of::<Namespace>(&()),
            ..self.live.clone()
        };
        let found = namespaces
            .get::<Slim>(None, "kube-system", Shape::Metadata)
            .await;
        let uid = found
            .map_err(|error| error.only_missing(vec![pin_access()]))?
            .map(|it| it.metadata.uid)
            .unwrap_or_default();
        if uid != pin.uid {
            let message = format!(
                "this is not the pinned cluster: its kube-system has the UID {uid:?}, not {:?}",
                pin.uid
            );
            return Err(Error::new(ErrorKind::Halted, message));
        }
        *pin.verified.lock() = Some(Instant::now());
        Ok(())
    }

    fn with_full_fix(&self, error: Error, namespace: &str) -> Error {
        error.also_missing(
            self.informer
                .scoped_to(&self.live.endpoint.access(VERBS), namespace),
        )
    }
}

fn pin_access() -> Access {
    Access::to::<Namespace>(["get"]).named("kube-system")
}

#[async_trait]
impl PodInventory for Pods {
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        match self.informer.check_scope(pod.namespace()) {
            Err(error) if error.kind() == ErrorKind::OutOfScope => return Ok(Presence::OutOfScope),
            other => other?,
        }
        self.check_pin().await?;
        let shape = if self.finished_is_gone {
            Shape::Whole
        } else {
            Shape::Metadata
        };
        let found = self
            .live
            .get::<Slim>(Some(pod.namespace()), pod.name(), shape)
            .await;
        let finished =
            |it: &Slim| matches!(it.status.phase.as_deref(), Some("Succeeded" | "Failed"));
        Ok(
            match found.map_err(|error| self.with_full_fix(error, pod.namespace()))? {
                Some(it) if !(self.finished_is_gone && finished(&it)) => {
                    Presence::Present(pod.clone().with_uid(it.metadata.uid))
                }
                _ => Presence::Absent,
            },
        )
    }

    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        self.informer.check_scope(namespace)?;
        self.check_pin().await?;
        let query = query(self.finished_is_gone);
        let listed = self.live.list_as(namespace, &query, |cursor| {
            cursor.object().map(|(meta, _)| {
                PodRef::new(namespace, meta.name).map(|pod| pod.with_uid(meta.uid))
            })
        });
        listed
            .await
            .map_err(|error| self.with_full_fix(error, namespace))?
            .into_iter()
            .collect()
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        let table = self.informer.peek();
        match table.get(pod.namespace(), pod.name()) {
            Some(Ok(uid)) if pod.accepts(Some(uid)) => Sighting::Present,
            _ if !self.informer.covers(pod.namespace()) => Sighting::OutOfScope,
            _ if table.handler.has_departed(pod) => Sighting::Departed,
            _ => Sighting::Unknown,
        }
    }

    fn cached_len(&self, namespace: &str) -> usize {
        self.informer.peek().len(Some(namespace))
    }

    fn required_access(&self) -> Vec<Access> {
        self.informer
            .required_access()
            .into_iter()
            .chain(self.pin.as_ref().map(|_| pin_access()))
            .collect()
    }
}

impl ReadinessGate for Pods {
    delegate_gate!(self => self.informer);
}

impl fmt::Debug for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pods")
            .field("name", &self.informer.name())
            .field("state", &self.readiness().state())
            .finish()
    }
}

impl fmt::Debug for PodsBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PodsBuilder")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
