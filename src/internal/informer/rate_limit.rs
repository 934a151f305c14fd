//! Bounds how often the reflectors of one informer try again after a fatal answer.

use std::time::Duration;

use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use crate::internal::deadline;

/// However many namespaces are forbidden, the informer makes five tries a second.
const GAP: Duration = Duration::from_millis(200);

/// How many tries may be let through at once after others have succeeded.
const MAX_EXTRA_TRIES: usize = 16;

pub(super) struct RateLimit {
    /// When the next try is due. The lock is fair, so namespaces take turns.
    next_try: Mutex<Instant>,
    extra_tries: Semaphore,
}

impl RateLimit {
    pub(super) fn new() -> Self {
        Self {
            next_try: Mutex::new(Instant::now()),
            extra_tries: Semaphore::new(0),
        }
    }

    pub(super) async fn wait_for_turn(&self) {
        let mut next_try = self.next_try.lock().await;
        tokio::select! {
            () = tokio::time::sleep_until(*next_try) => *next_try = deadline::after(GAP),
            Ok(permit) = self.extra_tries.acquire() => permit.forget(),
        }
    }

    /// One fix usually mends many namespaces, so each that heals lets two more try at once.
    pub(super) fn note_recovery(&self) {
        if self.extra_tries.available_permits() < MAX_EXTRA_TRIES {
            self.extra_tries.add_permits(2);
        }
    }
}
