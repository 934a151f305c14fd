//! When a child goes, and when it must not.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use support::logs::lines_with;

use super::*;

#[tokio::test]
async fn a_child_that_is_no_longer_desired_goes_after_a_live_read_of_its_parent() {
    let family = Family::new().await;
    let other: Parent = family
        .cluster
        .create("q", json!({"spec": {"size": 0}}))
        .await;
    family
        .children
        .reconcile(&other, maps(&["of-q"]))
        .await
        .unwrap();
    family.pass(maps(&["a", "b"])).await.unwrap();
    assert_eq!(family.outcome(maps(&["a"])).await, ["removed ConfigMap b"]);
    assert_eq!(
        family.requests(),
        ["list replicasets", "get parents", "delete configmaps"]
    );
    assert_eq!(family.names::<ConfigMap>().await, ["a", "of-q"]);
}

#[tokio::test]
async fn a_stale_parent_deletes_nothing() {
    let finalizer = json!({"metadata": {"finalizers": ["steady.test/hold"]}});
    for change in [
        "spec",
        "labels",
        "annotations",
        "terminating",
        "gone",
        "replaced",
        "unreadable",
    ] {
        let family = Family::new().await;
        family
            .pass(workers(1).with(map("a", json!({}))))
            .await
            .unwrap();
        let cluster = &family.cluster;
        match change {
            "spec" => drop(
                cluster
                    .patch::<Parent>("p", json!({"spec": {"size": 1}}))
                    .await,
            ),
            "labels" | "annotations" => drop(
                cluster
                    .patch::<Parent>("p", json!({"metadata": {change: {"a": "b"}}}))
                    .await,
            ),
            "terminating" => drop(cluster.patch::<Parent>("p", finalizer.clone()).await),
            _ => {}
        }
        if matches!(change, "terminating" | "gone" | "replaced") {
            cluster.delete::<Parent>("p").await;
        }
        if change == "replaced" {
            cluster
                .create::<Parent>("p", json!({"spec": {"size": 0}}))
                .await;
        }
        let _down = family.faults.inject(Fault::Status(500), move |it| {
            change == "unreadable" && it.is("get", "parents")
        });
        let kind = if change == "unreadable" {
            ErrorKind::Unavailable
        } else {
            ErrorKind::Conflict
        };

        failure(family.pass(workers(0)).await, kind);
        assert!(family.faults.writes().is_empty(), "{change}");
        if !matches!(change, "labels" | "annotations") {
            failure(
                family
                    .pass(workers(2).with(map("a", json!({"k": ""}))))
                    .await,
                kind,
            );
            failure(
                family
                    .pass(workers(1).with(map("a", json!({"k": ""}))))
                    .await,
                kind,
            );
            failure(
                family
                    .pass(
                        workers(1)
                            .with(map("a", json!({})))
                            .with(map("b", json!({}))),
                    )
                    .await,
                kind,
            );
            assert!(family.faults.writes().is_empty(), "{change}");
        }
    }
}

#[tokio::test]
async fn a_parent_with_no_generation_is_confirmed_by_its_version() {
    let cluster = Cluster::shared().await;
    let stale = cluster.config_map("p", json!({})).await;
    let fresh = cluster
        .patch::<ConfigMap>("p", json!({"data": {"wants": "s"}}))
        .await;
    let barrier = Barrier::new(cluster.client.clone());
    let children = Children::builder(barrier.client(), OWNER)
        .namespaces([&cluster.ns])
        .kind::<Secret>()
        .start();
    children
        .reconcile(&fresh, one(object::<Secret>("s", json!({}))))
        .await
        .unwrap();
    barrier.caught_up().await.unwrap();
    failure(
        in_scope(&cluster, children.reconcile(&stale, ChildSet::new())).await,
        ErrorKind::Conflict,
    );
    assert!(cluster.get::<Secret>("s").await.is_some());
}

#[tokio::test]
async fn a_terminating_parent_gets_nothing() {
    let mut family = Family::new().await;
    family.parent.metadata.deletion_timestamp = family.parent.creation_timestamp();
    assert_eq!(family.outcome(maps(&["a"])).await, ["waiting Parent p"]);
    assert_eq!(family.requests(), NOTHING);
}

#[tokio::test]
async fn another_input_that_has_changed_appeared_or_gone_stops_a_delete() {
    let family = Family::new().await;
    family.pass(maps(&["a"])).await.unwrap();
    let reference = family.cluster.reference::<Secret>("input");
    let seeing = |seen: Option<&Secret>| ChildSet::new().confirm(&reference, seen);
    let first = family.cluster.create::<Secret>("input", json!({})).await;
    let second = family
        .cluster
        .patch::<Secret>("input", json!({"stringData": {"k": ""}}))
        .await;
    for seen in [None, Some(&first)] {
        failure(family.pass(seeing(seen)).await, ErrorKind::Conflict);
    }
    family.cluster.delete::<Secret>("input").await;
    failure(
        family.pass(seeing(Some(&second))).await,
        ErrorKind::Conflict,
    );
    assert_eq!(family.outcome(seeing(None)).await, ["removed ConfigMap a"]);
}

#[tokio::test]
async fn a_child_that_changed_after_it_was_observed_is_kept() {
    let family = Family::new().await;
    family.pass(maps(&["a", "gone"])).await.unwrap();
    family.barrier.caught_up().await.unwrap();
    let _frozen = family.freeze();
    let orphaned = json!({"metadata": {"ownerReferences": null}});
    family.cluster.patch::<ConfigMap>("a", orphaned).await;
    family.cluster.delete::<ConfigMap>("gone").await;
    let error = failure(
        family.stale_pass(ChildSet::new()).await,
        ErrorKind::Conflict,
    );
    assert_eq!(
        family.lines(error.report().unwrap()),
        ["failed ConfigMap a"]
    );
    assert_eq!(family.names::<ConfigMap>().await, ["a"]);
}

#[tokio::test]
async fn a_child_that_cannot_be_created_holds_back_pruning_and_no_scale_down() {
    let family = Family::new().await;
    family
        .pass(workers(1).with(map("old", json!({}))))
        .await
        .unwrap();
    let desired = workers(0)
        .with(map("bad", json!({"not a key": ""})))
        .with(map("good", json!({})));
    let error = failure(family.pass(desired).await, ErrorKind::Invalid);
    let lines = family.lines(error.report().unwrap());
    assert_eq!(
        lines[..3],
        [
            "failed ConfigMap bad",
            "created ConfigMap good",
            "waiting ConfigMap old"
        ]
    );
    assert_eq!(family.names::<ConfigMap>().await, ["good", "old"]);
    assert_eq!(family.names::<Pod>().await.len(), 0);
}

#[tokio::test]
async fn a_child_stays_while_its_successors_name_is_taken() {
    let family = Family::new().await;
    family.pass(maps(&["old"])).await.unwrap();
    family.cluster.config_map("new", json!({})).await;
    assert_eq!(
        family.outcome(maps(&["new"])).await,
        ["name_taken ConfigMap new", "waiting ConfigMap old"]
    );
}

#[tokio::test]
async fn a_kind_that_cannot_be_listed_is_an_error_and_is_left_alone() {
    let family = Family::new().await;
    let secret = |name| object::<Secret>(name, json!({}));
    family.pass(one(secret("old"))).await.unwrap();
    let (faults, client) = family.cluster.faulty();
    let _denied = faults.inject(Fault::Forbidden, |it| it.is("list", "secrets"));
    let blind =
        usual_kinds(Children::builder(client, OWNER).namespaces([&family.cluster.ns])).start();
    let outcome = blind
        .reconcile(&family.parent, maps(&["a"]).with(secret("new")))
        .await;
    let error = failure(outcome, ErrorKind::Forbidden);
    assert!(error.fix().unwrap().to_string().contains("secrets"));
    assert_eq!(family.names::<Secret>().await, ["old"]);
    assert_eq!(family.names::<ConfigMap>().await, ["a"]);
}

#[tokio::test]
async fn data_is_kept_unless_its_kind_opts_in_and_an_annotated_child_always() {
    for may_prune in [false, true] {
        let mut claims = Kind::of::<PersistentVolumeClaim>();
        if may_prune {
            claims = claims.prune(true);
        }
        let family = Family::with(Cluster::shared().await, |it| {
            it.kind::<ConfigMap>().kind_with(claims)
        })
        .await;
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let claim = object::<PersistentVolumeClaim>("c", json!({"spec": spec}));
        family.pass(maps(&["kept"]).with(claim)).await.unwrap();
        let keep = json!({"metadata": {"annotations": {"kube-steady/keep": "true"}}});
        family.cluster.patch::<ConfigMap>("kept", keep).await;

        let fate = if may_prune { "removed" } else { "protected" };
        let expected = [
            "protected ConfigMap kept".into(),
            format!("{fate} PersistentVolumeClaim c"),
        ];
        assert_eq!(family.outcome(ChildSet::new()).await, expected);
    }
}

#[tokio::test]
async fn the_garbage_collector_takes_the_children_of_a_deleted_parent_and_a_rollout_is_no_drift() {
    let family = Family::with(Cluster::with_controllers().await, usual_kinds).await;
    let desired =
        |argument: &str| workers(1).with(deployment(Some(1), json!({"args": [argument]})));
    for (argument, pods) in [("a", 2), ("b", 3)] {
        family.pass(desired(argument)).await.unwrap();
        eventually("the rollout has begun", async || {
            family.names::<Pod>().await.len() == pods
        })
        .await;
        family.assert_converged(desired(argument)).await;
    }
    family.cluster.delete::<Parent>("p").await;
    eventually("everything is collected", async || {
        family.names::<Pod>().await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn each_answer_that_a_reconcile_got_for_one_object_is_confirmed() {
    let family = Family::new().await;
    let (faults, client) = Cluster {
        client: family.cluster.plane.client().unwrap(),
        ..family.cluster.clone()
    }
    .faulty();
    let switches = kube_steady::Cache::<Secret>::builder(client)
        .namespaces([&family.cluster.ns])
        .start();
    switches.ready(LONG).await.unwrap();
    family.pass(maps(&["a"])).await.unwrap();
    family.assert_converged(maps(&["a"])).await;
    let others = Cluster {
        client: family.cluster.plane.client().unwrap(),
        ..family.cluster.clone()
    };
    let off = family.cluster.reference::<Secret>("off");
    let reconcile = async {
        assert!(switches.get(&off)?.is_none());
        others.create::<Secret>("off", json!({})).await;
        eventually("the cache has it", async || {
            switches.get(&off).unwrap().is_some()
        })
        .await;
        let _held = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
        others.delete::<Secret>("off").await;
        family
            .children
            .reconcile(&family.parent, ChildSet::new())
            .await
    };
    failure(
        in_scope(&family.cluster, reconcile).await,
        ErrorKind::Conflict,
    );
    assert_eq!(family.names::<ConfigMap>().await, ["a"]);
}

#[tokio::test]
async fn a_key_goes_although_the_input_and_the_child_both_keep_changing() {
    for is_written_by_us in [true, false] {
        let family = Family::new().await;
        let others = Cluster {
            client: family.cluster.plane.client().unwrap(),
            ..family.cluster.clone()
        };
        others.create::<Secret>("input", json!({})).await;
        let inputs = kube_steady::Cache::<Secret>::builder(others.client.clone())
            .namespaces([&others.ns])
            .start();
        inputs.ready(LONG).await.unwrap();
        family
            .pass(one(map("a", json!({"old": "v", "n": "0"}))))
            .await
            .unwrap();
        let passes = std::cell::Cell::new(0);
        eventually("the key goes", async || {
            passes.set(passes.get() + 1);
            let count = passes.get().to_string();
            if !is_written_by_us && passes.get() % 4 == 0 {
                family
                    .cluster
                    .patch::<ConfigMap>("a", json!({"metadata": {"annotations": {"n": count}}}))
                    .await;
            }
            let reconcile = async {
                inputs.get(&others.reference("input"))?;
                others
                    .patch::<Secret>("input", json!({"stringData": {"n": count}}))
                    .await;
                let n = if is_written_by_us { &count } else { "0" };
                family
                    .children
                    .reconcile(&family.parent, one(map("a", json!({"n": n}))))
                    .await
            };
            family.barrier.scope(reconcile).await.is_ok()
        })
        .await;
        assert!(!family.cluster.data("a").await.contains_key("old"));
    }
}

#[tokio::test]
async fn what_is_left_undone_is_logged_once_for_an_operator_that_writes_no_status() {
    let family = Family::new().await;
    family.pass(maps(&["pinned"])).await.unwrap();
    let keep = json!({"metadata": {"annotations": {"kube-steady/keep": "true"}}});
    family.cluster.patch::<ConfigMap>("pinned", keep).await;
    family.cluster.config_map("taken", json!({})).await;

    let (logs, _capturing) = support::logs::Logs::capture("kube_steady=info");
    for _ in 0..3 {
        family.pass(maps(&["taken"])).await.unwrap();
    }
    let text = logs.text();
    let taken = ["WARN", "name_taken", "/taken", "adoption is off"];
    assert_eq!(lines_with(&text, &taken), 1, "{text}");
    let protected = ["INFO", "protected", "/pinned"];
    assert_eq!(lines_with(&text, &protected), 1, "{text}");
}
