//! The answer to a list of a cache.

use std::{fmt, ops::Deref, sync::Arc};

use crate::{Error, Result};

/// Objects from a [`Cache`](super::Cache), in no particular order. It derefs to a slice.
///
/// One object that does not decode does not hide the rest: it is left out, and named in
/// [`unreadable`](Self::unreadable). Where an absence matters, call [`complete`](Self::complete).
#[derive(Clone)]
pub struct Listing<K> {
    objects: Vec<Arc<K>>,
    unreadable: Vec<Error>,
}

impl<K> Listing<K> {
    pub(super) fn new(objects: Vec<Arc<K>>, unreadable: Vec<Error>) -> Self {
        Self {
            objects,
            unreadable,
        }
    }

    /// An error for each object that might belong here, but does not decode.
    pub fn unreadable(&self) -> &[Error] {
        &self.unreadable
    }

    /// The objects, if none was left out.
    ///
    /// # Errors
    ///
    /// The first of [`unreadable`](Self::unreadable).
    pub fn complete(self) -> Result<Vec<Arc<K>>> {
        self.unreadable
            .into_iter()
            .next()
            .map_or(Ok(self.objects), Err)
    }

    pub(super) fn into_parts(self) -> (Vec<Arc<K>>, Vec<Error>) {
        (self.objects, self.unreadable)
    }
}

impl<K> Deref for Listing<K> {
    type Target = [Arc<K>];

    fn deref(&self) -> &[Arc<K>] {
        &self.objects
    }
}

impl<K> IntoIterator for Listing<K> {
    type Item = Arc<K>;
    type IntoIter = std::vec::IntoIter<Arc<K>>;

    fn into_iter(self) -> Self::IntoIter {
        self.objects.into_iter()
    }
}

impl<'a, K> IntoIterator for &'a Listing<K> {
    type Item = &'a Arc<K>;
    type IntoIter = std::slice::Iter<'a, Arc<K>>;

    fn into_iter(self) -> Self::IntoIter {
        self.objects.iter()
    }
}

/// Leaves out the objects, which may be Secrets.
impl<K> fmt::Debug for Listing<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listing")
            .field("len", &self.objects.len())
            .field("unreadable", &self.unreadable)
            .finish()
    }
}
