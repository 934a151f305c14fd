//! Namespaces. Consul Enterprise needs a licence, so a stand-in plays it.

use std::sync::Arc;

use http::Request;
use kube_steady::{consul::Login, tokens::Token};
use parking_lot::Mutex;
use serde_json::Value;
use support::logs::Logs;

use super::*;

/// A Consul whose method `k8s`, in `default`, mirrors Kubernetes namespaces. The namespace `other`
/// has a method of the same name, for another cluster.
struct Enterprise {
    server: Server,
    tokens: Arc<Mutex<Vec<Value>>>,
}

impl Enterprise {
    async fn start() -> Self {
        let token = |n: usize, namespace: &str, method_namespace: &str| {
            json!({
                "AccessorID": accessor(n),
                "Description": description(&format!("{namespace}/gone")),
                "Local": true,
                "Namespace": namespace,
                "AuthMethod": "k8s",
                "AuthMethodNamespace": method_namespace,
            })
        };
        let tokens = Arc::new(Mutex::new(vec![
            token(0, "default", "default"),
            token(1, "shop", "default"),
            token(2, "cart", "default"),
            token(3, "other", "other"),
        ]));
        let state = tokens.clone();
        let server =
            stand_in(move |request| std::future::ready(answer(&mut state.lock(), &request))).await;
        Self { server, tokens }
    }

    fn client(&self, namespace: &str) -> Consul {
        let builder = Consul::builder(self.server.address.to_string());
        builder.token(ROOT).namespace(namespace).build().unwrap()
    }

    fn namespaces_with_a_token(&self) -> Vec<Value> {
        let tokens = self.tokens.lock();
        tokens.iter().map(|it| it["Namespace"].clone()).collect()
    }
}

fn answer(tokens: &mut Vec<Value>, request: &Request<String>) -> (u16, String) {
    let query = request.uri().query().unwrap_or_default();
    let query = query.replace("%2A", "*");
    let param = |name: &str| {
        let mut pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
    };
    let namespace = param("ns").unwrap_or("default");
    let path = request.uri().path();
    if path == "/v1/acl/tokens" {
        let method_namespace = param("authmethod-ns").unwrap_or(namespace);
        let listed: Vec<&Value> = tokens
            .iter()
            .filter(|it| namespace == "*" || it["Namespace"] == namespace)
            .filter(|it| it["AuthMethodNamespace"] == method_namespace)
            .collect();
        return (200, json!(listed).to_string());
    }
    if namespace == "*" {
        return (400, "a wildcard namespace is not allowed here".into());
    }
    if request.method() == "DELETE" {
        let id = path.trim_start_matches("/v1/acl/token/");
        tokens.retain(|it| it["AccessorID"] != id || it["Namespace"] != namespace);
        return (200, "true".into());
    }
    let body = match (path, namespace) {
        ("/v1/acl/auth-method/k8s", "default") => {
            json!({"Name": "k8s", "Config": {"MapNamespaces": true}})
        }
        ("/v1/acl/auth-method/k8s", "other") => json!({"Name": "k8s", "Config": {}}),
        ("/v1/acl/login", "default") => json!({"AccessorID": accessor(9), "SecretID": UNKNOWN}),
        ("/v1/acl/token/self" | "/v1/agent/services" | "/v1/acl/logout", _) => json!({}),
        _ => return (404, String::new()),
    };
    (200, body.to_string())
}

#[tokio::test]
async fn the_wildcard_revokes_each_token_in_its_own_namespace() {
    let consul = Enterprise::start().await;
    let reaper = reaper_of(consul.client("*").tokens(["k8s"]));
    assert_eq!(reaper.sweep().await.unwrap().changed(), 3);
    assert_eq!(consul.namespaces_with_a_token(), ["other"]);
    assert_eq!(reaper.sweep().await.unwrap().changed(), 0);
}

#[tokio::test]
async fn the_wildcard_finds_the_namespace_of_a_token_that_another_store_listed() {
    let consul = Enterprise::start().await;
    let store = consul.client("*").tokens(["k8s"]);
    for _twice in 0..2 {
        store.revoke(&Token::new(accessor(1), None)).await.unwrap();
    }
    assert_eq!(
        consul.namespaces_with_a_token(),
        ["default", "cart", "other"]
    );
}

#[tokio::test]
async fn another_namespaces_method_of_the_same_name_is_left_out_even_if_consul_lists_it() {
    let everything = json!(*Enterprise::start().await.tokens.lock()).to_string();
    let server = stand_in(move |_| std::future::ready((200, everything.clone()))).await;
    let builder = Consul::builder(server.address.to_string());
    let store = builder.namespace("*").build().unwrap().tokens(["k8s"]);
    let listed = store.list().await.unwrap();
    let ids: Vec<&str> = listed.iter().map(Token::id).collect();
    assert_eq!(ids, [accessor(0), accessor(1), accessor(2)]);
}

#[tokio::test]
async fn a_client_with_the_wildcard_can_log_in_and_out() {
    let consul = Enterprise::start().await;
    let client = consul.client("*");
    let token = client.login(Login::new("k8s", "jwt")).await.unwrap();
    assert_eq!(token.accessor_id(), accessor(9));
    client.logout(token.expose_secret()).await.unwrap();
}

#[tokio::test]
async fn one_namespace_of_a_mirroring_method_is_listed_with_one_warning() {
    let consul = Enterprise::start().await;
    for (namespace, warnings) in [("", 1), ("default", 1), ("other", 0)] {
        let (logs, _capturing) = Logs::capture("warn");
        let store = consul.client(namespace).tokens(["k8s"]);
        for _twice in 0..2 {
            assert_eq!(store.list().await.unwrap().len(), 1);
        }
        let logged = logs.text().matches("CONSUL_NAMESPACE").count();
        assert_eq!(logged, warnings, "{namespace:?}");
    }
}
