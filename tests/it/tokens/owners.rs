//! Owners of other kinds than pods.

use k8s_openapi::api::{
    core::v1::ConfigMap,
    rbac::v1::{ClusterRole, Role},
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use kube_steady::{
    ErrorKind, Operator, Reason,
    pods::{Owner, Owners},
};
use serde_json::json;
use support::{cluster::all_but_one, eventually, unique};

use super::*;

async fn config_maps(cluster: &Cluster<'_>) -> Owners<ConfigMap> {
    let owners = Owners::builder(cluster.client.clone());
    let owners = owners.namespaces([&cluster.ns]).start();
    owners.ready(LONG).await.unwrap();
    owners
}

/// The token of a new ConfigMap.
async fn issue(tokens: &MemoryTokens, cluster: &Cluster<'_>, name: &str) -> Token {
    let object = cluster.config_map(name, json!({})).await;
    let owner = config_maps(cluster).await.record(&object).await.unwrap();
    let stored = serde_json::to_string(&owner).unwrap();
    tokens.issue_for(serde_json::from_str(&stored).unwrap())
}

#[tokio::test]
async fn a_recorded_cluster_is_the_proof_and_a_restored_owner_keeps_its_token() {
    let (here, there) = two_clusters().await;
    let tokens = MemoryTokens::default();
    let restored = issue(&tokens, &here, "restored").await;
    issue(&tokens, &there, "only-there").await;
    let gone = ["a", "b", "c"];
    for name in gone {
        issue(&tokens, &here, name).await;
        here.delete::<ConfigMap>(name).await;
    }
    here.delete::<ConfigMap>("restored").await;
    here.config_map("restored", json!({})).await;

    let reaper = eager(&tokens, config_maps(&here).await);
    let report = reaper.sweep().await.unwrap();
    let reasons = [Reason::Removed, Reason::CannotTell, Reason::OutOfScope];
    assert_eq!(reasons.map(|it| report.count(it)), [3, 1, 1], "{report}");
    for line in [
        format!("ConfigMap {}/a is gone", here.ns),
        format!(
            "{}: ConfigMap {}/restored has another UID",
            restored.id(),
            here.ns
        ),
    ] {
        assert!(report.to_string().contains(&line), "{report}");
    }
    assert!(!report.to_string().contains("pod"), "{report}");

    let reaper = reaper.trust_cluster(true);
    assert_eq!(reaper.sweep().await.unwrap().changed(), 0);
    assert_eq!(tokens.list().await.unwrap().len(), 2);
}

#[tokio::test]
async fn an_owner_that_records_no_cluster_needs_proof_and_one_that_records_it_gives_none() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    issue(&tokens, &cluster, "recorded").await;
    let named = |name| Owner::new::<ConfigMap>(Some(&cluster.ns), name).unwrap();
    tokens.issue_for(named("gone"));
    let live = cluster.config_map("live", json!({})).await;
    let reaper = eager(&tokens, config_maps(&cluster).await);
    let error = reaper.sweep().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Halted, "{error}");
    assert!(error.message().contains("ConfigMap"), "{error}");

    tokens.issue_for(named("live").with_uid(live.metadata.uid.unwrap()));
    assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
}

#[tokio::test]
async fn a_reaper_judges_only_the_owners_of_its_own_kind_and_scope() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    let namespace = Some(&*cluster.ns);
    tokens.issue(PodRef::new(&cluster.ns, "gone").ok());
    tokens.issue_for(Owner::new::<Role>(namespace, "gone").unwrap());
    tokens.issue_for(Owner::new::<ClusterRole>(namespace, "gone").unwrap());
    tokens.issue_for(Owner::new::<ConfigMap>(None, "gone").unwrap());
    let client = || cluster.client.clone();

    let maps = eager(&tokens, Owners::<ConfigMap>::builder(client()).start());
    let roles = eager(&tokens, Owners::<ClusterRole>::builder(client()).start());
    let (maps, roles) = (maps.trust_cluster(true), roles.trust_cluster(true));
    for report in [maps.sweep().await.unwrap(), roles.sweep().await.unwrap()] {
        let counts = [Reason::NoPod, Reason::OutOfScope].map(|it| report.count(it));
        assert_eq!(counts, [3, 1], "{report}");
    }

    // The scope of a dynamic kind is not known, so the server's answer has to show the mismatch.
    for kind in [
        ApiResource::erase::<ConfigMap>(&()),
        ApiResource::erase::<ClusterRole>(&()),
    ] {
        let owners = Owners::<DynamicObject>::builder_with(client(), kind).start();
        let result = eager(&tokens, owners).trust_cluster(true).sweep().await;
        assert!(result.is_err(), "{result:?}");
    }
    let pods = eager(&tokens, inventory(client(), &cluster).await).trust_cluster(true);
    assert_eq!(pods.sweep().await.unwrap().changed(), 1);
    assert_eq!(tokens.list().await.unwrap().len(), 3);
}

#[tokio::test]
async fn an_operator_reaps_for_a_cluster_scoped_kind_in_one_call() {
    let cluster = Cluster::shared().await;
    let operator = Operator::builder(cluster.client.clone(), unique("reaper"));
    let operator = operator.namespaces([&cluster.ns]).build();
    let tokens = MemoryTokens::default();
    let reaper = operator.reaper_for::<ClusterRole, _>(tokens.clone());

    let api = Api::<ClusterRole>::all(cluster.client.clone());
    // No pod could have such a name.
    let names = ["a", "b", "c", "late", "live"].map(|it| format!("{}:Role {it}", cluster.ns));
    for name in &names {
        let role = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
        let role = api.create(&Default::default(), &role).await.unwrap();
        tokens.issue_for(reaper.inventory().record(&role).await.unwrap());
    }
    #[allow(clippy::disallowed_methods, reason = "it plays a user")]
    let delete = async |name| drop(api.delete(name, &Default::default()).await.unwrap());
    for name in &names[..3] {
        delete(name).await;
    }

    operator.reap(reaper.grace(Duration::from_millis(100)));
    let left_are = async |count| {
        eventually("the tokens go", async || {
            tokens.list().await.unwrap().len() == count
        })
        .await;
    };
    let story = async {
        left_are(2).await;
        delete(&names[3]).await;
        left_are(1).await;
    };
    operator.run_until(story).await.unwrap();
    let left = tokens.list().await.unwrap();
    assert_eq!(
        left[0].owner().unwrap().to_string(),
        format!("ClusterRole {}", names[4])
    );
}

#[tokio::test]
async fn the_permissions_for_another_kind_are_exact() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    issue(&tokens, &cluster, "gone").await;
    cluster.delete::<ConfigMap>("gone").await;
    let sweep_with = async |access| {
        let client = cluster
            .plane
            .account(access)
            .await
            .unwrap()
            .client()
            .unwrap();
        let owners = Owners::<ConfigMap>::builder(client).namespaces([&cluster.ns]);
        eager(&tokens, owners.start()).sweep().await
    };
    let access = config_maps(&cluster).await.required_access();
    for (left_out, rest) in all_but_one(&access) {
        let error = sweep_with(rest).await.unwrap_err();
        let mut missing = error.missing_access().iter().flat_map(|it| it.each_verb());
        assert!(
            missing.any(|it| it == left_out),
            "without {left_out}: {error}"
        );
    }
    assert_eq!(sweep_with(access).await.unwrap().changed(), 1);
}

#[tokio::test]
async fn a_kind_whose_crd_is_gone_loses_nothing() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    let owner = json!({"kind": "Gone.example.test", "namespace": cluster.ns, "name": "a"});
    let token = tokens.issue_for(serde_json::from_value(owner).unwrap());
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("example.test", "v1", "Gone"));
    let owners = Owners::<DynamicObject>::builder_with(cluster.client.clone(), kind).start();
    let result = eager(&tokens, owners).trust_cluster(true).sweep().await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::NotServed);
    assert!(tokens.contains(&token));
}

#[test]
fn a_stored_owner_with_an_impossible_name_does_not_decode() {
    for stored in [
        json!({"kind": "ConfigMap", "namespace": "a", "name": "../secrets"}),
        json!({"kind": "ConfigMap", "namespace": "a/b", "name": "c"}),
        json!({"kind": "Pod", "name": "no-namespace"}),
        json!({"namespace": "a", "name": "no-kind"}),
    ] {
        assert!(
            serde_json::from_value::<Owner>(stored.clone()).is_err(),
            "{stored}"
        );
    }
    let owner = Owner::new::<Role>(Some("a"), "b")
        .unwrap()
        .with_uid("1")
        .with_cluster_uid("2");
    let stored = json!({
        "kind": "Role.rbac.authorization.k8s.io", "namespace": "a", "name": "b", "uid": "1", "cluster": "2",
    });
    assert_eq!(json!(owner), stored);
}

#[tokio::test]
async fn an_owner_that_is_restored_within_the_grace_period_ends_that_period() {
    let cluster = Cluster::shared().await;
    let tokens = MemoryTokens::default();
    issue(&tokens, &cluster, "db").await;
    cluster.delete::<ConfigMap>("db").await;
    let reaper = TokenReaper::new(&tokens, config_maps(&cluster).await)
        .grace(std::time::Duration::from_secs(3600));
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Grace), 1);
    cluster.config_map("db", json!({})).await;
    eventually("it is seen to be back", async || {
        reaper.sweep().await.unwrap().count(Reason::CannotTell) == 1
    })
    .await;
}

#[tokio::test]
async fn by_default_an_external_object_outlives_its_owner_for_long_enough_to_restore_that_owner() {
    let (cluster, tokens) = (Cluster::shared().await, MemoryTokens::default());
    issue(&tokens, &cluster, "gone").await;
    cluster.delete::<ConfigMap>("gone").await;
    let report = TokenReaper::new(&tokens, config_maps(&cluster).await)
        .sweep()
        .await
        .unwrap();
    assert_eq!(report.count(Reason::Grace), 1);
    assert!(
        report.requeue_after().unwrap() > Duration::from_secs(3000),
        "{report}"
    );
}
