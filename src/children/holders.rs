//! Finds our entry in a child's `managedFields`, and prepares those entries for an apply.

use serde_json::{Value, json};

use crate::write::managers::{counted_as_applied, is_apply_of};

/// The entries of one child's `managedFields`, with what is needed to tell our entries from those of other managers.
#[derive(Clone, Copy)]
pub(super) struct Holders<'a> {
    pub entries: &'a [Value],
    /// Our field manager.
    pub manager: &'a str,
    pub parent_uid: &'a str,
    /// Whether the child is a replica. A replica has a generated name, so it was made by a create and not by an apply.
    pub is_replica: bool,
}

/// The field manager of the patches that do what an apply cannot. The next apply takes their fields over.
pub(super) fn repair_manager(manager: &str) -> String {
    format!("{manager}-repair")
}

impl<'a> Holders<'a> {
    /// The fields that we hold through an apply.
    pub(super) fn applied(&self) -> Option<&'a Value> {
        let entry = self
            .entries
            .iter()
            .find(|entry| is_apply_of(entry, self.manager))?;
        Some(&entry["fieldsV1"])
    }

    /// The fields that we hold through an apply, or else because we created the replica.
    pub(super) fn ours(&self) -> Option<&'a Value> {
        self.applied().or_else(|| {
            Some(
                &self
                    .entries
                    .iter()
                    .find(|entry| self.is_our_create(entry))?["fieldsV1"],
            )
        })
    }

    /// The field set of each other manager. A manager that created the object for this parent before us is left out.
    pub(super) fn others(&self) -> Vec<&'a Value> {
        let others = self
            .entries
            .iter()
            .filter(|entry| !is_apply_of(entry, self.manager) && !self.holds_owner(entry));
        others.map(|entry| &entry["fieldsV1"]).collect()
    }

    /// The entries that must be stored before we apply, or `None` if the present entries will do.
    ///
    /// An apply removes a field only if the same manager applied the field, and no other manager shares it. So the
    /// fields that we have created or repaired must be recorded as applied. And if another manager created the object
    /// for this parent before us, its entry must be dropped.
    pub(super) fn for_apply(&self) -> Option<Vec<Value>> {
        let repairer = repair_manager(self.manager);
        let is_ours = |entry: &Value| self.is_our_create(entry) || entry["manager"] == repairer;
        let merged = counted_as_applied(self.entries, self.manager, is_ours);
        let entries = merged.as_deref().unwrap_or(self.entries);

        let is_former =
            |entry: &&Value| self.holds_owner(entry) && !is_apply_of(entry, self.manager);
        let Some(former) = entries.iter().find(is_former) else {
            return merged;
        };
        let mut kept: Vec<Value> = entries
            .iter()
            .filter(|it| !is_former(it))
            .cloned()
            .collect();
        if !kept.iter().any(|entry| is_apply_of(entry, self.manager)) {
            // The server ignores an empty list, so one entry stays, with nothing but the owner reference.
            let mut successor = former.clone();
            successor["manager"] = self.manager.into();
            successor["operation"] = "Apply".into();
            successor["fieldsV1"] =
                json!({"f:metadata": {"f:ownerReferences": {self.owner_key(): {}}}});
            kept.push(successor);
        }
        Some(kept)
    }

    /// The entries, with ours moved to `api_version`. Returns `None` if our entries are at that version already.
    pub(super) fn at_version(&self, api_version: &str) -> Option<Vec<Value>> {
        let is_behind =
            |entry: &Value| entry["manager"] == self.manager && entry["apiVersion"] != api_version;
        let mut entries = self
            .entries
            .iter()
            .any(is_behind)
            .then(|| self.entries.to_vec())?;
        for entry in entries.iter_mut().filter(|it| is_behind(it)) {
            entry["apiVersion"] = api_version.into();
        }
        Some(entries)
    }

    /// Whether another manager created the object for this parent. This cannot be seen once a restore from a backup has
    /// cleared the entries.
    pub(super) fn has_other_creator(&self) -> bool {
        self.entries
            .iter()
            .any(|entry| entry["manager"] != self.manager && self.holds_owner(entry))
    }

    fn is_our_create(&self, entry: &Value) -> bool {
        self.is_replica
            && entry["manager"] == self.manager
            && entry["operation"] == "Update"
            && self.holds_owner(entry)
    }

    fn holds_owner(&self, entry: &Value) -> bool {
        !entry["fieldsV1"]["f:metadata"]["f:ownerReferences"][self.owner_key()].is_null()
    }

    fn owner_key(&self) -> String {
        format!("k:{}", json!({"uid": self.parent_uid}))
    }
}
