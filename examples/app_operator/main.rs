//! A whole operator, to copy. Each `App` gets a Deployment, a Service, a ConfigMap and some pods.
//!
//! ```sh
//! cargo run --example app_operator -- --print-crd | kubectl apply -f -
//! cargo run --example app_operator -- --namespace default
//! ```

mod app;
mod operator;

use std::io::{IsTerminal, Write, stderr, stdout};

use clap::Parser;
use kube::{Client, CustomResourceExt};
use kube_steady::{Operator, offline_client};
use tracing_subscriber::EnvFilter;

/// Runs the Apps of steady.example.com/v1.
#[derive(Parser)]
struct Flags {
    /// Work only in this namespace; repeat it for more [default: the whole cluster]
    #[arg(long, value_name = "NS")]
    namespace: Option<Vec<String>>,
    /// Serve /readyz, /livez and /metrics on this address, such as 0.0.0.0:8081
    #[arg(long, value_name = "ADDR")]
    probes: Option<String>,
    /// Work only while holding this Lease [default: app-operator, in its own namespace]
    #[arg(long, value_name = "NS/NAME", value_parser = namespaced)]
    lease: Option<(String, String)>,
    /// Take no Lease. Two replicas then work at once
    #[arg(long, conflicts_with = "lease")]
    no_lease: bool,
    /// Log what would change, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the CustomResourceDefinition, and exit
    #[arg(long, conflicts_with = "print_rbac")]
    print_crd: bool,
    /// Print the Roles and bindings that these flags need, and exit. It needs no cluster
    #[arg(long)]
    print_rbac: bool,
    /// The ServiceAccount that --print-rbac grants the Roles to
    #[arg(long, value_name = "NS/NAME", value_parser = namespaced)]
    #[arg(default_value = "default/app-operator")]
    service_account: (String, String),
}

fn namespaced(text: &str) -> Result<(String, String), &'static str> {
    let (namespace, name) = text.split_once('/').ok_or("expected NAMESPACE/NAME")?;
    Ok((namespace.into(), name.into()))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    if flags.print_crd {
        return Ok(writeln!(
            stdout(),
            "{:#}",
            serde_json::json!(app::App::crd())
        )?);
    }
    // kube logs every failed request. kube-steady logs each change of state, which is what a person needs.
    let quiet = |_| "info,kube_client::client::builder=off".into();
    let logs = tracing_subscriber::fmt()
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal());
    logs.with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(quiet))
        .init();

    let client = match flags.print_rbac {
        true => offline_client(),
        false => Client::try_default().await?,
    };
    let mut builder = Operator::builder(client, "app-operator").dry_run(flags.dry_run);
    if let Some(namespaces) = flags.namespace {
        builder = builder.namespaces(namespaces);
    }
    if let Some((namespace, name)) = flags.lease {
        builder = builder.lease(namespace, name);
    }
    if flags.no_lease {
        builder = builder.without_lease();
    }
    if let Some(address) = flags.probes {
        builder = builder.probes(address);
    }
    let operator = builder.build();
    operator::add_to(&operator);

    if flags.print_rbac {
        let (namespace, name) = flags.service_account;
        return Ok(write!(
            stdout(),
            "{}",
            operator.manifest(&namespace, &name)?
        )?);
    }
    Ok(operator.run().await?)
}
