//! The custom resource, and the children that it asks for.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Pod, Service},
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{CustomResource, ResourceExt};
use kube_steady::{
    Error, ErrorKind, Result,
    children::{Child, ChildSet},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// An application: a Deployment, and what goes with it.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "steady.example.com", version = "v1", kind = "App")]
#[kube(namespaced, status = "AppStatus")]
pub struct AppSpec {
    /// The image of the Deployment and of the workers.
    pub image: String,
    /// Leave it out to let an autoscaler decide.
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// The port of a Service.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// The keys of a ConfigMap, which the pods get as their environment.
    pub config: Option<BTreeMap<String, String>>,
    /// How many bare pods run beside the Deployment.
    #[serde(default)]
    pub workers: u16,
    /// A Secret of yours, which the pods get as their environment. A change of the Secret restarts the pods.
    #[schemars(length(min = 1))]
    pub secret: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AppStatus {
    pub observed_generation: Option<i64>,
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

/// Everything that `app` should own. `secret_version` is the resource version of its Secret.
pub fn children(app: &App, secret_version: Option<String>) -> Result<ChildSet> {
    let yielded = app.spec.replicas.is_none().then_some("/spec/replicas");
    Ok(ChildSet::new()
        .with_all(config_map(app)?)
        .with(Child::from(deployment(app, secret_version)?).yield_fields(yielded))
        .with_all(service(app)?)
        .replicas(worker(app)?, app.spec.workers.into()))
}

pub fn deployment(app: &App, secret_version: Option<String>) -> Result<Deployment> {
    let name = app.name_any();
    let config = app.spec.config.iter();
    let config = config.map(|_| json!({"configMapRef": {"name": name}}));
    let secret = app.spec.secret.iter();
    let secret = secret.map(|name| json!({"secretRef": {"name": name}}));
    let env_from: Vec<Value> = config.chain(secret).collect();
    // A digest of the Secret would do too, but would give a weak password away.
    let annotations = secret_version.map(|it| json!({"steady.example.com/secret-version": it}));
    build(json!({
        "metadata": {"name": name},
        "spec": {
            "replicas": app.spec.replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": {
                "metadata": {"labels": {"app": name}, "annotations": annotations},
                "spec": {"containers": [{"name": "app", "image": app.spec.image, "envFrom": env_from}]},
            },
        },
    }))
}

pub fn service(app: &App) -> Result<Option<Service>> {
    let name = app.name_any();
    build(json!(app.spec.port.map(|port| json!({
        "metadata": {"name": name},
        "spec": {"selector": {"app": name}, "ports": [{"name": "app", "port": port}]},
    }))))
}

pub fn config_map(app: &App) -> Result<Option<ConfigMap>> {
    let name = app.name_any();
    let config = app.spec.config.as_ref();
    build(json!(config.map(
        |data| json!({"metadata": {"name": name}, "data": data})
    )))
}

pub fn worker(app: &App) -> Result<Pod> {
    build(json!({
        "metadata": {"generateName": format!("{}-worker-", app.name_any())},
        "spec": {"containers": [{"name": "worker", "image": app.spec.image}]},
    }))
}

fn build<K: DeserializeOwned>(json: Value) -> Result<K> {
    serde_json::from_value(json)
        .map_err(|error| Error::new(ErrorKind::Invalid, "cannot build a child").with_source(error))
}
