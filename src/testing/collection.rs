//! The objects of one resource in one namespace, as plain JSON.

use std::collections::BTreeMap;

use http::header::ACCEPT;
use kube_client::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject},
};
use serde::Deserialize;
use serde_json::Value;

use super::{failed_to, object};
use crate::{Error, ErrorKind, Result, internal::text::decode_failure};

/// What a list or a watch is of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Collection {
    pub group: String,
    pub version: String,
    pub resource: String,
    /// `None` for a cluster-scoped resource, or for every namespace.
    pub namespace: Option<String>,
}

/// The resource version of each object in a list, by UID.
pub(super) type VersionsByUid = BTreeMap<String, String>;

#[derive(Deserialize)]
pub(super) struct List {
    pub metadata: Value,
    /// The server sends `null` for an empty list of metadata.
    items: Option<Vec<Value>>,
}

impl List {
    pub(super) fn versions(&self) -> VersionsByUid {
        let entry = |it| (object::uid(it).to_owned(), object::version(it).to_owned());
        self.items().iter().map(entry).collect()
    }

    pub(super) fn into_items(self) -> Vec<Value> {
        self.items.unwrap_or_default()
    }

    pub(super) fn items(&self) -> &[Value] {
        self.items.as_deref().unwrap_or_default()
    }
}

impl Collection {
    /// A resource of the core group, such as `pods`, in one namespace.
    pub(super) fn core(resource: &str, namespace: &str) -> Self {
        Self {
            group: String::new(),
            version: "v1".to_owned(),
            resource: resource.to_owned(),
            namespace: Some(namespace.to_owned()),
        }
    }

    pub(super) fn is_core(&self, resource: &str) -> bool {
        self.group.is_empty() && self.resource == resource
    }

    /// Whether a CRD defines it. The group of a CRD has a dot, and Kubernetes keeps `k8s.io` to itself.
    pub(super) fn is_custom(&self) -> bool {
        self.group.contains('.') && !self.group.ends_with(".k8s.io")
    }

    pub(super) fn holds_events(&self) -> bool {
        self.resource == "events" && matches!(&*self.group, "" | "events.k8s.io")
    }

    pub(super) fn holds_leases(&self) -> bool {
        self.resource == "leases" && self.group == "coordination.k8s.io"
    }

    pub(super) fn api(&self, client: &Client) -> Api<DynamicObject> {
        let resource = ApiResource {
            group: self.group.clone(),
            version: self.version.clone(),
            api_version: match &*self.group {
                "" => self.version.clone(),
                group => format!("{group}/{}", self.version),
            },
            // A URL needs only the plural.
            kind: String::new(),
            plural: self.resource.clone(),
        };
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        }
    }

    /// Lists whole objects, with a consistent read.
    pub(super) async fn list(&self, client: &Client) -> Result<List> {
        self.fetch(client, "", "application/json").await
    }

    /// Lists whole objects from the server's cache, which costs no round trip to etcd.
    pub(super) async fn list_not_older_than(&self, client: &Client, version: u64) -> Result<List> {
        let query = format!("resourceVersionMatch=NotOlderThan&resourceVersion={version}");
        self.fetch(client, &query, "application/json").await
    }

    /// Lists only metadata. `query` is encoded already.
    pub(super) async fn list_metadata(&self, client: &Client, query: &str) -> Result<List> {
        let accept = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        self.fetch(client, query, accept).await
    }

    /// `Api::list` is not used because it logs a body that does not decode, which may be a Secret.
    async fn fetch(&self, client: &Client, query: &str, accept: &str) -> Result<List> {
        let what = format!("list {}", self.resource);
        let request = http::Request::get(format!("{}?{query}", self.api(client).resource_url()))
            .header(ACCEPT, accept)
            .body(Vec::new())
            .map_err(failed_to(&what))?;
        let text = match client.request_text(request).await {
            Err(kube_client::Error::Api(status)) if status.code == 403 => {
                return Err(Error::new(
                    ErrorKind::Forbidden,
                    format!("cannot {what}: {}", status.message),
                ));
            }
            answer => answer.map_err(failed_to(&what))?,
        };
        serde_json::from_str(&text)
            .map_err(|error| Error::invalid(format!("cannot {what}: {}", decode_failure(&error))))
    }
}

/// `None` if the list was forbidden. In a `Scenario`, the explorer has only the operator's permissions.
pub(super) fn if_permitted(list: Result<List>) -> Result<Option<List>> {
    match list {
        Err(error) if error.kind() == ErrorKind::Forbidden => Ok(None),
        other => other.map(Some),
    }
}

/// Deletes an object. It is no error if it is gone, or no longer meets a precondition.
#[allow(clippy::disallowed_methods, reason = "the explorer plays a user")]
pub(super) async fn delete(
    api: &Api<DynamicObject>,
    name: &str,
    params: DeleteParams,
) -> Result<()> {
    match api.delete(name, &params).await {
        Ok(_) => Ok(()),
        Err(kube_client::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        Err(error) => Err(failed_to(&format!("delete {name:?}"))(error)),
    }
}
