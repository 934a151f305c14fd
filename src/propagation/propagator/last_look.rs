//! The look after a delete, which makes the copy again if its source or the rule came back between
//! the reads and the delete.

use std::collections::BTreeMap;

use kube_client::core::NamespaceScope;
use parking_lot::Mutex;
use serde::Serialize;

use super::{Propagator, copy::CopyRun};
use crate::{
    ErrorKind, Reason, Report, Result,
    cache::Object,
    internal::{informer::Key, pass::Extent},
    propagation::{Rule, Verdict},
};

/// The copies whose pass ended before it had made the last look, each with its origin.
#[derive(Default)]
pub(super) struct UncheckedDeletes(Mutex<BTreeMap<Key, String>>);

impl UncheckedDeletes {
    /// Hands a pass the looks that are owed within its scope. It gets no others, since a namespace
    /// that keeps failing would then slow every pass.
    pub(super) fn take(&self, scope: Extent<'_>) -> Vec<DeleteGuard<'_>> {
        let covers = |copy: &Key, origin: &mut String| match scope {
            Extent::All => true,
            Extent::Namespace(namespace) => *copy.namespace == *namespace,
            Extent::Object(namespace, name) => {
                *copy.name == *name && (*copy.namespace == *namespace || origin == namespace)
            }
        };
        let owed: Vec<_> = self.0.lock().extract_if(.., covers).collect();
        owed.into_iter()
            .map(|(copy, origin)| self.guard(copy, origin))
            .collect()
    }

    fn guard(&self, copy: Key, origin: String) -> DeleteGuard<'_> {
        DeleteGuard {
            unchecked: self,
            copy,
            origin,
            is_owed: true,
        }
    }
}

/// A delete that is owed a look. If it is dropped before that is done, it leaves the look to the
/// next pass.
pub(super) struct DeleteGuard<'a> {
    unchecked: &'a UncheckedDeletes,
    copy: Key,
    origin: String,
    is_owed: bool,
}

impl DeleteGuard<'_> {
    /// Ends the debt, unless the look failed for a reason that may pass. After any other failure
    /// the source still has the content, and a sweep makes the copy once it can.
    pub(super) fn finish(mut self, look: &Result<()>) {
        self.is_owed = look
            .as_ref()
            .is_err_and(|error| !error.is_fatal() && !error.is_race());
    }
}

impl Drop for DeleteGuard<'_> {
    fn drop(&mut self) {
        if self.is_owed {
            let mut unchecked = self.unchecked.0.lock();
            unchecked.insert(self.copy.clone(), self.origin.clone());
        }
    }
}

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    /// Makes the look that an earlier pass left.
    pub(super) async fn make_owed_look(&self, delete: DeleteGuard<'_>) -> Report {
        let key = delete.copy.clone();
        let mut run = CopyRun::new(self, &key);
        let result = run.last_look(delete).await;
        run.finish(result)
    }
}

impl<'a, K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> CopyRun<'a, K, R> {
    /// From now on the copy is owed a look at its source in `origin`.
    pub(super) fn owe_look(&self, origin: &str) -> DeleteGuard<'a> {
        self.propagator
            .unchecked_deletes
            .guard(self.key.clone(), origin.to_owned())
    }

    /// Deletes `copy`, which from then on is owed a look at its source in `origin`.
    pub(super) async fn delete_guarded(
        &mut self,
        copy: &K,
        origin: &str,
    ) -> Result<DeleteGuard<'a>> {
        let mut delete = self.owe_look(origin);
        let Err(error) = self.send_delete(copy).await else {
            return Ok(delete);
        };
        if error.is_race() {
            // The name is still in use, and the caller starts over from a read of it.
            delete.is_owed = false;
        } else if let Err(look_error) = self.last_look(delete).await {
            // No other error proves that the delete failed. It is the one to report, though.
            tracing::debug!(error = look_error.message(), "the last look failed too");
        }
        Err(error)
    }

    pub(super) async fn last_look(&mut self, delete: DeleteGuard<'_>) -> Result<()> {
        let look = self.restore_if_it_belongs(&delete.origin).await;
        delete.finish(&look);
        look
    }

    async fn restore_if_it_belongs(&mut self, origin: &str) -> Result<()> {
        let Some(source) = self.read_source(origin).await? else {
            return Ok(());
        };
        let verdict = self.verdict_on(&source).await?;
        if verdict != Verdict::Belongs {
            return Ok(());
        }
        let desired = self.propagator.desired_copy(&source)?;
        match self.create(&desired, Reason::Restored).await {
            // Either the delete did not go through, or someone else was quicker.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }
}
