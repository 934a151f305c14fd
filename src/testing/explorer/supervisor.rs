//! Keeps the operator of one run going, and disrupts it.
//!
//! 1. [`Supervisor::operate`] starts the operator, and starts it again whenever it ends.
//! 2. [`Supervisor::arm`] adds a fault that waits for its request.
//! 3. [`Supervisor::disrupt`] waits until that request comes, and does what the disruption calls for:
//!    it lets the rival make its change, crashes the operator, or lets the request hang.
//! 4. Once the operator rests, the fault is lifted.
//!
//! After a crash or an exit, every client of the old operator is cut off and its Leases are freed.

use std::time::Duration;

use tokio::{sync::Notify, time::sleep};

use super::{
    compare::Aliases,
    disruption::Disruption,
    points,
    report::Problem,
    rest::{REST, RestDetector, until},
    schedule::Point,
};
use crate::{
    internal::deadline,
    testing::{Fault, Faults, Injection, faults::Effect},
};

/// This is longer than [`REST`], so that an operator of one pass is seen to rest.
const RESTART_DELAY: Duration = REST.saturating_add(Duration::from_millis(100));

/// The rest after a rival's change is longer, so that an operator that polls or debounces acts on
/// the change while its cache is still stale.
const REST_AFTER_RIVAL: Duration = Duration::from_millis(600);

/// A request that is never answered is waited for this long, before the run goes on to recovery.
const HANG_LIMIT: Duration = Duration::from_secs(5);

/// A paused request waits this long for the watches, which its sender may not read meanwhile.
const PAUSE_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Supervisor {
    pub faults: Faults,
    pub rest: RestDetector,
    /// After how long the connection of a request that hangs breaks, if it ever does.
    hang_breaks_after: Option<Duration>,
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
    pub(super) fn new(
        faults: Faults,
        rest: RestDetector,
        hang_breaks_after: Option<Duration>,
    ) -> Self {
        Self {
            faults,
            rest,
            hang_breaks_after,
            crash: Notify::new(),
            restarted: Notify::new(),
        }
    }

    /// Runs the operator, and starts it again whenever it returns or crashes. It ends only if `start`
    /// fails.
    pub(super) async fn operate<F: Future<Output = Result<(), Problem>>>(
        &self,
        start: impl Fn() -> F,
    ) -> Problem {
        loop {
            let process = async {
                start().await?;
                // A process that exits takes its tasks with it.
                self.faults.end_incarnation();
                sleep(RESTART_DELAY).await;
                self.rest.note_exit();
                self.faults.expire_leases().await;
                Ok(())
            };
            tokio::select! {
                ended = process => match ended {
                    Ok(()) => continue,
                    Err(problem) => return problem,
                },
                () = self.crash.notified() => {}
            }
            // A write that the old incarnation had sent lands before the new one looks. Otherwise
            // the same schedule could end in two ways.
            self.faults.end_incarnation();
            self.rest.drain().await;
            self.faults.expire_leases().await;
            self.restarted.notify_one();
        }
    }

    pub(super) fn arm<'a>(
        &self,
        disruption: Disruption,
        point: &'a Point,
        aliases: &Aliases,
    ) -> Armed<'a> {
        let matcher = points::matcher(point, disruption == Disruption::Forbidden, aliases.clone());
        let effect = match disruption {
            Disruption::Crash => Effect::CrashBefore,
            Disruption::CrashAfter => Effect::CrashAfter,
            Disruption::Hang if self.hang_breaks_after.is_some() => Effect::Stall,
            Disruption::Hang => Effect::Fault(Fault::Hang),
            Disruption::Forbidden => Effect::Fault(Fault::Forbidden),
            Disruption::ServerError => Effect::Fault(Fault::Status(500)),
            Disruption::LostReply => Effect::Fault(Fault::LoseReply),
            // The rest hold the request while the rival makes its change.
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
                    let watches = points::stale_watches(armed.point);
                    stale = Some(self.faults.inject(Fault::HoldEvents, watches));
                }
                rival.await;
                self.deliver_before(armed.point).await;
                drop(injection);
                // The held watches must stay held until the others have delivered the change, and
                // the operator has acted on it. Otherwise its caches would never disagree.
                self.rest.settle().await;
                self.rest.rest_for(REST_AFTER_RIVAL, REST_AFTER_RIVAL).await;
                self.rest.rest().await;
                drop(stale);
                return true;
            }
            Disruption::Crash | Disruption::CrashAfter => {
                self.crash.notify_one();
                self.restarted.notified().await;
            }
            Disruption::Hang => {
                let limit = self.hang_breaks_after.unwrap_or(HANG_LIMIT);
                until(limit, || !injection.is_hanging()).await;
            }
            _ => {}
        }
        self.rest.rest().await;
        true
    }

    /// Lets the running watches deliver a rival's change before the paused request goes on, since
    /// the two would race otherwise.
    async fn deliver_before(&self, paused: &Point) {
        if paused.is_a_watch() {
            // A watch that opens late is a stale cache, on which the operator must get to act.
            self.rest.settle().await;
        } else {
            self.faults
                .catch_up(deadline::after(PAUSE_LIMIT), &Default::default())
                .await;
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
                let requests = self.faults.requests().len();
                self.faults.release_one();
                self.rest.rest().await;
                // If the operator sent nothing, no new event of its making can be on its way.
                if self.faults.requests().len() > requests {
                    self.rest.settle().await;
                }
            }
        }
        self.faults.end_lag();
        backlog > 0
    }
}

/// A task that the operator left behind must not go on after its run.
impl Drop for Supervisor {
    fn drop(&mut self) {
        self.faults.end_incarnation();
    }
}
