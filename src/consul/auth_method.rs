//! The name of an auth method, and what its definition says about its tokens.

use http::Method;
use serde_json::Value;

use super::{
    Consul,
    request::{Call, Caller},
};
use crate::{Error, ErrorKind, Result};

/// The part of an auth method that decides which tokens are its own.
pub(super) struct AuthMethod {
    /// Whether its tokens are replicated to every datacenter. Consul allows that only for a method
    /// of the primary datacenter.
    pub issues_global_tokens: bool,
    /// Whether it puts tokens into other Consul namespaces than its own.
    pub spans_namespaces: bool,
}

impl AuthMethod {
    /// Returns [`Invalid`](ErrorKind::Invalid) if there is no method of exactly this name.
    pub(super) async fn read(consul: &Consul, name: &str) -> Result<Self> {
        let what = format!("read auth method {name:?}");
        let error = |kind, why: &str| consul.error(kind, &what, why);
        let path = format!("/v1/acl/auth-method/{name}");
        let call = Call::new(&what, Method::GET, &path, Caller::Configured)
            .in_namespace(consul.auth_method_namespace());
        let body = match consul.send(call).await {
            Ok(body) => body,
            Err(failure) if failure.code() == Some(404) => {
                return Err(error(ErrorKind::Invalid, "there is no such auth method"));
            }
            Err(failure) => return Err(failure.needing_acl("read")),
        };

        let method: Value = serde_json::from_slice(&body).unwrap_or_default();
        let found = method["Name"].as_str().unwrap_or_default();
        if !found.eq_ignore_ascii_case(name) {
            let why = "the answer is not that auth method";
            return Err(error(ErrorKind::Unavailable, why));
        }
        // Consul finds a method in any case of letters, but its tokens only in the right one.
        if found != name {
            return Err(error(ErrorKind::Invalid, &format!("it is spelt {found:?}")));
        }
        let mirrors_namespaces = method["Config"]["MapNamespaces"] == true;
        let has_namespace_rules = !method["NamespaceRules"][0].is_null();
        Ok(Self {
            issues_global_tokens: method["TokenLocality"] == "global",
            spans_namespaces: mirrors_namespaces || has_namespace_rules,
        })
    }
}

/// Applies Consul's own rule for the name, which also makes it safe in a path.
pub(super) fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if (1..=128).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "invalid auth method {name:?}: it must be 1 to 128 letters, digits, '-' and '_'"
    )))
}
