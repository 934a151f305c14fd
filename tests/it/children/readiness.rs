//! A child is ready, waiting or failed.

use k8s_openapi::api::batch::v1::Job;
use kube::api::Patch;

use super::*;

#[tokio::test]
async fn a_failed_job_and_a_passed_deadline_make_the_condition_false() {
    let family = Family::with(Cluster::with_nodes().await, |it| {
        it.kind::<Job>().kind::<Deployment>()
    })
    .await;
    let mut web = json!(running(json!({})));
    web["spec"]["progressDeadlineSeconds"] = 1.into();
    web["spec"]["template"]["spec"]["containers"][0]["image"] =
        "kube-steady.test/never-ready".into();
    let desired = || {
        one(job(
            "j",
            "kube-steady.test/fail",
            json!({"backoffLimit": 0}),
        ))
        .with(object::<Deployment>("web", web.clone()))
    };
    family
        .until("both have failed", desired, async |report| {
            let condition = report.condition("Done", None, &[]);
            condition.status == "False"
                && ["BackoffLimitExceeded", "ProgressDeadlineExceeded"]
                    .iter()
                    .all(|it| condition.message.contains(it))
        })
        .await;
}

#[tokio::test]
async fn a_custom_kind_is_awaited_by_its_conventional_condition_and_the_report_says_how() {
    let cluster = Cluster::shared().await;
    let (kind, new) = custom_kind(&cluster, "Awaited", json!({"type": "object"})).await;
    let family = Family::with(cluster, |it| it.kind_with(kind).kind::<ConfigMap>()).await;
    let desired = || one(new(json!({}))).then().with(map("after", json!({})));
    let api = api_of(&family.cluster, &new(json!({})));
    assert!(
        family
            .pass(desired())
            .await
            .unwrap()
            .to_string()
            .contains("ready_when")
    );
    for (status, expected) in [
        (json!({"phase": "Up"}), "ready_when"),
        (
            json!({"conditions": [{"type": "Available", "status": "False"}]}),
            "Available is not True",
        ),
        (
            json!({"conditions": [{"type": "Available", "status": "True", "observedGeneration": 0}]}),
            "has not seen",
        ),
        (
            json!({"conditions": [{"type": "Available", "status": "True"}]}),
            "1 created",
        ),
    ] {
        api.patch_status(
            "c",
            &Default::default(),
            &Patch::Merge(json!({"status": status})),
        )
        .await
        .unwrap();
        let report = family.pass(desired()).await.unwrap();
        assert!(report.to_string().contains(expected), "{report}");
    }
}

#[tokio::test]
async fn a_kind_with_no_status_is_ready_once_it_exists() {
    let cluster = Cluster::shared().await;
    let definition = crd("children.test", "v1", "Plain")
        .replace(r#""subresources":{"status":{}}"#, r#""subresources":{}"#);
    cluster.plane.apply(&definition).await.unwrap();
    let resource = kube::api::ApiResource::from_gvk(&kube::api::GroupVersionKind::gvk(
        "children.test",
        "v1",
        "Plain",
    ));
    let family = Family::with(cluster, |it| {
        it.kind_with(Kind::dynamic(&resource, kube::discovery::Scope::Namespaced))
            .kind::<ConfigMap>()
    })
    .await;
    let desired = || {
        one(kube::api::DynamicObject::new("c", &resource))
            .then()
            .with(map("after", json!({})))
    };
    assert_eq!(
        family.outcome(desired()).await,
        ["created Plain c", "created ConfigMap after"]
    );
    family.assert_converged(desired()).await;
}

#[tokio::test]
async fn the_children_of_a_stage_go_side_by_side_in_an_order_that_works() {
    use k8s_openapi::api::{
        core::v1::ServiceAccount,
        rbac::v1::{Role, RoleBinding},
    };
    let family = Family::with(Cluster::shared().await, |it| {
        usual_kinds(it)
            .kind::<ServiceAccount>()
            .kind::<Role>()
            .kind::<RoleBinding>()
    })
    .await;
    let binding =
        json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "x"}});
    let desired = one(object::<Pod>(
        "x",
        json!({"spec": pod_spec(json!({"serviceAccountName": "x"}))}),
    ))
    .with(object::<RoleBinding>("x", binding))
    .with(object::<Role>("x", json!({})))
    .with(map("x", json!({})))
    .with(object::<ServiceAccount>("x", json!({})));
    let paused = family.faults.inject(Fault::Pause, |it| {
        it.is_write() && it.resource() != "serviceaccounts"
    });
    let resume = async {
        eventually("two writes are under way", async || {
            family.faults.writes().len() == 3
        })
        .await;
        drop(paused);
    };
    tokio::join!(family.pass(desired), resume).0.unwrap();
    assert_eq!(family.requests()[4..], ["patch rolebindings", "patch pods"]);
}

#[tokio::test]
async fn no_rule_calls_ready_a_deployment_that_its_controller_has_not_seen() {
    let family = Family::new().await;
    let web = Child::from(deployment(Some(1), json!({}))).ready_when(|_: &Deployment| true);
    assert_eq!(
        family
            .outcome(one(web).then().with(map("after", json!({}))))
            .await,
        ["created Deployment web", "waiting ConfigMap after"]
    );
}
