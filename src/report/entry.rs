//! One line of a report.

use std::fmt;

use serde::{Serialize, Serializer, ser::SerializeMap};

use super::Reason;
use crate::Error;

/// One line of a [`Report`](super::Report).
#[derive(Clone, Debug)]
pub struct Entry {
    pub(super) reason: Reason,
    pub(super) subject: String,
    pub(super) detail: String,
    pub(super) error: Option<Error>,
}

impl Entry {
    /// What happened.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// What it happened to: a token's ID, a key's name, or a copy's `namespace/name`.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// The details, for a person: which pod is gone, what uses the key, where the copy is from.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// The error, if the reason is [`Reason::Failed`].
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}: {}",
            self.reason.as_str(),
            self.subject,
            self.detail
        )
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("reason", self.reason.as_str())?;
        map.serialize_entry("subject", &self.subject)?;
        map.serialize_entry("detail", &self.detail)?;
        if let Some(error) = &self.error {
            map.serialize_entry("error", error.kind().as_str())?;
        }
        map.end()
    }
}
