use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::Client;
use kube_steady::{
    ErrorKind, ReadinessGate,
    gate::{State, guarded},
    leadership::{Leadership, LeadershipBuilder},
    testing::{ControlPlane, Fault},
};
use support::{Cluster, LONG, cluster::all_but_one, eventually};

use crate::cache::{failure, reaches};

const NAME: &str = "kube-controller-manager";

/// Its term outlasts any pause of a busy server.
fn candidate(client: &Client, cluster: &Cluster<'_>) -> LeadershipBuilder {
    Leadership::builder(client.clone(), &cluster.ns, NAME)
        .lease_duration(Duration::from_millis(11_500))
        .renew_deadline(Duration::from_secs(10))
        .retry_period(Duration::from_millis(200))
}

/// For a test that waits until a term runs out, and that holds if one runs out early.
fn short_lived(client: &Client, cluster: &Cluster<'_>) -> LeadershipBuilder {
    candidate(client, cluster)
        .lease_duration(Duration::from_millis(3500))
        .renew_deadline(Duration::from_secs(3))
}

async fn leader(builder: LeadershipBuilder) -> Leadership {
    let leadership = builder.start();
    leadership.ready(LONG).await.unwrap();
    leadership
}

async fn record(cluster: &Cluster<'_>) -> LeaseSpec {
    cluster
        .get::<Lease>(NAME)
        .await
        .and_then(|it| it.spec)
        .unwrap_or_default()
}

/// Waits until `next` leads, and checks all the while that the two never do at once.
async fn takes_over(next: &Leadership, from: &Leadership) {
    eventually("the standby leads", async || {
        let leads = next.readiness().state().is_open();
        assert!(
            !(leads && from.readiness().state().is_open()),
            "two leaders"
        );
        leads
    })
    .await;
}

#[tokio::test]
async fn one_leads_renews_and_hands_over_on_release() {
    let cluster = Cluster::shared().await;
    let first = leader(Leadership::builder(
        cluster.client.clone(),
        &cluster.ns,
        NAME,
    ))
    .await;
    let second = candidate(&cluster.client, &cluster).start();
    reaches(&second, State::Standby).await;
    assert_eq!(
        guarded(&second, async {}).await.unwrap_err().kind(),
        ErrorKind::NotLeader
    );
    let acquired = record(&cluster).await;
    assert_eq!(
        (
            acquired.holder_identity.as_deref(),
            acquired.lease_duration_seconds,
            acquired.lease_transitions
        ),
        (Some(first.identity()), Some(15), Some(0))
    );
    eventually("it renews", async || {
        record(&cluster).await.renew_time > acquired.renew_time
    })
    .await;
    assert_eq!(record(&cluster).await.acquire_time, acquired.acquire_time);

    let bystander = candidate(&cluster.client, &cluster).start();
    reaches(&bystander, State::Standby).await;
    bystander.release().await.unwrap();
    assert_eq!(
        record(&cluster).await.holder_identity.as_deref(),
        Some(first.identity())
    );

    first.release().await.unwrap();
    assert!(
        first.readiness().state() == State::Standby
            && record(&cluster).await.holder_identity.as_deref() != Some(first.identity())
    );
    first.release().await.unwrap();
    takes_over(&second, &first).await;
    let taken = record(&cluster).await;
    assert_eq!(
        (taken.lease_duration_seconds, taken.lease_transitions),
        (Some(12), Some(1))
    );
}

#[tokio::test]
async fn a_leader_that_cannot_renew_stops_before_another_starts() {
    for fault in [Fault::Hang, Fault::Status(500)] {
        let cluster = Cluster::shared().await;
        let (faults, client) = cluster.faulty();
        let first = leader(short_lived(&client, &cluster)).await;
        let second = short_lived(&cluster.client, &cluster).start();
        let cut_off = faults.inject(fault, |_| true);
        assert_eq!(
            guarded(&first, std::future::pending::<()>())
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::NotLeader
        );
        takes_over(&second, &first).await;

        drop(cut_off);
        second.release().await.unwrap();
        takes_over(&first, &second).await;
    }
}

#[tokio::test]
async fn leadership_ends_by_the_clock_even_if_its_task_never_runs() {
    let cluster = Cluster::shared().await;
    let leadership = leader(short_lived(&cluster.client, &cluster)).await;
    let until = leadership.readiness().valid_until().unwrap();
    // This blocks the runtime's only thread, as a pause of the process would.
    std::thread::sleep(until.saturating_duration_since(std::time::Instant::now()));
    assert_eq!(leadership.readiness().state(), State::Standby);
    leadership.ready(LONG).await.unwrap();
}

#[tokio::test]
async fn a_deleted_lease_or_a_lost_reply_makes_no_second_leader() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let _lost = faults.inject_once(Fault::LoseReply, |it| it.is("create", "leases"));
    let first = leader(candidate(&client, &cluster)).await;
    let second = candidate(&cluster.client, &cluster).start();
    reaches(&second, State::Standby).await;
    let _cut_off = faults.inject(Fault::Hang, |_| true);
    cluster.delete::<Lease>(NAME).await;
    takes_over(&second, &first).await;
}

#[tokio::test]
async fn missing_rights_are_fatal_at_once_even_for_a_standby_and_heal() {
    let cluster = Cluster::shared().await;
    let rights = |cluster: &Cluster<'_>| {
        candidate(&kube_steady::offline_client(), cluster)
            .start()
            .required_access()
    };
    for n in 0..3 {
        let cluster = cluster.sibling().await;
        let (left_out, rest) = all_but_one(&rights(&cluster)).swap_remove(n);
        let _holder = match left_out.name() {
            Some(_) => Some(leader(candidate(&cluster.client, &cluster)).await),
            None => None,
        };
        let leadership = candidate(
            &cluster.plane.account(rest).await.unwrap().client().unwrap(),
            &cluster,
        )
        .start();
        let error = leadership.ready(LONG).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.missing_access()),
            (ErrorKind::Forbidden, &*rights(&cluster)),
            "without {left_out}"
        );
    }
    let account = cluster.plane.account(rights(&cluster)).await.unwrap();
    let leadership = leader(candidate(&account.client().unwrap(), &cluster)).await;
    account.revoke().await.unwrap();
    assert_eq!(failure(&leadership).await.kind(), ErrorKind::Forbidden);
    account.grant(rights(&cluster)).await.unwrap();
    reaches(&leadership, State::Ready).await;
}

#[tokio::test]
async fn a_standby_that_starts_while_the_server_is_down_still_checks_its_rights() {
    let cluster = Cluster::shared().await;
    let _holder = leader(candidate(&cluster.client, &cluster)).await;
    let (account, faults) = (
        cluster.account::<Lease>(&["get", "create"]).await,
        kube_steady::testing::Faults::new(),
    );
    let down = faults.inject(Fault::Status(500), |_| true);
    let standby = candidate(&faults.client(account.client().unwrap()), &cluster).start();
    reaches(&standby, State::Standby).await;
    drop(down);
    assert_eq!(failure(&standby).await.kind(), ErrorKind::Forbidden);
}

#[tokio::test]
async fn a_refusal_is_doubted_for_longer_than_one_request_may_take() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let _starting = faults.inject(Fault::Forbidden, |_| true);
    let began = Instant::now();
    let leadership = short_lived(&client, &cluster).start();
    assert_eq!(failure(&leadership).await.kind(), ErrorKind::Forbidden);
    assert!(began.elapsed() >= Duration::from_secs(6));
}

#[tokio::test]
async fn bad_input_is_invalid() {
    let builder = |namespace: &str, name: &str| {
        Leadership::builder(kube_steady::offline_client(), namespace, name)
    };
    let seconds = Duration::from_secs;
    for builder in [
        builder("", "a"),
        builder("a", "a/b"),
        builder("a", "a").identity(""),
        builder("a", "a").lease_duration(seconds(10)),
        builder("a", "a").lease_duration(Duration::MAX),
        builder("a", "a").retry_period(seconds(9)),
        builder("a", "a").retry_period(Duration::ZERO),
    ] {
        assert_eq!(
            builder.start().ready(LONG).await.unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
}

#[tokio::test]
async fn shares_a_lease_with_client_go() {
    let plane = ControlPlane::shared().await.unwrap();
    let cluster = Cluster::on(plane).await;
    let ours = leader(candidate(&cluster.client, &cluster)).await;
    let namespace = format!("--leader-elect-resource-namespace={}", cluster.ns);
    let timing = [
        "--leader-elect-lease-duration=12s",
        "--leader-elect-renew-deadline=10s",
        "--leader-elect-retry-period=200ms",
    ];
    let go = plane
        .controller_manager(
            &[
                &[
                    "--leader-elect=true",
                    "--controllers=ttl-controller",
                    "-v=4",
                    &namespace,
                ],
                &timing[..],
            ]
            .concat(),
        )
        .unwrap();
    eventually("Go has seen that we hold it", async || {
        go.check()
            .map(|()| go.log().contains(ours.identity()))
            .unwrap()
    })
    .await;
    assert_eq!(
        record(&cluster).await.holder_identity.as_deref(),
        Some(ours.identity())
    );

    ours.release().await.unwrap();
    eventually("Go leads", async || {
        record(&cluster)
            .await
            .holder_identity
            .is_some_and(|it| !it.is_empty())
    })
    .await;
    let next = candidate(&cluster.client, &cluster).start();
    reaches(&next, State::Standby).await;
    drop(go);
    next.ready(LONG).await.unwrap();
    assert_eq!(record(&cluster).await.lease_transitions, Some(2));
}

#[tokio::test]
async fn a_passing_401_does_not_end_the_term() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let leadership = leader(candidate(&client, &cluster)).await;
    let outage = faults.inject(Fault::Status(401), |it| it.resource() == "leases");
    eventually("a renewal has failed", async || {
        leadership.readiness().cause().is_some()
    })
    .await;
    assert_eq!(leadership.readiness().state(), State::Degraded);
    assert_eq!(
        failure(&leadership).await.kind(),
        ErrorKind::Unauthenticated
    );
    drop(outage);
    reaches(&leadership, State::Ready).await;
}

#[tokio::test]
async fn guarded_work_lasts_while_the_term_does() {
    let cluster = Cluster::shared().await;
    let leadership = leader(candidate(&cluster.client, &cluster)).await;
    let first_deadline = leadership.readiness().valid_until().unwrap();
    let outlasting = tokio::time::sleep_until((first_deadline + Duration::from_secs(1)).into());
    guarded(&leadership, outlasting).await.unwrap();

    let releasing = async {
        leadership.release().await.unwrap();
        std::future::pending::<()>().await;
    };
    let ended = support::soon(guarded(&leadership, releasing)).await;
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::NotLeader);
}

#[tokio::test]
async fn the_manifest_for_the_lease_can_be_copied_from_the_log() {
    let cluster = Cluster::shared().await;
    let account = cluster.account::<Lease>(&["get"]).await;
    let (logs, _capturing) = support::logs::Logs::capture("kube_steady=error");
    let leadership = candidate(&account.client().unwrap(), &cluster).start();
    let manifest = failure(&leadership).await.fix().unwrap().to_string();
    let text = logs.text();
    assert!(text.contains(manifest.trim_end()), "{text}");
}
