//! What a [`Cache`](super::Cache) keeps in step with its objects: its indexes, and kube's `Store`.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use kube_runtime::{
    reflector::{ObjectRef, Store, store::Writer},
    watcher::Event,
};

use super::Object;
use crate::{
    Error, Result,
    informer::{Keeper, Key, Spaces},
};

#[derive(Clone)]
pub(crate) struct Stored<K> {
    pub object: Arc<K>,
    /// Each index that files the object, and under which key.
    pub(super) keys: Box<[(usize, Arc<str>)]>,
}

struct Index {
    name: String,
    files: HashMap<Arc<str>, BTreeSet<Key>>,
}

pub(crate) struct Objects<K: Object> {
    dyntype: K::DynamicType,
    indexes: Vec<Index>,
    /// Made when it is first asked for: a `Writer` clones each object that it is given.
    store: Option<Store<K>>,
    writer: Option<Writer<K>>,
    /// Whether the store is filled, and follows the table.
    filled: bool,
    closed: bool,
}

impl<K: Object> Objects<K> {
    pub(super) fn new(dyntype: K::DynamicType, index_names: Vec<String>) -> Self {
        let indexes = index_names.into_iter().map(|name| Index { name, files: HashMap::new() }).collect();
        Self { dyntype, indexes, store: None, writer: None, filled: false, closed: false }
    }

    pub(super) fn lookup<'a>(
        &'a self,
        index: &str,
        key: &str,
        namespace: Option<&'a str>,
    ) -> Result<impl Iterator<Item = &'a Key> + use<'a, K>> {
        let unknown = || Error::invalid(format!("invalid index {index:?}: the cache was built without it"));
        let file = self.indexes.iter().find(|it| it.name == index).ok_or_else(unknown)?.files.get(key);
        let keys = file.map(|file| match namespace {
            Some(namespace) => file.range(Key::new(namespace, "")..),
            None => file.range(..),
        });
        Ok(keys.into_iter().flatten().take_while(move |key| namespace.is_none_or(|it| it == &*key.namespace)))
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

    fn file(&mut self, key: &Key, before: &[(usize, Arc<str>)], after: &[(usize, Arc<str>)]) {
        if before == after {
            return;
        }
        for (at, index_key) in before {
            let files = &mut self.indexes[*at].files;
            if files.get_mut(index_key).is_some_and(|file| file.remove(key) && file.is_empty()) {
                files.remove(index_key);
            }
        }
        for (at, index_key) in after {
            self.indexes[*at].files.entry(index_key.clone()).or_default().insert(key.clone());
        }
    }

    /// Swaps our copy of an object for the store's, so that there is only one.
    fn share(&self, key: &Key, object: &mut Arc<K>) {
        if let Some(shared) =
            self.store.as_ref().and_then(|store| store.get(&reference(key, self.dyntype.clone())))
        {
            *object = shared;
        }
    }
}

impl<K: Object> Keeper for Objects<K> {
    type Value = Stored<K>;

    fn changed(&mut self, key: &Key, before: Option<&Stored<K>>, after: Option<&mut Stored<K>>) {
        self.file(key, before.map_or(&[], |it| &it.keys), after.as_ref().map_or(&[], |it| &it.keys));
        let Some(writer) = self.writer.as_mut().filter(|_| self.filled) else { return };
        match (before, after) {
            (_, Some(after)) => {
                writer.apply_watcher_event(&Event::Apply(K::clone(&after.object)));
                self.share(key, &mut after.object);
            }
            (Some(before), None) => writer.apply_watcher_event(&Event::Delete(K::clone(&before.object))),
            (None, None) => {}
        }
    }

    /// A store becomes ready only by swapping in a whole new set of objects.
    fn completed(&mut self, spaces: &mut Spaces<Stored<K>>) {
        let Some(writer) = &mut self.writer else { return };
        let mut stand_in: Option<Arc<K>> = None;
        for stored in
            spaces.values_mut().flat_map(HashMap::values_mut).filter_map(|entry| entry.value.as_mut().ok())
        {
            // Each object is let go as soon as the writer has cloned it, so memory does not double.
            // No reader sees the stand-in: the table is locked.
            let stand_in = stand_in.get_or_insert_with(|| stored.object.clone()).clone();
            let object = std::mem::replace(&mut stored.object, stand_in);
            writer.apply_watcher_event(&Event::InitApply(Arc::unwrap_or_clone(object)));
        }
        writer.apply_watcher_event(&Event::InitDone);
        self.filled = true;
        for (namespace, space) in spaces {
            for (name, stored) in
                space.iter_mut().filter_map(|(name, entry)| Some((name, entry.value.as_mut().ok()?)))
            {
                self.share(&Key { namespace: namespace.clone(), name: name.clone() }, &mut stored.object);
            }
        }
    }

    /// Dropping the writer releases whoever waits for the store to become ready.
    fn closed(&mut self) {
        (self.writer, self.closed) = (None, true);
    }
}

pub(crate) fn reference<K: Object>(key: &Key, dyntype: K::DynamicType) -> ObjectRef<K> {
    let reference = ObjectRef::new_with(&key.name, dyntype);
    if key.namespace.is_empty() { reference } else { reference.within(&key.namespace) }
}
