//! Consul's ACL tokens: a [`TokenStore`](crate::tokens::TokenStore), and a login that is never
//! followed by `403 (ACL not found)`.
//!
//! It needs the feature `consul`.
//!
//! ```no_run
//! use kube_steady::{consul::{Consul, Login}, pods::{PodRef, Pods}, tokens::TokenReaper};
//!
//! # async fn run(client: kube::Client, jwt: &str) -> kube_steady::Result<()> {
//! let consul = Consul::from_env()?;
//!
//! // In a pod: the token works on the local agent as soon as this returns.
//! let pod = PodRef::new("shop", "web-0")?;
//! let token = consul.login(Login::new("k8s-auth", jwt).pod(&pod)).await?;
//!
//! // In the operator: revoke it once that pod is gone.
//! let reaper = TokenReaper::new(consul.tokens(["k8s-auth"]), Pods::builder(client).start());
//! println!("{}", reaper.sweep().await?);
//! # Ok(()) }
//! ```

mod answer;
mod auth_method;
mod barrier;
mod builder;
mod decode;
pub(crate) mod description;
mod list;
mod login;
mod request;
mod store;

use std::{fmt, sync::Arc, time::Duration};

use http::HeaderValue;

pub use self::{
    builder::ConsulBuilder,
    decode::TokenInfo,
    login::{AclToken, Login},
    store::ConsulTokens,
};
use crate::{
    Error, ErrorKind, Result,
    internal::http::{Credential, RemoteServer},
};

const PRODUCT: &str = "Consul";

/// A client for one Consul agent. Clones share its connections.
#[doc(alias = "Client", alias = "ConsulClient")]
#[derive(Clone)]
pub struct Consul(Arc<Inner>);

struct Inner {
    server: RemoteServer,
    credential: Credential,
    basic_auth: Option<HeaderValue>,
    /// This field and the next two are empty if the user has not set them. Consul then uses its
    /// defaults.
    datacenter: String,
    namespace: String,
    partition: String,
    timeout: Duration,
    list_timeout: Duration,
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
    /// A reaper reads each method's configuration, to prove that the method trusts the reaper's
    /// cluster.
    pub fn tokens(
        &self,
        auth_methods: impl IntoIterator<Item = impl Into<String>>,
    ) -> ConsulTokens {
        let auth_methods = auth_methods.into_iter().map(Into::into).collect();
        ConsulTokens::new(self.clone(), auth_methods)
    }

    /// Whether the namespace is Consul Enterprise's wildcard.
    fn covers_all_namespaces(&self) -> bool {
        self.0.namespace == "*"
    }

    /// The Consul namespace that holds the auth methods.
    fn auth_method_namespace(&self) -> &str {
        // A method that mirrors Kubernetes namespaces is kept in `default`.
        if self.covers_all_namespaces() {
            "default"
        } else {
            &self.0.namespace
        }
    }

    /// An error that names the agent. `what` is what was being done, as in "log out".
    fn error(&self, kind: ErrorKind, what: &str, why: &str) -> Error {
        self.0.server.error(kind, what, why)
    }
}

impl fmt::Debug for Consul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consul")
            .field("address", &self.0.server.address().to_string())
            .finish_non_exhaustive()
    }
}
