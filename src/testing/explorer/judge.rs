//! Decides when the work of a step is done, and whether it was done right.
//!
//! In a run that has a baseline:
//!
//! 1. The operator settles, and the objects that were written are read and compared.
//! 2. A surplus create or delete fails the run at once. Any other difference leads back to 1, until
//!    the operator's patience has run out.
//! 3. If a fault struck in this step, the operator must also be done, because a retry may yet spoil
//!    the state. Either its drivers say so, or it writes nothing for the quiet period.
//!
//! A clean run has no state to reach. It waits until neither the operator nor the cluster has changed
//! anything for the quiet period. Every run then looks for harm.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{
    cluster::ClusterState,
    compare::{Aliases, Baseline, CountRule, Snapshot, diff, fields},
    harm::HarmCheck,
    report::Problem,
    rest::RestDetector,
    subject::{Knowledge, Trace},
    supervisor::Supervisor,
};
use crate::{
    Error,
    internal::{backoff::Backoff, deadline},
    testing::{
        Faults,
        history::{Author, History},
        nodes::ControllerSet,
    },
};

/// A clean run waits for the operator's reads to pause too, but for at most this many quiet periods.
const QUIET_PERIODS_FOR_READS: u32 = 3;

/// While a watch lags, the cluster's controllers are waited for at most this long.
const CLUSTER_LIMIT: Duration = Duration::from_secs(10);

/// Watches one run, and judges it.
pub(super) struct Judge<'a> {
    known: Knowledge<'a>,
    /// It is `None` where the explorer does not know the control plane.
    controllers: Option<ControllerSet>,
    pub supervisor: Supervisor,
    pub history: History,
    pub aliases: Aliases,
    pub harm: HarmCheck<'a>,
}

/// What differs between the runs of `Steps` and those of a `Scenario`.
#[derive(Default)]
pub(super) struct Surroundings<'a> {
    pub namespace: Option<&'a str>,
    pub controllers: Option<ControllerSet>,
    /// How long the operator may take to send its first request, if it is a program.
    pub start_limit: Duration,
    pub hang_breaks_after: Option<Duration>,
}

impl<'a> Judge<'a> {
    pub(super) fn new(known: Knowledge<'a>, surroundings: Surroundings<'_>) -> Self {
        let history = History::default();
        let aliases = Aliases::new(
            surroundings.namespace,
            &history,
            known.clean.map(|it| &it.aliases),
        );
        let faults = Faults::explored(history.recorder(Author::Operator));
        faults.set_silent(known.clean.map(Trace::silent_resources).unwrap_or_default());
        let trusts_drivers = known.clean.is_some_and(|it| !it.has_other_tasks);
        let rest = RestDetector::new(&faults, trusts_drivers, surroundings.start_limit);
        let follows_claims = known.clean.is_none_or(|it| it.has_claims);
        Self {
            known,
            controllers: surroundings.controllers,
            supervisor: Supervisor::new(faults, rest, surroundings.hang_breaks_after),
            harm: HarmCheck::new(
                &history,
                &aliases,
                &known.settings.expendable,
                follows_claims,
            ),
            history,
            aliases,
        }
    }

    /// Waits until the work of `step` is done. `is_disrupted` says whether a fault struck in it.
    pub(super) async fn converge(
        &self,
        step: usize,
        counts: CountRule,
        is_disrupted: bool,
    ) -> Result<Snapshot, Problem> {
        match self.known.baseline {
            Some(baseline) => self.reach(Some(baseline), step, counts, is_disrupted).await,
            None => self.wait_for_calm(step).await,
        }
    }

    /// Waits until the operator has stopped writing, in a run that has no clean run like it.
    pub(super) async fn stop_writing(&self, step: usize) -> Result<Snapshot, Problem> {
        self.reach(None, step, CountRule::Any, true).await
    }

    /// Waits until the operator and the cluster have done what they can while a watch lags.
    pub(super) async fn pause(&self) -> Result<Snapshot, Problem> {
        let end = deadline::after(CLUSTER_LIMIT);
        let mut backoff = pauses();
        loop {
            let (snapshot, cluster) = self.look().await?;
            if !cluster.is_busy || deadline::left(end).is_zero() {
                return Ok(snapshot);
            }
            sleep(backoff.next_pause()).await;
        }
    }

    /// Adds the harm that was done in `step` to the result of waiting for that step.
    pub(super) async fn with_harm<T>(
        &self,
        step: usize,
        result: Result<T, Problem>,
    ) -> Result<T, Problem> {
        let suspicions = self.harm.suspicions().await.map_err(unreadable)?;
        let confirm = || self.harm.confirm(&suspicions, step);
        if confirm().await.map_err(unreadable)?.is_none() {
            return result;
        }
        // A pod that is about to be collected or scaled away is not harmed.
        let calm = self.wait_for_calm(step).await;
        match (confirm().await.map_err(unreadable)?, result) {
            (Some(harm), Err(Problem::Finding(other))) => Err(format!("{harm}\n{other}").into()),
            (Some(harm), _) => Err(harm.into()),
            (None, result) => result.and_then(|value| calm.map(|_| value)),
        }
    }

    async fn reach(
        &self,
        baseline: Option<&Baseline>,
        step: usize,
        counts: CountRule,
        is_disrupted: bool,
    ) -> Result<Snapshot, Problem> {
        let settings = self.known.settings;
        let rest = &self.supervisor.rest;
        let quiet = if is_disrupted {
            settings.quiet
        } else {
            Duration::ZERO
        };
        let started = Instant::now();
        let end = deadline::after(settings.patience.saturating_add(quiet));
        let mut backoff = pauses();
        loop {
            // This is noted before the cluster is read, so that the final read starts after the end.
            let is_late = deadline::left(end).is_zero();
            let snapshot = self.read().await?;
            let unchanged_for = since(self.history.last_change(), started);
            let mut difference = None;
            if let Some(baseline) = baseline {
                difference = baseline.compare(step, &snapshot, &self.aliases, counts)?;
            }
            let is_done = difference.is_none()
                && (unchanged_for >= quiet || rest.is_known_to_rest(quiet).await);
            let is_current = self.history.len() == snapshot.records.len();
            if is_done && is_current {
                return Ok(snapshot);
            }
            if is_late {
                let has_stopped = is_current && unchanged_for >= settings.quiet;
                return Err(match difference {
                    Some(difference) if has_stopped => difference.into(),
                    _ => self.never_stops(step).into(),
                });
            }
            if difference.is_some() {
                sleep(backoff.next_pause()).await;
            } else {
                let left = quiet.saturating_sub(since(self.history.last_change(), started));
                rest.wait_unless_done(left, quiet).await;
            }
        }
    }

    async fn wait_for_calm(&self, step: usize) -> Result<Snapshot, Problem> {
        let settings = self.known.settings;
        let (faults, rest, quiet) = (
            &self.supervisor.faults,
            &self.supervisor.rest,
            settings.quiet,
        );
        rest.settle().await;
        let started = Instant::now();
        let end = deadline::after(settings.patience.saturating_add(quiet));
        let mut backoff = pauses();
        let mut previous: Option<(ClusterState, Instant)> = None;
        loop {
            let is_late = deadline::left(end).is_zero();
            let (snapshot, cluster) = self.look().await?;
            let unwritten_for = since(self.history.last_change(), started);
            let is_busy = cluster.is_busy;
            let unchanged = previous.take().filter(|(it, _)| *it == cluster);
            let (_, changed_at) = previous.insert(unchanged.unwrap_or((cluster, Instant::now())));
            let calm_for = unwritten_for.min(changed_at.elapsed());

            // Without the controllers of workloads, all the work that is left can be seen on the objects.
            let is_foreseeable = self.controllers == Some(ControllerSet::GarbageCollector);
            let is_known = is_foreseeable && rest.is_known_to_rest(quiet).await;
            let reads_pause = faults.activity().idle_for() >= quiet
                || calm_for >= quiet.saturating_mul(QUIET_PERIODS_FOR_READS);
            let is_calm = !is_busy && (is_known || (calm_for >= quiet && reads_pause));
            let is_current = self.history.len() == snapshot.records.len();
            // A cluster that never calms down, as when a pod is evicted again and again, is taken as it is.
            if is_current && (is_calm || (is_late && unwritten_for >= quiet)) {
                faults.set_drivers_done(false);
                return Ok(snapshot);
            }
            if is_late {
                return Err(self.never_stops(step).into());
            }
            if rest.drivers_are_done(quiet).await {
                faults.set_drivers_done(true);
            }
            sleep(backoff.next_pause().min(quiet / 4)).await;
        }
    }

    /// Lets the operator settle, and reads the objects that were written.
    async fn read(&self) -> Result<Snapshot, Problem> {
        let read = self
            .supervisor
            .rest
            .settle_and_read(|| Snapshot::read(&self.history));
        read.await.map_err(unreadable)
    }

    async fn look(&self) -> Result<(Snapshot, ClusterState), Problem> {
        let snapshot = self.read().await?;
        let cluster = ClusterState::read(&snapshot, &self.history, self.controllers).await;
        Ok((snapshot, cluster.map_err(unreadable)?))
    }

    fn never_stops(&self, step: usize) -> String {
        let headline = format!("the operator never stops writing in step {step}");
        let records = self.history.records();
        let Some((last, earlier)) = records.split_last() else {
            return headline;
        };
        let key = self.aliases.key(&last.collection, &last.name);
        let Some(before) = earlier.iter().rfind(|it| it.uid == last.uid) else {
            return format!("{headline}; its last write was to {key}");
        };
        // The values are not masked, since what changes is most often a time.
        let before = fields::of(before.object(), &str::to_owned);
        let after = fields::of(last.object(), &str::to_owned);
        let change = diff::object(&key, &before, &after);
        format!("{headline}; its last write changed (- before, + after):{change}")
    }
}

fn pauses() -> Backoff {
    Backoff::new(Duration::from_millis(25), Duration::from_millis(400))
}

/// The time since the last change, or since `started` if that is later.
fn since(last_change: Option<Instant>, started: Instant) -> Duration {
    last_change.unwrap_or(started).max(started).elapsed()
}

fn unreadable(error: Error) -> Problem {
    Problem::Setup(error.to_string())
}
