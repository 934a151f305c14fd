//! Revokes the Vault tokens of pods that are gone.

mod common;

use std::process::ExitCode;

use clap::Parser;
use kube_steady::vault::Vault;

/// Revokes the Vault tokens of pods that are gone, and never a live pod's.
///
/// It finds the cluster as kubectl does (KUBECONFIG, or in a pod), and Vault as the vault command
/// does (VAULT_ADDR, VAULT_TOKEN and so on). VAULT_TOKEN_FILE names a file that an agent keeps the
/// token in. If the token lacks a capability, the error has the policy that grants it.
#[derive(Parser)]
struct Args {
    /// A jwt auth mount that this cluster's pods log in with. Repeat it for more
    #[arg(long, value_name = "NAME", required_unless_present = "print_rbac")]
    auth_mount: Vec<String>,
    #[command(flatten)]
    reaper: common::reaper::ReaperFlags,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let store = || Ok(Vault::from_env()?.tokens(&args.auth_mount));
    args.reaper.main("vault-tokens", store)
}
