//! Logins that are slow, denied, or made in an admin partition.

use std::time::Duration;

use futures::future::join_all;
use kube_steady::consul::Login;
use support::LONG;

use super::*;

#[tokio::test]
async fn each_of_130_logins_at_once_waits_for_as_long_as_its_own_deadline_allows() {
    let cluster = Cluster::shared().await;
    // Consul serves five logins a second, so the last waits for 24 s.
    let agent = Agent::dev(json!({})).await;
    let mesh = Mesh::new(&agent, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    let consul = agent.client();
    let logins = (0..130).map(|_| consul.login(Login::new(mesh.method(), &jwt)));
    let results = join_all(logins).await;
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    assert_eq!(failures.len(), 0, "{:?}", failures[0]);
    assert_eq!(mesh.store().list().await.unwrap().len(), 130);
}

#[tokio::test]
async fn the_barrier_hears_an_agent_that_is_slower_than_the_request_timeout() {
    let slow = stand_in(|_| async {
        tokio::time::sleep(Duration::from_millis(150)).await;
        (200, "{}".into())
    })
    .await;
    let builder = Consul::builder(slow.address.to_string());
    let consul = builder.timeout(Duration::from_millis(50)).build().unwrap();
    consul.wait_for_token(UNKNOWN, LONG / 9).await.unwrap();
}

#[tokio::test]
async fn a_token_list_may_take_longer_than_other_requests() {
    let listed = json!([{"AccessorID": UNKNOWN, "AuthMethod": "k8s"}]).to_string();
    let slow = stand_in(move |_| {
        let listed = listed.clone();
        async move {
            tokio::time::pause();
            tokio::time::advance(Duration::from_secs(20)).await;
            tokio::time::resume();
            (200, listed)
        }
    })
    .await;
    let tokens = client_of(&slow).tokens(["k8s"]).list().await;
    assert_eq!(tokens.unwrap().len(), 1);
}

#[tokio::test]
async fn a_login_that_matches_no_binding_rule_points_to_the_binding_rules() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let path = format!("/v1/acl/binding-rules?authmethod={}", mesh.method());
    let mut rule = agent.call("GET", &path, None).await[0].take();
    rule["Selector"] = "serviceaccount.name==other".into();
    let path = format!("/v1/acl/binding-rule/{}", rule["ID"].as_str().unwrap());
    agent.call("PUT", &path, Some(rule)).await;

    let login = Login::new(mesh.method(), jwt(&cluster, None).await);
    let error = agent.client().login(login).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Forbidden, "{error}");
    let command = format!("consul acl binding-rule list -method {}", mesh.method());
    assert!(error.message().contains(&command), "{error}");
}

/// Admin partitions need Consul Enterprise. This plays one of its servers in front of a real agent.
#[tokio::test]
async fn a_login_in_an_admin_partition_succeeds_with_no_client_agent() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let server = in_front_of(agent, |request| {
        let words =
            r#"request targets partition "shop" which does not match agent partition "default""#;
        request.contains("/v1/agent/").then_some((400, words))
    })
    .await;
    let builder = Consul::builder(server.address.to_string());
    let consul = builder.partition("shop").build().unwrap();

    let login = Login::new(mesh.method(), jwt(&cluster, None).await);
    let token = consul.login(login).await.unwrap();
    assert!(agent.accepts(token.expose_secret()).await);
}
