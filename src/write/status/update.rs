//! What a caller wants a status to say.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::edit::Edit;

use crate::{
    Error, ErrorKind, Report, Result,
    internal::{
        condition::{MAX_MESSAGE, condition},
        json::without_nulls,
        redact,
    },
    scope::Scope,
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
    pub(super) edits: Vec<Edit>,
    /// The types of the conditions to remove.
    pub(super) removed: BTreeSet<String>,
    /// The types of the conditions that get no Event.
    pub(super) quiet: BTreeSet<String>,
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
    pub source: ConditionSource,
    /// Whether it reports a pass that lost a race with another writer, or with a cache's first sync.
    pub is_conflict: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ConditionSource {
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
            source: ConditionSource::Caller,
            is_conflict: false,
        })
    }

    /// Sets a condition from the outcome of a pass, as [`Report::condition`] and
    /// [`Error::condition`] make it. An error of another type gives the reason `Failed`, with its
    /// text as the message.
    ///
    /// [`NotLeader`](ErrorKind::NotLeader) says nothing about the object, and leaves the condition as it is. So do a
    /// [`Conflict`](ErrorKind::Conflict) and a cache that is [`NotReady`](ErrorKind::NotReady), until they have kept
    /// coming back for 10 s. These three kinds are recognized inside your own error type too, within a reconcile's
    /// [scope](crate::scope).
    pub fn outcome<E: fmt::Debug + fmt::Display + 'static>(
        self,
        type_: impl Into<String>,
        outcome: &Result<Report, E>,
    ) -> Self {
        let type_ = type_.into();
        let error = match outcome {
            Ok(report) => {
                return self.with(WantedCondition::of(
                    report.condition(&type_, None, &[]),
                    ConditionSource::Report,
                ));
            }
            Err(error) => error,
        };
        let ours = Scope::recognize(error);
        if ours
            .as_ref()
            .is_some_and(|it| it.kind() == ErrorKind::NotLeader)
        {
            return self;
        }
        let condition = match (error as &dyn Any).downcast_ref::<Error>() {
            Some(ours) => ours.condition(&type_, None, &[]),
            None => condition(
                &type_,
                "False",
                Scope::current()
                    .and_then(|it| it.blocked(error))
                    .as_ref()
                    .map_or("failed", |it| &it.reason),
                &redact::text(&format!("{error:#}")),
                None,
                &[],
            ),
        };
        self.with(WantedCondition {
            is_conflict: ours.is_some_and(|it| it.is_race() || it.kind() == ErrorKind::NotReady),
            ..WantedCondition::of(condition, ConditionSource::Error)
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

    /// Edits the status as its own Rust type. What `edit` changes is written, and so is any field that the type
    /// always serializes and the stored status lacks. Fields that the type does not know stay, at any depth outside
    /// a list. Set `conditions` with the other methods.
    ///
    /// ```
    /// # use k8s_openapi::api::apps::v1::DeploymentStatus;
    /// let ready = 2;
    /// let update = kube_steady::write::StatusUpdate::new().edit(move |status: &mut DeploymentStatus| status.ready_replicas = Some(ready));
    /// ```
    ///
    /// `edit` gets the newest status that is known, and runs again if someone else writes the status meanwhile.
    pub fn edit<S: Default + Serialize + DeserializeOwned>(
        mut self,
        edit: impl Fn(&mut S) + Send + Sync + 'static,
    ) -> Self {
        self.edits.push(Edit::new(edit));
        self
    }

    /// Removes the condition `type_`, if the status has it.
    pub fn remove_condition(mut self, type_: impl Into<String>) -> Self {
        let type_ = type_.into();
        self.conditions.retain(|it| it.type_ != type_);
        self.removed.insert(type_);
        self
    }

    /// Publishes no Event when the condition `type_` changes.
    pub fn without_event(mut self, type_: impl Into<String>) -> Self {
        self.quiet.insert(type_.into());
        self
    }

    /// This update, with the fields that its edits change in `stored`.
    pub(super) fn for_status(&self, stored: &Value) -> Result<Self> {
        let mut update = self.clone();
        for edit in std::mem::take(&mut update.edits) {
            edit.apply(stored, &mut update.fields)?;
        }
        Ok(update)
    }

    fn with(mut self, mut condition: WantedCondition) -> Self {
        if condition.type_.is_empty() || condition.reason.is_empty() {
            self.invalid = Some("a condition needs a type and a reason".into());
        }
        let message = &mut condition.message;
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        self.conditions.retain(|it| it.type_ != condition.type_);
        self.removed.remove(&condition.type_);
        self.conditions.push(condition);
        self
    }
}

impl WantedCondition {
    fn of(condition: Condition, source: ConditionSource) -> Self {
        Self {
            type_: condition.type_,
            status: condition.status,
            reason: condition.reason,
            message: condition.message,
            source,
            is_conflict: false,
        }
    }
}
