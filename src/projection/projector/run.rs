//! One pass of the projector: first all that is safe on the word of a cache, then the removals.

use std::collections::HashSet;

use k8s_openapi::jiff::Timestamp;
use kube_client::ResourceExt;

use super::{
    Projector,
    last_look::{Removal, RemovalGuard},
};
use crate::{
    Entry, Error, Reason, Report, Result,
    gate::settle,
    internal::pass::SYNC_WAIT,
    projection::{
        KeyUsage, KeyUse, Projectable,
        content::Content,
        desired::ValidDesired,
        limits,
        marks::OWNER_LABEL,
        metadata, ownership,
        plan::{self, Facts, Plan, State},
    },
};

/// How often an update is tried again on an object that others keep changing.
const CONFLICT_RETRIES: usize = 4;

pub(super) struct Run<'r, K, U> {
    pub projector: &'r Projector<K, U>,
    pub desired: &'r ValidDesired<K>,
    /// The object as last read or written; in a dry run, as it would have been written.
    pub stored: Option<K>,
    pub removal_guard: RemovalGuard<'r>,
    report: &'r mut Report,
}

/// The write that adds, updates and marks keys.
struct Update {
    plan: Plan,
    /// Why it falls short of what is desired, if it does.
    blocked: Option<Error>,
}

impl<'r, K: Projectable, U: KeyUsage> Run<'r, K, U> {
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
        // The look that an earlier pass left comes first. If it fails, updates go on all the same.
        let earlier_look = self.last_look().await;

        let uses = match self.cached_uses() {
            Ok(uses) => uses,
            Err(_) => {
                // Adds and updates do not wait for usage, nor depend on it.
                self.update(None).await?;
                settle(&self.projector.usage, namespace, SYNC_WAIT)
                    .await
                    .check()?;
                self.cached_uses()?
            }
        };
        let Update { plan, blocked } = self.update(Some(&uses)).await?;
        earlier_look?;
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

    /// The stored object's keys and marks, if it is ours to touch.
    pub(super) fn stored_state(&self) -> Result<State> {
        match &self.stored {
            Some(stored) => self.projector.ownership.state_of(stored, self.desired),
            None => Ok(State::default()),
        }
    }

    /// Makes every change that takes no key away.
    async fn update(&mut self, uses: Option<&[KeyUse]>) -> Result<Update> {
        let mut retries = 0;
        loop {
            // A conflict in here is an older generation, which no retry can help.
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
    fn with_desired_metadata(&self) -> Result<(K, State)> {
        let mut state = self.stored_state()?;
        let mut object = match &self.stored {
            Some(stored) => stored.clone(),
            None => metadata::new_object(self.desired),
        };
        // The merge tells an orphaned object by its old marks, so it comes before they change.
        metadata::merge(&mut object, self.desired, &state.marks);
        ownership::record_generation(&mut state.marks, self.desired)?;
        metadata::prune(&mut object, &self.desired.object, &mut state.marks);
        Ok((object, state))
    }

    fn describe_metadata_change(&self, object: &K) -> Option<(Reason, &'static str)> {
        let stored = self.stored.as_ref()?;
        if !stored.labels().contains_key(OWNER_LABEL) {
            Some((Reason::Adopted, "it had no projector's marks"))
        } else if stored != object {
            Some((Reason::Updated, "its metadata, as desired"))
        } else {
            None
        }
    }

    fn plan_update(&self, object: &K, current: &State, uses: Option<&[KeyUse]>) -> Update {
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
            // Retired keys are still marked and removed, since that may be what makes room.
            facts.writable = false;
            plan = plan::converge(current, &facts);
        }

        let room = limits::room_for_grace_marks(object, &plan.next.marks);
        plan.limit_grace_marks(current, room);
        let is_stuck = plan.has(Reason::Deferred)
            && plan.next.marks.unused.is_empty()
            && plan.candidates.is_empty();
        if is_stuck && blocked.is_none() {
            blocked = Some(self.cannot_change(
                "its annotations are at the limit of 256 KiB, with no room to record the start of \
                 a grace period; remove one of them",
            ));
        }
        Update { plan, blocked }
    }

    /// Takes away those of `candidates` that live reads agree on.
    ///
    /// The object was observed before these reads begin, so the write fails if it changes meanwhile.
    async fn remove(&mut self, current: &State, candidates: &[String]) -> Result<()> {
        let Some(stored) = self.stored.clone() else {
            return Ok(());
        };
        // The inputs are a few small reads, and usage is many, so the inputs come first.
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
            return self.last_look().await;
        };

        // No error proves that the write failed: a proxy or a retry may have answered in its place.
        match self.read().await {
            Ok(()) => self.last_look().await?,
            Err(_) => self.last_look_assuming(&plan.next.content).await?,
        }
        if !error.is_race() {
            return Err(error);
        }
        self.defer(candidates, "the object changed while its use was checked");
        Ok(())
    }

    fn check_limits(&self, object: &K, current: &State, next: &State) -> Result<()> {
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

    pub(super) fn report_plan(&mut self, plan: &Plan) {
        for note in &plan.notes {
            self.report.push(note.reason, &note.key, &note.detail);
            // These depend on pods and workloads, whose changes may not trigger the caller.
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

    /// Counts the desired keys that were right already.
    fn count_current_keys(&mut self, content: &Content) {
        let reported: HashSet<&str> = self.report.entries().iter().map(Entry::subject).collect();
        let desired = self.desired.content.iter();
        let current = desired
            .filter(|(key, value)| content.get(*key) == Some(value))
            .filter(|(key, _)| !reported.contains(key.as_str()))
            .count();
        self.report.tally(Reason::Current, current);
    }
}
