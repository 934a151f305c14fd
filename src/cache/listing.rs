//! The answer to a list of a cache.

use std::{fmt, ops::Deref, sync::Arc};

use super::{
    held::{HeldObject, Reader},
    object::Object,
};
use crate::{Error, Result};

/// The objects of a [`Cache`](super::Cache) that decode, in no particular order, and an error for
/// each one that does not. It derefs to a slice of the objects.
#[derive(Clone)]
pub struct Readable<K> {
    objects: Vec<Arc<K>>,
    unreadable: Vec<Error>,
}

impl<K> Readable<K> {
    /// An error for each object that was left out because it does not decode.
    pub fn unreadable(&self) -> &[Error] {
        &self.unreadable
    }

    /// The objects, or the first error if any object was left out.
    pub(super) fn whole(self) -> Result<Vec<Arc<K>>> {
        self.unreadable
            .into_iter()
            .next()
            .map_or(Ok(self.objects), Err)
    }

    pub(super) fn into_parts(self) -> (Vec<Arc<K>>, Vec<Error>) {
        (self.objects, self.unreadable)
    }
}

impl<K> Deref for Readable<K> {
    type Target = [Arc<K>];

    fn deref(&self) -> &[Arc<K>] {
        &self.objects
    }
}

impl<K> IntoIterator for Readable<K> {
    type Item = Arc<K>;
    type IntoIter = std::vec::IntoIter<Arc<K>>;

    fn into_iter(self) -> Self::IntoIter {
        self.objects.into_iter()
    }
}

impl<'a, K> IntoIterator for &'a Readable<K> {
    type Item = &'a Arc<K>;
    type IntoIter = std::slice::Iter<'a, Arc<K>>;

    fn into_iter(self) -> Self::IntoIter {
        self.objects.iter()
    }
}

/// Leaves out the objects, which may be Secrets.
impl<K> fmt::Debug for Readable<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Readable")
            .field("len", &self.objects.len())
            .field("unreadable", &self.unreadable)
            .finish()
    }
}

/// The objects that a list has taken from the table under its lock. They are decoded after the lock is released.
pub(super) struct ListSnapshot<K> {
    readable: Readable<K>,
    packed: Vec<HeldObject<K>>,
}

impl<K: Object> ListSnapshot<K> {
    pub(super) fn new<'a>(
        held: impl Iterator<Item = &'a HeldObject<K>>,
        count: usize,
        unreadable: Vec<Error>,
    ) -> Self {
        let mut objects = Vec::with_capacity(count);
        let mut packed = Vec::new();
        held.for_each(|held| match held.read() {
            HeldObject::Decoded(object) => objects.push(object),
            held => packed.push(held),
        });
        Self {
            readable: Readable {
                objects,
                unreadable,
            },
            packed,
        }
    }

    pub(super) fn decode(self) -> Readable<K> {
        let mut readable = self.readable;
        for held in self.packed {
            match held.decode(Reader::List) {
                Ok(object) => readable.objects.push(object),
                Err(error) => readable.unreadable.push(error),
            }
        }
        // The first error may end up in a status, which must not change from list to list.
        readable
            .unreadable
            .sort_by(|a, b| a.message().cmp(b.message()));
        readable
    }

    /// The objects that decode. Each object is decoded only when the iterator reaches it.
    pub(super) fn one_by_one(self) -> impl Iterator<Item = Arc<K>> {
        let packed = self
            .packed
            .into_iter()
            .filter_map(|it| it.decode(Reader::Passing).ok());
        self.readable.into_iter().chain(packed)
    }
}
