//! The items of a driver's stream.

use std::{any::Any, error::Error as StdError, fmt};

use kube_runtime::controller::Action;

use crate::{Error, internal::text::excerpt};

/// An item of a [`Driver`](super::Driver)'s stream.
pub type Reconciled<Key, E> = Result<(Key, Action), Failure<Key, E>>;

/// An item of a [`Driver`](super::Driver)'s stream that is not a success. The driver carries on
/// after each.
#[derive(Debug)]
#[non_exhaustive]
pub enum Failure<Key, E> {
    /// `reconcile` returned this error. The key is tried again with backoff, or as the
    /// `error_policy` has said.
    Reconcile(Key, E),
    /// A cache or gate has failed or is behind, an object does not decode, or a mapper or predicate
    /// has panicked.
    Source(Error),
    /// `reconcile` or `error_policy` panicked with this message. The key is tried again with backoff.
    Panic(Key, String),
    /// `reconcile` was dropped at the [`timeout`](super::Driver::timeout). The key is tried again
    /// with backoff.
    Timeout(Key),
    /// `reconcile` was dropped because its term of leadership ended, or the
    /// [`drain_timeout`](super::Driver::drain_timeout) did. In a new term the key runs again.
    Cancelled(Key),
}

impl<Key, E> Failure<Key, E> {
    /// The key whose reconcile failed. A failure of a source has none.
    pub fn key(&self) -> Option<&Key> {
        match self {
            Self::Reconcile(key, _)
            | Self::Panic(key, _)
            | Self::Timeout(key)
            | Self::Cancelled(key) => Some(key),
            Self::Source(_) => None,
        }
    }
}

impl<Key, E: fmt::Display> fmt::Display for Failure<Key, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reconcile(_, error) => error.fmt(f),
            Self::Source(error) => error.fmt(f),
            Self::Panic(_, message) => write!(f, "the reconcile panicked: {message}"),
            Self::Timeout(_) => f.write_str("the reconcile ran past its timeout"),
            Self::Cancelled(_) => {
                f.write_str("the reconcile was cancelled by a shutdown or a loss of leadership")
            }
        }
    }
}

/// A failure displays as the error that it holds, so its source is the source of that error.
impl<Key: fmt::Debug, E: StdError> StdError for Failure<Key, E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Reconcile(_, error) => error.source(),
            Self::Source(error) => error.source(),
            Self::Panic(..) | Self::Timeout(_) | Self::Cancelled(_) => None,
        }
    }
}

/// Calls a user's function, and turns a panic into its message.
pub(super) fn catch<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).map_err(panic_message)
}

pub(super) fn panic_message(payload: Box<dyn Any + Send>) -> String {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let text = formatted.or_else(|| payload.downcast_ref::<&str>().copied());
    excerpt(text.unwrap_or("no message"), 1000)
}
