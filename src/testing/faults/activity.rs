//! Whether the operator is busy, as far as its requests and its watch events show.

use std::time::Duration;

use tokio::time::Instant;

use super::{Faults, Request};

#[derive(Clone, Copy, Default)]
pub(in crate::testing) struct Activity {
    /// It grows with each request, answer and watch event.
    pub count: u64,
    /// How many requests wait for the server.
    pub in_flight: usize,
    latest: Option<Instant>,
}

/// Counts a request as in flight until it is dropped.
pub(super) struct InFlight(Faults);

impl Activity {
    pub(super) fn note(&mut self) {
        self.count += 1;
        self.latest = Some(Instant::now());
    }

    /// How long nothing has happened. An operator that has yet to begin is not idle.
    pub(in crate::testing) fn idle_for(&self) -> Duration {
        match self.latest {
            Some(latest) if self.in_flight == 0 => latest.elapsed(),
            _ => Duration::ZERO,
        }
    }
}

impl Faults {
    pub(in crate::testing) fn activity(&self) -> Activity {
        self.state.lock().activity
    }

    /// Whether a request shows that the operator is busy. Where a history is kept, a heartbeat does
    /// not, or an operator that holds a Lease would never be seen to rest.
    pub(super) fn is_work(&self, request: &Request) -> bool {
        self.recorder.is_none() || !request.is_heartbeat()
    }

    pub(super) fn track(&self, request: &Request) -> Option<InFlight> {
        if !self.is_work(request) {
            return None;
        }
        self.state.lock().activity.in_flight += 1;
        Some(InFlight(self.clone()))
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let activity = &mut self.0.state.lock().activity;
        activity.in_flight -= 1;
        activity.note();
    }
}
