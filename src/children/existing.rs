//! An object as a cache or the server has it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Error, ErrorKind, Result,
    internal::{owners, text::decode_failure},
};

#[derive(Clone)]
pub(super) struct Existing {
    pub meta: ObjectMeta,
    /// The whole object, but for its `managedFields`.
    pub json: Value,
    /// The entries of `managedFields`.
    pub managers: Vec<Value>,
}

impl Existing {
    pub(super) fn new(mut json: Value) -> Result<Self> {
        let managers = json.pointer_mut("/metadata/managedFields").map(Value::take);
        let managers = match managers {
            Some(Value::Array(entries)) => entries,
            _ => Vec::new(),
        };
        let meta = ObjectMeta::deserialize(&json["metadata"]).map_err(nonsense)?;
        Ok(Self {
            meta,
            json,
            managers,
        })
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        Self::new(serde_json::from_slice(bytes).map_err(nonsense)?)
    }

    pub(super) fn name(&self) -> &str {
        self.meta.name.as_deref().unwrap_or_default()
    }

    pub(super) fn uid(&self) -> &str {
        self.meta.uid.as_deref().unwrap_or_default()
    }

    pub(super) fn is_terminating(&self) -> bool {
        self.meta.deletion_timestamp.is_some()
    }

    pub(super) fn controller(&self) -> Option<&OwnerReference> {
        owners::controller_of(&self.meta)
    }

    pub(super) fn is_controlled_by(&self, uid: &str) -> bool {
        self.controller().is_some_and(|it| it.uid == uid)
    }

    /// The fields that `manager` holds through server-side apply.
    pub(super) fn applied_by(&self, manager: &str) -> Option<&Value> {
        let mut entries = self.managers.iter();
        let entry = entries.find(|entry| is_apply_of(entry, manager))?;
        Some(&entry["fieldsV1"])
    }

    /// The fields that `manager` holds because it created the object for this parent.
    pub(super) fn created_by(&self, manager: &str, parent_uid: &str) -> Option<&Value> {
        let mut entries = self.managers.iter();
        let entry = entries.find(|entry| is_create_of(entry, manager, parent_uid))?;
        Some(&entry["fieldsV1"])
    }

    /// The `managedFields` that must be stored before `manager` applies, if they are not these.
    ///
    /// An apply removes a field only if the same manager applied it, and nobody shares it. So what
    /// we ourselves created must count as applied, and whoever made the object for this parent
    /// before us must let go.
    pub(super) fn managers_for_apply(
        &self,
        manager: &str,
        parent_uid: &str,
        is_our_create: bool,
    ) -> Option<Vec<Value>> {
        let is_old =
            |entry: &&Value| holds_owner(entry, parent_uid) && !is_apply_of(entry, manager);
        let mut successor = self.managers.iter().find(is_old)?.clone();
        let mut entries: Vec<Value> = self
            .managers
            .iter()
            .filter(|it| !is_old(it))
            .cloned()
            .collect();
        if self.applied_by(manager).is_some() {
            return Some(entries);
        }
        successor["manager"] = manager.into();
        successor["operation"] = "Apply".into();
        // The server ignores an empty list, so the entry stays, with nothing but the owner reference.
        successor["fieldsV1"] = match self.created_by(manager, parent_uid) {
            Some(created) if is_our_create => created.clone(),
            _ => json!({"f:metadata": {"f:ownerReferences": {owner_key(parent_uid): {}}}}),
        };
        entries.push(successor);
        Some(entries)
    }
}

fn is_apply_of(entry: &Value, manager: &str) -> bool {
    let is_of_object = entry["subresource"].as_str().is_none_or(str::is_empty);
    entry["manager"] == manager && entry["operation"] == "Apply" && is_of_object
}

fn is_create_of(entry: &Value, manager: &str, parent_uid: &str) -> bool {
    entry["manager"] == manager && entry["operation"] == "Update" && holds_owner(entry, parent_uid)
}

fn holds_owner(entry: &Value, parent_uid: &str) -> bool {
    !entry["fieldsV1"]["f:metadata"]["f:ownerReferences"][owner_key(parent_uid)].is_null()
}

fn owner_key(uid: &str) -> String {
    format!("k:{}", json!({"uid": uid}))
}

fn nonsense(error: serde_json::Error) -> Error {
    let why = decode_failure(&error);
    let message = format!("the server sent an object that has no valid metadata: {why}");
    Error::new(ErrorKind::Unavailable, message)
}
