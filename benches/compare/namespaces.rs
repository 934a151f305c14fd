//! What many namespaces cost: a cache at rest, and the start of an operator.

use kube_steady::{Access, testing::ControlPlane};
use serde_json::json;
use support::{Cluster, apps, each};

use crate::{fixture::Size, meter::Table, subject::Subject};

pub async fn compare(size: Size) {
    let plane = ControlPlane::shared().await.unwrap();
    let nobody = plane.account([]).await.unwrap();
    let cases = [
        (size.pods() / 10, "allowed", plane.kubeconfig()),
        (size.pods() / 50, "forbidden", nobody.kubeconfig()),
    ];
    let mut table = Table::default();
    for (count, state, kubeconfig) in cases {
        let setup = json!({"kubeconfig": kubeconfig, "namespaces": count, "state": state});
        let mut subject = Subject::start("namespaces", &setup);
        let order = format!("rest {}", size.rest_seconds);
        // The first period has the start in it.
        subject.ask(&order).await;
        for _ in 0..size.rounds {
            table.add(&format!("{count} {state}"), subject.ask(&order).await);
        }
    }
    let per_second = 1.0 / size.rest_seconds;
    table.print(
        "Namespaces of a cache at rest",
        &[
            ("CPU, % of a core", "cpu", 100.0 * per_second),
            ("Requests a second", "requests", per_second),
            ("Peak MiB", "peak", 1.0),
        ],
    );
}

/// An operator with a Role in each of many namespaces.
pub async fn wide(size: Size) {
    let plane = ControlPlane::start().await.unwrap();
    apps::install(&plane).await;
    let count = size.pods() / 50;
    let namespaces = each(0..count, async |n| {
        Cluster::named(&plane, &format!("wide-{n}")).await.ns
    })
    .await;
    let account = plane
        .account(
            namespaces
                .iter()
                .map(|it| Access::new("*", "*", ["*"]).within(it)),
        )
        .await
        .unwrap();
    let mut table = Table::default();
    for _ in 0..size.rounds {
        let mut subject = Subject::start("wide", &json!({"kubeconfig": account.kubeconfig()}));
        table.add(
            &format!("{count} namespaces"),
            subject.ask(&format!("start {count}")).await,
        );
    }
    let columns = [
        ("Lists", "lists", 1.0),
        ("Reviews", "reviews", 1.0),
        ("Open files", "sockets", 1.0),
        ("CPU s", "cpu", 1.0),
        ("Wall s", "wall", 1.0),
        ("Peak MiB", "peak", 1.0),
        ("`/metrics`, ms", "scrape", 1e3),
    ];
    table.print("Starting with six kinds", &columns);
}
