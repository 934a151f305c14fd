//! One exploration: the clean runs, and then a run for each schedule.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    panic::AssertUnwindSafe,
};

use futures::{FutureExt, StreamExt, stream};

use super::{
    Accepted, Counterexample, Disruption, Exploration, Settings,
    compare::{Aliases, Baseline, Snapshot},
    plan,
    schedule::{PlannedFault, Schedule},
    steps::Presence,
};
use crate::testing::Request;

/// What can be explored: a `Scenario`, or `Steps`.
pub(super) trait Subject {
    const DEFAULT_DISRUPTIONS: &[Disruption];

    /// Whether its runs are compared, and its progress is shown, without being asked for.
    const IS_AUTOMATIC: bool;

    /// Plays one schedule in a fresh world.
    async fn play(&self, schedule: &Schedule, context: &Context<'_>) -> Outcome;

    /// Every place at which `disruption` can strike.
    fn faults(disruption: Disruption, clean: &Trace) -> Vec<PlannedFault>;
}

/// What the runs of an exploration share.
pub(super) struct Context<'a> {
    pub settings: &'a Settings,
    /// It is `None` for the clean runs, and where nothing is compared.
    pub baseline: Option<&'a Baseline>,
    /// The first clean run, once it is over.
    pub clean: Option<&'a Trace>,
}

/// A run that ended well, or why it did not.
pub(super) type Outcome = Result<Trace, Counterexample>;

/// What happened in a run.
pub(super) struct Trace {
    /// Whether each of the schedule's faults struck.
    pub reached: bool,
    /// Whether it kept to its own namespaces and names, so that other runs may go on beside it.
    pub is_confined: bool,
    pub aliases: Aliases,
    pub steps: Vec<StepTrace>,
}

#[derive(Default)]
pub(super) struct StepTrace {
    /// How the objects that the step names stood before it.
    pub presence: Vec<Presence>,
    pub requests: Vec<Request>,
    /// How many events the watches of each resource delivered.
    pub events: BTreeMap<String, usize>,
    /// The cluster after the step, if it was read.
    pub snapshot: Snapshot,
}

pub(super) async fn explore<S: Subject>(
    subject: &S,
    settings: &Settings,
) -> Result<Exploration, Counterexample> {
    let replay = settings.replay.as_deref().map(parse).transpose()?;
    let mut tally = Tally::new(settings)?;
    let mut context = Context {
        settings,
        baseline: None,
        clean: None,
    };

    let compares = S::IS_AUTOMATIC || settings.compares;
    let mut clean = None;
    let mut baseline = None;
    if compares || replay.is_none() {
        let mut first = subject.play(&Schedule::default(), &context).await?;
        if compares {
            let mut second = subject.play(&Schedule::default(), &context).await?;
            let learnt = Baseline::learn(&mut first, &mut second, &settings.ignored);
            baseline = Some(learnt.map_err(Counterexample::without_a_run)?);
        }
        clean = Some(first);
    }
    context.baseline = baseline.as_ref();
    context.clean = clean.as_ref();

    let mut schedules = Vec::new();
    if let Some(replay) = replay {
        schedules.push(replay);
    } else if let Some(clean) = &clean {
        let disruptions = settings.disruptions.as_deref();
        let disruptions = disruptions.unwrap_or(S::DEFAULT_DISRUPTIONS);
        let faults = disruptions.iter().flat_map(|it| S::faults(*it, clean));
        schedules = plan::schedules(faults.collect(), settings.sample);
    }
    play_all(subject, &schedules, &context, &mut tally).await;
    tally.finish(&schedules)
}

async fn play_all<S: Subject>(
    subject: &S,
    schedules: &[Schedule],
    context: &Context<'_>,
    tally: &mut Tally,
) {
    let settings = context.settings;
    let concurrency = match context.clean {
        Some(clean) if !clean.is_confined => 1,
        _ => settings.concurrency,
    };
    let mut runs = Vec::new();
    for (index, schedule) in schedules.iter().enumerate() {
        runs.push(async move {
            // A run's future is large, so it is made only when its turn comes.
            let outcome = Box::pin(subject.play(schedule, context)).await;
            (index, outcome.map(|trace| trace.reached))
        });
    }
    let mut runs = stream::iter(runs).buffer_unordered(concurrency);

    // Outcomes count in the order of the schedules, and not as they come, so that every exploration
    // reports the same failure.
    let mut early = HashMap::new();
    let mut next = 0;
    while let Some((index, outcome)) = runs.next().await {
        early.insert(index, outcome);
        while let Some(outcome) = early.remove(&next) {
            let schedule = &schedules[next];
            next += 1;
            let word = tally.count(schedule, outcome);
            let line = format!("[{next}/{}] {word}: {schedule}", schedules.len());
            match &settings.progress {
                Some(show) => show.get()(&line),
                None if S::IS_AUTOMATIC => eprintln!("{line}"),
                None => {}
            }
            if !tally.failures.is_empty() && !settings.keeps_going {
                return;
            }
        }
    }
}

/// The outcomes so far.
struct Tally {
    acceptable: Vec<(Schedule, Accepted)>,
    exploration: Exploration,
    failures: Vec<Counterexample>,
}

impl Tally {
    fn new(settings: &Settings) -> Result<Self, Counterexample> {
        let mut acceptable = Vec::new();
        for accepted in &settings.accepted {
            if accepted.reason.trim().is_empty() {
                let problem = format!("{:?} is accepted with no reason", accepted.id);
                return Err(Counterexample::without_a_run(problem));
            }
            acceptable.push((parse(&accepted.id)?, accepted.clone()));
        }
        // Whoever replays a schedule wants to see it fail.
        if settings.replay.is_some() {
            acceptable.clear();
        }
        let exploration = Exploration {
            needless: acceptable.iter().map(|(_, it)| it.id.clone()).collect(),
            ..Exploration::default()
        };
        Ok(Self {
            acceptable,
            exploration,
            failures: Vec::new(),
        })
    }

    /// Counts whether a schedule was reached or how it failed, and gives the word for that.
    fn count(&mut self, schedule: &Schedule, outcome: Result<bool, Counterexample>) -> &str {
        let exploration = &mut self.exploration;
        if matches!(outcome, Ok(false)) {
            exploration.unreached += 1;
            return "not reached";
        }
        exploration.schedules += 1;
        let Err(failure) = outcome else {
            return "passed";
        };
        let mut acceptable = self.acceptable.iter();
        let Some((_, accepted)) = acceptable.find(|(it, _)| schedule.includes(it)) else {
            self.failures.push(failure);
            return "FAILED";
        };
        exploration.needless.retain(|id| *id != accepted.id);
        exploration.accepted.push(Accepted {
            id: schedule.to_string(),
            reason: accepted.reason.clone(),
        });
        "accepted"
    }

    fn finish(mut self, schedules: &[Schedule]) -> Result<Exploration, Counterexample> {
        if !self.failures.is_empty() {
            let mut first = self.failures.remove(0);
            first.later = self.failures;
            return Err(first);
        }
        if self.exploration.schedules == 0 {
            return Err(Counterexample::without_a_run(
                "no fault was injected: does the scenario send its requests through the Faults?",
            ));
        }
        let faults = schedules.iter().flat_map(|schedule| &schedule.0);
        let targets: BTreeSet<_> = faults.map(|fault| &fault.target).collect();
        self.exploration.requests = targets.len();
        Ok(self.exploration)
    }
}

fn parse(id: &str) -> Result<Schedule, Counterexample> {
    let unknown = || Counterexample::without_a_run(format!("{id:?} is not the id of a schedule"));
    Schedule::parse(id).ok_or_else(unknown)
}

/// Turns a panic of the operator or of a check into the problem of its run.
pub(super) async fn catch_panic<T>(
    run: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    let panic = match AssertUnwindSafe(run).catch_unwind().await {
        Ok(result) => return result,
        Err(panic) => panic,
    };
    let message = match panic.downcast_ref::<String>() {
        Some(message) => message.as_str(),
        None => panic.downcast_ref().copied().unwrap_or_default(),
    };
    Err(format!("it panicked: {message}"))
}
