//! One pass of the reaper: list the tokens, read their pods live, and revoke.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{TokenReaper, revoke::revoke_all};
use crate::{
    Error, ErrorKind, ReadinessGate, Reason, Report, Result,
    gate::{State, readiness_of, settle},
    internal::{
        deadline, names,
        pass::{Extent, SYNC_WAIT},
    },
    pods::{PodInventory, PodRef},
    tokens::{
        TokenList, TokenStore,
        history::{Claim, Unclaimable},
        live_reads::LiveReads,
        phase::{OUT_OF_TIME, Phase},
        plan::{self, Orphan, PodState, PodToken},
    },
};

/// However slow the store is, a call waits no longer than this between two lists.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Run<'r, S, P> {
    reaper: &'r TokenReaper<S, P>,
    scope: Extent<'r>,
    report: &'r mut Report,
    /// The number of the last list that began before this call did.
    too_old: u64,
    /// When to stop waiting for a gate's first sync.
    sync_deadline: Instant,
    /// When the budget runs out.
    deadline: Instant,
}

impl<'r, S: TokenStore, P: PodInventory> Run<'r, S, P> {
    pub(super) fn new(
        reaper: &'r TokenReaper<S, P>,
        scope: Extent<'r>,
        report: &'r mut Report,
    ) -> Self {
        Self {
            reaper,
            scope,
            report,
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
                PodRef::new(namespace, name)?;
            }
        }
        let Err(closed) = self.wait_for_gates(self.scope.namespace()).await else {
            return self.reap().await;
        };
        // A sweep goes on, since other namespaces may be healthy. On a standby none is.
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
        // Tokens are listed before pods are read. A pod that logs in after the list is not in it,
        // so a read cannot be too early to see the pod of a listed token.
        let list = self.list_tokens().await?;

        // The claims last until the revokes have ended.
        let (candidates, _claims) = self.claim_candidates(&list).await;
        let pods: Vec<&PodRef> = candidates.iter().map(|token| token.pod).collect();
        let mut reads = LiveReads::default();
        reads.read(&reaper.pods, &self.read_phase(), &pods).await;
        let orphans = self.find_orphans(&list, &candidates, &reads);

        if let Some(check) = &reaper.wrong_cluster {
            check.note_reads(&pods, &reads);
            // The check comes before any grace period begins, so that a halt starts no clock.
            if !orphans.is_empty() {
                let phase = self.read_phase();
                check
                    .run(&reaper.pods, &phase, &list, &mut reads, &orphans)
                    .await?;
            }
        }

        let due = self.past_grace(orphans);
        let phase = self.phase(deadline::left(self.deadline));
        revoke_all(reaper, &phase, list.number, due, self.report).await;
        Ok(())
    }

    /// Waits for the gates and the inventory to sync, and checks that they are open.
    async fn wait_for_gates(&self, namespace: Option<&str>) -> Result<()> {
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
        // The pause counts against the budget, so it must leave most of that for the work.
        let longest_pause = LONGEST_PAUSE.min(budget / 4);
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
        };
        reaper.history.prune(&list);
        if let Some(check) = &reaper.wrong_cluster {
            check.prune(&list);
        }
        Ok(list)
    }

    /// The tokens whose pods this pass must read live, and its claims on them. Every other token in
    /// scope is reported here.
    async fn claim_candidates<'a>(
        &mut self,
        list: &'a TokenList,
    ) -> (Vec<PodToken<'a>>, Vec<Claim<'a>>)
    where
        'r: 'a,
    {
        let TokenReaper { pods, history, .. } = self.reaper;
        let closed = self.closed_namespaces(list).await;
        let triage = plan::triage(&list.tokens, self.scope, |pod| pods.cached(pod));
        self.report.tally(Reason::Current, triage.cached.len());
        self.report.tally(Reason::NoPod, triage.no_pod);
        self.report.tally(Reason::OutOfScope, triage.out_of_scope);
        history.note_alive(&triage.cached);

        let mut candidates = Vec::new();
        let mut claims = Vec::new();
        for token in triage.candidates {
            if let Some(error) = closed.get(token.pod.namespace()) {
                self.report.fail(token.id(), error.clone());
                continue;
            }
            // A pod is not read again until its grace period has ended.
            let gone_since = history.gone_since(token);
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
                    let why = "another call is dealing with it";
                    self.report.defer(token.id(), why);
                }
                // The call that revoked it has reported it.
                Err(Unclaimable::Revoked) => {}
            }
        }
        history.sort_by_last_attempt(&mut candidates);
        (candidates, claims)
    }

    /// The namespaces of this pass's tokens for which a gate or the inventory is closed, and why.
    async fn closed_namespaces<'a>(&self, list: &'a TokenList) -> HashMap<&'a str, Error> {
        let TokenReaper { controls, pods, .. } = self.reaper;
        let mut closed = HashMap::new();
        let inventory = readiness_of(pods, self.scope.namespace());
        let gates = readiness_of(&controls.gate, self.scope.namespace());
        if inventory.check().is_ok() && gates.check().is_ok() {
            return closed;
        }
        let namespaces: HashSet<&str> = list
            .pods()
            .filter(|pod| plan::covers(self.scope, Some(pod)))
            .map(PodRef::namespace)
            .collect();
        for namespace in namespaces {
            if let Err(error) = self.wait_for_gates(Some(namespace)).await {
                closed.insert(namespace, error);
            }
        }
        closed
    }

    /// The candidates whose pods are gone. The others are reported here.
    fn find_orphans<'a>(
        &mut self,
        list: &TokenList,
        candidates: &[PodToken<'a>],
        reads: &LiveReads<'a>,
    ) -> Vec<Orphan<'a>> {
        let history = &self.reaper.history;
        let mut orphans = Vec::new();
        for &token in candidates {
            let pod = token.pod;
            let Some(read) = reads.get(pod) else {
                self.report.defer(token.id(), OUT_OF_TIME);
                continue;
            };
            match read.presence.as_ref().map(|live| PodState::of(pod, live)) {
                Ok(PodState::Gone) => {
                    let why = format!("pod {pod} is gone");
                    orphans.push(Orphan { token, why });
                    continue;
                }
                Ok(PodState::Replaced) => {
                    let why = format!("pod {pod} was replaced by a namesake");
                    orphans.push(Orphan { token, why });
                    continue;
                }
                Ok(PodState::Alive) => {
                    history.note_alive(&[token]);
                    self.report.tally(Reason::Current, 1);
                }
                Ok(PodState::OutOfScope) => self.report.tally(Reason::OutOfScope, 1),
                Err(error) => self.report.fail(token.id(), error.clone()),
            }
            // The token stays, and will be a candidate again. Others go first next time.
            if read.attempted {
                history.note_attempt(token.id(), list.number);
            }
        }
        orphans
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

    /// `None` once the grace period has ended.
    fn grace_left(&self, gone_since: Instant) -> Option<Duration> {
        let left = self.reaper.grace.saturating_sub(gone_since.elapsed());
        if left.is_zero() { None } else { Some(left) }
    }

    fn report_grace(&mut self, token: PodToken<'_>, left: Duration) {
        let why = format!("pod {} is gone", token.pod);
        self.report.push(Reason::Grace, token.id(), why);
        self.report.due_in(left);
    }

    /// Reads get half of the time that is left, so that they never starve the revokes.
    fn read_phase(&self) -> Phase<'r> {
        self.phase(deadline::left(self.deadline) / 2)
    }

    fn phase(&self, length: Duration) -> Phase<'r> {
        Phase::new(&self.reaper.in_flight, self.reaper.concurrency, length)
    }
}
