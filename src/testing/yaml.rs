//! Applies and deletes the objects in some YAML, as kubectl does.

use std::collections::HashMap;

use kube_client::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    discovery::{Scope, pinned_kind},
};
use parking_lot::Mutex;
use serde_json::Value;

use super::{failed_to, items, wait_for};
use crate::{Error, Result};

/// One object of a YAML text, and the API that serves it.
pub(super) struct Document {
    pub api: Api<DynamicObject>,
    pub name: String,
    pub object: Value,
}

/// What the server has said about each kind, so that it is asked only once.
#[derive(Default)]
pub(super) struct Kinds(Mutex<HashMap<GroupVersionKind, (ApiResource, Scope)>>);

/// Applies the objects in order, so that a later one may be of a kind that an earlier one defines.
pub(super) async fn apply(client: &Client, yaml: &str) -> Result<()> {
    let kinds = Kinds::default();
    for object in parse(yaml)? {
        kinds.resolve(client, object).await?.apply().await?;
    }
    Ok(())
}

/// The objects in a text. A `List`, as `kubectl get` prints, stands for its items.
pub(super) fn parse(yaml: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::invalid("invalid YAML").with_source(error))?;
    let mut objects = Vec::new();
    for document in documents {
        if document["kind"] == "List" {
            objects.extend_from_slice(items(&document["items"]));
        } else if !document.is_null() {
            objects.push(document);
        }
    }
    Ok(objects)
}

impl Kinds {
    /// Asks the server about the object's kind. An object that names no namespace is in the
    /// client's default one.
    pub(super) async fn resolve(&self, client: &Client, object: Value) -> Result<Document> {
        let api_version = text(&object["apiVersion"]);
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let kind = GroupVersionKind::gvk(group, version, text(&object["kind"]));
        let (resource, scope) = self.discover(client, kind).await?;
        let api = if scope == Scope::Cluster {
            Api::all_with(client.clone(), &resource)
        } else {
            let namespace = object["metadata"]["namespace"].as_str();
            let namespace = namespace.unwrap_or(client.default_namespace());
            Api::namespaced_with(client.clone(), namespace, &resource)
        };
        Ok(Document {
            api,
            name: text(&object["metadata"]["name"]).to_owned(),
            object,
        })
    }

    async fn discover(
        &self,
        client: &Client,
        kind: GroupVersionKind,
    ) -> Result<(ApiResource, Scope)> {
        if let Some(known) = self.0.lock().get(&kind) {
            return Ok(known.clone());
        }
        let what = format!("find the kind {:?} in {:?}", kind.kind, kind.api_version());
        let (resource, capabilities) =
            pinned_kind(client, &kind).await.map_err(failed_to(&what))?;
        let found = (resource, capabilities.scope);
        self.0.lock().insert(kind, found.clone());
        Ok(found)
    }
}

impl Document {
    /// Creates or updates the object. For a CRD, it also waits until the new kind is served.
    pub(super) async fn apply(&self) -> Result<()> {
        let params = PatchParams::apply("kube-steady-testing").force();
        self.api
            .patch(&self.name, &params, &Patch::Apply(&self.object))
            .await
            .map_err(failed_to(&format!("apply {:?}", self.name)))?;
        if self.object["kind"] == "CustomResourceDefinition" {
            self.wait_until_served().await?;
        }
        Ok(())
    }

    async fn wait_until_served(&self) -> Result<()> {
        let client = self.api.clone().into_client();
        let spec = &self.object["spec"];
        let Some(versions) = spec["versions"].as_array() else {
            return Ok(());
        };
        for version in versions.iter().filter(|it| it["served"] == true) {
            let kind = GroupVersionKind::gvk(
                text(&spec["group"]),
                text(&version["name"]),
                text(&spec["names"]["kind"]),
            );
            let discover = || async { Ok(pinned_kind(&client, &kind).await.ok()) };
            wait_for("a CRD to be served", discover).await?;
        }
        Ok(())
    }
}

/// The string in a JSON value, or an empty one.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
