//! A scenario that is written as code, and one run of it.
//!
//! 1. The scenario arranges a world. The faults are armed, and the operator starts.
//! 2. Each fault strikes and is lifted. A fault at a watch lasts until the rival has made its change.
//! 3. The run waits until the scenario says that it has converged, and the operator has stopped
//!    writing. Unless a rival came, the objects must then be those of the clean runs.
//! 4. If the schedule has an outside edit, that is made, and step 3 is repeated.
//! 5. The scenario's own check comes last.

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use futures::future;

use super::{
    compare::CountRule,
    disruption::Disruption,
    drift,
    judge::{Judge, Surroundings},
    plan,
    points::count_rule,
    report::{Counterexample, Problem, first_requests},
    schedule::{PlannedFault, Schedule},
    subject::{CONCURRENCY, Knowledge, StepTrace, Subject, Trace, catch_panic},
    supervisor::Armed,
};
use crate::{
    internal::deadline,
    testing::{Faults, history::Author},
};

/// The pause before a scenario is asked again whether it has converged.
const RECHECK: Duration = Duration::from_millis(150);

/// A situation, an operator that should bring it in order, and what must not happen on the way.
/// Each run is also checked for harm, and is compared with two clean runs unless the rival came.
/// Where the situation can be written as YAML, [`Steps`](super::Steps) are shorter.
///
/// Its methods are test code, and may panic: after `arrange` that is a [`Counterexample`]. All but
/// `run` use a client of their own, so that no fault hits them.
#[async_trait]
pub trait Scenario: Send + Sync {
    /// What one run works on, such as its namespace.
    type World: Send + Sync;

    /// Sets up a fresh world. Several exist at once, so give each a namespace of its own, and the
    /// same object names in each.
    async fn arrange(&self) -> Self::World;

    /// The operator's process: build everything anew on [`Faults::client`], and reconcile. It may
    /// run for ever. If it returns or crashes, every client that it made is cut off, in whichever
    /// task, and it is started again.
    ///
    /// Give its requests short deadlines, or each hang will take that long. The timeouts of a
    /// `kube::Config` sit below the faults, and do not count.
    async fn run(&self, world: &Self::World, faults: Faults);

    /// Someone else's change, of the kind that makes a stale view dangerous.
    async fn rival(&self, world: &Self::World);

    /// Whether the work is done, with or without the rival's change.
    async fn converged(&self, world: &Self::World) -> bool;

    /// The invariant, checked after recovery. Test for damage that lasts: a changed UID shows a
    /// delete, even if the object is back.
    async fn check(&self, world: &Self::World) -> Result<(), String>;
}

impl<S: Scenario> Subject for S {
    async fn play(
        &self,
        schedule: &Schedule,
        known: Knowledge<'_>,
    ) -> Result<Trace, Counterexample> {
        let run = ScenarioRun {
            scenario: self,
            world: self.arrange().await,
            schedule,
            known,
            judge: Judge::new(known, Surroundings::default()),
        };
        run.judge.history.start_step(1);
        catch_panic(run.play()).await.map_err(|problem| {
            let trail = first_requests(&run.judge.supervisor.faults.requests());
            Counterexample::new(schedule, problem, trail)
        })
    }

    fn faults(disruption: Disruption, clean: &Trace) -> Vec<PlannedFault> {
        let StepTrace {
            requests, snapshot, ..
        } = &clean.steps[0];
        if disruption == Disruption::Edit {
            return plan::at_children(snapshot, None, &clean.aliases);
        }
        if !disruption.strikes_a_watch() {
            return plan::at_requests(disruption, requests, None, &clean.aliases);
        }
        // No clean run shows what the rival touches, so each watched resource is held once.
        let watches = requests.iter().filter(|it| it.verb() == "watch");
        let watched = watches.map(|it| (it.resource().to_owned(), 1)).collect();
        plan::at_watches(disruption, &[&watched, &BTreeMap::new()])
    }
}

struct ScenarioRun<'a, S: Scenario> {
    scenario: &'a S,
    world: S::World,
    schedule: &'a Schedule,
    known: Knowledge<'a>,
    judge: Judge<'a>,
}

impl<S: Scenario> ScenarioRun<'_, S> {
    async fn play(&self) -> Result<Trace, Problem> {
        let Judge {
            supervisor,
            aliases,
            history,
            ..
        } = &self.judge;
        // The faults are in place before the operator starts, or its first requests would escape.
        let mut armed = Vec::new();
        for (disruption, point) in self.schedule.points() {
            armed.push(supervisor.arm(disruption, point, aliases));
        }
        if let Some((_, span)) = self.schedule.span() {
            supervisor.faults.start_lag(&span.resource, span.allowance);
        }

        let direct = async {
            let mut reached = self.disrupt(armed).await;
            let mut step = self.recover(count_rule(self.schedule)).await?;
            for child in self.schedule.edits() {
                reached &= self.edit(&step, &child.label).await?;
                step = self.recover(CountRule::Any).await?;
            }
            Ok((reached, step))
        };
        let start = || async {
            self.scenario
                .run(&self.world, supervisor.faults.clone())
                .await;
            Ok(())
        };
        let recovered = tokio::select! {
            recovered = direct => recovered,
            problem = supervisor.operate(start) => Err(problem),
        };

        // A broken invariant says more than a failure to converge, so it is reported first.
        self.scenario.check(&self.world).await?;
        let settings = self.known.settings;
        settings.check_invariants(&history.records())?;
        let (reached, step) = self.judge.with_harm(1, recovered).await?;
        Ok(Trace {
            reached,
            concurrency: settings.concurrency.unwrap_or(CONCURRENCY),
            has_other_tasks: supervisor.faults.activity().has_other_tasks,
            has_claims: false,
            lacks_nodes: false,
            has_rollouts: false,
            aliases: aliases.clone(),
            steps: vec![step],
        })
    }

    async fn edit(&self, step: &StepTrace, label: &str) -> Result<bool, Problem> {
        let history = &self.judge.history;
        let Some(client) = history.client() else {
            return Ok(false);
        };
        let editor = Faults::explored(history.recorder(Author::Explorer)).client(client);
        let edited = drift::edit(&step.snapshot, label, &self.judge.aliases, &editor).await;
        edited.map_err(|error| Problem::Setup(error.to_string()))
    }

    /// Plays the schedule's faults, and gives whether each of them struck.
    async fn disrupt(&self, armed: Vec<Armed<'_>>) -> bool {
        let supervisor = &self.judge.supervisor;
        let mut at_requests = Vec::new();
        for fault in armed {
            let rival = async { self.scenario.rival(&self.world).await };
            at_requests.push(supervisor.disrupt(fault, self.converges(), rival));
        }
        let at_watch = async {
            let Some((disruption, _)) = self.schedule.span() else {
                return true;
            };
            supervisor.rest.settle().await;
            self.scenario.rival(&self.world).await;
            supervisor.rest.settle().await;
            let quiet = self.known.settings.quiet;
            supervisor.rest.wait_for_timers(quiet).await;
            supervisor.end_lag(disruption).await
        };
        let (struck, lagged) = future::join(future::join_all(at_requests), at_watch).await;
        lagged && !struck.contains(&false)
    }

    async fn recover(&self, counts: CountRule) -> Result<StepTrace, Problem> {
        if !self.converges().await {
            let patience = self.known.settings.patience;
            return Err(format!("the operator did not converge within {patience:?}").into());
        }
        // An operator that polls repeats itself from here on, which calls for no more faults.
        let requests = self.judge.supervisor.faults.requests();
        let snapshot = if self
            .schedule
            .0
            .iter()
            .any(|it| it.disruption.spans_a_change())
        {
            self.judge.stop_writing(1).await?
        } else {
            self.judge.converge(1, counts, true).await?
        };
        Ok(StepTrace {
            requests,
            snapshot,
            ..StepTrace::default()
        })
    }

    /// Whether, in time, the work is done, and is still done after the operator has come to rest.
    async fn converges(&self) -> bool {
        let stays_done = async {
            loop {
                self.judge.supervisor.rest.rest().await;
                if self.scenario.converged(&self.world).await {
                    self.judge.supervisor.rest.rest().await;
                    if self.scenario.converged(&self.world).await {
                        return;
                    }
                }
                tokio::time::sleep(RECHECK).await;
            }
        };
        let end = deadline::after(self.known.settings.patience);
        deadline::before(end, stays_done).await.is_some()
    }
}
