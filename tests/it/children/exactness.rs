//! A child that is reported as current is as desired.

use k8s_openapi::api::{
    networking::v1::NetworkPolicy,
    rbac::v1::{ClusterRole, Role},
};
use kube::api::{DynamicObject, Patch, PostParams};
use support::{unique, versions::Versions};

use super::*;

async fn assert_restored<K: support::cluster::Kind + 'static>(
    family: &Family,
    fields: Value,
    edit: Value,
) {
    let desired = || one(object::<K>("c", fields.clone()));
    family.pass(desired()).await.unwrap();
    let without_metadata = async || {
        let mut json = family.json::<K>("c").await;
        json["metadata"].take();
        json
    };
    let before = without_metadata().await;
    family.edit::<K>("c", json!([edit])).await;
    assert_ne!(without_metadata().await, before, "{edit}");
    assert_eq!(
        family.pass(desired()).await.unwrap().count(Reason::Updated),
        1,
        "{edit}"
    );
    assert_eq!(without_metadata().await, before, "{edit}");
    family.assert_converged(desired()).await;
}

#[tokio::test]
async fn a_zero_value_is_restored() {
    let family = Family::with(Cluster::shared().await, |it| {
        usual_kinds(it).kind::<NetworkPolicy>().kind::<Role>()
    })
    .await;
    let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let deny_all = json!({"spec": {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": []}});
    assert_restored::<NetworkPolicy>(&family, deny_all.clone(), add("/spec/ingress", json!([{}])))
        .await;
    assert_restored::<NetworkPolicy>(
        &family,
        deny_all,
        add("/spec/podSelector", json!({"matchLabels": {"a": "b"}})),
    )
    .await;
    let rule = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]});
    assert_restored::<Role>(&family, json!({"rules": []}), add("/rules", json!([rule]))).await;

    let container = json!({"securityContext": {"allowPrivilegeEscalation": false, "runAsUser": 0}, "env": [{"name": "A", "value": ""}], "args": []});
    for edit in [
        json!({"op": "remove", "path": "/spec/template/spec/containers/0/securityContext/allowPrivilegeEscalation"}),
        json!({"op": "remove", "path": "/spec/template/spec/containers/0/securityContext"}),
        add("/spec/template/spec/containers/0/env/0/value", json!("x")),
        add("/spec/template/spec/containers/0/args", json!(["--debug"])),
    ] {
        assert_restored::<Deployment>(&family, deployment_json(Some(0), container.clone()), edit)
            .await;
    }
}

#[tokio::test]
async fn one_of_two_ports_with_one_number_is_restored() {
    let family = Family::new().await;
    let ports = json!([{"name": "tcp", "port": 53, "targetPort": 53}, {"name": "udp", "port": 53, "protocol": "UDP", "targetPort": 53}]);
    let edit = json!({"op": "replace", "path": "/spec/ports/0/targetPort", "value": 54});
    assert_restored::<Service>(&family, json!({"spec": {"ports": ports}}), edit).await;
}

#[tokio::test]
async fn the_order_of_variables_is_restored() {
    let family = Family::new().await;
    let env = json!({"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A)"}]});
    let path = "/spec/template/spec/containers/0/env";
    let edit = json!({"op": "move", "from": format!("{path}/1"), "path": format!("{path}/0")});
    assert_restored::<Deployment>(&family, deployment_json(Some(0), env), edit).await;
}

#[tokio::test]
async fn an_item_that_is_appended_to_the_only_field_of_a_map_entry_goes() {
    let cluster = Cluster::shared().await;
    let entry = json!({"type": "object", "properties": {"list": {"type": "array", "items": {"type": "string"}}}});
    let (kind, new) = custom_kind(
        &cluster,
        "Lister",
        json!({"type": "object", "additionalProperties": entry}),
    )
    .await;
    let family = Family::with(cluster, |it| it.kind_with(kind)).await;
    let desired = new(json!({"a": {"list": ["x"]}}));
    family.pass(one(desired.clone())).await.unwrap();
    let api = api_of(&family.cluster, &desired);
    api.patch(
        "c",
        &Default::default(),
        &Patch::Merge(json!({"spec": {"a": {"list": ["x", "y"]}}})),
    )
    .await
    .unwrap();
    family.pass(one(desired.clone())).await.unwrap();
    assert_eq!(
        api.get("c").await.unwrap().data["spec"],
        desired.data["spec"]
    );
}

#[tokio::test]
async fn the_rules_of_an_aggregated_role_are_left_to_the_server() {
    let cluster = Cluster::with_controllers().await;
    let roles = kube::Api::<ClusterRole>::all(cluster.client.clone());
    let (name, label) = (unique("aggregated"), unique("part"));
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]});
    let parent = object(
        &label,
        json!({"metadata": {"labels": {&label: "true"}}, "rules": [rule]}),
    );
    let parent = roles.create(&Default::default(), &parent).await.unwrap();
    let barrier = Barrier::new(cluster.client.clone());
    let children = Children::<ClusterRole>::builder(barrier.client(), OWNER)
        .kind::<ClusterRole>()
        .start();
    for version in ["1", "2"] {
        let aggregated = json!({"metadata": {"labels": {"v": version}}, "aggregationRule": {"clusterRoleSelectors": [{"matchLabels": {&label: "true"}}]}, "rules": []});
        barrier.caught_up().await.unwrap();
        children
            .reconcile(&parent, one(object::<ClusterRole>(&name, aggregated)))
            .await
            .unwrap();
        if version == "1" {
            eventually("the rules are aggregated", async || {
                roles.get(&name).await.unwrap().rules.is_some()
            })
            .await;
        }
    }
    let stored = json!(roles.get(&name).await.unwrap());
    assert_eq!(
        (&stored["rules"], &stored["metadata"]["labels"]["v"]),
        (&json!([rule]), &json!("2"))
    );
    let ours = stored["metadata"]["managedFields"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["manager"] == OWNER)
        .unwrap();
    assert!(ours["fieldsV1"]["f:rules"].is_null());
}

#[tokio::test]
async fn a_service_account_that_leaves_the_template_goes() {
    let family = Family::new().await;
    for field in ["serviceAccountName", "serviceAccount"] {
        family
            .pass(one(running(json!({field: "old"}))))
            .await
            .unwrap();
        family
            .pass(one(running(json!({field: "new"}))))
            .await
            .unwrap();
        let account = async || {
            family.json::<Deployment>("web").await["spec"]["template"]["spec"]["serviceAccountName"]
                .clone()
        };
        assert_eq!(account().await, "new", "{field}");
        family.pass(one(running(json!({})))).await.unwrap();
        assert_eq!(account().await, Value::Null, "{field}");
        family.assert_converged(one(running(json!({})))).await;
    }
}

#[tokio::test]
async fn a_field_that_leaves_right_after_a_restore_goes_and_others_stay() {
    for is_created_anew in [false, true] {
        let family = Family::new().await;
        let desired = |names: &[&str]| {
            let env = Vec::from_iter(names.iter().map(|it| json!({"name": it, "value": "v"})));
            let labels =
                serde_json::Map::from_iter(names.iter().map(|it| (it.to_string(), json!("v"))));
            let mut web = deployment_json(None, json!({"env": env}));
            web["metadata"] = json!({"labels": labels});
            if names.len() > 1 {
                web["spec"]["template"]["spec"]["serviceAccountName"] = "old".into();
            }
            one(object::<Deployment>("web", web)).with(map("m", labels.into()))
        };
        family.pass(desired(&["a", "b"])).await.unwrap();
        let theirs = json!({"spec": {"replicas": 7}, "metadata": {"labels": {"theirs": ""}}});
        let mut web = family.cluster.patch::<Deployment>("web", theirs).await;
        let cleared = json!({"metadata": {"managedFields": [{}]}});
        family
            .cluster
            .patch::<ConfigMap>("m", cleared.clone())
            .await;
        if is_created_anew {
            family.cluster.delete::<Deployment>("web").await;
            (web.metadata.resource_version, web.metadata.managed_fields) = (None, None);
            let restore = PostParams {
                field_manager: Some("restore".into()),
                dry_run: false,
            };
            family.cluster.api().create(&restore, &web).await.unwrap();
        } else {
            family.cluster.patch::<Deployment>("web", cleared).await;
        }

        family.pass(desired(&["a"])).await.unwrap();
        let web = family.json::<Deployment>("web").await;
        let pod = &web["spec"]["template"]["spec"];
        assert_eq!(
            (&pod["containers"][0]["env"], &pod["serviceAccountName"]),
            (&json!([{"name": "a", "value": "v"}]), &Value::Null)
        );
        assert_eq!(
            (
                &web["metadata"]["labels"]["b"],
                &web["metadata"]["labels"]["theirs"],
                &web["spec"]["replicas"]
            ),
            (&Value::Null, &json!(""), &json!(7))
        );
        assert!(family.cluster.data("m").await.keys().eq(["a"]));
        family.assert_converged(desired(&["a"])).await;

        family.pass(desired(&[])).await.unwrap();
        assert!(
            family.json::<Deployment>("web").await["spec"]["template"]["spec"]["containers"][0]
                ["env"]
                .is_null()
        );
    }
}

#[tokio::test]
async fn every_child_follows_the_api_versions_of_its_kind_and_of_its_parent() {
    let cluster = Cluster::shared().await;
    let group = format!("{}.test", unique("moving"));
    let (parents, widgets) = (
        Versions::install(&cluster, &group, "Chief").await,
        Versions::install(&cluster, &group, "Widget").await,
    );
    let api = |kinds: &Versions, version| {
        kube::Api::<DynamicObject>::namespaced_with(
            cluster.client.clone(),
            &cluster.ns,
            &kinds.resource(version),
        )
    };
    api(&parents, "v1")
        .create(
            &Default::default(),
            &DynamicObject::new("p", &parents.resource("v1")),
        )
        .await
        .unwrap();
    let pass = async |version, size: usize, names: &[&str]| {
        let barrier = Barrier::new(cluster.client.clone());
        let kind = Kind::dynamic(
            &widgets.resource(version),
            kube::discovery::Scope::Namespaced,
        )
        .prune(false);
        let children = Children::<DynamicObject>::builder_with(
            barrier.client(),
            OWNER,
            parents.resource(version),
        )
        .namespaces([&cluster.ns])
        .kind_with(kind)
        .start();
        let widget = |name: &str| {
            Child::from(
                DynamicObject::new(name, &widgets.resource(version))
                    .data(json!({"spec": {"size": size}})),
            )
        };
        let desired = ChildSet::new()
            .with_all(names.iter().map(|it| widget(it)))
            .with(widget("once").create_only());
        children
            .reconcile(&api(&parents, version).get("p").await.unwrap(), desired)
            .await
            .unwrap()
    };
    pass("v1", 1, &["updated", "protected"]).await;
    parents.drop_v1(&cluster).await;
    widgets.drop_v1(&cluster).await;
    pass("v2", 2, &["updated"]).await;

    let current = format!("{group}/v2");
    for widget in api(&widgets, "v2").list(&Default::default()).await.unwrap() {
        assert_eq!(
            widget.owner_references()[0].api_version,
            current,
            "{}",
            widget.name_any()
        );
        let mut ours = widget
            .managed_fields()
            .iter()
            .filter(|it| it.manager.as_deref() == Some(OWNER));
        assert!(
            ours.all(|it| it.api_version.as_ref() == Some(&current)),
            "{}",
            widget.name_any()
        );
    }
    assert_eq!(pass("v2", 2, &["updated"]).await.changed(), 0);
}

#[tokio::test]
async fn a_copied_revision_is_not_fought_over() {
    let family = Family::with(Cluster::with_controllers().await, usual_kinds).await;
    let mut web = deployment(Some(0), json!({}));
    web.annotations_mut()
        .insert("deployment.kubernetes.io/revision".into(), "7".into());
    family.pass(one(web.clone())).await.unwrap();
    eventually("the controller has set its own", async || {
        family.json::<Deployment>("web").await["metadata"]["annotations"]
            ["deployment.kubernetes.io/revision"]
            == "1"
    })
    .await;
    family.assert_converged(one(web)).await;
}

#[tokio::test]
async fn a_fight_over_one_field_is_slowed_down_and_named() {
    let family = Family::new().await;
    family.pass(maps(&["m"])).await.unwrap();
    for round in 0.. {
        family
            .cluster
            .patch::<ConfigMap>("m", json!({"data": {"k": "theirs"}}))
            .await;
        if let Err(error) = family.pass(maps(&["m"])).await {
            assert!(
                round >= 20
                    && error.kind() == ErrorKind::Halted
                    && error.message().contains("changing .data"),
                "{error}"
            );
            break;
        }
        assert!(round < 100, "there is no brake");
    }
    family
        .until(
            "the field is restored all the same",
            || maps(&["m"]),
            async |it| it.changed() == 1,
        )
        .await;
}

#[tokio::test]
async fn egress_rules_that_come_later_are_enforced() {
    use k8s_openapi::api::networking::v1::NetworkPolicy;
    let family = Family::with(Cluster::shared().await, |it| it.kind::<NetworkPolicy>()).await;
    for (egress, types) in [
        (Value::Null, json!(["Ingress"])),
        (
            json!([{"ports": [{"port": 53}]}]),
            json!(["Ingress", "Egress"]),
        ),
        (Value::Null, json!(["Ingress"])),
    ] {
        let desired = || {
            one(object::<NetworkPolicy>(
                "n",
                json!({"spec": {"podSelector": {}, "egress": egress}}),
            ))
        };
        family.pass(desired()).await.unwrap();
        assert_eq!(
            family.json::<NetworkPolicy>("n").await["spec"]["policyTypes"],
            types
        );
        family.assert_converged(desired()).await;
    }
}

#[tokio::test]
async fn a_replica_that_was_restored_from_a_backup_is_still_repaired() {
    let family = Family::new().await;
    family.pass(workers(1)).await.unwrap();
    let name = family.names::<Pod>().await.remove(0);
    family
        .cluster
        .patch::<Pod>(&name, json!({"metadata": {"managedFields": [{}]}}))
        .await;
    family
        .edit::<Pod>(
            &name,
            json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]),
        )
        .await;
    family.pass(workers(1)).await.unwrap();
    assert_eq!(
        family.json::<Pod>(&name).await["spec"]["containers"][0]["image"],
        "app"
    );
}

#[tokio::test]
async fn a_fight_over_the_only_key_of_a_secret_is_slowed_down() {
    let family = Family::new().await;
    let desired = |value: &str| one(object::<Secret>("s", json!({"stringData": {"k": value}})));
    for value in 0..30 {
        family.pass(desired(&value.to_string())).await.unwrap();
    }
    for _ in 0..40 {
        family
            .cluster
            .patch::<Secret>("s", json!({"stringData": {"k": "theirs"}}))
            .await;
        if let Err(error) = family.pass(desired("29")).await {
            return assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
        }
    }
    panic!("every edit was undone at once");
}
