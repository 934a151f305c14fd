//! The writes that some cache has yet to apply, and the tasks that wait for those writes.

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

/// A point in the order of this process's writes, replies and lists. It is a counter, and not a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    pub(super) const FIRST: Self = Self(0);
    pub(super) const LAST: Self = Self(u64::MAX);

    /// A moment that is later than every moment before it.
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, SeqCst))
    }
}

/// A set of writes that have not been applied yet.
#[derive(Default)]
pub(crate) struct WriteLog(Mutex<LogState>);

#[derive(Default)]
struct LogState {
    writes: BTreeMap<Moment, Arc<Description>>,
    /// Dropping a sender wakes the task that waits for the writes before that moment.
    waiters: BTreeMap<Moment, oneshot::Sender<()>>,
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

    pub(crate) fn has_any_before(&self, moment: Moment) -> bool {
        self.0.lock().writes.range(..moment).next().is_some()
    }

    /// Waits until the writes that began before `moment` have been applied. No two calls may wait for the same
    /// moment at once.
    pub(crate) async fn applied_before(&self, moment: Moment) -> Result<()> {
        let (limit, done) = {
            let mut state = self.0.lock();
            let Some((_, oldest)) = state.writes.range(..moment).next() else {
                return Ok(());
            };
            let limit = oldest.limit;
            let (sender, done) = oneshot::channel();
            state.waiters.insert(moment, sender);
            (limit, done)
        };
        deadline::before(deadline::after(limit), done).await;

        let mut state = self.0.lock();
        state.waiters.remove(&moment);
        let Some((_, oldest)) = state.writes.range(..moment).next() else {
            return Ok(());
        };
        telemetry::barrier_timeout();
        let what = &oldest.what;
        let message = format!("a cache is still behind {what} after {limit:?}");
        Err(Error::new(ErrorKind::Timeout, message))
    }

    fn remove(&self, write: Moment) {
        let mut state = self.0.lock();
        state.writes.remove(&write);
        let oldest = state.writes.keys().next().copied().unwrap_or(Moment::LAST);
        while let Some(waiter) = state.waiters.first_entry()
            && *waiter.key() <= oldest
        {
            waiter.remove();
        }
    }
}

/// Keeps a write in its logs until this value is dropped. Each reflector that has yet to apply the write holds a
/// reference to the value.
pub(super) struct LoggedWrite {
    pub id: Moment,
    logs: [Arc<WriteLog>; 2],
}

impl LoggedWrite {
    pub(super) fn new(logs: [Arc<WriteLog>; 2], what: String, limit: Duration) -> Self {
        let id = Moment::now();
        let description = Arc::new(Description { what, limit });
        for log in &logs {
            log.0.lock().writes.insert(id, description.clone());
        }
        Self { id, logs }
    }
}

impl Drop for LoggedWrite {
    fn drop(&mut self) {
        for log in &self.logs {
            log.remove(self.id);
        }
    }
}
