//! The parent that every row's operator looks after, and the children that it may have. Each run
//! has one parent, in a namespace of its own, so the children's names are fixed.

use kube::CustomResource;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use support::cluster::pod_spec;

pub const GROUP: &str = "scorecard.example.com";

/// The parent's name, which its children also have as the label `database`.
pub const NAME: &str = "db";

/// Each row uses one of these fields.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize)]
#[kube(group = "scorecard.example.com", version = "v1", kind = "Database")]
#[kube(namespaced, schema = "disabled", status = "DatabaseStatus")]
#[serde(default, rename_all = "camelCase")]
pub struct DatabaseSpec {
    pub replicas: i32,
    pub size: String,
    pub proxy: bool,
    pub max_unavailable: i32,
    pub config: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DatabaseStatus {
    pub phase: String,
}

pub fn database(spec: Value) -> Value {
    object(
        &format!("{GROUP}/v1"),
        "Database",
        NAME,
        json!({"spec": spec}),
    )
}

pub fn pod(ordinal: i32) -> Value {
    let spec = pod_spec(json!({}));
    object(
        "v1",
        "Pod",
        &format!("node-{ordinal}"),
        json!({"spec": spec}),
    )
}

pub fn claim(ordinal: i32) -> Value {
    let fields = json!({"spec": claim_spec("1Gi")});
    object(
        "v1",
        "PersistentVolumeClaim",
        &format!("data-{ordinal}"),
        fields,
    )
}

pub fn stateful_set(name: &str, replicas: i32, size: &str) -> Value {
    let labels = json!({"set": name});
    let spec = json!({
        "replicas": replicas,
        "serviceName": name,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod_spec(json!({}))},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim_spec(size)}],
    });
    object("apps/v1", "StatefulSet", name, json!({"spec": spec}))
}

pub fn disruption_budget(max_unavailable: i32) -> Value {
    let fields = json!({"spec": {"maxUnavailable": max_unavailable}});
    object("policy/v1", "PodDisruptionBudget", NAME, fields)
}

pub fn secret(name: &str) -> Value {
    object("v1", "Secret", name, json!({"data": {"key": "a2V5"}}))
}

pub fn config_map(config: &str) -> Value {
    object("v1", "ConfigMap", NAME, json!({"data": {"config": config}}))
}

fn claim_spec(size: &str) -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}})
}

fn object(api_version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
    fields["apiVersion"] = api_version.into();
    fields["kind"] = kind.into();
    fields["metadata"] = json!({"name": name, "labels": {"database": NAME}});
    fields
}
