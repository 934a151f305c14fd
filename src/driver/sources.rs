//! Turns the changes of caches, and streams of keys, into work for the queue.

mod references;
mod secondary;

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures::{
    Stream, StreamExt,
    stream::{BoxStream, Fuse},
};
use kube_client::Resource;
use kube_runtime::reflector::ObjectRef;

pub(super) use self::{references::References, secondary::Secondary};
use super::{failure::catch, queue::RunCause};
use crate::{
    Cache, Error,
    cache::{Change, Lifecycle, Object, reference},
    gate::State,
    internal::key::Key as ObjectKey,
    scope::SourceId,
};

/// One poll takes at most this many items from a source, so that a source which is always ready starves no other.
const BATCH: usize = 4096;

/// Gets the old and the new version of an object.
pub(super) type Predicate<T> = Box<dyn Fn(&T, &T) -> bool + Send>;

pub(super) enum SourceEvent<Key> {
    /// The key is to run, if it has an object.
    Trigger(Key, RunCause),
    /// The key is to run, if it has an object, because this other object has changed.
    Related(Key, RunCause, Arc<str>),
    /// The key's own object has changed.
    Changed(Key, RunCause),
    /// The key's object has been replaced by another object with the same name.
    Replaced(Key),
    /// The key's object is gone.
    Gone(Key),
    /// Triggers were missed, and nobody knows for which keys.
    Everything,
    /// A user's function has panicked.
    Panic(Error),
}

pub(super) trait TriggerSource<Key>: Send {
    /// Adds the events that are ready, or a batch of them.
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<Key>>);

    /// The keys that this source triggers for an object of a cache, if it has a predicate. The predicate
    /// then decides for those keys, whatever their reconciles have read.
    fn filtered_keys(&self, _cache: SourceId, _object: &ObjectKey) -> Vec<Key> {
        Vec::new()
    }

    /// Whether the last poll called a mapper, which may have read from any cache.
    fn has_mapped(&self) -> bool {
        false
    }

    /// Tells the source the worst state of the driver's caches and gates during the last poll.
    fn mapped_while(&mut self, _state: State) {}

    /// A cache or gate has recovered. `is_over` is true if all of them have.
    fn recovered(&mut self, _is_over: bool, _events: &mut Vec<SourceEvent<Key>>) {}
}

/// Passes a batch of ready items to `on_item`. Returns true if the stream has no more items for now.
pub(super) fn drain<S: Stream + Unpin>(
    stream: &mut Fuse<S>,
    cx: &mut Context<'_>,
    mut on_item: impl FnMut(S::Item),
) -> bool {
    for _ in 0..BATCH {
        match stream.poll_next_unpin(cx) {
            Poll::Ready(Some(item)) => on_item(item),
            Poll::Ready(None) | Poll::Pending => return true,
        }
    }
    cx.waker().wake_by_ref();
    false
}

/// The changes of a cache. With a predicate they include every intermediate version.
fn changes_of<K: Object>(
    cache: &Cache<K>,
    has_predicate: bool,
) -> Fuse<BoxStream<'static, Change<K>>> {
    if has_predicate {
        cache.changes_in_steps().boxed().fuse()
    } else {
        cache.changes().boxed().fuse()
    }
}

/// Whether some pair of consecutive versions passes all of `filters`. If a filter panics, the change passes.
fn passes<K: Object, Key>(
    change: &Change<K>,
    filters: &[Predicate<Arc<K>>],
    events: &mut Vec<SourceEvent<Key>>,
) -> bool {
    if filters.is_empty() || !change.is_update() {
        return true;
    }
    let mut steps = change.versions().zip(change.versions().skip(1));
    let passes = catch(|| {
        steps.any(|(old, new)| {
            is_lifecycle(&**old, &**new) || filters.iter().all(|filter| filter(old, new))
        })
    });
    passes.unwrap_or_else(|message| {
        events.push(panicked("predicate", change.reference(), &message));
        true
    })
}

/// Whether the object has been replaced, or has begun to be deleted.
fn is_lifecycle<K: Resource>(old: &K, new: &K) -> bool {
    let is_terminating = |object: &K| object.meta().deletion_timestamp.is_some();
    old.meta().uid != new.meta().uid || is_terminating(old) != is_terminating(new)
}

fn panicked<K: Object, Key>(what: &str, object: &ObjectRef<K>, message: &str) -> SourceEvent<Key> {
    SourceEvent::Panic(Error::invalid(format!(
        "a {what} panicked on {object}: {message}"
    )))
}

/// The cause of a run that a change of another object asks for.
fn related(is_initial: bool) -> RunCause {
    if is_initial {
        RunCause::Start
    } else {
        RunCause::Related
    }
}

/// An object of `cache`, as a span names it.
fn describe<K: Object>(cache: &Cache<K>, object: &ObjectRef<K>) -> Arc<str> {
    let key = ObjectKey::new(
        object.namespace.as_deref().unwrap_or_default(),
        &object.name,
    );
    format!("{} {key}", cache.informer().resource()).into()
}

/// The objects that are reconciled.
pub(super) struct PrimaryChanges<K: Object> {
    cache: Cache<K>,
    changes: Fuse<BoxStream<'static, Change<K>>>,
    filters: Vec<Predicate<Arc<K>>>,
}

impl<K: Object> PrimaryChanges<K> {
    pub(super) fn new(cache: &Cache<K>, filters: Vec<Predicate<Arc<K>>>) -> Self {
        Self {
            cache: cache.clone(),
            changes: changes_of(cache, !filters.is_empty()),
            filters,
        }
    }
}

impl<K: Object> TriggerSource<ObjectRef<K>> for PrimaryChanges<K> {
    fn filtered_keys(&self, cache: SourceId, object: &ObjectKey) -> Vec<ObjectRef<K>> {
        let is_ours = cache == self.cache.informer().id() && !self.filters.is_empty();
        Vec::from_iter(is_ours.then(|| reference(object, self.cache.dyntype().clone())))
    }

    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<ObjectRef<K>>>) {
        drain(&mut self.changes, cx, |change| {
            if change.is_deleted() {
                return events.push(SourceEvent::Gone(change.into_reference()));
            }
            if !passes(&change, &self.filters, events) {
                return;
            }
            let cause = match change.lifecycles() {
                _ if change.is_initial() => RunCause::Start,
                Some((old, new)) if old.uid != new.uid => {
                    events.push(SourceEvent::Replaced(change.reference().clone()));
                    RunCause::Edit
                }
                Some((old, new)) if !is_edit(old, new) => RunCause::Change,
                _ => RunCause::Edit,
            };
            events.push(SourceEvent::Changed(change.into_reference(), cause));
        });
    }
}

/// For a kind that has no generation, every change is an edit.
fn is_edit(old: Lifecycle, new: Lifecycle) -> bool {
    old != new || new.generation.is_none()
}

/// A user's stream of keys.
pub(super) struct KeyStream<Key> {
    keys: Fuse<BoxStream<'static, Key>>,
    /// What a stream has ready at the start is a backlog, as a cache's first list is.
    cause: RunCause,
}

impl<Key> KeyStream<Key> {
    pub(super) fn new(keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        Self {
            keys: keys.boxed().fuse(),
            cause: RunCause::Start,
        }
    }
}

impl<Key> TriggerSource<Key> for KeyStream<Key> {
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<Key>>) {
        let trigger = |key| events.push(SourceEvent::Trigger(key, self.cause));
        if drain(&mut self.keys, cx, trigger) {
            self.cause = RunCause::Trigger;
        }
    }
}

/// The parents of children that change. Each item is the parent, the child, and whether the first list found the
/// child.
pub(super) struct Parents<Key>(Fuse<BoxStream<'static, (Key, Arc<str>, bool)>>);

impl<Key> Parents<Key> {
    pub(super) fn new(parents: impl Stream<Item = (Key, Arc<str>, bool)> + Send + 'static) -> Self {
        Self(parents.boxed().fuse())
    }
}

impl<Key> TriggerSource<Key> for Parents<Key> {
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<Key>>) {
        drain(&mut self.0, cx, |(key, child, is_initial)| {
            events.push(SourceEvent::Related(key, related(is_initial), child))
        });
    }
}
