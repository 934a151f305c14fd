//! Tells when the operator of one run is at rest.
//!
//! 1. A program that has just been started is given time to open its first watch.
//! 2. The operator must have no request in flight.
//! 3. If it runs on this crate's `Driver`, in this process, each driver is asked what it has left to
//!    do. The operator rests as soon as none has a reconcile running or due.
//! 4. Any operator also rests once it has sent and heard nothing for [`REST`].
//! 5. To *settle* is to rest, and then to check with the server that no watch event is on its way.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::sleep;

use super::compare::Snapshot;
use crate::{Result, internal::deadline, testing::Faults};

/// An operator that has sent and heard nothing for this long has done what it was going to.
pub(super) const REST: Duration = Duration::from_millis(150);

/// An operator that never rests is watched for this long before the run goes on.
const REST_LIMIT: Duration = Duration::from_secs(2);

/// The server may take this long to answer and to deliver its events. The limit is reached only if
/// the operator has stopped reading a watch, or always has a request in flight.
const SERVER_LIMIT: Duration = Duration::from_secs(10);

/// A program that has opened no watch this long after its first request is taken to poll.
const FIRST_WATCH_LIMIT: Duration = Duration::from_secs(5);

const POLL: Duration = Duration::from_millis(10);

pub(super) struct RestDetector {
    faults: Faults,
    /// Whether the drivers know of all the operator's work, as far as the clean runs have shown.
    trusts_drivers: bool,
    /// How long a program may take to send its first request. It is zero for a closure.
    start_limit: Duration,
    exits: AtomicUsize,
}

impl RestDetector {
    pub(super) fn new(faults: &Faults, trusts_drivers: bool, start_limit: Duration) -> Self {
        Self {
            faults: faults.clone(),
            trusts_drivers,
            start_limit,
            exits: AtomicUsize::new(0),
        }
    }

    /// Notes that the operator has ended by itself, so that nobody waits for its first watch.
    pub(super) fn note_exit(&self) {
        self.exits.fetch_add(1, Relaxed);
    }

    /// Waits until the operator has been given every event that is on its way, and rests.
    pub(super) async fn settle(&self) {
        // Reading nothing cannot fail.
        drop(
            self.settle_and_read(|| async { Ok(Snapshot::default()) })
                .await,
        );
    }

    /// Settles, and gives a snapshot from when the operator was at rest, if it came to rest at all.
    pub(super) async fn settle_and_read<F: Future<Output = Result<Snapshot>>>(
        &self,
        read: impl Fn() -> F,
    ) -> Result<Snapshot> {
        self.wait_for_start().await;
        let end = deadline::after(SERVER_LIMIT);
        for round in 0.. {
            let rests = self.rest_since_start(REST, REST_LIMIT).await;
            if (round > 0 && !rests) || deadline::left(end).is_zero() {
                break;
            }
            let before = self.faults.activity().count;
            self.drain().await;
            let snapshot = read().await?;
            self.faults
                .catch_up(deadline::after(SERVER_LIMIT), &snapshot.listed)
                .await;
            if rests && self.faults.activity().count == before {
                return Ok(snapshot);
            }
        }
        read().await
    }

    /// Waits until the operator rests. It gives `false` if it does not in time.
    pub(super) async fn rest(&self) -> bool {
        self.rest_for(REST, REST_LIMIT).await
    }

    /// Waits, for at most `limit`, until the operator has been or will be idle for `period`.
    pub(super) async fn rest_for(&self, period: Duration, limit: Duration) -> bool {
        self.wait_for_start().await;
        self.rest_since_start(period, limit).await
    }

    async fn rest_since_start(&self, period: Duration, limit: Duration) -> bool {
        let end = deadline::after(limit);
        loop {
            // The clock alone proves nothing: on a busy machine this whole process may have stood
            // still. So the operator must also be given a chance to run, and leave it unused.
            let before = self.faults.activity().count;
            sleep(POLL).await;
            tokio::task::yield_now().await;
            let activity = self.faults.activity();
            if activity.count == before
                && (activity.idle_for() >= period || self.is_known_to_rest(period).await)
            {
                return true;
            }
            if deadline::left(end).is_zero() {
                return false;
            }
        }
    }

    /// Whether the operator is known to have nothing to do for `period`, unless an event comes.
    pub(super) async fn is_known_to_rest(&self, period: Duration) -> bool {
        self.trusts_drivers && self.drivers_are_done(period).await
    }

    /// Waits for `time`, or until the operator is known to have nothing to do for `period`.
    pub(super) async fn wait_unless_done(&self, time: Duration, period: Duration) {
        let end = deadline::after(time);
        while !deadline::left(end).is_zero() && !self.is_known_to_rest(period).await {
            sleep(POLL).await;
        }
    }

    /// Lets the operator's timers fire while a watch lags, so that they act on the stale cache.
    /// The wait lasts for `quiet`, unless the operator has been or will be idle for that long.
    pub(super) async fn wait_for_timers(&self, quiet: Duration) {
        self.rest_for(quiet, quiet).await;
    }

    /// Waits until the operator has been idle for `delay`, which is its longest delay before a retry.
    /// The drivers are not asked, because they do not know when a failed watch is opened again.
    pub(super) async fn wait_for_retries(&self, delay: Duration) {
        let limit = delay.saturating_add(REST_LIMIT);
        until(limit, || self.faults.activity().idle_for() >= delay).await;
    }

    /// Whether there are drivers, and each says that it has no reconcile due within `period`.
    pub(super) async fn drivers_are_done(&self, period: Duration) -> bool {
        let before = self.faults.activity();
        if before.in_flight > 0 {
            return false;
        }
        // A driver that the operator has not started yet gives no answer.
        let answers = deadline::before(deadline::after(5 * POLL), self.faults.ask_drivers()).await;
        let answers = answers.unwrap_or_default();
        let horizon = deadline::after(period);
        // While a watch lags, a key that waits for its cache goes on only when the explorer says so.
        let is_lagging = self.faults.is_lagging();
        !answers.is_empty()
            && answers.iter().all(|it| {
                it.due.is_none_or(|due| due > horizon) && (is_lagging || !it.awaits_caches)
            })
            && self.faults.activity().count == before.count
    }

    /// Gives the events of a change that was just made a moment to reach the operator. Settling
    /// would find them too, but at the cost of a list for each watch.
    pub(super) async fn expect_events(&self) {
        let before = self.faults.activity().count;
        until(REST, || self.faults.activity().count != before).await;
    }

    /// Waits until the server has answered every request.
    pub(super) async fn drain(&self) {
        until(SERVER_LIMIT, || self.faults.activity().in_flight == 0).await;
    }

    async fn wait_for_start(&self) {
        let exits = self.exits.load(Relaxed);
        let has_started = || {
            let activity = self.faults.activity();
            let polls = activity
                .first_request
                .is_some_and(|it| it.elapsed() >= FIRST_WATCH_LIMIT);
            activity.has_watched || polls || self.exits.load(Relaxed) != exits
        };
        until(self.start_limit, has_started).await;
    }
}

/// Waits until something holds, for at most `limit`.
pub(super) async fn until(limit: Duration, holds: impl Fn() -> bool) {
    let end = deadline::after(limit);
    while !holds() && !deadline::left(end).is_zero() {
        sleep(POLL).await;
    }
}
