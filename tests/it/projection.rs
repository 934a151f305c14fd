mod fdb;
mod fdb_stale;
mod holders;
mod last_look;
mod limits;
mod metadata;
mod owner_check;
mod ownership;
mod removal;
mod writes;

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::Client;
use kube_steady::{
    ErrorKind, ReadinessGate, Reason, Report,
    projection::{Desired, Projectable, Projector, Workloads},
    testing::{Fault, Faults},
};
use serde_json::{Value, json};
use support::{Cluster, LONG, cluster::mounting, eventually};

const NAME: &str = "config";

async fn usage(client: &Client, cluster: &Cluster<'_>) -> Workloads {
    let usage = Workloads::builder(client.clone())
        .namespaces([&cluster.ns])
        .start();
    usage.ready(LONG).await.unwrap();
    usage
}

/// A projector with no grace period.
async fn eager<K: Projectable>(client: &Client, cluster: &Cluster<'_>) -> Projector<K, Workloads> {
    Projector::new(client.clone(), "test", usage(client, cluster).await).grace(Duration::ZERO)
}

/// A ConfigMap in which each key has a value that only it has.
fn wanted(cluster: &Cluster<'_>, keys: &[&str]) -> ConfigMap {
    let data: serde_json::Map<_, _> = keys
        .iter()
        .map(|key| (key.to_string(), format!("value of {key}").into()))
        .collect();
    cluster.object(NAME, json!({"data": data}))
}

/// A namespace whose ConfigMap has `a` and `old`, and a projector whose caches see nothing new.
async fn arrange() -> (
    Cluster<'static>,
    Faults,
    Projector<ConfigMap, Workloads>,
    impl Drop,
) {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let projector = eager(&client, &cluster).await;
    drop(
        projector
            .reconcile(wanted(&cluster, &["a", "old"]))
            .await
            .unwrap(),
    );
    let blind = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    faults.clear();
    (cluster, faults, projector, blind)
}

async fn start_user(cluster: &Cluster<'_>) {
    cluster
        .pod_with("user", json!({"spec": mounting(NAME, &["old"])}))
        .await;
}

/// The keys, having checked that none has lost its value.
async fn keys(cluster: &Cluster<'_>) -> Vec<String> {
    let data = cluster.data(NAME).await;
    assert!(
        data.iter()
            .all(|(key, value)| *value == format!("value of {key}")),
        "{data:?}"
    );
    data.into_keys().collect()
}

fn subjects(report: &Report, reason: Reason) -> Vec<&str> {
    report
        .entries()
        .iter()
        .filter(|it| it.reason() == reason)
        .map(|it| it.subject())
        .collect()
}

fn detail<'a>(report: &'a Report, subject: &str) -> &'a str {
    report
        .entries()
        .iter()
        .rfind(|it| it.subject() == subject)
        .map_or("", |it| it.detail())
}
