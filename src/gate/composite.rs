//! Several gates as one.

use std::{fmt, sync::Arc};

use futures::future::{self, BoxFuture, FutureExt};

use super::{Readiness, ReadinessGate, State, readiness_of};

/// Several gates as one. It is open when all are, and fails as soon as any member fails, whatever
/// the others are waiting for. With no member it is open.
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

    /// A member that has failed would hide this in the composite's state.
    pub(crate) fn any_syncing(&self, namespace: Option<&str>) -> bool {
        self.0
            .iter()
            .any(|gate| readiness_of(gate, namespace).state() == State::Syncing)
    }
}

impl ReadinessGate for Gates {
    fn readiness(&self) -> Readiness {
        Readiness::all(self.0.iter().map(|gate| gate.readiness()))
    }

    fn readiness_in(&self, namespace: &str) -> Readiness {
        Readiness::all(self.0.iter().map(|gate| gate.readiness_in(namespace)))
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
