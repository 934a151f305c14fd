//! A write is made only on the object that was observed.

use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
    rbac::v1::ClusterRole,
};
use kube::{
    Client, ResourceExt,
    api::{ApiResource, DynamicObject, PartialObjectMeta},
    runtime::reflector::ObjectRef,
};
use kube_steady::{
    ErrorKind,
    cache::Object,
    write::{Outcome, Writer},
};
use serde::Serialize;
use serde_json::json;
use support::unique;

use super::{App, Closed, cluster, conflict, done, label, observe};

/// Takes `object` through every write: after an edit, after a delete, and beside a namesake.
async fn only_the_observed_version_is_written<K: Object + Serialize>(
    client: &Client,
    dyntype: K::DynamicType,
    object: K,
) {
    let writer = Writer::<K>::new_with(client.clone(), dyntype.clone()).field_manager("test");
    let reference = ObjectRef::from_obj_with(&object, dyntype);
    let patch = |mark: &str| json!({"metadata": {"labels": {"mark": mark}}});
    let observe_for_each_write = async || {
        let mut all = Vec::new();
        for _ in 0..4 {
            all.push(observe(&writer, &reference).await);
        }
        all
    };
    let all_conflict = async |mut stale: Vec<_>| {
        conflict(writer.update(stale.remove(0), label("stale")).await);
        conflict(writer.patch(stale.remove(0), patch("stale")).await);
        conflict(writer.apply(Some(stale.remove(0)), &object).await);
        writer.delete(stale.remove(0)).await
    };

    assert!(writer.observe(&reference).await.unwrap().is_none());
    let created = done(writer.create(&object).await);
    assert!(conflict(writer.create(&object).await).kind() == ErrorKind::AlreadyExists);
    assert!(conflict(writer.apply(None, &object).await).kind() == ErrorKind::AlreadyExists);

    let before_the_edit = observe_for_each_write().await;
    let updated = done(writer.update(created, label("updated")).await);
    assert_eq!(updated.labels()["mark"], "updated");
    let patched = done(writer.patch(updated, patch("patched")).await);
    assert_eq!(patched.labels()["mark"], "patched");
    conflict(all_conflict(before_the_edit).await);

    let before_the_delete = observe_for_each_write().await;
    let before_the_namesake = observe_for_each_write().await;
    done(writer.delete(patched).await);
    done(all_conflict(before_the_delete).await);
    let found = writer.observe(&reference).await.unwrap();
    assert!(found.is_none(), "a write has made it again");

    let namesake = done(writer.apply(None, &object).await);
    conflict(all_conflict(before_the_namesake).await);
    let stored = observe(&writer, &reference).await;
    assert_eq!(stored.resource_version(), namesake.resource_version());
    done(writer.delete(stored).await);
}

#[tokio::test]
async fn a_built_in_kind_is_written_only_as_observed() {
    let cluster = cluster().await;
    let map: ConfigMap = cluster.object("a", json!({"data": {"k": "v"}}));
    only_the_observed_version_is_written(&cluster.client, (), map).await;
    // A PUT may create a Lease.
    let lease: Lease = cluster.object("a", json!({}));
    only_the_observed_version_is_written(&cluster.client, (), lease).await;
}

#[tokio::test]
async fn a_custom_kind_is_written_only_as_observed() {
    let cluster = cluster().await;
    let app: App = cluster.object("a", json!({"spec": {}}));
    only_the_observed_version_is_written(&cluster.client, (), app).await;
}

#[tokio::test]
async fn a_dynamic_kind_is_written_only_as_observed() {
    let cluster = cluster().await;
    let apps = ApiResource::erase::<App>(&());
    let mut app = DynamicObject::new("a", &apps).within(&cluster.ns);
    app.types = None;
    only_the_observed_version_is_written(&cluster.client, apps, app).await;
    let roles = ApiResource::erase::<ClusterRole>(&());
    let role = DynamicObject::new(&unique("dynamic"), &roles);
    only_the_observed_version_is_written(&cluster.client, roles, role).await;
}

#[tokio::test]
async fn a_cluster_scoped_kind_is_written_only_as_observed() {
    let cluster = cluster().await;
    let mut role = ClusterRole::default();
    role.metadata.name = Some(unique("odd: name?"));
    only_the_observed_version_is_written(&cluster.client, (), role).await;
}

#[tokio::test]
async fn a_write_that_would_change_nothing_is_not_sent() {
    let cluster = cluster().await;
    cluster.config_map("a", json!({"k": "v"})).await;
    let (faults, client) = cluster.faulty();
    let maps = Writer::<ConfigMap>::new(client);
    let map = observe(&maps, &cluster.reference("a")).await;
    let Ok(Outcome::Kept(map)) = maps.update(map, |_| {}).await else {
        panic!("the update was not kept");
    };
    let patch = json!({"data": {"k": "v", "absent": null}});
    assert!(matches!(maps.patch(map, patch).await, Ok(Outcome::Kept(_))));
    assert_eq!(faults.writes(), []);
}

#[tokio::test]
async fn an_update_keeps_the_fields_that_the_type_does_not_know() {
    let cluster = cluster().await;
    let parts = json!([{"name": "x", "size": 1, "new": 1}, {"name": "y", "size": 1, "new": 2}]);
    cluster.create::<App>("a", json!({"spec": {}})).await;
    let spec = json!({"spec": {"new": true, "parts": parts}});
    cluster.patch::<App>("a", spec).await;

    let apps = Writer::<App>::new(cluster.client.clone());
    let app = observe(&apps, &cluster.reference("a")).await;
    let edit = |app: &mut App| {
        app.spec.parts.remove(0);
        app.spec.parts[0].size = 2;
    };
    done(apps.update(app, edit).await);
    let metadata = Writer::<PartialObjectMeta<App>>::new(cluster.client.clone());
    let app = observe(&metadata, &ObjectRef::new("a").within(&cluster.ns)).await;
    done(metadata.update(app, label("metadata")).await);

    let resource = ApiResource::erase::<App>(&());
    let api = kube::Api::<DynamicObject>::namespaced_with(cluster.client, &cluster.ns, &resource);
    let stored = api.get("a").await.unwrap();
    let expected = json!({"size": 0, "new": true, "parts": [{"name": "y", "size": 2, "new": 2}]});
    assert_eq!(stored.data["spec"], expected);
    assert_eq!(stored.labels()["mark"], "metadata");
}

#[tokio::test]
async fn an_edit_cannot_loosen_the_preconditions_or_aim_elsewhere() {
    let cluster = cluster().await;
    cluster.config_map("a", json!({})).await;
    let maps = Writer::<ConfigMap>::new(cluster.client.clone());
    let reference = cluster.reference("a");
    let first = observe(&maps, &reference).await;
    let second = observe(&maps, &reference).await;
    let edit = json!({"data": {"k": "theirs"}});
    cluster.patch::<ConfigMap>("a", edit).await;

    let ours: ConfigMap = cluster.object("a", json!({"data": {"k": "ours"}}));
    conflict(maps.update(first, |map| *map = ours).await);
    let patch = json!({"metadata": {"uid": null, "resourceVersion": null}, "data": {"k": "ours"}});
    conflict(maps.patch(second, patch).await);

    let rename = |map: &mut ConfigMap| map.metadata.name = Some("b".into());
    let renamed = maps.update(observe(&maps, &reference).await, rename).await;
    assert!(
        renamed
            .unwrap_err()
            .message()
            .contains(r#"its name is "b""#)
    );
    for bad in [json!([]), json!({"metadata": null})] {
        let outcome = maps.patch(observe(&maps, &reference).await, bad).await;
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(cluster.data("a").await["k"], "theirs");
}

#[tokio::test]
async fn bad_input_is_named_and_not_sent() {
    let cluster = cluster().await;
    let (faults, client) = cluster.faulty();
    let maps = Writer::<ConfigMap>::new(client);
    for (metadata, words) in [
        (json!({"name": "a"}), "no namespace"),
        (json!({"namespace": "a"}), "neither a name nor"),
        (json!({"namespace": "", "name": "a"}), "invalid namespace"),
        (json!({"namespace": "a", "name": "a/b"}), "invalid object"),
    ] {
        let map = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let error = maps.create(&map).await.unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
    let unmanaged = maps.apply(None, &cluster.object("a", json!({}))).await;
    assert!(unmanaged.unwrap_err().message().contains("field_manager()"));
    assert_eq!(faults.requests(), []);
}

#[tokio::test]
async fn a_dry_run_sends_nothing_and_its_objects_cannot_be_written() {
    let cluster = cluster().await;
    cluster.config_map("a", json!({"k": "v"})).await;
    let (faults, client) = cluster.faulty();
    let real = Writer::<ConfigMap>::new(client).field_manager("test");
    let dry = real.clone().dry_run(true);

    let new = done(dry.create(&cluster.object("b", json!({}))).await);
    let new = done(dry.update(new, label("new")).await);
    done(dry.delete_with_last_look(new, async |_| Ok(true)).await);
    let map = observe(&dry, &cluster.reference("a")).await;
    let map = done(dry.patch(map, json!({"data": {"p": "1"}})).await);
    let applied = cluster.object("a", json!({"data": {"q": "1"}}));
    let map = done(dry.apply(Some(map), &applied).await);
    assert_eq!(json!(map.data), json!({"k": "v", "p": "1", "q": "1"}));

    let error = real.update(map, label("real")).await.unwrap_err();
    assert!(error.message().contains("dry run"), "{error}");
    assert_eq!(faults.writes(), []);
}

#[tokio::test]
async fn a_closed_gate_stops_every_write() {
    let cluster = cluster().await;
    let map = cluster.config_map("a", json!({})).await;
    let (faults, client) = cluster.faulty();
    for dry_run in [false, true] {
        let maps = Writer::<ConfigMap>::new(client.clone())
            .field_manager("test")
            .dry_run(dry_run)
            .gate(Closed);
        let seen = async || observe(&maps, &cluster.reference("a")).await;
        let patch = json!({"data": {"k": "v"}});
        for error in [
            maps.create(&map).await.unwrap_err(),
            maps.update(seen().await, label("x")).await.unwrap_err(),
            maps.patch(seen().await, patch).await.unwrap_err(),
            maps.apply(None, &map).await.unwrap_err(),
            maps.delete(seen().await).await.unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Halted);
        }
    }
    assert_eq!(faults.writes(), []);
}

#[tokio::test]
async fn the_fix_of_a_refusal_grants_the_declared_verbs() {
    let cluster = cluster().await;
    let account = cluster.account::<ConfigMap>(&[]).await;
    let maps = Writer::<ConfigMap>::new(account.client().unwrap())
        .namespaces([&cluster.ns])
        .verbs(["get", "create"]);
    let needed = [cluster.access::<ConfigMap>(&["get", "create"])];
    assert_eq!(maps.required_access(), needed);
    let error = maps.observe(&cluster.reference("a")).await.unwrap_err();
    assert_eq!(error.missing_access(), needed);

    account.grant(needed).await.unwrap();
    done(maps.create(&cluster.object("a", json!({}))).await);
}

#[tokio::test]
async fn debug_shows_no_content() {
    let cluster = cluster().await;
    let secrets = Writer::<Secret>::new(cluster.client.clone());
    let secret = cluster.object("a", json!({"type": "hunter2", "stringData": {"k": "v"}}));
    let secret = done(secrets.create(&secret).await);
    let text = format!("{secret:?}");
    let text = format!("{text} {:?}", secrets.delete(secret).await);
    assert!(!text.contains("hunter2"), "{text}");
    assert!(text.ends_with("Ok(Done)"), "{text}");
}
