//! Revokes the tokens of pods that are gone, and never the token of a pod that exists.
//!
//! ```no_run
//! use kube::runtime::controller::Action;
//! use kube_steady::{pods::Pods, tokens::{TokenReaper, TokenStore}};
//!
//! # async fn run(client: kube::Client, store: impl TokenStore) -> kube_steady::Result<Action> {
//! let pods = Pods::builder(client).namespaces(["shop"]).start();
//! let reaper = TokenReaper::new(store, pods);
//!
//! // In your reconcile function:
//! let report = reaper.sweep().await?; // a 403 comes back here, at once
//! Ok(report.action()) // requeue when a grace period ends
//! # }
//! ```
//!
//! The order makes it safe. Tokens are listed first, and a pod exists before its token does. So a
//! live read that starts after the list sees the pod of every listed token, unless it is gone.

mod history;
mod live_reads;
mod phase;
mod plan;
mod reaper;
pub(crate) mod single_flight;
mod wrong_cluster;

use std::sync::Arc;

use async_trait::async_trait;

pub use self::reaper::TokenReaper;
use crate::{Result, internal::forward::for_pointers, pods::PodRef};

/// A credential that was issued to a pod. It holds the handle that revokes it, never the secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    id: String,
    pod: Option<PodRef>,
    version: Option<String>,
}

impl Token {
    /// `id` is unique in the store, and appears in logs: an accessor or a row's key. A token with
    /// no `pod` is counted, and never revoked.
    pub fn new(id: impl Into<String>, pod: Option<PodRef>) -> Self {
        Self {
            id: id.into(),
            pod,
            version: None,
        }
    }

    /// Notes the version that was listed, for a store that can revoke conditionally.
    #[must_use]
    pub fn with_version(mut self, version: impl Into<String>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// The handle that revokes it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The pod that it was issued to.
    pub fn pod(&self) -> Option<&PodRef> {
        self.pod.as_ref()
    }

    /// The version that was listed.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }
}

/// One answer of [`TokenStore::list`], which the passes that overlap share.
struct TokenList {
    /// A list that began later has a higher number.
    number: u64,
    tokens: Arc<Vec<Token>>,
}

impl TokenList {
    /// The pod of each token that names one. A pod with several tokens comes several times.
    fn pods(&self) -> impl Iterator<Item = &PodRef> {
        self.tokens.iter().filter_map(Token::pod)
    }
}

/// Where tokens are kept: Consul, Vault, a SQL table.
///
/// ```
/// use std::{collections::BTreeMap, sync::Mutex};
/// use kube_steady::{Result, async_trait, pods::PodRef, tokens::{Token, TokenStore}};
///
/// struct Table(Mutex<BTreeMap<String, PodRef>>);
///
/// #[async_trait]
/// impl TokenStore for Table {
///     async fn list(&self) -> Result<Vec<Token>> {
///         let rows = self.0.lock().unwrap();
///         Ok(rows.iter().map(|(id, pod)| Token::new(id, Some(pod.clone()))).collect())
///     }
///
///     async fn revoke(&self, token: &Token) -> Result<()> {
///         self.0.lock().unwrap().remove(token.id());
///         Ok(())
///     }
/// }
/// ```
///
/// # Contract
///
/// - A token is issued only after its pod was created. All safety rests on this.
/// - `list` gives each token once, and only tokens that this cluster's pods were given. A list that
///   lags only delays a revoke. A failure is an `Err`, never an empty list.
/// - `revoke` is idempotent: a token that is already gone is `Ok`. It touches no other token.
/// - If a token can be handed to another pod, give it a [version](Token::with_version), and answer
///   [`Conflict`](crate::ErrorKind::Conflict) from `revoke` when that has changed.
/// - A refusal of the caller is [`Forbidden`](crate::ErrorKind::Forbidden) or
///   [`Unauthenticated`](crate::ErrorKind::Unauthenticated). No error holds a secret.
/// - Every future may be dropped at any await.
///
/// `testing::check_token_store` checks an implementation against this.
#[doc(alias = "Vault", alias = "backend")]
#[async_trait]
pub trait TokenStore: Send + Sync {
    /// Every token that the reaper is to judge.
    async fn list(&self) -> Result<Vec<Token>>;

    /// Revokes one token from an earlier list.
    #[doc(alias = "delete")]
    async fn revoke(&self, token: &Token) -> Result<()>;
}

for_pointers!(TokenStore {
    async fn list(&self) -> Result<Vec<Token>> {
        (**self).list().await
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        (**self).revoke(token).await
    }
});
