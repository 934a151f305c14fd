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
use common::Termination;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{core::PartialObjectMeta, runtime::controller::Action};
use kube_steady::{
    Access, Cache, Driver, Operator, ReadinessGate, Report, Result,
    projection::{Projector, Workloads},
};
use operator::Context;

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
    args.flags
        .main(pods::MANAGER, async |mut builder, terminated| {
            if !args.namespace.is_empty() {
                builder = builder.namespaces(&args.namespace);
            }
            run(builder.build(), terminated, &args).await
        })
}

async fn run(operator: Operator, terminated: Termination, args: &Args) -> anyhow::Result<()> {
    let flags = &args.flags;
    let ours = format!("{}={}", pods::MANAGED_BY, pods::MANAGER);
    let clusters = operator.cache().name("clusters").start();
    let own_pods = operator.cache::<PartialObjectMeta<Pod>>().name("pods");
    let own_pods = own_pods.labels(&ours).start();
    let config_maps = operator.cache::<ConfigMap>().labels(&ours).start();

    let usage = Workloads::builder(&operator).start();
    let projector = Projector::new(&operator, pods::MANAGER, usage.clone()).grace(args.grace);
    operator.recommend(own_access(args));

    let context = Context {
        client: operator.client(),
        projector,
        config_maps: config_maps.clone(),
        pods: operator.writer(["get", "create", "delete"]),
        lease: operator.gate(),
        dry_run: flags.dry_run,
    };
    if flags.once && !flags.print_rbac {
        let pass = async || every_cluster(&clusters, &context).await;
        return flags.run_once(operator, terminated, args.grace, pass).await;
    }
    let driver = Driver::new(&clusters)
        .owns(&own_pods)
        .owns(&config_maps)
        .depends_on(usage)
        .drain_timeout(common::DRAIN);
    operator.drive(driver, reconcile, Arc::new(context));
    if flags.print_rbac {
        return flags.print_manifest(&operator, pods::MANAGER);
    }
    Ok(operator.run_until(terminated).await?)
}

async fn reconcile(cluster: Arc<FoundationDBCluster>, context: Arc<Context>) -> Result<Action> {
    Ok(context.reconcile(&cluster).await?.action())
}

/// One cluster's error does not stop the others.
async fn every_cluster(clusters: &Cache<FoundationDBCluster>, context: &Context) -> Result<Report> {
    clusters.ready(Duration::from_secs(30)).await?;
    let listing = clusters.list_readable(None)?;
    let mut results = Vec::new();
    for cluster in listing.iter() {
        results.push(context.reconcile(cluster).await);
    }
    for error in listing.unreadable() {
        results.push(Err(error.clone()));
    }
    Report::combine(results)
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
