//! An object with our finalizer is never left terminating in silence.

use std::sync::{Arc, Mutex};

use kube_steady::{
    Access, Driver,
    write::{Cleanup, Finalizer},
};

use super::*;

const FINALIZER: &str = "steady.test/cleanup";

/// An operator of the ConfigMaps that match `selector`. It adds each cleanup to `cleaned`.
fn shard(
    cluster: &Cluster<'_>,
    client: Client,
    selector: &'static str,
    cleaned: &Arc<Mutex<Vec<String>>>,
) -> Operator {
    let operator = Operator::builder(client, NAME)
        .namespaces([&cluster.ns])
        .without_lease()
        .build();
    let maps = operator.cache::<ConfigMap>().labels(selector).start();
    let cleaned = cleaned.clone();
    let reconcile = move |map: Arc<ConfigMap>, finalizer: Arc<Finalizer<ConfigMap>>| {
        let cleaned = cleaned.clone();
        async move {
            let cleanup = async move |map: Arc<ConfigMap>| {
                cleaned
                    .lock()
                    .unwrap()
                    .push(format!("{selector}: {}", map.name_any()));
                Ok::<_, Error>(Cleanup::Done)
            };
            finalizer
                .reconcile(&map, async |_| Ok(Report::default()), cleanup)
                .await
                .map(|it| it.action())
        }
    };
    operator.drive(
        Driver::new(&maps),
        reconcile,
        Arc::new(operator.finalizer(FINALIZER)),
    );
    operator
}

async fn label(cluster: &Cluster<'_>, name: &str, shard: &str) {
    cluster
        .patch::<ConfigMap>(name, json!({"metadata": {"labels": {"shard": shard}}}))
        .await;
}

async fn is_held_by(cluster: &Cluster<'_>, name: &str, selector: &str) {
    eventually("the selector is recorded", async || {
        cluster
            .get::<ConfigMap>(name)
            .await
            .unwrap()
            .annotations()
            .values()
            .eq([selector])
    })
    .await;
}

#[tokio::test]
async fn the_shard_that_reconciled_an_object_last_cleans_up_after_it_has_left_also_after_a_restart()
{
    let cluster = Cluster::shared().await;
    let cleaned = Arc::default();
    let both = async |script: std::pin::Pin<Box<dyn Future<Output = ()> + '_>>| {
        let [a, b] =
            ["shard=a", "shard=b"].map(|it| shard(&cluster, cluster.client.clone(), it, &cleaned));
        let script = futures::FutureExt::shared(script);
        tokio::try_join!(a.run_until(script.clone()), b.run_until(script)).unwrap();
    };
    let has_gone = async |name: &str| {
        eventually("it has gone", async || {
            cluster.get::<ConfigMap>(name).await.is_none()
        })
        .await
    };
    both(Box::pin(async {
        for name in ["handed-over", "later", "stays"] {
            cluster.config_map(name, json!({})).await;
            label(&cluster, name, "a").await;
            is_held_by(&cluster, name, "shard=a").await;
        }
        label(&cluster, "handed-over", "b").await;
        is_held_by(&cluster, "handed-over", "shard=b").await;
        for name in ["handed-over", "later", "stays"] {
            label(&cluster, name, "none").await;
        }
        cluster.delete::<ConfigMap>("handed-over").await;
        has_gone("handed-over").await;
    }))
    .await;
    cluster.delete::<ConfigMap>("later").await;
    both(Box::pin(has_gone("later"))).await;
    assert_eq!(
        *cleaned.lock().unwrap(),
        ["shard=b: handed-over", "shard=a: later"]
    );
    assert_eq!(
        cluster
            .get::<ConfigMap>("stays")
            .await
            .unwrap()
            .finalizers(),
        [FINALIZER]
    );
}

#[tokio::test]
async fn a_deleted_namespace_is_named_and_the_manifest_frees_it() {
    let cluster = Cluster::with_controllers().await;
    let account = cluster
        .account::<ConfigMap>(&["get", "list", "watch", "patch"])
        .await;
    let operator = Operator::builder(account.client().unwrap(), NAME)
        .namespaces([&cluster.ns])
        .without_lease()
        .build();
    let timeouts = kube_steady::cache::Timeouts::default().watch(std::time::Duration::from_secs(9));
    let maps = operator
        .cache::<ConfigMap>()
        .labels("ours")
        .timeouts(timeouts)
        .start();
    let reconcile = async |map: Arc<ConfigMap>, finalizer: Arc<Finalizer<ConfigMap>>| {
        let slow_until_denied = async |_| {
            eventually("the cache has been denied", async || {
                DENIED.load(std::sync::atomic::Ordering::SeqCst)
            })
            .await;
            Ok::<_, Error>(Cleanup::Done)
        };
        finalizer
            .reconcile(&map, async |_| Ok(Report::default()), slow_until_denied)
            .await
            .map(|it| it.action())
    };
    static DENIED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    operator.drive(
        Driver::new(&maps),
        reconcile,
        Arc::new(operator.finalizer(FINALIZER)),
    );
    let script = async {
        cluster
            .create::<ConfigMap>("a", json!({"metadata": {"labels": {"ours": ""}}}))
            .await;
        is_held_by(&cluster, "a", "ours").await;
        cluster.delete::<ConfigMap>("a").await;
        cluster.delete_namespace().await;
        eventually("the cache fails", async || {
            maps.readiness().cause().is_some_and(Error::is_fatal)
        })
        .await;
        DENIED.store(true, std::sync::atomic::Ordering::SeqCst);
        let error = maps.readiness().check().unwrap_err();
        assert!(
            error.message().contains("seems to be being deleted")
                && error.message().contains("delete what the manifest made"),
            "{error}"
        );
        assert_eq!(
            error.missing_access(),
            [
                Access::to::<ConfigMap>(["list", "watch"]),
                Access::to::<ConfigMap>(["get", "patch"]).named("a")
            ]
        );
        support::programs::kubectl_apply(cluster.kubeconfig(), &error.fix().unwrap().to_string())
            .await;
        eventually("the object has gone", async || {
            cluster.get::<ConfigMap>("a").await.is_none()
        })
        .await;
    };
    operator.run_until(script).await.unwrap();
}
