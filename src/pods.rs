//! Which pods exist: the [`PodInventory`] trait, and [`Pods`], which asks Kubernetes.
//! [`Owners`] does the same for any other kind.
//!
//! ```no_run
//! use kube_steady::pods::{PodInventory, PodRef, Pods, Presence};
//!
//! # async fn run(client: kube::Client) -> kube_steady::Result<()> {
//! let pods = Pods::builder(client).namespaces(["shop"]).start();
//! if pods.lookup(&PodRef::new("shop", "web-0")?).await? == Presence::Absent {
//!     println!("the API server itself says that it is gone");
//! }
//! # Ok(()) }
//! ```

mod cluster;
mod departed;
mod identity;
mod owner;
mod owners;

use std::fmt;

use async_trait::async_trait;

#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) use self::identity::{KeySet, PublicKey};
pub use self::{
    cluster::ClusterHandle,
    owner::Owner,
    owners::{Owners, OwnersBuilder, Pods, PodsBuilder},
};
pub(crate) use self::{identity::Identity, owner::GroupKind};
use crate::{
    Access, ReadinessGate, Result,
    internal::{forward::for_pointers, names},
};

/// A pod's namespace and name, and its UID if that is known. The names are always valid.
///
/// [`Owners`] of another kind use it for their objects too. The namespace is then empty if the kind
/// is cluster-scoped.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodRef {
    namespace: String,
    name: String,
    uid: Option<String>,
}

impl PodRef {
    /// A reference to any pod of this name, whatever its UID.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if no pod could have this namespace or name.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Result<Self> {
        let namespace = namespace.into();
        let name = name.into();
        names::namespace(&namespace)?;
        names::subdomain("pod name", &name)?;
        Ok(Self {
            namespace,
            name,
            uid: None,
        })
    }

    /// A reference to any object of this name. Other kinds allow more names than pods do, and may
    /// have no namespace.
    fn of_any_kind(namespace: &str, name: &str) -> Result<Self> {
        if !namespace.is_empty() {
            names::namespace(namespace)?;
        }
        names::segment(name)?;
        Ok(Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            uid: None,
        })
    }

    /// Narrows the reference to the pod with this `metadata.uid`, which excludes later pods of the
    /// same name. An empty string means no UID. A wrong UID makes a running pod look replaced, so
    /// pass a UID only if you are sure of it.
    #[must_use]
    pub fn with_uid(mut self, uid: impl Into<String>) -> Self {
        let uid = uid.into();
        self.uid = if uid.is_empty() { None } else { Some(uid) };
        self
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(crate) fn namespace_if_any(&self) -> Option<&str> {
        Some(self.namespace()).filter(|it| !it.is_empty())
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The UID, if known.
    pub fn uid(&self) -> Option<&str> {
        self.uid.as_deref()
    }

    /// Whether this reference may mean the pod that has the same name and this `uid`.
    pub(crate) fn accepts(&self, uid: Option<&str>) -> bool {
        match (self.uid(), uid) {
            (Some(ours), Some(theirs)) => ours == theirs,
            // If either UID is unknown, the name alone decides.
            _ => true,
        }
    }
}

/// `namespace/name`, or the name alone if there is no namespace.
impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace_if_any() {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// What a live read, which asks the API server and not a cache, found under a pod's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Presence {
    /// A pod has this name. Its UID may show that it is not the pod that was asked about.
    Present(PodRef),
    /// No pod has this name.
    Absent,
    /// The inventory does not cover this namespace, and has not looked.
    OutOfScope,
}

/// What a cache remembers of one pod. A pod with the same name and another UID is another pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sighting {
    /// The pod is in the cache.
    Present,
    /// The pod was in the cache, and has been removed from it.
    Departed,
    /// The cache has not seen the pod. The pod may have just started.
    Unknown,
    /// The inventory does not cover this namespace.
    OutOfScope,
}

/// Knows which pods exist.
///
/// # Contract
///
/// - `lookup` and `list` are *live and consistent*: they see every pod whose creation had been
///   acknowledged when the call began. They never answer from a cache, and apply no selector.
/// - A pod that is Pending, not ready or Terminating exists.
/// - A mirror pod is returned with no UID, because it gets a new UID while its static pod keeps
///   running.
/// - A read that may be incomplete is an `Err`, never [`Presence::Absent`] or a short list.
/// - `cached` may be stale or empty, and the reaper never concludes from it that a pod is gone. For
///   a reference with a UID, `cached` returns `Present` or `Departed` only if this cluster has had
///   a pod with exactly that UID.
/// - Every future may be dropped at any await.
///
/// `testing::check_pod_inventory` checks an implementation against this contract.
#[async_trait]
pub trait PodInventory: ReadinessGate {
    /// Reads the pod that has this namespace and name now, whatever the UID in `pod`.
    #[doc(alias = "get", alias = "exists")]
    async fn lookup(&self, pod: &PodRef) -> Result<Presence>;

    /// Reads every pod in a namespace, with its UID, so that many pods can be checked with one
    /// request. For a namespace that the inventory does not cover, the result is an
    /// [`OutOfScope`](crate::ErrorKind::OutOfScope) error.
    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>>;

    /// What the cache remembers of `pod`, without waiting. The default has no cache, so that every
    /// token costs a live read.
    fn cached(&self, _pod: &PodRef) -> Sighting {
        Sighting::Unknown
    }

    /// About how many pods a namespace has, for choosing between `lookup` and `list`.
    fn cached_len(&self, _namespace: &str) -> usize {
        0
    }

    /// The Kubernetes permissions that the inventory needs.
    fn required_access(&self) -> Vec<Access> {
        Vec::new()
    }

    /// The API server behind the inventory. An inventory that wraps [`Pods`] or [`Owners`] should
    /// forward this call. With the default, `None`, the reaper assumes that the owners are pods,
    /// and can [prove the cluster](crate::guide::tokens#proof-of-the-cluster) only by finding a
    /// token's pod UID in this inventory.
    fn cluster(&self) -> Option<&ClusterHandle> {
        None
    }
}

for_pointers!(PodInventory {
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        (**self).lookup(pod).await
    }

    async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        (**self).list(namespace).await
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        (**self).cached(pod)
    }

    fn cached_len(&self, namespace: &str) -> usize {
        (**self).cached_len(namespace)
    }

    fn required_access(&self) -> Vec<Access> {
        (**self).required_access()
    }

    fn cluster(&self) -> Option<&ClusterHandle> {
        (**self).cluster()
    }
});
