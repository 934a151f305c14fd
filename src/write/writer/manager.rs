//! The field managers of a [`Writer`](super::Writer).
//!
//! | Write | Field manager |
//! |---|---|
//! | `apply`, `update`, `patch` | The writer's name |
//! | `create` | `NAME-create`, so that the first apply can take over exactly these fields |
//! | Any write to a child of `Children` with the same name | `NAME-writer`, so that neither removes the other's fields |

use std::{panic::Location, sync::Arc};

use serde_json::Value;

use crate::{
    Context, Error, Result,
    context::WriterSite,
    internal::{annotations::CHILDREN_LABEL, client::Endpoint},
};

#[derive(Clone)]
pub(super) enum FieldManager {
    None,
    Named(String),
    /// The operator's name, which every writer of the operator has by default.
    Inherited(String, Arc<WriterSite>),
}

impl FieldManager {
    /// The manager of a writer that was made at `location`.
    pub(super) fn of(
        context: &Context,
        endpoint: &Endpoint,
        location: &'static Location<'static>,
    ) -> Self {
        let (Some(name), Some(inventory)) = (context.name(), context.inventory()) else {
            return Self::None;
        };
        Self::Inherited(
            name.to_owned(),
            inventory.add_writer(endpoint.to_string(), location),
        )
    }

    /// Leaves the writer out of [`check_unshared`](Self::check_unshared), since it never applies or creates.
    pub(super) fn without_apply(self) -> Self {
        match self {
            Self::Inherited(name, _) => Self::Named(name),
            other => other,
        }
    }

    pub(super) fn for_object(&self, object: &Value) -> Option<String> {
        let (Self::Named(name) | Self::Inherited(name, _)) = self else {
            return None;
        };
        let is_child = object["metadata"]["labels"][CHILDREN_LABEL] == **name;
        Some(if is_child {
            format!("{name}-writer")
        } else {
            name.clone()
        })
    }

    /// The manager of the fields that a create of `object` sets.
    pub(super) fn for_create(&self, object: &Value) -> Option<String> {
        self.for_object(object).map(|name| format!("{name}-create"))
    }

    /// Rejects an apply that could remove the fields of another writer with the same manager.
    pub(super) fn check_unshared(&self, context: &Context) -> Result<()> {
        let (Self::Inherited(name, site), Some(inventory)) = (self, context.inventory()) else {
            return Ok(());
        };
        match inventory.other_writer(site) {
            None => Ok(()),
            Some(other) => Err(Error::invalid(format!(
                "cannot apply {}: the writers made at {} and at {other} both have the field \
                 manager {name:?}, and would remove each other's fields; name one of them with \
                 field_manager()",
                site.resource, site.location
            ))),
        }
    }
}
