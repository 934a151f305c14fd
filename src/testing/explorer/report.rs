//! What an exploration gives back.

use std::fmt;

use super::{
    schedule::{FaultTarget, Schedule},
    settings::{Accepted, REPLAY},
};
use crate::testing::{Request, WriteRecord};

/// How many requests or writes a failure prints.
const SHOWN: usize = 60;

/// What an exploration that found nothing covered.
#[derive(Clone, Debug, Default)]
pub struct Exploration {
    pub(super) requests: usize,
    pub(super) schedules: usize,
    pub(super) unreached: usize,
    /// The schedules that failed, and are accepted.
    pub(super) accepted: Vec<Accepted>,
    /// The ids that were accepted, and did not fail.
    pub(super) needless: Vec<String>,
    /// Whether the scenario has pods or workloads, on a control plane where no pod runs.
    pub(super) lacks_nodes: bool,
    /// Whether the operator wrote nothing in a clean run.
    pub(super) lacks_writes: bool,
}

/// A schedule under which the scenario fails. It prints the request, the fault, the requests that
/// led there, and how to replay it.
#[derive(Clone, thiserror::Error)]
pub struct Counterexample {
    schedule: Schedule,
    problem: String,
    /// What led there, as it is printed.
    trail: String,
    is_setup_error: bool,
    /// The failures that came after it, if the exploration kept going.
    pub(super) later: Vec<Counterexample>,
}

/// Why a run failed.
pub(super) enum Problem {
    /// The operator did something wrong.
    Finding(String),
    /// The run could not be played, as when the server does not accept a step.
    Setup(String),
}

impl From<String> for Problem {
    fn from(finding: String) -> Self {
        Self::Finding(finding)
    }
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
        if self.lacks_writes {
            f.write_str("\n  the operator wrote nothing in a clean run: check that it watches the namespace of the objects")?;
        }
        if self.lacks_nodes {
            f.write_str(
                "\n  no pod ran, so harm to pods was not checked: use \
                 ControlPlane::start_with_nodes",
            )?;
        }
        Ok(())
    }
}

impl Counterexample {
    pub(super) fn new(schedule: &Schedule, problem: Problem, trail: String) -> Self {
        let is_setup_error = matches!(problem, Problem::Setup(_));
        let (Problem::Finding(problem) | Problem::Setup(problem)) = problem;
        Self {
            is_setup_error,
            schedule: schedule.clone(),
            problem,
            trail,
            later: Vec::new(),
        }
    }

    pub(super) fn with_slow_pods(mut self) -> Self {
        self.problem += "\n  in a run whose new pods were slow to start";
        self
    }

    /// A failure of the exploration itself, and not of one run.
    pub(super) fn in_setup(problem: impl fmt::Display) -> Self {
        Self::new(
            &Schedule::default(),
            Problem::Setup(problem.to_string()),
            String::new(),
        )
    }

    /// Whether the exploration could not be carried out, so that this says nothing about the
    /// operator. Examples are invalid YAML, a command that does not start, and an unknown id.
    pub fn is_setup_error(&self) -> bool {
        self.is_setup_error
    }

    /// The schedule's id, for [`Explorer::replay`](super::Explorer::replay). `None` if it failed
    /// with no fault at all.
    pub fn id(&self) -> Option<String> {
        if self.schedule.is_clean() {
            return None;
        }
        Some(self.schedule.to_string())
    }

    /// The harm that was done, how the run differs from a clean one, what an invariant said, or that
    /// the operator did not converge.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// This failure, and those that [`keep_going`](super::Explorer::keep_going) found after it.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.later)
    }
}

/// The trail of a `Scenario`, whose faults may strike any request.
pub(super) fn first_requests(requests: &[Request]) -> String {
    let mut trail = format!("\n  the first of {} requests:", requests.len());
    for request in requests.iter().take(SHOWN) {
        trail += &format!("\n    {request}");
    }
    trail
}

/// The trail of a run that stopped where it went wrong, so that its end matters most.
pub(super) fn last_writes(writes: &[WriteRecord]) -> String {
    if writes.is_empty() {
        return String::new();
    }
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
            let heading = match fault.target {
                FaultTarget::Object(_) => "object: ",
                _ => "request:",
            };
            write!(f, "\n  {heading} {}", fault.target.describe())?;
            write!(f, "\n  fault:   {}", fault.disruption.describe())?;
        }
        match self.id() {
            Some(id) => write!(f, "\n  replay:  run this again with {REPLAY}='{id}'")?,
            None if self.is_setup_error => {}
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
