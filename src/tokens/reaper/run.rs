//! One pass of the reaper.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::TokenReaper;
use crate::{
    Error, ErrorKind, ReadinessGate, Reason, Report, Result,
    gate::{State, readiness_of, settle},
    internal::{
        deadline, names,
        pass::{SYNC_WAIT, Scope},
    },
    pods::{PodInventory, PodRef, Sighting},
    tokens::{
        TokenStore,
        confirm::{Findings, Phase, confirm, name_of},
        ledger::{Claim, Gone, Turn},
        lister::Listed,
        plan::{self, Census, Held, Standing, Verdict},
    },
};

/// A token whose pod a live read has shown to be gone.
struct Orphan<'a> {
    held: Held<'a>,
    why: String,
}

pub(super) struct Run<'r, S, P> {
    reaper: &'r TokenReaper<S, P>,
    scope: Scope<'r>,
    report: &'r mut Report,
    /// The last list that is too old for this call.
    stale_list: u64,
    sync_end: Instant,
    end: Instant,
}

impl<'r, S: TokenStore, P: PodInventory> Run<'r, S, P> {
    pub(super) fn new(
        reaper: &'r TokenReaper<S, P>,
        scope: Scope<'r>,
        report: &'r mut Report,
    ) -> Self {
        let (sync_end, end) = (
            deadline::after(SYNC_WAIT.min(reaper.budget / 2)),
            deadline::after(reaper.budget),
        );
        Self {
            reaper,
            scope,
            report,
            stale_list: reaper.lister.begun(),
            sync_end,
            end,
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        match self.scope {
            Scope::All => self.report.resync(),
            Scope::Namespace(namespace) => names::namespace(namespace)?,
            Scope::Object(namespace, name) => PodRef::new(namespace, name).map(drop)?,
        }
        let gates = self.open(self.scope.namespace()).await;
        // A sweep may still find healthy namespaces. A standby has none.
        let standby = self.reaper.controls.gate.readiness().state() == State::Standby;
        if gates.is_err() && (standby || self.scope.namespace().is_some()) {
            return gates;
        }
        let work = self.reap().await;
        Error::worst([gates.err(), work.err()].iter().flatten()).map_or(Ok(()), Err)
    }

    async fn reap(&mut self) -> Result<()> {
        // Tokens first: a pod that logs in after this list is not in it, so it cannot be a suspect.
        let listed = self.list().await?;
        let (suspects, _claims) = self.suspects(&listed).await;
        let reading = self.phase(2);
        let mut findings = confirm(
            &self.reaper.pods,
            &reading,
            suspects.iter().map(|held| held.pod).collect(),
        )
        .await;
        let orphans = self.judge(&listed, suspects, &findings);
        if orphans.is_empty() {
            return Ok(());
        }
        let vouched = self.check_cluster(&listed, &mut findings).await?;
        let due = self.past_grace(orphans, vouched);
        self.revoke(&listed, due).await;
        Ok(())
    }

    /// Waits for the gates to sync, and checks them.
    async fn open(&self, namespace: Option<&str>) -> Result<()> {
        let TokenReaper { controls, pods, .. } = self.reaper;
        settle(&controls.gate, namespace, deadline::left(self.sync_end))
            .await
            .check()?;
        settle(pods, namespace, deadline::left(self.sync_end))
            .await
            .check()
    }

    async fn list(&self) -> Result<Listed> {
        let TokenReaper {
            lister,
            store,
            ledger,
            budget,
            ..
        } = self.reaper;
        let slow = || {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("cannot list tokens: no answer within the budget of {budget:?}"),
            ))
        };
        let listed = deadline::before(self.end, lister.list(store, self.stale_list))
            .await
            .unwrap_or_else(slow)?;
        ledger.prune(&listed);
        Ok(listed)
    }

    /// The tokens that this pass must read live, and its claims on them.
    async fn suspects<'a>(&mut self, listed: &'a Listed) -> (Vec<Held<'a>>, Vec<Claim<'a>>)
    where
        'r: 'a,
    {
        let TokenReaper { pods, ledger, .. } = self.reaper;
        let closed = self.closed_namespaces(listed).await;
        let triage = plan::triage(&listed.tokens, self.scope, |pod| pods.cached(pod));
        self.report.tally(Reason::Current, triage.spared.len());
        self.report.tally(Reason::NoPod, triage.no_pod);
        self.report.tally(Reason::OutOfScope, triage.out_of_scope);
        ledger.note_alive(&triage.spared);

        let (mut suspects, mut claims) = (Vec::new(), Vec::new());
        for held in triage.suspects {
            if let Some(error) = closed.get(held.pod.namespace()) {
                self.report.fail(held.token.id(), error.clone());
            } else if !ledger
                .gone(held)
                .is_some_and(|gone| self.waits(held, gone.since))
            {
                match ledger.claim(held.token.id(), listed.number) {
                    Turn::Ours(claim) => {
                        suspects.push(held);
                        claims.push(claim);
                    }
                    Turn::Theirs => self
                        .report
                        .defer(held.token.id(), "another call is dealing with it"),
                    Turn::Revoked => {}
                }
            }
        }
        ledger.sort_by_turn(&mut suspects);
        (suspects, claims)
    }

    async fn closed_namespaces<'a>(&self, listed: &'a Listed) -> HashMap<&'a str, Error> {
        let (scope, mut closed) = (self.scope.namespace(), HashMap::new());
        if readiness_of(&self.reaper.pods, scope)
            .check()
            .and(readiness_of(&self.reaper.controls.gate, scope).check())
            .is_err()
        {
            let pods = listed
                .tokens
                .iter()
                .filter_map(|token| token.pod())
                .filter(|pod| plan::covers(self.scope, Some(pod)));
            let namespaces: HashSet<&str> = pods.map(PodRef::namespace).collect();
            for namespace in namespaces {
                closed.extend(
                    self.open(Some(namespace))
                        .await
                        .err()
                        .map(|error| (namespace, error)),
                );
            }
        }
        closed
    }

    fn judge<'a>(
        &mut self,
        listed: &Listed,
        suspects: Vec<Held<'a>>,
        findings: &Findings<'_>,
    ) -> Vec<Orphan<'a>> {
        let (ledger, mut orphans) = (&self.reaper.ledger, Vec::new());
        for held in suspects {
            let (id, pod) = (held.token.id(), held.pod);
            let Some(finding) = findings.get(&name_of(pod)) else {
                self.report.defer(id, OUT_OF_TIME);
                continue;
            };
            let before = orphans.len();
            match finding
                .presence
                .as_ref()
                .map(|live| plan::verdict(pod, live))
            {
                Ok(Verdict::Gone) => orphans.push(Orphan {
                    held,
                    why: format!("pod {pod} is gone"),
                }),
                Ok(Verdict::Replaced) => orphans.push(Orphan {
                    held,
                    why: format!("pod {pod} was replaced by a namesake"),
                }),
                Ok(Verdict::OutOfScope) => self.report.tally(Reason::OutOfScope, 1),
                Ok(Verdict::Alive) => {
                    ledger.note_alive(&[held]);
                    self.report.tally(Reason::Current, 1);
                }
                Err(error) => self.report.fail(id, error.clone()),
            }
            if finding.tried && orphans.len() == before {
                ledger.note_tried(id, listed.number);
            }
        }
        orphans
    }

    /// Halts if this looks like the wrong cluster. `true` if it is positively the right one.
    async fn check_cluster<'a>(
        &self,
        listed: &'a Listed,
        findings: &mut Findings<'a>,
    ) -> Result<bool> {
        if self.reaper.trust_cluster {
            return Ok(false);
        }
        let mut census = Census::take(&listed.tokens, |held| self.standing(held, findings));
        if census.may_be_foreign() {
            // The cache may only be behind, and a narrow call has read next to nothing yet.
            let held = listed.tokens.iter().filter_map(|token| {
                Some(Held {
                    token,
                    pod: token.pod()?,
                })
            });
            let unread = |held: &Held<'_>| {
                self.standing(*held, findings) == Standing::Unchecked
                    && !findings.contains_key(&name_of(held.pod))
            };
            let readable = |pod: &&PodRef| {
                self.reaper
                    .pods
                    .readiness_in(pod.namespace())
                    .state()
                    .is_open()
            };
            let pods: Vec<&PodRef> = held
                .filter(unread)
                .map(|held| held.pod)
                .filter(readable)
                .collect();
            findings.extend(confirm(&self.reaper.pods, &self.phase(2), pods).await);
            census = Census::take(&listed.tokens, |held| self.standing(held, findings));
        }
        if !census.looks_foreign() {
            return Ok(census.is_many() && !census.may_be_foreign());
        }
        // With reads missing, the picture may be wrong: that is their error, not the user's.
        Err(Error::worst(
            findings
                .values()
                .filter_map(|it| it.presence.as_ref().err()),
        )
        .unwrap_or_else(|| halted(census)))
    }

    fn standing(&self, held: Held<'_>, findings: &Findings<'_>) -> Standing {
        let live = findings
            .get(&name_of(held.pod))
            .and_then(|it| it.presence.as_ref().ok());
        match (
            self.reaper.pods.cached(held.pod),
            live.map(|live| plan::verdict(held.pod, live)),
        ) {
            (Sighting::OutOfScope, _) | (_, Some(Verdict::OutOfScope)) => Standing::OutOfScope,
            (Sighting::Present | Sighting::Departed, _) | (_, Some(Verdict::Alive)) => {
                Standing::Recognized
            }
            (Sighting::Unknown, verdict) => match self.reaper.ledger.gone(held) {
                // Or revoking the pods that we saw go would leave only strangers, and halt.
                Some(gone) if gone.vouched => Standing::Recognized,
                None if verdict.is_none() => Standing::Unchecked,
                _ => Standing::Stranger,
            },
        }
    }

    fn past_grace<'a>(&mut self, mut orphans: Vec<Orphan<'a>>, vouched: bool) -> Vec<Orphan<'a>> {
        let now = Gone {
            since: Instant::now(),
            vouched,
        };
        orphans.retain(|orphan| {
            !self.waits(orphan.held, self.reaper.ledger.note_gone(orphan.held, now))
        });
        orphans
    }

    /// Reports a token whose grace period has not ended.
    fn waits(&mut self, held: Held<'_>, gone_since: Instant) -> bool {
        let left = self.reaper.grace.saturating_sub(gone_since.elapsed());
        if !left.is_zero() {
            self.report.push(
                Reason::Grace,
                held.token.id(),
                format!("pod {} is gone", held.pod),
            );
            self.report.due_in(left);
        }
        !left.is_zero()
    }

    async fn revoke(&mut self, listed: &Listed, mut orphans: Vec<Orphan<'_>>) {
        for orphan in orphans.split_off(self.reaper.max_revokes.min(orphans.len())) {
            self.report.push(
                Reason::Deferred,
                orphan.held.token.id(),
                "over the cap on revokes",
            );
            // A dry run would get no further.
            if !self.reaper.controls.dry_run {
                self.report.due_soon();
            }
        }
        let (reaper, phase, refusals) = (self.reaper, self.phase(1), Refusals::default());
        let revokes: Vec<_> = orphans
            .into_iter()
            .map(|orphan| revoke_one(reaper, &phase, &refusals, orphan))
            .collect();
        let mut outcomes = stream::iter(revokes).buffer_unordered(phase.concurrency);
        while let Some((Orphan { held, why }, outcome, tried)) = outcomes.next().await {
            let id = held.token.id();
            if tried && !matches!(outcome, Some(Ok(()))) {
                reaper.ledger.note_tried(id, listed.number);
            }
            match outcome {
                Some(Ok(())) => self.report.push(Reason::Removed, id, why),
                Some(Err(error)) if error.kind() == ErrorKind::Conflict => {
                    self.report.defer(id, "it changed after it was listed")
                }
                Some(Err(error)) => self.report.fail(id, error),
                None => self.report.defer(id, OUT_OF_TIME),
            }
        }
    }

    /// One `parts`th of the time that is left. Reads get half, so that revokes are never starved.
    fn phase(&self, parts: u32) -> Phase<'r> {
        Phase::new(
            &self.reaper.slots,
            self.reaper.concurrency,
            deadline::left(self.end) / parts,
        )
    }
}

const OUT_OF_TIME: &str = "the budget of the pass ran out";

/// The outcome of one revoke, and whether the store answered it.
async fn revoke_one<'a, S: TokenStore, P>(
    reaper: &TokenReaper<S, P>,
    phase: &Phase<'_>,
    refusals: &Refusals,
    orphan: Orphan<'a>,
) -> (Orphan<'a>, Option<Result<()>>, bool) {
    let Held { token, pod } = orphan.held;
    if let Some(refusal) = refusals.settled() {
        return (orphan, Some(Err(refusal)), false);
    }
    let revoke = async {
        let permit = reaper.controls.permit(pod.namespace())?;
        if !reaper.controls.dry_run {
            permit.run(reaper.store.revoke(token)).await?;
            reaper
                .ledger
                .note_revoked(token.id(), reaper.lister.begun());
        }
        Ok(())
    };
    let outcome = phase.run("revoke a token", revoke).await;
    outcome.iter().for_each(|outcome| refusals.note(outcome));
    let tried = outcome.is_some();
    (orphan, outcome, tried)
}

/// Notices a store that refuses every revoke, so that thousands are not sent in vain.
#[derive(Default)]
struct Refusals(Mutex<Vec<Error>>);

impl Refusals {
    const IN_A_ROW: usize = 8;

    fn note(&self, outcome: &Result<()>) {
        match outcome {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Forbidden | ErrorKind::Unauthenticated
                ) =>
            {
                self.0.lock().push(error.clone())
            }
            _ => self.0.lock().clear(),
        }
    }

    fn settled(&self) -> Option<Error> {
        self.0.lock().get(Self::IN_A_ROW - 1).cloned()
    }
}

fn halted(census: Census) -> Error {
    let message = format!(
        "halted with nothing revoked: tokens name {} pods, and this cluster knows only {} of them. \
         Is the kubeconfig another cluster's? If those pods are really gone, override with trust_cluster(true)",
        census.total(),
        census.recognized,
    );
    Error::new(ErrorKind::Halted, message)
}
