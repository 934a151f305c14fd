//! The requests that write. The caller that builds a body puts the preconditions into it.

use bytes::Bytes;
use http::{Request, header};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube_client::{
    Resource,
    api::{DeleteParams, Patch, PatchParams, PostParams},
    core::request,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Call, Outgoing, ResourceClient,
    answer::{decode, decode_named, nonsense},
};
use crate::{
    Error, Result,
    context::Retry,
    internal::{
        json::{cursor::Meta, escape_for_yaml, escape_like_go},
        names,
    },
};

/// What a write does, and its body.
#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    Create(&'a Value),
    Replace(&'a Value),
    MergePatch(&'a Value),
    JsonPatch(&'a Value),
    /// A server-side apply, forced.
    Apply(&'a Value),
    Delete(&'a DeleteParams),
}

impl Operation<'_> {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::Replace(_) => "update",
            Self::MergePatch(_) | Self::JsonPatch(_) | Self::Apply(_) => "patch",
            Self::Delete(_) => "delete",
        }
    }
}

/// One write.
#[derive(Clone, Copy)]
pub(crate) struct Write<'a> {
    pub operation: Operation<'a>,
    pub namespace: Option<&'a str>,
    /// Only a create may have no name.
    pub name: Option<&'a str>,
    /// Only a patch may have a subresource.
    pub subresource: Option<&'a str>,
    pub field_manager: Option<&'a str>,
    /// Whether the server is only asked what it would do.
    pub server_dry_run: bool,
}

impl<'a> Write<'a> {
    pub(crate) fn new(
        operation: Operation<'a>,
        namespace: Option<&'a str>,
        name: Option<&'a str>,
    ) -> Self {
        Self {
            operation,
            namespace,
            name,
            subresource: None,
            field_manager: None,
            server_dry_run: false,
        }
    }

    fn build(&self, requests: &request::Request) -> Result<Request<Vec<u8>>, request::Error> {
        let name = self.name.unwrap_or_default();
        let post = PostParams {
            dry_run: self.server_dry_run,
            field_manager: self.field_manager.map(str::to_owned),
        };
        match self.operation {
            Operation::Create(body) => requests.create(&post, body.to_string().into()),
            Operation::Replace(body) => requests.replace(name, &post, body.to_string().into()),
            Operation::MergePatch(body) => {
                self.build_patch(requests, &Patch::Merge(()), body.to_string())
            }
            Operation::Apply(body) => self.build_patch(
                requests,
                &Patch::Apply(()),
                escape_for_yaml(body.to_string()),
            ),
            Operation::JsonPatch(body) => {
                // kube's own JSON patch would choose the spelling of our strings.
                let body = escape_like_go(body.to_string());
                let mut request = self.build_patch(requests, &Patch::Merge(()), body)?;
                let json_patch = header::HeaderValue::from_static("application/json-patch+json");
                request
                    .headers_mut()
                    .insert(header::CONTENT_TYPE, json_patch);
                Ok(request)
            }
            Operation::Delete(params) => requests.delete(name, params),
        }
    }

    fn build_patch(
        &self,
        requests: &request::Request,
        kind: &Patch<()>,
        body: String,
    ) -> Result<Request<Vec<u8>>, request::Error> {
        let name = self.name.unwrap_or_default();
        let params = PatchParams {
            dry_run: self.server_dry_run,
            force: matches!(kind, Patch::Apply(())),
            field_manager: self.field_manager.map(str::to_owned),
            field_validation: None,
        };
        let request = match self.subresource {
            Some(subresource) => requests.patch_subresource(subresource, name, &params, kind),
            None => requests.patch(name, &params, kind),
        };
        Ok(request?.map(|_| body.into_bytes()))
    }
}

impl ResourceClient {
    /// Sends a write, and returns the body of the response. The write is never repeated unless the server has said
    /// that it did nothing. A second attempt could create a second object, or conflict with the first attempt.
    pub(crate) async fn write_once(&self, write: Write<'_>) -> Result<Bytes> {
        self.write(write, Retry::Throttled).await
    }

    /// The object in the answer to `write`.
    pub(crate) fn stored_by(&self, write: Write<'_>, answer: &[u8]) -> Result<Value> {
        let call = self.call_for(write);
        if write.name.is_some() {
            return decode_named(&call, answer);
        }
        let meta = Meta::parse(answer).map_err(|why| nonsense(&call, &why))?;
        if meta.name.is_empty() {
            return Err(nonsense(&call, "it has no name"));
        }
        decode(&call, answer)
    }

    /// This method and `replace` are only for the Lease, which cannot wait for the gates because they depend on it.
    /// All other writes go through `write/step.rs`.
    pub(crate) async fn create<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
    ) -> Result<K> {
        let body = self.typed(object)?;
        let write = write_to(object.meta(), Operation::Create(&body));
        let answer = self.write(write, Retry::Client).await?;
        decode(&self.call_for(write), &answer)
    }

    /// Replaces `object` if it still has the resource version that it carries.
    pub(crate) async fn replace<K: Resource + Serialize + DeserializeOwned>(
        &self,
        object: &K,
    ) -> Result<K> {
        uid_and_version(object.meta())?;
        let body = self.typed(object)?;
        let write = write_to(object.meta(), Operation::Replace(&body));
        let answer = self.write(write, Retry::Client).await?;
        decode_named(&self.call_for(write), &answer)
    }

    /// Posts a review: a question in the form of a create, which stores nothing.
    pub(crate) async fn review<T: DeserializeOwned>(&self, review: &Value) -> Result<T> {
        let body = self.typed(review)?;
        let write = Write::new(Operation::Create(&body), None, None);
        let answer = self.write(write, Retry::Client).await?;
        decode(&self.call_for(write), &answer)
    }

    /// `object` as JSON, with its `apiVersion` and `kind`. A `DynamicObject` that came from a list lacks both.
    pub(crate) fn typed(&self, object: &impl Serialize) -> Result<Value> {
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

    async fn write(&self, write: Write<'_>, retry: Retry) -> Result<Bytes> {
        if !matches!(write.operation, Operation::Create(_)) {
            names::segment(write.name.unwrap_or_default())?;
        }
        let resource = match write.subresource {
            Some(subresource) => format!("{}/{subresource}", self.endpoint.resource),
            None => self.endpoint.resource.clone(),
        };
        let call = Call {
            resource: &resource,
            ..self.call_for(write)
        };
        // The server should give up when we do.
        let millis = self.timeout.as_millis().clamp(1, 60_000);
        let built = write.build(&self.endpoint.requests(write.namespace)?);
        let request = Outgoing::new(&call, built)?
            .retried_by(retry)
            .with_server_timeout(&call, millis)?;
        self.exchange(&call, &request).await
    }

    fn call_for<'a>(&'a self, write: Write<'a>) -> Call<'a> {
        self.endpoint
            .call(write.operation.verb(), write.namespace, write.name)
    }
}

fn write_to<'a>(meta: &'a ObjectMeta, operation: Operation<'a>) -> Write<'a> {
    Write::new(operation, meta.namespace.as_deref(), meta.name.as_deref())
}

/// The UID and the resource version of an object. Without both, the server would take a write as unconditional.
pub(crate) fn uid_and_version(meta: &ObjectMeta) -> Result<(&str, &str)> {
    let both = meta.uid.as_deref().zip(meta.resource_version.as_deref());
    both.filter(|(uid, version)| !uid.is_empty() && !version.is_empty())
        .ok_or_else(|| {
            Error::invalid("will not write an object whose uid and resourceVersion are unknown")
        })
}
