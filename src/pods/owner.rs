//! What something outside Kubernetes records about the object that it was made for.

use std::fmt;

use kube_client::Resource;
use serde::{Deserialize, Serialize};

use super::PodRef;
use crate::{Error, Result};

/// Identifies the Kubernetes object, of any kind, that an external object was made for. An `Owner`
/// can also record that object's cluster.
///
/// Get an `Owner` from [`Owners::record`](super::Owners::record), store it with the external
/// object, and pass it to [`Token::owned_by`](crate::tokens::Token::owned_by) when you list. Every
/// later release can read what this release serializes:
///
/// ```
/// # use kube_steady::pods::Owner;
/// let owner: Owner = serde_json::from_str(r#"{
///     "kind": "Database.example.com", "namespace": "shop", "name": "orders",
///     "uid": "0b5e6c0e", "cluster": "7d9a2f34"
/// }"#)?;
/// assert_eq!(owner.to_string(), "Database shop/orders");
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "StoredOwner", into = "StoredOwner")]
pub struct Owner {
    pub(crate) kind: GroupKind,
    pub(crate) object: PodRef,
    cluster: Option<String>,
}

impl Owner {
    /// Any object of the kind `K` with this name. Use this for an external object that records only
    /// its owner's name. `namespace` is `None` for a cluster-scoped kind.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if no object could have this namespace or name.
    pub fn new<K: Resource<DynamicType = ()>>(namespace: Option<&str>, name: &str) -> Result<Self> {
        let kind = GroupKind::new(&K::group(&()), &K::kind(&()));
        Self::of_kind(kind, namespace, name)
    }

    pub(super) fn of_kind(kind: GroupKind, namespace: Option<&str>, name: &str) -> Result<Self> {
        Ok(Self {
            object: kind.reference(namespace.unwrap_or_default(), name)?,
            kind,
            cluster: None,
        })
    }

    /// Adds the object's `metadata.uid`. An empty UID means none.
    #[must_use]
    pub fn with_uid(mut self, uid: impl Into<String>) -> Self {
        self.object = self.object.with_uid(uid);
        self
    }

    /// Adds the UID of the namespace `kube-system` in the object's cluster. An empty UID means none.
    #[must_use]
    pub fn with_cluster_uid(mut self, uid: impl Into<String>) -> Self {
        self.cluster = Some(uid.into()).filter(|uid| !uid.is_empty());
        self
    }

    /// The namespace, unless the kind is cluster-scoped.
    pub fn namespace(&self) -> Option<&str> {
        self.object.namespace_if_any()
    }

    /// The name.
    pub fn name(&self) -> &str {
        self.object.name()
    }

    /// The object's UID, if known.
    pub fn uid(&self) -> Option<&str> {
        self.object.uid()
    }

    /// The UID of `kube-system` in the object's cluster, if known.
    pub fn cluster_uid(&self) -> Option<&str> {
        self.cluster.as_deref()
    }
}

/// The kind and the name, as in `Database shop/orders`.
impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.object)
    }
}

/// A kind and its API group, as in `Database.example.com`. A kind of the core group has no suffix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GroupKind(String);

impl GroupKind {
    pub(crate) fn new(group: &str, kind: &str) -> Self {
        match group {
            "" => Self(kind.to_owned()),
            _ => Self(format!("{kind}.{group}")),
        }
    }

    pub(crate) fn pod() -> Self {
        Self::new("", "Pod")
    }

    pub(crate) fn is_pod(&self) -> bool {
        self.0 == "Pod"
    }

    /// A reference to an object of this kind. The names are checked by the rules for pods, or for
    /// other kinds by the rules that all objects follow. An empty namespace means cluster-scoped.
    pub(crate) fn reference(&self, namespace: &str, name: &str) -> Result<PodRef> {
        if self.is_pod() {
            PodRef::new(namespace, name)
        } else {
            PodRef::of_any_kind(namespace, name)
        }
    }
}

/// The kind as a message names it: `pod`, or `Database`.
impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_once('.') {
            _ if self.is_pod() => f.write_str("pod"),
            Some((kind, _group)) => f.write_str(kind),
            None => f.write_str(&self.0),
        }
    }
}

/// The serialized form. Users keep it in their stores, so fields may only be added.
#[derive(Serialize, Deserialize)]
struct StoredOwner {
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    uid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
}

impl From<Owner> for StoredOwner {
    fn from(owner: Owner) -> Self {
        Self {
            namespace: owner.namespace().map(str::to_owned),
            name: owner.object.name,
            uid: owner.object.uid,
            kind: owner.kind.0,
            cluster: owner.cluster,
        }
    }
}

impl TryFrom<StoredOwner> for Owner {
    type Error = Error;

    fn try_from(stored: StoredOwner) -> Result<Self> {
        let kind = GroupKind(stored.kind);
        let owner = Self::of_kind(kind, stored.namespace.as_deref(), &stored.name)?;
        Ok(owner
            .with_uid(stored.uid.unwrap_or_default())
            .with_cluster_uid(stored.cluster.unwrap_or_default()))
    }
}
