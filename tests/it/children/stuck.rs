//! When the reason to wait has gone, the work gets done.

use k8s_openapi::api::{core::v1::ResourceQuota, events::v1::Event, rbac::v1::ClusterRole};
use support::unique;

use super::*;

#[tokio::test]
async fn a_renamed_service_gets_its_port_or_its_address_from_the_old_one_alone() {
    for (pointer, kind) in [
        ("/spec/ports/0/nodePort", "NodePort"),
        ("/spec/clusterIP", "ClusterIP"),
    ] {
        let family = Family::new().await;
        let service = |name: &str, fixed: &Value| {
            let mut json = json!({"spec": {"type": kind, "clusterIP": null, "ports": [{"port": 80, "nodePort": null}]}});
            *json.pointer_mut(pointer).unwrap() = fixed.clone();
            object::<Service>(name, json)
        };
        family
            .pass(one(service("old", &Value::Null)).with(service("bystander", &Value::Null)))
            .await
            .unwrap();
        let fixed = family
            .json::<Service>("old")
            .await
            .pointer(pointer)
            .unwrap()
            .clone();
        let error = failure(
            family.pass(one(service("new", &fixed))).await,
            ErrorKind::Invalid,
        );
        assert_eq!(
            family.lines(error.report().unwrap()),
            [
                "failed Service new",
                "waiting Service bystander",
                "removed Service old"
            ]
        );
        assert_eq!(
            family.outcome(one(service("new", &fixed))).await,
            ["created Service new", "removed Service bystander"]
        );

        let theirs = json!(
            family
                .cluster
                .create::<Service>("theirs", json!(service("theirs", &Value::Null)))
                .await
        );
        failure(
            family
                .pass(one(service("newer", theirs.pointer(pointer).unwrap())))
                .await,
            ErrorKind::Invalid,
        );
        assert_eq!(family.names::<Service>().await, ["new", "theirs"]);
    }
}

#[tokio::test]
async fn a_new_prefix_gets_through_a_full_quota_one_pod_at_a_time() {
    let family = Family::with(Cluster::with_nodes().await, usual_kinds).await;
    let desired = |prefix: &str| {
        let mut pod = worker("app");
        pod.metadata.generate_name = Some(prefix.into());
        ChildSet::new().replicas(pod, 3)
    };
    family.pass(desired("old-")).await.unwrap();
    family
        .cluster
        .create::<ResourceQuota>("q", json!({"spec": {"hard": {"pods": "3"}}}))
        .await;
    eventually("the quota is counted", async || {
        family.json::<ResourceQuota>("q").await["status"]["used"]["pods"] == "3"
    })
    .await;
    family
        .until(
            "all are new",
            || desired("new-"),
            async |_| {
                let names = family.names::<Pod>().await;
                assert!(names.len() >= 2, "{names:?}");
                names.len() == 3 && names.iter().all(|it| it.starts_with("new-"))
            },
        )
        .await;
}

#[tokio::test]
async fn a_missing_child_holds_back_only_its_own_namespace_unless_it_has_none() {
    let (a, b) = (Cluster::shared().await, Cluster::shared().await);
    let roles = kube::Api::<ClusterRole>::all(a.client.clone());
    let parent = roles
        .create(&Default::default(), &object(&unique("parent"), json!({})))
        .await
        .unwrap();
    let barrier = Barrier::new(a.client.clone());
    let children = Children::<ClusterRole>::builder(barrier.client(), OWNER)
        .namespaces([&a.ns, &b.ns])
        .kind::<ConfigMap>()
        .kind::<Secret>()
        .kind::<ClusterRole>()
        .start();
    let pass = async |desired| {
        barrier.caught_up().await.unwrap();
        in_scope(&a, children.reconcile(&parent, desired)).await
    };
    pass(ChildSet::new().with_all([&a, &b].map(|it| it.object::<Secret>("old", json!({})))))
        .await
        .unwrap();
    let are_left = async || {
        [
            a.get::<Secret>("old").await.is_some(),
            b.get::<Secret>("old").await.is_some(),
        ]
    };

    failure(
        pass(one(object::<ClusterRole>(
            &unique("bad"),
            json!({"rules": [{"verbs": []}]}),
        )))
        .await,
        ErrorKind::Invalid,
    );
    assert_eq!(are_left().await, [true, true]);
    failure(
        pass(one(a.object::<ConfigMap>(
            "bad",
            json!({"data": {"not a key": ""}}),
        )))
        .await,
        ErrorKind::Invalid,
    );
    assert_eq!(are_left().await, [true, false]);
}

#[tokio::test]
async fn evicted_replicas_are_replaced() {
    let family = Family::new().await;
    family.pass(workers(2)).await.unwrap();
    let old = family.names::<Pod>().await;
    for name in &old {
        family
            .cluster
            .set_pod_status(name, json!({"phase": "Failed", "reason": "Evicted"}))
            .await
            .unwrap();
    }
    let report = family.pass(workers(2)).await.unwrap();
    assert_eq!(
        (report.count(Reason::Created), report.count(Reason::Removed)),
        (2, 2),
        "{report}"
    );
    assert!(
        family
            .names::<Pod>()
            .await
            .iter()
            .all(|it| !old.contains(it))
    );
    family.assert_converged(workers(2)).await;
}

#[tokio::test]
async fn children_that_lost_their_owner_are_adopted_unless_their_content_could_be_forged() {
    let mut family = Family::new().await;
    let desired = || {
        workers(1)
            .with(map("m", json!({"k": "v"})))
            .with(Child::from(object::<Secret>("s", json!({}))).create_only())
    };
    family.pass(desired()).await.unwrap();
    let pod = family.names::<Pod>().await.remove(0);
    let orphaned = json!({"metadata": {"ownerReferences": null}});
    family.cluster.patch::<Pod>(&pod, orphaned.clone()).await;
    family.cluster.patch::<Secret>("s", orphaned).await;
    family
        .cluster
        .patch::<ConfigMap>(
            "m",
            json!({"metadata": {"ownerReferences": null}, "data": {"k": "forged"}}),
        )
        .await;
    family.cluster.delete::<Parent>("p").await;
    family.parent = family
        .cluster
        .create("p", json!({"spec": {"size": 0}}))
        .await;

    assert_eq!(
        family.outcome(desired()).await,
        [
            format!("adopted Pod {pod}"),
            "adopted ConfigMap m".into(),
            "name_taken Secret s".into()
        ]
    );
    assert_eq!(family.cluster.data("m").await["k"], "v");
    assert_eq!(family.names::<Pod>().await, [pod]);
    let events = family.cluster.list::<Event>().await;
    assert_eq!(
        events
            .iter()
            .filter(|it| it.reason.as_deref() == Some("Adopted"))
            .count(),
        2
    );
}

#[tokio::test]
async fn a_child_that_lost_its_label_is_found_again_also_after_a_restart() {
    let family = Family::new().await;
    let desired = || workers(2).with(map("m", json!({})));
    family.pass(desired()).await.unwrap();
    let pods = family.names::<Pod>().await;
    let unlabelled = json!({"metadata": {"labels": null}});
    family
        .cluster
        .patch::<Pod>(&pods[0], unlabelled.clone())
        .await;
    family
        .cluster
        .patch::<ConfigMap>("m", unlabelled.clone())
        .await;
    assert_eq!(
        family.pass(desired()).await.unwrap().count(Reason::Adopted),
        2
    );
    family.assert_converged(desired()).await;

    family.cluster.patch::<Pod>(&pods[1], unlabelled).await;
    assert_eq!(
        family.restarted().await.outcome(desired()).await,
        [format!("adopted Pod {}", pods[1])]
    );
    assert_eq!(family.names::<Pod>().await, pods);
}

fn on_node_ports(name: &str, node_ports: &[Value]) -> Service {
    let ports: Vec<_> = node_ports
        .iter()
        .zip(80..)
        .map(|(node_port, port)| json!({"name": format!("p{port}"), "port": port, "nodePort": node_port}))
        .collect();
    object(name, json!({"spec": {"type": "NodePort", "ports": ports}}))
}

async fn node_port_of(family: &Family, name: &str) -> Value {
    family.json::<Service>(name).await["spec"]["ports"][0]["nodePort"].take()
}

#[tokio::test]
async fn an_old_service_stays_if_its_successor_would_be_refused_anyway() {
    let family = Family::new().await;
    family
        .cluster
        .create::<Service>("other", json!(on_node_ports("other", &[Value::Null])))
        .await;
    family
        .pass(one(on_node_ports("old", &[Value::Null])))
        .await
        .unwrap();
    let (ours, theirs) = (
        node_port_of(&family, "old").await,
        node_port_of(&family, "other").await,
    );
    let mut misnamed = json!(on_node_ports("new", std::slice::from_ref(&ours)));
    misnamed["spec"]["ports"][0]["name"] = "Not_A_Name".into();
    for successor in [
        object("new", misnamed),
        on_node_ports("new", &[theirs.clone(), ours.clone()]),
        on_node_ports("new", &[ours, theirs]),
    ] {
        failure(family.pass(one(successor)).await, ErrorKind::Invalid);
        assert_eq!(family.names::<Service>().await, ["old", "other"]);
    }
}

#[tokio::test]
async fn a_renamed_service_gets_its_port_though_a_later_stage_waits_for_it() {
    let family = Family::new().await;
    let desired = |name: &str, port: &Value| {
        one(on_node_ports(name, std::slice::from_ref(port)))
            .then()
            .with(map("after", json!({})))
    };
    family.pass(desired("old", &Value::Null)).await.unwrap();
    let port = node_port_of(&family, "old").await;
    family
        .until(
            "it is renamed",
            || desired("new", &port),
            async |_| family.names::<Service>().await == ["new"],
        )
        .await;
}

#[tokio::test]
async fn a_child_that_no_pod_needs_makes_room_in_a_quota() {
    let family = Family::with(Cluster::with_controllers().await, usual_kinds).await;
    family.pass(maps(&["a", "b"])).await.unwrap();
    eventually("the namespace has its defaults", async || {
        family.names::<ConfigMap>().await.len() == 3
            && !family
                .names::<k8s_openapi::api::core::v1::ServiceAccount>()
                .await
                .is_empty()
    })
    .await;
    family
        .cluster
        .pod_with(
            "user",
            json!({"spec": support::cluster::mounting("a", &["k"])}),
        )
        .await;
    family.quota(json!({"configmaps": "3"})).await;
    family
        .until(
            "the successor is there",
            || maps(&["c"]),
            async |_| family.names::<ConfigMap>().await == ["a", "c", "kube-root-ca.crt"],
        )
        .await;
}

#[tokio::test]
async fn many_held_config_maps_do_not_keep_their_pods_from_going() {
    let family = Family::new().await;
    let names = (0..101).map(|it| format!("c{it}"));
    let pod = |name: &str| {
        object::<Pod>(
            name,
            json!({"spec": support::cluster::mounting(name, &["k"])}),
        )
    };
    let desired = names.fold(ChildSet::new(), |set, name| {
        set.with(map(&name, json!({"k": "v"}))).with(pod(&name))
    });
    family.pass(desired).await.unwrap();
    family
        .until("all have gone", ChildSet::new, async |_| {
            family.names::<ConfigMap>().await.is_empty()
        })
        .await;
}
