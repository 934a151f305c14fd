//! A real etcd and kube-apiserver.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::Namespace;
use kube_client::{Api, Client, Config, config::Kubeconfig};
use parking_lot::Mutex;
use serde_json::json;

use super::{
    Account, PodBehavior, Process, Sandbox, failed_to,
    nodes::{self, ControllerSet, Nodes},
    random_name, wait_for, yaml,
};
use crate::{Access, Error, Result};

/// A real etcd and kube-apiserver with RBAC, on loopback, in a temporary folder. It never reads
/// or writes the user's kubeconfig, and nothing of it outlives the test process.
///
/// After [`start`](Self::start) there is no kubelet and no scheduler, so pods stay Pending, and they
/// need no service account. After [`start_with_nodes`](Self::start_with_nodes), workloads roll out.
/// See [`Sandbox::program`] for where the programs come from.
#[doc(alias("envtest", "TestEnvironment", "apiserver"))]
pub struct ControlPlane {
    // The fields are dropped in this order, so each program stops before the one that it uses.
    nodes: Mutex<Option<Nodes>>,
    api_server: Mutex<Option<Process>>,
    etcd: Process,
    sandbox: Sandbox,
    port: u16,
    etcd_url: String,
    kubeconfig: PathBuf,
    has_nodes: bool,
    /// It is set once an exploration has started the garbage collector on a plane with no nodes.
    has_collector: tokio::sync::OnceCell<()>,
}

impl ControlPlane {
    /// Starts a control plane, which takes a few seconds.
    ///
    /// # Errors
    ///
    /// If a program is missing, with the way to install it; or does not start, with its log.
    pub async fn start() -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let key = rcgen::KeyPair::generate().map_err(failed_to("make a signing key"))?;
        let token = format!("{:032x}", fastrand::u128(..));
        write(&sandbox.path().join("sa.key"), &key.serialize_pem())?;
        write(&sandbox.path().join("sa.pub"), &key.public_key_pem())?;
        write(
            &sandbox.path().join("tokens.csv"),
            &format!("{token},admin,admin,system:masters\n"),
        )?;

        let url = || Sandbox::free_port().map(|port| format!("http://127.0.0.1:{port}"));
        let etcd_url = url()?;
        let peer_url = url()?;
        let port = Sandbox::free_port()?;
        let etcd = sandbox.spawn(
            "etcd",
            [
                "--data-dir=etcd".to_owned(),
                // The data is thrown away with the folder, so no write needs to wait for the disk.
                "--unsafe-no-fsync".to_owned(),
                format!("--listen-client-urls={etcd_url}"),
                format!("--advertise-client-urls={etcd_url}"),
                format!("--listen-peer-urls={peer_url}"),
                format!("--initial-advertise-peer-urls={peer_url}"),
                format!("--initial-cluster=default={peer_url}"),
            ],
        )?;
        let kubeconfig = sandbox.path().join("kubeconfig");
        let plane = Self {
            nodes: Mutex::new(None),
            api_server: Mutex::new(None),
            etcd,
            sandbox,
            port,
            etcd_url,
            kubeconfig,
            has_nodes: false,
            has_collector: tokio::sync::OnceCell::new(),
        };
        plane.write_kubeconfig(&plane.kubeconfig, &token)?;
        plane.restart().await?;
        Ok(plane)
    }

    /// One control plane for all the tests of this process. Give each a
    /// [`namespace`](Self::namespace).
    ///
    /// # Errors
    ///
    /// As [`start`](Self::start).
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: tokio::sync::OnceCell<ControlPlane> = tokio::sync::OnceCell::const_new();
        SHARED.get_or_try_init(Self::start).await
    }

    /// Starts a control plane on which pods run. It has the real kube-controller-manager, and a
    /// stand-in for two nodes and their storage, which runs no containers.
    ///
    /// Pods are bound, become Running and Ready, and terminate when deleted. Those with a
    /// `restartPolicy` of `Never` or `OnFailure` succeed. [`PodBehavior`] has the other things that
    /// a pod can do. A pod whose ConfigMap, Secret, required key, claim or service account is
    /// missing starts only when that appears. Claims are bound, and can grow.
    ///
    /// ```
    /// use kube_steady::testing::{ControlPlane, PodBehavior};
    ///
    /// # #[tokio::main] async fn main() -> kube_steady::Result<()> {
    /// let plane = ControlPlane::start_with_nodes().await?;
    /// plane.apply("
    /// apiVersion: v1
    /// kind: Pod
    /// metadata: {name: web}
    /// spec: {containers: [{name: main, image: nginx}]}
    /// ").await?;
    /// plane.set_pod_behavior("default", "web", PodBehavior::Evict).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`start`](Self::start).
    pub async fn start_with_nodes() -> Result<Self> {
        let mut plane = Self::start().await?;
        plane.has_nodes = true;
        nodes::register(&plane.client()?).await?;
        plane.start_nodes().await?;
        Ok(plane)
    }

    /// One control plane [with nodes](Self::start_with_nodes) for all the tests of this process. It
    /// is not the one that [`shared`](Self::shared) returns.
    ///
    /// # Errors
    ///
    /// As [`start`](Self::start).
    pub async fn shared_with_nodes() -> Result<&'static Self> {
        static SHARED: tokio::sync::OnceCell<ControlPlane> = tokio::sync::OnceCell::const_new();
        SHARED.get_or_try_init(Self::start_with_nodes).await
    }

    /// Changes what an existing pod does, and waits until its status shows that. A pod that cannot
    /// start yet, for instance because its ConfigMap is missing, takes on the behavior when it can.
    ///
    /// # Errors
    ///
    /// If the pod does not exist or has already ended, or this control plane has no nodes.
    pub async fn set_pod_behavior(
        &self,
        namespace: &str,
        name: &str,
        behavior: PodBehavior,
    ) -> Result<()> {
        if !self.has_nodes {
            return Err(Error::invalid(
                "this control plane runs no pods: start it with ControlPlane::start_with_nodes",
            ));
        }
        behavior.set(&self.client()?, namespace, name).await
    }

    /// A new client with every permission. Like any kube client, it is tied to the current runtime.
    ///
    /// # Errors
    ///
    /// If the TLS set-up fails.
    pub fn client(&self) -> Result<Client> {
        client_from(&self.kubeconfig)
    }

    /// A kubeconfig file with every permission, for a program under test.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Creates a namespace with a name of its own.
    ///
    /// # Errors
    ///
    /// If the server refuses.
    pub async fn namespace(&self) -> Result<String> {
        create_namespace(self.client()?).await
    }

    /// Creates a service account with exactly these permissions, beyond those of every user.
    ///
    /// # Errors
    ///
    /// If the server refuses, for instance because a namespace does not exist.
    pub async fn account(&self, access: impl IntoIterator<Item = Access>) -> Result<Account> {
        let account = Account::create(self).await?;
        account.grant(access).await?;
        Ok(account)
    }

    /// Creates or updates the objects in some YAML or JSON, and waits until its CRDs are served.
    ///
    /// # Errors
    ///
    /// If the text does not parse, or the server refuses an object.
    pub async fn apply(&self, yaml: &str) -> Result<()> {
        yaml::apply(&self.client()?, yaml).await
    }

    /// Kills the API server. etcd keeps its data. Any nodes and their controllers stop too, until
    /// the next [`restart`](Self::restart).
    pub fn stop(&self) {
        *self.nodes.lock() = None;
        *self.api_server.lock() = None;
    }

    /// Kills the API server if it runs, starts it again on the same port, and waits until it is
    /// ready.
    ///
    /// # Errors
    ///
    /// If it does not start, with its log.
    pub async fn restart(&self) -> Result<()> {
        self.stop();
        let addresses = [
            format!("--etcd-servers={}", self.etcd_url),
            format!("--secure-port={}", self.port),
        ];
        let fixed = [
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=127.77.0.0/16",
            "--disable-admission-plugins=ServiceAccount",
        ];
        let process = self.sandbox.spawn(
            "kube-apiserver",
            addresses.iter().map(String::as_str).chain(fixed),
        )?;
        *self.api_server.lock() = Some(process);
        wait_for("kube-apiserver to become ready", || self.is_ready()).await?;
        if self.has_nodes || self.has_collector.initialized() {
            // Controllers that had kept running would still be backing off from the outage.
            self.start_nodes().await?;
        }
        Ok(())
    }

    /// Starts kube-controller-manager, for workloads, garbage collection and the deletion of
    /// namespaces. `flags` override the defaults. It runs until the result is dropped. A control
    /// plane [with nodes](Self::start_with_nodes) already has one.
    ///
    /// # Errors
    ///
    /// If the program is missing.
    pub fn controller_manager(&self, flags: &[&str]) -> Result<Process> {
        controller_manager(&self.sandbox, flags)
    }

    /// Makes sure that the garbage collector runs from now on, and says which controllers do.
    pub(super) async fn ensure_garbage_collector(&self) -> Result<ControllerSet> {
        if !self.has_nodes {
            self.has_collector
                .get_or_try_init(|| self.start_nodes())
                .await?;
        }
        Ok(self.controller_set())
    }

    fn controller_set(&self) -> ControllerSet {
        if self.has_nodes {
            ControllerSet::All
        } else {
            ControllerSet::GarbageCollector
        }
    }

    async fn start_nodes(&self) -> Result<()> {
        let (sandbox, kubeconfig) = (self.sandbox.clone(), self.kubeconfig.clone());
        let nodes = Nodes::start(sandbox, kubeconfig, self.controller_set()).await?;
        *self.nodes.lock() = Some(nodes);
        Ok(())
    }

    pub(super) fn write_kubeconfig(&self, path: &Path, token: &str) -> Result<()> {
        let authority = self.sandbox.path().join("certs/apiserver.crt");
        write_kubeconfig(path, self.port, &authority, token, None)
    }

    async fn is_ready(&self) -> Result<Option<()>> {
        self.etcd.check()?;
        if let Some(api_server) = &*self.api_server.lock() {
            api_server.check()?;
        }
        // The server writes its own certificate, so at first there is none to trust.
        let Ok(client) = self.client() else {
            return Ok(None);
        };
        // The server makes its first namespaces in the background, after it says that it is ready.
        for path in [
            "/readyz",
            "/api/v1/namespaces/default",
            "/api/v1/namespaces/kube-system",
        ] {
            let request = http::Request::get(path)
                .body(Vec::new())
                .map_err(failed_to("build a request"))?;
            if client.request_text(request).await.is_err() {
                return Ok(None);
            }
        }
        Ok(Some(()))
    }
}

pub(super) async fn create_namespace(client: Client) -> Result<String> {
    let name = random_name("test");
    let mut namespace = Namespace::default();
    namespace.metadata.name = Some(name.clone());
    Api::all(client)
        .create(&Default::default(), &namespace)
        .await
        .map_err(failed_to("create a namespace"))?;
    Ok(name)
}

pub(super) fn controller_manager(sandbox: &Sandbox, flags: &[&str]) -> Result<Process> {
    let defaults = [
        "--kubeconfig=kubeconfig",
        "--secure-port=0",
        "--leader-elect=false",
        "--service-account-private-key-file=sa.key",
        "--root-ca-file=certs/apiserver.crt",
        "--flex-volume-plugin-dir=flex",
        "--kube-api-qps=200",
        "--kube-api-burst=200",
    ];
    sandbox.spawn("kube-controller-manager", defaults.iter().chain(flags))
}

/// Writes a kubeconfig for a server on loopback, whose certificate is in the file `authority`.
pub(super) fn write_kubeconfig(
    path: &Path,
    port: u16,
    authority: &Path,
    token: &str,
    namespace: Option<&str>,
) -> Result<()> {
    let cluster = json!({
        "server": format!("https://127.0.0.1:{port}"),
        "certificate-authority": authority.to_string_lossy(),
    });
    let mut context = json!({"cluster": "test", "user": "test"});
    if let Some(namespace) = namespace {
        context["namespace"] = namespace.into();
    }
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": context}],
    });
    write(path, &config.to_string())
}

pub(super) fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).map_err(failed_to("write to the temporary folder"))
}

pub(super) fn client_from(path: &Path) -> Result<Client> {
    let kubeconfig = Kubeconfig::read_from(path).map_err(failed_to("read the kubeconfig"))?;
    let mut config = Config::try_from(kubeconfig).map_err(failed_to("load the kubeconfig"))?;
    // Loopback needs no proxy, whatever the environment says.
    config.proxy_url = None;
    Client::try_from(config).map_err(failed_to("make a client"))
}

impl fmt::Debug for ControlPlane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlPlane")
            .field("port", &self.port)
            .field("kubeconfig", &self.kubeconfig)
            .finish_non_exhaustive()
    }
}
