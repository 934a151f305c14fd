//! The state of each namespace of a scope, and of the whole.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::watch, time::Instant};

use crate::{
    Error, ErrorKind, Result,
    gate::{Readiness, State},
    internal::telemetry,
};

/// One list/watch loop: a namespace, or the whole cluster.
pub(super) struct Shard {
    /// Empty for the whole cluster.
    key: String,
    active: AtomicBool,
    synced: AtomicBool,
    started: Instant,
    contact: Mutex<Option<Instant>>,
}

impl Shard {
    pub(super) fn namespace(&self) -> Option<&str> {
        Some(&*self.key).filter(|key| !key.is_empty())
    }

    /// False once it has left the scope. That changes only under the table's write lock.
    pub(super) fn is_active(&self) -> bool {
        self.active.load(Relaxed)
    }

    pub(super) fn was_synced(&self) -> bool {
        self.synced.load(Relaxed)
    }

    /// True the first time.
    pub(super) fn mark_synced(&self) -> bool {
        !self.synced.swap(true, Relaxed)
    }

    /// Notes that the shard is up to date with the server.
    pub(super) fn touch(&self) {
        *self.contact.lock() = Some(Instant::now());
    }

    fn last_contact(&self) -> Option<SystemTime> {
        SystemTime::now().checked_sub(self.contact.lock().as_ref()?.elapsed())
    }

    fn silence(&self) -> Duration {
        self.contact.lock().unwrap_or(self.started).elapsed()
    }
}

/// It has a lock of its own, so that a probe never waits for the objects.
pub(super) struct Health {
    name: String,
    inner: RwLock<Inner>,
    changes: watch::Sender<()>,
    scope_changes: watch::Sender<()>,
}

struct Inner {
    shards: BTreeMap<String, (Arc<Shard>, Readiness)>,
    overall: Readiness,
    /// Whether the informer is over, or never began. `overall` then says why.
    ended: bool,
}

impl Inner {
    fn shard_of(&self, namespace: &str) -> Option<&(Arc<Shard>, Readiness)> {
        self.shards.get("").or_else(|| self.shards.get(namespace))
    }

    fn summarize(&mut self) {
        if !self.ended {
            self.overall = Readiness::all(self.shards.values().map(|(_, it)| it.clone()))
                .after(Some(&self.overall));
        }
    }
}

impl Health {
    pub(super) fn new(name: String) -> Self {
        let inner = Inner {
            shards: BTreeMap::new(),
            overall: Readiness::syncing(),
            ended: false,
        };
        Self {
            name,
            inner: RwLock::new(inner),
            changes: watch::Sender::new(()),
            scope_changes: watch::Sender::new(()),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn changes(&self) -> &watch::Sender<()> {
        &self.changes
    }

    pub(super) fn scope_changes(&self) -> watch::Receiver<()> {
        self.scope_changes.subscribe()
    }

    pub(super) fn shards(&self) -> Vec<Arc<Shard>> {
        self.inner
            .read()
            .shards
            .values()
            .map(|(shard, _)| shard.clone())
            .collect()
    }

    pub(super) fn readiness(&self, namespace: Option<&str>) -> Readiness {
        let inner = self.inner.read();
        match namespace
            .filter(|_| !inner.ended)
            .map(|namespace| inner.shard_of(namespace))
        {
            Some(Some((shard, readiness))) => {
                readiness.clone().with_last_contact(shard.last_contact())
            }
            Some(None) => Readiness::ready(),
            None => {
                let contact = inner
                    .shards
                    .values()
                    .filter_map(|(shard, _)| shard.last_contact())
                    .min();
                inner.overall.clone().with_last_contact(contact)
            }
        }
    }

    /// Whether reads of `namespace`, or of everything, can be answered.
    pub(super) fn check(&self, namespace: Option<&str>) -> Result<()> {
        let inner = self.inner.read();
        match namespace.filter(|_| !inner.ended) {
            Some(namespace) => inner
                .shard_of(namespace)
                .ok_or_else(|| self.out_of_scope(namespace))?
                .1
                .check(),
            None => inner.overall.check(),
        }
    }

    pub(super) fn check_running(&self) -> Result<()> {
        let inner = self.inner.read();
        if inner.ended {
            inner.overall.check()
        } else {
            Ok(())
        }
    }

    pub(super) fn check_scope(&self, namespace: &str) -> Result<()> {
        self.check_running()?;
        if self.covers(namespace) {
            Ok(())
        } else {
            Err(self.out_of_scope(namespace))
        }
    }

    pub(super) fn covers(&self, namespace: &str) -> bool {
        self.inner.read().shard_of(namespace).is_some()
    }

    pub(super) fn is_whole(&self) -> bool {
        self.inner
            .read()
            .shards
            .values()
            .all(|(shard, _)| shard.was_synced())
    }

    pub(super) fn would_be_whole(&self, scope: &BTreeSet<String>) -> bool {
        let inner = self.inner.read();
        scope.iter().all(|key| {
            inner
                .shards
                .get(key)
                .is_some_and(|(shard, _)| shard.was_synced())
        })
    }

    pub(super) fn set_scope(&self, scope: BTreeSet<String>) {
        let mut inner = self.inner.write();
        for (_, (shard, _)) in inner.shards.extract_if(.., |key, _| !scope.contains(key)) {
            shard.active.store(false, Relaxed);
        }
        for key in scope {
            inner.shards.entry(key.clone()).or_insert_with(|| {
                let (active, synced) = (AtomicBool::new(true), AtomicBool::new(false));
                let shard = Shard {
                    key,
                    active,
                    synced,
                    started: Instant::now(),
                    contact: Mutex::new(None),
                };
                (Arc::new(shard), Readiness::syncing().after(None))
            });
        }
        inner.summarize();
        drop(inner);
        self.scope_changes.send_replace(());
        self.announce();
    }

    pub(super) fn state_of(&self, shard: &Shard) -> Option<State> {
        self.inner
            .read()
            .shards
            .get(&shard.key)
            .map(|(_, readiness)| readiness.state())
    }

    /// Records a failed try.
    pub(super) fn trouble(&self, shard: &Shard, error: &Error) {
        self.update(shard, |now| match now.state() {
            _ if error.is_fatal() => Some(Readiness::failed(error.clone())),
            State::Ready | State::Degraded => Some(Readiness::degraded(error.clone())),
            state => Some(Readiness::new(state, Some(error.clone()))),
        });
    }

    /// Shows a refusal that is not believed yet.
    pub(super) fn doubt(&self, shard: &Shard, refusal: &Error) {
        if self.state_of(shard) != Some(State::Failed) {
            self.trouble(
                shard,
                &refusal.recast(ErrorKind::Unavailable, "the API server may be starting"),
            );
        }
    }

    pub(super) fn force(&self, shard: &Shard, readiness: Readiness) {
        self.update(shard, |_| Some(readiness));
    }

    /// Fails the shards that have been in trouble for too long.
    pub(super) fn expire(&self, staleness: Duration) {
        for shard in self
            .shards()
            .iter()
            .filter(|shard| shard.silence() > staleness)
        {
            self.update(shard, |now| {
                let cause = now.cause().filter(|_| now.state() != State::Failed)?;
                Some(Readiness::failed(cause.recast(
                    cause.kind(),
                    &format!("out of touch for over {staleness:?}"),
                )))
            });
        }
    }

    /// Fails the gate for good. The first cause stands.
    pub(super) fn end(&self, cause: Error, loud: bool) {
        let mut inner = self.inner.write();
        if std::mem::replace(&mut inner.ended, true) {
            return;
        }
        inner.overall = Readiness::failed(cause.clone()).after(None);
        inner
            .shards
            .values()
            .for_each(|(shard, _)| shard.active.store(false, Relaxed));
        drop(inner);
        if loud {
            tracing::error!(gate = self.name, state = State::Failed.as_str(), error = %cause, "gate changed");
        }
        self.announce();
    }

    fn update(&self, shard: &Shard, next: impl FnOnce(&Readiness) -> Option<Readiness>) {
        let mut inner = self.inner.write();
        let Some((_, now)) = inner
            .shards
            .get_mut(&shard.key)
            .filter(|_| shard.is_active())
        else {
            return;
        };
        let Some(next) = next(now).map(|next| next.after(Some(now))) else {
            return;
        };
        if next.cause().is_none() && next.same_as(now) {
            return;
        }
        let previous = std::mem::replace(now, next.clone());
        inner.summarize();
        drop(inner);
        if !next.same_as(&previous) {
            self.log(shard, &previous, &next);
            self.announce();
        }
    }

    fn log(&self, shard: &Shard, previous: &Readiness, now: &Readiness) {
        let (gate, namespace, state) = (&self.name, shard.namespace(), now.state().as_str());
        match now.cause() {
            Some(error) if now.state() == State::Failed => {
                tracing::error!(gate, namespace, state, %error, "gate changed")
            }
            Some(error) => tracing::warn!(gate, namespace, state, %error, "gate changed"),
            None if previous.cause().is_some() => {
                tracing::info!(gate, namespace, state, "gate changed")
            }
            None => tracing::debug!(gate, namespace, state, "gate changed"),
        }
    }

    fn announce(&self) {
        self.changes.send_replace(());
        telemetry::gate(&self.name, || self.readiness(None));
    }

    fn out_of_scope(&self, namespace: &str) -> Error {
        Error::new(
            ErrorKind::OutOfScope,
            format!(
                "namespace {namespace:?} is outside the scope of {}",
                self.name
            ),
        )
    }
}
