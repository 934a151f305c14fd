//! One exploration: two clean runs, a run with slow pods, and then a run for each schedule.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, stream};

use super::{
    compare::Baseline,
    plan,
    report::{Counterexample, Exploration},
    schedule::Schedule,
    settings::{Accepted, ExplorerSettings},
    subject::{Knowledge, Subject},
};

pub(super) async fn explore<S: Subject>(
    subject: &S,
    settings: &ExplorerSettings,
) -> Result<Exploration, Counterexample> {
    let replay = settings.replay.as_deref().map(parse).transpose()?;
    let mut tally = Tally::new(settings)?;

    let no_fault = Schedule::default();
    let nothing = Knowledge {
        settings,
        clean: None,
        baseline: None,
        has_slow_pods: false,
    };
    let mut clean = Box::pin(subject.play(&no_fault, nothing)).await?;
    let known = Knowledge {
        clean: Some(&clean),
        ..nothing
    };
    let mut second = Box::pin(subject.play(&no_fault, known)).await?;
    clean.has_other_tasks |= second.has_other_tasks;
    tally.exploration.lacks_nodes = clean.lacks_nodes;
    let mut last_records = clean
        .steps
        .last()
        .into_iter()
        .flat_map(|it| &it.snapshot.records);
    tally.exploration.lacks_writes = !last_records.any(|it| it.by_operator());

    // The stand-in's pods start at once, so an operator that does not wait for a rollout could win the race.
    if clean.has_rollouts && replay.is_none() {
        let slow = Knowledge {
            clean: Some(&clean),
            has_slow_pods: true,
            ..nothing
        };
        Box::pin(subject.play(&no_fault, slow))
            .await
            .map_err(Counterexample::with_slow_pods)?;
    }

    let runs = [&mut clean, &mut second].map(|run| {
        let snapshots = run.steps.iter().map(|step| &step.snapshot);
        (&mut run.aliases, snapshots.collect())
    });
    let baseline = Baseline::learn(runs, &settings.ignored)
        .map_err(|difference| Counterexample::new(&no_fault, difference.into(), String::new()))?;

    let schedules = match replay {
        Some(replay) => vec![replay],
        None => {
            let faults = settings
                .disruptions
                .iter()
                .flat_map(|it| S::faults(*it, &clean));
            plan::schedules(faults.collect(), settings.sample)
        }
    };
    let known = Knowledge {
        clean: Some(&clean),
        baseline: Some(&baseline),
        ..nothing
    };
    play_all(subject, &schedules, known, clean.concurrency, &mut tally).await;
    tally.finish(&schedules, settings)
}

async fn play_all<S: Subject>(
    subject: &S,
    schedules: &[Schedule],
    known: Knowledge<'_>,
    concurrency: usize,
    tally: &mut Tally,
) {
    let settings = known.settings;
    let mut runs = Vec::new();
    for (index, schedule) in schedules.iter().enumerate() {
        runs.push(async move {
            // A run's future is large, so it is made only when the run begins.
            let outcome = Box::pin(subject.play(schedule, known)).await;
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
            settings.show_progress(&line);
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
    fn new(settings: &ExplorerSettings) -> Result<Self, Counterexample> {
        let mut acceptable = Vec::new();
        for accepted in &settings.accepted {
            if accepted.reason.trim().is_empty() {
                let problem = format!("{:?} is accepted with no reason", accepted.id);
                return Err(Counterexample::in_setup(problem));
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

    fn finish(
        mut self,
        schedules: &[Schedule],
        settings: &ExplorerSettings,
    ) -> Result<Exploration, Counterexample> {
        if !self.failures.is_empty() {
            let mut first = self.failures.remove(0);
            first.later = self.failures;
            return Err(first);
        }
        if self.exploration.schedules == 0 {
            let cause = match &settings.replay {
                Some(id) => format!("the run never came to {id:?}"),
                None => "no request of the operator reached the explorer, or no chosen disruption \
                         applies"
                    .to_owned(),
            };
            return Err(Counterexample::in_setup(format!(
                "no fault was injected: {cause}"
            )));
        }
        let faults = schedules.iter().flat_map(|schedule| &schedule.0);
        let targets: BTreeSet<_> = faults.map(|fault| &fault.target).collect();
        self.exploration.requests = targets.len();
        Ok(self.exploration)
    }
}

fn parse(id: &str) -> Result<Schedule, Counterexample> {
    let unknown = || Counterexample::in_setup(format!("{id:?} is not the id of a schedule"));
    Schedule::parse(id).ok_or_else(unknown)
}
