//! The example `app_operator`, and the same operator as it is usually written.

use kube::Client;
use kube_steady::testing::{ControlPlane, Explorer, Steps};
use support::{
    LONG,
    apps::{
        self,
        stock::{self, Count},
    },
};

fn app(spec: &str) -> String {
    let head = "apiVersion: steady.example.com/v1\nkind: App\nmetadata: {name: web}";
    format!("{head}\nspec: {spec}")
}

async fn explorer(operator: impl AsyncFn(Client, String) + 'static) -> Explorer<Steps<'static>> {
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
    assert_eq!(explored.unwrap().schedules(), 24);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes minutes"]
async fn it_passes_every_schedule() {
    let explored = explorer(apps::run).await.keep_going().run().await;
    eprintln!("{}", explored.unwrap());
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
        let found = explorer(naive).await.replay(id).run().await.unwrap_err();
        assert!(found.problem().starts_with(headline), "{found}");
        assert!(found.problem().contains(object), "{found}");
    }
}
