//! What a pass did.

mod entry;
mod reason;

use std::{collections::BTreeMap, fmt, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube_runtime::controller::Action;
use serde::{Serialize, Serializer, ser::SerializeMap};

pub use self::{entry::Entry, reason::Reason};
use crate::{Error, Result, internal::condition::condition};

/// What one *pass*, which is one call of a reconciler, changed, what it kept and why, and when to
/// reconcile again.
///
/// A pass in which anything failed returns an [`Error`], and [`Error::report`] then has the report.
/// `Display` prints a summary line, and one line for each entry. `Serialize` gives the same as
/// data.
///
/// Your own code can report in the same way:
///
/// ```
/// # use std::time::Duration;
/// use kube_steady::{Reason, Report};
///
/// let mut report = Report::default();
/// report.push(Reason::Grace, "bucket logs", "it still has objects");
/// report.due_in(Duration::from_secs(30));
/// assert_eq!(report.count(Reason::Grace), 1);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a report says when to come back: return its action()"]
pub struct Report {
    counts: BTreeMap<Reason, usize>,
    entries: Vec<Entry>,
    due: Option<Duration>,
    resync: Option<Duration>,
    dry_run: bool,
}

impl Report {
    /// How many things had this reason.
    pub fn count(&self, reason: Reason) -> usize {
        self.counts.get(&reason).copied().unwrap_or_default()
    }

    /// How many things were changed, for any reason.
    pub fn changed(&self) -> usize {
        self.total("changed")
    }

    /// The entries, one for each thing that was changed or is worth mentioning. Some [`Reason`]s
    /// are only counted, and have no entry.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Whether the changes were only planned.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    /// How long until more work is due, because a grace period ends or the pass deferred something.
    pub fn requeue_after(&self) -> Option<Duration> {
        self.due
    }

    /// What a `reconcile` function should return: a requeue for when more work is due. If the pass
    /// was a sweep, or waits for something that triggers no reconcile, the requeue is after a
    /// minute at the latest.
    pub fn action(&self) -> Action {
        sooner(self.due, self.resync).map_or_else(Action::await_change, Action::requeue)
    }

    /// A status condition of this type: `False` if an entry needs a person, `Unknown` if one is
    /// [waiting](Reason::Waiting), and `True` otherwise.
    ///
    /// Pass the object's current conditions, so that `lastTransitionTime` changes only when the
    /// status does. The message stays the same between passes that have nothing to do, so writing
    /// the condition does not trigger another reconcile.
    pub fn condition(
        &self,
        type_: &str,
        generation: Option<i64>,
        current: &[Condition],
    ) -> Condition {
        let problems: Vec<&Entry> = self
            .entries
            .iter()
            .filter(|it| it.reason.condition_status() != "True")
            .collect();
        let mut lines: Vec<String> = problems.iter().map(ToString::to_string).collect();
        lines.sort();
        let worst = problems
            .iter()
            .map(|it| it.reason)
            .max_by_key(|it| it.severity());
        let reason = worst.map_or("reconciled", Reason::as_str);
        condition(
            type_,
            worst.map_or("True", Reason::condition_status),
            reason,
            &lines.join("; "),
            generation,
            current,
        )
    }

    /// Combines the results of several passes, for a `reconcile` function that calls more than one
    /// reconciler.
    ///
    /// # Errors
    ///
    /// The worst of the passes' errors. That error lists every missing permission, and its
    /// [`report`](Error::report) combines the reports of all the passes.
    pub fn combine(passes: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let mut all = Self::default();
        let mut errors = Vec::new();
        for pass in passes {
            match pass {
                Ok(report) => all.merge(report),
                Err(error) => {
                    all.merge(error.report().cloned().unwrap_or_default());
                    errors.push(error);
                }
            }
        }
        match Error::worst(&errors) {
            Some(error) => Err(error.with_report(all)),
            None => Ok(all),
        }
    }

    pub(crate) fn merge(&mut self, other: Self) {
        for (reason, count) in other.counts {
            self.tally(reason, count);
        }
        self.entries.extend(other.entries);
        self.due = sooner(self.due, other.due);
        self.resync = sooner(self.resync, other.resync);
        self.dry_run |= other.dry_run;
    }

    /// Puts the entries in the order of their subjects. Those of one subject keep their order.
    pub(crate) fn sort_by_subject(&mut self) {
        self.entries.sort_by(|a, b| a.subject.cmp(&b.subject));
    }

    /// An empty report, of a dry run or of a real pass. `default()` is the same as `new(false)`.
    pub fn new(dry_run: bool) -> Self {
        Self {
            dry_run,
            ..Self::default()
        }
    }

    pub(crate) fn tally(&mut self, reason: Reason, count: usize) {
        if count > 0 {
            *self.counts.entry(reason).or_default() += count;
        }
    }

    /// Adds an entry: what happened, to what, and the details. A change is also logged.
    ///
    /// The entries that need a person make up the message of the [`condition`](Self::condition), so
    /// their text should not vary between passes. To fail, return an [`Error`], such as [`Error::blocked`].
    pub fn push(&mut self, reason: Reason, subject: impl Into<String>, detail: impl Into<String>) {
        if reason == Reason::Failed {
            self.due_in(Duration::from_secs(5));
        }
        self.record(Entry {
            reason,
            subject: subject.into(),
            detail: detail.into(),
            error: None,
        });
    }

    pub(crate) fn fail(&mut self, subject: impl Into<String>, error: Error) {
        let detail = error.message().to_owned();
        self.record(Entry {
            reason: Reason::Failed,
            subject: subject.into(),
            detail,
            error: Some(error),
        });
    }

    /// Leaves `subject` to the next pass, which is then due soon.
    pub(crate) fn defer(&mut self, subject: impl Into<String>, why: &str) {
        self.push(Reason::Deferred, subject, why);
        self.due_soon();
    }

    pub(crate) fn due_soon(&mut self) {
        self.due_in(Duration::from_secs(1));
    }

    /// Records that more work is due after `delay`. If this is called several times, the shortest
    /// delay counts.
    pub fn due_in(&mut self, delay: Duration) {
        self.due = sooner(self.due, Some(delay));
    }

    /// Asks for another pass in a minute, although no work is known to be due.
    pub(crate) fn resync(&mut self) {
        self.resync = Some(Duration::from_secs(60));
    }

    pub(crate) fn counts(&self) -> impl Iterator<Item = (Reason, usize)> {
        self.counts.iter().map(|(reason, count)| (*reason, *count))
    }

    pub(crate) fn total(&self, outcome: &str) -> usize {
        self.counts()
            .filter(|(reason, _)| reason.outcome() == outcome)
            .map(|(_, count)| count)
            .sum()
    }

    fn record(&mut self, entry: Entry) {
        // A change is logged as it happens, because a pass that is cancelled returns no report.
        if entry.reason.is_change() {
            let Entry {
                reason,
                subject,
                detail,
                ..
            } = &entry;
            tracing::info!(
                reason = reason.as_str(),
                subject,
                detail,
                dry_run = self.dry_run,
                "changed"
            );
        }
        self.tally(entry.reason, 1);
        self.entries.push(entry);
    }
}

fn sooner(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.into_iter().chain(b).min()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.dry_run {
            f.write_str("dry run: ")?;
        }
        write!(
            f,
            "{} changed, {} kept, {} failed",
            self.changed(),
            self.total("kept"),
            self.total("failed")
        )?;
        let counts: Vec<String> = self
            .counts()
            .map(|(reason, count)| format!("{count} {}", reason.as_str()))
            .collect();
        if !counts.is_empty() {
            write!(f, " ({})", counts.join(", "))?;
        }
        if let Some(due) = self.due {
            write!(f, "; come back in {due:.1?}")?;
        }
        self.entries
            .iter()
            .try_for_each(|entry| write!(f, "\n  {entry}"))
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let counts: BTreeMap<&str, usize> = self
            .counts()
            .map(|(reason, count)| (reason.as_str(), count))
            .collect();
        let mut map = serializer.serialize_map(Some(4))?;
        map.serialize_entry("dryRun", &self.dry_run)?;
        map.serialize_entry("counts", &counts)?;
        map.serialize_entry("entries", &self.entries)?;
        map.serialize_entry(
            "requeueAfterSeconds",
            &self.due.map(|due| due.as_secs_f64()),
        )?;
        map.end()
    }
}

#[cfg(test)]
mod tests;
