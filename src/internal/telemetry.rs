//! Every metric. Without the feature `metrics` these do nothing.
//!
//! The values of labels are bounded: a gate's name, and words from this crate's enums. A namespace or an object's
//! name is never a label value.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

mod driver;

use std::time::{Duration, SystemTime};

#[cfg(feature = "metrics")]
use metrics::{counter, gauge, histogram};

pub(crate) use self::driver::{DriverGauges, DriverMetrics};
use crate::Report;

/// The state of a gate at one moment.
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct GateLevels {
    /// The name of each state, and whether the gate is in it.
    pub states: [(&'static str, bool); 5],
    pub last_contact: Option<SystemTime>,
}

pub(crate) fn gate(name: &str, read: impl FnOnce() -> GateLevels) {
    #[cfg(feature = "metrics")]
    {
        let levels = read();
        for (state, is_present) in levels.states {
            gauge!("kube_steady_gate_state", "gate" => name.to_owned(), "state" => state)
                .set(u8::from(is_present));
        }
        if let Some(contact) = levels.last_contact {
            let age = contact.elapsed().unwrap_or_default();
            gauge!("kube_steady_gate_last_contact_age_seconds", "gate" => name.to_owned()).set(age);
        }
    }
}

pub(crate) fn cached_objects(name: &str, count: impl FnOnce() -> usize) {
    #[cfg(feature = "metrics")]
    gauge!("kube_steady_cache_objects", "gate" => name.to_owned()).set(count() as f64);
}

pub(crate) fn relist(name: &str) {
    #[cfg(feature = "metrics")]
    counter!("kube_steady_cache_relists_total", "gate" => name.to_owned()).increment(1);
}

pub(crate) fn unreadable(name: &str) {
    #[cfg(feature = "metrics")]
    counter!("kube_steady_cache_unreadable_total", "gate" => name.to_owned()).increment(1);
}

pub(crate) fn leader(name: &str, is_leader: bool) {
    #[cfg(feature = "metrics")]
    gauge!("kube_steady_leader", "gate" => name.to_owned()).set(u8::from(is_leader));
}

/// `code` is `None` if no answer came.
pub(crate) fn request(verb: &'static str, code: Option<http::StatusCode>) {
    #[cfg(feature = "metrics")]
    {
        let code = code
            .as_ref()
            .map_or("none", http::StatusCode::as_str)
            .to_owned();
        counter!("kube_steady_requests_total", "verb" => verb, "code" => code).increment(1);
    }
}

pub(crate) fn barrier_timeout() {
    #[cfg(feature = "metrics")]
    counter!("kube_steady_barrier_timeouts_total").increment(1);
}

pub(crate) fn pass(
    reconciler: &'static str,
    result: &'static str,
    took: Duration,
    report: &Report,
) {
    #[cfg(feature = "metrics")]
    {
        let labels = [("reconciler", reconciler), ("result", result)];
        histogram!("kube_steady_pass_duration_seconds", &labels).record(took);

        let count = |outcome: &'static str, reason: &'static str, count: usize| {
            let labels = [
                ("reconciler", reconciler),
                ("outcome", outcome),
                ("reason", reason),
            ];
            counter!("kube_steady_pass_items_total", &labels).increment(count as u64);
        };
        for (reason, total) in report.counts() {
            if reason.is_change() && report.is_dry_run() {
                count("planned", reason.as_str(), total);
            } else if reason != crate::Reason::Failed {
                count(reason.outcome(), reason.as_str(), total);
            }
        }
        // A failure is counted by its error's kind, which says more than its reason.
        for error in report.entries().iter().filter_map(crate::Entry::error) {
            count("failed", error.kind().as_str(), 1);
        }
    }
}
