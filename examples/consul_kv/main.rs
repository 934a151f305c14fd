//! Keeps something outside Kubernetes for each custom resource. `recipe.rs` is the part to copy.

#[path = "../common/mod.rs"]
mod common;
mod kv;
mod recipe;

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use kube::CustomResourceExt;

const NAME: &str = "consul-kv";

/// Keeps one key in Consul for each Account, and deletes the key even if the Account's finalizer is
/// stripped. The Consul token comes from CONSUL_HTTP_TOKEN.
#[derive(Parser)]
struct Args {
    /// Consul's URL
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8500")]
    consul: String,
    /// The folder of keys to keep the Accounts in
    #[arg(long, value_name = "PATH", default_value = "accounts")]
    prefix: String,
    /// How long a key outlives an Account that was deleted without its finalizer running
    #[arg(long, value_name = "SECONDS", value_parser = common::seconds, default_value = "3600")]
    grace: Duration,
    /// Print the CustomResourceDefinition, and exit
    #[arg(long)]
    print_crd: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    common::main(async |terminated| {
        if args.print_crd {
            return common::print(serde_json::to_string_pretty(&recipe::Account::crd())?);
        }
        let token = std::env::var("CONSUL_HTTP_TOKEN").unwrap_or_default();
        let kv = kv::Kv::new(&args.consul, token.trim(), &args.prefix)?;
        let operator = kube_steady::Operator::builder(common::client().await?, NAME).build();
        recipe::install(&operator, kv, args.grace);
        Ok(operator.run_until(terminated).await?)
    })
}
