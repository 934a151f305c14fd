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
//! Objects are held as compressed JSON. A read decodes an object, and the decoded copy stays for as long as the
//! object keeps being read. Secrets are always held decoded.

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
    Access, ReadinessGate, Result,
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
/// Each watched namespace has its own state. If a namespace is forbidden, its reads fail and so does the cache's
/// gate, but the other namespaces keep answering. The namespace recovers when the permission is granted.
///
/// Clones share the watches, which stop when the last clone is dropped.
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
    /// A stream of every object that is in the cache now, and then of each change after the cache has applied it.
    ///
    /// A relist gives changes only for the objects that differ, deletes included. If the reader is slow, the
    /// changes of one object are merged. So at most one change is queued for each object that exists or that the
    /// reader has been told of, plus 1,024 changes for objects that were created and deleted unread. The stream
    /// does not keep the cache alive, and ends when the cache stops.
    pub fn changes(&self) -> impl Stream<Item = Change<K>> + Send + Unpin + use<K> {
        let dyntype = self.dyntype.clone();
        self.informer
            .subscribe(true)
            .map(move |delta| Change::new(delta, dyntype.clone()))
    }

    /// A stream of the cache's readiness: the present state, and then each change of state or of fatal cause. When
    /// the cache stops, the last item says why. A slow reader sees only the latest state.
    pub fn states(&self) -> impl Stream<Item = Readiness> + Send + Unpin + use<K> {
        self.informer.states()
    }

    /// The objects as kube's own `Store`, for code that already takes one.
    ///
    /// The store has none of the cache's checks. Its reads are not recorded, its `None` does not prove that an
    /// object is absent, it goes on answering after the cache has failed, and it omits objects that do not decode.
    /// The store is empty, and not ready, until every namespace has synced once. So wait on
    /// [`ready`](ReadinessGate::ready), which reports a 403.
    ///
    /// The store shares the cache's objects. Filling the store moves each object once, and blocks reads of the
    /// cache meanwhile. So call this before the first sync ends, while reads cannot be answered anyway. From then
    /// on the cache holds every object decoded, which takes about ten times the memory.
    pub fn store(&self) -> Store<K> {
        self.informer.edit(|table| {
            let complete = table.is_complete();
            table.handler.store(complete.then_some(&mut table.spaces))
        })
    }

    /// Changes which namespaces are watched. Namespaces that stay are not listed again. The objects of a removed
    /// namespace are dropped at once, and appear as deletes in [`changes`](Self::changes). The gate is syncing
    /// until the added namespaces are watched.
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
