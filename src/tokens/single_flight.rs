//! Shares one request among concurrent callers, and pauses between requests.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use tokio::{sync::Mutex, time::Instant};

use crate::Result;

/// However cheap a request is, a storm of callers sends at most eight a second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(125);

/// The pause is this many times as long as the request before it, so that a storm of callers keeps
/// the server busy for a tenth of the time.
const PAUSE_FACTOR: u32 = 9;

/// Sends one request at a time, and gives the result to every caller for which it is recent enough.
///
/// Requests are numbered from 1 as they start. A caller who needs a result from after some moment
/// notes [`last_started`](Self::last_started) at that moment.
pub(crate) struct SingleFlight<T> {
    last_started: AtomicU64,
    /// The caller that sends a request holds this lock until the request ends. The other callers
    /// queue on the lock.
    state: Mutex<LastRequest<T>>,
}

struct LastRequest<T> {
    /// The result of the last request. It is `None` if that request was cancelled.
    last_result: Option<Result<T>>,
    /// When the pause after the last request ends.
    paused_until: Option<Instant>,
}

/// The result of a request, and that request's number.
pub(crate) struct Numbered<T> {
    pub number: u64,
    pub value: T,
}

impl<T: Clone> SingleFlight<T> {
    pub(crate) fn new() -> Self {
        Self {
            last_started: AtomicU64::new(0),
            state: Mutex::new(LastRequest {
                last_result: None,
                paused_until: None,
            }),
        }
    }

    /// The number of the last request that has started.
    pub(crate) fn last_started(&self) -> u64 {
        self.last_started.load(SeqCst)
    }

    /// Returns the result of a request whose number is higher than `too_old`. `request` is called
    /// only if there is no such result yet.
    ///
    /// # Cancel safety
    ///
    /// If the caller that sends the request is cancelled, the next caller in the queue sends a new
    /// request.
    pub(crate) async fn get<F: Future<Output = Result<T>>>(
        &self,
        too_old: u64,
        longest_pause: Duration,
        request: impl FnOnce() -> F,
    ) -> Result<Numbered<T>> {
        let mut state = self.state.lock().await;
        let number = self.last_started();
        if number > too_old
            && let Some(result) = &state.last_result
        {
            return result.clone().map(|value| Numbered { number, value });
        }
        if let Some(until) = state.paused_until.filter(|until| *until > Instant::now()) {
            tokio::time::sleep_until(until).await;
        }
        // The old result may be large, so it is dropped before the new result arrives.
        state.last_result = None;

        // The number is taken after the pause, so that callers which arrived during the pause can
        // share this request too.
        let number = self.last_started.fetch_add(1, SeqCst) + 1;
        let started = Instant::now();
        // This pause applies if this caller is cancelled. Without it, while the server hangs, every
        // caller in the queue would send its own request just before timing out.
        state.paused_until = Some(started + SHORTEST_PAUSE);
        let result = request().await;

        let pause = started.elapsed().saturating_mul(PAUSE_FACTOR);
        let pause = pause.min(longest_pause).max(SHORTEST_PAUSE);
        state.paused_until = Some(Instant::now() + pause);
        state.last_result = Some(result.clone());
        result.map(|value| Numbered { number, value })
    }
}
