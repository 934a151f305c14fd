//! Runs a key again when anything changes that its last reconcile has read from a cache.
//!
//! 1. When a reconcile starts, its key stops following the reads of its previous reconcile.
//! 2. When the reconcile ends, the key follows the reads that its scope has recorded. The caches' journals show
//!    whether any answer has changed between the read and the end.
//! 3. A change of an object runs the keys that read that object, at once.
//! 4. A change within a list or an index runs the keys that read it, once the changes have paused.
//!
//! If the user has declared a trigger with a predicate, such as `watches_if`, that predicate decides instead for
//! the objects and keys that the trigger covers.

use std::{
    collections::BTreeMap,
    hash::Hash,
    sync::{Arc, Once},
    task::Context,
    time::Duration,
};

use ahash::{AHashMap, AHashSet};
use futures::{
    StreamExt,
    stream::{BoxStream, Fuse},
};
use tokio::time::Instant;

use super::{debounce::Debounce, queue::RunCause, sources::drain};
use crate::{
    internal::key::Key as ObjectKey,
    scope::{Changed, Question, Source, SourceId, SourceReads},
};

/// The readers of a list run when its changes have paused for this long.
const QUIET: Duration = Duration::from_millis(100);
/// The readers of a list wait no longer than this for such a pause.
const LONGEST_BURST: Duration = Duration::from_secs(1);
/// The sequence number of a reader whose answer changed before its reconcile had ended.
const ALREADY_STALE: u64 = 0;

type Topic = (SourceId, Question);
/// The keys for which the user has declared a trigger of their own on an object.
pub(super) type DeclaredKeys<'a, Key> = &'a dyn Fn(SourceId, &ObjectKey) -> Vec<Key>;
/// A key that is to run, and the input that has changed.
pub(super) type TriggeredKey<Key> = (Arc<Key>, Arc<str>);

pub(super) struct FollowedReads<Key> {
    caches: AHashMap<SourceId, Followed<Key>>,
    by_key: AHashMap<Arc<Key>, (u64, Vec<Topic>)>,
    bursts: AHashMap<Topic, Burst<Key>>,
    burst_ends: Debounce<Topic>,
    /// The source of sequence numbers, which order the ends of reconciles and the changes of lists.
    counter: u64,
    /// The keys, oldest first. This map is filled only if there is a `limit`.
    order: BTreeMap<u64, Arc<Key>>,
    limit: Option<usize>,
}

/// A cache that some key has read.
struct Followed<Key> {
    source: Arc<dyn Source>,
    changes: Fuse<BoxStream<'static, Changed>>,
    /// For each question, the keys that asked it, each with the sequence number at which its reconcile ended.
    readers: AHashMap<Question, AHashMap<Arc<Key>, u64>>,
}

/// The changes of one list or index that have not run its readers yet.
struct Burst<Key> {
    began: Instant,
    last_change: u64,
    /// The keys whose declared triggers have covered every change so far. It is `None` before the first change.
    declared: Option<AHashSet<Key>>,
    input: Arc<str>,
}

impl<Key: Clone + Eq + Hash> FollowedReads<Key> {
    /// With a `limit`, only that many keys follow their reads. The limit is for `for_keys`, where no event says
    /// that a key is gone.
    pub(super) fn new(limit: Option<usize>) -> Self {
        Self {
            caches: AHashMap::new(),
            by_key: AHashMap::new(),
            bursts: AHashMap::new(),
            burst_ends: Debounce::new(),
            counter: ALREADY_STALE + 1,
            order: BTreeMap::new(),
            limit,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.caches.is_empty() && self.bursts.is_empty()
    }

    pub(super) fn forget(&mut self, key: &Key) {
        if self.by_key.is_empty() {
            return;
        }
        let Some((number, topics)) = self.by_key.remove(key) else {
            return;
        };
        self.order.remove(&number);
        for (id, question) in topics {
            let Some(cache) = self.caches.get_mut(&id) else {
                continue;
            };
            if cache
                .readers
                .get_mut(&question)
                .is_some_and(|it| it.remove(key).is_some() && it.is_empty())
            {
                cache.readers.remove(&question);
            }
        }
    }

    /// Makes `key` follow the reads of its reconcile. If an object that the reconcile read has changed since,
    /// returns a description of that object.
    pub(super) fn follow(
        &mut self,
        key: &Arc<Key>,
        reads: Vec<SourceReads>,
        declared: DeclaredKeys<'_, Key>,
        now: Instant,
    ) -> Option<Arc<str>> {
        self.counter += 1;
        let mut topics = Vec::new();
        let mut stale = None;
        for mut of_source in reads.into_iter().filter(|it| !it.reads.is_empty()) {
            of_source.deduplicate();
            let id = SourceId::of(&of_source.source);
            // The subscription comes before the look at the journal, so that no change falls between them.
            let cache = self
                .caches
                .entry(id)
                .or_insert_with(|| Followed::new(of_source.source.clone()));
            let is_declared = |object: &ObjectKey| declared(id, object).contains(key);
            let missed = missed_changes(&of_source, is_declared);
            for read in &of_source.reads {
                let input = missed.get(&read.question);
                let topic = (id, read.question.clone());
                let number = cache
                    .readers
                    .entry(read.question.clone())
                    .or_default()
                    .entry(key.clone())
                    .or_insert(self.counter);
                match (input, &read.question) {
                    (None, _) => {}
                    (Some(input), Question::Object(_)) => stale = Some(input.clone()),
                    (Some(input), _) => {
                        *number = ALREADY_STALE;
                        extend_burst(
                            &mut self.bursts,
                            &mut self.burst_ends,
                            topic.clone(),
                            input,
                            now,
                        );
                    }
                }
                topics.push(topic);
            }
        }
        if !topics.is_empty() {
            self.by_key.insert(key.clone(), (self.counter, topics));
            self.limit_keys(key);
        }
        stale
    }

    /// Takes in the changes of the caches, and adds the keys that are to run now.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        declared: DeclaredKeys<'_, Key>,
        now: Instant,
        due: &mut Vec<TriggeredKey<Key>>,
    ) {
        for (id, cache) in &mut self.caches {
            drain(&mut cache.changes, cx, |change| {
                let mut questions = change
                    .questions()
                    .filter_map(|it| cache.readers.get_key_value(&it))
                    .peekable();
                if questions.peek().is_none() {
                    return;
                }
                let input = describe(&*cache.source, &change.key);
                let declared: AHashSet<Key> = declared(*id, &change.key).into_iter().collect();
                self.counter += 1;
                for (question, readers) in questions {
                    if let Question::Object(_) = question {
                        let keys = readers.keys().filter(|key| !declared.contains(key));
                        due.extend(keys.map(|key| (key.clone(), input.clone())));
                        continue;
                    }
                    let burst = extend_burst(
                        &mut self.bursts,
                        &mut self.burst_ends,
                        (*id, question.clone()),
                        &input,
                        now,
                    );
                    burst.last_change = self.counter;
                    burst
                        .declared
                        .get_or_insert_with(|| declared.clone())
                        .retain(|key| declared.contains(key));
                }
            });
        }
        while let Some((topic, _)) = self.burst_ends.pop_due(now) {
            self.end_burst(&topic, due);
        }
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.burst_ends.next_due()
    }

    /// Drops the caches that no key follows, and frees the capacity that a backlog took.
    pub(super) fn shrink(&mut self) {
        self.caches.retain(|_, cache| {
            let room = cache.readers.len() * 2;
            cache.readers.shrink_to(room);
            !cache.readers.is_empty() && !cache.changes.is_done()
        });
        let room = self.by_key.len() * 2;
        self.by_key.shrink_to(room);
    }

    fn end_burst(&mut self, topic: &Topic, due: &mut Vec<TriggeredKey<Key>>) {
        let Some(burst) = self.bursts.remove(topic) else {
            return;
        };
        let readers = self
            .caches
            .get(&topic.0)
            .and_then(|it| it.readers.get(&topic.1));
        let is_declared = |key: &Key| burst.declared.as_ref().is_some_and(|it| it.contains(key));
        let stale = readers.into_iter().flatten().filter(|(key, number)| {
            **number == ALREADY_STALE || (**number < burst.last_change && !is_declared(key))
        });
        due.extend(stale.map(|(key, _)| (key.clone(), burst.input.clone())));
    }

    fn limit_keys(&mut self, newest: &Arc<Key>) {
        let Some(limit) = self.limit else { return };
        self.order.insert(self.counter, newest.clone());
        if self.order.len() > limit
            && let Some((_, oldest)) = self.order.pop_first()
        {
            self.forget(&oldest);
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!(
                    "more than {limit} keys have read from a cache, so a change no longer runs \
                     the oldest of them again; declare their triggers with watches()"
                )
            });
        }
    }
}

impl<Key> Followed<Key> {
    fn new(source: Arc<dyn Source>) -> Self {
        Self {
            changes: source.changes().fuse(),
            source,
            readers: AHashMap::new(),
        }
    }
}

fn extend_burst<'a, Key>(
    bursts: &'a mut AHashMap<Topic, Burst<Key>>,
    ends: &mut Debounce<Topic>,
    topic: Topic,
    input: &Arc<str>,
    now: Instant,
) -> &'a mut Burst<Key> {
    let burst = bursts.entry(topic.clone()).or_insert_with(|| Burst {
        began: now,
        last_change: ALREADY_STALE,
        declared: None,
        input: input.clone(),
    });
    ends.delay(
        Arc::new(topic),
        RunCause::Related,
        (now + QUIET).min(burst.began + LONGEST_BURST),
    );
    burst
}

/// The questions whose answers have changed since they were asked, each with an object that changed.
fn missed_changes(
    of_source: &SourceReads,
    is_declared: impl Fn(&ObjectKey) -> bool,
) -> AHashMap<Question, Arc<str>> {
    let SourceReads { source, reads, .. } = of_source;
    let oldest = reads
        .iter()
        .map(|read| read.position)
        .min()
        .unwrap_or_default();
    let Some(changes) = source.changes_since(oldest) else {
        return reads
            .iter()
            .map(|read| (read.question.clone(), source.resource().into()))
            .collect();
    };
    if changes.is_empty() {
        return AHashMap::new();
    }
    // The first read of a question comes last here, so its position is the one that stays.
    let asked: AHashMap<_, _> = reads
        .iter()
        .rev()
        .map(|read| (&read.question, read.position))
        .collect();
    let mut missed = AHashMap::new();
    for (position, change) in changes {
        for question in change.questions() {
            if asked.get(&question).is_some_and(|asked| *asked < position)
                && !missed.contains_key(&question)
                && !is_declared(&change.key)
            {
                missed.insert(question, describe(&**source, &change.key));
            }
        }
    }
    missed
}

fn describe(source: &dyn Source, object: &ObjectKey) -> Arc<str> {
    format!("{} {object}", source.resource()).into()
}
