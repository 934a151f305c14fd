//! The source behind `Driver::references`: a secondary cache whose objects the reconciled objects refer to.

use std::{collections::BTreeMap, hash::Hash, sync::Arc, task::Context};

use ahash::{AHashMap, AHashSet};
use futures::{
    StreamExt,
    stream::{BoxStream, Fuse},
};
use kube_runtime::reflector::ObjectRef;

use super::{SourceEvent, TriggerSource, changes_of, describe, drain, panicked, related};
use crate::{
    Cache,
    cache::{Change, Object},
    driver::failure::catch,
};

/// An object that is referred to. The name sorts first, so that a cluster-scoped object can be found under whatever
/// namespace the reference was assumed to have.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Referent {
    name: String,
    namespace: Option<String>,
}

type ReferencesFn<K, Other> = Box<dyn Fn(&K) -> Vec<ObjectRef<Other>> + Send>;
type Versions<K> = BoxStream<'static, (ObjectRef<K>, Option<Arc<K>>)>;

/// This source has its own index of references, which goes on answering while the primary cache has failed.
pub(in crate::driver) struct References<K: Object, Other: Object> {
    cache: Cache<Other>,
    referrers: Fuse<Versions<K>>,
    referents: Fuse<BoxStream<'static, Change<Other>>>,
    names: ReferencesFn<K, Other>,
    index: ReferenceIndex<ObjectRef<K>>,
}

struct ReferenceIndex<Key> {
    by_referent: BTreeMap<Referent, AHashSet<Arc<Key>>>,
    by_referrer: AHashMap<Arc<Key>, Vec<Referent>>,
}

impl<K: Object, Other: Object> References<K, Other> {
    pub(in crate::driver) fn new(
        referrers: Versions<K>,
        cache: &Cache<Other>,
        names: ReferencesFn<K, Other>,
    ) -> Self {
        Self {
            cache: cache.clone(),
            referrers: referrers.fuse(),
            referents: changes_of(cache, false),
            names,
            index: ReferenceIndex {
                by_referent: BTreeMap::new(),
                by_referrer: AHashMap::new(),
            },
        }
    }
}

impl<K: Object, Other: Object> TriggerSource<ObjectRef<K>> for References<K, Other> {
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<ObjectRef<K>>>) {
        let mut changes = Vec::new();
        drain(&mut self.referents, cx, |change| changes.push(change));

        // The index is brought up to date after those changes were taken. So it has every reference
        // that a reconcile can have followed before them.
        let mut update = |(key, object): (ObjectRef<K>, Option<Arc<K>>)| {
            let names = catch(|| object.map(|it| (self.names)(&it)).unwrap_or_default());
            let names = names.unwrap_or_else(|message| {
                events.push(panicked("list of references", &key, &message));
                Vec::new()
            });
            let referents = names.into_iter().map(|it| Referent {
                name: it.name,
                namespace: it.namespace.or_else(|| key.namespace.clone()),
            });
            let referents = referents.collect();
            self.index.set(key, referents);
        };
        while !drain(&mut self.referrers, cx, &mut update) {}

        for change in changes {
            let keys = self.index.referrers_of(change.reference());
            let cause = related(change.is_initial());
            events.extend(keys.map(|key| {
                SourceEvent::Related(
                    key.clone(),
                    cause,
                    describe(&self.cache, change.reference()),
                )
            }));
        }
    }
}

impl<Key: Eq + Hash> ReferenceIndex<Key> {
    fn set(&mut self, key: Key, referents: Vec<Referent>) {
        for old in self.by_referrer.remove(&key).unwrap_or_default() {
            let Some(keys) = self.by_referent.get_mut(&old) else {
                continue;
            };
            keys.remove(&key);
            if keys.is_empty() {
                self.by_referent.remove(&old);
            }
        }
        if referents.is_empty() {
            return;
        }
        let key = Arc::new(key);
        for referent in &referents {
            let keys = self.by_referent.entry(referent.clone()).or_default();
            keys.insert(key.clone());
        }
        self.by_referrer.insert(key, referents);
    }

    fn referrers_of<Other: Object>(&self, object: &ObjectRef<Other>) -> impl Iterator<Item = &Key> {
        let first = Referent {
            name: object.name.clone(),
            namespace: object.namespace.clone(),
        };
        let is_it = |referent: &Referent| {
            let in_its_place = object.namespace.is_none() || referent.namespace == object.namespace;
            referent.name == object.name && in_its_place
        };
        let from_here = self.by_referent.range(first..);
        let matching = from_here.take_while(move |(referent, _)| is_it(referent));
        matching.flat_map(|(_, keys)| keys.iter().map(Arc::as_ref))
    }
}
