//! The requests of a pass: the reads of its object and of the owner, and its one kind of write.

use kube_client::ResourceExt;

use super::ProjectorPass;
use crate::{
    Result,
    internal::{
        annotations,
        barrier::Stamp,
        client::Shape,
        inputs::{Inputs, Live, Named},
        key::Key,
    },
    projection::{
        KeyUsage, Projectable,
        annotation::{OWNER_LABEL, PROJECTION_ANNOTATION},
        plan::ProjectedState,
    },
    write::step::WriteStep,
};

impl<K: Projectable, U: KeyUsage> ProjectorPass<'_, K, U> {
    /// Reads the object. The next write is conditional on the version that was read.
    pub(super) async fn read(&mut self) -> Result<()> {
        let source = &self.desired.source;
        let api = &self.projector.api;
        let found = api
            .get(Some(source.namespace()), source.name(), Shape::Whole)
            .await?;
        self.stored = found;
        Ok(())
    }

    /// Confirms that the owner, and everything else that the reconcile has read, is unchanged. This
    /// comes before `stored` loses a key.
    pub(super) async fn confirm_inputs(&self, stored: &K) -> Result<()> {
        let owner = self.desired.owner.iter().map(|owner| Named {
            api: self.projector.api.sibling(owner.endpoint.clone()),
            key: Key::new(
                owner.namespace.as_deref().unwrap_or_default(),
                &owner.reference.name,
            ),
            seen: Some(Stamp::of(&owner.resource_version)),
            // An operator that watches its owners has `list` on them, but often lacks `get`.
            live: Live::List,
        });
        Inputs::read(owner.collect()).await?.allow(stored.meta())
    }

    /// Stores `object` with the keys and the annotation of `state`, unless that would change
    /// nothing.
    pub(super) async fn write(&mut self, mut object: K, state: &ProjectedState) -> Result<()> {
        let operator = self.projector.ownership.operator.clone();
        object.set_content(state.content.clone());
        object.labels_mut().insert(OWNER_LABEL.into(), operator);
        object.annotations_mut().insert(
            PROJECTION_ANNOTATION.into(),
            annotations::print(&state.annotation),
        );
        if self.stored.as_ref() != Some(&object) {
            let step = WriteStep::new(&self.projector.api, &self.projector.controls);
            let written = match self.stored {
                Some(_) => step.replace_object(&object).await,
                None => step.create_object(&object).await,
            };
            self.stored = Some(written?);
        }
        Ok(())
    }
}
