//! What the projector stores on its objects: format 1.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::internal::marks::{self, Format};

/// The label that names the projector's owner.
pub(crate) const OWNER: &str = "kube-steady/projector";

/// The annotation that holds [`Marks`].
pub(crate) const MARKS: &str = "kube-steady/projection";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Marks {
    format: Format,
    /// The keys that the projector manages. It touches no other.
    pub keys: BTreeSet<String>,
    /// Since when each key that waits out its grace period has been unused.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unused: BTreeMap<String, Timestamp>,
    /// The newest generation that has been reconciled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<i64>,
    /// The UID of the controller that it was last reconciled for, and whose generation that is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub controller: Option<String>,
}

impl Marks {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        marks::parse(text)
    }
}
