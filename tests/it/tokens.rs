mod example;
mod judgement;
mod load;
mod model;
mod passes;
mod races;
mod reads;

use std::time::Duration;

use kube::Client;
use kube_steady::{
    ReadinessGate,
    pods::{PodInventory, PodRef, Pods},
    testing::MemoryTokens,
    tokens::{Token, TokenReaper, TokenStore},
};
use support::{Cluster, LONG};

async fn inventory(client: Client, cluster: &Cluster<'_>) -> Pods {
    let pods = Pods::builder(client).namespaces([&cluster.ns]).start();
    pods.ready(LONG).await.unwrap();
    pods
}

/// A reaper with no grace period.
fn eager<S: TokenStore, P: PodInventory>(store: S, pods: P) -> TokenReaper<S, P> {
    TokenReaper::new(store, pods).grace(Duration::ZERO)
}

/// Tokens of the pods `p0`, `p1` and so on, which the inventory has never seen.
fn strangers(tokens: &MemoryTokens, namespace: &str, count: usize) -> Vec<Token> {
    (0..count)
        .map(|n| tokens.issue(Some(PodRef::new(namespace, format!("p{n}")).unwrap())))
        .collect()
}
