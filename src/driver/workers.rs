//! The reconciles that are running.

use std::{
    collections::BTreeMap,
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use kube_runtime::controller::Action;
use tokio::{task::JoinSet, time::Instant};
use tracing::{Instrument, Span};

use super::{failure::panic_message, gates::LeaderTerm, queue::RunCause};
use crate::{gate::within_term, internal::deadline, scope::Scope};

/// One call of `reconcile`.
pub(super) struct ReconcileRun<Key, T> {
    pub key: Arc<Key>,
    pub input: T,
    pub cause: RunCause,
    pub began: Instant,
    pub span: Span,
    pub scope: Arc<Scope>,
    /// Whether some cache could not be read when it began.
    pub began_in_outage: bool,
    /// How many recoveries had been seen when it began.
    pub recoveries: u64,
}

/// How a call of `reconcile` ended.
pub(super) enum Ending<E> {
    Returned(Result<Action, E>),
    Panicked(String),
    TimedOut,
    Cancelled,
}

/// The conditions that cancel a reconcile: its timeout, and the end of a term of leadership.
pub(super) struct RunLimits {
    pub timeout: Duration,
    pub terms: Vec<LeaderTerm>,
}

/// The running reconciles. Dropping this value cancels them all.
pub(super) struct Workers<Key, T, E> {
    /// The oldest comes first.
    runs: BTreeMap<u64, Box<ReconcileRun<Key, T>>>,
    next_id: u64,
    tasks: JoinSet<(u64, Ending<E>)>,
}

impl<Key, T, E: Send + 'static> Workers<Key, T, E> {
    pub(super) fn new() -> Self {
        Self {
            runs: BTreeMap::new(),
            next_id: 0,
            tasks: JoinSet::new(),
        }
    }

    pub(super) fn start(
        &mut self,
        run: ReconcileRun<Key, T>,
        work: BoxFuture<'static, Result<Action, E>>,
        limits: RunLimits,
    ) {
        self.next_id += 1;
        let id = self.next_id;
        // The limits are inside the task, so they hold while nobody polls the driver's stream.
        let work = AssertUnwindSafe(limits.apply(work)).catch_unwind();
        let work = work.map(move |ended| {
            let panicked = |payload| Ending::Panicked(panic_message(payload));
            (id, ended.unwrap_or_else(panicked))
        });
        let work = run.scope.clone().enter(work).instrument(run.span.clone());
        self.runs.insert(id, Box::new(run));
        self.tasks.spawn(work);
    }

    pub(super) fn poll_ended(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Option<(ReconcileRun<Key, T>, Ending<E>)> {
        // A task fails to join only if the runtime is shutting down.
        let Poll::Ready(Some(Ok((id, ending)))) = self.tasks.poll_join_next(cx) else {
            return None;
        };
        Some((*self.runs.remove(&id)?, ending))
    }

    pub(super) fn cancel_all(&mut self) -> Vec<ReconcileRun<Key, T>> {
        self.tasks = JoinSet::new();
        let runs = std::mem::take(&mut self.runs).into_values();
        runs.map(|run| *run).collect()
    }

    /// The oldest comes first.
    pub(super) fn runs(&self) -> impl ExactSizeIterator<Item = &ReconcileRun<Key, T>> {
        self.runs.values().map(Box::as_ref)
    }
}

impl RunLimits {
    async fn apply<E: Send + 'static>(
        self,
        work: BoxFuture<'static, Result<Action, E>>,
    ) -> Ending<E> {
        let in_time = deadline::before(deadline::after(self.timeout), work);
        let work = in_time.map(|it| it.map_or(Ending::TimedOut, Ending::Returned));
        if self.terms.is_empty() {
            return work.await;
        }
        let mut work = work.boxed();
        for LeaderTerm {
            gate,
            number,
            namespace,
        } in self.terms
        {
            let in_term = async move {
                let ended = within_term(&gate, namespace.as_deref(), number, work).await;
                ended.unwrap_or(Ending::Cancelled)
            };
            work = in_term.boxed();
        }
        work.await
    }
}
