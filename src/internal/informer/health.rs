//! The readiness of each namespace of an informer, and of the informer as a whole.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::RwLock;
use tokio::sync::watch;

use super::handle::ReflectorHandle;
use crate::{
    Access, Error, ErrorKind, Result,
    error::Signal,
    gate::{Readiness, State},
    internal::telemetry,
};

/// The readiness has its own lock, so that a probe never waits for the table's lock.
pub(super) struct InformerHealth {
    name: String,
    /// The permissions that are needed in each watched namespace.
    needs: Access,
    inner: RwLock<Inner>,
    changes: watch::Sender<()>,
    scope_changes: watch::Sender<()>,
}

struct Inner {
    members: BTreeMap<String, NamespaceHealth>,
    /// The combined state of all namespaces and the time when it began, without its cause.
    overall: Readiness,
    /// The combined state with its cause, computed on demand. Merging the RBAC manifests of a thousand namespaces
    /// at each of their changes would take quadratic time.
    summary: OnceLock<Readiness>,
    openings: u64,
    /// Why the informer has stopped, or never started.
    ended: Option<Readiness>,
}

struct NamespaceHealth {
    reflector: Arc<ReflectorHandle>,
    needs: Arc<Access>,
    readiness: Readiness,
}

impl NamespaceHealth {
    fn readiness(&self) -> Readiness {
        match self.readiness.state() {
            State::Syncing => self.readiness.clone().with_untested(self.needs.clone()),
            _ => self.readiness.clone(),
        }
    }
}

impl Inner {
    fn member_for(&self, namespace: &str) -> Option<&NamespaceHealth> {
        self.members.get("").or_else(|| self.members.get(namespace))
    }

    fn summary(&self) -> &Readiness {
        self.ended.as_ref().unwrap_or_else(|| {
            self.summary.get_or_init(|| {
                let all = Readiness::all(self.members.values().map(NamespaceHealth::readiness));
                all.after(Some(&self.overall)).with_openings(self.openings)
            })
        })
    }

    /// Recomputes the combined state after a namespace has changed. Returns true if that state has changed.
    fn refresh(&mut self) -> bool {
        self.summary.take();
        let state = State::worst(self.members.values().map(|it| it.readiness.state()));
        let has_changed = state != self.overall.state();
        self.overall = Readiness::new(state, None).after(Some(&self.overall));
        has_changed
    }
}

impl InformerHealth {
    pub(super) fn new(name: String, needs: Access) -> Self {
        let inner = Inner {
            members: BTreeMap::new(),
            overall: Readiness::syncing(),
            summary: OnceLock::new(),
            openings: 0,
            ended: None,
        };
        Self {
            name,
            needs,
            inner: RwLock::new(inner),
            changes: watch::Sender::new(()),
            scope_changes: watch::Sender::new(()),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn needs(&self) -> &Access {
        &self.needs
    }

    pub(super) fn changes(&self) -> &watch::Sender<()> {
        &self.changes
    }

    pub(super) fn scope_changes(&self) -> watch::Receiver<()> {
        self.scope_changes.subscribe()
    }

    pub(super) fn reflectors(&self) -> Vec<Arc<ReflectorHandle>> {
        let inner = self.inner.read();
        inner
            .members
            .values()
            .map(|it| it.reflector.clone())
            .collect()
    }

    pub(super) fn readiness(&self, namespace: Option<&str>) -> Readiness {
        let inner = self.inner.read();
        let Some(namespace) = namespace.filter(|_| inner.ended.is_none()) else {
            let contacts = inner
                .members
                .values()
                .filter_map(|it| it.reflector.last_contact());
            return inner.summary().clone().with_last_contact(contacts.min());
        };
        match inner.member_for(namespace) {
            Some(member) => member
                .readiness()
                .with_last_contact(member.reflector.last_contact()),
            None => Readiness::unwatched(),
        }
    }

    /// Whether reads of `namespace`, or of everything, can be answered.
    pub(super) fn check(&self, namespace: Option<&str>) -> Result<()> {
        let inner = self.inner.read();
        let Some(namespace) = namespace.filter(|_| inner.ended.is_none()) else {
            return inner.summary().check();
        };
        match inner.member_for(namespace) {
            Some(member) => member.readiness.check(),
            None => Err(self.out_of_scope(namespace)),
        }
    }

    pub(super) fn check_running(&self) -> Result<()> {
        self.inner
            .read()
            .ended
            .as_ref()
            .map_or(Ok(()), Readiness::check)
    }

    pub(super) fn check_scope(&self, namespace: &str) -> Result<()> {
        self.check_running()?;
        if !self.covers(namespace) {
            return Err(self.out_of_scope(namespace));
        }
        Ok(())
    }

    pub(super) fn covers(&self, namespace: &str) -> bool {
        self.inner.read().member_for(namespace).is_some()
    }

    pub(super) fn is_served(&self, namespace: Option<&str>) -> bool {
        let inner = self.inner.read();
        match namespace.and_then(|it| inner.member_for(it)) {
            Some(member) => member.reflector.is_served(),
            None => inner.members.values().all(|it| it.reflector.is_served()),
        }
    }

    /// Whether every namespace of the scope has synced at least once.
    pub(super) fn all_synced(&self) -> bool {
        let inner = self.inner.read();
        inner.members.values().all(|it| it.reflector.was_synced())
    }

    /// Whether every namespace of `scope` has synced at least once.
    pub(super) fn all_synced_of(&self, scope: &BTreeSet<String>) -> bool {
        let inner = self.inner.read();
        let was_synced = |key| {
            inner
                .members
                .get(key)
                .is_some_and(|it| it.reflector.was_synced())
        };
        scope.iter().all(was_synced)
    }

    pub(super) fn set_scope(&self, scope: BTreeSet<String>) {
        let mut inner = self.inner.write();
        for (_, member) in inner.members.extract_if(.., |key, _| !scope.contains(key)) {
            member.reflector.deactivate();
        }
        for key in scope {
            inner.members.entry(key).or_insert_with_key(|key| {
                let reflector = Arc::new(ReflectorHandle::new(key.clone()));
                NamespaceHealth {
                    needs: Arc::new(self.needs.clone().in_scope(reflector.namespace())),
                    readiness: Readiness::syncing().after(None),
                    reflector,
                }
            });
        }
        inner.refresh();
        drop(inner);
        self.scope_changes.send_replace(());
        self.announce(true);
    }

    pub(super) fn state_of(&self, reflector: &ReflectorHandle) -> Option<State> {
        let inner = self.inner.read();
        inner
            .members
            .get(&reflector.key)
            .map(|it| it.readiness.state())
    }

    /// Records a failed try.
    pub(super) fn note_failure(&self, reflector: &ReflectorHandle, error: &Error) {
        self.update(reflector, |now| {
            let was_fatal = now.cause().is_some_and(Error::is_fatal);
            let state = match now.state() {
                _ if error.is_fatal() => State::Failed,
                State::Ready => State::Degraded,
                // A server answers 429 while it fills the watch cache of a CRD that has just been installed. So the
                // fatal cause is gone, and the cache only has to sync.
                State::Failed if was_fatal && error.signal() == Some(Signal::Throttled) => {
                    reflector.restart_clock();
                    State::Syncing
                }
                state => state,
            };
            Some(Readiness::new(state, Some(error.clone())))
        });
    }

    /// Reports a 403 or 404 that is still being retried as a transient fault, because the API server may be
    /// starting.
    pub(super) fn note_access_retry(&self, reflector: &ReflectorHandle, error: &Error) {
        if self.state_of(reflector) != Some(State::Failed) {
            let transient = error.recast(ErrorKind::Unavailable, "the API server may be starting");
            self.note_failure(reflector, &transient);
        }
    }

    pub(super) fn set(&self, reflector: &ReflectorHandle, readiness: Readiness) {
        self.update(reflector, |_| Some(readiness));
    }

    /// Fails `reflector` if it has a transient fault and has had no contact with the server for longer than
    /// `staleness`.
    pub(super) fn expire(&self, reflector: &ReflectorHandle, staleness: Duration) {
        if reflector.silence() <= staleness {
            return;
        }
        self.update(reflector, |now| {
            let cause = now.cause().filter(|_| now.state() != State::Failed)?;
            let why = format!("out of touch for over {staleness:?}");
            Some(Readiness::failed(cause.recast(cause.kind(), &why)))
        });
    }

    /// Fails the gate permanently. If this is called twice, the first cause is kept.
    pub(super) fn end(&self, cause: Error, is_unexpected: bool) {
        let mut inner = self.inner.write();
        if inner.ended.is_some() {
            return;
        }
        inner.ended = Some(Readiness::failed(cause.clone()).after(None));
        for member in inner.members.values() {
            member.reflector.deactivate();
        }
        drop(inner);
        if is_unexpected {
            let state = State::Failed.as_str();
            tracing::error!(gate = self.name, state, error = %cause, "gate changed");
        }
        self.announce(true);
    }

    fn update(
        &self,
        reflector: &ReflectorHandle,
        next: impl FnOnce(&Readiness) -> Option<Readiness>,
    ) {
        let mut inner = self.inner.write();
        // The reflector of a namespace that was removed may still be running. If the namespace has been added
        // again, the old reflector must not set the state of the new one.
        if !reflector.is_active() {
            return;
        }
        let Some(member) = inner.members.get_mut(&reflector.key) else {
            return;
        };
        let Some(next) = next(&member.readiness) else {
            return;
        };
        let next = next.after(Some(&member.readiness));
        let previous = std::mem::replace(&mut member.readiness, next.clone());
        if next.same_as(&previous) {
            // A new message for a transient fault is not announced, but the next reader should get the latest
            // message.
            if next.cause().is_some_and(|cause| !cause.is_fatal()) {
                inner.summary.take();
            }
            return;
        }
        if next.state().is_open() && !previous.state().is_open() {
            inner.openings += 1;
        }
        let whole_has_changed = inner.refresh();
        drop(inner);
        self.log(reflector, &previous, &next);
        self.announce(whole_has_changed);
    }

    fn log(&self, reflector: &ReflectorHandle, previous: &Readiness, now: &Readiness) {
        let gate = &self.name;
        let namespace = reflector.namespace();
        let state = now.state().as_str();
        let has_just_failed = now.state() == State::Failed && previous.state() != State::Failed;
        match now.cause() {
            Some(error) if has_just_failed || error.is_fatal() => {
                tracing::error!(gate, namespace, state, %error, "gate changed")
            }
            Some(error) => tracing::warn!(gate, namespace, state, %error, "gate changed"),
            None if previous.cause().is_some() => {
                tracing::info!(gate, namespace, state, "gate changed")
            }
            None => tracing::debug!(gate, namespace, state, "gate changed"),
        }
    }

    fn announce(&self, whole_has_changed: bool) {
        self.changes.send_replace(());
        if whole_has_changed {
            telemetry::gate(&self.name, || self.readiness(None).levels());
        }
    }

    fn out_of_scope(&self, namespace: &str) -> Error {
        let name = &self.name;
        let message = format!("namespace {namespace:?} is outside the scope of {name}");
        Error::new(ErrorKind::OutOfScope, message)
    }
}
