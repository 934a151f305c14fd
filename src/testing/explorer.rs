//! Runs a scenario once for each fault that could hit it.
//!
//! 1. `search.rs` plays the scenario twice with no fault. From these clean runs it learns a baseline
//!    (`compare.rs`), and lists the places at which each disruption can strike (`plan.rs`).
//! 2. It then plays the scenario once for each schedule (`schedule.rs`). `steps.rs` and `scenario.rs`
//!    each play one kind of scenario, and `subject.rs` has what the search asks of both.
//! 3. In each run, `supervisor.rs` keeps the operator going and injects the faults. `drift.rs` makes
//!    the outside edits.
//! 4. After each step, `judge.rs` waits until the operator (`rest.rs`) and the cluster (`cluster.rs`)
//!    are done. It compares the objects with the baseline, and looks for harm (`harm.rs`).
//! 5. `report.rs` has the result.

mod cluster;
mod compare;
mod disruption;
mod drift;
mod harm;
mod judge;
mod plan;
mod points;
mod report;
mod rest;
mod scenario;
mod schedule;
mod search;
mod settings;
mod steps;
mod subject;
mod supervisor;

use std::time::Duration;

use self::settings::{Accepted, Callback, ExplorerSettings, Invariant, Progress, ScheduleSample};
pub use self::{
    disruption::Disruption,
    report::{Counterexample, Exploration},
    scenario::Scenario,
    steps::Steps,
};
use super::WriteRecord;

/// Finds the fault that breaks an operator. It records two clean runs, and then runs the same again
/// for each [`Disruption`] at each place where that can strike. After each it lifts the fault, and
/// lets the operator recover.
///
/// A run fails if it ends unlike the clean runs, if the operator never stops writing, or if it does
/// harm: the operator removes something that a running pod needs, or a claim is lost while its
/// parent lives on.
///
/// It explores either [`Steps`], which are YAML, or a [`Scenario`], which is code. A request is
/// known by its verb, resource and name, and by how many like it came before.
#[derive(Debug)]
#[must_use]
#[doc(alias("sieve", "chaos", "fault injection"))]
pub struct Explorer<S> {
    scenario: S,
    settings: ExplorerSettings,
}

impl<S> Explorer<S> {
    /// An explorer of [`Steps`] or of a [`Scenario`].
    pub fn new(scenario: S) -> Self {
        Self {
            scenario,
            settings: ExplorerSettings::new(),
        }
    }

    /// Tries only these disruptions, in this order. By default it tries all that apply.
    pub fn disruptions(mut self, disruptions: impl IntoIterator<Item = Disruption>) -> Self {
        self.settings.disruptions = disruptions.into_iter().collect();
        self
    }

    /// How many schedules run at once, and at least 1. The default is 8. For a
    /// [command](Steps::command) it is 1, because two copies of a program may want the same port.
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.settings.concurrency = Some(limit.max(1));
        self
    }

    /// How long the operator may take to converge: 30 s by default. It is also what each run costs
    /// that ends in a wrong state.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.settings.patience = patience;
        self
    }

    /// How long the operator must have changed nothing before it counts as done: 1 s by default. Set
    /// it above the operator's longest grace period or retry delay.
    ///
    /// An operator on this crate's [`Driver`](crate::Driver) is asked instead, and is done once it
    /// has no reconcile due within this time. The first clean run still waits, to see whether the
    /// operator has other tasks that write.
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

    /// Says that it is no harm to remove or lose this object, such as a claim that only holds a
    /// cache. `object` is a resource and a name, as in `persistentvolumeclaims cache-0`. A `*` at the
    /// end stands for the rest of a name.
    pub fn expendable(mut self, object: impl Into<String>) -> Self {
        self.settings.expendable.push(object.into());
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
        self.settings.sample = Some(ScheduleSample { budget, seed });
        self
    }

    /// Calls `show` with a line of text for each schedule that has run. By default the lines go to
    /// stderr.
    pub fn progress(mut self, show: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let show: Box<Progress> = Box::new(show);
        self.settings.progress = Callback::new(show);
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
    /// Explores, until the first failure.
    ///
    /// # Errors
    ///
    /// The schedule that failed. A clean run that fails, sends nothing or is unlike the other is one
    /// too, as is a replay whose request never comes.
    pub async fn run(&self) -> Result<Exploration, Counterexample> {
        search::explore(&self.scenario, &self.settings).await
    }
}

impl Explorer<Steps<'_>> {
    /// Explores, until the first failure.
    ///
    /// # Errors
    ///
    /// The schedule that failed. A clean run that fails, sends nothing or is unlike the other is one
    /// too, as is a replay whose request never comes.
    pub async fn run(&self) -> Result<Exploration, Counterexample> {
        let prepared = self.scenario.prepare().await;
        let prepared = prepared.map_err(Counterexample::in_setup)?;
        search::explore(&prepared, &self.settings).await
    }
}
