//! What an exploration gives back.

use std::fmt;

use super::{Accepted, REPLAY, schedule::Schedule};
use crate::testing::{Request, WriteRecord};

/// How many requests or writes a failure prints.
const SHOWN: usize = 60;

/// What an exploration that found nothing covered.
#[derive(Clone, Debug, Default)]
pub struct Exploration {
    pub(super) requests: usize,
    pub(super) schedules: usize,
    pub(super) unreached: usize,
    /// The schedules that failed, and were let off.
    pub(super) accepted: Vec<Accepted>,
    /// The ids that were accepted, and did not fail.
    pub(super) needless: Vec<String>,
}

/// A schedule under which the scenario fails. It prints the request, the fault, the requests that
/// led there, and how to replay it.
#[derive(Clone, thiserror::Error)]
pub struct Counterexample {
    schedule: Schedule,
    problem: String,
    /// What led there, as it is printed.
    trail: String,
    /// The failures that came after it, if the exploration kept going.
    pub(super) later: Vec<Counterexample>,
}

impl Exploration {
    /// How many distinct schedules ran, each with its fault injected.
    pub fn schedules(&self) -> usize {
        self.schedules
    }
}

impl fmt::Display for Exploration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let passed = self.schedules - self.accepted.len();
        write!(
            f,
            "{passed} schedules over {} requests passed; ",
            self.requests
        )?;
        write!(f, "in {} more the request never came", self.unreached)?;
        for Accepted { id, reason } in &self.accepted {
            write!(f, "\n  failed, and is accepted: {id} ({reason})")?;
        }
        for id in &self.needless {
            write!(f, "\n  is accepted, but did not fail: {id}")?;
        }
        Ok(())
    }
}

impl Counterexample {
    pub(super) fn new(schedule: &Schedule, problem: String, trail: String) -> Self {
        Self {
            schedule: schedule.clone(),
            problem,
            trail,
            later: Vec::new(),
        }
    }

    /// A failure of the exploration itself, and not of one run.
    pub(super) fn without_a_run(problem: impl Into<String>) -> Self {
        Self::new(&Schedule::default(), problem.into(), String::new())
    }

    /// The schedule's id, for [`Explorer::replay`](super::Explorer::replay). `None` if it failed
    /// with no fault at all.
    pub fn id(&self) -> Option<String> {
        if self.schedule.0.is_empty() {
            return None;
        }
        Some(self.schedule.to_string())
    }

    /// What the invariant said, how the run differs from a clean one, or that the operator did not
    /// converge.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// This failure, and those that [`keep_going`](super::Explorer::keep_going) found after it.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.later)
    }
}

/// The trail of a run whose history was not kept.
pub(super) fn first_requests(requests: &[Request]) -> String {
    let mut trail = format!("\n  the first of {} requests:", requests.len());
    for request in requests.iter().take(SHOWN) {
        trail += &format!("\n    {request}");
    }
    trail
}

/// The trail of a run that stopped where it went wrong, so that its end matters most.
pub(super) fn last_writes(writes: &[WriteRecord]) -> String {
    let mut trail = format!("\n  the last of {} writes:", writes.len());
    for write in &writes[writes.len().saturating_sub(SHOWN)..] {
        trail += &format!("\n    {write}");
    }
    trail
}

impl fmt::Display for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem)?;
        for fault in &self.schedule.0 {
            write!(f, "\n  request: {}", fault.target.describe())?;
            write!(f, "\n  fault:   {}", fault.disruption.describe())?;
        }
        match self.id() {
            Some(id) => write!(f, "\n  replay:  run this test with {REPLAY}='{id}'")?,
            None => write!(f, "\n  with no fault injected")?,
        }
        f.write_str(&self.trail)?;
        for later in &self.later {
            write!(f, "\n\nalso failed: {}\n{}", later.schedule, later.problem)?;
        }
        Ok(())
    }
}

/// It is the same as `Display`, because `unwrap` prints it.
impl fmt::Debug for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
