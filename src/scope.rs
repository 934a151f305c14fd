//! The scope of one reconcile.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use crate::{Error, internal::barrier::WriteLog};

/// How many of a reconcile's latest errors are remembered.
const REMEMBERED_ERRORS: usize = 8;
/// A longer `Retry-After` is a mistake, and would keep an operator from healing.
pub(crate) const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

tokio::task_local! {
    static CURRENT: Arc<Scope>;
}

/// Whether the calling reconcile is part of a dry run. This crate's pieces and the operator's client
/// then change nothing. Ask before you change anything else, such as a database.
pub fn is_dry_run() -> bool {
    CURRENT
        .try_with(|scope| scope.is_dry_run)
        .unwrap_or_default()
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
    async move {
        match scope {
            Some(scope) => scope.enter(future).await,
            None => future.await,
        }
    }
}

/// What one reconcile has done so far.
#[derive(Default)]
pub(crate) struct Scope {
    /// The writes that some cache has yet to apply.
    pub writes: Arc<WriteLog>,
    is_dry_run: bool,
    has_ended: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest errors that this crate has returned to the reconcile.
    errors: Vec<Error>,
    /// The longest pause that a server has asked for.
    retry_after: Option<Duration>,
}

impl Scope {
    pub(crate) fn new(is_dry_run: bool) -> Arc<Self> {
        Arc::new(Self {
            is_dry_run,
            ..Self::default()
        })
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
        self.has_ended.store(true, Relaxed);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        self.state.lock().retry_after
    }

    /// Notes that a server has asked the current reconcile to stay away for this long.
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
        let known = Self::current()?.state.lock().errors.clone();
        // The alternate form keeps anyhow from resolving a backtrace.
        let text = (!known.is_empty()).then(|| format!("{error:#?}"))?;
        known.into_iter().rfind(|it| text.contains(it.message()))
    }

    fn edit(edit: impl FnOnce(&mut State)) {
        CURRENT
            .try_with(|scope| edit(&mut scope.state.lock()))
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
        let found = Scope::new(false).enter(reconcile).await;
        assert_eq!(found.map(|it| it.is_some()), [true, true, false]);
    }
}
