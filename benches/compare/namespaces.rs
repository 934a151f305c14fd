//! What a cache costs at rest, with many namespaces that are allowed or forbidden.

use kube_steady::testing::ControlPlane;
use serde_json::json;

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
