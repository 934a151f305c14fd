//! Decides what becomes of one object. Nothing in here sends a request.

use std::cmp::Reverse;

use kube_client::core::ObjectMeta;
use serde_json::{Value, json};

use super::{
    Kind,
    desired::{Desired, Parent, fingerprint},
    existing::Existing,
    fields,
    marks::{self, MARKS_ANNOTATION, Marks, OWNER_LABEL, PARENT_LABEL},
    ready,
};
use crate::internal::barrier::Version;

/// Whose an object is.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ownership {
    /// The parent controls it, and it has our label.
    Ours,
    /// The parent controls it, and no operator has labelled it.
    Unmarked,
    /// It has no controller.
    Ownerless,
    /// We may not touch it, for this reason.
    Foreign(String),
}

/// What an object that has a desired name needs.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Need {
    Nothing,
    Apply,
    /// Our marks, and nothing else.
    Marks,
    /// Its name is not free until it has gone.
    Gone,
    /// A person, because it is in the way for this reason.
    Person(String),
}

pub(super) const NO_CONTROLLER: &str = "it has no controller, and adoption is off for its kind";

pub(super) fn controlled_by(kind: &str, name: &str) -> String {
    format!("it is controlled by {kind} {name:?}")
}

pub(super) fn ownership(child: &Existing, parent: &Parent<'_>) -> Ownership {
    let ours = &parent.reference;
    let Some(controller) = child.controller() else {
        return Ownership::Ownerless;
    };
    if controller.uid != ours.uid {
        let mut why = controlled_by(&controller.kind, &controller.name);
        if controller.kind == ours.kind && controller.name == ours.name {
            why.push_str(", of a former UID");
        }
        return Ownership::Foreign(why);
    }
    if Marks::are_of_another_format(&child.meta) {
        return Ownership::Foreign(format!("its {MARKS_ANNOTATION} is of a later format"));
    }
    match marks::label(&child.meta, OWNER_LABEL) {
        Some(owner) if owner == parent.owner => Ownership::Ours,
        Some(other) => Ownership::Foreign(format!("{other:?} manages it")),
        None => Ownership::Unmarked,
    }
}

pub(super) fn need(kind: &Kind, desired: &Desired, child: &Existing, parent: &Parent<'_>) -> Need {
    let uid = &parent.reference.uid;
    let is_marked = match ownership(child, parent) {
        Ownership::Foreign(why) => return Need::Person(why),
        Ownership::Ownerless if !kind.may_adopt => return Need::Person(NO_CONTROLLER.into()),
        _ if child.is_terminating() => return Need::Gone,
        Ownership::Ownerless | Ownership::Unmarked => false,
        Ownership::Ours => marks::label(&child.meta, PARENT_LABEL) == Some(uid),
    };
    let is_replica = desired.count.is_some();
    match (is_marked, desired.is_create_only) {
        (true, true) => return Need::Nothing,
        (false, true) => return Need::Marks,
        // Little of a pod can change, so a replica that is taken over is taken as it is.
        (false, false) if is_replica => return Need::Marks,
        (false, false) => return Need::Apply,
        (true, false) => {}
    }

    let applied = child.applied_by(parent.owner);
    let created = child.created_by(parent.owner, uid).filter(|_| is_replica);
    let holds_all = match applied.or(created) {
        Some(held) => fields::holds_all(held, &desired.managed, &child.json),
        None => is_replica,
    };
    // The digest has only the keys of a Secret.
    let has_data = !kind.is_secret() || has_data_of(desired, child);
    if Marks::of(&child.meta).as_ref() != Some(&desired.marks) || !holds_all || !has_data {
        return Need::Apply;
    }
    Need::Nothing
}

fn has_data_of(desired: &Desired, secret: &Existing) -> bool {
    let data = desired.managed.get("data");
    data.is_none_or(|data| fields::contains(&secret.json["data"], data))
}

/// It changes when the desired object does, or when someone takes a field from us.
pub(super) fn state_of(desired: &Desired, child: &Existing, parent: &Parent<'_>) -> u64 {
    fingerprint(json!([desired.managed, child.applied_by(parent.owner)]))
}

/// What an apply to `child` sends.
pub(super) fn update(desired: &Desired, child: &Existing, parent: &Parent<'_>) -> Value {
    let held = child.applied_by(parent.owner).unwrap_or(&Value::Null);
    let mut body = desired.managed.clone();
    for pointer in &desired.yielded {
        if let Some(value) = fields::value_to_keep(pointer, held, &desired.managed, &child.json) {
            // This fails only where the desired object has no place for the field.
            pointer.assign(&mut body, value.clone()).ok();
        }
    }
    body["metadata"]["name"] = child.name().into();
    body
}

/// The merge patch that makes `child` ours, and changes nothing else.
pub(super) fn marking(desired: &Desired, child: &Existing, parent: &Parent<'_>) -> Value {
    let marks = &desired.managed["metadata"]["annotations"][MARKS_ANNOTATION];
    let mut patch = json!({"metadata": {
        "labels": {OWNER_LABEL: parent.owner, PARENT_LABEL: parent.reference.uid},
        "annotations": {MARKS_ANNOTATION: marks},
    }});
    if child.controller().is_none() {
        let mut references = child.meta.owner_references.clone().unwrap_or_default();
        references.retain(|it| it.uid != parent.reference.uid);
        references.push(parent.reference.clone());
        patch["metadata"]["ownerReferences"] = json!(references);
    }
    patch
}

/// Whether two versions of one parent ask for the same. For a kind that has no generation, such
/// as a ConfigMap, only the version can say so.
pub(super) fn has_same_spec(a: &ObjectMeta, b: &ObjectMeta) -> bool {
    match a.generation {
        Some(_) => a.generation == b.generation,
        None => a.resource_version == b.resource_version,
    }
}

/// Whether `desired` asks by name for `child`, whose kind is at this position.
pub(super) fn is_named(desired: &Desired, kind: usize, child: &Existing) -> bool {
    desired.count.is_none()
        && desired.kind == kind
        && desired.name == child.name()
        && desired.namespace == child.meta.namespace
}

/// Whether `child` counts as one of the replicas `desired`.
pub(super) fn is_replica_of(desired: &Desired, child: &Existing, parent: &Parent<'_>) -> bool {
    let is_alike = child.meta.generate_name.as_ref() == Some(&desired.name)
        && child.meta.namespace == desired.namespace;
    desired.count.is_some()
        && is_alike
        && matches!(
            ownership(child, parent),
            Ownership::Ours | Ownership::Unmarked
        )
}

/// Why `child` may not be deleted, if it may not.
pub(super) fn protection(kind: &Kind, child: &Existing) -> Option<String> {
    crate::internal::marks::protection(&child.meta, kind.may_prune)
}

/// Puts first the replicas that should go first.
pub(super) fn sort_for_removal(kind: &Kind, desired: &Desired, replicas: &mut [Existing]) {
    replicas.sort_by_cached_key(|child| {
        // A creation time has only seconds, and the version is the best guess within one.
        let version = child
            .meta
            .resource_version
            .as_deref()
            .and_then(Version::parse);
        let age = Reverse((child.meta.creation_timestamp.clone(), version));
        let is_ready = ready::is_ready(kind, desired, child);
        let is_protected = protection(kind, child).is_some();
        (is_protected, is_ready, ready::progress(child), age)
    });
}

#[cfg(test)]
mod tests;
