//! Hands a request to kube's `Client`, with or without the retries of its middleware.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{Extensions, HeaderName, HeaderValue, Request, Response, StatusCode, header};
use kube_client::{Client, client::Body, core::request};

use super::{Call, answer::retry_after, from_kube::unanswered};
use crate::{Error, ErrorKind, Result, internal::backoff::Backoff};

const THROTTLED_RETRIES: usize = 4;

/// A server that asks for a longer pause than this is left to the caller.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Who tries a request again after a 429, 503 or 504.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Retry {
    /// kube's middleware does, if the client has it.
    Client,
    /// The caller does. kube would sleep where we cannot see it, and our deadline would cut a long
    /// `Retry-After` short.
    Caller,
    /// We do, and only after a 429: see [`send_unrepeated`].
    Throttled,
}

/// A request that can be sent more than once.
pub(super) struct Outgoing {
    request: Request<Bytes>,
    retry: Retry,
}

impl Outgoing {
    /// Takes what one of kube's request builders returned.
    pub(super) fn new(
        call: &Call<'_>,
        built: Result<Request<Vec<u8>>, request::Error>,
    ) -> Result<Self> {
        let request = built.map_err(|error| bad_request(call).with_source(error))?;
        Ok(Self {
            request: request.map(Bytes::from),
            retry: Retry::Client,
        })
    }

    pub(super) fn get(call: &Call<'_>, path: &str) -> Result<Self> {
        let built = Request::get(path).body(Vec::new());
        Self::new(call, built.map_err(request::Error::BuildRequest))
    }

    pub(super) fn accepting(self, media_types: &'static str) -> Self {
        self.with_header(header::ACCEPT, media_types)
    }

    pub(super) fn with_header(mut self, name: HeaderName, value: &'static str) -> Self {
        let value = HeaderValue::from_static(value);
        self.request.headers_mut().insert(name, value);
        self
    }

    pub(super) fn with_extensions(mut self, extensions: &Extensions) -> Self {
        self.request.extensions_mut().extend(extensions.clone());
        self
    }

    pub(super) fn retried_by(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// Tells the server when to give up. kube's parameters for writes have no such field.
    pub(super) fn with_server_timeout(mut self, call: &Call<'_>, millis: u128) -> Result<Self> {
        // kube ends the path of every write with a `?`.
        let uri = format!("{}&timeout={millis}ms", self.request.uri()).parse();
        let invalid = |error: http::uri::InvalidUri| bad_request(call).with_source(error);
        *self.request.uri_mut() = uri.map_err(invalid)?;
        Ok(self)
    }

    pub(super) async fn send(&self, client: &Client, call: &Call<'_>) -> Result<Response<Body>> {
        let response = match self.retry {
            Retry::Client => client.send(self.request.clone().map(Body::from)).await,
            Retry::Caller => send_once(client, &self.request).await,
            Retry::Throttled => send_unrepeated(client, &self.request).await,
        };
        response.map_err(|error| unanswered(|kind, why| call.error(kind, why), error))
    }
}

/// Sends a write that must not be served twice. It tries again only after a 429, since that alone
/// proves that the server did nothing.
pub(crate) async fn send_unrepeated(
    client: &Client,
    request: &Request<Bytes>,
) -> kube_client::Result<Response<Body>> {
    let mut backoff = Backoff::new(Duration::from_millis(100), LONGEST_PAUSE).with_jitter();
    for _ in 0..THROTTLED_RETRIES {
        let response = send_once(client, request).await?;
        let asked = retry_after(response.headers()).unwrap_or_default();
        if response.status() != StatusCode::TOO_MANY_REQUESTS || asked > LONGEST_PAUSE {
            return Ok(response);
        }
        tokio::time::sleep(asked.max(backoff.next_pause())).await;
    }
    send_once(client, request).await
}

/// Sends a request with a body that kube's retry middleware cannot clone, and so does not repeat.
pub(crate) async fn send_once(
    client: &Client,
    request: &Request<Bytes>,
) -> kube_client::Result<Response<Body>> {
    // kube makes such a body only of a response, so the bytes take a turn through a client.
    let echo = tower::service_fn(async |request: Request<Body>| {
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let (head, bytes) = request.clone().into_parts();
    let echoed = Client::new(echo, "")
        .send(Request::new(bytes.into()))
        .await?;
    client
        .send(Request::from_parts(head, echoed.into_body()))
        .await
}

fn bad_request(call: &Call<'_>) -> Error {
    call.error(ErrorKind::Invalid, "bad request")
}
