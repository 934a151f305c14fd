//! How the cost of `Children` grows with its input, and with what else is in the namespace.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube_steady::testing::ControlPlane;
use serde_json::json;
use support::{Cluster, apps, each};

use crate::{
    fixture::Size,
    meter::{Reading, Table},
    subject::Subject,
};

const COLUMNS: [(&str, &str, f64); 4] = [
    ("Requests", "requests", 1.0),
    ("CPU ms", "cpu", 1e3),
    ("Wall ms", "wall", 1e3),
    ("Peak MiB", "peak", 1.0),
];

async fn ask(cluster: &Cluster<'_>, verb: &str, size: usize) -> Reading {
    let setup = json!({"kubeconfig": cluster.kubeconfig(), "namespace": cluster.ns});
    Subject::start("children", &setup)
        .ask(&format!("{verb} {size}"))
        .await
}

async fn plane() -> ControlPlane {
    let plane = ControlPlane::start().await.unwrap();
    apps::install(&plane).await;
    plane
}

pub async fn latency(size: Size) {
    let plane = plane().await;
    let cluster = Cluster::on(&plane).await;
    let mut table = Table::default();
    for _ in 0..3 * size.rounds {
        table.add("`Children`", ask(&cluster, "side-by-side", 20).await);
        table.add(
            "One apply after another",
            ask(&cluster, "one-by-one", 20).await,
        );
    }
    table.print("20 children, 5 ms away", &COLUMNS[..3]);
    table.print_ratio("wall", "One apply after another", "`Children`");
}

pub async fn growth(size: Size) {
    let mut table = Table::default();
    for (verb, what, large) in [
        ("replicas", "Creating {} replicas", size.pods() / 2),
        (
            "recreate",
            "Recreating {} replicas, one at a time",
            (size.pods() / 100).max(10),
        ),
        (
            "variables",
            "Finding a child with {} variables current",
            size.pods() / 10,
        ),
    ] {
        let plane = plane().await;
        for count in (0..size.rounds).flat_map(|_| [large / 10, large]) {
            let row = what.replace("{}", &count.to_string());
            eprintln!("growth: {row}");
            table.add(&row, ask(&Cluster::on(&plane).await, verb, count).await);
        }
    }
    table.print("Ten times the work", &COLUMNS);
}

pub async fn neighbours(size: Size) {
    let plane = plane().await;
    let [mut lost, mut pruning] = <[Table; 2]>::default();
    for others in [size.pods() / 250, size.pods() * 2 / 5] {
        let [maps, secrets, pods] = [
            Cluster::on(&plane).await,
            Cluster::on(&plane).await,
            Cluster::on(&plane).await,
        ];
        each(0..others, async |n| {
            let name = format!("other-{n}");
            maps.create::<ConfigMap>(&name, json!({"data": {"key": "x".repeat(20_000)}}))
                .await;
            secrets.create::<Secret>(&name, json!({})).await;
            let (name, fields, _) = crate::workload::Workload::new(n / 10).pod(n);
            pods.create::<k8s_openapi::api::core::v1::Pod>(&name, fields)
                .await;
        })
        .await;
        for _ in 0..size.rounds {
            lost.add(
                &format!("Beside {others} ConfigMaps"),
                ask(&maps, "lost-create", 0).await,
            );
            pruning.add(
                &format!("After {others} `get`s"),
                ask(&secrets, "prune-after-gets", others).await,
            );
            pruning.add(
                &format!("After a `list` of {others}"),
                ask(&secrets, "prune-after-list", others).await,
            );
            pruning.add(
                &format!("Beside {others} pods"),
                ask(&pods, "prune-after-gets", 0).await,
            );
        }
    }
    lost.print("A 500 for the create of a replica", &COLUMNS);
    pruning.print("Pruning a ConfigMap", &COLUMNS);
}
