//! An object with our finalizer is never left terminating in silence.

use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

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

/// A ConfigMap that the shard `a` has reconciled, and that was given the label `shard` and deleted after that shard had stopped.
async fn left_and_deleted(cluster: &Cluster<'_>, shard_label: &str) {
    cluster.config_map("x", json!({})).await;
    label(cluster, "x", "a").await;
    let a = shard(cluster, cluster.client.clone(), "shard=a", &Arc::default());
    a.run_until(is_held_by(cluster, "x", "shard=a"))
        .await
        .unwrap();
    label(cluster, "x", shard_label).await;
    cluster.delete::<ConfigMap>("x").await;
}

async fn has_gone(cluster: &Cluster<'_>) {
    eventually("it has gone", async || {
        cluster.get::<ConfigMap>("x").await.is_none()
    })
    .await;
}

#[tokio::test]
async fn a_shard_that_never_reconciled_an_object_leaves_the_cleanup_until_it_is_told() {
    let (cluster, cleaned) = (Cluster::shared().await, Arc::default());
    left_and_deleted(&cluster, "b").await;
    let (logs, _capturing) = Logs::capture("kube_steady=debug");
    let script = async {
        eventually("it says who cleans up", async || {
            logs.text()
                .contains("remove the annotation kube-steady/selector-")
        })
        .await;
        assert!(cluster.get::<ConfigMap>("x").await.is_some());
        cluster
            .patch::<ConfigMap>("x", json!({"metadata": {"annotations": null}}))
            .await;
        has_gone(&cluster).await;
    };
    shard(&cluster, cluster.client.clone(), "shard=b", &cleaned)
        .run_until(script)
        .await
        .unwrap();
    assert_eq!(*cleaned.lock().unwrap(), ["shard=b: x"]);
}

#[tokio::test]
async fn a_release_with_a_wider_selector_cleans_up_for_the_old_one() {
    let cluster = Cluster::shared().await;
    left_and_deleted(&cluster, "none").await;
    let wider = shard(
        &cluster,
        cluster.client.clone(),
        "shard in (a,c)",
        &Arc::default(),
    );
    wider.run_until(has_gone(&cluster)).await.unwrap();
}

#[tokio::test]
async fn an_object_that_does_not_decode_gets_an_event_also_outside_the_selector() {
    #[derive(Clone, Debug, kube::Resource, serde::Deserialize)]
    #[resource(inherit = ConfigMap)]
    struct Strict {
        metadata: kube::api::ObjectMeta,
        #[allow(dead_code, reason = "it is there to fail")]
        data: std::collections::BTreeMap<String, u8>,
    }
    let cluster = Cluster::shared().await;
    left_and_deleted(&cluster, "none").await;
    cluster
        .patch::<ConfigMap>("x", json!({"data": {"size": "large"}}))
        .await;
    let theirs = json!({"metadata": {"labels": {"shard": "a"}, "finalizers": ["other.test/theirs"]}, "data": {"size": "large"}});
    cluster.create::<ConfigMap>("y", theirs).await;

    let operator = Operator::builder(cluster.client.clone(), NAME)
        .namespaces([&cluster.ns])
        .without_lease()
        .build();
    let driver = Driver::new(&operator.cache::<Strict>().labels("shard=a").start());
    let reconcile = async |_, _: Arc<Finalizer<Strict>>| Ok::<_, Error>(Action::await_change());
    operator.drive(driver, reconcile, Arc::new(operator.finalizer(FINALIZER)));
    let events = async || cluster.list::<k8s_openapi::api::events::v1::Event>().await;
    operator
        .run_until(eventually("both are told", async || {
            events().await.len() == 2
        }))
        .await
        .unwrap();
    for event in events().await {
        let note = event.note.unwrap();
        assert!(note.contains("data.size"), "{note}");
        assert_eq!(
            note.contains("finalizer"),
            event.regarding.unwrap().name.unwrap() == "x",
            "{note}"
        );
    }
}

#[tokio::test]
async fn a_deleted_namespace_is_named_and_the_manifest_frees_it() {
    free_a_namespace(
        "",
        &[
            Access::to::<ConfigMap>(["list", "watch"]),
            Access::to::<ConfigMap>(["get", "patch"]).named("a"),
        ],
    )
    .await;
}

#[tokio::test]
async fn the_manifest_for_a_deleted_namespace_covers_what_has_left_the_selector() {
    free_a_namespace(
        "ours",
        &[Access::to::<ConfigMap>(["get", "list", "patch", "watch"])],
    )
    .await;
}

async fn free_a_namespace(selector: &str, expected: &[Access]) {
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
        .labels(selector)
        .fields("metadata.name!=kube-root-ca.crt")
        .timeouts(timeouts)
        .start();
    let reconcile = async |map: Arc<ConfigMap>, context: Arc<(Finalizer<ConfigMap>, Semaphore)>| {
        let slow_until_denied = async |_| {
            drop(context.1.acquire().await);
            Ok::<_, Error>(Cleanup::Done)
        };
        let outcome = context
            .0
            .reconcile(&map, async |_| Ok(Report::default()), slow_until_denied)
            .await;
        outcome.map(|it| it.action())
    };
    let context = Arc::new((operator.finalizer(FINALIZER), Semaphore::new(0)));
    operator.drive(Driver::new(&maps), reconcile, context.clone());
    let script = async {
        let names = if selector.is_empty() {
            &["a"][..]
        } else {
            &["a", "stray"]
        };
        for name in names {
            cluster
                .create::<ConfigMap>(name, json!({"metadata": {"labels": {"ours": ""}}}))
                .await;
            eventually("it is held", async || {
                !cluster
                    .get::<ConfigMap>(name)
                    .await
                    .unwrap()
                    .finalizers()
                    .is_empty()
            })
            .await;
            if *name == "stray" {
                cluster
                    .patch::<ConfigMap>(name, json!({"metadata": {"labels": null}}))
                    .await;
            }
            cluster.delete::<ConfigMap>(name).await;
        }
        cluster.delete_namespace().await;
        eventually("the cache fails", async || {
            maps.readiness().cause().is_some_and(Error::is_fatal)
        })
        .await;
        context.1.add_permits(1);
        let error = maps.readiness().check().unwrap_err();
        assert!(
            error.message().contains("seems to be being deleted")
                && error.message().contains("delete what the manifest made"),
            "{error}"
        );
        assert_eq!(error.missing_access(), expected);
        support::programs::kubectl_apply(cluster.kubeconfig(), &error.fix().unwrap().to_string())
            .await;
        eventually("the objects have gone", async || {
            cluster.list::<ConfigMap>().await.is_empty()
        })
        .await;
    };
    operator.run_until(script).await.unwrap();
}
