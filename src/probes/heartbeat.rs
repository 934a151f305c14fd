//! Tells whether a runtime still runs tasks, without waiting for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::CheckResult;

#[derive(Clone)]
pub(super) struct RuntimeHeartbeat {
    runtime: Option<Handle>,
    /// When the task that has not run yet was spawned.
    pending: Arc<Mutex<Option<Instant>>>,
}

impl RuntimeHeartbeat {
    pub(super) fn of_current_runtime() -> Self {
        Self {
            runtime: Handle::try_current().ok(),
            pending: Arc::default(),
        }
    }

    pub(super) fn check(&self, limit: Duration) -> CheckResult {
        let mut pending = self.pending.lock();
        match (*pending, &self.runtime) {
            (Some(since), _) if since.elapsed() > limit => {
                return Err(format!(
                    "it has run no new task for {:.0?}",
                    since.elapsed()
                ));
            }
            (None, Some(runtime)) => {
                *pending = Some(Instant::now());
                let pending = self.pending.clone();
                runtime.spawn(async move { pending.lock().take() });
            }
            _ => {}
        }
        Ok(String::new())
    }
}
