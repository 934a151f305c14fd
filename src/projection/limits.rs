//! The API server's limits on one object, checked before a write can run into them.

use std::collections::BTreeMap;

use kube_client::{Resource, ResourceExt};

use super::{
    Projectable,
    content::{Content, Value},
    marks::{MARKS_ANNOTATION, Marks},
    plan::{State, name_a_few},
};
use crate::internal::marks;

/// The server's limit on the values of one object, taken together.
const MAX_VALUES: usize = 1024 * 1024;

/// The server's limit on the names and values of one object's annotations, taken together.
const MAX_ANNOTATIONS: usize = 256 * 1024;

/// The part of [`MAX_ANNOTATIONS`] that the list of managed keys may not use. A key cannot be
/// removed unless there is room to record the start of its grace period.
const RESERVED_FOR_GRACE: usize = 1024;

/// The most bytes that recording the start of one grace period can take, for the longest key.
const LARGEST_GRACE_MARK: usize = 320;

/// Checks that an object could hold the desired content at all. The error says why not.
pub(super) fn check_desired(desired: &impl Resource, content: &Content) -> Result<(), String> {
    let values = values_size(content);
    if values > MAX_VALUES {
        return Err(format!(
            "its values take {values} bytes, over the limit of 1 MiB"
        ));
    }
    let mut marks = Marks::default();
    marks.keys.extend(content.keys().cloned());
    let annotations = annotations_size(desired, &marks);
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
    current: &Content,
    next: &Content,
    desired: &Content,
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
    current: &State,
    next: &State,
    desired: &Content,
) -> Result<(), String> {
    let size = annotations_size(object, &next.marks);
    if size > MAX_ANNOTATIONS - RESERVED_FOR_GRACE
        && size > annotations_size(object, &current.marks)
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
pub(super) fn room_for_grace_marks(object: &impl Resource, marks: &Marks) -> usize {
    let free = MAX_ANNOTATIONS.saturating_sub(annotations_size(object, marks));
    // Half of the room is left for other people's annotations, unless the other half is too small
    // for even one grace period.
    let one_mark = free.min(LARGEST_GRACE_MARK);
    one_mark.max(free / 2)
}

fn values_size(content: &Content) -> usize {
    content.values().map(Value::size).sum()
}

/// The size that the annotations of `object` would have with our `annotation`, not counting the
/// starts of grace periods.
fn annotations_size(object: &impl Resource, marks: &Marks) -> usize {
    let others: usize = object
        .annotations()
        .iter()
        .filter(|(name, _)| *name != MARKS_ANNOTATION)
        .map(|(name, value)| name.len() + value.len())
        .sum();
    let mut marks = marks.clone();
    marks.unused = BTreeMap::new();
    others + MARKS_ANNOTATION.len() + marks::print(&marks).len()
}

fn undesired_keys(content: &Content, desired: &Content) -> String {
    let keys = content.keys().filter(|key| !desired.contains_key(*key));
    name_a_few(keys.map(String::as_str)).unwrap_or_else(|| "none".into())
}
