//! The example `app_operator`, as a process and in this one.

use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Pod, Secret, Service},
    events::v1::Event,
};
use kube::ResourceExt;
use kube_steady::{Access, testing::Fault};
use serde_json::{Value, json};
use support::{
    Cluster,
    apps::{self, App},
    eventually,
    logs::lines_with,
    net::Http,
    programs::{Example, kubectl_apply},
};
use tokio::task::JoinSet;

use crate::production::{account_for, probe_until};

async fn cluster() -> Cluster<'static> {
    let cluster = Cluster::shared().await;
    apps::install(cluster.plane).await;
    cluster
}

fn example(cluster: &Cluster<'_>) -> Example {
    Example::new("app_operator").args(&["--namespace", &cluster.ns])
}

/// Waits until the condition has this status at the App's generation, and gives its message.
async fn reaches(cluster: &Cluster<'_>, name: &str, status: &str) -> String {
    let message = async || {
        let app = cluster.get::<App>(name).await?;
        let mut current = app
            .status
            .filter(|it| it.observed_generation == app.metadata.generation)?;
        current
            .conditions
            .pop()
            .filter(|it| it.status == status)
            .map(|it| it.message)
    };
    eventually(&format!("{name} is reconciled: {status}"), async || {
        message().await.is_some()
    })
    .await;
    message().await.unwrap()
}

async fn edit(cluster: &Cluster<'_>, spec: Value) {
    cluster.patch::<App>("shop", json!({"spec": spec})).await;
    reaches(cluster, "shop", "True").await;
}

async fn web(cluster: &Cluster<'_>) -> Value {
    json!(cluster.get::<Deployment>("shop").await)["spec"].take()
}

#[tokio::test]
async fn it_follows_an_app_through_its_life_with_only_the_rights_that_it_prints() {
    let cluster = Cluster::shared().await;
    let crd = Example::new("app_operator")
        .args(&["--print-crd"])
        .output()
        .await;
    kubectl_apply(cluster.kubeconfig(), &crd.expect_code(0).stdout).await;
    apps::install(cluster.plane).await;
    let operator = example(&cluster).args(&["--lease", &format!("{}/app", cluster.ns)]);
    let account = account_for(cluster.plane, &operator.clone().args(&["--print-rbac"])).await;
    let running = operator
        .kubeconfig(account.kubeconfig())
        .args(&["--probes", "127.0.0.1:0"])
        .spawn();
    probe_until(&running.probes().await, "/readyz", 200).await;

    let spec = json!({"image": "a", "replicas": 3, "port": 80, "config": {"k": "v"}, "workers": 2, "secret": "s"});
    cluster.create::<App>("shop", json!({"spec": spec})).await;
    cluster
        .create::<App>("blog", json!({"spec": {"image": "b"}}))
        .await;
    reaches(&cluster, "shop", "True").await;
    reaches(&cluster, "blog", "True").await;
    assert_eq!(
        json!(cluster.data("app-directory").await),
        json!({"shop": "a", "blog": "b"})
    );
    assert_eq!(json!(cluster.data("shop").await), json!({"k": "v"}));
    assert!(cluster.get::<Service>("shop").await.is_some());
    let workers = cluster.list::<Pod>().await;
    assert_eq!(
        workers
            .iter()
            .filter(|it| it.name_any().starts_with("shop-worker-"))
            .count(),
        2
    );

    for value in ["first", "second"] {
        let before = web(&cluster).await["template"].take();
        let data = json!({"stringData": {"k": value}});
        match value {
            "first" => cluster.create::<Secret>("s", data).await,
            _ => cluster.patch::<Secret>("s", data).await,
        };
        eventually("the pods restart", async || {
            web(&cluster).await["template"] != before
        })
        .await;
    }

    edit(
        &cluster,
        json!({"image": "c", "replicas": null, "port": null, "config": null, "workers": 1}),
    )
    .await;
    assert_eq!(web(&cluster).await["replicas"], 3);
    assert!(cluster.get::<Service>("shop").await.is_none());
    assert!(cluster.get::<ConfigMap>("shop").await.is_none());
    let workers = json!(cluster.list::<Pod>().await);
    assert_eq!(workers[0]["spec"]["containers"][0]["image"], "c");
    assert!(workers[1].is_null());

    cluster.config_map("shop", json!({})).await;
    cluster
        .patch::<App>("shop", json!({"spec": {"config": {}}}))
        .await;
    let message = reaches(&cluster, "shop", "False").await;
    assert!(
        message.contains(&format!("ConfigMap {}/shop", cluster.ns)),
        "{message}"
    );
    cluster.delete::<ConfigMap>("shop").await;
    reaches(&cluster, "shop", "True").await;
    let events = cluster.list::<Event>().await;
    assert!(
        events
            .iter()
            .any(|it| it.reason.as_deref() == Some("NameTaken"))
    );

    cluster.delete::<App>("shop").await;
    eventually("it is finalized", async || {
        cluster.get::<App>("shop").await.is_none()
    })
    .await;
    assert_eq!(
        json!(cluster.data("app-directory").await),
        json!({"blog": "b"})
    );

    running.terminate().await;
    let lease = cluster.get::<Lease>("app").await.unwrap();
    assert_eq!(lease.spec.unwrap().holder_identity.unwrap_or_default(), "");
    let log = running.0.log();
    // The only warning is about the ConfigMap that this test created under the child's name.
    assert_eq!(lines_with(&log, &["WARN"]), 1, "{log}");
    assert_eq!(lines_with(&log, &["WARN", "name_taken"]), 1, "{log}");
}

#[tokio::test]
async fn a_missing_right_fails_readyz_until_it_is_granted_but_one_to_events_only_warns() {
    let cluster = cluster().await;
    let all = |group: &str, resource: &str| Access::new(group, resource, ["*"]).within(&cluster.ns);
    let rights = [
        all("", "*"),
        all("steady.example.com", "*"),
        cluster.access::<Deployment>(&["list", "watch"]),
    ];
    let account = cluster.plane.account(rights).await.unwrap();
    let running = example(&cluster)
        .kubeconfig(account.kubeconfig())
        .args(&["--probes", "127.0.0.1:0"])
        .spawn();
    let url = running.probes().await;
    probe_until(&url, "/readyz/rbac", 500).await;
    let (_, body) = Http::new().get(&format!("{url}/readyz")).await.unwrap();
    assert!(body.contains(r#"resources: ["deployments"]"#), "{body}");
    probe_until(&url, "/livez", 200).await;

    account
        .grant([all("apps", "deployments"), all("apps", "replicasets")])
        .await
        .unwrap();
    probe_until(&url, "/readyz", 200).await;
    running.logs(r#"resources: ["events"]"#).await;
    cluster
        .create::<App>("shop", json!({"spec": {"image": "a"}}))
        .await;
    reaches(&cluster, "shop", "True").await;
}

#[tokio::test]
async fn a_dry_run_says_what_it_would_do_and_writes_nothing() {
    let cluster = cluster().await;
    let app = cluster
        .create::<App>("shop", json!({"spec": {"image": "a", "workers": 1}}))
        .await;
    let flags = ["--dry-run", "--lease", &format!("{}/app", cluster.ns)];
    let running = example(&cluster)
        .kubeconfig(cluster.kubeconfig())
        .args(&flags)
        .spawn();
    running.logs("shop-worker-").await;
    running.terminate().await;
    assert_eq!(
        cluster.get::<App>("shop").await.unwrap().metadata,
        app.metadata
    );
    assert!(cluster.list::<ConfigMap>().await.is_empty() && cluster.list::<Pod>().await.is_empty());
    assert!(cluster.list::<Lease>().await.is_empty());
}

#[tokio::test]
async fn a_restart_costs_nothing_and_an_edit_of_one_key_two_writes_and_a_read() {
    let cluster = cluster().await;
    let spec = json!({"image": "a", "port": 80, "config": {"k": "v"}, "workers": 1});
    cluster.create::<App>("shop", json!({"spec": spec})).await;
    let first = JoinSet::from_iter([apps::run_without_lease(
        cluster.client.clone(),
        cluster.ns.clone(),
    )]);
    reaches(&cluster, "shop", "True").await;
    drop(first);

    let (faults, client) = cluster.faulty();
    let _second = JoinSet::from_iter([apps::run_without_lease(client, cluster.ns.clone())]);
    let watches = || {
        faults
            .requests()
            .iter()
            .filter(|it| it.verb() == "watch")
            .count()
    };
    eventually("it has synced", async || watches() >= 7).await;
    edit(&cluster, json!({"config": {"k": "new"}})).await;
    let requests = faults.requests();
    let others = requests
        .iter()
        .filter(|it| it.verb() == "get" || it.is_write());
    let others: Vec<String> = others
        .map(|it| format!("{} {}", it.verb(), it.resource()))
        .collect();
    assert_eq!(
        others,
        ["get apps", "patch configmaps", "patch apps/status"]
    );
    assert_eq!(requests.iter().filter(|it| it.verb() == "list").count(), 7);
}

#[tokio::test]
async fn it_makes_three_workers_while_its_pod_watch_is_held() {
    let cluster = cluster().await;
    let (faults, client) = cluster.faulty();
    let _held = faults.inject(Fault::HoldEvents, |it| it.is("watch", "pods"));
    let _running = JoinSet::from_iter([apps::run_without_lease(client, cluster.ns.clone())]);
    cluster
        .create::<App>("shop", json!({"spec": {"image": "a", "workers": 3}}))
        .await;
    reaches(&cluster, "shop", "True").await;
    edit(&cluster, json!({"port": 80})).await;
    let creates = faults
        .writes()
        .into_iter()
        .filter(|it| it.is("create", "pods"));
    assert_eq!(creates.count(), 3);
}
