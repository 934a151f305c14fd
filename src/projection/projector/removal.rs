//! The values that a pass has removed, and has not yet checked for new users.
//!
//! After a removal, the values exist only in this memory. So they are recorded before the write is
//! sent, and forgotten only when the check after the removal is done.

use std::collections::HashMap;

use kube_client::{Resource, ResourceExt};
use parking_lot::Mutex;

use crate::projection::{
    KeySource, KeyUse,
    content::KeyMap,
    plan::{self, ProjectedState},
};

/// Values that a write has removed from an object, or may have removed.
#[derive(Clone)]
pub(super) struct Removal {
    uid: Option<String>,
    /// The version that the write was conditional on.
    resource_version: Option<String>,
    pub values: KeyMap,
}

impl Removal {
    /// What `object` loses when its content goes from `before` to `after`, if anything.
    pub(super) fn between(object: &impl Resource, before: &KeyMap, after: &KeyMap) -> Option<Self> {
        let mut values = before.clone();
        values.retain(|key, value| after.get(key) != Some(value));
        if values.is_empty() {
            return None;
        }
        Some(Self {
            uid: object.uid(),
            resource_version: object.resource_version(),
            values,
        })
    }

    /// Adds the values of an `earlier` removal, unless that removal was from another object with
    /// the same name.
    fn absorb(&mut self, earlier: Self) {
        if earlier.uid == self.uid {
            for (key, value) in earlier.values {
                self.values.entry(key).or_insert(value);
            }
        }
    }

    pub(super) fn is_from(&self, object: &impl Resource) -> bool {
        object.meta().uid == self.uid
    }

    /// A write that got no clear answer can still be applied while its precondition holds.
    pub(super) fn may_still_land_on(&self, object: &impl Resource) -> bool {
        self.is_from(object) && object.meta().resource_version == self.resource_version
    }

    /// Whether any value would have to be put back into an object with `content`.
    pub(super) fn must_be_undone(&self, content: &KeyMap, live_uses: Option<&[KeyUse]>) -> bool {
        let state = ProjectedState {
            content: content.clone(),
            ..ProjectedState::default()
        };
        !plan::put_back(&state, &self.values, live_uses)
            .notes
            .is_empty()
    }
}

/// The removals whose pass ended before it had checked them. There is at most one for each object.
#[derive(Default)]
pub(super) struct UncheckedRemovals(Mutex<HashMap<KeySource, Removal>>);

impl UncheckedRemovals {
    /// Hands a pass the unchecked removal of its object, if there is one.
    pub(super) fn take<'a>(&'a self, source: &'a KeySource) -> RemovalGuard<'a> {
        RemovalGuard {
            unchecked: self,
            source,
            removal: self.0.lock().remove(source),
        }
    }
}

/// The removal that a pass still has to check. However the pass ends, dropping the guard leaves an
/// unchecked removal to the next pass.
pub(super) struct RemovalGuard<'a> {
    unchecked: &'a UncheckedRemovals,
    source: &'a KeySource,
    removal: Option<Removal>,
}

impl RemovalGuard<'_> {
    pub(super) fn record(&mut self, mut removal: Removal) {
        if let Some(earlier) = self.removal.take() {
            removal.absorb(earlier);
        }
        self.removal = Some(removal);
    }

    /// The removal that has not been checked yet, if there is one.
    pub(super) fn unchecked(&self) -> Option<&Removal> {
        self.removal.as_ref()
    }

    /// Forgets the removed values, once the check is done.
    pub(super) fn finish(&mut self) {
        self.removal = None;
    }
}

impl Drop for RemovalGuard<'_> {
    fn drop(&mut self) {
        let Some(mut removal) = self.removal.take() else {
            return;
        };
        let mut unchecked = self.unchecked.0.lock();
        // A concurrent call for the same object may have left a removal too.
        if let Some(other) = unchecked.remove(self.source) {
            removal.absorb(other);
        }
        unchecked.insert(self.source.clone(), removal);
    }
}
