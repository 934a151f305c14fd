//! Consul's ACL tokens: a [`TokenStore`](crate::tokens::TokenStore), and a login that is never
//! followed by `403 (ACL not found)`.
//!
//! ```no_run
//! use kube_steady::{consul::{Consul, Login}, pods::{PodRef, Pods}, tokens::TokenReaper};
//!
//! # async fn run(client: kube::Client, jwt: &str) -> kube_steady::Result<()> {
//! let consul = Consul::from_env()?;
//!
//! // In a pod: the token works on the local agent as soon as this returns.
//! let token = consul.login(Login::new("k8s-auth", jwt).pod(&PodRef::new("shop", "web-0")?)).await?;
//!
//! // In the operator: revoke it once that pod is gone.
//! let reaper = TokenReaper::new(consul.tokens(["k8s-auth"]), Pods::builder(client).start());
//! println!("{}", reaper.sweep().await?);
//! # Ok(()) }
//! ```

pub(crate) mod address;
mod answer;
mod builder;
mod connect;
pub(crate) mod description;
mod login;
mod store;
mod tls;

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, header};
use http_body_util::{BodyExt, Full, Limited};
use secrecy::{ExposeSecret, SecretString};

use self::answer::{Failure, Fate};
pub use self::{
    builder::ConsulBuilder,
    login::{AclToken, Login},
    store::{ConsulTokens, TokenInfo},
};
use crate::{
    Error, ErrorKind, Result,
    internal::{client::with_params, deadline},
};

/// A token list has no pages. This is about two million tokens.
const MAX_ANSWER: usize = 1 << 30;

/// A client for one Consul agent. Clones share its connections.
#[derive(Clone)]
pub struct Consul(Arc<Inner>);

struct Inner {
    http: connect::Http,
    /// The scheme, the host and any path prefix.
    base: String,
    /// The address as it was given, for messages.
    address: String,
    credential: Credential,
    basic_auth: Option<HeaderValue>,
    datacenter: String,
    namespace: String,
    partition: String,
    timeout: Duration,
}

#[derive(Clone, Debug, Default)]
enum Credential {
    #[default]
    Anonymous,
    Token(SecretString),
    File(PathBuf),
}

/// One request.
struct Call<'a> {
    /// What is being done, for messages.
    what: &'a str,
    method: Method,
    path: &'a str,
    params: &'a [(&'a str, &'a str)],
    caller: Caller<'a>,
    /// For the agent's own datacenter, whichever is configured.
    local: bool,
    body: Option<(serde_json::Value, &'a SecretString)>,
}

#[derive(Clone, Copy)]
enum Caller<'a> {
    /// The configured token.
    Configured,
    Token(&'a SecretString),
    Nobody,
}

impl<'a> Call<'a> {
    fn new(what: &'a str, method: Method, path: &'a str, caller: Caller<'a>) -> Self {
        Self {
            what,
            method,
            path,
            params: &[],
            caller,
            local: false,
            body: None,
        }
    }
}

impl Consul {
    /// A client set up from the `CONSUL_*` variables. See [`ConsulBuilder::from_env`].
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid), naming the variable or file that is wrong.
    pub fn from_env() -> Result<Self> {
        ConsulBuilder::from_env()?.build()
    }

    /// Begins a client for the agent at `address`: `host:port`, an `http://` or `https://` URL with
    /// an optional path prefix, or `unix://path`. It reads no environment variable.
    pub fn builder(address: impl Into<String>) -> ConsulBuilder {
        ConsulBuilder::new(address.into())
    }

    /// The tokens that these auth methods issued, as a [`TokenStore`](crate::tokens::TokenStore).
    /// Name only methods that trust the cluster that the reaper watches.
    pub fn tokens(
        &self,
        auth_methods: impl IntoIterator<Item = impl Into<String>>,
    ) -> ConsulTokens {
        ConsulTokens::new(
            self.clone(),
            auth_methods.into_iter().map(Into::into).collect(),
        )
    }

    async fn send(&self, call: Call<'_>) -> Result<Bytes, Failure> {
        let slow = || {
            let why = format!("no answer within {:?}", self.0.timeout);
            Err(Failure::new(
                self.error(ErrorKind::Timeout, call.what, &why),
                Fate::Unknown,
            ))
        };
        deadline::before(
            deadline::after(self.0.timeout),
            Box::pin(self.exchange(&call)),
        )
        .await
        .unwrap_or_else(slow)
    }

    async fn exchange(&self, call: &Call<'_>) -> Result<Bytes, Failure> {
        let unsent = |error: Error| Failure::new(error, Fate::NotDone);
        let token = match call.caller {
            Caller::Configured => self.0.credential.read().await.map_err(unsent)?,
            Caller::Token(token) => Some(token.clone()),
            Caller::Nobody => None,
        };
        let response = self
            .0
            .http
            .request(self.request(call, token.as_ref()).map_err(unsent)?)
            .await;
        let response = response.map_err(|error| answer::unanswered(self, call.what, error))?;
        let code = response.status().as_u16();
        let limit = if code == 200 { MAX_ANSWER } else { 1 << 20 };
        let body = Limited::new(response.into_body(), limit)
            .collect()
            .await
            .map_err(|error| {
                Failure::new(
                    self.error(ErrorKind::Unavailable, call.what, "the answer broke off")
                        .with_source(error),
                    Fate::Unknown,
                )
            })?;
        if code == 200 {
            return Ok(body.to_bytes());
        }
        let secrets = token
            .iter()
            .chain(call.body.as_ref().map(|(_, secret)| *secret))
            .map(ExposeSecret::expose_secret);
        let basic = self
            .0
            .basic_auth
            .iter()
            .filter_map(|header| header.to_str().ok());
        Err(answer::classify(
            self,
            call.what,
            code,
            &body.to_bytes(),
            secrets.chain(basic),
        ))
    }

    fn request(
        &self,
        call: &Call<'_>,
        token: Option<&SecretString>,
    ) -> Result<Request<Full<Bytes>>> {
        let Inner {
            base,
            datacenter,
            namespace,
            partition,
            ..
        } = &*self.0;
        let place = [
            ("dc", if call.local { "" } else { &**datacenter }),
            ("ns", &**namespace),
            ("partition", &**partition),
        ];
        let uri = with_params(
            format!("{base}{}", call.path),
            call.params.iter().chain(&place),
        );
        let mut request = Request::builder().method(&call.method).uri(uri);
        if let Some(token) = token {
            request = request.header(
                "x-consul-token",
                secret_header(token.expose_secret(), "Consul token")?,
            );
        }
        if let Some(basic) = &self.0.basic_auth {
            request = request.header(header::AUTHORIZATION, basic);
        }
        if call.body.is_some() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let body = call
            .body
            .as_ref()
            .map(|(json, _)| json.to_string())
            .unwrap_or_default();
        request.body(body.into()).map_err(|error| {
            self.error(ErrorKind::Invalid, call.what, "bad request")
                .with_source(error)
        })
    }

    fn error(&self, kind: ErrorKind, what: &str, why: &str) -> Error {
        Error::new(
            kind,
            format!("cannot {what} on Consul at {}: {why}", self.0.address),
        )
    }
}

impl Credential {
    /// A file is read for each request, so that rotating it needs no restart.
    async fn read(&self) -> Result<Option<SecretString>> {
        match self {
            Self::Anonymous => Ok(None),
            Self::Token(token) => Ok(Some(token.clone())),
            Self::File(path) => {
                let unreadable = |error| {
                    Error::invalid(format!(
                        "cannot read the Consul token file {}",
                        path.display()
                    ))
                    .with_source(error)
                };
                let text =
                    SecretString::from(tokio::fs::read_to_string(path).await.map_err(unreadable)?);
                match trimmed(text.expose_secret()) {
                    "" => Err(Error::invalid(format!(
                        "the Consul token file {} is empty",
                        path.display()
                    ))),
                    token => Ok(Some(token.into())),
                }
            }
        }
    }
}

/// Editors add a line end, and some a byte-order mark.
fn trimmed(secret: &str) -> &str {
    secret.trim_start_matches('\u{feff}').trim()
}

fn secret_header(secret: &str, what: &str) -> Result<HeaderValue> {
    let invalid = || Error::invalid(format!("invalid {what}: it must be one line of ASCII text"));
    let mut value = HeaderValue::from_str(secret)
        .ok()
        .filter(|_| secret.is_ascii())
        .ok_or_else(invalid)?;
    value.set_sensitive(true);
    Ok(value)
}

impl fmt::Debug for Consul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consul")
            .field("address", &self.0.address)
            .finish_non_exhaustive()
    }
}
