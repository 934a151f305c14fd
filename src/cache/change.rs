//! One change to a cache.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use kube_runtime::reflector::ObjectRef;

use super::{
    held::{HeldObject, Reader},
    lifecycle::Lifecycle,
    object::{Object, reference},
    objects::Stored,
};
use crate::internal::informer::Delta;

/// A change to one object of a [`Cache`](super::Cache), or several, merged.
///
/// [`before`](Self::before) and [`after`](Self::after) are decoded when each is first asked for.
#[derive(Clone)]
pub struct Change<K: Object> {
    reference: ObjectRef<K>,
    before: Option<ObjectVersion<K>>,
    after: Option<ObjectVersion<K>>,
    deleted: bool,
    steps: Vec<ObjectVersion<K>>,
    has_gap: bool,
    is_initial: bool,
}

impl<K: Object> Change<K> {
    pub(super) fn new(delta: Delta<Stored<K>>, dyntype: K::DynamicType) -> Self {
        Self {
            reference: reference(&delta.key, dyntype),
            before: delta.before.map(ObjectVersion::new),
            after: delta.after.map(ObjectVersion::new),
            deleted: delta.deleted,
            steps: delta.steps.into_iter().map(ObjectVersion::new).collect(),
            has_gap: delta.has_gap,
            is_initial: delta.is_initial,
        }
    }

    /// Which object changed.
    pub fn reference(&self) -> &ObjectRef<K> {
        &self.reference
    }

    /// The oldest version that this change replaces. It is `None` if the object is new or that version did not
    /// decode.
    pub fn before(&self) -> Option<&Arc<K>> {
        self.before.as_ref()?.object()
    }

    /// The object now; `None` if it was deleted or does not decode.
    pub fn after(&self) -> Option<&Arc<K>> {
        self.after.as_ref()?.object()
    }

    /// Whether the object has left the cache. It may still exist: it may only have stopped
    /// matching a selector, or its namespace may have left the scope.
    pub fn is_deleted(&self) -> bool {
        self.deleted
    }

    pub(crate) fn into_reference(self) -> ObjectRef<K> {
        self.reference
    }

    /// Whether the first list found the object, or the object was in the cache before the stream began.
    pub(crate) fn is_initial(&self) -> bool {
        self.is_initial
    }

    /// Every version that is known, oldest first.
    pub(crate) fn versions(&self) -> impl Iterator<Item = &Arc<K>> + Clone {
        self.all().filter_map(ObjectVersion::object)
    }

    /// The lifecycles of [`before`](Self::before) and [`after`](Self::after), read without decoding either version.
    pub(crate) fn lifecycles(&self) -> Option<(Lifecycle, Lifecycle)> {
        let old = self.before.as_ref()?.held.lifecycle();
        let new = self.after.as_ref()?.held.lifecycle();
        Some((old, new))
    }

    /// Drops the decoded copies, to save memory for a caller that keeps many changes.
    pub(crate) fn shrink(&mut self) {
        let versions = self.before.iter_mut().chain(&mut self.steps);
        for version in versions.chain(&mut self.after) {
            version.decoded.take();
        }
    }

    /// Whether the object existed both before and after, and [`versions`](Self::versions) has every version
    /// between.
    pub(crate) fn is_update(&self) -> bool {
        let has_both_ends = self.before.is_some() && self.after.is_some();
        !self.has_gap && has_both_ends && self.all().all(|it| it.object().is_some())
    }

    fn all(&self) -> impl Iterator<Item = &ObjectVersion<K>> + Clone {
        self.before.iter().chain(&self.steps).chain(&self.after)
    }
}

#[derive(Clone)]
struct ObjectVersion<K> {
    held: HeldObject<K>,
    /// Set only for a packed object. It holds `None` if the object does not decode.
    decoded: OnceLock<Option<Arc<K>>>,
}

impl<K: Object> ObjectVersion<K> {
    fn new(stored: Stored<K>) -> Self {
        Self {
            held: stored.object,
            decoded: OnceLock::new(),
        }
    }

    fn object(&self) -> Option<&Arc<K>> {
        match &self.held {
            HeldObject::Decoded(object) => Some(object),
            held => self
                .decoded
                .get_or_init(|| held.clone().decode(Reader::Passing).ok())
                .as_ref(),
        }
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
