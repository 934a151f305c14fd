//! The reaper's decisions about single tokens, as functions with no I/O.

use super::Token;
use crate::{
    internal::pass::Extent,
    pods::{PodRef, Presence, Sighting},
};

/// One read of a pod costs the server about as much as this many pods in a list.
const PODS_PER_LOOKUP: usize = 10;

/// A token that names a pod.
#[derive(Clone, Copy, Debug)]
pub(super) struct PodToken<'a> {
    pub token: &'a Token,
    pub pod: &'a PodRef,
}

impl<'a> PodToken<'a> {
    pub(super) fn new(token: &'a Token) -> Option<Self> {
        let pod = token.pod()?;
        Some(Self { token, pod })
    }

    pub(super) fn id(self) -> &'a str {
        self.token.id()
    }
}

/// Whether a pass with this scope judges the tokens of `pod`. Only a sweep covers those with none.
pub(super) fn covers(scope: Extent<'_>, pod: Option<&PodRef>) -> bool {
    match (scope, pod) {
        (Extent::All, _) => true,
        (_, None) => false,
        (Extent::Namespace(namespace), Some(pod)) => pod.namespace() == namespace,
        (Extent::Object(namespace, name), Some(pod)) => {
            pod.name() == name && pod.namespace() == namespace
        }
    }
}

/// The tokens of a pass, sorted by what the cache says of their pods.
#[derive(Debug, Default)]
pub(super) struct Triage<'a> {
    /// The tokens whose pod is in the cache. They are kept.
    pub cached: Vec<PodToken<'a>>,
    /// The tokens whose pod is not. The cache may lag, so this is only a reason to read live.
    pub candidates: Vec<PodToken<'a>>,
    pub no_pod: usize,
    pub out_of_scope: usize,
}

pub(super) fn triage<'a>(
    tokens: &'a [Token],
    scope: Extent<'_>,
    cached: impl Fn(&PodRef) -> Sighting,
) -> Triage<'a> {
    let mut triage = Triage::default();
    for token in tokens.iter().filter(|token| covers(scope, token.pod())) {
        let Some(token) = PodToken::new(token) else {
            triage.no_pod += 1;
            continue;
        };
        match cached(token.pod) {
            Sighting::OutOfScope => triage.out_of_scope += 1,
            Sighting::Present => triage.cached.push(token),
            Sighting::Departed | Sighting::Unknown => triage.candidates.push(token),
        }
    }
    triage
}

/// What has become of the pod that a token names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PodState {
    Alive,
    Gone,
    /// A pod with another UID has its name.
    Replaced,
    OutOfScope,
}

impl PodState {
    /// What a live read of its name means for `pod`.
    pub(super) fn of(pod: &PodRef, presence: &Presence) -> Self {
        match presence {
            Presence::Present(found) if pod.accepts(found.uid()) => Self::Alive,
            Presence::Present(_) => Self::Replaced,
            Presence::Absent => Self::Gone,
            Presence::OutOfScope => Self::OutOfScope,
        }
    }
}

/// A token whose pod a live read has shown to be gone.
pub(super) struct Orphan<'a> {
    pub token: PodToken<'a>,
    /// The reason, in the report's words.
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
            ("1", Presence::Present(pod("1")), PodState::Alive),
            ("1", Presence::Present(pod("2")), PodState::Replaced),
            ("", Presence::Present(pod("2")), PodState::Alive),
            ("1", Presence::Present(pod("")), PodState::Alive),
            ("", Presence::Absent, PodState::Gone),
            ("", Presence::OutOfScope, PodState::OutOfScope),
        ] {
            assert_eq!(
                PodState::of(&pod(uid), &presence),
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
        let cached = |pod: &PodRef| match (pod.namespace(), pod.name()) {
            ("far", _) => Sighting::OutOfScope,
            (_, "present") => Sighting::Present,
            (_, "departed") => Sighting::Departed,
            _ => Sighting::Unknown,
        };
        let counts = |scope| {
            let sorted = triage(&tokens, scope, cached);
            [
                sorted.cached.len(),
                sorted.candidates.len(),
                sorted.out_of_scope,
                sorted.no_pod,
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
