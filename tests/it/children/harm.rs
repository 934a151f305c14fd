//! Nothing is removed while a pod or a template needs it.

use k8s_openapi::api::core::v1::ServiceAccount;
use support::cluster::mounting;

use super::*;

async fn with_pods() -> Family {
    Family::with(Cluster::with_nodes().await, |it| {
        usual_kinds(it).kind::<ServiceAccount>()
    })
    .await
}

async fn is_rolled_out(family: &Family) -> bool {
    let web = family.json::<Deployment>("web").await;
    let status = &web["status"];
    status["observedGeneration"] == web["metadata"]["generation"]
        && status["replicas"] == 1
        && status["availableReplicas"] == 1
        && status["updatedReplicas"] == 1
}

#[tokio::test]
async fn a_renamed_config_map_stays_until_its_last_pod_has_gone() {
    let family = with_pods().await;
    let desired = |name: &str, image: &str| {
        let mut web = json!(running(mounting(name, &["k"])));
        web["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
        maps(&[name]).with(object::<Deployment>("web", web))
    };
    family
        .until(
            "it runs",
            || desired("old", "app"),
            async |_| is_rolled_out(&family).await,
        )
        .await;
    let pod = family.names::<Pod>().await.remove(0);

    let report = family
        .pass(desired("new", "kube-steady.test/never-ready"))
        .await
        .unwrap();
    assert!(family.cluster.get::<ConfigMap>("old").await.is_some());
    let hold = report
        .entries()
        .iter()
        .find(|it| it.reason() == Reason::InUse)
        .unwrap();
    assert!(
        hold.detail().contains(&pod) && report.requeue_after().is_some(),
        "{report}"
    );

    family
        .until(
            "the old one goes",
            || desired("new", "app"),
            async |it| it.count(Reason::Removed) == 1,
        )
        .await;
    assert!(family.cluster.get::<Pod>(&pod).await.is_none());
}

#[tokio::test]
async fn a_projected_key_stays_while_the_wanted_keys_update() {
    let family = Family::new().await;
    let desired = |data: Value| one(map("m", data));
    family
        .pass(desired(json!({"used": "1", "unused": "1", "wanted": "1"})))
        .await
        .unwrap();
    family
        .cluster
        .pod_with("reader", json!({"spec": mounting("m", &["used"])}))
        .await;
    let report = family.pass(desired(json!({"wanted": "2"}))).await.unwrap();
    assert_eq!(
        json!(family.cluster.data("m").await),
        json!({"used": "1", "wanted": "2"})
    );
    assert!(
        report.to_string().contains("reader") && report.requeue_after().is_some(),
        "{report}"
    );

    assert_eq!(
        family.outcome(desired(json!({"wanted": "2"}))).await,
        ["in_use ConfigMap m"]
    );
    assert_eq!(
        family.faults.requests().len(),
        1,
        "only the pod that held it is read"
    );
    family.cluster.delete::<Pod>("reader").await;
    family.pass(desired(json!({"wanted": "2"}))).await.unwrap();
    assert!(family.cluster.data("m").await.keys().eq(["wanted"]));
    family
        .assert_converged(desired(json!({"wanted": "2"})))
        .await;
}

#[tokio::test]
async fn each_kind_of_reference_holds_and_an_optional_one_does_not() {
    let family = Family::with(Cluster::shared().await, |it| {
        usual_kinds(it).kind::<ServiceAccount>()
    })
    .await;
    let all = || {
        maps(&["x"])
            .with(object::<Secret>("x", json!({})))
            .with(object::<ServiceAccount>("x", json!({})))
    };
    let mount = json!([{"volumeMounts": [{"name": "v", "mountPath": "/v"}]}]);
    for (spec, held) in [
        (json!({"serviceAccountName": "x"}), Some("ServiceAccount")),
        (json!({"imagePullSecrets": [{"name": "x"}]}), Some("Secret")),
        (
            json!({"containers": [{"envFrom": [{"configMapRef": {"name": "x"}}]}]}),
            Some("ConfigMap"),
        ),
        (
            json!({"containers": [{"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "x", "key": "k"}}}]}]}),
            Some("Secret"),
        ),
        (
            json!({"containers": mount, "volumes": [{"name": "v", "projected": {"sources": [{"secret": {"name": "x"}}]}}]}),
            Some("Secret"),
        ),
        (
            json!({"containers": mount, "volumes": [{"name": "v", "csi": {"driver": "a.test", "nodePublishSecretRef": {"name": "x"}}}]}),
            Some("Secret"),
        ),
        (
            json!({"containers": mount, "volumes": [{"name": "v", "configMap": {"name": "x", "optional": true}}]}),
            None,
        ),
    ] {
        family
            .pass(all().with(running(spec.clone())))
            .await
            .unwrap();
        let lines = family.outcome(one(running(spec.clone()))).await;
        let kept = Vec::from_iter(lines.into_iter().filter(|it| !it.starts_with("removed")));
        assert_eq!(
            kept,
            Vec::from_iter(held.map(|it| format!("in_use {it} x"))),
            "{spec}"
        );
        assert_eq!(
            family
                .faults
                .requests()
                .iter()
                .filter(|it| it.is("list", "pods"))
                .count(),
            1
        );
    }
}

#[tokio::test]
async fn an_unwanted_workload_goes_before_what_it_mounts() {
    let family = Family::new().await;
    family
        .pass(maps(&["m"]).with(running(mounting("m", &["k"]))))
        .await
        .unwrap();
    assert_eq!(
        family.outcome(ChildSet::new()).await,
        ["removed Deployment web", "removed ConfigMap m"]
    );
}

#[tokio::test]
async fn a_template_whose_update_fails_still_holds_and_other_children_are_pruned() {
    let family = Family::new().await;
    family
        .pass(maps(&["old", "unused"]).with(running(mounting("old", &["k"]))))
        .await
        .unwrap();
    let error = failure(
        family
            .pass(one(running(json!({"restartPolicy": "Never"}))))
            .await,
        ErrorKind::Invalid,
    );
    assert_eq!(
        family.lines(error.report().unwrap()),
        [
            "failed Deployment web",
            "in_use ConfigMap old",
            "removed ConfigMap unused"
        ]
    );
}

#[tokio::test]
async fn pods_that_cannot_be_listed_keep_everything() {
    let family = Family::new().await;
    family
        .pass(maps(&["gone"]).with(map("m", json!({"a": "", "b": ""}))))
        .await
        .unwrap();
    let _denied = family
        .faults
        .inject(Fault::Forbidden, |it| it.is("list", "pods"));
    let error = failure(
        family.pass(one(map("m", json!({"a": "new"})))).await,
        ErrorKind::Forbidden,
    );
    assert!(error.fix().unwrap().to_string().contains("pods"));
    assert_eq!(
        json!(family.cluster.data("m").await),
        json!({"a": "new", "b": ""})
    );
    assert_eq!(family.names::<ConfigMap>().await, ["gone", "m"]);
    assert!(
        family
            .children
            .required_access()
            .iter()
            .any(|it| it.resource() == "pods")
    );
}

#[tokio::test]
async fn a_recreate_under_the_same_name_is_not_held() {
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind_with(Kind::of::<ConfigMap>().recreate(true))
    })
    .await;
    let desired = |value: &str| {
        one(object::<ConfigMap>(
            "m",
            json!({"immutable": true, "data": {"k": value}}),
        ))
    };
    family.pass(desired("1")).await.unwrap();
    family
        .cluster
        .pod_with("reader", json!({"spec": mounting("m", &["k"])}))
        .await;
    assert_eq!(
        family.outcome(desired("2")).await,
        ["recreated ConfigMap m"]
    );
}

#[tokio::test]
async fn a_create_only_secret_is_protected_unless_its_kind_opts_in() {
    for (kind, expected) in [
        (Kind::of::<Secret>(), "protected Secret s"),
        (Kind::of::<Secret>().prune(true), "removed Secret s"),
    ] {
        let family = Family::with(Cluster::shared().await, |it| it.kind_with(kind)).await;
        family
            .pass(one(object::<Secret>("s", json!({}))))
            .await
            .unwrap();
        family
            .pass(one(
                Child::from(object::<Secret>("s", json!({}))).create_only()
            ))
            .await
            .unwrap();
        assert_eq!(family.outcome(ChildSet::new()).await, [expected]);
    }
}

#[tokio::test]
async fn pruning_waits_for_a_stage_with_nothing_after_it() {
    let family = Family::new().await;
    family.pass(maps(&["old"])).await.unwrap();
    assert_eq!(
        family.outcome(workers(1).then()).await[1],
        "waiting ConfigMap old"
    );
    let pod = family.names::<Pod>().await.remove(0);
    family
        .cluster
        .set_pod_status(&pod, ready_pod())
        .await
        .unwrap();
    assert_eq!(
        family.outcome(workers(1).then()).await,
        ["removed ConfigMap old"]
    );
}

#[tokio::test]
async fn a_webhook_that_rewrites_or_strips_our_metadata_causes_one_create() {
    for (patch, why) in [
        (
            json!({"op": "add", "path": "/metadata/generateName", "value": "other-"}),
            "generateName",
        ),
        (
            json!({"op": "add", "path": "/metadata/ownerReferences", "value": []}),
            "owner reference",
        ),
        (
            json!({"op": "add", "path": "/metadata/labels", "value": {}}),
            "labels",
        ),
    ] {
        let family = Family::new().await;
        let _webhook = support::webhook::mutating(&family.cluster, move |_| json!([patch])).await;
        let mut first = None;
        for _ in 0..5 {
            let error = family.pass(workers(1)).await.unwrap_err();
            assert!(
                error.message().contains(why) && error.message().contains("webhook"),
                "{error}"
            );
            let names = family.names::<Pod>().await;
            assert_eq!(
                (names.len(), &names),
                (1, &*first.get_or_insert(names.clone())),
                "{why}"
            );
        }
    }
}

#[tokio::test]
async fn a_child_that_keeps_being_deleted_is_created_more_slowly() {
    let family = Family::new().await;
    for round in 0.. {
        if let Err(error) = family.pass(maps(&["m"])).await {
            assert!(
                round >= 20
                    && error.kind() == ErrorKind::Halted
                    && error.report().unwrap().requeue_after().is_some(),
                "{error}"
            );
            break;
        }
        family.cluster.delete::<ConfigMap>("m").await;
        assert!(round < 100, "there is no brake");
    }
}

#[tokio::test]
async fn an_old_replica_set_holds_its_config_map_while_it_has_no_pod() {
    let family = with_pods().await;
    let desired =
        |name: &str| one(map(name, json!({"k": "v"}))).with(running(mounting(name, &["k"])));
    family
        .until(
            "it has rolled out",
            || desired("v1"),
            async |_| is_rolled_out(&family).await,
        )
        .await;
    family
        .cluster
        .patch::<Deployment>("web", json!({"spec": {"paused": true}}))
        .await;
    family.quota(json!({"pods": "0"})).await;
    family
        .cluster
        .delete::<Pod>(&family.names::<Pod>().await[0])
        .await;
    eventually("the pod has gone", async || {
        family.names::<Pod>().await.is_empty()
    })
    .await;
    let report = family.pass(desired("v2")).await.unwrap();
    assert!(report.to_string().contains("while ReplicaSet"), "{report}");
    assert!(family.cluster.get::<ConfigMap>("v1").await.is_some());
}
