//! The stand-in's requests. Objects are JSON, since their Rust types vary with the Kubernetes
//! version.

use std::{pin::pin, time::Duration};

use futures::TryStreamExt;
use kube_client::{
    Api, Client, Error, Resource, Result,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, Preconditions, WatchEvent},
};
use serde_json::{Value, json};

pub(super) use crate::testing::object::{is_being_deleted, name, namespace};
use crate::testing::yaml::text;

/// How long the stand-in waits before it tries again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A built-in kind.
pub(super) trait BuiltInKind: Resource<DynamicType = ()> {}
impl<K: Resource<DynamicType = ()>> BuiltInKind for K {}

/// An empty `namespace` stands for the whole cluster.
pub(super) fn of<K: BuiltInKind>(client: &Client, namespace: &str) -> Api<DynamicObject> {
    of_resource(client, namespace, &ApiResource::erase::<K>(&()))
}

pub(super) fn of_resource(
    client: &Client,
    namespace: &str,
    resource: &ApiResource,
) -> Api<DynamicObject> {
    if namespace.is_empty() {
        Api::all_with(client.clone(), resource)
    } else {
        Api::namespaced_with(client.clone(), namespace, resource)
    }
}

pub(super) async fn get(api: &Api<DynamicObject>, name: &str) -> Result<Option<Value>> {
    match api.get(name).await {
        Ok(object) => Ok(Some(json!(object))),
        Err(Error::Api(status)) if status.is_not_found() => Ok(None),
        Err(error) => Err(error),
    }
}

/// Creates a cluster-scoped object.
pub(super) async fn create<K: BuiltInKind>(client: &Client, mut object: Value) -> Result<()> {
    object["apiVersion"] = K::api_version(&()).into();
    object["kind"] = K::kind(&()).into();
    let object = serde_json::from_value(object).map_err(Error::SerdeError)?;
    let api = of::<K>(client, "");
    api.create(&Default::default(), &object).await.map(drop)
}

/// Merges `status` into the object's status, unless the object has changed since it was read.
pub(super) async fn set_status<K: BuiltInKind>(
    client: &Client,
    object: &Value,
    status: Value,
) -> Result<()> {
    let version = &object["metadata"]["resourceVersion"];
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
    of::<K>(client, namespace(object))
        .patch_status(name(object), &Default::default(), &patch)
        .await
        .map(drop)
}

/// Deletes the object with no grace period, unless it has changed since it was read.
#[allow(clippy::disallowed_methods, reason = "the stand-in plays a kubelet")]
pub(super) async fn delete<K: BuiltInKind>(client: &Client, object: &Value) -> Result<()> {
    let unchanged = Preconditions {
        resource_version: Some(text(&object["metadata"]["resourceVersion"]).to_owned()),
        uid: None,
    };
    let params = DeleteParams::default()
        .grace_period(0)
        .preconditions(unchanged);
    let api = of::<K>(client, namespace(object));
    api.delete(name(object), &params).await.map(drop)
}

pub(super) enum WatchChange {
    /// This kind was listed anew. Every object that still exists follows as `Stored`.
    Listed(String),
    Stored(Value),
    Deleted(Value),
}

/// Reports every object of a kind, and then every change, for ever.
pub(super) async fn watch<K: BuiltInKind>(client: &Client, mut report: impl FnMut(WatchChange)) {
    loop {
        if let Err(error) = list_and_watch::<K>(client, &mut report).await {
            tracing::debug!(%error, kind = %K::kind(&()), "a watch of the test nodes failed");
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

async fn list_and_watch<K: BuiltInKind>(
    client: &Client,
    report: &mut impl FnMut(WatchChange),
) -> Result<()> {
    let api = of::<K>(client, "");
    // The items of a list do not name their kind.
    let with_kind = |object: DynamicObject| {
        let mut object = json!(object);
        object["kind"] = K::kind(&()).into();
        object
    };
    let list = api.list(&Default::default()).await?;
    report(WatchChange::Listed(K::kind(&()).into_owned()));
    for object in list.items {
        report(WatchChange::Stored(with_kind(object)));
    }
    let version = list.metadata.resource_version.unwrap_or_default();
    let mut events = pin!(api.watch(&Default::default(), &version).await?);
    while let Some(event) = events.try_next().await? {
        match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                report(WatchChange::Stored(with_kind(object)));
            }
            WatchEvent::Deleted(object) => report(WatchChange::Deleted(with_kind(object))),
            WatchEvent::Bookmark(_) => {}
            WatchEvent::Error(status) => return Err(Error::Api(status)),
        }
    }
    Ok(())
}
