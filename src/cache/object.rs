//! The kinds that can be cached.

use std::{any::TypeId, fmt, hash::Hash};

use kube_client::{
    Resource,
    core::{ClusterResourceScope, NamespaceResourceScope},
};
use kube_runtime::reflector::ObjectRef;
use serde::de::DeserializeOwned;

use crate::internal::key::Key;

/// A kind that can be cached. Every kube resource is one: built-in, custom, `DynamicObject` and
/// `PartialObjectMeta`. This trait only saves writing the bounds out.
pub trait Object:
    Resource<DynamicType: Clone + fmt::Debug + Eq + Hash + Unpin>
    + Clone
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType: Clone + fmt::Debug + Eq + Hash + Unpin>
        + Clone
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

pub(crate) fn is_cluster_scoped<K: Object>() -> bool {
    TypeId::of::<K::Scope>() == TypeId::of::<ClusterResourceScope>()
}

/// A `DynamicObject` is neither namespaced nor [cluster-scoped](is_cluster_scoped).
pub(crate) fn is_namespaced<K: Object>() -> bool {
    TypeId::of::<K::Scope>() == TypeId::of::<NamespaceResourceScope>()
}

pub(crate) fn reference<K: Object>(key: &Key, dyntype: K::DynamicType) -> ObjectRef<K> {
    let mut reference = ObjectRef::new_with(&key.name, dyntype);
    reference.namespace = key.namespace().map(str::to_owned);
    reference
}
