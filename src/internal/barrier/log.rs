//! The writes that some cache has yet to apply, for those who wait on them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    Error, ErrorKind, Result,
    internal::{deadline, telemetry},
};

/// A point in the order of this process's writes, replies and lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mark(u64);

impl Mark {
    pub(super) const FIRST: Self = Self(0);
    pub(super) const LAST: Self = Self(u64::MAX);

    /// A mark that is later than every one before it.
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, SeqCst))
    }
}

/// A set of writes that have not been applied yet.
#[derive(Default)]
pub(crate) struct WriteLog(Mutex<State>);

#[derive(Default)]
struct State {
    writes: BTreeMap<Mark, Arc<Description>>,
    /// Dropping a sender wakes whoever waits for the writes before its mark.
    waiters: BTreeMap<Mark, oneshot::Sender<()>>,
}

struct Description {
    what: String,
    /// How long a waiter waits for this write.
    limit: Duration,
}

impl WriteLog {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().writes.is_empty()
    }

    pub(crate) fn has_any_before(&self, mark: Mark) -> bool {
        self.0.lock().writes.range(..mark).next().is_some()
    }

    /// Waits until the writes that began before `mark` have been applied. No two calls may wait
    /// for one mark at once.
    pub(crate) async fn applied_before(&self, mark: Mark) -> Result<()> {
        let (limit, done) = {
            let mut state = self.0.lock();
            let Some((_, oldest)) = state.writes.range(..mark).next() else {
                return Ok(());
            };
            let limit = oldest.limit;
            let (sender, done) = oneshot::channel();
            state.waiters.insert(mark, sender);
            (limit, done)
        };
        deadline::before(deadline::after(limit), done).await;

        let mut state = self.0.lock();
        state.waiters.remove(&mark);
        let Some((_, oldest)) = state.writes.range(..mark).next() else {
            return Ok(());
        };
        telemetry::barrier_timeout();
        let what = &oldest.what;
        let message = format!("a cache is still behind {what} after {limit:?}");
        Err(Error::new(ErrorKind::Timeout, message))
    }

    fn remove(&self, write: Mark) {
        let mut state = self.0.lock();
        state.writes.remove(&write);
        let oldest = state.writes.keys().next().copied().unwrap_or(Mark::LAST);
        while let Some(waiter) = state.waiters.first_entry()
            && *waiter.key() <= oldest
        {
            waiter.remove();
        }
    }
}

/// Keeps a write in its logs. Each reflector that has yet to apply the write shares it.
pub(super) struct Entry {
    pub id: Mark,
    logs: [Arc<WriteLog>; 2],
}

impl Entry {
    pub(super) fn new(logs: [Arc<WriteLog>; 2], what: String, limit: Duration) -> Self {
        let id = Mark::now();
        let description = Arc::new(Description { what, limit });
        for log in &logs {
            log.0.lock().writes.insert(id, description.clone());
        }
        Self { id, logs }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        for log in &self.logs {
            log.remove(self.id);
        }
    }
}
