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
use kube::{ResourceExt, runtime::controller::Action};
use kube_steady::{
    Cache, Driver, Operator, ReadinessGate, Report, Result,
    gate::Gates,
    projection::{Projector, Workloads},
    write::Barrier,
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
    let clusters = operator.cache().name("clusters").start();
    let cluster_of = |pod: &Pod| pod.labels().get(pods::CLUSTER_NAME).cloned();
    let usage = Workloads::builder(&operator).start();
    let context = Context {
        config_maps: operator
            .cache::<ConfigMap>()
            .labels(pods::CLUSTER_NAME)
            .start(),
        pods: operator
            .cache()
            .name("cluster-pods")
            .labels(pods::CLUSTER_NAME)
            .index("cluster", cluster_of)
            .start(),
        projector: Projector::new(&operator, pods::MANAGER, usage.clone()).grace(args.grace),
        children: operator.children().kind::<Pod>().start(),
        status: operator.status(),
    };
    if flags.once && !flags.print_rbac {
        let barrier = Barrier::new(&operator);
        let pass = async || every_cluster(&clusters, &context, &barrier).await;
        return flags.run_once(operator, terminated, args.grace, pass).await;
    }
    let driver = Driver::new(&clusters)
        .children(&context.children)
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

/// One pass with no driver. One cluster's error does not stop the others.
async fn every_cluster(
    clusters: &Cache<FoundationDBCluster>,
    context: &Context,
    barrier: &Barrier,
) -> Result<Report> {
    let caches = Gates::new()
        .with(clusters.clone())
        .with(context.config_maps.clone())
        .with(context.pods.clone())
        .with(context.children.clone());
    caches.ready(Duration::from_secs(30)).await?;
    barrier.caught_up().await?;
    let listing = clusters.list_readable(None)?;
    let mut results = Vec::new();
    for cluster in listing.iter() {
        results.push(barrier.scope(context.reconcile(cluster)).await);
    }
    for error in listing.unreadable() {
        results.push(Err(error.clone()));
    }
    Report::combine(results)
}
