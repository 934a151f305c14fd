//! Reads a Secret through a cache, and says at once which permission is missing.

mod common;

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use clap::Parser;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::reflector::ObjectRef;
use kube_steady::{Cache, ErrorKind, ReadinessGate};

/// Reads a Secret through a cache, and prints the names of its keys.
///
/// If that is forbidden, it prints the error on stderr and exits 1. On stdout it prints only the
/// RBAC manifest that grants the permission, ready for `kubectl apply -f -`. It finds the cluster
/// as kubectl does.
#[derive(Parser)]
struct Args {
    /// The Secret's namespace
    #[arg(long, value_name = "NS")]
    namespace: String,
    /// The Secret's name
    #[arg(long, value_name = "NAME")]
    secret: String,
    /// Do not give up: log each change of state until the read works
    #[arg(long)]
    wait: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    common::main(async |terminated| {
        tokio::select! {
            () = terminated => Ok(()),
            result = print_keys(&args) => result,
        }
    })
}

async fn print_keys(args: &Args) -> anyhow::Result<()> {
    let secrets = Cache::<Secret>::builder(common::client().await?)
        .namespaces([&args.namespace])
        // Only the names are needed, so the values are not kept.
        .transform(|secret| {
            secret
                .data
                .iter_mut()
                .flatten()
                .for_each(|(_, value)| value.0 = Vec::new())
        })
        .start();

    if args.wait {
        let mut states = secrets.states();
        while let Some(readiness) = states.next().await {
            tracing::info!("the cache is {readiness}");
            if readiness.state().is_open()
                || readiness
                    .cause()
                    .is_some_and(|it| it.kind() == ErrorKind::Invalid)
            {
                break;
            }
        }
    }
    // The timeout is for a server that is slow or down. A 403 comes back in milliseconds.
    if let Err(error) = secrets.ready(Duration::from_secs(30)).await {
        error.fix().map_or(Ok(()), common::print)?;
        anyhow::bail!("{}", error.message());
    }

    let secret = secrets.get(&ObjectRef::new(&args.secret).within(&args.namespace))?;
    let secret = secret.with_context(|| {
        format!(
            "there is no Secret {:?} in namespace {:?}",
            args.secret, args.namespace
        )
    })?;
    secret
        .data
        .iter()
        .flatten()
        .try_for_each(|(key, _)| common::print(key))
}
