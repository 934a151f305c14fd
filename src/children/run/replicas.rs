//! Keeps the number of interchangeable children.
//!
//! Their names are generated, so no conflict would stop a second create. A cache may therefore say
//! that the number is right, but only a live list may say that it is wrong.

use std::collections::HashSet;

use super::{MAX_BATCH, Progress, Run, Stop, child::Observation};
use crate::{
    Reason, Result,
    children::{
        desired::Desired,
        existing::Existing,
        marks::PARENT_LABEL,
        plan::{self, Need},
        ready,
    },
    internal::client::Query,
};

impl Run<'_> {
    pub(super) async fn reconcile_replicas(
        &mut self,
        member: &Desired,
        count: usize,
        all: &[Desired],
        related: &[Existing],
    ) -> Result<Progress, Stop> {
        let mut replicas: Vec<Existing> = related
            .iter()
            .filter(|child| self.counts_for(member, all, child))
            .cloned()
            .collect();
        let uids = replicas.iter().map(|child| child.uid().to_owned());
        self.accounted.extend(uids);

        let is_live = replicas.len() != count || self.may_replace_one(member, &replicas);
        if is_live {
            // A list would be wasted on replicas that may not be made yet.
            if let Some(subject) = self.unready(all) {
                return Err(Stop::Waiting(subject));
            }
            replicas = self.count_live(member, all, replicas).await?;
        }
        if replicas.len() > count {
            plan::sort_for_removal(&self.cache(member.kind).kind, member, &mut replicas);
            let surplus = replicas.drain(..replicas.len() - count);
            self.surplus
                .extend(surplus.map(|child| (member.kind, child)));
        }

        let missing = count - replicas.len();
        self.may_replace_replica =
            is_live && missing == 0 && self.may_replace_one(member, &replicas);
        let mut progress = self.create_replicas(member, all, missing).await?;
        for child in replicas {
            let child = Some(child);
            let seen = Observation { child, is_live };
            progress = progress.min(self.converge(member, all, seen).await?);
        }
        Ok(progress)
    }

    /// The replicas that have our label, as the server has them now.
    pub(super) async fn list_replicas(&mut self, member: &Desired) -> Result<Vec<Existing>> {
        self.is_parent_confirmed = false;
        let query = Query {
            labels: format!("{PARENT_LABEL}={}", self.parent.reference.uid),
            ..Query::default()
        };
        let api = &self.cache(member.kind).api;
        let listed = api.list_json(member.namespace(), &query).await?;
        let listed = listed.iter().map(|json| Existing::parse(json));
        let mut replicas: Vec<Existing> = listed.collect::<Result<_>>()?;
        replicas.retain(|child| plan::is_replica_of(member, child, &self.parent));
        Ok(replicas)
    }

    async fn count_live(
        &mut self,
        member: &Desired,
        all: &[Desired],
        cached: Vec<Existing>,
    ) -> Result<Vec<Existing>> {
        let mut live = self.list_replicas(member).await?;
        let listed: HashSet<String> = live.iter().map(|it| it.uid().to_owned()).collect();
        // The list cannot find a replica that lacks our label: one that we have yet to take over,
        // or whose label someone has removed.
        for child in cached.iter().filter(|it| !listed.contains(it.uid())) {
            let found = self.read_child(member, child.name()).await?;
            live.extend(found.filter(|it| it.uid() == child.uid()));
        }
        live.retain(|child| self.counts_for(member, all, child));
        Ok(live)
    }

    async fn create_replicas(
        &mut self,
        member: &Desired,
        all: &[Desired],
        missing: usize,
    ) -> Result<Progress, Stop> {
        let mut progress = Progress::Ready;
        for _ in 0..missing.min(MAX_BATCH) {
            self.confirm_write(all).await?;
            let step = self.step(member.kind);
            // After any failure the rest wait for the next pass, which counts again.
            let created = step.create(member.initial.clone()).await?.into_result()?;
            let child = self.stored(member, created, Need::Apply)?;
            let subject = match child.name() {
                "" => self.subject(member),
                _ => self.subject_of(member.kind, &child),
            };
            self.report
                .push(Reason::Created, subject, "there were too few");
            progress = progress.min(self.progress(member, &child, true));
        }
        if missing > MAX_BATCH {
            let why = format!("a pass makes at most {MAX_BATCH}");
            self.report.push(Reason::Waiting, self.subject(member), why);
            self.report.due_soon();
            return Ok(Progress::Unmet);
        }
        Ok(progress)
    }

    /// Replicas are recreated one at a time, each once all that are up to date are ready.
    fn may_replace_one(&self, member: &Desired, replicas: &[Existing]) -> bool {
        let kind = &self.cache(member.kind).kind;
        if !kind.may_recreate {
            return false;
        }
        let is_current = |child: &&Existing| self.need(member, child) == Need::Nothing;
        let (current, outdated): (Vec<_>, Vec<_>) = replicas.iter().partition(is_current);
        let is_ready = |child: &&Existing| ready::is_ready(kind, member, child);
        !outdated.is_empty() && current.iter().all(is_ready)
    }

    fn counts_for(&self, member: &Desired, all: &[Desired], child: &Existing) -> bool {
        plan::is_replica_of(member, child, &self.parent)
            && !child.is_terminating()
            && !all
                .iter()
                .any(|other| plan::is_named(other, member.kind, child))
    }
}
