//! Keeps one key in Consul for each `Account`, and leaves none behind.

use std::{sync::Arc, time::Duration};

use kube::{CustomResource, ResourceExt, runtime::controller::Action};
use kube_steady::{
    Driver, Error, ErrorKind, Operator, Report, Result, async_trait,
    pods::{Owner, Owners},
    scope,
    tokens::{Token, TokenStore},
    write::{Cleanup, Finalizer},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::kv::{Entry, Kv};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
#[kube(
    group = "steady.example.com",
    version = "v1",
    kind = "Account",
    namespaced
)]
pub struct AccountSpec {
    pub plan: String,
}

pub fn install(operator: &Operator, kv: Kv, grace: Duration) {
    let reaper = operator.reaper_for::<Account, _>(kv.clone()).grace(grace);
    let owners = reaper.inventory().clone();
    operator.reap(reaper);

    let finalizer = operator.finalizer("steady.example.com/consul-key");
    let driver = Driver::new(&operator.cache::<Account>().start());
    operator.drive(
        driver,
        reconcile,
        Arc::new(State {
            kv,
            owners,
            finalizer,
        }),
    );
}

struct State {
    kv: Kv,
    owners: Owners<Account>,
    finalizer: Finalizer<Account>,
}

async fn reconcile(account: Arc<Account>, state: Arc<State>) -> Result<Action> {
    let State {
        kv,
        owners,
        finalizer,
    } = &*state;
    // The key follows from the name alone, so a retry or a restored Account finds it again.
    let key = format!(
        "{}/{}",
        account.namespace().unwrap_or_default(),
        account.name_any()
    );
    let owner = owners.record(&account).await?;
    let entry = kv.get(&key).await?;
    let is_ours =
        |it: &Entry| owner_of(it).is_some_and(|it| it.cluster_uid() == owner.cluster_uid());

    let apply = async |account: Arc<Account>| {
        if entry.as_ref().is_some_and(|it| !is_ours(it)) {
            return Err(Error::new(
                ErrorKind::NotOwned,
                format!("{key} is not this cluster's"),
            ));
        }
        // One write stores the content and the owner, so no crash leaves a key with no owner.
        let value = json!({"owner": owner, "plan": account.spec.plan});
        if entry.as_ref().is_none_or(|it| it.json() != value) && !scope::is_dry_run() {
            kv.put(&key, &value, entry.as_ref().map_or(0, |it| it.modify_index))
                .await?;
        }
        Ok(Report::default())
    };
    let cleanup = async |_| {
        if let Some(entry) = entry.as_ref().filter(|it| is_ours(it)) {
            kv.delete(&key, entry.modify_index).await?;
        }
        Ok(Cleanup::Done)
    };
    Ok(finalizer
        .reconcile(&account, apply, cleanup)
        .await?
        .action())
}

fn owner_of(entry: &Entry) -> Option<Owner> {
    Owner::deserialize(&entry.json()["owner"]).ok()
}

#[async_trait]
impl TokenStore for Kv {
    async fn list(&self) -> Result<Vec<Token>> {
        let token = |it: Entry| {
            Token::owned_by(&it.key, owner_of(&it)).with_version(it.modify_index.to_string())
        };
        Ok(Kv::list(self).await?.into_iter().map(token).collect())
    }

    async fn revoke(&self, token: &Token) -> Result<()> {
        // If a new Account of that name has taken the key over, this is a conflict.
        let index = token.version().and_then(|it| it.parse().ok());
        self.delete(token.id(), index.unwrap_or_default()).await
    }
}
