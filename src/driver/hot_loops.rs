//! Notices a key that is reconciled over and over.

use std::{hash::Hash, time::Duration};

use ahash::{AHashMap, AHashSet, RandomState};
use tokio::time::Instant;

/// This many runs of one key within a window are a hot loop.
pub(super) const RUNS: u32 = 50;
pub(super) const WINDOW: Duration = Duration::from_secs(10);

/// The limit on the number of keys that are warned about. Further warnings would add nothing.
const MAX_WARNINGS: usize = 1024;

/// Counts reconciles by the hash of their key, so that no key is kept alive.
pub(super) struct HotLoops {
    hasher: RandomState,
    window_began: Instant,
    runs: AHashMap<u64, u32>,
    warned: AHashSet<u64>,
}

impl HotLoops {
    pub(super) fn new() -> Self {
        Self {
            hasher: RandomState::new(),
            window_began: Instant::now(),
            runs: AHashMap::new(),
            warned: AHashSet::new(),
        }
    }

    /// Counts a run. Returns true the first time that this key is found in a hot loop.
    pub(super) fn count(&mut self, key: &impl Hash) -> bool {
        let key = self.hasher.hash_one(key);
        let runs = self.runs.entry(key).or_default();
        *runs += 1;
        *runs == RUNS && self.warned.len() < MAX_WARNINGS && self.warned.insert(key)
    }

    pub(super) fn expire(&mut self, now: Instant) {
        if now >= self.window_began + WINDOW {
            self.window_began = now;
            self.runs = AHashMap::new();
        }
    }
}
