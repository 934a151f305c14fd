//! The frozen volume, with a real kubelet. It needs root and Linux namespaces.

mod cri;

use std::{path::PathBuf, process::Command, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, Event, Pod};
use kube::ResourceExt;
use kube_steady::{
    Reason,
    projection::{Desired, Projector, Workloads},
    testing::{ControlPlane, Process, Sandbox},
};
use serde_json::json;
use support::{Cluster, cluster::mounting, eventually, fdb::is_ready};

const ROOT: &str = "/var/lib/kubelet";

fn start_kubelet(plane: &ControlPlane) -> Process {
    let sandbox = Sandbox::new().unwrap();
    // The kubelet of 1.30 sends the socket's path, percent-encoded, as the HTTP/2 authority.
    // Hyper accepts such an encoding only in front of an `@`.
    let socket = sandbox.path().join("cri@localhost");
    cri::serve(&socket);
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", socket.display()),
        "enableServer": false,
        "healthzPort": 0,
        "cgroupsPerQOS": false,
        "failSwapOn": false,
        "failCgroupV1": false,
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
        "enforceNodeAllocatable": [],
        "protectKernelDefaults": true,
        "oomScoreAdj": 0,
        "maxOpenFiles": 0,
        "resolvConf": "",
        "syncFrequency": "2s",
    });
    std::fs::write(sandbox.path().join("kubelet.json"), config.to_string()).unwrap();
    let kubeconfig = format!("--kubeconfig={}", plane.kubeconfig().display());
    sandbox
        .spawn(
            "kubelet",
            [
                "--config=kubelet.json",
                "--hostname-override=node",
                "--node-ip=192.0.2.1",
                &kubeconfig,
            ],
        )
        .unwrap()
}

/// Starts a pod, and returns the folder of its volume once it is Ready.
async fn run_pod(cluster: &Cluster<'_>, kubelet: &Process, name: &str, keys: &[&str]) -> PathBuf {
    let mut spec = mounting("db-config", keys);
    spec["nodeName"] = "node".into();
    spec["enableServiceLinks"] = false.into();
    spec["volumes"][0]["configMap"]["items"][0]["path"] = "fdb.cluster".into();
    let pod = cluster.pod_with(name, json!({"spec": spec})).await;
    let runs = async || {
        kubelet.check().is_ok()
            && cluster
                .get::<Pod>(name)
                .await
                .is_some_and(|it| is_ready(&it))
    };
    let started = tokio::time::timeout(
        Duration::from_secs(80),
        eventually("the pod is Ready", runs),
    )
    .await;
    assert!(
        started.is_ok(),
        "the kubelet does not start the pod:\n{}",
        kubelet.log()
    );
    format!(
        "{ROOT}/pods/{}/volumes/kubernetes.io~configmap/config",
        pod.uid().unwrap()
    )
    .into()
}

fn coordinators(volume: &std::path::Path) -> String {
    std::fs::read_to_string(volume.join("fdb.cluster")).unwrap()
}

#[tokio::test]
async fn a_naive_update_freezes_the_volume_and_the_projector_does_not() {
    if std::env::var_os("KUBE_STEADY_ISOLATED").is_none() {
        Sandbox::program("kubelet").unwrap();
        let mut inside = Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/kubelet/isolate"
        ));
        let output = inside
            .arg(std::env::current_exe().unwrap())
            .output()
            .unwrap();
        let (stdout, stderr) = (
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr),
        );
        return assert!(
            stdout.contains("ok. 1 passed"),
            "the isolated run failed (it needs root, namespaces and iproute2):\n{stdout}\n{stderr}"
        );
    }
    let plane = ControlPlane::start().await.unwrap();
    let (kubelet, naive) = (start_kubelet(&plane), Cluster::on(&plane).await);
    let (with_ca, without_ca) = (
        json!({"cluster-file": "old", "ca-file": "ca"}),
        json!({"cluster-file": "new"}),
    );
    let config = |cluster: &Cluster<'_>, data| {
        cluster.object::<ConfigMap>("db-config", json!({"data": data}))
    };
    let projector = Projector::new(
        naive.client.clone(),
        "test",
        Workloads::builder(naive.client.clone()).start(),
    )
    .grace(Duration::ZERO);

    naive.config_map("db-config", with_ca.clone()).await;
    let frozen = run_pod(&naive, &kubelet, "db", &["cluster-file", "ca-file"]).await;
    let bystander = run_pod(&naive, &kubelet, "bystander", &["cluster-file"]).await;
    naive
        .api()
        .replace(
            "db-config",
            &Default::default(),
            &config(&naive, &without_ca),
        )
        .await
        .unwrap();
    let failed_mount = |event: &Event| {
        event.reason.as_deref() == Some("FailedMount") && event.name_any().starts_with("db.")
    };
    eventually("the kubelet has tried", async || {
        coordinators(&bystander) == "new" && naive.list().await.iter().any(failed_mount)
    })
    .await;
    assert!(
        coordinators(&frozen) == "old" && is_ready(&naive.get("db").await.unwrap()),
        "frozen, and silently so"
    );

    let careful = naive.sibling().await;
    drop(
        projector
            .reconcile(config(&careful, &with_ca))
            .await
            .unwrap(),
    );
    let volume = run_pod(&careful, &kubelet, "db", &["cluster-file", "ca-file"]).await;
    let turn_tls_off = async || {
        projector
            .reconcile(config(&careful, &without_ca))
            .await
            .unwrap()
    };
    assert_eq!(turn_tls_off().await.count(Reason::InUse), 1);
    eventually("the new coordinators reach the disk", async || {
        coordinators(&volume) == "new"
    })
    .await;
    assert_eq!(
        (
            std::fs::read_to_string(volume.join("ca-file")).unwrap(),
            coordinators(&frozen)
        ),
        ("ca".into(), "old".into())
    );
    careful.delete::<Pod>("db").await;
    eventually("the key goes after its last pod", async || {
        turn_tls_off().await.count(Reason::Removed) == 1
    })
    .await;

    let thaw = Desired::new(config(&naive, &without_ca)).fallback("ca-file", "ca");
    assert_eq!(
        projector
            .adopt(|_| true)
            .reconcile(thaw)
            .await
            .unwrap()
            .count(Reason::Restored),
        1
    );
    eventually("a fallback thaws the frozen volume", async || {
        coordinators(&frozen) == "new"
    })
    .await;
}
