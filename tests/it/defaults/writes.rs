//! What the server answers to writes, and what the crate makes of the answers.

use std::sync::Arc;

use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod, ServiceAccount},
    events::v1::Event,
    rbac::v1::{ClusterRoleBinding, Role},
};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube_steady::{
    Access, Cache,
    children::{ChildSet, Children},
    projection::{Projector, Workloads},
    write::{Events, Observed, StatusUpdate, StatusWriter, Writer},
};

use super::*;

async fn operator(cluster: &Cluster<'_>) -> Operator {
    let client = in_own_namespace(cluster, cluster.client.clone());
    let operator = Operator::builder(client, NAME)
        .namespaces([&cluster.ns])
        .build();
    operator.gate().ready(LONG).await.unwrap();
    operator
}

async fn observe(maps: &Writer<ConfigMap>, cluster: &Cluster<'_>) -> Option<Observed<ConfigMap>> {
    maps.observe(&cluster.reference("a")).await.unwrap()
}

#[tokio::test]
async fn a_missing_object_or_a_taken_name_makes_the_condition_false() {
    let cluster = Cluster::shared().await;
    let parent = service(&cluster, "parent").await;
    let status = StatusWriter::new(cluster.client.clone());
    let missing = cluster.api::<Secret>().get("gone").await.unwrap_err();
    let taken = cluster
        .api()
        .create(
            &Default::default(),
            &cluster.object::<Service>("parent", json!({"spec": {"clusterIP": "None"}})),
        )
        .await
        .unwrap_err();
    for (error, reason) in [(missing, "NotFound"), (taken, "AlreadyExists")] {
        status
            .record(&parent, "Done", &Err(Error::from_kube("do it", error)))
            .await
            .unwrap();
        let condition = condition(&cluster, "parent").await;
        assert_eq!(
            [&condition["status"], &condition["reason"]],
            ["False", reason]
        );
    }
}

#[tokio::test]
async fn a_conflict_is_shown_only_once_it_keeps_coming_back() {
    let cluster = Cluster::shared().await;
    let parent = service(&cluster, "parent").await;
    let status = StatusWriter::new(cluster.client.clone());
    let conflict = Err(Error::new(ErrorKind::Conflict, "it has changed"));
    status.record(&parent, "Done", &conflict).await.unwrap();
    assert_eq!(condition(&cluster, "parent").await, Value::Null);
    eventually("the conflict is shown", async || {
        status.record(&parent, "Done", &conflict).await.unwrap();
        condition(&cluster, "parent").await["reason"] == "Conflict"
    })
    .await;
    for outcome in [Ok(Report::default()), conflict] {
        status.record(&parent, "Done", &outcome).await.unwrap();
        assert_eq!(condition(&cluster, "parent").await["status"], "True");
    }
}

#[tokio::test]
async fn a_writers_apply_leaves_a_childs_fields_and_the_child_leaves_the_writers() {
    let cluster = Cluster::shared().await;
    let operator = operator(&cluster).await;
    let parent = service(&cluster, "parent").await;
    let children = operator.children::<Service>().kind::<ConfigMap>().start();
    let desired = |value: &str| {
        ChildSet::new().with(cluster.object::<ConfigMap>("a", json!({"data": {"k": value}})))
    };
    drop(children.reconcile(&parent, desired("1")).await.unwrap());

    let maps = operator.writer::<ConfigMap>(["get", "patch"]);
    let annotated = cluster.object("a", json!({"metadata": {"annotations": {"note": "x"}}}));
    let stored = maps
        .apply(observe(&maps, &cluster).await, &annotated)
        .await
        .unwrap()
        .into_result()
        .unwrap();
    assert!(stored.data.is_some() && stored.owner_references().len() == 1);
    drop(children.reconcile(&parent, desired("2")).await.unwrap());
    assert_eq!(
        cluster.get::<ConfigMap>("a").await.unwrap().annotations()["note"],
        "x"
    );
}

#[tokio::test]
async fn two_writers_of_one_kind_cannot_apply_under_one_name() {
    let cluster = Cluster::shared().await;
    let operator = operator(&cluster).await;
    let first = operator.writer::<ConfigMap>(["get", "create", "patch"]);
    let second = operator.writer::<ConfigMap>(["get", "patch"]);
    let map = |key: &str| cluster.object::<ConfigMap>("a", json!({"data": {key: ""}}));
    let error = first.apply(None, &map("first")).await.unwrap_err();
    assert!(
        error.message().contains("field_manager()") && error.message().contains(file!()),
        "{error}"
    );

    let second = second.field_manager("second");
    drop(first.apply(None, &map("first")).await.unwrap());
    drop(
        second
            .apply(observe(&second, &cluster).await, &map("second"))
            .await
            .unwrap(),
    );
    assert_eq!(cluster.data("a").await.len(), 2);
}

#[tokio::test]
async fn an_apply_removes_what_the_writer_created_and_keeps_what_it_patched() {
    let cluster = Cluster::shared().await;
    let maps = Writer::<ConfigMap>::new(cluster.client.clone()).field_manager(NAME);
    let created = maps
        .create(&cluster.object("a", json!({"data": {"kept": "", "dropped": ""}})))
        .await;
    let patched = maps
        .patch(
            created.unwrap().into_result().unwrap(),
            json!({"data": {"patched": ""}}),
        )
        .await;
    let applied = cluster.object("a", json!({"data": {"kept": ""}}));
    drop(
        maps.apply(patched.unwrap().into_result().ok(), &applied)
            .await
            .unwrap(),
    );
    assert_eq!(
        Vec::from_iter(cluster.data("a").await.into_keys()),
        ["kept", "patched"]
    );
}

#[tokio::test]
async fn a_malformed_or_oversized_write_is_invalid() {
    let cluster = Cluster::shared().await;
    let variable = json!({"name": "A", "value": ""});
    let spec = support::cluster::pod_spec(json!({"containers": [{"env": [variable, variable]}]}));
    let pods = Writer::<Pod>::new(cluster.client.clone()).field_manager(NAME);
    let twice = pods
        .apply(None, &cluster.object("twice", json!({"spec": spec})))
        .await;
    let spec = support::cluster::pod_spec(json!({"containers": [{"args": ["x".repeat(2 << 20)]}]}));
    let large = pods
        .create(&cluster.object("large", json!({"spec": spec})))
        .await;
    for outcome in [twice, large] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(cluster.list::<Pod>().await, []);
}

#[tokio::test]
async fn every_writer_stores_text_as_it_is_given() {
    const TEXT: &str =
        "a\u{85}b\u{7f}\u{9f}\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}<&>\u{1f600}\u{1}";
    let cluster = Cluster::shared().await;
    let to = cluster.sibling().await;
    let operator = operator(&cluster).await;
    let map = |name| cluster.object::<ConfigMap>(name, json!({"data": {"k": TEXT}}));
    let parent = service(&cluster, "parent").await;

    let maps = operator.writer::<ConfigMap>(["get", "create", "update", "patch"]);
    drop(maps.apply(None, &map("applied")).await.unwrap());
    drop(maps.create(&map("created")).await.unwrap());
    let empty = async |name| {
        maps.create(&cluster.object(name, json!({})))
            .await
            .unwrap()
            .into_result()
            .unwrap()
    };
    drop(
        maps.update(empty("updated").await, |it| it.data = map("").data)
            .await
            .unwrap(),
    );
    drop(
        maps.patch(empty("patched").await, json!({"data": {"k": TEXT}}))
            .await
            .unwrap(),
    );
    let own = kube::Api::<ConfigMap>::namespaced(operator.client(), &cluster.ns);
    own.patch("own", &PatchParams::apply("me"), &Patch::Apply(map("own")))
        .await
        .unwrap();
    let children: Children<Service> = operator.children().kind::<ConfigMap>().start();
    drop(
        children
            .reconcile(&parent, ChildSet::new().with(map("child")))
            .await
            .unwrap(),
    );
    let usage = Workloads::builder(operator.client())
        .namespaces([&cluster.ns])
        .start();
    drop(
        Projector::new(operator.client(), NAME, usage)
            .reconcile(map("projected"))
            .await
            .unwrap(),
    );
    let cache = operator
        .cache::<ConfigMap>()
        .namespaces([&cluster.ns, &to.ns]);
    drop(
        Propagator::new(cache, NAME, Between::new(&cluster, &to))
            .sweep()
            .await
            .unwrap(),
    );
    let stored = [cluster.list::<ConfigMap>().await, to.list().await].concat();
    assert_eq!(stored.len(), 14);
    for map in stored {
        assert_eq!(map.data.unwrap()["k"], TEXT, "{:?}", map.metadata.name);
    }

    // The second write tests for the text of the first.
    let status = operator.status::<Service>();
    for reason in ["First", "Second"] {
        status
            .set(
                &parent,
                StatusUpdate::new().condition("Done", true, reason, TEXT),
            )
            .await
            .unwrap();
    }
    assert_eq!(condition(&cluster, "parent").await["message"], TEXT);
}

#[tokio::test]
async fn the_check_after_a_delete_is_made_though_the_call_is_cancelled() {
    let cluster = Cluster::shared().await;
    let uid = cluster.config_map("a", json!({"k": "v"})).await.uid();
    let maps = Writer::<ConfigMap>::new(cluster.client.clone());
    let (is_asked_again, is_cancelled) = (
        Arc::new(tokio::sync::Notify::new()),
        Arc::new(tokio::sync::Notify::new()),
    );
    let state = (
        cluster.clone(),
        is_asked_again.clone(),
        is_cancelled.clone(),
    );
    let check = move |_| {
        let (cluster, is_asked_again, is_cancelled) = state.clone();
        async move {
            if cluster.get::<ConfigMap>("a").await.is_some() {
                return Ok(true);
            }
            is_asked_again.notify_one();
            is_cancelled.notified().await;
            Ok(false)
        }
    };
    let observed = observe(&maps, &cluster).await.unwrap();
    tokio::select! {
        outcome = maps.delete_with_last_look(observed, check) => panic!("{outcome:?}"),
        () = is_asked_again.notified() => is_cancelled.notify_one(),
    }
    eventually("it is put back", async || {
        cluster
            .uid::<ConfigMap>("a")
            .await
            .is_some_and(|it| Some(it) != uid)
    })
    .await;
}

#[tokio::test]
async fn the_propagator_keeps_claims_and_whatever_is_marked_to_keep() {
    let from = Cluster::shared().await;
    let to = from.sibling().await;
    let spec =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    from.create::<PersistentVolumeClaim>("a", json!({"spec": spec}))
        .await;
    from.config_map("a", json!({})).await;
    let scope = [&from.ns, &to.ns];
    let claims = || {
        Propagator::new(
            Cache::<PersistentVolumeClaim>::builder(from.client.clone()).namespaces(scope),
            NAME,
            Between::new(&from, &to),
        )
    };
    let maps = || {
        Propagator::new(
            Cache::<ConfigMap>::builder(from.client.clone()).namespaces(scope),
            NAME,
            Between::new(&from, &to),
        )
    };
    drop(Report::combine([claims().sweep().await, maps().sweep().await]).unwrap());

    to.patch::<ConfigMap>(
        "a",
        json!({"metadata": {"annotations": {"kube-steady/keep": "true"}}}),
    )
    .await;
    from.patch::<PersistentVolumeClaim>("a", json!({"metadata": {"finalizers": null}}))
        .await;
    from.delete::<PersistentVolumeClaim>("a").await;
    from.delete::<ConfigMap>("a").await;
    let report = Report::combine([claims().sweep().await, maps().sweep().await]).unwrap();
    assert_eq!(
        (report.count(Reason::Protected), report.changed()),
        (2, 0),
        "{report}"
    );
    assert_eq!(
        claims()
            .prune(true)
            .sweep()
            .await
            .unwrap()
            .count(Reason::Removed),
        1
    );
}

#[tokio::test]
async fn the_propagator_leaves_out_tokens_and_helm_releases_unless_asked() {
    let from = Cluster::shared().await;
    let to = from.sibling().await;
    from.create::<ServiceAccount>("account", json!({})).await;
    let token = json!({"type": "kubernetes.io/service-account-token", "metadata": {"annotations": {"kubernetes.io/service-account.name": "account"}}});
    from.create::<Secret>("token", token).await;
    let release = json!({"type": "helm.sh/release.v1", "metadata": {"labels": {"owner": "helm"}}});
    from.create::<Secret>("sh.helm.release.v1.shop.v1", release)
        .await;
    from.create::<Secret>("plain", json!({})).await;
    let propagator = || {
        Propagator::new(
            Cache::<Secret>::builder(from.client.clone()).namespaces([&from.ns, &to.ns]),
            NAME,
            Between::new(&from, &to),
        )
    };
    assert_eq!(
        propagator().sweep().await.unwrap().count(Reason::Created),
        1
    );
    assert_eq!(
        propagator()
            .copy_system_objects(true)
            .sweep()
            .await
            .unwrap()
            .count(Reason::Created),
        2
    );
    // The copies that exist stay for as long as their sources do.
    assert_eq!(propagator().sweep().await.unwrap().changed(), 0);
    from.delete::<Secret>("token").await;
    assert_eq!(
        propagator().sweep().await.unwrap().count(Reason::Removed),
        1
    );
}

#[tokio::test]
async fn an_event_is_published_for_any_name_and_a_repeat_is_counted() {
    let cluster = Cluster::shared().await;
    let events = Events::<Role>::new(cluster.client.clone(), NAME);
    for name in ["system:a:B", &"x".repeat(253), ":"] {
        let role = cluster.create::<Role>(name, json!({})).await;
        for _ in 0..3 {
            events.warning(&role, "Odd", &"é".repeat(2000)).await;
        }
    }
    let counts: Vec<_> = cluster
        .list::<Event>()
        .await
        .into_iter()
        .map(|it| it.series.unwrap().count)
        .collect();
    assert_eq!(counts, [3, 3, 3]);
}

#[tokio::test]
async fn a_cluster_role_binding_of_a_missing_role_is_forbidden_and_not_absent() {
    let cluster = Cluster::shared().await;
    let account = cluster
        .plane
        .account([Access::to::<ClusterRoleBinding>(["create"])])
        .await
        .unwrap();
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "missing"});
    let binding =
        serde_json::from_value(json!({"metadata": {"name": cluster.ns}, "roleRef": role})).unwrap();
    let error = Writer::<ClusterRoleBinding>::new(account.client().unwrap())
        .create(&binding)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Forbidden, "{error}");
}

#[tokio::test]
async fn an_apply_follows_its_kind_to_a_new_api_version() {
    let cluster = Cluster::shared().await;
    let group = format!("{}.test", cluster.ns);
    let versions = support::versions::Versions::install(&cluster, &group, "Thing").await;
    let writer = |version| {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, version, "Thing"));
        let reference =
            kube::runtime::reflector::ObjectRef::new_with("a", kind.clone()).within(&cluster.ns);
        let thing = DynamicObject::new("a", &kind).within(&cluster.ns);
        (
            Writer::<DynamicObject>::new_with(cluster.client.clone(), kind).field_manager(NAME),
            reference,
            thing,
        )
    };
    let (old, _, thing) = writer("v1");
    drop(
        old.apply(None, &thing.data(json!({"spec": {"old": 1}})))
            .await
            .unwrap(),
    );
    versions.drop_v1(&cluster).await;

    let (new, reference, thing) = writer("v2");
    let applied = new
        .apply(
            new.observe(&reference).await.unwrap(),
            &thing.data(json!({"spec": {"new": 1}})),
        )
        .await;
    assert_eq!(
        applied.unwrap().into_result().unwrap().data["spec"],
        json!({"new": 1})
    );
}

#[tokio::test]
async fn a_service_and_a_job_are_copied_without_what_the_server_has_assigned() {
    use k8s_openapi::api::batch::v1::Job;
    let from = Cluster::shared().await;
    let to = from.sibling().await;
    from.create::<Service>(
        "s",
        json!({"spec": {"type": "NodePort", "ports": [{"port": 80}]}}),
    )
    .await;
    let pod = support::cluster::pod_spec(json!({"restartPolicy": "Never"}));
    from.create::<Job>("j", json!({"spec": {"template": {"spec": pod}}}))
        .await;
    let operator = Operator::builder(from.client.clone(), NAME)
        .namespaces([&from.ns, &to.ns])
        .without_lease()
        .build();
    let services = operator.propagator::<Service, _>(Between::new(&from, &to));
    let jobs = operator.propagator::<Job, _>(Between::new(&from, &to));
    for expected in [2, 0] {
        assert_eq!(
            Report::combine([services.sweep().await, jobs.sweep().await])
                .unwrap()
                .changed(),
            expected
        );
    }
}

#[tokio::test]
async fn a_role_as_a_child_says_which_permission_it_needs() {
    use k8s_openapi::api::rbac::v1::Role;
    use kube_steady::children::{ChildSet, Children};
    let cluster = Cluster::shared().await;
    let parent = cluster.config_map("p", json!({})).await;
    let rights = [
        cluster.access::<Role>(&["get", "list", "watch", "create", "patch", "delete"]),
        cluster.access::<ConfigMap>(&["get"]),
    ];
    let account = cluster.plane.account(rights).await.unwrap();
    let children = Children::<ConfigMap>::builder(account.client().unwrap(), NAME)
        .namespaces([&cluster.ns])
        .kind::<Role>()
        .start();
    let desired = || ChildSet::new().with(cluster.object::<Role>("r", support::hnc::role("pods")));
    let error = children.reconcile(&parent, desired()).await.unwrap_err();
    let escalate = |it: &kube_steady::Access| it.verbs().any(|it| it == "escalate");
    assert!(
        error.missing_access().iter().any(escalate)
            && children.required_access().iter().any(escalate),
        "{error}"
    );
    account
        .grant(error.missing_access().to_vec())
        .await
        .unwrap();
    assert_eq!(
        children
            .reconcile(&parent, desired())
            .await
            .unwrap()
            .changed(),
        1
    );
}
