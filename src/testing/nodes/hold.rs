//! Keeps the new pods of a namespace from starting, as a slow image pull would.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// The names of test namespaces are random, so one set serves every control plane.
static HELD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// While this exists, no pod starts in its namespace.
pub(in crate::testing) struct StartHold(String);

impl StartHold {
    pub(in crate::testing) fn new(namespace: &str) -> Self {
        HELD.lock().insert(namespace.to_owned());
        Self(namespace.to_owned())
    }

    pub(super) fn covers(namespace: &str) -> bool {
        HELD.lock().contains(namespace)
    }
}

impl Drop for StartHold {
    fn drop(&mut self) {
        HELD.lock().remove(&self.0);
    }
}
