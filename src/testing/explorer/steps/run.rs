//! One run of [`Steps`], under one schedule.

use std::{cell::Cell, collections::BTreeMap, time::Duration};

use futures::future;
use kube_client::{Client, api::DeleteParams};
use tokio::sync::Notify;

use super::{Step, Steps, Verb};
use crate::{
    Error, Result,
    testing::{
        Counterexample, Fault, Faults, Request, WriteRecord,
        collection::delete,
        explorer::{
            compare::{Aliases, Judge, NAMESPACE, Snapshot},
            report::last_writes,
            schedule::Schedule,
            search::{Context, Outcome, StepTrace, Trace, catch_panic},
            supervisor::Supervisor,
        },
        failed_to,
        history::{Author, History},
        yaml::{self, Document},
    },
};

/// How an object stands in the cluster.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::testing::explorer) enum Presence {
    Absent,
    Live,
    Terminating,
}

struct Run<'a, 'plane> {
    steps: &'a Steps<'plane>,
    schedule: &'a Schedule,
    context: &'a Context<'a>,
    namespace: String,
    /// A client whose writes are in no history.
    admin: Client,
    /// The client of the steps, which no fault hits.
    user: Client,
    supervisor: Supervisor,
    history: History,
    aliases: Aliases,
    first_step_made: Notify,
    is_lagging: Cell<bool>,
    /// How many of the schedule's faults have struck.
    struck: Cell<usize>,
}

pub(super) async fn play(steps: &Steps<'_>, schedule: &Schedule, context: &Context<'_>) -> Outcome {
    let run = Run::new(steps, schedule, context).await;
    let run = run.map_err(|error| Counterexample::without_a_run(error.to_string()))?;
    let played = catch_panic(run.play()).await;

    run.supervisor.faults.end_incarnation();
    run.supervisor.drain().await;
    let is_confined = run.is_confined();
    let mut cleaned = Ok(());
    if !is_confined {
        cleaned = run.clean_up().await;
    }

    let fail = |problem| {
        let trail = last_writes(&run.history.records());
        Counterexample::new(schedule, problem, trail)
    };
    let steps = played.map_err(fail)?;
    cleaned.map_err(|error| fail(format!("the run could not clean up: {error}")))?;
    Ok(Trace {
        reached: run.struck.get() == schedule.0.len(),
        is_confined,
        aliases: run.aliases.clone(),
        steps,
    })
}

impl<'a, 'plane> Run<'a, 'plane> {
    async fn new(
        steps: &'a Steps<'plane>,
        schedule: &'a Schedule,
        context: &'a Context<'a>,
    ) -> Result<Self> {
        if steps.steps.is_empty() {
            return Err(Error::invalid(
                "there are no steps: add one with Steps::apply",
            ));
        }
        let namespace = steps.plane.namespace().await?;
        let admin = steps.plane.client()?;
        let history = History::default();
        let recording = |author| Faults::explored(Some(history.recorder(author)));
        Ok(Self {
            steps,
            schedule,
            context,
            user: recording(Author::Explorer).client_in(admin.clone(), &namespace),
            admin,
            supervisor: Supervisor::for_steps(recording(Author::Operator)),
            aliases: Aliases::new(Some(&namespace), &history, context.baseline),
            namespace,
            history,
            first_step_made: Notify::new(),
            is_lagging: Cell::new(false),
            struck: Cell::new(0),
        })
    }

    async fn play(&self) -> Result<Vec<StepTrace>, String> {
        let faults = &self.supervisor.faults;
        let start = || async {
            let client = faults.client_in(self.admin.clone(), &self.namespace);
            (self.steps.operator)(client, self.namespace.clone()).await;
            // A process that exits takes its tasks with it.
            faults.end_incarnation();
        };
        let operate = async {
            self.first_step_made.notified().await;
            self.supervisor.operate(start).await
        };
        let direct = async {
            let mut traces = Vec::new();
            for (number, step) in (1..).zip(&self.steps.steps) {
                traces.push(self.play_step(number, step).await?);
            }
            Ok::<_, String>(traces)
        };
        let played = tokio::select! {
            played = direct => played,
            never = operate => match never {},
        };
        let traces = played?;
        let settings = self.context.settings;
        settings.check_invariants(&self.history.records())?;
        Ok(traces)
    }

    async fn play_step(&self, number: usize, step: &Step) -> Result<StepTrace, String> {
        let faults = &self.supervisor.faults;
        let refused = |error: Error| format!("step {number} failed: {error}");
        let documents = self.resolve(step).await.map_err(refused)?;
        let presence = presence(&documents).await.map_err(refused)?;
        if self.is_lagging.get() && self.must_wait(number, &presence) {
            self.end_lag().await;
            self.converge(number - 1, true).await?;
        }

        self.history.start_step(number);
        let earlier_requests = faults.requests().len();
        let struck_before = self.struck.get();
        let span = self.schedule.span().map(|(_, span)| span);
        if let Some(span) = span.filter(|span| span.first == number) {
            faults.start_lag(&span.resource, span.allowance);
            self.is_lagging.set(true);
        }
        let mut armed = Vec::new();
        for (disruption, point) in self.schedule.points() {
            // A replayed id may ask for a rival, which steps do not have.
            if point.step == Some(number) && !disruption.spans_a_change() {
                armed.push(self.supervisor.arm(disruption, point, Some(&self.aliases)));
            }
        }

        // The operator hears of a step only once all of it is made, or how much of it the operator
        // had seen would vary from run to run.
        let hold = faults.inject(Fault::HoldEvents, |request| request.verb() == "watch");
        make(step.verb, &documents).await.map_err(refused)?;
        drop(hold);
        self.first_step_made.notify_one();

        let mut disrupting = Vec::new();
        for fault in armed {
            let done = self.converge(number, true);
            disrupting.push(self.supervisor.disrupt(fault, done, async {}));
        }
        for struck in future::join_all(disrupting).await {
            self.count_strike(struck);
        }

        let is_last = number == self.steps.steps.len();
        if self.is_lagging.get() && (is_last || span.is_some_and(|span| span.last == number)) {
            self.supervisor.settle().await;
            self.end_lag().await;
        }
        // Elsewhere it is enough to reach the clean run's state. But a clean run has none to reach,
        // and after a fault a retry may yet spoil it.
        let waits_out = self.context.baseline.is_none() || self.struck.get() > struck_before;
        let snapshot = self.converge(number, waits_out).await?;
        Ok(StepTrace {
            presence,
            requests: faults.requests().split_off(earlier_requests),
            events: self.event_counts(),
            snapshot,
        })
    }

    /// Waits until the step's work is done. While a watch lags it cannot be, so it is not judged.
    async fn converge(&self, step: usize, waits_out: bool) -> Result<Snapshot, String> {
        if self.is_lagging.get() {
            self.supervisor.settle().await;
            return Ok(Snapshot::default());
        }
        let judge = Judge {
            context: self.context,
            supervisor: &self.supervisor,
            history: &self.history,
            aliases: &self.aliases,
            sees_every_step: self.schedule.span().is_none(),
            collector: Some(&self.user),
        };
        let mut quiet = Duration::ZERO;
        if waits_out {
            quiet = self.context.settings.quiet;
        }
        judge.converge(step, quiet).await
    }

    /// The counts are taken only when no watch lags, since a lag counts its allowance with them.
    fn event_counts(&self) -> BTreeMap<String, usize> {
        if self.is_lagging.get() {
            return BTreeMap::new();
        }
        self.supervisor.faults.take_event_counts()
    }

    /// Whether a step needs work that the lagging operator has yet to do. A user would wait for a
    /// finalizer before making a namesake, and for a child to exist before changing it.
    fn must_wait(&self, step: usize, presence: &[Presence]) -> bool {
        let Some(clean) = self.context.clean else {
            return false;
        };
        let mut pairs = presence.iter().zip(&clean.steps[step - 1].presence);
        pairs.any(|(now, clean)| now != clean && *now != Presence::Live)
    }

    async fn end_lag(&self) {
        if let Some((disruption, _)) = self.schedule.span() {
            self.count_strike(self.supervisor.end_lag(disruption).await);
        }
        self.is_lagging.set(false);
    }

    fn count_strike(&self, struck: bool) {
        self.struck.set(self.struck.get() + usize::from(struck));
    }

    async fn resolve(&self, step: &Step) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        for object in yaml::parse(&step.yaml.replace(NAMESPACE, &self.namespace))? {
            let document = Document::resolve(&self.user, object).await?;
            if document.name.is_empty() {
                return Err(Error::invalid("an object has no metadata.name"));
            }
            documents.push(document);
        }
        if documents.is_empty() {
            return Err(Error::invalid("it has no objects"));
        }
        Ok(documents)
    }

    /// Whether the run neither saw nor wrote anything that another run would.
    fn is_confined(&self) -> bool {
        let is_ours = |name: &str| name.contains(&self.namespace);
        let sees_others = |request: &Request| {
            matches!(request.verb(), "list" | "watch")
                && !request.namespace().is_some_and(is_ours)
                && !request.selectors().into_iter().any(is_ours)
        };
        let is_shared =
            |write: &WriteRecord| !write.namespace().is_some_and(is_ours) && !is_ours(write.name());
        let requests = self.supervisor.faults.requests();
        !requests.iter().any(sees_others) && !self.history.records().iter().any(is_shared)
    }

    async fn clean_up(&self) -> Result<()> {
        let snapshot = Snapshot::read(&self.history).await?;
        snapshot.remove_created(&self.admin).await
    }
}

async fn make(verb: Verb, documents: &[Document]) -> Result<()> {
    for document in documents {
        match verb {
            Verb::Apply => document.apply().await?,
            Verb::Delete => {
                delete(&document.api, &document.name, DeleteParams::background()).await?;
            }
        }
    }
    Ok(())
}

async fn presence(documents: &[Document]) -> Result<Vec<Presence>> {
    let mut presence = Vec::new();
    for Document { api, name, .. } in documents {
        presence.push(match api.get_metadata(name).await {
            Ok(it) if it.metadata.deletion_timestamp.is_some() => Presence::Terminating,
            Ok(_) => Presence::Live,
            Err(kube_client::Error::Api(status)) if status.code == 404 => Presence::Absent,
            Err(error) => return Err(failed_to(&format!("read {name:?}"))(error)),
        });
    }
    Ok(presence)
}
