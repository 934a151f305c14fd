//! Operators that delete on the word of a cache.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, future, future::BoxFuture};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim as Claim, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api, Client, ResourceExt,
    runtime::{Controller, controller::Action},
};
use serde_json::json;

use super::{Pass, RETRY, Stock, ordinal, remove, template_size};
use crate::database::{Database, NAME, claim, disruption_budget, pod, stateful_set};

/// When the parent is terminating, it deletes every claim of a parent of that name.
pub fn deletes_claims_by_name(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        if pass.database.metadata.deletion_timestamp.is_some() {
            pass.remove_from::<Claim>(0).await?;
        }
        keep_finalizer(&pass).await
    }
    Stock::new(client).watching::<Claim>().run(reconcile)
}

/// It deletes the pods and claims beyond the number of replicas.
pub fn scales_to_cached_replicas(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        scale_pods(&pass).await?;
        pass.remove_from::<Claim>(pass.database.spec.replicas)
            .await?;
        Ok(())
    }
    let stock = Stock::new(client).watching::<Pod>().watching::<Claim>();
    stock.run(reconcile)
}

/// One controller scales the pods. Another deletes the claim of each pod that it sees terminating.
pub fn deletes_claim_of_terminating_pod(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        scale_pods(&pass).await
    }
    async fn release_claim(pod: Arc<Pod>, claims: Arc<Api<Claim>>) -> kube::Result<Action> {
        if pod.metadata.deletion_timestamp.is_some() {
            remove(&claims, &format!("data-{}", ordinal(&*pod))).await?;
        }
        Ok(Action::await_change())
    }
    let claims = Arc::new(Api::default_namespaced(client.clone()));
    let pods = Controller::new(Api::default_namespaced(client.clone()), Default::default())
        .run(release_claim, |_, _, _| Action::requeue(RETRY), claims)
        .for_each(|_| async {});
    let stock = Stock::new(client).watching::<Pod>().watching::<Claim>();
    future::join(stock.run(reconcile), pods).map(|_| ()).boxed()
}

/// When the parent is terminating, it deletes the StatefulSet of that name.
pub fn deletes_stateful_set_by_name(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        if pass.database.metadata.deletion_timestamp.is_some() {
            remove(&pass.api::<StatefulSet>(), NAME).await?;
        }
        keep_finalizer(&pass).await
    }
    Stock::new(client).watching::<StatefulSet>().run(reconcile)
}

/// A StatefulSet's volume size is immutable, so it replaces one whose size is not the spec's.
pub fn resizes_to_cached_size(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        let size = &pass.database.spec.size;
        let current = pass.get::<StatefulSet>(NAME).await?;
        if current.is_some_and(|set| template_size(&set) != **size) {
            remove(&pass.api::<StatefulSet>(), NAME).await?;
        }
        pass.ensure::<StatefulSet>(stateful_set(NAME, 1, size))
            .await
    }
    Stock::new(client).watching::<StatefulSet>().run(reconcile)
}

/// It keeps a StatefulSet for the proxy while that is turned on.
pub fn removes_proxy_when_cached_off(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        if pass.database.spec.proxy {
            pass.ensure::<StatefulSet>(stateful_set("proxy", 1, "1Gi"))
                .await
        } else {
            remove(&pass.api::<StatefulSet>(), "proxy").await
        }
    }
    Stock::new(client).watching::<StatefulSet>().run(reconcile)
}

/// It replaces a disruption budget whose limit is not the spec's.
pub fn replaces_budget_with_cached_limit(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> kube::Result<()> {
        let limit = pass.database.spec.max_unavailable;
        let current = pass.get::<PodDisruptionBudget>(NAME).await?;
        if current.is_some_and(|budget| json!(budget.spec)["maxUnavailable"] != limit) {
            remove(&pass.api::<PodDisruptionBudget>(), NAME).await?;
        }
        pass.ensure::<PodDisruptionBudget>(disruption_budget(limit))
            .await
    }
    let stock = Stock::new(client).watching::<PodDisruptionBudget>();
    stock.run(reconcile)
}

/// Makes a claim and a pod for each replica, and deletes the other pods.
async fn scale_pods(pass: &Pass) -> kube::Result<()> {
    let replicas = pass.database.spec.replicas;
    for ordinal in 0..replicas {
        pass.ensure::<Claim>(claim(ordinal)).await?;
        pass.ensure::<Pod>(pod(ordinal)).await?;
    }
    pass.remove_from::<Pod>(replicas).await?;
    Ok(())
}

/// Gives a live parent a finalizer, and takes it from a terminating one.
async fn keep_finalizer(pass: &Pass) -> kube::Result<()> {
    let metadata = &pass.database.metadata;
    let mut wanted = Vec::new();
    if metadata.deletion_timestamp.is_none() {
        wanted.push("example.com/cleanup");
    }
    if pass.database.finalizers() == wanted {
        return Ok(());
    }
    // With the version, the patch cannot hit another object of the same name.
    let patch = json!({"finalizers": wanted, "resourceVersion": metadata.resource_version});
    pass.patch::<Database>(NAME, json!({"metadata": patch}))
        .await
}
