//! The keys of the work queue.

use std::hash::{Hash, Hasher};

use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube_steady::cache::{Change, Object};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    Sweep,
    /// The namespace's place in the tree, or its labels, may have changed.
    Namespace(String),
    Role(Changed<Role>),
    Binding(Changed<RoleBinding>),
}

/// A change in a propagator's cache, as a key.
///
/// All changes of one object are equal, so the driver merges them. It does not matter which change
/// the driver keeps, because `reconcile_change` uses what the cache has when it is called.
#[derive(Clone, Debug)]
pub struct Changed<K: Object>(pub Change<K>);

impl<K: Object> PartialEq for Changed<K> {
    fn eq(&self, other: &Self) -> bool {
        self.0.reference() == other.0.reference()
    }
}

impl<K: Object> Eq for Changed<K> {}

impl<K: Object> Hash for Changed<K> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.reference().hash(state);
    }
}
