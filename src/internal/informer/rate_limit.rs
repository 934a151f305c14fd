//! Paces the reflectors of one informer: their lists, and their retries after a fatal error.

use std::{pin::pin, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use crate::internal::deadline;

/// However many namespaces are forbidden, the informer retries only five times a second.
const GAP: Duration = Duration::from_millis(200);

/// How many tries may be let through at once after others have succeeded.
const MAX_EXTRA_TRIES: usize = 16;

/// The API server answers 429 to most of a burst of many hundred lists from one user.
const LISTS_AT_ONCE: usize = 16;

/// A list that takes longer than this releases its permit, so that a namespace which hangs holds up no other.
const SLOW_LIST: Duration = Duration::from_millis(500);

pub(super) struct RateLimit {
    lists: Semaphore,
    /// When the next retry is due. The lock is fair, so the namespaces retry in rotation.
    next_try: Mutex<Instant>,
    extra_tries: Semaphore,
}

impl RateLimit {
    pub(super) fn new() -> Self {
        Self {
            next_try: Mutex::new(Instant::now()),
            extra_tries: Semaphore::new(0),
            lists: Semaphore::new(LISTS_AT_ONCE),
        }
    }

    /// Runs `list` once few enough other lists are under way.
    pub(super) async fn list<T>(&self, list: impl Future<Output = T>) -> T {
        let permit = self.lists.acquire().await;
        let mut list = pin!(list);
        if let Ok(outcome) = tokio::time::timeout(SLOW_LIST, &mut list).await {
            return outcome;
        }
        drop(permit);
        list.await
    }

    pub(super) async fn wait_for_retry(&self) {
        let mut next_try = self.next_try.lock().await;
        tokio::select! {
            () = tokio::time::sleep_until(*next_try) => *next_try = deadline::after(GAP),
            Ok(permit) = self.extra_tries.acquire() => permit.forget(),
        }
    }

    /// One RBAC change usually repairs many namespaces, so each namespace that recovers lets two more retry at
    /// once.
    pub(super) fn note_recovery(&self) {
        if self.extra_tries.available_permits() < MAX_EXTRA_TRIES {
            self.extra_tries.add_permits(2);
        }
    }
}
