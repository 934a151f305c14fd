//! Every metric, in one place. Without the feature `metrics` these do nothing.
//!
//! Labels are bounded: a gate's name, and words from this crate's enums. Never a namespace or an
//! object's name.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

use std::time::Duration;

use crate::{Report, gate::Readiness};

pub(crate) fn gate(name: &str, readiness: impl FnOnce() -> Readiness) {
    #[cfg(feature = "metrics")]
    {
        let readiness = readiness();
        for state in crate::gate::State::ALL {
            let current = u8::from(state == readiness.state());
            metrics::gauge!("kube_steady_gate_state", "gate" => name.to_owned(), "state" => state.as_str())
                .set(current);
        }
        if let Some(contact) = readiness.last_contact() {
            let age = contact.elapsed().unwrap_or_default();
            metrics::gauge!("kube_steady_gate_last_contact_age_seconds", "gate" => name.to_owned())
                .set(age);
        }
    }
}

pub(crate) fn cached_objects(name: &str, count: impl FnOnce() -> usize) {
    #[cfg(feature = "metrics")]
    metrics::gauge!("kube_steady_cache_objects", "gate" => name.to_owned()).set(count() as f64);
}

pub(crate) fn relist(name: &str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("kube_steady_cache_relists_total", "gate" => name.to_owned()).increment(1);
}

pub(crate) fn pass(
    reconciler: &'static str,
    result: &'static str,
    took: Duration,
    report: &Report,
) {
    #[cfg(feature = "metrics")]
    {
        metrics::histogram!("kube_steady_pass_duration_seconds", "reconciler" => reconciler, "result" => result).record(took);
        let count = |outcome: &'static str, reason: &'static str, count: usize| {
            let labels = [
                ("reconciler", reconciler),
                ("outcome", outcome),
                ("reason", reason),
            ];
            metrics::counter!("kube_steady_pass_items_total", &labels).increment(count as u64);
        };
        for (reason, total) in report
            .counts()
            .filter(|(reason, _)| *reason != crate::Reason::Failed)
        {
            let planned = reason.is_change() && report.is_dry_run();
            count(
                if planned { "planned" } else { reason.outcome() },
                reason.as_str(),
                total,
            );
        }
        for error in report
            .entries()
            .iter()
            .filter_map(crate::report::Entry::error)
        {
            count("failed", error.kind().as_str(), 1);
        }
    }
}
