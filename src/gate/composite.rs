//! Several gates as one.

use std::{fmt, sync::Arc};

use futures::future::{self, BoxFuture, FutureExt};

use super::{Readiness, ReadinessGate};
use crate::Context;

/// Several gates combined. The result is open when all its members are open. It fails as soon as
/// any member fails, even while the others are still syncing. With no members it is open.
#[derive(Clone, Default)]
pub struct Gates(Vec<Arc<dyn ReadinessGate>>);

impl Gates {
    /// A gate with no members.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a member.
    #[must_use]
    pub fn with(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.0.push(Arc::new(gate));
        self
    }

    pub(crate) fn members(&self) -> &[Arc<dyn ReadinessGate>] {
        &self.0
    }
}

impl ReadinessGate for Gates {
    fn readiness(&self) -> Readiness {
        Readiness::all(self.0.iter().map(|gate| gate.readiness()))
    }

    fn readiness_in(&self, namespace: &str) -> Readiness {
        Readiness::all(self.0.iter().map(|gate| gate.readiness_in(namespace)))
    }

    fn contexts(&self) -> Vec<Context> {
        self.0.iter().flat_map(|gate| gate.contexts()).collect()
    }

    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        if self.0.is_empty() {
            return future::pending().boxed();
        }
        future::select_all(self.0.iter().map(|gate| gate.readiness_changed()))
            .map(drop)
            .boxed()
    }
}

impl fmt::Debug for Gates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|gate| gate.readiness().state()))
            .finish()
    }
}
