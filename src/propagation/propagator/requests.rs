//! The requests about one copy: live reads, and conditional writes.

use kube_client::core::NamespaceScope;
use serde::Serialize;

use super::copy::CopyRun;
use crate::{
    ErrorKind, Result,
    cache::Object,
    internal::{client::Shape, inputs::Inputs},
    propagation::Rule,
    write::step::WriteStep,
};

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> CopyRun<'_, K, R> {
    /// The object that has the copy's name in `namespace`.
    pub(super) async fn read(&self, namespace: &str) -> Result<Option<K>> {
        self.propagator
            .cache
            .api()?
            .get(Some(namespace), &self.key.name, Shape::Whole)
            .await
    }

    pub(super) fn step(&self) -> Result<WriteStep<'_>> {
        Ok(WriteStep::new(
            self.propagator.cache.api()?,
            &self.propagator.controls,
        ))
    }

    /// Confirms that what the reconcile and the rule have read from caches is still current. This
    /// comes before `copy` is deleted or loses a key.
    pub(super) async fn confirm_inputs(&self, copy: &K) -> Result<()> {
        Inputs::read(Vec::new()).await?.allow(copy.meta())
    }

    /// Deletes `copy` if it is unchanged. It is not an error if the copy is already gone.
    pub(super) async fn send_delete(&self, copy: &K) -> Result<()> {
        let step = self.step()?;
        match step.delete(step.target(copy.meta())?).await?.into_result() {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
