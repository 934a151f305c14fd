//! What a [`Cache`](super::Cache) keeps in step with its objects: its indexes, and kube's `Store`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use kube_runtime::{
    reflector::{ObjectRef, Store, store::Writer},
    watcher::Event,
};

use super::Object;
use crate::{
    Error, Result,
    internal::informer::{EventHandler, Key, Spaces},
};

#[derive(Clone)]
pub(crate) struct Stored<K> {
    pub object: Arc<K>,
    /// Each index that files the object, and under which key.
    pub(super) keys: Box<[(usize, Arc<str>)]>,
}

struct Index<K> {
    name: String,
    /// It holds the objects themselves: looking each up in the table would take ten times as long.
    buckets: HashMap<Arc<str>, BTreeMap<Key, Arc<K>>>,
}

pub(crate) struct Objects<K: Object> {
    dyntype: K::DynamicType,
    indexes: Vec<Index<K>>,
    /// Made when it is first asked for: a `Writer` clones each object that it is given.
    store: Option<Store<K>>,
    writer: Option<Writer<K>>,
    /// Whether the store is filled, and follows the table.
    filled: bool,
    closed: bool,
}

impl<K: Object> Objects<K> {
    pub(super) fn new(dyntype: K::DynamicType, index_names: Vec<String>) -> Self {
        let indexes = index_names
            .into_iter()
            .map(|name| Index {
                name,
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
        }
    }

    pub(super) fn lookup(
        &self,
        index: &str,
        key: &str,
        namespace: Option<&str>,
    ) -> Result<Vec<Arc<K>>> {
        let unknown = || {
            Error::invalid(format!(
                "invalid index {index:?}: the cache was built without it"
            ))
        };
        let bucket = self
            .indexes
            .iter()
            .find(|it| it.name == index)
            .ok_or_else(unknown)?
            .buckets
            .get(key);
        Ok(match (bucket, namespace) {
            (None, _) => Vec::new(),
            (Some(bucket), None) => bucket.values().cloned().collect(),
            (Some(bucket), Some(namespace)) => {
                let within = bucket
                    .range(Key::new(namespace, "")..)
                    .take_while(|(key, _)| *key.namespace == *namespace);
                within.map(|(_, object)| object.clone()).collect()
            }
        })
    }

    /// The store, filled from `complete` if the first sync is over.
    pub(super) fn store(&mut self, complete: Option<&mut Spaces<Stored<K>>>) -> Store<K> {
        if let Some(store) = &self.store {
            return store.clone();
        }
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

    fn update_indexes(&mut self, key: &Key, before: Option<&Stored<K>>, after: Option<&Stored<K>>) {
        for (position, index_key) in before.iter().flat_map(|it| &it.keys) {
            let buckets = &mut self.indexes[*position].buckets;
            let Some(bucket) = buckets.get_mut(index_key) else {
                continue;
            };
            bucket.remove(key);
            if bucket.is_empty() {
                buckets.remove(index_key);
            }
        }
        let Some(Stored { object, keys }) = after else {
            return;
        };
        for (position, index_key) in keys {
            let buckets = &mut self.indexes[*position].buckets;
            let bucket = buckets.entry(index_key.clone()).or_default();
            bucket.insert(key.clone(), object.clone());
        }
    }

    /// Swaps our copy of an object for the store's, so that there is only one.
    fn share(&self, key: &Key, object: &mut Arc<K>) {
        if let Some(shared) = self
            .store
            .as_ref()
            .and_then(|store| store.get(&reference(key, self.dyntype.clone())))
        {
            *object = shared;
        }
    }
}

impl<K: Object> EventHandler for Objects<K> {
    type Value = Stored<K>;

    fn changed(
        &mut self,
        key: &Key,
        before: Option<&Stored<K>>,
        mut after: Option<&mut Stored<K>>,
    ) {
        match (
            self.writer.as_mut().filter(|_| self.filled),
            before,
            &mut after,
        ) {
            (Some(writer), _, Some(after)) => {
                writer.apply_watcher_event(&Event::Apply(K::clone(&after.object)));
                self.share(key, &mut after.object);
            }
            (Some(writer), Some(before), None) => {
                writer.apply_watcher_event(&Event::Delete(K::clone(&before.object)))
            }
            _ => {}
        }
        self.update_indexes(key, before, after.as_deref());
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
        for stored in spaces
            .values_mut()
            .flat_map(HashMap::values_mut)
            .filter_map(|entry| entry.value.as_mut().ok())
        {
            // Each object is let go as soon as the writer has cloned it, so memory does not double.
            // No reader sees the stand-in: the table is locked.
            let stand_in = stand_in
                .get_or_insert_with(|| stored.object.clone())
                .clone();
            let object = std::mem::replace(&mut stored.object, stand_in);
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

pub(crate) fn reference<K: Object>(key: &Key, dyntype: K::DynamicType) -> ObjectRef<K> {
    let reference = ObjectRef::new_with(&key.name, dyntype);
    if key.namespace.is_empty() {
        reference
    } else {
        reference.within(&key.namespace)
    }
}
