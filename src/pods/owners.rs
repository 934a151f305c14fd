//! The [`PodInventory`] that asks the API server, about pods or about objects of any other kind.

use std::{fmt, marker::PhantomData, sync::Arc};

use async_trait::async_trait;
use futures::Stream;
use k8s_openapi::api::core::v1::Pod;
use kube_client::core::NamespaceScope;

use super::{
    ClusterHandle, GroupKind, Identity, Owner, PodInventory, PodRef, Presence, Sighting,
    departed::Departed,
};
use crate::{
    Access, Context, ReadinessGate, Result,
    cache::{Object, is_cluster_scoped, is_namespaced},
    gate::delegate_gate,
    internal::{
        client::{Endpoint, Shape, UNFINISHED},
        informer::{Informer, Settings, Timeouts},
        json::cursor::Meta,
    },
};

const VERBS: &[&str] = &["get", "list", "watch"];

/// The pods of a cluster, or of some namespaces.
#[doc(alias = "PodCache", alias = "PodInformer", alias = "PodLister")]
pub type Pods = Owners<Pod>;

/// Sets up [`Pods`].
pub type PodsBuilder = OwnersBuilder<Pod>;

/// The objects of one kind that own tokens, or other things outside Kubernetes. It is a
/// [`PodInventory`] and a [`ReadinessGate`].
///
/// The inventory watches only metadata, and keeps only each object's name and UID. Clones share the
/// watches, which stop when the last clone is dropped.
pub struct Owners<K> {
    cluster: ClusterHandle,
    kind: PhantomData<fn() -> K>,
}

/// Sets up [`Owners`] or [`Pods`].
#[must_use = "nothing is watched until start()"]
pub struct OwnersBuilder<K> {
    context: Context,
    endpoint: Endpoint,
    settings: Settings,
    finished_is_gone: bool,
    cluster_uid: Option<String>,
    kind: PhantomData<fn() -> K>,
}

impl PodsBuilder {
    /// Whether a pod that has Succeeded or Failed, such as an evicted pod, counts as gone. The
    /// default is `true`, since such a pod never runs again. With `false`, the pod keeps its tokens
    /// until it is deleted.
    pub fn finished_is_gone(mut self, gone: bool) -> Self {
        self.finished_is_gone = gone;
        self
    }
}

impl<K: Object> OwnersBuilder<K> {
    /// Watches only these namespaces, as [`CacheBuilder::namespaces`](crate::cache::CacheBuilder::namespaces) does.
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self
    where
        K::Scope: NamespaceScope,
    {
        self.settings.set_namespaces(namespaces);
        self
    }

    /// Sets the timeouts.
    pub fn timeouts(mut self, timeouts: Timeouts) -> Self {
        self.settings.timeouts = timeouts;
        self
    }

    /// Names the inventory in logs, probes and metrics. The default is the kind in lower case, as in
    /// `pod-inventory`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// Caches only objects that match a label selector. Live reads ignore the selector, so an
    /// object that stops matching keeps its tokens. Each sweep then costs a read for that object.
    pub fn labels(mut self, selector: impl Into<String>) -> Self {
        self.settings.query.labels = selector.into();
        self
    }

    /// Pins the cluster by the UID of its namespace `kube-system`. In any other cluster, every live
    /// read is a [`Halted`](crate::ErrorKind::Halted) error. The check needs `get` on that
    /// namespace.
    ///
    /// The reaper also takes the pin as proof that a [`TokenStore`](crate::tokens::TokenStore) of
    /// your own serves this cluster. The pin proves nothing about the auth methods of Consul or
    /// Vault.
    #[doc(alias = "cluster_id")]
    pub fn cluster_uid(mut self, uid: impl Into<String>) -> Self {
        self.cluster_uid = Some(uid.into());
        self
    }

    /// Starts the task on the current tokio runtime, and returns at once. Bad input fails the gate
    /// with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(self) -> Owners<K> {
        let Self {
            context,
            endpoint,
            mut settings,
            ..
        } = self;
        let kind = GroupKind::new(&endpoint.group, &endpoint.kind);
        let finished_is_gone = self.finished_is_gone && kind.is_pod();
        let default_name = format!("{}-inventory", endpoint.kind.to_lowercase());
        settings.name.get_or_insert(default_name);
        settings.query.shape = Shape::Metadata;
        if finished_is_gone {
            settings.query.fields = UNFINISHED.into();
        }

        let api = settings.client(&context, endpoint, VERBS);
        let keep_only_uid = Box::new(|meta: &Meta<'_>, _: &[u8]| Ok(Arc::from(&*meta.uid)));
        let informer = Informer::start(
            Some(api.clone()),
            api.endpoint.access(VERBS),
            settings,
            Departed::default(),
            keep_only_uid,
        );
        let has_known_scope = is_namespaced::<K>() || is_cluster_scoped::<K>();
        let cluster = ClusterHandle {
            kind,
            identity: Arc::new(Identity::new(&api, self.cluster_uid)),
            informer,
            api,
            is_namespaced: has_known_scope.then(is_namespaced::<K>),
            finished_is_gone,
        };
        let owners = Owners {
            cluster,
            kind: PhantomData,
        };
        context.require(owners.required_access());
        owners
    }
}

impl<K: Object> Owners<K> {
    /// Begins an inventory of the namespaces of a [`Context`], which for a plain `Client` is the whole
    /// cluster.
    pub fn builder(context: impl Into<Context>) -> OwnersBuilder<K>
    where
        K::DynamicType: Default,
    {
        Self::builder_with(context, K::DynamicType::default())
    }

    /// Begins an inventory of a kind that is known only at run time, such as a `DynamicObject`.
    pub fn builder_with(context: impl Into<Context>, dyntype: K::DynamicType) -> OwnersBuilder<K> {
        let context = context.into();
        let settings = if is_cluster_scoped::<K>() {
            Settings::default()
        } else {
            Settings::of(&context)
        };
        OwnersBuilder {
            context,
            endpoint: Endpoint::of::<K>(&dyntype),
            settings,
            finished_is_gone: true,
            cluster_uid: None,
            kind: PhantomData,
        }
    }

    /// The record to store with an external object that is made for `object`: the kind, name, UID
    /// and cluster of `object`. A reaper then needs no other proof that the external object belongs
    /// to this cluster.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if `object` has no name, or the error of reading the
    /// namespace `kube-system`. That read is made at most once in 10 s.
    pub async fn record(&self, object: &K) -> Result<Owner> {
        let meta = object.meta();
        let name = meta.name.as_deref().unwrap_or_default();
        let owner = Owner::of_kind(self.cluster.kind.clone(), meta.namespace.as_deref(), name)?;
        let owner = owner.with_uid(meta.uid.clone().unwrap_or_default());
        Ok(owner.with_cluster_uid(self.cluster.identity.uid().await?))
    }

    /// Yields each object that leaves the cache from now on, or is replaced by another object with
    /// the same name. Each item is a hint to call
    /// [`TokenReaper::reconcile`](crate::tokens::TokenReaper::reconcile). A slow reader may miss
    /// items, and a sweep then finds those objects. The stream ends when the inventory stops.
    #[doc(alias = "deletions", alias = "deleted")]
    pub fn departures(&self) -> impl Stream<Item = PodRef> + Send + Unpin + use<K> {
        self.cluster.departures()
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
    ) -> Result<()>
    where
        K::Scope: NamespaceScope,
    {
        self.cluster.informer.set_namespaces(namespaces)
    }
}

#[async_trait]
impl<K> PodInventory for Owners<K> {
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        self.cluster.lookup(pod).await
    }

    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        self.cluster.list(namespace).await
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        self.cluster.cached(pod)
    }

    fn cached_len(&self, namespace: &str) -> usize {
        self.cluster.informer.peek().len(Some(namespace))
    }

    fn required_access(&self) -> Vec<Access> {
        let mut access = self.cluster.informer.required_access();
        // Owners of other kinds usually record their cluster, so the reaper must read this
        // cluster's UID. The tokens of pods rarely record a cluster.
        if self.cluster.identity.is_pinned() || !self.cluster.kind.is_pod() {
            access.push(Identity::required_access());
        }
        access
    }

    fn cluster(&self) -> Option<&ClusterHandle> {
        Some(&self.cluster)
    }
}

impl<K> ReadinessGate for Owners<K> {
    delegate_gate!(self => self.cluster.informer);
}

impl<K> Clone for Owners<K> {
    fn clone(&self) -> Self {
        Self {
            cluster: self.cluster.clone(),
            kind: PhantomData,
        }
    }
}

impl<K> fmt::Debug for Owners<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owners")
            .field("name", &self.cluster.informer.name())
            .field("state", &self.readiness().state())
            .finish()
    }
}

impl<K> fmt::Debug for OwnersBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnersBuilder")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
