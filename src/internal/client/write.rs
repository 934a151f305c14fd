//! Writes. Each is conditional: a create on the name being free, the others on a resource version.

use bytes::Bytes;
use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube_client::Resource;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Outgoing, ResourceClient, decode, decode_named,
    endpoint::{JSON, with_params},
};
use crate::{
    Error, Result,
    error::Signal,
    gate::Permit,
    internal::{client::Call, deadline},
};

impl ResourceClient {
    pub(crate) async fn create<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
        permit: Permit,
    ) -> Result<K> {
        self.post(object, "", permit).await
    }

    /// Asks whether `object` could be created, and stores nothing.
    pub(crate) async fn try_create<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
        permit: Permit,
    ) -> Result<K> {
        self.post(object, "All", permit).await
    }

    /// Replaces `object` if it still has the resource version that it carries.
    pub(crate) async fn replace<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
        permit: Permit,
    ) -> Result<K> {
        let call = self.call_on("update", object.meta());
        observed(object.meta())?;
        let path = self
            .endpoint
            .object_path(call.namespace, call.name.unwrap_or_default())?;
        decode_named(
            &call,
            &self
                .write(&call, Method::PUT, path, self.typed(object)?, permit)
                .await?,
        )
    }

    /// Deletes the object if it is still the one observed, unchanged. One that is gone is no error.
    pub(crate) async fn delete(&self, meta: &ObjectMeta, permit: Permit) -> Result<()> {
        let call = self.call_on("delete", meta);
        let (uid, version) = observed(meta)?;
        let path = self
            .endpoint
            .object_path(call.namespace, call.name.unwrap_or_default())?;
        let options = json!({"preconditions": {"uid": uid, "resourceVersion": version}});
        match self
            .write(&call, Method::DELETE, path, options, permit)
            .await
        {
            Err(error) if error.signal() != Some(Signal::Absent) => Err(error),
            _ => Ok(()),
        }
    }

    /// Posts a review: a question in the form of a create, which stores nothing.
    pub(crate) async fn review<T: DeserializeOwned>(&self, review: &Value) -> Result<T> {
        let call = self.endpoint.call("create", None, None);
        let path = self.endpoint.collection_path(None)?;
        decode(
            &call,
            &self
                .write(
                    &call,
                    Method::POST,
                    path,
                    self.typed(review)?,
                    Permit::unconditional(),
                )
                .await?,
        )
    }

    async fn post<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
        dry_run: &str,
        permit: Permit,
    ) -> Result<K> {
        let call = self.call_on("create", object.meta());
        let path = with_params(
            self.endpoint.collection_path(call.namespace)?,
            &[("dryRun", dry_run)],
        );
        decode(
            &call,
            &self
                .write(&call, Method::POST, path, self.typed(object)?, permit)
                .await?,
        )
    }

    async fn write(
        &self,
        call: &Call<'_>,
        method: Method,
        path: String,
        body: Value,
        permit: Permit,
    ) -> Result<Bytes> {
        // The server too should give up when we do, rather than write for a leader that is no more.
        let left = permit.until().map_or(self.timeout, |until| {
            deadline::left(until).min(self.timeout)
        });
        let path = with_params(
            path,
            &[(
                "timeout",
                &*format!("{}ms", left.as_millis().clamp(1, 60_000)),
            )],
        );
        let request = Outgoing {
            method,
            path,
            accept: JSON,
            body: body.to_string().into(),
            own_backoff: false,
        };
        permit.run(self.exchange(call, &request)).await
    }

    fn call_on<'a>(&'a self, verb: &'a str, meta: &'a ObjectMeta) -> Call<'a> {
        self.endpoint
            .call(verb, meta.namespace.as_deref(), meta.name.as_deref())
    }

    /// A `DynamicObject` that came from a list does not know its type.
    fn typed(&self, object: &impl Serialize) -> Result<Value> {
        let Ok(Value::Object(mut fields)) = serde_json::to_value(object) else {
            return Err(Error::invalid(format!(
                "a {} does not serialize as a JSON object",
                self.endpoint.kind
            )));
        };
        fields.insert("apiVersion".into(), self.endpoint.api_version().into());
        fields.insert("kind".into(), self.endpoint.kind.clone().into());
        Ok(fields.into())
    }
}

/// Without both, the server would take the write as unconditional.
fn observed(meta: &ObjectMeta) -> Result<(&str, &str)> {
    let both = meta.uid.as_deref().zip(meta.resource_version.as_deref());
    both.filter(|(uid, version)| !uid.is_empty() && !version.is_empty())
        .ok_or_else(|| {
            Error::invalid("will not write an object whose uid and resourceVersion are unknown")
        })
}
