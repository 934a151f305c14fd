mod naive;

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{Client, ResourceExt};
use kube_steady::testing::{ControlPlane, Fault, Faults};
use serde_json::json;
use support::{
    Cluster,
    apps::{self, App},
    eventually,
};
use tokio::task::JoinSet;

use crate::{side_by_side, step};

const WORKERS: usize = 3;
const LAG: Duration = Duration::from_secs(4);

/// Starts a replica in a namespace. It runs until the set is dropped.
type Start = fn(Client, String) -> JoinSet<()>;

pub async fn play(plane: &ControlPlane) -> Result<()> {
    apps::install(plane).await;
    let naive: Start = |client, namespace| JoinSet::from_iter([naive::run(client, namespace)]);
    let ours: Start =
        |client, namespace| JoinSet::from_iter([apps::run_without_lease(client, namespace)]);
    step(format!(
        "naive is a stock Controller that checks on missing pods every {:?}",
        naive::RECHECK
    ));
    step("steady is the example app_operator");

    step(format!(
        "an App wants {WORKERS} pods, while the watch of pods lags for {LAG:?}"
    ));
    let naive_pods = pods_made(plane, naive).await;
    let our_pods = pods_made(plane, ours).await;

    step("an App gains a port and its Service, while one replica still sees the old App");
    let naive_deletes = deletes_the_service(plane, naive).await;
    let we_delete = deletes_the_service(plane, ours).await;

    let fate = |is_deleted| String::from(if is_deleted { "deleted" } else { "kept" });
    side_by_side(&[
        (
            &format!("pods made, of {WORKERS} wanted"),
            naive_pods.to_string(),
            our_pods.to_string(),
        ),
        (
            "the Service that is wanted",
            fate(naive_deletes),
            fate(we_delete),
        ),
    ]);
    ensure!(our_pods == WORKERS, "app_operator made {our_pods} pods");
    ensure!(!we_delete, "app_operator pruned for a stale parent");
    Ok(())
}

async fn pods_made(plane: &ControlPlane, start: Start) -> usize {
    let cluster = Cluster::on(plane).await;
    let (faults, client) = cluster.faulty();
    let _lag = faults.inject(Fault::HoldEvents, |it| it.is("watch", "pods"));
    let _replica = start(client, cluster.ns.clone());
    let app = json!({"spec": {"image": "shop", "workers": WORKERS}});
    cluster.create::<App>("shop", app).await;
    eventually("it makes a pod", async || {
        count(&faults, "create", "pods") > 0
    })
    .await;
    tokio::time::sleep(LAG).await;
    cluster.list::<Pod>().await.len()
}

/// Two replicas overlap, as they do in a rolling update with no Lease.
async fn deletes_the_service(plane: &ControlPlane, start: Start) -> bool {
    let cluster = Cluster::on(plane).await;
    let _fresh_replica = start(cluster.client.clone(), cluster.ns.clone());
    let app = json!({"spec": {"image": "shop", "workers": 1}});
    cluster.create::<App>("shop", app).await;
    eventually("the App is reconciled", async || {
        is_reconciled(&cluster, "shop").await
    })
    .await;

    // The stale replica starts with nothing left to write. After a write to the App, its barrier
    // would list the Apps again, and it would no longer be stale.
    let (stale, client) = cluster.faulty();
    let lag = stale.inject(Fault::HoldEvents, |it| it.is("watch", "apps"));
    let _stale_replica = start(client, cluster.ns.clone());
    eventually("the stale replica has listed the App", async || {
        lag.hits() > 0
    })
    .await;

    cluster
        .patch::<App>("shop", json!({"spec": {"port": 80}}))
        .await;
    let is_deleted = || count(&stale, "delete", "services") > 0;
    eventually("the Service is made", async || {
        is_deleted() || cluster.get::<Service>("shop").await.is_some()
    })
    .await;

    // A second live read of the App shows that the pass of the first is over.
    let reads = count(&stale, "get", "apps");
    eventually("the stale replica has judged the Service", async || {
        is_deleted() || count(&stale, "get", "apps") >= reads + 2
    })
    .await;
    is_deleted()
}

async fn is_reconciled(cluster: &Cluster<'_>, name: &str) -> bool {
    if cluster.list::<Pod>().await.is_empty() {
        return false;
    }
    // The naive operator sets neither a finalizer nor a status. Ours sets the status last.
    let app = cluster.get::<App>(name).await;
    app.is_some_and(|it| it.finalizers().is_empty() || it.status.is_some())
}

fn count(faults: &Faults, verb: &str, resource: &str) -> usize {
    faults
        .requests()
        .iter()
        .filter(|it| it.is(verb, resource))
        .count()
}
