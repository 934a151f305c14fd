//! The kinds of error.

/// What went wrong. A *fatal* kind needs a person; a *transient* one may pass by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Fatal: a permission is missing. [`Error::fix`](crate::Error::fix) gives the RBAC manifest that grants it.
    Forbidden,
    /// Fatal: the server does not accept the credentials.
    Unauthenticated,
    /// Fatal: rejected by something other than the authorizer, such as a quota, an admission policy or a proxy.
    Rejected,
    /// Fatal: the server does not serve this API, for instance because a CRD is not installed.
    NotServed,
    /// Fatal: bad input, or an object that does not decode.
    Invalid,
    /// Fatal: the call is about a namespace outside the configured scope.
    OutOfScope,
    /// Fatal: the object belongs to someone else, and was left alone.
    NotOwned,
    /// Fatal: a safety check stopped the pass. The message says how to override it.
    Halted,
    /// Fatal: the task behind a gate has ended. Only this kind fails a liveness probe.
    Stopped,
    /// Transient: a cache has not synced yet.
    NotReady,
    /// Transient: another replica holds the Lease.
    NotLeader,
    /// Transient: no answer in time.
    Timeout,
    /// Transient: the object changed in the meantime.
    Conflict,
    /// Transient: the server is down, overloaded, or sent an answer that cannot be read.
    Unavailable,
    /// Transient: the API server says that the object does not exist.
    NotFound,
    /// Transient: a create found that the name is taken.
    AlreadyExists,
    /// Transient: your own code waits for something. See [`Error::blocked`](crate::Error::blocked).
    Blocked,
}

impl ErrorKind {
    /// Whether a person must act. Keep retrying at a slow pace even so: the error goes away once its cause has been
    /// removed.
    pub fn is_fatal(self) -> bool {
        !matches!(
            self,
            Self::NotReady
                | Self::NotLeader
                | Self::Timeout
                | Self::Conflict
                | Self::NotFound
                | Self::AlreadyExists
                | Self::Unavailable
                | Self::Blocked
        )
    }

    /// The kind in `snake_case`, as in metric labels and serialized reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Forbidden => "forbidden",
            Self::Unauthenticated => "unauthenticated",
            Self::Rejected => "rejected",
            Self::NotServed => "not_served",
            Self::Invalid => "invalid",
            Self::OutOfScope => "out_of_scope",
            Self::NotOwned => "not_owned",
            Self::Halted => "halted",
            Self::Stopped => "stopped",
            Self::NotReady => "not_ready",
            Self::NotLeader => "not_leader",
            Self::Timeout => "timeout",
            Self::Conflict => "conflict",
            Self::NotFound => "not_found",
            Self::AlreadyExists => "already_exists",
            Self::Unavailable => "unavailable",
            Self::Blocked => "blocked",
        }
    }
}
