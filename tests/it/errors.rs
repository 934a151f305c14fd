//! What `Error::from_kube` makes of the real server's answers, and what it makes of a manifest.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    core::Status,
    runtime::finalizer::{self, finalizer},
};
use kube_steady::{Access, Error, ErrorKind, Manifest};
use serde_json::{Value, json};
use support::Cluster;

#[tokio::test]
async fn kubes_finalizer_on_a_stale_copy_is_a_conflict() {
    let cluster = Cluster::shared().await;
    let stale = cluster.config_map("a", json!({})).await;
    let other = json!({"metadata": {"finalizers": ["example.test/other"]}});
    cluster.patch::<ConfigMap>("a", other).await;
    let unreachable = async |_| Err(std::io::Error::other("it is not called"));
    let added = finalizer(
        &cluster.api(),
        "example.test/ours",
        stale.into(),
        unreachable,
    )
    .await;
    let Err(finalizer::Error::AddFinalizer(error)) = added else {
        panic!("{added:?}");
    };
    assert_eq!(Error::from_kube("add", error).kind(), ErrorKind::Conflict);
}

#[test]
fn a_webhooks_message_is_shown_whatever_its_code_and_reason() {
    let message = r#"admission webhook "w" denied the request: not today"#;
    for code in [400, 401, 403, 404, 409, 410, 422, 500] {
        let status = Status::failure(message, "a reason in words").with_code(code);
        let error = Error::from_kube("act", kube::Error::Api(status.boxed()));
        assert!(error.message().contains("not today"), "{error}");
        assert_eq!(error.kind(), ErrorKind::Rejected, "{code}");
    }
}

#[tokio::test]
async fn any_character_in_a_name_reaches_the_server_unchanged() {
    use k8s_openapi::api::rbac::v1::RoleBinding;
    let cluster = Cluster::shared().await;
    let user = "a\u{7f}b\u{85}c\u{9f}d\u{2028} e\u{2029}f\u{feff}g\u{fffe}h\u{ffff}é😀";
    let access = [Access::to::<ConfigMap>(["get"]).within(&cluster.ns)];
    let yaml = Manifest::for_user(user, access).named("odd").to_string();
    let parsed: Vec<Value> = serde_saphyr::from_multiple(&yaml).unwrap();
    assert_eq!(parsed[1]["subjects"][0]["name"], user);
    support::programs::kubectl_apply(cluster.kubeconfig(), &yaml).await;
    let binding = cluster.get::<RoleBinding>("odd").await.unwrap();
    assert_eq!(binding.subjects.unwrap()[0].name, user);
}
