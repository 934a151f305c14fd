//! One child before another.

use kube::api::Patch;

use super::*;

async fn set_available(family: &Family, available: i32) {
    let web = family.cluster.get::<Deployment>("web").await.unwrap();
    let status = json!({"status": {
        "observedGeneration": web.metadata.generation,
        "replicas": 1,
        "updatedReplicas": 1,
        "readyReplicas": available,
        "availableReplicas": available,
    }});
    let api = family.cluster.api::<Deployment>();
    api.patch_status("web", &Default::default(), &Patch::Merge(status))
        .await
        .unwrap();
}

fn staged(first: &str, second: &str) -> ChildSet {
    let web = deployment(Some(1), json!({"args": [first]}));
    one(web).then().with(map("after", json!({"k": second})))
}

#[tokio::test]
async fn a_stage_waits_until_the_last_is_ready_at_the_generation_that_we_wrote() {
    let family = Family::new().await;
    let report = family.pass(staged("a", "a")).await.unwrap();
    assert_eq!(
        family.lines(&report),
        ["created Deployment web", "waiting ConfigMap after"]
    );
    assert_eq!(report.condition("Done", None, &[]).status, "Unknown");
    family.pass(staged("a", "a")).await.unwrap();
    assert_eq!(family.requests(), NOTHING);
    set_available(&family, 1).await;
    assert_eq!(
        family.outcome(staged("a", "a")).await,
        ["created ConfigMap after"]
    );

    // The old status says that it is ready, and so does the cache.
    family.barrier.caught_up().await.unwrap();
    let frozen = family.freeze();
    for first in ["b", "b", "a"] {
        let report = family.stale_pass(staged(first, "b")).await.unwrap();
        assert_eq!(
            family.lines(&report).last().unwrap(),
            "waiting ConfigMap after",
            "{first}"
        );
    }
    drop(frozen);
    set_available(&family, 1).await;
    assert_eq!(
        family.outcome(staged("b", "b")).await,
        ["updated ConfigMap after"]
    );
}

#[tokio::test]
async fn not_ready_never_deletes() {
    let family = Family::new().await;
    let desired = |count| staged("a", "a").replicas(worker("app"), count);
    family.pass(desired(1)).await.unwrap();
    assert_eq!(family.requests(), ["get parents", "patch deployments"]);
    set_available(&family, 1).await;
    family
        .pass(desired(1).with(map("old", json!({}))))
        .await
        .unwrap();

    set_available(&family, 0).await;
    family
        .assert_converged(desired(1).with(map("old", json!({}))))
        .await;
    assert_eq!(
        family.outcome(desired(0)).await,
        ["waiting Pod w-*", "waiting ConfigMap old"]
    );
    assert_eq!(family.requests(), NOTHING);
}

#[tokio::test]
async fn what_is_ready_at_once_costs_no_second_pass_and_a_rule_of_ones_own_counts() {
    let family = Family::new().await;
    let is_flagged = |map: &ConfigMap| map.labels().contains_key("done");
    let desired = || {
        let second = Child::from(map("second", json!({}))).ready_when(is_flagged);
        maps(&["first"])
            .then()
            .with(second)
            .then()
            .replicas(worker("app"), 1)
            .then()
            .with(map("last", json!({})))
    };
    assert_eq!(
        family.pass(desired()).await.unwrap().count(Reason::Created),
        2
    );
    family
        .cluster
        .patch::<ConfigMap>("second", json!({"metadata": {"labels": {"done": ""}}}))
        .await;
    assert_eq!(
        family.outcome(desired()).await.last().unwrap(),
        "waiting ConfigMap last"
    );
    let pod = family.names::<Pod>().await.remove(0);
    family
        .cluster
        .set_pod_status(&pod, ready_pod())
        .await
        .unwrap();
    assert_eq!(family.outcome(desired()).await, ["created ConfigMap last"]);
}

#[tokio::test]
async fn a_service_account_is_stored_before_its_token_is_sent() {
    use k8s_openapi::api::core::v1::ServiceAccount;
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind::<Secret>().kind::<ServiceAccount>()
    })
    .await;
    let token = json!({
        "type": "kubernetes.io/service-account-token",
        "metadata": {"annotations": {"kubernetes.io/service-account.name": "web"}},
    });
    let desired =
        one(object::<Secret>("token", token)).with(object::<ServiceAccount>("web", json!({})));
    let paused = family
        .faults
        .inject(Fault::Pause, |it| it.is("patch", "serviceaccounts"));
    let check = async {
        paused.reached().await;
        assert_eq!(family.names::<Secret>().await, NOTHING);
        assert!(!family.requests().contains(&"patch secrets".into()));
        drop(paused);
    };
    let (report, ()) = tokio::join!(family.pass(desired), check);
    assert_eq!(report.unwrap().count(Reason::Created), 2);
}
