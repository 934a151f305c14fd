//! Finds, from the caches alone, the places that need a live look.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use kube_client::core::NamespaceScope;
use serde::Serialize;
use tokio::time::Instant;

use super::{BY_NAME, BY_SOURCE, Part, Propagator};
use crate::{
    ErrorKind, Reason, Report, Result,
    cache::Object,
    gate::settle,
    internal::{client::Shape, deadline, informer::Key, names, pass::Scope},
    propagation::{Rule, blueprint::Blueprint, marks::damage},
};

/// Other tasks get a turn after this many places.
const PLACES_PER_TURN: usize = 200;

/// A name in a namespace that looks wrong.
pub(super) struct Job {
    pub place: Key,
    /// The namespaces whose sources may want it.
    pub origins: Vec<String>,
    /// Whether the cache has an object there.
    pub occupied: bool,
}

/// Each place, and the sources that want it.
type Places<K> = BTreeMap<Key, Vec<Arc<K>>>;

pub(super) struct Survey<'a, K: Object, R> {
    propagator: &'a Propagator<K, R>,
    report: &'a mut Report,
    /// One object that was read live, and stands in for what the cache has.
    fresh: Option<(Key, Option<Arc<K>>)>,
    /// The sources for which the rule failed. Their copies stay as they are.
    undecided: HashSet<Key>,
    blueprints: HashMap<Key, Result<Arc<Blueprint>>>,
    namespaces: HashMap<String, Result<()>>,
    sync_end: Instant,
}

impl<'a, K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Survey<'a, K, R> {
    pub(super) fn new(
        propagator: &'a Propagator<K, R>,
        report: &'a mut Report,
        sync_end: Instant,
    ) -> Self {
        let (undecided, blueprints, namespaces) = Default::default();
        Self {
            propagator,
            report,
            fresh: None,
            undecided,
            blueprints,
            namespaces,
            sync_end,
        }
    }

    pub(super) async fn take(mut self, scope: Scope<'_>) -> Result<Vec<Job>> {
        // Sources and copies may be in any namespace.
        self.propagator
            .cache
            .informer()
            .settle_each(self.sync_end)
            .await;
        let places = match scope {
            Scope::All => self.everywhere(),
            Scope::Namespace(namespace) => self.in_namespace(namespace)?,
            Scope::Object(namespace, name) => self.around(Key::new(namespace, name)).await?,
        };
        let mut jobs = Vec::new();
        for (count, (place, sources)) in places.into_iter().enumerate() {
            match self.examine(&place, sources).await {
                Ok(job) => jobs.extend(job),
                Err(error) if error.kind() == ErrorKind::OutOfScope => {
                    self.report
                        .push(Reason::OutOfScope, place.to_string(), error.message())
                }
                Err(error) => self.report.fail(place.to_string(), error),
            }
            if count % PLACES_PER_TURN == PLACES_PER_TURN - 1 {
                tokio::task::yield_now().await;
            }
        }
        Ok(jobs)
    }

    fn everywhere(&mut self) -> Places<K> {
        let cache = &self.propagator.cache;
        let (objects, unreadable) = cache.peek(None);
        unreadable
            .into_iter()
            .for_each(|error| self.report.fail("an object", error));
        let mut places = Places::new();
        for object in objects {
            match self.propagator.part(&object) {
                Part::Source => self
                    .targets(&object)
                    .into_iter()
                    .for_each(|place| places.entry(place).or_default().push(object.clone())),
                Part::Copy(_) | Part::Legacy(_) => drop(places.entry(key(&*object)).or_default()),
                Part::Foreign => {
                    if let Some(why) = damage(&*object, &self.propagator.owner) {
                        self.report
                            .push(Reason::NameTaken, key(&*object).to_string(), why);
                    }
                }
            }
        }
        self.propagator
            .restless
            .lock()
            .retain(|place, _| places.contains_key(place));
        places
    }

    fn in_namespace(&mut self, namespace: &str) -> Result<Places<K>> {
        let Propagator { cache, rule, .. } = self.propagator;
        cache.informer().check_scope(namespace)?;
        let candidates = match rule.origins(namespace)? {
            Some(origins) => origins
                .iter()
                .flat_map(|origin| cache.peek(Some(origin)).0)
                .collect(),
            None => cache.peek_index(BY_NAME, ""),
        };
        let mut places = Places::new();
        for source in candidates
            .into_iter()
            .filter(|source| self.wants(source, namespace))
        {
            places
                .entry(Key::new(namespace, &key(&*source).name))
                .or_default()
                .push(source);
        }
        let is_ours = |object: &Arc<K>| {
            matches!(
                self.propagator.part(object),
                Part::Copy(_) | Part::Legacy(_)
            )
        };
        for copy in cache.peek(Some(namespace)).0.into_iter().filter(is_ours) {
            places.entry(key(&*copy)).or_default();
        }
        Ok(places)
    }

    async fn around(&mut self, object: Key) -> Result<Places<K>> {
        let cache = &self.propagator.cache;
        cache.informer().check_scope(&object.namespace)?;
        // The caller may have heard of a change before our cache has. That is worth a read for a
        // source, but not for each of its copies.
        if !self
            .get(&object)?
            .is_some_and(|it| matches!(self.propagator.part(&it), Part::Copy(_)))
        {
            let found = cache
                .live()?
                .get(Some(&object.namespace), &object.name, Shape::Whole)
                .await?;
            self.fresh = Some((object.clone(), found.map(Arc::new)));
        }
        let source = self
            .get(&object)?
            .filter(|it| matches!(self.propagator.part(it), Part::Source));
        let targets = source
            .map(|source| self.targets(&source))
            .unwrap_or_default();
        let copies = cache.peek_index(BY_SOURCE, &object.to_string());
        let mut places = Places::new();
        let all: HashSet<Key> = targets
            .into_iter()
            .chain(copies.iter().map(|copy| key(&**copy)))
            .chain([object])
            .collect();
        for place in all {
            match self.contenders(&place) {
                Ok(sources) => drop(places.insert(place, sources)),
                Err(error) => self.report.fail(place.to_string(), error),
            }
        }
        Ok(places)
    }

    fn contenders(&mut self, place: &Key) -> Result<Vec<Arc<K>>> {
        let Propagator { cache, rule, .. } = self.propagator;
        let namesakes = || {
            cache
                .peek_index(BY_NAME, &place.name)
                .into_iter()
                .map(|it| key(&*it).namespace.to_string())
        };
        let fresh = self
            .fresh
            .iter()
            .map(|(fresh, _)| fresh.namespace.to_string());
        let origins: HashSet<String> = rule
            .origins(&place.namespace)?
            .unwrap_or_else(|| namesakes().chain(fresh).collect())
            .into_iter()
            .collect();
        let found: Vec<Arc<K>> = origins
            .iter()
            .filter_map(|origin| self.get(&Key::new(origin, &place.name)).ok()?)
            .collect();
        Ok(found
            .into_iter()
            .filter(|source| self.wants(source, &place.namespace))
            .collect())
    }

    fn targets(&mut self, source: &K) -> Vec<Key> {
        let own = key(source);
        let valid = |targets: Vec<String>| {
            targets
                .iter()
                .try_for_each(|it| names::namespace(it))
                .map(|()| targets)
        };
        let targets = self
            .decided(source, self.propagator.rule.targets(source).and_then(valid))
            .unwrap_or_default();
        let targets: HashSet<String> = targets
            .into_iter()
            .filter(|target| **target != *own.namespace)
            .collect();
        targets
            .into_iter()
            .map(|target| Key {
                namespace: target.into(),
                name: own.name.clone(),
            })
            .collect()
    }

    fn wants(&mut self, source: &K, namespace: &str) -> bool {
        source.meta().namespace.as_deref() != Some(namespace)
            && matches!(self.propagator.part(source), Part::Source)
            && self.decided(source, self.propagator.rule.expects(source, namespace)) == Some(true)
    }

    fn decided<T>(&mut self, source: &K, answer: Result<T>) -> Option<T> {
        let error = match answer {
            Ok(answer) => return Some(answer),
            Err(error) => error,
        };
        if self.undecided.insert(key(source)) {
            self.report.fail(key(source).to_string(), error);
        }
        None
    }

    /// Reports what needs no live look, and returns the rest.
    async fn examine(&mut self, place: &Key, mut sources: Vec<Arc<K>>) -> Result<Option<Job>> {
        let propagator = self.propagator;
        self.open(&place.namespace).await?;
        sources.sort_by_cached_key(|source| {
            (
                propagator.rule.rank(source, &place.namespace),
                source.meta().namespace.clone(),
            )
        });
        let origins: Vec<String> = sources
            .iter()
            .map(|source| key(&**source).namespace.to_string())
            .collect();
        let occupant = self.get(place)?;
        match occupant
            .as_ref()
            .map(|object| (object, propagator.part(object)))
        {
            None if sources.is_empty() => return Ok(None),
            None => {}
            Some((_, Part::Source | Part::Foreign)) => {
                origins.iter().for_each(|origin| {
                    self.report
                        .push(Reason::NameTaken, place.to_string(), taken(origin))
                });
                return Ok(None);
            }
            Some((copy, Part::Copy(marks) | Part::Legacy(marks))) => {
                self.open(&marks.origin).await?;
                if self
                    .undecided
                    .contains(&Key::new(&marks.origin, &place.name))
                {
                    self.report.push(
                        Reason::CannotTell,
                        place.to_string(),
                        "the rule failed for its source",
                    );
                    return Ok(None);
                }
                let current = match sources.first() {
                    Some(winner) => {
                        !marks.copy.is_empty()
                            && propagator.is_current(
                                place,
                                &*self.blueprint(winner)?,
                                copy,
                                &marks,
                            )?
                    }
                    // Someone's finalizer is all that is left of it.
                    None => copy.meta().deletion_timestamp.is_some(),
                };
                if current {
                    self.report.tally(Reason::Current, 1);
                    origins.iter().skip(1).for_each(|loser| {
                        self.report.push(
                            Reason::NameTaken,
                            place.to_string(),
                            outranked(loser, &marks.origin),
                        )
                    });
                    return Ok(None);
                }
            }
        }
        Ok(Some(Job {
            place: place.clone(),
            origins,
            occupied: occupant.is_some(),
        }))
    }

    /// Whether the cache and the gates are open for a namespace.
    async fn open(&mut self, namespace: &str) -> Result<()> {
        if let Some(known) = self.namespaces.get(namespace) {
            return known.clone();
        }
        let Propagator {
            cache, controls, ..
        } = self.propagator;
        let check = async {
            cache.informer().check_scope(namespace)?;
            settle(
                &controls.gate,
                Some(namespace),
                deadline::left(self.sync_end),
            )
            .await
            .check()?;
            settle(cache, Some(namespace), deadline::left(self.sync_end))
                .await
                .check()
        };
        let open = check.await;
        self.namespaces
            .entry(namespace.to_owned())
            .or_insert(open)
            .clone()
    }

    fn get(&self, key: &Key) -> Result<Option<Arc<K>>> {
        match &self.fresh {
            Some((fresh, object)) if fresh == key => Ok(object.clone()),
            _ => self.propagator.cache.peek_one(key),
        }
    }

    fn blueprint(&mut self, source: &K) -> Result<Arc<Blueprint>> {
        self.blueprints
            .entry(key(source))
            .or_insert_with(|| self.propagator.blueprint(source))
            .clone()
    }
}

fn key(object: &impl Object) -> Key {
    Key::new(
        object.meta().namespace.as_deref().unwrap_or_default(),
        object.meta().name.as_deref().unwrap_or_default(),
    )
}

pub(super) fn taken(origin: &str) -> String {
    format!("no copy from {origin}: an object that is not our copy has the name")
}

pub(super) fn outranked(loser: &str, winner: &str) -> String {
    format!("no copy from {loser}: the source in {winner} outranks it")
}
