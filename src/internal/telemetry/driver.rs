//! The metrics of a driver. They have the one label `driver`, and words from our enums.

use std::{sync::Arc, time::Duration};

#[cfg(feature = "metrics")]
use metrics::{Key, Label, Level, Metadata, SharedString, counter, gauge, with_recorder};

#[cfg(feature = "metrics")]
static METADATA: Metadata<'static> =
    Metadata::new(module_path!(), Level::INFO, Some(module_path!()));

/// The levels of a driver at one moment.
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct DriverGauges {
    pub running: usize,
    pub concurrency: usize,
    /// The keys that wait for a slot, by priority.
    pub queued: [(&'static str, usize); 4],
    /// The keys that wait for a gate or for a cache to apply a write.
    pub held: usize,
    pub unfinished: Duration,
    pub longest: Duration,
}

pub(crate) struct DriverMetrics {
    #[cfg(feature = "metrics")]
    name: SharedString,
    #[cfg(feature = "metrics")]
    keys: MetricKeys,
}

/// The metrics that every reconcile touches. The macros would build and hash each key anew.
#[cfg(feature = "metrics")]
struct MetricKeys {
    adds: Key,
    wait: Key,
    duration: Key,
}

#[cfg(feature = "metrics")]
impl MetricKeys {
    fn new(driver: &Arc<str>) -> Self {
        let key = |metric| Key::from_parts(metric, vec![Label::new("driver", driver.clone())]);
        Self {
            adds: key("kube_steady_queue_adds_total"),
            wait: key("kube_steady_queue_duration_seconds"),
            duration: key("kube_steady_reconcile_duration_seconds"),
        }
    }
}

impl DriverMetrics {
    pub(crate) fn new(name: Arc<str>) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            keys: MetricKeys::new(&name),
            #[cfg(feature = "metrics")]
            name: name.into(),
        }
    }

    pub(crate) fn queued(&self) {
        #[cfg(feature = "metrics")]
        with_recorder(|it| it.register_counter(&self.keys.adds, &METADATA)).increment(1);
    }

    pub(crate) fn retried(&self) {
        #[cfg(feature = "metrics")]
        counter!("kube_steady_queue_retries_total", "driver" => self.name.clone()).increment(1);
    }

    pub(crate) fn started(&self, waited: Duration) {
        #[cfg(feature = "metrics")]
        with_recorder(|it| it.register_histogram(&self.keys.wait, &METADATA)).record(waited);
    }

    pub(crate) fn waited_for_barrier(&self, waited: Duration) {
        #[cfg(feature = "metrics")]
        self.barrier_waits().record(waited);
    }

    #[cfg(feature = "metrics")]
    fn barrier_waits(&self) -> metrics::Histogram {
        metrics::histogram!("kube_steady_barrier_wait_seconds", "driver" => self.name.clone())
    }

    pub(crate) fn finished(&self, result: &'static str, took: Duration) {
        #[cfg(feature = "metrics")]
        {
            let name = self.name.clone();
            counter!("kube_steady_reconciles_total", "driver" => name, "result" => result)
                .increment(1);
            with_recorder(|it| it.register_histogram(&self.keys.duration, &METADATA)).record(took);
        }
    }

    pub(crate) fn levels(&self, read: impl FnOnce() -> DriverGauges) {
        #[cfg(feature = "metrics")]
        {
            // The series must exist before any key has had to wait.
            drop(self.barrier_waits());
            let now = read();
            let name = || self.name.clone();
            let gauge = |metric: &'static str| gauge!(metric, "driver" => name());
            gauge("kube_steady_reconciles_running").set(now.running as f64);
            gauge("kube_steady_reconciles_max").set(now.concurrency as f64);
            gauge("kube_steady_reconciles_unfinished_seconds").set(now.unfinished);
            gauge("kube_steady_reconciles_longest_seconds").set(now.longest);
            gauge("kube_steady_queue_held").set(now.held as f64);
            for (priority, depth) in now.queued {
                gauge!("kube_steady_queue_depth", "driver" => name(), "priority" => priority)
                    .set(depth as f64);
            }
        }
    }
}
