//! What the passes of all reconcilers have in common: gates, a span, metrics, and one way to end. A pass is one
//! call of a reconciler.

use std::{fmt, time::Duration};

use tokio::time::Instant;
use tracing::{Span, field::Empty};

use crate::{Entry, Error, Report, Result, gate::Controls, internal::telemetry, scope::Scope};

/// How long a pass waits for a first sync.
pub(crate) const SYNC_WAIT: Duration = Duration::from_secs(30);

/// What a pass is about.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Extent<'a> {
    All,
    Namespace(&'a str),
    /// A namespace and a name.
    Object(&'a str, &'a str),
}

impl<'a> Extent<'a> {
    pub(crate) fn namespace(self) -> Option<&'a str> {
        match self {
            Self::All => None,
            Self::Namespace(namespace) | Self::Object(namespace, _) => Some(namespace),
        }
    }
}

impl fmt::Display for Extent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("*"),
            Self::Namespace(namespace) => write!(f, "{namespace}/*"),
            Self::Object(namespace, name) => write!(f, "{namespace}/{name}"),
        }
    }
}

/// One call of a reconciler, from its beginning to its report.
pub(crate) struct Pass<'a> {
    controls: &'a Controls,
    pub report: Report,
    pub span: Span,
    reconciler: &'static str,
    started: Instant,
}

impl<'a> Pass<'a> {
    pub(crate) fn begin(
        reconciler: &'static str,
        scope: impl fmt::Display,
        controls: &'a Controls,
    ) -> Self {
        let dry_run = controls.is_dry_run();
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
            controls,
            report: Report::new(dry_run),
            span,
            reconciler,
            started: Instant::now(),
        }
    }

    /// Ends the pass. A failure is never only listed in the report: the worst one is returned as the error, which
    /// carries the report.
    pub(crate) fn end(self, result: Result<()>) -> Result<Report> {
        let Self {
            controls,
            mut report,
            span,
            reconciler,
            started,
        } = self;
        // A piece that was made from an operator's client learns of the dry run with its first request.
        report.merge(Report::new(controls.is_dry_run()));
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
        span.in_scope(|| controls.kept_log.write(&report));
        match &error {
            // A fatal error is logged here, so that a caller which drops the result does not hide it.
            Some(error) if error.is_fatal() => {
                tracing::warn!(parent: &span, error = error.message(), "pass ended");
            }
            _ => tracing::debug!(parent: &span, "pass ended"),
        }
        telemetry::pass(reconciler, result, started.elapsed(), &report);
        match error {
            Some(error) => {
                Scope::note_error(&error);
                // A driver's backoff must not delay the end of a grace period.
                report
                    .requeue_after()
                    .inspect(|due| Scope::note_recheck(*due));
                Err(error.with_report(report))
            }
            None => Ok(report),
        }
    }
}
