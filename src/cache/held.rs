//! An object as a cache holds it, and a set of them on its way to a reader.

use std::sync::Arc;

use super::{Listing, Object, lifecycle::Lifecycle, packed::Packed};
use crate::{Error, Result};

/// One version of an object.
#[derive(Clone)]
pub(crate) enum Held<K> {
    Decoded(Arc<K>),
    Packed(Arc<Packed>),
}

impl<K: Object> Held<K> {
    /// Decoding is slow, so this is to be called after the table's lock is released.
    pub(super) fn decode(self) -> Result<Arc<K>> {
        match self {
            Self::Decoded(object) => Ok(object),
            Self::Packed(packed) => packed.decode(),
        }
    }

    /// Decodes the object for good. One that does not decode stays packed, so reading it still fails.
    pub(super) fn unpack(&mut self) -> Option<&mut Arc<K>> {
        if let Self::Packed(packed) = self {
            *self = Self::Decoded(packed.decode().ok()?);
        }
        match self {
            Self::Decoded(object) => Some(object),
            Self::Packed(_) => None,
        }
    }

    pub(super) fn lifecycle(&self) -> Lifecycle {
        match self {
            Self::Decoded(object) => Lifecycle::of(&**object),
            Self::Packed(packed) => packed.lifecycle,
        }
    }
}

/// What a list has taken from the table under its lock.
pub(super) struct Found<K> {
    decoded: Vec<Arc<K>>,
    packed: Vec<Arc<Packed>>,
    unreadable: Vec<Error>,
}

impl<K: Object> Found<K> {
    pub(super) fn new<'a>(held: impl Iterator<Item = &'a Held<K>>, unreadable: Vec<Error>) -> Self {
        let mut decoded = Vec::with_capacity(held.size_hint().0);
        let mut packed = Vec::new();
        held.for_each(|held| match held {
            Held::Decoded(object) => decoded.push(object.clone()),
            Held::Packed(object) => packed.push(object.clone()),
        });
        Self {
            decoded,
            packed,
            unreadable,
        }
    }

    pub(super) fn decode(mut self) -> Listing<K> {
        if !self.packed.is_empty() {
            for packed in self.packed {
                match packed.decode() {
                    Ok(object) => self.decoded.push(object),
                    Err(error) => self.unreadable.push(error),
                }
            }
            // The first error may end up in a status, which must not change from list to list.
            self.unreadable.sort_by(|a, b| a.message().cmp(b.message()));
        }
        Listing::new(self.decoded, self.unreadable)
    }

    /// The objects that decode. Each is decoded only when its turn comes.
    pub(super) fn one_by_one(self) -> impl Iterator<Item = Arc<K>> {
        let packed = self.packed.into_iter().filter_map(|it| it.decode().ok());
        self.decoded.into_iter().chain(packed)
    }
}
