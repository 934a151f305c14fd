//! A scenario that is written as code, and one run of it.

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use futures::future;

use super::{
    Counterexample, Disruption,
    compare::{Aliases, Judge},
    plan,
    report::first_requests,
    schedule::{PlannedFault, Schedule},
    search::{Context, Outcome, StepTrace, Subject, Trace, catch_panic},
    supervisor::{Armed, Supervisor},
};
use crate::{
    internal::deadline,
    testing::{
        Faults,
        history::{Author, History},
    },
};

/// The pause before a scenario is asked again whether it has converged.
const RECHECK: Duration = Duration::from_millis(150);

/// A situation, an operator that should bring it in order, and what must not happen on the way.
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
    /// run for ever. If it returns it is started again. A crash drops it.
    /// [`CrashAfter`](Disruption::CrashAfter) also cuts off every client that was made before, in
    /// whichever task.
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
    const DEFAULT_DISRUPTIONS: &[Disruption] = &[
        Disruption::StaleCache,
        Disruption::Rival,
        Disruption::Crash,
        Disruption::Forbidden,
        Disruption::ServerError,
        Disruption::LostReply,
        Disruption::Hang,
    ];
    const IS_AUTOMATIC: bool = false;

    async fn play(&self, schedule: &Schedule, context: &Context<'_>) -> Outcome {
        let history = History::default();
        history.start_step(1);
        let mut recorder = None;
        if context.settings.compares || !context.settings.invariants.is_empty() {
            recorder = Some(history.recorder(Author::Operator));
        }
        let run = Run {
            scenario: self,
            world: self.arrange().await,
            schedule,
            context,
            supervisor: Supervisor::for_a_scenario(Faults::explored(recorder)),
            aliases: Aliases::new(None, &history, context.baseline),
            history,
        };
        catch_panic(run.play()).await.map_err(|problem| {
            let trail = first_requests(&run.supervisor.faults.requests());
            Counterexample::new(schedule, problem, trail)
        })
    }

    fn faults(disruption: Disruption, clean: &Trace) -> Vec<PlannedFault> {
        let requests = &clean.steps[0].requests;
        if !disruption.strikes_a_watch() {
            return plan::at_requests(disruption, requests, None, None);
        }
        // No clean run shows what the rival touches, so each watched resource is held in turn.
        let watches = requests.iter().filter(|it| it.verb() == "watch");
        let watched = watches.map(|it| (it.resource().to_owned(), 1)).collect();
        plan::at_watches(disruption, &[&watched, &BTreeMap::new()])
    }
}

struct Run<'a, S: Scenario> {
    scenario: &'a S,
    world: S::World,
    schedule: &'a Schedule,
    context: &'a Context<'a>,
    supervisor: Supervisor,
    history: History,
    aliases: Aliases,
}

impl<S: Scenario> Run<'_, S> {
    async fn play(&self) -> Result<Trace, String> {
        // The faults are in place before the operator starts, or its first requests would escape.
        let faults = &self.supervisor.faults;
        let mut armed = Vec::new();
        for (disruption, point) in self.schedule.points() {
            armed.push(self.supervisor.arm(disruption, point, None));
        }
        if let Some((_, span)) = self.schedule.span() {
            faults.start_lag(&span.resource, span.allowance);
        }

        let direct = async {
            let reached = self.disrupt(armed).await;
            let step = self.recover().await?;
            Ok::<_, String>((reached, step))
        };
        let start = || self.scenario.run(&self.world, faults.clone());
        let recovered = tokio::select! {
            recovered = direct => recovered,
            never = self.supervisor.operate(start) => match never {},
        };

        // A broken invariant says more than a failure to converge, so it is reported first.
        self.scenario.check(&self.world).await?;
        let settings = self.context.settings;
        settings.check_invariants(&self.history.records())?;
        let (reached, step) = recovered?;
        Ok(Trace {
            reached,
            is_confined: true,
            aliases: self.aliases.clone(),
            steps: vec![step],
        })
    }

    /// Plays the schedule's faults, and gives whether each of them struck.
    async fn disrupt(&self, armed: Vec<Armed<'_>>) -> bool {
        let mut at_requests = Vec::new();
        for fault in armed {
            let rival = async { self.scenario.rival(&self.world).await };
            at_requests.push(self.supervisor.disrupt(fault, self.converges(), rival));
        }
        let at_watch = async {
            let Some((disruption, _)) = self.schedule.span() else {
                return true;
            };
            self.supervisor.settle().await;
            self.scenario.rival(&self.world).await;
            self.supervisor.settle().await;
            self.supervisor.end_lag(disruption).await
        };
        let (struck, lagged) = future::join(future::join_all(at_requests), at_watch).await;
        lagged && !struck.contains(&false)
    }

    async fn recover(&self) -> Result<StepTrace, String> {
        let settings = self.context.settings;
        if !self.converges().await {
            let patience = settings.patience;
            return Err(format!("the operator did not converge within {patience:?}"));
        }
        let mut step = StepTrace {
            requests: self.supervisor.faults.requests(),
            ..StepTrace::default()
        };
        let mut faults = self.schedule.0.iter();
        let had_a_rival = faults.any(|fault| fault.disruption.spans_a_change());
        if settings.compares && !had_a_rival {
            let judge = Judge {
                context: self.context,
                supervisor: &self.supervisor,
                history: &self.history,
                aliases: &self.aliases,
                sees_every_step: true,
                collector: None,
            };
            step.snapshot = judge.converge(1, settings.quiet).await?;
        }
        Ok(step)
    }

    /// Whether, in time, the work is done, and is still done after the operator has come to rest.
    async fn converges(&self) -> bool {
        let stays_done = async {
            loop {
                self.supervisor.rest().await;
                if self.scenario.converged(&self.world).await {
                    self.supervisor.rest().await;
                    if self.scenario.converged(&self.world).await {
                        return;
                    }
                }
                tokio::time::sleep(RECHECK).await;
            }
        };
        let end = deadline::after(self.context.settings.patience);
        deadline::before(end, stays_done).await.is_some()
    }
}
