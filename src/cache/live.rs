//! Lists from the API server, past the cache.

use std::sync::Arc;

use super::{Cache, Object};
use crate::{
    ErrorKind, Result,
    internal::{
        client::{Items, ResourceClient, refusal},
        names,
        text::decode_failure,
    },
};

impl<K: Object> Cache<K> {
    /// Lists from the API server, past the cache: the list that can justify a delete.
    ///
    /// It covers the cache's namespaces and selectors, so it needs no further right, and ignores the
    /// cache's state and transforms. Each namespace is as of a moment after the call began.
    ///
    /// # Errors
    ///
    /// Whatever keeps the list from being whole, such as one object that does not decode.
    pub async fn list_live(&self) -> Result<Vec<Arc<K>>> {
        let Some(live) = &self.live else {
            return self.list()?.complete();
        };
        let scope = self.required_access();
        // A cache that was built from bad input has no scope, and its gate says why.
        if scope.is_empty() {
            return self.list()?.complete();
        }
        let mut objects = Vec::new();
        for access in scope {
            objects.extend(self.list_from(live, access.namespace()).await?);
        }
        Ok(objects)
    }

    /// As [`list_live`](Self::list_live), within one namespace.
    ///
    /// # Errors
    ///
    /// Also [`OutOfScope`](ErrorKind::OutOfScope), if the cache does not watch that namespace.
    pub async fn list_live_in(&self, namespace: &str) -> Result<Vec<Arc<K>>> {
        let Some(live) = &self.live else {
            return self.list_in(namespace)?.complete();
        };
        names::namespace(namespace)?;
        self.informer.check_scope(namespace)?;
        self.list_from(live, Some(namespace)).await
    }

    async fn list_from(
        &self,
        live: &ResourceClient,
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
                    let call = live.endpoint.call("list", namespace, None);
                    call.error(ErrorKind::Invalid, &why)
                });
                objects.push(object.map(Arc::new));
                Ok(())
            },
            doubt: &refusal::ignore,
            own_backoff: false,
        };
        live.list(namespace, &self.query, items).await?;
        objects.into_iter().collect()
    }
}
