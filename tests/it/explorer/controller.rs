//! The scenario of docs/explorer_scenarios.md: a `Controller`, written without this crate, that deletes each
//! Lease whose pod it does not find in a reflector.

use std::sync::{Arc, OnceLock};

use futures::StreamExt;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::{
    Api, Client, ResourceExt,
    runtime::{
        Controller, WatchStreamExt,
        controller::Action,
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;

use super::*;

pub async fn operator(client: Client, namespace: &str) {
    let leases: Api<Lease> = Api::namespaced(client.clone(), namespace);
    let (pods, writer) = reflector::store();
    let reflecting = watcher(
        Api::<Pod>::namespaced(client, namespace),
        Default::default(),
    )
    .default_backoff()
    .reflect(writer);
    let reconcile = async |lease: Arc<Lease>, context: Arc<(Api<Lease>, Store<Pod>)>| {
        let (leases, pods) = &*context;
        if pods
            .get(&ObjectRef::new(&lease.name_any()).within(&lease.namespace().unwrap()))
            .is_none()
        {
            leases
                .delete(&lease.name_any(), &Default::default())
                .await?;
        }
        Ok::<_, kube::Error>(Action::await_change())
    };
    let controlling = async {
        pods.wait_until_ready().await.unwrap();
        let retry = |_, _: &_, _| Action::requeue(Duration::from_millis(200));
        let context = Arc::new((leases.clone(), pods.clone()));
        Controller::new(leases, Default::default())
            .run(reconcile, retry, context)
            .for_each(async |_| {})
            .await;
    };
    tokio::join!(reflecting.for_each(async |_| {}), controlling);
}

pub struct Leases;

#[async_trait]
impl Scenario for Leases {
    type World = (Cluster<'static>, OnceLock<()>);

    async fn arrange(&self) -> Self::World {
        let cluster = Cluster::shared().await;
        cluster.create::<Lease>("gone", json!({})).await;
        (cluster, OnceLock::new())
    }

    async fn run(&self, (cluster, _): &Self::World, faults: Faults) {
        operator(faults.client(cluster.client.clone()), &cluster.ns).await;
    }

    async fn rival(&self, (cluster, started): &Self::World) {
        cluster.pod("new").await;
        cluster.create::<Lease>("new", json!({})).await;
        started.set(()).unwrap();
    }

    async fn converged(&self, (cluster, _): &Self::World) -> bool {
        cluster.get::<Lease>("gone").await.is_none()
    }

    async fn check(&self, (cluster, started): &Self::World) -> Result<(), String> {
        require(
            started.get().is_none() || cluster.get::<Lease>("new").await.is_some(),
            "the Lease of a live pod was deleted",
        )
    }
}
