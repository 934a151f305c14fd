//! Runs a scenario once for each of its requests and each fault.

mod run;
mod schedule;

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    time::Duration,
};

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream};

pub use self::schedule::Disruption;
use self::{
    run::{Outcome, Run},
    schedule::Schedule,
};
use super::{Faults, Request};

/// The variable that limits [`Explorer::run`] to one schedule.
const REPLAY: &str = "KUBE_STEADY_REPLAY";

/// A situation, an operator that should bring it in order, and what must not happen on the way.
///
/// Its methods are test code, and may panic: after `arrange` that is a [`Counterexample`]. All but
/// `run` use a client of their own, so that no fault hits them.
#[async_trait]
pub trait Scenario: Send + Sync {
    /// What one run works on, such as its namespace.
    type World: Send + Sync;

    /// Sets up a fresh world. Several exist at once, so give each a namespace of its own, and the
    /// same object names in each.
    async fn arrange(&self) -> Self::World;

    /// The operator's process: build everything anew on [`Faults::client`], and reconcile. It may
    /// run for ever. If it returns it is started again, and a crash drops it. Give its requests
    /// short deadlines, or each hang will take that long. The timeouts of a `kube::Config` sit below
    /// the faults, and do not count.
    async fn run(&self, world: &Self::World, faults: Faults);

    /// Someone else's change, of the kind that makes a stale view dangerous.
    async fn rival(&self, world: &Self::World);

    /// Whether the work is done, with or without the rival's change.
    async fn converged(&self, world: &Self::World) -> bool;

    /// The invariant, checked after recovery. Test for damage that lasts: a changed UID shows a
    /// delete, even if the object is back.
    async fn check(&self, world: &Self::World) -> Result<(), String>;
}

/// Finds the fault that breaks an operator. It records a clean run of a [`Scenario`], and then runs
/// it again for each request and each [`Disruption`]. After each it lifts the fault, lets the
/// operator recover, and checks convergence and the invariant.
///
/// A request is known by its verb, resource and name, and by how many like it came before.
#[derive(Debug)]
#[must_use]
pub struct Explorer<S> {
    scenario: S,
    disruptions: Vec<Disruption>,
    concurrency: usize,
    patience: Duration,
    replay: Option<String>,
}

/// What an exploration that found nothing covered.
#[derive(Clone, Debug)]
pub struct Exploration {
    requests: usize,
    schedules: usize,
    unreached: usize,
}

/// A schedule under which the scenario fails. It prints the request, the fault, the requests that
/// led there, and how to replay it.
#[derive(Clone)]
pub struct Counterexample {
    schedule: Option<Schedule>,
    problem: String,
    requests: Vec<Request>,
}

impl<S: Scenario> Explorer<S> {
    /// An explorer with every disruption.
    pub fn new(scenario: S) -> Self {
        let replay = std::env::var(REPLAY).ok().filter(|id| !id.is_empty());
        Self {
            scenario,
            disruptions: Disruption::ALL.to_vec(),
            concurrency: 8,
            patience: Duration::from_secs(30),
            replay,
        }
    }

    /// Tries only these disruptions, in this order.
    pub fn disruptions(mut self, disruptions: impl IntoIterator<Item = Disruption>) -> Self {
        self.disruptions = disruptions.into_iter().collect();
        self
    }

    /// How many schedules run at once: 8 by default, and at least 1.
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.concurrency = limit.max(1);
        self
    }

    /// How long the operator may take to converge: 30 s by default.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Runs only the schedule with this [id](Counterexample::id), as setting `KUBE_STEADY_REPLAY` does.
    pub fn replay(mut self, id: impl Into<String>) -> Self {
        self.replay = Some(id.into());
        self
    }

    /// Explores, until the first failure.
    ///
    /// # Errors
    ///
    /// The schedule that failed. A clean run that fails or sends nothing is one too, as is a replay
    /// whose request never comes.
    pub async fn run(&self) -> Result<Exploration, Counterexample> {
        let nothing = |problem: String| Counterexample {
            schedule: None,
            problem,
            requests: Vec::new(),
        };
        let schedules = match &self.replay {
            Some(id) => vec![
                Schedule::parse(id)
                    .ok_or_else(|| nothing(format!("{id:?} is not the id of a schedule")))?,
            ],
            None => Schedule::all(&self.try_schedule(None).await?.requests, &self.disruptions),
        };
        let requests = schedules
            .iter()
            .map(|schedule| &schedule.point)
            .collect::<BTreeSet<_>>()
            .len();
        let runs: Vec<_> = (0..)
            .zip(&schedules)
            .map(|(at, it)| self.try_schedule(Some(it)).map(move |it| (at, it)))
            .collect();
        let (mut outcomes, mut reached) =
            (stream::iter(runs).buffer_unordered(self.concurrency), 0);
        // Outcomes count in the order of the schedules, so that every run reports the same failure.
        let (mut early, mut next) = (HashMap::new(), 0_usize);
        while let Some((at, outcome)) = outcomes.next().await {
            early.insert(at, outcome.map(|it| it.reached));
            while let Some(outcome) = early.remove(&next) {
                (reached, next) = (reached + usize::from(outcome?), next + 1);
            }
        }
        if reached == 0 {
            return Err(nothing(
                "no fault was injected: does the scenario send its requests through the Faults?"
                    .into(),
            ));
        }
        Ok(Exploration {
            requests,
            schedules: reached,
            unreached: schedules.len() - reached,
        })
    }

    async fn try_schedule(&self, schedule: Option<&Schedule>) -> Result<Outcome, Counterexample> {
        let world = self.scenario.arrange().await;
        let mut outcome = Run::new(&self.scenario, &world, self.patience)
            .play(schedule)
            .await;
        match outcome.problem.take() {
            Some(problem) => Err(Counterexample {
                schedule: schedule.cloned(),
                problem,
                requests: outcome.requests,
            }),
            None => Ok(outcome),
        }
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
        let Self {
            requests,
            schedules,
            unreached,
        } = self;
        write!(
            f,
            "{schedules} schedules over {requests} requests passed; in {unreached} more the request never came"
        )
    }
}

impl Counterexample {
    /// The schedule's id, for [`Explorer::replay`]. `None` if it failed with no fault at all.
    pub fn id(&self) -> Option<String> {
        self.schedule.as_ref().map(Schedule::to_string)
    }

    /// What the invariant said, or that the operator did not converge.
    pub fn problem(&self) -> &str {
        &self.problem
    }
}

impl fmt::Display for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 60;
        writeln!(f, "{}", self.problem)?;
        match &self.schedule {
            Some(schedule) => {
                writeln!(
                    f,
                    "  request: {}\n  fault:   {}",
                    schedule.point.describe(),
                    schedule.disruption.describe()
                )?;
                writeln!(f, "  replay:  run this test with {REPLAY}='{schedule}'")?;
            }
            None => writeln!(f, "  with no fault injected")?,
        }
        write!(f, "  the first of {} requests:", self.requests.len())?;
        self.requests
            .iter()
            .take(SHOWN)
            .try_for_each(|request| write!(f, "\n    {request}"))
    }
}

/// Readable, because `unwrap` prints it.
impl fmt::Debug for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Counterexample {}
