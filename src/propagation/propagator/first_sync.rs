//! How long a pass waits for each namespace's first sync.
//!
//! Sources and copies may be in any namespace, so a pass waits for every namespace that is making
//! progress. A namespace whose requests fail may never sync, and must not block the copies between
//! other namespaces.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    Cache, ReadinessGate, Result,
    cache::Object,
    gate::{Gates, Readiness, State, readiness_of, settle},
    internal::{deadline, pass::SYNC_WAIT},
};

/// How long a pass waits for a namespace that it needs and that is failing to sync, counted from
/// when the namespace began to sync. This is enough to get over a brief outage, or for a 403 to be
/// confirmed and reported.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct FirstSync<'a, K: Object> {
    cache: &'a Cache<K>,
    gate: &'a Gates,
    /// All the waits of one pass end here.
    deadline: Instant,
}

impl<'a, K: Object> FirstSync<'a, K> {
    pub(super) fn begin(cache: &'a Cache<K>, gate: &'a Gates) -> Self {
        Self {
            cache,
            gate,
            deadline: deadline::after(SYNC_WAIT),
        }
    }

    /// Waits for the namespace that the pass is about. The pass can do nothing without that
    /// namespace.
    pub(super) async fn wait_for(&self, namespace: &str) -> Result<()> {
        let left = deadline::left(self.deadline);
        settle(self.cache, Some(namespace), left).await.check()
    }

    /// Waits for the other namespaces, which may hold a source or a copy that matters. Returns
    /// false if any of them is still syncing.
    pub(super) async fn wait_for_the_rest(&self) -> bool {
        let states = self.wait_for_each(Duration::ZERO).await;
        !states.contains(&State::Syncing)
    }

    /// Waits for the whole scope, and says whether all of it is open.
    pub(super) async fn wait_for_all(&self) -> Result<()> {
        let states = self.wait_for_each(PATIENCE).await;
        if states.iter().any(|state| state.is_open()) {
            return self.cache.readiness().check();
        }
        // No namespace is open, so waiting longer delays no copy.
        let left = deadline::left(self.deadline);
        settle(self.cache, None, left).await.check()
    }

    /// Whether the cache and the gates are open for a namespace that a copy is in or from.
    pub(super) async fn check_open(&self, namespace: &str) -> Result<()> {
        self.cache.informer().check_scope(namespace)?;
        let left = deadline::left(self.deadline);
        settle(self.gate, Some(namespace), left).await.check()?;
        self.wait_unless_failing(Some(namespace), PATIENCE)
            .await
            .check()
    }

    /// Waits for each namespace, and returns the states that they end up in. If the whole cache is
    /// open, the result is a single `Ready`.
    async fn wait_for_each(&self, patience: Duration) -> Vec<State> {
        if self.cache.informer().read(None).is_ok() {
            return vec![State::Ready];
        }
        // The combined state shows only the worst namespace. If one namespace has failed, it hides
        // that another is still syncing, so check each namespace separately.
        let mut states = Vec::new();
        for namespace in self.cache.informer().namespaces() {
            let readiness = self
                .wait_unless_failing(namespace.as_deref(), patience)
                .await;
            states.push(readiness.state());
        }
        states
    }

    /// Waits while `namespace` is syncing. Once one of its requests has failed, the wait ends when
    /// the namespace has been syncing for `patience`.
    async fn wait_unless_failing(&self, namespace: Option<&str>, patience: Duration) -> Readiness {
        loop {
            // Subscribe before reading the state, or a change in between would be missed.
            let changed = self.cache.readiness_changed();
            let readiness = readiness_of(self.cache, namespace);
            if readiness.state() != State::Syncing {
                return readiness;
            }
            let mut left = deadline::left(self.deadline);
            if readiness.cause().is_some() {
                let syncing_for = readiness.since().and_then(|since| since.elapsed().ok());
                left = left.min(patience.saturating_sub(syncing_for.unwrap_or_default()));
            }
            if left.is_zero() || tokio::time::timeout(left, changed).await.is_err() {
                return readiness_of(self.cache, namespace);
            }
        }
    }
}
