//! Owned children, on the real API server.
#![allow(unused_must_use, reason = "many passes only set the scene")]

mod drift;
mod ownership;
mod pruning;
mod replicas;
mod stages;

use futures::StreamExt;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Secret, Service},
};
use kube::{CustomResource, Resource, ResourceExt};
use kube_steady::{
    Error, ErrorKind, ReadinessGate, Reason, Report, Result,
    children::{Child, ChildSet, Children, ChildrenBuilder, Kind},
    testing::{Fault, Faults, Injection},
    write::Barrier,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use support::{
    Cluster, LONG,
    cluster::{crd, pod_spec},
    eventually, soon,
};

pub const OWNER: &str = "my-operator";

#[derive(Clone, CustomResource, Debug, Deserialize, Serialize)]
#[kube(group = "children.test", version = "v1", kind = "Parent")]
#[kube(namespaced, schema = "disabled")]
pub struct ParentSpec {
    size: usize,
}

/// A parent named `p`, and its children behind a fault layer.
pub struct Family {
    pub cluster: Cluster<'static>,
    pub parent: Parent,
    faults: Faults,
    /// It only lets a test wait for the caches.
    barrier: Barrier,
    children: Children<Parent>,
}

fn usual_kinds(builder: ChildrenBuilder<Parent>) -> ChildrenBuilder<Parent> {
    let builder = builder.kind::<ConfigMap>().kind::<Secret>().kind::<Pod>();
    builder.kind::<Deployment>().kind::<Service>()
}

impl Family {
    pub async fn new() -> Self {
        Self::with(Cluster::shared().await, usual_kinds).await
    }

    async fn with(
        cluster: Cluster<'static>,
        kinds: impl FnOnce(ChildrenBuilder<Parent>) -> ChildrenBuilder<Parent>,
    ) -> Self {
        let definition = crd("children.test", "v1", "Parent");
        cluster.plane.apply(&definition).await.unwrap();
        let parent = cluster.create("p", json!({"spec": {"size": 0}})).await;
        Self::start(cluster, parent, kinds).await
    }

    async fn start(
        cluster: Cluster<'static>,
        parent: Parent,
        kinds: impl FnOnce(ChildrenBuilder<Parent>) -> ChildrenBuilder<Parent>,
    ) -> Self {
        let (faults, client) = cluster.faulty();
        let barrier = Barrier::new(client).timeout(LONG);
        let builder = Children::builder(barrier.client(), OWNER).namespaces([&cluster.ns]);
        let children = kinds(builder).start();
        children.ready(LONG).await.unwrap();
        Self {
            // What a test writes goes through the barrier too, so that a pass can wait for it.
            cluster: Cluster {
                client: barrier.client(),
                ..cluster
            },
            parent,
            faults,
            barrier,
            children,
        }
    }

    /// The same parent, in a process that has just started.
    async fn restarted(&self) -> Self {
        let cluster = Cluster {
            client: self.cluster.plane.client().unwrap(),
            ..self.cluster.clone()
        };
        Self::start(cluster, self.parent.clone(), usual_kinds).await
    }

    /// A pass on caches that are up to date.
    pub async fn pass(&self, desired: ChildSet) -> Result<Report> {
        soon(self.barrier.caught_up()).await.unwrap();
        self.stale_pass(desired).await
    }

    async fn stale_pass(&self, desired: ChildSet) -> Result<Report> {
        self.faults.clear();
        self.children.reconcile(&self.parent, desired).await
    }

    /// The entries of a pass that succeeds.
    async fn outcome(&self, desired: ChildSet) -> Vec<String> {
        self.lines(&self.pass(desired).await.unwrap())
    }

    fn lines(&self, report: &Report) -> Vec<String> {
        let namespace = format!("{}/", self.cluster.ns);
        let line = |it: &kube_steady::Entry| format!("{} {}", it.reason().as_str(), it.subject());
        let entries = report.entries().iter();
        entries.map(|it| line(it).replace(&namespace, "")).collect()
    }

    /// The requests of the last pass.
    fn requests(&self) -> Vec<String> {
        let requests = self.faults.requests();
        let own = requests
            .iter()
            .filter(|it| it.verb() != "watch" && it.param("fieldSelector").is_none());
        own.map(|it| format!("{} {}", it.verb(), it.resource()))
            .collect()
    }

    pub async fn assert_converged(&self, desired: ChildSet) {
        let report = self.pass(desired).await.unwrap();
        assert_eq!(self.requests(), NOTHING, "{report}");
        assert_eq!(self.lines(&report), NOTHING);
    }

    /// From now on the caches hear of nothing, by watch or by list.
    fn freeze(&self) -> (Injection, Injection) {
        let is_of_cache = |it: &kube_steady::testing::Request| {
            it.param("limit").is_some() && it.param("labelSelector").is_none()
        };
        (
            self.faults
                .inject(Fault::HoldEvents, |it| it.verb() == "watch"),
            self.faults.inject(Fault::Pause, is_of_cache),
        )
    }

    fn controlled(&self) -> Value {
        json!({"ownerReferences": [self.parent.controller_owner_ref(&())]})
    }

    async fn json<K: support::cluster::Kind>(&self, name: &str) -> Value {
        json!(self.cluster.get::<K>(name).await)
    }

    async fn names<K: support::cluster::Kind>(&self) -> Vec<String> {
        self.cluster
            .list::<K>()
            .await
            .iter()
            .map(K::name_any)
            .collect()
    }
}

const NOTHING: [&str; 0] = [];

fn object<K: serde::de::DeserializeOwned>(name: &str, mut fields: Value) -> K {
    fields["metadata"]["name"] = name.into();
    serde_json::from_value(fields).unwrap()
}

pub fn map(name: &str, data: Value) -> ConfigMap {
    object(name, json!({"data": data}))
}

fn maps(names: &[&str]) -> ChildSet {
    ChildSet::new().with_all(names.iter().map(|name| map(name, json!({"k": "v"}))))
}

fn one(child: impl Into<Child>) -> ChildSet {
    ChildSet::new().with(child)
}

fn deployment_json(replicas: Option<i32>, container: Value) -> Value {
    json!({"spec": {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": "web"}},
        "template": {
            "metadata": {"labels": {"app": "web"}},
            "spec": pod_spec(json!({"containers": [container]})),
        },
    }})
}

fn deployment(replicas: Option<i32>, container: Value) -> Deployment {
    object("web", deployment_json(replicas, container))
}

fn worker(image: &str) -> Pod {
    let container = json!({"name": "main", "image": image, "env": [{"name": "A", "value": ""}]});
    let spec = json!({"hostNetwork": false, "containers": [container]});
    serde_json::from_value(json!({"metadata": {"generateName": "w-"}, "spec": spec})).unwrap()
}

fn workers(count: usize) -> ChildSet {
    ChildSet::new().replicas(worker("app"), count)
}

#[track_caller]
fn failure(outcome: Result<Report>, kind: ErrorKind) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error
}
