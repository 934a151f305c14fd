//! Proves that a token belongs to this cluster, which is required before the token is revoked.
//!
//! The pods of another cluster all look gone from here, even to a live read. So each token whose
//! owner is gone goes through the steps below, together with the other tokens of its *source*. A
//! source is an [`Issuer`], or the user's own store. A UID was *seen here* if this cluster has or
//! had an object with that UID.
//!
//! 1. A token is proven if it records this cluster, or if its owner's UID was seen here. This costs
//!    no request, and covers most pods that go while the reaper runs (`proof/sightings.rs`).
//! 2. Read the source's configuration to learn which clusters it trusts (`trust.rs`). If the source
//!    trusts only this cluster, all its tokens are proven. A user's store has no configuration: its
//!    contract says that it serves one cluster, and `cluster_uid` says which.
//! 3. The cache may have missed a UID, so look for the UIDs of the source's tokens with live reads.
//! 4. If the source trusts exactly one cluster, one token whose UID was seen here proves all the
//!    tokens of the source. Otherwise such a token proves only itself.

mod sightings;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use self::sightings::Sightings;
use super::{
    Issuer, Token, TokenList, Trusts,
    live_reads::LiveReads,
    phase::{BudgetPhase, OUT_OF_TIME},
    plan::{Orphan, OwnedToken},
};
use crate::{Error, ErrorKind, Reason, Report, internal::deadline, pods::PodInventory};

/// The ID of an issuer, or `None` for the user's own store.
type TokenSource = Option<u64>;

fn source_of(token: &Token) -> TokenSource {
    token.issuer.as_ref().map(|issuer| issuer.id)
}

#[derive(Default)]
pub(super) struct Proof {
    sightings: Sightings,
    /// The sources that have had a token whose UID was seen here. That token may be revoked by now.
    seen_here: Mutex<HashSet<TokenSource>>,
    /// For each issuer: the number of the list after which its configuration was read, and the
    /// clusters that it trusts.
    trusts: Mutex<HashMap<u64, (u64, Trusts)>>,
    /// A pass holds this lock during steps 2 to 4, so that concurrent passes wait for its results
    /// and do not repeat its requests.
    reading: tokio::sync::Mutex<()>,
}

/// What a pass gives the proof to work with.
pub(super) struct ProofInputs<'p, 'a, P> {
    pub inventory: &'p P,
    pub phase: &'p BudgetPhase<'p>,
    pub list: &'a TokenList,
    /// The live reads that the pass has made so far. The proof may add more.
    pub reads: &'p mut LiveReads<'a>,
}

/// The result of steps 2 to 4 for one source. It applies to the tokens that step 1 did not prove.
enum SourceVerdict {
    Ours,
    /// The tokens are kept, and reported as failed: a person has to act, or a read has failed.
    Unproven(Error),
    /// The source may serve other clusters too, so unproven tokens are expected. They are kept, and
    /// the pass does not fail.
    Shared(String),
    OutOfTime,
}

impl Proof {
    /// Forgets the owners and the issuers that no token names any more.
    pub(super) fn prune(&self, list: &TokenList) {
        self.sightings.prune(list);
        let mut seen_here = self.seen_here.lock();
        let mut trusts = self.trusts.lock();
        let is_listed = |id: u64| list.tokens.iter().any(|it| source_of(it) == Some(id));
        seen_here.retain(|source| source.is_none_or(is_listed));
        trusts.retain(|id, _| is_listed(*id));
    }

    /// Takes tokens whose pods or other owners are in our cache. If such a token records its owner's UID, it shows
    /// that its auth method or mount has issued tokens in this cluster, and that fact is remembered.
    pub(super) fn note_cached(&self, tokens: &[OwnedToken<'_>]) {
        let mut seen_here = self.seen_here.lock();
        for same_source in tokens.chunk_by(|a, b| source_of(a.token) == source_of(b.token)) {
            let witness = same_source.iter().find(|it| can_prove_its_source(**it));
            seen_here.extend(witness.map(|it| source_of(it.token)));
        }
    }

    /// Returns the orphans that are proven to belong to this cluster, and reports the others.
    pub(super) async fn filter<'a, P: PodInventory>(
        &self,
        mut inputs: ProofInputs<'_, 'a, P>,
        candidates: &[OwnedToken<'a>],
        mut orphans: Vec<Orphan<'a>>,
        report: &mut Report,
    ) -> Vec<Orphan<'a>> {
        let inventory = inputs.inventory;
        self.sightings.note_reads(candidates, inputs.reads);
        self.note_seen(inventory, candidates);
        // Tokens that record another cluster were left out before any owner was read.
        let is_proven_alone = |it: OwnedToken<'_>| {
            it.token.cluster_uid().is_some() || self.sightings.was_seen(inventory, it.owner)
        };

        let mut by_source: BTreeMap<TokenSource, Vec<OwnedToken<'a>>> = BTreeMap::new();
        for orphan in orphans.iter().filter(|it| !is_proven_alone(it.token)) {
            let tokens = by_source.entry(source_of(orphan.token.token)).or_default();
            tokens.push(orphan.token);
        }
        let mut kept = HashSet::new();
        for mut tokens in by_source.into_values() {
            let issuer = tokens[0].token.issuer.as_ref();
            let verdict = self.judge_source(&mut inputs, issuer, &tokens).await;
            tokens.retain(|it| !is_proven_alone(*it));
            let ids = tokens.iter().map(|it| it.id());
            match verdict {
                SourceVerdict::Ours => continue,
                SourceVerdict::Unproven(error) => ids.for_each(|id| report.fail(id, error.clone())),
                SourceVerdict::OutOfTime => ids.for_each(|id| report.defer(id, OUT_OF_TIME)),
                SourceVerdict::Shared(why) => {
                    super::summarize(report, Reason::CannotTell, tokens.len(), &why);
                }
            }
            kept.extend(tokens.iter().map(|it| it.id()));
        }
        orphans.retain(|orphan| !kept.contains(orphan.token.id()));
        orphans
    }

    /// Steps 2 to 4, for the `orphans` of one source.
    async fn judge_source<'a, P: PodInventory>(
        &self,
        inputs: &mut ProofInputs<'_, 'a, P>,
        issuer: Option<&Arc<Issuer>>,
        orphans: &[OwnedToken<'a>],
    ) -> SourceVerdict {
        let Some(_reading) = deadline::before(inputs.phase.deadline, self.reading.lock()).await
        else {
            return SourceVerdict::OutOfTime;
        };
        let trusts = match issuer {
            Some(issuer) => match self.read_configuration(inputs, issuer).await {
                Some(Ok(trusts)) => trusts,
                Some(Err(error)) => return SourceVerdict::Unproven(error),
                None => return SourceVerdict::OutOfTime,
            },
            None => trust_of_a_users_store(inputs.inventory),
        };
        let name = issuer.map_or("this store", |issuer| &issuer.name);
        let verdict = match trusts {
            Trusts::OnlyThisCluster => return SourceVerdict::Ours,
            Trusts::OneCluster(why) => {
                let source = issuer.map(|issuer| issuer.id);
                let unproven = no_proof(name, inputs.list, &why);
                return self.find_witness(inputs, source, unproven).await;
            }
            Trusts::SeveralClusters(why) => SourceVerdict::Shared(shared(name, &why)),
            Trusts::AnotherCluster(why) => SourceVerdict::Unproven(another_cluster(name, &why)),
        };
        self.sightings
            .search(inputs, orphans)
            .await
            .unwrap_or(verdict)
    }

    /// The clusters that `issuer` trusts, from a read that began after the tokens were listed. An
    /// auth method can be moved to another cluster, so an older read says nothing about the listed
    /// tokens.
    async fn read_configuration<P: PodInventory>(
        &self,
        inputs: &ProofInputs<'_, '_, P>,
        issuer: &Issuer,
    ) -> Option<crate::Result<Trusts>> {
        let list = inputs.list.number;
        let earlier = self.trusts.lock().get(&issuer.id).cloned();
        if let Some((_, trusts)) = earlier.as_ref().filter(|(number, _)| *number >= list) {
            return Some(Ok(trusts.clone()));
        }
        let cluster = inputs.inventory.cluster().map(|it| &*it.identity);
        let what = format!("read the configuration of {}", issuer.name);
        let read = issuer.configuration.compare(cluster);
        let trusts = match (inputs.phase.run(&what, read).await?, earlier) {
            (Err(error), _) => return Some(Err(error)),
            // An inconclusive read must not override an earlier finding that the issuer trusts
            // another cluster.
            (Ok(Trusts::OneCluster(_)), Some((_, known @ Trusts::AnotherCluster(_)))) => known,
            (Ok(trusts), _) => trusts,
        };
        self.trusts.lock().insert(issuer.id, (list, trusts.clone()));
        Some(Ok(trusts))
    }

    /// Looks for a token of `source` whose UID was seen here: first in memory, and then with live
    /// reads. One such token proves the whole source.
    async fn find_witness<'a, P: PodInventory>(
        &self,
        inputs: &mut ProofInputs<'_, 'a, P>,
        source: TokenSource,
        unproven: Error,
    ) -> SourceVerdict {
        let is_proven = || self.seen_here.lock().contains(&source);
        if is_proven() {
            return SourceVerdict::Ours;
        }
        let mut tokens: Vec<OwnedToken<'a>> = inputs.list.owned().collect();
        tokens.retain(|it| source_of(it.token) == source && can_prove_its_source(*it));
        self.note_seen(inputs.inventory, &tokens);
        if is_proven() {
            return SourceVerdict::Ours;
        }
        let interrupted = self.sightings.search(inputs, &tokens).await;
        self.note_seen(inputs.inventory, &tokens);
        if is_proven() {
            return SourceVerdict::Ours;
        }
        interrupted.unwrap_or(SourceVerdict::Unproven(unproven))
    }

    /// Notes the source of each token whose UID was seen here.
    fn note_seen(&self, inventory: &impl PodInventory, tokens: &[OwnedToken<'_>]) {
        for &token in tokens.iter().filter(|it| can_prove_its_source(**it)) {
            let source = source_of(token.token);
            let is_known = self.seen_here.lock().contains(&source);
            if !is_known && self.sightings.was_seen(inventory, token.owner) {
                self.seen_here.lock().insert(source);
            }
        }
    }
}

/// Whether `token` can prove the other tokens of its source. A token with only a name cannot, since
/// any cluster may use that name. Neither can a token that records its cluster, since several
/// clusters may share its store.
fn can_prove_its_source(token: OwnedToken<'_>) -> bool {
    token.owner.uid().is_some() && token.token.cluster_uid().is_none()
}

fn trust_of_a_users_store(inventory: &impl PodInventory) -> Trusts {
    // Each live read has already checked the cluster against `cluster_uid`.
    if inventory
        .cluster()
        .is_some_and(|it| it.identity.is_pinned())
    {
        return Trusts::OnlyThisCluster;
    }
    let why = "the inventory has no cluster_uid, which would say which cluster the store serves";
    Trusts::OneCluster(Error::new(ErrorKind::Halted, why))
}

fn no_proof(source: &str, list: &TokenList, why: &Error) -> Error {
    let kind = if why.is_fatal() {
        ErrorKind::Halted
    } else {
        why.kind()
    };
    let message = format!(
        "nothing proves that the tokens of {source} belong to this cluster, so they are kept. One \
         token with the UID of a {} in this cluster would prove it. The configuration could also \
         prove it, but {}. If you are sure of the cluster, skip the proof with trust_cluster(true)",
        list.kind,
        why.message(),
    );
    Error::new(kind, message)
}

fn another_cluster(source: &str, why: &str) -> Error {
    let message = format!(
        "{source} trusts another cluster, so its tokens are kept: {why}. Check the kubeconfig, \
         and give the reaper only the auth methods that this cluster's pods log in with"
    );
    Error::new(ErrorKind::Halted, message)
}

fn shared(source: &str, why: &str) -> String {
    format!(
        "{source} may serve several clusters, because {why}, and the pods of these tokens were \
         never seen in this cluster. To have the tokens revoked, make it trust this cluster alone"
    )
}
