//! The name of an auth method, and what its definition says about its tokens.

use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use serde_json::Value;

use super::{
    Consul,
    request::{Caller, ConsulRequest},
};
use crate::{
    Error, ErrorKind, Result,
    pods::Identity,
    tokens::{
        Configuration, Issuer, Trusts,
        trust::{PublicKeySource, compare_keys, compare_reviewer},
    },
};

/// The part of an auth method that decides which tokens it issued, and which clusters it trusts.
/// This type has no `Debug`, because the configuration holds the reviewer's JWT.
pub(super) struct AuthMethod {
    /// Whether its tokens are replicated to every datacenter. Consul allows that only for a method
    /// of the primary datacenter.
    pub issues_global_tokens: bool,
    /// Whether it puts tokens into other Consul namespaces than its own.
    pub spans_namespaces: bool,
    is_kubernetes: bool,
    config: Value,
}

impl AuthMethod {
    /// Returns [`Invalid`](ErrorKind::Invalid) if there is no method of exactly this name.
    pub(super) async fn read(consul: &Consul, name: &str) -> Result<Self> {
        let what = format!("read auth method {name:?}");
        let error = |kind, why: &str| consul.error(kind, &what, why);
        let path = format!("/v1/acl/auth-method/{name}");
        let call = ConsulRequest::new(&what, Method::GET, &path, Caller::Configured)
            .in_namespace(consul.auth_method_namespace());
        let body = match consul.send(call).await {
            Ok(body) => body,
            Err(failure) if failure.code() == Some(404) => {
                return Err(error(ErrorKind::Invalid, "there is no such auth method"));
            }
            Err(failure) => return Err(failure.needing_acl("read")),
        };

        let mut method: Value = serde_json::from_slice(&body).unwrap_or_default();
        let found = method["Name"].as_str().unwrap_or_default();
        if !found.eq_ignore_ascii_case(name) {
            let why = "the answer is not that auth method";
            return Err(error(ErrorKind::Unavailable, why));
        }
        // Consul ignores case when it looks up a method, but not when it lists the method's tokens.
        if found != name {
            return Err(error(ErrorKind::Invalid, &format!("it is spelt {found:?}")));
        }
        let mirrors_namespaces = method["Config"]["MapNamespaces"] == true;
        let has_namespace_rules = !method["NamespaceRules"][0].is_null();
        Ok(Self {
            issues_global_tokens: method["TokenLocality"] == "global",
            spans_namespaces: mirrors_namespaces || has_namespace_rules,
            is_kubernetes: method["Type"] == "kubernetes",
            config: method["Config"].take(),
        })
    }
}

/// The [`Issuer`] of the tokens of the auth method `name`.
pub(super) fn issuer(consul: &Consul, name: &str) -> Arc<Issuer> {
    let method = NamedMethod {
        consul: consul.clone(),
        name: name.to_owned(),
    };
    Issuer::new(format!("Consul's auth method {name:?}"), method)
}

struct NamedMethod {
    consul: Consul,
    name: String,
}

#[async_trait]
impl Configuration for NamedMethod {
    async fn compare(&self, cluster: Option<&Identity>) -> Result<Trusts> {
        let method = AuthMethod::read(&self.consul, &self.name).await?;
        let config = &method.config;
        if method.is_kubernetes {
            let jwt = config["ServiceAccountJWT"].as_str().unwrap_or_default();
            return Ok(compare_reviewer(jwt, cluster).await);
        }
        // The types `jwt` and `oidc`, from Consul 1.8 on.
        let sources: Vec<PublicKeySource> = PublicKeySource::pems(&config["JWTValidationPubKeys"])
            .chain(PublicKeySource::key_set(
                &config["JWKSURL"],
                &config["JWKSCACert"],
            ))
            .chain(PublicKeySource::issuer(
                &config["OIDCDiscoveryURL"],
                &config["OIDCDiscoveryCACert"],
            ))
            .collect();
        compare_keys(&sources, cluster).await
    }
}

/// Applies Consul's own rule for the name of an auth method. A valid name is also safe in a URL
/// path.
pub(super) fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if (1..=128).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "invalid auth method {name:?}: it must be 1 to 128 letters, digits, '-' and '_'"
    )))
}
