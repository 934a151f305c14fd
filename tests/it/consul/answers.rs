//! What Consul's answers mean, and which pod a token belongs to.

use std::sync::Arc;

use kube_steady::{pods::PodRef, tokens::Token};

use super::*;

#[tokio::test]
async fn lists_only_the_tokens_of_its_methods_and_finds_their_pods() {
    let cluster = Cluster::shared().await;
    let agent = Agent::shared().await;
    let mesh = Mesh::new(agent, &cluster, 1).await;
    let other = Mesh::new(agent, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    let web = PodRef::new("shop", "web").unwrap();
    other.login(&jwt, json!({"pod": "shop/other"})).await;
    assert!(mesh.store().list().await.unwrap().is_empty());
    let mut expected = Vec::new();
    for (meta, pod) in [
        (json!({"pod": "shop/web"}), Some(web.clone())),
        (
            json!({"pod": "shop/web", "pod-uid": UNKNOWN}),
            Some(web.clone().with_uid(UNKNOWN)),
        ),
        (
            json!({"component": "mesh-gateway", "pod": "shop/web"}),
            Some(web.clone()),
        ),
        (json!({"component": "connect-injector"}), None),
        (json!({"gateway": "shop/edge"}), None),
        (json!({"pod": "shop/"}), None),
        (json!({"pod": "shop/../../secrets?x"}), None),
        (json!(null), None),
    ] {
        expected.push(Token::new(mesh.login(&jwt, meta).await.0, pod));
    }
    let same = |listed: Vec<Token>| {
        listed.len() == expected.len() && expected.iter().all(|it| listed.contains(it))
    };
    assert!(same(mesh.store().list().await.unwrap()));

    let address = agent.address.clone();
    let drops_the_filter = stand_in(move |_| {
        let request = http::Request::get(format!("http://{address}/v1/acl/tokens"))
            .header("x-consul-token", ROOT);
        async {
            (
                200,
                Http::new()
                    .send(request.body(String::new()).unwrap())
                    .await
                    .unwrap()
                    .into_body(),
            )
        }
    });
    assert!(same(
        client_of(&drops_the_filter.await)
            .tokens(&mesh.methods)
            .list()
            .await
            .unwrap()
    ));

    let gateways = mesh.store().map_pod(move |it| {
        it.description()
            .contains(r#""gateway""#)
            .then(|| web.clone())
    });
    let mapped: Vec<Token> = gateways
        .list()
        .await
        .unwrap()
        .into_iter()
        .filter(|it| it.pod().is_some())
        .collect();
    assert_eq!(
        mapped.iter().map(Token::id).collect::<Vec<_>>(),
        [expected[4].id()]
    );
}

#[tokio::test]
async fn an_unknown_or_empty_auth_method_is_an_error() {
    let consul = Agent::shared().await.client();
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    mesh.login(&jwt(&cluster, None).await, json!({})).await;
    let shouted = mesh.methods[0].to_uppercase();
    for methods in [
        vec![],
        vec![""],
        vec!["misspelt"],
        vec!["a/../b"],
        vec![&*shouted],
    ] {
        assert_eq!(
            consul
                .tokens(methods.clone())
                .list()
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::Invalid,
            "{methods:?}"
        );
    }
    assert_eq!(
        consul
            .tokens(["a"])
            .revoke(&Token::new("self", None))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test]
async fn acls_that_are_off_and_an_agent_that_is_down_are_told_apart() {
    let agent = Agent::spawn(&["-dev"], json!({"acl": {"enabled": false}}));
    let store = agent.client().tokens(["k8s"]);
    support::eventually("it says that ACLs are off", async || {
        store.list().await.unwrap_err().kind() == ErrorKind::NotServed
    })
    .await;
    drop(agent);
    assert_eq!(
        store.list().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
async fn every_answer_maps_to_its_kind_and_quotes_no_token() {
    use ErrorKind::*;
    for (code, body, kind) in [
        (
            403,
            "rpc error making call: Permission denied".into(),
            Forbidden,
        ),
        (
            403,
            "Permission denied: token with AccessorID 'x' lacks permission 'acl:read'".into(),
            Forbidden,
        ),
        (
            403,
            "rpc error making call: ACL not found".into(),
            Unauthenticated,
        ),
        (401, "ACL support disabled".into(), NotServed),
        (500, "No cluster leader".into(), Unavailable),
        (
            500,
            "The ACL system is currently in legacy mode.".into(),
            Unavailable,
        ),
        (429, String::new(), Unavailable),
        (
            503,
            "rate limit exceeded, try again later".into(),
            Unavailable,
        ),
        (
            403,
            format!("<html>a proxy refuses X-Consul-Token: {ROOT}</html>"),
            Rejected,
        ),
        (404, "<html>no route</html>".into(), NotServed),
        (301, String::new(), NotServed),
        (200, "<html>please log in</html>".into(), Unavailable),
        (
            200,
            format!(r#"[{{"AccessorID": 1, "SecretID": "{ROOT}"}}]"#),
            Unavailable,
        ),
    ] {
        let answer = body.clone();
        let server = stand_in(move |_| std::future::ready((code, answer.clone()))).await;
        let store = client_of(&server).tokens(["k8s"]);
        for error in [
            store.list().await.unwrap_err(),
            store.revoke(&Token::new(UNKNOWN, None)).await.unwrap_err(),
        ] {
            assert_eq!(error.kind(), kind, "{code} {body}: {error:?}");
            assert!(
                !format!("{error:?} {store:?}").contains(ROOT),
                "{code} {body}: {error:?}"
            );
        }
    }
    let silent = stand_in(|_| std::future::pending()).await;
    let consul = Consul::builder(silent.address.to_string())
        .timeout(std::time::Duration::from_millis(50))
        .build()
        .unwrap();
    assert_eq!(
        consul.tokens(["k8s"]).list().await.unwrap_err().kind(),
        Timeout
    );
}

#[tokio::test]
async fn a_newer_consuls_404_on_delete_is_believed_only_after_a_list() {
    let listed =
        json!([{"AccessorID": UNKNOWN, "AuthMethod": "k8s", "SecretID": "hunter2"}]).to_string();
    for (list, expected) in [
        ((200, "[]".to_owned()), None),
        (
            (403, "ACL not found".into()),
            Some(ErrorKind::Unauthenticated),
        ),
        ((200, listed), Some(ErrorKind::Unavailable)),
    ] {
        let answer = move |request: http::Request<String>| {
            if request.method() == "DELETE" {
                (404, "Cannot find token to delete".into())
            } else if request.uri().path().ends_with("/k8s") {
                (200, r#"{"Name": "k8s"}"#.into())
            } else {
                list.clone()
            }
        };
        let server = stand_in(move |request| std::future::ready(answer(request))).await;
        let store = client_of(&server).tokens(["k8s"]);
        assert_eq!(
            store
                .revoke(&Token::new(UNKNOWN, None))
                .await
                .err()
                .map(|it| it.kind()),
            expected
        );
        assert!(!format!("{:?}", store.list().await).contains("hunter2"));
    }
}

#[tokio::test]
async fn datacenter_namespace_partition_and_basic_auth_are_passed_on() {
    let seen = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let noted = seen.clone();
    let server = stand_in(move |request| {
        noted.lock().push(format!(
            "{} {:?}",
            request.uri(),
            request.headers()["authorization"]
        ));
        let (code, body) = match request.uri().path() {
            "/v1/acl/tokens" => (200, "[]"),
            "/v1/acl/auth-method/k8s" => (200, r#"{"Name": "k8s"}"#),
            _ if request.method() == "DELETE" => (200, "true"),
            _ => (403, "ACL not found"),
        };
        std::future::ready((code, body.into()))
    });
    let server = server.await;
    let vars = [
        ("CONSUL_DATACENTER", "dc2"),
        ("CONSUL_NAMESPACE", "n s"),
        ("CONSUL_PARTITION", "p"),
        ("CONSUL_HTTP_AUTH", "a:b"),
    ];
    let address = server.address.to_string();
    let store = ConsulBuilder::from_vars(vars.into_iter().chain([("CONSUL_HTTP_ADDR", &*address)]))
        .unwrap()
        .build()
        .unwrap()
        .tokens(["k8s"]);
    store.list().await.unwrap();
    store.revoke(&Token::new(UNKNOWN, None)).await.unwrap();
    assert_eq!(seen.lock().len(), 4, "{seen:?}");
    assert!(
        seen.lock()
            .iter()
            .all(|it| it.ends_with(r#"dc=dc2&ns=n%20s&partition=p "Basic YTpi""#)),
        "{seen:?}"
    );

    let real = Consul::builder(&Agent::shared().await.address).token(ROOT);
    let error = async |builder: ConsulBuilder| {
        builder
            .build()
            .unwrap()
            .tokens(["k8s"])
            .list()
            .await
            .unwrap_err()
    };
    assert!(
        error(real.clone().datacenter("dc1"))
            .await
            .message()
            .contains("no such auth method")
    );
    assert!(
        error(real.clone().datacenter("dc2"))
            .await
            .message()
            .contains("datacenter is unknown")
    );
    assert!(
        error(real.namespace("enterprise-only"))
            .await
            .message()
            .contains("400")
    );
}

/// The type `jwt` came with Consul 1.8.
#[tokio::test]
async fn a_jwt_method_is_proven_by_its_keys() {
    let (here, there) = crate::tokens::two_clusters().await;
    for (clusters, revoked) in [(vec![&here], 1), (vec![&here, &there], 0)] {
        let keys: Vec<String> = clusters
            .into_iter()
            .map(support::vault::public_key)
            .collect();
        let method =
            json!({"Name": "jwt", "Type": "jwt", "Config": {"JWTValidationPubKeys": keys}});
        let description = description(&format!("{}/gone", here.ns));
        let tokens =
            json!([{"AccessorID": UNKNOWN, "AuthMethod": "jwt", "Description": description}]);
        let server = stand_in(move |request| {
            let body = match request.uri().path() {
                "/v1/acl/tokens" => &tokens,
                "/v1/acl/auth-method/jwt" => &method,
                _ => &json!(true),
            };
            std::future::ready((200, body.to_string()))
        })
        .await;
        let pods = crate::tokens::inventory(here.client.clone(), &here).await;
        let reaper = crate::tokens::eager(client_of(&server).tokens(["jwt"]), pods);
        assert_eq!(reaper.sweep().await.unwrap().changed(), revoked);
    }
}
