//! Children that come from a second kind, while the watch of that kind lags.

use kube::Client;
use kube_steady::testing::{ControlPlane, Disruption, Explorer, Steps};
use support::accounts;

const TEAM: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: team}}";
const SECRET: &str = "{apiVersion: v1, kind: Secret, metadata: {name: ann}}";

async fn explorer(operator: impl AsyncFn(Client, String) + 'static) -> Explorer<Steps<'static>> {
    let steps = Steps::new(ControlPlane::shared_with_nodes().await.unwrap(), operator)
        .apply(format!("{TEAM}\n---\n{SECRET}"));
    Explorer::new(steps.delete(SECRET).apply(SECRET)).disruptions([Disruption::Lag])
}

#[tokio::test]
async fn they_survive_with_no_confirm_and_no_declared_trigger() {
    assert!(
        explorer(accounts::steady)
            .await
            .run()
            .await
            .unwrap()
            .schedules()
            > 0
    );
}

#[tokio::test]
async fn the_twin_on_a_stock_controller_deletes_one_that_is_wanted() {
    let found = explorer(accounts::stock).await.run().await.unwrap_err();
    assert!(
        found.id().unwrap().starts_with("Lag at watch secrets"),
        "{found}"
    );
    assert!(
        found.problem().contains("deleted, then made again"),
        "{found}"
    );
}
