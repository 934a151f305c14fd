//! The example `app_operator`, as code to run in this process.

#[path = "../../../examples/app_operator/app.rs"]
pub mod app;
#[path = "../../../examples/app_operator/operator.rs"]
pub mod operator;
pub mod stock;

use kube::{Client, CustomResourceExt};
use kube_steady::{
    Operator,
    operator::OperatorBuilder,
    testing::{ControlPlane, Steps},
};

pub use self::app::App;

pub async fn install(plane: &ControlPlane) {
    let crd = serde_json::to_string(&App::crd()).unwrap();
    plane.apply(&crd).await.unwrap();
}

/// An App is made, shrinks, grows again and is deleted.
pub async fn steps<'a>(
    plane: &'a ControlPlane,
    operator: impl AsyncFn(Client, String) + 'a,
) -> Steps<'a> {
    steps_beside("", plane, operator).await
}

/// The same, with more YAML in the first step.
pub async fn steps_beside<'a>(
    others: &str,
    plane: &'a ControlPlane,
    operator: impl AsyncFn(Client, String) + 'a,
) -> Steps<'a> {
    install(plane).await;
    let head = "apiVersion: steady.example.com/v1\nkind: App\nmetadata: {name: web}";
    let large = format!("{head}\nspec: {{image: web, port: 80, config: {{mode: a}}, workers: 2}}");
    let small = format!("{head}\nspec: {{image: web, config: {{mode: b}}, workers: 1}}");
    let steps = Steps::new(plane, operator).apply(format!("{others}\n---\n{large}"));
    steps.apply(small).apply(&large).delete(large)
}

/// Runs the operator in one namespace, until it is dropped.
pub async fn run(client: Client, namespace: String) {
    run_as(Operator::builder(client, "app-operator").namespaces([namespace])).await;
}

/// The same, for a test that drops one operator and starts the next at once.
pub async fn run_without_lease(client: Client, namespace: String) {
    run_as(
        Operator::builder(client, "app-operator")
            .namespaces([namespace])
            .without_lease(),
    )
    .await;
}

async fn run_as(builder: OperatorBuilder) {
    let operator = builder.build();
    operator::add_to(&operator);
    operator.run_until(std::future::pending()).await.unwrap();
}
