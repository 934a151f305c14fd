//! Creates and updates the objects that a parent should own, and safely deletes those that it no longer needs.
//!
//! ```no_run
//! use std::sync::Arc;
//! use k8s_openapi::api::{apps::v1::Deployment, core::v1::{ConfigMap, Pod, Service}};
//! use kube::runtime::controller::Action;
//! use kube_steady::{Result, children::{ChildSet, Children}};
//!
//! # type App = ConfigMap;
//! # fn deployment(_: &App) -> Deployment { unimplemented!() }
//! # fn service(_: &App) -> Option<Service> { unimplemented!() }
//! # fn worker(_: &App) -> Pod { unimplemented!() }
//! fn start(client: kube::Client) -> Children<App> {
//!     Children::builder(client, "app-operator").kind::<Deployment>().kind::<Service>().kind::<Pod>().start()
//! }
//!
//! async fn reconcile(app: Arc<App>, children: Arc<Children<App>>) -> Result<Action> {
//!     let desired = ChildSet::new()
//!         .with(deployment(&app))
//!         .with_all(service(&app))
//!         .replicas(worker(&app), 3);
//!     Ok(children.reconcile(&app, desired).await?.action())
//! }
//! ```
//!
//! One call of [`Children::reconcile`] is called a *pass*. The parent may come from a stale cache, so a pass reads the
//! parent *live*, from the API server, before its first write. Before a pass removes anything, it reads the parent
//! again, along with everything that the reconcile [has read from caches](crate::scope). Once every child is as
//! desired, a pass sends no request.

mod annotation;
mod builder;
mod cache;
mod clash;
mod desired;
mod drift;
mod existing;
mod fields;
mod former;
mod holders;
mod kind;
mod memory;
mod merge;
mod pass;
mod plan;
mod prune;
mod ready;
mod record;
mod set;
mod shared;
mod stages;
mod users;
mod work;

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures::{Stream, StreamExt, stream};
use kube_client::ResourceExt;
use kube_runtime::reflector::ObjectRef;

pub use self::{
    builder::ChildrenBuilder,
    kind::Kind,
    set::{Child, ChildSet},
};
use self::{
    cache::{ChildChange, KindCache},
    existing::Existing,
    shared::Shared,
};
use crate::{
    Access, Context, Error, ReadinessGate, Report, Result,
    cache::{Object, is_cluster_scoped, reference},
    gate::delegate_gate,
    internal::{barrier::Moment, key::Key, pass::Pass, text::decode_failure},
    scope::{Answer, Scope},
};

/// Keeps the children of parents of the kind `P`. See the [module](self) for an example.
///
/// It is a [`ReadinessGate`] over its caches, which hold only the objects that have its label. Clones share the caches.
///
/// # Cancel safety
///
/// A pass may be dropped at any await. The next one finishes its work.
#[doc(alias("dependent resources", "ApplySet", "CreateOrUpdate", "prune"))]
pub struct Children<P: Object> {
    shared: Arc<Shared>,
    dyntype: P::DynamicType,
}

impl<P: Object> Children<P> {
    /// Returns a builder for the children of a parent kind that is known at compile time.
    ///
    /// `owner` labels the children, and is their field manager. Use your operator's name, and never change it. If
    /// `owner` is not a valid label value, each pass is [`Invalid`](crate::ErrorKind::Invalid).
    pub fn builder(context: impl Into<Context>, owner: impl Into<String>) -> ChildrenBuilder<P>
    where
        P::DynamicType: Default,
    {
        Self::builder_with(context, owner, P::DynamicType::default())
    }

    /// Returns a builder for the children of a parent kind that is known only at run time.
    pub fn builder_with(
        context: impl Into<Context>,
        owner: impl Into<String>,
        dyntype: P::DynamicType,
    ) -> ChildrenBuilder<P> {
        ChildrenBuilder::new(context.into(), owner.into(), dyntype)
    }

    /// Creates and updates the `desired` children of `parent`, and then prunes those that it no
    /// longer has. Do not call it twice at once for one parent.
    ///
    /// # Errors
    ///
    /// - [`Invalid`](crate::ErrorKind::Invalid), with nothing written, if a child cannot be owned by this parent, is in
    ///   the set twice, or is of a kind that was not declared.
    /// - [`Conflict`](crate::ErrorKind::Conflict) if the parent or another input has changed since it was read.
    /// - The worst failure of any child. The other children are still reconciled. While a desired child cannot be
    ///   created, the unwanted children in its namespace are kept, because the missing child may be meant to replace
    ///   them.
    pub async fn reconcile(&self, parent: &P, desired: ChildSet) -> Result<Report> {
        let meta = parent.meta();
        let mut pass = Pass::begin("children", Key::of(meta), &self.shared.controls);
        // The pass is boxed to keep the caller's future small.
        let future = Box::pin(stages::reconcile(
            &self.shared,
            meta,
            desired,
            &mut pass.report,
        ));
        let result = tracing::Instrument::instrument(future, pass.span.clone()).await;
        pass.end(result)
    }

    /// The child of this name, including one that the calling reconcile has just stored. It waits until the
    /// cache has applied the reconcile's writes. If the cache has no such child, the API server is asked, because the
    /// cache lacks a child that has not been taken over yet.
    ///
    /// # Errors
    ///
    /// As [`list`](Self::list). [`Timeout`](crate::ErrorKind::Timeout) if the cache stays behind.
    pub async fn get<K: Object<DynamicType = ()>>(
        &self,
        parent: &P,
        name: &str,
    ) -> Result<Option<K>> {
        let cache = self.cache_of::<K>()?;
        let writes = Scope::current().and_then(|it| it.write_log());
        writes
            .unwrap_or_else(|| cache.api.context.barrier().all.clone())
            .applied_before(Moment::now())
            .await?;
        let uid = parent.uid().unwrap_or_default();
        let child = match (parent.namespace(), cache.kind.is_namespaced) {
            (Some(namespace), true) => cache.get(&Key::new(&namespace, name))?,
            (namespace, _) => cache
                .related_to(&uid, namespace.as_deref(), Some(Answer::Whole))?
                .into_iter()
                .find(|it| it.name == name),
        };
        let child = match child {
            Some(cached) => Some(cached),
            None => {
                cache
                    .find_live(&uid, parent.meta().namespace.as_deref(), name)
                    .await?
            }
        };
        child
            .filter(|it| it.is_controlled_by(&uid))
            .map(|it| decode(&it))
            .transpose()
    }

    /// The cached children of one kind that `parent` controls, for instance to sum up their status. A child that
    /// lacks our label is listed only after a pass has taken it over.
    ///
    /// # Errors
    ///
    /// The cause, if that cache cannot be read; [`Invalid`](crate::ErrorKind::Invalid) if the kind
    /// was not declared, or a child does not decode.
    pub fn list<K: Object<DynamicType = ()>>(&self, parent: &P) -> Result<Vec<K>> {
        let uid = parent.uid().unwrap_or_default();
        let related = self.cache_of::<K>()?.related_to(
            &uid,
            parent.meta().namespace.as_deref(),
            Some(Answer::Whole),
        )?;
        related
            .iter()
            .filter(|it| it.is_controlled_by(&uid))
            .map(|it| decode(it))
            .collect()
    }

    /// Whether the server serves a declared kind, for a child that is wanted only where its CRD is installed. A CRD
    /// that arrives is noticed within about 10 s, and the reconciles that asked then run again.
    ///
    /// # Errors
    ///
    /// The cause, if that cache cannot tell; [`Invalid`](crate::ErrorKind::Invalid) if the kind was not declared.
    pub fn is_served(&self, parent: &P, kind: &Kind) -> Result<bool> {
        self.cache(&kind.endpoint.api_version(), &kind.endpoint.kind)?
            .is_served(parent.meta().namespace.as_deref())
    }

    /// A stream that yields the parent of each child that changes. Give the stream to a stock `Controller`. A
    /// [`Driver`](crate::Driver::children) does not need it.
    pub fn changes(&self) -> impl Stream<Item = ObjectRef<P>> + Send + Sync + Unpin + use<P> {
        self.triggers().map(|(parent, _)| parent)
    }

    /// The permissions that the children need:
    ///
    /// | On | Verbs | For |
    /// |---|---|---|
    /// | Each kind | All but `update` | Caching, writing and pruning the children |
    /// | The parents | `get`, and `update` on `finalizers` | Reading the parent live. Some clusters require `update` to set an owner reference |
    /// | Pods, and ReplicaSets if Deployments are declared | `list` | Finding the users of a ConfigMap, Secret or ServiceAccount, if such a kind is declared |
    /// | The parents | `patch` | [`Child::run_once`], if Jobs are declared |
    /// | Roles | `escalate`, `bind` | Granting more than the operator holds, if roles or bindings are declared |
    /// | Events | `create`, `patch` | Announcing an adoption |
    pub fn required_access(&self) -> Vec<Access> {
        let of_kinds = self
            .shared
            .kinds
            .iter()
            .flat_map(KindCache::required_access);
        Access::merge(of_kinds.chain(self.shared.other_access.clone()))
    }

    /// Each parent to reconcile, with the change of a child that triggers the reconcile.
    pub(crate) fn triggers(
        &self,
    ) -> impl Stream<Item = (ObjectRef<P>, ChildChange)> + Send + Sync + Unpin + use<P> {
        self.shared.is_followed.store(true, Relaxed);
        let of_kinds = self
            .shared
            .kinds
            .iter()
            .map(|cache| cache.parents_of_changes(self.shared.parents.endpoint.clone()));
        let dyntype = self.dyntype.clone();
        stream::select_all(of_kinds).map(move |change: ChildChange| {
            let mut parent = reference(&change.parent, dyntype.clone());
            parent.namespace.take_if(|_| is_cluster_scoped::<P>());
            (parent, change)
        })
    }

    fn cache_of<K: Object<DynamicType = ()>>(&self) -> Result<&KindCache> {
        self.cache(&K::api_version(&()), &K::kind(&()))
    }

    fn cache(&self, api_version: &str, kind: &str) -> Result<&KindCache> {
        let cache = self
            .shared
            .kinds
            .iter()
            .find(|it| it.kind.is(api_version, kind));
        cache.ok_or_else(|| Error::invalid(kind::undeclared(api_version, kind)))
    }
}

fn decode<K: Object<DynamicType = ()>>(child: &Existing) -> Result<K> {
    K::deserialize(&child.content()?.json).map_err(|error| {
        Error::invalid(format!(
            "{} {:?} exists, but does not decode: {}",
            K::kind(&()),
            child.name,
            decode_failure(&error)
        ))
    })
}

impl<P: Object> ReadinessGate for Children<P> {
    delegate_gate!(self => self.shared.caches);
}

impl<P: Object> Clone for Children<P> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            dyntype: self.dyntype.clone(),
        }
    }
}

impl<P: Object> fmt::Debug for Children<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds: Vec<&Kind> = self.shared.kinds.iter().map(|it| &it.kind).collect();
        f.debug_struct("Children")
            .field("owner", &self.shared.owner)
            .field("kinds", &kinds)
            .field("controls", &self.shared.controls)
            .finish_non_exhaustive()
    }
}
