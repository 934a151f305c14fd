//! When to believe a refusal.
//!
//! For a second or two after it starts, an API server answers 403 to users who have the right, and
//! nothing in the answer gives it away. Its `/readyz` fails all that time.

use std::time::Duration;

use tokio::time::Instant;

use super::{Outgoing, ResourceClient, answer};
use crate::{Error, ErrorKind, Result, error::Signal, internal::backoff::Backoff};

/// A proxy or a hardened cluster may never let us read `/readyz`, so doubt has to end.
pub(crate) const MAX_DOUBT: Duration = Duration::from_secs(6);

const READYZ_TIMEOUT: Duration = Duration::from_secs(2);

/// It is told of a refusal that is not believed yet.
pub(crate) type Doubt<'a> = &'a (dyn Fn(&Error) + Sync);

pub(crate) fn ignore(_: &Error) {}

/// Runs `attempt`, and returns its refusal only if it is refused again after `/readyz` passed.
pub(crate) async fn believe<T, F>(
    api: &ResourceClient,
    doubt: Doubt<'_>,
    attempt: impl Fn() -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let started = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(500));
    let mut loading = false;
    loop {
        let refusal = match attempt().await {
            Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotServed) => {
                error
            }
            // Bad credentials cannot read `/readyz` either. The retry gets a token that was just rotated.
            Err(error) if error.kind() == ErrorKind::Unauthenticated => return attempt().await,
            other => return other,
        };
        let server = ask_readyz(api).await;
        if server == Server::Ready {
            return attempt().await;
        }
        loading |= server == Server::Loading;
        let pause = backoff.next_pause();
        // Doubt ends before the request's own deadline, which would turn a true refusal into a timeout.
        if started.elapsed() + pause >= MAX_DOUBT.min(api.timeout / 2) {
            return Err(if loading {
                refusal.recast(ErrorKind::Unavailable, "the API server is starting")
            } else {
                refusal.with_signal(Signal::Unconfirmed)
            });
        }
        doubt(&refusal);
        tokio::time::sleep(pause).await;
    }
}

#[derive(PartialEq)]
enum Server {
    Ready,
    /// It says itself that it has not loaded its Roles yet. With many, that takes longer than we doubt.
    Loading,
    Unknown,
}

async fn ask_readyz(api: &ResourceClient) -> Server {
    let call = api.endpoint.call("get", None, None);
    let ask = async {
        let request = Outgoing::get(&call, "/readyz")?;
        let response = request.send(&api.context, &call).await?;
        let passed = response.status().is_success();
        // The body is read to its end in any case, so that the connection serves the retry.
        let body = answer::read(&call, response, answer::MAX_TEXT).await?;
        Ok(if passed {
            Server::Ready
        } else if memchr::memmem::find(&body, b"[-]informer-sync failed").is_some() {
            Server::Loading
        } else {
            Server::Unknown
        })
    };
    let timeout = READYZ_TIMEOUT.min(api.timeout / 4);
    let server = super::in_time(&call, timeout, ask).await;
    server.unwrap_or(Server::Unknown)
}
