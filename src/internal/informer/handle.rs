//! What the rest of an informer knows about one of its reflectors.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::internal::barrier::Stamp;

/// The shared state of the reflector of one namespace, or of the whole cluster.
pub(crate) struct ReflectorHandle {
    /// The namespace, or the empty string for the whole cluster.
    pub(super) key: String,
    active: AtomicBool,
    synced: AtomicBool,
    served: AtomicBool,
    clock: Mutex<Clock>,
}

struct Clock {
    /// The resource version up to which the table has every change.
    progress: Option<Stamp>,
    contact: Option<Instant>,
    /// Staleness is counted from here.
    waiting_since: Instant,
}

impl ReflectorHandle {
    pub(super) fn new(key: String) -> Self {
        Self {
            key,
            active: AtomicBool::new(true),
            synced: AtomicBool::new(false),
            served: AtomicBool::new(true),
            clock: Mutex::new(Clock {
                progress: None,
                contact: None,
                waiting_since: Instant::now(),
            }),
        }
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        Some(&*self.key).filter(|key| !key.is_empty())
    }

    /// False once the informer no longer watches this namespace. The value changes only under the table's write
    /// lock.
    pub(crate) fn is_active(&self) -> bool {
        self.active.load(Relaxed)
    }

    pub(super) fn deactivate(&self) {
        self.active.store(false, Relaxed);
    }

    pub(super) fn was_synced(&self) -> bool {
        self.synced.load(Relaxed)
    }

    /// Returns true on the first call.
    pub(super) fn mark_synced(&self) -> bool {
        !self.synced.swap(true, Relaxed)
    }

    pub(super) fn is_served(&self) -> bool {
        self.served.load(Relaxed)
    }

    /// Returns true if the value has changed.
    pub(super) fn set_served(&self, is_served: bool) -> bool {
        self.served.swap(is_served, Relaxed) != is_served
    }

    /// Notes proof that the server's changes reach the table: a list, an event, a bookmark, or the clean end of a
    /// watch. The headers of a watch are no proof, because a proxy may hold back the body.
    pub(super) fn note_contact(&self) {
        let now = Instant::now();
        let mut clock = self.clock.lock();
        clock.contact = Some(now);
        clock.waiting_since = now;
    }

    /// Notes that the table has every change up to `version`, which is also contact with the server.
    pub(super) fn note_progress(&self, version: &str) {
        self.clock.lock().progress = Some(Stamp::of(version));
        self.note_contact();
    }

    pub(super) fn has_reached(&self, version: Stamp) -> bool {
        self.clock
            .lock()
            .progress
            .is_some_and(|it| it.is_at_least(version))
    }

    /// Restarts the staleness clock, so that a reflector which goes back to syncing gets the whole staleness limit.
    pub(super) fn restart_clock(&self) {
        self.clock.lock().waiting_since = Instant::now();
    }

    pub(super) fn last_contact(&self) -> Option<SystemTime> {
        let contact = self.clock.lock().contact?;
        SystemTime::now().checked_sub(contact.elapsed())
    }

    pub(super) fn silence(&self) -> Duration {
        self.clock.lock().waiting_since.elapsed()
    }
}
