//! The probes and the permissions of every piece that was made from one operator.
#![cfg_attr(not(feature = "operator"), allow(dead_code))]

use std::{
    collections::BTreeSet,
    panic::Location,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{Access, ReadinessGate};

/// A named check of `/readyz` and `/livez`.
pub(crate) type Check = (String, Arc<dyn ReadinessGate>);

#[derive(Default)]
pub(crate) struct Inventory {
    checks: Mutex<Vec<Check>>,
    /// The caches that the user's own code can read.
    caches: Mutex<Vec<Arc<dyn ReadinessGate>>>,
    permissions: Mutex<Vec<Arc<Permissions>>>,
    claims: Mutex<BTreeSet<String>>,
    writers: Mutex<Vec<Weak<WriterSite>>>,
}

/// A writer that has the operator's name as its field manager, and the line of code that made it.
pub(crate) struct WriterSite {
    pub resource: String,
    pub location: &'static Location<'static>,
}

/// The permissions of one piece, or of a whole operator.
#[derive(Default, PartialEq)]
pub(crate) struct Permissions {
    pub required: Vec<Access>,
    /// The operator still does its work without these.
    pub recommended: Vec<Access>,
}

impl Inventory {
    pub(crate) fn check(&self, name: impl Into<String>, gate: impl ReadinessGate + 'static) {
        self.checks.lock().push((name.into(), Arc::new(gate)));
    }

    pub(crate) fn checks(&self) -> Vec<Check> {
        self.checks.lock().clone()
    }

    pub(crate) fn add_cache(&self, cache: impl ReadinessGate + 'static) {
        self.caches.lock().push(Arc::new(cache));
    }

    pub(crate) fn caches(&self) -> Vec<Arc<dyn ReadinessGate>> {
        self.caches.lock().clone()
    }

    /// Adds `next`, and removes `previous` unless a clone of the piece still needs it.
    pub(super) fn replace(&self, previous: Arc<Permissions>, next: Arc<Permissions>) {
        let mut all = self.permissions.lock();
        // One reference is the caller's, and one is in the list.
        if Arc::strong_count(&previous) == 2 {
            all.retain(|it| !Arc::ptr_eq(it, &previous));
        }
        // A piece that is made in each reconcile must not grow the list.
        all.retain(|it| Arc::strong_count(it) > 1 || *it != next);
        all.push(next);
    }

    pub(crate) fn permissions(&self) -> Permissions {
        let all = self.permissions.lock();
        Permissions {
            required: Access::merge(all.iter().flat_map(|it| it.required.clone())),
            recommended: Access::merge(all.iter().flat_map(|it| it.recommended.clone())),
        }
    }

    pub(crate) fn add_writer(
        &self,
        resource: String,
        location: &'static Location<'static>,
    ) -> Arc<WriterSite> {
        let site = Arc::new(WriterSite { resource, location });
        let mut writers = self.writers.lock();
        writers.retain(|it| it.strong_count() > 0);
        writers.push(Arc::downgrade(&site));
        site
    }

    /// Where another writer of the same resource was made, if one exists.
    pub(crate) fn other_writer(&self, site: &WriterSite) -> Option<&'static Location<'static>> {
        let writers = self.writers.lock();
        let mut writers = writers.iter().filter_map(Weak::upgrade);
        writers
            .find(|it| it.resource == site.resource && it.location != site.location)
            .map(|it| it.location)
    }

    /// Returns false if `what` has been claimed before.
    pub(crate) fn claim(&self, what: String) -> bool {
        self.claims.lock().insert(what)
    }
}
