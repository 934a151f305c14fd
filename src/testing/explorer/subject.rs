//! What the search asks of a scenario, and what it gets back from a run.

use std::{collections::BTreeMap, panic::AssertUnwindSafe};

use futures::FutureExt;

use super::{
    compare::{Aliases, Baseline, Snapshot},
    disruption::Disruption,
    report::{Counterexample, Problem},
    schedule::{PlannedFault, Schedule},
    settings::ExplorerSettings,
};
use crate::testing::Request;

/// What can be explored: a `Scenario`, or `Steps`.
pub(super) trait Subject {
    /// Plays one schedule in a fresh world.
    async fn play(
        &self,
        schedule: &Schedule,
        known: Knowledge<'_>,
    ) -> Result<Trace, Counterexample>;

    /// Every place at which `disruption` can strike.
    fn faults(disruption: Disruption, clean: &Trace) -> Vec<PlannedFault>;
}

/// What a run knows from the user and from the clean runs before it.
#[derive(Clone, Copy)]
pub(super) struct Knowledge<'a> {
    pub settings: &'a ExplorerSettings,
    /// The first clean run, once it is over.
    pub clean: Option<&'a Trace>,
    /// It is there once both clean runs are over.
    pub baseline: Option<&'a Baseline>,
    /// Whether new pods start only once the operator has done all that it will do without them.
    pub has_slow_pods: bool,
}

/// What happened in a run.
pub(super) struct Trace {
    /// Whether each of the schedule's faults struck.
    pub reached: bool,
    /// How many such runs go on side by side.
    pub concurrency: usize,
    /// Whether the operator wrote after its drivers had said that no work was left.
    pub has_other_tasks: bool,
    /// Whether there was a claim after any step.
    pub has_claims: bool,
    /// Whether it has pods or workloads, on a control plane where no pod runs.
    pub lacks_nodes: bool,
    /// Whether it has pods or workloads that a later step could roll out.
    pub has_rollouts: bool,
    pub aliases: Aliases,
    pub steps: Vec<StepTrace>,
}

impl Trace {
    /// The resources that were watched, and had no event in any step.
    pub(super) fn silent_resources(&self) -> Vec<String> {
        let mut totals: BTreeMap<String, usize> = BTreeMap::new();
        for (resource, count) in self.steps.iter().flat_map(|step| &step.events) {
            *totals.entry(resource.clone()).or_default() += count;
        }
        totals.retain(|_, total| *total == 0);
        totals.into_keys().collect()
    }
}

#[derive(Default)]
pub(super) struct StepTrace {
    /// How the objects that the step names stood before it.
    pub presence: Vec<Existence>,
    pub requests: Vec<Request>,
    /// The operator's writes, each with whether it was served and changed nothing.
    pub attempts: Vec<(Request, bool)>,
    /// How many events the watches of each resource delivered.
    pub events: BTreeMap<String, usize>,
    /// The cluster after the step.
    pub snapshot: Snapshot,
}

/// How an object stands in the cluster.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Existence {
    Absent,
    Live,
    Terminating,
}

/// How many runs go on side by side, unless something calls for another number.
pub(super) const CONCURRENCY: usize = 8;

/// Turns a panic of the operator or of a check into the problem of its run.
pub(super) async fn catch_panic<T>(
    run: impl Future<Output = Result<T, Problem>>,
) -> Result<T, Problem> {
    let panic = match AssertUnwindSafe(run).catch_unwind().await {
        Ok(result) => return result,
        Err(panic) => panic,
    };
    let message = match panic.downcast_ref::<String>() {
        Some(message) => message.as_str(),
        None => panic.downcast_ref().copied().unwrap_or_default(),
    };
    Err(format!("it panicked: {message}").into())
}
