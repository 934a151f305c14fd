//! The main job, on a real API server and a real Consul.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube_steady::{
    ErrorKind, Reason, Result, async_trait,
    cache::Timeouts,
    consul::Consul,
    gate::Readiness,
    pods::{PodRef, Presence, Sighting},
    testing::{Fault, Faults},
};

use super::*;
use support::{
    cluster::all_but_one,
    consul::{Agent, Mesh},
    each, naive,
    net::client_from,
    soon,
};

async fn orphans(mesh: &Mesh, cluster: &Cluster<'_>, count: usize) -> Vec<String> {
    each(0..count, async |n| {
        let token = mesh.start_pod(cluster, &format!("gone-{n}")).await;
        cluster.delete::<Pod>(&format!("gone-{n}")).await;
        token
    })
    .await
}

#[tokio::test]
async fn keeps_the_tokens_of_pods_that_the_cache_has_not_seen_where_the_naive_order_does_not() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 25).await;
    let (faults, client) = cluster.faulty();
    let gone = orphans(&mesh, &cluster, 50).await;
    let reaper = eager(mesh.store(), inventory(client, &cluster).await);
    let held = faults.inject(Fault::HoldEvents, |it| it.is("watch", "pods"));
    held.reached().await;

    // The naive cleaner has listed pods, and is about to list tokens.
    let slow = Faults::new();
    let between_its_lists = slow.inject(Fault::Pause, |it| it.is("list", "tokens"));
    let store = slow.store(mesh.store());
    let mut naive = std::pin::pin!(naive::clean_tokens(&cluster.client, &cluster.ns, &store));
    tokio::select! { () = between_its_lists.reached() => {}, _ = &mut naive => unreachable!() }

    let sweeps = async {
        loop {
            drop(reaper.sweep().await.unwrap());
        }
    };
    let logins = each(0..200, async |n| {
        mesh.start_pod(&cluster, &format!("live-{n}")).await
    });
    let live = tokio::select! { live = logins => live, never = sweeps => never };
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 200);
    assert_eq!(
        (mesh.surviving(&live).await, mesh.surviving(&gone).await),
        (200, 0)
    );

    drop(between_its_lists);
    naive.await.unwrap();
    assert_eq!(mesh.surviving(&live).await, 0);
}

#[tokio::test]
async fn a_gone_pods_token_is_revoked_behind_a_proxy_that_holds_the_body_of_every_watch() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    let live = [mesh.start_pod(&cluster, "live").await];
    let gone = [mesh.start_pod(&cluster, "gone").await];
    let (faults, client) = cluster.faulty();
    let _held = faults.inject(Fault::HoldEvents, |it| it.is("watch", "pods"));
    let pods = Pods::builder(client)
        .namespaces([&cluster.ns])
        .timeouts(Timeouts::default().watch(Duration::from_secs(1)))
        .start();
    pods.ready(LONG).await.unwrap();
    let mut departures = pods.departures();
    let reaper = eager(mesh.store(), pods);

    cluster.delete::<Pod>("gone").await;
    assert_eq!(soon(departures.next()).await.unwrap().name(), "gone");
    assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
    assert_eq!(mesh.surviving(&gone).await, 0);
    assert_eq!(mesh.surviving(&live).await, 1);
}

#[tokio::test]
async fn a_new_pod_of_the_same_name_does_not_keep_the_old_pods_token() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let old = mesh.start_pod(&cluster, "web-0").await;
    cluster.delete::<Pod>("web-0").await;
    let new = mesh.start_pod(&cluster, "web-0").await;

    let report = eager(
        mesh.store(),
        inventory(cluster.client.clone(), &cluster).await,
    )
    .reconcile(&cluster.ns, "web-0")
    .await
    .unwrap();
    assert_eq!(
        (mesh.surviving(&[old]).await, mesh.surviving(&[new]).await),
        (0, 1)
    );
    assert!(
        report.entries()[0].detail().contains("replaced"),
        "{report}"
    );
}

#[tokio::test]
async fn a_gate_that_lies_ready_over_an_empty_cache_costs_no_token() {
    struct Liar(Pods);
    impl ReadinessGate for Liar {
        fn readiness(&self) -> Readiness {
            Readiness::ready()
        }
    }
    #[async_trait]
    impl PodInventory for Liar {
        async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
            self.0.lookup(pod).await
        }
        async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
            self.0.list(namespace).await
        }
        fn cached(&self, _: &PodRef) -> Sighting {
            Sighting::Unknown
        }
    }
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 3).await;
    let live = each(0..20, async |n| {
        mesh.start_pod(&cluster, &format!("live-{n}")).await
    })
    .await;
    let gone = orphans(&mesh, &cluster, 2).await;

    let reaper = eager(
        mesh.store(),
        Liar(inventory(cluster.client.clone(), &cluster).await),
    );
    assert_eq!(
        reaper
            .reconcile(&cluster.ns, "gone-0")
            .await
            .unwrap()
            .changed(),
        1,
        "an empty cache is no reason to halt"
    );
    assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
    assert_eq!(
        (mesh.surviving(&live).await, mesh.surviving(&gone).await),
        (20, 0)
    );
}

#[tokio::test]
async fn required_access_is_exact_and_each_403_is_fatal_within_a_few_round_trips() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let gone = orphans(&mesh, &cluster, 5).await;
    let system = Cluster {
        ns: "kube-system".into(),
        ..cluster.clone()
    }
    .namespace()
    .await
    .unwrap()
    .metadata
    .uid
    .unwrap();
    let reaper = |client| {
        eager(
            mesh.store(),
            Pods::builder(client)
                .namespaces([&cluster.ns])
                .cluster_uid(&system)
                .start(),
        )
    };
    let access = reaper(cluster.client.clone()).required_access();

    for (left_out, rest) in all_but_one(&access) {
        let account = cluster.plane.account(rest).await.unwrap();
        let faults = Faults::new();
        let error = soon(reaper(faults.client(account.client().unwrap())).sweep())
            .await
            .unwrap_err();
        assert_eq!(
            error.kind(),
            ErrorKind::Forbidden,
            "without {left_out}: {error}"
        );
        assert!(
            error
                .missing_access()
                .iter()
                .flat_map(|it| it.each_verb())
                .any(|it| it == left_out),
            "{error}"
        );
        assert!(faults.requests().len() <= 10, "{:?}", faults.requests());
        assert_eq!(
            error.report().unwrap().changed(),
            0,
            "{:?}",
            faults.requests()
        );
        assert_eq!(mesh.surviving(&gone).await, 5, "without {left_out}");
    }
    let report = reaper(
        cluster
            .plane
            .account(access)
            .await
            .unwrap()
            .client()
            .unwrap(),
    )
    .sweep()
    .await
    .unwrap();
    assert_eq!((report.changed(), mesh.surviving(&gone).await), (5, 0));
}

#[tokio::test]
async fn bad_credentials_on_either_side_are_fatal_and_revoke_nothing() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let gone = orphans(&mesh, &cluster, 3).await;

    let mut kubeconfig: serde_json::Value =
        serde_json::from_slice(&std::fs::read(cluster.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["token"] = "wrong".into();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let faults = Faults::new();
    let unknown_user = Pods::builder(faults.client(client_from(file.path()))).start();
    assert_eq!(
        soon(eager(mesh.store(), unknown_user).sweep())
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Unauthenticated
    );
    assert!(faults.requests().len() <= 6);

    let pods = inventory(cluster.client.clone(), &cluster).await;
    for (token, kind, words) in [
        (
            agent.token_with(r#"acl = "read""#).await,
            ErrorKind::Forbidden,
            r#"needs acl = "write""#,
        ),
        (
            agent.token_with(r#"operator = "read""#).await,
            ErrorKind::Forbidden,
            r#"needs acl = "read""#,
        ),
        (
            "11111111-2222-4333-8444-555555555555".into(),
            ErrorKind::Unauthenticated,
            "ACL not found",
        ),
    ] {
        let store = Consul::builder(&agent.address)
            .token(&token)
            .build()
            .unwrap()
            .tokens(&mesh.methods);
        let error = soon(eager(store, &pods).sweep()).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.message().contains(words), "{error}");
        assert!(!error.message().contains(&token), "{error}");
    }
    assert_eq!(mesh.surviving(&gone).await, 3);
}
