//! Conditional writes, status and finalizers.

mod answers;
mod apply;
mod conditional;
mod deletes;
mod live_lists;

use kube::{CustomResource, runtime::reflector::ObjectRef};
use kube_steady::{
    cache::Object,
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
fn conflict<T>(outcome: kube_steady::Result<Outcome<T>>) -> kube_steady::Error {
    match outcome {
        Ok(Outcome::Conflict(error)) => error,
        other => panic!("no conflict: {other:?}"),
    }
}

fn label<K: kube::ResourceExt>(value: &str) -> impl FnOnce(&mut K) {
    move |object| drop(object.labels_mut().insert("mark".into(), value.into()))
}
