//! Pods that are evicted or replaced, and tokens that have only a pod's name.

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use kube_steady::{
    Reason,
    testing::{Fault, PodBehavior},
};
use serde_json::json;
use support::{
    cluster::pod_spec,
    consul::{Agent, Mesh, jwt},
    eventually,
};

use super::*;

/// Sweeps until `tokens` have gone. A cache that lags may keep them for a few sweeps.
async fn sweep_away(reaper: &TokenReaper<impl TokenStore, Pods>, mesh: &Mesh, tokens: &[String]) {
    for _ in 0..40 {
        drop(reaper.sweep().await.unwrap());
        if mesh.surviving(tokens).await == 0 {
            return;
        }
    }
    panic!("the tokens stay");
}

#[tokio::test]
async fn an_evicted_pod_loses_its_token() {
    let cluster = Cluster::with_nodes().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    let live = [mesh.start_pod(&cluster, "live").await];
    let evicted = [mesh.start_pod(&cluster, "evicted").await];
    let pods = inventory(cluster.client.clone(), &cluster).await;
    let plane = cluster.plane;
    let eviction = plane.set_pod_behavior(&cluster.ns, "evicted", PodBehavior::Evict);
    eviction.await.unwrap();

    sweep_away(&eager(mesh.store(), pods), &mesh, &evicted).await;
    assert_eq!(mesh.surviving(&live).await, 1);
    assert!(cluster.get::<Pod>("evicted").await.is_some());
}

#[tokio::test]
async fn a_token_with_no_uid_goes_when_a_stateful_set_replaces_its_pod() {
    let cluster = Cluster::with_nodes().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    let labels = json!({"app": "db"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod_spec(json!({}))});
    let spec =
        json!({"selector": {"matchLabels": labels}, "serviceName": "db", "template": template});
    cluster
        .create::<StatefulSet>("db", json!({"spec": spec}))
        .await;
    let uid = async || cluster.uid::<Pod>("db-0").await;
    eventually("the pod exists", async || uid().await.is_some()).await;
    let old = [mesh.login_by_name(&cluster, "db-0").await];
    let pods = inventory(cluster.client.clone(), &cluster).await;
    let reaper = eager(mesh.store(), pods);
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 1);

    let first = uid().await;
    cluster.delete::<Pod>("db-0").await;
    eventually("the pod is replaced", async || {
        uid().await.is_some_and(|it| Some(it) != first)
    })
    .await;
    let new = [mesh.login_by_name(&cluster, "db-0").await];
    sweep_away(&reaper, &mesh, &old).await;
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 1);
    assert_eq!(mesh.surviving(&new).await, 1);
}

#[tokio::test]
async fn a_token_with_no_uid_is_not_given_the_uid_that_a_stale_cache_has() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    cluster.pod("db-0").await;
    let (faults, client) = cluster.faulty();
    let pods = inventory(client, &cluster).await;
    let mut departures = pods.departures();
    let held = faults.inject(Fault::HoldEvents, |it| it.is("watch", "pods"));
    held.reached().await;
    cluster.delete::<Pod>("db-0").await;
    cluster.pod("db-0").await;
    let token = [mesh.login_by_name(&cluster, "db-0").await];
    let reaper = eager(mesh.store(), &pods);
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 1);

    drop(held);
    support::soon(futures::StreamExt::next(&mut departures)).await;
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 1);
    assert_eq!(mesh.surviving(&token).await, 1);
}

#[tokio::test]
async fn a_static_pod_keeps_its_token_when_its_mirror_is_replaced_or_shows_a_failure() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    let mirror = json!({
        "metadata": {"annotations": {"kubernetes.io/config.mirror": "hash"}},
        "spec": {"nodeName": "node"},
    });
    // With several pods, the first is read by name and the others in a list.
    let names = ["a", "b", "c", "d"];
    let mut tokens = Vec::new();
    for name in names {
        cluster.pod_with(name, mirror.clone()).await;
        tokens.push(mesh.login_by_name(&cluster, name).await);
    }
    // The selector leaves the cache empty, so that every sweep reads live.
    let pods = Pods::builder(cluster.client.clone()).namespaces([&cluster.ns]);
    let reaper = eager(mesh.store(), pods.labels("nothing=matches").start());
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 4);

    for name in names {
        cluster.delete::<Pod>(name).await;
        cluster.pod_with(name, mirror.clone()).await;
    }
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 4);
    for name in names {
        let status = json!({"phase": "Failed"});
        cluster.set_pod_status(name, status).await.unwrap();
    }
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 4);
    assert_eq!(mesh.surviving(&tokens).await, 4);
}

#[tokio::test]
async fn a_token_with_no_uid_costs_a_live_read_only_once() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    cluster.pod("web").await;
    let meta = json!({"pod": format!("{}/web", cluster.ns)});
    mesh.login(&jwt(&cluster, None).await, meta).await;
    let (faults, client) = cluster.faulty();
    let reaper = eager(mesh.store(), inventory(client, &cluster).await);
    for expected in [1, 0] {
        faults.clear();
        assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 1);
        let requests = faults.requests();
        let reads = requests.iter().filter(|it| it.verb() != "watch");
        assert_eq!(reads.count(), expected, "{requests:?}");
    }
}

#[tokio::test]
async fn a_token_with_no_uid_whose_pod_was_confirmed_gone_goes_though_the_name_returns() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    let reaper = TokenReaper::new(
        mesh.store(),
        inventory(cluster.client.clone(), &cluster).await,
    )
    .grace(std::time::Duration::from_secs(6));
    let old = [mesh.login_by_name(&cluster, "web-0").await];
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Grace), 1);
    cluster.pod("web-0").await;
    let new = [mesh.login_by_name(&cluster, "web-0").await];
    eventually("the old token goes", async || {
        reaper.sweep().await.is_ok() && mesh.surviving(&old).await == 0
    })
    .await;
    assert_eq!(mesh.surviving(&new).await, 1);
}
