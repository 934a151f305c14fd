//! Conditional writes, status and finalizers.

mod answers;
mod apply;
mod conditional;
mod deletes;
mod finalizers;
mod live_lists;
mod operator;
mod status;
mod status_edits;
mod status_faults;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, runtime::reflector::ObjectRef};
use kube_steady::{
    Error, ErrorKind, ReadinessGate,
    cache::Object,
    gate::Readiness,
    testing::Faults,
    write::{Observed, Outcome, Writer},
};
use serde::{Deserialize, Serialize};
use support::{Cluster, cluster::crd};
use tokio::sync::OnceCell;

const GROUP: &str = "write.example.test";

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize)]
#[kube(
    group = "write.example.test",
    version = "v1",
    kind = "App",
    namespaced,
    status = "AppStatus",
    schema = "disabled"
)]
pub struct AppSpec {
    #[serde(default)]
    size: u8,
    #[serde(default)]
    parts: Vec<Part>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Part {
    name: String,
    size: u8,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AppStatus {
    observed_generation: Option<i64>,
    #[serde(default)]
    conditions: Vec<Condition>,
    url: Option<String>,
}

/// A gate that never opens.
struct Closed;

impl ReadinessGate for Closed {
    fn readiness(&self) -> Readiness {
        Readiness::failed(Error::new(ErrorKind::Halted, "closed"))
    }
}

/// The requests since the last call, each as its verb and resource.
fn sent(faults: &Faults) -> Vec<String> {
    let requests = faults.requests();
    faults.clear();
    let requests = requests.iter();
    requests
        .map(|it| format!("{} {}", it.verb(), it.resource()))
        .collect()
}

const NOTHING: [&str; 0] = [];

/// A fresh namespace on a server that serves `App`.
async fn cluster() -> Cluster<'static> {
    static INSTALLED: OnceCell<()> = OnceCell::const_new();
    let cluster = Cluster::shared().await;
    let install = async || cluster.plane.apply(&crd(GROUP, "v1", "App")).await.unwrap();
    INSTALLED.get_or_init(install).await;
    cluster
}

async fn observe<K: Object + Serialize>(
    writer: &Writer<K>,
    reference: &ObjectRef<K>,
) -> Observed<K> {
    writer.observe(reference).await.unwrap().unwrap()
}

#[track_caller]
fn done<T>(outcome: kube_steady::Result<Outcome<T>>) -> T {
    match outcome {
        Ok(Outcome::Done(value)) => value,
        other => panic!("not done: {other:?}"),
    }
}

#[track_caller]
fn conflict<T>(outcome: kube_steady::Result<Outcome<T>>) -> Error {
    match outcome {
        Ok(Outcome::Conflict(error)) => error,
        other => panic!("no conflict: {other:?}"),
    }
}

fn label<K: kube::ResourceExt>(value: &str) -> impl FnOnce(&mut K) {
    move |object| drop(object.labels_mut().insert("mark".into(), value.into()))
}
