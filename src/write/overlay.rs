//! Carries an edit of a Rust value over to the JSON that it was decoded from, so that the fields
//! which its type does not know survive.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value};

/// The fields by which Kubernetes tells the items of a list apart, the most telling first.
const ITEM_KEYS: [&str; 3] = ["uid", "name", "type"];

/// Makes the same changes to `stored` that an edit made from `before` to `after`. `before` is `stored` as the Rust type
/// serializes it.
pub(super) fn overlay(stored: &mut Value, before: &Value, after: Value) {
    if *before == after {
        return;
    }
    match (stored, before, after) {
        (Value::Object(stored), Value::Object(before), Value::Object(after)) => {
            overlay_fields(stored, before, after);
        }
        (Value::Array(stored), Value::Array(before), Value::Array(after))
            if is_view_of(before, stored) =>
        {
            *stored = overlay_items(stored, before, after);
        }
        (stored, _, after) => *stored = after,
    }
}

fn overlay_fields(
    stored: &mut Map<String, Value>,
    before: &Map<String, Value>,
    after: Map<String, Value>,
) {
    stored.retain(|name, _| after.contains_key(name) || !before.contains_key(name));
    for (name, new) in after {
        match (stored.get_mut(&name), before.get(&name)) {
            (Some(field), Some(old)) => overlay(field, old, new),
            // The type has filled in a default, which the edit has left alone.
            (None, Some(old)) if *old == new => {}
            _ => drop(stored.insert(name, new)),
        }
    }
}

fn overlay_items(stored: &[Value], before: &[Value], after: Vec<Value>) -> Vec<Value> {
    let origins = origins(before, &after);
    let items = after.into_iter().zip(origins);
    items
        .map(|(new, origin)| {
            let Some(at) = origin else { return new };
            let mut item = stored[at].clone();
            overlay(&mut item, &before[at], new);
            item
        })
        .collect()
}

/// For each item of `after`, the position in `before` that it came from: that of an equal item, or
/// else of one with the same key. An item with no key counts as edited if it is still in its place.
fn origins(before: &[Value], after: &[Value]) -> Vec<Option<usize>> {
    let mut equal: HashMap<&Value, VecDeque<usize>> = HashMap::new();
    for (at, item) in before.iter().enumerate() {
        equal.entry(item).or_default().push_back(at);
    }
    let mut origins: Vec<Option<usize>> = after
        .iter()
        .map(|item| equal.get_mut(item)?.pop_front())
        .collect();

    let mut unmatched: Vec<usize> = equal.into_values().flatten().collect();
    unmatched.sort_unstable();
    let has_same_length = before.len() == after.len();
    let mut by_key: HashMap<ItemKey<'_>, VecDeque<usize>> = HashMap::new();
    for at in unmatched {
        let key = ItemKey::of(&before[at], has_same_length.then_some(at));
        if let Some(key) = key {
            by_key.entry(key).or_default().push_back(at);
        }
    }
    for (at, item) in after.iter().enumerate() {
        if origins[at].is_none() {
            let key = ItemKey::of(item, has_same_length.then_some(at));
            origins[at] = key.and_then(|key| by_key.get_mut(&key)?.pop_front());
        }
    }
    origins
}

#[derive(PartialEq, Eq, Hash)]
enum ItemKey<'a> {
    Field(&'a str),
    Position(usize),
}

impl<'a> ItemKey<'a> {
    fn of(item: &'a Value, position: Option<usize>) -> Option<Self> {
        let field = ITEM_KEYS.iter().find_map(|key| item.get(key)?.as_str());
        field.map(Self::Field).or(position.map(Self::Position))
    }
}

/// Whether the type has kept each item of a list in its place. A set, for example, does not.
fn is_view_of(view: &[Value], stored: &[Value]) -> bool {
    let agrees = |(view, stored): (&Value, &Value)| match (view, stored) {
        (Value::Object(view), Value::Object(stored)) => view.iter().all(|(name, field)| {
            let is_plain = field.is_string() || field.is_boolean() || field.is_i64();
            !is_plain || stored.get(name).is_none_or(|stored| stored == field)
        }),
        _ => view == stored,
    };
    view.len() == stored.len() && view.iter().zip(stored).all(agrees)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edited(mut stored: Value, before: Value, after: Value) -> Value {
        overlay(&mut stored, &before, after);
        stored
    }

    #[test]
    fn an_unknown_field_survives_and_a_default_is_not_written() {
        let stored = json!({"spec": {"a": 1, "b": 1, "new": 1}});
        let before = json!({"spec": {"a": 1, "b": 1, "default": 0}});
        let after = json!({"spec": {"a": 2, "c": 3, "default": 0}});
        let expected = json!({"spec": {"a": 2, "c": 3, "new": 1}});
        assert_eq!(edited(stored, before, after), expected);
    }

    #[test]
    fn an_unknown_field_follows_its_item() {
        let stored = json!([{"name": "a", "new": 1}, {"name": "b", "new": 2}, {"x": 1, "new": 3}]);
        let before = json!([{"name": "a"}, {"name": "b"}, {"x": 1}]);
        let after = json!([{"x": 1}, {"name": "c"}, {"name": "b", "y": 1}]);
        let expected = json!([{"x": 1, "new": 3}, {"name": "c"}, {"name": "b", "y": 1, "new": 2}]);
        assert_eq!(edited(stored, before, after), expected);
    }

    #[test]
    fn an_item_with_no_key_is_edited_only_in_its_place() {
        let stored = json!([{"x": 1, "new": 1}, {"x": 2, "new": 2}]);
        let before = json!([{"x": 1}, {"x": 2}]);
        let in_place = edited(stored.clone(), before.clone(), json!([{"x": 1}, {"x": 3}]));
        assert_eq!(in_place, json!([{"x": 1, "new": 1}, {"x": 3, "new": 2}]));
        assert_eq!(edited(stored, before, json!([{"x": 3}])), json!([{"x": 3}]));
    }

    #[test]
    fn a_list_that_the_type_has_sorted_loses_the_right_item() {
        let stored = json!([{"x": "b"}, {"x": "a"}]);
        let before = json!([{"x": "a"}, {"x": "b"}]);
        let after = json!([{"x": "a"}]);
        assert_eq!(edited(stored, before, after.clone()), after);
    }
}
