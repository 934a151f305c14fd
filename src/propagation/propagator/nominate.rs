//! Finds, from the caches, the copies that look wrong. These are the *nominees*, and live reads
//! then decide about each (`copy.rs`).

mod candidates;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use kube_client::core::NamespaceScope;
use serde::Serialize;

use super::{
    Propagator,
    first_sync::FirstSync,
    objects::{Relation, key_of, namespace_of},
};
use crate::{
    ErrorKind, Reason, Report, Result,
    cache::Object,
    internal::{informer::Key, pass::Extent},
    propagation::{Rule, annotation::PropagationAnnotation, desired::DesiredCopy},
};

/// The pass yields to other tasks after this many copies.
const COPIES_PER_YIELD: usize = 200;

/// Where a pass about one object gets that object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadFrom {
    Cache,
    /// The caller may have heard of a change before our cache has.
    Server,
}

/// A name in a namespace where the cache shows a copy to be missing, out of date or unwanted.
pub(super) struct Nominee {
    pub key: Key,
    /// The namespaces whose sources may need a copy under this name.
    pub origins: Vec<String>,
    /// Whether the cache has an object there.
    pub is_occupied: bool,
}

pub(super) struct Nominator<'a, K: Object, R> {
    propagator: &'a Propagator<K, R>,
    report: &'a mut Report,
    first_sync: FirstSync<'a, K>,
    /// One object that was read live. It overrides what the cache has under the same key.
    read_live: Option<(Key, Option<Arc<K>>)>,
    /// The sources whose list of targets has been checked.
    checked: HashSet<Key>,
    /// The sources for which the rule failed, or returned an invalid namespace name. None of their
    /// copies is deleted.
    undecided: HashSet<Key>,
    /// The desired copy of each source, so that it is made once for all its targets.
    desired: HashMap<Key, Result<Arc<DesiredCopy>>>,
    /// Whether each namespace is open, so that it is waited for once.
    namespaces: HashMap<String, Result<()>>,
}

impl<'a, K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Nominator<'a, K, R> {
    pub(super) fn new(
        propagator: &'a Propagator<K, R>,
        report: &'a mut Report,
        first_sync: FirstSync<'a, K>,
    ) -> Self {
        Self {
            propagator,
            report,
            first_sync,
            read_live: None,
            checked: HashSet::new(),
            undecided: HashSet::new(),
            desired: HashMap::new(),
            namespaces: HashMap::new(),
        }
    }

    /// Reports the copies in `scope` that need no live read, and returns the others.
    pub(super) async fn nominate(
        mut self,
        scope: Extent<'_>,
        read_from: ReadFrom,
    ) -> Result<Vec<Nominee>> {
        let candidates = match scope {
            Extent::All => self.candidates_everywhere(),
            Extent::Namespace(namespace) => self.candidates_in(namespace)?,
            Extent::Object(namespace, name) => {
                self.candidates_around(Key::new(namespace, name), read_from)
                    .await?
            }
        };
        let mut nominees = Vec::new();
        for (count, (key, sources)) in (1..).zip(candidates) {
            match self.examine(&key, sources).await {
                Ok(nominee) => nominees.extend(nominee),
                Err(error) if error.kind() == ErrorKind::OutOfScope => {
                    self.note(Reason::OutOfScope, &key, error.message());
                }
                Err(error) => self.report.fail(key.to_string(), error),
            }
            if count % COPIES_PER_YIELD == 0 {
                tokio::task::yield_now().await;
            }
        }
        Ok(nominees)
    }

    /// Compares what the cache has under `key` with the `sources` that want to be there.
    async fn examine(&mut self, key: &Key, mut sources: Vec<Arc<K>>) -> Result<Option<Nominee>> {
        self.check_open(&key.namespace).await?;
        let rule = &self.propagator.rule;
        sources.sort_by_cached_key(|source| {
            (
                rule.rank(source, &key.namespace),
                source.meta().namespace.clone(),
            )
        });
        let origins: Vec<String> = sources
            .iter()
            .map(|source| namespace_of(&**source).to_owned())
            .collect();

        let occupant = self.get(key)?;
        let looks_wrong = match &occupant {
            None => !sources.is_empty(),
            Some(object) => match self.propagator.relation(object) {
                Relation::Copy(annotation) => {
                    self.check_open(&annotation.origin).await?;
                    self.copy_looks_wrong(key, object, &annotation, &sources)?
                }
                Relation::Source | Relation::Foreign => {
                    for origin in &origins {
                        self.note(Reason::NameTaken, key, name_taken(origin));
                    }
                    false
                }
            },
        };
        if !looks_wrong {
            return Ok(None);
        }
        Ok(Some(Nominee {
            key: key.clone(),
            origins,
            is_occupied: occupant.is_some(),
        }))
    }

    /// Whether our `copy` needs live reads. If not, the copy is added to the report. `sources` is
    /// sorted with the winning source first.
    fn copy_looks_wrong(
        &mut self,
        key: &Key,
        copy: &K,
        annotation: &PropagationAnnotation,
        sources: &[Arc<K>],
    ) -> Result<bool> {
        let is_wanted = sources
            .iter()
            .any(|it| namespace_of(&**it) == annotation.origin);
        if !is_wanted && self.is_undecided(&Key::new(&annotation.origin, &key.name)) {
            self.note(Reason::CannotTell, key, "the rule failed for its source");
            return Ok(false);
        }
        let is_current = match sources.first() {
            Some(winner) => {
                let desired = self.desired_copy(winner)?;
                self.propagator
                    .is_current(key, &desired, copy, annotation)?
            }
            None if let Some(protection) = self.propagator.protection(copy) => {
                self.note(Reason::Protected, key, protection);
                return Ok(false);
            }
            // A copy that is already being deleted needs no work. It only waits for someone's
            // finalizer.
            None => copy.meta().deletion_timestamp.is_some(),
        };
        if !is_current {
            return Ok(true);
        }
        self.report.tally(Reason::Current, 1);
        for loser in sources.iter().skip(1) {
            let why = outranked(namespace_of(&**loser), &annotation.origin);
            self.note(Reason::NameTaken, key, why);
        }
        Ok(false)
    }

    async fn check_open(&mut self, namespace: &str) -> Result<()> {
        if let Some(known) = self.namespaces.get(namespace) {
            return known.clone();
        }
        let open = self.first_sync.check_open(namespace).await;
        self.namespaces.insert(namespace.to_owned(), open.clone());
        open
    }

    fn get(&self, key: &Key) -> Result<Option<Arc<K>>> {
        match &self.read_live {
            Some((live_key, object)) if live_key == key => Ok(object.clone()),
            _ => self.propagator.cache.peek_one(key),
        }
    }

    fn desired_copy(&mut self, source: &K) -> Result<Arc<DesiredCopy>> {
        self.desired
            .entry(key_of(source))
            .or_insert_with(|| self.propagator.desired_copy(source))
            .clone()
    }

    fn note(&mut self, reason: Reason, key: &Key, detail: impl Into<String>) {
        self.report.push(reason, key.to_string(), detail);
    }
}

pub(super) fn name_taken(origin: &str) -> String {
    format!("no copy from {origin}: an object that is not our copy has the name")
}

pub(super) fn outranked(loser: &str, winner: &str) -> String {
    format!("no copy from {loser}: the source in {winner} outranks it")
}
