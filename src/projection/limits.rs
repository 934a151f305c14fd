//! The API server's limits on one object, checked before a write can run into them.

use std::collections::BTreeMap;

use kube_client::{Resource, ResourceExt};

use super::{
    Projectable,
    annotation::{PROJECTION_ANNOTATION, ProjectionAnnotation},
    content::{KeyMap, KeyValue},
    plan::{ProjectedState, name_a_few},
};
use crate::internal::annotations;

/// The server's limit on the values of one object, taken together.
const MAX_VALUES: usize = 1024 * 1024;

/// The server's limit on the names and values of one object's annotations, taken together.
const MAX_ANNOTATIONS: usize = 256 * 1024;

/// The part of [`MAX_ANNOTATIONS`] that the list of managed keys may not use. A key cannot be
/// removed unless there is room to record the start of its grace period.
const RESERVED_FOR_GRACE: usize = 1024;

/// The most bytes that recording the start of one grace period can take, for the longest key.
const LARGEST_GRACE_START: usize = 320;

/// Checks that an object could hold the desired content at all. The error says why not.
pub(super) fn check_desired(desired: &impl Resource, content: &KeyMap) -> Result<(), String> {
    let values = values_size(content);
    if values > MAX_VALUES {
        return Err(format!(
            "its values take {values} bytes, over the limit of 1 MiB"
        ));
    }
    let mut annotation = ProjectionAnnotation::default();
    annotation.keys.extend(content.keys().cloned());
    let annotations = annotations_size(desired, &annotation);
    if annotations > MAX_ANNOTATIONS - RESERVED_FOR_GRACE {
        return Err(format!(
            "its annotations and the list of its {} keys take {annotations} bytes, over the limit \
             of 255 KiB; split it into several objects",
            content.len()
        ));
    }
    Ok(())
}

/// Checks that the values of `stored` can change from `current` to `next`. The error says why not.
pub(super) fn check_values<K: Projectable>(
    stored: Option<&K>,
    current: &KeyMap,
    next: &KeyMap,
    desired: &KeyMap,
) -> Result<(), String> {
    if next != current && stored.is_some_and(K::is_immutable) {
        return Err("it is immutable".into());
    }
    if values_size(next) > MAX_VALUES {
        return Err(format!(
            "with the keys that must stay ({}), its values would be over the limit of 1 MiB",
            undesired_keys(next, desired)
        ));
    }
    Ok(())
}

/// Checks that the annotations of `object` have room to list the keys of `next`. A list that is
/// already too long is accepted if it does not grow.
pub(super) fn check_key_list(
    object: &impl Resource,
    current: &ProjectedState,
    next: &ProjectedState,
    desired: &KeyMap,
) -> Result<(), String> {
    let size = annotations_size(object, &next.annotation);
    if size > MAX_ANNOTATIONS - RESERVED_FOR_GRACE
        && size > annotations_size(object, &current.annotation)
    {
        return Err(format!(
            "with the keys that must stay ({}), its annotations and the list of its keys would be \
             over the limit of 255 KiB",
            undesired_keys(&next.content, desired)
        ));
    }
    Ok(())
}

/// How many bytes of the annotations of `object` may record when grace periods began.
pub(super) fn room_for_grace_starts(
    object: &impl Resource,
    annotation: &ProjectionAnnotation,
) -> usize {
    let free = MAX_ANNOTATIONS.saturating_sub(annotations_size(object, annotation));
    // Half of the room is left for other people's annotations, unless the other half is too small
    // for even one grace period.
    let one_start = free.min(LARGEST_GRACE_START);
    one_start.max(free / 2)
}

fn values_size(content: &KeyMap) -> usize {
    content.values().map(KeyValue::size).sum()
}

/// The size that the annotations of `object` would have with our `annotation`, not counting the
/// starts of grace periods.
fn annotations_size(object: &impl Resource, annotation: &ProjectionAnnotation) -> usize {
    let others: usize = object
        .annotations()
        .iter()
        .filter(|(name, _)| *name != PROJECTION_ANNOTATION)
        .map(|(name, value)| name.len() + value.len())
        .sum();
    let mut annotation = annotation.clone();
    annotation.unused = BTreeMap::new();
    others + PROJECTION_ANNOTATION.len() + annotations::print(&annotation).len()
}

fn undesired_keys(content: &KeyMap, desired: &KeyMap) -> String {
    let keys = content.keys().filter(|key| !desired.contains_key(*key));
    name_a_few(keys.map(String::as_str)).unwrap_or_else(|| "none".into())
}
