//! A cache of any resource that never hangs, and says when it cannot answer.
//!
//! ```no_run
//! use std::time::Duration;
//! use k8s_openapi::api::core::v1::Secret;
//! use kube::runtime::reflector::ObjectRef;
//! use kube_steady::{Cache, ReadinessGate};
//!
//! # async fn run(client: kube::Client) -> kube_steady::Result<()> {
//! let secrets = Cache::<Secret>::builder(client).namespaces(["shop"]).start();
//! secrets.ready(Duration::from_secs(30)).await?; // a 403 is an Err in milliseconds
//!
//! match secrets.get(&ObjectRef::new("tls").within("shop"))? { // never waits
//!     Some(secret) => println!("type {:?}", secret.type_),
//!     None => println!("not in a synced cache"),
//! }
//! # Ok(()) }
//! ```
//!
//! A cache lags its server. It may justify doing nothing; it never justifies a delete.

mod builder;
mod change;
mod decoder;
mod held;
mod lifecycle;
mod listing;
mod live;
mod objects;
mod packed;

use std::{any::TypeId, fmt, hash::Hash, sync::Arc};

use futures::{Stream, StreamExt};
use kube_client::{
    Resource,
    core::{ClusterResourceScope, NamespaceResourceScope, NamespaceScope},
};
use kube_runtime::reflector::{ObjectRef, Store};
use serde::de::DeserializeOwned;

pub use self::{builder::CacheBuilder, change::Change, listing::Listing};
use self::{
    held::{Found, Held},
    objects::Objects,
};
pub(crate) use self::{lifecycle::Lifecycle, objects::reference};
pub use crate::internal::informer::Timeouts;
use crate::{
    Access, Context, Error, ReadinessGate, Result,
    gate::{Readiness, delegate_gate},
    internal::{
        client::{Query, ResourceClient},
        informer::{Informer, Key, Table},
        names,
    },
};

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

/// The objects of one kind, kept up to date in the background. It is a [`ReadinessGate`].
///
/// Reads never wait, so a webhook handler needs no timeout around them. They tell four things apart:
///
/// | Answer | Meaning |
/// |---|---|
/// | `Ok(Some(_))` | Found |
/// | `Ok(None)` | A synced cache has no such object that matches its selectors |
/// | `Err`, kind [`OutOfScope`](crate::ErrorKind::OutOfScope) | The namespace is not watched |
/// | Any other `Err` | Cannot know: not synced, forbidden, too stale, or the object does not decode |
///
/// Each namespace of the scope has its own state. A forbidden one fails its own reads and the gate,
/// the others keep answering, and it heals when the right is granted.
///
/// Clones share the watches, which stop when the last is dropped.
#[doc(alias("Informer", "Reflector", "Store", "Lister", "watcher"))]
pub struct Cache<K: Object> {
    informer: Informer<Objects<K>>,
    /// `None` for a test double.
    api: Option<ResourceClient>,
    query: Query,
    dyntype: K::DynamicType,
}

impl<K: Object> Cache<K> {
    /// Begins a cache of a static kind. It watches the namespaces of its [`Context`], which for a
    /// plain `Client` is the whole cluster.
    pub fn builder(context: impl Into<Context>) -> CacheBuilder<K>
    where
        K::DynamicType: Default,
    {
        Self::builder_with(context, K::DynamicType::default())
    }

    /// Begins a cache of a kind that is known only at run time, such as a `DynamicObject`.
    pub fn builder_with(context: impl Into<Context>, dyntype: K::DynamicType) -> CacheBuilder<K> {
        CacheBuilder::new(Some(context.into()), dyntype)
    }

    /// The object, or `None` if a synced cache does not have it.
    ///
    /// # Errors
    ///
    /// See the table on [`Cache`]. [`Invalid`](crate::ErrorKind::Invalid) if the reference has no
    /// name, or lacks a namespace that the kind needs.
    pub fn get(&self, reference: &ObjectRef<K>) -> Result<Option<Arc<K>>> {
        let namespace = namespace_of(reference)?;
        let table = self.read(namespace)?;
        // The scope of a dynamic kind shows only in its objects.
        let cluster_scoped = table.spaces.contains_key("");
        if namespace.is_none() && !cluster_scoped && !table.spaces.is_empty() {
            return Err(no_namespace(reference));
        }
        let namespace = namespace.filter(|_| !cluster_scoped).unwrap_or_default();
        let held = find(&table, namespace, &reference.name)?;
        drop(table);
        held.map(Held::decode).transpose()
    }

    /// Every object in the scope. A [compact](CacheBuilder::compact) cache decodes them all for this.
    ///
    /// # Errors
    ///
    /// The gate's cause, if any namespace cannot be read.
    pub fn list(&self) -> Result<Listing<K>> {
        self.list_where(None)
    }

    /// Every object in one namespace.
    ///
    /// # Errors
    ///
    /// The cause, if that namespace cannot be read.
    pub fn list_in(&self, namespace: &str) -> Result<Listing<K>> {
        self.list_where(Some(namespace))
    }

    /// The objects that [the index](CacheBuilder::index) of this name files under `key`.
    ///
    /// # Errors
    ///
    /// As [`list`](Self::list); [`Invalid`](crate::ErrorKind::Invalid) if there is no such index.
    pub fn by_index(&self, index: &str, key: &str) -> Result<Listing<K>> {
        let found = lookup(&*self.read(None)?, None, index, key)?;
        Ok(found.decode())
    }

    /// As [`by_index`](Self::by_index), within one namespace.
    ///
    /// # Errors
    ///
    /// As [`list_in`](Self::list_in); [`Invalid`](crate::ErrorKind::Invalid) if there is no such index.
    pub fn by_index_in(&self, namespace: &str, index: &str, key: &str) -> Result<Listing<K>> {
        let found = lookup(&*self.read(Some(namespace))?, Some(namespace), index, key)?;
        Ok(found.decode())
    }

    /// Every object that is there now, and then each change, after the cache has applied it.
    ///
    /// A relist gives changes only for what differs, deletes included. For a slow reader the changes
    /// of one object are merged, so at most one waits for each object that exists or that the reader
    /// was told of, and 1,024 for objects that came and went unread. The stream does not keep the
    /// cache alive, and ends when the cache stops.
    pub fn changes(&self) -> impl Stream<Item = Change<K>> + Send + Unpin + use<K> {
        let dyntype = self.dyntype.clone();
        self.informer
            .subscribe(true)
            .map(move |delta| Change::new(delta, dyntype.clone()))
    }

    /// The gate's state now, and then each change of state or of fatal cause. When the cache stops,
    /// the last item says why. A slow reader sees only the latest.
    pub fn states(&self) -> impl Stream<Item = Readiness> + Send + Unpin + use<K> {
        self.informer.states()
    }

    /// The objects as kube's own `Store`, for code that already takes one.
    ///
    /// This is the unchecked way in: its `None` proves nothing, it goes on answering after the gate
    /// has failed, and it omits objects that do not decode. It is empty, and not ready, until the
    /// whole scope has synced once, so wait on [`ready`](ReadinessGate::ready), which reports a 403.
    ///
    /// The store shares the cache's objects. Filling it moves each of them once, and reads of the
    /// cache wait for that: call this before the first sync ends, when they cannot be answered yet.
    /// A [compact](CacheBuilder::compact) cache becomes a plain one, since a store holds decoded objects.
    pub fn store(&self) -> Store<K> {
        self.informer.edit(|table| {
            let complete = table.is_complete();
            table.handler.store(complete.then_some(&mut table.spaces))
        })
    }

    /// Changes the scope. Namespaces that stay are not listed again. The objects of those that
    /// leave are dropped at once, as deletes in [`changes`](Self::changes), and the gate is syncing
    /// until those that join are watched.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for an empty set or a bad name; the scope is then
    /// unchanged. The gate's cause, if the cache has stopped or never started.
    pub fn set_namespaces(
        &self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()>
    where
        K::Scope: NamespaceScope,
    {
        self.informer.set_namespaces(namespaces)
    }

    /// The rights that the cache needs: `list` and `watch` in its scope.
    pub fn required_access(&self) -> Vec<Access> {
        self.informer.required_access()
    }

    pub(crate) fn informer(&self) -> &Informer<Objects<K>> {
        &self.informer
    }

    pub(crate) fn dyntype(&self) -> &K::DynamicType {
        &self.dyntype
    }

    /// The objects, and the errors of those that do not decode, whatever the gate says. Like the
    /// other peeks, it can only nominate.
    pub(crate) fn peek(&self, namespace: Option<&str>) -> (Vec<Arc<K>>, Vec<Error>) {
        let found = all(&self.informer.peek(), namespace);
        found.decode().into_parts()
    }

    /// The objects that decode, without all of them being decoded at once.
    pub(crate) fn peek_each(&self) -> impl Iterator<Item = Arc<K>> + use<K> {
        all(&self.informer.peek(), None).one_by_one()
    }

    pub(crate) fn peek_one(&self, key: &Key) -> Result<Option<Arc<K>>> {
        let held = find(&self.informer.peek(), &key.namespace, &key.name)?;
        held.map(Held::decode).transpose()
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
        let table = self.informer.peek();
        table.get(namespace, &reference.name).is_some()
    }

    /// Whether the kind is known to be namespaced. A dynamic one shows that only in its objects.
    pub(crate) fn is_namespaced(&self) -> bool {
        let table = self.informer.peek();
        has_scope::<K, NamespaceResourceScope>() || table.spaces.keys().any(|it| !it.is_empty())
    }

    pub(crate) fn peek_references(&self) -> Vec<ObjectRef<K>> {
        let table = self.informer.peek();
        let keys = table.keys();
        keys.map(|key| objects::reference(&key, self.dyntype.clone()))
            .collect()
    }

    /// As [`changes`](Self::changes), with the versions between `before` and `after`.
    pub(crate) fn changes_in_steps(&self) -> impl Stream<Item = Change<K>> + Send + Unpin + use<K> {
        let dyntype = self.dyntype.clone();
        let deltas = self.informer.subscribe(true).keeping_steps();
        deltas.map(move |delta| Change::new(delta, dyntype.clone()))
    }

    pub(crate) fn peek_index(&self, index: &str, key: &str) -> Vec<Arc<K>> {
        let found = lookup(&self.informer.peek(), None, index, key);
        found.map_or_else(|_| Vec::new(), |it| it.one_by_one().collect())
    }

    fn read(
        &self,
        namespace: Option<&str>,
    ) -> Result<parking_lot::RwLockReadGuard<'_, Table<Objects<K>>>> {
        namespace.map(names::namespace).transpose()?;
        self.informer.read(namespace)
    }

    fn list_where(&self, namespace: Option<&str>) -> Result<Listing<K>> {
        let found = all(&*self.read(namespace)?, namespace);
        Ok(found.decode())
    }
}

pub(crate) fn namespace_of<K: Object>(reference: &ObjectRef<K>) -> Result<Option<&str>> {
    names::segment(&reference.name)?;
    match reference.namespace.as_deref() {
        None if is_namespaced::<K>() => Err(no_namespace(reference)),
        namespace => Ok(namespace.filter(|_| !is_cluster_scoped::<K>())),
    }
}

fn no_namespace<K: Object>(reference: &ObjectRef<K>) -> Error {
    Error::invalid(format!(
        "invalid reference {reference}: it has no namespace"
    ))
}

fn find<K: Object>(
    table: &Table<Objects<K>>,
    namespace: &str,
    name: &str,
) -> Result<Option<Held<K>>> {
    table
        .get(namespace, name)
        .map(|found| {
            found
                .as_ref()
                .map(|it| it.object.clone())
                .map_err(Error::clone)
        })
        .transpose()
}

fn all<K: Object>(table: &Table<Objects<K>>, namespace: Option<&str>) -> Found<K> {
    let objects = table.values(namespace).flatten().map(|it| &it.object);
    Found::new(objects, table.unreadable(namespace))
}

fn lookup<K: Object>(
    table: &Table<Objects<K>>,
    namespace: Option<&str>,
    index: &str,
    key: &str,
) -> Result<Found<K>> {
    let unreadable = table.unreadable(namespace);
    table.handler.lookup(index, key, namespace, unreadable)
}

pub(crate) fn is_cluster_scoped<K: Object>() -> bool {
    has_scope::<K, ClusterResourceScope>()
}

pub(crate) fn is_namespaced<K: Object>() -> bool {
    has_scope::<K, NamespaceResourceScope>()
}

fn has_scope<K: Object, S: 'static>() -> bool {
    TypeId::of::<K::Scope>() == TypeId::of::<S>()
}

impl<K: Object> ReadinessGate for Cache<K> {
    delegate_gate!(self => self.informer);
}

impl<K: Object> Clone for Cache<K> {
    fn clone(&self) -> Self {
        Self {
            informer: self.informer.clone(),
            api: self.api.clone(),
            query: self.query.clone(),
            dyntype: self.dyntype.clone(),
        }
    }
}

impl<K: Object> fmt::Debug for Cache<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("name", &self.informer.name())
            .field("state", &self.readiness().state())
            .finish()
    }
}
