//! Which pods exist: the [`PodInventory`] trait, and [`Pods`], which asks Kubernetes.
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

mod cluster_uid;
mod departed;
mod kubernetes;

use std::fmt;

use async_trait::async_trait;

pub use self::kubernetes::{Pods, PodsBuilder};
use crate::{
    Access, ReadinessGate, Result,
    internal::{forward::for_pointers, names},
};

/// A pod's namespace and name, and its UID if that is known. The names are always valid.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodRef {
    namespace: String,
    name: String,
    uid: Option<String>,
}

impl PodRef {
    /// Any pod of this name.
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

    /// Only the pod with this `metadata.uid`, and no later one of the same name. An empty UID means
    /// none. A wrong one makes a live pod look replaced, so pass nothing that you are unsure of.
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

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The UID, if known.
    pub fn uid(&self) -> Option<&str> {
        self.uid.as_deref()
    }

    /// Whether a pod of this name with `uid` may be the one meant.
    pub(crate) fn accepts(&self, uid: Option<&str>) -> bool {
        match (self.uid(), uid) {
            (Some(ours), Some(theirs)) => ours == theirs,
            // With either UID unknown, the name has to do.
            _ => true,
        }
    }
}

/// `namespace/name`.
impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// What a live read says about a pod's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Presence {
    /// A pod has this name. Its UID may show that it is a *namesake*: another pod than the one
    /// that was asked about.
    Present(PodRef),
    /// No pod has this name.
    Absent,
    /// The inventory does not cover this namespace, and has not looked.
    OutOfScope,
}

/// What a cache remembers of one pod. A namesake with another UID is another pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sighting {
    /// It is in the cache.
    Present,
    /// It was in the cache, and left.
    Departed,
    /// It has not been seen. It may have just started.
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
/// - Any doubt is an `Err`, never [`Presence::Absent`] or a short list.
/// - `cached` may be stale or empty. It can be the reason to keep a token, never to revoke one.
/// - Every future may be dropped at any await.
///
/// `testing::check_pod_inventory` checks an implementation against this.
#[async_trait]
pub trait PodInventory: ReadinessGate {
    /// Reads the pod that has this namespace and name now, whatever the UID in `pod`.
    #[doc(alias = "get", alias = "exists")]
    async fn lookup(&self, pod: &PodRef) -> Result<Presence>;

    /// Reads every pod in a namespace, with its UID, to confirm many at once. A namespace that is
    /// not covered is an [`OutOfScope`](crate::ErrorKind::OutOfScope) error.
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

    /// The Kubernetes rights that the inventory needs.
    fn required_access(&self) -> Vec<Access> {
        Vec::new()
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
});
