//! Reads a set of fields in the form that `managedFields` has.
//!
//! In a set, `f:NAME` is a field, `k:{…}` is the item of a list that has those key fields, and `v:…` is a
//! member of a list of plain values. An entry with nothing in it is a leaf: a plain value, or a list or a map
//! that is held as a whole.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde_json::Value;

pub(super) fn is_leaf(set: &Value) -> bool {
    set.as_object()
        .is_none_or(|entries| entries.keys().all(|name| name == "."))
}

pub(super) fn field<'a>(set: &'a Value, name: &str) -> Option<&'a Value> {
    set.get(["f:", name].concat())
}

/// The entry of a set for one item of a list.
pub(super) struct ItemEntry<'a> {
    /// The entry's name.
    pub name: &'a str,
    /// The item's key fields, or the plain value.
    pub key: Value,
    pub set: &'a Value,
}

/// The entries of the set of a list.
pub(super) fn items(set: &Value) -> Vec<ItemEntry<'_>> {
    let entries = set.as_object().into_iter().flatten();
    let items = entries.filter_map(|(name, set)| {
        let key = name.strip_prefix("k:").or(name.strip_prefix("v:"))?;
        Some(ItemEntry {
            name,
            key: serde_json::from_str(key).ok()?,
            set,
        })
    });
    items.collect()
}

/// The names of a list's key fields. There are none in a list of plain values.
pub(super) fn key_names<'a>(items: &'a [ItemEntry<'_>]) -> Vec<&'a str> {
    let key = items.first().and_then(|it| it.key.as_object());
    key.into_iter()
        .flatten()
        .map(|(name, _)| name.as_str())
        .collect()
}

/// The entry of `items` for each of `values`.
pub(super) fn entries_for<'i, 'a>(
    items: &'i [ItemEntry<'a>],
    values: &[Value],
) -> Vec<Option<&'i ItemEntry<'a>>> {
    let keys: Vec<&Value> = items.iter().map(|it| &it.key).collect();
    let pairs = pair(&key_names(items), &Vec::from_iter(values), &keys);
    pairs.into_iter().map(|at| Some(&items[at?])).collect()
}

/// For each item of `wanted`, the position of the candidate that has the same key fields.
///
/// An item may lack a key field that the server defaults. So the items with the most key fields choose
/// first, and no candidate is chosen twice.
pub(super) fn pair(names: &[&str], wanted: &[&Value], candidates: &[&Value]) -> Vec<Option<usize>> {
    let mut by_names: BTreeMap<(usize, Vec<&str>), Vec<usize>> = BTreeMap::new();
    for (at, item) in wanted.iter().enumerate() {
        let present: Vec<&str> = names
            .iter()
            .copied()
            .filter(|name| !key_field(item, name).is_null())
            .collect();
        by_names
            .entry((names.len() - present.len(), present))
            .or_default()
            .push(at);
    }
    let mut pairs = vec![None; wanted.len()];
    let mut is_taken = vec![false; candidates.len()];
    for ((_, present), positions) in by_names {
        let key_of = |item| {
            if names.is_empty() {
                vec![item]
            } else {
                present.iter().map(|name| key_field(item, name)).collect()
            }
        };
        let mut free: HashMap<Vec<&Value>, VecDeque<usize>> = HashMap::new();
        for (at, candidate) in candidates
            .iter()
            .enumerate()
            .filter(|(at, _)| !is_taken[*at])
        {
            free.entry(key_of(*candidate)).or_default().push_back(at);
        }
        for at in positions {
            pairs[at] = free
                .get_mut(&key_of(wanted[at]))
                .and_then(VecDeque::pop_front);
            pairs[at].inspect(|taken| is_taken[*taken] = true);
        }
    }
    pairs
}

/// A port with no protocol is a TCP port, and must never be taken for the UDP port of that number.
pub(super) fn key_field<'a>(item: &'a Value, name: &str) -> &'a Value {
    static TCP: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| "TCP".into());
    match &item[name] {
        Value::Null if name == "protocol" => &TCP,
        value => value,
    }
}

/// Whether an apply must send the live value of a yielded field. If we hold the field, leaving it out would reset it.
/// If another manager holds the field, sending it would make us a co-owner.
pub(super) fn must_send(path: &[String], mut set: &Value, mut desired: &Value) -> bool {
    let mut is_someone_elses = false;
    for step in path {
        if let Some(list) = desired.as_array() {
            let Some(at) = step.parse().ok().filter(|at: &usize| *at < list.len()) else {
                return false;
            };
            set = entries_for(&items(set), list)[at].map_or(&Value::Null, |it| it.set);
            desired = &list[at];
        } else {
            let inner = field(set, step);
            is_someone_elses = inner.is_none() && !is_leaf(set);
            set = inner.unwrap_or(&Value::Null);
            desired = &desired[step];
        }
    }
    !is_someone_elses
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_item_that_lacks_a_key_field_gets_what_the_others_leave() {
        let (lacking, whole) = (json!({"a": 1}), json!({"a": 1, "b": "x"}));
        let other = json!({"a": 1, "b": "default"});
        assert_eq!(
            pair(&["a", "b"], &[&lacking, &whole], &[&whole, &other]),
            [Some(1), Some(0)]
        );
        assert_eq!(
            pair(&["a", "b"], &[&lacking, &whole], &[&whole]),
            [None, Some(0)]
        );
        let udp = json!({"port": 53, "protocol": "UDP"});
        assert_eq!(
            pair(&["port", "protocol"], &[&json!({"port": 53})], &[&udp]),
            [None]
        );
    }

    #[test]
    fn a_yielded_value_is_sent_only_where_leaving_it_out_would_lose_it() {
        let path = ["containers", "0", "cpu"].map(String::from);
        let desired = json!({"containers": [{"name": "app"}]});
        let app = r#"k:{"name":"app"}"#;
        for (set, expected) in [
            (
                json!({"f:containers": {app: {"f:name": {}, "f:cpu": {}}}}),
                true,
            ),
            (json!({"f:containers": {app: {"f:name": {}}}}), false),
            (json!({"f:containers": {}}), true),
        ] {
            assert_eq!(must_send(&path, &set, &desired), expected, "{set}");
        }
    }
}
