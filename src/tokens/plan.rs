//! The reaper's decisions about single tokens, as functions with no I/O.

use super::{Token, TokenList};
use crate::{
    internal::pass::Extent,
    pods::{GroupKind, PodRef, Presence, Sighting},
};

/// One read of a pod costs the server about as much as this many pods in a list.
const PODS_PER_LOOKUP: usize = 10;

/// A token, and the pod or other object that it belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) struct OwnedToken<'a> {
    pub token: &'a Token,
    pub owner: &'a PodRef,
}

impl<'a> OwnedToken<'a> {
    pub(super) fn new(token: &'a Token, kind: &GroupKind) -> Option<Self> {
        let owner = token.owner_of_kind(kind)?;
        Some(Self { token, owner })
    }

    pub(super) fn id(self) -> &'a str {
        self.token.id()
    }
}

/// Whether the tokens of `owner` are within the scope of a pass.
pub(super) fn covers(scope: Extent<'_>, owner: &PodRef) -> bool {
    match scope {
        Extent::All => true,
        Extent::Namespace(namespace) => owner.namespace() == namespace,
        Extent::Object(namespace, name) => owner.name() == name && owner.namespace() == namespace,
    }
}

/// The tokens of a pass, sorted by what the cache says of their owners.
#[derive(Debug, Default)]
pub(super) struct Triage<'a> {
    /// The tokens whose owner is in the cache. They are kept.
    pub cached: Vec<OwnedToken<'a>>,
    /// The tokens whose owner is not in the cache. The cache may be stale, so a live read must
    /// confirm that the owner is gone.
    pub candidates: Vec<OwnedToken<'a>>,
    /// The number of tokens with no owner of the reaper's kind. Only a sweep counts them.
    pub no_owner: usize,
    pub out_of_scope: usize,
    pub of_other_clusters: usize,
}

/// Sorts the tokens in `scope` by what `cached` says about their owners. `cluster_uid` is the UID
/// of this cluster, and is needed only if a token in scope records a cluster.
pub(super) fn triage<'a>(
    list: &'a TokenList,
    scope: Extent<'_>,
    cluster_uid: Option<&str>,
    cached: impl Fn(OwnedToken<'a>) -> Sighting,
) -> Triage<'a> {
    let mut triage = Triage::default();
    for token in list.tokens.iter() {
        let Some(token) = OwnedToken::new(token, &list.kind) else {
            triage.no_owner += usize::from(matches!(scope, Extent::All));
            continue;
        };
        if !covers(scope, token.owner) {
            continue;
        }
        let recorded = token.token.cluster_uid();
        if recorded.is_some() && recorded != cluster_uid {
            triage.of_other_clusters += 1;
            continue;
        }
        match cached(token) {
            Sighting::OutOfScope => triage.out_of_scope += 1,
            Sighting::Present => triage.cached.push(token),
            Sighting::Departed | Sighting::Unknown => triage.candidates.push(token),
        }
    }
    triage
}

/// What has become of the owner that a token names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OwnerState<'a> {
    /// The owner exists. This is the object that the live read found.
    Alive(&'a PodRef),
    Gone,
    /// An object with another UID now has the owner's name.
    Replaced,
    OutOfScope,
}

impl<'a> OwnerState<'a> {
    /// Interprets `presence`, the result of a live read of the name of `owner`.
    pub(super) fn of(owner: &PodRef, presence: &'a Presence) -> Self {
        match presence {
            Presence::Present(found) if owner.accepts(found.uid()) => Self::Alive(found),
            Presence::Present(_) => Self::Replaced,
            Presence::Absent => Self::Gone,
            Presence::OutOfScope => Self::OutOfScope,
        }
    }
}

/// A token whose owner a live read has shown to be gone.
pub(super) struct Orphan<'a> {
    pub token: OwnedToken<'a>,
    /// Why the token is an orphan, as the report will say it.
    pub why: String,
}

/// Whether one list of a namespace is cheaper than `lookups` reads.
pub(super) fn prefers_list(lookups: usize, pods_in_namespace: usize) -> bool {
    lookups > 1 + pods_in_namespace / PODS_PER_LOOKUP
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_uids_that_differ_mean_that_a_pod_was_replaced() {
        let pod = |uid: &str| PodRef::new("ns", "a").unwrap().with_uid(uid);
        for (uid, presence, expected) in [
            (
                "1",
                Presence::Present(pod("1")),
                OwnerState::Alive(&pod("1")),
            ),
            ("1", Presence::Present(pod("2")), OwnerState::Replaced),
            (
                "",
                Presence::Present(pod("2")),
                OwnerState::Alive(&pod("2")),
            ),
            ("1", Presence::Present(pod("")), OwnerState::Alive(&pod(""))),
            ("", Presence::Absent, OwnerState::Gone),
            ("", Presence::OutOfScope, OwnerState::OutOfScope),
        ] {
            assert_eq!(
                OwnerState::of(&pod(uid), &presence),
                expected,
                "{uid} {presence:?}"
            );
        }
    }

    #[test]
    fn triage_sorts_the_tokens_in_scope_by_what_the_cache_says() {
        let tokens = [
            PodRef::new("ns", "present").ok(),
            PodRef::new("ns", "departed").ok(),
            PodRef::new("ns", "unknown").ok(),
            PodRef::new("far", "present").ok(),
            None,
        ]
        .map(|pod| Token::new("id", pod));
        let list = TokenList {
            number: 1,
            tokens: Vec::from(tokens).into(),
            kind: GroupKind::pod(),
        };
        let cached = |it: OwnedToken<'_>| match (it.owner.namespace(), it.owner.name()) {
            ("far", _) => Sighting::OutOfScope,
            (_, "present") => Sighting::Present,
            (_, "departed") => Sighting::Departed,
            _ => Sighting::Unknown,
        };
        let counts = |scope| {
            let sorted = triage(&list, scope, None, cached);
            [
                sorted.cached.len(),
                sorted.candidates.len(),
                sorted.out_of_scope,
                sorted.no_owner,
            ]
        };
        assert_eq!(counts(Extent::All), [1, 2, 1, 1]);
        assert_eq!(counts(Extent::Namespace("ns")), [1, 2, 0, 0]);
        assert_eq!(counts(Extent::Object("ns", "present")), [1, 0, 0, 0]);
    }

    #[test]
    fn lists_only_when_it_is_cheaper() {
        assert!(!prefers_list(1, 0));
        assert!(prefers_list(2, 0));
        assert!(!prefers_list(51, 500));
        assert!(prefers_list(52, 500));
    }
}
