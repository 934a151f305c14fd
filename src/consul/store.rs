//! The [`TokenStore`] over Consul's ACL API.

use std::{borrow::Cow, collections::BTreeSet, fmt, sync::Arc};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde::Deserialize;

use super::{Call, Caller, Consul, answer::Failure, description};
use crate::{
    Error, ErrorKind, Result,
    internal::text::decode_failure,
    pods::PodRef,
    tokens::{Token, TokenStore},
};

type Mapping = dyn Fn(&TokenInfo<'_>) -> Option<PodRef> + Send + Sync;

/// The tokens of some auth methods. Made by [`Consul::tokens`].
///
/// An auth method that is empty or does not exist is an [`Invalid`](ErrorKind::Invalid) error from
/// `list`: Consul itself would answer with every token, or with none.
#[derive(Clone)]
pub struct ConsulTokens {
    consul: Consul,
    auth_methods: BTreeSet<String>,
    mapping: Arc<Mapping>,
}

/// One token in Consul's list, for [`ConsulTokens::map_pod`]. Newer versions list the secret too;
/// it is never read.
#[derive(Debug, Deserialize)]
pub struct TokenInfo<'a> {
    #[serde(borrow, rename = "AccessorID")]
    accessor_id: Cow<'a, str>,
    #[serde(borrow, default, rename = "Description")]
    description: Cow<'a, str>,
    #[serde(borrow, default, rename = "AuthMethod")]
    auth_method: Cow<'a, str>,
}

impl TokenInfo<'_> {
    /// The accessor ID.
    pub fn accessor_id(&self) -> &str {
        &self.accessor_id
    }

    /// The description, into which Consul puts the meta of the login.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// The auth method that issued it.
    pub fn auth_method(&self) -> &str {
        &self.auth_method
    }

    /// The default mapping: the meta `pod` (`namespace/name`) and, if it is a UUID, `pod-uid`, as
    /// consul-k8s and [`Login::pod`](super::Login::pod) write them.
    pub fn pod(&self) -> Option<PodRef> {
        description::pod(&self.description)
    }
}

impl ConsulTokens {
    pub(super) fn new(consul: Consul, auth_methods: BTreeSet<String>) -> Self {
        Self {
            consul,
            auth_methods,
            mapping: Arc::new(|token| token.pod()),
        }
    }

    /// Replaces the mapping from a token to its pod. A token that maps to `None` is always kept.
    #[must_use]
    pub fn map_pod(
        mut self,
        mapping: impl Fn(&TokenInfo<'_>) -> Option<PodRef> + Send + Sync + 'static,
    ) -> Self {
        self.mapping = Arc::new(mapping);
        self
    }

    async fn list_method(&self, method: &str) -> Result<Vec<Token>> {
        check_auth_method(method)?;
        let what = format!("list the tokens of auth method {method:?}");
        let call = Call {
            params: &[("authmethod", method)],
            ..Call::new(&what, Method::GET, "/v1/acl/tokens", Caller::Configured)
        };
        let body = self
            .consul
            .send(call)
            .await
            .map_err(|failure| needs(failure, "read"))?;
        let listed: Option<Vec<TokenInfo<'_>>> =
            serde_json::from_slice(&body).map_err(|error| {
                self.consul.error(
                    ErrorKind::Unavailable,
                    &what,
                    &format!("the answer is no token list: {}", decode_failure(&error)),
                )
            })?;
        // Checked again, in case something on the way dropped the filter.
        let ours = listed
            .iter()
            .flatten()
            .filter(|token| token.auth_method == method);
        let tokens: Vec<Token> = ours
            .map(|token| Token::new(&*token.accessor_id, (self.mapping)(token)))
            .collect();
        // Deleting a method deletes its tokens, so only an empty list leaves its existence open.
        if tokens.is_empty() {
            self.check_exists(method).await?;
        }
        Ok(tokens)
    }

    async fn check_exists(&self, method: &str) -> Result<()> {
        let (what, path) = (
            format!("read auth method {method:?}"),
            format!("/v1/acl/auth-method/{method}"),
        );
        match self
            .consul
            .send(Call::new(&what, Method::GET, &path, Caller::Configured))
            .await
        {
            // Consul finds a method in any case of letters, but its tokens only in the right one.
            Ok(body) => {
                match serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default()["Name"]
                    .as_str()
                {
                    Some(name) if name == method => Ok(()),
                    Some(name) if name.eq_ignore_ascii_case(method) => Err(self.consul.error(
                        ErrorKind::Invalid,
                        &what,
                        &format!("it is spelt {name:?}"),
                    )),
                    _ => Err(self.consul.error(
                        ErrorKind::Unavailable,
                        &what,
                        "the answer is not that auth method",
                    )),
                }
            }
            Err(failure) if failure.code() == Some(404) => {
                Err(self
                    .consul
                    .error(ErrorKind::Invalid, &what, "there is no such auth method"))
            }
            Err(failure) => Err(needs(failure, "read")),
        }
    }
}

#[async_trait]
impl TokenStore for ConsulTokens {
    async fn list(&self) -> Result<Vec<Token>> {
        if self.auth_methods.is_empty() {
            return Err(Error::invalid("invalid auth methods: none was given"));
        }
        let lists: Vec<_> = self
            .auth_methods
            .iter()
            .map(|method| self.list_method(method))
            .collect();
        stream::iter(lists).buffered(4).try_concat().await
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        let id = token.id();
        if !description::is_uuid(id) {
            return Err(Error::invalid(
                "invalid token: its id is no Consul accessor ID",
            ));
        }
        let (what, path) = (format!("revoke token {id}"), format!("/v1/acl/token/{id}"));
        match self
            .consul
            .send(Call::new(&what, Method::DELETE, &path, Caller::Configured))
            .await
        {
            Ok(body) if body.trim_ascii() == b"true" => Ok(()),
            Ok(_) => Err(self.consul.error(
                ErrorKind::Unavailable,
                &what,
                "the answer does not confirm it",
            )),
            // From 1.15 on. A caller whose own token was revoked is told the same, but cannot list.
            Err(failure) if failure.says("Cannot find token to delete") => {
                let still_listed = self.list().await?.iter().any(|listed| listed.id() == id);
                if still_listed {
                    Err(self.consul.error(
                        ErrorKind::Unavailable,
                        &what,
                        "it was not found, yet is still listed",
                    ))
                } else {
                    Ok(())
                }
            }
            Err(failure) => Err(needs(failure, "write")),
        }
    }
}

/// Says which policy rule is missing.
fn needs(failure: Failure, level: &str) -> Error {
    match failure.error.kind() {
        ErrorKind::Forbidden => Error::new(
            ErrorKind::Forbidden,
            format!(
                "{}; the token needs acl = \"{level}\"",
                failure.error.message()
            ),
        ),
        _ => failure.error,
    }
}

/// Consul's own rule for the name, which also keeps it safe in a path.
pub(super) fn check_auth_method(name: &str) -> Result<()> {
    if (1..=128).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "invalid auth method {name:?}: it must be 1 to 128 letters, digits, '-' and '_'"
    )))
}

impl fmt::Debug for ConsulTokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsulTokens")
            .field("consul", &self.consul)
            .field("auth_methods", &self.auth_methods)
            .finish()
    }
}
