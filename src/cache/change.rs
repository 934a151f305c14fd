//! One change to a cache.

use std::{fmt, sync::Arc};

use kube_runtime::reflector::ObjectRef;

use super::{
    Object,
    objects::{Stored, reference},
};
use crate::internal::informer::Delta;

/// A change to one object of a [`Cache`](super::Cache), or several, merged.
#[derive(Clone)]
pub struct Change<K: Object> {
    reference: ObjectRef<K>,
    before: Option<Arc<K>>,
    after: Option<Arc<K>>,
    deleted: bool,
}

impl<K: Object> Change<K> {
    pub(super) fn new(delta: Delta<Stored<K>>, dyntype: K::DynamicType) -> Self {
        Self {
            reference: reference(&delta.key, dyntype),
            before: delta.before.map(|stored| stored.object),
            after: delta.after.map(|stored| stored.object),
            deleted: delta.deleted,
        }
    }

    /// Which object changed.
    pub fn reference(&self) -> &ObjectRef<K> {
        &self.reference
    }

    /// The oldest version that this change replaces, if there was one that decoded.
    pub fn before(&self) -> Option<&Arc<K>> {
        self.before.as_ref()
    }

    /// The object now; `None` if it was deleted or does not decode.
    pub fn after(&self) -> Option<&Arc<K>> {
        self.after.as_ref()
    }

    /// Whether the object has left the cache. It may still exist: it may only have stopped
    /// matching a selector, or its namespace may have left the scope.
    pub fn is_deleted(&self) -> bool {
        self.deleted
    }
}

/// Leaves out the objects, which may be Secrets.
impl<K: Object> fmt::Debug for Change<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Change")
            .field("reference", &self.reference.to_string())
            .field("deleted", &self.deleted)
            .finish()
    }
}
