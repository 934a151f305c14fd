//! Tells a probe whether a driver is still at work.

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, ErrorKind, ReadinessGate, gate::Readiness};

/// An idle driver wakes this often, which shows that it is still being polled.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);

/// A gate that fails with [`Stopped`](ErrorKind::Stopped) when its [`Driver`](super::Driver) has
/// ended or is stuck. Given to `Probes`, it fails `/livez`, so that the kubelet restarts a leader
/// that does no work. It comes from [`Driver::liveness`](super::Driver::liveness).
#[derive(Clone)]
pub struct Liveness {
    vitals: Arc<Mutex<Vitals>>,
    limit: Duration,
}

struct Vitals {
    polled: Instant,
    /// When the oldest running reconcile began, and its key.
    oldest: Option<(Instant, Box<dyn fmt::Display + Send>)>,
    has_ended: bool,
}

/// The driver's side of a [`Liveness`]. Dropping the heartbeat fails every [`Liveness`].
pub(super) struct DriverHeartbeat(Arc<Mutex<Vitals>>);

impl DriverHeartbeat {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Vitals {
            polled: Instant::now(),
            oldest: None,
            has_ended: false,
        })))
    }

    pub(super) fn liveness(&self, limit: Duration) -> Liveness {
        Liveness {
            vitals: self.0.clone(),
            limit,
        }
    }

    pub(super) fn beat(
        &self,
        now: Instant,
        oldest: Option<(Instant, Box<dyn fmt::Display + Send>)>,
    ) {
        let mut vitals = self.0.lock();
        vitals.polled = now;
        vitals.oldest = oldest;
    }

    pub(super) fn stop(&self) {
        let mut vitals = self.0.lock();
        vitals.oldest = None;
        vitals.has_ended = true;
    }
}

impl Drop for DriverHeartbeat {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Liveness {
    fn problem(&self) -> Option<String> {
        let vitals = self.vitals.lock();
        if vitals.has_ended {
            return Some("the driver has ended".into());
        }
        let unpolled = vitals.polled.elapsed();
        if unpolled > self.limit.max(2 * HEARTBEAT) {
            return Some(format!(
                "the driver's stream has not been polled for {unpolled:.0?}"
            ));
        }
        let (began, key) = vitals.oldest.as_ref()?;
        let running = began.elapsed();
        (running > self.limit)
            .then(|| format!("the reconcile of {key} has been running for {running:.0?}"))
    }
}

impl ReadinessGate for Liveness {
    fn readiness(&self) -> Readiness {
        match self.problem() {
            Some(problem) => Readiness::failed(Error::new(ErrorKind::Stopped, problem)),
            None => Readiness::ready(),
        }
    }
}

impl fmt::Debug for Liveness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Liveness")
            .field("limit", &self.limit)
            .field("problem", &self.problem())
            .finish()
    }
}
