//! Live reads, which ask the API server and bypass the cache.

use std::sync::Arc;

use kube_runtime::reflector::ObjectRef;

use super::{Cache, object::Object, reads::namespace_of};
use crate::{
    Error, ErrorKind, Result,
    internal::{
        client::{Items, ResourceClient, Shape, access_retry},
        names,
        text::decode_failure,
    },
};

impl<K: Object> Cache<K> {
    /// Reads the object from the API server, bypassing the cache. Use this read to justify a delete.
    ///
    /// The read is consistent and has a deadline. The result is `None` only when the API server itself says that
    /// this object does not exist, whereas `Api::get_opt` also returns `None` for a proxy's 404 or a missing CRD.
    /// The read ignores the cache's state, namespaces, selectors and transforms.
    ///
    /// # Errors
    ///
    /// Any failure that leaves it unknown whether the object exists.
    pub async fn get_live(&self, reference: &ObjectRef<K>) -> Result<Option<Arc<K>>> {
        let Some(api) = &self.api else {
            return self.get(reference);
        };
        let found = api
            .get(namespace_of(reference)?, &reference.name, Shape::of::<K>())
            .await?;
        Ok(found.map(Arc::new))
    }

    /// Lists from the API server, bypassing the cache. Use this list to justify a delete.
    ///
    /// The list covers the cache's namespaces and selectors, so it needs no further permission. It ignores the
    /// cache's state and transforms. Each namespace is listed as of a moment after the call began.
    ///
    /// # Errors
    ///
    /// Any failure that would leave the list incomplete, such as one object that does not decode.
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
            on_retry: &access_retry::ignore,
            own_backoff: false,
        };
        api.list(namespace, &self.query, items).await?;
        objects.into_iter().collect()
    }
}
