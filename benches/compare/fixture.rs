//! The cluster that everything is measured on.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube_steady::{pods::PodRef, testing::ControlPlane};
use serde_json::{Value, json};
use support::{Cluster, each};

use crate::workload::Workload;

/// The pods of one workload.
const REPLICAS: usize = 10;

#[derive(Clone, Copy)]
pub struct Size {
    pub namespaces: usize,
    pub pods_each: usize,
    pub rounds: usize,
    /// For how long a cache at rest is measured.
    pub rest_seconds: f64,
    /// The numbers of keys that a driver is measured with.
    pub keys: &'static [usize],
}

impl Size {
    pub const FULL: Self = Self {
        namespaces: 20,
        pods_each: 500,
        rounds: 5,
        rest_seconds: 30.0,
        keys: &[10_000, 100_000],
    };
    pub const TINY: Self = Self {
        namespaces: 2,
        pods_each: 50,
        rounds: 1,
        rest_seconds: 0.25,
        keys: &[100],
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
            create_pod(&namespaces[n / REPLICAS % size.namespaces], n)
        })
        .await;
        let sample = json!(namespaces[0].list::<Pod>().await);
        let sample = sample.as_array().unwrap();
        let mean_bytes = |pointer: &str| {
            let parts = sample.iter().filter_map(|pod| pod.pointer(pointer));
            parts.map(|it| it.to_string().len()).sum::<usize>() / sample.len()
        };
        println!(
            "{} pods in {} workloads. On average a pod is {} bytes, {} of them managedFields.",
            size.pods(),
            size.pods() / REPLICAS,
            mean_bytes(""),
            mean_bytes("/metadata/managedFields")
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
        let api = |n: usize| self.namespaces[n / REPLICAS % self.size.namespaces].api::<Pod>();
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
    let (name, fields, status) = Workload::new(n / REPLICAS).pod(n);
    cluster.create::<Pod>(&name, fields).await;
    let pod_ref = PodRef::new(&cluster.ns, &name).unwrap();
    let created = cluster.set_pod_status(&name, status).await.unwrap();
    pod_ref.with_uid(created.metadata.uid.unwrap())
}
