//! What became of a write.

use std::fmt;

use crate::{Error, Result, scope::Scope};

/// What became of a write that was not rejected. A rejected write is an `Err` instead: nothing has been written, and an
/// immediate retry will not help.
///
/// Most callers need only [`into_result`](Self::into_result), and leave the rest to the next reconcile.
#[must_use = "the write may not have been made: match on this, or call into_result()"]
#[non_exhaustive]
pub enum Outcome<T> {
    /// The write was made. In a dry run, the write would have been sent.
    Done(T),
    /// Nothing was sent, because nothing would change or the check said no.
    Kept(T),
    /// The object was deleted, and then created again because of the [check after the
    /// delete](super::Writer::delete_with_last_look).
    Restored(T),
    /// Nothing was written, because the object has changed, gone or appeared since it was observed.
    /// The error's kind is [`Conflict`](crate::ErrorKind::Conflict), [`NotFound`](crate::ErrorKind::NotFound) or
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists), in that order.
    Conflict(Error),
    /// The write was sent, but the reply was lost, late, unreadable or a 5xx. The server may have made the write, or
    /// may still make it.
    Unknown(Error),
}

impl<T> Outcome<T> {
    /// The object, unless there was a conflict or the outcome is unknown.
    ///
    /// # Errors
    ///
    /// The error of [`Conflict`](Self::Conflict) or [`Unknown`](Self::Unknown).
    pub fn into_result(self) -> Result<T> {
        match self {
            Self::Done(value) | Self::Kept(value) | Self::Restored(value) => Ok(value),
            Self::Conflict(error) | Self::Unknown(error) => {
                Scope::note_error(&error);
                Err(error)
            }
        }
    }

    /// Decodes the answer to a write. An answer that does not decode gives `Unknown` and not an `Err`, because an `Err`
    /// would say that nothing was written.
    pub(crate) fn read<U>(self, read: impl FnOnce(T) -> Result<U>) -> Outcome<U> {
        let outcome = match self {
            Self::Done(value) => read(value).map(Outcome::Done),
            Self::Kept(value) => read(value).map(Outcome::Kept),
            Self::Restored(value) => read(value).map(Outcome::Restored),
            Self::Conflict(error) => Ok(Outcome::Conflict(error)),
            Self::Unknown(error) => Err(error),
        };
        outcome.unwrap_or_else(Outcome::Unknown)
    }
}

/// Leaves out the object, which may be a Secret.
impl<T> fmt::Debug for Outcome<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done(_) => f.write_str("Done"),
            Self::Kept(_) => f.write_str("Kept"),
            Self::Restored(_) => f.write_str("Restored"),
            Self::Conflict(error) => f.debug_tuple("Conflict").field(error).finish(),
            Self::Unknown(error) => f.debug_tuple("Unknown").field(error).finish(),
        }
    }
}
