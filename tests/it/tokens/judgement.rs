//! What the reaper makes of each state of a real pod.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube_steady::{
    ErrorKind, Reason,
    cache::Timeouts,
    pods::{PodRef, Presence, Sighting},
    testing::{Fault, MemoryTokens},
    tokens::Token,
};
use serde_json::json;

use super::*;
use support::{each, eventually, soon};

fn never_existed(tokens: &MemoryTokens, cluster: &Cluster<'_>, name: &str) -> Token {
    tokens.issue(Some(PodRef::new(&cluster.ns, name).unwrap()))
}

#[tokio::test]
async fn a_pod_keeps_its_token_in_any_state_until_it_has_finished() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    let mut issued = Vec::new();
    for name in [
        "pending",
        "unready",
        "terminating",
        "unlabelled",
        "succeeded",
        "failed",
    ] {
        let metadata = json!({"labels": {"mesh": "yes"}, "finalizers": ["example.test/hold"]});
        issued.push(tokens.issue(Some(
            cluster.pod_with(name, json!({"metadata": metadata})).await,
        )));
    }
    issued.insert(
        0,
        tokens.issue(Some(cluster.pod("no-uid").await.with_uid(""))),
    );
    cluster
        .set_pod_status(
            "unready",
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]}),
        )
        .await
        .unwrap();
    cluster
        .set_pod_status("succeeded", json!({"phase": "Succeeded"}))
        .await
        .unwrap();
    cluster
        .set_pod_status("failed", json!({"phase": "Failed"}))
        .await
        .unwrap();
    cluster.delete::<Pod>("terminating").await;
    cluster
        .patch::<Pod>("unlabelled", json!({"metadata": {"labels": null}}))
        .await;
    let pods = |selector: &str| {
        Pods::builder(cluster.client.clone())
            .namespaces([&cluster.ns])
            .labels(selector)
    };

    // With a selector that matches nothing, every pod is read live: by name, and in a list.
    for selector in ["mesh=yes", "nothing=matches"] {
        let reaper = eager(&tokens, pods(selector).finished_is_gone(false).start());
        assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 7);
        for token in &issued {
            assert_eq!(
                reaper
                    .reconcile(&cluster.ns, token.pod().unwrap().name())
                    .await
                    .unwrap()
                    .count(Reason::Current),
                1
            );
        }
    }
    let reaper = eager(&tokens, pods("nothing=matches").start());
    assert_eq!(
        reaper
            .reconcile(&cluster.ns, "failed")
            .await
            .unwrap()
            .changed(),
        1
    );
    assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
    assert_eq!(
        issued
            .iter()
            .map(|it| tokens.contains(it))
            .collect::<Vec<_>>(),
        [true, true, true, true, true, false, false]
    );
}

#[tokio::test]
async fn tokens_outside_the_scope_or_without_a_pod_are_counted_and_cost_no_request() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    tokens.issue(None);
    let outside = tokens.issue(Some(PodRef::new("elsewhere", "web").unwrap()));
    tokens.issue(Some(cluster.pod("live").await));
    let (faults, client) = cluster.faulty();
    let pods = inventory(client, &cluster).await;
    faults.clear();

    let report = eager(&tokens, &pods).sweep().await.unwrap();
    assert_eq!(
        [Reason::NoPod, Reason::OutOfScope, Reason::Current].map(|it| report.count(it)),
        [1, 1, 1]
    );
    assert_eq!(
        eager(&tokens, &pods)
            .reconcile_namespace("elsewhere")
            .await
            .unwrap()
            .count(Reason::OutOfScope),
        1
    );
    assert_eq!(
        pods.lookup(outside.pod().unwrap()).await.unwrap(),
        Presence::OutOfScope
    );
    assert_eq!(
        pods.list("elsewhere").await.unwrap_err().kind(),
        ErrorKind::OutOfScope
    );
    for (namespace, name) in [
        ("", "web"),
        (&*cluster.ns, ""),
        (&*cluster.ns, "../secrets"),
    ] {
        assert_eq!(
            eager(&tokens, &pods)
                .reconcile(namespace, name)
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::Invalid
        );
    }
    assert_eq!(
        eager(&tokens, &pods)
            .reconcile_namespace("")
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Invalid
    );
    assert!(faults.requests().iter().all(|it| it.verb() == "watch"));
}

#[tokio::test]
async fn a_namespace_that_is_gone_loses_its_tokens_unless_the_role_went_with_it() {
    let doomed = Cluster::with_controllers().await;
    let tokens = MemoryTokens::default();
    let healthy = doomed.sibling().await;
    let lost = tokens.issue(Some(doomed.pod("web").await));
    let orphan = never_existed(&tokens, &healthy, "web");
    tokens.issue(Some(healthy.pod("proves-the-store").await));
    let start = |client| {
        Pods::builder(client)
            .namespaces([&doomed.ns, &healthy.ns])
            .start()
    };
    let account = doomed
        .plane
        .account(start(doomed.client.clone()).required_access())
        .await
        .unwrap();
    doomed.delete_namespace().await;
    eventually("the namespace is gone", async || {
        doomed.namespace().await.is_none()
    })
    .await;

    let error = eager(&tokens, start(account.client().unwrap()))
        .sweep()
        .await
        .unwrap_err();
    let report = error.report().unwrap();
    assert_eq!(
        (error.kind(), report.count(Reason::Failed), report.changed()),
        (ErrorKind::Forbidden, 1, 1)
    );
    assert!(tokens.contains(&lost));
    assert!(!tokens.contains(&orphan));

    assert_eq!(
        eager(&tokens, Pods::builder(doomed.client.clone()).start())
            .sweep()
            .await
            .unwrap()
            .changed(),
        1
    );
}

#[tokio::test]
async fn a_read_that_fails_times_out_or_meets_a_proxy_keeps_the_token() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let pods = Pods::builder(client)
        .namespaces([&cluster.ns])
        .timeouts(Timeouts::default().request(Duration::from_secs(6)))
        .start();
    pods.ready(LONG).await.unwrap();
    let bare_404 =
        json!({"kind": "Status", "code": 404, "reason": "NotFound", "details": {}}).to_string();
    let faulty = [
        Fault::Status(500),
        Fault::Hang,
        Fault::LoseReply,
        Fault::respond(404, "<html>"),
        Fault::respond(404, bare_404),
        Fault::respond(200, "{}"),
    ];
    for (fault, verb) in faulty
        .iter()
        .flat_map(|fault| [(fault, "get"), (fault, "list")])
    {
        let tokens = MemoryTokens::default();
        let issued = ["a", "b", "c", "d"].map(|name| never_existed(&tokens, &cluster, name));
        let _broken = faults.inject(fault.clone(), move |it| it.is(verb, "pods"));
        let reaper = eager(&tokens, &pods).trust_cluster(true);
        let error = reaper.sweep().await.unwrap_err();
        // The first pod is looked up, and the other three are confirmed by one list.
        let failed: Vec<&str> = error
            .report()
            .unwrap()
            .entries()
            .iter()
            .filter(|it| it.error().is_some())
            .map(|it| it.subject())
            .collect();
        assert!(
            failed.contains(&issued[usize::from(verb == "list")].id()),
            "{fault:?} on {verb}"
        );
        assert!(
            issued
                .iter()
                .all(|token| tokens.contains(token) == failed.contains(&token.id())),
            "{fault:?} on {verb}"
        );
    }
}

#[tokio::test]
async fn the_wrong_cluster_halts_with_nothing_revoked_even_when_names_match() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    let same_names = each(0..12, async |n| cluster.pod(&format!("web-{n}")).await).await;
    let issued: Vec<Token> = same_names
        .iter()
        .map(|pod| tokens.issue(Some(pod.clone().with_uid("of-another-cluster"))))
        .collect();
    let reaper = eager(&tokens, inventory(cluster.client.clone(), &cluster).await);
    for result in [
        reaper.sweep().await,
        reaper.reconcile_namespace(&cluster.ns).await,
        reaper.reconcile(&cluster.ns, "web-0").await,
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
        assert!(error.message().contains("trust_cluster(true)"), "{error}");
    }
    assert!(issued.iter().all(|token| tokens.contains(token)));
    assert_eq!(
        reaper.trust_cluster(true).sweep().await.unwrap().changed(),
        12
    );
}

#[tokio::test]
async fn a_scale_to_zero_that_was_watched_does_not_halt() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    let pods = inventory(cluster.client.clone(), &cluster).await;
    let departures = pods.departures();
    let all = each(0..12, async |n| cluster.pod(&format!("web-{n}")).await).await;
    for pod in &all {
        tokens.issue(Some(pod.clone()));
        cluster
            .patch::<Pod>(
                pod.name(),
                json!({"metadata": {"labels": {"no": "departure"}}}),
            )
            .await;
        cluster.delete::<Pod>(pod.name()).await;
    }
    let mut departed: Vec<PodRef> = soon(departures.take(12).collect()).await;
    departed.sort_by_key(|pod| all.iter().position(|it| it == pod));
    assert_eq!((departed, pods.cached(&all[0])), (all, Sighting::Departed));
    assert_eq!(eager(&tokens, pods).sweep().await.unwrap().changed(), 12);
}

#[tokio::test]
async fn a_pin_on_another_cluster_halts_even_for_one_token() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    let token = never_existed(&tokens, &cluster, "web");
    let pods = Pods::builder(cluster.client.clone())
        .namespaces([&cluster.ns])
        .cluster_uid("another")
        .start();
    let error = eager(&tokens, pods)
        .trust_cluster(true)
        .sweep()
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
    assert!(error.message().contains("pinned"), "{error}");
    assert!(tokens.contains(&token), "{error}");
}
