//! The difference between a stored status and a wanted one, as a JSON patch.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::update::{ConditionSource, StatusUpdate, WantedCondition};
use crate::internal::json::without_nulls;
use crate::write::step::test;

/// What one write changes.
pub(super) struct Plan<'a> {
    /// The top-level fields that differ, with their new values. `null` removes one.
    changes: Map<String, Value>,
    /// The conditions that are new, or whose status or reason moves.
    pub transitions: Vec<&'a WantedCondition>,
    /// Whether nothing changes but the message of an error.
    pub only_rewords_an_error: bool,
    update: &'a StatusUpdate,
    stored: &'a Value,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        stored: &'a Value,
        update: &'a StatusUpdate,
        generation: Option<i64>,
        may_lack_generation: bool,
    ) -> Self {
        let mut changes = Map::new();
        for (name, value) in &update.fields {
            if without_nulls(stored[name].clone()) != *value {
                changes.insert(name.clone(), value.clone());
            }
        }

        let mut only_rewords_an_error = changes.is_empty();
        let mut transitions = Vec::new();
        let mut conditions = stored["conditions"].as_array().cloned().unwrap_or_default();
        let stored_count = conditions.len();
        conditions.retain(|it| {
            !it["type"]
                .as_str()
                .is_some_and(|it| update.removed.contains(it))
        });
        let mut any_condition_differs = conditions.len() < stored_count;
        only_rewords_an_error &= !any_condition_differs;
        for wanted in &update.conditions {
            let position = conditions.iter().position(|it| it["type"] == wanted.type_);
            let old = position.map_or(&Value::Null, |at| &conditions[at]);
            let is_transition = old["status"] != wanted.status || old["reason"] != wanted.reason;
            let observed = old["observedGeneration"].as_i64();
            let has_generation =
                observed == generation || (may_lack_generation && observed.is_none());
            let has_message = old["message"].as_str().unwrap_or_default() == wanted.message;
            if !is_transition && has_generation && has_message {
                continue;
            }
            any_condition_differs = true;
            only_rewords_an_error &=
                !is_transition && has_generation && wanted.source == ConditionSource::Error;
            if is_transition {
                transitions.push(wanted);
            }
            let new = next_condition(old, wanted, generation);
            match position {
                Some(at) => conditions[at] = new,
                None => conditions.push(new),
            }
        }
        if any_condition_differs {
            changes.insert("conditions".into(), conditions.into());
        }
        Self {
            changes,
            transitions,
            only_rewords_an_error,
            update,
            stored,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// The `test` operations of the patch. They fail if anyone has changed a field that we set, the conditions or
    /// `observedGeneration`.
    pub(super) fn tests(&self) -> Vec<Value> {
        if !self.stored.is_object() {
            return vec![test("/status", Value::Null)];
        }
        let ours = self.update.fields.keys().map(String::as_str);
        let names: BTreeSet<&str> = ours.chain(["conditions", "observedGeneration"]).collect();
        names
            .into_iter()
            .map(|name| test(&path(name), self.stored[name].clone()))
            .collect()
    }

    pub(super) fn operations(&self) -> Vec<Value> {
        let mut operations = Vec::new();
        if !self.stored.is_object() {
            operations.push(json!({"op": "add", "path": "/status", "value": {}}));
        }
        for (name, value) in &self.changes {
            operations.push(match value {
                Value::Null => json!({"op": "remove", "path": path(name)}),
                value => json!({"op": "add", "path": path(name), "value": value}),
            });
        }
        operations
    }

    /// The paths of the fields that were sent, and that the server's `answer` lacks.
    pub(super) fn pruned_from(&self, answer: &Value) -> BTreeSet<String> {
        let mut pruned = BTreeSet::new();
        for (name, sent) in &self.changes {
            find_pruned(sent, &answer[name], &format!("status.{name}"), &mut pruned);
        }
        pruned
    }
}

fn next_condition(old: &Value, wanted: &WantedCondition, generation: Option<i64>) -> Value {
    let mut new = old.as_object().cloned().unwrap_or_default();
    if old["status"] != wanted.status || old["lastTransitionTime"].is_null() {
        // The server stores whole seconds.
        let now = format!("{:.0}", Timestamp::now());
        new.insert("lastTransitionTime".into(), now.into());
    }
    new.insert("type".into(), wanted.type_.clone().into());
    new.insert("status".into(), wanted.status.clone().into());
    new.insert("reason".into(), wanted.reason.clone().into());
    new.insert("message".into(), wanted.message.clone().into());
    match generation {
        Some(generation) => new.insert("observedGeneration".into(), generation.into()),
        None => new.remove("observedGeneration"),
    };
    new.into()
}

/// The JSON pointer to a field of the status.
fn path(name: &str) -> String {
    format!("/status/{}", name.replace('~', "~0").replace('/', "~1"))
}

fn find_pruned(sent: &Value, stored: &Value, path: &str, pruned: &mut BTreeSet<String>) {
    match (sent, stored) {
        (sent, Value::Null) if !is_zero(sent) => drop(pruned.insert(path.to_owned())),
        (Value::Object(sent), Value::Object(_)) => {
            for (name, field) in sent {
                find_pruned(field, &stored[name], &format!("{path}.{name}"), pruned);
            }
        }
        (Value::Array(sent), Value::Array(stored)) if sent.len() == stored.len() => {
            for (sent, stored) in sent.iter().zip(stored) {
                find_pruned(sent, stored, &format!("{path}[]"), pruned);
            }
        }
        _ => {}
    }
}

/// The built-in kinds leave out a field that has its zero value, and lose nothing by that.
fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}
