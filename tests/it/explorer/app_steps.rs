//! The steps of `app_operator`'s test, against a naive version and under every schedule.

use support::apps::{
    self,
    stock::{self, Count},
};

use super::app_operator::explorer;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes minutes"]
async fn app_operator_passes_every_schedule() {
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
        assert!(found.problem().contains(headline), "{found}");
        assert!(found.problem().contains(object), "{found}");
    }
}
