//! An auth mount: its name, its type, and the keys that it trusts.

use std::{fmt::Write, sync::Arc};

use async_trait::async_trait;
use serde_json::Value;

use super::{Vault, request::NO_DETAILS};
use crate::{
    Error, ErrorKind, Result,
    pods::Identity,
    tokens::{
        Configuration, Issuer, Trusts,
        trust::{PublicKeySource, compare_keys},
    },
};

const NOT_KUBERNETES: &str = "the kubernetes auth method records only the service account in a \
                              token and never the pod, so nothing shows when a token's pod is \
                              gone. Let the pods log in through a jwt mount, whose role maps the \
                              pod's claims to metadata";

#[derive(Clone)]
pub(super) struct Mount {
    vault: Vault,
    pub name: String,
    /// What to add to the message of a `Forbidden` error.
    advice: Arc<str>,
}

impl Mount {
    pub(super) fn new(vault: &Vault, name: String, advice: Arc<str>) -> Self {
        let vault = vault.clone();
        Self {
            vault,
            name,
            advice,
        }
    }

    pub(super) fn issuer(&self) -> Arc<Issuer> {
        Issuer::new(format!("Vault's auth mount {:?}", self.name), self.clone())
    }

    /// Whether a token with this `path` came from a login to this mount. Whoever may create a token
    /// can give it any metadata, but cannot choose its path.
    pub(super) fn has_issued(&self, path: &str) -> bool {
        let mount = path
            .strip_prefix("auth/")
            .and_then(|it| it.strip_suffix("/login"));
        mount == Some(&self.name)
    }

    /// The mount's configuration. It returns [`Invalid`](ErrorKind::Invalid) if there is no `jwt`
    /// mount of this name.
    pub(super) async fn read(&self) -> Result<Value> {
        check_name(&self.name)?;
        let what = format!("use auth mount {:?}", self.name);
        let invalid = |why: &str| Err(self.vault.error(ErrorKind::Invalid, &what, why));
        let path = format!("auth/{}/config", self.name);
        let config: Value = match self.vault.send(&what, &path, None).await {
            Ok(body) => self.vault.decode(&what, &body)?,
            Err(failure) if failure.says("no handler for route") => {
                return invalid("there is no such mount; `vault auth list` shows the names");
            }
            Err(failure) if failure.code() == Some(404) && failure.says(NO_DETAILS) => {
                return invalid(&format!(
                    "it has no configuration yet. It must be a jwt mount, because {NOT_KUBERNETES}"
                ));
            }
            Err(failure) if failure.says("unsupported path") => Value::Null,
            Err(failure) => return Err(failure.if_forbidden(&self.advice)),
        };
        if config.get("kubernetes_host").is_some() {
            return invalid(NOT_KUBERNETES);
        }
        if config.get("jwt_validation_pubkeys").is_none() {
            return invalid("it is not a jwt mount, and only the tokens of those can name a pod");
        }
        Ok(config)
    }
}

#[async_trait]
impl Configuration for Mount {
    async fn compare(&self, cluster: Option<&Identity>) -> Result<Trusts> {
        let config = self.read().await?;
        let pairs = config["jwks_pairs"].as_array().into_iter().flatten();
        let key_set = |it: &Value| PublicKeySource::key_set(&it["jwks_url"], &it["jwks_ca_pem"]);
        let issuer = PublicKeySource::issuer(
            &config["oidc_discovery_url"],
            &config["oidc_discovery_ca_pem"],
        );
        let sources: Vec<PublicKeySource> =
            PublicKeySource::pems(&config["jwt_validation_pubkeys"])
                .chain(pairs.chain([&config]).filter_map(key_set))
                .chain(issuer)
                .collect();
        compare_keys(&sources, cluster).await
    }
}

/// The advice for a user whose token lacks a capability. The advice contains the whole policy, so
/// that the user has to write the policy only once.
pub(super) fn advice<'a>(mounts: impl IntoIterator<Item = &'a String>) -> Arc<str> {
    let mut advice = String::from(
        r#"grant it with this policy:
path "auth/token/accessors" { capabilities = ["list", "sudo"] }
path "auth/token/lookup-accessor" { capabilities = ["update"] }
path "auth/token/revoke-accessor" { capabilities = ["update"] }"#,
    );
    for name in mounts.into_iter().filter(|name| check_name(name).is_ok()) {
        let _infallible = write!(
            advice,
            "\npath \"auth/{name}/config\" {{ capabilities = [\"read\"] }}"
        );
    }
    advice.into()
}

/// Allows only the characters that need no escaping, either in a URL or in a policy.
fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:@".contains(&byte);
    let is_segment = |it: &str| !matches!(it, "" | "." | "..") && it.bytes().all(is_allowed);
    if name.split('/').all(is_segment) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "invalid auth mount {name:?}: it must be a path of letters, digits and any of \"-_.:@\""
    )))
}
