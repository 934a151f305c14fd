mod fdb;
mod holders;
mod ownership;
mod removal;
mod writes;

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::Client;
use kube_steady::{
    ErrorKind, ReadinessGate, Reason, Report,
    projection::{Desired, Projectable, Projector, Workloads},
    testing::Fault,
};
use serde_json::{Value, json};

use crate::support::{Cluster, LONG, cluster::mounting, eventually};

const NAME: &str = "config";

async fn usage(client: &Client, cluster: &Cluster<'_>) -> Workloads {
    let usage = Workloads::builder(client.clone()).namespaces([&cluster.ns]).start();
    usage.ready(LONG).await.unwrap();
    usage
}

/// A projector with no grace period.
async fn eager<K: Projectable>(client: &Client, cluster: &Cluster<'_>) -> Projector<K, Workloads> {
    Projector::new(client.clone(), "test", usage(client, cluster).await).grace(Duration::ZERO)
}

/// A ConfigMap in which each key has a value that only it has.
fn wanted(cluster: &Cluster<'_>, keys: &[&str]) -> ConfigMap {
    let data: serde_json::Map<_, _> =
        keys.iter().map(|key| (key.to_string(), format!("value of {key}").into())).collect();
    cluster.object(NAME, json!({"data": data}))
}

/// The keys, having checked that none has lost its value.
async fn keys(cluster: &Cluster<'_>) -> Vec<String> {
    let data = cluster.data(NAME).await;
    assert!(data.iter().all(|(key, value)| *value == format!("value of {key}")), "{data:?}");
    data.into_keys().collect()
}

fn subjects(report: &Report, reason: Reason) -> Vec<&str> {
    report.entries().iter().filter(|it| it.reason() == reason).map(|it| it.subject()).collect()
}

fn detail<'a>(report: &'a Report, subject: &str) -> &'a str {
    report.entries().iter().rfind(|it| it.subject() == subject).map_or("", |it| it.detail())
}
