//! What a caller wants a status to say.

use std::{any::Any, collections::BTreeMap, fmt};

use serde::Serialize;
use serde_json::Value;

use crate::{
    Error, ErrorKind, Report, Result,
    error::find_within,
    internal::{condition::MAX_MESSAGE, json::without_nulls},
};

/// Conditions and other fields to set in one write. Whatever it does not name stays.
///
/// ```
/// use kube_steady::write::StatusUpdate;
///
/// let update = StatusUpdate::new()
///     .condition("Available", false, "RollingOut", "1 of 3 pods is ready")
///     .field("readyReplicas", 1);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use = "nothing is written until StatusWriter::set"]
pub struct StatusUpdate {
    pub(super) conditions: Vec<WantedCondition>,
    pub(super) fields: BTreeMap<String, Value>,
    /// Bad input that a setter has met.
    pub(super) invalid: Option<String>,
}

/// A condition, without the fields that the writer fills in.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct WantedCondition {
    pub type_: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    Caller,
    Report,
    Error,
}

impl StatusUpdate {
    /// An update that sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a condition of your own. `status` is `true`, `false`, or `None` for `Unknown`, and
    /// `reason` is a word in `CamelCase`.
    ///
    /// Keep times and counters out of `message`: each change is a write, and so another reconcile.
    pub fn condition(
        self,
        type_: impl Into<String>,
        status: impl Into<Option<bool>>,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        let status = match status.into() {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        self.with(WantedCondition {
            type_: type_.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            source: Source::Caller,
        })
    }

    /// Sets a condition from the outcome of a pass, as [`Report::condition`] and
    /// [`Error::condition`] make it. An error of another type gives the reason `Failed`, with its
    /// text as the message.
    ///
    /// A [`Conflict`](ErrorKind::Conflict) or [`NotLeader`](ErrorKind::NotLeader) says nothing about
    /// the object, and leaves the condition as it is.
    pub fn outcome<E: fmt::Debug + fmt::Display + 'static>(
        self,
        type_: impl Into<String>,
        outcome: &Result<Report, E>,
    ) -> Self {
        let type_ = type_.into();
        let (condition, source) = match outcome {
            Ok(report) => (report.condition(&type_, None, &[]), Source::Report),
            Err(error) if says_nothing(error) => return self,
            Err(error) => match (error as &dyn Any).downcast_ref::<Error>() {
                Some(ours) => (ours.condition(&type_, None, &[]), Source::Error),
                None => {
                    return self.with(WantedCondition {
                        type_,
                        status: "False".into(),
                        reason: "Failed".into(),
                        message: format!("{error:#}"),
                        source: Source::Error,
                    });
                }
            },
        };
        self.with(WantedCondition {
            type_,
            status: condition.status,
            reason: condition.reason,
            message: condition.message,
            source,
        })
    }

    /// Replaces a top-level field of the status, other than `conditions`. `None` removes it.
    pub fn field(mut self, name: impl Into<String>, value: impl Serialize) -> Self {
        let name = name.into();
        match serde_json::to_value(value) {
            _ if name == "conditions" => {
                self.invalid = Some("set conditions with condition(), not field()".into());
            }
            Ok(value) => drop(self.fields.insert(name, without_nulls(value))),
            Err(_) => self.invalid = Some(format!("the field {name:?} does not serialize as JSON")),
        }
        self
    }

    fn with(mut self, mut condition: WantedCondition) -> Self {
        if condition.type_.is_empty() || condition.reason.is_empty() {
            self.invalid = Some("a condition needs a type and a reason".into());
        }
        let message = &mut condition.message;
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        self.conditions.retain(|it| it.type_ != condition.type_);
        self.conditions.push(condition);
        self
    }
}

/// Whether an error, wrapped or not, only means that this pass was not the one to do the work.
fn says_nothing(error: &dyn fmt::Debug) -> bool {
    let kind = find_within(error).map(|ours| ours.kind);
    matches!(kind, Some(ErrorKind::Conflict | ErrorKind::NotLeader))
}
