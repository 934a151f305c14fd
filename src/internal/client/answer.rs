//! Reads and decodes what a server answers.

use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Limited};
use kube_client::client::Body;
use serde::de::DeserializeOwned;

use super::{Call, classify::classify};
use crate::{
    Error, ErrorKind, Result,
    internal::{
        json::cursor::Meta,
        text::{decode_failure_in, retry_after},
    },
    scope::Scope,
};

/// The limit on a body that holds no object.
pub(super) const MAX_TEXT: usize = 1 << 20;

/// The response if it is a success, and otherwise the classified error.
pub(super) async fn success(call: &Call<'_>, response: Response<Body>) -> Result<Response<Body>> {
    if response.status().is_success() {
        return Ok(response);
    }
    let code = response.status().as_u16();
    let retry_after = retry_after(response.headers());
    // If the body breaks off, that is the error. Without its body, the API server's 403 would look like a proxy's.
    let body = read(call, response, MAX_TEXT).await?;
    let error = classify(call, code, retry_after, &body);
    Scope::note_retry_after(error.retry_after());
    Err(error)
}

pub(super) async fn read(call: &Call<'_>, response: Response<Body>, limit: usize) -> Result<Bytes> {
    match Limited::new(response.into_body(), limit).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) => Err(broken(call).with_source(error)),
    }
}

pub(super) fn broken(call: &Call<'_>) -> Error {
    call.error(ErrorKind::Unavailable, "the answer broke off")
}

pub(super) fn nonsense(call: &Call<'_>, why: &str) -> Error {
    let why = format!("the answer is not what an API server sends: {why}");
    call.error(ErrorKind::Unavailable, &why)
}

pub(super) fn decode<T: DeserializeOwned>(call: &Call<'_>, body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| {
        let why = decode_failure_in::<T>(body, &error);
        // JSON that does not fit the type needs a person to act. Broken JSON may be a transient fault.
        if error.is_data() {
            call.error(ErrorKind::Invalid, &format!("it does not decode: {why}"))
        } else {
            nonsense(call, &why)
        }
    })
}

/// Decodes an answer that must be the object that was asked for.
pub(super) fn decode_named<T: DeserializeOwned>(call: &Call<'_>, body: &[u8]) -> Result<T> {
    let meta = Meta::parse(body).map_err(|why| nonsense(call, &why))?;
    let has_name = Some(&*meta.name) == call.name;
    let has_namespace = meta.namespace == call.namespace.unwrap_or_default();
    if !has_name || !has_namespace {
        return Err(nonsense(call, "it is another object"));
    }
    decode(call, body)
}
