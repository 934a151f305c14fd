//! Creates or updates one member of the desired set: a named child, or a group of replicas.
//!
//! 1. If the cached child is already as desired, [`MemberWork::if_current`] ends the work with no request.
//! 2. Otherwise [`MemberWork::converge`] works out what the child needs (`plan.rs`).
//! 3. Before a write, live reads confirm that the earlier stages are ready and that the parent is unchanged.
//! 4. One write is sent: a create (`work/create.rs`) or an update (`work/update.rs`). If the server rejects the update
//!    as invalid, the child is recreated (`work/recreate.rs`) or loses a conflicting field (`work/repair.rs`).
//! 5. The server's answer goes back to step 2, until the child needs nothing. After a conflict the child is read live
//!    first.
//! 6. The child's readiness is reported (`ready.rs`).
//!
//! Replicas (`work/replicas.rs`) and Jobs that run once (`work/once.rs`) add their own steps around this loop.

mod create;
mod once;
mod recreate;
mod repair;
mod replicas;
mod update;

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    annotation::{CHILD_ANNOTATION, ChildAnnotation},
    cache::KindCache,
    desired::DesiredChild,
    existing::{ChildNeed, Existing},
    pass::{ChildrenPass, Moment},
    plan::{self, Pair},
    ready::ChildReadiness,
    record,
    users::{recheck, recheck_in},
};
use crate::{
    Error, ErrorKind, Reason, Report, Result,
    internal::annotations::{self, Format},
    write::{Outcome, step::WriteStep},
};

/// How many children are written at once.
pub(super) const CONCURRENCY: usize = 16;
/// A child takes at most five writes. The other steps allow for conflicts with other writers.
const MAX_STEPS: usize = 9;

/// The work of one pass on one member.
pub(super) struct MemberWork<'r> {
    pass: &'r ChildrenPass<'r>,
    member: &'r DesiredChild<'r>,
    cache: &'r KindCache,
    earlier: &'r EarlierStages,
    /// When the object that is being worked on was last read.
    observed: Moment,
    /// Whether this pass has reported a change of that object.
    has_reported: bool,
    /// Whether this pass has looked for the users of the keys that the object still has.
    has_checked_keys: bool,
    /// Whether one of the replicas may be deleted, so that a new one takes its place.
    may_replace: bool,
    done: MemberResult,
}

/// What came of the work on one member.
pub(super) struct MemberResult {
    /// The member's position in the set.
    pub member: usize,
    pub report: Report,
    pub progress: MemberProgress,
    /// Whether the member, or one of its replicas, does not exist as the parent's child.
    pub is_missing: bool,
    pub has_created: bool,
    /// Whether the member has a name, is not create-only, and was as desired already.
    pub is_untouched: bool,
    /// The error of a create that failed because a port, an address or a quota was not free.
    pub shortage: Option<Error>,
    /// The UIDs of the cached replicas that belong to the member.
    pub replicas: Vec<String>,
    /// The replicas to delete, each with the reason.
    pub surplus: Vec<(Arc<Existing>, &'static str)>,
    /// The error that ends the whole pass: the parent has changed, or cannot be read.
    pub stop: Option<Error>,
}

/// Whether a member is ready. The variants are ordered from worst to best.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MemberProgress {
    /// The member is not ready, for this reason.
    Unready(String),
    /// The member is ready according to a cache, which may be stale.
    SeemsReady,
    /// The member is ready according to an answer that the API server gave in this pass.
    Ready,
}

/// Why the work on one member has ended early.
enum EarlyExit {
    /// This member failed. The other members are still reconciled.
    Failed(Error),
    /// A member of an earlier stage is not ready. The text names that member.
    Waiting(String),
    Pass(Error),
}

/// What came of one step.
enum Written {
    Stored(Arc<Existing>),
    /// The object has changed, gone or appeared since we looked.
    Conflict,
    /// There is nothing more to do in this pass, and the report says why.
    Stopped,
}

/// The members of the earlier stages, with their progress.
#[derive(Default)]
pub(super) struct EarlierStages {
    members: Vec<(usize, MemberProgress)>,
    /// How many of the members live reads have shown to be ready, and why the next member is not ready.
    confirmed: tokio::sync::Mutex<(usize, Option<String>)>,
}

impl From<Error> for EarlyExit {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl EarlierStages {
    pub(super) fn extend(&mut self, stage: &[MemberResult]) {
        self.members
            .extend(stage.iter().map(|it| (it.member, it.progress.clone())));
    }

    /// Describes the first member that is not ready, as far as is known without a request.
    pub(super) fn awaited(&self, pass: &ChildrenPass<'_>) -> Option<String> {
        self.members
            .iter()
            .find_map(|(at, progress)| progress.awaited(&pass.desired[*at]))
    }

    /// Like [`awaited`](Self::awaited), but confirms readiness with live reads. A cache may still show a child as ready
    /// from before our last change to it.
    pub(super) async fn awaited_live(&self, pass: &ChildrenPass<'_>) -> Result<Option<String>> {
        if let Some(awaited) = self.awaited(pass) {
            return Ok(Some(awaited));
        }
        let (confirmed, awaited) = &mut *self.confirmed.lock().await;
        while awaited.is_none()
            && let Some((at, progress)) = self.members.get(*confirmed)
        {
            if *progress == MemberProgress::SeemsReady {
                *awaited = Box::pin(MemberWork::new(pass, *at, self).live_progress())
                    .await?
                    .awaited(&pass.desired[*at]);
            }
            *confirmed += 1;
        }
        Ok(awaited.clone())
    }
}

impl MemberProgress {
    fn unmet() -> Self {
        Self::Unready("it is not as desired yet".into())
    }

    fn awaited(&self, member: &DesiredChild<'_>) -> Option<String> {
        let Self::Unready(why) = self else {
            return None;
        };
        Some(format!("{} is not ready: {why}", member.subject()))
    }
}

impl<'r> MemberWork<'r> {
    pub(super) fn new(pass: &'r ChildrenPass<'r>, at: usize, earlier: &'r EarlierStages) -> Self {
        let member = &pass.desired[at];
        let done = MemberResult {
            member: at,
            report: Report::new(pass.is_dry_run()),
            progress: MemberProgress::SeemsReady,
            is_missing: true,
            has_created: false,
            is_untouched: false,
            shortage: None,
            replicas: Vec::new(),
            surplus: Vec::new(),
            stop: None,
        };
        Self {
            pass,
            member,
            cache: pass.cache(member),
            earlier,
            observed: 0,
            has_reported: false,
            has_checked_keys: false,
            may_replace: false,
            done,
        }
    }

    /// Ends the work at once if the cached child is as desired, as it is in most passes.
    #[allow(clippy::result_large_err, reason = "both sides are moved once")]
    pub(super) fn if_current(mut self) -> Result<MemberResult, Self> {
        let Ok(Some(child)) = &self.pass.named[self.done.member] else {
            return Err(self);
        };
        if self.member.count.is_some()
            || self.member.run.is_some()
            || !matches!(self.need(child), Ok(ChildNeed::Nothing))
        {
            return Err(self);
        }
        match plan::verdict(self.member, child) {
            Ok(ChildReadiness::NoStatus) if self.is_awaited() => Err(self),
            Ok(verdict) => {
                self.done.report.tally(Reason::Current, 1);
                self.done.progress = self.report_verdict(&child.name, verdict, false);
                self.done.is_missing = false;
                self.done.is_untouched = !self.member.is_create_only();
                Ok(self.done)
            }
            Err(_) => Err(self),
        }
    }

    pub(super) async fn run(mut self) -> MemberResult {
        let outcome = match (self.member.count, &self.pass.related[self.member.kind_at]) {
            // The report has the error of that cache already.
            (_, Err(_)) => Ok(MemberProgress::unmet()),
            (Some(count), Ok(related)) => Box::pin(self.replicas(count, related)).await,
            (None, Ok(_)) => self.named().await,
        };
        self.done.progress = MemberProgress::unmet();
        match outcome {
            Ok(progress) => self.done.progress = progress,
            Err(EarlyExit::Pass(error)) => self.done.stop = Some(error),
            Err(EarlyExit::Waiting(awaited)) => self.note(Reason::Waiting, awaited),
            Err(EarlyExit::Failed(error)) => {
                let error = Box::pin(self.explain(error)).await;
                self.done.report.fail(self.member.subject(), error);
            }
        }
        self.done
    }

    async fn named(&mut self) -> Result<MemberProgress, EarlyExit> {
        let mut child = self.pass.named[self.done.member].clone()?;
        // The cache has only the objects with our label. A create would run into any other object of this name, but a
        // dry run sends no create.
        let may_be_taken =
            self.pass.is_dry_run() || self.cache.memory.taken.get(&self.member.key()).is_some();
        let is_live = child.is_none() && may_be_taken;
        if is_live {
            child = self.read(&self.member.name).await?;
        }
        match self.member.run {
            Some(_) => Box::pin(self.run_once(child, is_live)).await,
            None => Ok(self.converge(child, is_live).await?.0),
        }
    }

    /// Writes until the child needs nothing more, and then returns it. A replica that has gone is not made again here.
    async fn converge(
        &mut self,
        mut child: Option<Arc<Existing>>,
        mut is_live: bool,
    ) -> Result<(MemberProgress, Option<Arc<Existing>>), EarlyExit> {
        let is_named = self.member.count.is_none();
        let name = child
            .as_ref()
            .map_or(&self.member.name, |it| &it.name)
            .clone();
        (self.has_reported, self.has_checked_keys) = (false, false);
        for _ in 0..MAX_STEPS {
            let need = child.as_ref().map(|it| self.need(it)).transpose()?;
            if is_named {
                self.done.is_missing =
                    matches!(need, None | Some(ChildNeed::Gone | ChildNeed::Blocked(_)));
            }
            let written = match child.as_ref().zip(need) {
                None if is_named => self.create().await?,
                None => Written::Stopped,
                Some((current, need))
                    if need == ChildNeed::Nothing
                        || (need == ChildNeed::DropKeys && self.has_checked_keys) =>
                {
                    self.done
                        .report
                        .tally(Reason::Current, usize::from(!self.has_reported));
                    return Ok((self.progress(current, is_live).await?, child));
                }
                Some((_, ChildNeed::Gone)) => {
                    self.blocked(Reason::Waiting, "an object of this name is terminating")
                }
                Some((_, ChildNeed::Blocked(why))) => self.blocked(Reason::NameTaken, &why),
                Some((child, ChildNeed::Metadata)) => Box::pin(self.patch_metadata(child)).await?,
                Some((child, need)) => Box::pin(self.update(child, &need)).await?,
            };
            child = match written {
                Written::Stopped => return Ok((MemberProgress::unmet(), None)),
                Written::Conflict => self.read(&name).await?,
                Written::Stored(child) if self.pass.is_dry_run() => {
                    self.done.is_missing &= !is_named;
                    return Ok((self.progress(&child, true).await?, None));
                }
                Written::Stored(stored) => {
                    is_live |= child.is_none_or(|it| !Arc::ptr_eq(&it, &stored));
                    child = Some(stored);
                    continue;
                }
            };
            is_live = true;
        }
        Err(Error::new(
            ErrorKind::Conflict,
            format!("{} keeps changing", self.member.subject()),
        )
        .into())
    }

    /// What `child` needs. The answer is kept with that version, so that a later pass need not parse it again.
    fn need(&self, child: &Existing) -> Result<ChildNeed> {
        if let Some((_, need)) = child
            .need
            .lock()
            .as_ref()
            .filter(|(desired, _)| *desired == self.member.fingerprint)
        {
            return Ok(need.clone());
        }
        let need = match plan::need_by_metadata(self.member, child, &self.pass.parent) {
            Some(need) => need,
            None => self.need_by_content(&self.pair(child)?),
        };
        let need = if need == ChildNeed::Metadata && self.is_settled(child, 0) {
            ChildNeed::Nothing
        } else {
            need
        };
        *child.need.lock() = Some((self.member.fingerprint, need.clone()));
        Ok(need)
    }

    fn need_by_content(&self, pair: &Pair<'_>) -> ChildNeed {
        if self.member.is_create_only() {
            return plan::version_patch(self.member.kind, pair.child, &pair.content, pair.parent)
                .map_or(ChildNeed::Nothing, |_| ChildNeed::Metadata);
        }
        let differences = pair.differences();
        if !differences.is_empty()
            && !self.is_settled(pair.child, self.hash((&pair.body.managed, differences)))
        {
            ChildNeed::Apply
        } else if pair.dropped_keys().is_empty() {
            ChildNeed::Nothing
        } else {
            ChildNeed::DropKeys
        }
    }

    fn is_settled(&self, child: &Existing, state: u64) -> bool {
        self.cache.memory.settled.lock().get(&child.uid) == Some(&state)
    }

    /// Processes the answer to a write that should have satisfied the need `met`. If the child still has that need, a
    /// webhook or the server has changed what we sent. The child is then noted as settled, because writing again would
    /// only loop.
    fn stored(&self, json: Value, met: Option<ChildNeed>) -> Result<Arc<Existing>> {
        let child = Existing::new(json)?;
        self.refresh(&child);
        if self.pass.is_dry_run() {
            return Ok(child);
        }
        if let Some(kinds) = child
            .annotation()
            .and_then(|it| it.kinds.clone())
            .filter(|it| *it == self.pass.record_of_kinds())
        {
            self.cache.memory.recorded_kinds.lock().insert(kinds);
        }
        let Some(met) = met else { return Ok(child) };
        let lost = match plan::ownership(&child, &self.pass.parent) {
            plan::Ownership::Ours
                if child.parent_uid.as_deref() == Some(self.pass.parent.uid()) =>
            {
                None
            }
            _ if child.is_controlled_by(self.pass.parent.uid()) => Some("labels"),
            _ => Some("owner reference"),
        };
        if let Some(lost) = lost {
            let message = format!(
                "{} was stored without its {lost}; an admission webhook may be removing that",
                self.subject_of(&child)
            );
            return Err(Error::new(ErrorKind::Rejected, message));
        }
        if self.need(&child)? == met {
            let state = match met {
                ChildNeed::Metadata => 0,
                _ => self
                    .pair(&child)
                    .map(|pair| self.hash((&pair.body.managed, pair.differences())))?,
            };
            self.cache
                .memory
                .settled
                .lock()
                .insert(child.uid.clone(), state);
            child.need.lock().take();
        }
        self.cache
            .memory
            .written
            .set(child.uid.clone(), child.findings());
        Ok(child)
    }

    fn written(&self, outcome: Outcome<Value>, met: Option<ChildNeed>) -> Result<Written> {
        match outcome {
            Outcome::Conflict(_) => Ok(Written::Conflict),
            outcome => self
                .stored(outcome.into_result()?, met)
                .map(Written::Stored),
        }
    }

    /// Puts our annotation on an object that is about to be written.
    fn with_annotation(&self, mut object: Value) -> Result<Value> {
        let digest = self.member.body(&self.pass.parent)?.digest.clone();
        let annotation = ChildAnnotation {
            format: Format,
            fields: digest.as_ref().and_then(|_| record::of(&object)),
            digest,
            kinds: Some(self.pass.record_of_kinds()),
            run: self.member.run.clone(),
        };
        object["metadata"]["annotations"][CHILD_ANNOTATION] =
            annotations::print(&annotation).into();
        Ok(object)
    }

    /// Checks that the earlier stages are ready and that the parent is unchanged. Call this before each write.
    async fn confirm_write(&self) -> Result<(), EarlyExit> {
        self.confirm_stages().await?;
        self.pass
            .confirm_parent(self.observed)
            .await
            .map(drop)
            .map_err(EarlyExit::Pass)
    }

    async fn confirm_stages(&self) -> Result<(), EarlyExit> {
        self.earlier
            .awaited_live(self.pass)
            .await?
            .map_or(Ok(()), |awaited| Err(EarlyExit::Waiting(awaited)))
    }

    /// Fails if the same write has been undone too often.
    fn check_brake(&mut self, write: u64, what: impl FnOnce() -> String) -> Result<()> {
        let Some(pause) = self.cache.memory.brake(write) else {
            return Ok(());
        };
        self.done
            .report
            .due_in(pause.max(Duration::from_millis(100)));
        Err(Error::new(
            ErrorKind::Halted,
            format!(
                "writes of {} are being slowed down: {}",
                self.member.subject(),
                what()
            ),
        ))
    }

    async fn read(&mut self, name: &str) -> Result<Option<Arc<Existing>>> {
        let found = self.step().read(self.member.namespace(), name).await?;
        self.observed = self.pass.now();
        Ok(found
            .map(Existing::new)
            .transpose()?
            .inspect(|child| self.refresh(child)))
    }

    fn refresh(&self, child: &Arc<Existing>) {
        if self.member.count.is_none() && child.is_controlled_by(self.pass.parent.uid()) {
            self.pass
                .refreshed
                .lock()
                .push((self.member.kind_at, child.clone()));
        }
    }

    async fn live_progress(mut self) -> Result<MemberProgress> {
        let children = match self.member.count {
            Some(_) => self.list_replicas(&[]).await?,
            None => Vec::from_iter(self.read(&self.member.name).await?),
        };
        let mut ready = 0;
        let mut worst = MemberProgress::unmet();
        for child in children {
            if matches!(self.need(&child)?, ChildNeed::Nothing | ChildNeed::DropKeys) {
                match self.progress(&child, true).await? {
                    MemberProgress::Ready => ready += 1,
                    unready => worst = unready,
                }
            }
        }
        Ok(if ready >= self.member.count.unwrap_or(1) {
            MemberProgress::Ready
        } else {
            worst
        })
    }

    /// The readiness of a child that is as desired.
    async fn progress(&mut self, child: &Existing, is_live: bool) -> Result<MemberProgress> {
        let verdict = match plan::verdict(self.member, child)? {
            ChildReadiness::NoStatus
                if self.is_awaited() && !Box::pin(self.kind_has_status()).await? =>
            {
                ChildReadiness::Ready
            }
            verdict => verdict,
        };
        Ok(self.report_verdict(&child.name, verdict, is_live))
    }

    fn report_verdict(
        &mut self,
        name: &str,
        verdict: ChildReadiness,
        is_live: bool,
    ) -> MemberProgress {
        match verdict {
            ChildReadiness::Ready if is_live => MemberProgress::Ready,
            ChildReadiness::Ready => MemberProgress::SeemsReady,
            ChildReadiness::Waiting(why) => MemberProgress::Unready(why),
            ChildReadiness::NoStatus => MemberProgress::Unready(
                "it has no status yet; if it never gets one, say when it is ready with \
                 Child::ready_when"
                    .into(),
            ),
            ChildReadiness::Failed(why) => {
                self.done.report.push(
                    Reason::ChildFailed,
                    self.member.kind.subject(self.member.namespace(), name),
                    &why,
                );
                MemberProgress::Unready(format!("it has failed: {why}"))
            }
        }
    }

    /// Whether anything depends on the member's readiness.
    fn is_awaited(&self) -> bool {
        self.member.stage < self.pass.last_stage || self.member.count.is_some()
    }

    async fn kind_has_status(&self) -> Result<bool> {
        let KindCache { api, memory, .. } = self.cache;
        if let Some(known) = memory.has_status.get(&()) {
            return Ok(known);
        }
        let discovery: APIResourceList = api.get_path(api.endpoint.group_path()?).await?;
        let is_listed = |name: &str| discovery.resources.iter().any(|it| it.name == name);
        // Discovery can be a moment behind a new CRD.
        if !is_listed(&api.endpoint.resource) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("discovery does not have {} yet", api.endpoint),
            ));
        }
        Ok(memory.has_status.update((), |_| {
            is_listed(&format!("{}/status", api.endpoint.resource))
        }))
    }

    /// Reports that the name is not free. An object without our label sends no event when it goes, so it is polled.
    fn blocked(&mut self, reason: Reason, why: &str) -> Written {
        self.note(reason, why);
        let since = self.cache.memory.taken.update(self.member.key(), |since| {
            since.unwrap_or_else(Instant::now)
        });
        recheck(&mut self.done.report, recheck_in(since));
        Written::Stopped
    }

    /// Adds the missing permission to the error "cannot set blockOwnerDeletion", in which the server does not name it.
    async fn explain(&self, error: Error) -> Error {
        if !error.message().contains("cannot set blockOwnerDeletion") {
            return error;
        }
        let parents = &self.pass.shared.parents;
        let why = format!(
            "the owner reference needs the verb \"update\" on {}/finalizers",
            parents.endpoint.resource
        );
        let error = error.recast(ErrorKind::Forbidden, &why);
        match crate::preflight::user_name(parents).await {
            Ok(user) => error.denied(&user, self.pass.shared.parent_access.clone()),
            Err(_) => error.lacking(self.pass.shared.parent_access.clone()),
        }
    }

    fn pair<'p>(&self, child: &'p Existing) -> Result<Pair<'p>>
    where
        'r: 'p,
    {
        Pair::new(self.member, child, &self.pass.parent)
    }

    fn step(&self) -> WriteStep<'r> {
        self.pass.step(&self.cache.api)
    }

    fn hash(&self, value: impl std::hash::Hash) -> u64 {
        self.pass.shared.hasher.hash_one(value)
    }

    fn note(&mut self, reason: Reason, detail: impl Into<String>) {
        self.done.report.push(reason, self.member.subject(), detail);
    }

    fn subject_of(&self, child: &Existing) -> String {
        self.member
            .kind
            .subject(child.namespace.as_deref(), &child.name)
    }
}
