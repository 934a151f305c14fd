//! Two real datacenters.

use serde_json::Value;
use support::{consul::Federation, eventually};

use super::*;

fn store_in(datacenter: &str, agent: &Agent, methods: &[String]) -> ConsulTokens {
    let builder = Consul::builder(&agent.address).token(ROOT);
    let consul = builder.datacenter(datacenter).build().unwrap();
    consul.tokens(methods)
}

async fn has_token(agent: &Agent, accessor: &str) -> bool {
    let path = format!("/v1/acl/token/{accessor}");
    agent.send("GET", &path, ROOT, None).await.unwrap().status() == 200
}

/// Makes a global token of a pod, and waits until the secondary has it.
async fn global_token(federation: &Federation, pod: &str) -> String {
    let body = json!({"Description": description(pod)});
    let token = federation.primary.call("PUT", "/v1/acl/token", Some(body));
    let accessor = token.await["AccessorID"].as_str().unwrap().to_owned();
    eventually("the token is replicated", async || {
        has_token(&federation.secondary, &accessor).await
    })
    .await;
    accessor
}

/// Logins make global tokens only from Consul 1.8 on. This passes everything on to a real agent,
/// but says that `method` issued the global token `accessor`, and has this `TokenLocality`.
async fn with_global_login(agent: &Agent, method: &str, accessor: &str, locality: &str) -> Server {
    let address = agent.address.clone();
    let claims = json!({"method": method, "accessor": accessor, "locality": locality});
    stand_in(move |mut request| {
        let path = request.uri().path().to_owned();
        let query = request.uri().query().unwrap_or_default();
        let unfiltered = query.replace("authmethod=", "ignored=");
        let url = format!("http://{address}{path}?{unfiltered}");
        *request.uri_mut() = url.parse().unwrap();
        let claims = claims.clone();
        async move {
            let answer = Http::new().send(request).await.unwrap();
            if answer.status() != 200 {
                return (answer.status().as_u16(), answer.into_body());
            }
            let mut body: Value = serde_json::from_str(answer.body()).unwrap();
            if path.starts_with("/v1/acl/auth-method/") {
                body["TokenLocality"] = claims["locality"].clone();
            } else if let Some(tokens) = body.as_array_mut() {
                for token in tokens {
                    if token["AccessorID"] == claims["accessor"] {
                        token["AuthMethod"] = claims["method"].clone();
                    }
                }
            }
            (200, body.to_string())
        }
    })
    .await
}

#[tokio::test]
async fn a_token_that_the_agent_cannot_reach_is_an_error_and_not_reported_as_removed() {
    let cluster = Cluster::shared().await;
    let Federation { primary, secondary } = Federation::shared().await;
    let mesh = Mesh::new(secondary, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    let (token, _) = mesh.login(&jwt, json!({"pod": "shop/gone"})).await;

    let from_afar = reaper_of(store_in("dc2", primary, &mesh.methods));
    let error = from_afar.sweep().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert!(
        error.message().contains(r#"use an agent in "dc2""#),
        "{error}"
    );
    assert_eq!(error.report().unwrap().changed(), 0);
    assert!(has_token(secondary, &token).await);

    let at_home = reaper_of(store_in("dc2", secondary, &mesh.methods));
    assert_eq!(at_home.sweep().await.unwrap().changed(), 1);
    assert!(!has_token(secondary, &token).await);
}

#[tokio::test]
async fn an_agent_in_a_secondary_revokes_the_primarys_tokens() {
    let cluster = Cluster::shared().await;
    let Federation { primary, secondary } = Federation::shared().await;
    let mesh = Mesh::new(primary, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    let (token, _) = mesh.login(&jwt, json!({"pod": "shop/gone"})).await;

    let reaper = reaper_of(store_in("dc1", secondary, &mesh.methods));
    assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
    assert!(!has_token(primary, &token).await);
}

#[tokio::test]
async fn a_secondary_keeps_the_global_tokens_of_the_primarys_method_of_the_same_name() {
    let cluster = Cluster::shared().await;
    let federation = Federation::shared().await;
    let mesh = Mesh::new(&federation.secondary, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    let (ours, _) = mesh.login(&jwt, json!({"pod": "shop/gone"})).await;
    let theirs = global_token(federation, "shop/in-another-cluster").await;

    let secondary = with_global_login(&federation.secondary, mesh.method(), &theirs, "").await;
    let reaper = reaper_of(client_of(&secondary).tokens(&mesh.methods));
    let report = reaper.sweep().await.unwrap();
    assert!(has_token(&federation.primary, &theirs).await);
    assert!(!has_token(&federation.secondary, &ours).await);
    assert_eq!(report.changed(), 1);
}

#[tokio::test]
async fn the_global_tokens_of_our_own_method_are_revoked_through_either_datacenter() {
    let cluster = Cluster::shared().await;
    let federation = Federation::shared().await;
    let mesh = Mesh::new(&federation.primary, &cluster, 1).await;
    for agent in [&federation.primary, &federation.secondary] {
        let token = global_token(federation, "shop/gone").await;
        let server = with_global_login(agent, mesh.method(), &token, "global").await;
        let builder = Consul::builder(server.address.to_string()).token(ROOT);
        let consul = builder.datacenter("dc1").build().unwrap();
        let report = reaper_of(consul.tokens(&mesh.methods)).sweep().await;
        assert_eq!(report.unwrap().changed(), 1);
        assert!(!has_token(&federation.primary, &token).await);
    }
}
