//! The requests of a pass: the reads of its object and of the owner, and its one kind of write.

use kube_client::ResourceExt;

use super::run::Run;
use crate::{
    Result,
    internal::{client::Shape, marks},
    projection::{
        KeyUsage, Projectable,
        marks::{MARKS_ANNOTATION, OWNER_LABEL},
        plan::State,
    },
    write::step::Step,
};

impl<K: Projectable, U: KeyUsage> Run<'_, K, U> {
    /// Observes the object. The next write is conditional on this version.
    pub(super) async fn read(&mut self) -> Result<()> {
        let source = &self.desired.source;
        let api = &self.projector.api;
        let found = api
            .get(Some(source.namespace()), source.name(), Shape::Whole)
            .await?;
        self.stored = found;
        Ok(())
    }

    /// Whether the owner is as the caller saw it, or need not be confirmed.
    pub(super) async fn owner_is_current(&self) -> Result<bool> {
        match &self.desired.owner {
            Some(owner) => {
                crate::projection::owner_check::is_current(&self.projector.api, owner).await
            }
            None => Ok(true),
        }
    }

    /// Stores `object` with the keys and marks of `state`, unless it is stored so already.
    pub(super) async fn write(&mut self, mut object: K, state: &State) -> Result<()> {
        let operator = self.projector.ownership.operator.clone();
        object.set_content(state.content.clone());
        object.labels_mut().insert(OWNER_LABEL.into(), operator);
        object
            .annotations_mut()
            .insert(MARKS_ANNOTATION.into(), marks::print(&state.marks));
        if self.stored.as_ref() != Some(&object) {
            let step = Step::new(&self.projector.api, &self.projector.controls);
            let written = match self.stored {
                Some(_) => step.replace_object(&object).await,
                None => step.create_object(&object).await,
            };
            self.stored = Some(written?);
        }
        Ok(())
    }
}
