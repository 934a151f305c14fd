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
//! A cache lags its server. So what a reconcile reads from it is [recorded](crate::scope), and is
//! read again on the API server before anything is removed.
//!
//! Objects are held as compressed JSON. A read decodes an object, and the decoded copy stays for as
//! long as the object is read again and again. Secrets are always held decoded.

mod builder;
mod change;
mod decoder;
mod held;
mod intake;
mod lifecycle;
mod listing;
mod live;
mod object;
mod objects;
mod packed;
mod peek;
mod reads;

use std::{fmt, sync::Arc};

use futures::{Stream, StreamExt};
use kube_client::core::NamespaceScope;
use kube_runtime::reflector::Store;

use self::objects::Objects;
pub use self::{builder::CacheBuilder, change::Change, listing::Readable, object::Object};
pub(crate) use self::{
    lifecycle::Lifecycle,
    object::{is_cluster_scoped, is_namespaced, reference},
    reads::namespace_of,
};
pub use crate::internal::informer::Timeouts;
use crate::{
    Access, Context, ReadinessGate, Result,
    gate::{Readiness, delegate_gate},
    internal::{
        client::{Query, ResourceClient},
        informer::Informer,
    },
};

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
    index_names: Arc<[String]>,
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
    /// This is the unchecked way in: its reads are not recorded, its `None` proves nothing, it goes on answering after the gate
    /// has failed, and it omits objects that do not decode. It is empty, and not ready, until the
    /// whole scope has synced once, so wait on [`ready`](ReadinessGate::ready), which reports a 403.
    ///
    /// The store shares the cache's objects. Filling it moves each of them once, and reads of the
    /// cache wait for that: call this before the first sync ends, when they cannot be answered yet.
    /// From then on the cache holds every object decoded, which takes about ten times the memory.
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

    /// The permissions that the cache needs: `list` and `watch` in its scope, and `get` to confirm a read.
    pub fn required_access(&self) -> Vec<Access> {
        self.informer.required_access()
    }

    pub(crate) fn informer(&self) -> &Informer<Objects<K>> {
        &self.informer
    }

    pub(crate) fn query(&self) -> &Query {
        &self.query
    }

    pub(crate) fn dyntype(&self) -> &K::DynamicType {
        &self.dyntype
    }

    /// As [`changes`](Self::changes), with the versions between `before` and `after`.
    pub(crate) fn changes_in_steps(&self) -> impl Stream<Item = Change<K>> + Send + Unpin + use<K> {
        let dyntype = self.dyntype.clone();
        let deltas = self.informer.subscribe(true).keeping_steps();
        deltas.map(move |delta| Change::new(delta, dyntype.clone()))
    }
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
            index_names: self.index_names.clone(),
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
