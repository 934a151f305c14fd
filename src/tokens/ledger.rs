//! What the reaper remembers between passes. Losing it only restarts the grace periods.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{lister::Listed, plan::Held};
use crate::pods::PodRef;

/// A pod with no UID may be followed by a namesake that deserves a grace period of its own, so
/// there the token stands in for the UID.
#[derive(PartialEq, Eq, Hash)]
struct Departure(PodRef, Option<String>);

impl Departure {
    fn of(held: Held<'_>) -> Self {
        Self(
            held.pod.clone(),
            held.pod.uid().is_none().then(|| held.token.id().to_owned()),
        )
    }
}

#[derive(Clone, Copy)]
pub(super) struct Gone {
    pub since: Instant,
    /// It was confirmed while enough other pods showed that this is the right cluster.
    pub vouched: bool,
}

#[derive(Default)]
struct Inner {
    gone: HashMap<Departure, Gone>,
    /// Tokens that a pass is working on.
    busy: HashSet<String>,
    /// Revoked tokens, and the last list that may still show each.
    revoked: HashMap<String, u64>,
    /// The list with which a token last used up time to no effect.
    tried: HashMap<String, u64>,
    pruned: u64,
}

#[derive(Default)]
pub(super) struct Ledger(Mutex<Inner>);

/// Whose turn it is to deal with a token.
pub(super) enum Turn<'a> {
    Ours(Claim<'a>),
    Theirs,
    Revoked,
}

/// Released on drop, so also when a pass is cancelled.
pub(super) struct Claim<'a> {
    ledger: &'a Ledger,
    id: &'a str,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.ledger.0.lock().busy.remove(self.id);
    }
}

impl Ledger {
    /// Forgets the tokens that are no longer listed.
    pub(super) fn prune(&self, listed: &Listed) {
        let mut inner = self.0.lock();
        if listed.number <= inner.pruned {
            return;
        }
        inner.pruned = listed.number;
        inner.revoked.retain(|_, last| *last >= listed.number);
        if inner.gone.is_empty() && inner.tried.is_empty() {
            return;
        }
        let ids: HashSet<&str> = listed.tokens.iter().map(|token| token.id()).collect();
        let pods: HashSet<&PodRef> = listed
            .tokens
            .iter()
            .filter_map(|token| token.pod())
            .collect();
        inner.tried.retain(|id, _| ids.contains(&**id));
        inner.gone.retain(|Departure(pod, id), _| {
            id.as_deref()
                .map_or(pods.contains(pod), |id| ids.contains(id))
        });
    }

    pub(super) fn claim<'a>(&'a self, id: &'a str, list: u64) -> Turn<'a> {
        let mut inner = self.0.lock();
        if inner.revoked.get(id).is_some_and(|last| *last >= list) {
            Turn::Revoked
        } else if inner.busy.insert(id.to_owned()) {
            Turn::Ours(Claim { ledger: self, id })
        } else {
            Turn::Theirs
        }
    }

    pub(super) fn gone(&self, held: Held<'_>) -> Option<Gone> {
        self.0.lock().gone.get(&Departure::of(held)).copied()
    }

    /// Returns when the pod was first confirmed gone.
    pub(super) fn note_gone(&self, held: Held<'_>, now: Gone) -> Instant {
        let mut inner = self.0.lock();
        let gone = inner.gone.entry(Departure::of(held)).or_insert(now);
        gone.vouched |= now.vouched;
        gone.since
    }

    /// A pod without a UID is back, so its grace period is void.
    pub(super) fn note_alive(&self, alive: &[Held<'_>]) {
        let mut inner = self.0.lock();
        if !inner.gone.is_empty() {
            for held in alive {
                inner.gone.remove(&Departure::of(*held));
            }
        }
    }

    pub(super) fn note_revoked(&self, id: &str, last_list: u64) {
        self.0.lock().revoked.insert(id.to_owned(), last_list);
    }

    /// Sends a token to the back of the line, so that it cannot use up every pass's budget.
    pub(super) fn note_tried(&self, id: &str, list: u64) {
        self.0.lock().tried.insert(id.to_owned(), list);
    }

    pub(super) fn sort_by_turn(&self, suspects: &mut [Held<'_>]) {
        let inner = self.0.lock();
        suspects.sort_by_cached_key(|held| inner.tried.get(held.token.id()).copied());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokens::Token;

    fn token(id: &str, uid: &str) -> Token {
        Token::new(id, Some(PodRef::new("ns", id).unwrap().with_uid(uid)))
    }

    fn held(token: &Token) -> Held<'_> {
        Held {
            token,
            pod: token.pod().unwrap(),
        }
    }

    fn list(number: u64, tokens: &[Token]) -> Listed {
        Listed {
            number,
            tokens: tokens.into(),
        }
    }

    fn gone(vouched: bool) -> Gone {
        Gone {
            since: Instant::now(),
            vouched,
        }
    }

    #[test]
    fn a_departure_is_forgotten_only_on_the_word_of_a_newer_list() {
        for token in [token("a", "uid"), token("a", "")] {
            let ledger = Ledger::default();
            ledger.note_gone(held(&token), gone(false));
            ledger.prune(&list(2, std::slice::from_ref(&token)));
            ledger.prune(&list(1, &[]));
            assert!(ledger.gone(held(&token)).is_some());
            ledger.prune(&list(3, &[]));
            assert!(ledger.gone(held(&token)).is_none());
        }
    }

    #[test]
    fn a_revoke_and_a_try_are_remembered_while_a_list_may_show_the_token() {
        let ledger = Ledger::default();
        ledger.note_revoked("revoked", 2);
        ledger.note_tried("tried", 1);
        ledger.prune(&list(2, &[token("tried", "")]));
        assert!(
            matches!(ledger.claim("revoked", 2), Turn::Revoked) && ledger.0.lock().tried.len() == 1
        );
        assert!(
            matches!(ledger.claim("revoked", 3), Turn::Ours(_)),
            "it is listed again"
        );
        ledger.prune(&list(3, &[]));
        let inner = ledger.0.lock();
        assert!(inner.revoked.is_empty() && inner.tried.is_empty() && inner.busy.is_empty());
    }

    #[test]
    fn a_departure_that_was_once_vouched_for_stays_so() {
        let (ledger, token) = (Ledger::default(), token("a", "uid"));
        for (vouched, expected) in [(false, false), (true, true), (true, true), (false, true)] {
            ledger.note_gone(held(&token), gone(vouched));
            assert_eq!(ledger.gone(held(&token)).unwrap().vouched, expected);
        }
    }
}
