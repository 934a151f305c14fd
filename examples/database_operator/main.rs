//! A stateful operator. Each `Database` gets a StatefulSet whose volumes can grow, a ConfigMap that is named by its
//! hash, a generated password, a migration Job, a ServiceMonitor where that kind exists, and a user in an external
//! store. A folder of files stands for that store.
//!
//! ```sh
//! cargo run --example database_operator -- --print-crd | kubectl apply -f -
//! mkdir users && cargo run --example database_operator -- --namespace default --store users
//! ```

mod database;
mod operator;

use std::{
    io::{Write, stdout},
    path::PathBuf,
};

use clap::Parser;
use kube::{Client, CustomResourceExt};
use kube_steady::{Operator, offline_client};

/// Runs the Databases of steady.example.com/v1.
#[derive(Parser)]
struct Flags {
    /// The namespace of the Databases and of the operator's Lease
    #[arg(long, value_name = "NS", default_value = "default")]
    namespace: String,
    /// The folder that gets one file for each user
    #[arg(long, value_name = "DIR", default_value = "users")]
    store: PathBuf,
    /// Serve /readyz, /livez and /metrics on this address, such as 0.0.0.0:8081
    #[arg(long, value_name = "ADDR")]
    probes: Option<String>,
    /// Print the CustomResourceDefinition, and exit
    #[arg(long)]
    print_crd: bool,
    /// Print the Roles and bindings for this ServiceAccount of the namespace "default", and exit
    #[arg(long, value_name = "NAME")]
    print_rbac: Option<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    if flags.print_crd {
        return Ok(writeln!(
            stdout(),
            "{:#}",
            serde_json::json!(database::Database::crd())
        )?);
    }
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .init();
    let client = match flags.print_rbac {
        Some(_) => offline_client(),
        None => Client::try_default().await?,
    };
    let mut builder = Operator::builder(client, "database-operator")
        .namespaces([&flags.namespace])
        .lease(&flags.namespace, "database-operator");
    if let Some(address) = flags.probes {
        builder = builder.probes(address);
    }
    let operator = builder.build();
    operator::add_to(&operator, flags.store);
    match flags.print_rbac {
        Some(account) => Ok(write!(
            stdout(),
            "{}",
            operator.manifest("default", &account)?
        )?),
        None => Ok(operator.run().await?),
    }
}
