//! The feature `testing` itself.

use std::{path::Path, process::Stdio, time::Duration};

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{client::ClientBuilder, runtime::reflector::ObjectRef};
use kube_steady::{
    Error, ErrorKind, ReadinessGate, Result, async_trait,
    gate::Readiness,
    pods::{PodInventory, PodRef, Pods, Presence, Sighting},
    testing::{
        ControlPlane, Fault, Faults, MemoryCache, MemoryPods, MemoryTokens, Sandbox,
        check_pod_inventory, check_token_store,
    },
    tokens::{Token, TokenStore},
};
use serde_json::json;
use support::{
    Cluster,
    consul::{Agent, Mesh, jwt},
    eventually, soon,
};
use tokio::io::{AsyncBufReadExt, BufReader};

async fn check_memory_pods(truth: &MemoryPods, inventory: &impl PodInventory) -> Result<()> {
    let create = async |name: &str| truth.create("ns", name).unwrap().uid().unwrap().to_owned();
    check_pod_inventory(inventory, "ns", create, async |name| {
        truth.delete(&PodRef::new("ns", name).unwrap())
    })
    .await
}

#[tokio::test]
async fn our_own_implementations_conform() {
    let cluster = Cluster::shared().await;
    let mesh = Mesh::new(Agent::shared().await, &cluster, 1).await;
    let jwt = jwt(&cluster, None).await;
    check_token_store(&mesh.store(), async |pod| {
        mesh.login(&jwt, json!({"pod": pod.to_string(), "pod-uid": pod.uid()}))
            .await
            .0
    })
    .await
    .unwrap();
    let tokens = MemoryTokens::default();
    check_token_store(&tokens, async |pod| tokens.issue(Some(pod)).id().into())
        .await
        .unwrap();
    assert!(mesh.store().list().await.unwrap().is_empty());
    assert!(tokens.list().await.unwrap().is_empty());

    let (faults, client) = cluster.faulty();
    let _lagging = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    let pods = Pods::builder(client).namespaces([&cluster.ns]).start();
    let create = async |name: &str| cluster.pod(name).await.uid().unwrap().to_owned();
    check_pod_inventory(&pods, &cluster.ns, create, async |name| {
        cluster.delete::<Pod>(name).await
    })
    .await
    .unwrap();
    let memory = MemoryPods::default();
    memory.set_lagging(true);
    check_memory_pods(&memory, &memory).await.unwrap();
}

#[tokio::test]
async fn deliberately_wrong_ones_do_not() {
    struct Wrong<T>(T, &'static str);
    #[async_trait]
    impl TokenStore for Wrong<MemoryTokens> {
        async fn list(&self) -> Result<Vec<Token>> {
            let all = self.0.list().await?;
            Ok(match self.1 {
                "each token once" => [all.clone(), all].concat(),
                "names the pod" => all
                    .iter()
                    .map(|it| Token::new(it.id(), it.pod().map(|pod| pod.clone().with_uid("x"))))
                    .collect(),
                _ => all,
            })
        }
        async fn revoke(&self, token: &Token) -> Result<()> {
            if self.1 == "already gone" && !self.0.contains(token) {
                return Err(Error::new(ErrorKind::Unavailable, "no such row"));
            }
            for other in self
                .0
                .list()
                .await?
                .iter()
                .filter(|it| self.1 == "no other token" && it.pod() == token.pod())
            {
                self.0.revoke(other).await?;
            }
            self.0.revoke(token).await
        }
    }
    impl ReadinessGate for Wrong<MemoryPods> {
        fn readiness(&self) -> Readiness {
            Readiness::ready()
        }
    }
    #[async_trait]
    impl PodInventory for Wrong<MemoryPods> {
        async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
            let from_the_cache =
                self.1 == "lookup finds" && self.0.cached(pod) != Sighting::Present;
            if from_the_cache {
                Ok(Presence::Absent)
            } else {
                self.0.lookup(pod).await
            }
        }
        async fn list(&self, _: &str) -> Result<Vec<PodRef>> {
            Ok(Vec::new())
        }
    }
    for rule in [
        "each token once",
        "names the pod",
        "already gone",
        "no other token",
    ] {
        let store = Wrong(MemoryTokens::default(), rule);
        let error = check_token_store(&store, async |pod| store.0.issue(Some(pod)).id().into())
            .await
            .unwrap_err();
        assert!(error.message().contains(rule), "{error}");
    }
    for rule in ["lookup finds", "list has a pod"] {
        let inventory = Wrong(MemoryPods::default(), rule);
        inventory.0.set_lagging(true);
        assert!(
            check_memory_pods(&inventory.0, &inventory)
                .await
                .unwrap_err()
                .message()
                .contains(rule)
        );
    }
}

#[test]
fn a_cache_with_no_server_lags_and_fails_on_demand() {
    let server = MemoryCache::<ConfigMap>::new(|it| {
        it.namespaces(["shop"])
            .index("key", |it| it.data.clone().unwrap_or_default().into_keys())
    });
    let cache = server.cache();
    let reference = ObjectRef::new("a").within("shop");
    let map = |key: &str| {
        let metadata = json!({"name": "a", "namespace": "shop", "resourceVersion": "1"});
        serde_json::from_value(json!({"metadata": metadata, "data": {key: ""}})).unwrap()
    };
    let mut changes = cache.changes();
    server.insert(&map("old")).unwrap();
    server.set_lagging(true);
    server.insert(&map("new")).unwrap();
    assert_eq!(cache.by_index("key", "old").unwrap().len(), 1);
    server.set_lagging(false);
    assert_eq!(cache.by_index("key", "new").unwrap().len(), 1);
    assert_eq!(cache.store().len(), 1);
    server.delete(&map("")).unwrap();
    assert!(changes.next().now_or_never().unwrap().unwrap().is_deleted());
    assert!(cache.get(&reference).unwrap().is_none());

    server.set_readiness(Readiness::syncing());
    assert_eq!(
        cache.get(&reference).unwrap_err().kind(),
        ErrorKind::NotReady
    );
    assert_eq!(
        server.insert(&ConfigMap::default()).unwrap_err().kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test]
async fn faults_are_a_layer_of_kubes_own_stack_and_a_lost_reply_was_served() {
    let cluster = Cluster::shared().await;
    let faults = Faults::new();
    let config =
        kube::Config::try_from(kube::config::Kubeconfig::read_from(cluster.kubeconfig()).unwrap())
            .unwrap();
    let layered = Cluster {
        client: ClientBuilder::try_from(config)
            .unwrap()
            .with_layer(&faults)
            .build(),
        ..cluster.clone()
    };
    let create = async |name| {
        layered
            .api::<ConfigMap>()
            .create(&Default::default(), &cluster.object(name, json!({})))
            .await
    };
    let lost = faults.inject_once(Fault::LoseReply, |_| true);
    let _refused = faults.inject_once(Fault::Status(500), |_| true);
    assert!(create("served").await.is_err());
    assert!(create("refused").await.is_err());
    assert!(create("plain").await.is_ok());
    assert_eq!(cluster.list::<ConfigMap>().await.len(), 2);
    assert_eq!(faults.writes().len(), 3);
    assert_eq!(lost.hits(), 1);
}

#[test]
fn a_matcher_may_call_back_into_its_faults() {
    let (done, finished) = std::sync::mpsc::channel();
    // A deadlock blocks its thread, so only another thread can notice it.
    std::thread::spawn(move || {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let faults = Faults::new();
            let client = faults.client(Cluster::shared().await.client);
            let inner = faults.clone();
            let mut owned = Vec::new();
            let second = faults.inject(Fault::Status(500), move |_| {
                owned.push(inner.inject(Fault::Hang, |_| false));
                inner.requests().len() == 2
            });
            let inner = faults.clone();
            let _body = faults.inject(Fault::CutEvents, move |_| !inner.writes().is_empty());
            let mut answered = Vec::new();
            for _ in 0..3 {
                answered.push(client.apiserver_version().await.is_ok());
            }
            // This drops the matcher, and with it the injections that it owns.
            drop(second);
            done.send(answered).unwrap();
        });
    });
    let answered = finished.recv_timeout(support::LONG).expect("it deadlocks");
    assert_eq!(answered, [true, false, true]);
}

#[test]
fn a_missing_program_says_how_to_install_it() {
    assert!(
        Sandbox::program("no-such-server")
            .unwrap_err()
            .message()
            .contains("scripts/install-servers")
    );
}

#[tokio::test]
async fn the_server_is_of_the_version_that_was_chosen() {
    let client = Cluster::shared().await.client;
    let running = client.apiserver_version().await.unwrap().git_version;
    let chosen = std::env::var("KUBE_STEADY_KUBERNETES").unwrap_or_default();
    assert!(running.starts_with(&format!("v{chosen}")), "{running}");
}

#[tokio::test]
async fn no_other_version_stands_in_for_one_that_is_missing() {
    let mut test = tokio::process::Command::new(std::env::current_exe().unwrap());
    test.arg("the_server_is_of_the_version_that_was_chosen");
    test.env("KUBE_STEADY_KUBERNETES", "1.0.0");
    let output = soon(test.output()).await.unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let advice = "kube-apiserver 1.0.0 is not installed: run scripts/install-servers";
    assert!(text.contains(advice), "{text}");
}

#[tokio::test]
async fn dropping_a_process_kills_what_it_has_started() {
    let sandbox = Sandbox::new().unwrap();
    let process = sandbox
        .spawn("sh", ["-c", "sleep 500 & echo $!; wait"])
        .unwrap();
    eventually("it has started a child", async || {
        process.log().ends_with('\n')
    })
    .await;
    let child = Path::new("/proc").join(process.log().trim()).join("cwd");
    assert!(child.exists() || !cfg!(target_os = "linux"));
    drop(process);
    eventually("the child is gone", async || !child.exists()).await;
}

/// The next test runs this one in a process of its own, and kills that.
#[tokio::test]
#[ignore = "it waits to be killed"]
async fn starts_a_control_plane_and_waits() {
    let plane = ControlPlane::start().await.unwrap();
    println!("\nkubeconfig={}", plane.kubeconfig().display());
    tokio::time::sleep(Duration::from_secs(120)).await;
}

#[tokio::test]
async fn nothing_outlives_a_test_process_that_is_killed() {
    let mut test = tokio::process::Command::new(std::env::current_exe().unwrap());
    test.args([
        "--ignored",
        "--nocapture",
        "starts_a_control_plane_and_waits",
    ])
    .stdout(Stdio::piped())
    .kill_on_drop(true);
    let mut test = test.spawn().unwrap();
    let mut lines = BufReader::new(test.stdout.take().unwrap()).lines();
    let kubeconfig = loop {
        if let Some(path) = soon(lines.next_line())
            .await
            .unwrap()
            .unwrap()
            .strip_prefix("kubeconfig=")
        {
            break path.to_owned();
        }
    };
    let client = support::net::client_from(Path::new(&kubeconfig));
    client.apiserver_version().await.unwrap();

    test.kill().await.unwrap();
    let folder = Path::new(&kubeconfig).parent().unwrap();
    let runs_there = || {
        std::fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .any(|it| {
                it.path()
                    .join("cwd")
                    .read_link()
                    .is_ok_and(|cwd| cwd.to_string_lossy().starts_with(folder.to_str().unwrap()))
            })
    };
    eventually("its servers and its folder are gone", async || {
        !folder.exists() && !runs_there() && client.apiserver_version().await.is_err()
    })
    .await;
}

#[tokio::test]
async fn yaml_is_read_as_kubectl_reads_it() {
    let cluster = support::Cluster::shared().await;
    let saved = format!(
        "kind: PodList
items:
- apiVersion: v1
  kind: Pod
  metadata: {{name: saved, namespace: {}, uid: 0f1e2d3c, resourceVersion: '7', managedFields: [{{}}]}}
  spec:
    containers: [{{name: main, image: main}}]
    volumes: [{{name: files, secret: {{secretName: files, defaultMode: 0644}}}}]",
        cluster.ns
    );
    cluster.plane.apply(&saved).await.unwrap();
    let pod = serde_json::json!(
        cluster
            .get::<k8s_openapi::api::core::v1::Pod>("saved")
            .await
    );
    assert_eq!(pod["spec"]["volumes"][0]["secret"]["defaultMode"], 0o644);
}

#[tokio::test]
async fn an_error_about_yaml_names_the_cause_and_no_value_of_a_secret() {
    let plane = support::Cluster::shared().await.plane;
    let secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringData:";
    for (yaml, cause) in [
        (
            format!("{secret}\n  user: ann\n   password: 918273645"),
            "line 6",
        ),
        (format!("{secret}\n  password: 918273645"), "cannot apply"),
        (
            "resources: [crd.yaml]".into(),
            "has no apiVersion or no kind",
        ),
        (
            "{apiVersion: v1, kind: Pud}".into(),
            "does not serve the kind \"Pud\"",
        ),
    ] {
        let error = plane.apply(&yaml).await.unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(
            text.contains(cause) && !text.contains("918273645"),
            "{text}"
        );
    }
}
