mod example;
mod judgement;
mod model;
mod passes;
mod races;
mod reads;

use std::time::Duration;

use kube::Client;
use kube_steady::{
    ReadinessGate,
    pods::{PodInventory, Pods},
    tokens::{TokenReaper, TokenStore},
};

use crate::support::{Cluster, LONG};

async fn inventory(client: Client, cluster: &Cluster<'_>) -> Pods {
    let pods = Pods::builder(client).namespaces([&cluster.ns]).start();
    pods.ready(LONG).await.unwrap();
    pods
}

/// A reaper with no grace period.
fn eager<S: TokenStore, P: PodInventory>(store: S, pods: P) -> TokenReaper<S, P> {
    TokenReaper::new(store, pods).grace(Duration::ZERO)
}
