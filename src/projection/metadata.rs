//! The labels, annotations and owner references of a projected object.

use std::collections::{BTreeMap, BTreeSet};

use kube_client::{ResourceExt, core::ObjectMeta};

use super::{Projectable, annotation::ProjectionAnnotation, desired::ValidDesired};
use crate::internal::owners;

/// The object to create: the desired one, with no metadata but its names and finalizers.
pub(super) fn new_object<K: Projectable>(desired: &ValidDesired<K>) -> K {
    let mut object = desired.object.clone();
    *object.meta_mut() = ObjectMeta {
        namespace: Some(desired.source.namespace().to_owned()),
        name: Some(desired.source.name().to_owned()),
        finalizers: desired.object.meta().finalizers.clone(),
        ..ObjectMeta::default()
    };
    object
}

/// Adds the desired metadata to `object`, whose stored annotation is `annotation`. Metadata that
/// others have added stays.
pub(super) fn merge<K: Projectable>(
    object: &mut K,
    desired: &ValidDesired<K>,
    annotation: &ProjectionAnnotation,
) {
    object.copy_other_fields(&desired.object);
    for (name, value) in desired.object.labels() {
        object.labels_mut().insert(name.clone(), value.clone());
    }
    for (name, value) in desired.object.annotations() {
        object.annotations_mut().insert(name.clone(), value.clone());
    }

    for reference in desired.object.owner_references() {
        let mut stored = object.meta_mut().owner_references.iter_mut().flatten();
        if let Some(stored) = stored.find(|it| owners::is_same_owner(it, reference)) {
            stored.clone_from(reference);
            continue;
        }
        // If this controller owned the object before and its reference is gone, someone has
        // orphaned the object on purpose. Putting the reference back would let the garbage
        // collector delete the object along with its owner.
        let was_orphaned = reference.controller == Some(true)
            && annotation.controller.as_ref() == Some(&reference.uid);
        if !was_orphaned {
            object.owner_references_mut().push(reference.clone());
        }
    }
}

/// Removes the labels and annotations that we set earlier and that are no longer desired.
/// `annotation` lists the names that we set, and is updated to the desired names.
pub(super) fn prune<K: Projectable>(
    object: &mut K,
    desired: &K,
    annotation: &mut ProjectionAnnotation,
) {
    let meta = object.meta_mut();
    prune_map(&mut meta.labels, desired.labels(), &mut annotation.labels);
    prune_map(
        &mut meta.annotations,
        desired.annotations(),
        &mut annotation.annotations,
    );
}

fn prune_map(
    stored: &mut Option<BTreeMap<String, String>>,
    desired: &BTreeMap<String, String>,
    ours: &mut BTreeSet<String>,
) {
    if let Some(stored) = stored {
        stored.retain(|name, _| desired.contains_key(name) || !ours.contains(name));
    }
    *ours = desired.keys().cloned().collect();
}
