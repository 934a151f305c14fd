use std::fs;

use kube::{Client, CustomResourceExt};
use kube_steady::testing::{ControlPlane, Explorer, Sandbox, Steps};

use crate::{Tenant, operator};

fn tenant(pods: &str) -> String {
    let head = "apiVersion: example.com/v1\nkind: Tenant\nmetadata: {name: $NAMESPACE}";
    format!("{head}\nspec: {{pods: {pods}}}")
}

#[tokio::test]
async fn no_fault_changes_the_outcome_or_leaks_a_directory() -> anyhow::Result<()> {
    let plane = ControlPlane::start().await?;
    plane.apply(&serde_json::to_string(&Tenant::crd())?).await?;
    let root = Sandbox::new()?;

    let process = async |client: Client, _: String| {
        let operator = operator(client, root.path());
        operator.run_until(std::future::pending()).await.unwrap();
    };
    let steps = Steps::new(&plane, process)
        .apply(tenant("{dev: 1, live: 5}"))
        .apply(tenant("{live: 9}"))
        .delete(tenant("{}"));
    // A cluster-scoped operator's runs take turns, so every schedule would take six minutes.
    println!("{}", Explorer::new(steps).sample(12, 1).run().await?);

    assert_eq!(fs::read_dir(root.path())?.count(), 0);
    Ok(())
}
