//! One use of one key.

use crate::internal::pod_spec::Need;

/// One use of a key, by a pod or workload that would break without the key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyUse {
    holder: String,
    key: String,
    need: Need,
}

impl KeyUse {
    /// `holder` names the pod or workload for messages, as in `Pod/web-0`. The key `*` stands for
    /// every key.
    pub fn new(holder: impl Into<String>, key: impl Into<String>, need: Need) -> Self {
        Self {
            holder: holder.into(),
            key: key.into(),
            need,
        }
    }

    /// The pod or workload that uses the key.
    pub fn holder(&self) -> &str {
        &self.holder
    }

    /// The key, or `*`.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// How the key is used.
    pub fn need(&self) -> Need {
        self.need
    }
}
