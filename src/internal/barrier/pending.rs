//! The writes that one reflector has yet to apply.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    Collection, Mark, Stamp, Target, Version, log::Entry, pace::Pace, reply::Reply,
    request::WriteRequest,
};
use crate::internal::{deadline, json::cursor::Meta, labels};

/// How long we wait for an event that may never come, before we ask the server.
const EVENT_WAIT: Duration = Duration::from_millis(500);

/// How often the pending writes are looked through, while there are any.
const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// More names than this in one namespace share a list of that namespace.
const MAX_NAMES: usize = 8;

/// The version that a cache holds of the object with this namespace and name.
type Held = Box<dyn Fn(&str, &str) -> Option<Stamp> + Send + Sync>;

/// The writes that one reflector has yet to apply. Dropping it releases them all.
pub(crate) struct PendingWrites {
    collection: Collection,
    selector: Selector,
    held: Held,
    /// Where both are locked, this is locked before the cache's table.
    state: Mutex<State>,
    answered: Notify,
}

/// What the barrier must know of a watch's label and field selectors.
#[derive(Default)]
pub(crate) struct Selector {
    /// Under a selector, a write may cause no event.
    pub is_set: bool,
    pub labels: String,
    /// The one name that the selector allows, if it does.
    pub only_name: Option<String>,
}

/// What a reflector must read, because its watch has not settled some writes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Due {
    Relist,
    Lists(BTreeSet<Target>),
}

#[derive(Default)]
struct State {
    /// The version up to which the reflector has applied its watch.
    progress: Option<Version>,
    /// When an event last came while a write was pending.
    last_event: Option<Instant>,
    /// Whether reads fail until a list that has not begun yet. That list will have every write.
    is_closed: bool,
    /// Since when a list for a new term of leadership has been due.
    takeover: Option<Instant>,
    wide_lists: Pace,
    writes: BTreeMap<Mark, Write>,
    by_target: BTreeSet<(Target, Mark)>,
    by_version: BTreeSet<(Version, Mark)>,
}

struct Write {
    _entry: Arc<Entry>,
    target: Target,
    /// The reflector's progress when the write was sent.
    progress_before: Option<Version>,
    /// What the cache held when the write was sent.
    held_before: Option<Stamp>,
    /// The UIDs of this name that the watch has reported deleted since.
    deleted: Vec<String>,
    /// Whether a list has ended since. It may have taken the place of a delete event.
    saw_list: bool,
    /// `None` until the reply.
    wait: Option<Wait>,
}

struct Wait {
    until: Expectation,
    /// Any list of the target that begins after this has the write.
    answered: Mark,
    /// When to list the target. `None` if an event is sure to come.
    list_at: Option<Instant>,
    relist_at: Instant,
    /// How long a watch gets to deliver it.
    patience: Duration,
}

#[derive(Debug, PartialEq)]
enum Expectation {
    /// The watch reaches this version.
    Version(Version),
    /// The watch reports this UID deleted.
    Gone(String),
    /// The cache holds something other than `stale`, which is also no older than `sent`.
    Newer {
        stale: Option<Stamp>,
        sent: Option<Version>,
    },
    /// Nothing that a watch can show.
    List,
}

impl PendingWrites {
    pub(crate) fn new(
        collection: Collection,
        selector: Selector,
        held: impl Fn(&str, &str) -> Option<Stamp> + Send + Sync + 'static,
    ) -> Self {
        Self {
            collection,
            selector,
            held: Box::new(held),
            state: Mutex::default(),
            answered: Notify::new(),
        }
    }

    /// The reflector has applied an event or a bookmark.
    pub(crate) fn applied(&self, meta: &Meta<'_>, is_delete: bool) {
        let mut state = self.state.lock();
        state.progress = Version::parse(&meta.resource_version).or(state.progress);
        if state.writes.is_empty() {
            return;
        }
        state.last_event = Some(Instant::now());
        let target = Target::object(&meta.namespace, &meta.name);
        for id in state.writes_to(&target) {
            if let Some(write) = state.writes.get_mut(&id).filter(|_| is_delete) {
                write.deleted.push(meta.uid.clone().into_owned());
            }
            self.remove_if_applied(&mut state, id);
        }
        while let Some(&(version, id)) = state.by_version.first()
            && Some(version) <= state.progress
        {
            state.remove(id);
        }
    }

    /// The reflector is about to list. Pass the mark to [`relisted`](Self::relisted) or
    /// [`listed`](Self::listed).
    pub(crate) fn begin_list(&self) -> Mark {
        let mut state = self.state.lock();
        state.is_closed = false;
        Mark::now()
    }

    /// The reflector has applied a list of all that it watches.
    pub(crate) fn relisted(&self, began: Mark, version: &str) {
        let mut state = self.state.lock();
        state.progress = Version::parse(version);
        let ids: Vec<Mark> = state.writes.keys().copied().collect();
        for write in state.writes.values_mut() {
            write.saw_list = true;
            // There was no watch during the list, however long that took. The next gets its full time.
            if let Some(wait) = &mut write.wait {
                wait.relist_at = deadline::after(wait.patience);
            }
        }
        state.wide_lists.note_end();
        for id in ids {
            state.remove_if_answered(id, began);
            self.remove_if_applied(&mut state, id);
        }
        state.takeover = None;
    }

    /// The reflector has applied a list of `target` alone.
    pub(crate) fn listed(&self, began: Mark, target: &Target) {
        let mut state = self.state.lock();
        for id in state.writes_to(target) {
            state.remove_if_answered(id, began);
        }
        if target.name.is_none() {
            state.wide_lists.note_end();
        }
    }

    /// For how long the list for a new term of leadership has been due, if it is.
    pub(crate) fn takeover_overdue(&self) -> Option<Duration> {
        self.state.lock().takeover.map(|since| since.elapsed())
    }

    /// The cache has failed. Its reads return the cause, so it need hold nobody back.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let ids: Vec<Mark> = state.writes.keys().copied().collect();
        for id in ids {
            state.remove_if_answered(id, Mark::LAST);
        }
    }

    /// Completes when the watch has had its chance with some write.
    pub(crate) async fn due(&self) -> Due {
        loop {
            if self.state.lock().writes.is_empty() {
                self.answered.notified().await;
            }
            if let Some(due) = self.due_now() {
                return due;
            }
            tokio::time::sleep(CHECK_PERIOD).await;
        }
    }

    fn due_now(&self) -> Option<Due> {
        let now = Instant::now();
        let state = &mut *self.state.lock();
        // A watch that is working through a backlog will get there, and lists would only slow it.
        let is_moving = state.last_event.is_some_and(|it| now < it + EVENT_WAIT);
        let mut names: BTreeMap<&str, BTreeSet<&Target>> = BTreeMap::new();
        for write in state.writes.values() {
            let Some(wait) = &write.wait else { continue };
            if wait.relist_at <= now {
                return Some(Due::Relist);
            }
            let needs_list = match wait.until {
                Expectation::Version(_) if is_moving => false,
                Expectation::Gone(_) if write.saw_list => true,
                _ => wait.list_at.is_some_and(|at| at <= now),
            };
            if needs_list {
                let of_namespace = names.entry(&write.target.namespace).or_default();
                of_namespace.insert(&write.target);
            }
        }

        let mut targets = BTreeSet::new();
        for (namespace, of_namespace) in names {
            let whole = Target::namespace(namespace);
            let is_narrow = of_namespace.len() <= MAX_NAMES && !of_namespace.contains(&whole);
            let named = of_namespace
                .into_iter()
                .filter(|it| it.name.is_some())
                .cloned();
            if is_narrow {
                targets.extend(named);
            } else if !state.wide_lists.try_begin() {
                targets.extend(named.take(MAX_NAMES));
            } else if namespace == self.collection.namespace {
                return Some(Due::Relist);
            } else {
                targets.insert(whole);
            }
        }
        (!targets.is_empty()).then_some(Due::Lists(targets))
    }

    pub(super) fn collection(&self) -> &Collection {
        &self.collection
    }

    /// Whether a write to an object of this name can matter. `None` is any name.
    pub(super) fn may_select(&self, name: Option<&str>) -> bool {
        let both = name.zip(self.selector.only_name.as_deref());
        both.is_none_or(|(name, only)| name == only)
    }

    pub(super) fn sent(&self, entry: &Arc<Entry>, target: &Target) {
        let mut state = self.state.lock();
        let write = Write {
            progress_before: state.progress,
            held_before: self.held_at(target),
            ..Write::new(entry, target)
        };
        state.insert(entry.id, write);
    }

    pub(super) fn answered(
        &self,
        entry: &Arc<Entry>,
        target: &Target,
        request: &WriteRequest,
        reply: &Reply,
        patience: Duration,
    ) {
        let mut state = self.state.lock();
        let mut write = state.remove(entry.id).unwrap_or_else(|| Write {
            saw_list: true,
            ..Write::new(entry, target)
        });
        // The server has only now told us the name that it generated.
        write.target = target.clone();
        let until = self.expectation(&write, request, reply);
        let Some(until) = until.filter(|_| !state.is_closed) else {
            return;
        };
        let list_in = match until {
            Expectation::List => Some(Duration::ZERO),
            Expectation::Newer { .. } => Some(EVENT_WAIT),
            Expectation::Gone(_) if write.held_before.is_none() => Some(EVENT_WAIT),
            Expectation::Gone(_) | Expectation::Version(_) => {
                self.selector.is_set.then_some(EVENT_WAIT)
            }
        };
        write.wait = Some(Wait {
            until,
            answered: Mark::now(),
            list_at: list_in.map(deadline::after),
            relist_at: deadline::after(patience),
            patience,
        });
        state.insert(entry.id, write);
        self.remove_if_applied(&mut state, entry.id);
        self.answered.notify_one();
    }

    pub(super) fn expect_relist(&self, entry: &Arc<Entry>) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        state.takeover.get_or_insert_with(Instant::now);
        let mut write = Write::new(entry, &Target::namespace(&self.collection.namespace));
        write.wait = Some(Wait {
            until: Expectation::List,
            answered: Mark::now(),
            list_at: None,
            relist_at: Instant::now(),
            patience: Duration::ZERO,
        });
        state.insert(entry.id, write);
        self.answered.notify_one();
    }

    /// `None` if there is nothing to wait for.
    fn expectation(
        &self,
        write: &Write,
        request: &WriteRequest,
        reply: &Reply,
    ) -> Option<Expectation> {
        let held = self.held_at(&write.target);
        match reply {
            Reply::Refused => None,
            Reply::Unknown => Some(Expectation::List),
            Reply::Deleted { uid } => Some(Expectation::Gone(uid.clone())),
            Reply::NotFound => held.map(|_| Expectation::Newer {
                stale: write.held_before,
                sent: None,
            }),
            Reply::Conflict if request.is_create() => Some(Expectation::Newer {
                stale: None,
                sent: None,
            }),
            Reply::Conflict => {
                let sent = request.precondition.as_deref();
                Some(Expectation::Newer {
                    stale: sent.map(Stamp::of).or(write.held_before),
                    sent: sent.and_then(Version::parse),
                })
            }
            Reply::Stored {
                version, labels, ..
            } => {
                let stored = Some(Stamp::of(version));
                // The object is outside the label selector, and was so before this write.
                let is_unselected = request.keeps_labels
                    && held.or(write.held_before).is_none()
                    && labels::matches(&self.selector.labels, labels) == Some(false);
                if is_unselected || held == stored || write.held_before == stored {
                    return None;
                }
                // A change has a version that the watch had not reached when it was sent. If this
                // one is older, and is not what we held, versions may have gone backwards.
                let version = Version::parse(version);
                let ahead = version.filter(|_| version > write.progress_before);
                Some(ahead.map_or(Expectation::List, Expectation::Version))
            }
        }
    }

    fn remove_if_applied(&self, state: &mut State, id: Mark) {
        let Some(write) = state.writes.get(&id) else {
            return;
        };
        let is_applied = match write.wait.as_ref().map(|wait| &wait.until) {
            None | Some(Expectation::List) => false,
            Some(Expectation::Version(version)) => state.progress >= Some(*version),
            Some(Expectation::Gone(uid)) => write.deleted.contains(uid),
            Some(Expectation::Newer { stale, sent }) => match self.held_at(&write.target) {
                None => write.held_before.is_some(),
                held => held != *stale && state.progress >= *sent,
            },
        };
        if is_applied {
            state.remove(id);
        }
    }

    fn held_at(&self, target: &Target) -> Option<Stamp> {
        (self.held)(&target.namespace, target.name.as_deref()?)
    }
}

impl Write {
    fn new(entry: &Arc<Entry>, target: &Target) -> Self {
        Self {
            _entry: entry.clone(),
            target: target.clone(),
            progress_before: None,
            held_before: None,
            deleted: Vec::new(),
            saw_list: false,
            wait: None,
        }
    }

    fn version(&self) -> Option<Version> {
        match self.wait.as_ref()?.until {
            Expectation::Version(version) => Some(version),
            _ => None,
        }
    }
}

impl State {
    fn insert(&mut self, id: Mark, write: Write) {
        self.by_target.insert((write.target.clone(), id));
        self.by_version.extend(write.version().map(|it| (it, id)));
        self.writes.insert(id, write);
    }

    fn remove(&mut self, id: Mark) -> Option<Write> {
        let write = self.writes.remove(&id)?;
        self.by_target.remove(&(write.target.clone(), id));
        if let Some(version) = write.version() {
            self.by_version.remove(&(version, id));
        }
        Some(write)
    }

    fn remove_if_answered(&mut self, id: Mark, before: Mark) {
        let wait = self.writes.get(&id).and_then(|write| write.wait.as_ref());
        if wait.is_some_and(|wait| wait.answered < before) {
            self.remove(id);
        }
    }

    /// The writes to an object, or to anything in a namespace.
    fn writes_to(&self, target: &Target) -> Vec<Mark> {
        let is_within = |other: &Target| match target.name {
            Some(_) => other == target,
            None => other.namespace == target.namespace,
        };
        let from_here = self.by_target.range((target.clone(), Mark::FIRST)..);
        let within = from_here.take_while(|(other, _)| is_within(other));
        within.map(|(_, id)| *id).collect()
    }
}

#[cfg(test)]
mod tests;
