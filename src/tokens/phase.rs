//! The limits on the requests of a pass: a deadline, and how many may be in flight.

use std::time::Duration;

use tokio::{sync::Semaphore, time::Instant};

use crate::{Error, ErrorKind, Result, internal::deadline};

/// The detail in the report for a token that a pass had no time for.
pub(super) const OUT_OF_TIME: &str = "the budget of the pass ran out";

/// The part of a pass's time budget that one step gets, such as reading pods or revoking.
pub(super) struct BudgetPhase<'a> {
    /// All passes of a reaper share these permits, one for each request in flight.
    in_flight: &'a Semaphore,
    pub concurrency: usize,
    pub deadline: Instant,
    length: Duration,
}

impl<'a> BudgetPhase<'a> {
    pub(super) fn new(in_flight: &'a Semaphore, concurrency: usize, length: Duration) -> Self {
        Self {
            in_flight,
            concurrency,
            deadline: deadline::after(length),
            length,
        }
    }

    /// Sends one request. Returns `None` if the phase ended before the request had been running for
    /// half of the phase's length, and a `Timeout` error if the request had at least that long.
    pub(super) async fn run<T>(
        &self,
        what: &str,
        request: impl Future<Output = Result<T>>,
    ) -> Option<Result<T>> {
        let _permit = deadline::before(self.deadline, self.in_flight.acquire()).await?;
        let started = Instant::now();
        if let Some(result) = deadline::before(self.deadline, request).await {
            return Some(result);
        }
        // A request that only started late is not the server's fault, and so not an error.
        if started.elapsed() < self.length / 2 {
            return None;
        }
        let message = format!("cannot {what}: no answer within the budget of the pass");
        Some(Err(Error::new(ErrorKind::Timeout, message)))
    }
}
