mod example;
mod external;
mod judgement;
mod lifecycle;
mod load;
mod operator;
mod owners;
mod proof;
mod races;

use std::time::Duration;

use kube::Client;
use kube_steady::{
    ReadinessGate,
    pods::{PodInventory, PodRef, Pods},
    testing::MemoryTokens,
    tokens::{Token, TokenReaper, TokenStore},
};
pub use support::reaping::eager;
use support::{Cluster, LONG, reaping::unseen};

pub async fn inventory(client: Client, cluster: &Cluster<'_>) -> Pods {
    let pods = Pods::builder(client).namespaces([&cluster.ns]).start();
    pods.ready(LONG).await.unwrap();
    pods
}

/// A namespace of the same name on each of two API servers.
pub async fn two_clusters() -> (Cluster<'static>, Cluster<'static>) {
    let (here, other) = tokio::join!(Cluster::shared(), Cluster::with_nodes());
    let there = other.sibling_named(&here.ns).await;
    (here, there)
}
