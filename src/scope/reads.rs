//! The record of what one reconcile has read from caches.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use futures::{future::BoxFuture, stream::BoxStream};

use super::OwnWrites;
use crate::{
    Error, Result,
    internal::{barrier::Stamp, key::Key},
};

/// Repeated reads are first dropped when a record reaches this length, and then each time that it has doubled.
const FIRST_DEDUPLICATION: usize = 256;

/// The position of an index among a cache's indexes, and one key of that index.
pub(crate) type IndexKey = (usize, Arc<str>);

/// What a read asked a cache for. `None` stands for all the cache's namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Question {
    Object(Key),
    List(Option<Arc<str>>),
    Index(Option<Arc<str>>, IndexKey),
}

impl Question {
    /// `None` stands for all the cache's namespaces.
    pub(crate) fn namespace(&self) -> Option<&str> {
        match self {
            Self::Object(key) => key.namespace(),
            Self::List(namespace) | Self::Index(namespace, _) => namespace.as_deref(),
        }
    }

    pub(crate) fn is_affected_by(&self, change: &Changed) -> bool {
        let is_in_namespace = self
            .namespace()
            .is_none_or(|it| it == &*change.key.namespace);
        match self {
            Self::Object(key) => *key == change.key,
            Self::List(_) => is_in_namespace,
            Self::Index(_, index_key) => is_in_namespace && change.index_keys.contains(index_key),
        }
    }
}

/// A change of one object in a cache.
#[derive(Clone)]
pub(crate) struct Changed {
    pub key: Key,
    /// The index keys that the object had before the change, and those that it has now.
    pub index_keys: Vec<IndexKey>,
}

impl Changed {
    /// Every question that this change [affects](Question::is_affected_by).
    pub(crate) fn questions(&self) -> impl Iterator<Item = Question> {
        let namespaces = [None, Some(self.key.namespace.clone())];
        let sets = namespaces.into_iter().flat_map(|namespace| {
            let list = Question::List(namespace.clone());
            let indexes = self
                .index_keys
                .iter()
                .map(move |it| Question::Index(namespace.clone(), it.clone()));
            indexes.chain([list])
        });
        sets.chain([Question::Object(self.key.clone())])
    }
}

/// One read of a cache.
#[derive(Clone)]
pub(crate) struct Read {
    pub question: Question,
    /// How many changes the cache had applied at the time. The cache's journal can tell what the answer was then.
    pub position: u64,
    pub answer: Answer,
}

/// How a read counts when the reconcile wants to remove something.
#[derive(Clone)]
pub(crate) enum Answer {
    /// A decision may rest on the read, so the read is confirmed live before a removal.
    Whole,
    /// The read failed, or left something out. Nothing may be removed after it.
    Incomplete(Error),
    /// A piece of this crate made the read, and checks the answer itself. A change still runs the
    /// reconcile again.
    OnlyTrigger,
}

/// What a live read says about one input.
pub(crate) struct LiveComparison {
    /// The object that is not as it was read, if there is one.
    pub changed: Option<String>,
    /// A digest of the live versions.
    pub digest: u64,
    /// The resource version of the live read in each namespace. A view that has reached these
    /// versions is no older than that read.
    pub versions: Vec<(Option<String>, Stamp)>,
}

/// A cache, as the scope and the driver see it.
pub(crate) trait Source: Send + Sync {
    /// The resource, as in `deployments.apps`.
    fn resource(&self) -> &str;
    /// Every change from now on. The stream ends when the cache stops.
    fn changes(&self) -> BoxStream<'static, Changed>;
    /// The changes after `position`, each with its own position. `None` if they are no longer known.
    fn changes_since(&self, position: u64) -> Option<Vec<(u64, Changed)>>;
    fn position(&self) -> u64;
    /// The version that the cache had of an object at `position`, if that is known and it had one.
    fn version_at(&self, key: &Key, position: u64) -> Option<Stamp>;
    /// Repeats `read` on the API server.
    fn compare<'a>(
        &'a self,
        read: &'a Read,
        own: &'a OwnWrites,
    ) -> BoxFuture<'a, Result<LiveComparison>>;
    /// Whether the cache had reached `versions` when `read` was made.
    fn had_reached(&self, read: &Read, versions: &[(Option<String>, Stamp)]) -> bool;
}

/// Tells one cache from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SourceId(usize);

impl SourceId {
    pub(crate) fn of<S: ?Sized>(source: &Arc<S>) -> Self {
        Self(Arc::as_ptr(source).addr())
    }
}

/// The reads of one cache, oldest first.
#[derive(Clone)]
pub(crate) struct SourceReads {
    pub source: Arc<dyn Source>,
    pub reads: Vec<Read>,
    /// Keeps the cache's journal from forgetting the changes after the first read.
    _pin: Arc<()>,
    deduplicate_at: usize,
}

/// The reads of one reconcile.
#[derive(Clone, Default)]
pub(crate) struct Reads {
    pub by_source: Vec<SourceReads>,
    /// How many reads have been recorded.
    pub count: usize,
}

impl Reads {
    pub(super) fn push<S: Source + 'static>(&mut self, source: &Arc<S>, pin: Arc<()>, read: Read) {
        self.count += 1;
        let id = SourceId::of(source);
        let Some(known) = self
            .by_source
            .iter_mut()
            .find(|it| SourceId::of(&it.source) == id)
        else {
            return self.by_source.push(SourceReads {
                source: source.clone(),
                reads: vec![read],
                _pin: pin,
                deduplicate_at: FIRST_DEDUPLICATION,
            });
        };
        if known.reads.last().is_some_and(|last| last.repeats(&read)) {
            return;
        }
        known.reads.push(read);
        if known.reads.len() >= known.deduplicate_at {
            known.deduplicate();
        }
    }
}

impl SourceReads {
    /// Drops each read that had the same answer as an earlier read.
    pub(crate) fn deduplicate(&mut self) {
        let positions = self.reads.iter().map(|it| it.position);
        let (first, last) = (positions.clone().min(), positions.max());
        let mut changes: AHashMap<Question, Vec<u64>> = AHashMap::new();
        // If the changes are no longer known, the first read counts as out of date anyway.
        let since = first
            .filter(|_| first != last)
            .and_then(|first| self.source.changes_since(first));
        for (position, changed) in since.unwrap_or_default() {
            changed
                .questions()
                .for_each(|question| changes.entry(question).or_default().push(position));
        }
        let mut seen = AHashSet::with_capacity(self.reads.len());
        let is_first = self.reads.iter().map(|read| {
            let earlier_changes = changes
                .get(&read.question)
                .map_or(0, |all| all.partition_point(|it| *it <= read.position));
            seen.insert((
                &read.question,
                std::mem::discriminant(&read.answer),
                earlier_changes,
            ))
        });
        let mut is_first = is_first.collect::<Vec<bool>>().into_iter();
        self.reads.retain(|_| is_first.next() == Some(true));
        self.deduplicate_at = FIRST_DEDUPLICATION.max(2 * self.reads.len());
    }
}

impl Read {
    fn repeats(&self, other: &Self) -> bool {
        self.position == other.position
            && self.question == other.question
            && std::mem::discriminant(&self.answer) == std::mem::discriminant(&other.answer)
    }
}
