//! The scope of one reconcile, which records what the reconcile reads from caches.
//!
//! A [`Driver`](crate::Driver) runs each reconcile in a scope. Under a stock `Controller`,
//! [`Barrier::scope`](crate::write::Barrier::scope) makes one. The record has two uses:
//!
//! - **Before anything is removed,** each read is repeated on the API server. If an answer differs,
//!   nothing is removed, and the error is a [`Conflict`](crate::ErrorKind::Conflict) that names the
//!   object. The reconcile's own writes do not count as a difference.
//! - **After the reconcile,** a driver runs it again when anything that it read changes.
//!
//! A scope belongs to the reconcile's own task. Use [`carry`] for a task that you spawn.

mod own_writes;
mod reads;
mod selection;

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

pub(crate) use self::{
    own_writes::{ExpectedVersion, OwnWrites},
    reads::{
        Answer, Changed, IndexKey, LiveComparison, Question, Read, Reads, Source, SourceId,
        SourceReads,
    },
    selection::Selection,
};
use crate::{
    Error, ErrorKind,
    error::Blocked,
    internal::{
        barrier::{Reply, Stamp, WriteLog, WriteRequest},
        key::Key,
    },
};

/// How many of a reconcile's latest errors are remembered.
const REMEMBERED_ERRORS: usize = 8;
/// A longer `Retry-After` is a mistake, and would keep an operator from healing.
pub(crate) const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

tokio::task_local! {
    static CURRENT: Arc<Scope>;
/// True within the closure of a piece that has its own dry run.
static IS_DRY_RUN: bool;
}

/// Whether the program's own code has ever read a cache outside every scope.
static HAS_UNRECORDED_READ: AtomicBool = AtomicBool::new(false);

/// Whether the calling reconcile is part of a dry run. This crate's pieces and the operator's client
/// then change nothing. Ask before you change anything else, such as a database.
pub fn is_dry_run() -> bool {
    IS_DRY_RUN.try_get().unwrap_or_default()
        || CURRENT
            .try_with(|scope| scope.shared.is_dry_run)
            .unwrap_or_default()
}

/// Makes [`is_dry_run`] true within `work`, if `is_set`.
pub(crate) fn with_dry_run<F: Future>(is_set: bool, work: F) -> impl Future<Output = F::Output> {
    IS_DRY_RUN.scope(is_set || is_dry_run(), work)
}

/// Puts `future` into the scope of the calling reconcile, for a task that the reconcile spawns.
/// Outside a reconcile it changes nothing.
///
/// ```no_run
/// # async fn render() {}
/// # async fn reconcile() {
/// let task = tokio::spawn(kube_steady::scope::carry(render()));
/// # }
/// ```
pub fn carry<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let scope = Scope::current();
    // The new task inherits the caller's dry run. `false` only means that no further dry run is added.
    let future = with_dry_run(false, future);
    async move {
        match scope {
            Some(scope) => scope.enter(future).await,
            None => future.await,
        }
    }
}

impl Error {
    /// Ends a reconcile that cannot go on yet, with a reason of your own in `CamelCase`.
    ///
    /// A [status writer](crate::write::StatusWriter::record) makes it a `False` condition with that reason, and a
    /// driver comes back after `retry_in`, or sooner if an input changes. Both also recognize this error inside
    /// your own error type, provided that you made the error within the reconcile's [scope](crate::scope).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # fn reconcile() -> kube_steady::Result<()> {
    /// return Err(kube_steady::Error::blocked("StoreNotProvisioned", "the bucket is being made", Duration::from_secs(30)));
    /// # }
    /// ```
    pub fn blocked(
        reason: impl Into<String>,
        message: impl Into<String>,
        retry_in: Duration,
    ) -> Self {
        let blocked = Arc::new(Blocked {
            reason: reason.into(),
            retry_in,
        });
        Scope::edit(|state| {
            state.blocked.retain(|it| it.strong_count() > 0);
            state.blocked.push(Arc::downgrade(&blocked));
        });
        Self::new(ErrorKind::Blocked, message).with_blocked(blocked)
    }
}

/// What one reconcile has done so far.
#[derive(Default)]
pub(crate) struct Scope {
    shared: Arc<Shared>,
    reads: Mutex<Reads>,
    /// The latest live reads that found every input unchanged.
    pub confirmed: Mutex<Option<Confirmed>>,
}

/// What a scope shares with its [branches](Scope::branch).
#[derive(Default)]
struct Shared {
    /// The writes that some cache has yet to apply.
    writes: Arc<WriteLog>,
    is_dry_run: bool,
    /// Which objects the driver reconciles. It is `None` without a driver, and for a driver of bare keys.
    selection: Option<Arc<Selection>>,
    has_ended: AtomicBool,
    state: Mutex<ScopeState>,
}

#[derive(Default)]
struct ScopeState {
    own_writes: OwnWrites,
    /// The latest errors that this crate has returned to the reconcile.
    errors: Vec<Error>,
    /// The longest pause that a server has asked for.
    retry_after: Option<Duration>,
    /// When to look again at something that the reconcile waits for, and that sends no event.
    recheck_in: Option<Duration>,
    /// Each [`Error::blocked`] that the reconcile has made, for as long as that error exists.
    blocked: Vec<Weak<Blocked>>,
}

/// When the inputs of a scope were found unchanged.
pub(crate) struct Confirmed {
    pub began: Instant,
    /// How many reads the scope had then.
    pub reads: usize,
    /// The position of each cache before the live reads began.
    pub positions: Vec<u64>,
}

impl Scope {
    pub(crate) fn new(is_dry_run: bool, selection: Option<Arc<Selection>>) -> Arc<Self> {
        let shared = Arc::new(Shared {
            is_dry_run,
            selection,
            ..Shared::default()
        });
        Arc::new(Self {
            shared,
            reads: Mutex::default(),
            confirmed: Mutex::default(),
        })
    }

    /// A scope that starts with the reads of the current scope. Its further reads are not added to the current
    /// scope.
    pub(crate) fn branch() -> Arc<Self> {
        let Some(current) = Self::current() else {
            let scope = Self::new(false, None);
            scope.end();
            return scope;
        };
        Arc::new(Self {
            shared: current.shared.clone(),
            reads: current.reads().into(),
            confirmed: Mutex::default(),
        })
    }

    /// Records a read of a cache in the current scope. `pin` comes from the cache's journal.
    pub(crate) fn note_read<S: Source + 'static>(source: &Arc<S>, pin: Arc<()>, read: Read) {
        CURRENT
            .try_with(|scope| scope.reads.lock().push(source, pin, read))
            .unwrap_or_default();
    }

    pub(crate) fn is_entered() -> bool {
        CURRENT.try_with(|_| ()).is_ok()
    }

    /// Notes that the program's own code is reading a cache, in case it is doing so outside every scope.
    pub(crate) fn note_users_read() {
        if !HAS_UNRECORDED_READ.load(Relaxed) && !Self::is_entered() {
            HAS_UNRECORDED_READ.store(true, Relaxed);
        }
    }

    /// Whether the caller may have based a decision on a read of a cache that was not recorded.
    pub(crate) fn may_miss_reads() -> bool {
        HAS_UNRECORDED_READ.load(Relaxed) && !Self::is_entered()
    }

    pub(crate) fn reads(&self) -> Reads {
        self.reads.lock().clone()
    }

    /// The reads, for the caller that ends the scope. They are cloned if a spawned task still shares the scope.
    pub(crate) fn into_reads(self: Arc<Self>) -> Reads {
        Arc::try_unwrap(self).map_or_else(|shared| shared.reads(), |scope| scope.reads.into_inner())
    }

    pub(crate) fn own_writes(&self) -> OwnWrites {
        self.shared.state.lock().own_writes.clone()
    }

    pub(crate) fn note_write(&self, request: &WriteRequest, reply: &Reply) {
        self.shared.state.lock().own_writes.note(request, reply);
    }

    /// Notes that the current reconcile alone has taken an object from one version to the next.
    pub(crate) fn note_own_step(resource: String, key: Key, before: Stamp, after: Stamp) {
        Self::edit(|state| state.own_writes.note_step(resource, key, before, after));
    }

    /// Whether a write of the current reconcile has stored this version of an object.
    pub(crate) fn has_stored(resource: &str, key: &Key, version: Stamp) -> bool {
        CURRENT
            .try_with(|scope| {
                scope
                    .shared
                    .state
                    .lock()
                    .own_writes
                    .has_stored(resource, key, version)
            })
            .unwrap_or_default()
    }

    /// Makes a driver run the current reconcile again within `delay`, whatever the reconcile returns.
    pub(crate) fn note_recheck(delay: Duration) {
        Self::edit(|state| {
            state.recheck_in = Some(state.recheck_in.map_or(delay, |it| it.min(delay)))
        });
    }

    /// Why the reconcile that has failed with `error` is blocked, if it is. A user's error type cannot be
    /// inspected. But if an [`Error::blocked`] that the reconcile made still exists, then `error` must be what
    /// holds it.
    pub(crate) fn blocked<E: 'static>(&self, error: &E) -> Option<Arc<Blocked>> {
        match (error as &dyn std::any::Any).downcast_ref::<Error>() {
            Some(ours) => ours.blocked_by(),
            None => self
                .shared
                .state
                .lock()
                .blocked
                .iter()
                .find_map(Weak::upgrade),
        }
    }

    pub(crate) fn selection() -> Option<Arc<Selection>> {
        Self::current()?.shared.selection.clone()
    }

    pub(crate) fn recheck_in(&self) -> Option<Duration> {
        self.shared.state.lock().recheck_in
    }

    /// The writes of the reconcile that some cache has yet to apply.
    pub(crate) fn unapplied_writes(&self) -> &Arc<WriteLog> {
        &self.shared.writes
    }

    /// The log for a new write. It is `None` once the reconcile has ended, since nobody waits on it then.
    pub(crate) fn write_log(&self) -> Option<Arc<WriteLog>> {
        (!self.shared.has_ended.load(Relaxed)).then(|| self.shared.writes.clone())
    }

    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    /// Makes this the scope of whatever `work` does on its own task.
    pub(crate) fn enter<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// As [`enter`](Self::enter), for work that does not wait.
    pub(crate) fn enter_now<T>(self: Arc<Self>, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self, work)
    }

    /// From now on, the writes of a task that outlives the reconcile belong to no key.
    pub(crate) fn end(&self) {
        self.shared.has_ended.store(true, Relaxed);
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        self.shared.state.lock().retry_after
    }

    /// Notes a `Retry-After` that a server has sent to the current reconcile.
    pub(crate) fn note_retry_after(pause: Option<Duration>) {
        if let Some(pause) = pause {
            Self::edit(|state| {
                state.retry_after = state.retry_after.max(Some(pause.min(MAX_RETRY_AFTER)))
            });
        }
    }

    /// Notes an error that is about to be returned to the current reconcile, so that it can be
    /// [recognized](Self::recognize) inside the reconcile's own error type.
    pub(crate) fn note_error(error: &Error) {
        Self::note_retry_after(error.retry_after());
        Self::edit(|state| {
            if state.errors.len() == REMEMBERED_ERRORS {
                state.errors.remove(0);
            }
            state.errors.push(error.clone());
        });
    }

    /// The error of ours that `error` is, or that it wraps.
    ///
    /// Following `source()` would miss an error behind `#[error(transparent)]`, and `anyhow::Error`
    /// does not implement that trait at all. So a wrapper is matched by its text against the errors
    /// that the current reconcile has been given.
    pub(crate) fn recognize<E: fmt::Debug + 'static>(error: &E) -> Option<Error> {
        if let Some(ours) = (error as &dyn std::any::Any).downcast_ref::<Error>() {
            return Some(ours.clone());
        }
        let known = Self::current()?.shared.state.lock().errors.clone();
        // The alternate form keeps anyhow from resolving a backtrace.
        let text = (!known.is_empty()).then(|| format!("{error:#?}"))?;
        known.into_iter().rfind(|it| text.contains(it.message()))
    }

    fn edit(edit: impl FnOnce(&mut ScopeState)) {
        CURRENT
            .try_with(|scope| edit(&mut scope.shared.state.lock()))
            .unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[derive(Debug, thiserror::Error)]
    enum Theirs {
        #[error(transparent)]
        Transparent(Error),
        #[error("something failed")]
        Silent(Error),
    }

    #[tokio::test]
    async fn an_error_is_recognized_through_any_wrapper_and_only_there() {
        let ours = Error::new(ErrorKind::Conflict, r#"configmaps "a" has changed"#);
        let reconcile = async {
            Scope::note_error(&ours);
            let wrapped =
                anyhow::Error::from(Theirs::Transparent(ours.clone())).context("while writing");
            [
                Scope::recognize(&wrapped),
                Scope::recognize(&Theirs::Silent(ours.clone())),
                Scope::recognize(&anyhow::anyhow!("another error")),
            ]
        };
        let found = Scope::new(false, None).enter(reconcile).await;
        assert_eq!(found.map(|it| it.is_some()), [true, true, false]);
    }
}
