//! When to believe a refusal.
//!
//! For a second or two after it starts, an API server answers 403 to users who have the right, and
//! nothing in the answer gives it away. Its `/readyz` fails all that time.

use std::time::Duration;

use tokio::time::Instant;

use super::{Outgoing, ResourceClient};
use crate::{Error, ErrorKind, Result, internal::deadline};

/// A proxy or a hardened cluster may never let us read `/readyz`, so doubt has to end.
const MAX_DOUBT: Duration = Duration::from_secs(6);

const READYZ_TIMEOUT: Duration = Duration::from_secs(2);

/// Told of a refusal that is not believed yet.
pub(crate) type Doubt<'a> = &'a (dyn Fn(&Error) + Sync);

pub(crate) fn ignore(_: &Error) {}

/// Runs `attempt`, and returns its refusal only if it is refused again after `/readyz` passed.
pub(crate) async fn believe<T, F>(
    live: &ResourceClient,
    doubt: Doubt<'_>,
    attempt: impl Fn() -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let started = Instant::now();
    let (mut pause, mut loading) = (Duration::from_millis(100), false);
    loop {
        let refusal = match attempt().await {
            Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotServed) => {
                error
            }
            // Bad credentials cannot read `/readyz` either. The retry gets a token that was just rotated.
            Err(error) if error.kind() == ErrorKind::Unauthenticated => return attempt().await,
            other => return other,
        };
        let server = ask_readyz(live).await;
        if server == Server::Ready {
            return attempt().await;
        }
        loading |= server == Server::Loading;
        // End before the request's own deadline, which would turn a true refusal into a timeout.
        if started.elapsed() + pause >= MAX_DOUBT.min(live.timeout / 2) {
            return Err(if loading {
                refusal.recast(ErrorKind::Unavailable, "the API server is starting")
            } else {
                refusal
            });
        }
        doubt(&refusal);
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

#[derive(PartialEq)]
enum Server {
    Ready,
    /// It says itself that it has not loaded its Roles yet. With many, that takes longer than we doubt.
    Loading,
    Unknown,
}

async fn ask_readyz(live: &ResourceClient) -> Server {
    let call = live.endpoint.call("get", None, None);
    let probe = async {
        let response = live
            .transmit(&call, &Outgoing::get("/readyz", "*/*"))
            .await
            .ok()?;
        let passed = response.status().is_success();
        // Read to the end in any case, so that the connection serves the retry.
        let body = super::read(&call, response, 1 << 20).await.ok()?;
        let loading = memchr::memmem::find(&body, b"[-]informer-sync failed").is_some();
        passed
            .then_some(Server::Ready)
            .or(loading.then_some(Server::Loading))
    };
    deadline::before(deadline::after(READYZ_TIMEOUT.min(live.timeout / 4)), probe)
        .await
        .flatten()
        .unwrap_or(Server::Unknown)
}
