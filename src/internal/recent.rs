//! A map whose entries are forgotten after a while.

use std::{hash::Hash, time::Duration};

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

/// An entry lasts for `lifetime` after it was last set.
pub(crate) struct Recent<K, V> {
    lifetime: Duration,
    entries: Mutex<AHashMap<K, (V, Instant)>>,
}

impl<K: Eq + Hash, V: Clone> Recent<K, V> {
    pub(crate) fn new(lifetime: Duration) -> Self {
        Self {
            lifetime,
            entries: Mutex::default(),
        }
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let entries = self.entries.lock();
        let (value, set) = entries.get(key)?;
        (set.elapsed() < self.lifetime).then(|| value.clone())
    }

    pub(crate) fn set(&self, key: K, value: V) {
        self.update(key, |_| value);
    }

    /// Computes an entry from its current value, stores it, and returns the new value.
    pub(crate) fn update(&self, key: K, next: impl FnOnce(Option<V>) -> V) -> V {
        let mut entries = self.entries.lock();
        if entries.len() == entries.capacity() {
            entries.retain(|_, (_, set)| set.elapsed() < self.lifetime);
            // Without spare room, a map that stays nearly full would be scanned at each insert.
            let room = entries.len();
            entries.reserve(room);
        }
        let present = entries
            .remove(&key)
            .filter(|(_, set)| set.elapsed() < self.lifetime);
        let value = next(present.map(|(value, _)| value));
        entries.insert(key, (value.clone(), Instant::now()));
        value
    }

    pub(crate) fn remove(&self, key: &K) -> Option<V> {
        let (value, set) = self.entries.lock().remove(key)?;
        (set.elapsed() < self.lifetime).then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn old_entries_are_neither_returned_nor_kept() {
        let recent = Recent::new(Duration::from_secs(10));
        for key in 0..1000 {
            recent.set(key, ());
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!((recent.get(&995), recent.get(&990)), (Some(()), None));
        assert!(recent.entries.lock().len() < 100);
    }
}
