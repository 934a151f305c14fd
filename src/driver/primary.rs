//! What stands behind a driver's keys: the objects of a cache, or nothing.

use std::{fmt, sync::Arc};

use futures::{StreamExt, stream::BoxStream};
use kube_runtime::reflector::ObjectRef;

use super::sources::{Predicate, PrimaryChanges, Source};
use crate::{
    Cache, ErrorKind, Result,
    cache::Object,
    scope::{Answer, Question, SourceId},
};

/// Turns a key into what `reconcile` is called with.
pub(super) trait Primary<Key, T>: Send {
    /// `None` if there is nothing to reconcile.
    fn get(&self, key: &Key) -> Result<Option<T>>;

    /// The key that a trigger for `key` is to run, or `None` if it has no object. An object that
    /// appears later is a trigger of its own, so nothing is lost.
    fn admit(&self, key: Key) -> Option<Key> {
        Some(key)
    }

    /// Whether keys stand for objects, so that we hear when one is gone.
    fn has_objects(&self) -> bool {
        true
    }

    fn is_gone(&self, key: &Key) -> bool;

    /// Whether a read was of the key's own object, whose changes are triggers already.
    fn is_own(&self, _key: &Key, _cache: SourceId, _question: &Question) -> bool {
        false
    }

    fn keys(&self) -> Vec<Key> {
        Vec::new()
    }

    /// The triggers that the objects themselves give.
    fn source(&self, _filters: Vec<Predicate<T>>) -> Option<Box<dyn Source<Key>>> {
        None
    }

    /// Each key with its object, and then with each new version. `None` is an object that is gone.
    fn versions(&self) -> BoxStream<'static, (Key, Option<T>)>;

    /// Whether `namespace` is one of several that were asked for by name.
    fn names(&self, _namespace: &str) -> bool {
        false
    }

    fn namespace<'a>(&self, _key: &'a Key) -> Option<&'a str> {
        None
    }

    /// How a key reads in spans and warnings.
    fn describe(&self) -> Describe<Key>;
}

pub(super) type Describe<Key> = fn(&Key, &mut fmt::Formatter<'_>) -> fmt::Result;

/// A key, as a person would write it.
pub(super) struct Named<Key>(pub Arc<Key>, pub Describe<Key>);

impl<Key> fmt::Display for Named<Key> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.1)(&self.0, f)
    }
}

/// Keys that are their own input.
pub(super) struct BareKeys;

impl<Key: Clone + fmt::Debug + Send + 'static> Primary<Key, Key> for BareKeys {
    fn get(&self, key: &Key) -> Result<Option<Key>> {
        Ok(Some(key.clone()))
    }

    fn has_objects(&self) -> bool {
        false
    }

    fn is_gone(&self, _key: &Key) -> bool {
        false
    }

    fn versions(&self) -> BoxStream<'static, (Key, Option<Key>)> {
        futures::stream::empty().boxed()
    }

    fn describe(&self) -> Describe<Key> {
        Key::fmt
    }
}

impl<K: Object> Primary<ObjectRef<K>, Arc<K>> for Cache<K> {
    fn get(&self, key: &ObjectRef<K>) -> Result<Option<Arc<K>>> {
        match self.read_one(self.key_of(key)?, Answer::Whole) {
            Err(error) if error.kind() == ErrorKind::OutOfScope => Ok(None),
            found => found,
        }
    }

    fn admit(&self, key: ObjectRef<K>) -> Option<ObjectRef<K>> {
        // A reference that lacks its namespace is a mistake in a mapper, which `get` will report.
        if key.namespace.is_none() && self.is_namespaced() {
            return Some(key);
        }
        self.peek_reference(key)
    }

    fn is_gone(&self, key: &ObjectRef<K>) -> bool {
        !self.peek_has(key)
    }

    fn is_own(&self, key: &ObjectRef<K>, cache: SourceId, question: &Question) -> bool {
        let Question::Object(read) = question else {
            return false;
        };
        cache == self.informer().id()
            && *read.name == key.name
            && read.namespace() == key.namespace.as_deref()
    }

    fn keys(&self) -> Vec<ObjectRef<K>> {
        self.peek_references()
    }

    fn source(&self, filters: Vec<Predicate<Arc<K>>>) -> Option<Box<dyn Source<ObjectRef<K>>>> {
        Some(Box::new(PrimaryChanges::new(self, filters)))
    }

    fn versions(&self) -> BoxStream<'static, (ObjectRef<K>, Option<Arc<K>>)> {
        let versions = self.changes().map(|change| {
            let object = change.after().cloned();
            (change.into_reference(), object)
        });
        versions.boxed()
    }

    fn names(&self, namespace: &str) -> bool {
        self.informer().names(namespace)
    }

    fn namespace<'a>(&self, key: &'a ObjectRef<K>) -> Option<&'a str> {
        key.namespace.as_deref()
    }

    fn describe(&self) -> Describe<ObjectRef<K>> {
        |key, f| match &key.namespace {
            Some(namespace) => write!(f, "{namespace}/{}", key.name),
            None => f.write_str(&key.name),
        }
    }
}
