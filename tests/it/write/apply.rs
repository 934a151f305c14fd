//! Server-side apply.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret},
};
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use kube_steady::{cache::Object, write::Writer};
use serde::Serialize;
use serde_json::{Value, json};
use support::{Cluster, cluster::pod_spec};

use super::{App, cluster, conflict, done, observe};

fn applier<K: Object<DynamicType = ()> + Serialize>(cluster: &Cluster<'_>) -> Writer<K> {
    Writer::new(cluster.client.clone()).field_manager("test")
}

fn deployment(cluster: &Cluster<'_>, replicas: Value) -> Deployment {
    let labels = json!({"app": "a"});
    let resources = json!({"limits": {"cpu": "1000m"}});
    let pod = pod_spec(json!({"containers": [{"resources": resources}]}));
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    cluster.object("a", json!({"spec": spec}))
}

#[tokio::test]
async fn our_fields_are_restored_or_removed_and_those_of_others_stay() {
    let cluster = cluster().await;
    let maps = applier::<ConfigMap>(&cluster);
    let map = |data| cluster.object("a", json!({"data": data}));
    done(maps.apply(None, &map(json!({"a": "1", "b": "1"}))).await);
    let edit = json!({"data": {"a": "edited", "theirs": "1"}});
    cluster.patch::<ConfigMap>("a", edit).await;

    let seen = observe(&maps, &cluster.reference("a")).await;
    let stored = done(maps.apply(Some(seen), &map(json!({"a": "1"}))).await);
    assert_eq!(json!(stored.data), json!({"a": "1", "theirs": "1"}));
}

#[tokio::test]
async fn an_object_that_was_read_can_be_applied() {
    let cluster = cluster().await;
    let apps = applier::<App>(&cluster);
    let new = cluster.object("a", json!({"spec": {}}));
    let stored = done(apps.apply(None, &new).await);
    let mut edited = App::clone(&stored);
    edited.spec.size = 2;
    assert_eq!(done(apps.apply(Some(stored), &edited).await).spec.size, 2);
}

#[tokio::test]
async fn a_key_that_leaves_string_data_goes() {
    let cluster = cluster().await;
    let secrets = applier::<Secret>(&cluster);
    let secret = |texts| cluster.object("a", json!({"stringData": texts, "data": {"c": "eA=="}}));
    let both = secret(json!({"a": "x", "b": "x"}));
    let stored = done(secrets.apply(None, &both).await);
    let one = secret(json!({"a": "x"}));
    let stored = done(secrets.apply(Some(stored), &one).await);
    assert_eq!(json!(stored.data), json!({"a": "eA==", "c": "eA=="}));
}

#[tokio::test]
async fn string_data_is_folded_only_in_a_secret() {
    let cluster = cluster().await;
    let resource = ApiResource::erase::<ConfigMap>(&());
    let map = DynamicObject::new("a", &resource).within(&cluster.ns);
    let map = map.data(json!({"stringData": {"a": "x"}}));
    let maps = Writer::new_with(cluster.client.clone(), resource).field_manager("test");
    let refused = maps.apply(None, &map).await.and_then(|it| it.into_result());
    let error = refused.err().unwrap();
    assert!(error.to_string().contains("stringData"), "{error}");
}

#[tokio::test]
async fn only_an_apply_that_would_create_finds_its_name_taken() {
    let cluster = cluster().await;
    let maps = applier::<ConfigMap>(&cluster);
    let map = |value| cluster.object("a", json!({"data": {"a": value}}));
    let stale = done(maps.apply(None, &map("1")).await);
    assert!(
        conflict(maps.apply(None, &map("2")).await).kind() == kube_steady::ErrorKind::AlreadyExists
    );
    let edit = json!({"data": {"b": "1"}});
    cluster.patch::<ConfigMap>("a", edit).await;
    assert_eq!(
        conflict(maps.apply(Some(stale), &map("2")).await).kind(),
        kube_steady::ErrorKind::Conflict
    );
}

#[tokio::test]
async fn an_apply_that_changes_nothing_keeps_the_version() {
    let cluster = cluster().await;
    let deployments = applier::<Deployment>(&cluster);
    let desired = deployment(&cluster, json!(2));
    let first = done(deployments.apply(None, &desired).await);
    let container = &json!(first.spec)["template"]["spec"]["containers"][0];
    assert_eq!(container["resources"]["limits"]["cpu"], "1");
    let version = first.resource_version();
    let second = done(deployments.apply(Some(first), &desired).await);
    assert_eq!(second.resource_version(), version);
}

#[tokio::test]
async fn a_field_that_is_left_out_is_reset_unless_another_manager_has_set_it() {
    let cluster = cluster().await;
    let deployments = applier::<Deployment>(&cluster);
    let replicas_after = async |replicas| {
        let seen = deployments.observe(&cluster.reference("a")).await.unwrap();
        let desired = deployment(&cluster, replicas);
        json!(done(deployments.apply(seen, &desired).await).spec)["replicas"].clone()
    };
    assert_eq!(replicas_after(json!(3)).await, 3);
    assert_eq!(replicas_after(Value::Null).await, 1);
    let scale = json!({"spec": {"replicas": 5}});
    cluster.patch::<Deployment>("a", scale).await;
    assert_eq!(replicas_after(Value::Null).await, 5);
    assert_eq!(replicas_after(json!(3)).await, 3);
}

#[tokio::test]
async fn an_apply_that_may_not_create_names_that_verb() {
    let cluster = cluster().await;
    let account = cluster.account::<ConfigMap>(&["patch"]).await;
    let maps = Writer::<ConfigMap>::new(account.client().unwrap()).field_manager("test");
    let refused = maps.apply(None, &cluster.object("a", json!({}))).await;
    let error = refused.unwrap_err();
    let create = cluster.access::<ConfigMap>(&["create"]);
    assert_eq!(error.missing_access(), [create], "{error:?}");
}
