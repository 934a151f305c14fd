//! Deletes the children that are no longer desired.

use std::collections::HashSet;

use super::{MAX_BATCH, Run};
use crate::{
    Reason, Result,
    children::{
        desired::Desired,
        existing::Existing,
        plan::{self, Ownership},
    },
    write::Outcome,
};

/// A child that is to go.
struct Candidate {
    /// The position of its kind.
    kind: usize,
    child: Existing,
    why: &'static str,
}

impl Run<'_> {
    /// `related` has the children of each kind as they were observed at the start of the pass.
    /// `unmet` is a desired child that is not in place, if there is one.
    pub(super) async fn prune(
        &mut self,
        all: &[Desired],
        related: Vec<Option<Vec<Existing>>>,
        unmet: Option<String>,
    ) -> Result<()> {
        let undesired = self.undesired(all, related);
        let surplus = std::mem::take(&mut self.surplus);
        let unready = self.unready(all);

        let mut candidates = Vec::new();
        // What is not in place may be the successor of a child that is no longer desired. It says
        // nothing about how many replicas there should be.
        let blocker = unready.as_ref().or(unmet.as_ref());
        for (kind, child) in undesired {
            candidates.extend(self.nominate(kind, child, "it is no longer desired", blocker));
        }
        for (kind, child) in surplus {
            candidates.extend(self.nominate(kind, child, "there were too many", unready.as_ref()));
        }
        if candidates.is_empty() {
            return Ok(());
        }

        self.confirm_delete().await?;
        for candidate in candidates.split_off(candidates.len().min(MAX_BATCH)) {
            let subject = self.subject_of(candidate.kind, &candidate.child);
            self.report.defer(subject, "it is left for the next pass");
        }
        for candidate in candidates {
            let Candidate { kind, child, .. } = &candidate;
            if let Err(error) = self.delete(&candidate).await {
                self.fail(self.subject_of(*kind, child), error);
            }
        }
        Ok(())
    }

    /// Our own children that no member of the set stands for.
    fn undesired(
        &mut self,
        all: &[Desired],
        related: Vec<Option<Vec<Existing>>>,
    ) -> Vec<(usize, Existing)> {
        let named = all.iter().filter(|member| member.count.is_none());
        let named: HashSet<_> = named
            .map(|it| (it.kind, it.namespace(), &*it.name))
            .collect();
        let mut undesired = Vec::new();
        for (kind, children) in related.into_iter().enumerate() {
            for child in children.into_iter().flatten() {
                let is_named =
                    named.contains(&(kind, child.meta.namespace.as_deref(), child.name()));
                if is_named || self.accounted.contains(child.uid()) || child.is_terminating() {
                    continue;
                }
                let why = match plan::ownership(&child, &self.parent) {
                    Ownership::Ours => {
                        undesired.push((kind, child));
                        continue;
                    }
                    Ownership::Unmarked => "it has this controller, but not our marks".into(),
                    Ownership::Ownerless => "it has our labels, but no controller".into(),
                    Ownership::Foreign(why) => why,
                };
                let subject = self.subject_of(kind, &child);
                self.report.push(Reason::CannotTell, subject, why);
            }
        }
        undesired
    }

    /// `None` if the child must be kept, which the report then says.
    fn nominate(
        &mut self,
        kind: usize,
        child: Existing,
        why: &'static str,
        blocker: Option<&String>,
    ) -> Option<Candidate> {
        let subject = self.subject_of(kind, &child);
        if let Some(protection) = plan::protection(&self.cache(kind).kind, &child) {
            self.report.push(Reason::Protected, subject, protection);
        } else if self.has_failed {
            let why = "nothing is pruned while anything fails";
            self.report.push(Reason::Deferred, subject, why);
        } else if let Some(blocker) = blocker {
            let why = format!("it is not pruned until {blocker} is ready");
            self.report.push(Reason::Waiting, subject, why);
        } else {
            return Some(Candidate { kind, child, why });
        }
        None
    }

    async fn delete(&mut self, candidate: &Candidate) -> Result<()> {
        let Candidate { kind, child, why } = candidate;
        let step = self.step(*kind);
        let target = step.target(&child.meta)?;
        match step.delete(target).await? {
            Outcome::Conflict(error) if error.kind() == crate::ErrorKind::NotFound => return Ok(()),
            Outcome::Conflict(error) => {
                // The cache may only be behind a delete of our own.
                let live = step.read(target.namespace, target.name).await?;
                let live = live.map(Existing::new).transpose()?;
                let is_left =
                    live.is_some_and(|it| it.uid() == child.uid() && !it.is_terminating());
                return if is_left { Err(error) } else { Ok(()) };
            }
            outcome => outcome.into_result()?,
        }
        let subject = self.subject_of(*kind, child);
        self.report.push(Reason::Removed, subject, *why);
        Ok(())
    }
}
