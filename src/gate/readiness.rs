use std::{
    fmt,
    time::{Instant, SystemTime},
};

use crate::{Error, ErrorKind, Result};

/// The state of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Open: listed and watching, or leading.
    Ready,
    /// Open: it was ready, and a transient fault has lasted less than the staleness limit.
    Degraded,
    /// Closed, but healthy: another replica leads. Reconcilers return at once; `/readyz` passes.
    Standby,
    /// Closed: not yet listed and watching. Reconcilers wait a bounded time.
    Syncing,
    /// Closed: a fatal answer, or too stale. Every waiter and reader gets the cause.
    Failed,
}

impl State {
    /// Best first. A composite takes the last that any member is in.
    pub(crate) const ALL: [Self; 5] = [
        Self::Ready,
        Self::Degraded,
        Self::Standby,
        Self::Syncing,
        Self::Failed,
    ];

    /// Whether reads are answered and reconcilers run.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Ready | Self::Degraded)
    }

    /// The state in lower case, as in logs and metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Degraded => "degraded",
            Self::Standby => "standby",
            Self::Syncing => "syncing",
            Self::Failed => "failed",
        }
    }
}

/// A gate's [`State`], its cause, since when it holds, and when the server was last heard from.
/// `Display` puts that on one line, for a person.
#[derive(Clone, Debug)]
pub struct Readiness {
    state: State,
    cause: Option<Error>,
    since: Option<SystemTime>,
    last_contact: Option<SystemTime>,
    valid_until: Option<Instant>,
}

impl Readiness {
    /// [`State::Ready`].
    pub fn ready() -> Self {
        Self::new(State::Ready, None)
    }

    /// [`State::Degraded`].
    pub fn degraded(cause: Error) -> Self {
        Self::new(State::Degraded, Some(cause))
    }

    /// [`State::Standby`].
    pub fn standby() -> Self {
        Self::new(State::Standby, None)
    }

    /// [`State::Syncing`].
    pub fn syncing() -> Self {
        Self::new(State::Syncing, None)
    }

    /// [`State::Failed`].
    pub fn failed(cause: Error) -> Self {
        Self::new(State::Failed, Some(cause))
    }

    /// Limits an open state to a deadline, as a lease does. A write that this gate lets through is
    /// abandoned at the deadline, retries included.
    #[must_use]
    pub fn until(mut self, deadline: Instant) -> Self {
        self.valid_until = Some(deadline);
        self
    }

    /// The state.
    pub fn state(&self) -> State {
        self.state
    }

    /// Why the gate is not [`Ready`](State::Ready). A gate that is syncing has a cause once a try
    /// has failed.
    pub fn cause(&self) -> Option<&Error> {
        self.cause.as_ref()
    }

    /// When the gate entered this state, if it keeps track.
    pub fn since(&self) -> Option<SystemTime> {
        self.since
    }

    /// When the gate was last known to be up to date with its server, if ever.
    pub fn last_contact(&self) -> Option<SystemTime> {
        self.last_contact
    }

    /// The deadline set with [`until`](Self::until).
    pub fn valid_until(&self) -> Option<Instant> {
        self.valid_until
    }

    /// `Ok` if the gate is open.
    ///
    /// # Errors
    ///
    /// The cause if it has failed; otherwise [`NotReady`](ErrorKind::NotReady) or
    /// [`NotLeader`](ErrorKind::NotLeader).
    pub fn check(&self) -> Result<()> {
        let closed = |kind: ErrorKind, text: &str| match &self.cause {
            Some(cause) if self.state == State::Failed => cause.clone(),
            Some(cause) => cause.recast(kind, text),
            None => Error::new(kind, text),
        };
        let expired = self
            .valid_until
            .is_some_and(|deadline| tokio::time::Instant::now().into_std() >= deadline);
        match self.state {
            State::Syncing | State::Failed => Err(closed(ErrorKind::NotReady, "not synced yet")),
            State::Standby => Err(closed(
                ErrorKind::NotLeader,
                "this replica is not the leader",
            )),
            _ if expired => Err(closed(ErrorKind::NotLeader, "the lease has run out")),
            State::Ready | State::Degraded => Ok(()),
        }
    }

    pub(crate) fn new(state: State, cause: Option<Error>) -> Self {
        Self {
            state,
            cause,
            since: None,
            last_contact: None,
            valid_until: None,
        }
    }

    pub(crate) fn with_last_contact(mut self, last_contact: Option<SystemTime>) -> Self {
        self.last_contact = last_contact;
        self
    }

    /// Whether a person would see the same thing in both. The wording of a transient fault varies
    /// from try to try, and is no news.
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        fn news(it: &Readiness) -> Option<Option<(&str, &[crate::Access])>> {
            it.cause().map(|cause| {
                cause
                    .is_fatal()
                    .then(|| (cause.message(), cause.missing_access()))
            })
        }
        self.state == other.state && news(self) == news(other)
    }

    /// Takes the place of `previous`, whose `since` holds while the state does.
    pub(crate) fn after(mut self, previous: Option<&Self>) -> Self {
        let held = previous
            .filter(|it| it.state == self.state)
            .and_then(Self::since);
        self.since = held.or_else(|| Some(SystemTime::now()));
        self
    }

    /// The state of a gate that has all of `members`.
    pub(crate) fn all(members: impl IntoIterator<Item = Self>) -> Self {
        let members: Vec<Self> = members.into_iter().collect();
        let present = |state: &State| members.iter().any(|it| it.state == *state);
        let state = State::ALL
            .into_iter()
            .rfind(present)
            .unwrap_or(State::Ready);
        let deciding = || members.iter().filter(|it| it.state == state);
        let since = deciding().filter_map(Self::since);
        Self {
            state,
            cause: Error::worst(deciding().filter_map(Self::cause)),
            since: if state == State::Ready {
                since.max()
            } else {
                since.min()
            },
            last_contact: members.iter().filter_map(Self::last_contact).min(),
            valid_until: members.iter().filter_map(Self::valid_until).min(),
        }
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = |time: SystemTime| time.elapsed().unwrap_or_default().as_secs();
        f.write_str(self.state.as_str())?;
        if let Some(since) = self.since {
            write!(f, " for {}s", seconds(since))?;
        }
        if let Some(contact) = self.last_contact {
            write!(f, ", last contact {}s ago", seconds(contact))?;
        }
        self.cause()
            .map_or(Ok(()), |cause| write!(f, ": {}", cause.message()))
    }
}
