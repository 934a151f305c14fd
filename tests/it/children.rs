//! Owned children, on the real API server.
#![allow(unused_must_use, reason = "many passes only set the scene")]

mod drift;
mod exactness;
mod former;
mod harm;
mod once;
mod optional;
mod oracle;
mod ownership;
mod pruning;
mod readiness;
mod recreating;
mod refusals;
mod replicas;
mod stages;
mod stuck;
mod unlabelled;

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
    pub size: usize,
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
        let parent = match cluster.get("p").await {
            Some(parent) => parent,
            None => cluster.create("p", json!({"spec": {"size": 0}})).await,
        };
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
        in_scope(
            &self.cluster,
            self.children.reconcile(&self.parent, desired),
        )
        .await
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

    /// Runs passes, whatever their outcome, until `holds` is true after one.
    async fn until(
        &self,
        what: &str,
        desired: impl Fn() -> ChildSet,
        holds: impl AsyncFn(&Report) -> bool,
    ) {
        eventually(what, async || {
            let report = self
                .pass(desired())
                .await
                .unwrap_or_else(|error| error.report().cloned().unwrap());
            holds(&report).await
        })
        .await;
    }

    /// Edits a child as a person would, with a JSON patch.
    async fn edit<K: support::cluster::Kind>(&self, name: &str, operations: Value) {
        let patch = kube::api::Patch::Json::<()>(serde_json::from_value(operations).unwrap());
        self.cluster
            .api::<K>()
            .patch(name, &Default::default(), &patch)
            .await
            .unwrap();
    }

    pub async fn assert_converged(&self, desired: ChildSet) {
        let report = self.pass(desired).await.unwrap();
        assert_eq!(self.requests(), NOTHING, "{report}");
        assert_eq!(self.lines(&report), NOTHING);
    }

    /// From now on the caches hear of nothing, by watch or by list.
    fn freeze(&self) -> (Injection, Injection) {
        let is_of_cache = |it: &kube_steady::testing::Request| {
            it.param("limit").is_some()
                && it
                    .param("labelSelector")
                    .is_some_and(|it| it.starts_with("kube-steady/children="))
        };
        (
            self.faults
                .inject(Fault::HoldEvents, |it| it.verb() == "watch"),
            self.faults.inject(Fault::Pause, is_of_cache),
        )
    }

    /// Adds a quota, and waits until its controller has counted what is there.
    async fn quota(&self, hard: Value) {
        use k8s_openapi::api::core::v1::ResourceQuota;
        self.cluster
            .create::<ResourceQuota>("q", json!({"spec": {"hard": hard}}))
            .await;
        eventually("the quota is counted", async || {
            !self.json::<ResourceQuota>("q").await["status"]["used"].is_null()
        })
        .await;
        // Admission learns of the quota from a cache of its own.
        let trial = kube::api::PostParams {
            dry_run: true,
            ..Default::default()
        };
        self.cluster
            .create::<ResourceQuota>(
                "marker",
                json!({"spec": {"hard": {"count/podtemplates": "0"}}}),
            )
            .await;
        let template = object::<k8s_openapi::api::core::v1::PodTemplate>(
            "t",
            json!({"template": {"spec": pod_spec(json!({}))}}),
        );
        eventually("the quota is enforced", async || {
            self.cluster
                .api()
                .create(&trial, &template)
                .await
                .is_err_and(|it| it.to_string().contains("exceeded quota"))
        })
        .await;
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

/// Runs a pass in a scope of its own. Other tests in this process read caches outside any.
pub async fn in_scope<T>(
    cluster: &Cluster<'_>,
    pass: impl Future<Output = Result<T>>,
) -> Result<T> {
    Barrier::new(cluster.plane.client().unwrap())
        .scope(pass)
        .await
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

/// A Deployment named `web` whose pods have this spec.
fn running(spec: Value) -> Deployment {
    let mut json = deployment_json(Some(1), json!({}));
    json["spec"]["template"]["spec"] = pod_spec(spec);
    object("web", json)
}

fn job(name: &str, image: &str, mut spec: Value) -> k8s_openapi::api::batch::v1::Job {
    spec["template"] = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": image}]}});
    object(name, json!({"spec": spec}))
}

/// A custom kind with this schema of its spec, and its objects.
async fn custom_kind(
    cluster: &Cluster<'_>,
    kind: &str,
    schema: Value,
) -> (Kind, impl Fn(Value) -> kube::api::DynamicObject + use<>) {
    let mut definition: Value = serde_json::from_str(&crd("children.test", "v1", kind)).unwrap();
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"spec": schema});
    cluster.plane.apply(&definition.to_string()).await.unwrap();
    let resource = kube::api::ApiResource::from_gvk(&kube::api::GroupVersionKind::gvk(
        "children.test",
        "v1",
        kind,
    ));
    let kind = Kind::dynamic(&resource, kube::discovery::Scope::Namespaced);
    (kind, move |spec| {
        kube::api::DynamicObject::new("c", &resource).data(json!({"spec": spec}))
    })
}

fn api_of(
    cluster: &Cluster<'_>,
    object: &kube::api::DynamicObject,
) -> kube::Api<kube::api::DynamicObject> {
    let gvk = object.types.clone().unwrap().try_into().unwrap();
    kube::Api::namespaced_with(
        cluster.client.clone(),
        &cluster.ns,
        &kube::api::ApiResource::from_gvk(&gvk),
    )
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

fn ready_pod() -> Value {
    json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
}
