//! The propagator: its settings, and the three ways to call it.

mod place;
mod survey;

use std::{collections::HashMap, fmt, sync::Arc};

use futures::{StreamExt, stream};
use kube_client::{ResourceExt, core::NamespaceScope};
use parking_lot::Mutex;
use serde::Serialize;
use tracing::Instrument;

use self::survey::Survey;
use super::{
    Rule,
    blueprint::Blueprint,
    marks::{Marks, is_marked},
};
use crate::{
    Access, Cache, Error, Report, Result,
    cache::{CacheBuilder, Object},
    gate::{State, settle},
    internal::{
        client::Endpoint,
        deadline,
        informer::Key,
        names,
        pass::{Controls, Pass, SYNC_WAIT, Scope, common_controls},
    },
};

const VERBS: &[&str] = &["get", "list", "watch", "create", "update", "delete"];

/// Files our copies under their source's `namespace/name`.
const BY_SOURCE: &str = "kube-steady/source";

/// Files unmarked objects under their name, and under the empty key.
const BY_NAME: &str = "kube-steady/name";

type Adopt<K> = dyn Fn(&K) -> Option<String> + Send + Sync;
type Transform<K> = dyn Fn(&mut K) + Send + Sync;

/// Keeps a copy of each source in the namespaces that a [`Rule`] names. See the [module](super) for
/// an example.
///
/// Its cache only finds the places that need a look. Every write follows live reads of the source
/// and of the rule, and is conditional on the copy being unchanged. So a converged pass sends no
/// write, whatever the cache has or has not seen, and several replicas can run at once.
///
/// A copy has the source's name, labels, annotations and content, and none of its other metadata or
/// its status. An object that is not this propagator's copy is never changed or deleted. Every call
/// is cancel-safe.
pub struct Propagator<K: Object, R> {
    cache: Cache<K>,
    owner: String,
    rule: R,
    controls: Controls,
    concurrency: usize,
    recreate: bool,
    adopt: Option<Box<Adopt<K>>>,
    transform: Option<Box<Transform<K>>>,
    /// Copies that the server changes differently on every write, so that no digest can describe
    /// them: the version that we last wrote, and from what.
    restless: Mutex<HashMap<Key, (String, Arc<Blueprint>)>>,
}

/// What an object is to this propagator.
enum Part {
    Source,
    Copy(Marks),
    /// An earlier controller's copy, to be adopted.
    Legacy(Marks),
    /// Another propagator's copy, or a user's clone of one.
    Foreign,
}

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    /// Starts `cache`, and makes a propagator of its objects. The cache's scope and timeouts are the
    /// propagator's; it must take in sources and copies alike, and whole.
    ///
    /// Copies are labelled with `owner`. Use your operator's name, and never change it. If it is no
    /// valid label value, each pass is [`Invalid`](crate::ErrorKind::Invalid).
    pub fn new(mut cache: CacheBuilder<K>, owner: impl Into<String>, rule: R) -> Self {
        let owner: String = owner.into();
        let whole = || {
            Error::invalid(
                "invalid cache: a propagator needs whole objects, with no transform and not only metadata",
            )
        };
        cache.settings.invalid = cache
            .settings
            .invalid
            .take()
            .or(names::owner(&owner).err())
            .or(cache.shrinks().then(whole));
        let ours = owner.clone();
        let cache = cache
            .index(BY_SOURCE, move |object| {
                Marks::of(object, &ours)
                    .map(|marks| format!("{}/{}", marks.origin, object.name_any()))
            })
            .index(BY_NAME, |object| {
                if is_marked(object) {
                    Vec::new()
                } else {
                    vec![object.name_any(), String::new()]
                }
            })
            .start();
        let (controls, restless) = (Controls::default(), Mutex::default());
        Self {
            cache,
            owner,
            rule,
            controls,
            concurrency: 8,
            recreate: false,
            adopt: None,
            transform: None,
            restless,
        }
    }

    common_controls!();

    /// How many copies one call works on at once: 8 by default, and at least 1.
    #[must_use]
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.concurrency = limit.max(1);
        self
    }

    /// Deletes a copy and makes it again when it differs in an immutable field, such as a binding's
    /// `roleRef`, once a dry run has shown that the new one is valid. In between there is no copy.
    /// By default it is only reported, as [`Immutable`](crate::Reason::Immutable).
    ///
    /// Never turn it on for a kind that holds data, such as a PersistentVolumeClaim: a field that a
    /// controller sets later looks like such a difference too.
    #[must_use]
    pub fn recreate(mut self, recreate: bool) -> Self {
        self.recreate = recreate;
        self
    }

    /// Takes over, in place, the copies that an earlier controller made. `origin` gives the namespace
    /// that such a copy came from, and `None` for any other object. They then count as this
    /// propagator's own: one whose source is gone is deleted. Stop that controller first.
    #[must_use]
    pub fn adopt(mut self, origin: impl Fn(&K) -> Option<String> + Send + Sync + 'static) -> Self {
        self.adopt = Some(Box::new(origin));
        self
    }

    /// Edits a clone of the source before it is copied: to add a label, or to clear a field that
    /// the server assigns, such as a Service's `clusterIP`. It must depend only on the source.
    #[must_use]
    pub fn transform(mut self, transform: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        self.transform = Some(Box::new(transform));
        self
    }

    /// The cache of sources and copies: a gate for your probes, and the
    /// [changes](Cache::changes) to call [`reconcile`](Self::reconcile) for.
    pub fn cache(&self) -> &Cache<K> {
        &self.cache
    }

    /// Puts every copy in order, and deletes those whose source went while nobody was watching.
    ///
    /// # Errors
    ///
    /// The worst failure of the pass, which first does all it can in the other namespaces.
    /// [`Error::report`] lists every failure.
    pub async fn sweep(&self) -> Result<Report> {
        self.pass(Scope::All).await
    }

    /// Puts the copies in one namespace in order: call it when the rule's answer for it may have changed.
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile_namespace(&self, namespace: &str) -> Result<Report> {
        self.pass(Scope::Namespace(namespace)).await
    }

    /// Puts in order whatever depends on one object, which may be gone: all the copies of a source;
    /// or one copy; or the name that a user's namesake had taken.
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile(&self, namespace: &str, name: &str) -> Result<Report> {
        self.pass(Scope::Object(namespace, name)).await
    }

    /// The rights that the propagator and its rule need. For Roles they include `escalate`, and for
    /// RoleBindings `bind`; a user that itself holds every right that it copies can do without.
    pub fn required_access(&self) -> Vec<Access> {
        let endpoint = Endpoint::of::<K>(self.cache.dyntype());
        let special = match (&*endpoint.group, &*endpoint.resource) {
            ("rbac.authorization.k8s.io", "roles") => vec![endpoint.access(&["escalate"])],
            ("rbac.authorization.k8s.io", "rolebindings") => ["roles", "clusterroles"]
                .map(|it| Access::new(&endpoint.group, it, ["bind"]))
                .into(),
            _ => Vec::new(),
        };
        let own = special
            .into_iter()
            .chain([endpoint.access(VERBS)])
            .flat_map(|access| self.cache.informer().scoped(&access));
        Access::merge(own.chain(self.rule.required_access()))
    }

    async fn pass(&self, scope: Scope<'_>) -> Result<Report> {
        let mut pass = Pass::begin("propagation", scope, &self.controls);
        let result = Box::pin(self.run(scope, &mut pass.report))
            .instrument(pass.span.clone())
            .await;
        let verbs = Endpoint::of::<K>(self.cache.dyntype()).access(VERBS);
        pass.end(result).map_err(|error| {
            let refused = error.missing_access().iter().filter(|it| {
                it.resource() == verbs.resource() && it.verbs().any(|it| VERBS.contains(&it))
            });
            let more: Vec<Access> = refused
                .flat_map(|it| {
                    self.cache
                        .informer()
                        .scoped_to(&verbs, it.namespace().unwrap_or_default())
                })
                .collect();
            error.also_missing(more)
        })
    }

    async fn run(&self, scope: Scope<'_>, report: &mut Report) -> Result<()> {
        scope.namespace().map(names::namespace).transpose()?;
        if let Scope::Object(_, name) = scope {
            names::segment(name)?;
        }
        let sync_end = deadline::after(SYNC_WAIT);
        let gate = settle(&self.controls.gate, scope.namespace(), SYNC_WAIT).await;
        if gate.state() == State::Standby {
            return gate.check();
        }
        let gates = gate.check().and(
            settle(&self.cache, scope.namespace(), deadline::left(sync_end))
                .await
                .check(),
        );
        match scope {
            // A sweep may still find healthy namespaces.
            Scope::All => report.resync(),
            _ => gates.clone()?,
        }
        let jobs = Survey::new(self, report, sync_end).take(scope).await?;
        let work = stream::iter(0..jobs.len()).map(|at| self.put_in_order(&jobs[at]));
        let mut reports = work.buffer_unordered(self.concurrency);
        while let Some(done) = reports.next().await {
            report.merge(done);
        }
        gates
    }

    fn part(&self, object: &K) -> Part {
        if is_marked(object) {
            return Marks::of(object, &self.owner).map_or(Part::Foreign, Part::Copy);
        }
        match self.adopt.as_ref().and_then(|origin| origin(object)) {
            None => Part::Source,
            Some(origin)
                if names::namespace(&origin).is_err()
                    || object.meta().namespace.as_ref() == Some(&origin) =>
            {
                Part::Foreign
            }
            Some(origin) => Part::Legacy(Marks {
                origin,
                ..Marks::default()
            }),
        }
    }

    fn blueprint(&self, source: &K) -> Result<Arc<Blueprint>> {
        let origin = source.meta().namespace.as_deref().unwrap_or_default();
        let Some(transform) = &self.transform else {
            return Blueprint::of(source, origin).map(Arc::new);
        };
        let mut clone = source.clone();
        transform(&mut clone);
        Blueprint::of(&clone, origin).map(Arc::new)
    }

    fn is_current(
        &self,
        place: &Key,
        blueprint: &Blueprint,
        copy: &K,
        marks: &Marks,
    ) -> Result<bool> {
        let as_written = |(version, from): &(String, Arc<Blueprint>)| {
            Some(version) == copy.meta().resource_version.as_ref() && **from == *blueprint
        };
        Ok(blueprint.matches(copy, marks)?
            || self.restless.lock().get(place).is_some_and(as_written))
    }
}

impl<K: Object, R> fmt::Debug for Propagator<K, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Propagator")
            .field("owner", &self.owner)
            .field("cache", &self.cache)
            .field("controls", &self.controls)
            .finish_non_exhaustive()
    }
}
