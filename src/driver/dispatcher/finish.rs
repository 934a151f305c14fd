//! What follows the end of a reconcile: its item, and when its key runs again.

use std::{fmt, hash::Hash, sync::Arc, time::Duration};

use kube_runtime::controller::Action;
use tokio::time::Instant;

use super::{Dispatcher, filtered_keys};
use crate::{
    Error,
    driver::{
        Failure,
        failure::catch,
        hot_loops::{RUNS, WINDOW},
        queue::RunCause,
        workers::{Ending, ReconcileRun},
    },
    internal::deadline,
    scope::{Reads, SourceId},
};

/// When a key runs again, as decided by how its reconcile ended.
enum NextRun {
    /// The reconcile succeeded, and returned this.
    Succeeded(Action),
    /// It failed, and `error_policy` returned this.
    Failed(Action),
    /// The reconcile failed, and the backoff decides. The value is the server's `Retry-After`, if any.
    BackOff(Option<Duration>),
    /// The reconcile was cancelled by a shutdown or a loss of leadership, so the key is queued again at once.
    Again,
}

impl<Key, T, E> Dispatcher<Key, T, E>
where
    Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static,
    T: Clone + Send + 'static,
    E: Send + 'static,
{
    pub(super) fn finish(&mut self, run: ReconcileRun<Key, T>, ending: Ending<E>) {
        let now = Instant::now();
        run.scope.end();
        self.metrics.finished(result_of(&ending), now - run.began);
        let next = run.span.in_scope(|| self.report(&run, ending));
        let writes = run.scope.unapplied_writes().clone();
        let (key, began) = (run.key.clone(), run.began);
        if self.primary.is_gone(&key) {
            self.retries.reset(&key);
        } else {
            self.schedule(&run, next, now);
            if let Some(delay) = run
                .scope
                .recheck_in()
                .filter(|_| run.scope.retry_after().is_none())
            {
                self.queue
                    .hasten_timer(key.clone(), now + delay, RunCause::Requeue);
            }
            self.follow(&key, run.scope.into_reads(), now);
        }

        let pause = self.settings.min_interval.saturating_sub(now - began);
        if pause.is_zero() && writes.is_empty() {
            self.queue.put_back(key);
        } else {
            self.own_writes.hold(key, writes, deadline::after(pause));
        }
    }

    fn follow(&mut self, key: &Arc<Key>, mut reads: Reads, now: Instant) {
        for of_source in &mut reads.by_source {
            let cache = SourceId::of(&of_source.source);
            of_source
                .reads
                .retain(|read| !self.primary.is_own(key, cache, &read.question));
        }
        if reads.by_source.iter().all(|it| it.reads.is_empty()) {
            return;
        }
        let declared =
            |cache, object: &_| filtered_keys(&self.sources, &*self.primary, cache, object);
        if let Some(input) = self.inputs.follow(key, reads.by_source, &declared, now) {
            self.trigger_by(key.clone(), RunCause::Related, input, now);
        }
    }

    /// Reports that a key's object could not be read, so no reconcile ran, and puts the key back.
    pub(super) fn finish_unread(&mut self, key: Arc<Key>, error: Error) {
        // A reference that names no object would fail for ever.
        if self.primary.is_gone(&key) {
            tracing::warn!(driver = &*self.settings.name, %error, "a trigger was dropped");
        } else {
            self.primary.report_unreadable(&key, &error);
            self.retries.note_failure(&key, false);
            self.set_timer(&key, error.action(), RunCause::Retry);
        }
        self.items.push_back(Err(Failure::Source(error)));
        self.queue.put_back(key);
    }

    /// Adds the items of an ending to the stream.
    fn report(&mut self, run: &ReconcileRun<Key, T>, ending: Ending<E>) -> NextRun {
        let key = Key::clone(&run.key);
        let (item, next) = match ending {
            Ending::Returned(Ok(action)) => (Ok((key, action.clone())), NextRun::Succeeded(action)),
            Ending::Returned(Err(error)) => {
                let next = catch(|| match &self.error_policy {
                    Some(policy) => NextRun::Failed(policy(run.input.clone(), &error)),
                    None if let Some(blocked) = run.scope.blocked(&error) => {
                        NextRun::Failed(Action::requeue(
                            blocked
                                .retry_in
                                .max(run.scope.retry_after().unwrap_or_default()),
                        ))
                    }
                    None => NextRun::BackOff(run.scope.retry_after()),
                });
                self.items.push_back(Err(Failure::Reconcile(key, error)));
                return next.unwrap_or_else(|message| self.report(run, Ending::Panicked(message)));
            }
            Ending::Panicked(message) => {
                tracing::error!(panic = message, "the reconcile panicked");
                (Err(Failure::Panic(key, message)), NextRun::BackOff(None))
            }
            Ending::TimedOut => {
                tracing::warn!("the reconcile ran past its timeout");
                (Err(Failure::Timeout(key)), NextRun::BackOff(None))
            }
            Ending::Cancelled => (Err(Failure::Cancelled(key)), NextRun::Again),
        };
        self.items.push_back(item);
        next
    }

    fn schedule(&mut self, run: &ReconcileRun<Key, T>, next: NextRun, now: Instant) {
        let key = &run.key;
        let has_timer = match next {
            NextRun::Succeeded(action) => {
                self.retries.reset(key);
                return self.set_timer(key, action, RunCause::Requeue);
            }
            NextRun::Again => return self.enqueue(key.clone(), RunCause::Recovery, now),
            NextRun::Failed(action) => {
                let has_timer = action != Action::await_change();
                self.set_timer(key, action, RunCause::Retry);
                has_timer
            }
            NextRun::BackOff(retry_after) => {
                let pause = self.retries.next_pause(key, run.cause, retry_after);
                if retry_after.is_some() {
                    self.queue.keep_only_edit(key.clone());
                }
                let at = deadline::after(pause);
                self.queue.set_timer(key.clone(), at, RunCause::Retry);
                true
            }
        };
        if has_timer {
            self.metrics.retried();
        }

        // The reconcile may have read an error from a cache that has recovered since.
        self.look_at_gates();
        let has_recovered = self.gates.recoveries() != run.recoveries;
        let saw_outage = run.began_in_outage || self.gates.has_outage();
        let may_be_gone = !self.primary.has_objects() && !has_timer && !saw_outage;
        self.retries.note_failure(key, may_be_gone);
        if has_recovered {
            self.trigger(key.clone(), RunCause::Recovery, now);
        }
    }

    fn set_timer(&mut self, key: &Arc<Key>, action: Action, cause: RunCause) {
        if let Some(delay) = self.delays.of(&action) {
            if cause == RunCause::Requeue && delay < WINDOW / RUNS {
                self.count_run(key);
            }
            self.queue
                .set_timer(key.clone(), deadline::after(delay), cause);
        }
    }
}

/// The label of the metric.
fn result_of<E>(ending: &Ending<E>) -> &'static str {
    match ending {
        Ending::Returned(Ok(action)) if *action == Action::await_change() => "success",
        Ending::Returned(Ok(_)) => "requeue",
        Ending::Returned(Err(_)) => "error",
        Ending::Panicked(_) => "panic",
        Ending::TimedOut => "timeout",
        Ending::Cancelled => "cancelled",
    }
}
