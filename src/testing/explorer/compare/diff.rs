//! Differences as lines of text, each of which starts with a newline.

use std::collections::{BTreeMap, BTreeSet};

use super::fields::Fields;
use crate::internal::text::excerpt;

/// The objects under each key. There are several where names are generated.
pub(super) type FieldsByKey = BTreeMap<String, Vec<Fields>>;

const LONGEST_VALUE: usize = 200;

/// It is empty if the two sides are the same.
pub(super) fn objects(expected: &FieldsByKey, found: &FieldsByKey) -> String {
    let mut lines = String::new();
    let keys: BTreeSet<&String> = expected.keys().chain(found.keys()).collect();
    for key in keys {
        let mut missing: Vec<&Fields> = under(expected, key).iter().collect();
        let mut surplus = Vec::new();
        for fields in under(found, key) {
            match missing.iter().position(|it| *it == fields) {
                Some(index) => _ = missing.remove(index),
                None => surplus.push(fields),
            }
        }
        for index in 0..missing.len().max(surplus.len()) {
            lines += &match (missing.get(index), surplus.get(index)) {
                (Some(expected), Some(found)) => object(key, expected, found),
                (Some(_), None) => format!("\n  - {key}"),
                (None, _) => format!("\n  + {key}"),
            };
        }
    }
    lines
}

pub(in crate::testing::explorer) fn object(key: &str, expected: &Fields, found: &Fields) -> String {
    let mut changes: Vec<_> = expected.symmetric_difference(found).collect();
    changes.sort_by_key(|field| (&field.0, found.contains(field)));

    let mut lines = format!("\n    {key}");
    for field @ (path, value) in changes {
        let sign = if found.contains(field) { '+' } else { '-' };
        // An annotation of a Secret may repeat its data, so none of its values is shown.
        let value = if key.starts_with("secrets ") {
            "<hidden>".to_owned()
        } else {
            excerpt(value, LONGEST_VALUE)
        };
        lines += &format!("\n  {sign}   {path}: {value}");
    }
    lines
}

pub(super) fn under<'a>(objects: &'a FieldsByKey, key: &str) -> &'a [Fields] {
    objects.get(key).map(Vec::as_slice).unwrap_or_default()
}
