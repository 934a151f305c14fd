//! The keys that have work outstanding.
//!
//! kube's `applier` runs only what it finds in a `Store`. Giving it a store of tickets, rather than
//! of objects, lets it run for things that are gone, and for one namespace while another is forbidden.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    fmt,
    hash::Hash,
};

use kube_client::{
    Resource,
    core::{ApiResource, DynamicObject, DynamicResourceScope, ObjectMeta},
};
use kube_runtime::{
    reflector::{ObjectRef, Store, store::Writer},
    watcher::Event,
};

/// How a key is named in the applier's spans.
pub(super) enum Describe<Key> {
    /// By its namespace and name.
    Object(fn(&Key) -> (Option<&str>, &str)),
    /// By its `Debug`.
    Key,
}

impl<Key> Describe<Key> {
    pub(super) fn namespace(self, key: &Key) -> Option<&str> {
        match self {
            Self::Object(parts) => parts(key).0,
            Self::Key => None,
        }
    }
}

impl<Key> Clone for Describe<Key> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Key> Copy for Describe<Key> {}

#[derive(Clone)]
pub(super) struct Ticket<Key> {
    pub key: Key,
    meta: ObjectMeta,
}

pub(super) struct Board<Key: Clone + 'static> {
    kind: ApiResource,
    describe: Describe<Key>,
    writer: Writer<Ticket<Key>>,
    /// Each ticket, and the turn in which it was last triggered.
    tickets: HashMap<Key, (ObjectRef<Ticket<Key>>, u64)>,
    turns: u64,
    parked: HashMap<Option<String>, HashSet<Key>>,
    failed: HashSet<Key>,
}

impl<Key: Clone + Eq + Hash + fmt::Debug + 'static> Board<Key> {
    pub(super) fn new(kind: ApiResource, describe: Describe<Key>) -> (Self, Store<Ticket<Key>>) {
        let mut writer = Writer::new(kind.clone());
        writer.apply_watcher_event(&Event::InitDone);
        let store = writer.as_reader();
        (
            Self {
                kind,
                describe,
                writer,
                tickets: HashMap::new(),
                turns: 0,
                parked: HashMap::new(),
                failed: HashSet::new(),
            },
            store,
        )
    }

    pub(super) fn issue(&mut self, key: Key) -> ObjectRef<Ticket<Key>> {
        self.turns += 1;
        if let Some((reference, turn)) = self.tickets.get_mut(&key) {
            *turn = self.turns;
            return reference.clone();
        }
        let (namespace, name) = match self.describe {
            Describe::Object(parts) => (parts(&key).0.map(str::to_owned), parts(&key).1.to_owned()),
            // Two keys may print alike. The number keeps their tickets apart.
            Describe::Key => (None, format!("{key:?}#{}", self.turns)),
        };
        let ticket = Ticket {
            key: key.clone(),
            meta: ObjectMeta {
                namespace,
                name: Some(name),
                ..ObjectMeta::default()
            },
        };
        let reference = ObjectRef::from_obj_with(&ticket, self.kind.clone());
        self.writer.apply_watcher_event(&Event::Apply(ticket));
        self.tickets.insert(key, (reference.clone(), self.turns));
        reference
    }

    pub(super) fn turn(&self, key: &Key) -> Option<u64> {
        self.tickets.get(key).map(|(_, turn)| *turn)
    }

    /// Forgets a key, unless it was triggered again after `turn`.
    pub(super) fn retire(&mut self, key: &Key, turn: Option<u64>) {
        if self.turn(key) == turn
            && let Some((key, (reference, _))) = self.tickets.remove_entry(key)
        {
            let meta = ObjectMeta {
                namespace: reference.namespace,
                name: Some(reference.name),
                ..ObjectMeta::default()
            };
            self.writer
                .apply_watcher_event(&Event::Delete(Ticket { key, meta }));
        }
    }

    pub(super) fn set_failed(&mut self, key: &Key, failed: bool) {
        if failed {
            self.failed.insert(key.clone());
        } else {
            self.failed.remove(key);
        }
    }

    pub(super) fn take_failed(&mut self) -> HashSet<Key> {
        std::mem::take(&mut self.failed)
    }

    pub(super) fn set_parked(&mut self, namespace: Option<&str>, key: &Key, parked: bool) {
        let namespace = namespace.map(str::to_owned);
        let keys = self.parked.entry(namespace.clone()).or_default();
        if parked {
            keys.insert(key.clone());
        } else {
            keys.remove(key);
        }
        if keys.is_empty() {
            self.parked.remove(&namespace);
        }
    }

    pub(super) fn unpark(&mut self, open: impl Fn(Option<&str>) -> bool) -> Vec<Key> {
        self.parked
            .extract_if(|namespace, _| open(namespace.as_deref()))
            .flat_map(|(_, keys)| keys)
            .collect()
    }
}

impl<Key> Resource for Ticket<Key> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(kind: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(kind)
    }

    fn group(kind: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(kind)
    }

    fn version(kind: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(kind)
    }

    fn plural(kind: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(kind)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_stays_parked_for_an_object_that_has_gone() {
        let (mut board, _) = Board::new(
            ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&()),
            Describe::Key,
        );
        for (namespace, key, parked) in [
            ("a", 1, true),
            ("a", 2, true),
            ("b", 3, true),
            ("a", 2, false),
            ("b", 3, false),
        ] {
            board.set_parked(Some(namespace), &key, parked);
        }
        assert_eq!((board.parked.len(), board.unpark(|_| true)), (1, vec![1]));
    }
}
