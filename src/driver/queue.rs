//! The work queue: which keys want to run, in which order, and which of them later.
//!
//! The queue has no clock and no tasks. A key is *taken* from the moment that it is popped until it is put back. A
//! taken key is not popped again, so it never runs twice at once.

use std::{
    collections::{BTreeMap, hash_map},
    hash::Hash,
    sync::Arc,
};

use ahash::AHashMap;
use tokio::time::Instant;

use crate::internal::barrier::Moment;

/// Expired timers are not moved to the timer lane while this many keys wait there. The timers are in order already,
/// and moving them early would fetch each key from memory twice.
const TIMERS_AHEAD: usize = 128;

/// Why a key is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RunCause {
    /// Its object is new, has a new spec, or is being deleted.
    Edit,
    /// Its object changed in another way.
    Change,
    /// An object of a secondary cache changed.
    Related,
    /// A stream of keys named it.
    Trigger,
    /// Its last reconcile asked for this.
    Requeue,
    /// Its last reconcile failed.
    Retry,
    /// A cache or gate has recovered, and the key had failed or may have missed a trigger meanwhile.
    Recovery,
    /// The key existed when the driver started.
    Start,
}

impl RunCause {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Edit => "edit",
            Self::Change => "change",
            Self::Related => "related",
            Self::Trigger => "trigger",
            Self::Requeue => "requeue",
            Self::Retry => "retry",
            Self::Recovery => "recovery",
            Self::Start => "start",
        }
    }

    pub(super) fn most_urgent(self, other: Self) -> Self {
        std::cmp::min_by_key(self, other, |cause| cause.priority())
    }

    fn priority(self) -> Priority {
        match self {
            Self::Edit => Priority::Edit,
            Self::Change | Self::Related | Self::Trigger => Priority::Event,
            Self::Requeue | Self::Retry => Priority::Timer,
            Self::Recovery | Self::Start => Priority::Backlog,
        }
    }
}

/// The most urgent comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Edit,
    Event,
    Timer,
    Backlog,
}

/// The keys of one priority that wait for a slot, oldest first.
struct Lane<Key> {
    name: &'static str,
    keys: BTreeMap<u64, Arc<Key>>,
    /// How many keys in a row may be popped from this lane while a less urgent lane has keys.
    share: u8,
    streak: u8,
}

/// A request to reconcile a key, which has not started yet.
#[derive(Clone, Copy, Debug)]
pub(super) struct RunRequest {
    pub cause: RunCause,
    pub since: Instant,
    priority: Priority,
    /// When the key was first taken for this request. Of the writes that were made outside any reconcile, the key
    /// waits only for those from before this moment.
    first_taken: Option<Moment>,
}

#[derive(Clone, Copy, Default)]
enum QueuePlace {
    #[default]
    Idle,
    Queued(Priority, u64),
    Taken,
}

#[derive(Default)]
struct KeyState {
    request: Option<RunRequest>,
    place: QueuePlace,
    timer: Option<(Instant, u64)>,
}

pub(super) struct Queue<Key> {
    /// A key has an entry only while it has a pending request, has a timer, or is taken.
    entries: AHashMap<Arc<Key>, KeyState>,
    lanes: [Lane<Key>; 4],
    timers: BTreeMap<(Instant, u64), (Arc<Key>, RunCause)>,
    /// Orders the keys of a lane, and distinguishes timers that have the same instant.
    counter: u64,
}

impl<Key: Eq + Hash> Queue<Key> {
    pub(super) fn new() -> Self {
        let lane = |name, share| Lane {
            name,
            keys: BTreeMap::new(),
            share,
            streak: 0,
        };
        Self {
            entries: AHashMap::new(),
            lanes: [
                lane("edit", 3),
                lane("event", 3),
                lane("timer", 1),
                lane("backlog", 1),
            ],
            timers: BTreeMap::new(),
            counter: 0,
        }
    }

    /// Requests a run of `key` that starts after this call. Returns false if a request was pending already.
    pub(super) fn add(&mut self, key: Arc<Key>, cause: RunCause, now: Instant) -> bool {
        let priority = cause.priority();
        self.edit(key, |entry| match &mut entry.request {
            Some(request) => {
                if priority < request.priority {
                    request.cause = cause;
                    request.priority = priority;
                }
                false
            }
            None => {
                entry.request = Some(RunRequest {
                    cause,
                    since: now,
                    priority,
                    first_taken: None,
                });
                true
            }
        })
    }

    /// Takes the next key, by priority and by each lane's share.
    pub(super) fn pop(&mut self) -> Option<Arc<Key>> {
        let last = self.lanes.iter().rposition(|it| !it.keys.is_empty())?;
        for (position, lane) in self.lanes.iter_mut().enumerate() {
            let may_go = position == last || lane.streak < lane.share;
            if may_go && let Some((_, key)) = lane.keys.pop_first() {
                lane.streak = if position == last { 0 } else { lane.streak + 1 };
                self.entries.get_mut(&key)?.place = QueuePlace::Taken;
                return Some(key);
            }
            lane.streak = 0;
        }
        None
    }

    /// When a taken key was first taken for its pending request.
    pub(super) fn first_taken(&mut self, key: &Key) -> Option<Moment> {
        let request = self.entries.get_mut(key)?.request.as_mut()?;
        Some(*request.first_taken.get_or_insert_with(Moment::now))
    }

    /// Removes and returns the pending request of a taken key. It also cancels the key's timer, because the run
    /// that begins will set a new timer.
    pub(super) fn start(&mut self, key: &Key) -> Option<RunRequest> {
        let entry = self.entries.get_mut(key)?;
        if let Some(timer) = entry.timer.take() {
            self.timers.remove(&timer);
        }
        entry.request.take()
    }

    /// Lets a taken key be popped again.
    pub(super) fn put_back(&mut self, key: Arc<Key>) {
        self.edit(key, |entry| entry.place = QueuePlace::Idle);
    }

    /// Puts back, with the lowest priority, a key that waited for a gate. The keys that piled up behind the gate
    /// must not delay the edits that come after the gate has opened.
    pub(super) fn put_back_last(&mut self, key: Arc<Key>) {
        self.edit(key, |entry| {
            entry.place = QueuePlace::Idle;
            if let Some(request) = &mut entry.request {
                request.priority = Priority::Backlog;
                request.first_taken = None;
            }
        });
    }

    /// Drops the pending request of `key`, unless an edit caused it.
    pub(super) fn keep_only_edit(&mut self, key: Arc<Key>) {
        self.edit(key, |entry| {
            entry.request.take_if(|it| it.cause != RunCause::Edit);
        });
    }

    /// Drops the run and the timer of a key whose object is gone.
    pub(super) fn forget(&mut self, key: Arc<Key>) {
        self.start(&key);
        self.edit(key, |_| ());
    }

    /// Sets the timer of a key that has just run.
    pub(super) fn set_timer(&mut self, key: Arc<Key>, at: Instant, cause: RunCause) {
        self.counter += 1;
        let timer = (at, self.counter);
        self.timers.insert(timer, (key.clone(), cause));
        if let Some(old) = self.edit(key, |entry| entry.timer.replace(timer)) {
            self.timers.remove(&old);
        }
    }

    /// As [`set_timer`](Self::set_timer), unless the key has an earlier timer.
    pub(super) fn hasten_timer(&mut self, key: Arc<Key>, at: Instant, cause: RunCause) {
        let timer = self.entries.get(&key).and_then(|entry| entry.timer);
        if timer.is_none_or(|(earlier, _)| at < earlier) {
            self.set_timer(key, at, cause);
        }
    }

    /// When the next timer runs out. It is `None` if there is no timer, or if the timer lane is full.
    pub(super) fn next_timer(&self) -> Option<Instant> {
        let has_room = self.lanes[Priority::Timer as usize].keys.len() < TIMERS_AHEAD;
        let (at, _) = self.timers.keys().next().filter(|_| has_room)?;
        Some(*at)
    }

    /// Removes a timer that has run out, and says when it did. The caller adds its key.
    pub(super) fn pop_timer(&mut self, now: Instant) -> Option<(Arc<Key>, RunCause, Instant)> {
        let at = self.next_timer().filter(|at| *at <= now)?;
        let (_, (key, cause)) = self.timers.pop_first()?;
        self.edit(key.clone(), |entry| entry.timer = None);
        Some((key, cause, at))
    }

    pub(super) fn has_queued(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.keys.is_empty())
    }

    pub(super) fn depths(&self, now: Instant) -> [(&'static str, usize); 4] {
        let lanes = self.lanes.each_ref();
        let mut depths = lanes.map(|lane| (lane.name, lane.keys.len()));
        depths[Priority::Timer as usize].1 += self.timers.range(..=(now, u64::MAX)).count();
        depths
    }

    /// Frees the capacity that a backlog took.
    pub(super) fn shrink(&mut self) {
        let room = self.entries.len() * 2;
        self.entries.shrink_to(room);
    }

    /// Changes an entry, and then moves its key to the lane that it belongs in, or forgets it.
    fn edit<T>(&mut self, key: Arc<Key>, edit: impl FnOnce(&mut KeyState) -> T) -> T {
        let mut slot = match self.entries.entry(key) {
            hash_map::Entry::Occupied(slot) => slot,
            hash_map::Entry::Vacant(slot) => slot.insert_entry(KeyState::default()),
        };
        let result = edit(slot.get_mut());
        let wanted = slot.get().request.map(|request| request.priority);
        match slot.get().place {
            QueuePlace::Taken => return result,
            QueuePlace::Queued(priority, _) if Some(priority) == wanted => return result,
            QueuePlace::Queued(priority, position) => {
                self.lanes[priority as usize].keys.remove(&position);
            }
            QueuePlace::Idle => {}
        }
        if let Some(priority) = wanted {
            self.counter += 1;
            let lane = &mut self.lanes[priority as usize];
            lane.keys.insert(self.counter, slot.key().clone());
            slot.get_mut().place = QueuePlace::Queued(priority, self.counter);
        } else if slot.get().timer.is_some() {
            slot.get_mut().place = QueuePlace::Idle;
        } else {
            slot.remove();
        }
        result
    }
}

#[cfg(test)]
mod tests;
