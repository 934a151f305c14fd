//! Whether the operator is busy, as far as its requests, its watch events and its drivers show.

use std::{sync::Arc, time::Duration};

use futures::future;
use tokio::time::Instant;

use super::{Faults, Request};
use crate::internal::idle::{Drivers, PendingWork};

#[derive(Clone, Copy, Default)]
pub(in crate::testing) struct Activity {
    /// It grows with each request, answer and watch event.
    pub count: u64,
    /// How many requests wait for the server.
    pub in_flight: usize,
    /// When the operator sent its first request since it was last started.
    pub first_request: Option<Instant>,
    /// Whether the operator has opened a watch since it was last started.
    pub has_watched: bool,
    /// Whether the operator has ever written after its drivers had said that no work was left, with
    /// no watch event in between. It then has tasks or timers of which its drivers do not know.
    pub has_other_tasks: bool,
    /// Whether the drivers have said that no work is left, and no watch event has come since.
    drivers_are_done: bool,
    latest: Option<Instant>,
}

/// Counts a request as in flight until it is dropped.
pub(super) struct InFlight(Faults);

impl Activity {
    pub(super) fn note(&mut self) {
        self.count += 1;
        self.latest = Some(Instant::now());
    }

    pub(super) fn note_request(&mut self, request: &Request) {
        self.first_request.get_or_insert_with(Instant::now);
        self.has_watched |= request.verb() == "watch";
        if !request.is_heartbeat() {
            self.has_other_tasks |= self.drivers_are_done && request.is_write();
            self.note();
        }
    }

    pub(super) fn note_event(&mut self) {
        self.drivers_are_done = false;
        self.note();
    }

    pub(super) fn note_restart(&mut self) {
        self.first_request = None;
        self.has_watched = false;
        self.note_event();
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

    /// Asks the operator's drivers what they have left to do. There are no answers if the operator
    /// is not built on this crate's `Driver`, or is in another process.
    pub(in crate::testing) async fn ask_drivers(&self) -> Vec<PendingWork> {
        let lists = self.state.lock().drivers.clone();
        let answers = future::join_all(lists.iter().flat_map(|it| it.ask())).await;
        answers.into_iter().flatten().collect()
    }

    /// Notes whether the drivers have said that no work is left. See [`Activity::has_other_tasks`].
    pub(in crate::testing) fn set_drivers_done(&self, are_done: bool) {
        self.state.lock().activity.drivers_are_done = are_done;
    }

    pub(super) fn add_drivers(&self, drivers: Arc<Drivers>) {
        let known = &mut self.state.lock().drivers;
        if !known.iter().any(|it| Arc::ptr_eq(it, &drivers)) {
            known.push(drivers);
        }
    }

    /// A heartbeat is not counted, or an operator that holds a Lease would never be seen to rest.
    pub(super) fn track(&self, request: &Request) -> Option<InFlight> {
        if request.is_heartbeat() {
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
