mod example;
mod external;
mod judgement;
mod lifecycle;
mod load;
mod model;
mod operator;
mod owners;
mod passes;
mod proof;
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

/// A reaper with no grace period.
pub fn eager<S: TokenStore, P: PodInventory>(store: S, pods: P) -> TokenReaper<S, P> {
    TokenReaper::new(store, pods).grace(Duration::ZERO)
}

/// Tokens of the pods `p0`, `p1` and so on, with UIDs that the inventory has never seen.
fn unseen(tokens: &MemoryTokens, namespace: &str, count: usize) -> Vec<Token> {
    let pod = |n| PodRef::new(namespace, format!("p{n}")).unwrap();
    let issue = |n| tokens.issue(Some(pod(n).with_uid("unseen")));
    (0..count).map(issue).collect()
}
