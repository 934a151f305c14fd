//! One pass of the reaper.
//!
//! 1. Wait for the gates, and get a token list that began after this call did.
//! 2. Keep the tokens whose owners are in the cache, and claim the others (`candidates.rs`).
//! 3. Read the owners of the claimed tokens live (`live_reads.rs`). A token whose owner is gone is
//!    an *orphan*.
//! 4. Keep the orphans that are not proven to belong to this cluster (`proof.rs`).
//! 5. Begin the grace period of each new orphan, and revoke those whose period has ended
//!    (`revoke.rs`).

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{TokenReaper, revoke::revoke_all};
use crate::{
    Error, ErrorKind, ReadinessGate, Reason, Report, Result,
    gate::{State, settle},
    internal::{
        deadline, names,
        pass::{Extent, SYNC_WAIT},
    },
    pods::{GroupKind, PodInventory, PodRef},
    tokens::{
        TokenList, TokenStore,
        live_reads::LiveReads,
        phase::{BudgetPhase, OUT_OF_TIME},
        plan::{Orphan, OwnedToken, OwnerState},
        proof::ProofInputs,
    },
};

/// However slow the store is, a call waits no longer than this between two lists.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct ReaperPass<'r, S, P> {
    pub reaper: &'r TokenReaper<S, P>,
    pub scope: Extent<'r>,
    pub report: &'r mut Report,
    pub kind: GroupKind,
    /// The number of the last list that began before this call did.
    too_old: u64,
    /// When to stop waiting for a gate's first sync.
    sync_deadline: Instant,
    /// When the budget runs out.
    deadline: Instant,
}

impl<'r, S: TokenStore, P: PodInventory> ReaperPass<'r, S, P> {
    pub(super) fn new(
        reaper: &'r TokenReaper<S, P>,
        scope: Extent<'r>,
        report: &'r mut Report,
    ) -> Self {
        Self {
            reaper,
            scope,
            report,
            kind: reaper.kind(),
            too_old: reaper.lists.last_started(),
            sync_deadline: deadline::after(SYNC_WAIT.min(reaper.budget / 2)),
            deadline: deadline::after(reaper.budget),
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        match self.scope {
            Extent::All => self.report.resync(),
            Extent::Namespace(namespace) => names::namespace(namespace)?,
            Extent::Object(namespace, name) => {
                self.kind.reference(namespace, name)?;
            }
        }
        let Err(closed) = self.wait_for_gates(self.namespace()).await else {
            return self.reap().await;
        };
        // A sweep continues, since other namespaces may be healthy. A standby stops, since its gate
        // is closed for every namespace.
        let is_standby = self.reaper.controls.gate.readiness().state() == State::Standby;
        if is_standby || self.scope.namespace().is_some() {
            return Err(closed);
        }
        match self.reap().await {
            Ok(()) => Err(closed),
            Err(failed) => Err(Error::worst([&closed, &failed]).unwrap_or(failed)),
        }
    }

    async fn reap(&mut self) -> Result<()> {
        let reaper = self.reaper;
        // Tokens are listed before pods are read. Every listed token's pod was created before the
        // list, so the reads below find that pod unless it is gone.
        let list = self.list_tokens().await?;

        // The claims last until the revokes have ended.
        let (candidates, _claims) = self.claim_candidates(&list).await?;
        let owners: Vec<&PodRef> = candidates.iter().map(|token| token.owner).collect();
        let mut reads = LiveReads::default();
        reads.read(&reaper.pods, &self.read_phase(), &owners).await;
        let mut orphans = self.find_orphans(&list, &candidates, &reads);

        if let Some(proof) = &reaper.proof {
            let inputs = ProofInputs {
                inventory: &reaper.pods,
                phase: &self.read_phase(),
                list: &list,
                reads: &mut reads,
            };
            orphans = proof
                .filter(inputs, &candidates, orphans, self.report)
                .await;
        }

        let due = self.past_grace(orphans);
        let phase = self.phase(deadline::left(self.deadline));
        revoke_all(reaper, &phase, list.number, due, self.report).await;
        Ok(())
    }

    /// The namespace of the pass. A sweep has none, and neither has a cluster-scoped owner.
    pub(super) fn namespace(&self) -> Option<&'r str> {
        self.scope.namespace().filter(|it| !it.is_empty())
    }

    /// Waits for the gates and the inventory to sync, and checks that they are open.
    pub(super) async fn wait_for_gates(&self, namespace: Option<&str>) -> Result<()> {
        let TokenReaper { controls, pods, .. } = self.reaper;
        let gates = settle(
            &controls.gate,
            namespace,
            deadline::left(self.sync_deadline),
        )
        .await;
        gates.check()?;
        let inventory = settle(pods, namespace, deadline::left(self.sync_deadline)).await;
        inventory.check()
    }

    async fn list_tokens(&self) -> Result<TokenList> {
        let reaper = self.reaper;
        let budget = reaper.budget;
        let longest_pause = match self.scope {
            // The pause after a list grows with the list's duration. The first list may be unusually slow,
            // because it fills the store's own cache, so it is followed by no pause.
            Extent::All if self.too_old == 0 => Duration::ZERO,
            // The pause counts against the budget, so the pause must leave most of the budget for
            // work.
            _ => LONGEST_PAUSE.min(budget / 4),
        };
        let request = || async { reaper.store.list().await.map(Arc::new) };
        let shared = reaper.lists.get(self.too_old, longest_pause, request);
        let Some(shared) = deadline::before(self.deadline, shared).await else {
            let message = format!("cannot list tokens: no answer within the budget of {budget:?}");
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        let shared = shared?;
        let list = TokenList {
            number: shared.number,
            tokens: shared.value,
            kind: self.kind.clone(),
        };
        if reaper.history.prune(&list)
            && let Some(proof) = &reaper.proof
        {
            proof.prune(&list);
        }
        Ok(list)
    }

    /// Returns the candidates whose owners are gone, and adds the others to the report.
    fn find_orphans<'a>(
        &mut self,
        list: &TokenList,
        candidates: &[OwnedToken<'a>],
        reads: &LiveReads<'a>,
    ) -> Vec<Orphan<'a>> {
        let history = &self.reaper.history;
        let mut orphans = Vec::new();
        for &token in candidates {
            let Some(read) = reads.get(token.owner) else {
                self.report.defer(token.id(), OUT_OF_TIME);
                continue;
            };
            let latest_pod = history.latest_pod(token);
            let owner = latest_pod
                .as_deref()
                .filter(|_| self.has_only_a_pod_name(token));
            let owner = owner.unwrap_or(token.owner);
            let kind = &self.kind;
            match read
                .presence
                .as_ref()
                .map(|live| OwnerState::of(owner, live))
            {
                Ok(OwnerState::Gone) => {
                    if self.has_only_a_pod_name(token) {
                        history.note_no_pod(token);
                    }
                    let why = format!("{kind} {owner} is gone");
                    orphans.push(Orphan { token, why });
                    continue;
                }
                Ok(OwnerState::Replaced) if kind.is_pod() => {
                    let why = format!("pod {owner} was replaced by another pod of that name");
                    orphans.push(Orphan { token, why });
                    continue;
                }
                Ok(OwnerState::Replaced) => {
                    let why = format!(
                        "{kind} {owner} has another UID now, as after a restore from a backup"
                    );
                    history.note_alive(&[token]);
                    self.report.push(Reason::CannotTell, token.id(), why);
                }
                Ok(OwnerState::Alive(found)) => {
                    if self.has_only_a_pod_name(token) {
                        history.note_latest_pod(token, found);
                    }
                    history.note_alive(&[token]);
                    self.report.tally(Reason::Current, 1);
                }
                Ok(OwnerState::OutOfScope) => self.report.tally(Reason::OutOfScope, 1),
                Err(error) => self.report.fail(token.id(), error.clone()),
            }
            // The token is kept, and may be a candidate again. The next pass tries other tokens
            // first.
            if read.attempted {
                history.note_attempt(token.id(), list.number);
            }
        }
        orphans
    }

    /// Whether the token names a pod with no UID. Only a live read can then distinguish its pod
    /// from later pods of the same name.
    pub(super) fn has_only_a_pod_name(&self, token: OwnedToken<'_>) -> bool {
        token.owner.uid().is_none() && self.kind.is_pod()
    }

    /// Begins the grace periods of new orphans, and returns those whose period has ended.
    fn past_grace<'a>(&mut self, orphans: Vec<Orphan<'a>>) -> Vec<Orphan<'a>> {
        let now = Instant::now();
        let mut due = Vec::new();
        for orphan in orphans {
            let gone_since = self.reaper.history.note_gone(orphan.token, now);
            match self.grace_left(gone_since) {
                Some(left) => self.report_grace(orphan.token, left),
                None => due.push(orphan),
            }
        }
        due
    }

    /// What is left of the grace period, or `None` once the period has ended.
    pub(super) fn grace_left(&self, gone_since: Instant) -> Option<Duration> {
        let left = self.reaper.grace.saturating_sub(gone_since.elapsed());
        if left.is_zero() { None } else { Some(left) }
    }

    pub(super) fn report_grace(&mut self, token: OwnedToken<'_>, left: Duration) {
        let why = format!("{} {} is gone", self.kind, token.owner);
        self.report.push(Reason::Grace, token.id(), why);
        self.report.due_in(left);
    }

    /// Reads get half of the time that is left, so that they never starve the revokes.
    pub(super) fn read_phase(&self) -> BudgetPhase<'r> {
        self.phase(deadline::left(self.deadline) / 2)
    }

    fn phase(&self, length: Duration) -> BudgetPhase<'r> {
        BudgetPhase::new(&self.reaper.in_flight, self.reaper.concurrency, length)
    }
}
