//! What the propagator stores on its copies: format 1.

use std::collections::BTreeSet;

use kube_client::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::internal::{
    marks::{self, Format},
    names,
};

/// The label that names the propagator's owner.
pub(crate) const OWNER: &str = "kube-steady/propagator";

/// The annotation that holds [`Marks`].
pub(crate) const MARKS: &str = "kube-steady/propagation";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marks {
    pub format: Format,
    /// The namespace of the source.
    pub origin: String,
    /// The copy's own `namespace/name`. A user's clone of a copy has the marks too, and is not ours.
    pub copy: String,
    /// The labels that came from the source, and go when the source drops them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub labels: BTreeSet<String>,
    /// Likewise the annotations.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub annotations: BTreeSet<String>,
    /// A digest of how the server changed what we wrote, if it did. That much drift is no edit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<String>,
}

impl Marks {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let marks: Self = marks::parse(text)?;
        names::namespace(&marks.origin).map_err(|error| error.message().to_owned())?;
        Ok(marks)
    }

    /// The marks of `object`, if it is a copy that `owner` made.
    pub(super) fn of(object: &impl Resource, owner: &str) -> Option<Self> {
        object.labels().get(OWNER).filter(|label| *label == owner)?;
        let marks = Self::parse(object.annotations().get(MARKS)?).ok()?;
        let (namespace, name) = (
            object.meta().namespace.as_deref()?,
            object.meta().name.as_deref()?,
        );
        (marks.copy.split_once('/') == Some((namespace, name)) && marks.origin != namespace)
            .then_some(marks)
    }
}

/// Whether some propagator has had a hand in `object`. Such an object is never a source.
pub(super) fn is_marked(object: &impl Resource) -> bool {
    object.labels().contains_key(OWNER) || object.annotations().contains_key(MARKS)
}

/// Why an object that has the label of `owner` cannot be known for a copy or a clone of one.
pub(super) fn damage(object: &impl Resource, owner: &str) -> Option<String> {
    object.labels().get(OWNER).filter(|label| *label == owner)?;
    let why = object
        .annotations()
        .get(MARKS)
        .map_or(Some("it is missing".into()), |text| {
            Marks::parse(text).err()
        })?;
    Some(format!(
        "left alone: it has our label, but its annotation {MARKS} cannot be read: {why}"
    ))
}
