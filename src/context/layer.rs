//! The client that a context gives out for the user's own `Api` calls.

use bytes::Bytes;
use http::{Request, Response, header};
use kube_client::{Client, client::Body};

use super::{
    Context, Retry, dry_run,
    send::{SendingContext, read_whole},
};
use crate::{
    internal::{barrier::WriteRequest, json::escape_for_yaml, redact, text::retry_after},
    scope::{self, Scope},
};

pub(super) fn client(context: Context) -> Client {
    let inner = &context.shared.client;
    let namespace = inner.default_namespace().to_owned();
    let valid_until = *inner.valid_until();
    // kube calls a service on a separate task, but the task that sent the request polls the returned future. So
    // nothing may happen before the first poll, or a write could not be attributed to its reconcile.
    let service = tower::service_fn(move |request| forward(context.clone(), request));
    Client::new(service, namespace).with_valid_until(valid_until)
}

async fn forward(context: Context, request: Request<Body>) -> kube_client::Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    if let Some(SendingContext(sender)) = head.extensions.remove() {
        sender.join(&context);
    }
    let is_dry_run = context.is_dry_run() || scope::is_dry_run();
    if is_dry_run && let Some(rejection) = dry_run::rejection(&head) {
        return Ok(rejection);
    }
    if !WriteRequest::is_write(&head.method, &head.uri) {
        // The body of an exec or of a proxied request may be a stream, so it is passed on as it is.
        head.extensions.insert(SendingContext(context.clone()));
        return context.send_as_it_is(Request::from_parts(head, body)).await;
    }

    let is_repeatable = body.try_clone().is_some();
    let mut request = Request::from_parts(head, body.collect_bytes().await?);
    if is_dry_run {
        dry_run::add_dry_run(&mut request)?;
    }
    escape_apply(&mut request);
    let write = WriteRequest::of(&request);
    let retry = match &write {
        _ if !is_repeatable => Retry::Caller,
        // kube would send the create again after a 504, and the server would make a second object.
        Some(write) if write.is_create() && write.name.is_none() => Retry::Throttled,
        _ => Retry::Client,
    };
    let response = context.send(request, retry).await?;
    if response.status().is_success() {
        return Ok(response);
    }
    Scope::note_retry_after(retry_after(response.headers()));
    let is_secret = write.is_some_and(|it| it.collection.is_secrets());
    let (mut head, body) = response.into_parts();
    let body = redact::response(read_whole(body).await?, is_secret);
    head.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, body.into()))
}

/// kube sends an apply as JSON, and the server parses it as YAML.
fn escape_apply(request: &mut Request<Bytes>) {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    if content_type.is_some_and(|it| it == "application/apply-patch+yaml")
        && request.body().starts_with(b"{")
        && let Ok(json) = std::str::from_utf8(request.body())
    {
        *request.body_mut() = escape_for_yaml(json.to_owned()).into();
    }
}
