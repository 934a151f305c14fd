//! What the reaper remembers about tokens between passes. Losing this memory in a restart only
//! delays revokes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{TokenList, plan::OwnedToken};
use crate::pods::PodRef;

#[derive(Default)]
pub(super) struct TokenHistory(Mutex<Inner>);

/// The `u64` values here are the [numbers](TokenList::number) of token lists.
#[derive(Default)]
struct Inner {
    /// When each pod was first confirmed gone.
    gone_since: HashMap<GraceKey, Instant>,
    /// For each token that has no pod UID, the newest pod that the token can belong to.
    latest_pods: HashMap<String, LatestPod>,
    /// The tokens that a pass is working on.
    claimed: HashSet<String>,
    /// The tokens that were revoked, each with the last list that may still show it.
    revoked: HashMap<String, u64>,
    /// The tokens that were not revoked although a request was spent on them, each with the list
    /// that the last such pass used.
    last_attempt: HashMap<String, u64>,
    /// The newest list that the history was pruned with.
    pruned_with: u64,
}

/// The pod that a live read found under a token's pod name, after the token had been listed. A pod
/// exists before its token does, so the token belongs to this pod or to an earlier pod of the same
/// name.
struct LatestPod {
    pod: Arc<PodRef>,
    /// The token's version at the time of the read. Another version may have been issued to a later
    /// pod.
    version: Option<String>,
}

/// What one grace period belongs to.
#[derive(PartialEq, Eq, Hash)]
enum GraceKey {
    /// A pod with a UID. Its tokens share the period.
    Pod(PodRef),
    /// A token that has no pod UID. A later pod of the same name needs its own grace period, and
    /// only the token's ID distinguishes the two pods.
    Token(String),
}

impl GraceKey {
    fn of(token: OwnedToken<'_>) -> Self {
        match token.owner.uid() {
            Some(_) => Self::Pod(token.owner.clone()),
            None => Self::Token(token.id().to_owned()),
        }
    }
}

/// Gives one pass the exclusive use of a token. The claim is released on drop, and so also when the
/// pass is cancelled.
pub(super) struct TokenClaim<'a> {
    history: &'a TokenHistory,
    id: &'a str,
}

impl Drop for TokenClaim<'_> {
    fn drop(&mut self) {
        self.history.0.lock().claimed.remove(self.id);
    }
}

/// Why a token cannot be claimed.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Unclaimable {
    /// Another pass is working on it.
    Busy,
    /// Another pass has revoked it since the list began.
    Revoked,
}

impl TokenHistory {
    /// Forgets the tokens that are no longer listed. Returns false, and forgets nothing, if the
    /// history has already been pruned with this list or a newer list.
    pub(super) fn prune(&self, list: &TokenList) -> bool {
        let mut inner = self.0.lock();
        // Passes overlap, and an older list lacks the tokens that are newer than it.
        if list.number <= inner.pruned_with {
            return false;
        }
        inner.pruned_with = list.number;
        inner.revoked.retain(|_, last| *last >= list.number);
        if inner.gone_since.is_empty()
            && inner.last_attempt.is_empty()
            && inner.latest_pods.is_empty()
        {
            return true;
        }
        let ids: HashSet<&str> = list.tokens.iter().map(|token| token.id()).collect();
        let pods: HashSet<&PodRef> = list.owned().map(|token| token.owner).collect();
        inner.last_attempt.retain(|id, _| ids.contains(id.as_str()));
        inner.latest_pods.retain(|id, _| ids.contains(id.as_str()));
        inner.gone_since.retain(|key, _| match key {
            GraceKey::Pod(pod) => pods.contains(pod),
            GraceKey::Token(id) => ids.contains(id.as_str()),
        });
        true
    }

    /// The latest pod that a token with no UID can belong to, if a live read has found one.
    pub(super) fn latest_pod(&self, token: OwnedToken<'_>) -> Option<Arc<PodRef>> {
        let inner = self.0.lock();
        let LatestPod { pod, version } = inner.latest_pods.get(token.id())?;
        let is_unchanged = version.as_deref() == token.token.version()
            && (pod.namespace(), pod.name()) == (token.owner.namespace(), token.owner.name());
        is_unchanged.then(|| pod.clone())
    }

    /// Records that `token` belongs to the pod `found`, or to an earlier pod of that name.
    ///
    /// `found` must come from a live read that began after `token` was listed and claimed. The
    /// claim puts the reads for one token in sequence, so a later read never shows an earlier pod.
    pub(super) fn note_latest_pod(&self, token: OwnedToken<'_>, found: &PodRef) {
        let latest = LatestPod {
            pod: Arc::new(found.clone()),
            version: token.token.version().map(str::to_owned),
        };
        self.0
            .lock()
            .latest_pods
            .insert(token.id().to_owned(), latest);
    }

    /// As [`note_latest_pod`](Self::note_latest_pod), for a read that found no pod. The token
    /// cannot belong to a pod that is created later.
    pub(super) fn note_no_pod(&self, token: OwnedToken<'_>) {
        // Real UIDs are UUIDs, so every later pod of this name counts as a replacement.
        const NO_PODS_UID: &str = "gone";
        self.note_latest_pod(token, &token.owner.clone().with_uid(NO_PODS_UID));
    }

    /// Claims the token `id`, which was found in the list with the number `list`.
    pub(super) fn claim<'a>(
        &'a self,
        id: &'a str,
        list: u64,
    ) -> Result<TokenClaim<'a>, Unclaimable> {
        let mut inner = self.0.lock();
        if inner.revoked.get(id).is_some_and(|last| *last >= list) {
            return Err(Unclaimable::Revoked);
        }
        if !inner.claimed.insert(id.to_owned()) {
            return Err(Unclaimable::Busy);
        }
        Ok(TokenClaim { history: self, id })
    }

    /// When the token's grace period began, if it has.
    pub(super) fn gone_since(&self, token: OwnedToken<'_>) -> Option<Instant> {
        self.0.lock().gone_since.get(&GraceKey::of(token)).copied()
    }

    /// Begins the token's grace period unless it is running already, and returns its start.
    pub(super) fn note_gone(&self, token: OwnedToken<'_>, now: Instant) -> Instant {
        let mut inner = self.0.lock();
        *inner.gone_since.entry(GraceKey::of(token)).or_insert(now)
    }

    /// Cancels the grace periods of these tokens. A pod that is known only by name can come back.
    pub(super) fn note_alive(&self, tokens: &[OwnedToken<'_>]) {
        let mut inner = self.0.lock();
        // Making a key allocates, and most sweeps have no grace period to cancel.
        if inner.gone_since.is_empty() {
            return;
        }
        for token in tokens {
            inner.gone_since.remove(&GraceKey::of(*token));
        }
    }

    /// Records a revoke, so that a pass whose list has a number up to `last_list` does not revoke
    /// the token again.
    pub(super) fn note_revoked(&self, id: &str, last_list: u64) {
        self.0.lock().revoked.insert(id.to_owned(), last_list);
    }

    /// Moves a token to the back of the queue, so that a token which keeps failing cannot use up
    /// the time budget of every pass.
    pub(super) fn note_attempt(&self, id: &str, list: u64) {
        self.0.lock().last_attempt.insert(id.to_owned(), list);
    }

    /// Puts first the tokens that were never attempted, and last those attempted most recently.
    pub(super) fn sort_by_last_attempt(&self, tokens: &mut [OwnedToken<'_>]) {
        let inner = self.0.lock();
        tokens.sort_by_cached_key(|token| inner.last_attempt.get(token.id()).copied());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{pods::GroupKind, tokens::Token};

    fn token(id: &str, uid: &str) -> Token {
        Token::new(id, Some(PodRef::new("ns", id).unwrap().with_uid(uid)))
    }

    fn list(number: u64, tokens: &[Token]) -> TokenList {
        TokenList {
            number,
            tokens: tokens.to_vec().into(),
            kind: GroupKind::pod(),
        }
    }

    #[test]
    fn a_grace_period_is_forgotten_only_on_the_word_of_a_newer_list() {
        for token in [token("a", "uid"), token("a", "")] {
            let history = TokenHistory::default();
            let pod_token = OwnedToken::new(&token, &GroupKind::pod()).unwrap();
            history.note_gone(pod_token, Instant::now());
            history.prune(&list(2, std::slice::from_ref(&token)));
            history.prune(&list(1, &[]));
            assert!(history.gone_since(pod_token).is_some());
            history.prune(&list(3, &[]));
            assert!(history.gone_since(pod_token).is_none());
        }
    }

    #[test]
    fn the_latest_pod_holds_only_for_the_version_that_was_listed_and_while_it_is_listed() {
        let history = TokenHistory::default();
        let first = token("a", "").with_version("1");
        let latest_pod =
            |token| history.latest_pod(OwnedToken::new(token, &GroupKind::pod()).unwrap());
        let found = PodRef::new("ns", "a").unwrap().with_uid("uid");
        history.note_latest_pod(OwnedToken::new(&first, &GroupKind::pod()).unwrap(), &found);
        assert_eq!(latest_pod(&first).as_deref(), Some(&found));

        let reissued = first.clone().with_version("2");
        let renamed = Token::new("a", PodRef::new("ns", "b").ok()).with_version("1");
        assert_eq!((latest_pod(&reissued), latest_pod(&renamed)), (None, None));
        history.prune(&list(1, &[]));
        assert_eq!(latest_pod(&first), None);
    }

    #[test]
    fn a_revoke_and_an_attempt_are_remembered_while_a_list_may_show_the_token() {
        let history = TokenHistory::default();
        history.note_revoked("revoked", 2);
        history.note_attempt("attempted", 1);
        history.prune(&list(2, &[token("attempted", "")]));
        assert_eq!(history.0.lock().last_attempt.len(), 1);
        assert_eq!(
            history.claim("revoked", 2).err(),
            Some(Unclaimable::Revoked)
        );
        assert!(history.claim("revoked", 3).is_ok(), "it is listed again");

        history.prune(&list(3, &[]));
        let inner = history.0.lock();
        assert!(inner.revoked.is_empty());
        assert!(inner.last_attempt.is_empty());
        assert!(inner.claimed.is_empty());
    }
}
