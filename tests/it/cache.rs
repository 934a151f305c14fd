//! Caches, on the real API server.

mod decoding;
mod delivery;
mod faults;
mod model;
mod reads;
mod refusals;
mod sharing;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, Stream, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Client, ResourceExt,
    api::{ApiResource, DynamicObject},
};
use kube_steady::{
    Cache, Error, ReadinessGate,
    cache::{CacheBuilder, Change, Object, Timeouts},
    gate::State,
};
use serde::Serialize;
use support::{Cluster, LONG, eventually};

/// Watches of a second, so that what shows "at the next watch" shows soon.
pub fn brisk() -> Timeouts {
    Timeouts::default().watch(Duration::from_secs(1))
}

fn cache_of<K: Object<DynamicType = ()>>(client: Client) -> CacheBuilder<K> {
    Cache::builder(client)
}

fn dynamic_cache(client: Client, kind: ApiResource) -> CacheBuilder<DynamicObject> {
    Cache::builder_with(client, kind)
}

fn maps(client: Client, cluster: &Cluster<'_>) -> CacheBuilder<ConfigMap> {
    cache_of(client).namespaces([&cluster.ns])
}

async fn synced<K: Object>(builder: CacheBuilder<K>) -> Cache<K> {
    let cache = builder.start();
    cache.ready(LONG).await.unwrap();
    cache
}

pub async fn reaches(gate: &impl ReadinessGate, state: State) {
    eventually(&format!("the gate is {state:?}"), async || {
        gate.readiness().state() == state
    })
    .await;
}

pub async fn failure(gate: &impl ReadinessGate) -> Error {
    reaches(gate, State::Failed).await;
    gate.readiness().check().unwrap_err()
}

fn names<K: Object>(listing: kube_steady::Result<Vec<Arc<K>>>) -> Vec<String> {
    let mut names: Vec<String> = listing.unwrap().iter().map(|it| it.name_any()).collect();
    names.sort();
    names
}

async fn holds<K: Object>(cache: &Cache<K>, expected: &[&str]) {
    eventually(&format!("the cache holds {expected:?}"), async || {
        cache.list().is_ok_and(|it| names(Ok(it)) == expected)
    })
    .await;
}

/// The changes that wait, sorted, with a `-` before each delete.
fn drain<K: Object>(changes: &mut (impl Stream<Item = Change<K>> + Unpin)) -> Vec<String> {
    let waiting = std::iter::from_fn(|| changes.next().now_or_never()?);
    let mut told: Vec<String> = waiting
        .map(|it| {
            format!(
                "{}{}",
                if it.is_deleted() { "-" } else { "" },
                it.reference().name
            )
        })
        .collect();
    told.sort();
    told
}
