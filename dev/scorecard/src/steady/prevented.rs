//! Operators whose bug was in code that this crate replaces.

use futures::future::BoxFuture;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim as Claim, Pod, Secret},
    policy::v1::PodDisruptionBudget,
};
use kube::Client;
use kube_steady::{
    Report, Result,
    children::Kind,
    write::{Cleanup, Finalizer},
};
use serde_json::json;
use support::cluster;

use super::{Pass, child, run};
use crate::database::{NAME, claim, disruption_budget, pod, secret, stateful_set};

/// When the parent is terminating, it deletes the claim, which it knows only by name.
pub fn cleans_up_claim(client: Client) -> BoxFuture<'static, ()> {
    run(client, [], |pass| clean_up::<Claim>(pass, "data-0"))
}

/// When the parent is terminating, it deletes the StatefulSet, which it knows only by name.
pub fn cleans_up_stateful_set(client: Client) -> BoxFuture<'static, ()> {
    run(client, [], |pass| clean_up::<StatefulSet>(pass, NAME))
}

/// It keeps a claim and a pod for each replica.
pub fn owns_pods_and_claims(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let mut children = Vec::new();
        for ordinal in 0..pass.database.spec.replicas {
            children.push(child::<Claim>(claim(ordinal)));
            children.push(child::<Pod>(pod(ordinal)));
        }
        pass.own(children).await
    }
    let kinds = [Kind::of::<Pod>(), Kind::of::<Claim>().prune(true)];
    run(client, kinds, reconcile)
}

/// A StatefulSet's volume size is immutable, so it has one of another size replaced.
pub fn owns_sized_stateful_set(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let set = stateful_set(NAME, 1, &pass.database.spec.size);
        pass.own([child::<StatefulSet>(set)]).await
    }
    let kinds = [Kind::of::<StatefulSet>().recreate(true)];
    run(client, kinds, reconcile)
}

/// It keeps a StatefulSet for the proxy while that is turned on.
pub fn owns_proxy(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let proxy = child::<StatefulSet>(stateful_set("proxy", 1, "1Gi"));
        pass.own(pass.database.spec.proxy.then_some(proxy)).await
    }
    run(client, [Kind::of::<StatefulSet>()], reconcile)
}

/// It keeps a disruption budget. The limit is mutable, so the budget is updated in place.
pub fn owns_budget(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let budget = disruption_budget(pass.database.spec.max_unavailable);
        pass.own([child::<PodDisruptionBudget>(budget)]).await
    }
    let kinds = [Kind::of::<PodDisruptionBudget>().recreate(true)];
    run(client, kinds, reconcile)
}

/// It keeps a StatefulSet and a claim of the spec's size, for which an annotation stands in.
pub fn owns_sized_stateful_set_and_claim(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let size = &pass.database.spec.size;
        let set = child::<StatefulSet>(stateful_set(NAME, 1, size));
        let mut sized = claim(0);
        sized["metadata"]["annotations"] = json!({"size": size});
        pass.own([set, child::<Claim>(sized)]).await
    }
    let sets = Kind::of::<StatefulSet>().recreate(true);
    run(client, [sets, Kind::of::<Claim>()], reconcile)
}

/// It makes two Secrets, and never changes them.
pub fn owns_two_secrets(client: Client) -> BoxFuture<'static, ()> {
    async fn reconcile(pass: Pass) -> Result<Report> {
        let once = |name| child::<Secret>(secret(name)).create_only();
        pass.own([once("tls"), once("tls-internal")]).await
    }
    run(client, [Kind::of::<Secret>()], reconcile)
}

/// Holds a terminating parent back until the object `name` is deleted.
async fn clean_up<K>(pass: Pass, name: &'static str) -> Result<Report>
where
    K: cluster::Kind + Send + Sync + 'static,
{
    let finalizer = Finalizer::new(pass.tools.client.clone(), "example.com/cleanup");
    let apply = async |_| Ok(Report::default());
    let cleanup = async |_| pass.remove::<K>(name).await.map(|()| Cleanup::Done);
    finalizer.reconcile(&pass.database, apply, cleanup).await
}
