//! The requests about one copy: live reads, and conditional writes.

use kube_client::core::NamespaceScope;
use serde::Serialize;

use super::copy::CopyRun;
use crate::{
    Result, cache::Object, error::Signal, gate::Permit, internal::client::Shape, propagation::Rule,
};

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> CopyRun<'_, K, R> {
    /// The object that has the copy's name in `namespace`.
    pub(super) async fn read(&self, namespace: &str) -> Result<Option<K>> {
        let client = self.propagator.cache.live()?;
        client
            .get(Some(namespace), &self.key.name, Shape::Whole)
            .await
    }

    /// Creates `copy`, and returns what the server stored; `None` in a dry run.
    pub(super) async fn send_create(&self, copy: &K) -> Result<Option<K>> {
        let Some(permit) = self.permit()? else {
            return Ok(None);
        };
        let client = self.propagator.cache.live()?;
        client.create(copy, permit).await.map(Some)
    }

    /// Replaces the version that `copy` carries, and returns what the server stored; `None` in a
    /// dry run.
    pub(super) async fn send_replace(&self, copy: &K) -> Result<Option<K>> {
        let Some(permit) = self.permit()? else {
            return Ok(None);
        };
        let client = self.propagator.cache.live()?;
        client.replace(copy, permit).await.map(Some)
    }

    /// Deletes `copy` if it is unchanged.
    pub(super) async fn send_delete(&self, copy: &K) -> Result<()> {
        let Some(permit) = self.permit()? else {
            return Ok(());
        };
        let client = self.propagator.cache.live()?;
        client.delete(copy.meta(), permit).await
    }

    /// `Ok` if the server would create `copy` once its name is free.
    pub(super) async fn check_creatable(&self, copy: &K) -> Result<()> {
        let Some(permit) = self.permit()? else {
            return Ok(());
        };
        let client = self.propagator.cache.live()?;
        match client.try_create(copy, permit).await {
            // The server validates an object before it finds the name taken.
            Err(error) if error.signal() != Some(Signal::Exists) => Err(error),
            _ => Ok(()),
        }
    }

    /// `None` in a dry run. That checks the gate too, so that it fails where a real pass would.
    fn permit(&self) -> Result<Option<Permit>> {
        let controls = &self.propagator.controls;
        let permit = controls.permit(&self.key.namespace)?;
        Ok(if controls.dry_run { None } else { Some(permit) })
    }
}
