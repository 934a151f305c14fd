//! Confirms, by a live read, that what is desired comes from the owner as it is now.

use super::desired::Owner;
use crate::{
    Result,
    internal::client::{Query, ResourceClient, Shape},
    internal::json::cursor::Meta,
};

/// Whether the server has the very version of the owner that the caller saw.
///
/// This is a list by name, which is as consistent as a `get`. An operator that watches its
/// owners has the permission to list them, and often not the permission to get one.
pub(super) async fn is_current(api: &ResourceClient, owner: &Owner) -> Result<bool> {
    let query = Query {
        shape: Shape::Metadata,
        ..Query::default()
    }
    .with_name(&owner.reference.name);
    let found = api
        .sibling(owner.endpoint.clone())
        .list_json(owner.namespace.as_deref(), &query)
        .await?;
    let mut found = found.iter().filter_map(|json| Meta::parse(json).ok());
    Ok(found.any(|live| {
        live.uid == owner.reference.uid && live.resource_version == owner.resource_version
    }))
}
