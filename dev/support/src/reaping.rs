//! Reapers and tokens for tests, and the parts of a stand-in for Consul.

use std::time::Duration;

use kube_steady::{
    consul::{Consul, ConsulTokens},
    pods::{PodInventory, PodRef},
    testing::{MemoryPods, MemoryTokens},
    tokens::{Token, TokenReaper, TokenStore},
};
use serde_json::json;

use crate::{consul::ROOT, net::Server};

/// An ID that no Consul knows.
pub const UNKNOWN: &str = "11111111-2222-4333-8444-555555555555";

/// A reaper with no grace period.
pub fn eager<S: TokenStore, P: PodInventory>(store: S, pods: P) -> TokenReaper<S, P> {
    TokenReaper::new(store, pods).grace(Duration::ZERO)
}

/// Tokens of the pods `p0`, `p1` and so on, with UIDs that the inventory has never seen.
pub fn unseen(tokens: &MemoryTokens, namespace: &str, count: usize) -> Vec<Token> {
    let pod = |n| PodRef::new(namespace, format!("p{n}")).unwrap();
    let issue = |n| tokens.issue(Some(pod(n).with_uid("unseen")));
    (0..count).map(issue).collect()
}

/// The accessor ID of the `n`th token of a stand-in.
pub fn accessor(n: usize) -> String {
    format!("00000000-0000-4000-8000-{n:012}")
}

/// The description that a login gives the token of this pod.
pub fn description(pod: &str) -> String {
    format!("token created via login: {}", json!({"pod": pod}))
}

/// A reaper with no grace period, in a cluster that has no pods.
pub fn reaper_of(store: ConsulTokens) -> TokenReaper<ConsulTokens, MemoryPods> {
    TokenReaper::new(store, MemoryPods::default())
        .grace(std::time::Duration::ZERO)
        .trust_cluster(true)
}

pub fn client_of(server: &Server) -> Consul {
    Consul::builder(server.address.to_string())
        .token(ROOT)
        .build()
        .unwrap()
}
