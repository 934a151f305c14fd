//! The check after a delete. The source may have come back, or the rule's answer may have changed,
//! between the reads and the delete. The check then creates the copy again.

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

/// The deleted copies whose pass ended before the check after the delete, each with its origin.
#[derive(Default)]
pub(super) struct UncheckedDeletes(Mutex<BTreeMap<Key, String>>);

impl UncheckedDeletes {
    /// Hands a pass the unchecked deletes within its scope. The pass gets no others, since a
    /// namespace that keeps failing would then slow every pass.
    pub(super) fn take(&self, scope: Extent<'_>) -> Vec<DeleteGuard<'_>> {
        let covers = |copy: &Key, origin: &mut String| match scope {
            Extent::All => true,
            Extent::Namespace(namespace) => *copy.namespace == *namespace,
            Extent::Object(namespace, name) => {
                *copy.name == *name && (*copy.namespace == *namespace || origin == namespace)
            }
        };
        let unchecked: Vec<_> = self.0.lock().extract_if(.., covers).collect();
        unchecked
            .into_iter()
            .map(|(copy, origin)| self.guard(copy, origin))
            .collect()
    }

    fn guard(&self, copy: Key, origin: String) -> DeleteGuard<'_> {
        DeleteGuard {
            unchecked: self,
            copy,
            origin,
            needs_check: true,
        }
    }
}

/// A delete that still has to be checked. If the guard is dropped before the check is done, the
/// check is left to the next pass.
pub(super) struct DeleteGuard<'a> {
    unchecked: &'a UncheckedDeletes,
    copy: Key,
    origin: String,
    needs_check: bool,
}

impl DeleteGuard<'_> {
    /// Records that the check is done, unless it failed with a transient error. After any other
    /// failure the check is not repeated: the source still has the content, and a sweep creates the
    /// copy once it can.
    pub(super) fn finish(mut self, check: &Result<()>) {
        self.needs_check = check
            .as_ref()
            .is_err_and(|error| !error.is_fatal() && !error.is_race());
    }
}

impl Drop for DeleteGuard<'_> {
    fn drop(&mut self) {
        if self.needs_check {
            let mut unchecked = self.unchecked.0.lock();
            unchecked.insert(self.copy.clone(), self.origin.clone());
        }
    }
}

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    /// Checks a delete that an earlier pass left unchecked.
    pub(super) async fn check_earlier_delete(&self, delete: DeleteGuard<'_>) -> Report {
        let key = delete.copy.clone();
        let mut run = CopyRun::new(self, &key);
        let result = run.check_after_delete(delete).await;
        run.finish(result)
    }
}

impl<'a, K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> CopyRun<'a, K, R> {
    /// Records that the copy is about to be deleted, and that its source in `origin` must be
    /// checked afterwards.
    pub(super) fn guard_delete(&self, origin: &str) -> DeleteGuard<'a> {
        self.propagator
            .unchecked_deletes
            .guard(self.key.clone(), origin.to_owned())
    }

    /// Deletes `copy`. Returns the guard for the check of its source in `origin`.
    pub(super) async fn delete_guarded(
        &mut self,
        copy: &K,
        origin: &str,
    ) -> Result<DeleteGuard<'a>> {
        let mut delete = self.guard_delete(origin);
        let Err(error) = self.send_delete(copy).await else {
            return Ok(delete);
        };
        if error.is_race() {
            // After a conflict the name is still in use, and the caller starts again by reading it.
            delete.needs_check = false;
        } else if let Err(check_error) = self.check_after_delete(delete).await {
            // After any other error the delete may still have been applied, so the check was made.
            // The delete's error is the one to report.
            tracing::debug!(
                error = check_error.message(),
                "the check after the delete failed too"
            );
        }
        Err(error)
    }

    pub(super) async fn check_after_delete(&mut self, delete: DeleteGuard<'_>) -> Result<()> {
        let check = self.restore_if_it_belongs(&delete.origin).await;
        delete.finish(&check);
        check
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
            // Either the delete was not applied, or someone else has already created the object.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }
}
