//! Reads and rewrites `managedFields`, the server's record of which manager holds which field.
//!
//! An apply removes a field only if the same manager applied it before, and nobody else holds it.

use serde_json::Value;

/// Whether `entry` records the applies of `manager` to the object itself.
pub(crate) fn is_apply_of(entry: &Value, manager: &str) -> bool {
    let is_of_object = entry["subresource"].as_str().is_none_or(str::is_empty);
    entry["manager"] == manager && entry["operation"] == "Apply" && is_of_object
}

/// Merges the entries that `is_ours` picks into one entry that records an apply by `manager`, and returns all the
/// entries. Returns `None` if `is_ours` picks no entry.
pub(crate) fn counted_as_applied(
    entries: &[Value],
    manager: &str,
    is_ours: impl Fn(&Value) -> bool,
) -> Option<Vec<Value>> {
    let mut merged = entries.iter().find(|it| is_ours(it))?.clone();
    let mut others = Vec::new();
    for entry in entries {
        if is_ours(entry) || is_apply_of(entry, manager) {
            json_patch::merge(&mut merged["fieldsV1"], &entry["fieldsV1"]);
        } else {
            others.push(entry.clone());
        }
    }
    merged["manager"] = manager.into();
    merged["operation"] = "Apply".into();
    others.push(merged);
    Some(others)
}

/// Whether `manager` holds this key of a ConfigMap or Secret by an apply.
pub(crate) fn has_applied_key(entries: &[Value], manager: &str, key: &str) -> bool {
    let field = format!("f:{key}");
    let mut ours = entries.iter().filter(|entry| is_apply_of(entry, manager));
    ours.any(|entry| {
        ["f:data", "f:binaryData"]
            .iter()
            .any(|map| !entry["fieldsV1"][map][&field].is_null())
    })
}
