//! The program `fdb_config`, while its cache of clusters lags.

use std::{io::Write, net::SocketAddr};

use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube_steady::testing::Injection;
use tokio::{net::TcpListener, task::JoinSet};

use super::*;
use support::{
    fdb::{CONFIG, Fdb, spec},
    programs::Running,
};

const CLUSTERS: &str = "foundationdbclusters";

/// Serves plain HTTP on loopback, and passes each request on through `client`.
async fn forward(client: Client, tasks: &mut JoinSet<()>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let service = service_fn(move |request: http::Request<Incoming>| {
        let client = client.clone();
        async move {
            let (mut head, body) = request.into_parts();
            head.headers.remove("host");
            let body = http_body_util::BodyExt::collect(body).await.unwrap();
            let request = http::Request::from_parts(head, body.to_bytes().into());
            client.send(request).await
        }
    });
    tasks.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            let server = http1::Builder::new();
            connections.spawn(server.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    address
}

/// A running operator with its own permissions, behind a fault layer.
struct Scene {
    fdb: Fdb<'static>,
    faults: Faults,
    _operator: Running,
    _kubeconfig: tempfile::NamedTempFile,
    _tasks: JoinSet<()>,
}

impl Scene {
    async fn settled(counts: Value) -> Self {
        let fdb = Fdb::new(Cluster::shared().await, spec_with(counts)).await;
        let manifest = fdb.operator("0").args(&["--print-rbac"]);
        let account = crate::production::account_for(fdb.0.plane, &manifest).await;
        let faults = Faults::new();
        let client = faults.client(account.client().unwrap());
        let mut tasks = JoinSet::new();
        let address = forward(client, &mut tasks).await;
        let config = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{address}")}}],
        });
        let mut kubeconfig = tempfile::NamedTempFile::new().unwrap();
        write!(kubeconfig, "{config}").unwrap();
        let operator = fdb.operator("0").kubeconfig(kubeconfig.path()).spawn();
        fdb.settle().await;
        Self {
            fdb,
            faults,
            _operator: operator,
            _kubeconfig: kubeconfig,
            _tasks: tasks,
        }
    }

    /// Changes the spec, which the operator's cache does not see until the result is dropped.
    async fn set_counts_unseen(&self, counts: Value) -> Injection {
        let lag = self
            .faults
            .inject(Fault::HoldEvents, |it| it.is("watch", CLUSTERS));
        self.fdb.set_spec(spec_with(counts)).await;
        self.faults.clear();
        lag
    }

    /// Triggers reconciles until two have read the cluster live, and checks `holds` all the while.
    async fn reconciles_while(&self, what: &str, holds: impl AsyncFn() -> bool) {
        eventually("the operator has read the cluster live", async || {
            let nudge = json!({"metadata": {"labels": {"nudge": support::unique("n")}}});
            // A change to the ConfigMap would trigger one too, but would make any removal conflict.
            self.fdb.0.patch::<Pod>("db-storage-1", nudge).await;
            let requests = self.faults.requests();
            assert!(holds().await, "{what}");
            requests
                .iter()
                .filter(|it| it.is("list", CLUSTERS) || it.is("get", CLUSTERS))
                .count()
                >= 2
        })
        .await;
    }
}

fn spec_with(counts: Value) -> Value {
    let mut spec = spec(false, false);
    spec["processCounts"] = counts;
    spec
}

#[tokio::test]
async fn a_key_that_the_cluster_wants_again_stays_and_goes_once_it_does_not() {
    const KEY: &str = "fdbmonitor-conf-log";
    let scene = Scene::settled(json!({"storage": 1, "log": 1})).await;
    let cluster = &scene.fdb.0;
    let has_key = async || cluster.data(CONFIG).await.contains_key(KEY);
    let holder = json!({"spec": mounting(CONFIG, &[KEY])});
    cluster.pod_with("holder", holder).await;
    scene.fdb.set_spec(spec_with(json!({"storage": 1}))).await;
    scene.fdb.settle().await;

    let lag = scene
        .set_counts_unseen(json!({"storage": 1, "log": 1}))
        .await;
    cluster.delete::<Pod>("holder").await;
    scene.reconciles_while("the key stays", has_key).await;

    scene.fdb.set_spec(spec_with(json!({"storage": 1}))).await;
    drop(lag);
    eventually("the key goes", async || !has_key().await).await;
}

#[tokio::test]
async fn a_pod_that_the_cluster_wants_again_stays() {
    let scene = Scene::settled(json!({"storage": 2})).await;
    let cluster = &scene.fdb.0;
    let uid = cluster.uid::<Pod>("db-storage-2").await;
    // No pod is deleted while another is down.
    let down = json!({"conditions": [{"type": "Ready", "status": "False"}]});
    cluster.set_pod_status("db-storage-1", down).await.unwrap();
    scene.fdb.set_spec(spec_with(json!({"storage": 1}))).await;
    eventually("the operator has seen the smaller count", async || {
        let status = &scene.fdb.object().await.data["status"];
        !status["connectionString"].to_string().contains("storage-2")
    })
    .await;

    let _lag = scene.set_counts_unseen(json!({"storage": 2})).await;
    scene.fdb.make_pods_ready().await;
    let is_there = async || cluster.uid::<Pod>("db-storage-2").await == uid;
    scene.reconciles_while("the pod stays", is_there).await;
}
