//! The story: restarts over a hundred namespaces, while a workload depends on a copy.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube_steady::{Reason::*, testing::Faults};

use super::*;
use support::{each, naive};

#[tokio::test]
async fn twenty_restarts_with_a_bad_source_list_write_nothing_where_the_naive_way_deletes() {
    let plane = hnc::plane().await;
    let (root, workload) = (
        Cluster::named(&plane, "root").await,
        plane.account([]).await.unwrap(),
    );
    let children = each(0..100, async |n| {
        hnc::child(&root, &format!("child-{n}")).await
    })
    .await;
    for n in 0..10 {
        root.create::<Role>(&format!("r{n}"), hnc::role("pods"))
            .await;
        root.create::<RoleBinding>(
            &format!("b{n}"),
            hnc::binding(
                &format!("r{n}"),
                if n == 0 {
                    workload.user()
                } else {
                    "others".into()
                }
                .as_str(),
            ),
        )
        .await;
    }
    let routes = Routes::from(&root, &children.iter().collect::<Vec<_>>());
    let sweep = async |client: &Client| {
        let roles = Propagator::new(
            Cache::<Role>::builder(client.clone()),
            "test",
            routes.clone(),
        );
        let bindings = Propagator::new(
            Cache::<RoleBinding>::builder(client.clone()),
            "test",
            routes.clone(),
        );
        Report::combine([roles.sweep().await, bindings.sweep().await])
    };
    assert_eq!(sweep(&root.client).await.unwrap().count(Created), 2000);
    let (before, pods) = (
        hnc::copies(&plane).await,
        Api::<Pod>::namespaced(workload.client().unwrap(), "child-0"),
    );
    let may_list = async || pods.list(&Default::default()).await.is_ok();
    eventually("the workload has its rights", may_list).await;

    let faults = Faults::new();
    let restarts = async {
        for restart in 0..20 {
            // `child-…` sorts before `root`, so copies come on the first page, and sources on the last.
            let is_the_sources = |it: &kube_steady::testing::Request| {
                it.verb() == "list" && it.param("continue").is_some()
            };
            let _fault = match restart % 3 {
                0 => faults.inject(Fault::Delay(Duration::from_millis(100)), is_the_sources),
                1 => faults.inject_once(Fault::Status(500), is_the_sources),
                _ => faults.inject(Fault::Forbidden, is_the_sources),
            };
            match sweep(&faults.client(root.client.clone())).await {
                Ok(report) => assert!(restart % 3 != 2 && report.count(Current) == 2000),
                Err(error) => assert!(
                    restart % 3 == 2 && error.kind() == ErrorKind::Forbidden,
                    "{error}"
                ),
            }
        }
    };
    let polls = async {
        loop {
            assert!(may_list().await, "the workload got a 403");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! { () = restarts => {}, never = polls => never }
    assert!(faults.writes().is_empty() && hnc::copies(&plane).await == before);
    assert!(
        !faults
            .requests()
            .iter()
            .any(|it| it.verb() == "get" && it.name().is_some()),
        "no read of a single copy either"
    );

    let _failing = faults.inject(Fault::Status(500), |it| it.namespace() == Some("root"));
    naive::propagate(
        &faults.client(root.client.clone()),
        "root",
        &["child-0".into()],
    )
    .await
    .unwrap();
    eventually("the workload gets a 403", async || !may_list().await).await;
}
