//! Holds the triggers of a key back until they pause.

use std::{collections::BTreeMap, hash::Hash, sync::Arc};

use ahash::AHashMap;
use tokio::time::Instant;

use super::queue::RunCause;

/// When a key falls due. The number tells keys of one instant apart.
type DueAt = (Instant, u64);

pub(super) struct Debounce<Key> {
    by_key: AHashMap<Arc<Key>, DueAt>,
    by_time: BTreeMap<DueAt, (Arc<Key>, RunCause)>,
    counter: u64,
}

impl<Key: Eq + Hash> Debounce<Key> {
    pub(super) fn new() -> Self {
        Self {
            by_key: AHashMap::new(),
            by_time: BTreeMap::new(),
            counter: 0,
        }
    }

    /// Makes `key` fall due at `at`, and cancels any earlier due time.
    pub(super) fn delay(&mut self, key: Arc<Key>, cause: RunCause, at: Instant) {
        let cause = self
            .cancel(&key)
            .map_or(cause, |earlier| earlier.most_urgent(cause));
        self.counter += 1;
        self.by_key.insert(key.clone(), (at, self.counter));
        self.by_time.insert((at, self.counter), (key, cause));
    }

    pub(super) fn cancel(&mut self, key: &Key) -> Option<RunCause> {
        let due = self.by_key.remove(key)?;
        self.by_time.remove(&due).map(|(_, cause)| cause)
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.by_time.keys().next().map(|(at, _)| *at)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<(Arc<Key>, RunCause)> {
        self.next_due().filter(|at| *at <= now)?;
        let (_, (key, cause)) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some((key, cause))
    }
}
