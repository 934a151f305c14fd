//! The writes that one reflector has yet to apply.
//!
//! A write and its reply come in from the registry (`registry.rs`). Watch events and lists come in from the
//! reflector (`informer/reflector.rs`). A write is pending until the cache is known to show its result:
//!
//! 1. `sent`: the write is recorded, with the version that the cache has of the object and the version that the
//!    watch has reached.
//! 2. `answered`: the reply (`reply.rs`) becomes an `Expectation`, as in the table below. A write that was
//!    rejected, or that cannot change this cache, is removed at once.
//! 3. `applied`: each watch event removes the writes whose expectation it meets. Most writes end here.
//! 4. `due`: some writes cause no event, for example under a selector. After `EVENT_WAIT`, the reflector is asked
//!    to list just those objects. For more than `MAX_NAMES` objects it lists their namespace, at a limited rate
//!    (`pace.rs`). If a write is still pending when its patience runs out (10 s by default), the reflector is asked
//!    to list everything.
//! 5. `listed` and `relisted`: a list that began after the reply contains the write's result, so the write is
//!    removed.
//! 6. `close`: if the cache has failed, the answered writes are removed, because reads now return an error.
//!
//! Removing a write drops this reflector's reference to its `LoggedWrite` (`log.rs`). The last such drop wakes the
//! reconciles that wait for the write.
//!
//! | Reply | The write is pending until |
//! |---|---|
//! | Stored | The watch reaches the stored resource version |
//! | Deleted | The watch reports that UID as deleted |
//! | Conflict, or a delete that found nothing | The cache has moved past the version that the writer acted on |
//! | Unknown, such as a timeout or a 5xx | The object has been listed |
//!
//! A new term of leadership enters as a write that only a full list removes (`expect_relist`).

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    log::{LoggedWrite, Moment},
    pace::Pace,
    reply::Reply,
    request::{ResourceCollection, WriteRequest, WriteTarget},
    version::{Stamp, Version},
};
use crate::internal::{deadline, json::cursor::Meta, labels};

/// How long to wait for an event that may never come, before the object is listed.
const EVENT_WAIT: Duration = Duration::from_millis(500);

/// How often the pending writes are checked, while there are any.
const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// If more objects than this need a list in one namespace, the namespace is listed instead.
const MAX_NAMES: usize = 8;

/// The version that a cache holds of the object with this namespace and name.
type CachedVersionFn = Box<dyn Fn(&str, &str) -> Option<Stamp> + Send + Sync>;

/// The writes that one reflector has yet to apply. Dropping this value releases them all.
pub(crate) struct PendingWrites {
    collection: ResourceCollection,
    selector: Selector,
    held: CachedVersionFn,
    /// Where both are locked, this is locked before the cache's table.
    state: Mutex<PendingState>,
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

/// What a reflector must list, because its watch has not delivered some writes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum NeededList {
    Relist,
    Lists(BTreeSet<WriteTarget>),
}

#[derive(Default)]
struct PendingState {
    /// The version up to which the reflector has applied its watch.
    progress: Option<Version>,
    /// When an event last came while a write was pending.
    last_event: Option<Instant>,
    /// Whether the cache has failed. Reads then fail until a new list, which will contain every write.
    is_closed: bool,
    /// When this replica became the leader, until the reflector has listed again to get the last leader's writes.
    takeover: Option<Instant>,
    wide_lists: Pace,
    writes: BTreeMap<Moment, PendingWrite>,
    by_target: BTreeSet<(WriteTarget, Moment)>,
    by_version: BTreeSet<(Version, Moment)>,
}

struct PendingWrite {
    _entry: Arc<LoggedWrite>,
    target: WriteTarget,
    /// The reflector's progress when the write was sent.
    progress_before: Option<Version>,
    /// What the cache held when the write was sent.
    held_before: Option<Stamp>,
    /// The UIDs under this name that the watch has reported deleted since the write was sent.
    deleted: Vec<String>,
    /// Whether a full list has ended since the write was sent. If the write is a delete, that list may have
    /// removed the object, and the delete event that the write waits for will then never come.
    saw_list: bool,
    /// `None` until the reply.
    wait: Option<Wait>,
}

struct Wait {
    until: Expectation,
    /// When the reply came. Any list of the target that begins after this moment contains the write's result.
    answered: Moment,
    /// When to list the target. `None` if an event is sure to come.
    list_at: Option<Instant>,
    relist_at: Instant,
    /// How long a watch has to deliver the write, before everything is listed again.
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
    /// No watch event can prove the outcome, so only a list will do.
    List,
}

impl PendingWrites {
    pub(crate) fn new(
        collection: ResourceCollection,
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
        let target = WriteTarget::object(&meta.namespace, &meta.name);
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

    /// The reflector is about to list. Pass the result to [`relisted`](Self::relisted) or [`listed`](Self::listed).
    pub(crate) fn begin_list(&self) -> Moment {
        let mut state = self.state.lock();
        state.is_closed = false;
        Moment::now()
    }

    /// The reflector has applied a list of all that it watches.
    pub(crate) fn relisted(&self, began: Moment, version: &str) {
        let mut state = self.state.lock();
        state.progress = Version::parse(version);
        let ids: Vec<Moment> = state.writes.keys().copied().collect();
        for write in state.writes.values_mut() {
            write.saw_list = true;
            // No watch was open during the list, however long the list took. So the next watch gets the full time.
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
    pub(crate) fn listed(&self, began: Moment, target: &WriteTarget) {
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

    /// The cache has failed. Its reads return the cause, so no reconcile needs to wait for it.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let ids: Vec<Moment> = state.writes.keys().copied().collect();
        for id in ids {
            state.remove_if_answered(id, Moment::LAST);
        }
    }

    /// Completes when some write needs a list, because the watch has not delivered it in time.
    pub(crate) async fn due(&self) -> NeededList {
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

    fn due_now(&self) -> Option<NeededList> {
        let now = Instant::now();
        let state = &mut *self.state.lock();
        // A watch that is working through a backlog will reach the version, and lists would only slow it down.
        let is_moving = state.last_event.is_some_and(|it| now < it + EVENT_WAIT);
        let mut names: BTreeMap<&str, BTreeSet<&WriteTarget>> = BTreeMap::new();
        for write in state.writes.values() {
            let Some(wait) = &write.wait else { continue };
            if wait.relist_at <= now {
                return Some(NeededList::Relist);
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
            let whole = WriteTarget::namespace(namespace);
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
                return Some(NeededList::Relist);
            } else {
                targets.insert(whole);
            }
        }
        (!targets.is_empty()).then_some(NeededList::Lists(targets))
    }

    pub(super) fn collection(&self) -> &ResourceCollection {
        &self.collection
    }

    /// Whether a write to an object of this name can matter. `None` is any name.
    pub(super) fn may_select(&self, name: Option<&str>) -> bool {
        let both = name.zip(self.selector.only_name.as_deref());
        both.is_none_or(|(name, only)| name == only)
    }

    pub(super) fn sent(&self, entry: &Arc<LoggedWrite>, target: &WriteTarget) {
        let mut state = self.state.lock();
        let write = PendingWrite {
            progress_before: state.progress,
            held_before: self.held_at(target),
            ..PendingWrite::new(entry, target)
        };
        state.insert(entry.id, write);
    }

    pub(super) fn answered(
        &self,
        entry: &Arc<LoggedWrite>,
        target: &WriteTarget,
        request: &WriteRequest,
        reply: &Reply,
        patience: Duration,
    ) {
        let mut state = self.state.lock();
        let mut write = state.remove(entry.id).unwrap_or_else(|| PendingWrite {
            saw_list: true,
            ..PendingWrite::new(entry, target)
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
            answered: Moment::now(),
            list_at: list_in.map(deadline::after),
            relist_at: deadline::after(patience),
            patience,
        });
        state.insert(entry.id, write);
        self.remove_if_applied(&mut state, entry.id);
        self.answered.notify_one();
    }

    pub(super) fn expect_relist(&self, entry: &Arc<LoggedWrite>) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        state.takeover.get_or_insert_with(Instant::now);
        let mut write =
            PendingWrite::new(entry, &WriteTarget::namespace(&self.collection.namespace));
        write.wait = Some(Wait {
            until: Expectation::List,
            answered: Moment::now(),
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
        write: &PendingWrite,
        request: &WriteRequest,
        reply: &Reply,
    ) -> Option<Expectation> {
        let held = self.held_at(&write.target);
        match reply {
            Reply::Rejected => None,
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
                // A write that changed the object has a version which the watch had not reached when the write was
                // sent. If this version is older, and is not the cached one, versions may have gone backwards (an
                // etcd restore).
                let version = Version::parse(version);
                let ahead = version.filter(|_| version > write.progress_before);
                Some(ahead.map_or(Expectation::List, Expectation::Version))
            }
        }
    }

    fn remove_if_applied(&self, state: &mut PendingState, id: Moment) {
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

    fn held_at(&self, target: &WriteTarget) -> Option<Stamp> {
        (self.held)(&target.namespace, target.name.as_deref()?)
    }
}

impl PendingWrite {
    fn new(entry: &Arc<LoggedWrite>, target: &WriteTarget) -> Self {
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

impl PendingState {
    fn insert(&mut self, id: Moment, write: PendingWrite) {
        self.by_target.insert((write.target.clone(), id));
        self.by_version.extend(write.version().map(|it| (it, id)));
        self.writes.insert(id, write);
    }

    fn remove(&mut self, id: Moment) -> Option<PendingWrite> {
        let write = self.writes.remove(&id)?;
        self.by_target.remove(&(write.target.clone(), id));
        if let Some(version) = write.version() {
            self.by_version.remove(&(version, id));
        }
        Some(write)
    }

    fn remove_if_answered(&mut self, id: Moment, before: Moment) {
        let wait = self.writes.get(&id).and_then(|write| write.wait.as_ref());
        if wait.is_some_and(|wait| wait.answered < before) {
            self.remove(id);
        }
    }

    /// The writes to an object, or to anything in a namespace.
    fn writes_to(&self, target: &WriteTarget) -> Vec<Moment> {
        let is_within = |other: &WriteTarget| match target.name {
            Some(_) => other == target,
            None => other.namespace == target.namespace,
        };
        let from_here = self.by_target.range((target.clone(), Moment::FIRST)..);
        let within = from_here.take_while(|(other, _)| is_within(other));
        within.map(|(_, id)| *id).collect()
    }
}

#[cfg(test)]
mod tests;
