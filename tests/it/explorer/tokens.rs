//! One live pod and six that are gone, with real tokens. The rival starts a pod that logs in.

use k8s_openapi::api::core::v1::Pod;
use kube_steady::{pods::Pods, tokens::TokenReaper};
use parking_lot::Mutex;
use serde_json::json;

use super::*;
use support::{
    consul::{Agent, Mesh, jwt},
    naive,
};

pub struct Tokens(pub By, pub &'static Agent);

pub struct World {
    cluster: Cluster<'static>,
    mesh: Mesh,
    live: Mutex<Vec<String>>,
    gone: Vec<String>,
}

#[async_trait]
impl Scenario for Tokens {
    type World = World;

    async fn arrange(&self) -> World {
        let cluster = Cluster::shared().await;
        let mesh = Mesh::new(self.1, &cluster, 1).await;
        let live = vec![mesh.start_pod(&cluster, "live").await];
        let mut gone = vec![mesh.start_pod(&cluster, "reborn").await];
        cluster.delete::<Pod>("reborn").await;
        let jwt = jwt(&cluster, None).await;
        for name in ["a", "b", "c", "d", "e"] {
            let meta = json!({"pod": format!("{}/{name}", cluster.ns)});
            gone.push(mesh.login(&jwt, meta).await.0);
        }
        World {
            cluster,
            mesh,
            live: Mutex::new(live),
            gone,
        }
    }

    async fn run(&self, World { cluster, mesh, .. }: &World, faults: Faults) {
        let client = faults.client(cluster.client.clone());
        let store = faults.store(mesh.store());
        if self.0 == By::Hand {
            return drop(naive::clean_tokens(&client, &cluster.ns, &store).await);
        }
        let pods = Pods::builder(client)
            .namespaces([&cluster.ns])
            .timeouts(timeouts())
            .start();
        let reaper = TokenReaper::new(store, pods)
            .grace(Duration::ZERO)
            .budget(TIMEOUT * 2);
        for_ever(|| async {
            reaper
                .reconcile(&cluster.ns, "reborn")
                .await
                .and(reaper.sweep().await)
        })
        .await;
    }

    async fn rival(&self, world: &World) {
        let name = if self.0 == By::Us { "reborn" } else { "new" };
        let token = world.mesh.start_pod(&world.cluster, name).await;
        world.live.lock().push(token);
    }

    async fn converged(&self, World { mesh, gone, .. }: &World) -> bool {
        mesh.surviving(gone).await == 0
    }

    async fn check(&self, World { mesh, live, .. }: &World) -> Result<(), String> {
        let live = live.lock().clone();
        require(
            mesh.surviving(&live).await == live.len(),
            "the token of a live pod was revoked",
        )
    }
}
