//! The example `app_operator` beside the same operator on a stock `Controller`.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Service},
};
use kube::{Api, ResourceExt};
use kube_steady::testing::ControlPlane;
use serde_json::json;
use support::{
    Cluster,
    apps::{self, App},
    cluster::Kind,
    each, eventually,
};

use crate::{
    fixture::Size,
    meter::{Reading, Table},
    subject::Subject,
    workload::Workload,
};

pub const OURS: &str = "`app_operator`";
pub const FLOOR: &str = "Floor";
const STOCK: &str = "Stock";

const APPS_IN_A_NAMESPACE: usize = 10;
const WORKS: [&str; 3] = ["Creating them", "A restart", "One edit"];

pub async fn compare(size: Size) {
    let count = size.pods() / 10;
    let mut table = Table::default();
    for operator in (0..size.rounds).flat_map(|_| [OURS, STOCK, FLOOR]) {
        eprintln!("operator: {operator}");
        let readings = measure(operator, count).await;
        if let (OURS, [_, restart, edit]) = (operator, &readings[..]) {
            assert_eq!(
                (restart["writes"], restart["gets"], edit["writes"]),
                (0.0, 0.0, 2.0)
            );
        }
        for (work, reading) in WORKS.into_iter().zip(readings) {
            table.add(&format!("{work}: {operator}"), reading);
        }
    }
    table.sort_by_key(|row| WORKS.iter().position(|it| row.starts_with(it)));
    let columns = [
        ("Writes", "writes", 1.0),
        ("GETs", "gets", 1.0),
        ("Lists", "lists", 1.0),
        ("CPU s", "cpu", 1.0),
        ("Wall s", "wall", 1.0),
        ("Peak MiB", "peak", 1.0),
    ];
    table.print("With the Apps", &columns);
    table.print_ratio(
        "cpu",
        &format!("Creating them: {OURS}"),
        &format!("Creating them: {STOCK}"),
    );
}

/// Ten Apps, in an empty cluster and then among pods and ConfigMaps that are not theirs.
pub async fn in_a_crowd(size: Size) {
    let plane = ControlPlane::start().await.unwrap();
    apps::install(&plane).await;
    let mut table = Table::default();
    for crowd in [0, size.pods()] {
        let first = Cluster::on(&plane).await;
        let teams = each(0..size.namespaces, |_| first.sibling()).await;
        each(0..crowd, async |n| {
            let (name, fields, _) = Workload::new(n / 10).pod(n);
            let team = &teams[n % teams.len()];
            team.create::<Pod>(&name, fields).await;
            team.config_map(&name, json!({"settings": "x".repeat(2000)}))
                .await;
        })
        .await;
        for operator in (0..size.rounds).flat_map(|_| [OURS, STOCK]) {
            let home = first.sibling().await;
            let mut subject =
                Subject::start("operator", &json!({"kubeconfig": plane.kubeconfig()}));
            subject.ask(&format!("start {operator}")).await;
            each(0..APPS_IN_A_NAMESPACE, |n| create_app(&home, n)).await;
            let reading = when_reconciled(&mut subject, &home.api()).await;
            table.add(&format!("{operator}, beside {}", 2 * crowd), reading);
            drop(subject);
            for app in home.list::<App>().await {
                home.patch::<App>(&app.name_any(), json!({"metadata": {"finalizers": null}}))
                    .await;
            }
            empty::<App>(&home).await;
            empty::<Pod>(&home).await;
            empty::<ConfigMap>(&home).await;
            empty::<Service>(&home).await;
            empty::<Deployment>(&home).await;
        }
    }
    table.print(
        "Starting, and creating ten Apps",
        &[
            ("KiB received", "received", 1.0),
            ("CPU ms", "cpu", 1e3),
            ("Peak MiB", "peak", 1.0),
        ],
    );
}

async fn empty<K: Kind>(cluster: &Cluster<'_>) {
    cluster
        .api::<K>()
        .delete_collection(&Default::default(), &Default::default())
        .await
        .unwrap();
}

/// A reading for each of `WORKS` that the operator can do.
async fn measure(operator: &str, count: usize) -> Vec<Reading> {
    // Both operators watch the whole cluster, so each run needs an empty one.
    let plane = ControlPlane::start().await.unwrap();
    apps::install(&plane).await;
    let first = Cluster::on(&plane).await;
    let teams = each(0..count.div_ceil(APPS_IN_A_NAMESPACE), |_| first.sibling()).await;
    let all = Api::<App>::all(first.client.clone());
    let setup = json!({"kubeconfig": plane.kubeconfig()});
    let start = format!("start {operator}");

    let mut subject = Subject::start("operator", &setup);
    subject.ask(&start).await;
    subject.ask("rest").await;
    subject.ask("reset").await;
    let create_app = |n: usize| create_app(&teams[n / APPS_IN_A_NAMESPACE], n);
    each(0..count, create_app).await;
    let create = when_reconciled(&mut subject, &all).await;
    if operator == FLOOR {
        return vec![create];
    }
    drop(subject);

    let mut subject = Subject::start("operator", &setup);
    subject.ask(&start).await;
    let restart = subject.ask("rest").await;

    subject.ask("reset").await;
    let patch = json!({"spec": {"config": {"LOG_LEVEL": "debug"}}});
    teams[0].patch::<App>("app-0", patch).await;
    let is_edited = async || teams[0].data("app-0").await["LOG_LEVEL"] == "debug";
    eventually("the ConfigMap has the edit", is_edited).await;
    let edit = when_reconciled(&mut subject, &all).await;
    vec![create, restart, edit]
}

/// An App with a child of each kind.
async fn create_app(team: &Cluster<'_>, n: usize) {
    let spec = json!({
        "image": format!("registry.example.test/app-{n}:1.2.3"),
        "replicas": 2,
        "port": 8080,
        "config": {"LOG_LEVEL": "info", "DATABASE": format!("db-{n}")},
        "workers": 1,
    });
    let name = format!("app-{n}");
    team.create::<App>(&name, json!({"spec": spec})).await;
}

/// The subject's reading, once it rests and every App says that it is reconciled.
async fn when_reconciled(subject: &mut Subject, all: &Api<App>) -> Reading {
    // A retry that is backing off looks like rest too, for up to 30 s.
    for _ in 0..30 {
        let reading = subject.ask("rest").await;
        let apps = all.list(&Default::default()).await.unwrap();
        if apps.iter().all(is_reconciled) {
            return reading;
        }
    }
    panic!("the operator rests, and some Apps are not reconciled");
}

fn is_reconciled(app: &App) -> bool {
    let mut conditions = app.status.iter().flat_map(|status| &status.conditions);
    conditions.any(|it| it.status == "True" && it.observed_generation == app.metadata.generation)
}
