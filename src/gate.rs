//! Gates: things that say whether it is safe to go on, and why not.
//!
//! A [`Cache`](crate::Cache), a [`Pods`](crate::pods::Pods) inventory and
//! [`Leadership`](crate::leadership::Leadership) are all gates. Reconcilers, the
//! [`Driver`](crate::Driver) and the probes take any gate, yours too:
//!
//! ```
//! use std::time::Duration;
//! use kube_steady::{Error, ErrorKind, ReadinessGate, gate::{Gates, Readiness}};
//!
//! struct Maintenance(bool);
//!
//! impl ReadinessGate for Maintenance {
//!     fn readiness(&self) -> Readiness {
//!         match self.0 {
//!             true => Readiness::failed(Error::new(ErrorKind::Halted, "paused for maintenance")),
//!             false => Readiness::ready(),
//!         }
//!     }
//! }
//!
//! # #[tokio::main] async fn main() {
//! let both = Gates::new().with(Maintenance(false)).with(Maintenance(true));
//! let error = both.ready(Duration::from_secs(30)).await.unwrap_err(); // at once
//! assert_eq!(error.kind(), ErrorKind::Halted);
//! # }
//! ```

mod permit;
mod readiness;

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::future::{self, BoxFuture, FutureExt};
use tokio::sync::watch;

pub(crate) use self::permit::Permit;
pub use self::readiness::{Readiness, State};

use crate::{Result, internal::forward::for_pointers};

/// Says whether it is safe to go on, and why not. Only [`readiness`](Self::readiness) is required.
///
/// # Contract
///
/// - `readiness` and `readiness_in` never block: probes and webhook handlers call them.
/// - A fault that needs a person is [`State::Failed`] at once, never a long [`State::Syncing`].
/// - No state is sticky: the gate opens again when the cause goes.
///
/// An open gate is not evidence. The reconcilers read live before they destroy anything, so a gate
/// that wrongly says "ready" costs requests, never data.
#[async_trait]
pub trait ReadinessGate: Send + Sync {
    /// The state of the whole gate, now.
    fn readiness(&self) -> Readiness;

    /// The state as far as it concerns one namespace, so that a fault in one does not stop the
    /// others. The default is the state of the whole gate.
    fn readiness_in(&self, _namespace: &str) -> Readiness {
        self.readiness()
    }

    /// Completes when any state may have changed since this *call*; it may also complete for no
    /// reason. The default completes after 100 ms, which makes waiters poll.
    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        async { tokio::time::sleep(Duration::from_millis(100)).await }.boxed()
    }

    /// Waits until the gate is open, for at most `timeout`.
    ///
    /// # Errors
    ///
    /// The cause, as soon as the gate is [`State::Failed`]. After the timeout,
    /// [`NotReady`](crate::ErrorKind::NotReady), or [`NotLeader`](crate::ErrorKind::NotLeader) for a standby.
    ///
    /// # Cancel safety
    ///
    /// It only waits, and may be dropped at any time.
    async fn ready(&self, timeout: Duration) -> Result<()> {
        wait_while(self, None, timeout, |state| {
            matches!(state, State::Syncing | State::Standby)
        })
        .await
        .check()
    }
}

/// The methods of a gate that is a wrapper around another.
macro_rules! delegate_gate {
    ($self:ident => $inner:expr) => {
        fn readiness(&$self) -> $crate::gate::Readiness {
            $inner.readiness()
        }

        fn readiness_in(&$self, namespace: &str) -> $crate::gate::Readiness {
            $inner.readiness_in(namespace)
        }

        fn readiness_changed(&$self) -> futures::future::BoxFuture<'static, ()> {
            $inner.readiness_changed()
        }
    };
}
pub(crate) use delegate_gate;

for_pointers!(ReadinessGate {
    delegate_gate!(self => (**self));

    async fn ready(&self, timeout: Duration) -> Result<()> {
        (**self).ready(timeout).await
    }
});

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

/// Runs one of your own writes as the reconcilers run theirs: only if `gate` is open now, and no
/// longer than it is sure to stay so.
///
/// ```no_run
/// # use k8s_openapi::api::core::v1::Pod;
/// # async fn run(leadership: kube_steady::leadership::Leadership, pods: kube::Api<Pod>, pod: Pod) -> anyhow::Result<()> {
/// kube_steady::gate::guarded(&leadership, pods.create(&Default::default(), &pod)).await??;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// As [`Readiness::check`]; [`NotLeader`](crate::ErrorKind::NotLeader) if the lease runs out first.
pub async fn guarded<T>(
    gate: &(impl ReadinessGate + ?Sized),
    write: impl Future<Output = T>,
) -> Result<T> {
    Permit::of(&gate.readiness())?.run(write.map(Ok)).await
}

/// [`ReadinessGate::readiness_changed`], for a gate that announces its changes on a channel.
pub(crate) fn next_change<T: Send + Sync + 'static>(
    sender: &watch::Sender<T>,
) -> BoxFuture<'static, ()> {
    let mut receiver = sender.subscribe();
    // A dropped sender is a change too.
    async move { receiver.changed().await.unwrap_or_default() }.boxed()
}

/// The state of `gate` in `namespace`, or of all of it.
pub(crate) fn readiness_of<G: ReadinessGate + ?Sized>(
    gate: &G,
    namespace: Option<&str>,
) -> Readiness {
    namespace.map_or_else(
        || gate.readiness(),
        |namespace| gate.readiness_in(namespace),
    )
}

/// Waits out a first sync, for at most `timeout`.
pub(crate) async fn settle<G: ReadinessGate + ?Sized>(
    gate: &G,
    namespace: Option<&str>,
    timeout: Duration,
) -> Readiness {
    wait_while(gate, namespace, timeout, |state| state == State::Syncing).await
}

async fn wait_while<G: ReadinessGate + ?Sized>(
    gate: &G,
    namespace: Option<&str>,
    timeout: Duration,
    waiting: fn(State) -> bool,
) -> Readiness {
    let wait = async {
        loop {
            // Subscribe before looking, or a change in between would be missed.
            let changed = gate.readiness_changed();
            let readiness = readiness_of(gate, namespace);
            if !waiting(readiness.state()) {
                return readiness;
            }
            changed.await;
        }
    };
    tokio::time::timeout(timeout, wait)
        .await
        .unwrap_or_else(|_| readiness_of(gate, namespace))
}

#[cfg(test)]
mod tests;
