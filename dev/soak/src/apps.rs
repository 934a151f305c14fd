//! Two replicas of `app_operator`, and three Apps: one steady, one busy and one fleeting.

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        coordination::v1::Lease,
        core::v1::{ConfigMap, Pod, Service},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::json;
use support::{
    Cluster,
    apps::{self, App},
    cluster::Kind,
    eventually,
    programs::{Example, Running},
};

const HOSTS: [&str; 2] = ["first", "second"];
const DIRECTORY: &str = "app-directory";

pub struct Apps<'a> {
    cluster: Cluster<'a>,
    pub replicas: [Running; 2],
    /// The steady App's children, as they were made.
    steady: Vec<ObjectMeta>,
}

impl<'a> Apps<'a> {
    pub async fn start(cluster: Cluster<'a>) -> Self {
        apps::install(cluster.plane).await;
        let example = Example::new("app_operator")
            .kubeconfig(cluster.kubeconfig())
            .args(&["--namespace", &cluster.ns])
            .args(&["--lease", &format!("{}/apps", cluster.ns)]);
        let replicas = HOSTS.map(|host| example.clone().var("HOSTNAME", host).spawn());
        let app = json!({"spec": {"image": "a", "port": 80, "config": {"k": "v"}, "workers": 2}});
        for name in ["steady", "busy"] {
            cluster.create::<App>(name, app.clone()).await;
            until_reconciled(&cluster, name).await;
        }
        let steady = children(&cluster, "steady").await;
        assert_eq!(steady.len(), 5, "the steady App lacks a child");
        Self {
            cluster,
            replicas,
            steady,
        }
    }

    pub async fn churn(&self, round: usize, random: &mut fastrand::Rng) {
        let cluster = &self.cluster;
        if round.is_multiple_of(5) {
            let spec = json!({
                "port": random.bool().then_some(80),
                "config": {"k": round.to_string()},
                "workers": random.u8(..5),
            });
            cluster.patch::<App>("busy", json!({"spec": spec})).await;
        }
        if !round.is_multiple_of(10) {
            return;
        }
        if cluster.get::<App>("fleeting").await.is_some() {
            return cluster.delete::<App>("fleeting").await;
        }
        // No garbage collector runs here.
        if cluster.get::<Deployment>("fleeting").await.is_some() {
            cluster.delete::<Deployment>("fleeting").await;
        }
        cluster
            .create::<App>("fleeting", json!({"spec": {"image": "b"}}))
            .await;
    }

    pub async fn check(&self) {
        let now = children(&self.cluster, "steady").await;
        assert_eq!(now, self.steady, "a child that was right was written to");
        let directory = self.cluster.data(DIRECTORY).await;
        assert!(
            directory.contains_key("steady"),
            "an App left the directory"
        );
    }

    /// Freezes the leader, so that the standby takes over.
    pub async fn pause_leader(&self) {
        let lease = self.cluster.get::<Lease>("apps").await.unwrap();
        let holder = lease.spec.unwrap().holder_identity.unwrap_or_default();
        if let Some(leader) = HOSTS.iter().position(|host| holder.starts_with(host)) {
            self.replicas[leader].signal("STOP");
        }
    }

    pub fn resume(&self) {
        for replica in &self.replicas {
            replica.signal("CONT");
        }
    }

    /// Waits until the Apps have exactly what they want, and gives how often the Lease changed hands.
    pub async fn settle(&self) -> i32 {
        let cluster = &self.cluster;
        self.resume();
        until_reconciled(cluster, "busy").await;
        let spec = cluster.get::<App>("busy").await.unwrap().spec;
        // It always has a Deployment and a ConfigMap.
        let wanted = 2 + usize::from(spec.port.is_some()) + usize::from(spec.workers);
        eventually("the busy App has its children, and no more", async || {
            children(cluster, "busy").await.len() == wanted
        })
        .await;
        eventually("the directory lists the Apps that exist", async || {
            cluster.data(DIRECTORY).await.len() == cluster.list::<App>().await.len()
        })
        .await;
        self.check().await;
        let lease = cluster.get::<Lease>("apps").await.unwrap();
        lease.spec.unwrap().lease_transitions.unwrap_or_default()
    }
}

async fn until_reconciled(cluster: &Cluster<'_>, name: &str) {
    eventually(&format!("the App {name} is reconciled"), async || {
        let app = cluster.get::<App>(name).await.unwrap();
        let status = app.status.unwrap_or_default();
        status.observed_generation == app.metadata.generation
            && status.conditions.iter().any(|it| it.status == "True")
    })
    .await;
}

async fn children(cluster: &Cluster<'_>, app: &str) -> Vec<ObjectMeta> {
    let mut all = metadata::<Deployment>(cluster).await;
    all.extend(metadata::<Service>(cluster).await);
    all.extend(metadata::<ConfigMap>(cluster).await);
    all.extend(metadata::<Pod>(cluster).await);
    all.retain(|child| {
        child
            .owner_references
            .iter()
            .flatten()
            .any(|it| it.name == app)
    });
    all
}

async fn metadata<K: Kind>(cluster: &Cluster<'_>) -> Vec<ObjectMeta> {
    let objects = cluster.list::<K>().await;
    objects.iter().map(|it| it.meta().clone()).collect()
}
