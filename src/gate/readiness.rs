//! The state of a gate.

use std::{
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::{Instant, SystemTime},
};

use crate::{Access, Error, ErrorKind, Result, internal::telemetry::GateLevels};

/// The state of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Open: listed and watching, or leading.
    Ready,
    /// Open: the gate was ready, and has had a transient fault for less than the staleness limit.
    Degraded,
    /// Closed, but healthy: another replica leads. Reconcilers return at once; `/readyz` passes.
    Standby,
    /// Closed: not yet listed and watching. Reconcilers wait a bounded time.
    Syncing,
    /// Closed: there was a fatal error, such as a 403, or the data is too stale. Every waiter and
    /// reader gets the cause.
    Failed,
}

impl State {
    /// All states, from best to worst. A composite gate is in the worst state of its members.
    pub(crate) const ALL: [Self; 5] = [
        Self::Ready,
        Self::Degraded,
        Self::Standby,
        Self::Syncing,
        Self::Failed,
    ];

    pub(crate) fn worst(states: impl Iterator<Item = Self>) -> Self {
        let rank = |state: &Self| Self::ALL.iter().position(|it| it == state);
        states.max_by_key(rank).unwrap_or(Self::Ready)
    }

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

/// A gate's [`State`], the cause of that state, when the state began, and when the server was last
/// heard from. `Display` prints all this on one line, for a person.
#[derive(Clone, Debug)]
pub struct Readiness {
    state: State,
    cause: Option<Error>,
    since: Option<SystemTime>,
    last_contact: Option<SystemTime>,
    valid_until: Option<Instant>,
    term: Option<u64>,
    /// The permissions needed by the parts of the gate that are still syncing. Any of them may yet
    /// get a 403.
    untested: Vec<Arc<Access>>,
    /// How many times a part of the gate has opened. This reveals a recovery that `state` hides:
    /// when another part is still failed, or when the gate closed and opened between two checks.
    openings: u64,
    /// Whether this is the answer about a namespace that the gate does not watch.
    is_unwatched: bool,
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
    /// abandoned at the deadline, unless the gate names a [term](Self::in_term) and extends the
    /// deadline in time.
    #[must_use]
    pub fn until(mut self, deadline: Instant) -> Self {
        self.valid_until = Some(deadline);
        self
    }

    /// Names the *term* that this state belongs to: one unbroken stretch of leadership. Keep the
    /// same number while a lease is renewed in time, and never reuse the number once the lease has
    /// lapsed. Work that [`guarded`](super::guarded) or a [`Driver`](crate::Driver) began in one
    /// term is dropped when the gate names another term, or no term.
    #[must_use]
    pub fn in_term(mut self, term: u64) -> Self {
        self.term = Some(term);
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

    /// The term set with [`in_term`](Self::in_term). Compare terms only for equality.
    pub fn term(&self) -> Option<u64> {
        self.term
    }

    /// `Ok` if the gate is open.
    ///
    /// # Errors
    ///
    /// The cause, if the gate has failed; otherwise [`NotReady`](ErrorKind::NotReady) or
    /// [`NotLeader`](ErrorKind::NotLeader).
    pub fn check(&self) -> Result<()> {
        let closed = |kind: ErrorKind, text: &str| match &self.cause {
            Some(cause) if self.state == State::Failed => cause.clone(),
            Some(cause) => cause.recast(kind, text),
            None => Error::new(kind, text),
        };
        // This uses tokio's clock, so that the deadline also works in a test that has paused time.
        let has_passed = |deadline| tokio::time::Instant::now().into_std() >= deadline;
        let expired = self.valid_until.is_some_and(has_passed);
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
            term: None,
            untested: Vec::new(),
            openings: 0,
            is_unwatched: false,
        }
    }

    /// The state for a namespace that the gate does not watch. The gate is open for such a
    /// namespace.
    pub(crate) fn unwatched() -> Self {
        Self {
            is_unwatched: true,
            ..Self::ready()
        }
    }

    pub(crate) fn levels(&self) -> GateLevels {
        GateLevels {
            states: State::ALL.map(|it| (it.as_str(), it == self.state)),
            last_contact: self.last_contact,
        }
    }

    pub(crate) fn is_unwatched(&self) -> bool {
        self.is_unwatched
    }

    /// The namespaces that are still syncing, even if another namespace has failed. `None` is the
    /// whole cluster.
    pub(crate) fn syncing_parts(&self) -> impl Iterator<Item = Option<&str>> {
        self.untested.iter().map(|needs| needs.namespace())
    }

    /// Whether some part of the gate has recovered since it looked like `earlier`.
    pub(crate) fn has_recovered_since(&self, earlier: &Self) -> bool {
        let has_opened = self.state.is_open() && !earlier.state.is_open();
        // A composite gate that a user wrote does not count `openings`. When one of its parts
        // recovers, the only sign is that the gate reports a different cause.
        let has_other_cause = self.state == State::Failed
            && earlier.state == State::Failed
            && !self.same_as(earlier)
            && self.cause().map(Error::message) != earlier.cause().map(Error::message);
        has_opened || has_other_cause || self.openings != earlier.openings
    }

    pub(crate) fn with_last_contact(mut self, last_contact: Option<SystemTime>) -> Self {
        self.last_contact = last_contact;
        self
    }

    pub(crate) fn with_untested(mut self, needs: Arc<Access>) -> Self {
        self.untested = vec![needs];
        self
    }

    pub(crate) fn with_openings(mut self, openings: u64) -> Self {
        self.openings = openings;
        self
    }

    /// Whether the cause is a 403 whose RBAC manifest includes permissions that have not been tried
    /// yet.
    pub(super) fn manifest_is_provisional(&self) -> bool {
        self.cause().is_some_and(|cause| cause.user().is_some()) && !self.untested.is_empty()
    }

    /// Whether both states would look the same to a person. The message of a transient fault varies
    /// from try to try, so it is not compared.
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        let same_cause = match (self.cause(), other.cause()) {
            (Some(ours), Some(theirs)) if ours.is_fatal() || theirs.is_fatal() => {
                ours.message() == theirs.message()
                    && ours.missing_access() == theirs.missing_access()
            }
            (ours, theirs) => ours.is_some() == theirs.is_some(),
        };
        self.state == other.state && same_cause
    }

    /// Sets `since` for a readiness that replaces `previous`. If the state is unchanged, so is
    /// `since`.
    pub(crate) fn after(mut self, previous: Option<&Self>) -> Self {
        let unchanged = previous.filter(|it| it.state == self.state);
        let since = unchanged.and_then(Self::since);
        self.since = Some(since.unwrap_or_else(SystemTime::now));
        self
    }

    /// The state of a gate that has all of `members`.
    pub(crate) fn all(members: impl IntoIterator<Item = Self>) -> Self {
        let mut members: Vec<Self> = members.into_iter().collect();
        if members.len() == 1 {
            return members.remove(0);
        }
        let state = State::worst(members.iter().map(Self::state));
        let deciding = || members.iter().filter(|it| it.state == state);

        // The composite became ready when its last member did. It entered any other state when its
        // first member did.
        let entered = deciding().filter_map(Self::since);
        let since = match state {
            State::Ready => entered.max(),
            _ => entered.min(),
        };
        let untested: Vec<_> = members.iter().flat_map(|it| it.untested.clone()).collect();
        // The RBAC manifest in the error should work the first time, so it also grants the
        // permissions that have not been tried yet.
        let cause = Error::worst(deciding().filter_map(Self::cause))
            .map(|cause| cause.also_missing(untested.iter().map(|it| Access::clone(it))));
        Self {
            state,
            cause,
            since,
            last_contact: members.iter().filter_map(Self::last_contact).min(),
            valid_until: members.iter().filter_map(Self::valid_until).min(),
            term: joint_term(members.iter().filter_map(Self::term).collect()),
            untested,
            openings: members.iter().map(|it| it.openings).sum(),
            is_unwatched: members.iter().any(|it| it.is_unwatched),
        }
    }
}

/// A number that changes when any of `terms` does.
fn joint_term(mut terms: Vec<u64>) -> Option<u64> {
    // One Lease may have been added twice: directly, and as a part of a context.
    terms.dedup();
    match terms[..] {
        [] => None,
        [term] => Some(term),
        _ => Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(terms)),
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
        if let Some(cause) = self.cause() {
            write!(f, ": {}", cause.message())?;
        }
        Ok(())
    }
}
