//! An object that came straight from the API server.

use std::{fmt, ops::Deref};

use kube_client::Resource;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    ErrorKind, Result,
    internal::{client::Endpoint, text::decode_failure},
};

/// An object as a live read or a write's own answer showed it. It derefs to the object.
///
/// A write consumes an `Observed`, and is conditional on its UID and resource version. An `Observed` cannot be made
/// from a cached object, cloned, or used twice:
///
/// ```compile_fail,E0382
/// # use k8s_openapi::api::core::v1::Pod;
/// # use kube_steady::write::{Observed, Writer};
/// # async fn run(pods: Writer<Pod>, pod: Observed<Pod>) {
/// let first = pods.update(pod, |_| {}).await;
/// let second = pods.delete(pod).await;
/// # }
/// ```
pub struct Observed<K> {
    pub(super) object: K,
    /// The same object, with the fields that `K` does not know.
    pub(super) json: Value,
    /// Whether the object is the predicted result of a dry run, and was never stored.
    pub(super) is_planned: bool,
}

impl<K> Observed<K> {
    /// Returns the plain object, which can no longer be passed to a conditional write.
    pub fn into_inner(self) -> K {
        self.object
    }
}

impl<K: DeserializeOwned> Observed<K> {
    pub(super) fn decode(endpoint: &Endpoint, json: Value) -> Result<Self> {
        let object = K::deserialize(&json).map_err(|error| {
            let meta = &json["metadata"];
            let call = endpoint.call("get", meta["namespace"].as_str(), meta["name"].as_str());
            let why = format!("it does not decode: {}", decode_failure(&error));
            call.error(ErrorKind::Invalid, &why)
        })?;
        Ok(Self {
            object,
            json,
            is_planned: false,
        })
    }
}

impl<K> Deref for Observed<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.object
    }
}

/// Leaves out the content, which may be secret.
impl<K: Resource> fmt::Debug for Observed<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meta = self.object.meta();
        f.debug_struct("Observed")
            .field("namespace", &meta.namespace)
            .field("name", &meta.name)
            .field("uid", &meta.uid)
            .field("resource_version", &meta.resource_version)
            .finish_non_exhaustive()
    }
}
