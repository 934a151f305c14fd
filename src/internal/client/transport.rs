//! A request on its way to a context, which sends it.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, header};
use kube_client::{client::Body, core::request};

use super::{Call, from_kube::unanswered};
use crate::{Context, Error, ErrorKind, Result, context::Retry};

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

    pub(super) async fn send(&self, context: &Context, call: &Call<'_>) -> Result<Response<Body>> {
        let response = context.send(self.request.clone(), self.retry).await;
        response.map_err(|error| unanswered(|kind, why| call.error(kind, why), error))
    }
}

fn bad_request(call: &Call<'_>) -> Error {
    call.error(ErrorKind::Invalid, "bad request")
}
