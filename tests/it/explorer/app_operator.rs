//! The example `app_operator` under the explorer, and a naive version of it.

use kube_steady::testing::{ControlPlane, Explorer, Steps};
use support::{
    LONG,
    apps::{
        self,
        stock::{self, Count},
    },
    cluster::plane_for_steps,
};

/// The directory outlives its last App. Two faults together can hold the operator up for the App's
/// whole life, and such a run would end with no directory unless one was there from the start.
const DIRECTORY: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: app-directory}}";

async fn explorer(others: &str) -> Explorer<Steps<'static>> {
    let plane = ControlPlane::shared_with_nodes().await.unwrap();
    Explorer::new(apps::steps_beside(others, plane, apps::run).await).patience(LONG)
}

#[tokio::test(flavor = "multi_thread")]
async fn it_passes_a_sample_that_spends_nothing_on_its_lease_or_access_reviews() {
    let explorer = explorer(DIRECTORY).await.sample(24, 1).progress(|line| {
        assert!(
            !line.contains("leases") && !line.contains("reviews"),
            "{line}"
        );
    });
    // A fault that is never reached does not count.
    assert!(explorer.run().await.unwrap().schedules() >= 12);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes minutes"]
async fn it_passes_every_schedule() {
    eprintln!("{}", explorer("").await.keep_going().run().await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_naive_version_deletes_a_wanted_service_and_makes_too_many_pods() {
    let naive = async |client, namespace| stock::run(client, Some(namespace), Count::Cached).await;
    for (id, headline, object) in [
        (
            "Lag at watch apps in steps 2 to 3",
            "deleted, then made again",
            "services web",
        ),
        (
            "Lag at watch pods in steps 1 to 2",
            "more creates or deletes",
            "pods web-worker-*",
        ),
    ] {
        let steps = apps::steps(plane_for_steps().await, naive).await;
        let found = Explorer::new(steps)
            .patience(LONG)
            .replay(id)
            .run()
            .await
            .unwrap_err();
        assert!(found.problem().contains(headline), "{found}");
        assert!(found.problem().contains(object), "{found}");
    }
}
