//! Starts the operator of a run: a closure, or a program.

use std::{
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
        Faults, Process, Sandbox, explorer::compare::NAMESPACE, failed_to, sandbox::is_executable,
    },
};

/// What stands for the path of the kubeconfig, in an argument or a variable.
const KUBECONFIG: &str = "$KUBECONFIG";

pub(super) enum Launcher<'a> {
    Closure(Box<dyn Fn(Client, String) -> LocalBoxFuture<'a, ()> + 'a>),
    Program(Command),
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
            ended = watch(&process, &name, faults, start_limit) => ended,
            error = proxy.serve() => Err(error),
        }
    }
}

async fn watch(
    process: &Process,
    name: &str,
    faults: &Faults,
    start_limit: Option<Duration>,
) -> Result<()> {
    let started = Instant::now();
    let fail = |what: String| {
        let output = redact::text(process.end_of_log().trim_end());
        Err(Error::invalid(format!(
            "{name} {what}. The end of its output:\n{output}"
        )))
    };
    loop {
        let is_silent = faults.activity().first_request.is_none();
        match (process.status(), start_limit) {
            (Some(status), Some(_)) if !status.success() => {
                return fail(format!("ended with {status}"));
            }
            (Some(_), Some(_)) if is_silent => {
                return fail("ended without sending a request".to_owned());
            }
            (Some(_), _) => return Ok(()),
            (None, Some(limit)) if is_silent && started.elapsed() >= limit => {
                return fail(format!(
                    "sent no request in {limit:?}; if it does not read the variable KUBECONFIG, \
                     give it '{KUBECONFIG}' as an argument"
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
