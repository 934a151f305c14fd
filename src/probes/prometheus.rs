//! Keeps the process's metrics, the user's own too, and prints them as Prometheus text.

use std::{sync::OnceLock, thread, time::Duration};

use metrics::{describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

/// For each histogram whose name ends in `_seconds`. Without buckets the exporter gives summaries, which cannot be added up over replicas.
const BUCKETS: [f64; 12] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0, 300.0,
];

/// A histogram keeps each sample until the next scrape or upkeep.
const UPKEEP: Duration = Duration::from_secs(5);

const COUNTERS: [(&str, &str); 8] = [
    (
        "barrier_timeouts_total",
        "Waits for a cache to apply a write that took too long",
    ),
    (
        "cache_relists_total",
        "Lists that a cache made after its first",
    ),
    (
        "cache_unreadable_total",
        "Versions of objects that did not decode",
    ),
    (
        "pass_items_total",
        "Objects, keys and tokens that a reconciler changed, kept or failed on",
    ),
    ("queue_adds_total", "Keys that were added to the work queue"),
    ("queue_retries_total", "Retries of failed reconciles"),
    ("reconciles_total", "Reconciles that have ended"),
    ("requests_total", "Requests to the API server"),
];

const GAUGES: [(&str, &str); 10] = [
    ("cache_objects", "Objects in a cache"),
    (
        "gate_last_contact_age_seconds",
        "Time since a cache or a Lease last heard from the API server",
    ),
    (
        "gate_state",
        "1 for the present state of a cache or a Lease",
    ),
    ("leader", "1 while this replica holds the Lease"),
    ("queue_depth", "Keys that wait for a worker"),
    ("queue_held", "Keys that wait for a gate or for the barrier"),
    (
        "reconciles_longest_seconds",
        "Age of the oldest running reconcile",
    ),
    (
        "reconciles_max",
        "Limit on concurrent reconciles, or 0 for none",
    ),
    ("reconciles_running", "Reconciles that are running"),
    (
        "reconciles_unfinished_seconds",
        "Sum of the ages of the running reconciles",
    ),
];

const HISTOGRAMS: [(&str, &str); 4] = [
    (
        "barrier_wait_seconds",
        "Time that a key waited for the caches to apply the operator's writes",
    ),
    (
        "pass_duration_seconds",
        "Duration of one call of a reconciler",
    ),
    (
        "queue_duration_seconds",
        "Time from a key's trigger to the start of its reconcile",
    ),
    ("reconcile_duration_seconds", "Duration of a reconcile"),
];

/// The handle of our recorder, or `None` if the user had already installed a recorder.
static HANDLE: OnceLock<Option<PrometheusHandle>> = OnceLock::new();

/// Installs the process's recorder, unless it has one, and gives each metric its help line.
pub(crate) fn install() {
    HANDLE.get_or_init(|| {
        let handle = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &BUCKETS)
            .ok()?
            .install_recorder()
            .ok()?;
        let kept = handle.clone();
        let upkeep = move || loop {
            thread::sleep(UPKEEP);
            kept.run_upkeep();
        };
        if let Err(error) = thread::Builder::new().name("metrics".into()).spawn(upkeep) {
            tracing::warn!(%error, "histograms will grow between scrapes");
        }
        Some(handle)
    });
    let name = |metric: &str| format!("kube_steady_{metric}");
    COUNTERS
        .iter()
        .for_each(|(metric, help)| describe_counter!(name(metric), *help));
    GAUGES
        .iter()
        .for_each(|(metric, help)| describe_gauge!(name(metric), *help));
    HISTOGRAMS
        .iter()
        .for_each(|(metric, help)| describe_histogram!(name(metric), *help));
}

pub(super) fn render() -> Option<String> {
    HANDLE.get()?.as_ref().map(PrometheusHandle::render)
}
