//! Replaces an object that differs from the desired one in an immutable field.
//!
//! 1. [`WriteStep::find_immutable`] reads the server's rejection of the update, and checks with a dry run that the new
//!    object is valid.
//! 2. The caller confirms live that the object may go.
//! 3. [`WriteStep::recreate`] deletes the object, and creates the new one. The pods and the claims of a
//!    StatefulSet are orphaned, and the new StatefulSet adopts them.
//! 4. If the server rejects the new object after all, the old object is put back.

use std::time::Duration;

use kube_client::{api::PropagationPolicy, core::ObjectMeta};
use serde_json::Value;

use super::{Outcome, room::is_over_quota, step::WriteStep};
use crate::{
    Error, ErrorKind, Result,
    error::Cause,
    internal::{backoff::Backoff, deadline, kinds},
};

/// How the API server, and the usual CEL rules, say that a field cannot change.
const IMMUTABLE: [&str; 9] = [
    "immutable",
    "may not change",
    "may not be changed",
    "cannot change roleRef",
    "cannot be changed",
    "can not be modified",
    "may not add or remove containers",
    "updates to statefulset spec for fields other than",
    " are forbidden.",
];

/// What may follow such words in the message of a custom kind. Anything else is a condition, as in "cannot be
/// changed to a smaller value".
const UNCONDITIONAL: [&str; 3] = ["once ", "after ", "field"];
/// The message of the usual CEL rule, if its author gave none.
const UNCHANGED_RULE: &str = "failed rule: self == oldSelf";
/// How long the name, the ports and the quota of a deleted object may take to become free.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// After an object has been put back, the same replacement is not tried again for this long, unless its
/// dry run has begun to pass.
pub(crate) const RETRY_RECREATE_AFTER: Duration = Duration::from_secs(86_400);

/// An immutable field in which the desired object differs from the stored object.
#[derive(Clone)]
pub(crate) struct Immutable {
    pub field: String,
    /// Whether the dry run of the new object got as far as finding the name taken. A full quota or a port that the old
    /// object holds ends the dry run sooner.
    pub is_proven_valid: bool,
}

/// A recreate after which the old object was put back. `D` identifies the desired object.
#[derive(Clone)]
pub(crate) struct Restored<D> {
    desired: D,
    was_proven_valid: bool,
    /// Whether this was the first attempt, and it failed only for lack of a permission. The next attempt begins with a
    /// dry run, which shows whether the permission is back.
    may_try_again: bool,
    /// The error with which the server rejected the new object.
    error: Error,
}

impl<D: PartialEq> Restored<D> {
    /// `earlier` is what was remembered about the same object before this attempt.
    pub(crate) fn new(
        desired: D,
        immutable: &Immutable,
        error: Error,
        earlier: Option<Self>,
    ) -> Self {
        Self {
            was_proven_valid: immutable.is_proven_valid,
            may_try_again: matches!(
                error.kind(),
                ErrorKind::Forbidden | ErrorKind::Unauthenticated
            ) && earlier.is_none_or(|it| it.desired != desired),
            desired,
            error,
        }
    }

    /// Returns the earlier error again, unless a new attempt may end differently.
    pub(crate) fn check(self, desired: D, immutable: &Immutable) -> Result<()> {
        let has_new_chance = self.may_try_again
            || desired != self.desired
            || (immutable.is_proven_valid && !self.was_proven_valid);
        if has_new_chance {
            Ok(())
        } else {
            Err(self.error)
        }
    }
}

/// How the new object is to be written.
#[derive(Clone, Copy)]
pub(crate) enum Creation {
    Create,
    Apply,
}

/// What came of a recreate.
pub(crate) enum Recreation {
    Done(Value),
    /// The old object has changed, so it was not deleted.
    Conflict(Error),
    /// The old object has been deleted, and its name is not free yet.
    Terminating,
    /// The old object has been deleted, and the new one could not be created.
    Failed {
        error: Error,
        is_restored: bool,
    },
}

impl WriteStep<'_> {
    /// The immutable field that made the server reject an update, or `None` if the rejection had another reason.
    ///
    /// # Errors
    ///
    /// The server's error, if the server would not create `new` in place of `old` either.
    pub(crate) async fn find_immutable(
        &self,
        rejection: &Error,
        old: &Value,
        new: Value,
    ) -> Result<Option<Immutable>> {
        let is_built_in = kinds::is_built_in(&self.api.endpoint.group);
        match rejection
            .causes()
            .iter()
            .find(|it| says_immutable(&it.message, is_built_in))
        {
            Some(Cause { field, .. }) => self.check_replacement(field, old, new).await.map(Some),
            None => Ok(None),
        }
    }

    /// Checks that the server would create `new` once `old`, whose `field` cannot change, has gone.
    pub(crate) async fn check_replacement(
        &self,
        field: &str,
        old: &Value,
        new: Value,
    ) -> Result<Immutable> {
        let rejection = self.check_create(new.clone()).await.err();
        let is_proven_valid = rejection.is_none();
        if let Some(rejection) = rejection {
            self.find_holder(rejection, new, std::slice::from_ref(old))
                .await?;
        }
        Ok(Immutable {
            field: field.into(),
            is_proven_valid,
        })
    }

    /// The reason why replacing `old` with `new` would lose data, or `None` if it is safe.
    pub(crate) fn harm_of_recreating(&self, old: &Value, new: &Value) -> Option<&'static str> {
        let deletes_claims =
            old["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete";
        (self.api.endpoint.is("apps", "StatefulSet")
            && deletes_claims
            && !selects_pods_of(new, old))
        .then_some(
            "a new selector cannot adopt its pods, and its claims would be deleted with them; set \
             whenDeleted to Retain first",
        )
    }

    /// Deletes `old`, whose metadata is `meta`, and creates `new`.
    ///
    /// # Errors
    ///
    /// The error of the delete.
    pub(crate) async fn recreate(
        &self,
        meta: &ObjectMeta,
        old: Value,
        new: Value,
        creation: Creation,
    ) -> Result<Recreation> {
        let keeps_pods = self.api.endpoint.is("apps", "StatefulSet") && selects_pods_of(&new, &old);
        let propagation = if keeps_pods {
            PropagationPolicy::Orphan
        } else {
            PropagationPolicy::Background
        };
        match (Self {
            propagation,
            ..self.clone()
        })
        .delete(self.target(meta)?)
        .await?
        {
            Outcome::Conflict(error) => return Ok(Recreation::Conflict(error)),
            // The object must not stay missing because the answer to its delete was lost.
            Outcome::Unknown(_)
                if self
                    .read_again(self.target(meta)?)
                    .await?
                    .is_none_or(|it| it["metadata"]["deletionTimestamp"].is_string()) => {}
            outcome => outcome.into_result()?,
        }

        let error = match self.create_when_free(new, creation, keeps_pods).await {
            Ok(created) => return Ok(Recreation::Done(created)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Ok(Recreation::Terminating);
            }
            Err(error) => error,
        };
        // A Job that was put back would run again.
        let is_restored = error.is_fatal()
            && !self.api.endpoint.is("batch", "Job")
            && self
                .create_when_free(old, Creation::Create, keeps_pods)
                .await
                .is_ok();
        Ok(Recreation::Failed { error, is_restored })
    }

    /// Creates `object`, and retries while its name or quota is still taken. The garbage collector needs a moment to
    /// free the name of an object whose dependents are orphaned, and the quota controller needs a moment to free its
    /// quota.
    async fn create_when_free(
        &self,
        object: Value,
        creation: Creation,
        waits_for_name: bool,
    ) -> Result<Value> {
        let end = deadline::after(RELEASE_TIMEOUT);
        let mut backoff = Backoff::new(Duration::from_millis(25), Duration::from_secs(1));
        loop {
            let outcome = match creation {
                Creation::Create => self.create(object.clone()).await,
                Creation::Apply => self.apply(None, object.clone()).await,
            };
            match outcome.and_then(Outcome::into_result) {
                Err(error)
                    if (is_over_quota(&error)
                        || (waits_for_name && error.kind() == ErrorKind::AlreadyExists))
                        && !deadline::left(end).is_zero() =>
                {
                    tokio::time::sleep(backoff.next_pause()).await;
                }
                result => return result,
            }
        }
    }
}

fn says_immutable(message: &str, is_built_in: bool) -> bool {
    let is_unconditional = |rest: &str| {
        let rest = rest.trim_start();
        is_built_in
            || rest.is_empty()
            || rest.starts_with(['.', ';', ':', '!'])
            || UNCONDITIONAL.iter().any(|it| rest.starts_with(it))
    };
    // What stands in quotes is the user's value, and not the server's wording.
    let mut wording = message.split('"').step_by(2);
    message.ends_with(UNCHANGED_RULE)
        || wording.any(|words| {
            IMMUTABLE.iter().any(|it| {
                words
                    .split_once(it)
                    .is_some_and(|(_, rest)| is_unconditional(rest))
            })
        })
}

/// Whether the StatefulSet `new` would adopt the pods of `old`.
fn selects_pods_of(new: &Value, old: &Value) -> bool {
    let (selector, labels) = (
        &new["spec"]["selector"],
        &old["spec"]["template"]["metadata"]["labels"],
    );
    let mut wanted = selector["matchLabels"].as_object().into_iter().flatten();
    selector["matchExpressions"] == old["spec"]["selector"]["matchExpressions"]
        && wanted.all(|(name, value)| labels[name] == *value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_own_wording_says_immutable() {
        for (message, is_built_in, expected) in [
            (r#"Invalid value: "a": field is immutable"#, true, true),
            (
                "Forbidden: updates to parameters are forbidden.",
                true,
                true,
            ),
            (
                r#"Invalid value: "immutable": must be a number"#,
                true,
                false,
            ),
            (
                r#"Invalid value: "integer": replicas may only grow"#,
                false,
                false,
            ),
            ("zone is immutable once set", false, true),
            ("failed rule: self == oldSelf", false, true),
            ("size cannot be changed to a smaller value", false, false),
            ("mode is immutable while the cluster runs", false, false),
        ] {
            assert_eq!(says_immutable(message, is_built_in), expected, "{message}");
        }
    }
}
