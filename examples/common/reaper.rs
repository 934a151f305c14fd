//! The flags and the body that `consul_tokens` and `vault_tokens` share.

use std::{process::ExitCode, time::Duration};

use kube_steady::{
    pods::Pods,
    tokens::{TokenReaper, TokenStore},
};

use super::{Flags, seconds};

#[derive(clap::Args, Debug)]
pub struct ReaperFlags {
    /// A namespace to look after. Repeat it for more [default: all]
    #[arg(long, value_name = "NS")]
    namespace: Vec<String>,
    /// How long a token outlives its pod
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "30")]
    grace: Duration,
    /// Whether to revoke the tokens of pods that have Succeeded or Failed, as evicted pods have
    #[arg(
        long,
        value_name = "BOOL",
        default_value = "true",
        default_missing_value = "true"
    )]
    #[arg(num_args = 0..=1, action = clap::ArgAction::Set)]
    finished_is_gone: bool,
    /// Revoke at most this many tokens in one pass
    #[arg(long, value_name = "N")]
    max_revokes: Option<usize>,
    /// Halt unless the namespace kube-system has this UID
    #[arg(long, value_name = "UID")]
    cluster_uid: Option<String>,
    /// Revoke without proof that a token belongs to this cluster. Error messages call this
    /// trust_cluster(true)
    #[arg(long)]
    trust_cluster: bool,
    #[command(flatten)]
    flags: Flags,
}

impl ReaperFlags {
    /// Runs the program `name`, as a reaper of the tokens in `store`.
    pub fn main<S: TokenStore + 'static>(
        &self,
        name: &str,
        store: impl FnOnce() -> kube_steady::Result<S>,
    ) -> ExitCode {
        let flags = &self.flags;
        flags.main(name, async |builder, terminated| {
            // Bad settings for the store end the program before it has taken the Lease.
            let store = (!flags.print_rbac).then(store).transpose()?;
            let operator = builder.build();

            let mut pods = Pods::builder(&operator).finished_is_gone(self.finished_is_gone);
            if !self.namespace.is_empty() {
                pods = pods.namespaces(&self.namespace);
            }
            if let Some(uid) = &self.cluster_uid {
                pods = pods.cluster_uid(uid);
            }
            let pods = pods.name("pods").start();
            let Some(store) = store else {
                return flags.print_manifest(&operator, name);
            };

            let reaper = TokenReaper::new(store, pods)
                .grace(self.grace)
                .max_revokes(self.max_revokes.unwrap_or(usize::MAX))
                .trust_cluster(self.trust_cluster);
            if flags.once {
                let sweep = async || reaper.sweep().await;
                return flags
                    .run_once(operator, terminated, self.grace, sweep)
                    .await;
            }
            operator.reap(reaper);
            Ok(operator.run_until(terminated).await?)
        })
    }
}
