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
use super::{failure::catch, queue::Cause};
use crate::{
    Cache, Error,
    cache::{Change, Lifecycle, Object, reference},
    gate::State,
    internal::key::Key as ObjectKey,
    scope::SourceId,
};

/// A source gives way after this many items, so that one which never runs dry starves nothing.
const BATCH: usize = 4096;

/// Gets the old and the new version of an object.
pub(super) type Predicate<T> = Box<dyn Fn(&T, &T) -> bool + Send>;

pub(super) enum Event<Key> {
    /// The key is to run, if it has an object.
    Trigger(Key, Cause),
    /// The key is to run, if it has an object, because this other object has changed.
    Related(Key, Cause, Arc<str>),
    /// The key's own object has changed.
    Changed(Key, Cause),
    /// The key now names another object.
    Replaced(Key),
    /// The key's object is gone.
    Gone(Key),
    /// Triggers were missed, and nobody knows for which keys.
    Everything,
    /// A user's function has panicked.
    Panic(Error),
}

pub(super) trait Source<Key>: Send {
    /// Adds the events that are ready, or a batch of them.
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<Event<Key>>);

    /// The keys that this source triggers for an object of a cache, if it has a predicate. The predicate
    /// then decides for those keys, whatever their reconciles have read.
    fn filtered_keys(&self, _cache: SourceId, _object: &ObjectKey) -> Vec<Key> {
        Vec::new()
    }

    /// Whether the last poll called a mapper, which may have read from any cache.
    fn has_mapped(&self) -> bool {
        false
    }

    /// Says how bad the driver's caches and gates were at worst, during the last poll.
    fn mapped_while(&mut self, _state: State) {}

    /// A cache or gate has recovered, and `is_over` if all have.
    fn recovered(&mut self, _is_over: bool, _events: &mut Vec<Event<Key>>) {}
}

/// Passes a batch of ready items to `on_item`. It is true if the stream has no more for now.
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

/// The changes of a cache, with every step if a predicate is to see them.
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

/// Whether some step of a change passes all of `filters`. One that panics lets it pass.
fn passes<K: Object, Key>(
    change: &Change<K>,
    filters: &[Predicate<Arc<K>>],
    events: &mut Vec<Event<Key>>,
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

fn panicked<K: Object, Key>(what: &str, object: &ObjectRef<K>, message: &str) -> Event<Key> {
    Event::Panic(Error::invalid(format!(
        "a {what} panicked on {object}: {message}"
    )))
}

/// The cause of a run that a change of another object asks for.
fn related(is_initial: bool) -> Cause {
    if is_initial {
        Cause::Start
    } else {
        Cause::Related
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

impl<K: Object> Source<ObjectRef<K>> for PrimaryChanges<K> {
    fn filtered_keys(&self, cache: SourceId, object: &ObjectKey) -> Vec<ObjectRef<K>> {
        let is_ours = cache == self.cache.informer().id() && !self.filters.is_empty();
        Vec::from_iter(is_ours.then(|| reference(object, self.cache.dyntype().clone())))
    }

    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<Event<ObjectRef<K>>>) {
        drain(&mut self.changes, cx, |change| {
            if change.is_deleted() {
                return events.push(Event::Gone(change.into_reference()));
            }
            if !passes(&change, &self.filters, events) {
                return;
            }
            let cause = match change.lifecycles() {
                _ if change.is_initial() => Cause::Start,
                Some((old, new)) if old.uid != new.uid => {
                    events.push(Event::Replaced(change.reference().clone()));
                    Cause::Edit
                }
                Some((old, new)) if !is_edit(old, new) => Cause::Change,
                _ => Cause::Edit,
            };
            events.push(Event::Changed(change.into_reference(), cause));
        });
    }
}

/// For a kind that has no generation, every change is an edit.
fn is_edit(old: Lifecycle, new: Lifecycle) -> bool {
    old != new || new.generation.is_none()
}

/// A user's stream of keys.
pub(super) struct Keys<Key> {
    keys: Fuse<BoxStream<'static, Key>>,
    /// What a stream has ready at the start is a backlog, as a cache's first list is.
    cause: Cause,
}

impl<Key> Keys<Key> {
    pub(super) fn new(keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        Self {
            keys: keys.boxed().fuse(),
            cause: Cause::Start,
        }
    }
}

impl<Key> Source<Key> for Keys<Key> {
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<Event<Key>>) {
        let trigger = |key| events.push(Event::Trigger(key, self.cause));
        if drain(&mut self.keys, cx, trigger) {
            self.cause = Cause::Trigger;
        }
    }
}

/// The parents of children that change, each with the child and with whether a first list has only found it.
pub(super) struct Parents<Key>(Fuse<BoxStream<'static, (Key, Arc<str>, bool)>>);

impl<Key> Parents<Key> {
    pub(super) fn new(parents: impl Stream<Item = (Key, Arc<str>, bool)> + Send + 'static) -> Self {
        Self(parents.boxed().fuse())
    }
}

impl<Key> Source<Key> for Parents<Key> {
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<Event<Key>>) {
        drain(&mut self.0, cx, |(key, child, is_initial)| {
            events.push(Event::Related(key, related(is_initial), child))
        });
    }
}
