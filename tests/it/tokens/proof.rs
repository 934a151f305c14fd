//! Nothing is revoked without proof that it is this cluster's. Two API servers share one Consul.

use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube_steady::{
    ErrorKind,
    testing::{Fault, Faults, Injection},
};
use serde_json::json;
use support::{
    consul::{Agent, Mesh, jwt},
    each,
    net::{Proxy, client_from},
};

use super::*;

const KEYS: &str = "/openid/v1/jwks";

async fn start_pods(mesh: &Mesh, cluster: &Cluster<'_>, prefix: &str) -> Vec<String> {
    each(0..3, async |n| {
        mesh.start_pod(cluster, &format!("{prefix}-{n}")).await
    })
    .await
}

/// The token of a pod that went before any reaper was started.
async fn leak(mesh: &Mesh, cluster: &Cluster<'_>, name: &str) -> String {
    let token = mesh.start_pod(cluster, name).await;
    cluster.delete::<Pod>(name).await;
    token
}

/// Plays a proxy that passes on only the API's resources.
fn hide_the_keys(faults: &Faults) -> Injection {
    faults.inject(Fault::respond(404, "<html>"), |it| it.resource() == KEYS)
}

async fn cluster_uid(cluster: &Cluster<'_>) -> String {
    let system = Cluster {
        ns: "kube-system".into(),
        ..cluster.clone()
    };
    system.namespace().await.unwrap().metadata.uid.unwrap()
}

#[tokio::test]
async fn another_clusters_auth_method_loses_no_token_alone_or_beside_our_own() {
    let (here, there) = two_clusters().await;
    let agent = Agent::shared().await;
    let ours = Mesh::new(agent, &here, 1).await;
    let theirs = Mesh::new(agent, &there, 1).await;
    let our_tokens = start_pods(&ours, &here, "web").await;
    let mut their_tokens = start_pods(&theirs, &there, "web").await;
    there.pod("only-there").await;
    their_tokens.push(theirs.login_by_name(&there, "only-there").await);
    let orphan = [leak(&ours, &here, "gone").await];

    let both = [&ours.methods[0], &theirs.methods[0]];
    for (methods, orphans_left) in [(&both[1..], 1), (&both[..], 0)] {
        // The pin says which cluster the reaper is in, and nothing about the auth method.
        let pods = Pods::builder(here.client.clone())
            .namespaces([&here.ns])
            .cluster_uid(cluster_uid(&here).await)
            .start();
        let store = agent.client().tokens(methods.iter().copied());
        let result = eager(store, pods).sweep().await;
        assert_eq!(theirs.surviving(&their_tokens).await, 4);
        assert_eq!(ours.surviving(&our_tokens).await, 3);
        assert_eq!(ours.surviving(&orphan).await, orphans_left);
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
        assert!(error.message().contains(&theirs.methods[0]), "{error}");
        assert!(!error.message().contains(&ours.methods[0]), "{error}");
    }
}

#[tokio::test]
async fn a_cluster_that_was_scaled_to_zero_is_swept_through_a_proxy_with_only_pod_permissions() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 3).await;
    let account = cluster.account::<Pod>(&["get", "list", "watch"]).await;
    let (_proxy, kubeconfig) = Proxy::for_kubeconfig(account.kubeconfig()).await;
    let leaked = each(0..12, async |n| {
        leak(&mesh, &cluster, &format!("web-{n}")).await
    })
    .await;

    let faults = Faults::new();
    let pods = inventory(faults.client(client_from(&kubeconfig)), &cluster).await;
    let report = eager(mesh.store(), pods).sweep().await.unwrap();
    assert_eq!((report.changed(), mesh.surviving(&leaked).await), (12, 0));

    // A request with no body cannot carry the reviewer's JWT, and the three methods share one.
    let mut requests = faults.requests();
    requests.retain(|it| it.resource() != "pods");
    assert_eq!(requests.len(), 1, "{requests:?}");
    assert!(requests[0].is("get", KEYS), "{requests:?}");
}

#[tokio::test]
async fn one_live_pod_is_proof_for_24_leaked_tokens_where_the_configuration_gives_none() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    let mut leaked = Vec::new();
    for n in 0..24 {
        mesh.refill(mesh.method()).await;
        let meta = json!({"pod": format!("{}/gone-{n}", cluster.ns)});
        leaked.push(mesh.login(&jwt, meta).await.0);
    }
    let account = cluster.account::<Pod>(&["get", "list", "watch"]).await;
    let faults = Faults::new();
    let _hidden = hide_the_keys(&faults);
    let pods = inventory(faults.client(account.client().unwrap()), &cluster).await;
    let reaper = eager(mesh.store(), pods);

    cluster.pod("only-a-name").await;
    let mut live = vec![mesh.login_by_name(&cluster, "only-a-name").await];
    let error = reaper.sweep().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
    assert_eq!(mesh.surviving(&leaked).await, 24);

    live.push(mesh.start_pod(&cluster, "live").await);
    assert_eq!(reaper.sweep().await.unwrap().changed(), 24);
    assert_eq!(mesh.surviving(&live).await, 2);
    for remedy in [mesh.method(), KEYS, "serviceaccounts", "trust_cluster"] {
        assert!(error.message().contains(remedy), "{error}");
    }
}

#[tokio::test]
async fn without_the_keys_the_uid_of_the_reviewers_service_account_decides() {
    let (here, there) = two_clusters().await;
    let agent = Agent::shared().await;
    let access = [
        here.access::<Pod>(&["get", "list", "watch"]),
        kube_steady::Access::to::<ServiceAccount>(["get"]),
    ];
    let account = here.plane.account(access).await.unwrap();
    let faults = Faults::new();
    let _hidden = hide_the_keys(&faults);

    for (cluster, left) in [(&here, 0), (&there, 1)] {
        let mesh = Mesh::new(agent, cluster, 1).await;
        let leaked = [leak(&mesh, cluster, "gone").await];
        // A new inventory has not seen the pod go.
        let fresh = inventory(faults.client(account.client().unwrap()), &here).await;
        let result = eager(mesh.store(), fresh).sweep().await;
        assert_eq!(mesh.surviving(&leaked).await, left, "{result:?}");
        assert_eq!(result.is_err(), left == 1, "{result:?}");
    }
}

#[tokio::test]
async fn an_auth_method_that_was_moved_to_another_cluster_is_no_longer_ours() {
    let (here, there) = two_clusters().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &here, 1).await;
    mesh.start_pod(&here, "stays").await;
    let watched = [mesh.start_pod(&here, "watched").await];
    leak(&mesh, &here, "gone").await;
    let reaper = eager(mesh.store(), inventory(here.client.clone(), &here).await);
    assert_eq!(reaper.sweep().await.unwrap().changed(), 1);

    let elsewhere = Mesh::new(agent, &there, 0).await;
    mesh.reconfigure(mesh.method(), elsewhere.config).await;
    let their_tokens = start_pods(&mesh, &there, "web").await;
    here.delete::<Pod>("watched").await;
    support::eventually("the token of the pod that we saw goes", async || {
        drop(reaper.sweep().await);
        mesh.surviving(&watched).await == 0
    })
    .await;
    assert_eq!(mesh.surviving(&their_tokens).await, 3);
}

#[tokio::test]
async fn a_store_of_the_users_own_needs_a_uid_that_was_seen_here_or_someone_to_vouch() {
    let cluster = Cluster::shared().await;
    let uid = cluster_uid(&cluster).await;
    let same_name = cluster.pod("same-name").await;
    let finished = cluster.pod("finished").await;
    let status = json!({"phase": "Succeeded"});
    cluster.set_pod_status("finished", status).await.unwrap();
    let live = cluster.pod("live").await;

    for (proof, is_enough) in [
        ("a name", false),
        ("another UID", false),
        ("a live pod", true),
        ("a pod that the cache lacks", true),
        ("a finished pod", true),
        ("cluster_uid", true),
        ("trust_cluster", true),
    ] {
        let tokens = MemoryTokens::default();
        let orphan = tokens.issue(PodRef::new(&cluster.ns, "gone").ok());
        let mut pods = Pods::builder(cluster.client.clone()).namespaces([&cluster.ns]);
        match proof {
            "a name" => drop(tokens.issue(Some(same_name.clone().with_uid("")))),
            "another UID" => drop(tokens.issue(Some(same_name.clone().with_uid("other")))),
            "a live pod" => drop(tokens.issue(Some(live.clone()))),
            "a pod that the cache lacks" => {
                tokens.issue(Some(live.clone()));
                pods = pods.labels("nothing=matches");
            }
            "a finished pod" => drop(tokens.issue(Some(finished.clone()))),
            "cluster_uid" => pods = pods.cluster_uid(&uid),
            _ => {}
        }
        let reaper = eager(&tokens, pods.start()).trust_cluster(proof == "trust_cluster");
        let result = reaper.reconcile(&cluster.ns, "gone").await;
        assert_eq!(!tokens.contains(&orphan), is_enough, "{proof}: {result:?}");
        if !is_enough {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
            assert!(error.message().contains("cluster_uid"), "{error}");
        }
    }
}
