//! Revokes the Consul ACL tokens of pods that are gone.

mod common;

use std::{process::ExitCode, sync::Arc, time::Duration};

use clap::Parser;
use common::{Host, Mode};
use futures::{StreamExt, future, stream};
use kube::runtime::controller::Action;
use kube_steady::{
    Driver, Error, ErrorKind, ReadinessGate, Report,
    consul::{Consul, ConsulTokens},
    pods::{PodInventory, PodRef, Pods},
    tokens::TokenReaper,
};

/// Revokes the Consul ACL tokens of pods that are gone, and never a live pod's.
///
/// It finds the cluster as kubectl does (KUBECONFIG, or in a pod), and Consul as the consul command
/// does (CONSUL_HTTP_ADDR, CONSUL_HTTP_TOKEN and so on). The token needs acl = "write".
#[derive(Parser)]
struct Args {
    /// An auth method that this cluster's pods log in with. Repeat it for more
    #[arg(long, value_name = "NAME", required_unless_present = "print_rbac")]
    auth_method: Vec<String>,
    /// A namespace to look after. Repeat it for more [default: all]
    #[arg(long, value_name = "NS")]
    namespace: Vec<String>,
    /// How long a token outlives its pod
    #[arg(long, value_name = "SECONDS", value_parser = common::seconds, default_value = "30")]
    grace: Duration,
    /// Also revoke the tokens of pods that have Succeeded or Failed
    #[arg(long)]
    finished_is_gone: bool,
    /// Revoke at most this many tokens in one pass
    #[arg(long, value_name = "N")]
    max_revokes: Option<usize>,
    /// Halt unless the namespace kube-system has this UID
    #[arg(long, value_name = "UID")]
    cluster_uid: Option<String>,
    /// Do not halt when next to no token names a pod of this cluster
    #[arg(long)]
    trust_cluster: bool,
    #[command(flatten)]
    flags: common::Flags,
}

type Reaper = TokenReaper<ConsulTokens, Pods>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Work {
    Sweep,
    Pod(PodRef),
}

fn main() -> ExitCode {
    let args = Args::parse();
    common::operate("consul-tokens", &args.flags, async |host| {
        operator(host, &args).await
    })
}

async fn operator(host: &mut Host<'_>, args: &Args) -> anyhow::Result<()> {
    let mut pods = Pods::builder(host.client.clone()).finished_is_gone(args.finished_is_gone);
    if !args.namespace.is_empty() {
        pods = pods.namespaces(&args.namespace);
    }
    if let Some(uid) = &args.cluster_uid {
        pods = pods.cluster_uid(uid);
    }
    let pods = pods.start();
    host.check("pods", pods.clone());
    let mode = host.begin(pods.required_access()).await?;
    if let Mode::Exit = mode {
        return Ok(());
    }

    let reaper = TokenReaper::new(Consul::from_env()?.tokens(&args.auth_method), pods.clone())
        .grace(args.grace)
        .max_revokes(args.max_revokes.unwrap_or(usize::MAX))
        .trust_cluster(args.trust_cluster)
        .dry_run(args.flags.dry_run)
        .gate(host.leadership());
    if let Mode::Once = mode {
        return common::once(args.grace, async || hinted(reaper.sweep().await)).await;
    }

    // The sweep requeues itself. Departures only make it prompt, so a standby need not remember them.
    let leadership = host.leadership();
    let departures = pods
        .departures()
        .filter(move |_| future::ready(leadership.readiness().check().is_ok()));
    let work = stream::iter([Work::Sweep]).chain(departures.map(Work::Pod));
    let driver = Driver::for_keys(work)
        .depends_on(pods)
        .gate(host.leadership());
    common::drive(driver.run(reconcile, |_, error, _| error.action(), Arc::new(reaper))).await
}

async fn reconcile(work: Work, reaper: Arc<Reaper>) -> Result<Action, Error> {
    let report = match work {
        Work::Sweep => reaper.sweep().await,
        Work::Pod(pod) => match reaper.reconcile(pod.namespace(), pod.name()).await {
            // The sweep tries again. A retry for each pod that ever left would have no end.
            Err(error) if error.is_fatal() => {
                tracing::error!(%pod, "{error}");
                return Ok(Action::await_change());
            }
            report => report,
        },
    };
    Ok(hinted(report)?.action())
}

fn hinted(result: Result<Report, Error>) -> Result<Report, Error> {
    result.inspect_err(|error| {
        if error.kind() == ErrorKind::Halted && error.message().contains("trust_cluster") {
            tracing::warn!("here, trust_cluster(true) is the flag --trust-cluster");
        }
    })
}
