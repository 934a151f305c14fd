//! The probes and the rights of everything that was made through one operator.
#![cfg_attr(not(feature = "operator"), allow(dead_code))]

use std::{collections::BTreeSet, fmt, sync::Arc};

use parking_lot::Mutex;

use crate::{Access, ReadinessGate};

/// Clones share their lists.
#[derive(Clone, Default)]
pub(crate) struct Inventory(Arc<Mutex<Lists>>);

#[derive(Clone, Default)]
pub(crate) struct Lists {
    pub checks: Vec<(String, Arc<dyn ReadinessGate>)>,
    pub required: Vec<Access>,
    /// The rights without which the operator still does its work.
    pub recommended: Vec<Access>,
    claims: BTreeSet<String>,
}

impl Inventory {
    pub(crate) fn check(&self, name: impl Into<String>, gate: impl ReadinessGate + 'static) {
        self.0.lock().checks.push((name.into(), Arc::new(gate)));
    }

    pub(crate) fn require(&self, access: impl IntoIterator<Item = Access>) {
        let access = Vec::from_iter(access);
        self.0.lock().required.extend(access);
    }

    pub(crate) fn recommend(&self, access: impl IntoIterator<Item = Access>) {
        let access = Vec::from_iter(access);
        self.0.lock().recommended.extend(access);
    }

    /// It is false if `what` has been claimed before.
    pub(crate) fn claim(&self, what: String) -> bool {
        self.0.lock().claims.insert(what)
    }

    pub(crate) fn lists(&self) -> Lists {
        self.0.lock().clone()
    }
}

impl fmt::Debug for Inventory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = self.0.lock();
        let names = lists.checks.iter().map(|(name, _)| name);
        f.debug_list().entries(names).finish()
    }
}
