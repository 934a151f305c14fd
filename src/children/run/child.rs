//! Brings one child to what is desired.

use serde_json::{Value, json};

use super::{Progress, Run, Stop};
use crate::{
    Error, ErrorKind, Reason, Result,
    children::{
        cache::Found,
        desired::Desired,
        existing::Existing,
        plan::{self, Need, Ownership},
        ready,
    },
    internal::informer::Key,
    write::Outcome,
};

/// A child takes at most three writes. The rest are for others who write to it meanwhile.
const MAX_STEPS: usize = 7;

/// What came of one write to a child.
pub(super) enum Written {
    Stored(Box<Existing>),
    /// It has changed, gone or appeared since we looked.
    Conflict,
    /// It cannot be made as desired, and the report says why.
    Refused,
}

/// An object of a desired name, and whether this pass has had it from the server.
pub(super) struct Observation {
    pub child: Option<Existing>,
    pub is_live: bool,
}

impl Run<'_> {
    pub(super) async fn reconcile_named(
        &mut self,
        member: &Desired,
        all: &[Desired],
    ) -> Result<Progress, Stop> {
        let cache = self.cache(member.kind);
        let (child, is_live) = match cache.get(member.namespace(), &member.name)? {
            Found::Nothing => (None, false),
            Found::Related(child) => (Some(*child), false),
            Found::Stranger(None) if cache.kind.may_adopt => {
                (self.read_child(member, &member.name).await?, true)
            }
            Found::Stranger(controller) => {
                self.name_taken(member, controller.as_deref().unwrap_or(plan::NO_CONTROLLER));
                return Ok(Progress::Unmet);
            }
        };
        self.converge(member, all, Observation { child, is_live })
            .await
    }

    /// Writes until the child needs nothing more. A replica that has gone is not made again here.
    pub(super) async fn converge(
        &mut self,
        member: &Desired,
        all: &[Desired],
        mut seen: Observation,
    ) -> Result<Progress, Stop> {
        let name = seen
            .child
            .as_ref()
            .map_or(&*member.name, Existing::name)
            .to_owned();
        let mut has_written = false;
        for _ in 0..MAX_STEPS {
            let written = match &seen.child {
                None if member.count.is_some() => return Ok(Progress::Unmet),
                None => self.create(member, all, Reason::Created).await?,
                Some(child) => match self.need(member, child) {
                    Need::Nothing => {
                        self.report
                            .tally(Reason::Current, usize::from(!has_written));
                        return Ok(self.progress(member, child, seen.is_live));
                    }
                    Need::Gone => {
                        self.wait_until_gone(member);
                        return Ok(Progress::Unmet);
                    }
                    Need::Person(why) => {
                        self.name_taken(member, &why);
                        return Ok(Progress::Unmet);
                    }
                    Need::Apply => self.apply(member, all, child).await?,
                    Need::Marks => self.mark(member, all, child).await?,
                },
            };
            seen.is_live = true;
            seen.child = match written {
                Written::Refused => return Ok(Progress::Unmet),
                Written::Conflict => self.read_child(member, &name).await?,
                Written::Stored(child) if self.shared.controls.is_dry_run() => {
                    return Ok(self.progress(member, &child, true));
                }
                Written::Stored(child) => {
                    has_written = true;
                    Some(*child)
                }
            };
        }
        let message = format!("{} keeps changing", self.subject(member));
        Err(Error::new(ErrorKind::Conflict, message).into())
    }

    pub(super) fn need(&self, member: &Desired, child: &Existing) -> Need {
        let cache = self.cache(member.kind);
        let need = plan::need(&cache.kind, member, child, &self.parent);
        let settled = cache.settled_state(child.uid());
        let is_settled =
            settled.is_some_and(|it| it == plan::state_of(member, child, &self.parent));
        match need {
            Need::Apply | Need::Marks if is_settled => Need::Nothing,
            need => need,
        }
    }

    pub(super) fn progress(&self, member: &Desired, child: &Existing, is_live: bool) -> Progress {
        match ready::is_ready(&self.cache(member.kind).kind, member, child) {
            true if is_live => Progress::Ready,
            true => Progress::SeemsReady,
            false => Progress::InPlace,
        }
    }

    pub(super) async fn read_child(
        &mut self,
        member: &Desired,
        name: &str,
    ) -> Result<Option<Existing>> {
        // Whoever has changed the child may have seen a newer parent than we have.
        self.is_parent_confirmed = false;
        let step = self.step(member.kind);
        let found = step.read(member.namespace(), name).await?;
        found.map(Existing::new).transpose()
    }

    /// Takes in the answer to a write that should have met `need`. If it has not, a webhook or the
    /// server has a mind of its own, and writing again would only loop.
    pub(super) fn stored(&self, member: &Desired, json: Value, met: Need) -> Result<Existing> {
        let child = Existing::new(json)?;
        if self.shared.controls.is_dry_run() {
            return Ok(child);
        }
        if !child.is_controlled_by(&self.parent.reference.uid) {
            let subject = self.subject_of(member.kind, &child);
            let message = format!("{subject} was stored without its owner reference");
            return Err(Error::new(ErrorKind::Rejected, message));
        }
        if self.need(member, &child) == met {
            let state = plan::state_of(member, &child, &self.parent);
            self.cache(member.kind).settle(child.uid(), state);
        }
        Ok(child)
    }

    pub(super) async fn create(
        &mut self,
        member: &Desired,
        all: &[Desired],
        reason: Reason,
    ) -> Result<Written, Stop> {
        self.confirm_write(all).await?;
        // This apply only creates. If the cache has missed the child, it is a conflict.
        let step = self.step(member.kind);
        let outcome = step.apply(None, member.initial.clone()).await?;
        let written = self.written(member, outcome, Need::Apply)?;
        if matches!(written, Written::Stored(_)) {
            self.report
                .push(reason, self.subject(member), "it is desired");
        }
        Ok(written)
    }

    async fn apply(
        &mut self,
        member: &Desired,
        all: &[Desired],
        child: &Existing,
    ) -> Result<Written, Stop> {
        if let Some(field) = self.known_immutable(member, child) {
            return self.immutable(member, all, child, &field).await;
        }
        self.confirm_write(all).await?;
        let step = self.step(member.kind);
        let uid = &self.parent.reference.uid;
        let managers = child.managers_for_apply(self.parent.owner, uid, member.count.is_some());
        if let Some(managers) = managers.filter(|_| !self.shared.controls.is_dry_run()) {
            let patch = json!({"metadata": {"managedFields": managers}});
            let outcome = step.merge_patch(step.target(&child.meta)?, patch).await?;
            return Ok(match outcome {
                Outcome::Conflict(_) => Written::Conflict,
                outcome => Written::Stored(Box::new(Existing::new(outcome.into_result()?)?)),
            });
        }

        let body = plan::update(member, child, &self.parent);
        let outcome = match step.apply(Some(step.target(&child.meta)?), body).await {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                let field = self.find_immutable(member, child, &error).await?;
                return self.immutable(member, all, child, &field).await;
            }
            outcome => outcome?,
        };
        let written = self.written(member, outcome, Need::Apply)?;
        self.report_update(member, child, &written);
        Ok(written)
    }

    async fn mark(
        &mut self,
        member: &Desired,
        all: &[Desired],
        child: &Existing,
    ) -> Result<Written, Stop> {
        self.confirm_write(all).await?;
        let step = self.step(member.kind);
        let patch = plan::marking(member, child, &self.parent);
        let outcome = step.merge_patch(step.target(&child.meta)?, patch).await?;
        let written = self.written(member, outcome, Need::Marks)?;
        self.report_update(member, child, &written);
        Ok(written)
    }

    fn written(&self, member: &Desired, outcome: Outcome<Value>, met: Need) -> Result<Written> {
        if let Outcome::Conflict(_) = outcome {
            return Ok(Written::Conflict);
        }
        let child = self.stored(member, outcome.into_result()?, met)?;
        Ok(Written::Stored(Box::new(child)))
    }

    fn report_update(&mut self, member: &Desired, before: &Existing, written: &Written) {
        let (reason, why) = match plan::ownership(before, &self.parent) {
            _ if !matches!(written, Written::Stored(_)) => return,
            Ownership::Ours => (Reason::Updated, "it differed from what is desired"),
            Ownership::Ownerless => (Reason::Adopted, "it had no controller"),
            _ => (Reason::Adopted, "it had this controller, and no marks"),
        };
        let subject = self.subject_of(member.kind, before);
        self.report.push(reason, subject, why);
    }

    fn wait_until_gone(&mut self, member: &Desired) {
        let why = "an object of this name is terminating";
        self.report.push(Reason::Waiting, self.subject(member), why);
        self.note_blocked(member);
    }

    fn name_taken(&mut self, member: &Desired, why: &str) {
        self.report
            .push(Reason::NameTaken, self.subject(member), why);
        self.note_blocked(member);
    }

    fn note_blocked(&mut self, member: &Desired) {
        let name = Key::new(member.namespace().unwrap_or_default(), &member.name);
        let namespace = self.parent.namespace.unwrap_or_default();
        let parent = Key::new(namespace, &self.parent.reference.name);
        self.shared.blocked.insert((member.kind, name), parent);
        self.report.resync();
        // It may have gone just before we said that we wait for it.
        let found = self
            .cache(member.kind)
            .get(member.namespace(), &member.name);
        if matches!(found, Ok(Found::Nothing)) {
            self.report.due_soon();
        }
    }
}
