//! Reads the server's record of who holds which field.
//!
//! Comparing values would take defaults, canonical quantities and webhooks for drift. But whoever
//! edits or removes a field takes it from us, so the record shows real drift and nothing else. In
//! it, `f:NAME` is a field, `k:{…}` is a list item with those keys, and `v:…` is a member of a set.

use json_patch::jsonptr::Pointer;
use serde_json::Value;

/// Whether `held` still has every field of the object `desired`.
pub(super) fn holds_all(held: &Value, desired: &Value, live: &Value) -> bool {
    let mut desired = desired.clone();
    // The server records no holder for these.
    for untracked in [
        "/apiVersion",
        "/kind",
        "/metadata/name",
        "/metadata/namespace",
    ] {
        Pointer::from_static(untracked).delete(&mut desired);
    }
    !is_leaf(held) && holds(held, &desired, live)
}

fn holds(held: &Value, desired: &Value, live: &Value) -> bool {
    match desired {
        // A map that is held as a whole looks the same as one whose every entry has been taken.
        Value::Object(_) if is_leaf(held) => contains(live, desired),
        Value::Object(fields) => {
            fields
                .iter()
                .all(|(name, field)| match held.get(format!("f:{name}")) {
                    Some(held) => holds(held, field, &live[name]),
                    None => is_omitted(field, &live[name]),
                })
        }
        Value::Array(items) if !is_leaf(held) => items.iter().all(|item| {
            let mut entries = entries_for(held, item);
            entries.any(|(key, held)| holds(held, item, item_with(live, &key)))
        }),
        _ => true,
    }
}

/// The value that an apply must send for a yielded field. Leaving out one that we hold would reset
/// it, and sending one that we do not would make it partly ours.
pub(super) fn value_to_keep<'a>(
    pointer: &Pointer,
    mut held: &Value,
    mut desired: &Value,
    mut live: &'a Value,
) -> Option<&'a Value> {
    let mut is_someone_elses = false;
    for token in pointer.tokens() {
        let name = token.decoded();
        if let Some(items) = desired.as_array() {
            let position: usize = name.parse().ok()?;
            desired = items.get(position)?;
            let entry = entries_for(held, desired).next();
            held = entry.map_or(&Value::Null, |(_, held)| held);
            // Others may have added items, so only one with no name is found by its position.
            let mut live_items = live.as_array()?.iter();
            live = match desired.get("name") {
                Some(name) => live_items.find(|item| item["name"] == *name)?,
                None => live_items.nth(position)?,
            };
        } else {
            let field = &held[format!("f:{name}")];
            is_someone_elses = field.is_null() && !is_leaf(held);
            held = field;
            desired = &desired[&*name];
            live = live.get(&*name)?;
        }
    }
    (!is_someone_elses).then_some(live)
}

fn is_leaf(held: &Value) -> bool {
    held.as_object().is_none_or(|entries| entries.is_empty())
}

/// The entries of a held list that may stand for `item`, each with its key. The item may lack a
/// key that the server defaults, such as a port's protocol.
fn entries_for<'a>(held: &'a Value, item: &Value) -> impl Iterator<Item = (Value, &'a Value)> {
    let entries = held.as_object().into_iter().flatten();
    let keyed = entries.filter_map(|(name, held)| {
        let key = name.strip_prefix("k:").or(name.strip_prefix("v:"))?;
        Some((serde_json::from_str(key).ok()?, held))
    });
    keyed.filter(move |(key, _)| has_key(item, key))
}

fn has_key(item: &Value, key: &Value) -> bool {
    let agrees = |(name, value): (&String, &Value)| item.get(name).is_none_or(|it| it == value);
    match key.as_object() {
        Some(fields) => fields.iter().all(agrees),
        None => item == key,
    }
}

fn item_with<'a>(list: &'a Value, key: &Value) -> &'a Value {
    let mut items = list.as_array().into_iter().flatten();
    items
        .find(|item| has_key(item, key))
        .unwrap_or(&Value::Null)
}

/// Whether `live` has all of `desired`. It may have more.
pub(super) fn contains(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, it)| contains(&live[name], it)),
        (Value::Array(live), Value::Array(items)) => {
            let is_there = |(live, item)| contains(live, item);
            live.len() >= items.len() && live.iter().zip(items).all(is_there)
        }
        _ => live == desired || is_omitted(desired, live),
    }
}

/// Whether the server would store nothing for `desired`, as it does for most of Go's zero values.
fn is_omitted(desired: &Value, live: &Value) -> bool {
    match desired {
        Value::Object(fields) => fields.iter().all(|(name, it)| is_omitted(it, &live[name])),
        Value::Array(items) => items.is_empty(),
        _ => live.is_null() && (desired == false || desired == 0 || desired == ""),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_is_held_only_while_the_record_has_it() {
        let ports = json!({"ports": [{"port": 53}, {"port": 53, "protocol": "UDP", "name": "u"}]});
        let tcp = r#"k:{"port":53,"protocol":"TCP"}"#;
        let udp = r#"k:{"port":53,"protocol":"UDP"}"#;
        let whole = json!({"f:port": {}, "f:protocol": {}, "f:name": {}});
        let spec = json!({"spec": {"size": 1}});
        let set = json!({"set": ["a", "b"]});
        let zeros = json!({"a": 1, "flag": false, "list": [], "map": {"text": ""}});
        let only_a = json!({"f:a": {}});
        for (held, desired, live, expected) in [
            (
                json!({"f:ports": {tcp: {"f:port": {}}, udp: whole}}),
                &ports,
                json!({}),
                true,
            ),
            (json!({"f:ports": {tcp: whole}}), &ports, json!({}), false),
            (
                json!({"f:ports": {udp: {"f:port": {}}}}),
                &ports,
                json!({}),
                false,
            ),
            (json!({"f:ports": {}}), &ports, json!({}), true),
            (json!({"f:spec": {"f:size": {}}}), &spec, json!({}), true),
            (
                json!({"f:spec": {}}),
                &spec,
                json!({"spec": {"size": 1, "more": 1}}),
                true,
            ),
            (
                json!({"f:spec": {}}),
                &spec,
                json!({"spec": {"size": 2}}),
                false,
            ),
            (
                json!({"f:set": {"v:\"a\"": {}, "v:\"b\"": {}}}),
                &set,
                json!({}),
                true,
            ),
            (json!({"f:set": {"v:\"a\"": {}}}), &set, json!({}), false),
            (only_a.clone(), &zeros, json!({"list": [1]}), true),
            (only_a, &zeros, json!({"flag": true}), false),
            (json!({}), &spec, spec.clone(), false),
        ] {
            assert_eq!(holds_all(&held, desired, &live), expected, "{held} {live}");
        }
    }

    #[test]
    fn a_yielded_value_is_sent_only_where_leaving_it_out_would_lose_it() {
        let pointer = Pointer::from_static("/containers/0/cpu");
        let desired = json!({"containers": [{"name": "app"}]});
        let live =
            json!({"containers": [{"name": "sidecar", "cpu": 1}, {"name": "app", "cpu": 2}]});
        let app = r#"k:{"name":"app"}"#;
        for (held, expected) in [
            (
                json!({"f:containers": {app: {"f:name": {}, "f:cpu": {}}}}),
                Some(&json!(2)),
            ),
            (json!({"f:containers": {app: {"f:name": {}}}}), None),
            (json!({"f:containers": {}}), Some(&json!(2))),
        ] {
            assert_eq!(
                value_to_keep(pointer, &held, &desired, &live),
                expected,
                "{held}"
            );
        }
    }
}
