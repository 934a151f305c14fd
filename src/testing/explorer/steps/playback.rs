//! One run of [`Steps`](super::Steps), under one schedule. For each step:
//!
//! 1. If a watch lags, and the step needs work that the operator has yet to do, the lag ends first.
//! 2. The faults of this step are armed, and a lag that begins here starts.
//! 3. The operator's requests and events are held. If the previous step ended under a lag, the judge
//!    checks that step for harm once more. Then this step's objects are applied or deleted. After
//!    the first step the operator starts.
//! 4. Each fault strikes and is lifted. While a watch lags, the operator has the quiet period in which
//!    to act on its stale cache. A lag that ends here then lets its events through. If the lag goes
//!    on, the operator is given time to retry what failed.
//! 5. The judge waits until the step's work is done. While a watch lags, nothing is compared. In the run with slow
//!    pods, the judge first waits while no new pod may start.
//! 6. If the schedule has an outside edit in this step, that is made, and step 5 is repeated.
//!
//! A run that did not keep to its own namespace then removes what it made.

use std::{cell::Cell, collections::BTreeMap, time::Duration};

use futures::future;
use kube_client::Client;
use tokio::sync::Notify;

use super::{
    cleanup,
    launcher::{Exits, Launcher},
    reviews::Reviews,
    script::{UserStep, presence},
};
use crate::{
    Error, ErrorKind,
    testing::{
        Fault, Faults,
        control_plane::create_namespace,
        explorer::{
            cluster::has_workloads,
            compare::{CountRule, Snapshot},
            disruption::Disruption,
            drift,
            judge::{Judge, Surroundings},
            plan,
            points::count_rule,
            report::{Counterexample, Problem, last_writes},
            schedule::{PlannedFault, Schedule},
            subject::{CONCURRENCY, Existence, Knowledge, StepTrace, Subject, Trace, catch_panic},
        },
        history::Author,
        nodes::{ControllerSet, StartHold},
        yaml::Kinds,
    },
};

/// How the paths of discovery begin.
const DISCOVERY: [&str; 3] = ["/api", "/openapi", "/version"];

/// What the runs of one exploration share.
pub(in crate::testing::explorer) struct PreparedSteps<'a, 'operator> {
    pub(super) steps: &'a [UserStep],
    pub(super) launcher: &'a Launcher<'operator>,
    pub(super) controllers: ControllerSet,
    /// A client whose writes are in no history. All runs share its connections.
    pub(super) admin: Client,
    pub(super) kinds: Kinds,
    pub(super) reviews: Reviews,
}

struct StepsRun<'a, 'operator> {
    shared: &'a PreparedSteps<'a, 'operator>,
    schedule: &'a Schedule,
    known: Knowledge<'a>,
    namespace: String,
    /// The client of the steps, which no fault hits.
    user: Client,
    judge: Judge<'a>,
    first_step_made: Notify,
    exits: Exits,
    /// How many of the schedule's faults have struck.
    struck: Cell<usize>,
    counts: Cell<CountRule>,
}

impl Subject for PreparedSteps<'_, '_> {
    async fn play(
        &self,
        schedule: &Schedule,
        known: Knowledge<'_>,
    ) -> Result<Trace, Counterexample> {
        let namespace = create_namespace(self.admin.clone())
            .await
            .map_err(Counterexample::in_setup)?;
        let run = StepsRun::new(self, schedule, known, namespace);
        let played = catch_panic(run.play()).await;

        let Judge {
            supervisor,
            history,
            ..
        } = &run.judge;
        supervisor.faults.end_incarnation();
        supervisor.rest.drain().await;
        let is_confined = cleanup::is_confined(
            &run.namespace,
            &supervisor.faults.requests(),
            &history.records(),
        );
        let mut cleaned = Ok(());
        if !is_confined {
            cleaned =
                cleanup::remove_created(&run.namespace, history, &self.admin, self.controllers)
                    .await;
        }

        let fail =
            |problem| Counterexample::new(schedule, problem, last_writes(&history.records()));
        let steps = played.map_err(fail)?;
        cleaned.map_err(|error| {
            fail(Problem::Setup(format!(
                "the run could not clean up: {error}"
            )))
        })?;
        let concurrency = match known.settings.concurrency {
            Some(chosen) if is_confined => chosen,
            None if is_confined && !self.launcher.is_a_program() => CONCURRENCY,
            _ => 1,
        };
        let has_nodes = self.controllers == ControllerSet::All;
        let has_pods = |steps: &[StepTrace]| steps.iter().any(|it| has_workloads(&it.snapshot));
        Ok(Trace {
            reached: run.struck.get() == schedule.0.len(),
            concurrency,
            has_other_tasks: supervisor.faults.activity().has_other_tasks,
            has_claims: run.judge.harm.has_seen_claims(),
            lacks_nodes: !has_nodes && has_pods(&steps),
            has_rollouts: has_nodes
                && steps
                    .split_last()
                    .is_some_and(|(_, earlier)| has_pods(earlier)),
            aliases: run.judge.aliases.clone(),
            steps,
        })
    }

    fn faults(disruption: Disruption, clean: &Trace) -> Vec<PlannedFault> {
        if disruption.strikes_a_watch() {
            let events: Vec<_> = clean.steps.iter().map(|step| &step.events).collect();
            return plan::at_watches(disruption, &events);
        }
        let in_step = |(number, step): (usize, &StepTrace)| match disruption {
            Disruption::Edit => plan::at_children(&step.snapshot, Some(number), &clean.aliases),
            _ if disruption.needs_a_rival() => Vec::new(),
            _ => {
                let repeats = plan::repeated_no_ops(&step.attempts, number, &clean.aliases);
                let mut requests = step.requests.clone();
                // kubectl and most clients repeat their discovery often, which would use up a sample.
                requests.retain(|it| !DISCOVERY.iter().any(|path| it.resource().starts_with(path)));
                let mut faults =
                    plan::at_requests(disruption, &requests, Some(number), &clean.aliases);
                faults.retain(|fault| !repeats.contains(&fault.target));
                faults
            }
        };
        (1..).zip(&clean.steps).flat_map(in_step).collect()
    }
}

impl<'a, 'operator> StepsRun<'a, 'operator> {
    fn new(
        shared: &'a PreparedSteps<'a, 'operator>,
        schedule: &'a Schedule,
        known: Knowledge<'a>,
        namespace: String,
    ) -> Self {
        let settings = known.settings;
        let surroundings = Surroundings {
            namespace: Some(&namespace),
            controllers: Some(shared.controllers),
            start_limit: if shared.launcher.is_a_program() {
                settings.patience
            } else {
                Duration::ZERO
            },
            hang_breaks_after: Some(settings.quiet),
        };
        let judge = Judge::new(known, surroundings);
        let user = Faults::explored(judge.history.recorder(Author::Explorer));
        Self {
            shared,
            schedule,
            known,
            user: user.client_in(shared.admin.clone(), &namespace),
            namespace,
            judge,
            first_step_made: Notify::new(),
            exits: Exits::default(),
            struck: Cell::new(0),
            counts: Cell::new(count_rule(schedule)),
        }
    }

    async fn play(&self) -> Result<Vec<StepTrace>, Problem> {
        let settings = self.known.settings;
        let faults = self.faults();
        let start = || async {
            let (reviews, namespace) = (self.shared.reviews.clone(), self.namespace.clone());
            let send =
                move |admin, request| reviews.clone().send(admin, namespace.clone(), request);
            let client = faults.client_with(self.shared.admin.clone(), &self.namespace, send);
            let start_limit = self.schedule.is_clean().then_some(settings.patience);
            let ended = self
                .shared
                .launcher
                .run(client, faults, start_limit, &self.exits)
                .await;
            ended.map_err(|error| Problem::Setup(error.to_string()))
        };
        let operate = async {
            self.first_step_made.notified().await;
            self.judge.supervisor.operate(start).await
        };
        let direct = async {
            let mut traces = Vec::new();
            for (number, step) in (1..).zip(self.shared.steps) {
                traces.push(self.play_step(number, step).await?);
            }
            self.exits.check_recovery(settings.quiet).await?;
            Ok::<_, Problem>(traces)
        };
        let traces = tokio::select! {
            played = direct => played.map_err(|problem| self.exits.add_to(problem))?,
            problem = operate => return Err(problem),
        };
        settings.check_invariants(&self.judge.history.records())?;
        Ok(traces)
    }

    async fn play_step(&self, number: usize, step: &UserStep) -> Result<StepTrace, Problem> {
        let (supervisor, faults) = (&self.judge.supervisor, self.faults());
        let failed = |error: Error| {
            let text = format!("step {number} failed: {error}");
            // A step that the server rejects only under a fault is no mistake in the set-up.
            match error.kind() == ErrorKind::Invalid && !self.schedule.is_clean() {
                true => Problem::Finding(text),
                false => Problem::Setup(text),
            }
        };
        let documents = step
            .resolve(&self.user, &self.shared.kinds)
            .await
            .map_err(failed)?;
        let mut found = Vec::new();
        if self.schedule.is_clean() || faults.is_lagging() {
            found = presence(&documents).await.map_err(failed)?;
        }
        if faults.is_lagging() && self.must_wait(number, &found) {
            self.end_lag().await;
            self.finish(number - 1, true).await?;
        }
        let follows_a_lagging_step = faults.is_lagging();
        if follows_a_lagging_step {
            // The operator has work left, which a timer may just have resumed. A step that landed
            // between its last read and its delete would be a race that no client can close.
            supervisor.rest.rest().await;
        }

        self.judge.history.start_step(number);
        let earlier_requests = faults.requests().len();
        let struck_before = self.struck.get();
        let span = self.schedule.span().map(|(_, span)| span);
        if let Some(span) = span.filter(|span| span.first == number) {
            faults.start_lag(&span.resource, span.allowance);
        }
        let mut armed = Vec::new();
        for (disruption, point) in self.schedule.points() {
            // A replayed id may ask for a rival, which steps do not have.
            if point.step == Some(number) && !disruption.needs_a_rival() {
                armed.push(supervisor.arm(disruption, point, &self.judge.aliases));
            }
        }

        let slow_pods =
            (self.known.has_slow_pods && number > 1).then(|| StartHold::new(&self.namespace));
        // The operator hears of a step only once all of it is made, or how much of it the operator
        // had seen would vary from run to run.
        let hold = faults.inject(Fault::HoldEvents, |request| request.verb() == "watch");
        let pause = faults.inject(Fault::Pause, |request| !request.is_heartbeat());
        if follows_a_lagging_step {
            // The operator may have removed something since the previous step was judged. Judge that
            // now: if this step asks for a deleted claim again, a correct delete would look like a loss.
            self.judge.with_harm(number - 1, Ok(())).await?;
        }
        step.make(&documents).await.map_err(failed)?;
        drop((hold, pause));
        self.first_step_made.notify_one();
        supervisor.rest.expect_events().await;

        if let Some(_hold) = slow_pods {
            // An operator may keep writing while it waits. What it removes meanwhile is judged with the step.
            drop(self.converge(number, false).await);
        }

        let mut disrupting = Vec::new();
        for fault in armed {
            disrupting.push(supervisor.disrupt(fault, self.converge(number, true), async {}));
        }
        for struck in future::join_all(disrupting).await {
            self.count_strike(struck);
        }
        let quiet = self.known.settings.quiet;
        if faults.is_lagging() {
            supervisor.rest.wait_for_timers(quiet).await;
        }
        let is_last = number == self.shared.steps.len();
        if faults.is_lagging() && (is_last || span.is_some_and(|span| span.last == number)) {
            self.judge.pause().await?;
            self.end_lag().await;
        }
        if faults.is_lagging() && self.struck.get() > struck_before {
            supervisor.rest.wait_for_retries(quiet).await;
        }
        let mut snapshot = self
            .finish(number, self.struck.get() > struck_before)
            .await?;

        for child in self.schedule.edits().filter(|it| it.step == Some(number)) {
            let edited =
                drift::edit(&snapshot, &child.label, &self.judge.aliases, &self.user).await;
            self.count_strike(edited.map_err(failed)?);
            self.counts.set(CountRule::Any);
            snapshot = self.finish(number, true).await?;
        }
        Ok(StepTrace {
            presence: found,
            requests: faults.requests().split_off(earlier_requests),
            attempts: self.judge.history.attempts(number),
            events: self.event_counts(),
            snapshot,
        })
    }

    fn faults(&self) -> &Faults {
        &self.judge.supervisor.faults
    }

    /// Waits until the step's work is done, and looks for harm.
    async fn finish(&self, step: usize, is_disrupted: bool) -> Result<Snapshot, Problem> {
        let converged = self.converge(step, is_disrupted).await;
        self.judge.with_harm(step, converged).await
    }

    /// While a watch lags, the step's work cannot be done, so nothing is compared.
    async fn converge(&self, step: usize, is_disrupted: bool) -> Result<Snapshot, Problem> {
        if self.faults().is_lagging() {
            return self.judge.pause().await;
        }
        self.judge
            .converge(step, self.counts.get(), is_disrupted)
            .await
    }

    /// The counts are taken only when no watch lags, since a lag counts its allowance with them.
    fn event_counts(&self) -> BTreeMap<String, usize> {
        if self.faults().is_lagging() {
            return BTreeMap::new();
        }
        self.faults().take_event_counts()
    }

    /// Whether a step needs work that the lagging operator has yet to do. A user would wait for a
    /// finalizer before making another object of the same name, and for a child to exist before
    /// changing it.
    fn must_wait(&self, step: usize, presence: &[Existence]) -> bool {
        let Some(clean) = self.known.clean else {
            return false;
        };
        let mut pairs = presence.iter().zip(&clean.steps[step - 1].presence);
        pairs.any(|(now, clean)| now != clean && *now != Existence::Live)
    }

    async fn end_lag(&self) {
        if let Some((disruption, _)) = self.schedule.span() {
            self.count_strike(self.judge.supervisor.end_lag(disruption).await);
        }
    }

    fn count_strike(&self, struck: bool) {
        self.struck.set(self.struck.get() + usize::from(struck));
    }
}
