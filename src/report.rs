//! What a pass did.

use std::{collections::BTreeMap, fmt, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube_runtime::controller::Action;
use serde::{Serialize, Serializer, ser::SerializeMap};

use crate::{Error, Result, internal::condition::condition};

/// What happened to one token, key or copy, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Changed: a key or copy was made.
    Created,
    /// Changed: it was brought up to date, in place.
    Updated,
    /// Changed: an object that an earlier controller wrote was taken over.
    Adopted,
    /// Changed: a copy was deleted and made again, because an immutable field differed.
    Recreated,
    /// Changed: an unused key began its grace period.
    Marked,
    /// Changed: a token was revoked, a key removed, or a copy deleted.
    Removed,
    /// Changed: something that is needed was missing, and was put back.
    Restored,
    /// Kept: all is as it should be. These are only counted, and have no [`Entry`].
    Current,
    /// Kept: its grace period has not ended.
    Grace,
    /// Kept: the key is no longer desired, but something still uses it.
    InUse,
    /// Kept: left for the next pass, by the budget, the cap, or a concurrent change.
    Deferred,
    /// Kept: the token names no pod, or an impossible one. Only counted.
    NoPod,
    /// Kept: its namespace is outside the scope. Only counted, for tokens.
    OutOfScope,
    /// Kept: the rule cannot tell whether the copy belongs.
    CannotTell,
    /// Kept: the namespace is terminating or gone, so nothing can be created in it.
    NamespaceClosed,
    /// Kept, and needs a person: the name is taken by another object or another source.
    NameTaken,
    /// Kept, and needs a person: the copy differs in a field that cannot change.
    Immutable,
    /// Kept, and needs a person: pods require a key that the object lacks.
    Missing,
    /// Failed, and so kept. See [`Entry::error`].
    Failed,
}

impl Reason {
    /// Whether this stands for a write (or, in a dry run, for one that would be made).
    pub fn is_change(self) -> bool {
        self < Self::Current
    }

    /// The reason in `snake_case`, as in metric labels and serialized reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Updated => "updated",
            Self::Adopted => "adopted",
            Self::Recreated => "recreated",
            Self::Marked => "marked",
            Self::Removed => "removed",
            Self::Restored => "restored",
            Self::Current => "current",
            Self::Grace => "grace",
            Self::InUse => "in_use",
            Self::Deferred => "deferred",
            Self::NoPod => "no_pod",
            Self::OutOfScope => "out_of_scope",
            Self::CannotTell => "cannot_tell",
            Self::NamespaceClosed => "namespace_closed",
            Self::NameTaken => "name_taken",
            Self::Immutable => "immutable",
            Self::Missing => "missing",
            Self::Failed => "failed",
        }
    }

    pub(crate) fn outcome(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            _ if self.is_change() => "changed",
            _ => "kept",
        }
    }

    fn needs_attention(self) -> bool {
        self >= Self::NameTaken
    }
}

/// One line of a [`Report`].
#[derive(Clone, Debug)]
pub struct Entry {
    reason: Reason,
    subject: String,
    detail: String,
    error: Option<Error>,
}

impl Entry {
    /// What happened.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// To what: a token's id, a key's name, or a copy's `namespace/name`.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// The particulars, for a person: which pod is gone, who holds the key, where the copy is from.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// The error, if the reason is [`Reason::Failed`].
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}: {}",
            self.reason.as_str(),
            self.subject,
            self.detail
        )
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("reason", self.reason.as_str())?;
        map.serialize_entry("subject", &self.subject)?;
        map.serialize_entry("detail", &self.detail)?;
        if let Some(error) = &self.error {
            map.serialize_entry("error", error.kind().as_str())?;
        }
        map.end()
    }
}

/// What one pass of a reconciler changed, what it kept and why, and when to come back.
///
/// A pass in which anything failed returns an [`Error`], whose [`report`](Error::report) this is.
/// `Display` prints a summary line and one line an entry; `Serialize` gives the same as data.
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

    /// Everything that is worth a line. See [`Reason`] for what is only counted.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Whether the changes were only planned.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    /// When work falls due: a grace period ends, or the pass left something for the next.
    pub fn requeue_after(&self) -> Option<Duration> {
        self.due
    }

    /// What a `reconcile` function should return: a requeue when work falls due, and after a minute
    /// at the latest if the pass was a sweep or waits on something that sends no event.
    pub fn action(&self) -> Action {
        sooner(self.due, self.resync).map_or_else(Action::await_change, Action::requeue)
    }

    /// A status condition of this type: `True`, unless an entry needs a person.
    ///
    /// Pass the object's current conditions: `lastTransitionTime` moves only when the status does.
    /// The message holds nothing that varies between converged passes, so that writing the result
    /// does not trigger another reconcile.
    pub fn condition(
        &self,
        type_: &str,
        generation: Option<i64>,
        current: &[Condition],
    ) -> Condition {
        let problems: Vec<&Entry> = self
            .entries
            .iter()
            .filter(|it| it.reason.needs_attention())
            .collect();
        let mut lines: Vec<String> = problems.iter().map(ToString::to_string).collect();
        lines.sort();
        let worst = problems.iter().map(|it| it.reason).max();
        let reason = worst.map_or("reconciled", Reason::as_str);
        condition(
            type_,
            worst.is_none(),
            reason,
            &lines.join("; "),
            generation,
            current,
        )
    }

    /// Makes one outcome of several passes, for a `reconcile` function that makes more than one.
    ///
    /// # Errors
    ///
    /// The worst of their errors, with every missing right, and with all the reports as its own.
    pub fn combine(passes: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let (mut all, mut errors) = (Self::default(), Vec::new());
        for pass in passes {
            all.merge(pass.unwrap_or_else(|error| {
                errors.push_mut(error).report().cloned().unwrap_or_default()
            }));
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

    pub(crate) fn new(dry_run: bool) -> Self {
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

    pub(crate) fn push(
        &mut self,
        reason: Reason,
        subject: impl Into<String>,
        detail: impl Into<String>,
    ) {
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

    pub(crate) fn due_in(&mut self, delay: Duration) {
        self.due = sooner(self.due, Some(delay));
    }

    /// Asks for another look, though no work is known to be due.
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
        // Logged as it happens: a pass that is cancelled returns no report.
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
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ErrorKind;

    fn sample() -> Report {
        let mut report = Report::new(true);
        report.push(Reason::Removed, "t1", "pod a/b is gone");
        report.tally(Reason::Current, 2);
        let mut other = Report::default();
        other.fail("t2", Error::new(ErrorKind::Timeout, "slow"));
        other.due_in(Duration::from_secs(9));
        other.due_in(Duration::from_secs(12));
        report.merge(other);
        report
    }

    #[test]
    fn prints_a_summary_and_a_line_an_entry() {
        let expected = "dry run: 1 changed, 2 kept, 1 failed (1 removed, 2 current, 1 failed); come back in 9.0s\n  \
                        removed t1: pod a/b is gone\n  failed t2: slow";
        assert_eq!(sample().to_string(), expected);
    }

    #[test]
    fn several_passes_combine_into_the_worst_error_with_all_that_was_done() {
        assert_eq!(
            Report::combine([Ok(sample()), Ok(sample())])
                .unwrap()
                .changed(),
            2
        );
        let failed = |kind| Err(Error::new(kind, "").with_report(sample()));
        let error = Report::combine([
            failed(ErrorKind::Timeout),
            Ok(sample()),
            failed(ErrorKind::Halted),
        ])
        .unwrap_err();
        assert_eq!(
            (error.kind(), error.report().unwrap().changed()),
            (ErrorKind::Halted, 3)
        );
    }

    #[test]
    fn serializes_as_plain_data() {
        let expected = json!({
            "dryRun": true,
            "counts": {"removed": 1, "current": 2, "failed": 1},
            "entries": [
                {"reason": "removed", "subject": "t1", "detail": "pod a/b is gone"},
                {"reason": "failed", "subject": "t2", "detail": "slow", "error": "timeout"},
            ],
            "requeueAfterSeconds": 9.0,
        });
        assert_eq!(serde_json::to_value(sample()).unwrap(), expected);
    }

    #[test]
    fn the_action_is_the_sooner_of_due_work_and_a_resync() {
        let mut report = Report::default();
        assert_eq!(report.action(), Action::await_change());
        report.resync();
        assert_eq!(
            (report.action(), report.requeue_after()),
            (Action::requeue(Duration::from_secs(60)), None)
        );
        report.merge(sample());
        assert_eq!(report.action(), Action::requeue(Duration::from_secs(9)));
    }

    #[test]
    fn the_condition_is_false_only_when_a_person_is_needed() {
        let mut report = Report::default();
        report.push(Reason::NamespaceClosed, "a/x", "terminating");
        assert_eq!(report.condition("Synced", None, &[]).status, "True");
        report.push(Reason::NameTaken, "b/x", "taken");
        let condition = report.condition("Synced", None, &[]);
        assert_eq!(
            (&*condition.status, &*condition.reason),
            ("False", "NameTaken")
        );
        assert_eq!(condition.message, "name_taken b/x: taken");
    }
}
