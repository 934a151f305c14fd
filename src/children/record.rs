//! The record of which fields we last wrote to a child. The record replaces our entry in `managedFields` when a restore
//! from a backup has cleared that entry.
//!
//! The record is part of the stored format. It is the base64 of three bytes for each field, map and item: the
//! top bytes of a digest of its path. It holds no value, apart from the digests of the keys of items.

use std::collections::HashSet;

use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::key_field;
use crate::internal::digest::digest;

/// An object with more fields than this gets no record, since annotations may take only 256 KiB.
const MAX_FIELDS: usize = 8192;

/// The fields by which Kubernetes tells the items of a list apart. An item is identified by the first of these that it
/// has.
const ITEM_KEYS: [&[&str]; 8] = [
    &["mountPath"],
    &["devicePath"],
    &["containerPort", "protocol"],
    &["port", "protocol"],
    &["uid"],
    &["name"],
    &["ip"],
    &["type"],
];

type PathHash = [u8; 3];

/// The record of `object`.
pub(super) fn of(object: &Value) -> Option<String> {
    fn add(value: &Value, path: u64, hashes: &mut Vec<PathHash>) {
        for (name, value) in entries(value) {
            let path = extend(path, &name);
            hashes.push(short_hash(path));
            add(value, path, hashes);
        }
    }
    let mut hashes = Vec::new();
    add(object, 0, &mut hashes);
    hashes.sort_unstable();
    let text = (hashes.len() <= MAX_FIELDS).then(|| json!(ByteString(hashes.concat())))?;
    text.as_str().map(str::to_owned)
}

/// The fields of `live` that are in `record`, as a field set.
pub(super) fn fields_of(record: &str, live: &Value) -> Option<Value> {
    fn set(value: &Value, path: u64, hashes: &HashSet<&[u8]>) -> Value {
        let entries = entries(value).into_iter().filter_map(|(name, value)| {
            let path = extend(path, &name);
            hashes
                .contains(&short_hash(path)[..])
                .then(|| (name, set(value, path, hashes)))
        });
        Value::Object(entries.collect())
    }
    let ByteString(bytes) = ByteString::deserialize(json!(record)).ok()?;
    Some(set(live, 0, &bytes.chunks(size_of::<PathHash>()).collect()))
}

/// What is within `value`, each under the name that a field set would give it.
fn entries(value: &Value) -> Vec<(String, &Value)> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(name, value)| (["f:", name].concat(), value))
            .collect(),
        Value::Array(items) => items
            .iter()
            .map(|item| Some((format!("k:{}", key_of(item)?), item)))
            .collect::<Option<_>>()
            .unwrap_or_default(),
        _ => Vec::new(),
    }
}

fn key_of(item: &Value) -> Option<Value> {
    let names = ITEM_KEYS
        .iter()
        .find(|names| item[names[0]].is_string() || item[names[0]].is_number())?;
    let key: Map<String, Value> = names
        .iter()
        .map(|name| (name.to_string(), key_field(item, name).clone()))
        .collect();
    Some(key.into())
}

fn extend(path: u64, name: &str) -> u64 {
    digest(&[name.as_bytes(), &path.to_be_bytes()].concat())
}

fn short_hash(path: u64) -> PathHash {
    let [a, b, c, ..] = path.to_be_bytes();
    [a, b, c]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_record_picks_our_fields_out_of_a_live_object() {
        let record =
            of(&json!({"a": 1, "env": [{"name": "A", "value": "1"}], "args": ["x"]})).unwrap();
        assert_eq!(
            record, "GDvAIhw5TpLoXHXrlD2Sp6KN",
            "the record is part of the stored format"
        );
        let live = json!({"a": 2, "theirs": 1, "env": [{"name": "B"}, {"name": "A", "value": "1"}], "args": ["x"]});
        let item = json!({"f:name": {}, "f:value": {}});
        assert_eq!(
            fields_of(&record, &live),
            Some(json!({"f:a": {}, "f:args": {}, "f:env": {r#"k:{"name":"A"}"#: item}}))
        );
    }
}
