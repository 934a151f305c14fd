//! Finds the names in a pass's scope that have a copy or should have a copy, and the sources that
//! want each name.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube_client::core::NamespaceScope;
use serde::Serialize;

use super::{Nominator, ReadFrom};
use crate::{
    Error, Reason, Result,
    cache::Object,
    internal::{client::Shape, informer::Key, names},
    propagation::{
        Rule,
        annotation::{PropagationAnnotation, why_unreadable},
        propagator::{
            ANY_NAME, BY_NAME, BY_SOURCE,
            objects::{Relation, key_of, namespace_of},
        },
    },
};

/// Each namespace and name to examine, and the sources that want a copy there.
type Candidates<K> = BTreeMap<Key, Vec<Arc<K>>>;

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Nominator<'_, K, R> {
    pub(super) fn candidates_everywhere(&mut self) -> Candidates<K> {
        let (objects, mut unreadable) = self.propagator.cache.peek(None);
        // These errors all get the same subject, so sorting the report by subject would not give
        // them a stable order.
        unreadable.sort_by(|a, b| a.message().cmp(b.message()));
        for error in unreadable {
            self.report.fail("an object", error);
        }

        let mut candidates = Candidates::new();
        for object in objects {
            match self.propagator.relation(&object) {
                Relation::Source => {
                    for key in self.copies_wanted_by(&object) {
                        candidates.entry(key).or_default().push(object.clone());
                    }
                }
                Relation::Copy(_) => {
                    candidates.entry(key_of(&*object)).or_default();
                }
                Relation::Foreign => {
                    if let Some(why) = why_unreadable(&*object, &self.propagator.owner) {
                        self.note(Reason::NameTaken, &key_of(&*object), why);
                    }
                }
            }
        }
        // Only a sweep sees every copy, and so knows which are gone.
        let mut last_writes = self.propagator.last_writes.lock();
        last_writes.retain(|key, _| candidates.contains_key(key));
        candidates
    }

    pub(super) fn candidates_in(&mut self, namespace: &str) -> Result<Candidates<K>> {
        let cache = &self.propagator.cache;
        let objects_in = |namespace: &str| cache.peek(Some(namespace)).0;
        cache.informer().check_scope(namespace)?;
        let possible_sources = match self.propagator.rule.origins(namespace)? {
            Some(origins) => origins.iter().flat_map(|it| objects_in(it)).collect(),
            None => cache.peek_index(BY_NAME, ANY_NAME),
        };

        let mut candidates = Candidates::new();
        for source in possible_sources {
            if self.wants_a_copy_in(&source, namespace) {
                let key = Key::new(namespace, &key_of(&*source).name);
                candidates.entry(key).or_default().push(source);
            }
        }
        for object in objects_in(namespace) {
            if matches!(self.propagator.relation(&object), Relation::Copy(_)) {
                candidates.entry(key_of(&*object)).or_default();
            }
        }
        Ok(candidates)
    }

    /// The candidates for a pass about one object: the object's own name and, if the object is a
    /// source, the copies that it has or wants.
    pub(super) async fn candidates_around(
        &mut self,
        object: Key,
        read_from: ReadFrom,
    ) -> Result<Candidates<K>> {
        let cache = &self.propagator.cache;
        cache.informer().check_scope(&object.namespace)?;
        // The caller may be ahead of our cache. That is worth one read for a source, but not one
        // read for each of the source's copies.
        if read_from == ReadFrom::Server && !self.is_own_copy(&object)? {
            let api = cache.api()?;
            let found = api
                .get(Some(&object.namespace), &object.name, Shape::Whole)
                .await?;
            self.read_live = Some((object.clone(), found.map(Arc::new)));
        }

        let mut keys = BTreeSet::from([object.clone()]);
        if let Some(source) = self.get(&object)?
            && self.propagator.is_source(&source)
        {
            keys.extend(self.copies_wanted_by(&source));
        }
        for copy in cache.peek_index(BY_SOURCE, &object.to_string()) {
            keys.insert(key_of(&*copy));
        }

        let mut candidates = Candidates::new();
        for key in keys {
            match self.sources_that_want(&key) {
                Ok(sources) => {
                    candidates.insert(key, sources);
                }
                Err(error) => self.report.fail(key.to_string(), error),
            }
        }
        Ok(candidates)
    }

    fn is_own_copy(&self, key: &Key) -> Result<bool> {
        let object = self.get(key)?;
        Ok(object
            .is_some_and(|it| PropagationAnnotation::of(&*it, &self.propagator.owner).is_some()))
    }

    fn sources_that_want(&mut self, copy: &Key) -> Result<Vec<Arc<K>>> {
        let origins = match self.propagator.rule.origins(&copy.namespace)? {
            Some(origins) => BTreeSet::from_iter(origins),
            None => self.namespaces_with(&copy.name),
        };
        let mut sources = Vec::new();
        for origin in origins {
            // An object that does not decode is reported by its own pass, and by each sweep.
            if let Ok(Some(source)) = self.get(&Key::new(&origin, &copy.name))
                && self.wants_a_copy_in(&source, &copy.namespace)
            {
                sources.push(source);
            }
        }
        Ok(sources)
    }

    /// The namespaces that may have a source of this name.
    fn namespaces_with(&self, name: &str) -> BTreeSet<String> {
        let mut namespaces = BTreeSet::new();
        for object in self.propagator.cache.peek_index(BY_NAME, name) {
            namespaces.insert(namespace_of(&*object).to_owned());
        }
        if let Some((key, _)) = &self.read_live {
            namespaces.insert(key.namespace.to_string());
        }
        namespaces
    }

    fn wants_a_copy_in(&mut self, object: &K, namespace: &str) -> bool {
        if namespace_of(object) == namespace
            || !self.propagator.is_source(object)
            || self.propagator.leaves_out(object)
        {
            return false;
        }
        match self.propagator.rule.expects(object, namespace) {
            Ok(expected) => expected,
            Err(error) => {
                self.rule_failed(key_of(object), error);
                false
            }
        }
    }

    fn copies_wanted_by(&mut self, source: &K) -> Vec<Key> {
        let own = key_of(source);
        if self.propagator.leaves_out(source) {
            return Vec::new();
        }
        let targets = match self.propagator.rule.targets(source) {
            Ok(targets) => self.valid_targets(&own, targets),
            Err(error) => {
                self.rule_failed(own, error);
                return Vec::new();
            }
        };
        targets
            .into_iter()
            .filter(|target| **target != *own.namespace)
            .map(|target| Key {
                namespace: target.into(),
                name: own.name.clone(),
            })
            .collect()
    }

    /// The `targets` that are valid namespace names. An invalid name is reported as an error of the
    /// source.
    fn valid_targets(&mut self, source: &Key, targets: Vec<String>) -> BTreeSet<String> {
        self.checked.insert(source.clone());
        let mut targets = BTreeSet::from_iter(targets);
        targets.retain(|target| match names::namespace(target) {
            Ok(()) => true,
            Err(error) => {
                self.rule_failed(source.clone(), error);
                false
            }
        });
        targets
    }

    /// Whether the rule has failed for `source`. Its copies must then stay, even those that it does
    /// not seem to want.
    pub(super) fn is_undecided(&mut self, source: &Key) -> bool {
        // A pass about one namespace or one copy has not asked for the targets yet. If a target is
        // misspelt, the user may have meant the namespace of the very copy that is about to be
        // deleted.
        if self.checked.insert(source.clone())
            && let Ok(Some(object)) = self.get(source)
            && self.propagator.is_source(&object)
            && let Ok(targets) = self.propagator.rule.targets(&object)
        {
            self.valid_targets(source, targets);
        }
        self.undecided.contains(source)
    }

    /// Reports the first failure for each source.
    fn rule_failed(&mut self, source: Key, error: Error) {
        let subject = source.to_string();
        if self.undecided.insert(source) {
            self.report.fail(subject, error);
        }
    }
}
