//! Deadlines that hold even across a pause of the whole process.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use tokio::time::Instant;

/// The instant `delay` from now. A delay too long for the clock means "never".
pub(crate) fn after(delay: Duration) -> Instant {
    const FAR: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    Instant::now() + delay.min(FAR)
}

/// The time left until `deadline`.
pub(crate) fn left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// Runs `work` until `deadline`. Unlike `timeout_at`, this never polls `work` after the deadline. If the process
/// had been paused, that one late poll could send a retry.
pub(crate) async fn before<T>(deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    let mut alarm = pin!(tokio::time::sleep_until(deadline));
    poll_fn(|cx| {
        if Instant::now() >= deadline {
            return Poll::Ready(None);
        }
        match work.as_mut().poll(cx) {
            Poll::Ready(value) => Poll::Ready(Some(value)),
            Poll::Pending => alarm.as_mut().poll(cx).map(|()| None),
        }
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_that_wakes_together_with_its_deadline_is_not_resumed() {
        let mut work = pin!(before(
            after(Duration::from_secs(2)),
            tokio::time::sleep(Duration::from_secs(1))
        ));
        assert!(futures::poll!(work.as_mut()).is_pending());
        tokio::time::advance(Duration::from_secs(3)).await;
        assert_eq!(work.await, None);
    }

    #[tokio::test]
    async fn an_endless_delay_does_not_overflow() {
        assert_eq!(before(after(Duration::MAX), async { 1 }).await, Some(1));
    }
}
