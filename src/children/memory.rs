//! What is remembered about one kind of child from one pass to the next. This state only saves requests and stops write
//! loops, so it is safe to lose at a restart.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::existing::{Existing, Findings};
use crate::{
    internal::{key::Key, recent::Recent},
    write::recreate::{Immutable, RETRY_RECREATE_AFTER, Restored},
};

const MINUTES: Duration = Duration::from_secs(60);
/// The *brake* limits how often the same write is repeated. Its budget of writes applies to a window of this length.
const BRAKE_WINDOW: Duration = Duration::from_secs(60);

/// A parent's UID, and the namespace and the `generateName` of its replicas.
pub(super) type ReplicaGroup = (String, Key);

pub(super) struct KindMemory {
    /// The children that did not look as desired even in the answer to our own apply, by UID, each with a digest
    /// of how they differed. Applying again would change nothing, or loop with a webhook.
    pub settled: Mutex<HashMap<String, u64>>,
    /// What we have worked out about the answers to our writes, by UID. The cache soon gets the same versions.
    pub written: Recent<String, Findings>,
    /// The children whose update the server has rejected over an immutable field, by UID. A rejection can depend on
    /// more than the child, so each entry expires.
    pub immutable: Recent<String, RejectedUpdate>,
    /// The desired names that another object occupies, each with the time when that was first seen.
    pub taken: Recent<Key, Instant>,
    /// The old versions of the children that are being recreated. The new child takes the values of its yielded fields
    /// from here.
    pub replaced: Recent<Key, Arc<Existing>>,
    /// The children that were put back because the server rejected their replacement.
    pub restored: Recent<Key, Restored<u64>>,
    /// The groups of replicas for which a search has found no replica that lacks our label.
    pub searched: Recent<ReplicaGroup, ()>,
    /// The names of replicas that may still exist although they are not in the cache. An entry, even with no name,
    /// makes the next pass count live.
    pub unlabelled: Recent<ReplicaGroup, Arc<BTreeSet<String>>>,
    /// The UIDs that we have deleted.
    pub deleted: Recent<String, ()>,
    /// The parents for which a child has lately been deleted to make room for its successor.
    pub made_room: Recent<String, ()>,
    /// The lists of kinds that the children have recorded.
    pub recorded_kinds: Mutex<BTreeSet<String>>,
    /// Whether the kind has a status subresource.
    pub has_status: Recent<(), bool>,
    brakes: Recent<u64, Instant>,
}

/// An update of a child that the server rejected because a field is immutable.
#[derive(Clone)]
pub(super) struct RejectedUpdate {
    /// A digest of the desired object.
    pub desired: u64,
    pub version: String,
    /// A digest of the child without its status.
    pub live: u64,
    pub immutable: Immutable,
}

impl KindMemory {
    pub(super) fn new() -> Self {
        Self {
            settled: Mutex::default(),
            written: Recent::new(MINUTES),
            immutable: Recent::new(5 * MINUTES),
            taken: Recent::new(3 * MINUTES),
            replaced: Recent::new(60 * MINUTES),
            restored: Recent::new(RETRY_RECREATE_AFTER),
            searched: Recent::new(24 * 60 * MINUTES),
            unlabelled: Recent::new(60 * MINUTES),
            deleted: Recent::new(MINUTES),
            made_room: Recent::new(Duration::from_secs(10)),
            recorded_kinds: Mutex::default(),
            has_status: Recent::new(10 * MINUTES),
            brakes: Recent::new(2 * BRAKE_WINDOW),
        }
    }

    /// Notes a replica that the cache does not have.
    pub(super) fn note_unlabelled(&self, template: ReplicaGroup, name: &str) {
        self.unlabelled.update(template, |names| {
            let mut names = names.unwrap_or_default();
            Arc::make_mut(&mut names).insert(name.into());
            names
        });
    }

    /// Notes that a replica is in the cache again.
    pub(super) fn forget_unlabelled(&self, template: ReplicaGroup, name: &str) {
        let Some(mut names) = self.unlabelled.remove(&template) else {
            return;
        };
        Arc::make_mut(&mut names).remove(name);
        if !names.is_empty() {
            self.unlabelled.set(template, names);
        }
    }

    /// How long the write with this digest must wait, or `None` if the write has not used up its budget.
    pub(super) fn brake(&self, write: u64) -> Option<Duration> {
        let pause = self
            .brakes
            .get(&write)?
            .checked_duration_since(Instant::now() + BRAKE_WINDOW)?;
        Some(pause)
    }

    /// Counts one repetition of a write that may be sent `budget` times a minute.
    pub(super) fn charge(&self, write: u64, budget: usize) {
        let cost = BRAKE_WINDOW.div_f64(budget as f64);
        self.brakes.update(write, |paid_until| {
            paid_until.unwrap_or_else(Instant::now).max(Instant::now()) + cost
        });
    }
}
