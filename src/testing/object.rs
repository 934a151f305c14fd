//! Reads the metadata of an object that is plain JSON.

use serde_json::Value;

use super::{items, yaml::text};

pub(super) fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// It is empty for a cluster-scoped object.
pub(super) fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

pub(super) fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

pub(super) fn version(object: &Value) -> &str {
    text(&object["metadata"]["resourceVersion"])
}

pub(super) fn is_being_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub(super) fn owners(object: &Value) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}

pub(super) fn is_owned_by(object: &Value, uid: &str) -> bool {
    owners(object).iter().any(|owner| owner["uid"] == uid)
}
