//! The label and the annotation that the propagator stores on its copies, in format 1.

use std::collections::BTreeSet;

use kube_client::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::internal::{
    annotations::{self, Format},
    names,
};

/// The label that names the operator whose propagator made the copy.
pub(crate) const OWNER_LABEL: &str = "kube-steady/propagator";

/// The annotation that holds [`PropagationAnnotation`].
pub(crate) const PROPAGATION_ANNOTATION: &str = "kube-steady/propagation";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PropagationAnnotation {
    pub format: Format,
    /// The namespace of the source.
    pub origin: String,
    /// The copy's own `namespace/name`. A user's clone of a copy has our label and annotation too,
    /// and this field shows that the clone is not ours.
    pub copy: String,
    /// The labels that came from the source. They are removed when the source drops them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub labels: BTreeSet<String>,
    /// The annotations that came from the source. They are removed when the source drops them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub annotations: BTreeSet<String>,
    /// A digest of the changes that the server made to our write, if any. A copy that differs by
    /// exactly these changes counts as up to date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<String>,
}

impl PropagationAnnotation {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let annotation: Self = annotations::parse(text)?;
        names::namespace(&annotation.origin).map_err(|error| error.message().to_owned())?;
        Ok(annotation)
    }

    /// The annotation of `object`, if the object is a copy that `owner` made.
    pub(super) fn of(object: &impl Resource, owner: &str) -> Option<Self> {
        if !has_label_of(object, owner) {
            return None;
        }
        let annotation = Self::parse(object.annotations().get(PROPAGATION_ANNOTATION)?).ok()?;
        let namespace = object.meta().namespace.as_deref()?;
        let name = object.meta().name.as_deref()?;
        let is_clone = annotation.copy.split_once('/') != Some((namespace, name));
        if is_clone || annotation.origin == namespace {
            return None;
        }
        Some(annotation)
    }

    /// A placeholder for a copy that an earlier controller made, which has no annotation of ours.
    pub(super) fn for_adoption(origin: String) -> Self {
        Self {
            origin,
            ..Self::default()
        }
    }

    /// Whether this comes from [`for_adoption`](Self::for_adoption), and is not stored yet.
    pub(super) fn is_for_adoption(&self) -> bool {
        self.copy.is_empty()
    }
}

/// Whether `object` has the label or the annotation of any propagator. Such an object is never a
/// source.
pub(super) fn has_propagator_metadata(object: &impl Resource) -> bool {
    object.labels().contains_key(OWNER_LABEL)
        || object.annotations().contains_key(PROPAGATION_ANNOTATION)
}

/// A message for an object that has the label of `owner`, but whose annotation is missing or
/// unreadable. Such an object may be our copy or a user's clone, so it is left alone.
pub(super) fn why_unreadable(object: &impl Resource, owner: &str) -> Option<String> {
    if !has_label_of(object, owner) {
        return None;
    }
    let why = match object.annotations().get(PROPAGATION_ANNOTATION) {
        Some(text) => PropagationAnnotation::parse(text).err()?,
        None => "it is missing".into(),
    };
    Some(format!(
        "left alone: it has our label, but its annotation {PROPAGATION_ANNOTATION} cannot be \
         read: {why}"
    ))
}

fn has_label_of(object: &impl Resource, owner: &str) -> bool {
    object
        .labels()
        .get(OWNER_LABEL)
        .is_some_and(|label| label == owner)
}
