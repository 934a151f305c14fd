//! Picks the tokens whose owners a pass must read live.

use std::collections::{HashMap, HashSet};

use super::{TokenReaper, run::ReaperPass};
use crate::{
    Error, ErrorKind, Reason, Result,
    gate::readiness_of,
    pods::{PodInventory, Sighting},
    tokens::{
        TokenList, TokenStore,
        history::{TokenClaim, Unclaimable},
        phase::OUT_OF_TIME,
        plan::{self, OwnedToken},
        summarize,
    },
};

impl<'r, S: TokenStore, P: PodInventory> ReaperPass<'r, S, P> {
    /// Returns the tokens whose owners this pass must read live, and the pass's claims on those
    /// tokens. Every other token in scope is added to the report here.
    pub(super) async fn claim_candidates<'a>(
        &mut self,
        list: &'a TokenList,
    ) -> Result<(Vec<OwnedToken<'a>>, Vec<TokenClaim<'a>>)>
    where
        'r: 'a,
    {
        let TokenReaper { history, proof, .. } = self.reaper;
        let closed = self.closed_namespaces(list).await;
        let cluster_uid = self.cluster_uid_if_needed(list).await?;
        let triage = plan::triage(list, self.scope, cluster_uid.as_deref(), |it| {
            self.cached(it)
        });
        self.report.tally(Reason::Current, triage.cached.len());
        self.report.tally(Reason::NoPod, triage.no_owner);
        self.report.tally(Reason::OutOfScope, triage.out_of_scope);
        let why = "the recorded cluster is not this one";
        summarize(
            self.report,
            Reason::OutOfScope,
            triage.of_other_clusters,
            why,
        );
        history.note_alive(&triage.cached);
        if let Some(proof) = proof {
            proof.note_cached(&triage.cached);
        }

        let mut candidates = Vec::new();
        let mut claims = Vec::new();
        for token in triage.candidates {
            if let Some(error) = closed.get(token.owner.namespace()) {
                self.report.fail(token.id(), error.clone());
                continue;
            }
            // An owner is not read again until its grace period has ended, unless the cache
            // suggests that the owner has come back.
            let gone_since = history
                .gone_since(token)
                .filter(|_| !self.may_be_back(token));
            if let Some(left) = gone_since.and_then(|since| self.grace_left(since)) {
                self.report_grace(token, left);
                continue;
            }
            match history.claim(token.id(), list.number) {
                Ok(claim) => {
                    candidates.push(token);
                    claims.push(claim);
                }
                Err(Unclaimable::Busy) => {
                    let why = "a concurrent call is working on this token";
                    self.report.defer(token.id(), why);
                }
                // The call that revoked it has reported it.
                Err(Unclaimable::Revoked) => {}
            }
        }
        history.sort_by_last_attempt(&mut candidates);
        Ok((candidates, claims))
    }

    /// What the cache says about a token's owner. `Present` means that no live read is needed.
    fn cached(&self, token: OwnedToken<'_>) -> Sighting {
        let TokenReaper { pods, history, .. } = self.reaper;
        if !self.has_only_a_pod_name(token) {
            return pods.cached(token.owner);
        }
        if let Some(pod) = history.latest_pod(token) {
            return pods.cached(&pod);
        }
        // The token needs one live read to learn its pod's UID. The UID in the cache is not good
        // enough, because the cache may still hold an earlier pod of the same name.
        match pods.cached(token.owner) {
            Sighting::Present => Sighting::Unknown,
            other => other,
        }
    }

    /// Whether the cache has the owner's name again, as after a restore from a backup, or when the kubelet has made
    /// the mirror of a static pod again.
    fn may_be_back(&self, token: OwnedToken<'_>) -> bool {
        let name_alone = token.owner.clone().with_uid("");
        (!self.kind.is_pod() || self.has_only_a_pod_name(token))
            && self.reaper.pods.cached(&name_alone) == Sighting::Present
    }

    /// This cluster's UID. It is read only if a token of this pass records a cluster, and the
    /// inventory exposes its API server.
    async fn cluster_uid_if_needed(&self, list: &TokenList) -> Result<Option<String>> {
        let is_needed = self
            .in_scope(list)
            .any(|it| it.token.cluster_uid().is_some());
        let Some(cluster) = self.reaper.pods.cluster().filter(|_| is_needed) else {
            return Ok(None);
        };
        let phase = self.read_phase();
        let read = phase.run("read the cluster's UID", cluster.identity.uid());
        let out_of_time = || Err(Error::new(ErrorKind::Timeout, OUT_OF_TIME));
        read.await.unwrap_or_else(out_of_time).map(Some)
    }

    /// Among the namespaces of this pass's tokens, those for which a gate or the inventory is
    /// closed, each with the cause.
    async fn closed_namespaces<'a>(&self, list: &'a TokenList) -> HashMap<&'a str, Error> {
        let TokenReaper { controls, pods, .. } = self.reaper;
        let mut closed = HashMap::new();
        let inventory = readiness_of(pods, self.namespace());
        let gates = readiness_of(&controls.gate, self.namespace());
        if inventory.check().is_ok() && gates.check().is_ok() {
            return closed;
        }
        let namespaces: HashSet<Option<&str>> = self
            .in_scope(list)
            .map(|it| it.owner.namespace_if_any())
            .collect();
        for namespace in namespaces {
            if let Err(error) = self.wait_for_gates(namespace).await {
                closed.insert(namespace.unwrap_or_default(), error);
            }
        }
        closed
    }

    fn in_scope<'a>(&self, list: &'a TokenList) -> impl Iterator<Item = OwnedToken<'a>> {
        list.owned().filter(|it| plan::covers(self.scope, it.owner))
    }
}
