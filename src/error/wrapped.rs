//! Finds one of our errors inside an error of any type.
//!
//! Following `source()` would miss it behind `#[error(transparent)]`, and `anyhow::Error` does not
//! implement the trait at all. But every wrapper prints what it wraps. So the wrapper is printed,
//! and our errors announce themselves as they are reached.

use std::{cell::Cell, fmt::Debug, time::Duration};

use super::ErrorKind;

thread_local! {
    static FOUND: Cell<Option<Found>> = const { Cell::new(None) };
}

/// What callers need to know of a wrapped error.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub kind: ErrorKind,
    pub retry_after: Option<Duration>,
}

/// The outermost error of ours that `error` is or wraps.
pub(crate) fn find_within(error: &dyn Debug) -> Option<Found> {
    FOUND.set(None);
    // The alternate form keeps anyhow from resolving a backtrace.
    drop(format!("{error:#?}"));
    FOUND.take()
}

pub(super) fn announce(error: Found) {
    FOUND.set(FOUND.get().or(Some(error)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, ErrorKind};

    #[derive(Debug, thiserror::Error)]
    enum Theirs {
        #[error(transparent)]
        Ours(#[from] Error),
    }

    #[test]
    fn a_pause_is_found_through_any_wrapper_and_only_there() {
        let retry_after_within = |error: &dyn Debug| find_within(error)?.retry_after;
        let pause = Some(Duration::from_secs(7));
        let ours = || Error::new(ErrorKind::Unavailable, "busy").with_retry_after(pause);
        assert_eq!(retry_after_within(&ours()), pause);
        assert_eq!(retry_after_within(&Theirs::from(ours())), pause);
        let wrapped = anyhow::Error::from(Theirs::from(ours())).context("while creating");
        assert_eq!(retry_after_within(&wrapped), pause);

        drop(format!("{:?}", ours()));
        assert_eq!(retry_after_within(&"another error"), None);
    }
}
