//! What a status writer has lately written or read, and a cache may not show yet.

use std::{cmp::Ordering, collections::HashMap, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use super::StatusUpdate;
use crate::{Error, Result, internal::barrier::Version};

/// How long a status is remembered. No working cache lags this long: ours fail after two minutes
/// without contact, and kube's replace a silent watch after five.
const RETENTION: Duration = Duration::from_secs(15 * 60);

/// How long an error about the CRD is returned from memory, before another write checks whether the CRD has been
/// corrected.
const FAULT_PAUSE: Duration = Duration::from_secs(60);

/// A conflict is shown in a condition once it has ended this many passes in a row, and has lasted this long.
const LASTING_CONFLICTS: u32 = 3;
const LASTING_CONFLICT_TIME: Duration = Duration::from_secs(10);

/// A status, and the version of the object that has it.
#[derive(Clone)]
pub(super) struct StatusSnapshot {
    pub resource_version: String,
    /// The newest generation that the status may be about.
    pub generation: Option<i64>,
    pub status: Value,
}

impl StatusSnapshot {
    pub(super) fn of(mut object: Value) -> Self {
        let meta = &object["metadata"];
        Self {
            resource_version: meta["resourceVersion"].as_str().unwrap_or_default().into(),
            generation: meta["generation"].as_i64(),
            status: object
                .get_mut("status")
                .map(Value::take)
                .unwrap_or_default(),
        }
    }
}

/// Our last write to an object.
pub(super) struct LastWrite {
    pub update: StatusUpdate,
    /// An error, if the server pruned a part of it.
    pub result: Result<()>,
    /// How many writes in a row have only reworded an error.
    pub rewordings: usize,
    pub at: Instant,
}

impl LastWrite {
    /// The result of this write, if `update` is the same update and need not be sent again.
    pub(super) fn result_of(&self, update: &StatusUpdate) -> Option<Result<()>> {
        let is_due = self.result.is_err() && self.at.elapsed() >= FAULT_PAUSE;
        (self.update == *update && !is_due).then(|| self.result.clone())
    }
}

/// Which stored status to compare the wanted status with.
pub(super) enum Basis {
    /// The caller's copy is the newest that we know of.
    Copy,
    /// The remembered status is at least as new as the caller's copy. Our last write comes with it, if that write
    /// produced the status.
    Remembered(Arc<StatusSnapshot>, Option<Arc<LastWrite>>),
    /// Only a live read can tell.
    Unknown,
}

struct RememberedStatus {
    /// `None` while a write is under way, or after one whose outcome is unknown.
    snapshot: Option<Arc<StatusSnapshot>>,
    last_write: Option<Arc<LastWrite>>,
    touched: Instant,
}

struct Conflicts {
    count: u32,
    first: Instant,
    last: Instant,
}

/// What one status writer remembers about each object, by UID.
pub(super) struct StatusMemory {
    entries: HashMap<String, RememberedStatus>,
    /// The conflicts in a row, by UID and type of condition.
    conflicts: HashMap<(String, String), Conflicts>,
    swept: Instant,
    no_subresource: Option<(Error, Instant)>,
}

impl StatusMemory {
    pub(super) fn new() -> Self {
        Self {
            entries: HashMap::new(),
            conflicts: HashMap::new(),
            swept: Instant::now(),
            no_subresource: None,
        }
    }

    /// A conflict usually means only that a cache was a moment behind, and says nothing about the
    /// object. So its condition is taken out of `update`, unless the conflict keeps coming back.
    pub(super) fn leave_out_brief_conflicts(&mut self, uid: &str, update: &mut StatusUpdate) {
        self.sweep();
        update.conditions.retain(|condition| {
            let key = || (uid.to_owned(), condition.type_.clone());
            if !condition.is_conflict {
                if !self.conflicts.is_empty() {
                    self.conflicts.remove(&key());
                }
                return true;
            }
            let now = Instant::now();
            let conflicts = self.conflicts.entry(key()).or_insert(Conflicts {
                count: 0,
                first: now,
                last: now,
            });
            conflicts.count = conflicts.count.saturating_add(1);
            conflicts.last = now;
            conflicts.count >= LASTING_CONFLICTS && now - conflicts.first >= LASTING_CONFLICT_TIME
        });
    }

    /// Chooses the status to compare with. `version` is the resource version of the caller's copy.
    pub(super) fn basis(&mut self, uid: &str, version: &str) -> Basis {
        self.sweep();
        let Some(entry) = self.entries.get(uid) else {
            return Basis::Copy;
        };
        let Some(snapshot) = &entry.snapshot else {
            return Basis::Unknown;
        };
        match compare(version, &snapshot.resource_version) {
            Some(Ordering::Greater) => Basis::Copy,
            Some(_) => Basis::Remembered(snapshot.clone(), entry.last_write.clone()),
            None => Basis::Unknown,
        }
    }

    pub(super) fn last_write(&self, uid: &str) -> Option<Arc<LastWrite>> {
        self.entries.get(uid)?.last_write.clone()
    }

    /// Marks the stored status as unknown. Call this before a write, because the write may be cancelled or its answer
    /// lost.
    pub(super) fn mark_unknown(&mut self, uid: &str) {
        self.insert(uid, None, None);
    }

    pub(super) fn remember(
        &mut self,
        uid: &str,
        snapshot: Arc<StatusSnapshot>,
        write: Option<LastWrite>,
    ) {
        // Concurrent calls for one object may end in any order.
        let known = self.entries.get(uid).and_then(|it| it.snapshot.as_ref());
        let order = known.and_then(|it| compare(&it.resource_version, &snapshot.resource_version));
        if order != Some(Ordering::Greater) {
            self.insert(uid, Some(snapshot), write.map(Arc::new));
        }
    }

    pub(super) fn forget(&mut self, uid: &str) {
        self.entries.remove(uid);
    }

    /// The error, if the kind was lately found to have no status subresource.
    pub(super) fn check_subresource(&self) -> Result<()> {
        match &self.no_subresource {
            Some((error, at)) if at.elapsed() < FAULT_PAUSE => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub(super) fn note_no_subresource(&mut self, error: Error) {
        self.no_subresource = Some((error, Instant::now()));
    }

    fn insert(
        &mut self,
        uid: &str,
        snapshot: Option<Arc<StatusSnapshot>>,
        write: Option<Arc<LastWrite>>,
    ) {
        let entry = RememberedStatus {
            snapshot,
            last_write: write,
            touched: Instant::now(),
        };
        self.entries.insert(uid.to_owned(), entry);
    }

    /// Nobody tells a status writer that an object has gone, so entries go by age.
    fn sweep(&mut self) {
        if self.swept.elapsed() >= RETENTION / 10 {
            self.swept = Instant::now();
            self.entries
                .retain(|_, it| it.touched.elapsed() < RETENTION);
            self.entries.shrink_to_fit();
            self.conflicts.retain(|_, it| it.last.elapsed() < RETENTION);
        }
    }
}

/// The order of two resource versions. The versions of an extension API server may have no order.
fn compare(a: &str, b: &str) -> Option<Ordering> {
    if a == b {
        return Some(Ordering::Equal);
    }
    Some(Version::parse(a)?.cmp(&Version::parse(b)?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn at_version(version: &str) -> Arc<StatusSnapshot> {
        StatusSnapshot::of(json!({"metadata": {"resourceVersion": version}})).into()
    }

    #[tokio::test]
    async fn only_a_newer_copy_is_believed() {
        let mut memory = StatusMemory::new();
        memory.remember("uid", at_version("10"), None);
        memory.remember("uid", at_version("8"), None);
        assert!(matches!(memory.basis("uid", "9"), Basis::Remembered(..)));
        assert!(matches!(memory.basis("uid", "11"), Basis::Copy));
        assert!(matches!(memory.basis("uid", "opaque"), Basis::Unknown));
    }

    #[tokio::test]
    async fn a_version_with_no_order_is_still_recognized() {
        let mut memory = StatusMemory::new();
        memory.remember("uid", at_version("opaque"), None);
        let basis = memory.basis("uid", "opaque");
        assert!(matches!(basis, Basis::Remembered(..)));
    }

    #[tokio::test(start_paused = true)]
    async fn objects_that_come_and_go_do_not_pile_up() {
        let mut memory = StatusMemory::new();
        for minute in 0..1000 {
            let uid = minute.to_string();
            memory.basis(&uid, "1");
            memory.remember(&uid, at_version("2"), None);
            tokio::time::advance(Duration::from_secs(60)).await;
        }
        assert!((15..=17).contains(&memory.entries.len()));
    }
}
