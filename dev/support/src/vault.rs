//! Real Vault servers, and pods that really log in to them.

use std::collections::HashSet;

use futures::{StreamExt, stream};
use http::{Request, Response};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use kube_steady::{
    testing::{Process, Sandbox},
    vault::{Vault, VaultTokens},
};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    Cluster,
    consul::{self, Agent, pod_with_jwt},
    eventually,
    net::Http,
    programs::Example,
    unique,
};

/// The root token of every server in development mode. They listen on loopback only.
pub const ROOT: &str = "root-token-of-the-tests";

/// The audience of a test cluster's service account tokens.
const AUDIENCE: &str = "https://kubernetes.default.svc";

pub struct VaultServer {
    admin: Admin,
    pub sandbox: Sandbox,
    process: Process,
}

impl VaultServer {
    /// The server that tests share.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<VaultServer> = OnceCell::const_new();
        SHARED.get_or_init(Self::dev).await
    }

    /// A server that keeps everything in memory.
    pub async fn dev() -> Self {
        let server = Self::spawn_dev(&["-dev"]);
        server.ready().await;
        server
    }

    /// The same with TLS. It makes its own CA, which is `vault-ca.pem` in its sandbox.
    pub async fn dev_with_tls() -> Self {
        let server = Self::spawn_dev(&["-dev-tls", "-dev-tls-cert-dir=."]);
        eventually("Vault has started", async || {
            server.process.check().unwrap();
            server.process.log().contains("Root Token:")
        })
        .await;
        server
    }

    fn spawn_dev(flags: &[&str]) -> Self {
        let address = free_pair_of_ports();
        let token = format!("-dev-root-token-id={ROOT}");
        let listen = format!("-dev-listen-address={address}");
        let fixed = [
            "server",
            "-log-level=warn",
            "-dev-no-store-token",
            &token,
            &listen,
        ];
        Self::spawn(Sandbox::new().unwrap(), address, &[&fixed, flags].concat())
    }

    fn spawn(sandbox: Sandbox, address: String, args: &[&str]) -> Self {
        let token = ROOT.into();
        Self {
            admin: Admin { address, token },
            process: sandbox.spawn("vault", args).unwrap(),
            sandbox,
        }
    }

    /// A server with integrated storage, whose writes go to disk.
    pub async fn on_disk() -> Self {
        let raft = json!({"raft": {"path": ".", "performance_multiplier": "1"}});
        let mut server = Self::with_config(json!({"storage": raft}));
        let keys = server.initialize().await;
        server.unseal(&keys, 200).await;
        server
    }

    /// An active server and a standby that does not forward requests, with their storage in Consul.
    pub async fn pair(storage: &Agent) -> (Self, Self) {
        let storage = json!({"consul": {
            "address": storage.address,
            "token": consul::ROOT,
            "path": unique("vault"),
            "disable_registration": "true",
        }});
        let config = json!({"storage": storage, "disable_clustering": true});
        let [mut active, mut standby] = [config.clone(), config].map(Self::with_config);
        let keys = active.initialize().await;
        active.unseal(&keys, 200).await;
        standby.unseal(&keys, 429).await;
        (active, standby)
    }

    fn with_config(mut config: Value) -> Self {
        let (sandbox, address) = (Sandbox::new().unwrap(), free_pair_of_ports());
        let next_port = address.rsplit(':').next().unwrap().parse::<u16>().unwrap() + 1;
        config["listener"] = json!({"tcp": {"address": address, "tls_disable": true}});
        config["api_addr"] = format!("http://{address}").into();
        config["cluster_addr"] = format!("https://127.0.0.1:{next_port}").into();
        config["disable_mlock"] = true.into();
        std::fs::write(sandbox.path().join("config.json"), config.to_string()).unwrap();
        Self::spawn(sandbox, address, &["server", "-config=config.json"])
    }

    async fn initialize(&self) -> Value {
        self.has_health(501).await;
        let shares = json!({"secret_shares": 1, "secret_threshold": 1});
        self.call("PUT", "sys/init", Some(shares)).await
    }

    async fn unseal(&mut self, keys: &Value, health: u16) {
        self.admin.token = keys["root_token"].as_str().unwrap().into();
        self.has_health(503).await;
        let key = json!({"key": keys["keys"][0]});
        self.call("PUT", "sys/unseal", Some(key)).await;
        self.has_health(health).await;
    }

    async fn ready(&self) {
        eventually("Vault accepts its root token", async || {
            self.process.check().unwrap();
            let answer = self.send("GET", "auth/token/lookup-self", ROOT, None).await;
            // The first root token is replaced just before this line is logged.
            answer.is_some_and(|it| it.status() == 200)
                && self.process.log().contains("Root Token:")
        })
        .await;
    }

    async fn has_health(&self, code: u16) {
        eventually(&format!("Vault's health is {code}"), async || {
            self.process.check().unwrap();
            let answer = self.send("GET", "sys/health", "", None).await;
            answer.is_some_and(|it| it.status() == code)
        })
        .await;
    }
}

/// A loopback address. Vault also listens on the port after it.
fn free_pair_of_ports() -> String {
    loop {
        let [first, second] = [(); 2].map(|()| Sandbox::free_port().unwrap());
        if second == first + 1 {
            return format!("127.0.0.1:{first}");
        }
    }
}

impl std::ops::Deref for VaultServer {
    type Target = Admin;

    fn deref(&self) -> &Admin {
        &self.admin
    }
}

/// The HTTP API of a server, and its root token.
#[derive(Clone)]
pub struct Admin {
    pub address: String,
    pub token: String,
}

impl Admin {
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn request(
        &self,
        method: &str,
        path: &str,
        token: &str,
        body: Option<Value>,
    ) -> Request<String> {
        let request = Request::builder().method(method);
        let request = request.uri(format!("{}/v1/{path}", self.url()));
        let body = body.map(|it| it.to_string()).unwrap_or_default();
        request.header("x-vault-token", token).body(body).unwrap()
    }

    pub async fn send(
        &self,
        method: &str,
        path: &str,
        token: &str,
        body: Option<Value>,
    ) -> Option<Response<String>> {
        Http::new()
            .send(self.request(method, path, token, body))
            .await
    }

    /// A call with the root token that must succeed.
    pub async fn call(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        let answer = self.send(method, path, &self.token, body).await;
        let answer = answer.expect("Vault answers");
        assert!(
            answer.status().is_success(),
            "{method} {path}: {}",
            answer.body()
        );
        serde_json::from_str(answer.body()).unwrap_or_default()
    }

    pub fn client(&self) -> Vault {
        Vault::builder(self.url())
            .token(&self.token)
            .build()
            .unwrap()
    }

    /// A new token with only this policy.
    pub async fn token_with(&self, policy: &str) -> String {
        let name = unique("policy");
        let path = format!("sys/policies/acl/{name}");
        self.call("PUT", &path, Some(json!({"policy": policy})))
            .await;
        let body = json!({"policies": [name], "no_default_policy": true});
        let token = self.call("POST", "auth/token/create", Some(body)).await;
        token["auth"]["client_token"].as_str().unwrap().into()
    }

    /// Enables an auth method, and returns the name of its mount.
    pub async fn enable(&self, kind: &str) -> String {
        let name = unique(kind);
        let body = json!({"type": kind});
        self.call("POST", &format!("sys/auth/{name}"), Some(body))
            .await;
        name
    }

    /// How many of these tokens Vault still lists.
    pub async fn surviving(&self, accessors: &[String]) -> usize {
        let listed = self
            .call("GET", "auth/token/accessors?list=true", None)
            .await;
        let listed = listed["data"]["keys"].as_array().unwrap().iter();
        listed
            .filter(|key| accessors.iter().any(|it| *key == it))
            .count()
    }
}

/// The public key that signs a test cluster's service account tokens, as PEM.
pub fn public_key(cluster: &Cluster<'_>) -> String {
    std::fs::read_to_string(cluster.kubeconfig().with_file_name("sa.pub")).unwrap()
}

/// A `jwt` auth mount with the role `app`.
pub struct Mount {
    pub vault: Admin,
    pub name: String,
}

impl Mount {
    /// A mount that has the keys of these clusters.
    pub async fn new(vault: &Admin, clusters: &[&Cluster<'_>]) -> Self {
        let mount = Self {
            name: vault.enable("jwt").await,
            vault: vault.clone(),
        };
        let keys: Vec<String> = clusters.iter().copied().map(public_key).collect();
        mount
            .configure(json!({"jwt_validation_pubkeys": keys}))
            .await;
        mount.map_claims(["namespace", "pod_name", "pod_uid"]).await;
        mount
    }

    pub async fn configure(&self, mut config: Value) {
        config["jwt_supported_algs"] = json!(["RS256", "ES256", "ES384", "ES512"]);
        let path = format!("auth/{}/config", self.name);
        self.vault.call("POST", &path, Some(config)).await;
    }

    /// Writes the role, with these names for the metadata.
    pub async fn map_claims(&self, [namespace, name, uid]: [&str; 3]) {
        let role = json!({
            "role_type": "jwt",
            "user_claim": "sub",
            "bound_audiences": [AUDIENCE],
            "claim_mappings": {
                "/kubernetes.io/namespace": namespace,
                "/kubernetes.io/pod/name": name,
                "/kubernetes.io/pod/uid": uid,
            },
        });
        let path = format!("auth/{}/role/app", self.name);
        self.vault.call("POST", &path, Some(role)).await;
    }

    pub fn store(&self) -> VaultTokens {
        self.vault.client().tokens([&self.name])
    }

    /// Logs in, and returns the new token's accessor and secret.
    pub async fn login(&self, jwt: &str) -> (String, String) {
        let path = format!("auth/{}/login", self.name);
        let body = json!({"role": "app", "jwt": jwt});
        let token = self.vault.call("POST", &path, Some(body)).await;
        let text = |field: &str| token["auth"][field].as_str().unwrap().to_owned();
        (text("accessor"), text("client_token"))
    }

    /// Starts a pod that logs in with a JWT bound to it, and returns the token's accessor.
    pub async fn start_pod(&self, cluster: &Cluster<'_>, name: &str) -> String {
        self.login(&pod_with_jwt(cluster, name).await.1).await.0
    }

    /// The example `vault_tokens`, for this mount and one namespace.
    pub fn reaper(&self, cluster: &Cluster<'_>) -> Example {
        Example::new("vault_tokens")
            .kubeconfig(cluster.kubeconfig())
            .args(&[
                "--no-lease",
                "--namespace",
                &cluster.ns,
                "--auth-mount",
                &self.name,
            ])
            .var("VAULT_ADDR", &self.vault.url())
            .var("VAULT_TOKEN", &self.vault.token)
    }
}

/// The loop that a careful user would write: look up every accessor, then list the pods, and revoke
/// each token of `mount` whose pod is not there. It returns how many of the mount's tokens it kept.
pub async fn clean_by_hand(client: &Client, vault: &Admin, mount: &str, in_flight: usize) -> usize {
    let http = Http::new();
    let call = async |method, path, body| {
        let answer = http.send(vault.request(method, path, &vault.token, body));
        let mut body: Value =
            serde_json::from_str(answer.await.unwrap().body()).unwrap_or_default();
        body["data"].take()
    };
    let listed = call("GET", "auth/token/accessors?list=true", None).await;
    let lookups = listed["keys"]
        .as_array()
        .unwrap()
        .iter()
        .map(async |accessor| {
            let body = json!({"accessor": accessor});
            let token = call("POST", "auth/token/lookup-accessor", Some(body)).await;
            let uid = token["meta"]["pod_uid"].as_str()?.to_owned();
            (token["path"] == format!("auth/{mount}/login")).then_some((accessor, uid))
        });
    let tokens: Vec<_> = stream::iter(lookups)
        .buffer_unordered(in_flight)
        .collect()
        .await;

    let pods = Api::<Pod>::all(client.clone());
    let pods = pods.list_metadata(&Default::default()).await.unwrap();
    let uids: HashSet<String> = pods.into_iter().filter_map(|it| it.metadata.uid).collect();
    let mut kept = 0;
    for (accessor, uid) in tokens.into_iter().flatten() {
        if uids.contains(&uid) {
            kept += 1;
        } else {
            let body = json!({"accessor": accessor});
            call("POST", "auth/token/revoke-accessor", Some(body)).await;
        }
    }
    kept
}
