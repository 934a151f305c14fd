//! Operators in which one write hides the need for the next.

use futures::future::BoxFuture;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, PersistentVolumeClaim as Claim, Pod, Secret},
};
use kube::Client;
use serde_json::json;

use super::{Pass, Stock, remove, template_size};
use crate::database::{NAME, claim, config_map, pod, secret, stateful_set};

/// Only a StatefulSet of the old size tells it that the claim must grow, and it deletes that first.
/// An annotation stands in for the claim's size, since only a bound claim may be resized.
pub fn grows_claim_after_deleting_stateful_set(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        let size = &pass.database.spec.size;
        let annotations = json!({"size": size});
        let mut wanted = claim(0);
        wanted["metadata"]["annotations"] = annotations.clone();
        pass.ensure::<Claim>(wanted).await?;

        let current = pass.get::<StatefulSet>(NAME).await?;
        if current.is_some_and(|set| template_size(&set) != **size) {
            remove(&pass.api::<StatefulSet>(), NAME).await?;
            let grown = json!({"metadata": {"annotations": annotations}});
            pass.patch::<Claim>("data-0", grown).await?;
        }
        pass.ensure::<StatefulSet>(stateful_set(NAME, 1, size))
            .await
    }
    let stock = Stock::new(client).watching::<StatefulSet>();
    stock.watching::<Claim>().run(reconcile)
}

/// It makes two Secrets if the first is missing.
pub fn checks_only_the_first_secret(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        if pass.get::<Secret>("tls").await?.is_none() {
            pass.ensure::<Secret>(secret("tls")).await?;
            pass.ensure::<Secret>(secret("tls-internal")).await?;
        }
        Ok(())
    }
    Stock::new(client).watching::<Secret>().run(reconcile)
}

/// It writes a changed config, and only then notes that the pod must restart.
pub fn marks_out_of_sync_after_writing_config(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        let wanted = config_map(&pass.database.spec.config);
        let current = pass.get::<ConfigMap>(NAME).await?;
        if current.is_some_and(|map| json!(map.data) != wanted["data"]) {
            pass.patch::<ConfigMap>(NAME, wanted.clone()).await?;
            pass.set_phase("OutOfSync").await?;
        }
        pass.ensure::<ConfigMap>(wanted).await?;

        let phase = pass.phase().await?;
        if phase == "OutOfSync" {
            remove(&pass.api::<Pod>(), "node-0").await?;
        }
        if phase != "InSync" {
            pass.set_phase("InSync").await?;
        }
        pass.ensure::<Pod>(pod(0)).await
    }
    let stock = Stock::new(client).watching::<ConfigMap>();
    stock.watching::<Pod>().run(reconcile)
}

/// It deletes a pod, and only then notes that there is a claim to clean up.
pub fn saves_phase_after_scaling_down(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        let replicas = pass.database.spec.replicas;
        for ordinal in 0..replicas {
            pass.ensure::<Claim>(claim(ordinal)).await?;
            pass.ensure::<Pod>(pod(ordinal)).await?;
        }
        if pass.remove_from::<Pod>(replicas).await? > 0 {
            pass.set_phase("ScaledDown").await?;
        }
        let phase = pass.phase().await?;
        if phase == "ScaledDown" {
            pass.remove_from::<Claim>(replicas).await?;
        }
        if phase != "Running" {
            pass.set_phase("Running").await?;
        }
        Ok(())
    }
    let stock = Stock::new(client).watching::<Pod>().watching::<Claim>();
    stock.run(reconcile)
}
