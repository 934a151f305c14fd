//! The labels and annotations that are stored on a child, and on the parent of a Job that runs once. They are in format
//! 1.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::internal::annotations::{self, Format};

/// The label that names the operator which made the child.
pub(super) const OWNER_LABEL: &str = annotations::CHILDREN_LABEL;
/// The label that has the parent's UID.
pub(super) const PARENT_LABEL: &str = "kube-steady/parent";
/// The annotation that holds [`ChildAnnotation`].
pub(super) const CHILD_ANNOTATION: &str = "kube-steady/child";
/// The annotation of a parent that holds its [`Runs`].
pub(super) const RUNS_ANNOTATION: &str = "kube-steady/runs";

/// A parent remembers this many runs, besides those that are still desired.
const MAX_RUNS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ChildAnnotation {
    pub format: Format,
    /// A digest of the desired object that was last written. A create-only child has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The record of which fields the last written object had. See `record.rs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fields: Option<String>,
    /// The kinds that the operator declared at the last write. See `former.rs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kinds: Option<String>,
    /// The ID of the run, on a Job that runs once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
}

/// What a child's annotation holds.
#[derive(Clone, Debug)]
pub(super) enum ParsedAnnotation {
    Valid(ChildAnnotation),
    /// The annotation is missing or garbled, which the next write mends.
    Invalid,
    /// A later release has written the annotation, so this release leaves the child alone.
    OfAnotherFormat,
}

impl ParsedAnnotation {
    pub(super) fn parse(annotation: Option<&str>) -> Self {
        let text = annotation.unwrap_or_default();
        if let Ok(annotation) = annotations::parse(text) {
            return Self::Valid(annotation);
        }
        let format = annotations::parse::<Value>(text)
            .ok()
            .and_then(|it| it["format"].as_u64());
        match format {
            Some(format) if format != u64::from(u32::from(Format)) => Self::OfAnotherFormat,
            _ => Self::Invalid,
        }
    }

    pub(super) fn valid(&self) -> Option<&ChildAnnotation> {
        match self {
            Self::Valid(annotation) => Some(annotation),
            Self::Invalid | Self::OfAnotherFormat => None,
        }
    }
}

/// The Jobs that have finished for one parent, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Runs {
    format: Format,
    runs: Vec<FinishedRun>,
}

#[derive(Serialize, Deserialize)]
struct FinishedRun {
    id: String,
    succeeded: bool,
}

impl Runs {
    pub(super) fn parse(annotation: Option<&str>) -> Result<Self, String> {
        annotation.map_or_else(|| Ok(Self::default()), annotations::parse)
    }

    /// Whether the run has succeeded, or `None` if it has not finished.
    pub(super) fn outcome(&self, id: &str) -> Option<bool> {
        self.runs
            .iter()
            .find(|run| run.id == id)
            .map(|run| run.succeeded)
    }

    /// Adds a run, and forgets the oldest of those that are not among `desired`.
    pub(super) fn add(&mut self, id: &str, succeeded: bool, desired: &[&str]) {
        self.runs.push(FinishedRun {
            id: id.into(),
            succeeded,
        });
        let mut excess = self.runs.len().saturating_sub(MAX_RUNS + desired.len());
        self.runs.retain(|run| {
            let is_forgotten = excess > 0 && !desired.contains(&&*run.id);
            excess -= usize::from(is_forgotten);
            !is_forgotten
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_is_still_desired_is_never_forgotten() {
        let mut runs = Runs::default();
        runs.add("init", true, &["init"]);
        for id in (0..3 * MAX_RUNS).map(|it| it.to_string()) {
            runs.add(&id, true, &["init", &id]);
        }
        assert_eq!(
            (runs.outcome("init"), runs.outcome("0"), runs.runs.len()),
            (Some(true), None, MAX_RUNS + 2)
        );
    }
}
