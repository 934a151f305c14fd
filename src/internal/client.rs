//! Every request to the API server: strict reads, conditional writes, deadlines.

mod call;
pub(crate) mod classify;
mod endpoint;
mod list;
mod offline;
pub(crate) mod refusal;
mod watch;
mod write;

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use kube_client::{Client, client::Body};
use serde::de::DeserializeOwned;

#[cfg(feature = "consul")]
pub(crate) use self::endpoint::with_params;
pub use self::offline::offline_client;
use self::refusal::Doubt;
pub(crate) use self::{
    call::Call,
    endpoint::{Endpoint, Query, Shape},
    list::Items,
    watch::{Watch, WatchEnd},
};
use crate::internal::json::{MAX_OBJECT, cursor::Meta};
use crate::{
    Error, ErrorKind, Result,
    error::Signal,
    internal::{
        client::classify::{classify, unsent},
        deadline,
        text::decode_failure,
    },
};

/// How long a request may take unless the user says otherwise.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

/// The field selector for pods that may still run.
pub(crate) const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// A client for one resource.
#[derive(Clone)]
pub(crate) struct ResourceClient {
    pub client: Client,
    pub endpoint: Endpoint,
    pub timeout: Duration,
}

/// A request that can be sent more than once.
struct Outgoing {
    method: Method,
    path: String,
    accept: &'static str,
    body: Bytes,
    /// Whether the caller backs off by itself, and wants to hear of a 429 at once.
    own_backoff: bool,
}

impl Outgoing {
    fn get(path: impl Into<String>, accept: &'static str) -> Self {
        Self {
            method: Method::GET,
            path: path.into(),
            accept,
            body: Bytes::new(),
            own_backoff: false,
        }
    }
}

impl ResourceClient {
    pub(crate) fn new(client: Client, endpoint: Endpoint) -> Self {
        Self {
            client,
            endpoint,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// A consistent read. `None` only if the API server itself says that this object does not exist.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        name: &str,
        shape: Shape,
    ) -> Result<Option<T>> {
        let call = self.endpoint.call("get", namespace, Some(name));
        let request = Outgoing::get(
            self.endpoint.object_path(namespace, name)?,
            shape.accept_object(),
        );
        let body = match self.exchange(&call, &request).await {
            Err(error) if error.signal() == Some(Signal::Absent) => return Ok(None),
            answer => answer?,
        };
        decode_named(&call, &body).map(Some)
    }

    /// Reads something that is not an object, such as a discovery document.
    pub(crate) async fn get_path<T: DeserializeOwned>(&self, path: String) -> Result<T> {
        let call = self.endpoint.call("get", None, None);
        decode(
            &call,
            &self
                .exchange(&call, &Outgoing::get(path, endpoint::JSON))
                .await?,
        )
    }

    /// Sends a request and reads the whole answer, within the timeout.
    async fn exchange(&self, call: &Call<'_>, request: &Outgoing) -> Result<Bytes> {
        let exchange = async {
            read(
                call,
                self.send(call, request, &refusal::ignore).await?,
                MAX_OBJECT,
            )
            .await
        };
        // Boxed, as is `send`: inlined at every call they would make our users' futures huge.
        Box::pin(self.in_time(call, exchange)).await
    }

    async fn in_time<T>(
        &self,
        call: &Call<'_>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        deadline::before(deadline::after(self.timeout), work)
            .await
            .unwrap_or_else(|| Err(self.timed_out(call)))
    }

    fn timed_out(&self, call: &Call<'_>) -> Error {
        call.error(
            ErrorKind::Timeout,
            &format!("no answer within {:?}", self.timeout),
        )
    }

    /// Sends a request, and returns a refusal only once it can be believed.
    async fn send(
        &self,
        call: &Call<'_>,
        request: &Outgoing,
        doubt: Doubt<'_>,
    ) -> Result<Response<Body>> {
        Box::pin(refusal::believe(self, doubt, || {
            self.send_once(call, request)
        }))
        .await
    }

    async fn transmit(&self, call: &Call<'_>, request: &Outgoing) -> Result<Response<Body>> {
        let mut builder = Request::builder()
            .method(&request.method)
            .uri(&request.path)
            .header(header::ACCEPT, request.accept);
        if !request.body.is_empty() {
            builder = builder.header(header::CONTENT_TYPE, endpoint::JSON);
        }
        if call.verb == "watch" {
            // A compressed watch is one gzip member an event, and kube's decoder stops at the first.
            builder = builder.header(header::ACCEPT_ENCODING, "identity");
        }
        let built = builder.body(if request.own_backoff {
            unrepeatable_body().await
        } else {
            Body::from(request.body.clone())
        });
        let built = built.map_err(|error| {
            call.error(ErrorKind::Invalid, "bad request")
                .with_source(error)
        })?;
        self.client
            .send(built)
            .await
            .map_err(|error| unsent(|kind, why| call.error(kind, why), error))
    }

    async fn send_once(&self, call: &Call<'_>, request: &Outgoing) -> Result<Response<Body>> {
        let response = self.transmit(call, request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let code = response.status().as_u16();
        let retry_after = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|it| it.to_str().ok()?.parse().ok());
        // Half a refusal is no refusal: without its body a 403 would look like a proxy's.
        let body = read(call, response, 1 << 20).await?;
        Err(classify(
            call,
            code,
            retry_after.map(Duration::from_secs),
            &body,
        ))
    }
}

/// An empty body that kube's retry layer cannot clone, so that it passes a 429 on. Otherwise it sleeps
/// where we cannot see it, and our deadline cuts a long `Retry-After` short. Only a `Client` makes one.
async fn unrepeatable_body() -> Body {
    let empty = tower::service_fn(|_| {
        std::future::ready(Ok::<_, Infallible>(Response::new(Body::empty())))
    });
    let answer = Client::new(empty, "")
        .send(Request::new(Body::empty()))
        .await;
    answer.map_or_else(|_| Body::empty(), Response::into_body)
}

async fn read(call: &Call<'_>, response: Response<Body>, limit: usize) -> Result<Bytes> {
    let collected = Limited::new(response.into_body(), limit).collect().await;
    collected
        .map(|body| body.to_bytes())
        .map_err(|error| broken(call).with_source(error))
}

fn broken(call: &Call<'_>) -> Error {
    call.error(ErrorKind::Unavailable, "the answer broke off")
}

fn nonsense(call: &Call<'_>, why: &str) -> Error {
    call.error(
        ErrorKind::Unavailable,
        &format!("the answer is not what an API server sends: {why}"),
    )
}

fn decode<T: DeserializeOwned>(call: &Call<'_>, body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|error| match error.is_data() {
        true => call.error(
            ErrorKind::Invalid,
            &format!("it does not decode: {}", decode_failure(&error)),
        ),
        false => nonsense(call, &decode_failure(&error)),
    })
}

/// Decodes an answer that must be the object that was asked for.
fn decode_named<T: DeserializeOwned>(call: &Call<'_>, body: &[u8]) -> Result<T> {
    let meta = Meta::parse(body).map_err(|why| nonsense(call, &why))?;
    if Some(&*meta.name) != call.name
        || meta.namespace != call.namespace.unwrap_or_default()
        || meta.resource_version.is_empty()
    {
        return Err(nonsense(call, "it is another object"));
    }
    decode(call, body)
}
