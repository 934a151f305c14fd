//! Spaces out the lists of a whole namespace that pending writes cause.
//!
//! A server that answers every create with a 5xx would otherwise be listed back to back.

use std::time::Duration;

use tokio::time::Instant;

use crate::internal::{backoff::Backoff, deadline};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

pub(super) struct Pace {
    backoff: Backoff,
    not_before: Option<Instant>,
    /// Whether a list that we allowed has not ended yet.
    is_listing: bool,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            not_before: None,
            is_listing: false,
        }
    }
}

impl Pace {
    /// Whether a list may begin now.
    pub(super) fn try_begin(&mut self) -> bool {
        match self.not_before {
            Some(at) if Instant::now() < at => return false,
            Some(at) if at.elapsed() > LONGEST_PAUSE => self.backoff.reset(),
            _ => {}
        }
        self.is_listing = true;
        true
    }

    pub(super) fn note_end(&mut self) {
        if std::mem::take(&mut self.is_listing) {
            self.not_before = Some(deadline::after(self.backoff.next_pause()));
        }
    }
}
