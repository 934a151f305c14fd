//! Updates a child that exists. Each call sends at most one change:
//!
//! 1. If the update is known to touch an immutable field, hand the child to `recreate.rs`.
//! 2. Fail if the same fields have been restored too often lately.
//! 3. If `managedFields` must be rewritten before an apply (`holders.rs`), patch it and return.
//! 4. Keep each ConfigMap or Secret key that is no longer desired but still in use (`users.rs`).
//! 5. Apply the desired object. If a restore has cleared `managedFields`, or the server rejects the apply as invalid,
//!    go on in `repair.rs`.

use std::{collections::HashSet, sync::Arc};

use kube_runtime::events::EventType;
use serde_json::{Value, json};

use super::{EarlyExit, MemberWork, Written};
use crate::{
    ErrorKind, Reason, Result,
    children::{
        annotation::{CHILD_ANNOTATION, OWNER_LABEL, PARENT_LABEL},
        existing::{ChildNeed, Existing},
        plan::{self, Ownership, Pair},
        users::{Removable, recheck},
    },
    internal::inputs::Inputs,
    write::{Outcome, events::Notice},
};

/// How often the same fields of one child may be restored within a minute.
const REPAIRS_A_MINUTE: usize = 20;

impl MemberWork<'_> {
    /// Takes the next step towards the desired object.
    pub(super) async fn update(
        &mut self,
        child: &Arc<Existing>,
        need: &ChildNeed,
    ) -> Result<Written, EarlyExit> {
        if let Some(immutable) = self.known_immutable(child)? {
            return self.immutable(child, immutable).await;
        }
        let pair = self.pair(child)?;
        if *need == ChildNeed::Apply {
            self.confirm_write().await?;
        }
        if let Some(immutable) = self.find_unwanted_headless(&pair).await? {
            return self.immutable(child, immutable).await;
        }
        let repair = self.check_repair_brake(&pair)?;
        let dropped = pair.dropped_keys();
        let is_restored = pair.holders().ours().is_none()
            && pair.our_fields().is_some()
            && (pair.is_outdated() || !dropped.is_empty());
        let step = self.step();
        let meta = child.meta();
        if let Some(entries) = pair
            .holders()
            .for_apply()
            .filter(|_| !is_restored && !self.pass.is_dry_run())
        {
            self.confirm_write().await?;
            let outcome = step
                .merge_patch(
                    step.target(&meta)?,
                    json!({"metadata": {"managedFields": entries}}),
                )
                .await?;
            return Ok(self.written(outcome, None)?);
        }

        let kept = self.keys_to_keep(&pair, &dropped).await?;
        self.has_checked_keys = *need == ChildNeed::DropKeys && kept.len() == dropped.len();
        if self.has_checked_keys {
            return Ok(Written::Stored(child.clone()));
        }
        let body = self.with_annotation(pair.update(&kept))?;
        if is_restored && !self.pass.is_dry_run() {
            return self.rewrite(child, &pair, body).await;
        }
        let outcome = match step.apply(Some(step.target(&meta)?), body.clone()).await {
            Err(rejection) if rejection.kind() == ErrorKind::Invalid => {
                return self.after_rejection(child, &pair, body, rejection).await;
            }
            outcome => outcome?,
        };
        // An apply that removes a map's last key leaves `null`, if the schema allows that. The next apply stores `{}`.
        let needs_another = matches!(&outcome, Outcome::Done(stored) if has_nulled_a_map(&pair.content.json, stored));
        let written = self.written(outcome, (!needs_another).then_some(ChildNeed::Apply))?;
        if let Written::Stored(stored) = &written {
            if !kept.is_empty() {
                Inputs::keep_waiting(&meta, &stored.version);
            }
            self.has_checked_keys = true;
            repair.inspect(|repair| self.cache.memory.charge(*repair, REPAIRS_A_MINUTE));
            self.report_update(child, "it differed from what is desired")
                .await;
        }
        Ok(written)
    }

    /// Sets our labels, our annotation and the owner reference, and changes nothing else.
    pub(super) async fn patch_metadata(
        &mut self,
        child: &Arc<Existing>,
    ) -> Result<Written, EarlyExit> {
        self.confirm_write().await?;
        let parent = &self.pass.parent;
        let pair = self.pair(child)?;
        let annotated = self.with_annotation(pair.body.managed.clone())?;
        let mut patch =
            plan::version_patch(self.member.kind, child, &pair.content, parent).unwrap_or_default();
        patch["metadata"]["labels"] =
            json!({OWNER_LABEL: parent.owner, PARENT_LABEL: parent.uid()});
        // A Job keeps the ID of the run that it was made for.
        if child
            .annotation()
            .is_none_or(|it| it.run.is_none() || self.member.run.is_none())
        {
            patch["metadata"]["annotations"][CHILD_ANNOTATION] =
                annotated["metadata"]["annotations"][CHILD_ANNOTATION].clone();
        }
        let step = self.step();
        let written = self.written(
            step.merge_patch(step.target(&child.meta())?, patch).await?,
            Some(ChildNeed::Metadata),
        )?;
        if matches!(written, Written::Stored(_)) {
            self.report_update(
                child,
                "its labels, annotation or owner reference were out of date",
            )
            .await;
        }
        Ok(written)
    }

    /// Applies a child that is as desired, only to renew its record of the declared kinds.
    pub(in crate::children) async fn record_kinds(mut self) {
        if let Ok(Some(child)) = &self.pass.named[self.done.member]
            && !self.pass.is_dry_run()
        {
            // A failure loses nothing, and the next create of that kind tries again.
            self.update(child, &ChildNeed::Apply).await.ok();
        }
    }

    /// Those of the `dropped` keys that must stay for now. The report says why.
    async fn keys_to_keep<'k>(
        &mut self,
        pair: &Pair<'_>,
        dropped: &[&'k str],
    ) -> Result<Vec<&'k str>, EarlyExit> {
        // An apply cannot remove a key from an immutable object, and keys that are in use do not delay a recreate.
        if dropped.is_empty() || pair.content.json["immutable"] == true {
            return Ok(Vec::new());
        }
        self.confirm_stages().await?;
        let (pass, child) = (self.pass, pair.child);
        let things: Vec<Removable> = dropped
            .iter()
            .map(|key| Removable {
                kind: self.member.kind.endpoint.kind.clone(),
                name: child.name.clone(),
                key: Some(key.to_string()),
            })
            .collect();
        let holds = async {
            let templates = pass.templates(child.namespace.as_deref(), &HashSet::new())?;
            let holds = pass
                .shared
                .users
                .holds(
                    child.namespace.as_deref().unwrap_or_default(),
                    &things,
                    &templates,
                )
                .await?;
            if holds.iter().any(Option::is_none) {
                pass.confirm_inputs().await?.allow(&child.meta())?;
            }
            Ok(holds)
        };
        let holds = match holds.await {
            Ok(holds) => holds,
            Err(error) => {
                self.done.report.fail(self.subject_of(child), error);
                return Ok(dropped.to_vec());
            }
        };
        let mut kept = Vec::new();
        for (key, hold) in dropped.iter().zip(holds) {
            let Some(hold) = hold else { continue };
            self.done.report.push(
                Reason::InUse,
                self.subject_of(child),
                format!("the key {key} stays while {} needs it", hold.holder),
            );
            recheck(&mut self.done.report, hold.recheck_in);
            kept.push(*key);
        }
        Ok(kept)
    }

    /// If this write only undoes someone's edit, returns the digest under which such writes are counted. Fails if there
    /// have been too many.
    fn check_repair_brake(&mut self, pair: &Pair<'_>) -> Result<Option<u64>> {
        if pair.is_outdated() {
            return Ok(None);
        }
        let paths: Vec<String> = pair.differences().into_iter().map(|it| it.path).collect();
        let Some(first) = paths.first() else {
            return Ok(None);
        };
        let write = self.hash((&pair.child.uid, self.desired_digest()?, &paths));
        self.check_brake(write, || {
            format!(
                "something keeps changing {first}; stop that, or leave the field to it with \
                 yield_fields"
            )
        })?;
        Ok(Some(write))
    }

    pub(super) async fn report_update(&mut self, before: &Existing, why: &str) {
        if std::mem::replace(&mut self.has_reported, true) {
            return;
        }
        let subject = self.subject_of(before);
        let (reason, why) = match plan::ownership(before, &self.pass.parent) {
            Ownership::Ours => (Reason::Updated, why),
            Ownership::Orphaned | Ownership::Ownerless => {
                let note = format!("{subject} had no controller, and has been adopted");
                let notice = Notice {
                    type_: EventType::Normal,
                    action: "Adopt",
                    reason: "Adopted",
                    note: &note,
                };
                let shared = self.pass.shared;
                shared
                    .events
                    .publish(&self.pass.step(&shared.parents), self.pass.seen, notice)
                    .await;
                (Reason::Adopted, "it had no controller")
            }
            _ => (
                Reason::Adopted,
                "it had this controller, but not our labels",
            ),
        };
        self.done.report.push(reason, subject, why);
    }
}

/// Whether a field that was a map in `before` is `null` in `after`.
fn has_nulled_a_map(before: &Value, after: &Value) -> bool {
    match after {
        Value::Null => before.is_object(),
        Value::Object(fields) => fields
            .iter()
            .any(|(name, it)| has_nulled_a_map(&before[name], it)),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .any(|(at, it)| has_nulled_a_map(&before[at], it)),
        _ => false,
    }
}
