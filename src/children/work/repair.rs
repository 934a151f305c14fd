//! The updates that an apply cannot make, because they remove a field that we do not hold.

use std::sync::Arc;

use serde_json::Value;

use super::{EarlyExit, MemberWork, Written};
use crate::{
    Error, ErrorKind, Result,
    children::{
        clash,
        existing::Existing,
        holders::repair_manager,
        merge::{self, Merged},
        plan::Pair,
    },
    write::{Outcome, step::WriteStep},
};

/// The search for clashing fields gives up beyond this many.
const MAX_SUSPECTS: usize = 32;

/// The result of a server-side dry run.
enum Trial {
    Passed,
    Conflict,
    Rejected(Error),
}

impl MemberWork<'_> {
    /// Handles an apply that the server has rejected as invalid.
    pub(super) async fn after_rejection(
        &mut self,
        child: &Arc<Existing>,
        pair: &Pair<'_>,
        body: Value,
        rejection: Error,
    ) -> Result<Written, EarlyExit> {
        if let Some(immutable) = self.find_immutable(child, &rejection).await? {
            return self.immutable(child, immutable).await;
        }
        if rejection.causes().is_empty() {
            return Err(rejection.into());
        }
        self.remove_clashing(child, pair, &merged(pair, &body), rejection)
            .await
    }

    /// Writes the desired object to a child whose `managedFields` were cleared. An apply would remove none of the fields
    /// that have left the desired object.
    pub(super) async fn rewrite(
        &mut self,
        child: &Arc<Existing>,
        pair: &Pair<'_>,
        body: Value,
    ) -> Result<Written, EarlyExit> {
        match self.patch(pair, &merged(pair, &body).json, false).await {
            Err(rejection) if rejection.kind() == ErrorKind::Invalid => {
                self.after_rejection(child, pair, body, rejection).await
            }
            outcome => {
                self.repaired(child, outcome?, "it differed from what is desired")
                    .await
            }
        }
    }

    /// Removes the fewest of the fields that the server's validation names, such that a dry run passes.
    async fn remove_clashing(
        &mut self,
        child: &Arc<Existing>,
        pair: &Pair<'_>,
        merged: &Merged,
        rejection: Error,
    ) -> Result<Written, EarlyExit> {
        let is_yielded = |path: &[String]| {
            pair.body
                .yielded
                .paths()
                .any(|it| it.starts_with(path) || path.starts_with(it))
        };
        let mut removed: Vec<usize> = Vec::new();
        loop {
            let error = match self.try_without(pair, merged, &removed).await? {
                Trial::Passed => break,
                Trial::Conflict => return Ok(Written::Conflict),
                Trial::Rejected(error) => error,
            };
            let (remaining, positions) = merged.remaining(&removed);
            let mut suspects: Vec<usize> = error
                .causes()
                .iter()
                .flat_map(|cause| clash::suspects(&remaining, cause))
                .map(|at| positions[at])
                .collect();
            suspects.retain(|at| !is_yielded(&merged.foreign[*at]));
            suspects.sort_unstable();
            suspects.dedup();
            if suspects.is_empty() || removed.len() + suspects.len() > MAX_SUSPECTS {
                return Err(rejection.into());
            }
            removed.extend(suspects);
        }
        for at in (0..removed.len()).rev() {
            let fewer = [&removed[..at], &removed[at + 1..]].concat();
            if !fewer.is_empty()
                && matches!(self.try_without(pair, merged, &fewer).await?, Trial::Passed)
            {
                removed = fewer;
            }
        }

        let names: Vec<String> = removed
            .iter()
            .map(|at| clash::describe(&merged.foreign[*at]))
            .collect();
        let why = match &names[..] {
            [] => "it differed from what is desired".into(),
            names => format!(
                "removed {}, which clashed with the desired fields",
                names.join(", ")
            ),
        };
        let outcome = self.patch(pair, &merged.without(&removed), false).await?;
        self.repaired(child, outcome, &why).await
    }

    async fn try_without(
        &self,
        pair: &Pair<'_>,
        merged: &Merged,
        removed: &[usize],
    ) -> Result<Trial> {
        match self.patch(pair, &merged.without(removed), true).await {
            Ok(Outcome::Conflict(_)) => Ok(Trial::Conflict),
            Ok(outcome) => outcome.into_result().map(|_| Trial::Passed),
            // A rejection by a webhook has no causes, so it never leads to the removal of a field.
            Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Rejected) => {
                Ok(Trial::Rejected(error))
            }
            Err(error) => Err(error),
        }
    }

    async fn patch(
        &self,
        pair: &Pair<'_>,
        target: &Value,
        is_trial: bool,
    ) -> Result<Outcome<Value>> {
        let manager = repair_manager(self.pass.parent.owner);
        let step = WriteStep {
            field_manager: Some(&manager),
            server_dry_run: is_trial,
            ..self.step()
        };
        step.merge_patch(
            step.target(&pair.child.meta())?,
            merge::patch_between(&pair.content.json, target),
        )
        .await
    }

    async fn repaired(
        &mut self,
        before: &Existing,
        outcome: Outcome<Value>,
        why: &str,
    ) -> Result<Written, EarlyExit> {
        let written = self.written(outcome, None)?;
        if matches!(written, Written::Stored(_)) {
            self.report_update(before, why).await;
        }
        Ok(written)
    }
}

fn merged(pair: &Pair<'_>, body: &Value) -> Merged {
    merge::merge(
        &pair.content.json,
        body,
        pair.our_fields().as_deref(),
        pair.holders().others(),
    )
}
