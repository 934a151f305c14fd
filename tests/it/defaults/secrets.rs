//! No value of a Secret, and no dump of any object, leaves the crate.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod, events::v1::Event};
use kube::api::{Patch, PatchParams};
use kube_steady::{
    Cache,
    write::{StatusWriter, Writer},
};

use super::*;

const PLAIN: &str = "hunter2hunter2";
const ENCODED: &str = "aHVudGVyMmh1bnRlcjI=";

#[track_caller]
fn assert_clean(text: &str) {
    assert!(!text.contains(PLAIN) && !text.contains(ENCODED), "{text}");
}

#[tokio::test]
async fn a_refused_patch_shows_no_stored_value_in_an_error_a_condition_or_an_event() {
    let cluster = Cluster::shared().await;
    let (logs, _capturing) = Logs::capture("kube_steady=trace");
    cluster
        .create::<Secret>("s", json!({"stringData": {"password": PLAIN}}))
        .await;
    let operator =
        Operator::builder(in_own_namespace(&cluster, cluster.client.clone()), NAME).build();
    operator.gate().ready(LONG).await.unwrap();
    let secrets = operator.writer::<Secret>(["get", "patch"]);
    let api = kube::Api::<Secret>::namespaced(operator.client(), &cluster.ns);

    let mut errors: Vec<anyhow::Error> = Vec::new();
    for patch in [
        json!({"data": {"other": "not base64!"}}),
        json!({"data": {"other": 1}}),
        json!({"type": "example.com/other"}),
        json!({"stringData": {"bad key": PLAIN}}),
    ] {
        let observed = secrets
            .observe(&cluster.reference("s"))
            .await
            .unwrap()
            .unwrap();
        let error = secrets.patch(observed, patch.clone()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        errors.push(error.into());
        let patch = Patch::Merge(patch);
        errors.push(
            api.patch("s", &Default::default(), &patch)
                .await
                .unwrap_err()
                .into(),
        );
        let raw = cluster
            .api::<Secret>()
            .patch("s", &Default::default(), &patch)
            .await;
        errors.push(Error::from_kube("patch it", raw.unwrap_err()).into());
    }
    let malformed = Patch::Apply(json!({"apiVersion": "v1", "kind": "Secret", "data": [ENCODED]}));
    errors.push(
        api.patch("s", &PatchParams::apply("me"), &malformed)
            .await
            .unwrap_err()
            .into(),
    );
    assert!(
        errors[6].to_string().contains("type: field is immutable"),
        "{}",
        errors[6]
    );

    let status: StatusWriter<Service> = operator.status();
    for (number, error) in errors.into_iter().enumerate() {
        assert_clean(&format!("{error:#} {error:#?}"));
        let parent = service(&cluster, &format!("parent-{number}")).await;
        status.record(&parent, "Done", &Err(error)).await.unwrap();
    }
    assert_clean(
        &json!([
            cluster.list::<Service>().await,
            cluster.list::<Event>().await
        ])
        .to_string(),
    );
    assert_clean(&logs.text());
}

#[tokio::test]
async fn a_policy_that_quotes_a_secret_is_only_named() {
    let cluster = Cluster::shared().await;
    let policy = format!(
        r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{name: {ns}}}
spec:
  matchConstraints:
    namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {ns}}}}}
    resourceRules: [{{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [secrets]}}]
  validations: [{{expression: "false", messageExpression: "'weak: ' + string(object.data.password)"}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{name: {ns}}}
spec: {{policyName: {ns}, validationActions: [Deny]}}
"#,
        ns = cluster.ns
    );
    cluster.plane.apply(&policy).await.unwrap();
    let secrets = Writer::<Secret>::new(cluster.client.clone());
    eventually("the policy is in force", async || {
        let secret = cluster.object(
            &support::unique("s"),
            json!({"stringData": {"password": PLAIN}}),
        );
        let Err(error) = secrets.create(&secret).await else {
            return false;
        };
        assert_clean(&format!("{error:?}"));
        assert_eq!(error.kind(), ErrorKind::Rejected);
        error
            .message()
            .contains(&format!("ValidatingAdmissionPolicy '{}'", cluster.ns))
    })
    .await;
}

#[tokio::test]
async fn the_dump_of_an_object_of_any_kind_is_left_out() {
    let cluster = Cluster::shared().await;
    let spec = |value: &str| {
        support::cluster::pod_spec(
            json!({"containers": [{"env": [{"name": "A", "value": value}]}]}),
        )
    };
    cluster.pod_with("p", json!({"spec": spec(PLAIN)})).await;
    let pods = Writer::<Pod>::new(cluster.client.clone());
    for patch in [
        json!({"spec": spec("other")}),
        json!({"spec": {"priority": "high"}}),
    ] {
        let observed = pods
            .observe(&cluster.reference("p"))
            .await
            .unwrap()
            .unwrap();
        let error = pods.patch(observed, patch).await.unwrap_err();
        assert_clean(error.message());
    }
    let negative =
        json!({"spec": {"replicas": -1, "selector": {}, "template": {"spec": spec(PLAIN)}}});
    let refused = Writer::<Deployment>::new(cluster.client.clone())
        .create(&cluster.object("d", negative))
        .await;
    let error = refused.unwrap_err();
    assert!(
        error.message().contains("spec.replicas: Invalid value: -1"),
        "{error}"
    );
}

#[tokio::test]
async fn a_copy_stores_no_digest_of_a_secrets_values() {
    let from = Cluster::shared().await;
    let to = from.sibling().await;
    let _webhook = support::webhook::mutating(
        &to,
        |_| json!([{"op": "add", "path": "/data/password", "value": "eA=="}]),
    )
    .await;
    from.create::<Secret>("s", json!({"stringData": {"password": PLAIN}}))
        .await;
    let (faults, client) = from.faulty();
    let cache = Cache::<Secret>::builder(client).namespaces([&from.ns, &to.ns]);
    let propagator = Propagator::new(cache, NAME, Between::new(&from, &to));
    let annotation = async || {
        to.get::<Secret>("s").await.unwrap().annotations()["kube-steady/propagation"].clone()
    };
    drop(propagator.sweep().await.unwrap());
    assert!(
        !annotation().await.contains("defaults"),
        "{}",
        annotation().await
    );

    // Release 0.2.0 stored one.
    let stored = annotation()
        .await
        .replace('}', r#","defaults":"0123456789abcdef"}"#);
    to.patch::<Secret>(
        "s",
        json!({"metadata": {"annotations": {"kube-steady/propagation": stored}}}),
    )
    .await;
    eventually("the digest is removed", async || {
        drop(propagator.sweep().await.unwrap());
        !annotation().await.contains("defaults")
    })
    .await;
    faults.clear();
    drop(propagator.sweep().await.unwrap());
    assert_eq!(faults.writes(), []);
}

#[tokio::test]
async fn no_diff_and_no_go_structure_is_passed_on() {
    use k8s_openapi::api::core::v1::PersistentVolumeClaim;
    let cluster = Cluster::shared().await;
    let operator = Operator::builder(cluster.client.clone(), NAME)
        .without_lease()
        .build();
    let ours = Cluster {
        client: operator.client(),
        ..cluster.clone()
    };
    let spec = json!({"accessModes": ["ReadWriteOnce"], "volumeName": PLAIN, "resources": {"requests": {"storage": "1Gi"}}});
    cluster
        .create::<PersistentVolumeClaim>("c", json!({"spec": spec}))
        .await;
    cluster.pod("p").await;
    let env = json!([{"name": "A", "value": PLAIN}]);
    let block = Patch::Merge(json!({"spec": {"storageClassName": "x", "volumeMode": "Block"}}));
    let no_name = Patch::Strategic(json!({"spec": {"containers": [{"image": "x", "env": env}]}}));
    let no_list = Patch::Apply(
        json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": {"name": "a", "env": env}}}),
    );
    for error in [
        ours.api::<PersistentVolumeClaim>()
            .patch("c", &Default::default(), &block)
            .await
            .unwrap_err(),
        ours.api::<Pod>()
            .patch("p", &Default::default(), &no_name)
            .await
            .unwrap_err(),
        ours.api::<Pod>()
            .patch("q", &PatchParams::apply("me"), &no_list)
            .await
            .unwrap_err(),
    ] {
        assert_clean(&format!("{error} {error:?}"));
    }
}

#[tokio::test]
async fn a_webhook_cannot_quote_a_secret_in_its_reason_or_its_causes() {
    let denial = json!({
    "kind": "Status", "status": "Failure", "code": 422, "reason": format!("weak {PLAIN}"),
    "message": r#"admission webhook "w" denied the request: no"#,
    "details": {"causes": [{"field": PLAIN, "message": format!("Required value: a digit in {PLAIN}")}]},
    });
    let answer = move |_| {
        std::future::ready(
            http::Response::builder()
                .status(422)
                .body(denial.to_string()),
        )
    };
    let server = Client::new(tower::service_fn(answer), "default");
    let client = Operator::builder(server, NAME)
        .without_lease()
        .build()
        .client();
    let error = kube::Api::<Secret>::default_namespaced(client)
        .create(&Default::default(), &Secret::default())
        .await
        .unwrap_err();
    assert_clean(&format!("{error} {error:?}"));
}
