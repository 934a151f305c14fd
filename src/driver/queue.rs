//! The work queue: which keys want to run, in which order, and which of them later.
//!
//! It has no clock and no tasks. A key is *taken* from the moment that it is popped until it is put
//! back, and is not popped again meanwhile, so it never runs twice at once.

use std::{
    collections::{BTreeMap, hash_map},
    hash::Hash,
    sync::Arc,
};

use ahash::AHashMap;
use tokio::time::Instant;

use crate::internal::barrier::Mark;

/// Timers that have run out stay where they are while this many keys wait in their lane. They are
/// in order already, and moving them early would fetch each key from memory twice.
const TIMERS_AHEAD: usize = 128;

/// Why a key is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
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
    /// A source has recovered since it failed, or since a trigger for it may have been missed.
    Recovery,
    /// It was there at the start.
    Start,
}

impl Cause {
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
    /// How many turns in a row this lane may take while a less urgent one waits.
    share: u8,
    streak: u8,
}

/// A run that is owed to a key.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub cause: Cause,
    pub since: Instant,
    priority: Priority,
    /// When the key's turn first came. It waits only for the untied writes before that.
    turn: Option<Mark>,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Idle,
    Queued(Priority, u64),
    Taken,
}

#[derive(Default)]
struct Entry {
    request: Option<Request>,
    place: Place,
    timer: Option<(Instant, u64)>,
}

pub(super) struct Queue<Key> {
    /// A key has an entry only while it is owed a run, has a timer, or is taken.
    entries: AHashMap<Arc<Key>, Entry>,
    lanes: [Lane<Key>; 4],
    timers: BTreeMap<(Instant, u64), (Arc<Key>, Cause)>,
    /// It orders the keys of a lane, and tells timers of one instant apart.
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

    /// Owes `key` a run that starts after this call. It is true unless one was owed already.
    pub(super) fn add(&mut self, key: Arc<Key>, cause: Cause, now: Instant) -> bool {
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
                entry.request = Some(Request {
                    cause,
                    since: now,
                    priority,
                    turn: None,
                });
                true
            }
        })
    }

    /// Takes the key whose turn it is.
    pub(super) fn pop(&mut self) -> Option<Arc<Key>> {
        let last = self.lanes.iter().rposition(|it| !it.keys.is_empty())?;
        for (position, lane) in self.lanes.iter_mut().enumerate() {
            let may_go = position == last || lane.streak < lane.share;
            if may_go && let Some((_, key)) = lane.keys.pop_first() {
                lane.streak = if position == last { 0 } else { lane.streak + 1 };
                self.entries.get_mut(&key)?.place = Place::Taken;
                return Some(key);
            }
            lane.streak = 0;
        }
        None
    }

    /// When the turn of a taken key first came.
    pub(super) fn turn(&mut self, key: &Key) -> Option<Mark> {
        let request = self.entries.get_mut(key)?.request.as_mut()?;
        Some(*request.turn.get_or_insert_with(Mark::now))
    }

    /// Begins the run that a taken key is owed. That run decides anew about the key's timer.
    pub(super) fn start(&mut self, key: &Key) -> Option<Request> {
        let entry = self.entries.get_mut(key)?;
        if let Some(timer) = entry.timer.take() {
            self.timers.remove(&timer);
        }
        entry.request.take()
    }

    /// Lets a taken key be popped again.
    pub(super) fn put_back(&mut self, key: Arc<Key>) {
        self.edit(key, |entry| entry.place = Place::Idle);
    }

    /// Puts back a key that a gate has held. What piled up behind a gate is a backlog, and must not
    /// delay the edits that come after it has opened.
    pub(super) fn put_back_last(&mut self, key: Arc<Key>) {
        self.edit(key, |entry| {
            entry.place = Place::Idle;
            if let Some(request) = &mut entry.request {
                request.priority = Priority::Backlog;
                request.turn = None;
            }
        });
    }

    /// Drops the run that `key` is owed, unless an edit asked for it.
    pub(super) fn keep_only_edit(&mut self, key: Arc<Key>) {
        self.edit(key, |entry| {
            entry.request.take_if(|it| it.cause != Cause::Edit);
        });
    }

    /// Drops the run and the timer of a key whose object is gone.
    pub(super) fn forget(&mut self, key: Arc<Key>) {
        self.start(&key);
        self.edit(key, |_| ());
    }

    /// Sets the timer of a key that has just run.
    pub(super) fn set_timer(&mut self, key: Arc<Key>, at: Instant, cause: Cause) {
        self.counter += 1;
        let timer = (at, self.counter);
        self.timers.insert(timer, (key.clone(), cause));
        if let Some(old) = self.edit(key, |entry| entry.timer.replace(timer)) {
            self.timers.remove(&old);
        }
    }

    /// As [`set_timer`](Self::set_timer), unless the key has an earlier timer.
    pub(super) fn hasten_timer(&mut self, key: Arc<Key>, at: Instant, cause: Cause) {
        let timer = self.entries.get(&key).and_then(|entry| entry.timer);
        if timer.is_none_or(|(earlier, _)| at < earlier) {
            self.set_timer(key, at, cause);
        }
    }

    /// When there will be a timer to pop, unless keys must be popped first.
    pub(super) fn next_timer(&self) -> Option<Instant> {
        let has_room = self.lanes[Priority::Timer as usize].keys.len() < TIMERS_AHEAD;
        let (at, _) = self.timers.keys().next().filter(|_| has_room)?;
        Some(*at)
    }

    /// Removes a timer that has run out, and says when it did. The caller adds its key.
    pub(super) fn pop_timer(&mut self, now: Instant) -> Option<(Arc<Key>, Cause, Instant)> {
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

    /// Gives back the room that a backlog took.
    pub(super) fn shrink(&mut self) {
        let room = self.entries.len() * 2;
        self.entries.shrink_to(room);
    }

    /// Changes an entry, and then moves its key to the lane that it belongs in, or forgets it.
    fn edit<T>(&mut self, key: Arc<Key>, edit: impl FnOnce(&mut Entry) -> T) -> T {
        let mut slot = match self.entries.entry(key) {
            hash_map::Entry::Occupied(slot) => slot,
            hash_map::Entry::Vacant(slot) => slot.insert_entry(Entry::default()),
        };
        let result = edit(slot.get_mut());
        let wanted = slot.get().request.map(|request| request.priority);
        match slot.get().place {
            Place::Taken => return result,
            Place::Queued(priority, _) if Some(priority) == wanted => return result,
            Place::Queued(priority, position) => {
                self.lanes[priority as usize].keys.remove(&position);
            }
            Place::Idle => {}
        }
        if let Some(priority) = wanted {
            self.counter += 1;
            let lane = &mut self.lanes[priority as usize];
            lane.keys.insert(self.counter, slot.key().clone());
            slot.get_mut().place = Place::Queued(priority, self.counter);
        } else if slot.get().timer.is_some() {
            slot.get_mut().place = Place::Idle;
        } else {
            slot.remove();
        }
        result
    }
}

#[cfg(test)]
mod tests;
