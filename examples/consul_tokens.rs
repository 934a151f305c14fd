//! Revokes the Consul ACL tokens of pods that are gone.

mod common;

use std::process::ExitCode;

use clap::Parser;
use kube_steady::consul::Consul;

/// Revokes the Consul ACL tokens of pods that are gone, and never a live pod's.
///
/// It finds the cluster as kubectl does (KUBECONFIG, or in a pod), and Consul as the consul command
/// does (CONSUL_HTTP_ADDR, CONSUL_HTTP_TOKEN and so on). The token needs acl = "write".
#[derive(Parser)]
struct Args {
    /// An auth method that this cluster's pods log in with. Repeat it for more
    #[arg(long, value_name = "NAME", required_unless_present = "print_rbac")]
    auth_method: Vec<String>,
    #[command(flatten)]
    reaper: common::reaper::ReaperFlags,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let store = || Ok(Consul::from_env()?.tokens(&args.auth_method));
    args.reaper.main("consul-tokens", store)
}
