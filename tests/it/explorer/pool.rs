//! An operator that keeps a number of pods with generated names, with one flaw or none.

use std::{pin::pin, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Event, Pod},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    runtime::{WatchStreamExt, reflector, watcher},
};
use kube_steady::testing::Steps;
use serde_json::{Value, json};
use support::cluster::{crd, plane_for_steps, pod_spec};

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    /// It counts the pods in its cache, and cleans up the duplicates that come of that.
    CountsCachedPods,
    /// It takes the number of replicas from its cache.
    TrustsCachedPool,
    /// It writes the status first, and takes that for a sign that the pods are there.
    WritesStatusFirst,
    /// Its status has the highest number of replicas that it has seen.
    RemembersPeak,
    /// Its status changes with every pass.
    CountsPasses,
}

/// One step for each number of replicas.
pub async fn scaling(flaw: Flaw, replicas: &[usize]) -> Steps<'static> {
    static CRD: tokio::sync::OnceCell<()> = tokio::sync::OnceCell::const_new();
    let plane = plane_for_steps().await;
    let definition = crd("steps.example.com", "v1", "Pool");
    CRD.get_or_try_init(|| plane.apply(&definition))
        .await
        .unwrap();

    let mut steps = Steps::new(plane, async move |client, _| operate(client, flaw).await);
    for replicas in replicas {
        steps = steps.apply(pool(*replicas));
    }
    steps
}

pub fn pool(replicas: usize) -> String {
    let head = "apiVersion: steps.example.com/v1\nkind: Pool\nmetadata: {name: web}";
    format!("{head}\nspec: {{replicas: {replicas}}}")
}

fn kind() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("steps.example.com", "v1", "Pool"))
}

async fn operate(client: Client, flaw: Flaw) {
    // A layer of the operator's own sits above the explorer's.
    let namespace = client.default_namespace().to_owned();
    let layer = tower::service_fn(move |request| {
        let client = client.clone();
        async move { client.send(request).await }
    });
    let client = Client::new(layer, namespace);
    // This task is never stopped, so only the explorer can cut it off.
    tokio::spawn(renew_lease(client.clone()));

    let pools_writer = reflector::store::Writer::<DynamicObject>::new(kind());
    let pools = pools_writer.as_reader();
    let (pods, pods_writer) = reflector::store::<Pod>();
    let pools_api = Api::default_namespaced_with(client.clone(), &kind());
    let pool_events = watcher(pools_api, Default::default()).reflect(pools_writer);
    let pod_events = watcher(Api::default_namespaced(client.clone()), Default::default());
    let mut events = pin!(stream::select(
        pool_events.map(|it| matches!(it, Ok(watcher::Event::InitDone))),
        pod_events
            .reflect(pods_writer)
            .map(|it| matches!(it, Ok(watcher::Event::InitDone))),
    ));
    let mut synced = 0;
    while let Some(is_synced) = events.next().await {
        synced += usize::from(is_synced);
        let Some(pool) = pools.state().pop().filter(|_| synced >= 2) else {
            continue;
        };
        let cached: Vec<String> = pods.state().iter().map(|it| it.name_any()).collect();
        while reconcile(&client, &pool, &cached, flaw).await.is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

async fn renew_lease(client: Client) {
    let leases = Api::<Lease>::default_namespaced(client);
    let holder = support::unique("holder");
    for renewal in 1.. {
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": "leader"},
            "spec": {"holderIdentity": holder, "leaseTransitions": renewal},
        });
        let params = PatchParams::apply("pool").force();
        leases
            .patch("leader", &params, &Patch::Apply(lease))
            .await
            .unwrap();
        tokio::time::sleep(Duration::from_millis(140)).await;
    }
}

async fn reconcile(
    client: &Client,
    cached_pool: &DynamicObject,
    cached_pods: &[String],
    flaw: Flaw,
) -> kube::Result<()> {
    let pools = Api::<DynamicObject>::default_namespaced_with(client.clone(), &kind());
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let Some(live) = pools.get_opt("web").await? else {
        return Ok(());
    };
    let pool = match flaw {
        Flaw::TrustsCachedPool | Flaw::RemembersPeak => cached_pool,
        _ => &live,
    };
    let replicas = pool.data["spec"]["replicas"].as_u64().unwrap();
    let before = &live.data["status"];
    let mut status = json!({"replicas": replicas});
    match flaw {
        Flaw::RemembersPeak => status["peak"] = replicas.max(number(&before["peak"])).into(),
        Flaw::CountsPasses => status["passes"] = (number(&before["passes"]) + 1).into(),
        Flaw::WritesStatusFirst if *before == status => return Ok(()),
        Flaw::WritesStatusFirst => write_status(&pools, &status).await?,
        _ => {}
    }

    let mut names = cached_pods.to_vec();
    if flaw != Flaw::CountsCachedPods {
        let listed = pods.list(&Default::default()).await?;
        names = listed.iter().map(|it| it.name_any()).collect();
    }
    for _ in names.len() as u64..replicas {
        let owner = pool.controller_owner_ref(&kind());
        let metadata = json!({"generateName": "web-", "ownerReferences": [owner]});
        let pod = json!({"metadata": metadata, "spec": pod_spec(json!({}))});
        let pod = serde_json::from_value(pod).unwrap();
        pods.create(&Default::default(), &pod).await?;
        report(client).await;
    }
    for name in names.iter().skip(replicas as usize) {
        match pods.delete(name, &Default::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            other => _ = other?,
        }
    }
    // With this flaw, the event of a status would race with that of a pod even in a clean run.
    if !matches!(flaw, Flaw::WritesStatusFirst | Flaw::CountsCachedPods) {
        write_status(&pools, &status).await?;
    }
    Ok(())
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

async fn write_status(pools: &Api<DynamicObject>, status: &Value) -> kube::Result<()> {
    let pool = json!({"apiVersion": "steps.example.com/v1", "kind": "Pool", "status": status});
    let params = PatchParams::apply("pool");
    pools
        .patch_status("web", &params, &Patch::Apply(pool))
        .await?;
    Ok(())
}

async fn report(client: &Client) {
    let event = json!({
        "metadata": {"generateName": "web."},
        "involvedObject": {"name": "web", "namespace": client.default_namespace()},
        "reason": "Scaled",
    });
    let event: Event = serde_json::from_value(event).unwrap();
    let events = Api::default_namespaced(client.clone());
    events.create(&Default::default(), &event).await.unwrap();
}
