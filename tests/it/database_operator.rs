//! The stateful example, under exactly the permissions that it prints.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret},
    events::v1::Event,
    rbac::v1::Role,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, json};
use support::{
    Cluster,
    cluster::crd,
    eventually,
    net::Http,
    programs::{Example, kubectl_apply},
};

fn api(cluster: &Cluster<'_>, group: &str, kind: &str) -> Api<DynamicObject> {
    Api::namespaced_with(
        cluster.client.clone(),
        &cluster.ns,
        &ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind)),
    )
}

fn check_with_promtool(metrics: &str) {
    let mut promtool = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("promtool is missing; on Debian, install it with `apt-get install prometheus`");
    promtool
        .stdin
        .take()
        .unwrap()
        .write_all(metrics.as_bytes())
        .unwrap();
    assert!(promtool.wait().unwrap().success());
}

#[tokio::test]
async fn it_follows_a_database_through_its_life() {
    let cluster = Cluster::with_nodes().await;
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().join("users");
    let operator = Example::new("database_operator").args(&[
        "--namespace",
        &cluster.ns,
        "--store",
        store.to_str().unwrap(),
    ]);
    cluster
        .plane
        .apply(
            &operator
                .clone()
                .args(&["--print-crd"])
                .output()
                .await
                .expect_code(0)
                .stdout,
        )
        .await
        .unwrap();
    let account = cluster.plane.account([]).await.unwrap();
    let manifest = operator
        .clone()
        .args(&["--print-rbac", account.user().rsplit(':').next().unwrap()])
        .output()
        .await;
    kubectl_apply(cluster.kubeconfig(), &manifest.expect_code(0).stdout).await;
    let running = operator
        .kubeconfig(account.kubeconfig())
        .args(&["--probes", "127.0.0.1:0"])
        .spawn();
    let url = running.probes().await;
    crate::production::probe_until(&url, "/readyz", 200).await;

    let databases = api(&cluster, "steady.example.com", "Database");
    let edit = async |name: &str, spec: Value| {
        let object = json!({"apiVersion": "steady.example.com/v1", "kind": "Database", "metadata": {"name": name}, "spec": spec});
        databases
            .patch(
                name,
                &kube::api::PatchParams::apply("test"),
                &Patch::Apply(object),
            )
            .await
            .unwrap();
    };
    let reaches = async |reason: &str| {
        eventually(reason, async || {
            let database = json!(databases.get("db").await.unwrap());
            let conditions = database["status"]["conditions"].as_array().cloned().unwrap_or_default();
            database["status"]["readyReplicas"] == 2 && matches!(&conditions[..], [only] if only["reason"] == reason && only["observedGeneration"] == database["metadata"]["generation"])
        })
        .await;
    };
    edit(
        "db",
        json!({"version": "1", "replicas": 2, "storage": 1, "config": "a"}),
    )
    .await;
    reaches("StoreNotProvisioned").await;
    std::fs::create_dir(&store).unwrap();
    reaches("Reconciled").await;
    let user = store.join(databases.get("db").await.unwrap().uid().unwrap());
    assert_eq!(
        std::fs::read(&user).unwrap(),
        cluster.get::<Secret>("db").await.unwrap().data.unwrap()["PASSWORD"].0
    );
    assert!(cluster.get::<Role>("db-client").await.is_some());

    let claims = async || cluster.list::<PersistentVolumeClaim>().await;
    let (old_claims, old_pod) = (claims().await, cluster.uid::<Pod>("db-0").await);
    edit(
        "db",
        json!({"version": "1", "replicas": 2, "storage": 2, "config": "a"}),
    )
    .await;
    reaches("Reconciled").await;
    eventually("the volumes have grown", async || {
        claims()
            .await
            .iter()
            .all(|it| json!(it)["status"]["capacity"]["storage"] == "2Gi")
    })
    .await;
    assert!(
        claims()
            .await
            .iter()
            .map(ResourceExt::uid)
            .eq(old_claims.iter().map(ResourceExt::uid))
    );
    assert_eq!(cluster.uid::<Pod>("db-0").await, old_pod);

    let set = cluster
        .uid::<k8s_openapi::api::apps::v1::StatefulSet>("db")
        .await;
    edit(
        "db",
        json!({"version": "1", "replicas": 2, "storage": 1, "config": "a"}),
    )
    .await;
    reaches("CannotShrink").await;
    assert_eq!(
        cluster
            .uid::<k8s_openapi::api::apps::v1::StatefulSet>("db")
            .await,
        set
    );
    cluster.delete::<Secret>("db").await;

    edit(
        "db",
        json!({"version": "2", "replicas": 2, "storage": 2, "config": "b"}),
    )
    .await;
    reaches("Reconciled").await;
    assert_eq!(
        std::fs::read(&user).unwrap(),
        cluster.get::<Secret>("db").await.unwrap().data.unwrap()["PASSWORD"].0
    );
    eventually("only the new ConfigMap is left", async || {
        let maps = cluster.list::<ConfigMap>().await;
        maps.iter()
            .filter_map(|it| it.data.as_ref()?.get("config"))
            .eq(["b"])
    })
    .await;

    cluster
        .plane
        .apply(&crd("monitoring.coreos.com", "v1", "ServiceMonitor"))
        .await
        .unwrap();
    eventually("it is monitored", async || {
        api(&cluster, "monitoring.coreos.com", "ServiceMonitor")
            .get("db")
            .await
            .is_ok()
    })
    .await;

    edit(
        "huge",
        json!({"version": "1", "replicas": 1, "storage": 5_000_000_000_u64}),
    )
    .await;
    let events = async || json!(cluster.list::<Event>().await).to_string();
    eventually("its author is told", async || {
        events().await.contains("does not decode: spec.storage")
    })
    .await;
    assert!(!events().await.contains("its finalizer stays"));
    assert!(events().await.contains("UserCreated") && !events().await.contains("ReplicasMissing"));

    let metrics = Http::new().get(&format!("{url}/metrics")).await.unwrap().1;
    check_with_promtool(&metrics);
    for line in [
        "database_users_created_total 2",
        r#"kube_steady_requests_total{verb="watch",code="200"}"#,
        "kube_steady_barrier_wait_seconds_bucket",
        "kube_steady_cache_unreadable_total",
        "kube_steady_leader{",
    ] {
        assert!(metrics.contains(line), "{line} is not in:\n{metrics}");
    }

    let spec =
        |storage: u64| json!({"version": "2", "replicas": 2, "storage": storage, "config": "b"});
    edit("db", spec(5_000_000_000)).await;
    databases.delete("db", &Default::default()).await.unwrap();
    eventually("its author hears why it stays", async || {
        events().await.contains("its finalizer stays")
    })
    .await;
    assert!(user.exists());
    edit("db", spec(2)).await;
    eventually("it has gone", async || {
        databases.get_opt("db").await.unwrap().is_none()
    })
    .await;
    assert!(!user.exists());
    running.terminate().await;
}
