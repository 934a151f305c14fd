//! One use of one key.

use crate::internal::pod_spec::Need;

/// One thing that would break without a key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyUse {
    holder: String,
    key: String,
    need: Need,
}

impl KeyUse {
    /// `holder` names the user for a person, as in `Pod/web-0`. The key `*` stands for every key.
    pub fn new(holder: impl Into<String>, key: impl Into<String>, need: Need) -> Self {
        Self {
            holder: holder.into(),
            key: key.into(),
            need,
        }
    }

    /// Who uses the key.
    pub fn holder(&self) -> &str {
        &self.holder
    }

    /// The key, or `*`.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// How it is used.
    pub fn need(&self) -> Need {
        self.need
    }
}
