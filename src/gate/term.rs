//! Ties work to the *term* in which it began. A term is one unbroken stretch of leadership.
//!
//! 1. `while_open` checks the gate, and takes the gate's term and deadline.
//! 2. `within_term` polls the work. Before each poll it checks that the deadline has not passed and
//!    that the gate has not changed.
//! 3. If either has happened, `within_term` reads the gate again. If the gate is in the same term
//!    with a deadline still ahead, the work continues. Otherwise the work is dropped.

use std::{future::poll_fn, pin::pin, task::Poll};

use futures::FutureExt;
use tokio::time::Instant;

use super::{Readiness, ReadinessGate, readiness_of};
use crate::{Context, Error, ErrorKind, Result, internal::deadline, scope};

tokio::task_local! {
    /// The last known deadline of the term that the current work runs in.
    static TERM_ENDS: Option<Instant>;
}

/// Runs your own work in the way that the reconcilers run their writes: the work starts only if
/// `gate` is open now, and runs only for as long as the gate is sure to stay open.
///
/// If the gate names a [term](Readiness::in_term), as `Leadership` does, the work is dropped when
/// that term ends. Otherwise the work is dropped at the gate's [deadline](Readiness::until), if the
/// gate has a deadline.
///
/// ```no_run
/// # use k8s_openapi::api::core::v1::Pod;
/// # use kube_steady::leadership::Leadership;
/// # async fn run(leadership: Leadership, pods: kube::Api<Pod>, pod: Pod) -> anyhow::Result<()> {
/// kube_steady::gate::guarded(&leadership, pods.create(&Default::default(), &pod)).await??;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// As [`Readiness::check`]; [`NotLeader`](ErrorKind::NotLeader) if the term or the lease ends first.
/// [`Halted`](ErrorKind::Halted) in a dry run, since the work may change anything.
pub async fn guarded<T>(
    gate: &(impl ReadinessGate + ?Sized),
    write: impl Future<Output = T>,
) -> Result<T> {
    if scope::is_dry_run() || gate.contexts().iter().any(Context::is_dry_run) {
        return Err(Error::new(
            ErrorKind::Halted,
            "the guarded work was not run: this is a dry run",
        ));
    }
    while_open(gate, None, write).await?
}

/// Runs `work` if `gate` is open. The outer error means that the work was not started. The inner
/// error means that the work was dropped when the term or the lease ended.
pub(super) async fn while_open<T>(
    gate: &(impl ReadinessGate + ?Sized),
    namespace: Option<&str>,
    work: impl Future<Output = T>,
) -> Result<Result<T>> {
    still_in_term().await;
    let readiness = readiness_of(gate, namespace);
    readiness.check()?;
    let finished = match (readiness.term(), readiness.valid_until()) {
        (Some(term), _) => within_term(gate, namespace, term, work).await,
        (None, Some(until)) => deadline::before(until.into(), work).await,
        (None, None) => Some(work.await),
    };
    Ok(finished.ok_or_else(term_ended))
}

/// Runs `work` until `term` of `gate` ends. Only the term counts: the work continues even if
/// another member of the gate closes.
pub(crate) async fn within_term<T>(
    gate: &(impl ReadinessGate + ?Sized),
    namespace: Option<&str>,
    term: u64,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = pin!(work);
    loop {
        let mut changed = gate.readiness_changed();
        let readiness = readiness_of(gate, namespace);
        if !is_current(&readiness, term) {
            return None;
        }
        let ends = readiness.valid_until().map(Instant::from_std);
        let mut alarm = pin!(async {
            match ends {
                Some(ends) => tokio::time::sleep_until(ends).await,
                None => std::future::pending().await,
            }
        });
        let finished = poll_fn(|cx| {
            // The clock comes first: after a pause of the process, one more poll could send a write.
            let is_due = has_passed(ends) || alarm.as_mut().poll(cx).is_ready();
            if is_due || changed.poll_unpin(cx).is_ready() {
                return Poll::Ready(None);
            }
            let outer = TERM_ENDS.try_with(Clone::clone).ok().flatten();
            let soonest = ends.into_iter().chain(outer).min();
            TERM_ENDS.sync_scope(soonest, || work.as_mut().poll(cx).map(Some))
        });
        if let Some(value) = finished.await {
            return Some(value);
        }
    }
}

/// Call this just before a write. A process can be paused in the middle of a poll, lose its Lease
/// and win it again. If the deadline has passed, this function yields, so that [`within_term`]
/// checks its gate again before the work continues.
async fn still_in_term() {
    while TERM_ENDS.try_with(|ends| has_passed(*ends)) == Ok(true) {
        tokio::task::yield_now().await;
    }
}

fn is_current(readiness: &Readiness, term: u64) -> bool {
    let ends = readiness.valid_until().map(Instant::from_std);
    readiness.term() == Some(term) && !has_passed(ends)
}

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

fn term_ended() -> Error {
    let message = "this replica's term as the leader ended before the work did";
    Error::new(ErrorKind::NotLeader, message)
}
