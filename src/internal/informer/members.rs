//! The informers that share one reflector. They are called the reflector's members.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{handle::ReflectorHandle, source::WatchSource, store::Store};
use crate::{
    gate::State,
    internal::{backoff::Backoff, barrier::Stamp},
};

/// One namespace of one informer.
#[derive(Clone)]
pub(super) struct Member {
    pub store: Arc<dyn Store>,
    pub handle: Arc<ReflectorHandle>,
}

#[derive(Default)]
pub(super) struct Members {
    inner: Mutex<Inner>,
    joined: Notify,
}

#[derive(Default)]
struct Inner {
    /// The oldest member comes last, so that every member has a change by the time that the oldest member has it.
    admitted: Arc<[Member]>,
    /// The members that wait for the reflector's next list.
    joining: Vec<Member>,
    has_stopped: bool,
}

impl Members {
    /// Returns false if the reflector has stopped.
    pub(super) fn join(&self, member: Member) -> bool {
        let mut inner = self.inner.lock();
        if !inner.has_stopped {
            inner.joining.push(member);
            self.joined.notify_one();
        }
        !inner.has_stopped
    }

    pub(super) fn leave(&self, handle: &Arc<ReflectorHandle>) {
        let stays = |member: &Member| !Arc::ptr_eq(&member.handle, handle);
        let mut inner = self.inner.lock();
        inner.joining.retain(stays);
        let staying = inner
            .admitted
            .iter()
            .filter(|it| stays(it))
            .cloned()
            .collect();
        let before = std::mem::replace(&mut inner.admitted, staying);
        // This may free a large table, which must not hold up the other members.
        drop((inner, before));
    }

    /// Completes while some member waits to be admitted.
    pub(super) async fn joining(&self) {
        while self.inner.lock().joining.is_empty() {
            self.joined.notified().await;
        }
    }

    /// Completes when some member waits to be admitted, and lists work. The other members have a working watch, which
    /// must not be closed for a list that will fail. So until then only the waiting members hear of each failure.
    pub(super) async fn admissible(&self, source: &WatchSource, namespace: Option<&str>) {
        let mut backoff =
            Backoff::new(Duration::from_millis(100), Duration::from_secs(10)).with_jitter();
        loop {
            self.joining().await;
            let Err(error) = source.api.try_list(namespace, &source.query).await else {
                return;
            };
            let joining = self.inner.lock().joining.clone();
            for Member { store, handle } in joining {
                let health = store.health();
                let needs = health.needs().clone().in_scope(namespace);
                health.note_failure(&handle, &error.clone().only_missing(vec![needs]));
            }
            tokio::time::sleep(
                backoff
                    .next_pause()
                    .max(error.retry_after().unwrap_or_default()),
            )
            .await;
        }
    }

    /// Admits the members that have joined. The reflector must then list.
    pub(super) fn admit(&self) {
        let inner = &mut *self.inner.lock();
        let newest_first = inner
            .joining
            .drain(..)
            .rev()
            .chain(inner.admitted.iter().cloned());
        inner.admitted = newest_first.collect();
    }

    /// Calls `visit` for each member. A panic in a user's index or transform stops only that user's cache.
    pub(super) fn each(&self, mut visit: impl FnMut(&dyn Store, &ReflectorHandle)) {
        for Member { store, handle } in &*self.admitted() {
            if catch_unwind(AssertUnwindSafe(|| visit(&**store, handle))).is_err() {
                store.stop("its task panicked", true);
            }
        }
    }

    /// Asks the oldest member. The tables of all the members that have synced hold the same versions.
    pub(super) fn ask<T>(
        &self,
        question: impl FnOnce(&dyn Store, &ReflectorHandle) -> T,
    ) -> Option<T> {
        let members = self.admitted();
        let oldest = members.iter().rfind(|it| it.handle.is_active())?;
        Some(question(&*oldest.store, &oldest.handle))
    }

    pub(super) fn version(&self, namespace: &str, name: &str) -> Option<Stamp> {
        self.ask(|store, _| store.version(namespace, name))?
    }

    pub(super) fn states(&self) -> Vec<State> {
        let mut states = Vec::new();
        self.each(|store, handle| states.extend(store.health().state_of(handle)));
        states
    }

    /// Fails every member for good, because the reflector's task has ended.
    pub(super) fn stop(&self, why: &str, is_unexpected: bool) {
        self.inner.lock().has_stopped = true;
        self.admit();
        self.each(|store, _| store.stop(why, is_unexpected));
    }

    fn admitted(&self) -> Arc<[Member]> {
        self.inner.lock().admitted.clone()
    }
}

/// A number for a new list. Each listed object is stamped with that number, so that the objects which the list
/// lacked can be removed afterwards.
pub(super) fn next_epoch() -> u32 {
    static LAST: AtomicU32 = AtomicU32::new(0);
    LAST.fetch_add(1, Relaxed).wrapping_add(1)
}
