//! The [`PodInventory`] that asks the API server.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures::{Stream, StreamExt, future};
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;

use super::{
    PodInventory, PodRef, Presence, Sighting,
    cluster_uid::{ClusterUid, UidOnly},
    departed::DepartedPods,
};
use crate::{
    Access, Context, ErrorKind, ReadinessGate, Result,
    gate::delegate_gate,
    internal::{
        client::{Endpoint, Query, ResourceClient, Shape, UNFINISHED},
        informer::{Informer, Settings, Timeouts},
        json::cursor::Meta,
    },
};

const VERBS: &[&str] = &["get", "list", "watch"];

/// The pods of a cluster, or of some namespaces. It is a [`PodInventory`] and a [`ReadinessGate`].
///
/// It watches only metadata, and keeps only each pod's name and UID. Clones share the watches,
/// which stop when the last is dropped.
#[doc(alias = "PodCache", alias = "PodInformer", alias = "PodLister")]
#[derive(Clone)]
pub struct Pods {
    informer: Informer<DepartedPods>,
    api: ResourceClient,
    finished_is_gone: bool,
    cluster_uid: Option<Arc<ClusterUid>>,
}

/// Sets up [`Pods`].
#[must_use = "nothing is watched until start()"]
pub struct PodsBuilder {
    context: Context,
    settings: Settings,
    finished_is_gone: bool,
    cluster_uid: Option<String>,
}

/// The fields of a pod that a live read decodes.
#[derive(Deserialize)]
struct PodFields {
    metadata: UidOnly,
    #[serde(default)]
    status: PhaseOnly,
}

#[derive(Default, Deserialize)]
struct PhaseOnly {
    phase: Option<String>,
}

impl PodFields {
    fn is_finished(&self) -> bool {
        matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }
}

impl PodsBuilder {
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

    /// Names the inventory in logs, probes and metrics. The default is `pod-inventory`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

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
    #[doc(alias = "cluster_id")]
    pub fn cluster_uid(mut self, uid: impl Into<String>) -> Self {
        self.cluster_uid = Some(uid.into());
        self
    }

    /// Starts the task on the current tokio runtime, and returns at once. Bad input fails the gate
    /// with [`Invalid`](ErrorKind::Invalid).
    pub fn start(self) -> Pods {
        let Self {
            context,
            mut settings,
            finished_is_gone,
            cluster_uid,
        } = self;
        let api = settings.client(&context, Endpoint::of::<Pod>(&()), VERBS);
        if cluster_uid.is_some() {
            context.require(vec![ClusterUid::required_access()]);
        }
        settings.query = Query {
            labels: settings.query.labels,
            ..existing_pods(finished_is_gone)
        };
        settings.name.get_or_insert_with(|| "pod-inventory".into());
        let keep_only_uid = Box::new(|meta: &Meta<'_>, _: &[u8]| Ok(Arc::from(&*meta.uid)));
        let informer = Informer::start(
            Some(api.clone()),
            api.endpoint.access(VERBS),
            settings,
            DepartedPods::default(),
            keep_only_uid,
        );
        let cluster_uid = cluster_uid.map(|uid| Arc::new(ClusterUid::new(&api, uid)));
        Pods {
            informer,
            api,
            finished_is_gone,
            cluster_uid,
        }
    }
}

/// The query for every pod that counts as existing. It has no label selector, since a live list
/// must also find the pods that the cache leaves out.
fn existing_pods(finished_is_gone: bool) -> Query {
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
    /// Begins an inventory of the namespaces of a [`Context`], which for a plain `Client` is the whole
    /// cluster.
    pub fn builder(context: impl Into<Context>) -> PodsBuilder {
        let context = context.into();
        PodsBuilder {
            settings: Settings::of(&context),
            context,
            finished_is_gone: false,
            cluster_uid: None,
        }
    }

    /// Each pod that leaves the cache from now on, or is replaced by a namesake: a hint to call
    /// [`TokenReaper::reconcile`](crate::tokens::TokenReaper::reconcile). A slow reader may miss
    /// some, which a sweep makes up for. The stream ends when the inventory stops.
    #[doc(alias = "deletions", alias = "deleted")]
    pub fn departures(&self) -> impl Stream<Item = PodRef> + Send + Unpin + use<> {
        self.informer.subscribe(false).filter_map(|delta| {
            let departed = match &delta.before {
                // The same UID before and after means that the pod was only updated.
                Some(uid) if delta.after.as_ref() != Some(uid) => {
                    let pod = PodRef::new(&*delta.key.namespace, &*delta.key.name);
                    pod.ok().map(|pod| pod.with_uid(&**uid))
                }
                _ => None,
            };
            future::ready(departed)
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

    async fn verify_cluster(&self) -> Result<()> {
        match &self.cluster_uid {
            Some(cluster_uid) => cluster_uid.verify().await,
            None => Ok(()),
        }
    }
}

#[async_trait]
impl PodInventory for Pods {
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        match self.informer.check_scope(pod.namespace()) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::OutOfScope => return Ok(Presence::OutOfScope),
            Err(error) => return Err(error),
        }
        self.verify_cluster().await?;
        // The phase is not in the metadata, and a `get` takes no field selector.
        let shape = if self.finished_is_gone {
            Shape::Whole
        } else {
            Shape::Metadata
        };
        let found = self
            .api
            .get::<PodFields>(Some(pod.namespace()), pod.name(), shape)
            .await?;
        Ok(match found {
            None => Presence::Absent,
            Some(found) if self.finished_is_gone && found.is_finished() => Presence::Absent,
            Some(found) => Presence::Present(pod.clone().with_uid(found.metadata.uid)),
        })
    }

    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        self.informer.check_scope(namespace)?;
        self.verify_cluster().await?;
        let query = existing_pods(self.finished_is_gone);
        let pods = self
            .api
            .list_as(namespace, &query, |cursor| {
                let (meta, _) = cursor.object()?;
                Ok(PodRef::new(namespace, meta.name).map(|pod| pod.with_uid(meta.uid)))
            })
            .await?;
        // One impossible name fails the whole list, since a short list would pass for absence.
        pods.into_iter().collect()
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        let table = self.informer.peek();
        match table.get(pod.namespace(), pod.name()) {
            Some(Ok(uid)) if pod.accepts(Some(uid)) => Sighting::Present,
            _ if !self.informer.covers(pod.namespace()) => Sighting::OutOfScope,
            _ if table.handler.contains(pod) => Sighting::Departed,
            _ => Sighting::Unknown,
        }
    }

    fn cached_len(&self, namespace: &str) -> usize {
        self.informer.peek().len(Some(namespace))
    }

    fn required_access(&self) -> Vec<Access> {
        let mut access = self.informer.required_access();
        if self.cluster_uid.is_some() {
            access.push(ClusterUid::required_access());
        }
        access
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
