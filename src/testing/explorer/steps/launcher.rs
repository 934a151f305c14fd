//! Starts the operator of a run: a closure, or a program.

use std::{
    cell::RefCell,
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use futures::future::LocalBoxFuture;
use kube_client::Client;
use tokio::time::{Instant, sleep};

use super::proxy::Proxy;
use crate::{
    Error, Result,
    internal::redact,
    testing::{
        Faults, Process, Sandbox,
        explorer::{compare::NAMESPACE, report::Problem, rest::until},
        failed_to,
        sandbox::is_executable,
    },
};

/// What stands for the path of the kubeconfig, in an argument or a variable.
const KUBECONFIG: &str = "$KUBECONFIG";

pub(super) enum Launcher<'a> {
    Closure(Box<dyn Fn(Client, String) -> LocalBoxFuture<'a, ()> + 'a>),
    Program(Command),
}

/// A program that fails this many more times, once every fault has been lifted, is taken never to recover.
const HOPELESS: usize = 3;

/// The last time that the program of a run exited with an error, unless it has exited with success since.
#[derive(Default)]
pub(super) struct Exits(RefCell<Option<FailedExit>>);

#[derive(Clone)]
struct FailedExit {
    at: Instant,
    lifetime: Duration,
    description: String,
}

impl Exits {
    /// Fails if the program keeps exiting with an error. Call this when no fault is left.
    pub(super) async fn check_recovery(&self, quiet: Duration) -> Result<(), Problem> {
        for _ in 0..HOPELESS {
            let Some(last) = self.0.borrow().clone() else {
                return Ok(());
            };
            let has_exited_again = || self.0.borrow().as_ref().is_none_or(|it| it.at != last.at);
            let limit = quiet.saturating_add(2 * last.lifetime);
            until(limit.saturating_sub(last.at.elapsed()), has_exited_again).await;
            if !has_exited_again() {
                return Ok(());
            }
        }
        match *self.0.borrow() {
            Some(_) => Err("the operator keeps exiting after the fault is over"
                .to_owned()
                .into()),
            None => Ok(()),
        }
    }

    /// Adds the last failed exit to a finding, which that exit may explain.
    pub(super) fn add_to(&self, problem: Problem) -> Problem {
        match (problem, &*self.0.borrow()) {
            (Problem::Finding(text), Some(exit)) => format!("{text}\n{}", exit.description).into(),
            (problem, _) => problem,
        }
    }
}

impl Launcher<'_> {
    pub(super) fn is_a_program(&self) -> bool {
        matches!(self, Self::Program(_))
    }

    /// Runs the operator until it ends. Dropping the future kills it. `client` goes through `faults`.
    ///
    /// With a `start_limit`, as in a clean run, it is an error if a program fails, or sends nothing
    /// for that long.
    pub(super) async fn run(
        &self,
        client: Client,
        faults: &Faults,
        start_limit: Option<Duration>,
        exits: &Exits,
    ) -> Result<()> {
        let namespace = client.default_namespace().to_owned();
        let template = match self {
            Self::Closure(operator) => {
                operator(client, namespace).await;
                return Ok(());
            }
            Self::Program(template) => template,
        };
        // Each start has a home of its own, as each start of a container has.
        let sandbox = Sandbox::new()?;
        let proxy = Proxy::bind(&sandbox, client).await?;
        let command = command_for(template, &namespace, proxy.kubeconfig())?;
        let name = template.get_program().to_string_lossy();
        let process = sandbox.spawn_command(&name, &command)?;
        tokio::select! {
            ended = watch(&process, &name, faults, start_limit, exits) => ended,
            error = proxy.serve() => Err(error),
        }
    }
}

async fn watch(
    process: &Process,
    name: &str,
    faults: &Faults,
    start_limit: Option<Duration>,
    exits: &Exits,
) -> Result<()> {
    let started = Instant::now();
    let describe = |what: String| {
        let output = redact::text(process.end_of_log().trim_end());
        format!("{name} {what}. The end of its output:\n{output}")
    };
    let fail = |what: String| Err(Error::invalid(describe(what)));
    loop {
        let is_silent = faults.activity().first_request.is_none();
        match (process.status(), start_limit) {
            (Some(status), Some(_)) if !status.success() => {
                return fail(format!("ended with {status}"));
            }
            (Some(_), Some(_)) if is_silent => {
                return fail("ended without sending a request".to_owned());
            }
            (Some(status), _) => {
                exits.0.replace((!status.success()).then(|| FailedExit {
                    at: Instant::now(),
                    lifetime: started.elapsed(),
                    description: describe(format!("ended with {status}")),
                }));
                return Ok(());
            }
            (None, Some(limit)) if is_silent && started.elapsed() >= limit => {
                return fail(format!(
                    "sent no request in {limit:?}; if it does not read the variable KUBECONFIG, \
                     give it '{KUBECONFIG}' as an argument. The operator must also trust the \
                     certificate authority in that kubeconfig"
                ));
            }
            (None, _) => sleep(Duration::from_millis(20)).await,
        }
    }
}

fn command_for(template: &Command, namespace: &str, kubeconfig: &Path) -> Result<Command> {
    let fill = |text: &OsStr| match text.to_str() {
        Some(text) => OsString::from(
            text.replace(NAMESPACE, namespace)
                .replace(KUBECONFIG, &kubeconfig.to_string_lossy()),
        ),
        None => text.to_owned(),
    };
    let mut command = Command::new(locate(template.get_program())?);
    command.args(template.get_args().map(fill));
    command.envs(
        template
            .get_envs()
            .filter_map(|(name, value)| Some((name, fill(value?)))),
    );
    // This comes last, so that nothing points the program at another cluster.
    command.env("KUBECONFIG", kubeconfig);
    match template.get_current_dir() {
        Some(folder) => command.current_dir(folder),
        None => command
            .current_dir(env::current_dir().map_err(failed_to("find the working directory"))?),
    };
    Ok(command)
}

/// A bare name is looked for on `PATH`, and where the test servers are installed.
fn locate(program: &OsStr) -> Result<PathBuf> {
    let path = Path::new(program);
    let found = match program.to_str() {
        Some(name) if !name.contains('/') => Sandbox::program(name).ok(),
        _ => std::path::absolute(path)
            .ok()
            .filter(|it| is_executable(it)),
    };
    found.ok_or_else(|| {
        Error::invalid(format!(
            "cannot run {}: there is no such program, or it is not executable",
            path.display()
        ))
    })
}
