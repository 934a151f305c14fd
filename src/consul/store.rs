//! The [`TokenStore`] over Consul's ACL API.
//!
//! Consul's answer to a delete does not always show that the token is gone, so a revoke takes these
//! steps:
//!
//! 1. Find the token's Consul namespace, from the last list if the client covers all namespaces.
//! 2. Send the delete.
//! 3. If Consul answers `true` and a datacenter is set, read the token to check that it is gone.
//! 4. If Consul answers that it cannot find the token, list the tokens again (a *relist*, in
//!    `list.rs`) to check that it is gone.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use http::Method;
use parking_lot::Mutex;

use super::{
    Consul, TokenInfo,
    list::TokenQuery,
    request::{Caller, ConsulRequest},
};
use crate::{
    Error, ErrorKind, Result,
    pods::PodRef,
    tokens::{Token, TokenStore, single_flight::SingleFlight, uuid::is_uuid},
};

/// The longest pause between two lists that revokes wait for.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The tokens of some auth methods. Made by [`Consul::tokens`].
///
/// `list` returns an [`Invalid`](ErrorKind::Invalid) error if the name of an auth method is empty
/// or unknown, because Consul itself would answer with every token or with none. More than
/// 1,000,000 tokens are an `Invalid` error too.
///
/// Global tokens are listed only for a method whose `TokenLocality` is `global`. Any other global
/// tokens were issued by the primary datacenter's method of the same name, which may trust another
/// cluster.
#[derive(Clone)]
pub struct ConsulTokens {
    consul: Consul,
    query: TokenQuery,
    last_list: Arc<Mutex<LastList>>,
    /// The lists that `revoke` makes for its own checks. Concurrent revokes share them.
    relists: Arc<SingleFlight<Arc<NamespaceByAccessor>>>,
}

/// The accessor IDs in one list, each with the token's Consul namespace.
type NamespaceByAccessor = HashMap<Box<str>, Box<str>>;

/// What `revoke` needs to know of the last list that the store returned.
#[derive(Default)]
struct LastList {
    index: NamespaceByAccessor,
    /// The number of the last relist that had started when this list ended.
    last_relist: u64,
}

impl ConsulTokens {
    pub(super) fn new(consul: Consul, auth_methods: BTreeSet<String>) -> Self {
        Self {
            query: TokenQuery::new(&consul, auth_methods),
            consul,
            last_list: Arc::default(),
            relists: Arc::new(SingleFlight::new()),
        }
    }

    /// Replaces the mapping from a token to its pod. A token that maps to `None` is always kept.
    #[must_use]
    pub fn map_pod(
        mut self,
        mapping: impl Fn(&TokenInfo<'_>) -> Option<PodRef> + Send + Sync + 'static,
    ) -> Self {
        self.query.mapping = Arc::new(mapping);
        self
    }

    /// The tokens in a relist whose number is higher than `too_old`.
    async fn relist(&self, too_old: u64) -> Result<Arc<NamespaceByAccessor>> {
        let request = || async {
            let mut index = NamespaceByAccessor::new();
            for listed in self.query.run(&self.consul).await? {
                index.insert(listed.token.id().into(), listed.namespace);
            }
            Ok(Arc::new(index))
        };
        let relist = self.relists.get(too_old, LONGEST_PAUSE, request).await?;
        Ok(relist.value)
    }

    /// The namespace that a delete of this token must name, or `None` if the token is gone.
    async fn namespace_of(&self, id: &str) -> Result<Option<Box<str>>> {
        if !self.consul.covers_all_namespaces() {
            return Ok(Some(self.consul.0.namespace.as_str().into()));
        }
        if let Some(namespace) = self.last_list.lock().index.get(id) {
            return Ok(Some(namespace.clone()));
        }
        let index = self.relist(self.relists.last_started()).await?;
        Ok(index.get(id).cloned())
    }

    /// Whether a list shows that the token has gone.
    async fn is_unlisted(&self, id: &str) -> Result<bool> {
        let before_now = self.relists.last_started();
        // A token never comes back. So if the token was in our last list, any relist since then can
        // show that it has gone. A single relist then serves all the revokes of a pass.
        if let Some(too_old) = self.last_relist_when_listed(id)
            && let Ok(index) = self.relist(too_old).await
            && !index.contains_key(id)
        {
            return Ok(true);
        }
        // Only a relist that began after the delete can show that the token still exists.
        let index = self.relist(before_now).await?;
        Ok(!index.contains_key(id))
    }

    fn last_relist_when_listed(&self, id: &str) -> Option<u64> {
        let last_list = self.last_list.lock();
        let was_listed = last_list.index.contains_key(id);
        was_listed.then_some(last_list.last_relist)
    }

    /// Whether the token can still be read in the configured datacenter.
    async fn exists(&self, id: &str, namespace: &str) -> Result<bool> {
        let what = format!("check that token {id} is gone");
        let path = format!("/v1/acl/token/{id}");
        let call = ConsulRequest::new(&what, Method::GET, &path, Caller::Configured)
            .in_namespace(namespace);
        // The answer holds the token's secret, so it is not kept.
        match self.consul.stream(call, |_unread| Ok(())).await {
            Ok(()) => Ok(true),
            Err(failure) if failure.is_acl_not_found() => Ok(false),
            Err(failure) => Err(failure.needing_acl("read")),
        }
    }

    /// The error for a token that is still there after its delete was answered.
    fn still_there(&self, what: &str) -> Error {
        let datacenter = &self.consul.0.datacenter;
        if datacenter.is_empty() {
            let why = "Consul says that it cannot find the token, but still lists the token";
            return self.consul.error(ErrorKind::Unavailable, what, why);
        }
        let why = format!(
            "it is still in datacenter {datacenter:?}, because Consul sends a delete to the \
             agent's own datacenter; use an agent in {datacenter:?}"
        );
        self.consul.error(ErrorKind::Invalid, what, &why)
    }
}

#[async_trait]
impl TokenStore for ConsulTokens {
    async fn list(&self) -> Result<Vec<Token>> {
        let listed = self.query.run(&self.consul).await?;
        let mut tokens = Vec::with_capacity(listed.len());
        let mut index = NamespaceByAccessor::with_capacity(listed.len());
        for listed in listed {
            index.insert(listed.token.id().into(), listed.namespace);
            tokens.push(listed.token);
        }
        *self.last_list.lock() = LastList {
            index,
            last_relist: self.relists.last_started(),
        };
        Ok(tokens)
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let id = token.id();
        // An ID that is not a UUID could address another endpoint, such as `/v1/acl/token/self`.
        if !is_uuid(id) {
            let message = "invalid token: its ID is not a Consul accessor ID";
            return Err(Error::invalid(message));
        }
        let Some(namespace) = self.namespace_of(id).await? else {
            return Ok(());
        };
        let what = format!("revoke token {id}");
        let path = format!("/v1/acl/token/{id}");
        let call = ConsulRequest::new(&what, Method::DELETE, &path, Caller::Configured)
            .in_namespace(&namespace);
        let is_gone = match self.consul.send(call).await {
            Ok(body) if body.trim_ascii() != b"true" => {
                let why = "the answer does not confirm the delete";
                return Err(self.consul.error(ErrorKind::Unavailable, &what, why));
            }
            Ok(_) if self.consul.0.datacenter.is_empty() => true,
            // Consul ignores the datacenter of a delete, and answers `true` even if it finds no
            // token.
            Ok(_) => !self.exists(id, &namespace).await?,
            // Consul gives the same answer when the caller's own token was revoked. In that case
            // the list fails, so the two cases can be distinguished.
            Err(failure) if failure.is_nothing_to_delete() => self.is_unlisted(id).await?,
            Err(failure) => return Err(failure.needing_acl("write")),
        };
        if is_gone {
            Ok(())
        } else {
            Err(self.still_there(&what))
        }
    }
}

impl fmt::Debug for ConsulTokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsulTokens")
            .field("consul", &self.consul)
            .field("auth_methods", &self.query.auth_methods.keys())
            .finish()
    }
}
