//! A scenario that is written as YAML.

mod run;

use std::{fmt, rc::Rc};

use futures::{FutureExt, future::LocalBoxFuture};
use kube_client::Client;

pub(super) use self::run::Presence;
use super::{
    Disruption, plan,
    schedule::{PlannedFault, Schedule},
    search::{Context, Outcome, Subject, Trace},
};
use crate::testing::ControlPlane;

/// A scenario that needs no invariant: an operator, and YAML to apply or delete, step by step.
///
/// After each step the [`Explorer`](super::Explorer) compares the objects that were written with
/// those of two clean runs, and masks what differs between the two. A run fails if they differ, if
/// an object was created or deleted more often, if one was deleted and then made again as it was,
/// if one was not replaced when it should have been, or if the operator never stops writing.
///
/// ```no_run
/// # async fn operator(client: kube::Client, namespace: String) {}
/// # const CRD: &str = "";
/// use kube_steady::testing::{ControlPlane, Explorer, Steps};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let plane = ControlPlane::shared().await?;
/// plane.apply(CRD).await?;
/// let app = |replicas| {
///     let head = "apiVersion: example.com/v1\nkind: App\nmetadata: {name: web}";
///     format!("{head}\nspec: {{replicas: {replicas}}}")
/// };
/// let steps = Steps::new(plane, operator).apply(app(2)).apply(app(1)).delete(app(1));
/// Explorer::new(steps).run().await?;
/// # Ok(()) }
/// ```
///
/// Each run has a new namespace. An object that names none is put there, and `$NAMESPACE` in the
/// YAML stands for its name. Runs go side by side if they keep to namespaces and cluster-scoped
/// objects with that in their names. Otherwise, as when the operator watches the whole cluster,
/// they take turns, and each removes what it made; no other test may then use the same kinds on
/// that control plane.
///
/// The explorer plays the garbage collector: after a step it deletes each object whose owners are
/// all gone.
#[must_use]
pub struct Steps<'a> {
    plane: &'a ControlPlane,
    operator: Box<dyn Fn(Client, String) -> LocalBoxFuture<'a, ()> + 'a>,
    steps: Vec<Step>,
}

struct Step {
    verb: Verb,
    yaml: String,
}

#[derive(Clone, Copy)]
enum Verb {
    Apply,
    Delete,
}

impl<'a> Steps<'a> {
    /// No steps yet. [Apply](ControlPlane::apply) the CRDs to `plane` before exploring.
    ///
    /// `operator` is the operator's process, which starts once the first step is made. It is given
    /// a client with every right and the run's namespace, which is also the client's default. If it
    /// returns or crashes, that client is cut off in whichever task, and it is started again.
    pub fn new(plane: &'a ControlPlane, operator: impl AsyncFn(Client, String) + 'a) -> Self {
        let operator = Rc::new(operator);
        let start = move |client, namespace| {
            let operator = operator.clone();
            async move { operator(client, namespace).await }.boxed_local()
        };
        Self {
            plane,
            operator: Box::new(start),
            steps: Vec::new(),
        }
    }

    /// Adds a step that applies the objects in some YAML or JSON. It is a server-side apply, so it
    /// removes a field that an earlier step set and this one leaves out.
    pub fn apply(self, yaml: impl Into<String>) -> Self {
        self.with(Verb::Apply, yaml.into())
    }

    /// Adds a step that deletes the objects in some YAML or JSON, if they exist. Each needs only
    /// its `apiVersion`, `kind` and name.
    pub fn delete(self, yaml: impl Into<String>) -> Self {
        self.with(Verb::Delete, yaml.into())
    }

    fn with(mut self, verb: Verb, yaml: String) -> Self {
        self.steps.push(Step { verb, yaml });
        self
    }
}

impl Subject for Steps<'_> {
    // A hang is left out because kube's client has no deadline, so it would stop most operators.
    const DEFAULT_DISRUPTIONS: &'static [Disruption] = &[
        Disruption::Lag,
        Disruption::Coalesce,
        Disruption::Crash,
        Disruption::CrashAfter,
        Disruption::LostReply,
        Disruption::ServerError,
    ];
    const IS_AUTOMATIC: bool = true;

    async fn play(&self, schedule: &Schedule, context: &Context<'_>) -> Outcome {
        run::play(self, schedule, context).await
    }

    fn faults(disruption: Disruption, clean: &Trace) -> Vec<PlannedFault> {
        if disruption.strikes_a_watch() {
            let events: Vec<_> = clean.steps.iter().map(|step| &step.events).collect();
            return plan::at_watches(disruption, &events);
        }
        // The other disruptions that span a change need a rival.
        if disruption.spans_a_change() {
            return Vec::new();
        }
        let aliases = Some(&clean.aliases);
        let mut faults = Vec::new();
        for (number, step) in (1..).zip(&clean.steps) {
            let step_faults = plan::at_requests(disruption, &step.requests, Some(number), aliases);
            faults.extend(step_faults);
        }
        faults
    }
}

/// It leaves out the YAML, which may hold a Secret.
impl fmt::Debug for Steps<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps")
            .field("steps", &self.steps.len())
            .finish_non_exhaustive()
    }
}
