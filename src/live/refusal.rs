//! When to believe a refusal.
//!
//! For a second or two after it starts, an API server answers 403 to users who have the right, and
//! nothing in the answer gives it away. Its `/readyz` fails all that time.

use std::time::Duration;

use tokio::time::Instant;

use super::{Live, Outgoing};
use crate::{Error, ErrorKind, Result, deadline};

/// A proxy or a hardened cluster may never let us read `/readyz`, so doubt has to end.
const MAX_DOUBT: Duration = Duration::from_secs(6);

const READYZ_TIMEOUT: Duration = Duration::from_secs(2);

/// Told of a refusal that is not believed yet.
pub(crate) type Doubt<'a> = &'a (dyn Fn(&Error) + Sync);

pub(crate) fn ignore(_: &Error) {}

/// Runs `attempt`, and returns its refusal only if it is refused again after `/readyz` passed.
pub(crate) async fn believe<T, F>(live: &Live, doubt: Doubt<'_>, attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let started = Instant::now();
    let mut pause = Duration::from_millis(100);
    loop {
        let refusal = match attempt().await {
            Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotServed) => error,
            // Bad credentials cannot read `/readyz` either. The retry gets a token that was just rotated.
            Err(error) if error.kind() == ErrorKind::Unauthenticated => return attempt().await,
            other => return other,
        };
        if server_is_ready(live).await {
            return attempt().await;
        }
        // End before the request's own deadline, which would turn a true refusal into a timeout.
        if started.elapsed() + pause >= MAX_DOUBT.min(live.timeout / 2) {
            return Err(refusal);
        }
        doubt(&refusal);
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

async fn server_is_ready(live: &Live) -> bool {
    let call = live.endpoint.call("get", None, None);
    let probe = async {
        let response = live.send_once(&call, &Outgoing::get("/readyz", "*/*")).await?;
        // Read to the end, so that the connection serves the retry.
        super::read(&call, response, 1 << 20).await
    };
    matches!(
        deadline::before(deadline::after(READYZ_TIMEOUT.min(live.timeout / 4)), probe).await,
        Some(Ok(_))
    )
}
