//! The objects of an informer, by namespace and name.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, Hasher},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use ahash::RandomState;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::{
    delta_queue::{Delta, DeltaQueue, Subscribers},
    journal::{self, Journal},
};
use crate::{
    Result,
    internal::{
        barrier::{Stamp, WriteTarget},
        json::cursor::{Meta, after_type},
        key::Key,
    },
    scope::{Changed, IndexKey},
};

/// Keeps whatever is derived from a table in step with it. It runs under the table's lock.
pub(crate) trait EventHandler: Send + Sync + Sized + 'static {
    /// What is kept of each object.
    type Value: Clone + Send + Sync + 'static;

    /// The index keys that an object is filed under.
    fn index_keys(_value: &Self::Value) -> &[IndexKey] {
        &[]
    }

    /// A label selector that the objects under an index key match, if there is one. It narrows the
    /// list that confirms a read of that key.
    fn selector_of(_index_key: &IndexKey) -> Option<String> {
        None
    }

    /// Whether the object is being deleted, and waits for a finalizer.
    fn is_terminating(_value: &Self::Value) -> bool {
        false
    }

    /// About a second has passed.
    fn tick(&self) {}

    /// An object changed. `None` is an object that is not there, or does not decode.
    fn changed(
        &mut self,
        _key: &Key,
        _before: Option<&Self::Value>,
        _after: Option<&mut Self::Value>,
    ) {
    }

    /// Every namespace of the scope has synced, for the first time. The gate opens after this.
    fn completed(&mut self, _spaces: &mut Spaces<Self::Value>) {}

    /// The informer has stopped.
    fn closed(&mut self) {}
}

pub(crate) struct TableEntry<V> {
    fingerprint: u64,
    pub(super) version: Stamp,
    /// The number of the latest list that contained the object.
    epoch: AtomicU32,
    pub value: Result<V>,
}

type Space<V> = HashMap<Arc<str>, TableEntry<V>, RandomState>;

pub(crate) type Spaces<V> = HashMap<Arc<str>, Space<V>, RandomState>;

pub(crate) struct Table<S: EventHandler> {
    pub handler: S,
    pub spaces: Spaces<S::Value>,
    /// The objects that do not decode.
    unreadable: BTreeSet<Key>,
    subscribers: Subscribers<S::Value>,
    presence_readers: Vec<UnboundedSender<Changed>>,
    pub(super) journal: Journal,
    hasher: RandomState,
    complete: bool,
}

impl<S: EventHandler> Table<S> {
    pub(super) fn new(handler: S) -> Self {
        Self {
            handler,
            spaces: Spaces::default(),
            unreadable: BTreeSet::new(),
            subscribers: Subscribers::default(),
            presence_readers: Vec::new(),
            journal: Journal::default(),
            hasher: RandomState::new(),
            complete: false,
        }
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<&Result<S::Value>> {
        Some(&self.entry(namespace, name)?.value)
    }

    pub(crate) fn version(&self, namespace: &str, name: &str) -> Option<Stamp> {
        Some(self.entry(namespace, name)?.version)
    }

    fn entry(&self, namespace: &str, name: &str) -> Option<&TableEntry<S::Value>> {
        self.spaces.get(namespace)?.get(name)
    }

    /// The values in `namespace`, or in all.
    pub(crate) fn values(
        &self,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = &Result<S::Value>> {
        self.spaces_in(namespace)
            .flat_map(|(_, space)| space.values().map(|entry| &entry.value))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = Key> {
        self.spaces.iter().flat_map(|(namespace, space)| {
            space.keys().map(|name| Key {
                namespace: namespace.clone(),
                name: name.clone(),
            })
        })
    }

    pub(crate) fn len(&self, namespace: Option<&str>) -> usize {
        self.spaces_in(namespace)
            .map(|(_, space)| space.len())
            .sum()
    }

    /// The error of each object that does not decode, in `namespace` or in all namespaces.
    pub(crate) fn unreadable(&self, namespace: Option<&str>) -> Vec<crate::Error> {
        let keys = self
            .unreadable
            .iter()
            .filter(|key| namespace.is_none_or(|it| it == &*key.namespace));
        keys.filter_map(|key| self.get(&key.namespace, &key.name)?.as_ref().err().cloned())
            .collect()
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.complete
    }

    /// A hash of an object's content. The resource version cannot serve instead, because after etcd is restored
    /// from a backup, the same version can be given to other content.
    pub(super) fn fingerprint(&self, meta: &Meta<'_>, json: &[u8]) -> u64 {
        let content = after_type(json);
        let mut hasher = self.hasher.build_hasher();
        for part in meta
            .around_managed_fields(content)
            .unwrap_or([content, &[]])
        {
            hasher.write(part);
        }
        hasher.finish()
    }

    /// Returns whether the table has this object with the same content. If so, notes that the list `epoch`
    /// contained it.
    pub(super) fn confirm(&self, meta: &Meta<'_>, fingerprint: u64, epoch: u32) -> bool {
        let Some(entry) = self.entry(&meta.namespace, &meta.name) else {
            return false;
        };
        let is_held = !meta.resource_version.is_empty() && entry.fingerprint == fingerprint;
        if is_held {
            entry.epoch.store(epoch, Relaxed);
        }
        is_held
    }

    pub(super) fn insert(
        &mut self,
        meta: &Meta<'_>,
        fingerprint: u64,
        epoch: u32,
        is_initial: bool,
        mut value: Result<S::Value>,
    ) {
        // The table's own strings are used again, so that all keys of a namespace share one.
        let namespace = match self.spaces.get_key_value(&*meta.namespace) {
            Some((namespace, _)) => namespace.clone(),
            None => Arc::from(&*meta.namespace),
        };
        let space = self.spaces.entry(namespace.clone()).or_default();
        let (name, before, version_before) = match space.remove_entry(&*meta.name) {
            Some((name, entry)) => (name, Some(entry.value), Some(entry.version)),
            None => (Arc::from(&*meta.name), None, None),
        };
        let version = Stamp::of(&meta.resource_version);
        let key = Key { namespace, name };
        let existed = before.is_some();
        if matches!(before, Some(Err(_))) {
            self.unreadable.remove(&key);
        }
        if value.is_err() {
            self.unreadable.insert(key.clone());
        }
        let before = before.and_then(Result::ok);
        self.handler
            .changed(&key, before.as_ref(), value.as_mut().ok());
        self.journal.push(|| journal::JournalEntry {
            changed: changed::<S>(&key, before.iter().chain(&value)),
            before: version_before,
            version: Some(version),
        });
        self.subscribers.publish(existed, || Delta {
            is_initial,
            ..Delta::applied(key.clone(), before.clone(), value.as_ref().ok().cloned())
        });
        space.insert(
            key.name,
            TableEntry {
                fingerprint,
                version,
                epoch: AtomicU32::new(epoch),
                value,
            },
        );
    }

    /// `version` is that of the watch event, if one has reported the delete.
    pub(super) fn remove(&mut self, namespace: &str, name: &str, version: Option<Stamp>) {
        let Some(space) = self.spaces.get_mut(namespace) else {
            return;
        };
        let Some(entry) = space.remove(name) else {
            return;
        };
        if space.is_empty() {
            self.spaces.remove(namespace);
        }
        let key = Key::new(namespace, name);
        let before = entry.value.ok();
        self.unreadable.remove(&key);
        self.handler.changed(&key, before.as_ref(), None);
        self.journal.push(|| journal::JournalEntry {
            changed: changed::<S>(&key, before.iter()),
            before: Some(entry.version),
            version,
        });
        self.subscribers.publish(true, || Delta {
            deleted: true,
            ..Delta::applied(key.clone(), before.clone(), None)
        });
    }

    /// Removes the objects of `target` that the list `epoch` did not contain.
    pub(super) fn remove_older(&mut self, target: &WriteTarget, epoch: u32) {
        let is_older = |entry: &TableEntry<S::Value>| entry.epoch.load(Relaxed) != epoch;
        match (&*target.namespace, &target.name) {
            (namespace, Some(name)) => {
                if self.entry(namespace, name).is_some_and(is_older) {
                    self.remove(namespace, name, None);
                }
            }
            ("", None) => self.remove_where(None, |_, entry| is_older(entry)),
            (namespace, None) => self.remove_where(Some(namespace), |_, entry| is_older(entry)),
        }
        self.journal.note_list();
    }

    /// Notes that the server has begun or ceased to serve the kind, for the reconciles that asked.
    pub(super) fn note_presence(&mut self, key: Key) {
        let changed = Changed {
            key,
            index_keys: Vec::new(),
        };
        self.presence_readers
            .retain(|reader| reader.unbounded_send(changed.clone()).is_ok());
        self.journal.push(|| journal::JournalEntry {
            changed,
            before: None,
            version: None,
        });
    }

    pub(super) fn subscribe_to_presence(&mut self) -> UnboundedReceiver<Changed> {
        let (sender, receiver) = mpsc::unbounded();
        self.presence_readers.retain(|reader| !reader.is_closed());
        self.presence_readers.push(sender);
        receiver
    }

    pub(super) fn retain_namespaces(&mut self, scope: &BTreeSet<String>) {
        self.remove_where(None, |namespace, _| !scope.contains(namespace));
    }

    pub(super) fn complete_if(&mut self, all_synced: bool) {
        if all_synced && !self.complete {
            self.complete = true;
            self.handler.completed(&mut self.spaces);
        }
    }

    pub(super) fn subscribe(&mut self, replay: bool) -> DeltaQueue<S::Value> {
        let spaces = self.spaces.iter().filter(|_| replay);
        let present = spaces.flat_map(|(namespace, space)| {
            space.iter().map(|(name, entry)| {
                let key = Key {
                    namespace: namespace.clone(),
                    name: name.clone(),
                };
                Delta {
                    is_initial: true,
                    ..Delta::applied(key, None, entry.value.as_ref().ok().cloned())
                }
            })
        });
        self.subscribers.subscribe(present)
    }

    pub(super) fn close(&mut self) {
        self.handler.closed();
        self.subscribers.close();
        self.presence_readers.clear();
    }

    fn remove_where(
        &mut self,
        namespace: Option<&str>,
        should_go: impl Fn(&str, &TableEntry<S::Value>) -> bool,
    ) {
        let mut keys = Vec::new();
        for (namespace, space) in self.spaces_in(namespace) {
            let names = space
                .iter()
                .filter(|(_, entry)| should_go(namespace, entry));
            keys.extend(names.map(|(name, _)| Key {
                namespace: namespace.clone(),
                name: name.clone(),
            }));
        }
        for key in keys {
            self.remove(&key.namespace, &key.name, None);
        }
    }

    pub(super) fn spaces_in(
        &self,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = (&Arc<str>, &Space<S::Value>)> {
        let one = namespace.and_then(|namespace| self.spaces.get_key_value(namespace));
        let all = namespace.is_none().then(|| self.spaces.iter());
        one.into_iter().chain(all.into_iter().flatten())
    }
}

/// Describes a change of an object, with the index keys of its old and new `values`.
pub(super) fn changed<'a, S: EventHandler>(
    key: &Key,
    values: impl Iterator<Item = &'a S::Value>,
) -> Changed {
    Changed {
        key: key.clone(),
        index_keys: values.flat_map(S::index_keys).cloned().collect(),
    }
}
