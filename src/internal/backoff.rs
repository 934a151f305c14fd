//! The pauses between the attempts at something whose failure may be transient.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that grow up to a limit, and never run out. Each caller has its own way to give up.
#[derive(Debug)]
pub(crate) struct Backoff {
    schedule: ExponentialBuilder,
    pauses: ExponentialBackoff,
    longest: Duration,
}

impl Backoff {
    /// Pauses that double from `first` to `longest`.
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        let schedule = ExponentialBuilder::new()
            .with_min_delay(first)
            .with_max_delay(longest)
            .without_max_times();
        Self {
            schedule,
            pauses: schedule.build(),
            longest,
        }
    }

    /// Lengthens each pause by a random amount of up to 100%, so that clients do not all retry together.
    pub(crate) fn with_jitter(mut self) -> Self {
        self.schedule = self.schedule.with_jitter();
        self.reset();
        self
    }

    /// Makes each pause `factor` times as long as the last, instead of twice as long.
    #[cfg(feature = "consul")]
    pub(crate) fn with_factor(mut self, factor: f32) -> Self {
        self.schedule = self.schedule.with_factor(factor);
        self.reset();
        self
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or(self.longest)
    }

    /// Starts over at the first pause.
    pub(crate) fn reset(&mut self) {
        self.pauses = self.schedule.with_jitter_seed(fastrand::u64(..)).build();
    }
}
