//! The propagator: its settings, and the ways to call it.

mod check_after_delete;
mod copy;
mod first_sync;
mod nominate;
mod objects;
mod requests;
mod run;

use std::{collections::HashMap, fmt, sync::Arc};

use kube_client::{ResourceExt, core::NamespaceScope};
use parking_lot::Mutex;
use serde::Serialize;

use self::{check_after_delete::UncheckedDeletes, nominate::ReadFrom, objects::LastCopyWrite};
use super::{
    Rule,
    annotation::{PropagationAnnotation, has_propagator_metadata},
    desired::DesiredCopy,
};
use crate::{
    Access, Cache, Error, ReadinessGate, Report, Result,
    cache::{CacheBuilder, Change, Object},
    context::Permissions,
    gate::Controls,
    internal::{
        client::Endpoint, informer::Key, kinds, names, pass::Extent, recent::Recent,
        yielded::YieldedFields,
    },
    write::recreate::{RETRY_RECREATE_AFTER, Restored},
};

const VERBS: &[&str] = &["get", "list", "watch", "create", "update", "delete"];

/// The index of our copies, by their source's `namespace/name`.
const BY_SOURCE: &str = "kube-steady/source";

/// The index of the objects that may be sources, by their name and by [`ANY_NAME`].
const BY_NAME: &str = "kube-steady/name";

const ANY_NAME: &str = "";

const DEFAULT_CONCURRENCY: usize = 8;

type Adopt<K> = dyn Fn(&K) -> Option<String> + Send + Sync;
type SourceTransform<K> = dyn Fn(&mut K) + Send + Sync;

/// Keeps a copy of each source in the namespaces that a [`Rule`] names. See the [module](super) for
/// an example.
///
/// The propagator's cache is used only to find the copies that look wrong. Before every write, the
/// propagator reads the source from the API server and asks the rule. The write is conditional on
/// the copy being unchanged. So a pass sends no write when every copy is up to date, however stale
/// the cache is, and several replicas can run at once.
///
/// A copy has the source's name, labels, annotations and content, and none of its other metadata or
/// its status. An object that is not this propagator's copy is never changed or deleted.
///
/// A namespace that cannot sync does not block the copies between other namespaces. A report's
/// entries are sorted by subject.
///
/// # Cancel safety
///
/// Every call may be cancelled at any point. After a delete, the propagator checks the source once
/// more, and creates the copy again if the source has come back. If a call ends before that check,
/// the next call that covers the copy or its source begins with the check.
#[doc(alias = "Replicator")]
#[doc(alias = "HNC")]
pub struct Propagator<K: Object, R> {
    cache: Cache<K>,
    owner: String,
    rule: R,
    controls: Controls,
    concurrency: usize,
    recreate: bool,
    may_prune: bool,
    copies_system_objects: bool,
    adopt: Option<Box<Adopt<K>>>,
    transform: Option<Box<SourceTransform<K>>>,
    yielded: Arc<YieldedFields>,
    /// The error from a setter that was given bad input. Each pass returns this error.
    invalid: Option<Error>,
    /// Our last write of each copy that the server changes differently on every write. The digest
    /// in the copy's annotation cannot describe such changes.
    last_writes: Mutex<HashMap<Key, LastCopyWrite>>,
    unchecked_deletes: UncheckedDeletes,
    /// The copies that had to be put back after a recreate.
    restored: Recent<Key, Restored<Arc<DesiredCopy>>>,
}

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    /// Starts `cache`, and makes a propagator of its objects. The propagator uses the cache's
    /// context, scope and timeouts. The cache must hold both the sources and the copies, as whole
    /// objects.
    ///
    /// Copies are labelled with `owner`. Use your operator's name, and never change it. If `owner`
    /// is not a valid label value, each pass is [`Invalid`](crate::ErrorKind::Invalid).
    pub fn new(cache: CacheBuilder<K>, owner: impl Into<String>, rule: R) -> Self {
        let owner = owner.into();
        let cache = start_cache(cache, owner.clone());
        let endpoint = Endpoint::of::<K>(cache.dyntype());
        let propagator = Self {
            controls: Controls::of(cache.contexts()),
            cache,
            owner,
            rule,
            may_prune: !kinds::is_protected(&endpoint.group, &endpoint.kind),
            copies_system_objects: false,
            concurrency: DEFAULT_CONCURRENCY,
            recreate: false,
            adopt: None,
            transform: None,
            yielded: Arc::default(),
            invalid: None,
            last_writes: Mutex::default(),
            unchecked_deletes: UncheckedDeletes::default(),
            restored: Recent::new(RETRY_RECREATE_AFTER),
        };
        if let Some(context) = propagator.cache.informer().context() {
            // A user that holds every permission that it copies can do without `escalate` and `bind`.
            let all = propagator.required_access();
            let single = all.iter().flat_map(Access::each_verb);
            let (recommended, required) =
                single.partition(|it| it.verbs().all(|verb| matches!(verb, "escalate" | "bind")));
            context.declare(
                &mut Arc::default(),
                Permissions {
                    required,
                    recommended,
                },
            );
        }
        propagator
    }

    /// Adds a gate, such as [`Leadership`](crate::leadership::Leadership) or a cache. A pass waits a
    /// bounded time for the gate to sync, and checks it again just before every write.
    #[must_use]
    pub fn gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.controls.add_gate(gate);
        self
    }

    /// Reads everything and reports what would change, but sends no write.
    #[must_use]
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.controls.set_dry_run(dry_run);
        self
    }

    /// How many copies one call works on at once: 8 by default, and at least 1.
    #[must_use]
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.concurrency = limit.max(1);
        self
    }

    /// With `true`, a copy that differs in an immutable field, such as a binding's `roleRef`, is
    /// deleted and created again. A dry run first shows that the new copy is valid. Between the
    /// delete and the create there is no copy.
    ///
    /// By default such a copy is only reported, as [`Immutable`](crate::Reason::Immutable). A copy
    /// that may not be [pruned](Self::prune) is never recreated.
    #[must_use]
    pub fn recreate(mut self, recreate: bool) -> Self {
        self.recreate = recreate;
        self
    }

    /// Whether a copy that is no longer wanted is deleted, or only reported as
    /// [`Protected`](crate::Reason::Protected). The default is to delete every kind but
    /// PersistentVolumeClaims. A copy with the annotation `kube-steady/keep` is never deleted.
    #[must_use]
    pub fn prune(mut self, prune: bool) -> Self {
        self.may_prune = prune;
        self
    }

    /// Also copies service account tokens, Helm releases and `kube-root-ca.crt`, where the rule
    /// wants them. By default no such copy is made or updated, and an existing copy is deleted when
    /// its source is.
    #[must_use]
    pub fn copy_system_objects(mut self, copy: bool) -> Self {
        self.copies_system_objects = copy;
        self
    }

    /// Takes over, in place, the copies that an earlier controller made. `origin` returns the
    /// namespace that such a copy came from, and `None` for any other object. Adopted copies count
    /// as this propagator's own, so an adopted copy whose source is gone is deleted. Stop the
    /// earlier controller first.
    #[must_use]
    pub fn adopt(mut self, origin: impl Fn(&K) -> Option<String> + Send + Sync + 'static) -> Self {
        self.adopt = Some(Box::new(origin));
        self
    }

    /// Edits a clone of the source before it is copied, for instance to add a label. The result
    /// must depend only on the source.
    ///
    /// A field that `transform` clears is kept clear: if a controller sets the field on the copy,
    /// the next pass clears it again. For such a field use [`yield_fields`](Self::yield_fields).
    #[must_use]
    pub fn transform(mut self, transform: impl Fn(&mut K) + Send + Sync + 'static) -> Self {
        self.transform = Some(Box::new(transform));
        self
    }

    /// Leaves these fields to whoever sets them on a copy. The fields are not copied from the
    /// source, and a change to them does not make the copy out of date. The copy keeps its own
    /// values when it is updated or [recreated](Self::recreate). The fields that the server assigns
    /// to a Service, a Job or a PersistentVolumeClaim are always left to the server.
    ///
    /// Each field is a JSON pointer, in which `~1` stands for a `/` in a key. A pointer may pass
    /// through a list by an index, but may not end at an item of a list. With a bad pointer, a pass
    /// is [`Invalid`](crate::ErrorKind::Invalid). Each call adds to the fields of earlier calls.
    ///
    /// ```no_run
    /// # use k8s_openapi::api::core::v1::ServiceAccount;
    /// # use kube_steady::{Cache, propagation::{Propagator, Rule}};
    /// # fn run(client: kube::Client, rule: impl Rule<ServiceAccount>) {
    /// let accounts = Propagator::new(Cache::builder(client), "my-operator", rule)
    ///     .yield_fields(["/secrets", "/metadata/annotations/example.com~1role"]);
    /// # }
    /// ```
    #[must_use]
    #[doc(alias = "ignoreDifferences")]
    #[doc(alias = "ignore_fields")]
    pub fn yield_fields(mut self, pointers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        for pointer in pointers {
            if let Err(error) = Arc::make_mut(&mut self.yielded).add(pointer.into()) {
                self.invalid.get_or_insert(error);
            }
        }
        self
    }

    /// The cache of sources and copies: a gate for your probes, and the [changes](Cache::changes)
    /// to call [`reconcile_change`](Self::reconcile_change) with.
    pub fn cache(&self) -> &Cache<K> {
        &self.cache
    }

    /// Reconciles every copy, and deletes the copies whose source was deleted while the propagator
    /// was not running.
    ///
    /// # Errors
    ///
    /// The worst failure of the pass, which first does all it can in the other namespaces.
    /// [`Error::report`] lists every failure.
    #[doc(alias = "resync")]
    pub async fn sweep(&self) -> Result<Report> {
        self.pass(Extent::All, ReadFrom::Cache).await
    }

    /// Reconciles the copies in one namespace. Call this when the rule's answer for the namespace
    /// may have changed.
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile_namespace(&self, namespace: &str) -> Result<Report> {
        self.pass(Extent::Namespace(namespace), ReadFrom::Cache)
            .await
    }

    /// Reconciles whatever depends on one object, which may have been deleted:
    ///
    /// - For a source, all its copies.
    /// - For a copy, that copy.
    /// - For a user's object that had taken a copy's name, the copy that belongs under that name.
    ///
    /// You may have heard of a change before the propagator's cache has, so this reads the object
    /// live, unless it is a copy. For the cache's own changes use
    /// [`reconcile_change`](Self::reconcile_change), which saves that request.
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile(&self, namespace: &str, name: &str) -> Result<Report> {
        self.pass(Extent::Object(namespace, name), ReadFrom::Server)
            .await
    }

    /// As [`reconcile`](Self::reconcile), for one of the [changes](Cache::changes) of this
    /// propagator's own [`cache`](Self::cache). It sends no request unless a copy looks wrong.
    ///
    /// The call uses the object that the cache has now, so an old change works as well as the
    /// latest change of the same object.
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep).
    pub async fn reconcile_change(&self, change: &Change<K>) -> Result<Report> {
        let reference = change.reference();
        let namespace = reference.namespace.as_deref().unwrap_or_default();
        // The objects of a namespace that leaves the scope arrive as deletes, and need no work.
        if !self.cache.informer().covers(namespace) {
            return Ok(Report::new(self.controls.is_dry_run()));
        }
        self.pass(Extent::Object(namespace, &reference.name), ReadFrom::Cache)
            .await
    }

    /// The permissions that the propagator and its rule need. For Roles they include `escalate`,
    /// and for RoleBindings `bind`. An operator that itself holds every permission that it copies
    /// does not need those two verbs.
    pub fn required_access(&self) -> Vec<Access> {
        let endpoint = self.endpoint();
        let mut own = vec![endpoint.access(VERBS)];
        own.extend(endpoint.escalation());
        let scoped = own.iter().flat_map(|it| self.cache.informer().scoped(it));
        Access::merge(scoped.chain(self.rule.required_access()))
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::of::<K>(self.cache.dyntype())
    }
}

/// Starts a propagator's cache. Bad input fails its gate, so that the probes show it too.
fn start_cache<K: Object>(mut builder: CacheBuilder<K>, owner: String) -> Cache<K> {
    builder.verbs = VERBS;
    if let Err(error) = names::owner(&owner) {
        builder.settings.invalid.get_or_insert(error);
    }
    if builder.shrinks() {
        builder.settings.invalid.get_or_insert(Error::invalid(
            "invalid cache: a propagator needs whole objects, with no transform and not only \
             metadata",
        ));
    }
    builder
        .index(BY_SOURCE, move |object| {
            let annotation = PropagationAnnotation::of(object, &owner)?;
            Some(format!("{}/{}", annotation.origin, object.name_any()))
        })
        .index(BY_NAME, |object| {
            if has_propagator_metadata(object) {
                Vec::new()
            } else {
                vec![object.name_any(), ANY_NAME.to_owned()]
            }
        })
        .start()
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
