//! Reads from the API server, past the cache.

use std::sync::Arc;

use kube_runtime::reflector::ObjectRef;

use super::{Cache, Object, reads::namespace_of};
use crate::{
    Error, ErrorKind, Result,
    internal::{
        client::{Items, ResourceClient, Shape, refusal},
        names,
        text::decode_failure,
    },
};

impl<K: Object> Cache<K> {
    /// Reads the object from the API server, past the cache: the read that can justify a delete.
    ///
    /// It is consistent, has a deadline, and is `None` only when the API server itself says that this
    /// object does not exist; `Api::get_opt` also says so for a proxy's 404 or a missing CRD. It ignores
    /// the cache's state, scope, selectors and transforms.
    ///
    /// # Errors
    ///
    /// Whatever keeps it from knowing.
    pub async fn get_live(&self, reference: &ObjectRef<K>) -> Result<Option<Arc<K>>> {
        let Some(api) = &self.api else {
            return self.get(reference);
        };
        let found = api
            .get(namespace_of(reference)?, &reference.name, Shape::of::<K>())
            .await?;
        Ok(found.map(Arc::new))
    }

    /// Lists from the API server, past the cache: the list that can justify a delete.
    ///
    /// It covers the cache's namespaces and selectors, so it needs no further right, and ignores the
    /// cache's state and transforms. Each namespace is as of a moment after the call began.
    ///
    /// # Errors
    ///
    /// Whatever keeps the list from being whole, such as one object that does not decode.
    pub async fn list_live(&self) -> Result<Vec<Arc<K>>> {
        let Some(api) = &self.api else {
            return self.list();
        };
        let scope = self.required_access();
        // A cache that was built from bad input has no scope, and its gate says why.
        if scope.is_empty() {
            return self.list();
        }
        let mut objects = Vec::new();
        for access in scope {
            objects.extend(self.list_from(api, access.namespace()).await?);
        }
        Ok(objects)
    }

    /// As [`list_live`](Self::list_live), within one namespace.
    ///
    /// # Errors
    ///
    /// Also [`OutOfScope`](ErrorKind::OutOfScope), if the cache does not watch that namespace.
    pub async fn list_live_in(&self, namespace: &str) -> Result<Vec<Arc<K>>> {
        let Some(api) = &self.api else {
            return self.list_in(namespace);
        };
        names::namespace(namespace)?;
        self.informer.check_scope(namespace)?;
        self.list_from(api, Some(namespace)).await
    }

    pub(crate) fn api(&self) -> Result<&ResourceClient> {
        self.api
            .as_ref()
            .ok_or_else(|| Error::invalid("invalid cache: it has no server"))
    }

    async fn list_from(
        &self,
        api: &ResourceClient,
        namespace: Option<&str>,
    ) -> Result<Vec<Arc<K>>> {
        let mut objects = Vec::new();
        let items = Items {
            on_item: &mut |cursor| {
                let (meta, json) = cursor.object()?;
                let object = serde_json::from_slice(json).map_err(|error| {
                    let why = format!(
                        "{:?} does not decode: {}",
                        meta.name,
                        decode_failure(&error)
                    );
                    let call = api.endpoint.call("list", namespace, None);
                    call.error(ErrorKind::Invalid, &why)
                });
                objects.push(object.map(Arc::new));
                Ok(())
            },
            doubt: &refusal::ignore,
            own_backoff: false,
        };
        api.list(namespace, &self.query, items).await?;
        objects.into_iter().collect()
    }
}
