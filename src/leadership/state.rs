//! The state of the gate, shared between the campaign and the handles.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::{
    Context, ErrorKind,
    gate::{Readiness, State, next_change},
    internal::telemetry,
};

/// The number of the next term. All Leases share this counter, so that the barrier, which makes
/// caches list again in each new term, never confuses the terms of two Leases.
static NEXT_TERM: AtomicU64 = AtomicU64::new(1);

pub(super) struct LeaderState {
    pub name: String,
    pub context: Context,
    current: watch::Sender<Current>,
}

struct Current {
    readiness: Readiness,
    /// The number of the latest term.
    term: u64,
}

impl LeaderState {
    pub(super) fn new(name: String, context: Context) -> Self {
        let current = Current {
            readiness: Readiness::syncing().after(None),
            term: 0,
        };
        Self {
            name,
            context,
            current: watch::Sender::new(current),
        }
    }

    /// The current state. The deadline is checked here, so that leadership ends on time even if the
    /// task never runs again.
    pub(super) fn get(&self) -> Readiness {
        // The lock is held until the clock has been read, or a renewal could come in between.
        let current = self.current.borrow();
        let readiness = &current.readiness;
        match readiness.check() {
            Err(lapse) if readiness.state().is_open() => {
                Readiness::new(State::Standby, Some(lapse))
                    .with_last_contact(readiness.last_contact())
            }
            _ => readiness.clone(),
        }
    }

    pub(super) fn changed(&self) -> BoxFuture<'static, ()> {
        next_change(&self.current)
    }

    pub(super) fn set(&self, mut next: Readiness) {
        let gate = &self.name;
        let state = next.state().as_str();
        // A string would be logged with escapes, and its manifest could not be copied.
        let error = next.cause().cloned().map(tracing::field::display);
        let is_shutdown = next
            .cause()
            .is_some_and(|it| it.kind() == ErrorKind::Stopped);
        let is_failure = next.state() == State::Failed && !is_shutdown;

        let is_news = self.current.send_if_modified(|current| {
            let now = &current.readiness;
            // A term whose deadline has passed is over, even if the lapse was never announced and
            // no other replica has led since.
            let begins_term = next.state().is_open() && now.check().is_err();
            let is_news = begins_term || !next.same_as(now);
            if begins_term {
                current.term = NEXT_TERM.fetch_add(1, Relaxed);
                // This comes before the gate opens, so that a cache which waits for the gate lists only once.
                self.context.barrier().enter_term(None, current.term);
            }
            if next.state().is_open() {
                next = next.in_term(current.term);
            }
            let contact = next.last_contact().or(now.last_contact());
            current.readiness = next.after(Some(now)).with_last_contact(contact);
            is_news
        });
        if is_news && is_failure {
            tracing::error!(gate, state, error, "gate changed");
        } else if is_news {
            tracing::info!(gate, state, error, "gate changed");
        }
        telemetry::gate(gate, || self.get().levels());
        telemetry::leader(gate, self.get().state().is_open());
    }

    /// Tells waiters and the log when leadership lapses while a request hangs.
    pub(super) async fn announce_lapses(&self) -> Infallible {
        loop {
            let changed = self.changed();
            let now = self.get();
            let was_announced = !self.current.borrow().readiness.state().is_open();
            match now.valid_until() {
                Some(until) => tokio::time::sleep_until(until.into()).await,
                None if was_announced => changed.await,
                None => self.set(now),
            }
        }
    }
}
