//! Turns an edit of a typed status into the top-level fields that it changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    Error, Result,
    internal::{json::without_nulls, text::decode_failure},
};

type StatusFields = Map<String, Value>;

/// Takes a stored status, and returns it as its Rust type serializes it before the edit and after the edit.
type OnJson =
    dyn Fn(StatusFields) -> serde_json::Result<(StatusFields, StatusFields)> + Send + Sync;

#[derive(Clone)]
pub(super) struct Edit(Arc<OnJson>);

impl Edit {
    pub(super) fn new<S: Default + Serialize + DeserializeOwned>(
        edit: impl Fn(&mut S) + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |stored| {
            // A status that has only conditions so far lacks the fields that the type requires.
            let mut whole = fields_of(&S::default())?;
            whole.extend(stored);
            let mut status: S = serde_json::from_value(whole.into())?;
            let before = fields_of(&status)?;
            edit(&mut status);
            Ok((before, fields_of(&status)?))
        }))
    }

    /// Runs the edit on `stored` with the fields in `wanted` already applied, and adds the fields that it changes to
    /// `wanted`. `null` removes a field.
    pub(super) fn apply(&self, stored: &Value, wanted: &mut BTreeMap<String, Value>) -> Result<()> {
        let mut current = stored.as_object().cloned().unwrap_or_default();
        current.extend(wanted.clone());
        current.retain(|_, value| !value.is_null());
        let (mut before, mut after) = (self.0)(current.clone()).map_err(|error| {
            Error::invalid(format!(
                "invalid status: it does not fit the type that edit() was given: {}",
                decode_failure(&error)
            ))
        })?;
        if before.remove("conditions") != after.remove("conditions") {
            return Err(Error::invalid(
                "invalid status: set conditions with condition(), not edit()",
            ));
        }
        let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
        for name in names {
            let stored = current.get(name);
            // A count of 0 and an empty list must still appear, since a schema may require them.
            if stored.is_none() || before.get(name) != after.get(name) {
                let value = with_changes(stored, before.get(name), after.get(name));
                wanted.insert(name.clone(), value.unwrap_or_default());
            }
        }
        Ok(())
    }
}

/// `after`, with the fields of `stored` that the type does not know. Those are the ones that `before` lacks.
fn with_changes(
    stored: Option<&Value>,
    before: Option<&Value>,
    after: Option<&Value>,
) -> Option<Value> {
    let (Some(Value::Object(stored)), Some(Value::Object(before)), Some(Value::Object(after))) =
        (stored, before, after)
    else {
        return after.cloned();
    };
    let mut merged = stored.clone();
    merged.retain(|name, value| !before.contains_key(name) && !value.is_null());
    for (name, value) in after {
        merged.extend(
            with_changes(stored.get(name), before.get(name), Some(value))
                .map(|it| (name.clone(), it)),
        );
    }
    Some(merged.into())
}

fn fields_of(status: &impl Serialize) -> serde_json::Result<StatusFields> {
    serde_json::from_value(without_nulls(serde_json::to_value(status)?))
}

impl PartialEq for Edit {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Edit")
    }
}
