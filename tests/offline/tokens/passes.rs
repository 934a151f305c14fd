//! Grace, budgets, gates and overlapping calls: the reaper's own timing, in virtual time.

use futures::{FutureExt, future::join_all};
use kube::runtime::controller::Action;
use kube_steady::{
    Error, ErrorKind, Reason, Result, async_trait,
    gate::Readiness,
    pods::{PodRef, Presence, Sighting},
    testing::{Fault, Faults, MemoryGate, MemoryPods, MemoryTokens},
    tokens::Token,
};
use tokio::time::{Instant, sleep};

use super::*;
use support::logs::Logs;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct World {
    pods: MemoryPods,
    tokens: MemoryTokens,
    faults: Faults,
}

impl World {
    fn live(&self, name: &str) -> Token {
        self.tokens
            .issue(Some(self.pods.create("ns", name).unwrap()))
    }

    /// The token of a pod that the inventory saw come and go.
    fn orphan(&self, name: &str) -> Token {
        let token = self.live(name);
        self.pods.delete(token.pod().unwrap());
        token
    }

    fn orphans(&self, count: usize) -> Vec<Token> {
        (0..count)
            .map(|n| self.orphan(&format!("gone-{n}")))
            .collect()
    }

    fn unseen(&self, namespace: &str, count: usize) -> Vec<Token> {
        unseen(&self.tokens, namespace, count)
    }

    fn reaper(&self) -> TokenReaper<impl TokenStore + use<>, MemoryPods> {
        eager(self.faults.store(self.tokens.clone()), self.pods.clone())
    }

    /// A reaper whose every lookup goes through `lookup` first, and which never lists pods.
    fn reaper_with<F>(
        &self,
        lookup: impl Fn(PodRef) -> F + Send + Sync,
    ) -> TokenReaper<MemoryTokens, impl PodInventory>
    where
        F: Future<Output = Result<()>> + Send,
    {
        eager(self.tokens.clone(), Hooked(self.pods.clone(), lookup))
    }

    fn lists(&self) -> usize {
        self.faults
            .requests()
            .iter()
            .filter(|it| it.verb() == "list")
            .count()
    }

    fn left(&self, tokens: &[Token]) -> usize {
        tokens
            .iter()
            .filter(|token| self.tokens.contains(token))
            .count()
    }
}

struct Hooked<H>(MemoryPods, H);

impl<H: Send + Sync> ReadinessGate for Hooked<H> {
    fn readiness(&self) -> Readiness {
        self.0.readiness()
    }
}

#[async_trait]
impl<H: Fn(PodRef) -> F + Send + Sync, F: Future<Output = Result<()>> + Send> PodInventory
    for Hooked<H>
{
    async fn lookup(&self, pod: &PodRef) -> Result<Presence> {
        (self.1)(pod.clone()).await?;
        self.0.lookup(pod).await
    }

    async fn list(&self, _: &str) -> Result<Vec<PodRef>> {
        unreachable!("the namespace is too large to list")
    }

    fn cached(&self, pod: &PodRef) -> Sighting {
        self.0.cached(pod)
    }

    fn cached_len(&self, _: &str) -> usize {
        1_000_000
    }
}

fn error(kind: ErrorKind) -> Error {
    Error::new(kind, "on purpose")
}

#[tokio::test(start_paused = true)]
async fn the_grace_period_runs_from_when_the_pod_was_first_confirmed_gone() {
    let (logs, _capturing) = Logs::capture("info");
    let world = World::default();
    let token = world.orphan("web");
    let reaper = TokenReaper::new(&world.tokens, &world.pods);
    sleep(100 * SECOND).await;
    let report = reaper.sweep().await.unwrap();
    assert_eq!(
        (report.count(Reason::Grace), report.action()),
        (1, Action::requeue(30 * SECOND))
    );

    sleep(29 * SECOND).await;
    let late_login = world.tokens.issue(token.pod().cloned());
    assert_eq!(
        reaper.reconcile("ns", "web").await.unwrap().requeue_after(),
        Some(SECOND)
    );
    sleep(SECOND).await;
    let report = reaper.sweep().await.unwrap();
    assert_eq!(
        (world.left(&[token.clone(), late_login]), report.action()),
        (0, Action::requeue(60 * SECOND))
    );
    let line = format!(
        r#"reason="removed" subject="{}" detail="pod ns/web is gone""#,
        token.id()
    );
    assert!(logs.text().contains(&line), "{}", logs.text());
    assert!(
        logs.text()
            .contains(r#"pass{reconciler="tokens" scope=* dry_run=false}"#),
        "{}",
        logs.text()
    );
}

#[tokio::test(start_paused = true)]
async fn without_a_uid_each_life_of_a_name_gets_its_own_grace_period() {
    for lagging in [false, true] {
        let world = World::default();
        world.pods.set_lagging(lagging);
        let name = PodRef::new("ns", "web").unwrap();
        let first = world.tokens.issue(Some(name.clone()));
        let reaper = world.reaper().grace(30 * SECOND).trust_cluster(true);
        assert_eq!(reaper.sweep().await.unwrap().count(Reason::Grace), 1);
        sleep(30 * SECOND).await;
        world.pods.create("ns", "web").unwrap();
        let second = world.tokens.issue(Some(name.clone()));
        let report = reaper.sweep().await.unwrap();
        assert_eq!((report.count(Reason::Current), report.changed()), (1, 1));
        assert!(!world.tokens.contains(&first));
        world.pods.delete(&name);
        assert_eq!(reaper.sweep().await.unwrap().count(Reason::Grace), 1);

        sleep(30 * SECOND).await;
        let of_a_later_pod = world.tokens.issue(Some(name));
        assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
        assert!(!world.tokens.contains(&second));
        assert!(world.tokens.contains(&of_a_later_pod));
    }
}

#[tokio::test(start_paused = true)]
async fn a_narrow_call_touches_only_its_own_tokens() {
    let world = World::default();
    let a = world.orphan("a");
    let b = world.orphan("b");
    let elsewhere = world.tokens.issue(Some(PodRef::new("other", "a").unwrap()));
    let reaper = world.reaper();
    assert_eq!(
        reaper.reconcile("ns", "a").await.unwrap().action(),
        Action::await_change()
    );
    assert_eq!(
        [&a, &b, &elsewhere].map(|it| world.tokens.contains(it)),
        [false, true, true]
    );
    assert_eq!(reaper.reconcile_namespace("ns").await.unwrap().changed(), 1);
    assert!(world.tokens.contains(&elsewhere));
}

#[tokio::test(start_paused = true)]
async fn a_storm_of_calls_shares_lists_and_revokes_each_token_once() {
    let world = World::default();
    let orphans = world.orphans(500);
    let reaper = world.reaper();
    let _slow = world
        .faults
        .inject(Fault::Delay(Duration::from_millis(5)), |_| true);
    let call = async |n: u64| {
        sleep(Duration::from_millis(n)).await;
        if n % 100 == 99 {
            reaper.sweep().await
        } else {
            reaper.reconcile("ns", &format!("gone-{}", n / 2)).await
        }
    };
    let changed: usize = join_all((0..1000).map(call))
        .await
        .into_iter()
        .map(|it| it.unwrap().changed())
        .sum();
    assert!(world.lists() <= 10, "{}", world.lists());
    assert_eq!(
        (changed, world.faults.writes().len(), world.left(&orphans)),
        (500, 500, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_never_acts_on_a_list_that_began_before_it() {
    let world = World::default();
    let reaper = world.reaper();
    let slow = world.faults.inject_once(Fault::Delay(SECOND), |_| true);
    let latecomers = async {
        slow.reached().await;
        tokio::join!(reaper.sweep(), reaper.sweep())
    };
    let (first, (second, third)) = tokio::join!(reaper.sweep(), latecomers);
    assert!(first.is_ok());
    assert!(second.is_ok());
    assert!(third.is_ok());
    assert_eq!(world.lists(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_blocks_nobody() {
    for verb in ["list", "delete"] {
        let world = World::default();
        let token = world.orphan("web");
        let reaper = world.reaper();
        let hang = world
            .faults
            .inject_once(Fault::Hang, move |it| it.verb() == verb);
        let mut stuck = reaper.sweep().boxed();
        tokio::select! { () = hang.reached() => {}, _ = &mut stuck => unreachable!() }
        if verb == "delete" {
            let meanwhile = reaper.sweep().await.unwrap();
            assert_eq!(
                (meanwhile.count(Reason::Deferred), meanwhile.requeue_after()),
                (1, Some(SECOND))
            );
        }
        drop(stuck);
        assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
        assert!(!world.tokens.contains(&token));
    }
}

#[tokio::test(start_paused = true)]
async fn one_failed_revoke_stops_no_other_and_cannot_use_up_the_cap_for_ever() {
    let world = World::default();
    let orphans = world.orphans(4);
    let _stuck = world
        .faults
        .inject(Fault::Status(500), |it| it.name() == Some("gone-0"));
    let _changed = world
        .faults
        .inject_once(Fault::Status(409), |it| it.name() == Some("gone-1"));
    let reaper = world.reaper().max_revokes(3);
    let error = reaper.sweep().await.unwrap_err();
    let counts = [Reason::Failed, Reason::Removed, Reason::Deferred]
        .map(|it| error.report().unwrap().count(it));
    assert_eq!((error.kind(), counts), (ErrorKind::Unavailable, [1, 1, 2]));

    let reaper = reaper.max_revokes(1);
    assert_eq!(
        reaper
            .sweep()
            .await
            .unwrap()
            .entries()
            .last()
            .unwrap()
            .subject(),
        orphans[3].id()
    );
    for _ in 0..2 {
        drop(reaper.sweep().await);
    }
    assert_eq!(world.left(&orphans[1..]), 0);
}

#[tokio::test(start_paused = true)]
async fn a_revoke_that_hangs_goes_behind_those_that_it_held_up() {
    let world = World::default();
    let orphans = world.orphans(3);
    let reaper = world.reaper().concurrency(1);
    let _stuck = world
        .faults
        .inject(Fault::Hang, |it| it.name() == Some("gone-0"));
    for left in [3, 1] {
        assert_eq!(
            (
                reaper.sweep().await.unwrap_err().kind(),
                world.left(&orphans)
            ),
            (ErrorKind::Timeout, left)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_refuses_every_revoke_is_not_sent_them_all() {
    for (code, sent) in [(403, 8), (401, 8), (500, 100)] {
        let world = World::default();
        world.orphans(100);
        let _refused = world
            .faults
            .inject(Fault::Status(code), |it| it.verb() == "delete");
        let error = world.reaper().concurrency(1).sweep().await.unwrap_err();
        assert_eq!(
            (
                error.report().unwrap().count(Reason::Failed),
                world.faults.writes().len()
            ),
            (100, sent)
        );
    }
    let world = World::default();
    let orphans = world.orphans(100);
    let mut count = 0;
    let _some = world.faults.inject(Fault::Status(403), move |it| {
        count += usize::from(it.verb() == "delete");
        count % 2 == 1
    });
    world.reaper().concurrency(1).sweep().await.unwrap_err();
    assert_eq!(world.left(&orphans), 50);
}

#[tokio::test(start_paused = true)]
async fn a_pass_keeps_to_its_budget_and_its_concurrency_and_the_next_carries_on() {
    let world = World::default();
    let orphans = world.orphans(100);
    let _slow = world
        .faults
        .inject(Fault::Delay(SECOND), |it| it.verb() == "delete");
    let reaper = world.reaper().budget(SECOND * 21 / 2).concurrency(4);
    let started = Instant::now();
    let report = reaper.sweep().await.unwrap();
    assert_eq!(
        (
            report.changed(),
            report.count(Reason::Deferred),
            started.elapsed()
        ),
        (40, 60, SECOND * 21 / 2)
    );
    while reaper.sweep().await.unwrap().requeue_after().is_some() {}
    assert_eq!(world.left(&orphans), 0);
}

#[tokio::test(start_paused = true)]
async fn live_pods_that_the_cache_lacks_cannot_use_up_every_budget() {
    let world = World::default();
    world.pods.set_lagging(true);
    (0..30).for_each(|n| drop(world.live(&format!("live-{n}"))));
    let last_in_line = world.orphan("gone");
    let reaper = world
        .reaper_with(|_| sleep(SECOND).map(Ok))
        .budget(21 * SECOND)
        .concurrency(1)
        .trust_cluster(true);
    let first = reaper.sweep().await.unwrap();
    assert_eq!(
        (first.count(Reason::Current), first.count(Reason::Deferred)),
        (10, 21),
        "reads get half of the budget"
    );
    for _ in 0..3 {
        drop(reaper.sweep().await.unwrap());
    }
    assert!(!world.tokens.contains(&last_in_line));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_hangs_ends_with_the_budget_as_a_timeout() {
    for verb in ["list", "delete"] {
        let world = World::default();
        world.orphan("web");
        let _hang = world
            .faults
            .inject(Fault::Hang, move |it| it.verb() == verb);
        let started = Instant::now();
        assert_eq!(
            (
                world.reaper().sweep().await.unwrap_err().kind(),
                started.elapsed()
            ),
            (ErrorKind::Timeout, 60 * SECOND)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_whose_read_always_fails_holds_up_its_neighbours_only_once() {
    for (kind, spared_at_first) in [(ErrorKind::Timeout, 3), (ErrorKind::Unavailable, 1)] {
        let world = World::default();
        let orphans = world.orphans(3);
        let reaper = world.reaper_with(|pod| async move {
            if pod.name() == "gone-0" {
                Err(error(kind))
            } else {
                Ok(())
            }
        });
        reaper.sweep().await.unwrap_err();
        assert_eq!(world.left(&orphans), spared_at_first);
        reaper.sweep().await.unwrap_err();
        assert_eq!(world.left(&orphans), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_reports_and_writes_nothing() {
    let world = World::default();
    world.orphans(2);
    let reaper = world.reaper().dry_run(true);
    for _ in 0..2 {
        let report = reaper.sweep().await.unwrap();
        assert!(report.is_dry_run());
        assert_eq!(report.changed(), 2);
        assert!(world.faults.writes().is_empty());
    }
    let capped = reaper.max_revokes(1).sweep().await.unwrap();
    assert_eq!(
        (capped.count(Reason::Deferred), capped.requeue_after()),
        (1, None),
        "another pass would get no further"
    );
}

#[tokio::test(start_paused = true)]
async fn a_closed_gate_stops_a_pass_and_a_syncing_one_delays_it_for_a_bounded_time() {
    let world = World::default();
    world.orphan("web");
    let gate = MemoryGate::new(Readiness::standby());
    let reaper = world.reaper().gate(gate.clone());
    let started = Instant::now();
    assert_eq!(
        reaper.sweep().await.unwrap_err().kind(),
        ErrorKind::NotLeader
    );
    gate.set_readiness(Readiness::failed(error(ErrorKind::Forbidden)));
    assert_eq!(
        reaper.reconcile("ns", "web").await.unwrap_err().kind(),
        ErrorKind::Forbidden
    );
    assert!(world.faults.requests().is_empty());
    assert!(started.elapsed().is_zero());

    gate.set_readiness(Readiness::ready());
    world.pods.set_readiness(Readiness::syncing());
    assert_eq!(
        (reaper.sweep().await.unwrap_err().kind(), started.elapsed()),
        (ErrorKind::NotReady, 30 * SECOND)
    );
    let short = world
        .reaper()
        .budget(10 * SECOND)
        .sweep()
        .await
        .unwrap_err();
    assert_eq!(
        (
            short.report().unwrap().count(Reason::Failed),
            started.elapsed()
        ),
        (1, 35 * SECOND)
    );
    let (report, ()) = tokio::join!(
        reaper.sweep(),
        sleep(SECOND).map(|()| world.pods.set_readiness(Readiness::ready()))
    );
    assert_eq!(report.unwrap().changed(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_gate_is_checked_before_each_write_and_a_write_ends_with_the_lease() {
    let world = World::default();
    let orphans = world.orphans(5);
    let lease =
        MemoryGate::new(Readiness::ready().until((Instant::now() + SECOND * 5 / 2).into_std()));
    let _slow = world
        .faults
        .inject(Fault::Delay(SECOND), |it| it.verb() == "delete");
    let error = world
        .reaper()
        .gate(lease)
        .concurrency(1)
        .sweep()
        .await
        .unwrap_err();
    assert_eq!(
        (
            error.kind(),
            world.faults.writes().len(),
            world.left(&orphans)
        ),
        (ErrorKind::NotLeader, 3, 3)
    );
}

#[tokio::test(start_paused = true)]
async fn revoking_the_pods_that_it_saw_go_does_not_turn_the_rest_into_a_halt() {
    let world = World::default();
    let all = [world.orphans(2), world.unseen("ns", 20)].concat();
    let reaper = world.reaper().max_revokes(2);
    while reaper.sweep().await.unwrap().changed() > 0 {}
    assert_eq!(world.left(&all), 0);
}

#[tokio::test(start_paused = true)]
async fn no_grace_period_runs_while_there_is_no_proof() {
    let world = World::default();
    let token = world.unseen("ns", 1);
    let reaper = world.reaper().grace(30 * SECOND);
    assert_eq!(reaper.sweep().await.unwrap_err().kind(), ErrorKind::Halted);
    sleep(30 * SECOND).await;
    world.live("proof");
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Grace), 1);
    assert_eq!(world.left(&token), 1);
}

#[tokio::test(start_paused = true)]
async fn the_proof_outlasts_the_token_that_gave_it() {
    let world = World::default();
    let proof = world.live("proof");
    let reaper = world.reaper();
    assert_eq!(reaper.sweep().await.unwrap().count(Reason::Current), 1);
    world.tokens.revoke(&proof).await.unwrap();
    world.unseen("ns", 1);
    assert_eq!(reaper.sweep().await.unwrap().changed(), 1);
}

#[tokio::test(start_paused = true)]
async fn failed_reads_neither_hide_the_wrong_cluster_nor_pass_for_it() {
    let world = World::default();
    let readable = world.unseen("ns", 2);
    world.unseen("flaky", 50);
    let reaper = world.reaper_with(|pod| async move {
        if pod.namespace() == "flaky" {
            Err(error(ErrorKind::Unavailable))
        } else {
            Ok(())
        }
    });
    assert_eq!(
        (
            reaper.sweep().await.unwrap_err().kind(),
            world.left(&readable)
        ),
        (ErrorKind::Unavailable, 2)
    );
    world.live("proof-of-the-right-cluster");
    assert_eq!(
        (
            reaper.sweep().await.unwrap_err().kind(),
            world.left(&readable)
        ),
        (ErrorKind::Unavailable, 0)
    );
}
