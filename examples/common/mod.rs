//! What the examples share as programs: flags, logs, signals, probes and the Lease.
#![allow(dead_code, reason = "each example uses a part")]

use std::{
    fmt::Display,
    io::{IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use futures::{Stream, StreamExt};
use kube::{Client, Config};
use kube_steady::{
    Access, ErrorKind, Manifest, ReadinessGate, Reason, Report,
    driver::{Failure, Outcome},
    gate::Gates,
    leadership::Leadership,
    probes::{Listener, Probes},
};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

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
    /// Write only while holding this Lease
    #[arg(long, value_name = "NS/NAME", value_parser = namespaced, conflicts_with = "dry_run")]
    lease: Option<(String, String)>,
    /// How long a standby waits for a silent leader; the other timings scale with it
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "15")]
    lease_duration: Duration,
    /// Print the Roles and bindings that these flags need, and exit. It needs no cluster
    #[arg(long)]
    pub print_rbac: bool,
    /// Whom --print-rbac grants them to [default: default/<the example's name>]
    #[arg(long, value_name = "NS/NAME", value_parser = namespaced, requires = "print_rbac")]
    service_account: Option<(String, String)>,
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
pub fn main(body: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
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
            let result = runtime.block_on(body);
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
            result
        });
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    let text = if error.is::<kube_steady::Error>() {
        error.to_string()
    } else {
        format!("{error:#}")
    };
    drop(writeln!(std::io::stderr(), "error: {text}"));
    ExitCode::FAILURE
}

/// Unlike `println!`, it does not panic when the reader has gone.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{}", text.to_string().trim_end()).context("cannot write to stdout")
}

/// Catches SIGTERM and SIGINT from this call on, and completes at the first.
pub fn termination() -> anyhow::Result<impl Future<Output = ()> + Send + use<>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("shutting down");
    })
}

/// The cluster of `KUBECONFIG` or `~/.kube/config`, or else the one that this pod is in.
pub async fn client() -> anyhow::Result<Client> {
    let config = Config::infer()
        .await
        .map_err(|error| anyhow::anyhow!("{error}"))?;
    // A credential plugin is run, and waited for, in here.
    Ok(tokio::task::spawn_blocking(|| Client::try_from(config)).await??)
}

/// What an operator gets from the process around it.
pub struct Host<'a> {
    pub client: Client,
    name: &'static str,
    flags: &'a Flags,
    leadership: Option<Leadership>,
    gates: Gates,
    probes: Probes,
    listener: Option<Listener>,
}

/// What the operator is to do now that it is built.
pub enum Mode {
    Exit,
    Once,
    Loop,
}

/// Runs `operator` until it returns or a signal comes, and then releases the Lease.
pub fn operate(
    name: &'static str,
    flags: &Flags,
    operator: impl AsyncFnOnce(&mut Host<'_>) -> anyhow::Result<()>,
) -> ExitCode {
    main(async {
        let mut terminated = std::pin::pin!(termination()?);
        let client = tokio::select! {
            () = &mut terminated => return Ok(()),
            client = async { if flags.print_rbac { Ok(kube_steady::offline_client()) } else { client().await } } => client?,
        };
        let leadership = flags.lease.as_ref().map(|(namespace, lease)| {
            let (builder, duration) = (
                Leadership::builder(client.clone(), namespace, lease),
                flags.lease_duration,
            );
            builder
                .lease_duration(duration)
                .renew_deadline(duration / 3 * 2)
                .retry_period(duration / 15 * 2)
                .start()
        });
        let mut host = Host {
            client,
            name,
            flags,
            leadership,
            gates: Gates::new(),
            probes: Probes::new(),
            listener: None,
        };
        // Every reconciler is cancel-safe, so dropping the operator is a clean stop.
        let result = tokio::select! {
            () = terminated => Ok(()),
            result = operator(&mut host) => result,
        };
        if let Some(leadership) = host.leadership.filter(|_| !flags.print_rbac)
            && let Err(error) = leadership.release().await
        {
            tracing::warn!(%error, "the Lease will run out instead");
        }
        result
    })
}

impl Host<'_> {
    /// The gate for writes: the Lease, if there is one.
    pub fn leadership(&self) -> Gates {
        self.leadership
            .iter()
            .cloned()
            .fold(Gates::new(), Gates::with)
    }

    /// Adds a gate to the probes.
    pub fn check(&mut self, name: &str, gate: impl ReadinessGate + Clone + 'static) {
        self.probes = self.probes.clone().gate(name, gate.clone());
        self.gates = self.gates.clone().with(gate);
    }

    /// Prints `access` or serves the probes, as the flags say.
    pub async fn begin(&mut self, mut access: Vec<Access>) -> anyhow::Result<Mode> {
        let Flags {
            once,
            print_rbac,
            service_account,
            lease_duration,
            ..
        } = self.flags;
        if let Some(leadership) = self.leadership.clone() {
            self.check("lease", leadership);
        }
        // Bad input is the one failure that cannot heal.
        if let Some(error) = self
            .gates
            .readiness()
            .cause()
            .filter(|it| it.kind() == ErrorKind::Invalid)
        {
            return Err(error.clone().into());
        }
        if *print_rbac {
            access.extend(self.leadership.iter().flat_map(Leadership::required_access));
            let (namespace, account) = service_account
                .clone()
                .unwrap_or_else(|| ("default".into(), self.name.into()));
            print(
                Manifest::for_service_account(&namespace, &account, access)
                    .named(format!("{namespace}-{account}")),
            )?;
            return Ok(Mode::Exit);
        }
        if let Some(address) = &self.flags.probes {
            let address = self
                .listener
                .insert(self.probes.clone().listen(address)?)
                .local_addr();
            tracing::info!(%address, "serving probes");
        }
        if *once {
            self.leadership()
                .ready(lease_duration.saturating_mul(2))
                .await?;
        } else if !self.flags.dry_run {
            // A right that only a rare write needs would otherwise show as missing months from now.
            let client = self.client.clone();
            tokio::spawn(async move {
                kube_steady::preflight(&client, access)
                    .await
                    .inspect_err(|error| tracing::warn!("{error}"))
            });
        }
        Ok(if *once { Mode::Once } else { Mode::Loop })
    }
}

/// `--once`: one pass, and a second if the first began a grace period.
pub async fn once(
    grace: Duration,
    pass: impl AsyncFn() -> kube_steady::Result<Report>,
) -> anyhow::Result<()> {
    let mut result = pass().await;
    // One namespace that fails must not keep the others from their second pass.
    let first = result
        .as_ref()
        .map_or_else(kube_steady::Error::report, Some);
    if first.is_some_and(|it| it.count(Reason::Grace) + it.count(Reason::Marked) > 0) {
        result.iter().try_for_each(print)?;

        tracing::info!("waiting out a grace period of {grace:?}");
        tokio::time::sleep(grace).await;
        result = pass().await;
    }
    if let Some(report) = result.as_ref().err().and_then(kube_steady::Error::report) {
        tracing::info!("before the error: {report}");
    }
    print(result?)
}

/// Runs a driver for good. A fatal error is logged at once, and the loop lives on to heal.
pub async fn drive<Key: std::fmt::Debug>(
    outcomes: impl Stream<Item = Outcome<Key, kube_steady::Error>>,
) -> anyhow::Result<()> {
    let mut outcomes = std::pin::pin!(outcomes);
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Err(Failure::Reconcile(key, error)) if error.is_fatal() => {
                tracing::error!(?key, "{error}")
            }
            Err(Failure::Reconcile(key, error)) => tracing::warn!(?key, "{error}"),
            // Gates log their own failures.
            _ => {}
        }
    }
    anyhow::bail!("the driver has ended")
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

/// One of the operator's own requests. kube sets no deadline.
pub async fn request<T>(
    what: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> kube_steady::Result<T> {
    match tokio::time::timeout(Duration::from_secs(15), request).await {
        Ok(result) => result.map_err(|error| kube_steady::Error::from_kube(what, error)),
        Err(_) => Err(kube_steady::Error::new(
            ErrorKind::Timeout,
            format!("cannot {what}: no answer in time"),
        )),
    }
}
