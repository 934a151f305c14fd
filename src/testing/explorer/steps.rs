//! A scenario that is written as YAML.
//!
//! `script.rs` has the steps, and `playback.rs` plays them under one schedule. `launcher.rs` starts
//! the operator. If that is a program, `proxy.rs` stands between it and the API server.

mod cleanup;
mod launcher;
mod playback;
mod proxy;
mod reviews;
mod script;

use std::{fmt, process::Command, rc::Rc};

use futures::FutureExt;
use kube_client::Client;

use self::{
    launcher::Launcher,
    playback::PreparedSteps,
    script::{UserStep, Verb},
};
use crate::{
    Error, Result,
    testing::{ControlPlane, yaml},
};

/// A scenario that needs no invariant: an operator, and YAML to apply or delete, step by step.
///
/// After each step the [`Explorer`](super::Explorer) looks for harm, and compares the objects that
/// were written with those of two clean runs. A run fails if they differ, if an object was created
/// or deleted more often, if one was deleted and then made again as it was, if one was not replaced
/// when it should have been, or if the operator never stops writing.
///
/// ```no_run
/// # async fn operator(client: kube::Client, namespace: String) {}
/// # const CRD: &str = "";
/// use kube_steady::testing::{ControlPlane, Explorer, Steps};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let plane = ControlPlane::shared_with_nodes().await?;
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
/// they go one at a time, and each removes what it made; no other test may then use the same kinds on
/// that control plane.
///
/// Use a control plane [with nodes](ControlPlane::start_with_nodes), so that workloads roll out and
/// harm to pods can be seen. On one without, the explorer starts the real garbage collector and the
/// controller that lets a deleted claim go. Both then run for as long as that control plane does.
#[must_use]
pub struct Steps<'a> {
    plane: &'a ControlPlane,
    launcher: Launcher<'a>,
    steps: Vec<UserStep>,
}

impl<'a> Steps<'a> {
    /// No steps yet. [Apply](ControlPlane::apply) the CRDs to `plane` before exploring.
    ///
    /// `operator` is the operator's process, which starts once the first step is made. It is given
    /// a client with every permission and the run's namespace, which is also the client's default. If
    /// it returns or crashes, that client is cut off in whichever task, and it is started again.
    pub fn new(plane: &'a ControlPlane, operator: impl AsyncFn(Client, String) + 'a) -> Self {
        let operator = Rc::new(operator);
        let start = move |client, namespace| {
            let operator = operator.clone();
            async move { operator(client, namespace).await }.boxed_local()
        };
        Self {
            plane,
            launcher: Launcher::Closure(Box::new(start)),
            steps: Vec::new(),
        }
    }

    /// As [`new`](Self::new), for an operator that is a program, in any language.
    ///
    /// The variable `KUBECONFIG` gives the program a kubeconfig for a proxy on loopback, which injects
    /// the faults. Its default namespace is the run's. In the arguments and variables of `command`,
    /// `$KUBECONFIG` stands for that file and `$NAMESPACE` for that namespace. The program inherits
    /// only `PATH`, and has an empty home directory, so it cannot find your own cluster.
    ///
    /// A crash kills the program and what it has started. If it exits, it is started again; but an
    /// exit with an error in a clean run ends the exploration, with the end of the program's output.
    ///
    /// ```no_run
    /// # use kube_steady::testing::{ControlPlane, Steps};
    /// # fn example(plane: &ControlPlane) {
    /// let mut command = std::process::Command::new("target/debug/my-operator");
    /// command.args(["--namespace", "$NAMESPACE"]).env("RUST_LOG", "info");
    /// let steps = Steps::command(plane, command);
    /// # }
    /// ```
    pub fn command(plane: &'a ControlPlane, command: Command) -> Self {
        Self {
            plane,
            launcher: Launcher::Program(command),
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
        self.steps.push(UserStep { verb, yaml });
        self
    }

    pub(super) async fn prepare(&self) -> Result<PreparedSteps<'_, 'a>> {
        if self.steps.is_empty() {
            return Err(Error::invalid(
                "there are no steps: add one with Steps::apply",
            ));
        }
        // A mistake in a late step shows at once, and not after the earlier steps have run.
        for (number, step) in (1..).zip(&self.steps) {
            yaml::parse(&step.yaml)
                .map_err(|error| error.prefixed(&format!("step {number} failed")))?;
        }
        Ok(PreparedSteps {
            steps: &self.steps,
            launcher: &self.launcher,
            controllers: self.plane.ensure_garbage_collector().await?,
            admin: self.plane.client()?,
            kinds: Default::default(),
            reviews: Default::default(),
        })
    }
}

/// It leaves out the YAML and the command, which may hold a secret.
impl fmt::Debug for Steps<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps")
            .field("steps", &self.steps.len())
            .finish_non_exhaustive()
    }
}
