//! Confirms, by a live read, that what is desired comes from the owner as it is now.

use super::desired::{Owner, ValidDesired};
use crate::{
    Access, Error, Result,
    cache::{Object, is_cluster_scoped},
    internal::{
        client::{Endpoint, Items, Query, ResourceClient, Shape, refusal},
        json::cursor::Cursor,
        owners,
    },
};

/// The kind of owner that a projector confirms.
pub(super) struct OwnerCheck {
    endpoint: Endpoint,
    cluster_scoped: bool,
}

impl OwnerCheck {
    pub(super) fn of<O: Object<DynamicType = ()>>() -> Self {
        Self {
            endpoint: Endpoint::of::<O>(&()),
            cluster_scoped: is_cluster_scoped::<O>(),
        }
    }

    /// The right that it needs for an object in `namespace`.
    pub(super) fn access(&self, namespace: Option<&str>) -> Access {
        let access = self.endpoint.access(&["list"]);
        access.in_scope(self.owner_namespace(namespace))
    }

    /// The owner of `desired`, if it is one that can be confirmed.
    pub(super) fn owner_of<'d, K>(&self, desired: &'d ValidDesired<K>) -> Result<&'d Owner> {
        let Endpoint { group, kind, .. } = &self.endpoint;
        match &desired.owner {
            Some(owner)
                if owners::is_of_kind(&owner.reference, group, kind)
                    && owner.resource_version.is_some() =>
            {
                Ok(owner)
            }
            _ => Err(Error::invalid(format!(
                "invalid {}: this projector confirms owners, so give owned_by() a {kind} as it \
                 was read from the cluster",
                desired.source
            ))),
        }
    }

    /// Whether the server has the very version of the owner that `desired` was derived from.
    ///
    /// This is a list by name, which is as consistent as a `get`. An operator that watches its
    /// owners has the right to list them, and often not the right to get one.
    pub(super) async fn is_current<K>(
        &self,
        api: &ResourceClient,
        desired: &ValidDesired<K>,
    ) -> Result<bool> {
        let owner = self.owner_of(desired)?;
        let api = ResourceClient {
            endpoint: self.endpoint.clone(),
            ..api.clone()
        };
        let query = Query {
            fields: format!("metadata.name={}", escape(&owner.reference.name)),
            shape: Shape::Metadata,
            ..Query::default()
        };
        let mut found = false;
        let items = Items {
            on_item: &mut |cursor: &mut Cursor<'_>| {
                let (live, _) = cursor.object()?;
                // The generation would miss a change of the owner's labels, annotations or status,
                // and the caller may derive keys from any of them.
                found |= live.uid == owner.reference.uid
                    && owner.resource_version.as_deref() == Some(&*live.resource_version);
                Ok(())
            },
            doubt: &refusal::ignore,
            own_backoff: false,
        };
        let namespace = self.owner_namespace(Some(desired.source.namespace()));
        api.list(namespace, &query, items).await?;
        Ok(found)
    }

    fn owner_namespace<'a>(&self, namespace: Option<&'a str>) -> Option<&'a str> {
        if self.cluster_scoped { None } else { namespace }
    }
}

/// Makes a value fit for a field selector. The names of RBAC objects may have these characters.
fn escape(value: &str) -> String {
    value
        .replace('\\', r"\\")
        .replace(',', r"\,")
        .replace('=', r"\=")
}
