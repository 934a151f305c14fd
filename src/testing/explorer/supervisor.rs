//! Keeps the operator of one run going, tells when it rests, and disrupts it.

use std::{convert::Infallible, time::Duration};

use tokio::{sync::Notify, time::sleep};

use super::{Disruption, compare::Aliases, schedule::Point};
use crate::{
    internal::deadline,
    testing::{Fault, Faults, Injection, faults::Effect},
};

/// An operator that has sent and heard nothing for this long has done what it was going to.
const REST: Duration = Duration::from_millis(150);

/// This is longer than `REST`, so that an operator of one pass is seen to rest.
const RESTART_DELAY: Duration = Duration::from_millis(250);

/// An operator that never rests is watched for this long before the run goes on.
const REST_LIMIT: Duration = Duration::from_secs(2);

/// The rest after a rival's change is longer, so that an operator that polls or debounces acts on
/// the change while its cache is still stale.
const REST_AFTER_RIVAL: Duration = Duration::from_millis(600);

/// A request may hang for this long before the run goes on to recovery.
const HANG_LIMIT: Duration = Duration::from_secs(5);

/// The server may take this long to answer and to deliver its events. The limit is reached only if
/// the operator has stopped reading a watch, or always has a request in flight.
const SERVER_LIMIT: Duration = Duration::from_secs(10);

/// A paused request waits this long for the watches, which its sender may not read meanwhile.
const PAUSE_LIMIT: Duration = Duration::from_secs(1);

const POLL: Duration = Duration::from_millis(25);

pub(super) struct Supervisor {
    pub faults: Faults,
    /// Whether `Crash` cuts off the operator's clients, besides dropping its future. A `Scenario`
    /// may keep a client from one start to the next, so there it does not.
    cuts_off: bool,
    crash: Notify,
    restarted: Notify,
}

/// A fault that waits for its request.
pub(super) struct Armed<'a> {
    disruption: Disruption,
    point: &'a Point,
    injection: Injection,
}

impl Supervisor {
    pub(super) fn for_steps(faults: Faults) -> Self {
        Self::new(faults, true)
    }

    pub(super) fn for_a_scenario(faults: Faults) -> Self {
        Self::new(faults, false)
    }

    fn new(faults: Faults, cuts_off: bool) -> Self {
        Self {
            faults,
            cuts_off,
            crash: Notify::new(),
            restarted: Notify::new(),
        }
    }

    /// Runs the operator, and starts it again whenever it returns or crashes.
    pub(super) async fn operate<F: Future<Output = ()>>(
        &self,
        start: impl Fn() -> F,
    ) -> Infallible {
        loop {
            let process = async {
                start().await;
                sleep(RESTART_DELAY).await;
                self.faults.expire_leases().await;
            };
            tokio::select! {
                () = process => continue,
                () = self.crash.notified() => {}
            }
            // A write that the old incarnation had sent lands before the new one looks. Otherwise
            // the same schedule could end in two ways.
            self.drain().await;
            if self.cuts_off {
                self.faults.end_incarnation();
            }
            self.faults.expire_leases().await;
            self.restarted.notify_one();
        }
    }

    pub(super) fn arm<'a>(
        &self,
        disruption: Disruption,
        point: &'a Point,
        aliases: Option<&Aliases>,
    ) -> Armed<'a> {
        let matcher = point.matcher(disruption == Disruption::Forbidden, aliases.cloned());
        let effect = match disruption {
            Disruption::Crash if self.cuts_off => Effect::CrashBefore,
            Disruption::CrashAfter => Effect::CrashAfter,
            Disruption::Crash | Disruption::Hang => Effect::Fault(Fault::Hang),
            Disruption::Forbidden => Effect::Fault(Fault::Forbidden),
            Disruption::ServerError => Effect::Fault(Fault::Status(500)),
            Disruption::LostReply => Effect::Fault(Fault::LoseReply),
            // The rest hold the request while someone else makes a change.
            _ => Effect::Fault(Fault::Pause),
        };
        let injection = self.faults.inject_counting(effect, matcher);
        Armed {
            disruption,
            point,
            injection,
        }
    }

    /// Waits for a fault's request, lets the fault do its work, and lifts it. It gives `false` if
    /// `done` completes before the request comes.
    pub(super) async fn disrupt(
        &self,
        armed: Armed<'_>,
        done: impl Future,
        rival: impl Future<Output = ()>,
    ) -> bool {
        let injection = armed.injection;
        tokio::select! {
            biased;
            () = injection.reached() => {}
            _ = done => return false,
        }
        match armed.disruption {
            Disruption::Rival | Disruption::StaleCache => {
                let mut stale = None;
                if armed.disruption == Disruption::StaleCache {
                    let watches = armed.point.stale_watches();
                    stale = Some(self.faults.inject(Fault::HoldEvents, watches));
                }
                rival.await;
                self.deliver_before(armed.point).await;
                drop(injection);
                // The held watches must stay held until the others have delivered the change, and
                // the operator has acted on it. Otherwise its caches would never disagree.
                self.settle().await;
                self.rest_for(REST_AFTER_RIVAL, REST_AFTER_RIVAL).await;
                self.rest().await;
                drop(stale);
                return true;
            }
            Disruption::Crash | Disruption::CrashAfter => {
                self.crash.notify_one();
                self.restarted.notified().await;
            }
            Disruption::Hang => until(HANG_LIMIT, || !injection.is_hanging()).await,
            _ => {}
        }
        self.rest().await;
        true
    }

    /// Lets the running watches deliver a rival's change before the paused request goes on, since
    /// the two would race otherwise.
    async fn deliver_before(&self, paused: &Point) {
        if paused.is_a_watch() {
            // A watch that opens late is a stale cache, on which the operator must get to act.
            self.settle().await;
        } else {
            self.faults.catch_up(deadline::after(PAUSE_LIMIT)).await;
        }
    }

    /// Lets the lagging watches catch up. It gives `false` if they had kept nothing back.
    pub(super) async fn end_lag(&self, disruption: Disruption) -> bool {
        let backlog = self.faults.backlog();
        if disruption == Disruption::Coalesce {
            self.faults.coalesce_backlog();
        } else {
            // What the operator writes meanwhile joins the backlog, so the count is fixed first.
            for _ in 0..backlog {
                self.faults.release_one();
                self.settle().await;
            }
        }
        self.faults.end_lag();
        backlog > 0
    }

    /// Waits until the operator has been given every event that is on its way, and rests.
    pub(super) async fn settle(&self) {
        let end = deadline::after(SERVER_LIMIT);
        let mut rests = self.rest().await;
        loop {
            let before = self.faults.activity().count;
            self.drain().await;
            self.faults.catch_up(deadline::after(SERVER_LIMIT)).await;
            if rests && self.faults.activity().count == before {
                return;
            }
            rests = self.rest().await;
            if !rests || deadline::left(end).is_zero() {
                return;
            }
        }
    }

    /// Waits until the operator rests. It gives `false` if it does not in time.
    pub(super) async fn rest(&self) -> bool {
        self.rest_for(REST, REST_LIMIT).await
    }

    async fn rest_for(&self, rest: Duration, limit: Duration) -> bool {
        let end = deadline::after(limit);
        loop {
            // The clock alone proves nothing: on a busy machine this whole process may have stood
            // still. So the operator must also let a turn of the runtime pass unused.
            let before = self.faults.activity().count;
            sleep(POLL).await;
            tokio::task::yield_now().await;
            let activity = self.faults.activity();
            if activity.count == before && activity.idle_for() >= rest {
                return true;
            }
            if deadline::left(end).is_zero() {
                return false;
            }
        }
    }

    /// Waits until the server has answered every request.
    pub(super) async fn drain(&self) {
        until(SERVER_LIMIT, || self.faults.activity().in_flight == 0).await;
    }
}

/// A task that the operator left behind must not go on after its run.
impl Drop for Supervisor {
    fn drop(&mut self) {
        self.faults.end_incarnation();
    }
}

async fn until(limit: Duration, holds: impl Fn() -> bool) {
    let end = deadline::after(limit);
    while !holds() && !deadline::left(end).is_zero() {
        sleep(POLL).await;
    }
}
