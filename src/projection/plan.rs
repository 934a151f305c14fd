//! The projector's judgement: facts in, the next state of the object out.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{
    KeyUse, Need,
    content::{Content, Item},
    marks::Marks,
    usage::ANY_KEY,
};
use crate::Reason;

/// How many holders a report names.
const NAMED_HOLDERS: usize = 10;

/// An object's keys and marks.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Keys {
    pub content: Content,
    pub marks: Marks,
}

pub(super) struct Facts<'a> {
    pub desired: &'a Content,
    pub fallbacks: &'a Content,
    /// From the cache; `None` while it cannot be read.
    pub uses: Option<&'a [KeyUse]>,
    /// False if the values must stay as they are, for want of room or because they are immutable.
    pub writable: bool,
    pub now: Timestamp,
    pub grace: Duration,
}

/// A line for the report: what happens to which key, and why.
pub(super) type Note = (Reason, String, String);

#[derive(Default)]
pub(super) struct Plan {
    pub next: Keys,
    pub notes: Vec<Note>,
    /// When the first grace period ends.
    pub due: Option<Duration>,
    /// The keys that may be taken away, if a live read agrees.
    pub candidates: Vec<String>,
}

impl Plan {
    fn note(&mut self, reason: Reason, key: &str, detail: impl Into<String>) {
        self.notes.push((reason, key.to_owned(), detail.into()));
    }
}

/// Everything that is safe on the word of a cache. It takes nothing away.
pub(super) fn converge(now: &Keys, facts: &Facts<'_>) -> Plan {
    let mut plan = Plan {
        next: now.clone(),
        ..Plan::default()
    };
    for (key, item) in facts.desired {
        match now.content.get(key) {
            Some(current) if current == item => {}
            _ if !facts.writable => {}
            Some(current) if hides_from_env(current, item) => {
                match holders(breaks(facts.uses.unwrap_or_default(), key, Some(item))) {
                    Some(holders) => plan.note(Reason::InUse, key, format!("held by {holders}")),
                    None => plan.candidates.push(key.clone()),
                }
            }
            current => {
                plan.note(
                    if current.is_some() {
                        Reason::Updated
                    } else {
                        Reason::Created
                    },
                    key,
                    "as desired",
                );
                plan.next.content.insert(key.clone(), item.clone());
            }
        }
    }
    let Keys { content, marks } = &mut plan.next;
    marks.keys.extend(facts.desired.keys().cloned());
    marks.keys.retain(|key| content.contains_key(key));
    marks
        .unused
        .retain(|key, _| marks.keys.contains(key) && !facts.desired.contains_key(key));

    if let Some(uses) = facts.uses {
        let retired: Vec<String> = marks
            .keys
            .iter()
            .filter(|key| !facts.desired.contains_key(*key))
            .cloned()
            .collect();
        retired
            .iter()
            .for_each(|key| retire(&mut plan, key, uses, facts));
        supply(&mut plan, uses, facts);
    }
    plan
}

/// A key that is no longer desired is held, marked, waiting, or a candidate.
fn retire(plan: &mut Plan, key: &str, uses: &[KeyUse], facts: &Facts<'_>) {
    if let Some(holders) = holders(uses.iter().filter(|it| it.holds(key))) {
        plan.next.marks.unused.remove(key);
        return plan.note(Reason::InUse, key, format!("held by {holders}"));
    }
    // Another replica's clock may be ahead. A mark further ahead than a whole period is set anew.
    let age = plan
        .next
        .marks
        .unused
        .get(key)
        .map(|since| facts.now.duration_since(*since));
    let age = age.filter(|age| age.is_positive() || age.unsigned_abs() <= facts.grace);
    let left = facts
        .grace
        .saturating_sub(age.and_then(|age| age.try_into().ok()).unwrap_or_default());
    if left.is_zero() {
        return plan.candidates.push(key.to_owned());
    }
    if age.is_none() {
        plan.next.marks.unused.insert(key.to_owned(), facts.now);
    }
    plan.note(
        if age.is_none() {
            Reason::Marked
        } else {
            Reason::Grace
        },
        key,
        "not desired, and not in use",
    );
    plan.due = Some(plan.due.map_or(left, |due| due.min(left)));
}

/// Reports the keys that something requires and the object lacks, and restores those that it can.
fn supply(plan: &mut Plan, uses: &[KeyUse], facts: &Facts<'_>) {
    let lacking: Vec<&KeyUse> = uses
        .iter()
        .filter(|it| it.key() != ANY_KEY && is_broken(it, plan.next.content.get(it.key())))
        .collect();
    for key in lacking.iter().map(|it| it.key()).collect::<BTreeSet<_>>() {
        let holders =
            holders(lacking.iter().copied().filter(|it| it.key() == key)).unwrap_or_default();
        match facts
            .fallbacks
            .get(key)
            .filter(|_| facts.writable && !plan.next.content.contains_key(key))
        {
            Some(item) => {
                plan.next.content.insert(key.to_owned(), item.clone());
                plan.next.marks.keys.insert(key.to_owned());
                plan.note(
                    Reason::Restored,
                    key,
                    format!("from its fallback, for {holders}"),
                );
            }
            None => plan.note(Reason::Missing, key, format!("required by {holders}")),
        }
    }
}

/// Takes away the candidates that a live read shows to be free.
pub(super) fn remove(
    now: &Keys,
    candidates: &[String],
    desired: &Content,
    live: &[KeyUse],
) -> Plan {
    let mut plan = Plan {
        next: now.clone(),
        ..Plan::default()
    };
    for key in candidates {
        plan.next.marks.unused.remove(key);
        match (
            holders(breaks(live, key, desired.get(key))),
            desired.get(key),
        ) {
            (Some(holders), _) => plan.note(Reason::InUse, key, format!("held by {holders}")),
            (None, Some(item)) => {
                plan.next.content.insert(key.clone(), item.clone());
                plan.note(Reason::Updated, key, "moved to binaryData");
            }
            (None, None) => {
                plan.next.content.remove(key);
                plan.next.marks.keys.remove(key);
                plan.note(Reason::Removed, key, "not desired, and not in use");
            }
        }
    }
    plan
}

/// Puts back what was `taken`, where someone has begun to use it; or all of it, if the last look
/// failed and `live` is `None`.
pub(super) fn put_back(now: &Keys, taken: &Content, live: Option<&[KeyUse]>) -> Plan {
    let mut plan = Plan {
        next: now.clone(),
        ..Plan::default()
    };
    for (key, item) in taken {
        let current = now.content.get(key);
        let why = match live {
            _ if current.is_some_and(|current| !hides_from_env(item, current)) => None,
            Some(live) => holders(breaks(live, key, current))
                .map(|holders| format!("{holders} began to use it as it was removed")),
            None => Some("its use could not be checked after its removal".into()),
        };
        if let Some(why) = why {
            plan.next.content.insert(key.clone(), item.clone());
            plan.next.marks.keys.insert(key.clone());
            plan.note(Reason::Restored, key, why);
        }
    }
    plan
}

/// The uses that break if `key` becomes `after`.
fn breaks<'a>(
    uses: &'a [KeyUse],
    key: &'a str,
    after: Option<&'a Item>,
) -> impl Iterator<Item = &'a KeyUse> {
    uses.iter()
        .filter(move |it| it.holds(key) && (after.is_none() || is_broken(it, after)))
}

fn is_broken(key_use: &KeyUse, item: Option<&Item>) -> bool {
    match key_use.need() {
        Need::Volume => item.is_none(),
        Need::Env => item.is_none_or(|item| item.binary),
        Need::SubPath => false,
    }
}

/// For an environment variable, a move to `binaryData` is a removal.
fn hides_from_env(before: &Item, after: &Item) -> bool {
    after.binary && !before.binary
}

fn holders<'a>(uses: impl Iterator<Item = &'a KeyUse>) -> Option<String> {
    let all: BTreeSet<&str> = uses.map(KeyUse::holder).collect();
    let named = all
        .iter()
        .copied()
        .take(NAMED_HOLDERS)
        .collect::<Vec<_>>()
        .join(", ");
    match all.len() {
        0 => None,
        1..=NAMED_HOLDERS => Some(named),
        count => Some(format!("{named} and {} more", count - NAMED_HOLDERS)),
    }
}

#[cfg(test)]
mod tests;
