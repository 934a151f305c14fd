//! Runs a Job once for one parent and one input.
//!
//! 1. The Job is created without its `ttlSecondsAfterFinished`, unless the live parent has a record of the run.
//! 2. When the Job has finished, its outcome is added to an annotation of the parent.
//! 3. The Job then gets its `ttlSecondsAfterFinished`. From now on the record on the parent keeps the Job from being
//!    created again.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{EarlyExit, MemberProgress, MemberWork};
use crate::{
    Reason, Result,
    children::{
        annotation::RUNS_ANNOTATION,
        existing::Existing,
        plan::{self, Ownership},
        ready::ChildReadiness,
    },
    internal::annotations,
    write::{Outcome, step::test},
};

pub(super) const TTL: &str = "ttlSecondsAfterFinished";

impl MemberWork<'_> {
    pub(super) async fn run_once(
        &mut self,
        mut job: Option<Arc<Existing>>,
        is_live: bool,
    ) -> Result<MemberProgress, EarlyExit> {
        let earlier_job = job.clone().filter(|it| {
            self.is_of_another_run(it) && plan::ownership(it, &self.pass.parent) == Ownership::Ours
        });
        let mut outcome = self.pass.run_outcome(self.member, self.pass.seen)?;
        if outcome.is_none()
            && (earlier_job.is_some() || job.as_ref().is_none_or(|it| it.is_terminating))
        {
            self.confirm_stages().await?;
            let live = self
                .pass
                .confirm_parent(self.observed)
                .await
                .map_err(EarlyExit::Pass)?;
            outcome = self.pass.run_outcome(self.member, &live)?;
        }
        if let Some(has_succeeded) = outcome {
            return self
                .after_run(job.filter(|_| earlier_job.is_none()), has_succeeded)
                .await;
        }

        if let Some(earlier) = earlier_job {
            if earlier.is_terminating
                || self.has_succeeded(&earlier)?.is_none()
                || !self.replace_earlier(&earlier).await?
            {
                self.note(
                    Reason::Waiting,
                    "the Job of an earlier input has not finished, or has not been deleted yet",
                );
                // The earlier Job holds the name, so this member does not replace any other child, and need not delay
                // pruning.
                self.done.is_missing = false;
                return Ok(MemberProgress::unmet());
            }
            job = None;
        }
        let (progress, job) = self.converge(job, is_live).await?;
        if let Some(job) = job.filter(|it| !self.is_of_another_run(it)) {
            if let Some(has_succeeded) = self.has_succeeded(&job)? {
                self.record_run(has_succeeded).await?;
                self.start_ttl(&job).await?;
                return Ok(if progress == MemberProgress::SeemsReady {
                    MemberProgress::Ready
                } else {
                    progress
                });
            }
            return Ok(progress);
        }
        Ok(progress.min(MemberProgress::unmet()))
    }

    async fn after_run(
        &mut self,
        job: Option<Arc<Existing>>,
        has_succeeded: bool,
    ) -> Result<MemberProgress, EarlyExit> {
        self.done.is_missing = false;
        self.done.report.tally(Reason::Current, 1);
        if let Some(job) =
            job.filter(|it| !it.is_terminating && it.is_controlled_by(self.pass.parent.uid()))
        {
            self.start_ttl(&job).await?;
        }
        let verdict = if has_succeeded {
            ChildReadiness::Ready
        } else {
            ChildReadiness::Failed("its run has failed; it runs again for another input".into())
        };
        Ok(self.report_verdict(&self.member.name, verdict, true))
    }

    /// Deletes the Job of an earlier input. Returns false if the Job is protected or has changed.
    async fn replace_earlier(&mut self, job: &Existing) -> Result<bool, EarlyExit> {
        if let Some(why) = plan::protection(self.member.kind, job) {
            self.note(Reason::Protected, why);
            return Ok(false);
        }
        let is_deleted = self.delete(job).await?;
        if is_deleted {
            self.note(Reason::Removed, "it was the Job of an earlier input");
        }
        Ok(is_deleted)
    }

    fn is_of_another_run(&self, job: &Existing) -> bool {
        job.annotation()
            .is_some_and(|it| it.run.is_some() && it.run != self.member.run)
    }

    /// Whether the Job has succeeded, or `None` while it has not finished.
    fn has_succeeded(&self, job: &Existing) -> Result<Option<bool>> {
        Ok(match plan::health(self.member.kind, job)?.verdict {
            ChildReadiness::Ready => Some(true),
            ChildReadiness::Failed(_) => Some(false),
            ChildReadiness::Waiting(_) | ChildReadiness::NoStatus => None,
        })
    }

    async fn record_run(&self, has_succeeded: bool) -> Result<(), EarlyExit> {
        let id = self.member.run.as_deref().unwrap_or_default();
        // Several Jobs of one parent may finish in one pass, and each adds to the same annotation.
        let _one_at_a_time = self.pass.recording.lock().await;
        let parent = self.pass.read_parent().await.map_err(EarlyExit::Pass)?;
        let mut runs = self.pass.runs_of(&parent)?;
        if runs.outcome(id).is_some() {
            return Ok(());
        }
        let desired: Vec<&str> = self
            .pass
            .desired
            .iter()
            .filter_map(|it| it.run.as_deref())
            .collect();
        runs.add(id, has_succeeded, &desired);
        let mut annotations = parent.annotations.clone().unwrap_or_default();
        annotations.insert(RUNS_ANNOTATION.into(), annotations::print(&runs));
        let patch = vec![
            test("/metadata/annotations", json!(parent.annotations)),
            json!({"op": "add", "path": "/metadata/annotations", "value": annotations}),
        ];
        let step = self.pass.step(&self.pass.shared.parents);
        step.json_patch(step.target(&parent)?, None, patch)
            .await?
            .into_result()?;
        Ok(())
    }

    async fn start_ttl(&self, job: &Existing) -> Result<()> {
        let ttl = &self.member.body(&self.pass.parent)?.initial()["spec"][TTL];
        if *ttl == Value::Null || !job.content()?.json["spec"][TTL].is_null() {
            return Ok(());
        }
        let step = self.step();
        match step
            .merge_patch(step.target(&job.meta())?, json!({"spec": {TTL: ttl}}))
            .await?
        {
            // The change of the Job begins another pass.
            Outcome::Conflict(_) => Ok(()),
            outcome => outcome.into_result().map(drop),
        }
    }
}
