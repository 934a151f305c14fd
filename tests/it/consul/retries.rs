//! A login outlasts the failures that cannot have made a token.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use kube_steady::{Access, consul::Login};
use serde_json::Value;
use support::eventually;

use super::*;

/// Logs in through `agent`, and calls `heal` once the login has been sent a second time.
async fn log_in_despite(trouble: &str, agent: &Agent, login: Login, heal: impl Future) {
    let tries = Arc::new(AtomicUsize::new(0));
    let counter = tries.clone();
    let proxy = in_front_of(agent, move |request| {
        if request.contains("/v1/acl/login") {
            counter.fetch_add(1, SeqCst);
        }
        None
    })
    .await;
    let logging_in = async {
        let result = client_of(&proxy).login(login).await;
        assert!(result.is_ok(), "{trouble}: {result:?}");
    };
    let healing = async {
        eventually("it tries again", async || tries.load(SeqCst) >= 2).await;
        heal.await;
    };
    tokio::join!(logging_in, healing);
}

#[tokio::test]
async fn a_login_waits_for_an_agent_to_join() {
    let cluster = Cluster::shared().await;
    let server = Agent::dev(json!({})).await;
    let mesh = Mesh::new(&server, &cluster, 1).await;
    // With no server to resolve a token, only this one lets the test make the agent join.
    let config = json!({"data_dir": "data", "acl": {"tokens": {"agent_master": UNKNOWN}}});
    let agent = Agent::spawn(&[], config);
    eventually("the agent listens", async || {
        let answer = agent.send("GET", "/v1/agent/self", UNKNOWN, None).await;
        answer.is_some()
    })
    .await;

    let login = Login::new(mesh.method(), jwt(&cluster, None).await);
    let join = format!("/v1/agent/join/{}", server.serf);
    let joining = agent.send("PUT", &join, UNKNOWN, None);
    log_in_despite("not joined", &agent, login, joining).await;
    assert_eq!(mesh.store().list().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_login_waits_until_consul_can_ask_kubernetes() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;

    let overloaded = stand_in(|_| std::future::ready((503, "overloaded".into()))).await;
    let review = Access::new("authentication.k8s.io", "tokenreviews", ["create"]);
    let only_reviews = cluster.plane.account([review]).await.unwrap();
    let kubeconfig = std::fs::read(only_reviews.kubeconfig()).unwrap();
    let kubeconfig: Value = serde_json::from_slice(&kubeconfig).unwrap();
    let only_reviews = &kubeconfig["users"][0]["user"]["token"];
    let forged = format!("{}AAAA", &jwt[..jwt.len() - 4]);
    let troubles = [
        (
            "no connection",
            json!({"Host": format!("https://{}", overloaded.address)}),
        ),
        (
            "503",
            json!({"Host": format!("http://{}", overloaded.address)}),
        ),
        (
            "no service account",
            json!({"ServiceAccountJWT": only_reviews}),
        ),
        ("no token review", json!({"ServiceAccountJWT": jwt})),
        ("401", json!({"ServiceAccountJWT": forged})),
    ];
    for (trouble, config) in &troubles {
        let method = mesh.method();
        mesh.reconfigure(method, config.clone()).await;
        let login = Login::new(method, &jwt);
        log_in_despite(trouble, agent, login, mesh.refill(method)).await;
    }
    assert_eq!(mesh.store().list().await.unwrap().len(), troubles.len());
}

#[tokio::test]
async fn a_login_waits_out_rate_limits_and_servers_that_are_out_of_reach() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    for answer in [
        (503, "rate limit exceeded, try again later"),
        (
            503,
            "rate limit exceeded for operation that can only be performed by the leader",
        ),
        (500, "No known Consul servers"),
        (
            500,
            "rpc error getting client: failed to get conn: connection refused",
        ),
        (500, "Remote DC has no server currently reachable"),
    ] {
        let tries = AtomicUsize::new(0);
        let proxy = in_front_of(agent, move |_| {
            (tries.fetch_add(1, SeqCst) == 0).then_some(answer)
        })
        .await;
        let login = Login::new(mesh.method(), &jwt);
        let result = client_of(&proxy).login(login).await;
        assert!(result.is_ok(), "{answer:?}: {result:?}");
    }
}

#[tokio::test]
async fn a_login_that_runs_out_of_time_names_the_cause_and_not_the_jwt() {
    let answer = "rpc error making call: annotation lookup failed: connection refused";
    let server = stand_in(move |_| std::future::ready((500, answer.into()))).await;
    // The login is told to end at once, and hears its first try out.
    let login = Login::new("k8s", "a.b.c").abort_on(async {});
    let error = client_of(&server).login(login).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    assert!(error.message().contains("ask Kubernetes"), "{error}");
}
