//! What a copy is, and when it is made, changed and deleted.

use k8s_openapi::api::core::v1::Service;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    core::PartialObjectMeta,
};
use kube_steady::{Reason::*, testing::Faults};

use super::*;
use support::{cluster::crd, soon, unique};

#[tokio::test]
async fn a_copy_has_the_content_and_follows_it_but_keeps_what_others_add() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let owner = parent.config_map("owner", json!({})).await.owner_ref(&());
    let annotations =
        json!({"note": "a", "kubectl.kubernetes.io/last-applied-configuration": "{}"});
    let metadata = json!({"labels": {"team": "a", "old": "a"}, "annotations": annotations, "ownerReferences": [owner], "finalizers": ["example.test/x"]});
    parent
        .create::<Secret>("s", json!({"metadata": metadata, "stringData": {"k": "v"}}))
        .await;
    assert_eq!(family.sweep::<Secret>().await, [Created]);
    let copy = child.get::<Secret>("s").await.unwrap();
    assert!(
        copy.owner_references().is_empty()
            && copy.finalizers().is_empty()
            && copy.data.as_ref().unwrap()["k"].0 == b"v"
    );
    assert!(
        copy.annotations()
            .keys()
            .eq(["kube-steady/propagation", "note"])
    );

    child
        .patch::<Secret>(
            "s",
            json!({"metadata": {"labels": {"theirs": "b"}, "annotations": {"theirs": "b"}}}),
        )
        .await;
    assert_eq!(family.sweep::<Secret>().await, []);
    for edit in [
        json!({"stringData": {"extra": "x"}}),
        json!({"data": null}),
        json!({"metadata": {"labels": {"team": "b"}}}),
        json!({"metadata": {"annotations": {"note": null}}}),
    ] {
        child.patch::<Secret>("s", edit.clone()).await;
        assert_eq!(family.sweep::<Secret>().await, [Updated], "{edit}");
    }
    for dropped in [
        json!({"labels": {"old": null}}),
        json!({"annotations": {"note": null}}),
    ] {
        parent
            .patch::<Secret>("s", json!({"metadata": dropped}))
            .await;
        assert_eq!(family.sweep::<Secret>().await, [Updated]);
    }
    let restored = child.get::<Secret>("s").await.unwrap();
    assert_eq!(
        (restored.uid(), &restored.data, &*restored.labels()["team"]),
        (copy.uid(), &copy.data, "a")
    );
    assert!(
        restored
            .labels()
            .keys()
            .eq(["kube-steady/propagator", "team", "theirs"])
    );
    assert!(
        restored
            .annotations()
            .keys()
            .eq(["kube-steady/propagation", "theirs"])
    );
}

#[tokio::test]
async fn server_defaults_cause_no_write_loop_and_hide_no_edit() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent
        .create::<Service>("web", json!({"spec": {"ports": [{"port": 80}]}}))
        .await;
    let (faults, client) = parent.faulty();
    let propagator = || {
        family.through::<Service>(&client).transform(|it| {
            it.spec
                .iter_mut()
                .for_each(|it| (it.cluster_ip, it.cluster_ips) = (None, None))
        })
    };
    assert_eq!(reasons(propagator().sweep().await), [Created]);
    faults.clear();
    assert_eq!(reasons(propagator().sweep().await), []);
    assert!(
        faults
            .requests()
            .iter()
            .all(|it| matches!(it.verb(), "list" | "watch"))
    );

    child
        .patch::<Service>("web", json!({"spec": {"externalIPs": ["192.0.2.1"]}}))
        .await;
    assert_eq!(reasons(propagator().sweep().await), [Updated]);
    assert_eq!(faults.writes().len(), 1);
    assert_eq!(reasons(propagator().sweep().await), []);
}

#[tokio::test]
async fn a_webhook_that_changes_every_write_causes_no_write_loop() {
    let family @ Family { parent, .. } = &Family::new().await;
    parent.config_map("a", json!({"k": "v"})).await;
    let real = parent.client.clone();
    let stamping = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let real = real.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = String::from_utf8(body.collect_bytes().await?.into()).unwrap();
            let stamped = body.replace(
                r#""k":"v""#,
                &format!(r#""k":"v","{}":"""#, unique("stamp")),
            );
            real.send(http::Request::from_parts(head, stamped.into_bytes().into()))
                .await
        }
    });
    let propagator = family.through::<ConfigMap>(&Client::new(stamping, "default"));
    assert_eq!(reasons(propagator.sweep().await), [Created]);
    for _ in 0..3 {
        assert_eq!(reasons(propagator.sweep().await), []);
    }
    parent
        .patch::<ConfigMap>("a", json!({"data": {"new": "1"}}))
        .await;
    assert_eq!(
        reasons(propagator.reconcile(&parent.ns, "a").await),
        [Updated]
    );
}

#[tokio::test]
async fn copies_a_custom_kind_that_is_known_only_at_run_time_without_its_status() {
    let Family {
        parent,
        child,
        routes,
    } = Family::new().await;
    let group = format!("{}.example.test", unique("g"));
    parent
        .plane
        .apply(&crd(&group, "v1", "Widget").replace(r#","subresources":{"status":{}}"#, ""))
        .await
        .unwrap();
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1", "Widget"));
    let api =
        |it: &Cluster<'_>| Api::<DynamicObject>::namespaced_with(it.client.clone(), &it.ns, &kind);
    let source = DynamicObject::new("w", &kind)
        .data(json!({"spec": {"size": [1, 2.5]}, "status": {"seen": true}}));
    assert_eq!(
        api(&parent)
            .create(&Default::default(), &source)
            .await
            .unwrap()
            .data["status"]["seen"],
        true
    );

    let sweep = async || {
        Propagator::new(
            Cache::<DynamicObject>::builder_with(parent.client.clone(), kind.clone()),
            "test",
            routes.clone(),
        )
        .sweep()
        .await
    };
    assert_eq!(
        (reasons(sweep().await), reasons(sweep().await)),
        (vec![Created], vec![])
    );
    assert_eq!(
        api(&child).get("w").await.unwrap().data,
        json!({"spec": {"size": [1, 2.5]}})
    );
}

#[tokio::test]
async fn only_live_reads_delete_a_copy_and_doubt_keeps_it() {
    let family @ Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    parent
        .create::<Role>("system:odd?name", hnc::role("pods"))
        .await;
    assert_eq!(family.sweep::<Role>().await, [Created]);
    let copies = async || child.list::<Role>().await;
    let before = copies().await;

    routes.lag(Table::new());
    assert_eq!(
        family.sweep::<Role>().await,
        [],
        "a rule whose cache is empty"
    );
    let (faults, client) = parent.faulty();
    let (ns, empty) = (
        parent.ns.clone(),
        json!({"kind": "RoleList", "metadata": {"resourceVersion": before[0].resource_version()}, "items": []}),
    );
    let _lie = faults.inject(Fault::respond(200, empty.to_string()), move |it| {
        it.is("list", "roles") && it.namespace() == Some(&ns)
    });
    assert_eq!(
        reasons(family.through::<Role>(&client).sweep().await),
        [],
        "a cache that is ready and empty"
    );
    for fault in [Fault::Status(500), Fault::respond(404, "<html>")] {
        let ns = parent.ns.clone();
        let _broken = faults.inject(fault, move |it| {
            it.is("get", "roles") && it.namespace() == Some(&ns)
        });
        assert_eq!(
            family
                .through::<Role>(&client)
                .sweep()
                .await
                .unwrap_err()
                .report()
                .unwrap()
                .count(Failed),
            1
        );
    }
    assert_eq!(
        reasons(
            start::<Role>(&parent.client, &[child], routes)
                .sweep()
                .await
        ),
        [OutOfScope]
    );
    routes.set(parent, child, Ok(Verdict::CannotTell));
    assert_eq!(family.sweep::<Role>().await, [CannotTell]);
    routes.set(
        parent,
        child,
        Err(Error::new(ErrorKind::Unavailable, "on purpose")),
    );
    family.propagator::<Role>().sweep().await.unwrap_err();
    *routes.stale.lock() = None;
    assert_eq!(
        family
            .propagator::<Role>()
            .sweep()
            .await
            .unwrap_err()
            .report()
            .unwrap()
            .count(CannotTell),
        1
    );
    routes.set(parent, child, Ok(Verdict::DoesNotBelong));
    assert_eq!(
        reasons(family.propagator::<Role>().dry_run(true).sweep().await),
        [Removed]
    );
    assert_eq!(copies().await, before);

    let report = family
        .propagator::<Role>()
        .reconcile_namespace(&child.ns)
        .await
        .unwrap();
    assert!(
        report.entries()[0]
            .detail()
            .ends_with("no longer belongs here")
            && copies().await.is_empty()
    );
}

#[tokio::test]
async fn a_stale_cache_never_supplies_the_content_of_a_copy() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent
        .create::<RoleBinding>("revoked", hnc::binding("r", "eve"))
        .await;
    parent
        .create::<RoleBinding>("edited", hnc::binding("r", "eve"))
        .await;
    let (faults, client) = parent.faulty();
    let propagator = family.through::<RoleBinding>(&client);
    propagator.cache().ready(LONG).await.unwrap();
    let _blind = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    parent.delete::<RoleBinding>("revoked").await;
    parent
        .patch::<RoleBinding>("edited", hnc::binding("r", "ann"))
        .await;

    assert_eq!(
        (
            reasons(propagator.sweep().await),
            reasons(propagator.sweep().await)
        ),
        (vec![Created], vec![])
    );
    let copies = child.list::<RoleBinding>().await;
    assert_eq!(
        (copies.len(), &*copies[0].subjects.as_ref().unwrap()[0].name),
        (1, "ann")
    );

    parent
        .create::<RoleBinding>("unseen", hnc::binding("r", "ann"))
        .await;
    assert_eq!(
        reasons(propagator.reconcile(&parent.ns, "unseen").await),
        [Created],
        "by name, it needs no event"
    );
}

#[tokio::test]
async fn a_delete_spares_a_copy_that_changed_and_is_undone_if_the_source_came_back() {
    for rival in ["takes the name", "restores the source", "is idle"] {
        let family @ Family { parent, child, .. } = &Family::new().await;
        parent.config_map("a", json!({})).await;
        family.sweep::<ConfigMap>().await;
        parent.delete::<ConfigMap>("a").await;
        let (faults, client) = parent.faulty();
        let (propagator, pause) = (
            family.through::<ConfigMap>(&client),
            faults.inject(Fault::Pause, |it| it.verb() == "delete"),
        );
        let interfere = async move {
            pause.reached().await;
            match rival {
                "takes the name" => drop(
                    child
                        .patch::<ConfigMap>(
                            "a",
                            json!({"metadata": {"labels": null, "annotations": null}}),
                        )
                        .await,
                ),
                "restores the source" => drop(parent.config_map("a", json!({})).await),
                _ => {}
            }
        };
        let (result, ()) =
            soon(async { tokio::join!(propagator.reconcile(&parent.ns, "a"), interfere) }).await;
        let expected = match rival {
            "takes the name" => vec![],
            "restores the source" => vec![Removed, Restored],
            _ => vec![Removed],
        };
        assert_eq!(
            (reasons(result), child.get::<ConfigMap>("a").await.is_some()),
            (expected, rival != "is idle")
        );
    }
}

#[tokio::test]
async fn what_is_not_its_own_copy_stays_as_it_is() {
    let family @ Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    for name in ["namesake", "theirs", "ours"] {
        parent.config_map(name, json!({"from": "parent"})).await;
    }
    child.config_map("namesake", json!({"from": "user"})).await;
    let rival = || {
        Propagator::new(
            Cache::<ConfigMap>::builder(parent.client.clone()).namespaces([&parent.ns, &child.ns]),
            "rival",
            routes.clone(),
        )
    };
    assert_eq!(
        reasons(rival().reconcile(&parent.ns, "theirs").await),
        [Created]
    );
    assert_eq!(
        family.sweep::<ConfigMap>().await,
        [Created, NameTaken, NameTaken]
    );

    let marks = child.get::<ConfigMap>("ours").await.unwrap().metadata;
    child
        .create::<ConfigMap>(
            "clone",
            json!({"metadata": {"labels": marks.labels, "annotations": marks.annotations}}),
        )
        .await;
    let before = child.list::<ConfigMap>().await;
    routes.set(child, parent, Ok(Verdict::Belongs));
    assert!(
        family
            .sweep::<ConfigMap>()
            .await
            .iter()
            .all(|it| *it == NameTaken)
            && parent.get::<ConfigMap>("clone").await.is_none()
    );
    routes.live.lock().clear();
    assert_eq!(family.sweep::<ConfigMap>().await, [Removed]);
    assert_eq!(
        child.list::<ConfigMap>().await,
        before
            .into_iter()
            .filter(|it| it.name_any() != "ours")
            .collect::<Vec<_>>()
    );

    routes.set(parent, child, Ok(Verdict::Belongs));
    child.delete::<ConfigMap>("namesake").await;
    assert_eq!(
        reasons(
            family
                .propagator::<ConfigMap>()
                .reconcile(&child.ns, "namesake")
                .await
        ),
        [Created]
    );
}

#[tokio::test]
async fn adopts_an_earlier_controllers_copies_in_place_on_request() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    let legacy = async |name, origin: &str| {
        child
            .create::<ConfigMap>(name, json!({"metadata": {"labels": {"from": origin}}}))
            .await
    };
    let uid = legacy("a", &parent.ns).await.uid();
    legacy("orphan", &parent.ns).await;
    legacy("odd", "Not_A_Namespace").await;
    legacy("own", &child.ns).await;
    assert_eq!(family.sweep::<ConfigMap>().await, [NameTaken]);

    let adopting = family
        .propagator::<ConfigMap>()
        .adopt(|it| it.labels().get("from").cloned());
    assert_eq!(reasons(adopting.sweep().await), [Adopted, Removed]);
    assert_eq!(
        (
            child.uid::<ConfigMap>("a").await,
            child.list::<ConfigMap>().await.len()
        ),
        (uid, 3)
    );
    assert_eq!(family.sweep::<ConfigMap>().await, []);
}

#[tokio::test]
async fn two_sources_of_one_name_have_a_stable_winner_that_the_user_can_choose() {
    let Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    let other = &parent.sibling().await;
    routes.set(other, child, Ok(Verdict::Belongs));
    let [first, second] = if parent.ns < other.ns {
        [parent, other]
    } else {
        [other, parent]
    };
    for origin in [first, second] {
        origin.config_map("a", json!({"from": origin.ns})).await;
    }
    let propagator = || start::<ConfigMap>(&parent.client, &[parent, other, child], routes);
    assert_eq!(
        reasons(propagator().reconcile(&child.ns, "a").await),
        [Created, NameTaken]
    );
    let uid = child.uid::<ConfigMap>("a").await;
    assert_eq!(
        (
            reasons(propagator().reconcile(&second.ns, "a").await),
            &child.data("a").await["from"]
        ),
        (vec![NameTaken], &first.ns)
    );

    second
        .patch::<ConfigMap>("a", json!({"metadata": {"annotations": {"rank": "-1"}}}))
        .await;
    assert_eq!(
        (
            reasons(propagator().sweep().await),
            &child.data("a").await["from"]
        ),
        (vec![Updated, NameTaken], &second.ns)
    );
    second.delete::<ConfigMap>("a").await;
    assert_eq!(
        (
            reasons(propagator().reconcile(&second.ns, "a").await),
            &child.data("a").await["from"]
        ),
        (vec![Updated], &first.ns)
    );
    assert_eq!(child.uid::<ConfigMap>("a").await, uid);
}

#[tokio::test]
async fn an_immutable_field_is_reported_and_recreated_only_on_request_and_if_valid() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent
        .create::<RoleBinding>("b", hnc::binding("old", "ann"))
        .await;
    family.sweep::<RoleBinding>().await;
    let uid = child.uid::<RoleBinding>("b").await;
    parent.delete::<RoleBinding>("b").await;
    parent
        .create::<RoleBinding>("b", hnc::binding("new", "ann"))
        .await;

    assert_eq!(family.sweep::<RoleBinding>().await, [Immutable]);
    let breaking = family
        .propagator::<RoleBinding>()
        .recreate(true)
        .transform(|it| it.role_ref.kind = "Nonsense".into());
    assert_eq!(
        breaking.sweep().await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(child.uid::<RoleBinding>("b").await, uid);
    assert_eq!(
        reasons(
            family
                .propagator::<RoleBinding>()
                .recreate(true)
                .sweep()
                .await
        ),
        [Recreated]
    );
    assert_eq!(
        child.get::<RoleBinding>("b").await.unwrap().role_ref.name,
        "new"
    );
}

#[tokio::test]
async fn a_narrow_call_looks_only_at_what_changed() {
    let parent = Cluster::shared().await;
    let children = support::each(0..5, async |_| parent.sibling().await).await;
    let routes = Routes::from(&parent, &children.iter().collect::<Vec<_>>());
    support::each(0..6, async |n| {
        parent.config_map(&format!("m{n}"), json!({})).await
    })
    .await;
    let (scope, faults) = (
        children.iter().chain([&parent]).collect::<Vec<_>>(),
        Faults::new(),
    );
    let propagator = start::<ConfigMap>(&faults.client(parent.client.clone()), &scope, &routes);
    assert_eq!(propagator.sweep().await.unwrap().changed(), 30);
    eventually("it has seen its copies", async || {
        propagator.cache().list().unwrap().len() == 36
    })
    .await;
    faults.clear();

    let looked_at = |result: Result<Report>| result.unwrap().count(Current);
    assert_eq!(
        looked_at(propagator.reconcile(&children[0].ns, "m0").await),
        1
    );
    assert_eq!(
        looked_at(propagator.reconcile_namespace(&children[0].ns).await),
        6
    );
    assert_eq!(looked_at(propagator.reconcile(&parent.ns, "m0").await), 5);
    assert_eq!(looked_at(propagator.sweep().await), 30);
    assert_eq!(
        faults
            .requests()
            .iter()
            .filter(|it| it.verb() != "watch")
            .count(),
        1,
        "only the source that was named is read"
    );
}

#[tokio::test]
async fn bad_input_is_invalid() {
    let family @ Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    parent.config_map("a", json!({})).await;
    let (propagator, client) = (family.propagator::<ConfigMap>(), || parent.client.clone());
    routes.set(
        parent,
        &Cluster {
            ns: String::new(),
            ..child.clone()
        },
        Ok(Verdict::Belongs),
    );
    for result in [
        propagator.reconcile(&parent.ns, "").await,
        propagator.reconcile("", "a").await,
        propagator.reconcile_namespace("a/b").await,
        propagator.sweep().await,
        Propagator::new(
            Cache::<ConfigMap>::builder(client()),
            "no spaces",
            routes.clone(),
        )
        .sweep()
        .await,
        Propagator::new(
            Cache::<PartialObjectMeta<ConfigMap>>::builder(client()),
            "test",
            routes.clone(),
        )
        .sweep()
        .await,
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(
        propagator
            .reconcile_namespace("elsewhere")
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::OutOfScope
    );
}
