//! Scopes, reads, indexes, the store and the stream of changes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{core::PartialObjectMeta, runtime::reflector::ObjectRef};
use kube_steady::{ErrorKind, testing::Fault};
use serde_json::json;

use super::*;
use support::{logs::Logs, soon};

#[tokio::test]
async fn tells_found_absent_out_of_scope_and_unknown_apart() {
    let cluster = Cluster::shared().await;
    cluster.config_map("a", json!({})).await;
    let (faults, client) = cluster.faulty();
    let not_watching = faults.inject(Fault::Pause, |it| it.verb() == "watch");
    let cache = maps(client, &cluster).start();
    not_watching.reached().await;
    assert_eq!(
        cache.get(&cluster.reference("a")).unwrap_err().kind(),
        ErrorKind::NotReady,
        "listed is not ready"
    );

    drop(not_watching);
    cache.ready(LONG).await.unwrap();
    assert!(cache.get(&cluster.reference("a")).unwrap().is_some());
    assert!(cache.get(&cluster.reference("b")).unwrap().is_none());
    assert_eq!(
        cache
            .get(&ObjectRef::new("a").within("elsewhere"))
            .unwrap_err()
            .kind(),
        ErrorKind::OutOfScope
    );
    for bad in [
        ObjectRef::new("a"),
        ObjectRef::new("a").within(""),
        cluster.reference(""),
        cluster.reference("../a"),
    ] {
        assert_eq!(
            cache.get(&bad).unwrap_err().kind(),
            ErrorKind::Invalid,
            "{bad}"
        );
        assert_eq!(
            cache.get_live(&bad).await.unwrap_err().kind(),
            ErrorKind::Invalid,
            "{bad}"
        );
    }
    let readiness = cache.readiness();
    assert!(readiness.since().is_some() && readiness.last_contact().is_some());
    assert!(
        faults
            .requests()
            .iter()
            .all(|it| it.verb() == "watch" || it.param("resourceVersion").is_none()),
        "lists are consistent"
    );
}

#[tokio::test]
async fn a_live_read_is_absent_only_on_the_api_servers_word() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let cache = maps(client.clone(), &cluster).start();
    let _blind = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    let other = cluster.config_map("a", json!({})).await;
    assert!(
        cache
            .get_live(&cluster.reference("a"))
            .await
            .unwrap()
            .is_some()
    );
    assert!(
        cache
            .get_live(&cluster.reference("b"))
            .await
            .unwrap()
            .is_none()
    );

    for (code, body) in [
        (404, "<html>no route</html>".into()),
        (200, "<html>log in</html>".into()),
        (200, "{}".into()),
        (200, json!(other).to_string()),
    ] {
        let _proxy = faults.inject(Fault::respond(code, body), |it| it.is("get", "configmaps"));
        assert!(cache.get_live(&cluster.reference("b")).await.is_err());
    }
    let _proxy = faults.inject(Fault::respond(404, "<html>no route</html>"), |it| {
        it.is("get", "configmaps")
    });
    assert!(
        kube::Api::<ConfigMap>::namespaced(client, &cluster.ns)
            .get_opt("a")
            .await
            .unwrap()
            .is_none(),
        "kube is fooled"
    );
}

#[tokio::test]
async fn bad_input_is_named_and_never_widens_the_scope() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let builder = || cache_of::<ConfigMap>(client.clone());
    for (builder, named) in [
        (builder().namespaces([""]), "namespace \"\""),
        (builder().namespaces(["ok", "a/b"]), "a/b"),
        (builder().namespaces(Vec::<String>::new()), "empty"),
        (builder().index("x", |_| None).index("x", |_| None), "twice"),
        (
            builder().timeouts(Timeouts::default().request(Duration::ZERO)),
            "timeout",
        ),
    ] {
        let cache = builder.start();
        let error = cache.ready(LONG).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.message().contains(named),
            "{error}"
        );
        assert_eq!(
            cache.get(&cluster.reference("a")).unwrap_err().kind(),
            ErrorKind::Invalid
        );
        assert!(cache.required_access().is_empty() && cache.set_namespaces(["ok"]).is_err());
    }
    assert!(faults.requests().is_empty());

    for (builder, named) in [
        (builder().labels("a in ("), "a in ("),
        (builder().fields("spec.nope=1"), "spec.nope=1"),
    ] {
        let error = builder.start().ready(LONG).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.message().contains(named),
            "{error}"
        );
    }
    let outside = std::thread::scope(|scope| {
        scope
            .spawn(|| builder().start().readiness())
            .join()
            .unwrap()
    });
    assert!(
        outside
            .check()
            .unwrap_err()
            .message()
            .contains("tokio runtime")
    );
}

#[tokio::test]
async fn the_scope_can_change_while_it_runs() {
    let first = Cluster::shared().await;
    let (second, third) = (first.sibling().await, first.sibling().await);
    for (cluster, name) in [(&first, "one"), (&second, "two"), (&third, "three")] {
        cluster.config_map(name, json!({})).await;
    }
    let (faults, client) = first.faulty();
    let cache = synced(cache_of::<ConfigMap>(client).namespaces([&first.ns, &second.ns])).await;
    let mut changes = cache.changes();
    assert_eq!(drain(&mut changes), ["one", "two"]);

    assert_eq!(
        cache.set_namespaces([""]).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(
        cache
            .set_namespaces(Vec::<String>::new())
            .unwrap_err()
            .kind(),
        ErrorKind::Invalid
    );
    faults.clear();
    cache.set_namespaces([&second.ns, &third.ns]).unwrap();
    assert_eq!(
        cache.get(&first.reference("one")).unwrap_err().kind(),
        ErrorKind::OutOfScope
    );
    assert_eq!(
        cache.get(&third.reference("three")).unwrap_err().kind(),
        ErrorKind::NotReady
    );
    assert!(cache.get(&second.reference("two")).unwrap().is_some());
    first.config_map("late", json!({})).await;
    holds(&cache, &["three", "two"]).await;
    assert_eq!(drain(&mut changes), ["-one", "three"]);
    assert!(
        faults
            .requests()
            .iter()
            .all(|it| it.verb() != "list" || it.namespace() == Some(&third.ns))
    );
    assert_eq!(cache.required_access().len(), 2);

    let everywhere = synced(cache_of::<ConfigMap>(first.client.clone())).await;
    everywhere.set_namespaces([&second.ns]).unwrap();
    holds(&everywhere, &["two"]).await;
}

#[tokio::test]
async fn an_object_that_leaves_the_selector_is_a_delete() {
    let cluster = Cluster::shared().await;
    for (name, app) in [("a", "web"), ("b", "web"), ("c", "db")] {
        cluster
            .create::<ConfigMap>(name, json!({"metadata": {"labels": {"app": app}}}))
            .await;
    }
    let cache = synced(
        maps(cluster.client.clone(), &cluster)
            .labels("app in (web)")
            .fields("metadata.name!=b"),
    )
    .await;
    let mut changes = cache.changes();
    assert_eq!(drain(&mut changes), ["a"]);
    cluster
        .patch::<ConfigMap>("a", json!({"metadata": {"labels": {"app": "db"}}}))
        .await;
    let change = soon(changes.next()).await.unwrap();
    assert!(
        change.is_deleted()
            && change.after().is_none()
            && change.before().unwrap().labels()["app"] == "web"
    );
    assert!(
        cache.get(change.reference()).unwrap().is_none(),
        "a change comes after the cache has applied it"
    );
}

#[tokio::test]
async fn caches_cluster_scoped_dynamic_and_metadata_only_kinds() {
    let cluster = Cluster::shared().await;
    cluster.config_map("a", json!({"k": "v"})).await;
    let namespaces = synced(cache_of::<Namespace>(cluster.client.clone())).await;
    assert!(
        namespaces
            .get(&ObjectRef::new(&cluster.ns))
            .unwrap()
            .is_some()
    );
    assert!(
        namespaces
            .get(&ObjectRef::new(&cluster.ns).within("ignored"))
            .unwrap()
            .is_some()
    );

    let kind = ApiResource::erase::<ConfigMap>(&());
    let dynamic =
        synced(dynamic_cache(cluster.client.clone(), kind.clone()).namespaces([&cluster.ns])).await;
    let reference = ObjectRef::new_with("a", kind);
    assert_eq!(
        dynamic.get(&reference).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(
        dynamic
            .get(&reference.within(&cluster.ns))
            .unwrap()
            .unwrap()
            .data["data"]["k"],
        "v"
    );

    let kind = ApiResource::erase::<Namespace>(&());
    let dynamic = synced(dynamic_cache(cluster.client.clone(), kind.clone())).await;
    assert!(
        dynamic
            .get(&ObjectRef::new_with(&cluster.ns, kind))
            .unwrap()
            .is_some()
    );

    let metadata = synced(
        cache_of::<PartialObjectMeta<ConfigMap>>(cluster.client.clone()).namespaces([&cluster.ns]),
    )
    .await;
    cluster.config_map("b", json!({})).await;
    holds(&metadata, &["a", "b"]).await;
    assert!(
        metadata
            .list()
            .unwrap()
            .iter()
            .all(|it| it.types.as_ref().unwrap().kind == "PartialObjectMetadata")
    );
}

#[tokio::test]
async fn drops_managed_fields_unless_asked_and_applies_transforms() {
    let cluster = Cluster::shared().await;
    cluster.config_map("a", json!({"big": "value"})).await;
    let get = async |builder| {
        synced(builder)
            .await
            .get(&cluster.reference("a"))
            .unwrap()
            .unwrap()
    };
    let builder = || maps(cluster.client.clone(), &cluster);
    let plain: Arc<ConfigMap> = get(builder()).await;
    assert!(plain.managed_fields().is_empty() && plain.data.is_some());
    assert!(
        !get(builder().keep_managed_fields(true))
            .await
            .managed_fields()
            .is_empty()
    );

    let emptied = get(builder().transform(|it| *it = ConfigMap::default())).await;
    assert_eq!(
        (
            &emptied.data,
            emptied.name_any(),
            emptied.resource_version()
        ),
        (&None, "a".into(), plain.resource_version())
    );
}

#[tokio::test]
async fn an_index_stays_right_through_updates_deletes_and_relists() {
    let (cluster, other) = (Cluster::shared().await, Cluster::shared().await);
    let (faults, client) = cluster.faulty();
    for name in ["a", "b", "c"] {
        cluster.config_map(name, json!({"x": ""})).await;
    }
    other.config_map("z", json!({"x": ""})).await;
    let builder = cache_of::<ConfigMap>(client)
        .namespaces([&cluster.ns, &other.ns])
        .timeouts(brisk());
    let cache =
        synced(builder.index("key", |it| it.data.clone().unwrap_or_default().into_keys())).await;
    assert_eq!(names(cache.by_index("key", "x")), ["a", "b", "c", "z"]);
    assert_eq!(names(cache.by_index_in(&other.ns, "key", "x")), ["z"]);
    assert_eq!(
        cache.by_index("typo", "x").unwrap_err().kind(),
        ErrorKind::Invalid
    );
    let filed = |key| names(cache.by_index_in(&cluster.ns, "key", key));

    cluster
        .patch::<ConfigMap>("a", json!({"data": {"x": null, "y": ""}}))
        .await;
    cluster.delete::<ConfigMap>("b").await;
    holds(&cache, &["a", "c", "z"]).await;
    assert_eq!(
        (filed("x"), filed("y")),
        (vec!["c".into()], vec!["a".into()])
    );

    let _deaf = faults.inject(Fault::DropEvents, |it| it.verb() == "watch");
    cluster.delete::<ConfigMap>("c").await;
    cluster
        .patch::<ConfigMap>("a", json!({"data": {"x": "", "y": null}}))
        .await;
    let ns = cluster.ns.clone();
    let _expired = faults.inject_once(Fault::Status(410), move |it| {
        it.verb() == "watch" && it.namespace() == Some(&ns)
    });
    holds(&cache, &["a", "z"]).await;
    assert_eq!((filed("x"), filed("y")), (vec!["a".into()], vec![]));
}

#[tokio::test]
async fn the_store_is_ready_only_when_whole_and_shares_the_objects() {
    let (cluster, slow) = (Cluster::shared().await, Cluster::shared().await);
    for name in ["a", "b"] {
        cluster.config_map(name, json!({"name": name})).await;
    }
    let (faults, client) = cluster.faulty();
    let ns = slow.ns.clone();
    let paused = faults.inject(Fault::Pause, move |it| it.namespace() == Some(&ns));
    let cache = cache_of::<ConfigMap>(client)
        .namespaces([&cluster.ns, &slow.ns])
        .start();
    let store = cache.store();
    eventually("one namespace has synced", async || {
        cache.list_in(&cluster.ns).is_ok()
    })
    .await;
    assert!(store.wait_until_ready().now_or_never().is_none());

    drop(paused);
    cache.ready(LONG).await.unwrap();
    store.wait_until_ready().now_or_never().unwrap().unwrap();
    cluster.config_map("c", json!({"name": "c"})).await;
    holds(&cache, &["a", "b", "c"]).await;
    for name in ["a", "b", "c"] {
        let (ours, theirs) = (
            cache.get(&cluster.reference(name)).unwrap().unwrap(),
            store.get(&cluster.reference(name)).unwrap(),
        );
        assert!(Arc::ptr_eq(&ours, &theirs) && ours.data.as_ref().unwrap()["name"] == name);
    }
    cluster.delete::<ConfigMap>("a").await;
    holds(&cache, &["b", "c"]).await;
    assert_eq!(store.len(), 2);
    assert_eq!(
        synced(maps(cluster.client.clone(), &cluster))
            .await
            .store()
            .len(),
        2,
        "asked for late, it is filled at once"
    );
}

#[tokio::test]
async fn a_stalled_reader_gets_one_change_an_object_and_the_cache_stays_fresh() {
    let cluster = Cluster::shared().await;
    cluster.config_map("a", json!({"n": "0"})).await;
    let cache = synced(maps(cluster.client.clone(), &cluster)).await;
    let mut changes = cache.changes();
    drain(&mut changes);
    for n in 1..=100 {
        cluster
            .patch::<ConfigMap>("a", json!({"data": {"n": n.to_string()}}))
            .await;
    }
    let n = |map: &ConfigMap| map.data.as_ref().unwrap()["n"].clone();
    eventually("the cache is fresh", async || {
        n(&cache.list().unwrap()[0]) == "100"
    })
    .await;
    let change = changes.next().await.unwrap();
    assert_eq!(
        (n(change.before().unwrap()), n(change.after().unwrap())),
        ("0".into(), "100".into())
    );
    assert!(drain(&mut changes).is_empty());
}

#[tokio::test]
async fn one_object_that_does_not_decode_is_an_error_and_hides_no_other() {
    /// A Secret whose key `size` must be a number, which in base64 it never is.
    #[derive(Clone, Debug, kube::Resource, serde::Deserialize, Serialize)]
    #[resource(inherit = Secret)]
    struct Picky {
        metadata: kube::api::ObjectMeta,
        data: Option<std::collections::BTreeMap<String, u8>>,
    }
    let (logs, _capturing) = Logs::capture("trace");
    let cluster = Cluster::shared().await;
    let poison = json!({"stringData": {"size": "hunter2"}});
    cluster.create::<Secret>("good", json!({})).await;
    cluster.create::<Secret>("listed-bad", poison.clone()).await;
    let cache = synced(cache_of::<Picky>(cluster.client.clone()).namespaces([&cluster.ns])).await;
    let get = |name: &str| cache.get(&ObjectRef::new(name).within(&cluster.ns));
    let error = get("listed-bad").unwrap_err();
    assert!(
        error.kind() == ErrorKind::Invalid && error.message().contains("listed-bad"),
        "{error}"
    );
    let readable = cache.list_readable(None).unwrap();
    assert_eq!(
        (names(Ok(readable.to_vec())), readable.unreadable().len()),
        (vec!["good".into()], 1)
    );
    assert!(cache.list().unwrap_err().message().contains("listed-bad"));
    let live = cache
        .get_live(&ObjectRef::new("listed-bad").within(&cluster.ns))
        .await
        .unwrap_err();

    let mut changes = cache.changes();
    drain(&mut changes);
    cluster.patch::<Secret>("good", poison).await;
    assert!(!soon(changes.next()).await.unwrap().is_deleted());
    assert!(get("good").is_err(), "neither absent nor the old version");
    cluster.patch::<Secret>("good", json!({"data": null})).await;
    cluster.delete::<Secret>("listed-bad").await;
    eventually("all decode", async || {
        cache.list().is_ok_and(|it| it.len() == 1)
    })
    .await;

    let said = format!("{error:?} {live:?} {cache:?} {}", logs.text());
    assert!(
        said.contains("an object cannot be read")
            && !said.contains("aHVudGVyMg")
            && !said.contains("hunter2")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_of_the_old_scope_that_is_still_running_cannot_cost_the_new_one_an_object() {
    use std::sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    };
    let cluster = Cluster::shared().await;
    let label = json!({"metadata": {"labels": {"test": cluster.ns}}});
    support::each(["a", "b", "c"], |name| {
        cluster.create::<ConfigMap>(name, label.clone())
    })
    .await;
    let (calls, meeting) = (Arc::new(AtomicUsize::new(0)), Barrier::new(2));
    let counter = calls.clone();
    // The body of the old list holds the only sender, so the receiver hears when that list is over.
    let (sender, old_list) = std::sync::mpsc::channel::<()>();
    let (mut sender, old_list) = (Some(sender), parking_lot::Mutex::new(old_list));
    let direct = cluster.client.clone();
    let server = tower::service_fn(move |request| {
        let (direct, held) = (direct.clone(), sender.take());
        let hold = move |frame| {
            let _held = &held;
            frame
        };
        async move {
            let response = direct.send(request).await?;
            Ok::<_, kube::Error>(
                response.map(|body| http_body_util::BodyExt::map_frame(body, hold)),
            )
        }
    });
    // The old list stands at `a` until the new one is at `c`, and then runs on to its end.
    let interleave = move |_: &mut ConfigMap| {
        tokio::task::block_in_place(|| match counter.fetch_add(1, SeqCst) {
            0 => _ = meeting.wait(),
            3 => {
                meeting.wait();
                old_list.lock().recv().unwrap_err();
            }
            _ => {}
        })
    };
    let client = Client::new(server, "default");
    let builder = cache_of(client).labels(format!("test={}", cluster.ns));
    let cache = builder.transform(interleave).start();
    eventually("the old list has begun", async || calls.load(SeqCst) == 1).await;
    cache.set_namespaces([&cluster.ns]).unwrap();
    cache.ready(LONG).await.unwrap();
    assert_eq!(names(cache.list()), ["a", "b", "c"]);
}
