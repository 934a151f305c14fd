//! One run of a scenario, under one schedule.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;
use tokio::{sync::Notify, time::sleep};

use super::{
    Scenario,
    schedule::{Disruption, Schedule},
};
use crate::{
    internal::deadline,
    testing::{Fault, Faults, Injection, Request},
};

/// An operator that has sent nothing for this long has done what it was going to.
const QUIET: Duration = Duration::from_millis(150);

/// Longer than `QUIET`, so that an operator of one pass is seen to rest.
const RESTART_DELAY: Duration = Duration::from_millis(250);

/// How long an operator that never rests is watched at each stage.
const STAGE: Duration = Duration::from_secs(2);

/// How long a request may hang before the run moves on to recovery.
const HANG: Duration = Duration::from_secs(5);

/// The rival's change may reach the operator as an event, and no request shows that one is on its way.
const EVENT_DELAY: Duration = Duration::from_millis(600);

const POLL: Duration = Duration::from_millis(25);

pub(super) struct Outcome {
    /// Whether the schedule's request came.
    pub reached: bool,
    pub problem: Option<String>,
    pub requests: Vec<Request>,
}

pub(super) struct Run<'a, S: Scenario> {
    scenario: &'a S,
    world: &'a S::World,
    patience: Duration,
    faults: Faults,
    crash: Notify,
    crashed: Notify,
}

impl<'a, S: Scenario> Run<'a, S> {
    pub(super) fn new(scenario: &'a S, world: &'a S::World, patience: Duration) -> Self {
        Self {
            scenario,
            world,
            patience,
            faults: Faults::new(),
            crash: Notify::new(),
            crashed: Notify::new(),
        }
    }

    pub(super) async fn play(&self, schedule: Option<&Schedule>) -> Outcome {
        let verdict = AssertUnwindSafe(self.verdict(schedule))
            .catch_unwind()
            .await;
        let (reached, problem) = verdict.unwrap_or_else(|panic| {
            let words = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref().copied());
            (
                true,
                Some(format!("it panicked: {}", words.unwrap_or_default())),
            )
        });
        Outcome {
            reached,
            problem,
            requests: self.faults.requests(),
        }
    }

    /// Whether the schedule's request came, and what went wrong.
    async fn verdict(&self, schedule: Option<&Schedule>) -> (bool, Option<String>) {
        let armed = schedule.map(|schedule| (schedule, self.arm(schedule)));
        let direct = async {
            let reached = match armed {
                Some((schedule, injection)) => self.disrupt(schedule, injection).await,
                None => true,
            };
            (
                reached,
                deadline::before(deadline::after(self.patience), self.at_rest())
                    .await
                    .is_some(),
            )
        };
        let (reached, converged) = tokio::select! {
            result = direct => result,
            never = self.operate() => match never {},
        };
        let stuck = || format!("the operator did not converge within {:?}", self.patience);
        (
            reached,
            self.scenario
                .check(self.world)
                .await
                .err()
                .or_else(|| (!converged).then(stuck)),
        )
    }

    async fn operate(&self) -> std::convert::Infallible {
        loop {
            let process = async {
                self.scenario.run(self.world, self.faults.clone()).await;
                sleep(RESTART_DELAY).await;
            };
            tokio::select! {
                () = process => {}
                () = self.crash.notified() => self.crashed.notify_one(),
            }
        }
    }

    fn arm(&self, schedule: &Schedule) -> Injection {
        let fault = match schedule.disruption {
            Disruption::Rival | Disruption::StaleCache => Fault::Pause,
            Disruption::Crash | Disruption::Hang => Fault::Hang,
            Disruption::Forbidden => Fault::Forbidden,
            Disruption::ServerError => Fault::Status(500),
            Disruption::LostReply => Fault::LoseReply,
        };
        self.faults.inject(
            fault,
            schedule
                .point
                .matcher(schedule.disruption == Disruption::Forbidden),
        )
    }

    /// Lets the fault do its work, and lifts it. False if its request never came.
    async fn disrupt(&self, schedule: &Schedule, injection: Injection) -> bool {
        let disruption = schedule.disruption;
        tokio::select! {
            biased;
            () = injection.reached() => {}
            _ = deadline::before(deadline::after(self.patience), self.at_rest()) => return false,
        }
        let _stale = (disruption == Disruption::StaleCache).then(|| {
            self.faults
                .inject(Fault::HoldEvents, schedule.point.stale_watches())
        });
        match disruption {
            Disruption::Rival | Disruption::StaleCache => {
                self.scenario.rival(self.world).await;
                drop(injection);
                sleep(EVENT_DELAY).await;
            }
            Disruption::Crash => {
                self.crash.notify_one();
                self.crashed.notified().await;
            }
            Disruption::Hang => until(HANG, || !injection.is_hanging()).await,
            Disruption::Forbidden | Disruption::ServerError | Disruption::LostReply => {}
        }
        self.rest().await;
        true
    }

    /// Completes when the work is done, and is still done after the operator has come to rest.
    async fn at_rest(&self) {
        loop {
            self.rest().await;
            if self.scenario.converged(self.world).await {
                self.rest().await;
                if self.scenario.converged(self.world).await {
                    return;
                }
            }
            sleep(QUIET).await;
        }
    }

    async fn rest(&self) {
        until(STAGE, || self.faults.quiet_for() >= QUIET).await;
    }
}

async fn until(limit: Duration, holds: impl Fn() -> bool) {
    let end = deadline::after(limit);
    while !holds() && !deadline::left(end).is_zero() {
        sleep(POLL).await;
    }
}
