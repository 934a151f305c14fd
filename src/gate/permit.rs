//! The check of a gate that comes just before every write.

use tokio::time::Instant;

use super::{Readiness, term::still_in_term};
use crate::{Error, ErrorKind, Result, internal::deadline};

/// Proof that a gate was open a moment ago. Every write takes one, and ends when it does.
#[derive(Debug)]
pub(crate) struct Permit {
    until: Option<Instant>,
}

impl Permit {
    pub(crate) fn of(readiness: &Readiness) -> Result<Self> {
        readiness.check()?;
        Ok(Self {
            until: readiness.valid_until().map(Instant::from_std),
        })
    }

    /// The permit for writing the Lease, which is what the other permits rest on.
    pub(crate) fn unconditional() -> Self {
        Self { until: None }
    }

    pub(crate) fn until(&self) -> Option<Instant> {
        self.until
    }

    pub(crate) async fn run<T>(self, write: impl Future<Output = Result<T>>) -> Result<T> {
        still_in_term().await;
        let Some(until) = self.until else {
            return write.await;
        };
        deadline::before(until, write).await.unwrap_or_else(|| {
            let message = "the lease ran out before the write was answered";
            Err(Error::new(ErrorKind::NotLeader, message))
        })
    }
}
