//! `Operator::reap`. The tests of the example `consul_tokens` cover its retries.

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube_steady::{Operator, pods::Owner, testing::Faults};
use support::{LONG, eventually, logs::Logs};
use tokio::sync::oneshot;

use super::*;

#[tokio::test]
async fn a_standby_lists_nothing_and_covers_the_pods_that_left_with_one_sweep_when_it_leads() {
    let cluster = Cluster::shared().await;
    let replica = || {
        let builder = Operator::builder(cluster.client.clone(), "reaper");
        builder
            .namespaces([&cluster.ns])
            .lease(&cluster.ns, "reaper")
            .build()
    };
    let leader = replica();
    leader.gate().ready(LONG).await.unwrap();

    let (tokens, faults) = (MemoryTokens::default(), Faults::new());
    let names = ["a", "b", "c", "late"];
    for name in names {
        tokens.issue(Some(cluster.pod(name).await));
    }
    let standby = replica();
    let reaper = standby.reaper(faults.store(tokens.clone()));
    let pods = reaper.inventory().clone();
    pods.ready(LONG).await.unwrap();
    standby.reap(reaper.grace(Duration::ZERO));

    let (step_down, stepped_down) = oneshot::channel();
    let left = async || tokens.list().await.unwrap().len();
    let lists = || {
        faults
            .requests()
            .iter()
            .filter(|it| it.verb() == "list")
            .count()
    };
    let story = async {
        for name in &names[..3] {
            cluster.delete::<Pod>(name).await;
        }
        eventually("the standby sees them go", async || {
            pods.cached_len(&cluster.ns) == 1
        })
        .await;
        assert_eq!(lists(), 0);

        step_down.send(()).unwrap();
        eventually("the new leader sweeps", async || left().await == 1).await;
        assert_eq!(lists(), 1);
        cluster.delete::<Pod>("late").await;
        eventually("it follows departures", async || left().await == 0).await;
        assert_eq!(lists(), 2);
    };
    let until_told = async { stepped_down.await.unwrap() };
    tokio::try_join!(leader.run_until(until_told), standby.run_until(story)).unwrap();
}

#[tokio::test]
async fn what_is_kept_for_a_restored_owner_is_logged_once() {
    let cluster = Cluster::shared().await;
    cluster.config_map("restored", serde_json::json!({})).await;
    let tokens = MemoryTokens::default();
    let owner = |name| Owner::new::<ConfigMap>(Some(&cluster.ns), name).unwrap();
    tokens.issue_for(owner("restored").with_uid("before-the-restore"));
    // This token's grace period brings on a second sweep.
    let orphan = tokens.issue_for(owner("gone"));

    let (logs, _capturing) = Logs::capture("warn");
    let operator = Operator::builder(cluster.client.clone(), "reaper");
    let operator = operator.namespaces([&cluster.ns]).without_lease().build();
    let reaper = operator.reaper_for::<ConfigMap, _>(tokens.clone());
    operator.reap(reaper.grace(Duration::from_millis(200)).trust_cluster(true));
    let swept_twice = eventually("the orphan goes", async || !tokens.contains(&orphan));
    operator.run_until(swept_twice).await.unwrap();
    assert_eq!(
        logs.text().matches("has another UID").count(),
        1,
        "{}",
        logs.text()
    );
}
