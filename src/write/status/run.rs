//! One call of `StatusWriter::set`. The inputs are the caller's copy of the object and the wanted update.
//!
//! 1. Choose the newest status that is known: the caller's copy, the remembered answer to our last write, or a live
//!    read (`memory.rs`).
//! 2. Stop if the object is gone, or if its status may be about a newer generation.
//! 3. Run the caller's edits (`edit.rs`), and work out what differs (`plan.rs`). Stop if nothing does.
//! 4. Send one conditional JSON patch. After a conflict, read the object live and go back to step 2.
//! 5. Remember the answer, and check that the server has pruned no field.
//! 6. Publish an Event for each condition that is new, or whose status or reason has changed.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube_runtime::events::EventType;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    memory::{Basis, LastWrite, StatusMemory, StatusSnapshot},
    plan::Plan,
    update::{ConditionSource, StatusUpdate, WantedCondition},
};
use crate::{
    Error, ErrorKind, Result,
    internal::kinds,
    write::{
        Outcome,
        events::{Notice, Publisher},
        step::{WriteStep, WriteTarget, test},
    },
};

/// How often a write is tried again while others keep changing the object.
const CONFLICT_RETRIES: usize = 3;

/// The message of an error may differ each time, for example if it quotes a generated name. Each write of that message
/// would start another reconcile at once, so after this many such writes the next must wait.
const FREE_REWORDINGS: usize = 2;
const REWORDING_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct StatusPass<'a> {
    pub step: WriteStep<'a>,
    pub memory: &'a Mutex<StatusMemory>,
    pub publisher: Option<&'a Publisher>,
    /// The caller's copy of the object.
    pub object: &'a ObjectMeta,
    pub target: WriteTarget<'a>,
    pub generation: Option<i64>,
    pub update: StatusUpdate,
}

impl StatusPass<'_> {
    /// `copy` is the status of the caller's copy.
    pub(super) async fn run(mut self, copy: StatusSnapshot) -> Result<()> {
        let wanted = std::mem::take(&mut self.update);
        let WriteTarget {
            uid,
            resource_version,
            ..
        } = self.target;
        let last_write = self.memory.lock().last_write(uid);
        let basis = self.memory.lock().basis(uid, resource_version);
        let mut known = match basis {
            Basis::Copy => Some(Arc::new(copy)),
            Basis::Remembered(snapshot, last_write) => {
                // The server may store something other than what it is sent, and would do so again.
                let update = wanted.for_status(&snapshot.status)?;
                let repeated = last_write.and_then(|it| it.result_of(&update));
                match repeated {
                    Some(result) if snapshot.generation == self.generation => return result,
                    _ => Some(snapshot),
                }
            }
            Basis::Unknown => None,
        };

        let mut retries = 0;
        loop {
            let is_live = known.is_none();
            if is_live {
                known = self.read().await?;
            }
            let Some(stored) = known.take() else {
                return Ok(());
            };
            // The status may be about a newer generation, whose reconcile is then still to come.
            if stored.generation > self.generation {
                return Ok(());
            }
            self.update = wanted.for_status(&stored.status)?;
            let plan = Plan::new(
                &stored.status,
                &self.update,
                self.generation,
                self.may_lack_generation(),
            );
            if plan.is_empty() || must_wait(&plan, last_write.as_deref()) {
                return Ok(());
            }
            // The server may store a value in another form than we send, so a test of values could fail for ever. After
            // a live read, test the resource version instead.
            let tests = if is_live {
                vec![test("/metadata/resourceVersion", &*stored.resource_version)]
            } else {
                plan.tests()
            };
            match self.write(tests, &plan).await? {
                Outcome::Conflict(error) if error.kind() == ErrorKind::NotFound => {
                    return self.not_found().await;
                }
                Outcome::Conflict(_) if retries < CONFLICT_RETRIES => retries += 1,
                outcome => {
                    let answer = outcome.into_result()?;
                    if is_live || self.is_only_change(&stored, &plan, &answer) {
                        self.step
                            .note_own_step(self.target, &stored.resource_version, &answer);
                    }
                    return self.written(answer, &plan, last_write.as_deref()).await;
                }
            }
        }
    }

    /// Whether `answer` differs from the object before the write only by `plan`. The write had no
    /// precondition on the version, so someone else's may have come in between.
    fn is_only_change(&self, before: &StatusSnapshot, plan: &Plan<'_>, answer: &Value) -> bool {
        let Ok(after) = ObjectMeta::deserialize(&answer["metadata"]) else {
            return false;
        };
        let unversioned = |meta: ObjectMeta| ObjectMeta {
            resource_version: None,
            managed_fields: None,
            ..meta
        };
        let mut expected = json!({"status": before.status});
        let operations: Result<json_patch::Patch, _> =
            serde_json::from_value(plan.operations().into());
        after.generation.is_some()
            && unversioned(after) == unversioned(self.object.clone())
            && operations.is_ok_and(|it| json_patch::patch(&mut expected, &it).is_ok())
            && expected["status"] == answer["status"]
    }

    /// `None` if the object is gone.
    async fn read(&self) -> Result<Option<Arc<StatusSnapshot>>> {
        let found = self.step.read_again(self.target).await?;
        let snapshot = found.map(StatusSnapshot::of).map(Arc::new);
        let mut memory = self.memory.lock();
        match &snapshot {
            Some(snapshot) => memory.remember(self.target.uid, snapshot.clone(), None),
            None => memory.forget(self.target.uid),
        }
        Ok(snapshot)
    }

    async fn write(&self, mut patch: Vec<Value>, plan: &Plan<'_>) -> Result<Outcome<Value>> {
        self.memory.lock().check_subresource()?;
        // The stored status stays known if the write will not be sent.
        if !self.step.controls.is_dry_run()
            && self.step.controls.check(self.target.namespace).is_ok()
        {
            self.memory.lock().mark_unknown(self.target.uid);
        }
        patch.extend(plan.operations());
        self.step
            .json_patch(self.target, Some("status"), patch)
            .await
    }

    /// The server answers alike for an object that is gone and for a subresource that is missing.
    async fn not_found(&self) -> Result<()> {
        if self.read().await?.is_none() {
            return Ok(());
        }
        let message = format!(
            "cannot write the status of {}: its CRD has no status subresource; add `subresources: \
             {{status: {{}}}}` to version {}",
            self.step.api.endpoint, self.step.api.endpoint.version
        );
        let error = Error::new(ErrorKind::NotServed, message);
        self.memory.lock().note_no_subresource(error.clone());
        Err(error)
    }

    async fn written(
        &self,
        answer: Value,
        plan: &Plan<'_>,
        earlier: Option<&LastWrite>,
    ) -> Result<()> {
        let WriteTarget {
            namespace, name, ..
        } = self.target;
        if self.step.controls.is_dry_run() {
            tracing::info!(namespace, name, dry_run = true, "the status would change");
            return Ok(());
        }
        let snapshot = Arc::new(StatusSnapshot {
            generation: self.generation,
            ..StatusSnapshot::of(answer)
        });
        let result = self.check_pruned(plan, &snapshot.status);
        let rewordings = match earlier {
            Some(earlier) if plan.only_rewords_an_error => earlier.rewordings + 1,
            _ => 0,
        };
        let write = LastWrite {
            update: self.update.clone(),
            result: result.clone(),
            rewordings,
            at: Instant::now(),
        };
        self.memory
            .lock()
            .remember(self.target.uid, snapshot, Some(write));
        // A transition that was pruned would be published again at each try.
        result?;
        for condition in plan
            .transitions
            .iter()
            .filter(|it| !self.update.quiet.contains(&it.type_))
        {
            self.publish(condition).await;
        }
        Ok(())
    }

    async fn publish(&self, condition: &WantedCondition) {
        let Some(publisher) = self.publisher else {
            return;
        };
        let mut note = format!("{} is {}", condition.type_, condition.status);
        if !condition.message.is_empty() {
            note = format!("{note}: {}", condition.message);
        }
        // For a condition of the caller's own, such as `Degraded`, `False` may be the good news.
        let is_bad = condition.source != ConditionSource::Caller && condition.status == "False";
        let notice = Notice {
            type_: if is_bad {
                EventType::Warning
            } else {
                EventType::Normal
            },
            action: &condition.type_,
            reason: &condition.reason,
            note: &note,
        };
        publisher.publish(&self.step, self.object, notice).await;
    }

    /// The conditions of many built-in kinds have no `observedGeneration`, and nobody can add it.
    fn may_lack_generation(&self) -> bool {
        kinds::is_built_in(&self.step.api.endpoint.group)
    }

    fn check_pruned(&self, plan: &Plan<'_>, stored: &Value) -> Result<()> {
        let endpoint = &self.step.api.endpoint;
        let mut pruned = plan.pruned_from(stored);
        if self.may_lack_generation() {
            pruned.remove("status.conditions[].observedGeneration");
        }
        if pruned.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the server drops {} from the status of {endpoint}: add that to the schema of its CRD",
            Vec::from_iter(pruned).join(", ")
        )))
    }
}

fn must_wait(plan: &Plan<'_>, last_write: Option<&LastWrite>) -> bool {
    plan.only_rewords_an_error
        && last_write.is_some_and(|last| {
            last.rewordings >= FREE_REWORDINGS && last.at.elapsed() < REWORDING_PAUSE
        })
}
