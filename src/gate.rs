//! Gates: things that say whether it is safe to go on, and why not. A gate is *open* when work may
//! go ahead, and *closed* otherwise.
//!
//! A [`Cache`](crate::Cache), a [`Pods`](crate::pods::Pods) inventory and
//! [`Leadership`](crate::leadership::Leadership) are all gates. Reconcilers, the
//! [`Driver`](crate::Driver) and the probes accept any gate, including your own:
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

mod composite;
mod controls;
mod readiness;
mod term;
mod wait;

use std::time::Duration;

use async_trait::async_trait;
use futures::future::{BoxFuture, FutureExt};

pub use self::{
    composite::Gates,
    readiness::{Readiness, State},
    term::guarded,
};
pub(crate) use self::{
    controls::Controls,
    term::within_term,
    wait::{next_change, readiness_of, settle},
};
use crate::{Context, Result, internal::forward::for_pointers};

/// Says whether it is safe to go on, and why not. Only [`readiness`](Self::readiness) is required.
///
/// # Contract
///
/// - `readiness` and `readiness_in` never block: probes and webhook handlers call them.
/// - A fault that needs a person is [`State::Failed`] at once, never a long [`State::Syncing`].
/// - No state is permanent: the gate opens again when the cause is resolved.
///
/// The reconcilers do not rely on an open gate before they destroy anything: they also read from
/// the API server. So a gate that wrongly says "ready" costs requests, never data.
#[async_trait]
#[doc(alias("HasSynced", "WaitForCacheSync", "wait_until_ready"))]
pub trait ReadinessGate: Send + Sync {
    /// The state of the whole gate, now.
    fn readiness(&self) -> Readiness;

    /// The state for one namespace, so that a fault in one namespace does not stop work in the
    /// others. The default is the state of the whole gate.
    fn readiness_in(&self, _namespace: &str) -> Readiness {
        self.readiness()
    }

    /// Returns a future that completes when any state may have changed since this *call*, rather
    /// than since the future was first polled. The future may also complete for no reason. The
    /// default completes after 100 ms, which makes waiters poll.
    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        async { tokio::time::sleep(Duration::from_millis(100)).await }.boxed()
    }

    /// The contexts of the caches and Leases behind this gate. If one of the contexts is in a dry
    /// run, so is a reconciler that is given the gate. A driver also waits until the caches of
    /// these contexts have seen its own writes. A gate that wraps one of this crate's gates should
    /// forward this call. The default is no context.
    fn contexts(&self) -> Vec<Context> {
        Vec::new()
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
        let is_waiting = |state| matches!(state, State::Syncing | State::Standby);
        wait::wait_while(self, None, timeout, is_waiting)
            .await
            .check()
    }
}

/// The methods of a gate that is a wrapper around another.
macro_rules! delegate_gate {
    ($self:ident => $inner:expr) => {
        delegate_gate!($self => $inner, $inner.contexts());
    };
    ($self:ident => $inner:expr, $contexts:expr) => {
        fn contexts(&$self) -> Vec<$crate::Context> {
            $contexts
        }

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

#[cfg(test)]
mod tests;
