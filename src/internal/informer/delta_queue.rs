//! Tells subscribers what changed. The changes for a slow subscriber are merged, so it never holds up the cache.

use std::{
    collections::{BTreeMap, HashMap},
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
};

use futures::Stream;
use parking_lot::Mutex;

use crate::internal::key::Key;

/// The limit on queued deletes of "fleeting" objects, which were created and deleted before the subscriber heard of
/// them. The subscriber may have seen such an object through a read, so the delete is worth reporting. Without a
/// limit, churn would grow the queue of a stalled subscriber for ever.
const MAX_FLEETING: usize = 1024;

/// How many intermediate versions of one object are kept for a subscriber that has asked for them.
const MAX_STEPS: usize = 16;

/// One change, or several to one object, merged.
pub(crate) struct Delta<V> {
    pub key: Key,
    pub before: Option<V>,
    pub after: Option<V>,
    pub deleted: bool,
    /// The versions that came between `before` and `after`, if the reader
    /// [asked for them](DeltaQueue::keeping_steps).
    pub steps: Vec<V>,
    /// Whether more has happened than those versions show: the reader has not heard of the object
    /// before, it was deleted in between, or there were too many steps.
    pub has_gap: bool,
    /// Whether the first list found the object, or the object was in the table before the reader subscribed.
    pub is_initial: bool,
}

impl<V> Delta<V> {
    pub(super) fn applied(key: Key, before: Option<V>, after: Option<V>) -> Self {
        Self {
            key,
            has_gap: before.is_none(),
            before,
            after,
            deleted: false,
            steps: Vec::new(),
            is_initial: false,
        }
    }

    /// Merges `earlier`, the previous change of the same object, into this change.
    fn merge(&mut self, earlier: Self, max_steps: usize) {
        let step = self.before.take();
        self.has_gap |= earlier.has_gap || earlier.steps.len() >= max_steps;
        self.is_initial &= earlier.is_initial;
        if earlier.before.is_none() {
            self.before = step;
            return;
        }
        self.before = earlier.before;
        if !self.has_gap {
            self.steps = earlier.steps;
            self.steps.extend(step);
        }
    }
}

struct Pending<V> {
    delta: Delta<V>,
    position: u64,
    /// Whether the reader has been told of this object before.
    known: bool,
}

impl<V> Pending<V> {
    fn is_fleeting(&self) -> bool {
        self.delta.deleted && !self.known
    }
}

struct PendingDeltas<V> {
    order: BTreeMap<u64, Key>,
    pending: HashMap<Key, Pending<V>>,
    next_position: u64,
    fleeting: usize,
    max_steps: usize,
    waker: Option<Waker>,
    closed: bool,
}

impl<V> PendingDeltas<V> {
    fn push(&mut self, existed: bool, mut delta: Delta<V>) {
        self.next_position += 1;
        let mut position = self.next_position;
        let mut known = existed;
        if let Some(earlier) = self.take(&delta.key) {
            position = earlier.position;
            known = earlier.known;
            delta.merge(earlier.delta, self.max_steps);
        }
        let pending = Pending {
            delta,
            position,
            known,
        };
        if pending.is_fleeting() && self.fleeting == MAX_FLEETING {
            return;
        }
        self.fleeting += usize::from(pending.is_fleeting());
        self.order.insert(position, pending.delta.key.clone());
        self.pending.insert(pending.delta.key.clone(), pending);
        self.wake();
    }

    fn take(&mut self, key: &Key) -> Option<Pending<V>> {
        let pending = self.pending.remove(key)?;
        self.order.remove(&pending.position);
        self.fleeting -= usize::from(pending.is_fleeting());
        Some(pending)
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

pub(super) struct Subscribers<V> {
    queues: Vec<Weak<Mutex<PendingDeltas<V>>>>,
    closed: bool,
}

impl<V> Default for Subscribers<V> {
    fn default() -> Self {
        Self {
            queues: Vec::new(),
            closed: false,
        }
    }
}

impl<V> Subscribers<V> {
    pub(super) fn subscribe(&mut self, present: impl Iterator<Item = Delta<V>>) -> DeltaQueue<V> {
        let mut queue = PendingDeltas {
            order: BTreeMap::new(),
            pending: HashMap::new(),
            next_position: 0,
            fleeting: 0,
            max_steps: 0,
            waker: None,
            closed: self.closed,
        };
        for delta in present {
            queue.push(false, delta);
        }
        let queue = Arc::new(Mutex::new(queue));
        self.queues.retain(|queue| queue.strong_count() > 0);
        self.queues.push(Arc::downgrade(&queue));
        DeltaQueue(queue)
    }

    pub(super) fn publish(&mut self, existed: bool, delta: impl Fn() -> Delta<V>) {
        self.queues.retain(|queue| {
            let Some(queue) = queue.upgrade() else {
                return false;
            };
            queue.lock().push(existed, delta());
            true
        });
    }

    pub(super) fn close(&mut self) {
        self.closed = true;
        for queue in self.queues.drain(..).filter_map(|queue| queue.upgrade()) {
            let mut queue = queue.lock();
            queue.closed = true;
            queue.wake();
        }
    }
}

/// The changes that one subscriber has not read yet.
pub(crate) struct DeltaQueue<V>(Arc<Mutex<PendingDeltas<V>>>);

impl<V> DeltaQueue<V> {
    /// Keeps the [intermediate versions](Delta::steps) of merged changes. A reader that compares versions needs
    /// them, because an edit that is then undone would otherwise look like no change.
    pub(crate) fn keeping_steps(self) -> Self {
        self.0.lock().max_steps = MAX_STEPS;
        self
    }
}

impl<V> Stream for DeltaQueue<V> {
    type Item = Delta<V>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Delta<V>>> {
        let mut queue = self.0.lock();
        if let Some((_, key)) = queue.order.pop_first() {
            return Poll::Ready(queue.take(&key).map(|pending| pending.delta));
        }
        if queue.closed {
            return Poll::Ready(None);
        }
        // A first sync queues every object. That much capacity is not needed again.
        queue.pending.shrink_to(64);
        queue.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};

    use super::*;

    fn change(
        subscribers: &mut Subscribers<u32>,
        name: &str,
        before: Option<u32>,
        after: Option<u32>,
    ) {
        subscribers.publish(before.is_some(), || Delta {
            deleted: after.is_none(),
            ..Delta::applied(Key::new("", name), before, after)
        });
    }

    fn drain(queue: &mut DeltaQueue<u32>) -> Vec<(String, Option<u32>, Option<u32>)> {
        std::iter::from_fn(|| queue.next().now_or_never()?)
            .map(|it| (it.key.to_string(), it.before, it.after))
            .collect()
    }

    #[test]
    fn merges_the_changes_of_one_object_and_keeps_its_place() {
        let mut subscribers = Subscribers::default();
        let mut queue = subscribers.subscribe(std::iter::empty());
        change(&mut subscribers, "a", Some(1), Some(2));
        change(&mut subscribers, "b", Some(1), None);
        change(&mut subscribers, "a", Some(2), Some(3));
        assert_eq!(
            drain(&mut queue),
            [("a".into(), Some(1), Some(3)), ("b".into(), Some(1), None)]
        );
    }

    #[test]
    fn shows_each_step_of_a_merged_change_or_says_that_it_cannot() {
        let mut subscribers = Subscribers::default();
        let mut queue = subscribers.subscribe(std::iter::empty()).keeping_steps();
        for (last, steps, has_gap) in [(3, vec![1, 2], false), (40, vec![], true)] {
            for version in 0..last {
                change(&mut subscribers, "a", Some(version), Some(version + 1));
            }
            let delta = queue.next().now_or_never().flatten().unwrap();
            assert_eq!((delta.before, delta.after), (Some(0), Some(last)));
            assert_eq!((delta.steps, delta.has_gap), (steps, has_gap));
        }
    }

    #[test]
    fn churn_cannot_grow_a_stalled_queue_nor_push_out_a_known_delete() {
        let mut subscribers = Subscribers::default();
        let mut queue = subscribers.subscribe(std::iter::empty());
        for _round in 0..2 {
            for n in 0..3 * MAX_FLEETING {
                change(&mut subscribers, &n.to_string(), None, Some(1));
                change(&mut subscribers, &n.to_string(), Some(1), None);
            }
            change(&mut subscribers, "known", Some(1), None);
            let told = drain(&mut queue);
            assert_eq!(told.len(), MAX_FLEETING + 1);
            assert_eq!(told[MAX_FLEETING], ("known".into(), Some(1), None));
        }
    }
}
