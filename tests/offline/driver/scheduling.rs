//! Slots, priorities, timers and memory.

use std::task::Poll;

use futures::{future, stream};
use k8s_openapi::api::apps::v1::Deployment;
use tokio::time::{Instant, sleep};

use super::*;

fn app(name: usize, generation: usize) -> Deployment {
    let metadata = json!({"generation": generation});
    object(&name.to_string(), json!({"metadata": metadata}))
}

async fn take_a_second<T>(_: T, _: Arc<()>) -> Result<Action, Error> {
    sleep(seconds(1)).await;
    Ok(Action::await_change())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_reconcile_that_blocks_its_thread_holds_up_no_other() {
    let (release, released) = std::sync::mpsc::channel();
    let (trigger, keys) = mpsc::unbounded();
    trigger.unbounded_send("blocks").unwrap();
    let reconcile = move |key, released: Arc<std::sync::Mutex<std::sync::mpsc::Receiver<()>>>| {
        let trigger = trigger.clone();
        async move {
            if key == "blocks" {
                trigger.unbounded_send("other").unwrap();
                let waited = released.lock().unwrap().recv_timeout(support::LONG);
                waited.expect("the other key never ran");
            }
            Ok(Action::await_change())
        }
    };
    let mut outcomes =
        Driver::for_keys(keys).run(reconcile, never_again, Arc::new(released.into()));
    assert_eq!(outcomes.next().await.unwrap().unwrap().0, "other");
    release.send(()).unwrap();
    assert_eq!(outcomes.next().await.unwrap().unwrap().0, "blocks");
}

#[tokio::test(start_paused = true)]
async fn spawned_reconciles_go_on_while_the_reader_pauses() {
    let reconcile = async |key: u64, _: Arc<()>| {
        sleep(Duration::from_millis(key)).await;
        sleep(Duration::from_millis(key)).await;
        Ok(Action::await_change())
    };
    let mut outcomes = Driver::for_keys(stream::iter(1..=20))
        .timeout(seconds(1))
        .drive(reconcile, Arc::new(()));
    outcomes.next().await;
    sleep(seconds(3)).await;
    let expected: Vec<String> = (2..=20).map(|key| key.to_string()).collect();
    assert_eq!(rest(&mut outcomes).await, expected);
}

#[tokio::test(start_paused = true)]
async fn each_reconcile_in_flight_is_polled_only_when_it_wakes() {
    const KEYS: usize = 3000;
    let reconcile = |key: usize, polls: Arc<AtomicUsize>| {
        let mut pause = Box::pin(sleep(Duration::from_millis(1000 + key as u64)));
        future::poll_fn(move |cx| {
            polls.fetch_add(1, SeqCst);
            std::task::ready!(pause.as_mut().poll(cx));
            Poll::Ready(Ok(Action::await_change()))
        })
    };
    let polls = Arc::new(AtomicUsize::new(0));
    let driver = Driver::for_keys(stream::iter(0..KEYS)).concurrency(0);
    let began = Instant::now();
    let outcomes = driver.run(reconcile, never_again, polls.clone());
    outcomes.take(KEYS).count().await;
    assert_eq!(polls.load(SeqCst), 2 * KEYS);
    assert!(began.elapsed() < seconds(5), "they did not all run at once");
}

#[tokio::test(start_paused = true)]
async fn a_fresh_edit_runs_next_and_the_backlog_keeps_its_share() {
    let apps = MemoryCache::new(|it| it);
    (0..1000).for_each(|name| apps.insert(&app(name, 1)).unwrap());
    let mut outcomes = Driver::new(&apps.cache())
        .concurrency(1)
        .drive(take_a_second, Arc::new(()));
    within(3, &mut outcomes).await;
    apps.insert(&app(5000, 1)).unwrap();
    // One reconcile may be about to end, and the next to have begun.
    assert!(within(3, &mut outcomes).await.contains(&"5000".into()));

    (2000..3000).for_each(|name| apps.insert(&app(name, 1)).unwrap());
    let ran = within(100, &mut outcomes).await;
    let of_backlog = ran.iter().filter(|name| name.len() < 4).count();
    assert!(
        (24..=27).contains(&of_backlog),
        "{of_backlog} of {}",
        ran.len()
    );
}

#[tokio::test(start_paused = true)]
async fn what_piled_up_on_a_standby_is_a_backlog() {
    let (apps, leadership) = (
        MemoryCache::new(|it| it),
        MemoryGate::new(Readiness::standby()),
    );
    let mut outcomes = Driver::new(&apps.cache())
        .gate(leadership.clone())
        .concurrency(1)
        .drive(take_a_second, Arc::new(()));
    (0..1000).for_each(|name| apps.insert(&app(name, 1)).unwrap());
    within(1, &mut outcomes).await;
    leadership.set_readiness(Readiness::ready());
    within(1, &mut outcomes).await;
    apps.insert(&app(5000, 1)).unwrap();
    assert!(within(3, &mut outcomes).await.contains(&"5000".into()));
}

#[tokio::test(start_paused = true)]
async fn a_driver_limits_and_debounces() {
    for limit in [1, 16, 40] {
        let mut outcomes = Driver::for_keys(stream::iter(0..200))
            .concurrency(limit)
            .run(take_a_second, never_again, Arc::new(()));
        let in_time = (&mut outcomes).take_until(sleep(Duration::from_millis(2500)));
        assert_eq!(in_time.count().await, 2 * limit);
    }

    let (trigger, keys) = mpsc::unbounded();
    let mut outcomes =
        Driver::for_keys(keys)
            .debounce(seconds(5))
            .run(idle, never_again, Arc::new(()));
    let began = Instant::now();
    tokio::spawn(async move {
        for _ in 0..3 {
            trigger.unbounded_send(1).unwrap();
            sleep(seconds(2)).await;
        }
    });
    outcomes.next().await;
    assert_eq!(began.elapsed().as_secs(), 9);
    assert!(rest(&mut outcomes).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn any_requeue_is_kept_to_and_a_later_run_replaces_it() {
    for millis in [7000, 7250, 7253, 7_200_000] {
        let delay = Duration::from_millis(millis);
        let reconcile = move |_, runs: Arc<AtomicUsize>| {
            future::ok(match runs.fetch_add(1, SeqCst) {
                0 | 1 => Action::requeue(delay),
                _ => Action::await_change(),
            })
        };
        let (trigger, keys) = mpsc::unbounded();
        trigger.unbounded_send(1).unwrap();
        let mut outcomes = Driver::for_keys(keys).run(reconcile, never_again, Arc::default());
        let began = Instant::now();
        assert_eq!((&mut outcomes).take(2).count().await, 2);
        assert!(began.elapsed().abs_diff(delay) < Duration::from_millis(10));

        trigger.unbounded_send(1).unwrap();
        let later = outcomes.take_until(sleep(delay * 2));
        assert_eq!(later.count().await, 1, "{delay:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_minimum_interval_slows_a_hot_key_and_no_other() {
    let (trigger, keys) = mpsc::unbounded();
    for key in ["hot", "other"] {
        trigger.unbounded_send(key).unwrap();
    }
    let reconcile = move |key, _: Arc<()>| {
        trigger.unbounded_send("hot").unwrap();
        idle(key, Arc::new(()))
    };
    let mut outcomes = Driver::for_keys(keys)
        .concurrency(1)
        .min_interval(seconds(1000))
        .drive(reconcile, Arc::new(()));
    assert_eq!(
        rest(&mut outcomes).await,
        ["hot", "other", "hot", "hot", "hot"]
    );
}

#[tokio::test(start_paused = true)]
async fn bare_keys_that_fail_for_good_are_not_all_remembered() {
    let keys: Vec<Arc<usize>> = (0..5000).map(Arc::new).collect();
    let reconcile = async |_, _: Arc<()>| Err(broken());
    let mut outcomes =
        Driver::for_keys(stream::iter(keys.clone())).run(reconcile, never_again, Arc::new(()));
    assert_eq!(rest(&mut outcomes).await.len(), 5000);
    let remembered = keys.iter().filter(|key| Arc::strong_count(key) > 1);
    assert_eq!(remembered.count(), 1024);
}

#[tokio::test(start_paused = true)]
async fn every_key_that_failed_in_an_outage_is_retried_after_it() {
    let source = MemoryGate::new(Readiness::failed(broken()));
    let reconcile = async |_, source: Arc<MemoryGate>| {
        kube_steady::ReadinessGate::readiness(&source).check()?;
        Ok(Action::await_change())
    };
    let mut outcomes = Driver::for_keys(stream::iter(0..5000))
        .depends_on(source.clone())
        .run(reconcile, never_again, Arc::new(source.clone()));
    rest(&mut outcomes).await;
    source.set_readiness(Readiness::ready());
    assert_eq!(rest(&mut outcomes).await.len(), 5000);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_of_quick_reconciles_is_not_all_in_memory_at_once() {
    let reconcile = |_, started: Arc<AtomicUsize>| {
        started.fetch_add(1, SeqCst);
        future::ok::<_, Error>(Action::await_change())
    };
    let started = Arc::new(AtomicUsize::new(0));
    let mut outcomes = Driver::for_keys(stream::iter(0..10_000)).drive(reconcile, started.clone());
    for read in 0..10_000 {
        outcomes.next().await.unwrap().unwrap();
        let unread = started.load(SeqCst) - read;
        assert!(unread <= 512, "{unread} after {read}");
    }
}

#[tokio::test(start_paused = true)]
async fn many_timers_that_run_out_together_all_run_in_order() {
    let reconcile = async |_, runs: Arc<AtomicUsize>| {
        if runs.fetch_add(1, SeqCst) < 1000 {
            return Ok(Action::requeue(seconds(1)));
        }
        take_a_second((), Arc::new(())).await
    };
    let mut outcomes = Driver::for_keys(stream::iter(0..1000))
        .concurrency(1)
        .drive(reconcile, Arc::default());
    let twice: Vec<String> = (0..2000).map(|n| (n % 1000).to_string()).collect();
    assert_eq!(rest(&mut outcomes).await, twice);
}
