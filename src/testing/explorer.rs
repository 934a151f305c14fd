//! Runs a scenario once for each fault that could hit it.
//!
//! `search` drives an exploration: `plan` makes the `schedule`s from a clean run, and `scenario` or
//! `steps` plays each one, with the `supervisor` in charge of the operator. `compare` sets a run
//! beside the clean ones, and `report` says what came of it all.

mod compare;
mod plan;
mod report;
mod scenario;
mod schedule;
mod search;
mod steps;
mod supervisor;

use std::{fmt, panic::AssertUnwindSafe, time::Duration};

pub use self::{
    report::{Counterexample, Exploration},
    scenario::Scenario,
    schedule::Disruption,
    steps::Steps,
};
use super::WriteRecord;

/// The variable that limits an exploration to one schedule.
const REPLAY: &str = "KUBE_STEADY_REPLAY";

/// Finds the fault that breaks an operator. It records a clean run, and then runs the same again
/// for each [`Disruption`] at each place where that can strike. After each it lifts the fault, lets
/// the operator recover, and checks the result.
///
/// It explores either [`Steps`], which are YAML and need no invariant, or a [`Scenario`], which is
/// code. A request is known by its verb, resource and name, and by how many like it came before.
#[derive(Debug)]
#[must_use]
#[doc(alias("sieve", "chaos", "fault injection"))]
pub struct Explorer<S> {
    scenario: S,
    settings: Settings,
}

#[derive(Debug)]
struct Settings {
    /// `None` leaves the choice to the kind of scenario.
    disruptions: Option<Vec<Disruption>>,
    concurrency: usize,
    patience: Duration,
    quiet: Duration,
    replay: Option<String>,
    compares: bool,
    ignored: Vec<String>,
    invariants: Vec<Callback<Invariant>>,
    keeps_going: bool,
    accepted: Vec<Accepted>,
    sample: Option<Sample>,
    progress: Option<Callback<Progress>>,
}

type Invariant = dyn Fn(&[WriteRecord]) -> Result<(), String> + Send + Sync;
type Progress = dyn Fn(&str) + Send + Sync;

/// A user's closure. The wrapper keeps [`Explorer`] as unwind safe as its scenario.
struct Callback<F: ?Sized>(AssertUnwindSafe<Box<F>>);

#[derive(Clone, Debug)]
struct Accepted {
    id: String,
    reason: String,
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    budget: usize,
    seed: u64,
}

impl<S> Explorer<S> {
    /// An explorer of [`Steps`] or of a [`Scenario`].
    pub fn new(scenario: S) -> Self {
        let settings = Settings {
            disruptions: None,
            concurrency: 8,
            patience: Duration::from_secs(30),
            quiet: Duration::from_secs(1),
            replay: std::env::var(REPLAY).ok().filter(|id| !id.is_empty()),
            compares: false,
            ignored: Vec::new(),
            invariants: Vec::new(),
            keeps_going: false,
            accepted: Vec::new(),
            sample: None,
            progress: None,
        };
        Self { scenario, settings }
    }

    /// Tries only these disruptions, in this order. [`Disruption`] lists the defaults.
    pub fn disruptions(mut self, disruptions: impl IntoIterator<Item = Disruption>) -> Self {
        self.settings.disruptions = Some(disruptions.into_iter().collect());
        self
    }

    /// How many schedules run at once: 8 by default, and at least 1.
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.settings.concurrency = limit.max(1);
        self
    }

    /// How long the operator may take to converge: 30 s by default. It is also what each run costs
    /// that ends in a wrong state.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.settings.patience = patience;
        self
    }

    /// How long the operator must have changed nothing before a run that is compared takes it to be
    /// done: 1 s by default. Set it above the operator's longest grace period or retry delay.
    pub fn quiet(mut self, quiet: Duration) -> Self {
        self.settings.quiet = quiet;
        self
    }

    /// Leaves a field, and all below it, out of the comparison with the clean runs. `path` is as a
    /// failure prints it, such as `status.attempts`, and applies to every object.
    pub fn ignore(mut self, path: impl Into<String>) -> Self {
        self.settings.ignored.push(path.into());
        self
    }

    /// Adds a check of each run's writes, in the order of their answers. It is called when the run
    /// is over, the clean ones included.
    pub fn invariant(
        mut self,
        check: impl Fn(&[WriteRecord]) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        let check: Box<Invariant> = Box::new(check);
        self.settings.invariants.push(Callback::new(check));
        self
    }

    /// Goes on after a failure. The result is still the first one, and [`Counterexample::all`] has
    /// the rest.
    pub fn keep_going(mut self) -> Self {
        self.settings.keeps_going = true;
        self
    }

    /// Lets the schedule with this [id](Counterexample::id) fail, alone or in a pair, as for a race
    /// that no client can close. It still runs, and the [`Exploration`] prints it with the reason.
    /// A [`replay`](Self::replay) accepts nothing.
    pub fn accept(mut self, id: impl Into<String>, reason: impl Into<String>) -> Self {
        self.settings.accepted.push(Accepted {
            id: id.into(),
            reason: reason.into(),
        });
        self
    }

    /// Runs at most `budget` schedules, drawn by `seed`. Half of them pair two faults, and more if
    /// the single faults run out.
    pub fn sample(mut self, budget: usize, seed: u64) -> Self {
        self.settings.sample = Some(Sample { budget, seed });
        self
    }

    /// Calls `show` with a line of text for each schedule that has run. Without this, the lines of
    /// [`Steps`] go to stderr, and a [`Scenario`] shows none.
    pub fn progress(mut self, show: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let show: Box<Progress> = Box::new(show);
        self.settings.progress = Some(Callback::new(show));
        self
    }

    /// Runs only the schedule with this [id](Counterexample::id), as setting `KUBE_STEADY_REPLAY`
    /// does.
    pub fn replay(mut self, id: impl Into<String>) -> Self {
        self.settings.replay = Some(id.into());
        self
    }
}

impl<S: Scenario> Explorer<S> {
    /// Also compares the objects that the operator wrote with those of two clean runs, as is always
    /// done for [`Steps`]. A run with a rival has no clean run like it, and is not compared.
    pub fn compare(mut self) -> Self {
        self.settings.compares = true;
        self
    }

    /// Explores, until the first failure.
    ///
    /// # Errors
    ///
    /// The schedule that failed. A clean run that fails or sends nothing is one too, as is a replay
    /// whose request never comes.
    pub async fn run(&self) -> Result<Exploration, Counterexample> {
        search::explore(&self.scenario, &self.settings).await
    }
}

impl Explorer<Steps<'_>> {
    /// Explores, until the first failure.
    ///
    /// # Errors
    ///
    /// The schedule that failed. A clean run that fails, never stops writing or is unlike the other
    /// is one too, as is a replay whose request never comes.
    pub async fn run(&self) -> Result<Exploration, Counterexample> {
        search::explore(&self.scenario, &self.settings).await
    }
}

impl Settings {
    fn check_invariants(&self, history: &[WriteRecord]) -> Result<(), String> {
        for invariant in &self.invariants {
            invariant.get()(history)?;
        }
        Ok(())
    }
}

impl<F: ?Sized> Callback<F> {
    fn new(closure: Box<F>) -> Self {
        Self(AssertUnwindSafe(closure))
    }

    fn get(&self) -> &F {
        &self.0
    }
}

impl<F: ?Sized> fmt::Debug for Callback<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<closure>")
    }
}
