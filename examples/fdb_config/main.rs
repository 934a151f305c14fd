//! A small operator for `FoundationDBCluster`: its ConfigMap, its pods, and TLS in safe stages.

mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod desired;
mod operator;
mod pods;
mod stage;

use std::{process::ExitCode, sync::Arc, time::Duration};

use clap::Parser;
use cluster::FoundationDBCluster;
use common::{Host, Mode};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    core::{NamespaceScope, PartialObjectMeta},
    runtime::controller::Action,
};
use kube_steady::{
    Access, Cache, Driver, Error, ReadinessGate, Report,
    cache::{CacheBuilder, Object},
    projection::{Projector, Workloads},
};
use operator::Operator;

/// Keeps the ConfigMap and the pods of each FoundationDBCluster, and turns TLS on and off in stages.
///
/// It is an example, and manages no database: it never talks to FoundationDB. It leaves alone any
/// cluster whose ConfigMap or pods it did not create. It finds the cluster as kubectl does.
#[derive(Parser)]
struct Args {
    /// A namespace to look after. Repeat it for more [default: all]
    #[arg(long, value_name = "NS")]
    namespace: Vec<String>,
    /// How long a key must go unused before it is removed
    #[arg(long, value_name = "SECONDS", value_parser = common::seconds, default_value = "30")]
    grace: Duration,
    #[command(flatten)]
    flags: common::Flags,
}

fn main() -> ExitCode {
    let args = Args::parse();
    common::operate(pods::MANAGER, &args.flags, async |host| {
        run(host, &args).await
    })
}

async fn run(host: &mut Host<'_>, args: &Args) -> anyhow::Result<()> {
    let ours = format!("{}={}", pods::MANAGED_BY, pods::MANAGER);
    let clusters = cache::<FoundationDBCluster>(host, args).start();
    let own_pods = cache::<PartialObjectMeta<Pod>>(host, args)
        .labels(&ours)
        .name("own-pods")
        .start();
    let config_maps = cache::<ConfigMap>(host, args).labels(&ours).start();
    let mut usage = Workloads::builder(host.client.clone());
    if !args.namespace.is_empty() {
        usage = usage.namespaces(&args.namespace);
    }
    let usage = usage.start();
    let projector = Projector::new(host.client.clone(), pods::MANAGER, usage.clone())
        .grace(args.grace)
        // Each cluster comes from a cache, which may lag for longer than the grace period.
        .confirm_owner::<FoundationDBCluster>()
        .dry_run(args.flags.dry_run)
        .gate(host.leadership());

    host.check("clusters", clusters.clone());
    host.check("pods", own_pods.clone());
    host.check("configmaps", config_maps.clone());
    host.check("usage", usage.clone());
    let access = [
        clusters.required_access(),
        config_maps.required_access(),
        projector.required_access(),
        own_access(args),
    ]
    .concat();
    let operator = Operator {
        client: host.client.clone(),
        projector,
        config_maps: config_maps.clone(),
        pods: own_pods.clone(),
        leadership: host.leadership(),
        dry_run: args.flags.dry_run,
    };
    match host.begin(access).await? {
        Mode::Exit => Ok(()),
        Mode::Once => {
            common::once(args.grace, async || {
                every_cluster(&clusters, &operator).await
            })
            .await
        }
        Mode::Loop => {
            let driver = Driver::new(&clusters)
                .owns(&own_pods)
                .owns(&config_maps)
                .depends_on(usage)
                .gate(host.leadership());
            let outcomes = driver.run(reconcile, |_, error, _| error.action(), Arc::new(operator));
            common::drive(outcomes).await
        }
    }
}

async fn reconcile(
    cluster: Arc<FoundationDBCluster>,
    operator: Arc<Operator>,
) -> Result<Action, Error> {
    Ok(operator.reconcile(&cluster).await?.action())
}

/// One cluster's error does not stop the others.
async fn every_cluster(
    clusters: &Cache<FoundationDBCluster>,
    operator: &Operator,
) -> Result<Report, Error> {
    clusters.ready(Duration::from_secs(30)).await?;
    let listing = clusters.list()?;
    let mut results = Vec::new();
    for cluster in &listing {
        results.push(operator.reconcile(cluster).await);
    }
    for error in listing.unreadable() {
        results.push(Err(error.clone()));
    }
    Report::combine(results)
}

fn cache<K: Object<DynamicType = (), Scope: NamespaceScope>>(
    host: &Host<'_>,
    args: &Args,
) -> CacheBuilder<K> {
    let builder = Cache::builder(host.client.clone());
    if args.namespace.is_empty() {
        builder
    } else {
        builder.namespaces(&args.namespace)
    }
}

/// What the operator does itself, beside its caches and the projector.
fn own_access(args: &Args) -> Vec<Access> {
    let status = Access::new(
        "apps.foundationdb.org",
        "foundationdbclusters/status",
        ["patch"],
    );
    let all = [Access::to::<Pod>(["get", "create", "delete"]), status];
    if args.namespace.is_empty() {
        return all.into();
    }
    args.namespace
        .iter()
        .flat_map(|namespace| all.clone().map(|access| access.within(namespace)))
        .collect()
}
