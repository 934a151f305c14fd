//! Trouble in one place does not multiply the reaper's requests.

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube_steady::{
    ErrorKind,
    pods::Sighting,
    testing::{Fault, Faults, MemoryPods},
};
use support::{each, eventually};
use tokio::time::sleep;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Gives tokens to 300 pods of another cluster, in a namespace each, and to ten pods that then
/// leave this one. The tokens of those ten have no UID, and so prove nothing. Returns the ten.
async fn ten_leave_among_unseen_pods(
    cluster: &Cluster<'_>,
    pods: &Pods,
    tokens: &MemoryTokens,
) -> Vec<PodRef> {
    for n in 0..300 {
        unseen(tokens, &format!("{}-far-{n}", cluster.ns), 1);
    }
    let leaving = each(0..10, async |n| cluster.pod(&format!("web-{n}")).await).await;
    for pod in &leaving {
        tokens.issue(Some(pod.clone().with_uid("")));
        cluster.delete::<Pod>(pod.name()).await;
    }
    eventually("the cache has seen them go", async || {
        let departed = |pod| pods.cached(pod) == Sighting::Departed;
        leaving.iter().all(departed)
    })
    .await;
    leaving
}

fn reads(faults: &Faults) -> usize {
    let requests = faults.requests();
    requests.iter().filter(|it| it.verb() != "watch").count()
}

#[tokio::test]
async fn a_halted_reaper_reads_only_the_pod_that_left() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let pods = Pods::builder(client).start();
    pods.ready(LONG).await.unwrap();
    let tokens = MemoryTokens::default();
    let left = ten_leave_among_unseen_pods(&cluster, &pods, &tokens).await;
    let reaper = eager(&tokens, &pods);
    assert_eq!(reaper.sweep().await.unwrap_err().kind(), ErrorKind::Halted);

    faults.clear();
    for pod in &left {
        let result = reaper.reconcile(pod.namespace(), pod.name()).await;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Halted);
    }
    assert_eq!(reads(&faults), 10);
}

#[tokio::test]
async fn calls_that_overlap_share_the_reads_of_the_proof() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let pods = Pods::builder(client).start();
    pods.ready(LONG).await.unwrap();
    let tokens = MemoryTokens::default();
    let left = ten_leave_among_unseen_pods(&cluster, &pods, &tokens).await;
    let reaper = eager(&tokens, &pods);

    faults.clear();
    let calls = left
        .iter()
        .map(|pod| reaper.reconcile(pod.namespace(), pod.name()));
    for result in join_all(calls).await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Halted);
    }
    // Each pod is read once, and each namespace is searched once for finished pods.
    assert_eq!(reads(&faults), 310 + 300);
}

#[tokio::test(start_paused = true)]
async fn a_halt_ends_when_a_pod_logs_in_even_if_the_cache_never_sees_it() {
    let pods = MemoryPods::default();
    pods.set_lagging(true);
    let tokens = MemoryTokens::default();
    unseen(&tokens, "ns", 20);
    let reaper = eager(&tokens, &pods);
    assert_eq!(reaper.sweep().await.unwrap_err().kind(), ErrorKind::Halted);

    tokens.issue(pods.create("ns", "live").ok());
    assert_eq!(reaper.reconcile("ns", "p0").await.unwrap().changed(), 1);
}

/// How many lists it takes when 40 pods with no token leave, two each second.
async fn lists_for_forty_pods(list_takes: Duration, budget: Duration) -> usize {
    let faults = Faults::new();
    let _slow = faults.inject(Fault::Delay(list_takes), |_| true);
    let store = faults.store(MemoryTokens::default());
    let reaper = eager(store, MemoryPods::default()).budget(budget);
    let leave = async |n: u32| {
        sleep(SECOND / 2 * n).await;
        reaper.reconcile("ns", &format!("web-{n}")).await
    };
    for result in join_all((0..40).map(leave)).await {
        assert_eq!(result.unwrap().changed(), 0);
    }
    faults.requests().len()
}

#[tokio::test(start_paused = true)]
async fn the_pause_between_lists_grows_with_what_a_list_costs() {
    assert_eq!(lists_for_forty_pods(SECOND / 100, 60 * SECOND).await, 40);
    assert_eq!(lists_for_forty_pods(SECOND / 2, 60 * SECOND).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_slow_first_sweep_does_not_delay_the_second() {
    let faults = Faults::new();
    let _slow = faults.inject_once(Fault::Delay(5 * SECOND), |_| true);
    let reaper = eager(faults.store(MemoryTokens::default()), MemoryPods::default());
    drop(reaper.sweep().await.unwrap());
    let started = tokio::time::Instant::now();
    drop(reaper.sweep().await.unwrap());
    assert_eq!(started.elapsed(), SECOND / 8);
}

#[tokio::test(start_paused = true)]
async fn the_pause_between_lists_leaves_a_call_most_of_its_budget() {
    assert_eq!(lists_for_forty_pods(12 * SECOND, 60 * SECOND).await, 2);
    assert_eq!(lists_for_forty_pods(SECOND, 4 * SECOND).await, 11);
}

#[tokio::test(start_paused = true)]
async fn calls_that_time_out_on_a_store_that_hangs_do_not_each_start_a_list() {
    let faults = Faults::new();
    let _hung = faults.inject(Fault::Hang, |_| true);
    let store = faults.store(MemoryTokens::default());
    let reaper = eager(store, MemoryPods::default());
    let leave = async |n: u32| {
        sleep(SECOND / 1000 * n).await;
        reaper.reconcile("ns", &format!("web-{n}")).await
    };
    for result in join_all((0..1000).map(leave)).await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Timeout);
    }
    // The calls time out within one second, in which at most eight lists start.
    let lists = faults.requests().len();
    assert!(lists <= 1 + 8, "{lists}");
}
