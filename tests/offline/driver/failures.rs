//! Panics, timeouts, backoff, terms and shutdown.

use std::sync::Mutex;

use futures::{future, stream};
use k8s_openapi::api::apps::v1::Deployment;
use kube_steady::ReadinessGate;
use tokio::time::{Instant, sleep};

use super::*;

/// When each reconcile began.
type Starts = Arc<Mutex<Vec<Instant>>>;

fn pauses(starts: &Starts) -> Vec<Duration> {
    let starts = std::mem::take(&mut *starts.lock().unwrap());
    starts.windows(2).map(|it| it[1] - it[0]).collect()
}

#[track_caller]
fn assert_doubles_with_jitter(pauses: &[Duration], max_seconds: f64) {
    for (retry, pause) in pauses.iter().enumerate() {
        let longest = (0.2 * 2f64.powi(retry as i32)).min(max_seconds);
        let allowed = longest / 2.0..=longest + 0.002;
        assert!(allowed.contains(&pause.as_secs_f64()), "{retry}: {pause:?}");
    }
    assert!(pauses[20..].iter().any(|pause| *pause != pauses[20]));
}

async fn fail<T>(_: T, starts: Arc<Mutex<Vec<Instant>>>) -> Result<Action, Error> {
    starts.lock().unwrap().push(Instant::now());
    Err(broken())
}

fn app(uid: &str, generation: i64, replicas: usize) -> Deployment {
    let metadata = json!({"uid": uid, "generation": generation});
    let status = json!({"replicas": replicas});
    object("a", json!({"metadata": metadata, "status": status}))
}

#[tokio::test(start_paused = true)]
async fn a_panic_fails_its_key_which_is_retried_while_the_others_go_on() {
    let reconcile = |key, runs: Arc<AtomicUsize>| {
        let run = if key == "bad" {
            runs.fetch_add(1, SeqCst)
        } else {
            9
        };
        assert!(run != 0, "in the call");
        async move {
            assert!(run != 1, "in the future");
            Ok(Action::await_change())
        }
    };
    let mut outcomes =
        Driver::for_keys(stream::iter(["bad", "good"])).run(reconcile, never_again, Arc::default());
    assert_eq!(
        rest(&mut outcomes).await,
        [
            "bad panicked in the call",
            "good",
            "bad panicked in the future",
            "bad"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_error_policy_loses_neither_the_error_nor_the_key() {
    let reconcile = async |_, runs: Arc<AtomicUsize>| match runs.fetch_add(1, SeqCst) {
        0 => Err(broken()),
        _ => Ok(Action::await_change()),
    };
    let policy = |_, _: &Error, _| panic!("in the policy");
    let mut outcomes = Driver::for_keys(stream::iter(["a"])).run(reconcile, policy, Arc::default());
    assert_eq!(
        rest(&mut outcomes).await,
        ["a unavailable", "a panicked in the policy", "a"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_a_failure_and_frees_the_slot() {
    let reconcile = async |key, runs: Arc<AtomicUsize>| {
        if key == "slow" && runs.fetch_add(1, SeqCst) == 0 {
            future::pending::<()>().await;
        }
        Ok(Action::await_change())
    };
    let mut outcomes = Driver::for_keys(stream::iter(["slow", "next"]))
        .concurrency(1)
        .timeout(seconds(5))
        .drive(reconcile, Arc::default());
    assert_eq!(
        rest(&mut outcomes).await,
        ["slow timed out", "next", "slow"]
    );
}

#[tokio::test(start_paused = true)]
async fn backoff_doubles_with_jitter_up_to_half_a_minute() {
    let starts = Starts::default();
    let mut outcomes = Driver::for_keys(stream::iter([1])).drive(fail, starts.clone());
    rest(&mut outcomes).await;
    assert_doubles_with_jitter(&pauses(&starts), 30.0);
}

#[tokio::test(start_paused = true)]
async fn backoff_grows_to_the_longest_pause_that_was_set() {
    for longest in [2.0, 120.0] {
        let starts = Starts::default();
        let mut outcomes = Driver::for_keys(stream::iter([1]))
            .max_backoff(Duration::from_secs_f64(longest))
            .drive(fail, starts.clone());
        rest(&mut outcomes).await;
        assert_doubles_with_jitter(&pauses(&starts), longest);
    }
}

#[tokio::test(start_paused = true)]
async fn events_in_an_outage_run_at_once_and_do_not_lengthen_the_pause() {
    let (apps, starts) = (MemoryCache::new(|it| it), Starts::default());
    let outcomes = Driver::new(&apps.cache()).drive(fail, starts.clone());
    tokio::spawn(outcomes.count());
    for replicas in 0..20 {
        apps.insert(&app("1", 1, replicas)).unwrap();
        sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(starts.lock().unwrap().len(), 20);
    sleep(Duration::from_millis(200)).await;
    assert_eq!(starts.lock().unwrap().len(), 21);
}

#[tokio::test(start_paused = true)]
async fn a_new_uid_or_a_success_resets_the_backoff() {
    let (apps, starts) = (MemoryCache::new(|it| it), Starts::default());
    let reconcile = async |app: Arc<Deployment>, starts| match app.metadata.generation {
        Some(2) => Ok(Action::await_change()),
        _ => fail((), starts).await,
    };
    tokio::spawn(
        Driver::new(&apps.cache())
            .drive(reconcile, starts.clone())
            .count(),
    );
    for (uid, generation) in [("1", 1), ("2", 1), ("2", 2), ("2", 3)] {
        apps.insert(&app(uid, generation, 0)).unwrap();
        sleep(seconds(300)).await;
        let first = pauses(&starts).first().copied().unwrap_or_default();
        assert!(first < seconds(1), "{uid} {generation}: {first:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_edit_cuts_short_the_retry_after_of_a_wrapped_error() {
    let (apps, starts) = (MemoryCache::new(|it| it), Starts::default());
    let reconcile = async |_, starts: Arc<Mutex<Vec<Instant>>>| {
        starts.lock().unwrap().push(Instant::now());
        sleep(seconds(2)).await;
        let status = json!({"code": 429, "details": {"retryAfterSeconds": 100}});
        let error = kube::Error::Api(serde_json::from_value(status).unwrap());
        Err(anyhow::Error::from(Error::from_kube("create", error)).context("wrapped"))
    };
    tokio::spawn(
        Driver::new(&apps.cache())
            .drive(reconcile, starts.clone())
            .count(),
    );
    // The first change of the status comes during the reconcile, and the second after it.
    for (generation, replicas, wait) in [(1, 0, 1), (1, 1, 9), (1, 2, 100), (2, 2, 1)] {
        apps.insert(&app("1", generation, replicas)).unwrap();
        sleep(seconds(wait)).await;
    }
    assert_eq!(pauses(&starts), [seconds(102), seconds(8)]);
}

#[tokio::test(start_paused = true)]
async fn an_event_counts_again_once_an_edit_has_cut_a_retry_after_short() {
    let apps = MemoryCache::new(|it| it);
    let reconcile = async |app: Arc<Deployment>, _: Arc<()>| {
        sleep(seconds(2)).await;
        let status = json!({"code": 429, "details": {"retryAfterSeconds": 100}});
        let error = kube::Error::Api(serde_json::from_value(status).unwrap());
        match app.metadata.generation {
            Some(1) => Err(Error::from_kube("create", error)),
            _ => Ok(Action::await_change()),
        }
    };
    let mut outcomes = Driver::new(&apps.cache()).drive(reconcile, Arc::new(()));
    apps.insert(&app("1", 1, 0)).unwrap();
    assert_eq!(within(5, &mut outcomes).await, ["a unavailable"]);
    apps.insert(&app("1", 2, 0)).unwrap();
    within(1, &mut outcomes).await;
    apps.insert(&app("1", 2, 1)).unwrap();
    assert_eq!(within(500, &mut outcomes).await, ["a", "a"]);
}

#[tokio::test(start_paused = true)]
async fn work_ends_with_its_term_and_runs_again_in_the_next() {
    let leadership = MemoryGate::new(Readiness::ready().in_term(1));
    let other = MemoryGate::default();
    let reconcile = async |_, finished: Arc<AtomicUsize>| {
        sleep(seconds(10)).await;
        finished.fetch_add(1, SeqCst);
        Ok(Action::await_change())
    };
    let finished = Arc::new(AtomicUsize::new(0));
    let mut outcomes = Driver::for_keys(stream::iter(["a"]))
        .gate(leadership.clone())
        .gate(other.clone())
        .run(reconcile, never_again, finished.clone());
    tokio::spawn(async move {
        sleep(seconds(1)).await;
        // The gate is open before and after, as it is for a replica that was paused meanwhile.
        leadership.set_readiness(Readiness::ready().in_term(2));
        sleep(seconds(1)).await;
        other.set_readiness(Readiness::failed(broken()));
    });
    assert_eq!(
        rest(&mut outcomes).await,
        ["a cancelled", "source unavailable", "a"]
    );
    assert_eq!(finished.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_drains_until_its_deadline_and_then_cancels() {
    let reconcile = async |key: u64, _: Arc<()>| {
        sleep(seconds(key)).await;
        Ok::<_, Error>(Action::requeue(Duration::ZERO))
    };
    let began = Instant::now();
    let mut outcomes = Driver::for_keys(stream::iter([5, 100, 2]))
        .concurrency(2)
        .graceful_shutdown_on(sleep(seconds(1)))
        .drive(reconcile, Arc::new(()));
    assert_eq!(rest(&mut outcomes).await, ["5", "100 cancelled"]);
    assert_eq!(began.elapsed(), seconds(21));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_stream_cancels_spawned_reconciles() {
    let context = Arc::new(());
    let reconcile = async |_, context: Arc<()>| {
        let _held = context;
        future::pending::<Result<Action, Error>>().await
    };
    let mut outcomes = Driver::for_keys(stream::iter([1, 2])).drive(reconcile, context.clone());
    rest(&mut outcomes).await;
    assert_eq!(Arc::strong_count(&context), 4);
    drop(outcomes);
    sleep(seconds(1)).await;
    assert_eq!(Arc::strong_count(&context), 1);
}

#[tokio::test(start_paused = true)]
async fn liveness_fails_for_a_stuck_reconcile_an_unread_stream_and_an_end() {
    let (trigger, keys) = mpsc::unbounded();
    let driver = Driver::for_keys(keys).timeout(Duration::MAX);
    let liveness = driver.liveness(seconds(30));
    let problem = || {
        let cause = liveness.readiness().cause().cloned();
        assert!(cause.iter().all(|it| it.kind() == ErrorKind::Stopped));
        cause.map(|it| it.to_string()).unwrap_or_default()
    };
    let reconcile = async |key: u64, _: Arc<()>| {
        sleep(seconds(key)).await;
        Ok::<_, Error>(Action::await_change())
    };
    let mut outcomes = driver.drive(reconcile, Arc::new(()));
    rest(&mut outcomes).await;
    assert_eq!(problem(), "", "an idle driver is alive");

    trigger.unbounded_send(4000).unwrap();
    rest(&mut outcomes).await;
    assert_eq!(
        problem(),
        "the reconcile of 4000 has been running for 3600s"
    );
    rest(&mut outcomes).await;
    assert_eq!(problem(), "");

    sleep(seconds(60)).await;
    assert!(problem().contains("has not been polled"), "{}", problem());
    drop(outcomes);
    assert_eq!(problem(), "the driver has ended");
}
