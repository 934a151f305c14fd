//! An auth method that sends each JWT to one API server in a TokenReview. The method authenticates
//! with its own JWT, the *reviewer's* JWT, which that same cluster has issued. So the reviewer's
//! JWT identifies the cluster.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::Value;

use super::{our_keys, require_cluster};
use crate::{Error, ErrorKind, Result, internal::names, pods::Identity, tokens::Trusts};

/// Kubernetes names a key by its hash. An external signer may use a short name such as `1`, which
/// two clusters could share.
const SHORTEST_KEY_ID: usize = 32;

/// The parts of the reviewer's JWT that are not secret.
#[derive(Debug, Default, PartialEq, Eq)]
struct Reviewer {
    key_id: Option<String>,
    account: Option<ReviewerAccount>,
}

#[derive(Debug, PartialEq, Eq)]
struct ReviewerAccount {
    namespace: String,
    name: String,
    uid: String,
}

/// Checks whether this cluster issued the reviewer's `jwt`. The signing key is checked before the
/// service account, because by default every pod may read the cluster's keys.
pub(crate) async fn compare_reviewer(jwt: &str, cluster: Option<&Identity>) -> Trusts {
    let reviewer = Reviewer::parse(jwt);
    let by_key = has_our_key(&reviewer, cluster).await;
    if let Ok(true) = by_key {
        return Trusts::OnlyThisCluster;
    }
    match (by_key, has_our_account(&reviewer, cluster).await) {
        (_, Ok(true)) => Trusts::OnlyThisCluster,
        (_, Ok(false)) => {
            let why = "the service account of its reviewer is not in this cluster";
            Trusts::AnotherCluster(why.into())
        }
        (Ok(_), Err(_)) => {
            let why = "its reviewer's JWT was signed with a key that this cluster does not have";
            Trusts::AnotherCluster(why.into())
        }
        (Err(no_key), Err(no_account)) => {
            let kind = if no_key.is_fatal() {
                &no_account
            } else {
                &no_key
            }
            .kind();
            let why = format!(
                "its reviewer cannot be checked by key ({}) or by service account ({})",
                no_key.message(),
                no_account.message(),
            );
            Trusts::OneCluster(Error::new(kind, why))
        }
    }
}

async fn has_our_key(reviewer: &Reviewer, cluster: Option<&Identity>) -> Result<bool> {
    let key_id = reviewer.key_id.as_ref().ok_or_else(|| names_no("key"))?;
    let ours = our_keys(cluster).await?;
    Ok(ours.keys.iter().any(|key| key.kid == *key_id))
}

async fn has_our_account(reviewer: &Reviewer, cluster: Option<&Identity>) -> Result<bool> {
    let account = reviewer.account.as_ref();
    let account = account.ok_or_else(|| names_no("service account"))?;
    let uid = require_cluster(cluster)?.service_account_uid(&account.namespace, &account.name);
    Ok(uid.await?.as_ref() == Some(&account.uid))
}

fn names_no(what: &str) -> Error {
    Error::new(ErrorKind::Halted, format!("the JWT names no {what}"))
}

impl Reviewer {
    /// The signature is not checked. Whoever can configure this JWT can delete tokens anyway.
    fn parse(jwt: &str) -> Self {
        let mut parts = jwt.trim().split('.').map(|part| {
            let json = URL_SAFE_NO_PAD.decode(part).unwrap_or_default();
            serde_json::from_slice::<Value>(&json).unwrap_or_default()
        });
        let header = parts.next().unwrap_or_default();
        let claims = parts.next().unwrap_or_default();
        let key_id = header["kid"].as_str();
        Self {
            key_id: key_id
                .filter(|id| id.len() >= SHORTEST_KEY_ID)
                .map(str::to_owned),
            account: ReviewerAccount::in_claims(&claims),
        }
    }
}

impl ReviewerAccount {
    /// A TokenRequest and a service account's Secret give these claims different names.
    fn in_claims(claims: &Value) -> Option<Self> {
        let claim = |requested: &str, in_secret: &str| {
            let in_secret = claims.get(format!("kubernetes.io/serviceaccount/{in_secret}"));
            let value = claims["kubernetes.io"].pointer(requested).or(in_secret)?;
            value.as_str().map(str::to_owned)
        };
        let account = Self {
            namespace: claim("/namespace", "namespace")?,
            name: claim("/serviceaccount/name", "service-account.name")?,
            uid: claim("/serviceaccount/uid", "service-account.uid")?,
        };
        names::namespace(&account.namespace).ok()?;
        names::subdomain("service account", &account.name).ok()?;
        Some(account)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(header: Value, claims: Value) -> Reviewer {
        let [header, claims] = [header, claims].map(|it| URL_SAFE_NO_PAD.encode(it.to_string()));
        Reviewer::parse(&format!("{header}.{claims}.c2lnbmF0dXJl\n"))
    }

    #[test]
    fn reads_the_jwt_of_a_service_accounts_secret() {
        let claims = json!({
            "kubernetes.io/serviceaccount/namespace": "consul",
            "kubernetes.io/serviceaccount/service-account.name": "reviewer",
            "kubernetes.io/serviceaccount/service-account.uid": "1",
        });
        let account = ReviewerAccount {
            namespace: "consul".into(),
            name: "reviewer".into(),
            uid: "1".into(),
        };
        assert_eq!(parse(json!({}), claims).account, Some(account));
    }

    #[test]
    fn a_short_key_id_an_impossible_name_and_nonsense_prove_nothing() {
        let account = json!({"name": "../secrets", "uid": "1"});
        let claims = json!({"kubernetes.io": {"namespace": "a", "serviceaccount": account}});
        assert_eq!(parse(json!({"kid": "key-1"}), claims), Reviewer::default());
        assert_eq!(parse(json!([]), json!(1)), Reviewer::default());
        for text in ["", ".", "é.é.é"] {
            assert_eq!(Reviewer::parse(text), Reviewer::default());
        }
    }
}
