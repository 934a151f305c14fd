//! The metadata that tells an edit of an object from any other change. A cache knows it without decoding the
//! object.

use kube_client::Resource;

use crate::internal::digest::digest;

/// The identity, generation and deletion state of one version of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lifecycle {
    /// A digest of the UID.
    pub uid: u64,
    pub generation: Option<i64>,
    pub is_terminating: bool,
}

impl Lifecycle {
    pub(super) fn new(uid: &str, generation: Option<i64>, is_terminating: bool) -> Self {
        Self {
            uid: digest(uid.as_bytes()),
            generation,
            is_terminating,
        }
    }

    pub(super) fn of(object: &impl Resource) -> Self {
        let meta = object.meta();
        let uid = meta.uid.as_deref().unwrap_or_default();
        Self::new(uid, meta.generation, meta.deletion_timestamp.is_some())
    }
}
