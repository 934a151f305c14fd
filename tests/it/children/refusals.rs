//! An update that the server refuses is a clash, an immutable field or invalid.

use kube::api::Patch;

use super::*;

async fn recreating() -> Family {
    Family::with(Cluster::shared().await, |it| {
        it.kind_with(Kind::of::<Deployment>().recreate(true))
            .kind_with(Kind::of::<Service>().recreate(true))
            .kind_with(Kind::of::<ConfigMap>().recreate(true))
    })
    .await
}

/// Runs a pass that must update `web` in place, and returns its detail and the object.
async fn updated<K: support::cluster::Kind + 'static>(
    family: &Family,
    desired: K,
) -> (String, Value) {
    let uid = family.cluster.uid::<K>("web").await;
    let report = family.pass(one(desired.clone())).await.unwrap();
    assert_eq!(
        (report.count(Reason::Updated), report.entries().len()),
        (1, 1),
        "{report}"
    );
    assert_eq!(family.cluster.uid::<K>("web").await, uid);
    family.assert_converged(one(desired)).await;
    (
        report.entries()[0].detail().into(),
        family.json::<K>("web").await,
    )
}

#[tokio::test]
async fn a_default_that_clashes_with_a_new_strategy_is_removed_and_nothing_else() {
    let family = recreating().await;
    let web = |strategy: Value, variables: Value| {
        let mut json = deployment_json(Some(1), json!({"env": variables}));
        json["spec"]["strategy"] = strategy;
        object::<Deployment>("web", json)
    };
    family
        .pass(one(web(Value::Null, json!([{"name": "OLD"}]))))
        .await
        .unwrap();
    family
        .cluster
        .patch::<Deployment>("web", json!({"spec": {"minReadySeconds": 5}}))
        .await;
    let (detail, stored) = updated(
        &family,
        web(json!({"type": "Recreate"}), json!([{"name": "NEW"}])),
    )
    .await;
    assert!(
        detail.contains("removed spec.strategy.rollingUpdate,"),
        "{detail}"
    );
    assert_eq!(
        (
            &stored["spec"]["strategy"],
            &stored["spec"]["minReadySeconds"]
        ),
        (&json!({"type": "Recreate"}), &json!(5))
    );
    assert_eq!(
        stored["spec"]["template"]["spec"]["containers"][0]["env"],
        json!([{"name": "NEW"}])
    );

    let (_, stored) = updated(&family, web(json!({"type": "Recreate"}), Value::Null)).await;
    assert!(
        stored["spec"]["template"]["spec"]["containers"][0]["env"].is_null(),
        "what the repair wrote is ours"
    );
}

#[tokio::test]
async fn a_named_port_that_someone_changed_goes_and_their_other_port_stays() {
    let family = recreating().await;
    let service = object::<Service>(
        "web",
        json!({"spec": {"ports": [{"name": "http", "port": 80}]}}),
    );
    family.pass(one(service.clone())).await.unwrap();
    family
        .cluster
        .patch::<Service>("web", json!({"spec": {"ports": [{"name": "debug", "port": 9}, {"name": "http", "port": 81}]}}))
        .await;
    let (_, stored) = updated(&family, service).await;
    let mut ports = Vec::from_iter(
        stored["spec"]["ports"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["port"].as_i64().unwrap()),
    );
    ports.sort_unstable();
    assert_eq!(ports, [9, 80]);
}

#[tokio::test]
async fn the_other_of_two_exclusive_fields_goes() {
    let family = recreating().await;
    let from = json!({"name": "A", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}});
    let web = running(json!({
    "containers": [{"env": [from], "livenessProbe": {"tcpSocket": {"port": 1}}}],
    "volumes": [{"name": "v", "emptyDir": {}}],
    }));
    family.pass(one(web.clone())).await.unwrap();
    let before = family.json::<Deployment>("web").await;
    for (path, value) in [
        ("containers/0/env/0", json!({"name": "A", "value": "x"})),
        (
            "containers/0/livenessProbe",
            json!({"exec": {"command": ["true"]}}),
        ),
        (
            "volumes/0",
            json!({"name": "v", "configMap": {"name": "x"}}),
        ),
    ] {
        family
            .edit::<Deployment>("web", json!([{"op": "replace", "path": format!("/spec/template/spec/{path}"), "value": value}]))
            .await;
        assert_eq!(
            updated(&family, web.clone()).await.1["spec"],
            before["spec"],
            "{path}"
        );
    }
}

#[tokio::test]
async fn the_last_key_leaves_a_map_and_a_cel_rule_is_only_invalid() {
    let cluster = Cluster::shared().await;
    let schema = json!({"type": "object", "properties": {
"labels": {"type": "object", "additionalProperties": {"type": "string"}},
"size": {"type": "integer", "x-kubernetes-validations": [{"rule": "self >= oldSelf", "message": "it may only grow"}]},
"most": {"type": "integer", "default": 10},
"class": {"type": "string", "maxLength": 9, "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "it is immutable"}]},
}, "x-kubernetes-validations": [{"rule": "self.size <= self.most", "message": "size exceeds most"}]});
    let (kind, new) = custom_kind(&cluster, "Ruled", schema).await;
    let family = Family::with(cluster, |it| it.kind_with(kind.recreate(true))).await;
    let api = api_of(&family.cluster, &new(json!({})));
    family
        .pass(one(new(
            json!({"size": 5, "class": "a", "labels": {"k": "v"}}),
        )))
        .await
        .unwrap();
    let uid = api.get("c").await.unwrap().uid();
    assert_eq!(
        family
            .outcome(one(new(json!({"size": 5, "class": "a", "labels": {}}))))
            .await,
        ["updated Ruled c"]
    );
    assert!(api.get("c").await.unwrap().data["spec"]["labels"]["k"].is_null());

    api.patch(
        "c",
        &Default::default(),
        &Patch::Merge(json!({"spec": {"most": 6}})),
    )
    .await
    .unwrap();
    for (size, why) in [(4, "may only grow"), (7, "size exceeds most")] {
        let error = failure(
            family
                .pass(one(new(json!({"size": size, "class": "a"}))))
                .await,
            ErrorKind::Invalid,
        );
        assert!(error.message().contains(why), "{error}");
    }
    let stored = api.get("c").await.unwrap();
    assert_eq!(
        (stored.uid(), &stored.data["spec"]["most"]),
        (uid, &json!(6))
    );
    assert_eq!(
        family
            .outcome(one(new(json!({"size": 5, "class": "b"}))))
            .await,
        ["recreated Ruled c"]
    );
}

#[tokio::test]
async fn a_size_limit_deletes_and_removes_nothing() {
    let family = recreating().await;
    family.pass(maps(&["m"])).await.unwrap();
    let before = family
        .cluster
        .patch::<ConfigMap>("m", json!({"data": {"theirs": "x".repeat(600_000)}}))
        .await;
    failure(
        family
            .pass(one(map("m", json!({"k": "x".repeat(600_000)}))))
            .await,
        ErrorKind::Invalid,
    );
    assert_eq!(family.cluster.get::<ConfigMap>("m").await, Some(before));
}

#[tokio::test]
async fn nothing_is_removed_on_the_word_of_a_policy() {
    let family = recreating().await;
    family.pass(one(running(json!({})))).await.unwrap();
    family
        .cluster
        .patch::<Deployment>("web", json!({"spec": {"minReadySeconds": 5}}))
        .await;
    let name = &family.cluster.ns;
    let policy = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy", "metadata": {"name": name}, "spec": {
    "matchConstraints": {"resourceRules": [{"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["deployments"]}]},
    "validations": [{"expression": "!has(object.spec.minReadySeconds)", "message": "spec.minReadySeconds: Forbidden: field is immutable, and only one may be set"}],
    }});
    let binding = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": name}, "spec": {
    "policyName": name, "validationActions": ["Deny"], "matchResources": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}},
    }});
    family
        .cluster
        .plane
        .apply(&format!("{policy}\n---\n{binding}"))
        .await
        .unwrap();
    let api = family.cluster.api::<Deployment>();
    let trial = kube::api::PatchParams::default().dry_run();
    eventually("the policy applies", async || {
        api.patch(
            "web",
            &trial,
            &Patch::Merge(json!({"spec": {"paused": true}})),
        )
        .await
        .is_err()
    })
    .await;

    let before = family.json::<Deployment>("web").await;
    failure(
        family.pass(one(running(json!({"hostname": "new"})))).await,
        ErrorKind::Rejected,
    );
    assert_eq!(family.json::<Deployment>("web").await, before);
}

#[tokio::test]
async fn a_verdict_of_immutable_ends_when_the_live_object_changes() {
    let family = Family::new().await;
    let service = |fields: Value| one(object::<Service>("web", json!({"spec": fields})));
    let ports = json!([{"port": 80}]);
    family.pass(service(json!({"ports": ports}))).await.unwrap();
    let headless = || service(json!({"ports": ports, "clusterIP": "None"}));
    assert_eq!(family.outcome(headless()).await, ["immutable Service web"]);
    family
        .cluster
        .patch::<Service>(
            "web",
            json!({"spec": {"type": "ExternalName", "externalName": "a.test"}}),
        )
        .await;
    family.pass(headless()).await.ok();
    assert!(family.requests().contains(&"patch services".into()));
}

#[tokio::test]
async fn only_the_mount_goes_from_someones_sidecar() {
    let family = Family::new().await;
    family
        .pass(one(running(
            json!({"volumes": [{"name": "v", "emptyDir": {}}]}),
        )))
        .await
        .unwrap();
    let sidecar = json!({"name": "sidecar", "image": "s", "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    family
        .edit::<Deployment>(
            "web",
            json!([{"op": "add", "path": "/spec/template/spec/containers/-", "value": sidecar}]),
        )
        .await;
    assert_eq!(
        family.outcome(one(running(json!({})))).await,
        ["updated Deployment web"]
    );
    let sidecar =
        family.json::<Deployment>("web").await["spec"]["template"]["spec"]["containers"][1].take();
    assert_eq!(
        (&sidecar["name"], &sidecar["volumeMounts"]),
        (&json!("sidecar"), &Value::Null)
    );
}

#[tokio::test]
async fn a_rule_against_some_changes_does_not_make_a_field_immutable() {
    let cluster = Cluster::shared().await;
    let rule =
        json!({"rule": "self >= oldSelf", "message": "size cannot be changed to a smaller value"});
    let (kind, disk) = custom_kind(
        &cluster,
        "Disk",
        json!({"type": "object", "properties": {"size": {"type": "integer", "x-kubernetes-validations": [rule]}}}),
    )
    .await;
    let family = Family::with(cluster, |it| it.kind_with(kind.recreate(true))).await;
    family.pass(one(disk(json!({"size": 5})))).await.unwrap();
    failure(
        family.pass(one(disk(json!({"size": 1})))).await,
        ErrorKind::Invalid,
    );
}

#[tokio::test]
async fn an_edited_port_that_keeps_our_fixed_node_port_is_restored() {
    let family = recreating().await;
    let port = json!({"name": "web", "port": 80, "nodePort": 30_029});
    let web = object::<Service>(
        "web",
        json!({"spec": {"type": "NodePort", "ports": [port]}}),
    );
    family.pass(one(web.clone())).await.unwrap();
    family
        .edit::<Service>(
            "web",
            json!([{"op": "replace", "path": "/spec/ports/0/port", "value": 81}]),
        )
        .await;
    let (_, stored) = updated(&family, web).await;
    assert_eq!(stored["spec"]["ports"].as_array().unwrap().len(), 1);
    assert_eq!(stored["spec"]["ports"][0]["port"], 80);
}

#[tokio::test]
async fn a_nullable_map_whose_last_key_leaves_is_empty_and_not_null() {
    let cluster = Cluster::shared().await;
    let monitoring =
        json!({"type": "object", "nullable": true, "properties": {"enabled": {"type": "boolean"}}});
    let schema = json!({"type": "object", "properties": {"monitoring": monitoring}});
    let (kind, new) = custom_kind(&cluster, "Nullable", schema).await;
    let family = Family::with(cluster, |it| it.kind_with(kind)).await;
    let (full, empty) = (
        json!({"monitoring": {"enabled": false}}),
        json!({"monitoring": {}}),
    );
    family.pass(one(new(full))).await.unwrap();
    assert_eq!(
        family.outcome(one(new(empty.clone()))).await,
        ["updated Nullable c"]
    );
    let stored = api_of(&family.cluster, &new(json!({})))
        .get("c")
        .await
        .unwrap();
    assert_eq!(stored.data["spec"], empty);
    family.assert_converged(one(new(empty))).await;
}
