//! The one error type.

mod kind;

use std::{error::Error as StdError, fmt, ops::Deref, sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube_runtime::controller::Action;

pub use self::kind::ErrorKind;
use crate::{Access, Manifest, Report, internal::condition::condition};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a server's answer means beyond its kind, for the callers that act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// An object has gone or appeared since one of our writes was decided on. Like a conflict, this
    /// says nothing about the object that is being reconciled.
    Race,
    /// The resource version has expired, so the caller must list again.
    Expired,
    /// The server asks for less traffic.
    Throttled,
    /// The namespace is missing or terminating.
    NamespaceClosed,
    /// A rejection that `/readyz` did not confirm, so it may come from an API server that is still starting.
    Unconfirmed,
    /// A watched namespace is being deleted, so a manifest with a Role in it could not be applied.
    NamespaceDeleted,
}

/// The user's own reason for ending a reconcile.
#[derive(Debug)]
pub(crate) struct Blocked {
    pub reason: String,
    pub retry_in: Duration,
}

/// A complaint of the API server's own validation about one field.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cause {
    /// A path such as `spec.ports[1].name`.
    pub field: String,
    pub message: String,
}

/// The error of every call in this crate. It is cheap to clone, and holds no secret.
///
/// `Display` gives the [`message`](Self::message), followed by the [RBAC manifest](Self::fix) if a permission is
/// missing.
///
/// ```
/// use kube_steady::{Error, ErrorKind};
///
/// let io = std::io::Error::other("connection refused");
/// let error = Error::new(ErrorKind::Unavailable, "cannot reach Vault").with_source(io);
/// assert_eq!(error.to_string(), "cannot reach Vault: connection refused");
/// assert!(!error.is_fatal());
/// ```
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Inner>);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}{}", self.manifest_text())]
struct Inner {
    kind: ErrorKind,
    message: String,
    source: Option<SharedSource>,
    user: Option<String>,
    missing: Vec<Access>,
    signal: Option<Signal>,
    causes: Vec<Cause>,
    retry_after: Option<Duration>,
    report: Option<Report>,
    blocked: Option<Arc<Blocked>>,
}

impl Inner {
    fn manifest(&self) -> Option<Manifest> {
        let user = self.user.as_ref()?;
        Some(Manifest::for_user(user, self.missing.clone()))
    }

    fn manifest_text(&self) -> String {
        let Some(manifest) = self.manifest() else {
            return String::new();
        };
        let manifest = manifest.to_string();
        format!("\ngrant it with this manifest:\n{}", manifest.trim_end())
    }
}

/// A shared cause. `Arc` implements `Error` itself, so without this wrapper `source()` would return the `Arc`, and
/// callers could not downcast the cause.
#[derive(Clone, Debug)]
struct SharedSource(Arc<dyn StdError + Send + Sync>);

impl Deref for SharedSource {
    type Target = dyn StdError + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

/// `error`, its source, and so on. It is bounded, in case the chain is a cycle.
pub(crate) fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |it| (*it).source()).take(32)
}

impl Error {
    /// An error of any kind, for implementers of this crate's traits. Keep secrets out of `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Inner {
            kind,
            message: message.into(),
            source: None,
            user: None,
            missing: Vec::new(),
            signal: None,
            causes: Vec::new(),
            retry_after: None,
            report: None,
            blocked: None,
        }))
    }

    /// Adds the underlying error. Its root cause is appended to the message.
    #[must_use]
    pub fn with_source(self, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let source: Arc<dyn StdError + Send + Sync> = source.into().into();
        let root = chain(&*source).last();
        let root = root.map(ToString::to_string).unwrap_or_default();
        self.edit(|inner| {
            inner.message = format!("{}: {root}", inner.message);
            inner.source = Some(SharedSource(source));
        })
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether a person must act. See [`ErrorKind`].
    pub fn is_fatal(&self) -> bool {
        self.kind().is_fatal()
    }

    /// Whether an object has changed, gone or appeared since it was observed.
    pub(crate) fn is_race(&self) -> bool {
        self.kind() == ErrorKind::Conflict || self.signal() == Some(Signal::Race)
    }

    /// The error without its manifest, for a log line or a status.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The permissions to grant: the permission that was denied, and the others that the same component needs next. The
    /// list is empty unless the Kubernetes authorizer denied the request.
    pub fn missing_access(&self) -> &[Access] {
        &self.0.missing
    }

    /// The user that the Kubernetes authorizer denied.
    pub fn user(&self) -> Option<&str> {
        self.0.user.as_deref()
    }

    /// The Roles and bindings that grant [`missing_access`](Self::missing_access) to the
    /// [`user`](Self::user).
    pub fn fix(&self) -> Option<Manifest> {
        self.0.manifest()
    }

    /// What the pass had done when it failed. Every error from a reconciler has one.
    pub fn report(&self) -> Option<&Report> {
        self.0.report.as_ref()
    }

    /// What an `error_policy` should return: try again in 30 s after a fatal error, in 1 s after a
    /// conflict, and in 5 s otherwise; sooner if the [`report`](Self::report) has work due, and no
    /// sooner than the server's `Retry-After`. A [`blocked`](Self::blocked) error has its own time.
    pub fn action(&self) -> Action {
        let pace = Duration::from_secs(match self.kind() {
            _ if self.is_race() => 1,
            kind if kind.is_fatal() => 30,
            _ => 5,
        });
        let pace = self.0.blocked.as_ref().map_or(pace, |it| it.retry_in);
        let due = self.report().and_then(Report::requeue_after);
        let delay = due.map_or(pace, |due| due.min(pace));
        Action::requeue(delay.max(self.retry_after().unwrap_or_default()))
    }

    /// A `False` status condition of this type, whose reason is the kind, or the reason given to
    /// [`blocked`](Self::blocked).
    ///
    /// Pass the object's current conditions: `lastTransitionTime` moves only when the status does,
    /// so that writing the result does not trigger another reconcile.
    pub fn condition(
        &self,
        type_: &str,
        generation: Option<i64>,
        current: &[Condition],
    ) -> Condition {
        condition(
            type_,
            "False",
            self.0
                .blocked
                .as_ref()
                .map_or(self.kind().as_str(), |it| &it.reason),
            self.message(),
            generation,
            current,
        )
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn denied(self, user: &str, missing: impl IntoIterator<Item = Access>) -> Self {
        let named = self.edit(|inner| inner.user = Some(user.to_owned()));
        named.lacking(missing)
    }

    /// Adds missing permissions, for a 403 that may not name the user.
    pub(crate) fn lacking(self, missing: impl IntoIterator<Item = Access>) -> Self {
        self.edit(|inner| inner.missing = Access::merge(inner.missing.drain(..).chain(missing)))
    }

    fn is_denial(&self) -> bool {
        self.user().is_some() || !self.missing_access().is_empty()
    }

    /// If this is a 403, adds `more` to its RBAC manifest, so that applying the manifest once is enough.
    pub(crate) fn also_missing(self, more: impl IntoIterator<Item = Access>) -> Self {
        if !self.is_denial() {
            return self;
        }
        self.lacking(more)
    }

    /// If this is a 403, replaces the permissions in its RBAC manifest. This is for a component that needs less than
    /// the whole resource.
    pub(crate) fn only_missing(self, exact: Vec<Access>) -> Self {
        if !self.is_denial() {
            return self;
        }
        self.edit(|inner| inner.missing.clear()).lacking(exact)
    }

    pub(crate) fn signal(&self) -> Option<Signal> {
        self.0.signal
    }

    pub(crate) fn with_signal(self, signal: Signal) -> Self {
        self.edit(|inner| inner.signal = Some(signal))
    }

    /// The fields that the API server's own validation has rejected. A rejection by a webhook or an admission policy
    /// has no causes.
    pub(crate) fn causes(&self) -> &[Cause] {
        &self.0.causes
    }

    pub(crate) fn with_causes(self, causes: Vec<Cause>) -> Self {
        self.edit(|inner| inner.causes = causes)
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    pub(crate) fn with_retry_after(self, retry_after: Option<Duration>) -> Self {
        self.edit(|inner| inner.retry_after = retry_after)
    }

    pub(crate) fn blocked_by(&self) -> Option<Arc<Blocked>> {
        self.0.blocked.clone()
    }

    pub(crate) fn with_blocked(self, blocked: Arc<Blocked>) -> Self {
        self.edit(|inner| inner.blocked = Some(blocked))
    }

    pub(crate) fn with_report(self, report: Report) -> Self {
        self.edit(|inner| inner.report = Some(report))
    }

    /// Another kind and wording for the same cause.
    pub(crate) fn recast(&self, kind: ErrorKind, prefix: &str) -> Self {
        Self::new(kind, format!("{prefix}: {}", self.message()))
            .with_retry_after(self.retry_after())
    }

    /// The same error, with more words in front.
    pub(crate) fn prefixed(&self, prefix: &str) -> Self {
        self.clone()
            .edit(|inner| inner.message = format!("{prefix}: {}", inner.message))
    }

    /// If a permission is missing within a namespace, adds the advice that the Role may have been deleted with that
    /// namespace.
    pub(crate) fn with_namespace_advice(self) -> Self {
        const ADVICE: &str = "If the namespace is being deleted, no Role can be created in it: \
                              grant the same verbs with a ClusterRole until the namespace has gone";
        if !self
            .missing_access()
            .iter()
            .any(|it| it.namespace().is_some())
        {
            return self;
        }
        self.edit(|inner| inner.message = format!("{}. {ADVICE}", inner.message))
    }

    /// The error that a person should see first, with the missing permissions of all the `errors`.
    pub(crate) fn worst<'a>(errors: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let errors: Vec<&Self> = errors.into_iter().collect();
        // A dead task comes first, since only a restart cures it.
        let rank = |error: &&&Self| {
            (
                error.kind() != ErrorKind::Stopped,
                error.signal() != Some(Signal::NamespaceDeleted),
                !error.is_fatal(),
            )
        };
        let worst = *errors.iter().min_by_key(rank)?;
        if errors.len() == 1 {
            return Some(worst.clone());
        }
        let is_alike = |it: &Self| {
            (it.signal() == Some(Signal::NamespaceDeleted))
                == (worst.signal() == Some(Signal::NamespaceDeleted))
        };
        let of_same_user = errors
            .iter()
            .filter(|it| it.user() == worst.user() && is_alike(it));
        let missing = of_same_user.flat_map(|it| it.missing_access().to_vec());
        Some(worst.clone().also_missing(missing))
    }

    fn edit(mut self, edit: impl FnOnce(&mut Inner)) -> Self {
        edit(Arc::make_mut(&mut self.0));
        self
    }
}

/// Prints the kind and the message, because `main` and `unwrap` show an error through `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forbidden(resource: &str) -> Error {
        Error::new(ErrorKind::Forbidden, resource)
            .denied("u", [Access::new("", resource, ["list"])])
    }

    #[test]
    fn the_worst_error_is_fatal_and_has_every_missing_right() {
        let errors = [
            Error::new(ErrorKind::Timeout, "slow"),
            forbidden("pods"),
            forbidden("secrets"),
        ];
        let worst = Error::worst(&errors).unwrap();
        assert_eq!(worst.message(), "pods");
        assert_eq!(worst.missing_access().len(), 2);
        assert!(worst.to_string().contains(r#"resources: ["secrets"]"#));
    }

    #[test]
    fn a_dead_task_is_never_hidden_by_another_failure() {
        let errors = [forbidden("pods"), Error::new(ErrorKind::Stopped, "dead")];
        assert_eq!(Error::worst(&errors).unwrap().kind(), ErrorKind::Stopped);
    }

    #[test]
    fn the_action_follows_the_kind_the_report_and_the_server() {
        let secs = |n| Action::requeue(Duration::from_secs(n));
        let error = |kind| Error::new(kind, "");
        assert_eq!(error(ErrorKind::Conflict).action(), secs(1));
        assert_eq!(error(ErrorKind::Timeout).action(), secs(5));
        assert_eq!(error(ErrorKind::Forbidden).action(), secs(30));

        let mut report = Report::default();
        report.due_in(Duration::from_secs(7));
        assert_eq!(
            error(ErrorKind::Forbidden).with_report(report).action(),
            secs(7)
        );
        assert_eq!(
            error(ErrorKind::Unavailable)
                .with_retry_after(Some(Duration::from_secs(9)))
                .action(),
            secs(9)
        );
    }

    #[test]
    fn keeps_its_source() {
        let error = Error::new(ErrorKind::Rejected, "no").with_source(std::io::Error::other("why"));
        assert!(error.source().unwrap().is::<std::io::Error>());
        assert_eq!(format!("{error:?}"), "Rejected: no: why");
    }
}
