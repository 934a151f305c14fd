//! One pass of the projector. The input is one desired object.
//!
//! 1. Wait for the gates, and read the stored object (`run/requests.rs`).
//! 2. If an earlier pass removed values and ended before step 6, make that check now.
//! 3. Write every change that removes no key: metadata (`metadata.rs`), new and changed values,
//!    fallbacks, and the starts of grace periods (`plan::converge`). The uses of the keys come from
//!    a cache. If the cache is not ready, write the metadata and values first, and then wait for
//!    it.
//! 4. If a grace period has ended, confirm that the reconcile's inputs are unchanged, and read the
//!    uses of the keys from the API server.
//! 5. Remember the values of the keys that are still unused (`removal.rs`). Remove those keys, on
//!    condition that the object is unchanged since before step 4 (`plan::remove`).
//! 6. Read the uses again, and put back each value that has gained a user
//!    (`run/check_after_removal.rs`).

mod check_after_removal;
mod requests;

use std::collections::HashSet;

use k8s_openapi::jiff::Timestamp;
use kube_client::ResourceExt;

use super::{
    Projector,
    removal::{Removal, RemovalGuard},
};
use crate::{
    Entry, Error, Reason, Report, Result,
    gate::settle,
    internal::pass::SYNC_WAIT,
    projection::{
        KeyUsage, KeyUse, Projectable,
        annotation::OWNER_LABEL,
        content::KeyMap,
        desired::ValidDesired,
        limits, metadata, ownership,
        plan::{self, Facts, KeyPlan, ProjectedState},
    },
};

/// How many times an update is retried on an object that others keep changing.
const CONFLICT_RETRIES: usize = 4;

pub(super) struct ProjectorPass<'r, K, U> {
    projector: &'r Projector<K, U>,
    desired: &'r ValidDesired<K>,
    /// The object as last read or written; in a dry run, as it would have been written.
    stored: Option<K>,
    removal_guard: RemovalGuard<'r>,
    report: &'r mut Report,
}

/// The write that adds and updates keys, and begins grace periods.
struct Update {
    plan: KeyPlan,
    /// Why the write could not store all that is desired, if it could not.
    blocked: Option<Error>,
}

impl<'r, K: Projectable, U: KeyUsage> ProjectorPass<'r, K, U> {
    pub(super) fn new(
        projector: &'r Projector<K, U>,
        desired: &'r ValidDesired<K>,
        report: &'r mut Report,
    ) -> Self {
        Self {
            projector,
            desired,
            stored: None,
            removal_guard: projector.unchecked_removals.take(&desired.source),
            report,
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        let namespace = Some(self.desired.source.namespace());
        let gate = &self.projector.controls.gate;
        settle(gate, namespace, SYNC_WAIT).await.check()?;
        self.read().await?;
        // A removal that an earlier pass left unchecked comes first. If the check fails, keys are
        // still added and updated.
        let earlier_check = self.check_after_removal().await;

        let uses = match self.cached_uses() {
            Ok(uses) => uses,
            Err(_) => {
                // Adding and updating keys does not depend on their uses, so it does not wait for
                // the cache.
                self.update(None).await?;
                settle(&self.projector.usage, namespace, SYNC_WAIT)
                    .await
                    .check()?;
                self.cached_uses()?
            }
        };
        let Update { plan, blocked } = self.update(Some(&uses)).await?;
        earlier_check?;
        if !plan.candidates.is_empty() {
            self.remove(&plan.next, &plan.candidates).await?;
        }

        self.count_current_keys(&plan.next.content);
        let needs_room = blocked.is_some() || plan.has(Reason::Deferred);
        if needs_room && self.report.count(Reason::Removed) > 0 {
            self.report.due_soon();
        }
        match blocked {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn cached_uses(&self) -> Result<Vec<KeyUse>> {
        let usage = &self.projector.usage;
        let source = &self.desired.source;
        usage.readiness_in(source.namespace()).check()?;
        usage.cached(source)
    }

    /// The stored object's keys and annotation. It is an error if the projector may not change the
    /// object.
    fn stored_state(&self) -> Result<ProjectedState> {
        match &self.stored {
            Some(stored) => self.projector.ownership.state_of(stored, self.desired),
            None => Ok(ProjectedState::default()),
        }
    }

    /// Makes every change that removes no key.
    async fn update(&mut self, uses: Option<&[KeyUse]>) -> Result<Update> {
        let mut retries = 0;
        loop {
            // A `Conflict` from this call means that the generation is out of date, so it is not
            // retried.
            let (object, current) = self.with_desired_metadata()?;
            let metadata_note = self.describe_metadata_change(&object);
            let update = self.plan_update(&object, &current, uses);
            match self.write(object, &update.plan.next).await {
                Ok(()) => {
                    if let Some((reason, detail)) = metadata_note {
                        self.report
                            .push(reason, self.desired.source.to_string(), detail);
                    }
                    self.report_plan(&update.plan);
                    return Ok(update);
                }
                Err(error) if error.is_race() && retries < CONFLICT_RETRIES => {
                    retries += 1;
                    self.read().await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The object and its state, with all that is desired except the keys.
    fn with_desired_metadata(&self) -> Result<(K, ProjectedState)> {
        let mut state = self.stored_state()?;
        let mut object = match &self.stored {
            Some(stored) => stored.clone(),
            None => metadata::new_object(self.desired),
        };
        // The merge uses the stored controller to recognize an orphaned object, so it comes before
        // `record_generation` changes that controller.
        metadata::merge(&mut object, self.desired, &state.annotation);
        ownership::record_generation(&mut state.annotation, self.desired)?;
        metadata::prune(&mut object, &self.desired.object, &mut state.annotation);
        Ok((object, state))
    }

    fn describe_metadata_change(&self, object: &K) -> Option<(Reason, &'static str)> {
        let stored = self.stored.as_ref()?;
        if !stored.labels().contains_key(OWNER_LABEL) {
            Some((Reason::Adopted, "it had no projector's label"))
        } else if stored != object {
            Some((Reason::Updated, "its metadata, as desired"))
        } else {
            None
        }
    }

    fn plan_update(&self, object: &K, current: &ProjectedState, uses: Option<&[KeyUse]>) -> Update {
        let mut facts = Facts {
            desired: &self.desired.content,
            fallbacks: &self.desired.fallbacks,
            uses,
            writable: true,
            now: Timestamp::now(),
            grace: self.projector.grace,
        };
        let mut plan = plan::converge(current, &facts);
        let mut blocked = self.check_limits(object, current, &plan.next).err();
        if blocked.is_some() {
            // Keys that are no longer desired still begin their grace periods and are removed,
            // since that may make room.
            facts.writable = false;
            plan = plan::converge(current, &facts);
        }

        let room = limits::room_for_grace_starts(object, &plan.next.annotation);
        plan.limit_grace_starts(current, room);
        let is_stuck = plan.has(Reason::Deferred)
            && plan.next.annotation.unused.is_empty()
            && plan.candidates.is_empty();
        if is_stuck && blocked.is_none() {
            blocked = Some(self.cannot_change(
                "its annotations are at the limit of 256 KiB, with no room to record the start of \
                 a grace period; remove one of them",
            ));
        }
        Update { plan, blocked }
    }

    /// Removes the `candidates` that live reads show to be unused.
    ///
    /// The object was observed before these reads begin, so the write fails if it changes meanwhile.
    async fn remove(&mut self, current: &ProjectedState, candidates: &[String]) -> Result<()> {
        let Some(stored) = self.stored.clone() else {
            return Ok(());
        };
        // Confirming the inputs takes a few small reads, and finding the uses takes many, so the
        // inputs come first.
        match self.confirm_inputs(&stored).await {
            Err(error) if error.is_race() => {
                self.defer(candidates, error.message());
                return Ok(());
            }
            confirmed => confirmed?,
        }
        let live_uses = self.projector.usage.live(&self.desired.source).await?;
        let plan = plan::remove(current, candidates, &self.desired.content, &live_uses);
        self.check_limits(&stored, current, &plan.next)?;

        if !self.projector.controls.is_dry_run()
            && let Some(removal) = Removal::between(&stored, &current.content, &plan.next.content)
        {
            self.removal_guard.record(removal);
        }
        let Err(error) = self.write(stored, &plan.next).await else {
            self.report_plan(&plan);
            return self.check_after_removal().await;
        };

        // Even after an error the write may have been applied, since the error may come from a
        // proxy or from a retry. So the removal is checked anyway.
        match self.read().await {
            Ok(()) => self.check_after_removal().await?,
            Err(_) => {
                self.check_after_removal_assuming(&plan.next.content)
                    .await?
            }
        }
        if !error.is_race() {
            return Err(error);
        }
        self.defer(candidates, "the object changed while its use was checked");
        Ok(())
    }

    fn check_limits(
        &self,
        object: &K,
        current: &ProjectedState,
        next: &ProjectedState,
    ) -> Result<()> {
        let desired = &self.desired.content;
        limits::check_values(
            self.stored.as_ref(),
            &current.content,
            &next.content,
            desired,
        )
        .and_then(|()| limits::check_key_list(object, current, next, desired))
        .map_err(|why| self.cannot_change(&why))
    }

    fn cannot_change(&self, why: &str) -> Error {
        Error::invalid(format!(
            "cannot change the keys of {}: {why}",
            self.desired.source
        ))
    }

    fn report_plan(&mut self, plan: &KeyPlan) {
        for note in &plan.notes {
            self.report.push(note.reason, &note.key, &note.detail);
            // These reasons depend on pods and workloads, whose changes may not trigger the
            // caller's reconcile.
            if matches!(
                note.reason,
                Reason::InUse | Reason::Missing | Reason::Restored
            ) {
                self.report.resync();
            }
        }
        if let Some(due) = plan.due {
            self.report.due_in(due);
        }
    }

    fn defer(&mut self, keys: &[String], why: &str) {
        for key in keys {
            self.report.defer(key, why);
        }
    }

    /// Counts the desired keys that already had their desired value.
    fn count_current_keys(&mut self, content: &KeyMap) {
        let reported: HashSet<&str> = self.report.entries().iter().map(Entry::subject).collect();
        let desired = self.desired.content.iter();
        let current = desired
            .filter(|(key, value)| content.get(*key) == Some(value))
            .filter(|(key, _)| !reported.contains(key.as_str()))
            .count();
        self.report.tally(Reason::Current, current);
    }
}
