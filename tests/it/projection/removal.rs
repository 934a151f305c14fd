//! The way from "not desired" to "removed", and the races on it.

use kube::runtime::controller::Action;
use kube_steady::{
    gate::Readiness,
    testing::{MemoryGate, Request},
};

use super::*;
use support::{cluster::all_but_one, naive, soon};

/// Runs `work`, with `rival` just before the first request that matches.
async fn racing<T>(
    faults: &Faults,
    at: fn(&Request) -> bool,
    rival: impl Future<Output = ()>,
    work: impl Future<Output = T>,
) -> T {
    let pause = faults.inject_once(Fault::Pause, at);
    let interfere = async move {
        pause.reached().await;
        rival.await;
    };
    soon(async { tokio::join!(work, interfere).0 }).await
}

#[tokio::test]
async fn a_converged_pass_is_one_read_even_while_a_key_is_held() {
    let cluster = Cluster::shared().await;
    start_user(&cluster).await;
    let (faults, client) = cluster.faulty();
    let projector = eager(&client, &cluster).await;
    assert_eq!(
        subjects(
            &projector
                .reconcile(wanted(&cluster, &["a", "old"]))
                .await
                .unwrap(),
            Reason::Created
        ),
        ["a", "old"]
    );
    faults.clear();
    let report = projector.reconcile(wanted(&cluster, &["a"])).await.unwrap();
    assert_eq!(
        (report.count(Reason::Current), report.count(Reason::InUse)),
        (1, 1)
    );
    assert_eq!(
        (report.requeue_after(), report.action()),
        (None, Action::requeue(Duration::from_secs(60)))
    );
    let sent: Vec<String> = faults
        .requests()
        .iter()
        .filter(|it| it.verb() != "watch")
        .map(|it| it.to_string())
        .collect();
    assert_eq!(sent, [format!("get configmaps {NAME} in {}", cluster.ns)]);
}

#[tokio::test]
async fn the_mark_survives_a_restart_and_wanting_the_key_again_clears_it() {
    let (cluster, _, projector, _blind) = arrange().await;
    let (hour, without) = (Duration::from_secs(3600), || wanted(&cluster, &["a"]));
    let projector = projector.grace(hour);
    let report = projector.reconcile(without()).await.unwrap();
    assert_eq!(
        (subjects(&report, Reason::Marked), report.requeue_after()),
        (vec!["old"], Some(hour))
    );
    drop(
        projector
            .reconcile(wanted(&cluster, &["a", "old"]))
            .await
            .unwrap(),
    );
    assert_eq!(
        projector
            .reconcile(without())
            .await
            .unwrap()
            .count(Reason::Marked),
        1
    );

    let restarted = eager(&cluster.client, &cluster).await.grace(hour);
    let report = restarted.reconcile(without()).await.unwrap();
    assert!(
        report.count(Reason::Grace) == 1
            && report.changed() == 0
            && report.requeue_after() < Some(hour)
    );
    let restarted = restarted.grace(Duration::from_millis(200));
    eventually("its grace period ends", async || {
        restarted
            .reconcile(without())
            .await
            .unwrap()
            .count(Reason::Removed)
            == 1
    })
    .await;
    assert_eq!(keys(&cluster).await, ["a"]);
}

#[tokio::test]
async fn a_pod_that_starts_between_the_mark_and_the_removal_keeps_the_key() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let projector = projector.grace(Duration::from_millis(1));
    assert_eq!(
        projector
            .reconcile(wanted(&cluster, &["a"]))
            .await
            .unwrap()
            .count(Reason::Marked),
        1
    );
    start_user(&cluster).await;
    let report = projector.reconcile(wanted(&cluster, &["a"])).await.unwrap();
    assert_eq!(
        (
            detail(&report, "old"),
            report.changed(),
            keys(&cluster).await.len()
        ),
        ("held by Pod/user", 0, 2)
    );

    let lists: Vec<String> = faults
        .requests()
        .iter()
        .filter(|it| it.verb() == "list")
        .map(|it| it.resource().into())
        .collect();
    assert_eq!(
        lists[5..],
        ["replicasets", "jobs", "pods"],
        "templates first, pods last"
    );
}

#[tokio::test]
async fn a_pod_that_slips_in_before_the_write_gets_the_value_back_which_the_naive_way_loses() {
    let is_the_write = |it: &Request| it.is("update", "configmaps");
    for reply_is_lost in [false, true] {
        let (cluster, faults, projector, _blind) = arrange().await;
        let outer = Faults::new();
        let projector = if reply_is_lost {
            eager(
                &outer.client(faults.client(cluster.client.clone())),
                &cluster,
            )
            .await
        } else {
            projector
        };
        let _lost = outer.inject_once(Fault::LoseReply, is_the_write);
        let result = racing(
            &faults,
            is_the_write,
            start_user(&cluster),
            projector.reconcile(wanted(&cluster, &["a"])),
        )
        .await;
        assert_eq!(result.is_err(), reply_is_lost);
        let report = result.unwrap_or_else(|error| error.report().unwrap().clone());
        assert_eq!(
            (
                subjects(&report, Reason::Restored),
                keys(&cluster).await.len()
            ),
            (vec!["old"], 2)
        );
    }

    let (cluster, faults, ..) = arrange().await;
    let (client, desired) = (
        faults.client(cluster.client.clone()),
        wanted(&cluster, &["a"]),
    );
    racing(
        &faults,
        is_the_write,
        start_user(&cluster),
        naive::project(&client, &desired),
    )
    .await
    .unwrap();
    assert_eq!(keys(&cluster).await, ["a"]);
}

#[tokio::test]
async fn a_last_look_that_fails_puts_the_value_back_even_at_the_second_try() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let nth = |n: usize, verb: &'static str, resource: &'static str| {
        let mut seen = 0;
        faults.inject(Fault::Status(500), move |it| {
            it.is(verb, resource) && (seen += 1, seen == n).1
        })
    };
    let _faults = (nth(2, "list", "pods"), nth(2, "update", "configmaps"));
    let error = projector
        .reconcile(wanted(&cluster, &["a"]))
        .await
        .unwrap_err();
    assert_eq!(
        (
            error.kind(),
            subjects(error.report().unwrap(), Reason::Restored)
        ),
        (ErrorKind::Unavailable, vec!["old"])
    );
    assert_eq!(keys(&cluster).await, ["a", "old"]);
}

#[tokio::test]
async fn the_value_outlasts_a_short_outage_just_after_its_removal() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let mut removed = None::<std::time::Instant>;
    let _outage = faults.inject(Fault::Status(500), move |it| {
        let down = removed.is_some_and(|at| at.elapsed() < Duration::from_secs(1));
        removed = removed.or(it.is_write().then(std::time::Instant::now));
        down
    });
    drop(
        projector
            .reconcile(wanted(&cluster, &["a"]))
            .await
            .unwrap_err(),
    );
    assert_eq!(keys(&cluster).await, ["a", "old"]);
}

#[tokio::test]
async fn a_removal_does_not_overwrite_a_change_made_during_the_check() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let rival = async {
        drop(
            cluster
                .patch::<ConfigMap>(NAME, json!({"data": {"theirs": "value of theirs"}}))
                .await,
        )
    };
    let report = racing(
        &faults,
        |it| it.is("list", "pods"),
        rival,
        projector.reconcile(wanted(&cluster, &["a"])),
    )
    .await
    .unwrap();
    assert_eq!(
        (
            subjects(&report, Reason::Deferred),
            keys(&cluster).await.len()
        ),
        (vec!["old"], 3)
    );

    let rival = async {
        drop(
            cluster
                .patch::<ConfigMap>(NAME, json!({"metadata": {"labels": {"x": "y"}}}))
                .await,
        )
    };
    drop(
        racing(
            &faults,
            Request::is_write,
            rival,
            projector.reconcile(wanted(&cluster, &["a", "b"])),
        )
        .await
        .unwrap(),
    );
    assert_eq!(
        keys(&cluster).await,
        ["a", "b", "theirs"],
        "an add is tried again"
    );
}

#[tokio::test]
async fn if_usage_cannot_be_read_adds_are_made_and_nothing_is_removed() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let _down = faults.inject(Fault::Status(500), |it| it.is("list", "cronjobs"));
    let error = projector
        .reconcile(wanted(&cluster, &["a", "b"]))
        .await
        .unwrap_err();
    assert_eq!(
        (
            error.kind(),
            subjects(error.report().unwrap(), Reason::Created)
        ),
        (ErrorKind::Unavailable, vec!["b"])
    );

    let elsewhere = Workloads::builder(cluster.client.clone())
        .namespaces(["elsewhere"])
        .start();
    let projector =
        Projector::new(cluster.client.clone(), "test", elsewhere.clone()).grace(Duration::ZERO);
    assert_eq!(
        projector
            .reconcile(wanted(&cluster, &["c"]))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::OutOfScope
    );
    assert_eq!(keys(&cluster).await, ["a", "b", "c", "old"]);
    elsewhere.set_namespaces([&cluster.ns]).unwrap();
    assert_eq!(
        projector
            .reconcile(wanted(&cluster, &["c"]))
            .await
            .unwrap()
            .count(Reason::Removed),
        3
    );
}

#[tokio::test]
async fn required_access_is_exact() {
    let cluster = Cluster::shared().await;
    let access = eager::<ConfigMap>(&cluster.client, &cluster)
        .await
        .required_access();
    let life_cycle = async |rights, name: &str| {
        let client = cluster
            .plane
            .account(rights)
            .await
            .unwrap()
            .client()
            .unwrap();
        let usage = Workloads::builder(client.clone())
            .namespaces([&cluster.ns])
            .start();
        let projector = Projector::new(client, "test", usage).grace(Duration::ZERO);
        let map = |data| cluster.object::<ConfigMap>(name, json!({"data": data}));
        Report::combine([
            projector.reconcile(map(json!({"a": ""}))).await,
            projector.reconcile(map(json!({}))).await,
        ])
    };
    assert_eq!(
        life_cycle(access.clone(), "all")
            .await
            .unwrap()
            .count(Reason::Removed),
        1
    );
    for (n, (left_out, rest)) in all_but_one(&access).into_iter().enumerate() {
        let error = life_cycle(rest, &format!("m{n}")).await.unwrap_err();
        assert!(
            error
                .missing_access()
                .iter()
                .flat_map(|it| it.each_verb())
                .any(|it| it == left_out),
            "without {left_out}: {error}"
        );
        assert_eq!(error.report().unwrap().count(Reason::Removed), 0);
        assert!(
            left_out.resource() == "configmaps" || cluster.data(&format!("m{n}")).await.len() == 1,
            "the add is made all the same"
        );
    }
}

#[tokio::test]
async fn a_dry_run_or_a_gate_that_closes_writes_nothing() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let (gate, desired) = (MemoryGate::default(), || wanted(&cluster, &["a", "b"]));
    let projector = projector.gate(gate.clone()).dry_run(true);
    let report = projector.reconcile(desired()).await.unwrap();
    assert_eq!(
        (
            subjects(&report, Reason::Created),
            subjects(&report, Reason::Removed)
        ),
        (vec!["b"], vec!["old"])
    );

    let (projector, lose) = (projector.dry_run(false), async {
        gate.set_readiness(Readiness::standby())
    });
    let error = racing(
        &faults,
        |it| it.is("get", "configmaps"),
        lose,
        projector.reconcile(desired()),
    )
    .await
    .unwrap_err();
    assert!(error.kind() == ErrorKind::NotLeader && faults.writes().is_empty());
}

#[tokio::test]
async fn the_server_is_told_to_give_up_a_write_when_we_do() {
    let (cluster, faults, projector, _blind) = arrange().await;
    let projector = projector.timeout(Duration::from_secs(14));
    drop(
        projector
            .reconcile(wanted(&cluster, &["a", "old", "new"]))
            .await
            .unwrap(),
    );
    assert_eq!(faults.writes()[0].param("timeout").unwrap(), "14000ms");
}
