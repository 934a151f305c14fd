//! The cluster that everything is measured on.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube_steady::{pods::PodRef, testing::ControlPlane};
use serde_json::{Value, json};
use support::{Cluster, each};

#[derive(Clone, Copy)]
pub struct Size {
    pub namespaces: usize,
    pub pods_each: usize,
    pub rounds: usize,
}

impl Size {
    pub const FULL: Self = Self {
        namespaces: 20,
        pods_each: 500,
        rounds: 5,
    };
    pub const TINY: Self = Self {
        namespaces: 2,
        pods_each: 50,
        rounds: 1,
    };

    pub fn pods(self) -> usize {
        self.namespaces * self.pods_each
    }
}

pub struct Fixture {
    pub size: Size,
    pub plane: &'static ControlPlane,
    pub namespaces: Vec<Cluster<'static>>,
    pub pods: Vec<PodRef>,
}

impl Fixture {
    pub async fn new(size: Size) -> Self {
        eprintln!("creating {} pods", size.pods());
        let first = Cluster::shared().await;
        let namespaces = each(0..size.namespaces, async |n| {
            first.sibling_named(&format!("team-{n}")).await
        })
        .await;
        let pods = each(0..size.pods(), |n| {
            create_pod(&namespaces[n % size.namespaces], n)
        })
        .await;
        let sample = json!(namespaces[0].get::<Pod>(pods[0].name()).await);
        let bytes = |value: &Value| value.to_string().len();
        println!(
            "{} pods of {} bytes, {} of them managedFields.",
            size.pods(),
            bytes(&sample),
            bytes(&sample["metadata"]["managedFields"])
        );
        Self {
            size,
            plane: first.plane,
            namespaces,
            pods,
        }
    }

    /// Changes the first `count` pods.
    pub async fn touch(&self, count: usize) {
        let patch = json!({"metadata": {"annotations": {"touched": support::unique("at")}}});
        let (options, patch) = (PatchParams::default(), Patch::Merge(patch));
        let api = |n: usize| self.namespaces[n % self.size.namespaces].api::<Pod>();
        each(0..count, async |n| {
            api(n)
                .patch_metadata(self.pods[n].name(), &options, &patch)
                .await
                .unwrap()
        })
        .await;
    }

    /// What every subject is told.
    pub fn setup(&self) -> Value {
        json!({"kubeconfig": self.plane.kubeconfig()})
    }
}

async fn create_pod(cluster: &Cluster<'_>, n: usize) -> PodRef {
    let (app, time) = (format!("app-{}", n / 10), "2026-01-02T03:04:05Z");
    let names = ["main", "sidecar", "metrics"];
    let containers = names.map(|name| {
        json!({
            "name": name,
            "image": format!("registry.example.test/{app}/{name}:1.2.3"),
            "args": (0..10).map(|n| format!("--option-{n}=/etc/{app}/{name}/settings-{n}.yaml")).collect::<Vec<_>>(),
            "ports": [{"containerPort": 8000 + name.len()}],
            "env": [
                {"name": "LOG_LEVEL", "value": "info"},
                {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                {"name": "DATABASE", "valueFrom": {"configMapKeyRef": {"name": app, "key": "database"}}},
            ],
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
            "volumeMounts": [{"name": "config", "mountPath": "/etc/config"}, {"name": "scratch", "mountPath": "/tmp"}],
        })
    });
    let volumes = json!([{"name": "config", "configMap": {"name": app, "items": [{"key": "settings", "path": "settings.yaml"}]}}, {"name": "scratch", "emptyDir": {}}]);
    let name = format!("{app}-7d9f8c6b5-{n:05}");
    let fields = json!({"metadata": {"labels": {"app": app, "pod-template-hash": "7d9f8c6b5"}}, "spec": {"containers": containers, "volumes": volumes}});
    let uid = cluster
        .create::<Pod>(&name, fields)
        .await
        .metadata
        .uid
        .unwrap();

    let conditions = [
        "PodReadyToStartContainers",
        "Initialized",
        "Ready",
        "ContainersReady",
        "PodScheduled",
    ];
    let statuses = names.map(|name| {
        json!({
            "name": name,
            "ready": true,
            "started": true,
            "restartCount": 0,
            "image": format!("registry.example.test/{app}/{name}:1.2.3"),
            "imageID": format!("registry.example.test/{app}/{name}@sha256:{n:064x}"),
            "containerID": format!("containerd://{n:064x}"),
            "state": {"running": {"startedAt": time}},
        })
    });
    let conditions =
        conditions.map(|it| json!({"type": it, "status": "True", "lastTransitionTime": time}));
    let status = json!({"phase": "Running", "podIP": "192.0.2.1", "startTime": time, "conditions": conditions, "containerStatuses": statuses});
    cluster.set_pod_status(&name, status).await.unwrap();
    PodRef::new(&cluster.ns, name).unwrap().with_uid(uid)
}
