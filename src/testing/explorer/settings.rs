//! What the user has chosen for an exploration.

use std::{fmt, panic::AssertUnwindSafe, time::Duration};

use super::disruption::Disruption;
use crate::testing::WriteRecord;

/// The variable that limits an exploration to one schedule.
pub(super) const REPLAY: &str = "KUBE_STEADY_REPLAY";

/// The methods of `Explorer` describe the fields.
#[derive(Debug)]
pub(super) struct ExplorerSettings {
    pub disruptions: Vec<Disruption>,
    pub concurrency: Option<usize>,
    pub patience: Duration,
    pub quiet: Duration,
    pub replay: Option<String>,
    pub ignored: Vec<String>,
    pub expendable: Vec<String>,
    pub invariants: Vec<Callback<Invariant>>,
    pub keeps_going: bool,
    pub accepted: Vec<Accepted>,
    pub sample: Option<ScheduleSample>,
    pub progress: Callback<Progress>,
}

pub(super) type Invariant = dyn Fn(&[WriteRecord]) -> Result<(), String> + Send + Sync;
pub(super) type Progress = dyn Fn(&str) + Send + Sync;

/// A user's closure. The wrapper keeps an `Explorer` as unwind safe as its scenario.
pub(super) struct Callback<F: ?Sized>(AssertUnwindSafe<Box<F>>);

#[derive(Clone, Debug)]
pub(super) struct Accepted {
    pub id: String,
    pub reason: String,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ScheduleSample {
    pub budget: usize,
    pub seed: u64,
}

impl ExplorerSettings {
    pub(super) fn new() -> Self {
        let to_stderr: Box<Progress> = Box::new(|line| eprintln!("{line}"));
        Self {
            disruptions: Disruption::ALL.to_vec(),
            concurrency: None,
            patience: Duration::from_secs(30),
            quiet: Duration::from_secs(1),
            replay: std::env::var(REPLAY).ok().filter(|id| !id.is_empty()),
            ignored: Vec::new(),
            expendable: Vec::new(),
            invariants: Vec::new(),
            keeps_going: false,
            accepted: Vec::new(),
            sample: None,
            progress: Callback::new(to_stderr),
        }
    }

    pub(super) fn check_invariants(&self, history: &[WriteRecord]) -> Result<(), String> {
        self.invariants.iter().try_for_each(|it| it.get()(history))
    }

    pub(super) fn show_progress(&self, line: &str) {
        self.progress.get()(line);
    }
}

impl<F: ?Sized> Callback<F> {
    pub(super) fn new(closure: Box<F>) -> Self {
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
