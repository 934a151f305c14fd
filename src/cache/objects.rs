//! What a [`Cache`](super::Cache) keeps in step with its objects: its indexes, and kube's `Store`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use kube_runtime::{
    reflector::{Store, store::Writer},
    watcher::Event,
};

use super::{
    held::{HeldObject, Pool},
    listing::ListSnapshot,
    object::{Object, reference},
};
use crate::{
    Error,
    internal::informer::{EventHandler, Key, Spaces},
    scope::IndexKey,
};

#[derive(Clone)]
pub(crate) struct Stored<K> {
    pub(super) object: HeldObject<K>,
    /// The box keeps the table's entries small, since most caches have no index.
    filing: Option<Box<Filing>>,
}

/// The indexes that contain an object, each with the object's key in that index.
#[derive(Clone)]
struct Filing(Box<[IndexKey]>);

impl<K> Stored<K> {
    pub(super) fn new(object: HeldObject<K>, keys: Vec<IndexKey>) -> Self {
        let filing = (!keys.is_empty()).then(|| Box::new(Filing(keys.into())));
        Self { object, filing }
    }
}

struct CacheIndex<K> {
    /// A bucket holds the objects themselves, because looking each one up in the table would take ten times as
    /// long.
    buckets: HashMap<Arc<str>, BTreeMap<Key, HeldObject<K>>>,
}

pub(crate) struct Objects<K: Object> {
    dyntype: K::DynamicType,
    indexes: Vec<CacheIndex<K>>,
    /// Created only when the user asks for it, because kube's `Writer` clones each object that it is given.
    store: Option<Store<K>>,
    writer: Option<Writer<K>>,
    /// Whether the store is filled, and follows the table.
    filled: bool,
    closed: bool,
    /// The intake reads this, outside the table's lock.
    holds_decoded: Arc<AtomicBool>,
    pool: Arc<Pool<K>>,
}

impl<K: Object> Objects<K> {
    pub(super) fn new(
        dyntype: K::DynamicType,
        indexes: usize,
        pool: Arc<Pool<K>>,
        holds_decoded: Arc<AtomicBool>,
    ) -> Self {
        let indexes = (0..indexes)
            .map(|_| CacheIndex {
                buckets: HashMap::new(),
            })
            .collect();
        Self {
            dyntype,
            indexes,
            store: None,
            writer: None,
            filled: false,
            closed: false,
            holds_decoded,
            pool,
        }
    }

    pub(super) fn lookup(
        &self,
        (position, key): &IndexKey,
        namespace: Option<&str>,
        unreadable: Vec<Error>,
    ) -> ListSnapshot<K> {
        match (self.indexes[*position].buckets.get(key), namespace) {
            (None, _) => ListSnapshot::new(std::iter::empty(), 0, unreadable),
            (Some(bucket), None) => ListSnapshot::new(bucket.values(), bucket.len(), unreadable),
            (Some(bucket), Some(namespace)) => {
                let within = bucket
                    .range(Key::new(namespace, "")..)
                    .take_while(|(key, _)| *key.namespace == *namespace);
                ListSnapshot::new(within.map(|(_, object)| object), 0, unreadable)
            }
        }
    }

    /// Returns the store, and creates it on the first call. `complete` is the table's content if the first sync is
    /// over.
    pub(super) fn store(&mut self, complete: Option<&mut Spaces<Stored<K>>>) -> Store<K> {
        if let Some(store) = &self.store {
            return store.clone();
        }
        self.holds_decoded.store(true, Relaxed);
        let writer = Writer::new(self.dyntype.clone());
        let store = self.store.insert(writer.as_reader()).clone();
        self.writer = Some(writer);
        if let Some(spaces) = complete {
            self.completed(spaces);
        }
        if self.closed {
            self.closed();
        }
        store
    }

    fn update_indexes(
        &mut self,
        key: &Key,
        before: Option<&Stored<K>>,
        after: Option<&mut Stored<K>>,
    ) {
        let filed = before.and_then(|it| it.filing.as_deref());
        for (position, index_key) in filed.iter().flat_map(|it| &it.0) {
            let buckets = &mut self.indexes[*position].buckets;
            let Some(bucket) = buckets.get_mut(index_key) else {
                continue;
            };
            bucket.remove(key);
            if bucket.is_empty() {
                buckets.remove(index_key);
            }
        }
        let Some(Stored { object, filing }) = after else {
            return;
        };
        for (position, index_key) in filing.iter_mut().flat_map(|it| &mut it.0) {
            let buckets = &mut self.indexes[*position].buckets;
            let bucket = buckets.entry(index_key.clone());
            // The objects of a bucket share one copy of its key.
            *index_key = bucket.key().clone();
            bucket.or_default().insert(key.clone(), object.clone());
        }
    }

    fn update_store(
        &mut self,
        key: &Key,
        before: Option<&HeldObject<K>>,
        mut after: Option<&mut HeldObject<K>>,
    ) {
        let Some(writer) = self.writer.as_mut().filter(|_| self.filled) else {
            return;
        };
        // An object is packed here only if the store was asked for while it was arriving.
        match (before, after.as_deref_mut().and_then(HeldObject::unpack)) {
            (_, Some(after)) => writer.apply_watcher_event(&Event::Apply(K::clone(after))),
            (Some(HeldObject::Decoded(before)), None) => {
                writer.apply_watcher_event(&Event::Delete(K::clone(before)))
            }
            _ => {}
        }
        if let Some(after) = after {
            self.share(key, after);
        }
    }

    /// Replaces our copy of an object by the store's copy, so that the object is in memory only once.
    fn share(&self, key: &Key, object: &mut HeldObject<K>) {
        if let Some(shared) = self
            .store
            .as_ref()
            .and_then(|store| store.get(&reference(key, self.dyntype.clone())))
        {
            *object = HeldObject::Decoded(shared);
        }
    }
}

impl<K: Object> EventHandler for Objects<K> {
    type Value = Stored<K>;

    fn index_keys(value: &Stored<K>) -> &[IndexKey] {
        value.filing.as_ref().map_or(&[], |it| &it.0)
    }

    fn is_terminating(value: &Stored<K>) -> bool {
        value.object.lifecycle().is_terminating
    }

    fn tick(&self) {
        self.pool.sweep();
    }

    fn changed(
        &mut self,
        key: &Key,
        before: Option<&Stored<K>>,
        mut after: Option<&mut Stored<K>>,
    ) {
        let old = before.map(|it| &it.object);
        let new = after.as_deref_mut().map(|it| &mut it.object);
        self.update_store(key, old, new);
        self.update_indexes(key, before, after);
    }

    /// A store becomes ready only by swapping in a whole new set of objects.
    fn completed(&mut self, spaces: &mut Spaces<Stored<K>>) {
        let Some(writer) = &mut self.writer else {
            return;
        };
        // The indexes hold the objects too, and would keep the old copies alive.
        for index in &mut self.indexes {
            index.buckets.clear();
        }
        let mut stand_in: Option<Arc<K>> = None;
        for object in spaces
            .values_mut()
            .flat_map(HashMap::values_mut)
            .filter_map(|entry| entry.value.as_mut().ok()?.object.unpack())
        {
            // Each object is dropped as soon as the writer has cloned it, so memory does not double. No reader sees
            // the stand-in, because the table is locked.
            let stand_in = stand_in.get_or_insert_with(|| object.clone()).clone();
            let object = std::mem::replace(object, stand_in);
            writer.apply_watcher_event(&Event::InitApply(Arc::unwrap_or_clone(object)));
        }
        writer.apply_watcher_event(&Event::InitDone);
        self.filled = true;
        for (namespace, space) in spaces {
            for (name, stored) in space
                .iter_mut()
                .filter_map(|(name, entry)| Some((name, entry.value.as_mut().ok()?)))
            {
                let key = Key {
                    namespace: namespace.clone(),
                    name: name.clone(),
                };
                self.share(&key, &mut stored.object);
                self.update_indexes(&key, None, Some(stored));
            }
        }
    }

    /// Dropping the writer releases whoever waits for the store to become ready.
    fn closed(&mut self) {
        self.writer = None;
        self.closed = true;
    }
}
