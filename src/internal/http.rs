//! An HTTP client for the servers that are not Kubernetes: Consul, Vault, and servers of public keys.
#![cfg_attr(not(all(feature = "consul", feature = "vault")), allow(dead_code))]

mod address;
mod connect;
mod credential;
mod failure;
mod tls;
mod vars;

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, header, request::Builder};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::Value;

#[cfg(feature = "consul")]
pub(crate) use self::credential::trim_secret;
pub(crate) use self::{
    address::{Address, UseTls},
    credential::{Credential, redact, secret_header},
    failure::{RequestEffect, RequestFailure},
    tls::{Ca, ClientCertificate, Tls},
    vars::Vars,
};
use crate::{Error, ErrorKind, Result, internal::deadline};

/// The connections to one server. No redirect is followed, so a credential is never sent to another
/// server.
///
/// Its methods take `what`, which says for messages what is being done, as in "log out".
pub(crate) struct RemoteServer {
    /// What the server is called in messages, as in "Consul".
    product: &'static str,
    address: Address,
    pool: connect::ConnectionPool,
}

impl RemoteServer {
    /// Reads the certificates. It does not connect yet.
    pub(crate) fn new(product: &'static str, address: Address, tls: &Tls) -> Result<Self> {
        Ok(Self {
            product,
            pool: connect::pool(&address, tls)?,
            address,
        })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// Begins a request for a path, which may have a query.
    pub(crate) fn request(&self, method: &Method, path: &str) -> Builder {
        let url = format!("{}{path}", self.address.base);
        Request::builder().method(method).uri(url)
    }

    /// Sends a request, and returns the answer with its body unread, whatever its status.
    pub(crate) async fn send(
        &self,
        what: &str,
        mut request: Builder,
        json: Option<&Value>,
    ) -> Result<Response<Incoming>, RequestFailure> {
        if json.is_some() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let body = json.map(Value::to_string).unwrap_or_default();
        let request = request.body(body.into()).map_err(|cause| {
            let error = self.error(ErrorKind::Invalid, what, "bad request");
            RequestFailure::not_sent(error.with_source(cause))
        })?;
        let response = self.pool.request(request).await;
        response.map_err(|error| self.unanswered(what, error))
    }

    /// Reads a body of at most `limit` bytes.
    pub(crate) async fn read(
        &self,
        what: &str,
        body: Incoming,
        limit: usize,
    ) -> Result<Bytes, RequestFailure> {
        match Limited::new(body, limit).collect().await {
            Ok(body) => Ok(body.to_bytes()),
            Err(error) => Err(self.broke_off(what, error)),
        }
    }

    /// Gives a request and the reading of its answer a deadline.
    ///
    /// This is not an `async fn`, so that the large `exchange` is boxed before any future holds it.
    pub(crate) fn within<T>(
        &self,
        timeout: Duration,
        what: &str,
        exchange: impl Future<Output = Result<T, RequestFailure>>,
    ) -> impl Future<Output = Result<T, RequestFailure>> {
        let exchange = deadline::before(deadline::after(timeout), Box::pin(exchange));
        async move {
            exchange.await.unwrap_or_else(|| {
                let why = format!("no answer within {timeout:?}");
                let error = self.error(ErrorKind::Timeout, what, &why);
                Err(RequestFailure::new(error, RequestEffect::Unknown))
            })
        }
    }

    /// An error that names the server.
    pub(crate) fn error(&self, kind: ErrorKind, what: &str, why: &str) -> Error {
        let Self {
            product, address, ..
        } = self;
        Error::new(
            kind,
            format!("cannot {what} on {product} at {address}: {why}"),
        )
    }
}
