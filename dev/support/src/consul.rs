//! Real Consul agents, and pods that really log in to them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http::{Request, Response};
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube_steady::{
    Access,
    consul::{Consul, ConsulTokens},
    pods::PodRef,
    testing::{Process, Sandbox},
};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{Cluster, eventually, net::Http, programs::Example, unique};

/// The management token of every agent here. They listen on loopback only.
pub const ROOT: &str = "5c0a7e57-0000-4000-8000-00000000ffff";

pub struct Agent {
    admin: Admin,
    pub serf: String,
    pub sandbox: Sandbox,
    args: Vec<&'static str>,
    process: parking_lot::Mutex<Option<Process>>,
}

fn merge(base: &mut Value, extra: Value) {
    match extra {
        Value::Object(fields) => {
            for (name, value) in fields {
                merge(&mut base[name], value);
            }
        }
        value => *base = value,
    }
}

impl Agent {
    /// The one-server agent that tests share.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Agent> = OnceCell::const_new();
        SHARED.get_or_init(|| Self::dev(json!({}))).await
    }

    /// A one-server agent that keeps everything in memory.
    pub async fn dev(config: Value) -> Self {
        let agent = Self::spawn(&["-dev", "-log-level=warn"], config);
        agent.ready().await;
        agent
    }

    pub fn spawn(flags: &[&'static str], extra: Value) -> Self {
        let sandbox = Sandbox::new().unwrap();
        let [http, serf, server] = [(); 3].map(|()| Sandbox::free_port().unwrap());
        let mut config = json!({
            "node_name": unique("node"),
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "disable_update_check": true,
            "disable_host_node_id": true,
            "primary_datacenter": "dc1",
            "limits": {"http_max_conns_per_client": 1000},
            "ports": {
                "http": http, "serf_lan": serf, "server": server,
                "dns": -1, "grpc": -1, "serf_wan": -1,
            },
            "acl": {
                "enabled": true,
                "default_policy": "deny",
                "tokens": {"master": ROOT, "agent": ROOT},
            },
        });
        merge(&mut config, extra);
        std::fs::write(sandbox.path().join("config.json"), config.to_string()).unwrap();
        let args = [&["agent", "-config-file=config.json"], flags].concat();
        let agent = Self {
            admin: Admin {
                address: format!("127.0.0.1:{http}"),
            },
            serf: format!("127.0.0.1:{serf}"),
            sandbox,
            args,
            process: Default::default(),
        };
        agent.restart();
        agent
    }

    pub fn restart(&self) {
        let mut process = self.process.lock();
        process.take();
        *process = Some(self.sandbox.spawn("consul", &self.args).unwrap());
    }

    /// Until then, ACL calls fail with "legacy mode".
    pub async fn ready(&self) {
        eventually("Consul's ACLs are ready", async || {
            self.process.lock().as_ref().unwrap().check().unwrap();
            let own = self
                .send("GET", "/v1/agent/self", ROOT, None)
                .await
                .filter(|it| it.status() == 200);
            own.is_some_and(|it| {
                serde_json::from_str::<Value>(it.body()).unwrap()["Stats"]["consul"]["acl"]
                    == "enabled"
            }) && self
                .send("GET", "/v1/acl/token/self", ROOT, None)
                .await
                .is_some_and(|it| it.status() == 200)
        })
        .await;
    }
}

impl std::ops::Deref for Agent {
    type Target = Admin;

    fn deref(&self) -> &Admin {
        &self.admin
    }
}

/// The HTTP API of an agent.
#[derive(Clone)]
pub struct Admin {
    pub address: String,
}

impl Admin {
    pub async fn send(
        &self,
        method: &str,
        path: &str,
        token: &str,
        body: Option<Value>,
    ) -> Option<Response<String>> {
        let request = Request::builder()
            .method(method)
            .uri(format!("http://{}{path}", self.address))
            .header("x-consul-token", token);
        Http::new()
            .send(
                request
                    .body(body.map(|it| it.to_string()).unwrap_or_default())
                    .unwrap(),
            )
            .await
    }

    /// A call with the management token that must succeed.
    pub async fn call(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        let response = self
            .send(method, path, ROOT, body)
            .await
            .expect("Consul answers");
        assert_eq!(
            response.status(),
            200,
            "{method} {path}: {}",
            response.body()
        );
        serde_json::from_str(response.body()).unwrap_or_default()
    }

    /// The call that makes an agent resolve a token, and remember a miss.
    pub async fn accepts(&self, secret: &str) -> bool {
        self.send("GET", "/v1/agent/services", secret, None)
            .await
            .unwrap()
            .status()
            == 200
    }

    pub fn client(&self) -> Consul {
        Consul::builder(&self.address).token(ROOT).build().unwrap()
    }

    /// The secret of a new token with these policy rules.
    pub async fn token_with(&self, rules: &str) -> String {
        let policy = self
            .call(
                "PUT",
                "/v1/acl/policy",
                Some(json!({"Name": unique("policy"), "Rules": rules})),
            )
            .await;
        self.call(
            "PUT",
            "/v1/acl/token",
            Some(json!({"Policies": [{"ID": policy["ID"]}]})),
        )
        .await["SecretID"]
            .as_str()
            .unwrap()
            .into()
    }
}

/// Three servers, and a client agent that talks to a follower. A follower applies a write only when
/// the leader's next message says that it is committed, so it lags by some tens of milliseconds.
pub struct Datacenter {
    pub servers: Vec<Agent>,
    pub client: Agent,
}

impl Datacenter {
    pub async fn start() -> Self {
        // One try in three picks the leader, so all of them do so once in three billion runs.
        const TRIES: usize = 20;

        let config = |join: Option<&Agent>| {
            let peers = Vec::from_iter(join.map(|it| &it.serf));
            json!({"data_dir": "data", "retry_join": peers, "retry_interval": "1s"})
        };
        let mut servers: Vec<Agent> = Vec::new();
        for _ in 0..3 {
            servers.push(Agent::spawn(
                &["-server", "-bootstrap-expect=3"],
                config(servers.first()),
            ));
        }
        for server in &servers {
            server.ready().await;
        }
        // An agent picks its server at random, and stays with it for minutes.
        for _ in 0..TRIES {
            let client = Agent::spawn(&[], config(servers.first()));
            client.ready().await;
            for _ in 0..10 {
                let answer = client
                    .send("GET", "/v1/acl/token/self?stale", ROOT, None)
                    .await
                    .unwrap();
                // The leader's last contact with the leader is always now.
                if answer
                    .headers()
                    .get("x-consul-lastcontact")
                    .is_some_and(|it| it != "0")
                {
                    return Self { servers, client };
                }
            }
            client.call("PUT", "/v1/agent/leave", None).await;
        }
        panic!("none of {TRIES} client agents talked to a follower");
    }
}

/// Two datacenters of one server each. `dc2` replicates the global tokens of `dc1`.
pub struct Federation {
    pub primary: Agent,
    pub secondary: Agent,
}

impl Federation {
    /// The two datacenters that tests share.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Federation> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }

    async fn start() -> Self {
        let wan_port = Sandbox::free_port().unwrap();
        let primary = Agent::dev(json!({"ports": {"serf_wan": wan_port}})).await;
        let secondary = Agent::dev(json!({
            "datacenter": "dc2",
            "ports": {"serf_wan": Sandbox::free_port().unwrap()},
            "retry_join_wan": [format!("127.0.0.1:{wan_port}")],
            "retry_interval_wan": "1s",
            "acl": {"enable_token_replication": true, "tokens": {"replication": ROOT}},
        }))
        .await;
        eventually("the primary reaches the secondary", async || {
            let answer = primary.send("GET", "/v1/acl/tokens?dc=dc2", ROOT, None);
            answer.await.is_some_and(|it| it.status() == 200)
        })
        .await;
        Self { primary, secondary }
    }
}

/// Auth methods that trust one control plane.
pub struct Mesh {
    pub agent: Admin,
    pub methods: Vec<String>,
    pub config: Value,
    logins: AtomicUsize,
}

impl Mesh {
    /// Each method allows a burst of only ten logins, so many logins take several.
    pub async fn new(agent: &Admin, cluster: &Cluster<'_>, methods: usize) -> Self {
        let review = [
            Access::new("authentication.k8s.io", "tokenreviews", ["create"]),
            Access::to::<ServiceAccount>(["get"]),
        ];
        let reviewer = cluster.plane.account(review).await.unwrap();
        let kubeconfig: Value =
            serde_json::from_slice(&std::fs::read(reviewer.kubeconfig()).unwrap()).unwrap();
        let server = &kubeconfig["clusters"][0]["cluster"];
        let ca =
            std::fs::read_to_string(server["certificate-authority"].as_str().unwrap()).unwrap();
        let jwt = &kubeconfig["users"][0]["user"]["token"];
        let config = json!({"Host": server["server"], "CACert": ca, "ServiceAccountJWT": jwt});
        let methods: Vec<String> = (0..methods).map(|_| unique("k8s")).collect();
        for name in &methods {
            agent
                .call(
                    "PUT",
                    "/v1/acl/auth-method",
                    Some(json!({"Name": name, "Type": "kubernetes", "Config": config})),
                )
                .await;
            let rule = json!({
                "AuthMethod": name,
                "BindType": "service",
                "BindName": "${serviceaccount.name}",
            });
            agent.call("PUT", "/v1/acl/binding-rule", Some(rule)).await;
        }
        Self {
            agent: agent.clone(),
            methods,
            config,
            logins: AtomicUsize::new(0),
        }
    }

    pub fn store(&self) -> ConsulTokens {
        self.agent.client().tokens(&self.methods)
    }

    /// How many of these tokens are still valid, by Consul's own list.
    pub async fn surviving(&self, accessors: &[String]) -> usize {
        let mut count = 0;
        for method in &self.methods {
            let listed = self
                .agent
                .call("GET", &format!("/v1/acl/tokens?authmethod={method}"), None)
                .await;
            count += listed
                .as_array()
                .unwrap()
                .iter()
                .filter(|token| accessors.iter().any(|it| token["AccessorID"] == *it))
                .count();
        }
        count
    }

    /// The next method, in rotation.
    pub fn method(&self) -> &str {
        &self.methods[self.logins.fetch_add(1, Relaxed) % self.methods.len()]
    }

    /// Gives a method a new burst of logins, by saving it again.
    pub async fn refill(&self, method: &str) {
        self.reconfigure(method, json!({})).await;
    }

    /// Saves a method with these changes to the configuration that it started with.
    pub async fn reconfigure(&self, method: &str, changes: Value) {
        let mut config = self.config.clone();
        merge(&mut config, changes);
        let body = json!({"Name": method, "Type": "kubernetes", "Config": config});
        self.agent
            .call("PUT", &format!("/v1/acl/auth-method/{method}"), Some(body))
            .await;
    }

    /// A plain login, with no barrier: the new token's accessor and secret.
    pub async fn login(&self, jwt: &str, meta: Value) -> (String, String) {
        let token = self
            .agent
            .call(
                "POST",
                "/v1/acl/login",
                Some(json!({"AuthMethod": self.method(), "BearerToken": jwt, "Meta": meta})),
            )
            .await;
        (
            token["AccessorID"].as_str().unwrap().into(),
            token["SecretID"].as_str().unwrap().into(),
        )
    }

    /// Starts a pod that logs in with a JWT bound to it, and returns the token's accessor.
    pub async fn start_pod(&self, cluster: &Cluster<'_>, name: &str) -> String {
        let (pod, jwt) = pod_with_jwt(cluster, name).await;
        let meta = json!({"pod": pod.to_string(), "pod-uid": pod.uid()});
        self.login(&jwt, meta).await.0
    }

    /// Logs an existing pod in as consul-k8s does, with its name and no UID. Returns the accessor.
    pub async fn login_by_name(&self, cluster: &Cluster<'_>, name: &str) -> String {
        let meta = json!({"pod": format!("{}/{name}", cluster.ns)});
        self.login(&jwt(cluster, None).await, meta).await.0
    }

    /// The example `consul_tokens`, for these methods and one namespace.
    pub fn reaper(&self, cluster: &Cluster<'_>) -> Example {
        let example = Example::new("consul_tokens")
            .kubeconfig(cluster.kubeconfig())
            .args(&["--namespace", &cluster.ns]);
        let example = example
            .var("CONSUL_HTTP_ADDR", &self.agent.address)
            .var("CONSUL_HTTP_TOKEN", ROOT);
        self.methods.iter().fold(example, |example, method| {
            example.args(&["--auth-method", method])
        })
    }
}

/// A JWT of the service account `app`, which is created if need be.
pub async fn jwt(cluster: &Cluster<'_>, pod: Option<&PodRef>) -> String {
    let bound = pod.map(
        |pod| json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()}),
    );
    let request: TokenRequest =
        serde_json::from_value(json!({"spec": {"audiences": [], "boundObjectRef": bound}}))
            .unwrap();
    let accounts = cluster.api::<ServiceAccount>();
    let options = Default::default();
    let mut issued = accounts
        .create_token_request("app", &options, &request)
        .await;
    if issued.is_err() {
        // A concurrent caller may create it first, so only the second request has to succeed.
        let account = cluster.object("app", json!({}));
        let _created = accounts.create(&options, &account).await;
        issued = accounts
            .create_token_request("app", &options, &request)
            .await;
    }
    json!(issued.unwrap())["status"]["token"]
        .as_str()
        .unwrap()
        .into()
}

/// A new pod, and a JWT that is bound to it.
pub async fn pod_with_jwt(cluster: &Cluster<'_>, name: &str) -> (PodRef, String) {
    let spec = json!({"spec": {"serviceAccountName": "app"}});
    let pod = cluster.pod_with(name, spec).await;
    let jwt = jwt(cluster, Some(&pod)).await;
    (pod, jwt)
}
