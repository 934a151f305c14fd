//! The keys whose last reconcile failed: their backoff, and whether a recovery retries them.

use std::{collections::BTreeMap, hash::Hash, sync::Arc, time::Duration};

use ahash::AHashMap;
use tokio::time::Instant;

use super::queue::RunCause;
use crate::internal::{backoff::Backoff, deadline};

const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// A key with no object behind it might be obsolete without our knowing. At most this many such failed keys are remembered.
/// See `note_failure`.
const MAX_MAYBE_GONE: usize = 1024;

pub(super) struct Retries<Key> {
    longest: Duration,
    failed: AHashMap<Arc<Key>, Failed>,
    /// The failed keys that may no longer exist, oldest first.
    maybe_gone: BTreeMap<u64, Arc<Key>>,
    counter: u64,
}

#[derive(Default)]
struct Failed {
    /// The pauses to come, and the present one.
    backoff: Option<(Box<Backoff>, Duration)>,
    /// The end of a pause that the server asked for.
    throttled_until: Option<Instant>,
    /// The key's position in `Retries::maybe_gone`.
    maybe_gone: Option<u64>,
}

impl<Key: Eq + Hash> Retries<Key> {
    pub(super) fn new(longest: Duration) -> Self {
        Self {
            longest,
            failed: AHashMap::new(),
            maybe_gone: BTreeMap::new(),
            counter: 0,
        }
    }

    /// Notes a failure. `may_be_gone` is true if nothing will tell us when the key is gone, no timer will run it
    /// again, and no outage explains the failure. Such keys could pile up for ever, so their number is limited.
    pub(super) fn note_failure(&mut self, key: &Arc<Key>, may_be_gone: bool) {
        let failed = self.failed.entry(key.clone()).or_default();
        if let Some(place) = failed.maybe_gone.take() {
            self.maybe_gone.remove(&place);
        }
        if may_be_gone {
            self.counter += 1;
            failed.maybe_gone = Some(self.counter);
            self.maybe_gone.insert(self.counter, key.clone());
        }
        if self.maybe_gone.len() > MAX_MAYBE_GONE
            && let Some((_, oldest)) = self.maybe_gone.pop_first()
        {
            self.failed.remove(&oldest);
        }
    }

    /// The pause after a failed run that had this cause.
    pub(super) fn next_pause(
        &mut self,
        key: &Arc<Key>,
        cause: RunCause,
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
        if is_first || cause == RunCause::Retry {
            *pause = backoff.next_pause();
        }
        failed.throttled_until = retry_after.map(deadline::after);
        retry_after.unwrap_or_default().max(*pause)
    }

    /// Whether a `Retry-After` for this key has yet to pass. If so, the key's retry timer is already set.
    pub(super) fn is_throttled(&self, key: &Key, now: Instant) -> bool {
        let until = self.failed.get(key).and_then(|it| it.throttled_until);
        until.is_some_and(|until| now < until)
    }

    /// Notes that a run has begun in place of the retry, so events trigger the key again.
    pub(super) fn note_start(&mut self, key: &Key) {
        if let Some(failed) = self.failed.get_mut(key) {
            failed.throttled_until = None;
        }
    }

    pub(super) fn reset(&mut self, key: &Key) {
        if !self.failed.is_empty()
            && let Some(place) = self.failed.remove(key).and_then(|it| it.maybe_gone)
        {
            self.maybe_gone.remove(&place);
        }
    }

    pub(super) fn keys(&self) -> Vec<Arc<Key>> {
        self.failed.keys().cloned().collect()
    }

    /// Frees the capacity that an outage took.
    pub(super) fn shrink(&mut self) {
        let room = self.failed.len() * 2;
        self.failed.shrink_to(room);
    }
}
