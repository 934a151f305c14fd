//! Sends one request through a context. The requests of this crate's pieces and those of the
//! user's own `Api` calls both come through here, so the barrier sees every write.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube_client::{Client, client::Body};

use super::Context;
use crate::{
    internal::{
        backoff::Backoff,
        barrier::{Reply, WriteRequest, verb_of},
        json::MAX_OBJECT,
        telemetry,
        text::retry_after,
    },
    scope::Scope,
};

const THROTTLED_RETRIES: usize = 4;
/// If the server asks for a longer pause than this, the 429 is returned to the caller.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Who sends a request again after a 429, 503 or 504.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    /// kube's middleware does, if the client has it.
    Client,
    /// The caller does. kube would sleep where we cannot see it, and our deadline would cut a long
    /// `Retry-After` short.
    Caller,
    /// This module does, and only after a 429, because no other response proves that the server did nothing.
    Throttled,
}

/// An HTTP extension that names the context of a request. If the request passes through the
/// client of another context, the two contexts are [joined](Context::join).
#[derive(Clone)]
pub(super) struct SendingContext(pub Context);

impl Context {
    /// Sends `request`. If it is a write, the barrier and the current reconcile learn its outcome.
    pub(crate) async fn send(
        &self,
        mut request: Request<Bytes>,
        retry: Retry,
    ) -> kube_client::Result<Response<Body>> {
        // After a join, the layer of the outer context records the write.
        if self.shared.outer.get().is_some() {
            return self.send_with(&request, retry).await;
        }
        request
            .extensions_mut()
            .insert(SendingContext(self.clone()));
        let Some(write) = WriteRequest::of(&request).filter(|it| !it.is_dry_run) else {
            return self.send_with(&request, retry).await;
        };
        let scope = Scope::current();
        let log = scope.as_ref().and_then(|it| it.write_log());
        let write = self.shared.barrier.begin(write, log, self.patience);

        let response = self.send_with(&request, retry).await?;
        if let Some(reply) = Reply::from_status(&write.request, response.status()) {
            write.answered(reply);
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = read_whole(body).await?;
        let reply = Reply::from_body(&write.request, &body);
        if let Some(scope) = scope {
            scope.note_write(&write.request, &reply);
        }
        write.answered(reply);
        Ok(Response::from_parts(head, body.into()))
    }

    async fn send_with(
        &self,
        request: &Request<Bytes>,
        retry: Retry,
    ) -> kube_client::Result<Response<Body>> {
        match retry {
            Retry::Client => self.send_as_it_is(request.clone().map(Body::from)).await,
            Retry::Caller => self.send_once(request).await,
            Retry::Throttled => self.send_until_admitted(request).await,
        }
    }

    async fn send_until_admitted(
        &self,
        request: &Request<Bytes>,
    ) -> kube_client::Result<Response<Body>> {
        let mut backoff = Backoff::new(Duration::from_millis(100), LONGEST_PAUSE).with_jitter();
        for _ in 0..THROTTLED_RETRIES {
            let response = self.send_once(request).await?;
            let asked = retry_after(response.headers()).unwrap_or_default();
            if response.status() != StatusCode::TOO_MANY_REQUESTS || asked > LONGEST_PAUSE {
                return Ok(response);
            }
            tokio::time::sleep(asked.max(backoff.next_pause())).await;
        }
        self.send_once(request).await
    }

    /// Sends a request with a body that kube's retry middleware cannot clone, and so does not repeat.
    async fn send_once(&self, request: &Request<Bytes>) -> kube_client::Result<Response<Body>> {
        // kube makes such a body only from a response, so the bytes go through a client that echoes.
        let echo = self.shared.echo.get_or_init(|| {
            let echo = async |request: Request<Body>| {
                Ok::<_, Infallible>(Response::new(request.into_body()))
            };
            Client::new(tower::service_fn(echo), "")
        });
        let (head, bytes) = request.clone().into_parts();
        let echoed = echo.send(Request::new(bytes.into())).await?;
        self.send_as_it_is(Request::from_parts(head, echoed.into_body()))
            .await
    }

    /// Sends a request, and counts it.
    pub(super) async fn send_as_it_is(
        &self,
        request: Request<Body>,
    ) -> kube_client::Result<Response<Body>> {
        let verb = verb_of(request.method(), request.uri());
        let response = self.shared.client.send(request).await;
        // After a join, the outer context has counted it.
        if self.shared.outer.get().is_none() {
            telemetry::request(verb, response.as_ref().ok().map(Response::status));
        }
        response
    }
}

pub(super) async fn read_whole(body: Body) -> kube_client::Result<Bytes> {
    let collected = Limited::new(body, MAX_OBJECT).collect().await;
    Ok(collected.map_err(kube_client::Error::Service)?.to_bytes())
}
