//! Writes. Each is conditional: a create on the name being free, the others on a resource version.

use bytes::Bytes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube_client::{
    Resource,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Call, Outgoing, ResourceClient,
    answer::{decode, decode_named},
};
use crate::{
    Error, Result,
    gate::Permit,
    internal::{deadline, names},
};

impl ResourceClient {
    pub(crate) async fn create<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
        permit: Permit,
    ) -> Result<K> {
        let call = self.call_on("create", object.meta());
        self.post(&call, object, false, permit).await
    }

    /// Asks whether `object` could be created, and stores nothing.
    pub(crate) async fn try_create<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
        permit: Permit,
    ) -> Result<K> {
        let call = self.call_on("create", object.meta());
        self.post(&call, object, true, permit).await
    }

    /// Replaces `object` if it still has the resource version that it carries.
    pub(crate) async fn replace<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
        permit: Permit,
    ) -> Result<K> {
        let call = self.call_on("update", object.meta());
        observed(object.meta())?;
        let body = self.typed(object)?.to_string().into_bytes();
        let requests = self.endpoint.requests(call.namespace)?;
        let request = requests.replace(name_of(&call)?, &PostParams::default(), body);
        let answer = self
            .write(&call, Outgoing::new(&call, request)?, permit)
            .await?;
        decode_named(&call, &answer)
    }

    /// Deletes the object if it is still the one observed, unchanged. One that is gone is no error.
    pub(crate) async fn delete(&self, meta: &ObjectMeta, permit: Permit) -> Result<()> {
        let call = self.call_on("delete", meta);
        let (uid, version) = observed(meta)?;
        let params = DeleteParams::default().preconditions(Preconditions {
            uid: Some(uid.to_owned()),
            resource_version: Some(version.to_owned()),
        });
        let request = self
            .endpoint
            .requests(call.namespace)?
            .delete(name_of(&call)?, &params);
        match self
            .write(&call, Outgoing::new(&call, request)?, permit)
            .await
        {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    /// Posts a review: a question in the form of a create, which stores nothing.
    pub(crate) async fn review<T: DeserializeOwned>(&self, review: &Value) -> Result<T> {
        let call = self.endpoint.call("create", None, None);
        self.post(&call, review, false, Permit::unconditional())
            .await
    }

    async fn post<T: DeserializeOwned>(
        &self,
        call: &Call<'_>,
        object: &impl Serialize,
        dry_run: bool,
        permit: Permit,
    ) -> Result<T> {
        let params = PostParams {
            dry_run,
            field_manager: None,
        };
        let body = self.typed(object)?.to_string().into_bytes();
        let request = self
            .endpoint
            .requests(call.namespace)?
            .create(&params, body);
        let answer = self
            .write(call, Outgoing::new(call, request)?, permit)
            .await?;
        decode(call, &answer)
    }

    async fn write(&self, call: &Call<'_>, request: Outgoing, permit: Permit) -> Result<Bytes> {
        // The server too should give up when we do, rather than write for a leader that is no more.
        let lease_left = permit.until().map_or(self.timeout, deadline::left);
        let millis = lease_left.min(self.timeout).as_millis().clamp(1, 60_000);
        let request = request.with_server_timeout(call, millis)?;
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

fn name_of<'a>(call: &Call<'a>) -> Result<&'a str> {
    let name = call.name.unwrap_or_default();
    names::segment(name)?;
    Ok(name)
}

/// Without both, the server would take the write as unconditional.
fn observed(meta: &ObjectMeta) -> Result<(&str, &str)> {
    let both = meta.uid.as_deref().zip(meta.resource_version.as_deref());
    both.filter(|(uid, version)| !uid.is_empty() && !version.is_empty())
        .ok_or_else(|| {
            Error::invalid("will not write an object whose uid and resourceVersion are unknown")
        })
}
