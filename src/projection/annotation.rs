//! The label and the annotation that the projector stores on its objects, in format 1.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::internal::annotations::{self, Format};

/// The label that names the operator whose projector manages the object.
pub(crate) const OWNER_LABEL: &str = "kube-steady/projector";

/// The annotation that holds [`ProjectionAnnotation`].
pub(crate) const PROJECTION_ANNOTATION: &str = "kube-steady/projection";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ProjectionAnnotation {
    format: Format,
    /// The keys that the projector manages. It touches no other.
    pub keys: BTreeSet<String>,
    /// Since when each key that waits out its grace period has been unused.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unused: BTreeMap<String, Timestamp>,
    /// The newest generation that has been reconciled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<i64>,
    /// The UID of the controller that the object was last reconciled for. `generation` belongs to
    /// this controller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub controller: Option<String>,
    /// The labels that the projector has set.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub labels: BTreeSet<String>,
    /// The annotations that the projector has set.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub annotations: BTreeSet<String>,
}

impl ProjectionAnnotation {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        annotations::parse(text)
    }
}

/// The most that `key` adds to the annotation by being in [`ProjectionAnnotation::unused`].
pub(super) fn grace_start_size(key: &str) -> usize {
    key.len() + r#""":"-009999-01-02T03:04:05.678901234Z","#.len()
}

/// What [`ProjectionAnnotation::unused`] adds to the annotation, beside its entries.
pub(super) const GRACE_STARTS_OVERHEAD: usize = r#","unused":{}"#.len();
