//! Retries a 401, a 403 or a "not served" before reporting it.
//!
//! For a second or two after it starts, an API server answers 403 to users who do have the permission, and nothing
//! in the response shows that. Its `/readyz` fails all that time. So:
//!
//! 1. After a 403 or a "not served", ask `/readyz`.
//! 2. If `/readyz` passes, send the request once more, and return that result.
//! 3. Otherwise tell the caller, pause, and begin again, for [`MAX_ACCESS_RETRY`] at most.
//! 4. When that time is up, return a transient error if the server has said that it is still loading. Otherwise
//!    return the server's error, flagged as unconfirmed.
//!
//! A 401 is retried once, without `/readyz`.

use std::time::Duration;

use tokio::time::Instant;

use super::{Outgoing, ResourceClient, answer};
use crate::{Error, ErrorKind, Result, error::Signal, internal::backoff::Backoff};

/// A proxy or a hardened cluster may never let us read `/readyz`, so the retries have to end.
pub(crate) const MAX_ACCESS_RETRY: Duration = Duration::from_secs(6);

const READYZ_TIMEOUT: Duration = Duration::from_secs(2);

/// Called with each error that is about to be retried.
pub(crate) type OnRetry<'a> = &'a (dyn Fn(&Error) + Sync);

pub(crate) fn ignore(_: &Error) {}

/// Runs `attempt`, with the retries that this module's documentation describes.
pub(crate) async fn retry_before_reporting<T, F>(
    api: &ResourceClient,
    on_retry: OnRetry<'_>,
    attempt: impl Fn() -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let started = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(500));
    let mut loading = false;
    loop {
        let denial = match attempt().await {
            Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotServed) => {
                error
            }
            // Bad credentials cannot read `/readyz` either. The retry gets a token that was just rotated.
            Err(error) if error.kind() == ErrorKind::Unauthenticated => return attempt().await,
            other => return other,
        };
        let server = ask_readyz(api).await;
        if server == ReadyzAnswer::Ready {
            return attempt().await;
        }
        loading |= server == ReadyzAnswer::Loading;
        let pause = backoff.next_pause();
        // The retries end before the request's own deadline, which would turn a real 403 into a timeout.
        if started.elapsed() + pause >= MAX_ACCESS_RETRY.min(api.timeout / 2) {
            return Err(if loading {
                denial.recast(ErrorKind::Unavailable, "the API server is starting")
            } else {
                denial.with_signal(Signal::Unconfirmed)
            });
        }
        on_retry(&denial);
        tokio::time::sleep(pause).await;
    }
}

#[derive(PartialEq)]
enum ReadyzAnswer {
    Ready,
    /// The server says that it has not loaded its Roles yet. With many Roles, that takes longer than we retry.
    Loading,
    Unknown,
}

async fn ask_readyz(api: &ResourceClient) -> ReadyzAnswer {
    let call = api.endpoint.call("get", None, None);
    let ask = async {
        let request = Outgoing::get(&call, "/readyz")?;
        let response = request.send(&api.context, &call).await?;
        let passed = response.status().is_success();
        // The body is read to its end in any case, so that the connection serves the retry.
        let body = answer::read(&call, response, answer::MAX_TEXT).await?;
        Ok(if passed {
            ReadyzAnswer::Ready
        } else if memchr::memmem::find(&body, b"[-]informer-sync failed").is_some() {
            ReadyzAnswer::Loading
        } else {
            ReadyzAnswer::Unknown
        })
    };
    let timeout = READYZ_TIMEOUT.min(api.timeout / 4);
    let server = super::in_time(&call, timeout, ask).await;
    server.unwrap_or(ReadyzAnswer::Unknown)
}
