//! Finds the desired fields that someone else has changed or removed.
//!
//! A comparison of values would mistake defaults, canonical quantities and the changes of webhooks for drift. So the
//! check uses `managedFields`. When someone edits or removes a field, the server takes that field out of our entry, so
//! a desired field that is missing from the entry has really drifted. We say that a manager *holds* the fields in its
//! entry.

use serde_json::Value;

use super::fields::{self, is_leaf};

/// A desired field that is not as we left it.
#[derive(Debug, Hash, PartialEq)]
pub(super) struct Difference {
    pub path: String,
    pub live: Value,
}

/// What the comparison of one child needs to know.
pub(super) struct DriftCheck<'a> {
    /// The field sets of the other managers.
    pub others: Vec<&'a Value>,
    /// An apply records every field that it sends, and a create only those that the server stores.
    pub was_applied: bool,
    /// For a built-in kind, the server stores nothing for most of Go's zero values.
    pub drops_zeros: bool,
}

#[derive(Clone, Copy)]
enum PathSegment<'a> {
    Field(&'a str),
    /// The name of the item's entry in a field set.
    Item(&'a str),
}

struct DriftWalk<'a> {
    comparison: &'a DriftCheck<'a>,
    path: Vec<PathSegment<'a>>,
    found: Vec<Difference>,
}

impl DriftCheck<'_> {
    /// `ours` is the set of the fields that we hold.
    pub(super) fn differences(
        &self,
        ours: &Value,
        desired: &Value,
        live: &Value,
    ) -> Vec<Difference> {
        let mut walk = DriftWalk {
            comparison: self,
            path: Vec::new(),
            found: Vec::new(),
        };
        match desired.as_object() {
            Some(desired) if !is_leaf(ours) => walk.compare_fields(ours, desired, live),
            _ => walk.note(&Value::Null),
        }
        walk.found
    }
}

impl<'a> DriftWalk<'a> {
    fn compare(&mut self, ours: &'a Value, desired: &'a Value, live: &Value) {
        match desired {
            Value::Object(desired) if !is_leaf(ours) => self.compare_fields(ours, desired, live),
            // In a field set, an atomic map looks the same as a map whose entries other managers have all taken over.
            // So compare the values.
            Value::Object(_) if !contains(live, desired, self.comparison.drops_zeros) => {
                self.note(live)
            }
            Value::Array(desired) if !is_leaf(ours) => self.compare_items(ours, desired, live),
            Value::Array(desired) if !desired.is_empty() && live.is_null() => self.note(live),
            _ => {}
        }
    }

    fn compare_fields(
        &mut self,
        ours: &'a Value,
        desired: &'a serde_json::Map<String, Value>,
        live: &Value,
    ) {
        for (name, desired) in desired {
            self.path.push(PathSegment::Field(name));
            match fields::field(ours, name) {
                Some(ours) => self.compare(ours, desired, &live[name]),
                None if self.needs_no_holder(desired, &live[name]) => {}
                None => self.note(&live[name]),
            }
            self.path.pop();
        }
    }

    fn compare_items(&mut self, ours: &'a Value, desired: &'a [Value], live: &Value) {
        let items = fields::items(ours);
        let names = fields::key_names(&items);
        let Some(entries): Option<Vec<_>> =
            fields::entries_for(&items, desired).into_iter().collect()
        else {
            return self.note(live);
        };
        let live_items: Vec<&Value> = live.as_array().into_iter().flatten().collect();
        let keys: Vec<&Value> = entries.iter().map(|it| &it.key).collect();
        let positions = fields::pair(&names, &keys, &live_items);
        // The order of variables and of init containers has a meaning, and a change of order does not show in
        // `managedFields`.
        if !names.is_empty() && !positions.iter().flatten().is_sorted() {
            self.note(live);
        }
        for ((desired, entry), at) in desired.iter().zip(entries).zip(positions) {
            self.path.push(PathSegment::Item(entry.name));
            self.compare(
                entry.set,
                desired,
                at.map_or(&Value::Null, |at| live_items[at]),
            );
            self.path.pop();
        }
    }

    /// Whether the field at the present path is as desired although we do not hold it.
    fn needs_no_holder(&mut self, desired: &'a Value, live: &Value) -> bool {
        if matches!(
            self.path[..],
            [PathSegment::Field("apiVersion" | "kind")]
                | [
                    PathSegment::Field("metadata"),
                    PathSegment::Field("name" | "namespace")
                ]
        ) {
            return true;
        }
        let is_omitted = !self.comparison.was_applied && live.is_null();
        match desired {
            // Nobody holds an empty list whose items have keys, and what others add to such a list stays.
            Value::Array(items) => {
                items.is_empty() && (live.is_null() || live == desired || self.others_hold_parts())
            }
            Value::Object(fields) if fields.is_empty() => {
                is_omitted || live == desired || self.others_hold_parts()
            }
            Value::Object(fields) => fields.iter().all(|(name, desired)| {
                self.path.push(PathSegment::Field(name));
                let needs_none = self.needs_no_holder(desired, &live[name]);
                self.path.pop();
                needs_none
            }),
            _ => is_omitted && is_zero(desired),
        }
    }

    /// Whether another manager holds a part of the field at the present path, which shows that the field is not atomic.
    fn others_hold_parts(&self) -> bool {
        self.comparison.others.iter().any(|set| {
            let here = self.path.iter().try_fold(*set, |set, step| match step {
                PathSegment::Field(name) => fields::field(set, name),
                PathSegment::Item(entry) => set.get(entry),
            });
            here.is_some_and(|it| !is_leaf(it))
        })
    }

    fn note(&mut self, live: &Value) {
        let steps = self.path.iter().map(|step| match step {
            PathSegment::Field(name) => format!(".{name}"),
            PathSegment::Item(entry) => format!("[{}]", &entry[2..]),
        });
        self.found.push(Difference {
            path: steps.collect(),
            live: live.clone(),
        });
    }
}

/// Whether `live` contains everything in `desired`. The maps in `live` may have more entries.
pub(super) fn contains(live: &Value, desired: &Value, drops_zeros: bool) -> bool {
    match (live, desired) {
        (Value::Null, _) if !drops_zeros => false,
        (Value::Object(_) | Value::Null, Value::Object(fields)) => fields
            .iter()
            .all(|(name, it)| contains(&live[name], it, drops_zeros)),
        (Value::Array(live), Value::Array(items)) => {
            live.len() == items.len()
                && live
                    .iter()
                    .zip(items)
                    .all(|(live, item)| contains(live, item, drops_zeros))
        }
        (Value::Null, _) => is_zero(desired),
        (Value::Number(live), Value::Number(desired)) => live.as_f64() == desired.as_f64(),
        _ => live == desired,
    }
}

fn is_zero(value: &Value) -> bool {
    value == false || value == 0 || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn paths(ours: Value, other: Value, desired: Value, live: Value) -> Vec<String> {
        let comparison = DriftCheck {
            others: vec![&other],
            was_applied: true,
            drops_zeros: true,
        };
        comparison
            .differences(&ours, &desired, &live)
            .into_iter()
            .map(|it| it.path)
            .collect()
    }

    #[test]
    fn a_zero_value_that_we_no_longer_hold_is_drift() {
        let desired = json!({"a": 1, "flag": false, "map": {}, "rules": []});
        let live = json!({"a": 1, "map": {"k": 1}, "rules": [1]});
        let atomic = json!({"f:map": {}, "f:rules": {}});
        assert_eq!(
            paths(json!({"f:a": {}}), atomic, desired, live),
            [".flag", ".map", ".rules"]
        );
    }

    #[test]
    fn what_others_add_to_an_empty_list_with_keys_is_no_drift() {
        let keyed = json!({"f:env": {r#"k:{"name":"A"}"#: {}}});
        let live = json!({"a": 1, "env": [{"name": "A"}]});
        assert!(paths(json!({"f:a": {}}), keyed, json!({"a": 1, "env": []}), live).is_empty());
    }

    #[test]
    fn our_items_must_keep_their_order() {
        let entry = json!({"f:name": {}});
        let ours = json!({"f:env": {r#"k:{"name":"A"}"#: entry, r#"k:{"name":"B"}"#: entry}});
        let env = |names: &[&str]| json!({"env": Vec::from_iter(names.iter().map(|it| json!({"name": it})))});
        assert!(
            paths(
                ours.clone(),
                json!({}),
                env(&["A", "B"]),
                env(&["A", "X", "B"])
            )
            .is_empty()
        );
        assert_eq!(
            paths(ours, json!({}), env(&["A", "B"]), env(&["B", "A"])),
            [".env"]
        );
    }
}
