//! The login barrier.
//!
//! An agent that asks a lagging server about a new token caches "not found" for its token TTL, and
//! nothing clears that. `/v1/acl/token/self?stale` asks the same server, and is not cached.

use std::{collections::BTreeMap, fmt, pin::pin, time::Duration};

use futures::future::{self, BoxFuture, FutureExt, Shared};
use http::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::{
    Call, Caller, Consul,
    answer::{Failure, Fate},
    store::check_auth_method,
    trimmed,
};
use crate::{Error, ErrorKind, Result, internal::deadline, pods::PodRef};

/// How long giving up may take: to hear of a token that is on its way, and then to log it out.
const CLEAN_UP: Duration = Duration::from_secs(2);

/// How long the leader must deny a token before we believe it. A token from the primary
/// datacenter has to be replicated to this one first.
const REFUSED_AFTER: Duration = Duration::from_secs(1);

/// What to log in with. Its `Debug` shows no secret.
#[must_use]
pub struct Login {
    auth_method: String,
    jwt: SecretString,
    meta: BTreeMap<String, String>,
    timeout: Duration,
    abort: Shared<BoxFuture<'static, ()>>,
}

impl Login {
    /// A login with a service account's JWT. White space around it is ignored.
    pub fn new(auth_method: impl Into<String>, jwt: impl AsRef<str>) -> Self {
        let (jwt, abort) = (
            trimmed(jwt.as_ref()).into(),
            future::pending().boxed().shared(),
        );
        Self {
            auth_method: auth_method.into(),
            jwt,
            meta: BTreeMap::new(),
            timeout: Duration::from_secs(60),
            abort,
        }
    }

    /// Records whose token it is, so that a reaper can revoke it when that pod is gone.
    pub fn pod(self, pod: &PodRef) -> Self {
        pod.uid()
            .into_iter()
            .fold(self.meta("pod", pod.to_string()), |login, uid| {
                login.meta("pod-uid", uid)
            })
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

    /// Also gives up, and cleans up, when `signal` completes: for a process that is told to end.
    pub fn abort_on(mut self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.abort = signal.boxed().shared();
        self
    }
}

/// A token from [`Consul::login`]. Its `Debug` shows no secret.
#[derive(Clone, Debug)]
pub struct AclToken {
    accessor_id: String,
    secret: SecretString,
}

impl AclToken {
    /// The public half, which names the token in lists and logs.
    pub fn accessor_id(&self) -> &str {
        &self.accessor_id
    }

    /// The secret ID, to send as `X-Consul-Token`.
    pub fn expose_secret(&self) -> &str {
        self.secret.expose_secret()
    }
}

impl Consul {
    /// Logs in, and returns the token only when this agent resolves it.
    ///
    /// # Errors
    ///
    /// A fatal error at once if the login is refused; [`Timeout`](ErrorKind::Timeout) if the token
    /// has not reached the agent by the deadline. A token that is not returned is logged out. If
    /// that fails, or the answer to the login is lost, the message says so, and the token stays until
    /// a reaper revokes it.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future while it waits for the agent spawns a task that logs out. To be sure
    /// that nothing is left, use [`Login::abort_on`] and await the result.
    pub async fn login(&self, login: Login) -> Result<AclToken> {
        check_auth_method(&login.auth_method)?;
        if login.jwt.expose_secret().is_empty() {
            return Err(Error::invalid("invalid JWT: it is empty"));
        }
        let (abort, end) = (login.abort.clone(), deadline::after(login.timeout));
        let give_up = future::select(abort, tokio::time::sleep_until(end).boxed())
            .map(drop)
            .boxed()
            .shared();
        let token = self.obtain(&login, give_up.clone()).await?;

        let mut unreturned = Unreturned(Some((self.clone(), token.secret.clone())));
        let Err(error) = self.barrier(&token.secret, give_up).await else {
            unreturned.0 = None;
            return Ok(token);
        };
        let cleaned = self.discard(&token.secret).await;
        unreturned.0 = None;
        Err(match cleaned {
            Ok(()) => error,
            Err(why) => Error::new(
                error.kind(),
                format!("{error}; token {} is left behind: {why}", token.accessor_id),
            ),
        })
    }

    /// Waits until this agent resolves a token that was obtained elsewhere.
    ///
    /// # Errors
    ///
    /// [`Unauthenticated`](ErrorKind::Unauthenticated) if the leader does not know the token either;
    /// [`Timeout`](ErrorKind::Timeout) if it does, but the agent does not within `timeout`.
    pub async fn wait_for_token(&self, secret: &str, timeout: Duration) -> Result<()> {
        self.barrier(
            &secret_of(secret)?,
            tokio::time::sleep_until(deadline::after(timeout)),
        )
        .await
    }

    /// Destroys a token that came from a login. One that is already gone is `Ok`.
    ///
    /// # Errors
    ///
    /// [`Forbidden`](ErrorKind::Forbidden) for a token that no login made, or a transient error.
    pub async fn logout(&self, secret: &str) -> Result<()> {
        let secret = secret_of(secret)?;
        match self
            .send(Call::new(
                "log out",
                Method::POST,
                "/v1/acl/logout",
                Caller::Token(&secret),
            ))
            .await
        {
            Err(failure) if !failure.is_acl_not_found() => Err(failure.error),
            _ => Ok(()),
        }
    }

    /// Tries again only after a failure that cannot have made a token.
    async fn obtain(
        &self,
        login: &Login,
        give_up: impl Future<Output = ()> + Clone,
    ) -> Result<AclToken> {
        let what = format!("log in with auth method {:?}", login.auth_method);
        let mut pause = Duration::from_millis(100);
        loop {
            let body = json!({"AuthMethod": login.auth_method, "BearerToken": login.jwt.expose_secret(), "Meta": login.meta});
            let call = Call {
                body: Some((body, &login.jwt)),
                ..Call::new(&what, Method::POST, "/v1/acl/login", Caller::Nobody)
            };
            let too_late = give_up.clone().then(|()| tokio::time::sleep(CLEAN_UP));
            let failure = match unless(too_late, self.send(call)).await {
                Some(Ok(body)) => return self.issued(&what, &body),
                Some(Err(failure)) => failure,
                None => Failure::new(
                    self.error(ErrorKind::Timeout, &what, "gave up with no answer"),
                    Fate::Unknown,
                ),
            };
            if failure.error.is_fatal() {
                return Err(failure.error);
            }
            if failure.fate == Fate::Unknown {
                return Err(Error::new(
                    failure.error.kind(),
                    format!("{}; a token may have been made", failure.error),
                ));
            }
            if unless(
                give_up.clone(),
                tokio::time::sleep(pause.mul_f32(1.0 + fastrand::f32())),
            )
            .await
            .is_none()
            {
                return Err(failure.error.recast(ErrorKind::Timeout, "gave up"));
            }
            pause = (pause * 2).min(Duration::from_secs(2));
        }
    }

    fn issued(&self, what: &str, body: &[u8]) -> Result<AclToken> {
        #[derive(Deserialize)]
        struct Issued {
            #[serde(rename = "AccessorID")]
            accessor_id: String,
            #[serde(rename = "SecretID")]
            secret: String,
        }
        let issued = serde_json::from_slice::<Issued>(body)
            .ok()
            .filter(|it| !it.secret.is_empty());
        let issued = issued
            .ok_or_else(|| self.error(ErrorKind::Unavailable, what, "the answer holds no token"))?;
        Ok(AclToken {
            accessor_id: issued.accessor_id,
            secret: issued.secret.into(),
        })
    }

    async fn barrier(
        &self,
        secret: &SecretString,
        give_up: impl Future<Output = ()>,
    ) -> Result<()> {
        const WHAT: &str = "wait for the token";
        let mut give_up = pin!(give_up);
        let mut why = self.error(ErrorKind::Timeout, WHAT, "gave up with no answer");
        let mut denied_since: Option<Instant> = None;
        let mut pause = Duration::from_millis(5);
        loop {
            match unless(&mut give_up, self.progress(secret)).await {
                None => return Err(why),
                Some(Ok(Progress::Resolved)) => return Ok(()),
                Some(Ok(Progress::Lagging(how))) => {
                    (why, denied_since) = (self.error(ErrorKind::Timeout, WHAT, how), None)
                }
                Some(Ok(Progress::Denied)) => {
                    why = self.error(
                        ErrorKind::Unauthenticated,
                        WHAT,
                        "really refused: the leader does not know it",
                    );
                    if denied_since.get_or_insert_with(Instant::now).elapsed() >= REFUSED_AFTER {
                        return Err(why);
                    }
                }
                Some(Err(error)) if error.is_fatal() => return Err(error),
                Some(Err(error)) => why = error.recast(ErrorKind::Timeout, "gave up"),
            }
            if unless(&mut give_up, tokio::time::sleep(pause))
                .await
                .is_none()
            {
                return Err(why);
            }
            pause = pause.mul_f32(1.3).min(Duration::from_millis(500));
        }
    }

    async fn progress(&self, secret: &SecretString) -> Result<Progress> {
        let ask = |path, params, local| Call {
            params,
            local,
            ..Call::new("check the token", Method::GET, path, Caller::Token(secret))
        };
        // The agent resolves tokens in its own datacenter, wherever they were made.
        if !self
            .knows(ask("/v1/acl/token/self", &[("stale", "true")], true))
            .await?
        {
            let on_leader = self
                .knows(ask("/v1/acl/token/self", &[("consistent", "true")], false))
                .await?;
            return Ok(if on_leader {
                Progress::Lagging("not replicated yet to the server that this agent asks")
            } else {
                Progress::Denied
            });
        }
        // Now that it is safe, put the token in the agent's cache, where it survives a change of server.
        Ok(
            match self.knows(ask("/v1/agent/services", &[], true)).await? {
                true => Progress::Resolved,
                false => {
                    Progress::Lagging("the agent has cached a miss, which lasts for its token TTL")
                }
            },
        )
    }

    async fn knows(&self, call: Call<'_>) -> Result<bool> {
        match self.send(call).await {
            Ok(_) => Ok(true),
            Err(failure) if failure.is_acl_not_found() => Ok(false),
            // Only a token that was resolved can be found wanting.
            Err(failure) if failure.error.kind() == ErrorKind::Forbidden => Ok(true),
            Err(failure) => Err(failure.error),
        }
    }

    async fn discard(&self, secret: &SecretString) -> Result<()> {
        let end = deadline::after(CLEAN_UP);
        let mut last = self.error(ErrorKind::Timeout, "log out", "no answer in time");
        while let Some(result) = deadline::before(end, self.logout(secret.expose_secret())).await {
            match result {
                Err(error) if !error.is_fatal() => last = error,
                done => return done,
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(last)
    }
}

enum Progress {
    Resolved,
    Lagging(&'static str),
    Denied,
}

/// Logs out a token whose login was cancelled.
struct Unreturned(Option<(Consul, SecretString)>);

impl Drop for Unreturned {
    fn drop(&mut self) {
        if let (Some((consul, secret)), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { consul.discard(&secret).await });
        }
    }
}

/// An empty token would be the anonymous one, which always resolves.
fn secret_of(text: &str) -> Result<SecretString> {
    Some(trimmed(text))
        .filter(|it| !it.is_empty())
        .map(SecretString::from)
        .ok_or_else(|| Error::invalid("invalid token: it is empty"))
}

/// Runs `work`, unless `stop` comes first.
async fn unless<T>(stop: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = stop => None,
        value = work => Some(value),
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
