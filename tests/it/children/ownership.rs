//! Whose an object is, and what a parent may own.

use k8s_openapi::api::{core::v1::Namespace, rbac::v1::ClusterRole};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use kube_steady::{gate::Readiness, testing::MemoryGate};
use support::{cluster::all_but_one, unique};

use super::*;

#[tokio::test]
async fn a_namesake_that_is_not_ours_is_never_written_and_is_reported() {
    let family = Family::new().await;
    let controller = |name: &str, uid: &str| json!([{"apiVersion": "children.test/v1", "kind": "Parent", "name": name, "uid": uid, "controller": true}]);
    let labels = json!({"kube-steady/children": OWNER, "kube-steady/parent": family.parent.uid()});
    let mut of_another_operator = family.controlled();
    of_another_operator["labels"] = json!({"kube-steady/children": "other"});
    let mut of_a_later_release = family.controlled();
    of_a_later_release["labels"] = labels.clone();
    of_a_later_release["annotations"] = json!({"kube-steady/child": r#"{"format":2}"#});
    let strangers = [
        ("ownerless", json!({}), "no controller"),
        (
            "others",
            json!({"ownerReferences": controller("q", "1")}),
            r#"Parent "q""#,
        ),
        (
            "former",
            json!({"ownerReferences": controller("p", "2")}),
            "former UID",
        ),
        ("labelled", json!({"labels": labels}), "no controller"),
        ("shared", of_another_operator, r#""other" manages it"#),
        ("later", of_a_later_release, "later format"),
    ];
    // The first pass has caches that know none of them.
    let mut frozen = Some(family.freeze());
    for (name, metadata, _) in &strangers {
        family
            .cluster
            .create::<ConfigMap>(name, json!({"metadata": metadata}))
            .await;
    }
    let before = family.cluster.list::<ConfigMap>().await;
    let desired = || maps(&strangers.each_ref().map(|it| it.0));
    for is_stale in [true, false] {
        let report = match is_stale {
            true => family.stale_pass(desired()).await.unwrap(),
            false => family.pass(desired()).await.unwrap(),
        };
        frozen.take();
        assert_eq!(report.count(Reason::NameTaken), strangers.len(), "{report}");
        for (entry, (name, _, why)) in report.entries().iter().zip(&strangers) {
            assert!(
                entry.subject().ends_with(name) && entry.detail().contains(why),
                "{entry}"
            );
        }
    }
    assert!(family.faults.writes().is_empty());

    let kept = family.outcome(ChildSet::new()).await;
    let expected = ["labelled", "later"].map(|it| format!("cannot_tell ConfigMap {it}"));
    assert_eq!(kept, expected);
    assert_eq!(family.cluster.list::<ConfigMap>().await, before);
}

#[tokio::test]
async fn a_parent_hears_of_its_children_and_comes_back_for_a_name_that_is_taken() {
    let family = Family::new().await;
    family.cluster.config_map("taken", json!({})).await;
    let report = family.pass(maps(&["taken"])).await.unwrap();
    assert_eq!(
        report.requeue_after(),
        Some(std::time::Duration::from_secs(1))
    );
    family.pass(maps(&["taken"])).await.unwrap();
    assert_eq!(family.requests(), ["get configmaps"]);
    family.cluster.delete::<ConfigMap>("taken").await;
    assert_eq!(
        family.outcome(maps(&["taken"])).await,
        ["created ConfigMap taken"]
    );

    let restarted = family.restarted().await;
    assert_eq!(
        soon(restarted.children.changes().next())
            .await
            .unwrap()
            .name,
        "p"
    );
}

#[tokio::test]
async fn an_ownerless_namesake_is_adopted_only_if_asked() {
    let kind = Kind::of::<ConfigMap>().adopt(true);
    let family = Family::with(Cluster::shared().await, |it| it.kind_with(kind)).await;
    let managed = family
        .cluster
        .config_map("managed", json!({"theirs": ""}))
        .await;
    family
        .cluster
        .config_map("once", json!({"theirs": ""}))
        .await;
    let desired =
        || maps(&["managed"]).with(Child::from(map("once", json!({"k": "v"}))).create_only());
    assert_eq!(
        family.outcome(desired()).await,
        ["adopted ConfigMap managed", "adopted ConfigMap once"]
    );
    assert_eq!(
        family.cluster.uid::<ConfigMap>("managed").await,
        managed.uid()
    );
    assert!(
        family
            .cluster
            .data("managed")
            .await
            .keys()
            .eq(["k", "theirs"])
    );
    assert!(family.cluster.data("once").await.keys().eq(["theirs"]));
    family.assert_converged(desired()).await;
    assert_eq!(
        family
            .pass(ChildSet::new())
            .await
            .unwrap()
            .count(Reason::Removed),
        2
    );
}

#[tokio::test]
async fn what_the_operator_made_before_is_taken_over_in_place() {
    let family = Family::new().await;
    let old = json!({"metadata": family.controlled(), "data": {"shared": "v", "old": "v"}});
    family
        .cluster
        .create::<ConfigMap>("posted", old.clone())
        .await;
    family
        .cluster
        .create::<ConfigMap>("unwanted", old.clone())
        .await;
    for manager in ["before", OWNER] {
        let object: ConfigMap = family.cluster.object(manager, old.clone());
        let api = family.cluster.api::<ConfigMap>();
        api.patch(manager, &PatchParams::apply(manager), &Patch::Apply(object))
            .await
            .unwrap();
    }
    let mut pod = worker("older");
    pod.metadata.owner_references =
        serde_json::from_value(family.controlled()["ownerReferences"].take()).unwrap();
    family
        .cluster
        .api()
        .create(&Default::default(), &pod)
        .await
        .unwrap();
    let uids = async || {
        let maps = family
            .cluster
            .list::<ConfigMap>()
            .await
            .into_iter()
            .map(|it| it.uid());
        let pods = family
            .cluster
            .list::<Pod>()
            .await
            .into_iter()
            .map(|it| it.uid());
        maps.chain(pods).collect::<Vec<_>>()
    };
    let before = uids().await;

    let desired = |key: &str| {
        workers(1).with_all(["posted", "before", OWNER].map(|name| map(name, json!({key: "v"}))))
    };
    let report = family.pass(desired("shared")).await.unwrap();
    assert_eq!(
        (report.count(Reason::Adopted), report.changed()),
        (4, 4),
        "{report}"
    );
    family.assert_converged(desired("shared")).await;

    family.pass(desired("new")).await.unwrap();
    for (name, keys) in [
        ("posted", &["new", "old"][..]),
        ("before", &["new", "old"]),
        (OWNER, &["new"]),
    ] {
        let data = family.cluster.data(name).await;
        assert_eq!(Vec::from_iter(data.keys()), keys, "{name}");
    }
    assert_eq!(uids().await, before);
}

#[tokio::test]
async fn a_bad_set_is_invalid_and_nothing_is_written() {
    let family = Family::with(Cluster::shared().await, |it| {
        usual_kinds(it).kind::<ClusterRole>()
    })
    .await;
    let with_metadata = |metadata: Value| object::<ConfigMap>("bad", json!({"metadata": metadata}));
    let other =
        json!([{"apiVersion": "v1", "kind": "Pod", "name": "x", "uid": "1", "controller": true}]);
    let yielding = |pointer: &str| Child::from(deployment(None, json!({}))).yield_fields([pointer]);
    let good = || maps(&["good"]);
    for (desired, expected) in [
        (
            good().with(with_metadata(json!({"namespace": "other"}))),
            r#"ConfigMap "bad": a namespaced parent"#,
        ),
        (
            good().with(object::<ClusterRole>("bad", json!({}))),
            r#"ClusterRole "bad": a namespaced parent"#,
        ),
        (
            good().with(with_metadata(json!({"ownerReferences": other}))),
            "another object as its controller",
        ),
        (
            good().then().with(map("good", json!({}))),
            r#"ConfigMap "good": it is desired twice"#,
        ),
        (
            workers(1).replicas(worker("b"), 1),
            r#"Pod "w-": it is desired twice"#,
        ),
        (
            good().with(object::<Namespace>("bad", json!({}))),
            "Namespace of v1 was not declared",
        ),
        (good().with(worker("a")), "use replicas()"),
        (
            good().replicas(map("named", json!({})), 1),
            "need a generateName",
        ),
        (good().with(map("a/b", json!({}))), "object name"),
        (good().with(yielding("spec")), "must be a JSON pointer"),
        (
            good().with(yielding("/metadata/labels")),
            "identifies the child",
        ),
        (
            good().with(yielding("/spec/template/spec/containers/0")),
            "item of a list",
        ),
    ] {
        let error = failure(family.pass(desired).await, ErrorKind::Invalid);
        assert!(error.message().contains(expected), "{error}");
        assert_eq!(family.requests(), NOTHING);
    }

    for builder in [
        Children::builder(family.cluster.client.clone(), "not a label").kind::<Pod>(),
        Children::builder(family.cluster.client.clone(), OWNER)
            .kind::<Pod>()
            .kind::<Pod>(),
    ] {
        let children = builder.start();
        failure(
            children.reconcile(&family.parent, ChildSet::new()).await,
            ErrorKind::Invalid,
        );
        assert_eq!(
            children.ready(LONG).await.unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
}

#[tokio::test]
async fn a_cluster_scoped_parent_owns_children_in_several_namespaces_and_in_none() {
    let (a, b) = (Cluster::shared().await, Cluster::shared().await);
    let roles = Api::<ClusterRole>::all(a.client.clone());
    let parent: ClusterRole = object(&unique("parent"), json!({}));
    let parent = roles.create(&Default::default(), &parent).await.unwrap();
    let barrier = Barrier::new(a.client.clone());
    let builder =
        Children::<ClusterRole>::builder(barrier.client(), OWNER).namespaces([&a.ns, &b.ns]);
    let children = builder.kind::<ConfigMap>().kind::<ClusterRole>().start();
    let map_in =
        |namespace: &str| object::<ConfigMap>("m", json!({"metadata": {"namespace": namespace}}));
    let role = unique("child");

    let desired = one(map_in(&a.ns))
        .with(map_in(&b.ns))
        .with(object::<ClusterRole>(&role, json!({})));
    assert_eq!(
        children
            .reconcile(&parent, desired)
            .await
            .unwrap()
            .count(Reason::Created),
        3
    );
    barrier.caught_up().await.unwrap();
    assert_eq!(
        soon(children.changes().next()).await.unwrap().namespace,
        None
    );
    let report = in_scope(&a, children.reconcile(&parent, one(map_in(&a.ns))))
        .await
        .unwrap();
    assert_eq!(report.count(Reason::Removed), 2);
    assert!(a.get::<ConfigMap>("m").await.is_some() && b.get::<ConfigMap>("m").await.is_none());

    failure(
        children.reconcile(&parent, maps(&["m"])).await,
        ErrorKind::Invalid,
    );
    failure(
        children.reconcile(&parent, one(map_in("default"))).await,
        ErrorKind::OutOfScope,
    );
}

#[tokio::test]
async fn a_closed_gate_stops_every_write() {
    let gate = MemoryGate::default();
    let family = Family::with(Cluster::shared().await, |it| {
        usual_kinds(it).gate(gate.clone())
    })
    .await;
    family.pass(maps(&["old"])).await.unwrap();
    let _deposed = family
        .faults
        .inject(Fault::Delay(std::time::Duration::ZERO), move |it| {
            gate.set_readiness(Readiness::standby());
            it.is_write()
        });
    failure(
        family.pass(workers(1).with(map("new", json!({})))).await,
        ErrorKind::NotLeader,
    );
    assert!(family.faults.writes().is_empty());
}

#[tokio::test]
async fn its_rights_are_enough_and_one_fix_mends_any_that_is_missing() {
    let family = Family::with(Cluster::shared().await, |it| it.kind::<ConfigMap>()).await;
    let access = family.children.required_access();
    let mut runs = all_but_one(&access);
    runs.retain(|(right, _)| {
        right.resource() != "events"
            && matches!(right.verbs().next(), Some("list" | "patch" | "delete"))
    });
    for (left_out, granted) in runs {
        let account = family.cluster.plane.account(granted).await.unwrap();
        let builder =
            Children::builder(account.client().unwrap(), OWNER).namespaces([&family.cluster.ns]);
        family.pass(maps(&["old"])).await.unwrap();
        let children = builder.kind::<ConfigMap>().start();
        let pass = async || {
            in_scope(
                &family.cluster,
                children.reconcile(&family.parent, maps(&["new"])),
            )
            .await
        };
        let error = failure(pass().await, ErrorKind::Forbidden);
        assert!(
            family.cluster.get::<ConfigMap>("old").await.is_some(),
            "{left_out}"
        );
        account
            .grant(error.missing_access().to_vec())
            .await
            .unwrap();
        eventually("it heals", async || pass().await.is_ok()).await;
        assert_eq!(family.names::<ConfigMap>().await, ["new"]);
        family.cluster.delete::<ConfigMap>("new").await;
    }
}

#[tokio::test]
async fn a_parent_whose_kind_is_known_only_at_run_time_owns_its_children() {
    let family = Family::new().await;
    let cluster = &family.cluster;
    let kind = ApiResource::erase::<Parent>(&());
    let children = Children::<DynamicObject>::builder_with(cluster.client.clone(), OWNER, kind)
        .namespaces([&cluster.ns])
        .kind::<ConfigMap>()
        .start();
    children.ready(LONG).await.unwrap();
    let parent: DynamicObject = serde_json::from_value(json!(family.parent)).unwrap();
    let report = children.reconcile(&parent, maps(&["a"])).await.unwrap();
    assert_eq!(report.count(Reason::Created), 1, "{report}");
    assert_eq!(
        family.json::<ConfigMap>("a").await["metadata"]["ownerReferences"][0]["kind"],
        "Parent"
    );
    family.assert_converged(maps(&["a"])).await;
}

#[tokio::test]
async fn a_server_that_guards_owner_references_is_answered_with_the_permission_that_it_wants() {
    use std::os::unix::fs::PermissionsExt;

    use kube_steady::testing::{ControlPlane, Sandbox};

    let assets = tempfile::tempdir().unwrap();
    let (wrapper, server) = (
        assets.path().join("kube-apiserver"),
        Sandbox::program("kube-apiserver").unwrap(),
    );
    let script = format!(
        "#!/bin/sh\nexec {server:?} \
         --enable-admission-plugins=OwnerReferencesPermissionEnforcement \"$@\"\n"
    );
    std::fs::write(&wrapper, script).unwrap();
    std::fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755)).unwrap();
    if !support::is_own_process(&[("KUBEBUILDER_ASSETS", assets.path())]) {
        return;
    }

    let plane = ControlPlane::start().await.unwrap();
    let cluster = Cluster::on(&plane).await;
    let parent = cluster.config_map("parent", json!({})).await;
    let start = |client| {
        Children::<ConfigMap>::builder(client, OWNER)
            .namespaces([&cluster.ns])
            .kind::<Service>()
            .start()
    };
    let mut access = start(kube_steady::offline_client()).required_access();
    access.retain(|it| it.resource() != "configmaps/finalizers");
    let account = plane.account(access).await.unwrap();
    let children = start(account.client().unwrap());
    let service: Service = cluster.object("web", json!({"spec": {"ports": [{"port": 80}]}}));
    let pass = async || in_scope(&cluster, children.reconcile(&parent, one(service.clone()))).await;

    let error = pass().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Forbidden);
    assert!(
        error
            .message()
            .contains(r#""update" on configmaps/finalizers"#),
        "{error}"
    );
    plane
        .apply(&error.fix().unwrap().to_string())
        .await
        .unwrap();
    eventually("the manifest is enough", async || pass().await.is_ok()).await;
}
