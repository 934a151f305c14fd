//! Logs in and out, and leaves no token behind when a login gives up.
//!
//! A login takes these steps:
//!
//! 1. Send the login, and retry only after a failure that cannot have made a token
//!    (`request_token`).
//! 2. Wait until the agent accepts the new token (`barrier.rs`), and return the token.
//! 3. If that wait fails, times out or is aborted, log the token out (`clean_up`). If the caller
//!    drops the future instead, a spawned task logs the token out (`LogoutOnDrop`).

use std::{collections::BTreeMap, fmt, time::Duration};

use futures::future::{self, BoxFuture, FutureExt, Shared};
use http::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{sleep, sleep_until};

use super::{
    Consul, auth_method,
    barrier::{self, unless},
    request::{Caller, ConsulRequest},
};
use crate::{
    Error, ErrorKind, Result,
    internal::{
        backoff::Backoff,
        deadline,
        http::{RequestEffect, RequestFailure, trim_secret},
    },
    pods::PodRef,
};

/// How long each of the two cleanup steps may take after a login gives up: waiting for the answer
/// to a request that is in flight, and logging the token out.
const CLEAN_UP: Duration = Duration::from_secs(2);

/// The first pause before a login or a logout is sent again.
const FIRST_PAUSE: Duration = Duration::from_millis(100);

/// A future that completes when the login must stop. Several steps wait for the same future.
type StopSignal = Shared<BoxFuture<'static, ()>>;

/// What to log in with. Its `Debug` shows no secret.
#[must_use]
pub struct Login {
    auth_method: String,
    jwt: SecretString,
    meta: BTreeMap<String, String>,
    timeout: Duration,
    abort: StopSignal,
}

impl Login {
    /// A login with a service account's JWT. White space around it is ignored.
    pub fn new(auth_method: impl Into<String>, jwt: impl AsRef<str>) -> Self {
        Self {
            auth_method: auth_method.into(),
            jwt: trim_secret(jwt.as_ref()).into(),
            meta: BTreeMap::new(),
            timeout: Duration::from_secs(60),
            abort: future::pending().boxed().shared(),
        }
    }

    /// Records the pod in the token, so that a reaper can revoke the token when that pod is gone.
    pub fn pod(self, pod: &PodRef) -> Self {
        let login = self.meta("pod", pod.to_string());
        match pod.uid() {
            Some(uid) => login.meta("pod-uid", uid),
            None => login,
        }
    }

    /// Adds to the meta that Consul puts in the token's description.
    pub fn meta(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.meta.insert(key.into(), value.into());
        self
    }

    /// When to give up: after a minute by default. Cleaning up may take 4 s more.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Also gives up, and cleans up, when `signal` completes. Use this to handle SIGTERM.
    pub fn abort_on(mut self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.abort = signal.boxed().shared();
        self
    }

    /// Starts the clock. The signal completes at the timeout or the abort, whichever is first.
    fn give_up_signal(&self) -> StopSignal {
        let abort = self.abort.clone();
        let timeout = sleep_until(deadline::after(self.timeout));
        let signal = async move {
            unless(abort, timeout).await;
        };
        signal.boxed().shared()
    }
}

/// A token from [`Consul::login`]. Its `Debug` shows no secret.
#[derive(Clone, Debug)]
pub struct AclToken {
    accessor_id: String,
    secret: SecretString,
}

impl AclToken {
    /// The token's public ID, which names the token in lists and logs.
    pub fn accessor_id(&self) -> &str {
        &self.accessor_id
    }

    /// The secret ID, to send as `X-Consul-Token`.
    #[doc(alias = "secret_id")]
    pub fn expose_secret(&self) -> &str {
        self.secret.expose_secret()
    }
}

impl Consul {
    /// Logs in, and returns the token only when this agent resolves it. Another agent, or another
    /// server behind the same address, may still lag.
    ///
    /// A failure that cannot have made a token is tried again until the [timeout](Login::timeout):
    /// no leader, an agent that has not joined, a rate limit, or Consul failing to ask Kubernetes.
    ///
    /// # Errors
    ///
    /// A fatal error at once if Consul rejects the login; [`Timeout`](ErrorKind::Timeout) if the
    /// token has not reached the agent by the deadline. A token that is not returned is logged out.
    /// If the logout fails, or the answer to the login is lost, the message says so, and the token
    /// stays until a reaper revokes it.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future while it waits for the agent spawns a task that logs out. To be sure
    /// that nothing is left, use [`Login::abort_on`] and await the result.
    #[doc(alias = "authenticate")]
    pub async fn login(&self, login: Login) -> Result<AclToken> {
        auth_method::check_name(&login.auth_method)?;
        if login.jwt.expose_secret().is_empty() {
            return Err(Error::invalid("invalid JWT: it is empty"));
        }
        let give_up = login.give_up_signal();
        let token = self.request_token(&login, &give_up).await?;

        let guard = LogoutOnDrop::new(self, &token.secret);
        let Err(error) = barrier::wait(self, &token.secret, give_up).await else {
            guard.disarm();
            return Ok(token);
        };
        // The guard stays armed during the logout, since the logout can be cancelled too.
        let logged_out = self.clean_up(&token.secret).await;
        guard.disarm();
        match logged_out {
            Ok(()) => Err(error),
            Err(why) => {
                let message = format!("{error}; token {} is left behind: {why}", token.accessor_id);
                Err(Error::new(error.kind(), message))
            }
        }
    }

    /// Waits until this agent resolves a token that was obtained elsewhere.
    ///
    /// # Errors
    ///
    /// [`Unauthenticated`](ErrorKind::Unauthenticated) if the leader does not know the token
    /// either. [`Timeout`](ErrorKind::Timeout) if the leader knows the token, but the agent does
    /// not accept it within `timeout`.
    #[doc(alias = "barrier")]
    pub async fn wait_for_token(&self, secret: &str, timeout: Duration) -> Result<()> {
        let secret = parse_secret(secret)?;
        let give_up = sleep_until(deadline::after(timeout));
        barrier::wait(self, &secret, give_up).await
    }

    /// Destroys a token that came from a login. If the token is already gone, the result is `Ok`.
    ///
    /// # Errors
    ///
    /// [`Forbidden`](ErrorKind::Forbidden) for a token that no login made, or a transient error.
    pub async fn logout(&self, secret: &str) -> Result<()> {
        let secret = parse_secret(secret)?;
        let caller = Caller::Token(&secret);
        let call = ConsulRequest::new("log out", Method::POST, "/v1/acl/logout", caller);
        match self.send(call).await {
            Ok(_) => Ok(()),
            Err(failure) if failure.is_acl_not_found() => Ok(()),
            Err(failure) => Err(failure.error),
        }
    }

    /// Sends the login, and sends it again only after a failure that cannot have made a token.
    async fn request_token(&self, login: &Login, give_up: &StopSignal) -> Result<AclToken> {
        let what = format!("log in with auth method {:?}", login.auth_method);
        // The pods of a rollout start together, and the jitter spreads them under a rate limit.
        let mut backoff = Backoff::new(FIRST_PAUSE, Duration::from_secs(2)).with_jitter();
        loop {
            let body = json!({
                "AuthMethod": login.auth_method,
                "BearerToken": login.jwt.expose_secret(),
                "Meta": login.meta,
            });
            // Consul queues the logins of an auth method and serves five a second. Sending a login
            // again could make a second token, so the request has no timeout but the login's
            // deadline.
            let call = ConsulRequest::new(&what, Method::POST, "/v1/acl/login", Caller::Nobody)
                .timeout(Duration::MAX)
                .body(body, &login.jwt);
            // A login that is under way gets time to answer, so that its token can be logged out.
            let too_late = async {
                give_up.clone().await;
                sleep(CLEAN_UP).await;
            };
            let failure = match unless(too_late, self.send(call)).await {
                Some(Ok(body)) => return self.decode_token(&what, &body),
                Some(Err(failure)) => failure,
                None => {
                    let error = self.error(ErrorKind::Timeout, &what, "gave up with no answer");
                    RequestFailure::new(error, RequestEffect::Unknown)
                }
            };
            if failure.error.is_fatal() {
                return Err(failure.if_forbidden(&format!(
                    "Consul denies a login when no binding rule matches the service account, or \
                     when a rule names a role that does not exist; see `consul acl binding-rule \
                     list -method {}`",
                    login.auth_method
                )));
            }
            let RequestFailure { error, effect, .. } = failure;
            if effect == RequestEffect::Unknown {
                let message = format!("{error}; a token may have been made");
                return Err(Error::new(error.kind(), message));
            }
            let pause = sleep(backoff.next_pause());
            if unless(give_up.clone(), pause).await.is_none() {
                return Err(error.recast(ErrorKind::Timeout, "gave up"));
            }
        }
    }

    fn decode_token(&self, what: &str, body: &[u8]) -> Result<AclToken> {
        #[derive(Deserialize)]
        struct LoginResponse {
            #[serde(rename = "AccessorID")]
            accessor_id: String,
            #[serde(rename = "SecretID")]
            secret: String,
        }
        match serde_json::from_slice::<LoginResponse>(body) {
            Ok(answer) if !answer.secret.is_empty() => Ok(AclToken {
                accessor_id: answer.accessor_id,
                secret: answer.secret.into(),
            }),
            // serde's error could quote the secret, so it is not passed on.
            _ => Err(self.error(ErrorKind::Unavailable, what, "the answer holds no token")),
        }
    }

    /// Logs out a token that nobody will get, and tries again for a short while.
    async fn clean_up(&self, secret: &SecretString) -> Result<()> {
        let end = deadline::after(CLEAN_UP);
        let mut backoff = Backoff::new(FIRST_PAUSE, 2 * FIRST_PAUSE);
        let mut last_error = self.error(ErrorKind::Timeout, "log out", "no answer in time");
        while let Some(result) = deadline::before(end, self.logout(secret.expose_secret())).await {
            match result {
                Err(error) if !error.is_fatal() => last_error = error,
                done => return done,
            }
            sleep(backoff.next_pause()).await;
        }
        Err(last_error)
    }
}

/// Logs a token out if the login is cancelled before the token has been returned.
struct LogoutOnDrop<'a> {
    consul: &'a Consul,
    secret: Option<SecretString>,
}

impl<'a> LogoutOnDrop<'a> {
    fn new(consul: &'a Consul, secret: &SecretString) -> Self {
        Self {
            consul,
            secret: Some(secret.clone()),
        }
    }

    fn disarm(mut self) {
        self.secret = None;
    }
}

impl Drop for LogoutOnDrop<'_> {
    fn drop(&mut self) {
        let Some(secret) = self.secret.take() else {
            return;
        };
        // Outside a runtime nothing can be sent, and the token is left to a reaper.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let consul = self.consul.clone();
            runtime.spawn(async move { consul.clean_up(&secret).await });
        }
    }
}

fn parse_secret(text: &str) -> Result<SecretString> {
    match trim_secret(text) {
        // An empty token would be the anonymous one, which always resolves.
        "" => Err(Error::invalid("invalid token: it is empty")),
        secret => Ok(secret.into()),
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login")
            .field("auth_method", &self.auth_method)
            .field("meta", &self.meta)
            .finish_non_exhaustive()
    }
}
