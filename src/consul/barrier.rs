//! The login barrier: waits until the agent accepts a new token.
//!
//! An agent that asks a lagging server about a new token caches "not found" for its token TTL, and
//! nothing clears that. So the barrier repeats these steps:
//!
//! 1. Read `/v1/acl/token/self?stale`. The agent forwards this to the same server, and does not
//!    cache the result.
//! 2. If that server does not know the token, ask the leader, to distinguish replication lag from a
//!    bad token. Pause, and go back to step 1. Give up once the leader has denied the token for a
//!    second.
//! 3. If that server knows the token, make one call that puts the token in the agent's cache.

use std::{pin::pin, time::Duration};

use http::Method;
use secrecy::SecretString;
use tokio::time::{Instant, sleep};

use super::{
    Consul,
    request::{Caller, ConsulRequest},
};
use crate::{
    ErrorKind, Result,
    internal::{backoff::Backoff, http::RequestFailure},
};

const WHAT: &str = "wait for the token";

/// A call that the agent answers itself, and for which it caches the token.
const AGENT_CALL: &str = "/v1/agent/services";

/// How long the leader must keep denying a token before the token counts as invalid. A token from
/// the primary datacenter has to be replicated to this datacenter first.
const DENIED_AFTER: Duration = Duration::from_secs(1);

/// How far a new token has been replicated.
enum TokenProgress {
    /// The agent accepts the token.
    Accepted,
    /// The token exists. The text says why the agent does not accept it yet.
    Lagging(&'static str),
    /// Not even the leader knows the token.
    Denied,
}

/// Polls until the agent accepts `secret`, the leader has clearly denied it, or `give_up` ends.
pub(super) async fn wait(
    consul: &Consul,
    secret: &SecretString,
    give_up: impl Future<Output = ()>,
) -> Result<()> {
    let mut give_up = pin!(give_up);
    // A follower lags by tens of milliseconds, so the pauses start short and grow slowly.
    let mut backoff =
        Backoff::new(Duration::from_millis(5), Duration::from_millis(500)).with_factor(1.3);
    let mut last_error = consul.error(ErrorKind::Timeout, WHAT, "gave up with no answer");
    let mut denied_since = None;
    let mut timeout = consul.0.timeout;

    while let Some(progress) = unless(&mut give_up, progress(consul, secret, timeout)).await {
        match progress {
            Ok(TokenProgress::Accepted) => return Ok(()),
            Ok(TokenProgress::Lagging(why)) => {
                last_error = consul.error(ErrorKind::Timeout, WHAT, why);
                denied_since = None;
            }
            Ok(TokenProgress::Denied) => {
                let why = "the token is invalid: even the leader does not know it";
                last_error = consul.error(ErrorKind::Unauthenticated, WHAT, why);
                if denied_since.get_or_insert_with(Instant::now).elapsed() >= DENIED_AFTER {
                    break;
                }
            }
            Err(error) if error.is_fatal() => return Err(error),
            Err(error) => {
                // The connection may be dead, and then a new request helps. Or the agent may be
                // slow, and then the same timeout would cut every request short. So retry with a
                // longer timeout.
                if error.kind() == ErrorKind::Timeout {
                    timeout = timeout.saturating_mul(2);
                }
                last_error = error.recast(ErrorKind::Timeout, "gave up");
            }
        }
        let pause = sleep(backoff.next_pause());
        if unless(&mut give_up, pause).await.is_none() {
            break;
        }
    }
    Err(last_error)
}

async fn progress(
    consul: &Consul,
    secret: &SecretString,
    timeout: Duration,
) -> Result<TokenProgress> {
    let get = |path| {
        ConsulRequest::new("check the token", Method::GET, path, Caller::Token(secret))
            .timeout(timeout)
    };

    // The agent resolves tokens in its own datacenter, wherever they were made.
    let agents_server = get("/v1/acl/token/self")
        .param("stale", "true")
        .in_agents_datacenter();
    if !is_resolved(consul, agents_server).await? {
        let leader = get("/v1/acl/token/self").param("consistent", "true");
        return Ok(if is_resolved(consul, leader).await? {
            TokenProgress::Lagging("not replicated yet to the server that this agent asks")
        } else {
            TokenProgress::Denied
        });
    }

    // The agent's server knows the token, so the agent can no longer cache a miss. This call puts
    // the token in the agent's cache, where it stays even if the agent switches to a server that
    // lags.
    let agent = get(AGENT_CALL).in_agents_datacenter();
    Ok(if is_resolved(consul, agent).await? {
        TokenProgress::Accepted
    } else {
        TokenProgress::Lagging("the agent has cached a miss, which lasts for its token TTL")
    })
}

/// Whether the agent or server that answers `call` knows the token that the call carries.
async fn is_resolved(consul: &Consul, call: ConsulRequest<'_>) -> Result<bool> {
    let is_agent_call = call.path == AGENT_CALL;
    match consul.stream(call, |_unread| Ok(())).await {
        Ok(()) => Ok(true),
        Err(failure) if failure.is_acl_not_found() => Ok(false),
        // Consul can deny a permission only to a token that it has found.
        Err(failure) if failure.error.kind() == ErrorKind::Forbidden => Ok(true),
        Err(failure) if is_agent_call && is_about_the_partition(consul, &failure) => Ok(true),
        Err(failure) => Err(failure.error),
    }
}

/// With no client agents a server answers, and a server is always in the partition `default`. It
/// rejects an agent call for another partition, but only after it has resolved the token.
fn is_about_the_partition(consul: &Consul, failure: &RequestFailure) -> bool {
    failure.code() == Some(400) && (!consul.0.partition.is_empty() || failure.says("partition"))
}

/// Runs `work`, unless `stop` comes first.
pub(super) async fn unless<T>(
    stop: impl Future<Output = ()>,
    work: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        biased;
        () = stop => None,
        value = work => Some(value),
    }
}
