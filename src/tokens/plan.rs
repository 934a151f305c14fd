//! The reaper's judgement: facts in, decisions out.

use std::collections::HashSet;

use super::Token;
use crate::{
    internal::pass::Scope,
    pods::{PodRef, Presence, Sighting},
};

/// With fewer pods than this, a list of strangers is no sign of the wrong cluster.
const MANY_PODS: usize = 10;

/// "Next to none" is less than one in this many.
const NEXT_TO_NONE: usize = 20;

/// One read of a pod costs the server about as much as this many pods in a list.
const PODS_PER_LOOKUP: usize = 10;

pub(super) fn covers(scope: Scope<'_>, pod: Option<&PodRef>) -> bool {
    match scope {
        Scope::All => true,
        Scope::Namespace(namespace) => pod.is_some_and(|pod| pod.namespace() == namespace),
        Scope::Object(namespace, name) => {
            pod.is_some_and(|pod| pod.name() == name && pod.namespace() == namespace)
        }
    }
}

/// A token that names a pod.
#[derive(Clone, Copy, Debug)]
pub(super) struct Held<'a> {
    pub token: &'a Token,
    pub pod: &'a PodRef,
}

#[derive(Debug, Default)]
pub(super) struct Triage<'a> {
    pub spared: Vec<Held<'a>>,
    pub suspects: Vec<Held<'a>>,
    pub no_pod: usize,
    pub out_of_scope: usize,
}

/// Sorts tokens by what the cache says. A suspect is only a reason to read live.
pub(super) fn triage<'a>(
    tokens: &'a [Token],
    scope: Scope<'_>,
    cached: impl Fn(&PodRef) -> Sighting,
) -> Triage<'a> {
    let mut triage = Triage::default();
    for token in tokens.iter().filter(|token| covers(scope, token.pod())) {
        match token.pod().map(|pod| (Held { token, pod }, cached(pod))) {
            None => triage.no_pod += 1,
            Some((_, Sighting::OutOfScope)) => triage.out_of_scope += 1,
            Some((held, Sighting::Present)) => triage.spared.push(held),
            Some((held, Sighting::Departed | Sighting::Unknown)) => triage.suspects.push(held),
        }
    }
    triage
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Alive,
    Gone,
    Replaced,
    OutOfScope,
}

/// What a live read of the pod's name means for a token of `pod`.
pub(super) fn verdict(pod: &PodRef, live: &Presence) -> Verdict {
    match live {
        Presence::Present(found) if pod.accepts(found.uid()) => Verdict::Alive,
        Presence::Present(_) => Verdict::Replaced,
        Presence::Absent => Verdict::Gone,
        Presence::OutOfScope => Verdict::OutOfScope,
    }
}

/// Whether one list of a namespace is cheaper than `lookups` reads.
pub(super) fn prefers_list(lookups: usize, pods_in_namespace: usize) -> bool {
    lookups > 1 + pods_in_namespace / PODS_PER_LOOKUP
}

/// What is known of a pod that a token names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// This cluster has or had it.
    Recognized,
    /// It is not here, and there is no sign that it ever was.
    Stranger,
    /// Not in the cache, and not read live.
    Unchecked,
    OutOfScope,
}

/// The distinct pods that tokens name, by their standing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Census {
    pub recognized: usize,
    pub strangers: usize,
    pub unchecked: usize,
}

impl Census {
    pub(super) fn take(tokens: &[Token], standing: impl Fn(Held<'_>) -> Standing) -> Self {
        let (mut census, mut seen) = (Self::default(), HashSet::new());
        for held in tokens.iter().filter_map(|token| {
            Some(Held {
                token,
                pod: token.pod()?,
            })
        }) {
            // Nothing further on could change the outcome.
            if census.recognized >= MANY_PODS && census.recognized * NEXT_TO_NONE >= tokens.len() {
                break;
            }
            match seen.insert(held.pod).then(|| standing(held)) {
                Some(Standing::Recognized) => census.recognized += 1,
                Some(Standing::Stranger) => census.strangers += 1,
                Some(Standing::Unchecked) => census.unchecked += 1,
                Some(Standing::OutOfScope) | None => {}
            }
        }
        census
    }

    pub(super) fn total(self) -> usize {
        self.recognized + self.strangers + self.unchecked
    }

    pub(super) fn is_many(self) -> bool {
        self.total() >= MANY_PODS
    }

    /// Whether the pods that could be checked point to the wrong cluster.
    pub(super) fn looks_foreign(self) -> bool {
        self.is_many() && self.recognized * NEXT_TO_NONE < self.recognized + self.strangers
    }

    /// Whether they would, if every unchecked pod were a stranger.
    pub(super) fn may_be_foreign(self) -> bool {
        Self {
            strangers: self.strangers + self.unchecked,
            unchecked: 0,
            ..self
        }
        .looks_foreign()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(name: &str) -> PodRef {
        PodRef::new("ns", name).unwrap()
    }

    #[test]
    fn only_two_uids_that_differ_make_a_namesake() {
        let present = |uid: &str| Presence::Present(pod("a").with_uid(uid));
        assert_eq!(
            verdict(&pod("a").with_uid("1"), &present("1")),
            Verdict::Alive
        );
        assert_eq!(
            verdict(&pod("a").with_uid("1"), &present("2")),
            Verdict::Replaced
        );
        assert_eq!(verdict(&pod("a"), &present("2")), Verdict::Alive);
        assert_eq!(
            verdict(&pod("a").with_uid("1"), &present("")),
            Verdict::Alive
        );
        assert_eq!(verdict(&pod("a"), &Presence::Absent), Verdict::Gone);
        assert_eq!(
            verdict(&pod("a"), &Presence::OutOfScope),
            Verdict::OutOfScope
        );
    }

    #[test]
    fn triage_sorts_the_tokens_in_scope_by_what_the_cache_says() {
        let names = [
            ("ns", "present"),
            ("ns", "departed"),
            ("ns", "unknown"),
            ("far", "present"),
        ];
        let pods = names.map(|(namespace, name)| PodRef::new(namespace, name).ok());
        let tokens: Vec<Token> = pods
            .into_iter()
            .chain([None])
            .map(|pod| Token::new("id", pod))
            .collect();
        let sorted = |scope| {
            let it = triage(&tokens, scope, |pod| match (pod.namespace(), pod.name()) {
                ("far", _) => Sighting::OutOfScope,
                (_, "present") => Sighting::Present,
                (_, "departed") => Sighting::Departed,
                _ => Sighting::Unknown,
            });
            [
                it.spared.len(),
                it.suspects.len(),
                it.out_of_scope,
                it.no_pod,
            ]
        };
        assert_eq!(sorted(Scope::All), [1, 2, 1, 1]);
        assert_eq!(sorted(Scope::Namespace("ns")), [1, 2, 0, 0]);
        assert_eq!(sorted(Scope::Object("ns", "present")), [1, 0, 0, 0]);
        assert_eq!(Census::take(&tokens, |_| Standing::Unchecked).unchecked, 4);
    }

    #[test]
    fn lists_only_when_it_is_cheaper() {
        assert!(!prefers_list(1, 0) && prefers_list(2, 0));
        assert!(!prefers_list(51, 500) && prefers_list(52, 500));
    }

    #[test]
    fn the_wrong_cluster_takes_many_pods_and_next_to_none_known() {
        let census = |recognized, strangers, unchecked| Census {
            recognized,
            strangers,
            unchecked,
        };
        assert!(!census(0, 9, 0).looks_foreign() && census(0, 10, 0).looks_foreign());
        assert!(!census(5, 95, 0).looks_foreign() && census(5, 96, 0).looks_foreign());
        assert!(
            census(0, 1, 9).looks_foreign(),
            "failed reads must not make a sample look small"
        );
        assert!(
            !census(1, 3, 1000).looks_foreign(),
            "one unreadable namespace must not halt the rest"
        );
        assert!(!census(5, 45, 50).may_be_foreign() && census(5, 45, 51).may_be_foreign());
        assert!(!census(0, 0, 9).may_be_foreign() && census(0, 0, 10).may_be_foreign());
    }

    #[test]
    fn a_census_counts_pods_and_stops_only_when_the_outcome_is_certain() {
        let count = |tokens: &[Token], known: usize| {
            let number = |held: Held<'_>| held.pod.name()[1..].parse::<usize>().unwrap();
            Census::take(tokens, |held| {
                if number(held) < known {
                    Standing::Recognized
                } else {
                    Standing::Stranger
                }
            })
        };
        let tokens = |pods: usize| {
            (0..400)
                .map(|n| Token::new(n.to_string(), Some(pod(&format!("p{}", n % pods)))))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            count(&tokens(3), 1),
            Census {
                recognized: 1,
                strangers: 2,
                unchecked: 0
            }
        );
        assert_eq!(
            count(&tokens(400), 19),
            Census {
                recognized: 19,
                strangers: 381,
                unchecked: 0
            }
        );
        assert_eq!(
            count(&tokens(400), 30),
            Census {
                recognized: 20,
                strangers: 0,
                unchecked: 0
            }
        );
        assert_eq!(count(&tokens(400)[..40], 30).recognized, MANY_PODS);
    }
}
