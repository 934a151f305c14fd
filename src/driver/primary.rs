//! What stands behind a driver's keys: the objects of a cache, or nothing.

use std::{fmt, sync::Arc};

use futures::{StreamExt, stream::BoxStream};
use kube_runtime::reflector::ObjectRef;

use super::{
    sources::{Predicate, PrimaryChanges, TriggerSource},
    strays::Strays,
    unreadable::Notices,
};
use crate::{
    Access, Cache, Error, ErrorKind, Result,
    cache::Object,
    gate::Gates,
    scope::{Answer, Question, Selection, SourceId},
};

/// Turns a key into what `reconcile` is called with.
pub(super) trait Primary<Key, T>: Send {
    /// `None` if there is nothing to reconcile.
    fn get(&self, key: &Key) -> Result<Option<T>>;

    /// The key to run for a trigger that names `key`, or `None` if the key has no object. If the object appears
    /// later, that is a trigger too, so nothing is lost.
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
    fn sources(&self, _filters: Vec<Predicate<T>>) -> Vec<Box<dyn TriggerSource<Key>>> {
        Vec::new()
    }

    /// Which objects the keys stand for.
    fn selection(&self) -> Option<Arc<Selection>> {
        None
    }

    /// Whether the key's object has left the cache's selector, and waits for a finalizer of ours.
    fn is_stray(&self, _key: &Key) -> bool {
        false
    }

    /// Gives the driver's name and gates, for the Events that are published about its objects.
    fn set_gates(&mut self, _driver: &str, _gates: &Gates) {}

    /// Tells the author of an object that it does not decode, if that is why [`get`](Self::get) has failed.
    fn report_unreadable(&mut self, _key: &Key, _error: &Error) {}

    #[cfg_attr(not(feature = "operator"), allow(dead_code))]
    fn recommended_access(&self) -> Vec<Access> {
        Vec::new()
    }

    /// Each key with its object, and then with each new version. `None` is an object that is gone.
    fn versions(&self) -> BoxStream<'static, (Key, Option<T>)>;

    /// Whether `namespace` has its own watch, because the cache was built with a list of namespaces.
    fn names(&self, _namespace: &str) -> bool {
        false
    }

    fn namespace<'a>(&self, _key: &'a Key) -> Option<&'a str> {
        None
    }

    /// How a key is printed in spans and warnings.
    fn describe(&self) -> Describe<Key>;
}

pub(super) type Describe<Key> = fn(&Key, &mut fmt::Formatter<'_>) -> fmt::Result;

/// A key, as a person would write it.
pub(super) struct DisplayKey<Key>(pub Arc<Key>, pub Describe<Key>);

impl<Key> fmt::Display for DisplayKey<Key> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.1)(&self.0, f)
    }
}

/// The keys of `Driver::for_keys`. No object stands behind them, and `reconcile` gets the key itself.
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

/// The objects of a cache, and the objects that have left its selector but still need our cleanup.
pub(super) struct CachedObjects<K: Object> {
    cache: Cache<K>,
    strays: Strays<K>,
    notices: Option<Notices>,
}

impl<K: Object> CachedObjects<K> {
    pub(super) fn new(cache: &Cache<K>) -> Self {
        Self {
            cache: cache.clone(),
            strays: Strays::new(cache),
            notices: None,
        }
    }
}

impl<K: Object> Primary<ObjectRef<K>, Arc<K>> for CachedObjects<K> {
    fn get(&self, key: &ObjectRef<K>) -> Result<Option<Arc<K>>> {
        match self.cache.read_one(self.cache.key_of(key)?, Answer::Whole) {
            Err(error) if error.kind() == ErrorKind::OutOfScope => Ok(None),
            Ok(None) => self.strays.get(key).transpose(),
            found => found,
        }
    }

    fn admit(&self, key: ObjectRef<K>) -> Option<ObjectRef<K>> {
        // A reference that lacks its namespace is a mistake in a mapper, which `get` will report.
        if (key.namespace.is_none() && self.cache.is_namespaced()) || self.is_stray(&key) {
            return Some(key);
        }
        self.cache.peek_reference(key)
    }

    fn is_gone(&self, key: &ObjectRef<K>) -> bool {
        !self.cache.peek_has(key) && !self.is_stray(key)
    }

    fn selection(&self) -> Option<Arc<Selection>> {
        Some(self.strays.selection.clone())
    }

    fn is_stray(&self, key: &ObjectRef<K>) -> bool {
        self.strays.get(key).is_some()
    }

    fn set_gates(&mut self, driver: &str, gates: &Gates) {
        self.notices = self
            .cache
            .api()
            .ok()
            .map(|api| Notices::new(api, driver, gates));
    }

    fn report_unreadable(&mut self, key: &ObjectRef<K>, error: &Error) {
        if let (Some(notices), Ok(key), ErrorKind::Invalid) =
            (&mut self.notices, self.cache.key_of(key), error.kind())
        {
            let version = self
                .cache
                .informer()
                .peek()
                .version(&key.namespace, &key.name);
            let mut finalizers = self.strays.selection.finalizers.lock().clone();
            finalizers.extend(
                self.cache
                    .informer()
                    .context()
                    .into_iter()
                    .flat_map(|it| it.finalizers(self.cache.informer().resource())),
            );
            notices.publish(key, version, error, finalizers);
        }
    }

    fn recommended_access(&self) -> Vec<Access> {
        let namespaces: Option<Vec<String>> =
            self.cache.informer().namespaces().into_iter().collect();
        crate::write::events::Publisher::access(
            namespaces.as_deref(),
            crate::cache::is_cluster_scoped::<K>(),
        )
    }

    fn is_own(&self, key: &ObjectRef<K>, cache: SourceId, question: &Question) -> bool {
        let Question::Object(read) = question else {
            return false;
        };
        cache == self.cache.informer().id()
            && *read.name == key.name
            && read.namespace() == key.namespace.as_deref()
    }

    fn keys(&self) -> Vec<ObjectRef<K>> {
        self.cache.peek_references()
    }

    fn sources(
        &self,
        filters: Vec<Predicate<Arc<K>>>,
    ) -> Vec<Box<dyn TriggerSource<ObjectRef<K>>>> {
        let changes: Box<dyn TriggerSource<ObjectRef<K>>> =
            Box::new(PrimaryChanges::new(&self.cache, filters));
        [changes].into_iter().chain(self.strays.source()).collect()
    }

    fn versions(&self) -> BoxStream<'static, (ObjectRef<K>, Option<Arc<K>>)> {
        let versions = self.cache.changes().map(|change| {
            let object = change.after().cloned();
            (change.into_reference(), object)
        });
        versions.boxed()
    }

    fn names(&self, namespace: &str) -> bool {
        self.cache.informer().names(namespace)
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
