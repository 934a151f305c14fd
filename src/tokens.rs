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
//! The order of the reads makes this safe. The reaper lists the tokens first, and then reads their
//! pods *live*: from the API server, not from a cache. A pod exists before its token does, so that
//! read finds the pod of every listed token, unless the pod is gone. This holds only in the pod's
//! own cluster, so the reaper also needs proof that a token belongs to this cluster.
//!
//! The manual has [the rules](crate::guide::tokens), and how the same reaper serves
//! [owners of any kind](crate::guide::owners).

mod history;
mod issuer;
mod live_reads;
mod phase;
mod plan;
mod proof;
mod reaper;
pub(crate) mod single_flight;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod trust;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod uuid;

use std::sync::Arc;

use async_trait::async_trait;

#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) use self::issuer::Configuration;
pub(crate) use self::issuer::{Issuer, Trusts};
use self::plan::OwnedToken;
pub use self::reaper::TokenReaper;
use crate::{
    Reason, Report, Result,
    internal::forward::for_pointers,
    pods::{GroupKind, Owner, PodRef},
};

/// A credential that was issued to a pod, or anything else outside Kubernetes that was made for an
/// object. A `Token` holds only the ID that is needed to revoke it, never the secret.
#[derive(Clone, Debug)]
pub struct Token {
    id: String,
    holder: Option<Holder>,
    version: Option<String>,
    /// `None` for a token of the user's own store.
    issuer: Option<Arc<Issuer>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Holder {
    Pod(PodRef),
    Owner(Box<Owner>),
}

impl Token {
    /// A token that was issued to `pod`. `id` must be unique in the store, such as an accessor or a
    /// row's key. It appears in logs, so it must not be a secret. A token with no `pod` is counted
    /// in the report, and never revoked.
    pub fn new(id: impl Into<String>, pod: Option<PodRef>) -> Self {
        Self {
            id: id.into(),
            holder: pod.map(Holder::Pod),
            version: None,
            issuer: None,
        }
    }

    /// An external object, such as a database, that was made for a Kubernetes object of any kind. A
    /// reaper considers it only if the reaper's inventory is of the owner's kind. A token with no
    /// `owner` is counted in the report, and never revoked.
    pub fn owned_by(id: impl Into<String>, owner: Option<Owner>) -> Self {
        Self {
            holder: owner.map(|owner| Holder::Owner(Box::new(owner))),
            ..Self::new(id, None)
        }
    }

    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) fn issued_by(mut self, issuer: &Arc<Issuer>) -> Self {
        self.issuer = Some(issuer.clone());
        self
    }

    /// Records the version that the token had when it was listed, so that the store can make the
    /// revoke conditional on that version.
    #[must_use]
    pub fn with_version(mut self, version: impl Into<String>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// The ID by which the store revokes the token.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The pod that the token was issued to.
    pub fn pod(&self) -> Option<&PodRef> {
        match self.holder.as_ref()? {
            Holder::Pod(pod) => Some(pod),
            Holder::Owner(owner) => owner.kind.is_pod().then_some(&owner.object),
        }
    }

    /// The owner that was given to [`owned_by`](Self::owned_by).
    pub fn owner(&self) -> Option<&Owner> {
        match self.holder.as_ref()? {
            Holder::Pod(_) => None,
            Holder::Owner(owner) => Some(owner),
        }
    }

    /// The version that was listed.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The object that the token belongs to, if that object is of `kind`.
    fn owner_of_kind(&self, kind: &GroupKind) -> Option<&PodRef> {
        match self.holder.as_ref()? {
            Holder::Pod(pod) => kind.is_pod().then_some(pod),
            Holder::Owner(owner) => (owner.kind == *kind).then_some(&owner.object),
        }
    }

    /// The UID of the cluster that the token's owner records, if any.
    fn cluster_uid(&self) -> Option<&str> {
        self.owner()?.cluster_uid()
    }
}

/// Tokens are equal if their IDs, owners and versions are, whichever store listed them.
impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.holder == other.holder && self.version == other.version
    }
}

impl Eq for Token {}

/// The result of one call of [`TokenStore::list`]. Passes that run at the same time share it.
struct TokenList {
    /// A list that began later has a higher number.
    number: u64,
    tokens: Arc<Vec<Token>>,
    /// The kind of owner that the reaper judges.
    kind: GroupKind,
}

impl TokenList {
    /// The tokens that have an owner of the reaper's kind.
    fn owned(&self) -> impl Iterator<Item = OwnedToken<'_>> {
        self.tokens
            .iter()
            .filter_map(|token| OwnedToken::new(token, &self.kind))
    }
}

/// Reports `count` tokens that are all kept for the same reason. They get a single entry, because
/// other clusters may have thousands of tokens in the store.
fn summarize(report: &mut Report, reason: Reason, count: usize, why: &str) {
    if count > 0 {
        let noun = if count == 1 { "token" } else { "tokens" };
        report.push(reason, format!("{count} {noun}"), why);
        report.tally(reason, count - 1);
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
/// - A token is issued only after its pod or owner was created. All safety rests on this.
/// - `list` returns each token once. A stale list is safe, and only delays a revoke. A failure is
///   an `Err`, never an empty list.
/// - All tokens belong to one cluster, except for those whose [`Owner`] records its cluster. So if
///   the reaper sees one token's pod UID in this cluster, it takes all the tokens for this
///   cluster's. Give UIDs where you can.
/// - `revoke` is idempotent: a token that is already gone is `Ok`. It touches no other token.
/// - If a token's ID can be reused for another pod, even a pod of the same name, give the token a
///   [version](Token::with_version). Return [`Conflict`](crate::ErrorKind::Conflict) from `revoke`
///   when the version has changed.
/// - If the store denies access, return [`Forbidden`](crate::ErrorKind::Forbidden) or
///   [`Unauthenticated`](crate::ErrorKind::Unauthenticated). No error may contain a secret.
/// - Every future may be dropped at any await.
///
/// `testing::check_token_store` checks an implementation against this contract.
#[doc(alias = "backend")]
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
