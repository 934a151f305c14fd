//! A Job that runs once for one parent and one input.

use k8s_openapi::api::batch::v1::Job;

use super::*;

fn migration(input: &str, image: &str) -> ChildSet {
    let job = job(
        "migrate",
        image,
        json!({"ttlSecondsAfterFinished": 0, "backoffLimit": 0}),
    );
    one(Child::from(job).run_once(input))
        .then()
        .with(map("after", json!({"input": input})))
}

async fn started(cluster: Cluster<'static>) -> Family {
    Family::with(cluster, |it| it.kind::<Job>().kind::<ConfigMap>()).await
}

/// Runs passes on the newest parent until the Job has gone, and counts its creates.
async fn run(family: &mut Family, input: &str, image: &str) -> (usize, Report) {
    let mut created = 0;
    let end = tokio::time::Instant::now() + LONG;
    loop {
        assert!(tokio::time::Instant::now() < end, "the Job never goes");
        family.parent = family.cluster.get("p").await.unwrap();
        let report = family.pass(migration(input, image)).await.unwrap();
        created += family
            .lines(&report)
            .iter()
            .filter(|it| *it == "created Job migrate")
            .count();
        if family.cluster.get::<Job>("migrate").await.is_none() {
            return (created, family.pass(migration(input, image)).await.unwrap());
        }
    }
}

#[tokio::test]
async fn a_job_that_its_ttl_removes_runs_once_for_each_input() {
    let mut family = started(Cluster::with_nodes().await).await;
    let stale = family.parent.clone();
    assert_eq!(run(&mut family, "1", "kube-steady.test/succeed").await.0, 1);
    assert_eq!(family.cluster.data("after").await["input"], "1");

    let mut restarted = started(Cluster {
        client: family.cluster.plane.client().unwrap(),
        ..family.cluster.clone()
    })
    .await;
    restarted
        .assert_converged(migration("1", "kube-steady.test/succeed"))
        .await;
    restarted.parent = stale;
    assert_eq!(
        restarted
            .outcome(migration("1", "kube-steady.test/succeed"))
            .await,
        NOTHING
    );

    let (created, report) = run(&mut restarted, "2", "kube-steady.test/fail").await;
    assert_eq!(
        (created, restarted.lines(&report)),
        (
            1,
            vec![
                "child_failed Job migrate".into(),
                "waiting ConfigMap after".into()
            ]
        )
    );
}

#[tokio::test]
async fn a_new_input_waits_for_the_last_run_to_finish() {
    let family = started(Cluster::with_nodes().await).await;
    let desired =
        |input: &str| one(Child::from(job("j", "kube-steady.test/run", json!({}))).run_once(input));
    family.pass(desired("1")).await.unwrap();
    assert_eq!(family.outcome(desired("2")).await, ["waiting Job j"]);
    eventually("it has a pod", async || {
        !family.names::<Pod>().await.is_empty()
    })
    .await;
    let pod = family.names::<Pod>().await.remove(0);
    family
        .cluster
        .plane
        .set_pod_behavior(
            &family.cluster.ns,
            &pod,
            kube_steady::testing::PodBehavior::Succeed,
        )
        .await
        .unwrap();
    family
        .until(
            "it is replaced",
            || desired("2"),
            async |it| family.lines(it) == ["removed Job j", "created Job j"],
        )
        .await;
}

#[tokio::test]
async fn a_run_that_waits_for_an_earlier_one_holds_back_no_pruning() {
    let family = started(Cluster::shared().await).await;
    let run = |input: &str| Child::from(job("migrate", input, json!({}))).run_once(input);
    family.pass(maps(&["a"]).with(run("v1"))).await.unwrap();
    assert_eq!(
        family.outcome(one(run("v2"))).await,
        ["waiting Job migrate", "removed ConfigMap a"]
    );
}
