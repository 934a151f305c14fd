//! Makes a parent own exactly the objects that you say, and prunes the rest safely.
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
//! The parent may come from a stale cache. It is read live before the first write of a pass, and
//! again before anything is deleted. Once all is as desired, a pass sends no request.

mod blocked;
mod builder;
mod cache;
mod desired;
mod existing;
mod fields;
mod kind;
pub(crate) mod marks;
mod plan;
mod ready;
mod run;
mod set;

use std::{fmt, sync::Arc};

use futures::{Stream, StreamExt, stream};
use kube_client::ResourceExt;
use kube_runtime::reflector::ObjectRef;

use self::{blocked::Blocked, cache::KindCache, run::Run};
pub use self::{
    builder::ChildrenBuilder,
    kind::Kind,
    set::{Child, ChildSet},
};
use crate::{
    Access, Context, Error, ReadinessGate, Report, Result,
    cache::{Object, reference},
    gate::{Controls, Gates, delegate_gate},
    internal::{client::ResourceClient, informer::Key, pass::Pass, text::decode_failure},
};

/// Keeps the children of parents of the kind `P`. See the [module](self) for an example.
///
/// It is a [`ReadinessGate`] over its caches. Clones share them.
///
/// # Cancel safety
///
/// A pass may be dropped at any await. The next one finishes its work.
#[doc(alias("dependent resources", "ApplySet", "CreateOrUpdate", "prune"))]
pub struct Children<P: Object> {
    shared: Arc<Shared>,
    dyntype: P::DynamicType,
}

/// All that does not depend on the parent's type, so that a pass is compiled only once.
struct Shared {
    owner: String,
    parents: ResourceClient,
    parent_access: Vec<Access>,
    kinds: Vec<KindCache>,
    caches: Gates,
    controls: Controls,
    blocked: Arc<Blocked>,
    /// Bad input to the builder, which each pass returns.
    invalid: Option<Error>,
}

impl<P: Object> Children<P> {
    /// Begins the children of a static kind of parent.
    ///
    /// `owner` labels the children, and is their field manager. Use your operator's name, and never
    /// change it. If it is no valid label value, each pass is [`Invalid`](crate::ErrorKind::Invalid).
    pub fn builder(context: impl Into<Context>, owner: impl Into<String>) -> ChildrenBuilder<P>
    where
        P::DynamicType: Default,
    {
        Self::builder_with(context, owner, P::DynamicType::default())
    }

    /// Begins the children of a kind of parent that is known only at run time.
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
    /// - [`Invalid`](crate::ErrorKind::Invalid), with nothing written, if a child cannot be owned
    ///   by this parent, is there twice, or is of a kind that was not declared.
    /// - [`Conflict`](crate::ErrorKind::Conflict) if the live parent is no longer the one given.
    /// - The worst failure of any child. The others go on, and nothing is pruned.
    pub async fn reconcile(&self, parent: &P, desired: ChildSet) -> Result<Report> {
        let meta = parent.meta();
        let key = Key::new(&parent.namespace().unwrap_or_default(), &parent.name_any());
        let mut pass = Pass::begin("children", key, &self.shared.controls);
        let run = Run::new(&self.shared, meta, &mut pass.report).run(desired);
        // The run is boxed to keep the caller's future small.
        let result = Box::pin(tracing::Instrument::instrument(run, pass.span.clone())).await;
        pass.end(result)
    }

    /// The cached children of one kind that `parent` controls, for instance to sum up their status.
    ///
    /// # Errors
    ///
    /// The cause, if that cache cannot be read; [`Invalid`](crate::ErrorKind::Invalid) if the kind
    /// was not declared, or a child does not decode.
    pub fn list<K: Object<DynamicType = ()>>(&self, parent: &P) -> Result<Vec<K>> {
        let api_version = K::api_version(&());
        let kind = K::kind(&());
        let mut kinds = self.shared.kinds.iter();
        let cache = kinds.find(|it| it.kind.is(&api_version, &kind));
        let cache = cache.ok_or_else(|| Error::invalid(kind::undeclared(&api_version, &kind)))?;
        let uid = parent.uid().unwrap_or_default();
        let related = cache.related_to(parent.meta())?;
        let controlled = related.iter().filter(|it| it.is_controlled_by(&uid));
        let decoded = controlled.map(|child| {
            K::deserialize(&child.json).map_err(|error| {
                let name = child.name();
                let why = decode_failure(&error);
                Error::invalid(format!(
                    "{kind} {name:?} exists, but does not decode: {why}"
                ))
            })
        });
        decoded.collect()
    }

    /// The parent of each child that changes, and of each name that was in a parent's way. A
    /// [`Driver`](crate::Driver::children) needs none of this; give it to a stock `Controller`.
    pub fn changes(&self) -> impl Stream<Item = ObjectRef<P>> + Send + Sync + Unpin + use<P> {
        self.triggers().map(|(parent, _is_initial)| parent)
    }

    /// The rights that the children need: every verb but `update` on each kind, `get` on the parents,
    /// and `update` on their `finalizers`, which some clusters ask of whoever sets an owner reference.
    pub fn required_access(&self) -> Vec<Access> {
        let of_kinds = self
            .shared
            .kinds
            .iter()
            .flat_map(KindCache::required_access);
        Access::merge(of_kinds.chain(self.shared.parent_access.clone()))
    }

    /// Each parent to reconcile, and whether only because a first list has found its child.
    pub(crate) fn triggers(
        &self,
    ) -> impl Stream<Item = (ObjectRef<P>, bool)> + Send + Sync + Unpin + use<P> {
        let of_kinds = self
            .shared
            .kinds
            .iter()
            .enumerate()
            .map(|(position, cache)| {
                cache.parents_of_changes(position, self.shared.blocked.clone())
            });
        let dyntype = self.dyntype.clone();
        stream::select_all(of_kinds).map(move |(mut parent, is_initial): (Key, bool)| {
            if crate::cache::is_cluster_scoped::<P>() {
                parent.namespace = "".into();
            }
            (reference(&parent, dyntype.clone()), is_initial)
        })
    }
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
