//! The command line.

use std::{ffi::OsString, num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::Parser;
use kube_steady::testing::{Disruption, Explorer};

/// Looks for the crash, the stale cache or the lost reply that breaks a Kubernetes operator.
///
/// It starts a control plane on loopback, and never touches your own cluster. It runs COMMAND
/// through the steps once for each fault, with KUBECONFIG set, and compares each run with clean ones.
///
/// It exits with 0 if it found nothing, with 1 on a finding, and with 2 if it could not explore.
/// Set KUBE_STEADY_REPLAY to the id of a schedule to run only that schedule.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// A folder with a YAML file for each step, taken in the order of their names. A file is applied,
    /// unless its name has the word "delete", as in 3-delete.yaml
    #[arg(long, value_name = "FOLDER")]
    pub steps: PathBuf,

    /// A YAML file or a folder of them to apply once, such as the operator's CRDs. May be repeated
    #[arg(long, value_name = "PATH")]
    pub crds: Vec<PathBuf>,

    /// A variable for the operator, which inherits only PATH. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub env: Vec<(String, String)>,

    /// Try only these, such as lag,crash,edit [default: all that apply]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    disruptions: Vec<Disruption>,

    /// Run at most this many schedules, half of them with two faults
    #[arg(long, value_name = "COUNT")]
    sample: Option<NonZeroUsize>,

    /// Draw the sample with this seed
    #[arg(long, default_value_t = 1, requires = "sample")]
    seed: u64,

    /// Go on after a finding, and report them all
    #[arg(long)]
    keep_going: bool,

    /// Let the schedule with this id fail. May be repeated
    #[arg(long, value_name = "ID=REASON", value_parser = pair)]
    accept: Vec<(String, String)>,

    /// Leave a field, such as status.attempts, out of the comparison. May be repeated
    #[arg(long, value_name = "PATH")]
    ignore: Vec<String>,

    /// It is no harm to lose this object, such as 'persistentvolumeclaims cache-*'. May be repeated
    #[arg(long, value_name = "OBJECT")]
    expendable: Vec<String>,

    /// How long the operator must change nothing to count as done [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    quiet: Option<Duration>,

    /// How long the operator may take to recover. Set it above its retry delay [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    patience: Option<Duration>,

    /// Run this many copies of an operator that keeps to $NAMESPACE and listens on no fixed port
    #[arg(long, value_name = "COUNT")]
    concurrency: Option<NonZeroUsize>,

    /// Run only the garbage collector and the controller that protects claims. Pods stay Pending, so
    /// harm to them is not seen
    #[arg(long)]
    pub no_nodes: bool,

    /// The operator and its arguments. In them, '$NAMESPACE' stands for the namespace of the run and
    /// '$KUBECONFIG' for its kubeconfig
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

impl Options {
    pub fn configure<S>(&self, mut explorer: Explorer<S>) -> Explorer<S> {
        if !self.disruptions.is_empty() {
            explorer = explorer.disruptions(self.disruptions.iter().copied());
        }
        if let Some(budget) = self.sample {
            explorer = explorer.sample(budget.get(), self.seed);
        }
        if self.keep_going {
            explorer = explorer.keep_going();
        }
        if let Some(quiet) = self.quiet {
            explorer = explorer.quiet(quiet);
        }
        if let Some(patience) = self.patience {
            explorer = explorer.patience(patience);
        }
        if let Some(limit) = self.concurrency {
            explorer = explorer.concurrency(limit.get());
        }
        for (id, reason) in &self.accept {
            explorer = explorer.accept(id, reason);
        }
        explorer = self.ignore.iter().fold(explorer, Explorer::ignore);
        self.expendable.iter().fold(explorer, Explorer::expendable)
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((left, right)) if !left.is_empty() => Ok((left.to_owned(), right.to_owned())),
        _ => Err("it needs two parts, with = between them"),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let time = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
    time.filter(|it| !it.is_zero())
        .ok_or("it must be a number of seconds above 0, such as 2.5")
}
