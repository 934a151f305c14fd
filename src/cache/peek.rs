//! Reads a cache whatever its readiness. A peek is not recorded in the reconcile's scope, so it may be used to find
//! candidates for removal, but never to justify a removal.

use std::sync::Arc;

use kube_runtime::reflector::ObjectRef;

use super::{
    Cache,
    object::{Object, is_namespaced, reference},
    reads::{decode_one, find_one, found},
};
use crate::{Error, Result, internal::key::Key, scope::Question};

impl<K: Object> Cache<K> {
    /// The objects that decode, and an error for each object that does not.
    pub(crate) fn peek(&self, namespace: Option<&str>) -> (Vec<Arc<K>>, Vec<Error>) {
        let found = found(
            &self.informer.peek(),
            &Question::List(namespace.map(Arc::from)),
        );
        found.decode().into_parts()
    }

    /// The objects that decode, without all of them being decoded at once.
    pub(crate) fn peek_each(&self) -> impl Iterator<Item = Arc<K>> + use<K> {
        found(&self.informer.peek(), &Question::List(None)).one_by_one()
    }

    pub(crate) fn peek_one(&self, key: &Key) -> Result<Option<Arc<K>>> {
        let held = find_one(&self.informer.peek(), key)?;
        decode_one(held)
    }

    pub(crate) fn peek_index(&self, index: &str, key: &str) -> Vec<Arc<K>> {
        let Ok(index_key) = self.index_key(index, key) else {
            return Vec::new();
        };
        let found = found(&self.informer.peek(), &Question::Index(None, index_key));
        found.one_by_one().collect()
    }

    /// The reference under which the cache has this object, readable or not. The namespace is
    /// dropped for a cluster-scoped kind, so that one object has one reference.
    pub(crate) fn peek_reference(&self, mut reference: ObjectRef<K>) -> Option<ObjectRef<K>> {
        if self.informer.peek().spaces.contains_key("") {
            reference.namespace = None;
        }
        self.peek_has(&reference).then_some(reference)
    }

    pub(crate) fn peek_has(&self, reference: &ObjectRef<K>) -> bool {
        let namespace = reference.namespace.as_deref().unwrap_or_default();
        self.informer
            .peek()
            .get(namespace, &reference.name)
            .is_some()
    }

    pub(crate) fn peek_references(&self) -> Vec<ObjectRef<K>> {
        let table = self.informer.peek();
        table
            .keys()
            .map(|key| reference(&key, self.dyntype.clone()))
            .collect()
    }

    /// Whether the kind is known to be namespaced. For a dynamic kind, only its cached objects can show that.
    pub(crate) fn is_namespaced(&self) -> bool {
        is_namespaced::<K>() || self.informer.peek().spaces.keys().any(|it| !it.is_empty())
    }
}
