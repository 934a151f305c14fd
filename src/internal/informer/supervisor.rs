//! The task that keeps an informer a member of one reflector for each namespace of its scope.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::MissedTickBehavior;

use super::{members::Member, source::WatchSource, store::Store, watches::Membership};
use crate::internal::telemetry;

/// However the task ends, even before its first poll, the informer's gate fails.
pub(super) struct InformerSupervisor {
    source: Arc<WatchSource>,
    store: Arc<dyn Store>,
    memberships: HashMap<String, Membership>,
}

impl Drop for InformerSupervisor {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.store.stop("its task panicked", true);
        } else {
            self.store.stop("its task ended", false);
        }
    }
}

impl InformerSupervisor {
    /// Joins the reflectors at once, so that informers which are created together share their first list.
    pub(super) fn new(source: WatchSource, store: Arc<dyn Store>) -> Self {
        let mut supervisor = Self {
            source: Arc::new(source),
            store,
            memberships: HashMap::new(),
        };
        supervisor.follow_scope();
        supervisor
    }

    pub(super) async fn run(mut self) {
        let mut scope_changes = self.store.health().scope_changes();
        scope_changes.mark_changed();
        let period = self.source.timeouts.staleness / 4;
        let period = period.clamp(Duration::from_millis(50), Duration::from_secs(1));
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.store.health().check_running().is_ok() {
            tokio::select! {
                _ = scope_changes.changed() => self.follow_scope(),
                _ = ticks.tick() => self.tick(),
            }
        }
    }

    fn follow_scope(&mut self) {
        self.memberships.retain(|_, it| it.handle.is_active());
        for handle in self.store.health().reflectors() {
            self.memberships
                .entry(handle.key.clone())
                .or_insert_with(|| {
                    let store = self.store.clone();
                    Membership::new(&self.source, Member { store, handle })
                });
        }
    }

    fn tick(&self) {
        self.store.tick();
        let health = self.store.health();
        for Membership { handle, .. } in self.memberships.values() {
            health.expire(handle, self.source.timeouts.staleness);
        }
        telemetry::gate(health.name(), || health.readiness(None).levels());
        telemetry::cached_objects(health.name(), || self.store.len());
    }
}
