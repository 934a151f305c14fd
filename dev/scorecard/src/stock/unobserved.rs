//! Operators whose end state depends on the states that they saw on the way.

use futures::future::BoxFuture;
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use kube::Client;
use serde_json::json;

use super::{Pass, Stock};
use crate::database::{NAME, pod, stateful_set};

/// It refuses to scale down, so it stays at the highest number that it has seen.
pub fn never_scales_down(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        let replicas = pass.database.spec.replicas;
        let Some(current) = pass.get::<StatefulSet>(NAME).await? else {
            return pass
                .ensure::<StatefulSet>(stateful_set(NAME, replicas, "1Gi"))
                .await;
        };
        if current.spec.and_then(|spec| spec.replicas) < Some(replicas) {
            let patch = json!({"spec": {"replicas": replicas}});
            pass.patch::<StatefulSet>(NAME, patch).await?;
        }
        Ok(())
    }
    Stock::new(client).watching::<StatefulSet>().run(reconcile)
}

/// It refuses to scale to zero, so it stays at the last number that it saw before.
pub fn ignores_zero_replicas(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        let replicas = pass.database.spec.replicas;
        if replicas == 0 {
            return Ok(());
        }
        for ordinal in 0..replicas {
            pass.ensure::<Pod>(pod(ordinal)).await?;
        }
        pass.remove_from::<Pod>(replicas).await?;
        Ok(())
    }
    Stock::new(client).watching::<Pod>().run(reconcile)
}
