//! Creates a child that has a name.

use serde_json::Value;

use super::{EarlyExit, MemberWork, Written};
use crate::{
    Error, Reason, Result,
    children::existing::ChildNeed,
    write::room::{is_over_quota, lacks_address},
};

/// How often the same child may be created within a minute, as long as the desired object stays the same.
pub(super) const CREATES_A_MINUTE: usize = 20;

impl MemberWork<'_> {
    pub(super) async fn create(&mut self) -> Result<Written, EarlyExit> {
        self.confirm_create().await?;
        let write = self.check_create_brake()?;
        let object = self.new_object()?;
        // This apply only creates. If the cache has missed the object, the apply ends in a conflict.
        let outcome = self
            .step()
            .apply(None, object)
            .await
            .inspect_err(|error| self.note_shortage(error))?;
        let written = self.written(outcome, Some(ChildNeed::Apply))?;
        if matches!(written, Written::Stored(_)) {
            self.cache.memory.charge(write, CREATES_A_MINUTE);
            self.note_created(Reason::Created, "it is desired");
        }
        Ok(written)
    }

    pub(super) fn note_created(&mut self, reason: Reason, why: &str) {
        let (memory, key) = (&self.cache.memory, self.member.key());
        memory.taken.remove(&key);
        memory.replaced.remove(&key);
        memory.made_room.remove(&self.pass.parent.reference.uid);
        (self.has_reported, self.done.has_created) = (true, true);
        self.note(reason, why);
    }

    /// What a create sends. A child that is being recreated keeps the values of its yielded fields.
    pub(super) fn new_object(&self) -> Result<Value> {
        let body = self.member.body(&self.pass.parent)?;
        let mut object = body.initial().clone();
        if let Some(replaced) = self
            .cache
            .memory
            .replaced
            .get(&self.member.key())
            .filter(|it| it.is_controlled_by(self.pass.parent.uid()))
        {
            body.yielded
                .carry_over(&replaced.content()?.json, &mut object);
        }
        if self.member.run.is_some()
            && let Some(spec) = object.get_mut("spec").and_then(Value::as_object_mut)
        {
            // The Job must stay until its outcome has been recorded.
            spec.remove(super::once::TTL);
        }
        self.with_annotation(object)
    }

    pub(super) async fn confirm_create(&self) -> Result<(), EarlyExit> {
        if self.pass.has_just_stored_parent() {
            return self.confirm_stages().await;
        }
        self.confirm_write().await
    }

    /// Fails if this member has been created too often lately. Otherwise returns the digest under which its creates are
    /// counted.
    pub(super) fn check_create_brake(&mut self) -> Result<u64> {
        let parent = self.pass.seen;
        let version = parent
            .generation
            .is_none()
            .then_some(&parent.resource_version);
        let digest = &self.member.body(&self.pass.parent)?.digest;
        let write = self.hash((
            &parent.uid,
            parent.generation,
            version,
            self.member.key(),
            self.member.count,
            digest,
            &self.member.run,
        ));
        self.check_brake(write, || {
            "it is created again and again, because it keeps failing or something keeps deleting it"
                .into()
        })?;
        Ok(write)
    }

    pub(super) fn note_shortage(&mut self, rejection: &Error) {
        self.done.shortage =
            (lacks_address(rejection) || is_over_quota(rejection)).then(|| rejection.clone());
    }
}
