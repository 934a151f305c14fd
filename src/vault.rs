//! Vault's tokens, as a [`TokenStore`](crate::tokens::TokenStore).
//!
//! It needs the feature `vault`. [The manual](crate::guide::vault) shows how to set Vault up.
//!
//! ```no_run
//! use kube_steady::{pods::Pods, tokens::TokenReaper, vault::Vault};
//!
//! # async fn run(client: kube::Client) -> kube_steady::Result<()> {
//! let tokens = Vault::from_env()?.tokens(["jwt"]);
//! let reaper = TokenReaper::new(tokens, Pods::builder(client).start());
//! println!("{}", reaper.sweep().await?);
//! # Ok(()) }
//! ```

mod accessors;
mod builder;
mod mount;
mod request;
mod store;

use std::{fmt, sync::Arc, time::Duration};

use http::HeaderMap;

pub use self::{builder::VaultBuilder, store::VaultTokens};
use crate::{
    Result,
    internal::http::{Credential, RemoteServer},
};

const PRODUCT: &str = "Vault";

/// A client for a Vault server or agent. Clones share its connections.
#[doc(alias = "VaultClient")]
#[derive(Clone)]
pub struct Vault(Arc<Inner>);

struct Inner {
    server: RemoteServer,
    credential: Credential,
    /// The headers of every request, beside the token.
    headers: HeaderMap,
    timeout: Duration,
}

impl Vault {
    /// A client set up from the `VAULT_*` variables. See [`VaultBuilder::from_env`].
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid), naming the variable or file that is wrong.
    pub fn from_env() -> Result<Self> {
        VaultBuilder::from_env()?.build()
    }

    /// Begins a client for the server at `address`: a URL with an optional path prefix, `host:port`
    /// for HTTPS, or `unix://path`. It reads no environment variable.
    pub fn builder(address: impl Into<String>) -> VaultBuilder {
        VaultBuilder::new(address.into())
    }

    /// The tokens that these auth mounts issued, as a [`TokenStore`](crate::tokens::TokenStore). Each
    /// is a mount of the type `jwt`, named as `vault auth list` shows it.
    pub fn tokens(&self, auth_mounts: impl IntoIterator<Item = impl Into<String>>) -> VaultTokens {
        VaultTokens::new(self, auth_mounts.into_iter().map(Into::into))
    }
}

impl fmt::Debug for Vault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vault")
            .field("address", &self.0.server.address().to_string())
            .finish_non_exhaustive()
    }
}
