//! A key to add, one that a pod holds, and one that is free. The rival starts a pod that uses the
//! free one.

use std::sync::OnceLock;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube_steady::projection::{Projector, Workloads};
use serde_json::json;

use super::*;
use support::{cluster::mounting, naive};

pub struct Keys(pub By);

pub struct World {
    cluster: Cluster<'static>,
    /// Set if the rival's pod started while the key was still there.
    claimed: OnceLock<()>,
}

#[async_trait]
impl Scenario for Keys {
    type World = World;

    async fn arrange(&self) -> World {
        let cluster = Cluster::shared().await;
        cluster
            .config_map("config", json!({"held": "1", "free": "2"}))
            .await;
        cluster
            .pod_with("old", json!({"spec": mounting("config", &["held"])}))
            .await;
        World {
            cluster,
            claimed: OnceLock::new(),
        }
    }

    async fn run(&self, World { cluster, .. }: &World, faults: Faults) {
        let client = faults.client(cluster.client.clone());
        let desired = cluster.object::<ConfigMap>("config", json!({"data": {"new": "3"}}));
        if self.0 == By::Hand {
            return drop(naive::project(&client, &desired).await);
        }
        let usage = Workloads::builder(client.clone())
            .namespaces([&cluster.ns])
            .timeouts(timeouts())
            .start();
        let projector = Projector::new(client, "test", usage)
            .adopt(|_| true)
            .grace(Duration::from_millis(1))
            .timeout(TIMEOUT);
        for_ever(|| async {
            projector
                .reconcile(desired.clone())
                .await
                .and(projector.reconcile(desired.clone()).await)
        })
        .await;
    }

    async fn rival(&self, World { cluster, claimed }: &World) {
        cluster
            .pod_with("rival", json!({"spec": mounting("config", &["free"])}))
            .await;
        if cluster.data("config").await.contains_key("free") {
            claimed.set(()).unwrap();
        }
    }

    async fn converged(&self, World { cluster, .. }: &World) -> bool {
        let data = cluster.data("config").await;
        if !data.contains_key("new") {
            return false;
        }
        !data.contains_key("free") || cluster.get::<Pod>("rival").await.is_some()
    }

    async fn check(&self, World { cluster, claimed }: &World) -> Result<(), String> {
        let data = cluster.data("config").await;
        let has = |key: &str, value: &str| data.get(key).is_some_and(|it| it == value);
        require(
            has("held", "1") && (claimed.get().is_none() || has("free", "2")),
            "a running pod lost the key that it projects",
        )
    }
}
