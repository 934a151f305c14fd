use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use kube::Client;
use kube_steady::testing::{ControlPlane, Fault};
use serde_json::json;
use support::{Cluster, accounts, eventually};

use crate::{side_by_side, step};

pub async fn play(plane: &ControlPlane) -> Result<()> {
    step("an operator gives each Secret a ServiceAccount, and reads the Secrets from a cache");
    step("a Secret and its ServiceAccount appear, while one replica's watch of Secrets lags");
    let naive = deletes_the_account(plane, accounts::stock).await;
    let ours = deletes_the_account(plane, accounts::steady).await;
    let fate = |is_deleted| String::from(if is_deleted { "deleted" } else { "kept" });
    side_by_side(&[("the ServiceAccount that is wanted", fate(naive), fate(ours))]);
    ensure!(!ours, "a child was pruned on a stale list");
    Ok(())
}

async fn deletes_the_account(plane: &ControlPlane, operator: impl AsyncFn(Client, String)) -> bool {
    let cluster = Cluster::on(plane).await;
    let (faults, client) = cluster.faulty();
    let _lag = faults.inject(Fault::HoldEvents, |it| it.is("watch", "secrets"));
    let scene = async {
        let team = cluster.config_map("team", json!({})).await;
        eventually("it watches the Secrets", async || {
            faults.requests().iter().any(|it| it.is("watch", "secrets"))
        })
        .await;

        // Another replica, whose cache is up to date, would have created this account.
        cluster.create::<Secret>("ann", json!({})).await;
        let owner = kube::Resource::controller_owner_ref(&team, &());
        let labels =
            json!({"kube-steady/children": "accounts", "kube-steady/parent": team.metadata.uid});
        cluster
            .create::<ServiceAccount>(
                "ann",
                json!({"metadata": {"labels": labels, "ownerReferences": [owner]}}),
            )
            .await;
        faults.clear();
        cluster
            .patch::<ConfigMap>("team", json!({"data": {"edited": ""}}))
            .await;

        let count = |verb, resource| {
            faults
                .requests()
                .iter()
                .filter(|it| it.is(verb, resource))
                .count()
        };
        // A second live list shows that the pass of the first is over.
        eventually("it has judged the account", async || {
            count("delete", "serviceaccounts") > 0 || count("list", "secrets") >= 2
        })
        .await;
        count("delete", "serviceaccounts") > 0
    };
    tokio::select! {
    is_deleted = scene => is_deleted,
    () = operator(client, cluster.ns.clone()) => unreachable!("the operator runs until it is dropped"),
    }
}
