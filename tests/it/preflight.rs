use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Secret};
use kube_steady::{Access, ErrorKind, preflight, testing::Fault};
use support::{Cluster, eventually, programs::kubectl_apply};

#[tokio::test]
async fn gives_every_missing_right_in_one_manifest_that_fixes_them() {
    let (first, second) = (Cluster::shared().await, Cluster::shared().await);
    let account = first.account::<ConfigMap>(&["list"]).await;
    let client = account.client().unwrap();
    let missing = [
        Access::to::<Node>(["get"]).named("one"),
        first.access::<ConfigMap>(&["watch"]),
        Access::new("", "pods/status", ["patch"]).within(&first.ns),
        second.access::<Secret>(&["get", "list"]),
    ];
    let all = [&missing[..], &[first.access::<ConfigMap>(&["list"])]].concat();

    let error = preflight(&client, all.clone()).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.user()),
        (ErrorKind::Forbidden, Some(&*account.user()))
    );
    assert!(
        error.missing_access().len() == 4
            && missing.iter().all(|it| error.missing_access().contains(it)),
        "{error}"
    );

    kubectl_apply(first.kubeconfig(), &error.fix().unwrap().to_string()).await;
    eventually("the manifest works", async || {
        preflight(&client, all.clone()).await.is_ok()
    })
    .await;
    for wider in [
        Access::to::<Node>(["get"]),
        first.access::<Pod>(&["patch"]),
        first.access::<Secret>(&["get"]),
    ] {
        assert!(
            preflight(&client, [wider]).await.is_err(),
            "it grants no more than was asked"
        );
    }
}

#[tokio::test]
async fn a_failed_review_is_no_verdict() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    for fault in [Fault::Status(500), Fault::respond(201, "{}")] {
        let _broken = faults.inject(fault, |_| true);
        assert_eq!(
            preflight(&client, [cluster.access::<Pod>(&["get"])])
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::Unavailable
        );
    }
    assert_eq!(
        preflight(&client, [Access::to::<Pod>(["get"]).within("")])
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test]
async fn an_authorizer_that_is_down_has_refused_nothing() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let review = async |status: serde_json::Value| {
        let answer = Fault::respond(201, serde_json::json!({"status": status}).to_string());
        let _no_rules = faults.inject(Fault::Status(500), |it| {
            it.resource() == "selfsubjectrulesreviews"
        });
        let _reviews = faults.inject(answer, |it| it.resource() == "selfsubjectaccessreviews");
        let access = [Access::to::<Node>(["get"])];
        preflight(&client, access).await.unwrap_err()
    };
    let down = review(serde_json::json!({"allowed": false, "evaluationError": "no route"})).await;
    assert_eq!(down.kind(), ErrorKind::Unavailable);
    assert!(down.message().contains("no route"), "{down}");
    let refused = review(serde_json::json!({"allowed": false, "reason": "not on call"})).await;
    assert!(refused.message().contains("not on call"), "{refused}");
}

#[tokio::test]
async fn one_review_serves_a_namespace_and_agrees_with_the_reviews_of_single_verbs() {
    let (first, second) = (Cluster::shared().await, Cluster::shared().await);
    let granted = [
        Access::new("apps", "*", ["get", "list"]).within(&first.ns),
        Access::new("*", "*/status", ["*"]).within(&second.ns),
        first.access::<Secret>(&["get"]).named("tls"),
        Access::to::<Pod>(["watch"]),
    ];
    let account = first.plane.account(granted).await.unwrap();
    let faults = kube_steady::testing::Faults::new();
    let client = faults.client(account.client().unwrap());
    let mut wanted = Vec::new();
    for (group, resource) in [
        ("apps", "deployments"),
        ("apps", "deployments/status"),
        ("", "pods"),
        ("", "pods/log"),
        ("", "secrets"),
    ] {
        let access = Access::new(group, resource, ["get", "list", "watch"]);
        for access in [
            access.clone().within(&first.ns),
            access.clone().within(&second.ns),
            access,
        ] {
            wanted.extend(
                access
                    .each_verb()
                    .flat_map(|it| [it.clone().named("tls"), it]),
            );
        }
    }

    let mut allowed = Vec::new();
    for access in wanted {
        let by_rules = preflight(&client, [access.clone()]).await.is_ok();
        let _no_rules = faults.inject(Fault::Status(500), |it| {
            it.resource() == "selfsubjectrulesreviews"
        });
        assert_eq!(
            preflight(&client, [access.clone()]).await.is_ok(),
            by_rules,
            "{access}"
        );
        allowed.extend(by_rules.then_some(access));
    }
    faults.clear();
    preflight(&client, allowed).await.unwrap();
    assert_eq!(
        faults.requests().len(),
        3,
        "one for the cluster, and one for each namespace"
    );
}
