//! The keys whose last reconcile failed: their backoff, and whether a recovery retries them.

use std::{collections::BTreeMap, hash::Hash, sync::Arc, time::Duration};

use ahash::AHashMap;
use tokio::time::Instant;

use super::queue::Cause;
use crate::internal::{backoff::Backoff, deadline};

const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// Of the failed keys that may be gone for all we know, only this many are remembered.
const MAX_DOUBTFUL: usize = 1024;

pub(super) struct Retries<Key> {
    longest: Duration,
    failed: AHashMap<Arc<Key>, Failed>,
    /// The doubtful keys, oldest first.
    doubtful: BTreeMap<u64, Arc<Key>>,
    counter: u64,
}

#[derive(Default)]
struct Failed {
    /// The pauses to come, and the present one.
    backoff: Option<(Box<Backoff>, Duration)>,
    /// The end of a pause that the server asked for.
    throttled_until: Option<Instant>,
    /// Its place among the doubtful keys.
    doubtful: Option<u64>,
}

impl<Key: Eq + Hash> Retries<Key> {
    pub(super) fn new(longest: Duration) -> Self {
        Self {
            longest,
            failed: AHashMap::new(),
            doubtful: BTreeMap::new(),
            counter: 0,
        }
    }

    /// Notes a failure. A key is doubtful if nothing will tell us when it is gone, no timer will
    /// run it again, and no outage explains the failure.
    pub(super) fn note_failure(&mut self, key: &Arc<Key>, is_doubtful: bool) {
        let failed = self.failed.entry(key.clone()).or_default();
        if let Some(place) = failed.doubtful.take() {
            self.doubtful.remove(&place);
        }
        if is_doubtful {
            self.counter += 1;
            failed.doubtful = Some(self.counter);
            self.doubtful.insert(self.counter, key.clone());
        }
        if self.doubtful.len() > MAX_DOUBTFUL
            && let Some((_, oldest)) = self.doubtful.pop_first()
        {
            self.failed.remove(&oldest);
        }
    }

    /// The pause after a failed run that had this cause.
    pub(super) fn next_pause(
        &mut self,
        key: &Arc<Key>,
        cause: Cause,
        retry_after: Option<Duration>,
    ) -> Duration {
        let failed = self.failed.entry(key.clone()).or_default();
        let is_first = failed.backoff.is_none();
        let (backoff, pause) = failed.backoff.get_or_insert_with(|| {
            // Jitter lengthens a pause by up to as much again.
            let backoff = Backoff::new(FIRST_PAUSE.min(self.longest) / 2, self.longest / 2);
            (Box::new(backoff.with_jitter()), Duration::ZERO)
        });
        // Only a retry lengthens the pause. A burst of events in a short outage would otherwise
        // leave the key at the longest one.
        if is_first || cause == Cause::Retry {
            *pause = backoff.next_pause();
        }
        failed.throttled_until = retry_after.map(deadline::after);
        retry_after.unwrap_or_default().max(*pause)
    }

    /// Whether the server has asked this key to stay away. Its retry is then already set.
    pub(super) fn is_throttled(&self, key: &Key, now: Instant) -> bool {
        let until = self.failed.get(key).and_then(|it| it.throttled_until);
        until.is_some_and(|until| now < until)
    }

    /// A run has begun, and has taken the place of the retry. So events count again.
    pub(super) fn note_start(&mut self, key: &Key) {
        if let Some(failed) = self.failed.get_mut(key) {
            failed.throttled_until = None;
        }
    }

    pub(super) fn reset(&mut self, key: &Key) {
        if !self.failed.is_empty()
            && let Some(place) = self.failed.remove(key).and_then(|it| it.doubtful)
        {
            self.doubtful.remove(&place);
        }
    }

    pub(super) fn keys(&self) -> Vec<Arc<Key>> {
        self.failed.keys().cloned().collect()
    }

    /// Gives back the room that an outage took.
    pub(super) fn shrink(&mut self) {
        let room = self.failed.len() * 2;
        self.failed.shrink_to(room);
    }
}
