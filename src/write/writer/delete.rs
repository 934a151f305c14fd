//! The deletes of a [`Writer`].

use std::sync::Arc;

use serde::Serialize;
use tracing::Instrument;

use super::Writer;
use crate::{
    Error, ErrorKind, Result,
    cache::Object,
    scope,
    write::{Observed, Outcome},
};

impl<K: Object + Serialize> Writer<K> {
    /// Deletes the object, and gives it back as it was observed. [`Done`](Outcome::Done) means that the object is gone
    /// or terminating, even if someone else deleted it first.
    pub async fn delete(&self, observed: Observed<K>) -> Result<Outcome<K>> {
        let outcome = self.send_delete(&observed).await?;
        Ok(deleted(outcome, observed))
    }

    /// Deletes the object if `check` says so, and the object has not changed meanwhile.
    ///
    /// The check starts after the observation. Outside a [scope](crate::scope) it must read live whatever
    /// it depends on, as [`Cache::get_live`](crate::Cache::get_live) does.
    ///
    /// # Errors
    ///
    /// An error of the check keeps the object, and is returned.
    pub async fn delete_if(
        &self,
        observed: Observed<K>,
        check: impl AsyncFnOnce(&K) -> Result<bool>,
    ) -> Result<Outcome<K>> {
        if !check(&observed.object).await? {
            return Ok(Outcome::Kept(observed.object));
        }
        self.delete(observed).await
    }

    /// As [`delete_if`](Self::delete_if), and then runs the check once more, in case the reason to keep
    /// the object came back just before the delete. If the check now says no, or fails, the object is
    /// created again as it was observed, with a new UID. That needs the verb `create`.
    ///
    /// This suits objects that are only data, and that go at once. Whatever the delete has set off,
    /// such as the collection of dependents, is not undone.
    ///
    /// # Errors
    ///
    /// One error can come after the delete has been made, and its message says so: the object is needed again, and
    /// could not be put back.
    ///
    /// # Cancel safety
    ///
    /// The delete and the second check run on a task of their own, which finishes even if this call is
    /// cancelled. That is why `check` must own what it uses.
    pub async fn delete_with_last_look<F>(
        &self,
        observed: Observed<K>,
        check: impl Fn(Arc<K>) -> F + Send + 'static,
    ) -> Result<Outcome<K>>
    where
        F: Future<Output = Result<bool>> + Send,
    {
        let object = Arc::new(observed.object.clone());
        if !check(object.clone()).await? {
            return Ok(Outcome::Kept(observed.object));
        }
        let writer = self.clone();
        let work = async move {
            let outcome = writer.send_delete(&observed).await?;
            // What someone else has deleted, or had begun to delete, is not ours to bring back.
            let is_our_delete = !matches!(outcome, Outcome::Conflict(_))
                && observed.meta().deletion_timestamp.is_none()
                && !writer.settings.controls.is_dry_run();
            if is_our_delete && !matches!(check(object).await, Ok(true)) {
                return writer.restore(observed, outcome).await;
            }
            Ok(deleted(outcome, observed))
        };
        let task = tokio::spawn(scope::carry(work).in_current_span());
        task.await.map_err(|error| {
            Error::new(
                ErrorKind::Stopped,
                "the check after a delete did not finish",
            )
            .with_source(error)
        })?
    }

    async fn send_delete(&self, observed: &Observed<K>) -> Result<Outcome<()>> {
        if let Some(conflict) = self.confirm_inputs(observed).await? {
            return Ok(conflict);
        }
        self.step(&None).delete(self.target(observed)?).await
    }

    async fn restore(&self, observed: Observed<K>, delete: Outcome<()>) -> Result<Outcome<K>> {
        let created = self.create_json(observed.json).await;
        match (created.and_then(Outcome::into_result), delete) {
            (Ok(restored), _) => Ok(Outcome::Restored(restored.object)),
            // The name is in use, so the delete may not have been made.
            (Err(taken), Outcome::Unknown(error)) if taken.kind() == ErrorKind::AlreadyExists => {
                Ok(Outcome::Unknown(error))
            }
            (Err(error), _) => {
                let lost = "an object was deleted, may be needed again, and was not put back";
                let lost = error.recast(error.kind(), lost);
                // The caller may have been cancelled, and would then never hear of this.
                tracing::error!("{lost}");
                Err(match error.user() {
                    Some(user) => lost.denied(user, error.missing_access().to_vec()),
                    None => lost,
                })
            }
        }
    }
}

fn deleted<K>(outcome: Outcome<()>, observed: Observed<K>) -> Outcome<K> {
    match outcome {
        Outcome::Conflict(error) if error.kind() == ErrorKind::NotFound => {
            Outcome::Done(observed.object)
        }
        outcome => outcome.read(|()| Ok(observed.object)),
    }
}
