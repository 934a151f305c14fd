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
    steps: Vec<Arc<K>>,
    has_gap: bool,
    is_initial: bool,
}

impl<K: Object> Change<K> {
    pub(super) fn new(delta: Delta<Stored<K>>, dyntype: K::DynamicType) -> Self {
        Self {
            reference: reference(&delta.key, dyntype),
            before: delta.before.map(|stored| stored.object),
            after: delta.after.map(|stored| stored.object),
            deleted: delta.deleted,
            steps: delta.steps.into_iter().map(|it| it.object).collect(),
            has_gap: delta.has_gap,
            is_initial: delta.is_initial,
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

    pub(crate) fn into_reference(self) -> ObjectRef<K> {
        self.reference
    }

    /// Whether the object was only found at the start.
    pub(crate) fn is_initial(&self) -> bool {
        self.is_initial
    }

    /// Every version that is known, oldest first.
    pub(crate) fn versions(&self) -> impl Iterator<Item = &Arc<K>> + Clone {
        self.before.iter().chain(&self.steps).chain(&self.after)
    }

    /// Whether [`versions`](Self::versions) is the whole story of an object that was there before,
    /// and still is.
    pub(crate) fn is_update(&self) -> bool {
        !self.has_gap && self.before.is_some() && self.after.is_some()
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
