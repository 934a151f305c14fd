//! The writes of one reconcile. They do not count as changes of what the reconcile has read.

use std::collections::HashMap;

use http::Method;

use crate::internal::{
    barrier::{NEVER_STORED, Reply, Stamp, WriteRequest},
    key::Key,
};

/// The writes to each object in order, by resource.
#[derive(Clone, Default)]
pub(crate) struct OwnWrites(HashMap<String, HashMap<Key, Vec<OwnWrite>>>);

#[derive(Clone)]
enum OwnWrite {
    /// `None` stands for a create.
    Stored {
        before: Option<Stamp>,
        after: Stamp,
    },
    Deleted {
        uid: String,
    },
}

/// What an object should be like now, if nobody else has written to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ExpectedVersion<'a> {
    Absent,
    At(Stamp),
    /// We have deleted this UID. Until it is gone, finalizers and the kubelet go on changing it.
    Going(&'a str),
}

impl ExpectedVersion<'_> {
    /// `live` is the object's version and UID, if it exists.
    pub(crate) fn is_met_by(self, live: Option<(Stamp, &str)>) -> bool {
        match (self, live) {
            (Self::Absent | Self::Going(_), None) => true,
            (Self::At(expected), Some((version, _))) => version == expected,
            (Self::Going(deleted), Some((_, uid))) => uid == deleted,
            _ => false,
        }
    }
}

impl OwnWrites {
    /// Notes a write. A write with no precondition is left out, because it may have followed someone else's write.
    pub(super) fn note(&mut self, request: &WriteRequest, reply: &Reply) {
        let (name, write) = match (reply, request.precondition.as_deref()) {
            (Reply::Deleted { uid }, _) => (
                request.name.as_ref(),
                OwnWrite::Deleted { uid: uid.clone() },
            ),
            (Reply::Stored { name, uid, .. }, _) if request.method == Method::DELETE => {
                (Some(name), OwnWrite::Deleted { uid: uid.clone() })
            }
            (Reply::Stored { name, version, .. }, precondition)
                if precondition.is_some() || request.is_create() =>
            {
                let before = precondition.filter(|it| *it != NEVER_STORED).map(Stamp::of);
                (
                    Some(name),
                    OwnWrite::Stored {
                        before,
                        after: Stamp::of(version),
                    },
                )
            }
            _ => return,
        };
        if let Some(name) = name {
            let collection = &request.collection;
            self.push(
                collection.resource_name(),
                Key::new(&collection.namespace, name),
                write,
            );
        }
    }

    /// Notes a write that had no precondition, and whose reply shows that it followed `before`.
    pub(super) fn note_step(&mut self, resource: String, key: Key, before: Stamp, after: Stamp) {
        self.push(
            resource,
            key,
            OwnWrite::Stored {
                before: Some(before),
                after,
            },
        );
    }

    /// The state that an object should have now: the version `seen`, with this reconcile's writes applied.
    pub(crate) fn expected(
        &self,
        resource: &str,
        key: &Key,
        seen: Option<Stamp>,
    ) -> ExpectedVersion<'_> {
        let writes = self.0.get(resource).and_then(|it| it.get(key));
        let start = seen.map_or(ExpectedVersion::Absent, ExpectedVersion::At);
        writes
            .into_iter()
            .flatten()
            .fold(start, |state, write| match (write, state) {
                (OwnWrite::Deleted { uid }, _) => ExpectedVersion::Going(uid),
                (
                    OwnWrite::Stored {
                        before: None,
                        after,
                    },
                    ExpectedVersion::Absent | ExpectedVersion::Going(_),
                ) => ExpectedVersion::At(*after),
                (
                    OwnWrite::Stored {
                        before: Some(before),
                        after,
                    },
                    ExpectedVersion::At(version),
                ) if *before == version => ExpectedVersion::At(*after),
                _ => state,
            })
    }

    /// Whether one of our writes has stored this version of an object.
    pub(super) fn has_stored(&self, resource: &str, key: &Key, version: Stamp) -> bool {
        let mut writes = self
            .0
            .get(resource)
            .and_then(|it| it.get(key))
            .into_iter()
            .flatten();
        writes.any(|write| matches!(write, OwnWrite::Stored { after, .. } if *after == version))
    }

    fn push(&mut self, resource: String, key: Key, write: OwnWrite) {
        self.0
            .entry(resource)
            .or_default()
            .entry(key)
            .or_default()
            .push(write);
    }
}
