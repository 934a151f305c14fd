//! A child that differs in a field that cannot change.

use super::{Run, Stop, child::Written};
use crate::{
    Error, ErrorKind, Reason, Result,
    children::{
        desired::Desired,
        existing::Existing,
        plan::{self, Ownership},
    },
    write::Outcome,
};

impl Run<'_> {
    /// The field over which the server has refused an update, if the object is valid otherwise.
    /// The server refuses both alike, and a dry run of a create tells them apart.
    pub(super) async fn find_immutable(
        &self,
        member: &Desired,
        child: &Existing,
        refusal: &Error,
    ) -> Result<String> {
        let field = first_field(refusal.message()).to_owned();
        let step = self.step(member.kind);
        match step.check_create(member.initial.clone()).await {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                let what = format!("cannot update {field} of {}", self.subject(member));
                return Err(error.recast(ErrorKind::Invalid, &what));
            }
            checked => checked?,
        }
        let state = plan::state_of(member, child, &self.parent);
        let cache = self.cache(member.kind);
        cache.note_immutable(child.uid(), state, field.clone());
        Ok(field)
    }

    /// Every event of any child begins a pass, and each would otherwise ask the server again.
    pub(super) fn known_immutable(&self, member: &Desired, child: &Existing) -> Option<String> {
        let (state, field) = self.cache(member.kind).immutable(child.uid())?;
        (state == plan::state_of(member, child, &self.parent)).then_some(field)
    }

    /// Reports the child, or recreates it if its kind allows that.
    pub(super) async fn immutable(
        &mut self,
        member: &Desired,
        all: &[Desired],
        child: &Existing,
        field: &str,
    ) -> Result<Written, Stop> {
        let kind = &self.cache(member.kind).kind;
        let subject = self.subject_of(member.kind, child);
        let why = format!("{field} differs, and cannot be changed");
        let is_ours = plan::ownership(child, &self.parent) == Ownership::Ours;
        if !kind.may_recreate || !is_ours || plan::protection(kind, child).is_some() {
            self.report.push(Reason::Immutable, subject, why);
            self.report.resync();
            return Ok(Written::Refused);
        }
        let is_replica = member.count.is_some();
        if is_replica && !std::mem::take(&mut self.may_replace_replica) {
            let why = "it is replaced once the new replicas are ready";
            self.report.push(Reason::Waiting, subject, why);
            return Ok(Written::Refused);
        }

        self.confirm_write(all).await?;
        self.confirm_delete().await.map_err(Stop::Pass)?;
        let step = self.step(member.kind);
        match step.delete(step.target(&child.meta)?).await? {
            Outcome::Conflict(_) => return Ok(Written::Conflict),
            outcome => outcome.into_result()?,
        }
        if !is_replica {
            return self.create(member, all, Reason::Recreated).await;
        }
        self.report.push(Reason::Removed, subject, why);
        self.report.due_soon();
        Ok(Written::Refused)
    }
}

/// The path that a refusal names first. The rest of its words may quote the object.
fn first_field(message: &str) -> &str {
    let causes = message.split_once(" is invalid: ").map(|(_, it)| it);
    let path = causes.and_then(|it| it.trim_start_matches('[').split_once(": "));
    path.map_or("a field", |(path, _)| path)
}
