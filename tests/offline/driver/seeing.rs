//! Spans, warnings and metrics.

use std::collections::BTreeMap;

use futures::{future, stream};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use support::logs::Logs;
use tokio::time::sleep;

use super::*;

#[tokio::test(start_paused = true)]
async fn each_reconcile_has_a_span_with_its_key_and_its_cause() {
    let (logs, _capturing) = Logs::capture("info");
    let (maps, secrets) = (
        MemoryCache::new(|it| it),
        MemoryCache::<Secret>::new(|it| it),
    );
    maps.insert(&object::<ConfigMap>("a", json!({}))).unwrap();
    let reconcile = async |_, runs: Arc<AtomicUsize>| {
        tracing::info!("at work");
        match runs.fetch_add(1, SeqCst) {
            0 => Ok(Action::requeue(seconds(1))),
            1 => Err(broken()),
            _ => Ok(Action::await_change()),
        }
    };
    let mut outcomes = Driver::new(&maps.cache())
        .references(&secrets.cache(), |_| [ObjectRef::new("s")])
        .drive(reconcile, Arc::default());
    within(10, &mut outcomes).await;
    maps.insert(&object("a", json!({"data": {}}))).unwrap();
    within(1, &mut outcomes).await;
    secrets.insert(&object("s", json!({}))).unwrap();
    within(1, &mut outcomes).await;

    let text = logs.text();
    let span = r#"reconcile{driver="ConfigMap" key=ns/a cause=""#;
    let causes = text
        .split(span)
        .skip(1)
        .map(|it| it.split('"').next().unwrap());
    assert_eq!(
        causes.collect::<Vec<_>>(),
        ["start", "requeue", "retry", "edit", "related"],
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_hot_loop_is_warned_of_once_and_a_busy_key_never() {
    let (logs, _capturing) = Logs::capture("warn");
    let reconcile = async |key, _: Arc<()>| {
        sleep(Duration::from_millis(if key == "hot" { 20 } else { 500 })).await;
        Ok::<_, Error>(Action::requeue(Duration::ZERO))
    };
    let outcomes = Driver::for_keys(stream::iter(["hot", "busy"])).drive(reconcile, Arc::new(()));
    outcomes.take_until(sleep(seconds(60))).count().await;
    let text = logs.text();
    assert_eq!(text.lines().count(), 1, "{text}");
    assert!(text.contains(r#"key="hot""#), "{text}");
}

#[tokio::test(start_paused = true)]
async fn the_metrics_count_results_and_show_the_queue() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let reconcile = async |key, _: Arc<()>| match key {
        "success" => Ok(Action::await_change()),
        "error" => Err(broken()),
        _ => future::pending().await,
    };
    let keys = stream::iter(["success", "error", "stuck", "waiting"]);
    let outcomes = Driver::for_keys(keys)
        .name("test")
        .concurrency(1)
        .drive(reconcile, Arc::new(()));
    outcomes
        .take_until(sleep(Duration::from_millis(5500)))
        .count()
        .await;

    let mut seen = BTreeMap::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels: Vec<&str> = key.key().labels().map(|it| it.value()).collect();
        let value = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(level) => level.0,
            DebugValue::Histogram(samples) => samples.len() as f64,
        };
        seen.insert(format!("{} {}", key.key().name(), labels.join(" ")), value);
    }
    for (metric, expected) in [
        ("reconciles_total test success", 1.0),
        ("reconciles_total test error", 1.0),
        ("reconcile_duration_seconds test", 2.0),
        ("reconciles_running test", 1.0),
        ("reconciles_max test", 1.0),
        ("reconciles_unfinished_seconds test", 5.0),
        ("reconciles_longest_seconds test", 5.0),
        ("queue_adds_total test", 5.0),
        ("queue_retries_total test", 1.0),
        ("queue_duration_seconds test", 3.0),
        ("queue_depth test backlog", 1.0),
        ("queue_depth test timer", 1.0),
        ("queue_held test", 0.0),
    ] {
        let value = seen.get(&format!("kube_steady_{metric}"));
        assert_eq!(value, Some(&expected), "{metric} in {seen:#?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_depth_of_the_queue_has_every_timer_that_has_run_out() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let reconcile = async |_, runs: Arc<AtomicUsize>| match runs.fetch_add(1, SeqCst) {
        0..1000 => Ok::<_, Error>(Action::requeue(seconds(1))),
        _ => future::pending().await,
    };
    let mut outcomes = Driver::for_keys(stream::iter(0..1000))
        .concurrency(1)
        .drive(reconcile, Arc::default());
    rest(&mut outcomes).await;

    let metrics = recorder.snapshotter().snapshot().into_vec();
    let of_timers = metrics.into_iter().find_map(|(key, _, _, value)| {
        let is_it = key.key().labels().any(|it| it.value() == "timer");
        is_it.then_some(value)
    });
    assert_eq!(of_timers, Some(DebugValue::Gauge(999.0.into())));
}
