//! Turns the user's own requests into dry runs, and rejects the requests for which the server has no dry run.

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header, request::Parts};
use kube_client::{client::Body, core::request};
use serde_json::{Map, Value, json};

use crate::internal::barrier::{ResourcePath, WriteRequest};

/// A 400 response if the request could change something and the server has no dry run of it, as with an exec.
pub(super) fn rejection(head: &Parts) -> Option<Response<Body>> {
    let path = ResourcePath::parse(head.uri.path());
    let subresource = path.as_ref().and_then(|it| it.subresource);
    // A GET can start a command too, by asking for a WebSocket.
    let opens_a_stream = head.headers.contains_key(header::UPGRADE)
        || matches!(subresource, Some("attach" | "exec" | "portforward"));
    if !opens_a_stream && (head.method.is_safe() || WriteRequest::is_write(&head.method, &head.uri))
    {
        return None;
    }
    let message = format!(
        "{} {} was not sent: this is a dry run, and the API server has no dry run of that request",
        head.method,
        head.uri.path()
    );
    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": 400,
        "reason": "BadRequest",
        "message": message,
    });
    let mut response = Response::new(Body::from(status.to_string().into_bytes()));
    *response.status_mut() = StatusCode::BAD_REQUEST;
    Some(response)
}

/// Asks the server to validate a write and to store nothing.
pub(super) fn add_dry_run(request: &mut Request<Bytes>) -> kube_client::Result<()> {
    // If a DELETE has a body, the server takes its options from there and ignores the query.
    if request.method() == Method::DELETE && !request.body().is_empty() {
        let options = serde_json::from_slice(request.body());
        let mut options: Map<String, Value> = options.map_err(kube_client::Error::SerdeError)?;
        options.insert("dryRun".into(), json!(["All"]));
        *request.body_mut() = Value::from(options).to_string().into();
        request.headers_mut().remove(header::CONTENT_LENGTH);
    }
    let query = request.uri().query().unwrap_or_default().split('&');
    let mut query: Vec<&str> = query.filter(|it| !it.starts_with("dryRun=")).collect();
    query.push("dryRun=All");
    let uri = format!("{}?{}", request.uri().path(), query.join("&")).parse();
    *request.uri_mut() = uri.map_err(|error: http::uri::InvalidUri| {
        kube_client::Error::BuildRequest(request::Error::BuildRequest(error.into()))
    })?;
    Ok(())
}
