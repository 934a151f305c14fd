//! Lists past the cache.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube_steady::{Cache, ErrorKind, ReadinessGate, testing::Fault};
use serde_json::json;
use support::LONG;

use super::{App, cluster};

#[tokio::test]
async fn a_live_list_has_what_the_cache_has_not_seen_yet() {
    let cluster = cluster().await;
    let other = cluster.sibling().await;
    let (faults, client) = cluster.faulty();
    let cache = Cache::<ConfigMap>::builder(client)
        .namespaces([&cluster.ns, &other.ns])
        .labels("ours")
        .start();
    cache.ready(LONG).await.unwrap();
    let _held = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    let ours = json!({"metadata": {"labels": {"ours": ""}}});
    cluster.create::<ConfigMap>("a", ours.clone()).await;
    other.create::<ConfigMap>("b", ours).await;
    other.config_map("unselected", json!({})).await;

    assert!(cache.list().unwrap().is_empty());
    assert_eq!(cache.list_live().await.unwrap().len(), 2);
    let listed = cache.list_live_in(&other.ns).await.unwrap();
    let names: Vec<_> = listed.iter().map(|it| it.name_any()).collect();
    assert_eq!(names, ["b"]);
    let outside = cache.list_live_in("default").await.unwrap_err();
    assert_eq!(outside.kind(), ErrorKind::OutOfScope);
}

#[tokio::test]
async fn a_live_list_is_whole_or_an_error() {
    let cluster = cluster().await;
    cluster.create::<App>("a", json!({"spec": {}})).await;
    let too_large = kube::api::Patch::Merge(json!({"spec": {"size": 1000}}));
    let apps = cluster.api::<App>();
    let params = Default::default();
    apps.patch_metadata("a", &params, &too_large).await.unwrap();
    let builder = || Cache::<App>::builder(cluster.client.clone());

    let cache = builder().namespaces([&cluster.ns]).start();
    let error = cache.list_live().await.unwrap_err();
    assert!(
        error.message().contains(r#""a" does not decode"#),
        "{error}"
    );
    let misbuilt = builder().namespaces(["Not A Namespace"]).start();
    let error = misbuilt.list_live().await.unwrap_err();
    assert!(error.message().contains("invalid namespace"), "{error}");
}
