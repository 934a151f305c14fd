//! Which of the UIDs that tokens name were ever in this cluster.

use std::collections::{BTreeMap, HashMap, HashSet};

use parking_lot::Mutex;

use super::{ProofInputs, SourceVerdict};
use crate::{
    Error,
    pods::{PodInventory, PodRef, Presence, Sighting},
    tokens::{TokenList, live_reads::LiveReads, plan::OwnedToken},
};

/// What live reads have shown about owners that are not in the cache. Without this memory, a reaper
/// that has no proof would read every token's pod again each time a pod is deleted.
///
/// Only the proof uses this memory. A revoke always needs a live read from its own pass.
#[derive(Default)]
pub(super) struct Sightings(Mutex<HashMap<PodRef, UidLocation>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum UidLocation {
    Here,
    /// No object here has the UID. An owner exists before its token does, so the UID will not
    /// appear later either.
    Nowhere,
}

impl Sightings {
    pub(super) fn prune(&self, list: &TokenList) {
        let mut found = self.0.lock();
        if !found.is_empty() {
            let named: HashSet<&PodRef> = list.owned().map(|it| it.owner).collect();
            found.retain(|owner, _| named.contains(owner));
        }
    }

    /// Whether `owner` has a UID, and this cluster has or had an object with that UID.
    pub(super) fn was_seen(&self, inventory: &impl PodInventory, owner: &PodRef) -> bool {
        owner.uid().is_some()
            && (matches!(
                inventory.cached(owner),
                Sighting::Present | Sighting::Departed
            ) || self.0.lock().get(owner) == Some(&UidLocation::Here))
    }

    /// Remembers the owners that `reads` have found with the UID that their token names.
    pub(super) fn note_reads<'a>(&self, tokens: &[OwnedToken<'a>], reads: &LiveReads<'a>) {
        for token in tokens.iter().filter(|it| it.owner.uid().is_some()) {
            if let Some(Ok(Presence::Present(found))) = reads.presence(token.owner)
                && found.uid() == token.owner.uid()
            {
                self.0.lock().insert(token.owner.clone(), UidLocation::Here);
            }
        }
    }

    /// Makes live reads for those UIDs of `tokens` that have not been searched for yet. Returns
    /// `None` if the search was complete, and otherwise a verdict that says why it was not.
    pub(super) async fn search<'a, P: PodInventory>(
        &self,
        inputs: &mut ProofInputs<'_, 'a, P>,
        tokens: &[OwnedToken<'a>],
    ) -> Option<SourceVerdict> {
        let inventory = inputs.inventory;
        let mut tokens = tokens.to_vec();
        tokens.retain(|it| it.owner.uid().is_some() && !self.0.lock().contains_key(it.owner));
        tokens.retain(|it| inventory.cached(it.owner) == Sighting::Unknown);
        tokens.retain(|it| {
            inventory
                .readiness_in(it.owner.namespace())
                .state()
                .is_open()
        });

        let owners = tokens.iter().map(|it| it.owner);
        let unread: Vec<&PodRef> = owners.filter(|it| inputs.reads.get(it).is_none()).collect();
        inputs.reads.read(inventory, inputs.phase, &unread).await;
        self.note_reads(&tokens, inputs.reads);

        let mut errors = Vec::new();
        let mut is_out_of_time = false;
        let mut absent: BTreeMap<&str, Vec<&PodRef>> = BTreeMap::new();
        for OwnedToken { owner, .. } in tokens {
            match inputs.reads.presence(owner) {
                Some(Ok(Presence::Absent)) => {
                    absent.entry(owner.namespace()).or_default().push(owner)
                }
                Some(Ok(Presence::Present(_))) => self.note(owner, UidLocation::Nowhere),
                Some(Ok(Presence::OutOfScope)) => {}
                Some(Err(error)) => errors.push(error.clone()),
                None => is_out_of_time = true,
            }
        }

        // A finished pod counts as absent, but its object is still in the cluster and shows its
        // UID.
        for (namespace, owners) in absent {
            let finished = match inventory.cluster() {
                Some(cluster) => {
                    inputs
                        .phase
                        .run("list finished pods", cluster.list_finished(namespace))
                        .await
                }
                None => Some(Ok(Vec::new())),
            };
            match finished {
                Some(Ok(finished)) => self.note_finished(&owners, &finished),
                Some(Err(error)) => errors.push(error),
                None => is_out_of_time = true,
            }
        }
        let failed = Error::worst(&errors).map(SourceVerdict::Unproven);
        failed.or(is_out_of_time.then_some(SourceVerdict::OutOfTime))
    }

    fn note_finished(&self, owners: &[&PodRef], finished: &[PodRef]) {
        let finished: HashSet<&PodRef> = finished.iter().collect();
        for owner in owners {
            let is_here = finished.contains(owner);
            self.note(
                owner,
                if is_here {
                    UidLocation::Here
                } else {
                    UidLocation::Nowhere
                },
            );
        }
    }

    /// Records where `owner` was found. The first finding stands, even after the owner is deleted.
    fn note(&self, owner: &PodRef, found: UidLocation) {
        self.0.lock().entry(owner.clone()).or_insert(found);
    }
}
