//! The task that runs a reflector for each namespace of the scope.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    task::{AbortHandle, JoinSet},
    time::MissedTickBehavior,
};

use super::{
    ReflectorHandle,
    reflector::{Reflector, Source},
    store::Store,
};
use crate::internal::telemetry;

/// However the task ends, even before its first poll, its gate fails.
pub(super) struct Supervisor {
    source: Arc<Source>,
    store: Arc<dyn Store>,
    running: HashMap<String, (Arc<ReflectorHandle>, AbortHandle)>,
    /// Each reflector has a task. A `FuturesUnordered` wakes itself after every event, and so would
    /// be polled twice.
    tasks: JoinSet<()>,
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.store.stop("its task panicked", true);
        } else {
            self.store.stop("its task ended", false);
        }
    }
}

impl Supervisor {
    pub(super) fn new(source: Source, store: Arc<dyn Store>) -> Self {
        Self {
            source: Arc::new(source),
            store,
            running: HashMap::new(),
            tasks: JoinSet::new(),
        }
    }

    pub(super) async fn run(mut self) {
        let mut scope_changes = self.store.health().scope_changes();
        scope_changes.mark_changed();
        let period = self.source.timeouts.staleness / 4;
        let period = period.clamp(Duration::from_millis(50), Duration::from_secs(1));
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(ended) = self.tasks.join_next() => {
                    if ended.is_err_and(|error| error.is_panic()) {
                        return self.store.stop("its task panicked", true);
                    }
                }
                _ = scope_changes.changed() => self.follow_scope(),
                _ = ticks.tick() => self.tick(),
            }
        }
    }

    fn follow_scope(&mut self) {
        for (_, (_, task)) in self
            .running
            .extract_if(|_, (handle, _)| !handle.is_active())
        {
            task.abort();
        }
        for handle in self.store.health().reflectors() {
            self.running.entry(handle.key.clone()).or_insert_with(|| {
                let reflector =
                    Reflector::new(self.source.clone(), self.store.clone(), handle.clone());
                (handle, self.tasks.spawn(reflector.run()))
            });
        }
    }

    fn tick(&self) {
        self.store.tick();
        let health = self.store.health();
        for (handle, _) in self.running.values() {
            health.expire(handle, self.source.timeouts.staleness);
        }
        telemetry::gate(health.name(), || health.readiness(None).levels());
        telemetry::cached_objects(health.name(), || self.store.len());
    }
}
