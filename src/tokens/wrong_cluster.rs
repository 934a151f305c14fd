//! Halts a reaper that seems to be looking at the wrong cluster.
//!
//! With another cluster's kubeconfig every pod looks gone, and a live read confirms it. So before a
//! pass revokes anything, it counts the pods that *all* tokens name, and halts if there are many
//! and this cluster knows next to none of them.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use super::{
    TokenList,
    live_reads::LiveReads,
    phase::Phase,
    plan::{Orphan, PodState},
};
use crate::{
    Error, ErrorKind, Result,
    internal::deadline,
    pods::{PodInventory, PodRef, Sighting},
};

/// With fewer pods than this, it means nothing that the cluster knows none of them.
const MANY_PODS: usize = 10;

/// "Next to none" is less than one in this many.
const NEXT_TO_NONE: usize = 20;

#[derive(Default)]
pub(super) struct WrongClusterCheck {
    earlier: Mutex<EarlierReads>,
    /// A pass holds this while it reads pods for the check, so that the passes that overlap with it
    /// wait for its results and do not repeat its requests.
    reading: tokio::sync::Mutex<()>,
}

/// What live reads have shown of pods that the cache lacks. Without this, each pod event would cost
/// a halted reaper one read for every token.
///
/// It only decides whether to halt. A revoke always takes a live read in its own pass.
#[derive(Default)]
struct EarlierReads {
    pods: HashMap<PodRef, Membership>,
    /// The number of the newest list that `pods` was pruned with.
    pruned_with: u64,
}

/// Whether a pod that a token names belongs to this cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Membership {
    /// This cluster has or had it.
    Known,
    /// A live read did not find it, and there is no sign that it was ever here.
    Missing,
    /// It is not in the cache, and has not been read live.
    Unchecked,
    OutOfScope,
}

impl WrongClusterCheck {
    /// Forgets the pods that no token names any more.
    pub(super) fn prune(&self, list: &TokenList) {
        let mut earlier = self.earlier.lock();
        // Passes overlap, and an older list lacks the tokens that are newer than it.
        if list.number <= earlier.pruned_with {
            return;
        }
        earlier.pruned_with = list.number;
        if !earlier.pods.is_empty() {
            let named: HashSet<&PodRef> = list.pods().collect();
            earlier.pods.retain(|pod, _| named.contains(pod));
        }
    }

    /// Remembers what `reads` show of `pods`.
    pub(super) fn note_reads<'a>(&self, pods: &[&'a PodRef], reads: &LiveReads<'a>) {
        let mut earlier = self.earlier.lock();
        for &pod in pods {
            match reads.state_of(pod) {
                Some(PodState::Alive) => {
                    earlier.pods.insert(pod.clone(), Membership::Known);
                }
                // A pod that was once known stays known after it has gone.
                Some(PodState::Gone | PodState::Replaced) => {
                    let entry = earlier.pods.entry(pod.clone());
                    entry.or_insert(Membership::Missing);
                }
                Some(PodState::OutOfScope) | None => {}
            }
        }
    }

    /// Decides whether a pass may go on to revoke `orphans`. It may add to `reads`.
    ///
    /// # Errors
    ///
    /// [`Halted`](ErrorKind::Halted), or the error of a read that left the question open.
    pub(super) async fn run<'a>(
        &self,
        inventory: &impl PodInventory,
        phase: &Phase<'_>,
        list: &'a TokenList,
        reads: &mut LiveReads<'a>,
        orphans: &[Orphan<'_>],
    ) -> Result<()> {
        let mut counts = Counts::of(list, |pod| self.membership(inventory, reads, pod));
        if counts.may_be_wrong_cluster() {
            // The cache may only be behind, and a call for one pod has read only that pod.
            self.read_unchecked(inventory, phase, list, reads).await?;
            counts = Counts::of(list, |pod| self.membership(inventory, reads, pod));
        }
        if counts.is_wrong_cluster() {
            // If reads failed, the counts may mislead, and the failure is what needs mending.
            return Err(reads.worst_error().unwrap_or_else(|| halted(counts)));
        }
        if counts.is_right_cluster() {
            // These orphans now count as this cluster's. Otherwise revoking the tokens of the pods
            // that we saw go would leave only missing pods, and halt the next pass.
            let mut earlier = self.earlier.lock();
            for orphan in orphans {
                let pod = orphan.token.pod.clone();
                earlier.pods.insert(pod, Membership::Known);
            }
        }
        Ok(())
    }

    async fn read_unchecked<'a>(
        &self,
        inventory: &impl PodInventory,
        phase: &Phase<'_>,
        list: &'a TokenList,
        reads: &mut LiveReads<'a>,
    ) -> Result<()> {
        let Some(_reading) = deadline::before(phase.deadline, self.reading.lock()).await else {
            let message = "cannot check for the wrong cluster within the budget of the pass";
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        let unchecked: Vec<&PodRef> = list
            .pods()
            .filter(|pod| self.membership(inventory, reads, pod) == Membership::Unchecked)
            // A read that has just failed would only fail again.
            .filter(|pod| reads.get(pod).is_none())
            .filter(|pod| inventory.readiness_in(pod.namespace()).state().is_open())
            .collect();
        reads.read(inventory, phase, &unchecked).await;
        self.note_reads(&unchecked, reads);
        Ok(())
    }

    fn membership<'a>(
        &self,
        inventory: &impl PodInventory,
        reads: &LiveReads<'a>,
        pod: &'a PodRef,
    ) -> Membership {
        let live = reads.state_of(pod);
        match (inventory.cached(pod), live) {
            (Sighting::OutOfScope, _) | (_, Some(PodState::OutOfScope)) => Membership::OutOfScope,
            (Sighting::Present, _) | (_, Some(PodState::Alive)) => Membership::Known,
            // A pod that we saw being deleted still counts as this cluster's. Otherwise a scale to
            // zero would look like the wrong cluster.
            (Sighting::Departed, _) => Membership::Known,
            (Sighting::Unknown, _) => match self.earlier.lock().pods.get(pod) {
                Some(earlier) => *earlier,
                None if live.is_some() => Membership::Missing,
                None => Membership::Unchecked,
            },
        }
    }
}

/// How many of the distinct pods that tokens name have each [`Membership`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    known: usize,
    missing: usize,
    unchecked: usize,
}

impl Counts {
    /// It stops counting once so many pods are known that the rest could not change the outcome.
    fn of<'a>(list: &'a TokenList, membership: impl Fn(&'a PodRef) -> Membership) -> Self {
        let enough_known = MANY_PODS.max(list.tokens.len().div_ceil(NEXT_TO_NONE));
        let mut counts = Self::default();
        let mut seen = HashSet::new();
        for pod in list.pods() {
            if counts.known >= enough_known {
                break;
            }
            if !seen.insert(pod) {
                continue;
            }
            match membership(pod) {
                Membership::Known => counts.known += 1,
                Membership::Missing => counts.missing += 1,
                Membership::Unchecked => counts.unchecked += 1,
                Membership::OutOfScope => {}
            }
        }
        counts
    }

    fn total(self) -> usize {
        self.known + self.missing + self.unchecked
    }

    /// Whether there are many pods, and next to none of those that could be checked is known.
    fn is_wrong_cluster(self) -> bool {
        self.total() >= MANY_PODS && self.known * NEXT_TO_NONE < self.known + self.missing
    }

    /// Whether it would be the wrong cluster if every unchecked pod turned out to be missing.
    fn may_be_wrong_cluster(self) -> bool {
        self.total() >= MANY_PODS && self.known * NEXT_TO_NONE < self.total()
    }

    /// Whether the known pods prove the cluster, as opposed to there being too few pods to tell.
    fn is_right_cluster(self) -> bool {
        self.total() >= MANY_PODS && !self.may_be_wrong_cluster()
    }
}

fn halted(counts: Counts) -> Error {
    let message = format!(
        "halted with nothing revoked: tokens name {} pods, and this cluster knows only {} of them. \
         Is the kubeconfig another cluster's? \
         If those pods are really gone, override with trust_cluster(true)",
        counts.total(),
        counts.known,
    );
    Error::new(ErrorKind::Halted, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokens::Token;

    fn counts(known: usize, missing: usize, unchecked: usize) -> Counts {
        Counts {
            known,
            missing,
            unchecked,
        }
    }

    /// A list of `tokens` tokens, which go round the pods `p0` to `p{pods - 1}`.
    fn list(number: u64, tokens: usize, pods: usize) -> TokenList {
        let pod = |n: usize| PodRef::new("ns", format!("p{}", n % pods)).ok();
        let tokens: Vec<Token> = (0..tokens)
            .map(|n| Token::new(n.to_string(), pod(n)))
            .collect();
        TokenList {
            number,
            tokens: tokens.into(),
        }
    }

    #[test]
    fn the_wrong_cluster_takes_many_pods_and_next_to_none_known() {
        assert!(!counts(0, 9, 0).is_wrong_cluster());
        assert!(counts(0, 10, 0).is_wrong_cluster());
        assert!(!counts(5, 95, 0).is_wrong_cluster());
        assert!(counts(5, 96, 0).is_wrong_cluster());
    }

    #[test]
    fn failed_reads_do_not_make_a_sample_look_small() {
        assert!(counts(0, 1, 9).is_wrong_cluster());
    }

    #[test]
    fn one_unreadable_namespace_does_not_halt_the_rest() {
        assert!(!counts(1, 3, 1000).is_wrong_cluster());
    }

    #[test]
    fn unchecked_pods_leave_the_question_open() {
        assert!(!counts(5, 45, 50).may_be_wrong_cluster());
        assert!(counts(5, 45, 51).may_be_wrong_cluster());
        assert!(!counts(0, 0, 9).may_be_wrong_cluster());
        assert!(counts(0, 0, 10).may_be_wrong_cluster());
    }

    #[test]
    fn pods_are_counted_once_and_only_until_the_outcome_is_certain() {
        let count = |tokens: usize, pods: usize, known: usize| {
            Counts::of(&list(1, tokens, pods), |pod| {
                if pod.name()[1..].parse::<usize>().unwrap() < known {
                    Membership::Known
                } else {
                    Membership::Missing
                }
            })
        };
        assert_eq!(count(400, 3, 1), counts(1, 2, 0));
        assert_eq!(count(400, 400, 19), counts(19, 381, 0));
        assert_eq!(count(400, 400, 30), counts(20, 0, 0));
        assert_eq!(count(40, 40, 30), counts(MANY_PODS, 0, 0));
    }

    #[test]
    fn a_pod_is_forgotten_only_on_the_word_of_a_newer_list() {
        let check = WrongClusterCheck::default();
        let pod = PodRef::new("ns", "p0").unwrap();
        check.earlier.lock().pods.insert(pod, Membership::Missing);
        check.prune(&list(2, 1, 1));
        check.prune(&list(1, 0, 1));
        assert_eq!(check.earlier.lock().pods.len(), 1);
        check.prune(&list(3, 0, 1));
        assert!(check.earlier.lock().pods.is_empty());
    }
}
