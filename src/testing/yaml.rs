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
use crate::{Error, Result, internal::redact};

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

/// The objects in a text. A list, as `kubectl get` prints, stands for its items.
pub(super) fn parse(yaml: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        // kubectl reads `0644` as octal.
        legacy_octal_numbers: true,
        // The lines around an error may hold the values of a Secret.
        with_snippet: false,
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(yaml.trim_start_matches('\u{feff}'), options)
            .map_err(|error| Error::invalid("invalid YAML").with_source(error))?;
    let mut objects = Vec::new();
    for document in documents {
        if text(&document["kind"]).ends_with("List") && document["items"].is_array() {
            objects.extend_from_slice(items(&document["items"]));
        } else if !document.is_null() {
            objects.push(document);
        }
    }
    for object in &mut objects {
        if text(&object["apiVersion"]).is_empty() || text(&object["kind"]).is_empty() {
            return Err(Error::invalid("a document has no apiVersion or no kind"));
        }
        // An object that was saved from another cluster has these fields, and this server would reject them.
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata
                .retain(|name, _| !matches!(&**name, "uid" | "resourceVersion" | "managedFields"));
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
        let name = format!("the kind {:?} of {:?}", kind.kind, kind.api_version());
        let not_served = || {
            Error::invalid(format!(
                "the server does not serve {name}; is its CRD applied?"
            ))
        };
        let (resource, capabilities) =
            pinned_kind(client, &kind)
                .await
                .map_err(|error| match error {
                    kube_client::Error::Discovery(_) => not_served(),
                    kube_client::Error::Api(status) if status.code == 404 => not_served(),
                    error => failed_to(&format!("find {name}"))(error),
                })?;
        let found = (resource, capabilities.scope);
        self.0.lock().insert(kind, found.clone());
        Ok(found)
    }
}

impl Document {
    /// Creates or updates the object. For a CRD, it also waits until the new kind is served.
    pub(super) async fn apply(&self) -> Result<()> {
        let params = PatchParams::apply("kube-steady-testing").force();
        let what = format!("apply {:?}", self.name);
        match self
            .api
            .patch(&self.name, &params, &Patch::Apply(&self.object))
            .await
        {
            Ok(_) => {}
            Err(kube_client::Error::Api(mut status)) => {
                redact::status(&mut status, self.object["kind"] == "Secret");
                return Err(Error::invalid(format!("cannot {what}: {}", status.message)));
            }
            Err(error) => return Err(failed_to(&what)(error)),
        }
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
