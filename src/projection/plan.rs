//! Decides the next state of an object from the facts that a pass has gathered. This module sends
//! no request.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;

use super::{
    KeyUse, Need,
    annotation::{GRACE_STARTS_OVERHEAD, ProjectionAnnotation, grace_start_size},
    content::{KeyMap, KeyValue},
};
use crate::{Reason, internal::pod_spec::ANY_KEY};

/// How many holders or keys a message names.
const MAX_NAMED: usize = 10;

const RETIRED: &str = "not desired, and not in use";

/// An object's keys, and the projector's annotation on the object.
#[derive(Clone, Default, PartialEq)]
pub(super) struct ProjectedState {
    pub content: KeyMap,
    pub annotation: ProjectionAnnotation,
}

pub(super) struct Facts<'a> {
    pub desired: &'a KeyMap,
    pub fallbacks: &'a KeyMap,
    /// The uses that the cache knows of; `None` while it cannot be read.
    pub uses: Option<&'a [KeyUse]>,
    /// False if the values must stay as they are, because the object has no room or is immutable.
    pub writable: bool,
    pub now: Timestamp,
    pub grace: Duration,
}

/// A line for the report: what happens to which key, and why.
pub(super) struct Note {
    pub reason: Reason,
    pub key: String,
    pub detail: String,
}

#[derive(Default)]
pub(super) struct KeyPlan {
    pub next: ProjectedState,
    pub notes: Vec<Note>,
    /// When the first grace period ends.
    pub due: Option<Duration>,
    /// The keys that may be removed or moved to `binaryData`, if a live read confirms that nothing
    /// would break.
    pub candidates: Vec<String>,
}

/// Plans every change that is safe even if the cached uses are stale. The plan removes no key.
pub(super) fn converge(current: &ProjectedState, facts: &Facts<'_>) -> KeyPlan {
    let mut plan = KeyPlan::starting_from(current);
    let uses = UsesByKey::new(facts.uses.unwrap_or_default());
    if facts.writable {
        for (key, value) in facts.desired {
            plan.set(key, value, &uses);
        }
    }
    plan.update_managed_keys(facts.desired);

    // Without the cache nothing is known to be unused, so no grace period begins or ends.
    if facts.uses.is_some() {
        for key in &current.annotation.keys {
            if current.content.contains_key(key) && !facts.desired.contains_key(key) {
                plan.retire(key, &uses, facts);
            }
        }
        plan.supply_missing_keys(&uses, facts);
    }
    plan
}

/// Plans the removal, or the move to `binaryData`, of each candidate that would break none of the
/// `live_uses`.
pub(super) fn remove(
    current: &ProjectedState,
    candidates: &[String],
    desired: &KeyMap,
    live_uses: &[KeyUse],
) -> KeyPlan {
    let mut plan = KeyPlan::starting_from(current);
    let uses = UsesByKey::new(live_uses);
    for key in candidates {
        // If the key turns out to be in use, its grace period starts again after that use ends.
        plan.next.annotation.unused.remove(key);
        if let Some(holders) = uses.broken_by(key, desired.get(key)) {
            plan.note_held(key, &holders);
        } else if let Some(value) = desired.get(key) {
            plan.next.content.insert(key.clone(), value.clone());
            plan.note(Reason::Updated, key, "moved to binaryData");
        } else {
            plan.next.content.remove(key);
            plan.next.annotation.keys.remove(key);
            plan.note(Reason::Removed, key, RETIRED);
        }
    }
    plan
}

/// Plans to put back each `removed` value that something has begun to use. If the check after the
/// removal failed, `live_uses` is `None`, and every value is put back.
pub(super) fn put_back(
    current: &ProjectedState,
    removed: &KeyMap,
    live_uses: Option<&[KeyUse]>,
) -> KeyPlan {
    let mut plan = KeyPlan::starting_from(current);
    let uses = live_uses.map(UsesByKey::new);
    for (key, value) in removed {
        let present = current.content.get(key);
        // Either the removal did not go through, or someone has set the key since.
        if present.is_some_and(|present| !hides_from_env(value, present)) {
            continue;
        }
        let why = match &uses {
            Some(uses) => match uses.broken_by(key, present) {
                Some(holders) => format!("{holders} began to use it as it was removed"),
                None => continue,
            },
            None => "its use could not be checked after its removal".into(),
        };
        plan.restore(key, value, why);
    }
    plan
}

impl KeyPlan {
    fn starting_from(current: &ProjectedState) -> Self {
        Self {
            next: current.clone(),
            ..Self::default()
        }
    }

    /// Whether the plan has a note with this reason.
    pub(super) fn has(&self, reason: Reason) -> bool {
        self.notes.iter().any(|note| note.reason == reason)
    }

    /// Records the starts of only as many grace periods as fit into `room` bytes. The other keys
    /// are deferred: their grace periods begin once the first keys have been removed.
    pub(super) fn limit_grace_starts(&mut self, current: &ProjectedState, room: usize) {
        let mut starts = Vec::from_iter(std::mem::take(&mut self.next.annotation.unused));
        // Running periods come first, or new periods could displace them for ever.
        starts.sort_by_key(|(key, since)| {
            (current.annotation.unused.get(key) != Some(since), *since)
        });
        let mut size = GRACE_STARTS_OVERHEAD;
        for (key, since) in starts {
            size += grace_start_size(&key);
            if size > room {
                break;
            }
            self.next.annotation.unused.insert(key, since);
        }

        for note in &mut self.notes {
            let is_waiting = matches!(note.reason, Reason::Marked | Reason::Grace);
            if is_waiting && !self.next.annotation.unused.contains_key(&note.key) {
                note.reason = Reason::Deferred;
                note.detail = "there is no room yet to record the start of its grace period".into();
            }
        }
    }

    /// Gives a key its desired value.
    fn set(&mut self, key: &str, value: &KeyValue, uses: &UsesByKey<'_>) {
        let reason = match self.next.content.get(key) {
            None => Reason::Created,
            Some(current) if current == value => return,
            Some(current) if hides_from_env(current, value) => {
                match uses.broken_by(key, Some(value)) {
                    Some(holders) => self.note_held(key, &holders),
                    None => self.candidates.push(key.to_owned()),
                }
                return;
            }
            Some(_) => Reason::Updated,
        };
        self.next.content.insert(key.to_owned(), value.clone());
        self.note(reason, key, "as desired");
    }

    /// Adds the desired keys to the managed keys, and forgets the keys that someone else has
    /// removed.
    fn update_managed_keys(&mut self, desired: &KeyMap) {
        let ProjectedState {
            content,
            annotation,
        } = &mut self.next;
        annotation.keys.extend(desired.keys().cloned());
        annotation.keys.retain(|key| content.contains_key(key));
        annotation
            .unused
            .retain(|key, _| annotation.keys.contains(key) && !desired.contains_key(key));
    }

    /// Handles a key that is no longer desired. If the key is in use, it stays. Otherwise its grace
    /// period begins or continues. When the period has ended, the key is a candidate for removal.
    fn retire(&mut self, key: &str, uses: &UsesByKey<'_>, facts: &Facts<'_>) {
        if let Some(holders) = uses.broken_by(key, None) {
            self.next.annotation.unused.remove(key);
            self.note_held(key, &holders);
            return;
        }
        let since = self.next.annotation.unused.get(key);
        let unused_for = since.and_then(|since| time_since(*since, facts));
        let left = facts.grace.saturating_sub(unused_for.unwrap_or_default());
        if left.is_zero() {
            self.candidates.push(key.to_owned());
            return;
        }
        if unused_for.is_some() {
            self.note(Reason::Grace, key, RETIRED);
        } else {
            self.next
                .annotation
                .unused
                .insert(key.to_owned(), facts.now);
            self.note(Reason::Marked, key, RETIRED);
        }
        self.due = Some(self.due.map_or(left, |due| due.min(left)));
    }

    /// Reports the keys that something requires and the object lacks, and restores those that have
    /// a fallback.
    fn supply_missing_keys(&mut self, uses: &UsesByKey<'_>, facts: &Facts<'_>) {
        for (key, uses) in &uses.0 {
            if *key == ANY_KEY {
                continue;
            }
            let value = self.next.content.get(*key);
            let failing = uses.iter().filter(|key_use| fails_with(key_use, value));
            let Some(holders) = name_a_few(failing.map(|key_use| key_use.holder())) else {
                continue;
            };
            match facts.fallbacks.get(*key) {
                Some(fallback) if facts.writable && value.is_none() => {
                    self.restore(key, fallback, format!("from its fallback, for {holders}"));
                }
                _ => self.note(Reason::Missing, key, format!("required by {holders}")),
            }
        }
    }

    fn restore(&mut self, key: &str, value: &KeyValue, why: String) {
        self.next.content.insert(key.to_owned(), value.clone());
        self.next.annotation.keys.insert(key.to_owned());
        self.note(Reason::Restored, key, why);
    }

    fn note_held(&mut self, key: &str, holders: &str) {
        self.note(Reason::InUse, key, format!("held by {holders}"));
    }

    fn note(&mut self, reason: Reason, key: &str, detail: impl Into<String>) {
        self.notes.push(Note {
            reason,
            key: key.to_owned(),
            detail: detail.into(),
        });
    }
}

/// How long ago a grace period began, or `None` if the recorded start is too far in the future to
/// be believed.
fn time_since(since: Timestamp, facts: &Facts<'_>) -> Option<Duration> {
    let age = facts.now.duration_since(since);
    if !age.is_negative() {
        return Some(age.unsigned_abs());
    }
    // Another replica's clock may be a little ahead. But a start that is more than a whole period
    // ahead could keep its key for ever.
    if age.unsigned_abs() <= facts.grace {
        Some(Duration::ZERO)
    } else {
        None
    }
}

struct UsesByKey<'a>(BTreeMap<&'a str, Vec<&'a KeyUse>>);

impl<'a> UsesByKey<'a> {
    fn new(uses: &'a [KeyUse]) -> Self {
        let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for key_use in uses {
            by_key.entry(key_use.key()).or_default().push(key_use);
        }
        Self(by_key)
    }

    /// Names the pods and workloads that would break if `key` got the value `after`. `None` for
    /// `after` means that the key is removed.
    fn broken_by(&self, key: &str, after: Option<&KeyValue>) -> Option<String> {
        let lists = [self.0.get(key), self.0.get(ANY_KEY)];
        let uses = lists.into_iter().flatten().flatten();
        let broken = uses.filter(|key_use| after.is_none() || fails_with(key_use, after));
        name_a_few(broken.map(|key_use| key_use.holder()))
    }
}

/// Whether a use is sure to fail while its key has `value`. `None` means that the key is missing.
fn fails_with(key_use: &KeyUse, value: Option<&KeyValue>) -> bool {
    match key_use.need() {
        Need::Volume => value.is_none(),
        Need::Env => value.is_none_or(|value| !value.is_visible_to_env()),
        // The path may never have been meant as a key.
        Need::SubPath => false,
    }
}

/// For an environment variable, a move to `binaryData` is a removal.
fn hides_from_env(before: &KeyValue, after: &KeyValue) -> bool {
    before.is_visible_to_env() && !after.is_visible_to_env()
}

/// The first few of `names` in sorted order, and how many more there are. `None` if there are no
/// names.
pub(super) fn name_a_few<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let all: BTreeSet<&str> = names.collect();
    let first: Vec<&str> = all.iter().copied().take(MAX_NAMED).collect();
    let first = first.join(", ");
    match all.len() {
        0 => None,
        1..=MAX_NAMED => Some(first),
        count => Some(format!("{first} and {} more", count - MAX_NAMED)),
    }
}

#[cfg(test)]
mod tests;
