//! Makes each piece from an operator in one call.

use kube_client::core::NamespaceScope;
use serde::Serialize;

use super::Operator;
use crate::{
    Cache,
    cache::{CacheBuilder, Object},
    children::{Children, ChildrenBuilder},
    pods::Pods,
    projection::{Projectable, Projector, Workloads},
    propagation::{Propagator, Rule},
    tokens::{TokenReaper, TokenStore},
    write::{Events, Finalizer, StatusWriter, Writer},
};

impl Operator {
    /// Returns a builder for a cache.
    pub fn cache<K: Object<DynamicType: Default>>(&self) -> CacheBuilder<K> {
        Cache::builder(self)
    }

    /// Returns a builder for the children of parents of the kind `P`. Two `Children` that share a kind of parent and a
    /// kind of child would prune each other's objects, so that is [`Invalid`](crate::ErrorKind::Invalid).
    pub fn children<P: Object<DynamicType: Default>>(&self) -> ChildrenBuilder<P> {
        Children::builder(self, &self.name)
    }

    /// A reaper of the tokens in `store`, with an inventory of the pods in the operator's namespaces.
    pub fn reaper<S: TokenStore>(&self, store: S) -> TokenReaper<S, Pods> {
        TokenReaper::new(store, Pods::builder(self).start())
    }

    /// A projector of ConfigMaps or Secrets, with an index of the workloads that use their keys.
    pub fn projector<K: Projectable>(&self) -> Projector<K, Workloads> {
        Projector::new(self, &self.name, Workloads::builder(self).start())
    }

    /// A propagator that follows `rule`, with a cache of its sources and copies.
    pub fn propagator<K, R>(&self, rule: R) -> Propagator<K, R>
    where
        K: Object<DynamicType: Default, Scope: NamespaceScope> + Serialize,
        R: Rule<K>,
    {
        Propagator::new(self.cache(), &self.name, rule)
    }

    /// A writer that will use these [`verbs`](Writer::verbs).
    #[track_caller]
    pub fn writer<K: Object<DynamicType: Default> + Serialize>(
        &self,
        verbs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Writer<K> {
        Writer::new(self).verbs(verbs)
    }

    /// A status writer that publishes Events. A missing permission for Events only warns.
    pub fn status<K: Object<DynamicType: Default> + Serialize>(&self) -> StatusWriter<K> {
        StatusWriter::new(self)
    }

    /// A finalizer. `name` has a domain, as in `example.com/cleanup`.
    pub fn finalizer<K: Object<DynamicType: Default>>(
        &self,
        name: impl Into<String>,
    ) -> Finalizer<K> {
        Finalizer::new(self, name)
    }

    /// A publisher of your own Events. A missing permission for Events only warns.
    pub fn events<K: Object<DynamicType: Default>>(&self) -> Events<K> {
        Events::new(self, self.name.as_str())
    }
}
