//! What the examples share as programs: flags, logs and exit codes.
#![allow(dead_code, reason = "each example uses a part")]

pub mod reaper;

use std::{
    fmt::Display,
    io::{IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use futures::{FutureExt, future::BoxFuture};
use kube::{Client, Config};
use kube_steady::{
    Error, Operator, ReadinessGate, Reason, Report, leadership::Leadership,
    operator::OperatorBuilder,
};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// How long the program waits for running passes after SIGTERM. Every pass is safe to cancel, so
/// the wait only lets a write that is in flight finish.
pub const DRAIN: Duration = Duration::from_secs(2);

/// A future that completes at the first SIGTERM or SIGINT.
pub type Termination = BoxFuture<'static, ()>;

/// The flags of an example that reconciles.
#[derive(clap::Args, Debug)]
pub struct Flags {
    /// Make one pass, and a second after any grace period; print the report and exit
    #[arg(long)]
    pub once: bool,
    /// Report what would change, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Serve /readyz and /livez on this address, such as 0.0.0.0:8081
    #[arg(long, value_name = "ADDR")]
    probes: Option<String>,
    /// Write only while holding this Lease [default: the example's name, in its own namespace]
    #[arg(long, value_name = "NS/NAME", value_parser = namespaced, conflicts_with = "dry_run")]
    lease: Option<(String, String)>,
    /// Take no Lease. Two replicas then work at once
    #[arg(long, conflicts_with = "lease")]
    no_lease: bool,
    /// How long a standby waits for a leader that has stopped renewing; the other timings scale
    /// with it
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "15", requires = "lease")]
    lease_duration: Duration,
    /// Print the Roles and bindings that these flags need, and exit. It needs no cluster
    #[arg(long)]
    pub print_rbac: bool,
    /// The service account that --print-rbac binds [default: default/<the example's name>]
    #[arg(long, value_name = "NS/NAME", value_parser = namespaced, requires = "print_rbac")]
    service_account: Option<(String, String)>,
}

impl Flags {
    /// Runs a program's body with an operator that is set up as these flags say.
    pub fn main(
        &self,
        name: &str,
        body: impl AsyncFnOnce(OperatorBuilder, Termination) -> anyhow::Result<()>,
    ) -> ExitCode {
        main(async |mut terminated| {
            let client = match self.print_rbac {
                true => kube_steady::offline_client(),
                false => tokio::select! {
                    () = &mut terminated => return Ok(()),
                    client = client() => client?,
                },
            };
            body(self.builder(client, name), terminated).await
        })
    }

    fn builder(&self, client: Client, name: &str) -> OperatorBuilder {
        let mut builder = Operator::builder(client.clone(), name).dry_run(self.dry_run);
        if let Some((namespace, name)) = &self.lease {
            let lease = Leadership::builder(client, namespace, name)
                .lease_duration(self.lease_duration)
                .renew_deadline(self.lease_duration / 3 * 2)
                .retry_period(self.lease_duration / 15 * 2);
            builder = builder.lease_with(lease);
        }
        if self.no_lease {
            builder = builder.without_lease();
        }
        if let Some(address) = &self.probes {
            builder = builder.probes(address);
        }
        builder
    }

    /// `--print-rbac`, for the program `name`.
    pub fn print_manifest(&self, operator: &Operator, name: &str) -> anyhow::Result<()> {
        print(match &self.service_account {
            Some((namespace, account)) => operator.manifest(namespace, account)?,
            None => operator.manifest("default", name)?,
        })
    }

    /// `--once`: runs an operator that has no driver for as long as the passes take.
    pub async fn run_once(
        &self,
        operator: Operator,
        terminated: Termination,
        grace: Duration,
        pass: impl AsyncFn() -> kube_steady::Result<Report>,
    ) -> anyhow::Result<()> {
        let lease = operator.gate();
        let passes = async {
            lease.ready(self.lease_duration.saturating_mul(2)).await?;
            pass_and_print(grace, pass).await
        };
        let mut result = Ok(());
        let done = async {
            tokio::select! {
                () = terminated => {}
                ended = passes => result = ended,
            }
        };
        operator.run_until(done).await?;
        result
    }
}

pub fn namespaced(text: &str) -> Result<(String, String), String> {
    let parts = text
        .split_once('/')
        .filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
    parts
        .map(|(namespace, name)| (namespace.into(), name.into()))
        .ok_or_else(|| "expected NAMESPACE/NAME".into())
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| "expected a number of seconds, zero or more".into())
}

/// Runs a program's body, with logs on stderr. An error is printed there too, and is exit code 1.
pub fn main(body: impl AsyncFnOnce(Termination) -> anyhow::Result<()>) -> ExitCode {
    // kube logs every failed try. A gate logs each change of state, which is what a person needs.
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| "info,kube_client::client::builder=off".into());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(std::io::stderr().is_terminal());
    logs.with_writer(std::io::stderr)
        .log_internal_errors(false)
        .init();
    let result = tokio::runtime::Runtime::new()
        .context("cannot start a runtime")
        .and_then(|runtime| {
            let result = runtime.block_on(async { body(termination()?).await });
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
            result
        });
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    let text = if error.is::<Error>() {
        error.to_string()
    } else {
        format!("{error:#}")
    };
    drop(writeln!(std::io::stderr(), "error: {text}"));
    ExitCode::FAILURE
}

/// Prints a line. Unlike `println!`, this does not panic when stdout is a closed pipe.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{}", text.to_string().trim_end()).context("cannot write to stdout")
}

/// Catches the signals from this call on, so that a signal during start-up is a clean exit too.
fn termination() -> anyhow::Result<Termination> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let terminated = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    };
    Ok(terminated.boxed())
}

/// The cluster of `KUBECONFIG` or `~/.kube/config`, or else the one that this pod is in.
pub async fn client() -> anyhow::Result<Client> {
    let config = Config::infer()
        .await
        .map_err(|error| anyhow::anyhow!("{error}"))?;
    // This call may run a credential plugin and block until the plugin exits.
    Ok(tokio::task::spawn_blocking(|| Client::try_from(config)).await??)
}

/// One pass, and a second if the first began a grace period.
async fn pass_and_print(
    grace: Duration,
    pass: impl AsyncFn() -> kube_steady::Result<Report>,
) -> anyhow::Result<()> {
    let mut result = pass().await;
    // One namespace that fails must not keep the others from their second pass.
    let first = result.as_ref().map_or_else(Error::report, Some);
    if first.is_some_and(|it| it.count(Reason::Grace) + it.count(Reason::Marked) > 0) {
        result.iter().try_for_each(print)?;
        tracing::info!("waiting out a grace period of {grace:?}");
        tokio::time::sleep(grace).await;
        result = pass().await;
    }
    if let Some(report) = result.as_ref().err().and_then(Error::report) {
        tracing::info!("before the error: {report}");
    }
    print(result?)
}

/// Logs the entries of a report that a person should look at.
pub fn warn_of_problems(report: &Report) {
    let problems = report.entries().iter().filter(|it| {
        matches!(
            it.reason(),
            Reason::NameTaken | Reason::Immutable | Reason::Missing
        )
    });
    problems.for_each(|entry| tracing::warn!("{entry}"));
}
