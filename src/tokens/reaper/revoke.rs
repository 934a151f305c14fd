//! The last step of a pass: sends the revokes, and reports how each ended.

use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::TokenReaper;
use crate::{
    Error, ErrorKind, Reason, Report, Result,
    tokens::{
        TokenStore,
        phase::{BudgetPhase, OUT_OF_TIME},
        plan::{Orphan, OwnedToken},
    },
};

/// How one revoke ended.
enum Revocation {
    Revoked,
    Failed(Error),
    /// The revoke was not sent, because the store has rejected the revokes before it.
    Skipped(Error),
    OutOfTime,
}

/// Revokes `orphans`, which were found in the list with the number `list`.
pub(super) async fn revoke_all<S: TokenStore, P>(
    reaper: &TokenReaper<S, P>,
    phase: &BudgetPhase<'_>,
    list: u64,
    mut orphans: Vec<Orphan<'_>>,
    report: &mut Report,
) {
    let over_the_cap = orphans.split_off(reaper.max_revokes.min(orphans.len()));
    for orphan in over_the_cap {
        let id = orphan.token.id();
        report.push(Reason::Deferred, id, "over the cap on revokes");
        // Another dry run would stop at the same token, so only a real pass asks for a requeue.
        if !reaper.controls.is_dry_run() {
            report.due_soon();
        }
    }

    let breaker = CircuitBreaker::default();
    let mut revokes = Vec::new();
    for orphan in orphans {
        let revoke = revoke_one(reaper, phase, &breaker, orphan.token);
        revokes.push(async move { (orphan, revoke.await) });
    }
    let mut outcomes = stream::iter(revokes).buffer_unordered(phase.concurrency);
    while let Some((orphan, outcome)) = outcomes.next().await {
        let id = orphan.token.id();
        match outcome {
            Revocation::Revoked => report.push(Reason::Removed, id, orphan.why),
            Revocation::Failed(error) => {
                reaper.history.note_attempt(id, list);
                if error.kind() == ErrorKind::Conflict {
                    report.defer(id, "it changed after it was listed");
                } else {
                    report.fail(id, error);
                }
            }
            Revocation::Skipped(error) => report.fail(id, error),
            Revocation::OutOfTime => report.defer(id, OUT_OF_TIME),
        }
    }
}

async fn revoke_one<S: TokenStore, P>(
    reaper: &TokenReaper<S, P>,
    phase: &BudgetPhase<'_>,
    breaker: &CircuitBreaker,
    OwnedToken { token, owner }: OwnedToken<'_>,
) -> Revocation {
    if let Some(error) = breaker.tripped_by() {
        return Revocation::Skipped(error);
    }
    let revoke = async {
        // The gates are checked inside this future, so that the check comes after any wait for a
        // permit and just before the write.
        let sent = reaper.controls.write(owner.namespace_if_any(), async {
            reaper.store.revoke(token).await
        });
        if sent.await?.transpose()?.is_some() {
            let last_list = reaper.lists.last_started();
            reaper.history.note_revoked(token.id(), last_list);
        }
        Ok(())
    };
    let Some(result) = phase.run("revoke a token", revoke).await else {
        return Revocation::OutOfTime;
    };
    breaker.note(&result);
    match result {
        Ok(()) => Revocation::Revoked,
        Err(error) => Revocation::Failed(error),
    }
}

/// Notices a store that rejects every revoke, so that thousands are not sent in vain.
#[derive(Default)]
struct CircuitBreaker {
    rejections_in_a_row: Mutex<Vec<Error>>,
}

impl CircuitBreaker {
    const TRIPS_AT: usize = 8;

    fn note(&self, result: &Result<()>) {
        use ErrorKind::{Forbidden, Invalid, Unauthenticated};
        let mut rejections = self.rejections_in_a_row.lock();
        match result {
            Err(error) if matches!(error.kind(), Forbidden | Unauthenticated | Invalid) => {
                rejections.push(error.clone());
            }
            _ => rejections.clear(),
        }
    }

    /// The error that tripped the breaker, if it has tripped.
    fn tripped_by(&self) -> Option<Error> {
        let rejections = self.rejections_in_a_row.lock();
        rejections.get(Self::TRIPS_AT - 1).cloned()
    }
}
