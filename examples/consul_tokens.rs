//! Revokes the Consul ACL tokens of pods that are gone.

mod common;

use std::{
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use clap::Parser;
use common::Termination;
use futures::{StreamExt, channel::mpsc, future, stream};
use kube::runtime::controller::Action;
use kube_steady::{
    Driver, Error, ErrorKind, ReadinessGate,
    consul::{Consul, ConsulTokens},
    operator::OperatorBuilder,
    pods::{PodRef, Pods},
    tokens::TokenReaper,
};

const NAME: &str = "consul-tokens";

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

/// A key of the driver's work queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Work {
    /// Judge every token. It requeues itself, and is the only work that is tried again.
    Sweep,
    /// Judge the tokens of a pod that has just left, without waiting for the next sweep.
    Pod(PodRef),
}

struct Context {
    reaper: TokenReaper<ConsulTokens, Pods>,
    queue: mpsc::UnboundedSender<Work>,
    /// Whether a sweep is already queued, or being tried again, because something failed.
    sweep_is_retrying: AtomicBool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    args.flags.main(NAME, async |builder, terminated| {
        run(builder, terminated, &args).await
    })
}

async fn run(builder: OperatorBuilder, terminated: Termination, args: &Args) -> anyhow::Result<()> {
    let flags = &args.flags;
    // Bad settings for Consul end the program before it has taken the Lease.
    let consul = (!flags.print_rbac).then(Consul::from_env).transpose()?;
    let operator = builder.build();

    let mut pods = Pods::builder(&operator).finished_is_gone(args.finished_is_gone);
    if !args.namespace.is_empty() {
        pods = pods.namespaces(&args.namespace);
    }
    if let Some(uid) = &args.cluster_uid {
        pods = pods.cluster_uid(uid);
    }
    let pods = pods.name("pods").start();
    let Some(consul) = consul else {
        return flags.print_manifest(&operator, NAME);
    };

    let reaper = TokenReaper::new(consul.tokens(&args.auth_method), pods.clone())
        .grace(args.grace)
        .max_revokes(args.max_revokes.unwrap_or(usize::MAX))
        .trust_cluster(args.trust_cluster);
    if flags.once {
        let sweep = async || reaper.sweep().await.inspect_err(name_the_flag);
        return flags
            .run_once(operator, terminated, args.grace, sweep)
            .await;
    }

    // A standby drops departures, or they would pile up. Its first sweep as leader covers them.
    let lease = operator.gate();
    let departures = pods
        .departures()
        .filter(move |_| future::ready(lease.readiness().check().is_ok()))
        .map(Work::Pod);
    let (queue, queued) = mpsc::unbounded();
    let driver = Driver::for_keys(stream::iter([Work::Sweep]))
        .name("tokens")
        .trigger(departures)
        .trigger(queued)
        .depends_on(pods)
        // Calls that run together share one list of tokens, so a limit would cost more lists.
        .concurrency(0)
        // A sweep takes as long as there are tokens, and each of its requests has a deadline.
        .timeout(Duration::MAX)
        .drain_timeout(common::DRAIN);
    let context = Context {
        reaper,
        queue,
        sweep_is_retrying: AtomicBool::new(false),
    };
    operator.drive(driver, reconcile, Arc::new(context));
    Ok(operator.run_until(terminated).await?)
}

async fn reconcile(work: Work, context: Arc<Context>) -> Result<Action, Error> {
    let Context {
        reaper,
        queue,
        sweep_is_retrying,
    } = &*context;
    match work {
        Work::Sweep => {
            let result = reaper.sweep().await.inspect_err(name_the_flag);
            sweep_is_retrying.store(result.is_err(), Ordering::Relaxed);
            Ok(result?.action())
        }
        Work::Pod(pod) => match reaper.reconcile(pod.namespace(), pod.name()).await {
            Ok(report) => Ok(report.action()),
            // While Consul is down this fails for every pod that leaves. One sweep covers them all,
            // so only the sweep is tried again, and only its error is shown.
            Err(error) => {
                tracing::debug!(%pod, "left to the sweep: {error}");
                if !sweep_is_retrying.swap(true, Ordering::Relaxed) {
                    // This fails only if the driver has been dropped, and then no sweep is needed.
                    let _ = queue.unbounded_send(Work::Sweep);
                }
                Ok(Action::await_change())
            }
        },
    }
}

/// The library's message names a method, and the user of this program needs the flag.
fn name_the_flag(error: &Error) {
    if error.kind() == ErrorKind::Halted && error.message().contains("trust_cluster") {
        tracing::warn!("here, trust_cluster(true) is the flag --trust-cluster");
    }
}
