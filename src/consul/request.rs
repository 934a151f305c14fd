//! Sends one request to the agent, within a timeout.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode, header, request::Builder};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};

use super::{Consul, PRODUCT, answer};
use crate::{
    Result,
    internal::http::{RequestEffect, RequestFailure, redact, secret_header},
};

/// Every character that RFC 3986 does not call unreserved.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// The limit on an answer that is read whole: one token, one auth method, or an error.
const MAX_ANSWER: usize = 16 << 20;

/// One request.
pub(super) struct ConsulRequest<'a> {
    /// What is being done, for messages, as in "log out".
    what: &'a str,
    method: Method,
    pub path: &'a str,
    params: Vec<(&'a str, &'a str)>,
    caller: Caller<'a>,
    /// `None` means the client's own setting.
    datacenter: Option<&'a str>,
    /// `None` means the client's own setting.
    namespace: Option<&'a str>,
    /// `None` means the client's own setting.
    timeout: Option<Duration>,
    body: Option<SecretBody<'a>>,
}

struct SecretBody<'a> {
    json: serde_json::Value,
    /// The secret in `json`, which an error might quote.
    secret: &'a SecretString,
}

/// Whose token a request carries.
#[derive(Clone, Copy)]
pub(super) enum Caller<'a> {
    /// The token that the client was built with.
    Configured,
    Token(&'a SecretString),
    Nobody,
}

impl<'a> ConsulRequest<'a> {
    pub(super) fn new(what: &'a str, method: Method, path: &'a str, caller: Caller<'a>) -> Self {
        Self {
            what,
            method,
            path,
            params: Vec::new(),
            caller,
            datacenter: None,
            namespace: None,
            timeout: None,
            body: None,
        }
    }

    /// Adds a query parameter. An empty one is not sent.
    pub(super) fn param(mut self, name: &'a str, value: &'a str) -> Self {
        self.params.push((name, value));
        self
    }

    /// Asks the agent's own datacenter, whichever the client is set to.
    pub(super) fn in_agents_datacenter(mut self) -> Self {
        self.datacenter = Some("");
        self
    }

    pub(super) fn in_namespace(mut self, namespace: &'a str) -> Self {
        self.namespace = Some(namespace);
        self
    }

    pub(super) fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Adds a JSON body that holds `secret`.
    pub(super) fn body(mut self, json: serde_json::Value, secret: &'a SecretString) -> Self {
        self.body = Some(SecretBody { json, secret });
        self
    }
}

impl Consul {
    /// Returns the body of a `200 OK`. Any other answer is a failure.
    pub(super) async fn send(&self, call: ConsulRequest<'_>) -> Result<Bytes, RequestFailure> {
        let exchange = async {
            let body = self.open(&call).await?;
            self.0.server.read(call.what, body, MAX_ANSWER).await
        };
        self.0
            .server
            .within(self.timeout_of(&call), call.what, exchange)
            .await
    }

    /// As [`send`](Self::send), but passes the body to `on_chunk` as it arrives, without buffering
    /// it.
    pub(super) async fn stream(
        &self,
        call: ConsulRequest<'_>,
        mut on_chunk: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), RequestFailure> {
        let exchange = async {
            let mut body = self.open(&call).await?;
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(|error| self.0.server.broke_off(call.what, error))?;
                if let Some(chunk) = frame.data_ref() {
                    on_chunk(chunk)
                        .map_err(|error| RequestFailure::new(error, RequestEffect::Unknown))?;
                }
            }
            Ok(())
        };
        self.0
            .server
            .within(self.timeout_of(&call), call.what, exchange)
            .await
    }

    fn timeout_of(&self, call: &ConsulRequest<'_>) -> Duration {
        call.timeout.unwrap_or(self.0.timeout)
    }

    /// Sends the request, and returns the unread body of a `200 OK`.
    async fn open(&self, call: &ConsulRequest<'_>) -> Result<Incoming, RequestFailure> {
        let server = &self.0.server;
        let token = match call.caller {
            Caller::Configured => self
                .0
                .credential
                .read(PRODUCT)
                .await
                .map_err(RequestFailure::not_sent)?,
            Caller::Token(token) => Some(token.clone()),
            Caller::Nobody => None,
        };
        let request = self
            .request(call, token.as_ref())
            .map_err(RequestFailure::not_sent)?;
        let json = call.body.as_ref().map(|body| &body.json);
        let response = server.send(call.what, request, json).await?;
        let status = response.status();
        if status == StatusCode::OK {
            return Ok(response.into_body());
        }
        let body = server
            .read(call.what, response.into_body(), MAX_ANSWER)
            .await?;
        let secrets = [
            token.as_ref().map(ExposeSecret::expose_secret),
            call.body.as_ref().map(|body| body.secret.expose_secret()),
            self.0.basic_auth.as_ref().and_then(|it| it.to_str().ok()),
        ];
        let text = redact(&body, secrets.into_iter().flatten());
        Err(answer::classify(self, call.what, status.as_u16(), text))
    }

    fn request(&self, call: &ConsulRequest<'_>, token: Option<&SecretString>) -> Result<Builder> {
        let client = &*self.0;
        // Only a token list accepts the namespace `*`. When a request names no namespace, Consul
        // uses the namespace of the caller's token.
        let usual_namespace = if self.covers_all_namespaces() {
            ""
        } else {
            client.namespace.as_str()
        };
        let scope = [
            ("dc", call.datacenter.unwrap_or(&client.datacenter)),
            ("ns", call.namespace.unwrap_or(usual_namespace)),
            ("partition", client.partition.as_str()),
        ];
        let query = query_string(call.params.iter().chain(&scope));
        let path = format!("{}{query}", call.path);

        let mut request = client.server.request(&call.method, &path);
        if let Some(token) = token {
            let token = secret_header(token.expose_secret(), "Consul token")?;
            request = request.header("x-consul-token", token);
        }
        if let Some(basic_auth) = &client.basic_auth {
            request = request.header(header::AUTHORIZATION, basic_auth);
        }
        Ok(request)
    }
}

/// The query string, with its `?`, for the parameters that have a value. If none has, the string is
/// empty.
fn query_string<'a>(params: impl Iterator<Item = &'a (&'a str, &'a str)>) -> String {
    let pairs: Vec<String> = params
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED)))
        .collect();
    if pairs.is_empty() {
        return String::new();
    }
    format!("?{}", pairs.join("&"))
}
