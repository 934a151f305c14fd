//! What the passes of all reconcilers have in common: gates, a span, metrics, and one way to end.

use std::{fmt, time::Duration};

use tokio::time::Instant;
use tracing::{Span, field::Empty};

use crate::{
    Entry, Error, ReadinessGate, Report, Result,
    gate::{Gates, Permit},
    internal::telemetry,
};

/// How long a pass waits for a first sync.
pub(crate) const SYNC_WAIT: Duration = Duration::from_secs(30);

/// What a pass is about.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scope<'a> {
    All,
    Namespace(&'a str),
    /// A namespace and a name.
    Object(&'a str, &'a str),
}

impl<'a> Scope<'a> {
    pub(crate) fn namespace(self) -> Option<&'a str> {
        match self {
            Self::All => None,
            Self::Namespace(namespace) | Self::Object(namespace, _) => Some(namespace),
        }
    }
}

impl fmt::Display for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("*"),
            Self::Namespace(namespace) => write!(f, "{namespace}/*"),
            Self::Object(namespace, name) => write!(f, "{namespace}/{name}"),
        }
    }
}

/// The settings that every reconciler has.
#[derive(Clone, Debug, Default)]
pub(crate) struct Controls {
    pub gate: Gates,
    pub dry_run: bool,
}

impl Controls {
    /// Call it just before the write, with no await in between.
    pub(crate) fn permit(&self, namespace: &str) -> Result<Permit> {
        Permit::of(&self.gate.readiness_in(namespace))
    }
}

/// The setters of a reconciler that has a field `controls`.
macro_rules! common_controls {
    () => {
        /// Adds a gate, such as [`Leadership`](crate::leadership::Leadership) or a cache. A pass waits a
        /// bounded time for it to sync, and checks it again just before every write.
        #[must_use]
        pub fn gate(mut self, gate: impl $crate::ReadinessGate + 'static) -> Self {
            self.controls.gate = self.controls.gate.with(gate);
            self
        }

        /// Reads everything and reports what would change, but sends no write.
        #[must_use]
        pub fn dry_run(mut self, dry_run: bool) -> Self {
            self.controls.dry_run = dry_run;
            self
        }
    };
}
pub(crate) use common_controls;

/// One call of a reconciler, from its beginning to its report.
pub(crate) struct Pass {
    pub report: Report,
    pub span: Span,
    reconciler: &'static str,
    started: Instant,
}

impl Pass {
    pub(crate) fn begin(
        reconciler: &'static str,
        scope: impl fmt::Display,
        controls: &Controls,
    ) -> Self {
        let dry_run = controls.dry_run;
        let span = tracing::info_span!(
            "pass",
            reconciler,
            %scope,
            dry_run,
            changed = Empty,
            kept = Empty,
            failed = Empty,
            result = Empty,
        );
        Self {
            report: Report::new(dry_run),
            span,
            reconciler,
            started: Instant::now(),
        }
    }

    /// No failure is only listed in a report: the worst is returned, and carries the report.
    pub(crate) fn end(self, result: Result<()>) -> Result<Report> {
        let Self {
            report,
            span,
            reconciler,
            started,
        } = self;
        let mut failures: Vec<&Entry> = report.entries().iter().collect();
        failures.retain(|entry| entry.error().is_some());
        // Work that runs concurrently ends in any order, and the error should not depend on that.
        failures.sort_by_key(|entry| entry.subject());
        let failures = failures.into_iter().filter_map(Entry::error);
        let error = Error::worst(result.as_ref().err().into_iter().chain(failures));
        let result = error.as_ref().map_or("ok", |error| error.kind().as_str());
        for outcome in ["changed", "kept", "failed"] {
            span.record(outcome, report.total(outcome));
        }
        span.record("result", result);
        match &error {
            // A loop that drops the result must not hide what needs a person.
            Some(error) if error.is_fatal() => {
                tracing::warn!(parent: &span, error = error.message(), "pass ended");
            }
            _ => tracing::debug!(parent: &span, "pass ended"),
        }
        telemetry::pass(reconciler, result, started.elapsed(), &report);
        match error {
            Some(error) => Err(error.with_report(report)),
            None => Ok(report),
        }
    }
}
