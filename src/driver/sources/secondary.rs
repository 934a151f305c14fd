//! A secondary cache, whose changes a mapper turns into keys.

use std::{sync::Arc, task::Context};

use futures::stream::{BoxStream, Fuse};
use kube_runtime::reflector::ObjectRef;

use super::{
    Predicate, SourceEvent, TriggerSource, changes_of, describe, drain, panicked, passes, related,
};
use crate::{
    Cache,
    cache::{Change, Object},
    driver::{failure::catch, queue::RunCause},
    gate::State,
    internal::key::Key as ObjectKey,
    scope::SourceId,
};

/// If more changes than this come during one outage, every key is reconciled after the outage instead.
const MAX_MISSED: usize = 1024;

type Mapper<Other, Key> = Box<dyn Fn(&Other) -> Vec<Key> + Send>;

/// A mapper may look keys up in a cache, and has no way to report that the read failed. So the changes that were
/// mapped during an outage are kept, and are mapped again when the outage ends.
pub(in crate::driver) struct Secondary<Other: Object, Key> {
    mapping: Mapping<Other, Key>,
    changes: Fuse<BoxStream<'static, Change<Other>>>,
    filters: Vec<Predicate<Arc<Other>>>,
    may_read_caches: bool,
    just_mapped: Vec<Change<Other>>,
    missed: Vec<Change<Other>>,
    has_missed_more: bool,
}

struct Mapping<Other: Object, Key> {
    cache: Cache<Other>,
    mapper: Mapper<Other, Key>,
}

impl<Other: Object, Key> Secondary<Other, Key> {
    pub(in crate::driver) fn new(
        cache: &Cache<Other>,
        filter: Option<Predicate<Arc<Other>>>,
        mapper: Mapper<Other, Key>,
    ) -> Self {
        Self {
            mapping: Mapping {
                cache: cache.clone(),
                mapper,
            },
            changes: changes_of(cache, filter.is_some()),
            filters: filter.into_iter().collect(),
            may_read_caches: true,
            just_mapped: Vec::new(),
            missed: Vec::new(),
            has_missed_more: false,
        }
    }

    /// Declares that the mapper reads no cache, so no change needs to be mapped again after an outage.
    pub(in crate::driver) fn self_contained(self) -> Self {
        Self {
            may_read_caches: false,
            ..self
        }
    }
}

impl<Other: Object, Key> Mapping<Other, Key> {
    fn map(
        &self,
        reference: &ObjectRef<Other>,
        object: &Other,
        cause: RunCause,
        events: &mut Vec<SourceEvent<Key>>,
    ) {
        match catch(|| (self.mapper)(object)) {
            Ok(keys) if keys.is_empty() => {}
            Ok(keys) => {
                let input = describe(&self.cache, reference);
                events.extend(
                    keys.into_iter()
                        .map(|key| SourceEvent::Related(key, cause, input.clone())),
                );
            }
            Err(message) => events.push(panicked("mapper", reference, &message)),
        }
    }
}

impl<Other: Object, Key> TriggerSource<Key> for Secondary<Other, Key> {
    fn filtered_keys(&self, id: SourceId, object: &ObjectKey) -> Vec<Key> {
        let Mapping { cache, mapper } = &self.mapping;
        if id != cache.informer().id() || self.filters.is_empty() {
            return Vec::new();
        }
        let object = cache.peek_one(object).ok().flatten();
        object
            .and_then(|it| catch(|| mapper(&it)).ok())
            .unwrap_or_default()
    }

    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<Key>>) {
        drain(&mut self.changes, cx, |mut change| {
            if !passes(&change, &self.filters, events) {
                return;
            }
            for object in change.versions() {
                let cause = related(change.is_initial());
                self.mapping.map(change.reference(), object, cause, events);
            }
            if self.may_read_caches {
                change.shrink();
                self.just_mapped.push(change);
            }
        });
    }

    fn has_mapped(&self) -> bool {
        !self.just_mapped.is_empty()
    }

    fn mapped_while(&mut self, state: State) {
        for change in std::mem::take(&mut self.just_mapped) {
            let may_be_missed = match state {
                State::Failed => true,
                // Reconciles wait for a first sync, so they see what it finds.
                State::Syncing => !change.is_initial(),
                _ => false,
            };
            if may_be_missed && self.missed.len() < MAX_MISSED {
                self.missed.push(change);
            } else if may_be_missed {
                self.has_missed_more = true;
            }
        }
    }

    fn recovered(&mut self, is_over: bool, events: &mut Vec<SourceEvent<Key>>) {
        let cause = RunCause::Recovery;
        for change in &mut self.missed {
            for object in change.versions() {
                self.mapping.map(change.reference(), object, cause, events);
            }
            change.shrink();
        }
        if self.has_missed_more {
            events.push(SourceEvent::Everything);
            // The keys of `for_keys` cannot be enumerated, so every object is mapped again.
            for object in self.mapping.cache.peek_each() {
                let reference =
                    ObjectRef::from_obj_with(&*object, self.mapping.cache.dyntype().clone());
                self.mapping.map(&reference, &object, cause, events);
            }
        }
        if is_over {
            self.missed = Vec::new();
            self.has_missed_more = false;
        }
    }
}
