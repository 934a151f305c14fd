//! The reaper over a real Vault, under the explorer. Every pod has gone, so the proof must come from
//! the mount's keys. The rival starts a pod under one of their names.

use kube_steady::{
    async_trait,
    cache::Timeouts,
    pods::Pods,
    testing::{Explorer, Faults, Scenario},
};
use support::LONG;

use super::*;

struct Tokens(VaultServer);

struct World {
    cluster: Cluster<'static>,
    mount: Mount,
    live: Mutex<Vec<String>>,
    gone: Vec<String>,
}

#[async_trait]
impl Scenario for Tokens {
    type World = World;

    async fn arrange(&self) -> World {
        let cluster = Cluster::shared().await;
        let mount = Mount::new(&self.0, &[&cluster]).await;
        // The order of Vault's list varies, so the tokens share a pod, to make the same requests.
        let (_, jwt) = pod_with_jwt(&cluster, "web-0").await;
        let gone = vec![mount.login(&jwt).await.0, mount.login(&jwt).await.0];
        cluster.delete::<Pod>("web-0").await;
        World {
            cluster,
            mount,
            live: Mutex::default(),
            gone,
        }
    }

    async fn run(&self, World { cluster, mount, .. }: &World, faults: Faults) {
        let pods = Pods::builder(faults.client(cluster.client.clone()))
            .namespaces([&cluster.ns])
            .timeouts(Timeouts::default().request(Duration::from_secs(3)))
            .start();
        let reaper = eager(faults.store(mount.store()), pods).budget(Duration::from_secs(8));
        loop {
            drop(reaper.sweep().await);
            tokio::time::sleep(Duration::from_millis(400)).await;
        }
    }

    async fn rival(&self, world: &World) {
        let token = world.mount.start_pod(&world.cluster, "web-0").await;
        world.live.lock().push(token);
    }

    async fn converged(&self, world: &World) -> bool {
        self.0.surviving(&world.gone).await == 0
    }

    async fn check(&self, world: &World) -> Result<(), String> {
        let live = world.live.lock().clone();
        if self.0.surviving(&live).await < live.len() {
            return Err("the token of a live pod was revoked".into());
        }
        Ok(())
    }
}

async fn explorer() -> Explorer<Tokens> {
    Explorer::new(Tokens(VaultServer::dev().await)).patience(LONG)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_reaper_passes_a_sample_of_schedules() {
    let explored = explorer().await.sample(6, 1).run().await;
    assert_eq!(explored.unwrap().schedules(), 6);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes half a minute"]
async fn the_reaper_passes_every_schedule() {
    eprintln!("{}", explorer().await.run().await.unwrap());
}
