//! A child that is deleted and made again loses nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, ResourceQuota},
};

use super::*;

fn database(size: &str, label: &str) -> StatefulSet {
    object(
        "db",
        json!({"spec": {
        "replicas": 2,
        "serviceName": "db",
        "selector": {"matchLabels": {"app": label}},
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"},
        "template": {"metadata": {"labels": {"app": label}}, "spec": pod_spec(json!({}))},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}}],
        }}),
    )
}

async fn uids<K: support::cluster::Kind>(family: &Family) -> Vec<Option<String>> {
    family
        .cluster
        .list::<K>()
        .await
        .iter()
        .map(|it| it.uid())
        .collect()
}

async fn are_owned_by_db<K: support::cluster::Kind>(family: &Family) -> bool {
    let (uid, all) = (
        family.cluster.uid::<StatefulSet>("db").await,
        family.cluster.list::<K>().await,
    );
    all.len() == 2
        && all.iter().all(|it| {
            it.owner_references()
                .iter()
                .any(|it| Some(&it.uid) == uid.as_ref())
        })
}

#[tokio::test]
async fn the_pods_and_claims_of_a_stateful_set_survive_and_are_adopted() {
    let family = Family::with(Cluster::with_nodes().await, |it| {
        it.kind_with(Kind::of::<StatefulSet>().recreate(true))
    })
    .await;
    let is_adopted = async || {
        are_owned_by_db::<Pod>(&family).await
            && are_owned_by_db::<PersistentVolumeClaim>(&family).await
    };
    family
        .until(
            "it runs",
            || one(database("1Gi", "db")),
            async |_| is_adopted().await,
        )
        .await;
    let before = (
        uids::<Pod>(&family).await,
        uids::<PersistentVolumeClaim>(&family).await,
    );
    let old = family.cluster.uid::<StatefulSet>("db").await;

    family
        .until(
            "it is recreated",
            || one(database("2Gi", "db")),
            async |_| family.cluster.uid::<StatefulSet>("db").await != old && is_adopted().await,
        )
        .await;
    assert_eq!(
        (
            uids::<Pod>(&family).await,
            uids::<PersistentVolumeClaim>(&family).await
        ),
        before
    );

    family
        .until(
            "a new selector is refused",
            || one(database("2Gi", "other")),
            async |it| it.to_string().contains("claims would be deleted"),
        )
        .await;
    assert_eq!(uids::<PersistentVolumeClaim>(&family).await, before.1);
}

fn selecting(label: &str) -> Child {
    let mut json = deployment_json(Some(1), json!({}));
    json["spec"]["selector"]["matchLabels"]["app"] = label.into();
    json["spec"]["template"]["metadata"]["labels"]["app"] = label.into();
    Child::from(object::<Deployment>("web", json)).yield_fields(["/spec/replicas"])
}

#[tokio::test]
async fn a_yielded_value_carries_over_even_if_the_name_is_not_free_at_once() {
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind_with(Kind::of::<Deployment>().recreate(true))
    })
    .await;
    family.pass(one(selecting("a"))).await.unwrap();
    family
        .cluster
        .patch::<Deployment>("web", json!({"spec": {"replicas": 20}}))
        .await;
    assert_eq!(
        family.outcome(one(selecting("b"))).await,
        ["recreated Deployment web"]
    );
    assert_eq!(
        family.json::<Deployment>("web").await["spec"]["replicas"],
        20
    );

    family
        .cluster
        .patch::<Deployment>(
            "web",
            json!({"metadata": {"finalizers": ["steady.test/hold"]}}),
        )
        .await;
    assert_eq!(
        family.outcome(one(selecting("c"))).await,
        ["removed Deployment web", "waiting Deployment web"]
    );
    family
        .cluster
        .patch::<Deployment>("web", json!({"metadata": {"finalizers": null}}))
        .await;
    assert_eq!(
        family.outcome(one(selecting("c"))).await,
        ["created Deployment web"]
    );
    assert_eq!(
        family.json::<Deployment>("web").await["spec"]["replicas"],
        20
    );
}

#[tokio::test]
async fn a_fixed_node_port_does_not_block_a_recreate() {
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind_with(Kind::of::<Service>().recreate(true))
    })
    .await;
    let service = |class: &str, port: &Value| {
        one(object::<Service>(
            "web",
            json!({"spec": {"type": "LoadBalancer", "loadBalancerClass": class, "ports": [{"port": 80, "nodePort": port}]}}),
        ))
    };
    family
        .pass(service("a.test/one", &Value::Null))
        .await
        .unwrap();
    let port = family.json::<Service>("web").await["spec"]["ports"][0]["nodePort"].clone();
    assert_eq!(
        family.outcome(service("a.test/two", &port)).await,
        ["recreated Service web"]
    );
}

#[tokio::test]
async fn a_full_quota_does_not_block_a_recreate() {
    let family = Family::with(Cluster::with_nodes().await, |it| {
        it.kind_with(Kind::of::<Deployment>().recreate(true))
    })
    .await;
    family.pass(one(selecting("a"))).await.unwrap();
    family
        .cluster
        .create::<ResourceQuota>(
            "q",
            json!({"spec": {"hard": {"count/deployments.apps": "1"}}}),
        )
        .await;
    eventually("the quota is counted", async || {
        family.json::<ResourceQuota>("q").await["status"]["used"]["count/deployments.apps"] == "1"
    })
    .await;
    family
        .until(
            "it is recreated",
            || one(selecting("b")),
            async |it| it.count(Reason::Recreated) == 1,
        )
        .await;
}

#[tokio::test]
async fn a_child_whose_replacement_is_refused_is_put_back_once() {
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind_with(Kind::of::<Service>().recreate(true))
    })
    .await;
    let taken = family
        .cluster
        .create::<Service>("other", json!({"spec": {"ports": [{"port": 80}]}}))
        .await;
    let service = |address: Option<String>| {
        one(object::<Service>(
            "web",
            json!({"spec": {"clusterIP": address, "ports": [{"port": 80}]}}),
        ))
    };
    family.pass(service(None)).await.unwrap();
    let before = family.json::<Service>("web").await;

    let refused = || service(taken.spec.clone().unwrap().cluster_ip);
    let error = failure(family.pass(refused()).await, ErrorKind::Invalid);
    assert_eq!(
        family.lines(error.report().unwrap()),
        [
            "removed Service web",
            "restored Service web",
            "failed Service web"
        ]
    );
    let restored = family.json::<Service>("web").await;
    assert_eq!(restored["spec"], before["spec"]);
    failure(family.pass(refused()).await, ErrorKind::Invalid);
    assert_eq!(family.json::<Service>("web").await, restored);
    family.pass(service(None)).await.unwrap();
    family.assert_converged(service(None)).await;
}

#[tokio::test]
async fn a_stuck_rollout_that_is_edited_again_replaces_the_broken_replica_first() {
    let family = Family::with(Cluster::with_nodes().await, |it| {
        it.kind_with(Kind::of::<Pod>().recreate(true))
    })
    .await;
    let desired = |version: &str, image: &str| {
        let mut pod = worker(image);
        pod.spec.as_mut().unwrap().hostname = Some(version.into());
        ChildSet::new().replicas(pod, 2)
    };
    let ready = async || {
        let pods = json!(family.cluster.list::<Pod>().await);
        let is_ready = |pod: &&Value| {
            pod["metadata"]["deletionTimestamp"].is_null()
                && pod["status"]["conditions"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .any(|it| it["type"] == "Ready" && it["status"] == "True")
        };
        pods.as_array().unwrap().iter().filter(is_ready).count()
    };
    family
        .until(
            "both are ready",
            || desired("a", "app"),
            async |_| ready().await == 2,
        )
        .await;
    for version in ["b", "c", "d", "e", "f", "g", "h", "i"] {
        family
            .until(
                "one is replaced",
                || desired(version, "kube-steady.test/never-ready"),
                async |it| it.count(Reason::Created) == 1,
            )
            .await;
        assert_eq!(ready().await, 1, "{version}");
    }
}

#[tokio::test]
async fn replicas_that_the_desired_object_leaves_out_carry_over() {
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind_with(Kind::of::<Deployment>().recreate(true))
    })
    .await;
    let desired = |label: &str| {
        let mut json = deployment_json(None, json!({}));
        json["spec"]["selector"]["matchLabels"]["app"] = label.into();
        json["spec"]["template"]["metadata"]["labels"]["app"] = label.into();
        json
    };
    family
        .pass(one(object::<Deployment>("web", desired("a"))))
        .await
        .unwrap();
    family
        .cluster
        .patch::<Deployment>("web", json!({"spec": {"replicas": 3}}))
        .await;
    assert_eq!(
        family
            .outcome(one(object::<Deployment>("web", desired("b"))))
            .await,
        ["recreated Deployment web"]
    );
    let mut edited = desired("b");
    edited["spec"]["minReadySeconds"] = 5.into();
    assert_eq!(
        family
            .outcome(one(object::<Deployment>("web", edited)))
            .await,
        ["updated Deployment web"]
    );
    assert_eq!(
        family.json::<Deployment>("web").await["spec"]["replicas"],
        3
    );
}

#[tokio::test]
async fn a_child_stays_if_its_share_of_the_quota_is_too_small_for_its_replacement() {
    let recreating = |it: ChildrenBuilder<Parent>| {
        it.kind_with(Kind::of::<Deployment>().recreate(true))
            .kind_with(Kind::of::<Pod>().recreate(true))
    };
    let family = Family::with(Cluster::with_nodes().await, recreating).await;
    let desired = |label: &str, cpu: &str| {
        let mut pod = json!(worker("app"));
        pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": cpu}});
        pod["spec"]["containers"][0]["args"] = json!([cpu]);
        let mut web = deployment_json(Some(0), json!({}));
        web["spec"]["selector"]["matchLabels"]["app"] = label.into();
        web["spec"]["template"]["metadata"]["labels"]["app"] = label.into();
        one(object::<Deployment>("web", web))
            .replicas(serde_json::from_value::<Pod>(pod).unwrap(), 1)
    };
    family
        .until(
            "the pod is ready",
            || desired("a", "500m"),
            async |_| json!(family.cluster.list::<Pod>().await)[0]["status"]["phase"] == "Running",
        )
        .await;
    family
        .cluster
        .create::<Deployment>("other", deployment_json(Some(0), json!({})))
        .await;
    family
        .quota(json!({"count/deployments.apps": "1", "requests.cpu": "1"}))
        .await;
    let error = failure(family.pass(desired("b", "2")).await, ErrorKind::Rejected);
    assert_eq!(
        family.lines(error.report().unwrap()),
        ["failed Deployment web", "failed Pod w-*"]
    );
}

#[tokio::test]
async fn a_service_that_is_no_longer_headless_is_reported_or_recreated() {
    for (may_recreate, expected) in [
        (false, "immutable Service s"),
        (true, "recreated Service s"),
    ] {
        let family = Family::with(Cluster::shared().await, |it| {
            it.kind_with(Kind::of::<Service>().recreate(may_recreate))
        })
        .await;
        let desired = |address: Option<&str>| {
            one(object::<Service>(
                "s",
                json!({"spec": {"clusterIP": address, "ports": [{"port": 80}]}}),
            ))
        };
        family.pass(desired(Some("None"))).await.unwrap();
        assert_eq!(family.outcome(desired(None)).await, [expected]);
        assert_eq!(
            family.json::<Service>("s").await["spec"]["clusterIP"] != "None",
            may_recreate
        );
    }
}

#[tokio::test]
async fn a_replacement_that_was_forbidden_is_tried_once_more() {
    for is_granted_again in [true, false] {
        let family = Family::with(Cluster::shared().await, |it| {
            it.kind_with(Kind::of::<ConfigMap>().recreate(true))
        })
        .await;
        let frozen = |value: &str| {
            let fields = json!({"immutable": true, "data": {"key": value}});
            one(object::<ConfigMap>("frozen", fields))
        };
        family.pass(frozen("old")).await.unwrap();

        // Only the apply that follows a delete is forbidden.
        let is_deleted = AtomicBool::new(false);
        let forbidden = family.faults.inject(Fault::Forbidden, move |it| {
            match it.verb() {
                "delete" => is_deleted.store(true, Relaxed),
                "create" => is_deleted.store(false, Relaxed),
                _ => {}
            }
            it.verb() == "patch" && is_deleted.load(Relaxed)
        });
        failure(family.pass(frozen("new")).await, ErrorKind::Forbidden);
        if is_granted_again {
            drop(forbidden);
            let report = family.pass(frozen("new")).await.unwrap();
            assert_eq!(family.lines(&report), ["recreated ConfigMap frozen"]);
            continue;
        }
        failure(family.pass(frozen("new")).await, ErrorKind::Forbidden);
        let restored = family.json::<ConfigMap>("frozen").await;
        assert_eq!(restored["data"]["key"], "old");
        failure(family.pass(frozen("new")).await, ErrorKind::Forbidden);
        assert_eq!(family.json::<ConfigMap>("frozen").await, restored);
    }
}
