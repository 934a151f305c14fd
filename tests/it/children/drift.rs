//! What counts as drift, and what does not.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use k8s_openapi::api::batch::v1::Job;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    discovery::Scope,
};
use kube_steady::testing::{Fault, Request};

use super::*;

fn everything() -> ChildSet {
    let container = json!({
        "resources": {"limits": {"cpu": "1000m", "memory": "1024Mi"}},
        "ports": [{"containerPort": 80}],
        "env": [{"name": "EMPTY", "value": ""}],
        "args": [],
    });
    let service = json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}});
    workers(2)
        .with(deployment(Some(1), container))
        .with(object::<Service>("web", service))
        .with(object::<Secret>(
            "web",
            json!({"stringData": {"a": "1", "empty": ""}}),
        ))
        .with(map("web", json!({})))
}

async fn strategic<K: support::cluster::Kind>(family: &Family, name: &str, patch: Value) {
    let api = family.cluster.api::<K>();
    api.patch(name, &Default::default(), &Patch::Strategic(patch))
        .await
        .unwrap();
}

#[tokio::test]
async fn defaults_quantities_and_status_are_no_drift_even_after_a_restart() {
    let family = Family::new().await;
    let report = family.pass(everything()).await.unwrap();
    assert_eq!(report.count(Reason::Created), 6);
    assert_eq!(family.faults.writes().len(), 6);
    let status = Patch::Merge(json!({"status": {"replicas": 1}}));
    let deployments = family.cluster.api::<Deployment>();
    deployments
        .patch_status("web", &Default::default(), &status)
        .await
        .unwrap();

    family.assert_converged(everything()).await;
    family
        .restarted()
        .await
        .assert_converged(everything())
        .await;
    let listed = family.children.list::<Deployment>(&family.parent).unwrap();
    assert_eq!(listed[0].status.as_ref().unwrap().replicas, Some(1));
}

#[tokio::test]
async fn a_webhook_that_answers_differently_each_time_causes_no_loop() {
    let family = Family::new().await;
    let calls = AtomicUsize::new(0);
    let _webhook = support::webhook::mutating(&family.cluster, move |object| {
        let call = calls.fetch_add(1, SeqCst);
        let (path, value) = match object["kind"].as_str().unwrap() {
            "Deployment" => (
                "/spec/template/spec/containers/0/image",
                format!("app:{call}"),
            ),
            "Pod" => ("/spec/containers/0/image", format!("app:{call}")),
            "Service" => ("/spec/selector/call", call.to_string()),
            "Secret" => ("/data/a", format!("AAA{}", call % 10)),
            _ => ("/metadata/annotations/kube-steady~1child", call.to_string()),
        };
        json!([{"op": "add", "path": path, "value": value}])
    })
    .await;
    assert_eq!(family.pass(everything()).await.unwrap().changed(), 6);
    assert_eq!(family.faults.writes().len(), 6);
    family.assert_converged(everything()).await;

    // A changed value of a Secret and changed marks cannot be told from drift after a restart.
    let restarted = family.restarted().await;
    let again = restarted.outcome(everything()).await;
    assert_eq!(again, ["updated Secret web", "updated ConfigMap web"]);
    restarted.assert_converged(everything()).await;
}

#[tokio::test]
async fn a_field_of_ours_is_restored_and_what_others_add_stays() {
    let family = Family::new().await;
    let desired = || {
        one(deployment(
            Some(1),
            json!({"env": [{"name": "A", "value": "1"}]}),
        ))
    };
    family.pass(desired()).await.unwrap();
    let in_pods =
        |containers: Value| json!({"spec": {"template": {"spec": {"containers": containers}}}});

    strategic::<Deployment>(
        &family,
        "web",
        in_pods(json!([{"name": "sidecar", "image": "x"}])),
    )
    .await;
    strategic::<Deployment>(
        &family,
        "web",
        json!({"metadata": {"labels": {"team": "a"}}}),
    )
    .await;
    strategic::<Deployment>(&family, "web", json!({"spec": {"minReadySeconds": 5}})).await;
    family.assert_converged(desired()).await;
    let before = family.json::<Deployment>("web").await;

    for edit in [
        json!({"spec": {"replicas": 7}}),
        in_pods(json!([{"name": "main", "image": "other"}])),
        in_pods(json!([{"name": "main", "env": null}])),
        in_pods(json!([{"name": "main", "env": [{"name": "A", "value": "2"}]}])),
        json!({"metadata": {"annotations": {"kube-steady/child": "garbled"}}}),
        json!({"metadata": {"labels": {"kube-steady/parent": null}}}),
        json!({"metadata": {"managedFields": [{}]}}),
    ] {
        let containers = |json: &Value| {
            let containers = json["spec"]["template"]["spec"]["containers"].as_array();
            let mut texts: Vec<String> = containers.unwrap().iter().map(Value::to_string).collect();
            texts.sort();
            texts
        };
        strategic::<Deployment>(&family, "web", edit.clone()).await;
        assert_eq!(
            family.outcome(desired()).await,
            ["updated Deployment web"],
            "{edit}"
        );
        let after = family.json::<Deployment>("web").await;
        assert_eq!(containers(&after), containers(&before), "{edit}");
        for field in [
            "/spec/replicas",
            "/spec/minReadySeconds",
            "/metadata/labels",
        ] {
            assert_eq!(after.pointer(field), before.pointer(field), "{edit}");
        }
        family.assert_converged(desired()).await;
    }
}

#[tokio::test]
async fn what_leaves_the_desired_object_goes() {
    let family = Family::new().await;
    let desired = |names: &[&str]| {
        let data: serde_json::Map<_, _> = names
            .iter()
            .map(|it| (it.to_string(), json!("v")))
            .collect();
        let env: Vec<Value> = names
            .iter()
            .map(|it| json!({"name": it, "value": "v"}))
            .collect();
        one(deployment(None, json!({"env": env}))).with(object::<Secret>(
            "s",
            json!({"stringData": data, "metadata": {"labels": data}}),
        ))
    };
    family.pass(desired(&["a", "b"])).await.unwrap();
    family.pass(desired(&["a"])).await.unwrap();
    assert_eq!(
        family.requests(),
        [
            "get parents",
            "list replicasets",
            "get parents",
            "patch secrets",
            "patch deployments"
        ]
    );
    let secret = family.json::<Secret>("s").await;
    assert_eq!(secret["data"], json!({"a": "dg=="}));
    assert!(secret["metadata"]["labels"]["b"].is_null());
    let web = family.json::<Deployment>("web").await;
    let env = &web["spec"]["template"]["spec"]["containers"][0]["env"];
    assert_eq!(*env, json!([{"name": "a", "value": "v"}]));
}

#[tokio::test]
async fn the_value_of_a_secret_is_kept_right_and_leaves_no_digest() {
    let family = Family::new().await;
    let desired = |value: &str| one(object::<Secret>("s", json!({"stringData": {"k": value}})));
    family.pass(desired("old")).await.unwrap();
    let old = family.json::<Secret>("s").await;
    assert_eq!(family.outcome(desired("new")).await, ["updated Secret s"]);
    let new = family.json::<Secret>("s").await;
    assert_eq!(new["data"]["k"], "bmV3");
    assert_eq!(
        new["metadata"]["annotations"],
        old["metadata"]["annotations"]
    );
    assert!(!format!("{:?}", desired("new")).contains("new"));
}

#[tokio::test]
async fn a_yielded_field_is_never_reset() {
    let family = Family::new().await;
    let yielding = |replicas, image: &str| {
        let web = deployment(replicas, json!({"args": [image]}));
        one(Child::from(web).yield_fields(["/spec/replicas"]))
    };
    let replicas = async || family.json::<Deployment>("web").await["spec"]["replicas"].clone();
    family
        .pass(one(deployment(Some(3), json!({}))))
        .await
        .unwrap();
    family.pass(yielding(None, "a")).await.unwrap();
    assert_eq!(replicas().await, 3, "at the moment of yielding");

    let scale = Patch::Merge(json!({"spec": {"replicas": 5}}));
    let deployments = family.cluster.api::<Deployment>();
    deployments
        .patch_scale("web", &Default::default(), &scale)
        .await
        .unwrap();
    family.assert_converged(yielding(None, "a")).await;
    family.assert_converged(yielding(Some(9), "a")).await;

    let frozen = family.freeze();
    let scale = Patch::Merge(json!({"spec": {"replicas": 6}}));
    deployments
        .patch_scale("web", &Default::default(), &scale)
        .await
        .unwrap();
    family.stale_pass(yielding(Some(9), "b")).await.unwrap();
    assert_eq!(replicas().await, 6, "from a stale cache");
    drop(frozen);

    family.cluster.delete::<Deployment>("web").await;
    family.pass(yielding(Some(9), "b")).await.unwrap();
    assert_eq!(replicas().await, 9, "a new child starts with our value");
}

#[tokio::test]
async fn a_create_only_child_is_neither_updated_nor_made_again_from_a_stale_cache() {
    let family = Family::new().await;
    let password = |text: &str| {
        one(Child::from(object::<Secret>("s", json!({"stringData": {"k": text}}))).create_only())
    };
    let frozen = family.freeze();
    assert_eq!(
        family
            .stale_pass(password("first"))
            .await
            .unwrap()
            .changed(),
        1
    );
    let first = family.json::<Secret>("s").await;
    assert_eq!(
        family
            .stale_pass(password("second"))
            .await
            .unwrap()
            .changed(),
        0
    );
    drop(frozen);
    family.assert_converged(password("third")).await;
    assert_eq!(family.json::<Secret>("s").await, first);
}

#[tokio::test]
async fn an_immutable_field_is_reported_and_recreated_only_if_asked_and_valid() {
    for may_recreate in [false, true] {
        let jobs = Kind::of::<Job>().recreate(may_recreate);
        let family = Family::with(Cluster::shared().await, |it| it.kind_with(jobs)).await;
        let job = |argument: &str, restart_policy: &str| {
            let spec =
                json!({"restartPolicy": restart_policy, "containers": [{"args": [argument]}]});
            one(object::<Job>(
                "j",
                json!({"spec": {"template": {"spec": pod_spec(spec)}}}),
            ))
        };
        family.pass(job("a", "Never")).await.unwrap();
        let uid = family.cluster.uid::<Job>("j").await;

        failure(family.pass(job("b", "Sometimes")).await, ErrorKind::Invalid);
        assert_eq!(family.cluster.uid::<Job>("j").await, uid);

        // A dry run that gets no verdict proves nothing.
        let is_dry_run = |it: &Request| it.param("dryRun").is_some();
        let outage = family.faults.inject(Fault::Status(500), is_dry_run);
        failure(family.pass(job("b", "Never")).await, ErrorKind::Unavailable);
        assert_eq!(family.cluster.uid::<Job>("j").await, uid);
        drop(outage);

        let report = family.pass(job("b", "Never")).await.unwrap();
        let expected = if may_recreate {
            "recreated Job j"
        } else {
            "immutable Job j"
        };
        assert_eq!(family.lines(&report), [expected]);
        assert_eq!(family.cluster.uid::<Job>("j").await != uid, may_recreate);
        assert_eq!(
            report.condition("Done", None, &[]).status == "True",
            may_recreate
        );
    }
}

#[tokio::test]
async fn a_dynamic_child_with_no_schema_is_restored_too() {
    let cluster = Cluster::shared().await;
    cluster
        .plane
        .apply(&crd("children.test", "v1", "Widget"))
        .await
        .unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("children.test", "v1", "Widget"));
    let kind = Kind::dynamic(&resource, Scope::Namespaced);
    let family = Family::with(cluster, |it| it.kind_with(kind)).await;
    let desired = || one(DynamicObject::new("w", &resource).data(json!({"spec": {"size": 1}})));
    assert_eq!(family.outcome(desired()).await, ["created Widget w"]);
    family.assert_converged(desired()).await;

    let widgets: Api<DynamicObject> =
        Api::namespaced_with(family.cluster.client.clone(), &family.cluster.ns, &resource);
    for size in [json!(2), Value::Null] {
        let edit = Patch::Merge(json!({"spec": {"size": size}}));
        widgets
            .patch("w", &Default::default(), &edit)
            .await
            .unwrap();
        assert_eq!(family.outcome(desired()).await, ["updated Widget w"]);
        assert_eq!(widgets.get("w").await.unwrap().data["spec"]["size"], 1);
    }
}

#[tokio::test]
async fn a_dry_run_reports_everything_and_writes_nothing() {
    let family = Family::new().await;
    family.pass(maps(&["old", "web"])).await.unwrap();
    let parent = family.parent.clone();
    let dry = Family::start(family.cluster.clone(), parent, |it| {
        usual_kinds(it).dry_run(true)
    })
    .await;
    let report = dry.pass(everything()).await.unwrap();
    let counts = [Reason::Created, Reason::Updated, Reason::Removed].map(|it| report.count(it));
    assert_eq!(counts, [5, 1, 1], "{report}");
    assert!(dry.faults.writes().is_empty());
}
