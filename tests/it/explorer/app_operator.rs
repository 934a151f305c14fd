//! The example `app_operator` under the explorer.

use kube::Client;
use kube_steady::testing::{ControlPlane, Explorer, Steps};
use support::{LONG, apps};

fn app(spec: &str) -> String {
    let head = "apiVersion: steady.example.com/v1\nkind: App\nmetadata: {name: web}";
    format!("{head}\nspec: {spec}")
}

pub async fn explorer(
    operator: impl AsyncFn(Client, String) + 'static,
) -> Explorer<Steps<'static>> {
    let plane = ControlPlane::shared().await.unwrap();
    apps::install(plane).await;
    let large = app("{image: web, port: 80, config: {mode: a}, workers: 2}");
    let small = app("{image: web, config: {mode: b}, workers: 1}");
    let steps = Steps::new(plane, operator).apply(&large).apply(small);
    Explorer::new(steps.apply(&large).delete(large)).patience(LONG)
}

#[tokio::test(flavor = "multi_thread")]
async fn it_passes_a_sample_of_faults_and_of_their_pairs() {
    let explored = explorer(apps::run).await.sample(24, 1).run().await;
    // A fault that is never reached does not count.
    assert!(explored.unwrap().schedules() >= 12);
}
