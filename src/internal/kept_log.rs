//! Logs what a pass has left undone, since an operator that writes no status shows its reports to nobody.

use std::{fmt, sync::Arc, time::Duration};

use super::recent::Recent;
use crate::{Reason, Report};

/// An entry is logged again only if no pass has reported it for this long.
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// Remembers what one reconciler has logged, so that a lasting problem is not logged at each pass.
#[derive(Clone)]
pub(crate) struct KeptLog(Arc<Recent<(Reason, String, String), bool>>);

impl KeptLog {
    pub(crate) fn write(&self, report: &Report) {
        for entry in report.entries() {
            let is_warning = match entry.reason() {
                Reason::NameTaken
                | Reason::Immutable
                | Reason::Missing
                | Reason::ChildFailed
                | Reason::CannotTell
                | Reason::OutOfScope => true,
                Reason::InUse | Reason::Protected | Reason::Waiting => false,
                _ => continue,
            };
            let (subject, detail) = (entry.subject(), entry.detail());
            let key = (entry.reason(), subject.to_owned(), detail.to_owned());
            let was_logged = self.0.update(key, |earlier| earlier.is_some());
            let reason = entry.reason().as_str();
            match (was_logged, is_warning) {
                (true, _) => {}
                (false, true) => tracing::warn!(reason, subject, detail, "kept"),
                (false, false) => tracing::info!(reason, subject, detail, "kept"),
            }
        }
    }
}

impl Default for KeptLog {
    fn default() -> Self {
        Self(Arc::new(Recent::new(FORGET_AFTER)))
    }
}

impl fmt::Debug for KeptLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeptLog").finish_non_exhaustive()
    }
}
