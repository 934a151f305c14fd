//! Reports or recreates a child that differs from the desired object in an immutable field.

use std::sync::Arc;

use serde_json::json;

use super::{EarlyExit, MemberWork, Written};
use crate::{
    Error, Reason, Result,
    children::{
        annotation::{OWNER_LABEL, PARENT_LABEL},
        existing::{ChildNeed, Existing},
        memory::RejectedUpdate,
        plan::{self, Ownership, Pair},
    },
    write::{
        Outcome,
        recreate::{Creation, Immutable, Recreation, Restored},
    },
};

impl MemberWork<'_> {
    /// Checks whether `rejection` was about an immutable field, and remembers the result if it was.
    pub(super) async fn find_immutable(
        &self,
        child: &Existing,
        rejection: &Error,
    ) -> Result<Option<Immutable>> {
        let found = self
            .step()
            .find_immutable(rejection, &child.content()?.json, self.new_object()?)
            .await?;
        found
            .map(|it| self.remember_immutable(child, it))
            .transpose()
    }

    /// The server would accept an apply that drops `clusterIP: None`, and leave the Service headless.
    pub(super) async fn find_unwanted_headless(
        &self,
        pair: &Pair<'_>,
    ) -> Result<Option<Immutable>> {
        if !pair.is_no_longer_headless() {
            return Ok(None);
        }
        let found = self
            .step()
            .check_replacement("spec.clusterIP", &pair.content.json, self.new_object()?)
            .await?;
        self.remember_immutable(pair.child, found).map(Some)
    }

    fn remember_immutable(&self, child: &Existing, immutable: Immutable) -> Result<Immutable> {
        let rejection = RejectedUpdate {
            desired: self.desired_digest()?,
            version: child.version.clone(),
            live: self.live_digest(child)?,
            immutable: immutable.clone(),
        };
        self.cache
            .memory
            .immutable
            .set(child.uid.clone(), rejection);
        Ok(immutable)
    }

    /// The remembered rejection of this update, if it still applies. Every event of any child begins a pass, and each
    /// pass would otherwise send the same update again.
    pub(super) fn known_immutable(&self, child: &Existing) -> Result<Option<Immutable>> {
        let Some(known) = self.cache.memory.immutable.get(&child.uid) else {
            return Ok(None);
        };
        let still_holds = known.desired == self.desired_digest()?
            && (known.version == child.version || known.live == self.live_digest(child)?);
        Ok(still_holds.then_some(known.immutable))
    }

    /// Reports the child, or recreates it if its kind allows that.
    pub(super) async fn immutable(
        &mut self,
        child: &Arc<Existing>,
        immutable: Immutable,
    ) -> Result<Written, EarlyExit> {
        let kind = self.member.kind;
        let why = format!("{} differs, and cannot be changed", immutable.field);
        // A child that we have only labelled, and never written, is not recreated.
        let is_ours = plan::ownership(child, &self.pass.parent) == Ownership::Ours
            && child.annotation().is_some();
        if !kind.may_recreate || !is_ours || plan::protection(kind, child).is_some() {
            return self.leave(child, why).await;
        }
        if self.member.count.is_none() {
            return self.recreate(child, immutable, why).await;
        }
        if !std::mem::take(&mut self.may_replace) {
            self.done.report.push(
                Reason::Waiting,
                self.subject_of(child),
                "it is replaced once the new replicas are ready",
            );
            return Ok(Written::Stopped);
        }
        if !self.delete(child).await? {
            return Ok(Written::Conflict);
        }
        self.done
            .report
            .push(Reason::Removed, self.subject_of(child), why);
        self.done.report.due_soon();
        Ok(Written::Stopped)
    }

    /// Confirms the inputs, and deletes `child`. Returns false if the child has changed.
    pub(super) async fn delete(&mut self, child: &Existing) -> Result<bool, EarlyExit> {
        self.confirm_removal(child).await?;
        let step = self.step();
        self.cache.memory.deleted.set(child.uid.clone(), ());
        match step.delete(step.target(&child.meta())?).await? {
            Outcome::Conflict(_) => Ok(false),
            outcome => Ok(outcome.into_result().map(|()| true)?),
        }
    }

    async fn confirm_removal(&self, child: &Existing) -> Result<(), EarlyExit> {
        self.confirm_stages().await?;
        Ok(self.pass.confirm_inputs().await?.allow(&child.meta())?)
    }

    /// Reports a child that stays as it is. Its owner reference is still updated to the parent's API version. It also
    /// gets our labels, so that the cache follows it.
    async fn leave(&mut self, child: &Existing, why: String) -> Result<Written, EarlyExit> {
        self.done
            .report
            .push(Reason::Immutable, self.subject_of(child), why);
        self.done.report.resync();
        let parent = &self.pass.parent;
        let is_behind = child
            .controller
            .as_ref()
            .is_some_and(|it| it.api_version != parent.reference.api_version);
        let mut patch = None;
        if is_behind {
            patch = plan::version_patch(self.member.kind, child, &*child.content()?, parent);
        }
        if plan::ownership(child, parent) == Ownership::Unlabelled {
            patch.get_or_insert_default()["metadata"]["labels"] =
                json!({OWNER_LABEL: parent.owner, PARENT_LABEL: parent.uid()});
        }
        if let Some(patch) = patch {
            let step = self.step();
            step.merge_patch(step.target(&child.meta())?, patch)
                .await?
                .into_result()?;
        }
        Ok(Written::Stopped)
    }

    async fn recreate(
        &mut self,
        child: &Arc<Existing>,
        immutable: Immutable,
        why: String,
    ) -> Result<Written, EarlyExit> {
        let (memory, key, step) = (&self.cache.memory, self.member.key(), self.step());
        let desired = self.desired_digest()?;
        if let Some(restored) = memory.restored.get(&key) {
            restored.check(desired, &immutable)?;
        }
        let content = child.content()?;
        let mut new = self.new_object()?;
        let body = self.member.body(&self.pass.parent)?;
        body.yielded.carry_over(&content.json, &mut new);
        if let Some(harm) = step.harm_of_recreating(&content.json, &new) {
            return self.leave(child, format!("{why}; {harm}")).await;
        }
        self.confirm_removal(child).await?;

        if !body.yielded.is_empty() {
            memory.replaced.set(key.clone(), child.clone());
        }
        let mut old = content.json.clone();
        old["metadata"]["managedFields"] = content.managers.clone().into();
        match step
            .recreate(&child.meta(), old, new, Creation::Apply)
            .await?
        {
            Recreation::Conflict(_) => {
                memory.replaced.remove(&key);
                Ok(Written::Conflict)
            }
            Recreation::Done(created) => {
                self.note_created(Reason::Recreated, &why);
                Ok(Written::Stored(
                    self.stored(created, Some(ChildNeed::Apply))?,
                ))
            }
            Recreation::Terminating => {
                self.note(Reason::Removed, why);
                self.done.is_missing = true;
                Ok(self.blocked(Reason::Waiting, "an object of this name is terminating"))
            }
            Recreation::Failed { error, is_restored } => {
                self.note(Reason::Removed, why);
                self.done.is_missing = !is_restored;
                if is_restored {
                    self.note(
                        Reason::Restored,
                        "its replacement was rejected, so it has been put back",
                    );
                    memory.replaced.remove(&key);
                    let earlier = memory.restored.get(&key);
                    memory.restored.set(
                        key,
                        Restored::new(desired, &immutable, error.clone(), earlier),
                    );
                }
                Err(error.into())
            }
        }
    }

    pub(super) fn desired_digest(&self) -> Result<u64> {
        let body = self.member.body(&self.pass.parent)?;
        Ok(if self.member.kind.is_secret() {
            self.hash(&body.managed)
        } else {
            self.hash(&body.digest)
        })
    }

    /// A digest of the child without its status and resource version.
    fn live_digest(&self, child: &Existing) -> Result<u64> {
        let mut json = child.content()?.json.clone();
        json["status"].take();
        json["metadata"]["resourceVersion"].take();
        Ok(self.hash(json))
    }
}
