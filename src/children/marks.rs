//! What is stored on a child: format 1.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::internal::marks::{self, Format};

/// The label that names the operator which made the child.
pub(crate) const OWNER_LABEL: &str = marks::CHILDREN_LABEL;

/// The label that has the parent's UID.
pub(crate) const PARENT_LABEL: &str = "kube-steady/parent";

/// The annotation that holds [`Marks`].
pub(crate) const MARKS_ANNOTATION: &str = "kube-steady/child";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Marks {
    pub format: Format,
    /// A digest of the desired object that was last written. A create-only child has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

impl Marks {
    /// `None` if they are missing or garbled, which the next write mends.
    pub(super) fn of(meta: &ObjectMeta) -> Option<Self> {
        marks::parse(annotation(meta, MARKS_ANNOTATION)?).ok()
    }

    /// Whether a later release has written marks that are not ours to act on.
    pub(super) fn are_of_another_format(meta: &ObjectMeta) -> bool {
        let text = annotation(meta, MARKS_ANNOTATION).unwrap_or_default();
        let format = marks::parse::<Value>(text)
            .ok()
            .and_then(|it| it["format"].as_u64());
        format.is_some_and(|format| format != u64::from(u32::from(Format)))
    }
}

pub(super) fn label<'a>(meta: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    meta.labels.as_ref()?.get(name).map(String::as_str)
}

fn annotation<'a>(meta: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(name).map(String::as_str)
}
