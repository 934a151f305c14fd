//! Lists the tokens of some auth methods. Tokens that another method of the same name issued are
//! left out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;

use super::{
    Consul,
    auth_method::{self, AuthMethod},
    decode::{DecodeError, ListDecoder, TokenInfo},
    request::{Caller, ConsulRequest},
};
use crate::{
    Error, ErrorKind, Result,
    pods::PodRef,
    tokens::{Issuer, Token},
};

/// How many auth methods are listed at once.
const CONCURRENCY: usize = 4;

/// Finds the pod that a token was issued to.
pub(super) type PodMapping = dyn Fn(&TokenInfo<'_>) -> Option<PodRef> + Send + Sync;

/// Which tokens to list, and how to read them.
#[derive(Clone)]
pub(super) struct TokenQuery {
    pub auth_methods: BTreeMap<String, Arc<Issuer>>,
    pub mapping: Arc<PodMapping>,
    warned_of_namespaces: Arc<AtomicBool>,
}

/// What is kept of one token in Consul's list.
pub(super) struct ListedToken {
    pub token: Token,
    /// Its Consul namespace. It is empty unless this is Consul Enterprise.
    pub namespace: Box<str>,
    is_global: bool,
}

impl TokenQuery {
    pub(super) fn new(consul: &Consul, auth_methods: BTreeSet<String>) -> Self {
        let with_issuer = |name: String| (name.clone(), auth_method::issuer(consul, &name));
        Self {
            auth_methods: auth_methods.into_iter().map(with_issuer).collect(),
            mapping: Arc::new(|token| token.pod()),
            warned_of_namespaces: Arc::default(),
        }
    }

    pub(super) async fn run(&self, consul: &Consul) -> Result<Vec<ListedToken>> {
        if self.auth_methods.is_empty() {
            return Err(Error::invalid("invalid auth methods: none was given"));
        }
        let count = AtomicUsize::new(0);
        let lists: Vec<_> = self
            .auth_methods
            .keys()
            .map(|name| self.list_method(consul, name, &count))
            .collect();
        stream::iter(lists).buffered(CONCURRENCY).try_concat().await
    }

    async fn list_method(
        &self,
        consul: &Consul,
        name: &str,
        count: &AtomicUsize,
    ) -> Result<Vec<ListedToken>> {
        auth_method::check_name(name)?;
        let mut tokens = self.download(consul, name, count).await?;

        // Deleting a method deletes its tokens, so a method that has tokens must exist.
        let may_not_exist = tokens.is_empty();
        let may_have_foreign_tokens = tokens.iter().any(|it| it.is_global);
        let is_enterprise = tokens.iter().any(|it| !it.namespace.is_empty());
        let may_have_unseen_tokens = is_enterprise && !consul.covers_all_namespaces();
        if !(may_not_exist || may_have_foreign_tokens || may_have_unseen_tokens) {
            return Ok(tokens);
        }

        let method = AuthMethod::read(consul, name).await?;
        // A secondary datacenter also lists the global tokens of the primary's method of the same
        // name, which may trust another cluster. The pods of those tokens would all look gone from
        // this cluster.
        if !method.issues_global_tokens {
            tokens.retain(|it| !it.is_global);
        }
        if method.spans_namespaces && !consul.covers_all_namespaces() {
            self.warn_of_namespaces(name);
        }
        Ok(tokens)
    }

    async fn download(
        &self,
        consul: &Consul,
        name: &str,
        count: &AtomicUsize,
    ) -> Result<Vec<ListedToken>> {
        let what = format!("list the tokens of auth method {name:?}");
        let method_namespace = consul.auth_method_namespace();
        let mut call = ConsulRequest::new(&what, Method::GET, "/v1/acl/tokens", Caller::Configured)
            .param("authmethod", name)
            .in_namespace(&consul.0.namespace)
            .timeout(consul.0.list_timeout);
        // Consul looks for the method in the namespace of the list, unless it is told otherwise.
        if consul.covers_all_namespaces() {
            call = call.param("authmethod-ns", method_namespace);
        }

        let issuer = &self.auth_methods[name];
        let mut tokens = Vec::new();
        let mut decoder = ListDecoder::new(count, |info| {
            // The filter is applied again here, in case a proxy has dropped the query parameter.
            if is_issued_by(info, name, method_namespace) {
                tokens.push(ListedToken {
                    token: Token::new(info.accessor_id(), (self.mapping)(info)).issued_by(issuer),
                    namespace: Box::from(&*info.namespace),
                    is_global: info.is_global(),
                });
            }
        });
        let undecodable = |error: DecodeError| {
            let kind = match error {
                DecodeError::TooManyTokens | DecodeError::TokenTooLarge => ErrorKind::Invalid,
                DecodeError::Malformed(_) => ErrorKind::Unavailable,
            };
            consul.error(kind, &what, &error.to_string())
        };
        consul
            .stream(call, |chunk| decoder.push(chunk).map_err(undecodable))
            .await
            .map_err(|failure| failure.needing_acl("read"))?;
        decoder.finish().map_err(undecodable)?;
        Ok(tokens)
    }

    /// This is a warning and not an error, since a reaper may be meant for one namespace only.
    fn warn_of_namespaces(&self, auth_method: &str) {
        if !self.warned_of_namespaces.swap(true, Relaxed) {
            tracing::warn!(
                auth_method,
                "this auth method puts tokens into other Consul namespaces, which are not listed; \
                 set the namespace (CONSUL_NAMESPACE) to \"*\" to cover them"
            );
        }
    }
}

fn is_issued_by(token: &TokenInfo<'_>, method: &str, method_namespace: &str) -> bool {
    // The community edition sends no namespace, and the client may have no namespace set.
    let namespace_is_known =
        !token.auth_method_namespace.is_empty() && !method_namespace.is_empty();
    if namespace_is_known
        && !token
            .auth_method_namespace
            .eq_ignore_ascii_case(method_namespace)
    {
        return false;
    }
    token.auth_method() == method
}
