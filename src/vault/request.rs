//! Sends one request to Vault, and turns an error answer into an error of ours.

use bytes::Bytes;
use http::Method;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::Value;

use super::{PRODUCT, Vault};
use crate::{
    Error, ErrorKind, Result,
    internal::{
        http::{RequestEffect, RequestFailure, redact, secret_header},
        text::retry_after,
    },
};

/// The limit on an answer. The list of accessors has no pages, and this fits a million of them.
const MAX_ANSWER: usize = 64 << 20;

/// Stands for an empty list of errors, with which Vault says that something does not exist.
pub(super) const NO_DETAILS: &str = "no details";

impl Vault {
    /// Sends a GET, or with `json` a POST, to a path under `/v1/`. It returns the body of a success.
    pub(super) async fn send(
        &self,
        what: &str,
        path: &str,
        json: Option<Value>,
    ) -> Result<Bytes, RequestFailure> {
        let client = &*self.0;
        let exchange = async {
            let token = client.credential.read(PRODUCT).await;
            let token = token.map_err(RequestFailure::not_sent)?;
            let token = token.as_ref().map(ExposeSecret::expose_secret);
            let method = if json.is_some() {
                Method::POST
            } else {
                Method::GET
            };
            let mut request = client.server.request(&method, &format!("/v1/{path}"));
            for (name, value) in &client.headers {
                request = request.header(name, value);
            }
            if let Some(token) = token {
                let token =
                    secret_header(token, "Vault token").map_err(RequestFailure::not_sent)?;
                request = request.header("x-vault-token", token);
            }

            let response = client.server.send(what, request, json.as_ref()).await?;
            let (head, body) = response.into_parts();
            let body = client.server.read(what, body, MAX_ANSWER).await?;
            if head.status.is_success() {
                return Ok(body);
            }
            let mut failure = self.classify(what, head.status.as_u16(), &body, token);
            failure.error = failure.error.with_retry_after(retry_after(&head.headers));
            Err(failure)
        };
        client.server.within(client.timeout, what, exchange).await
    }

    /// The `data` of an answer.
    pub(super) fn decode<'a, T: Deserialize<'a>>(&self, what: &str, body: &'a [u8]) -> Result<T> {
        #[derive(Deserialize)]
        struct DataResponse<T> {
            data: T,
        }
        // serde's error could quote a secret, so it is not passed on.
        match serde_json::from_slice::<DataResponse<T>>(body) {
            Ok(answer) => Ok(answer.data),
            Err(_) => Err(self.error(ErrorKind::Unavailable, what, "the answer is not Vault's")),
        }
    }

    pub(super) fn error(&self, kind: ErrorKind, what: &str, why: &str) -> Error {
        self.0.server.error(kind, what, why)
    }

    fn classify(&self, what: &str, code: u16, body: &[u8], token: Option<&str>) -> RequestFailure {
        use ErrorKind::{
            Forbidden, Invalid, NotServed, Rejected, Timeout, Unauthenticated, Unavailable,
        };
        let own_words = errors_in(body);
        let headers = self.0.headers.iter();
        let headers = headers.filter(|(name, _)| !name.as_str().starts_with("x-vault-"));
        let secrets = headers.filter_map(|(_, value)| value.to_str().ok());
        let text = own_words.as_ref().map_or(body, String::as_bytes);
        let text = redact(text, secrets.chain(token));
        let says = |words| own_words.is_some() && text.contains(words);

        let (kind, meaning) = match code {
            403 if says("invalid token") => {
                (Unauthenticated, "the token is unknown or has expired")
            }
            // A Vault Agent may have added a token. Vault says "1 error occurred" only if the
            // request reached it with a token.
            403 if says("permission denied") && token.is_none() && !says("occurred") => (
                Unauthenticated,
                "no token is set; see VAULT_TOKEN and VAULT_TOKEN_FILE",
            ),
            403 if says("permission denied") => (Forbidden, "permission denied"),
            401 => (Unauthenticated, "the credentials are not accepted"),
            503 if says("sealed") => (Unavailable, "it is sealed"),
            // The redirect is not followed, so that the token goes only to the configured address.
            307 => (
                Unavailable,
                "it is a standby that does not forward requests",
            ),
            429 => (Unavailable, "it is rate limited, or a standby"),
            412 | 472 | 473 => (Unavailable, "it is a standby, or has not caught up"),
            408 | 504 => (Timeout, "timed out"),
            400 => (Invalid, "the request is not valid here"),
            300..=399 | 404 | 405 => (NotServed, "not found; is this Vault's HTTP API?"),
            402..=499 => (Rejected, "rejected"),
            _ => (Unavailable, "the server failed"),
        };
        // Every request of this client is safe to send again, so its effect does not matter.
        self.0
            .server
            .answered(what, (code, text), kind, meaning, RequestEffect::Unknown)
    }
}

/// Vault's own errors, on one line. `None` if something else has answered, such as a proxy.
fn errors_in(body: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct ErrorResponse {
        errors: Vec<String>,
    }
    let errors = serde_json::from_slice::<ErrorResponse>(body).ok()?.errors;
    let words: Vec<&str> = errors.iter().flat_map(|it| it.split_whitespace()).collect();
    Some(if words.is_empty() {
        NO_DETAILS.into()
    } else {
        words.join(" ")
    })
}
