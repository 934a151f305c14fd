//! Runs a `reconcile` function from this crate's caches.
//!
//! A [`Driver`] is used like kube's `Controller`, but its sources are [`Cache`]s. A fault in a cache appears in the
//! stream at once, with the RBAC manifest if a permission is missing. The fault holds back only the keys that it
//! concerns.
//!
//! ```no_run
//! use std::sync::Arc;
//! use futures::StreamExt;
//! use k8s_openapi::api::{apps::v1::ReplicaSet, core::v1::Pod};
//! use kube::runtime::controller::Action;
//! use kube_steady::{Cache, Driver, Error, driver::predicates};
//!
//! async fn reconcile(set: Arc<ReplicaSet>, pods: Arc<Cache<Pod>>) -> Result<Action, Error> {
//!     let neighbours = pods.list_in(set.metadata.namespace.as_deref().unwrap_or_default())?;
//!     println!("{} pods", neighbours.len());
//!     Ok(Action::await_change())
//! }
//!
//! # async fn run(client: kube::Client) {
//! let sets = Cache::<ReplicaSet>::builder(client.clone()).start();
//! let pods = Cache::<Pod>::builder(client).start();
//! Driver::new(&sets)
//!     .filter(predicates::generation)
//!     .owns(&pods)
//!     .concurrency(8)
//!     .drive(reconcile, Arc::new(pods))
//!     .for_each(|result| async move {
//!         if let Err(failure) = result {
//!             eprintln!("{failure}");
//!         }
//!     })
//!     .await;
//! # }
//! ```

mod action;
mod debounce;
mod dispatcher;
mod failure;
mod gates;
mod hot_loops;
mod inputs;
mod liveness;
mod own_writes;
pub mod predicates;
mod primary;
mod queue;
mod retries;
mod sources;
mod strays;
mod unreadable;
mod workers;

use std::{fmt, hash::Hash, sync::Arc, time::Duration};

use futures::{
    FutureExt, Stream, StreamExt, TryFuture, TryFutureExt,
    future::{self, BoxFuture},
    stream::BoxStream,
};
use kube_client::ResourceExt;
use kube_runtime::{controller::Action, reflector::ObjectRef};

use self::{
    dispatcher::{Dispatcher, Reconcile},
    liveness::DriverHeartbeat,
    primary::{BareKeys, CachedObjects, Primary},
    sources::{KeyStream, Parents, Predicate, References, Secondary, TriggerSource},
};
pub use self::{
    failure::{Failure, Reconciled},
    liveness::Liveness,
};
use crate::{
    Cache, ReadinessGate, cache::Object, children::Children, gate::Gates, internal::owners,
};

const CONCURRENCY: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(300);
/// With the 2 s that releasing a Lease may take, this fits in a pod's default grace period.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);

/// Calls a `reconcile` function with a `T` for each `Key` that is triggered, never twice at once
/// for one key. See the [module](self) for an example.
///
/// A key waits, without taking a concurrency slot:
/// - while the primary cache or a [`gate`](Self::gate) is closed for its namespace;
/// - while a secondary cache is syncing. A secondary cache that has *failed* holds nothing back: its reads return
///   the cause, and the failed reconciles are tried again when the cache recovers;
/// - until the caches have applied the writes of the key's last reconcile. That covers the caches and writers that
///   share a [`Context`](crate::Context), such as an operator's or a [`Barrier`](crate::write::Barrier)'s.
///
/// Dropping the stream cancels the reconciles that are running.
#[must_use = "nothing is reconciled until the stream from drive() is polled"]
#[doc(alias("Controller", "workqueue", "applier"))]
pub struct Driver<Key, T> {
    settings: DriverSettings,
    primary: Box<dyn Primary<Key, T>>,
    filters: Vec<Predicate<T>>,
    sources: Vec<Box<dyn TriggerSource<Key>>>,
    gates: Gates,
    secondaries: Gates,
    shutdown: BoxFuture<'static, ()>,
    heartbeat: DriverHeartbeat,
}

struct DriverSettings {
    name: Arc<str>,
    /// 0 is no limit.
    concurrency: usize,
    timeout: Duration,
    debounce: Duration,
    min_interval: Duration,
    max_backoff: Duration,
    drain_timeout: Duration,
}

impl<K: Object> Driver<ObjectRef<K>, Arc<K>> {
    /// Reconciles each object of `cache`, at the start and whenever it changes. As with a
    /// `Controller`, a deleted object is not reconciled; see [`for_keys`](Driver::for_keys).
    pub fn new(cache: &Cache<K>) -> Self {
        Self::build(&K::kind(cache.dyntype()), CachedObjects::new(cache)).gate(cache.clone())
    }

    /// Ignores a change of a reconciled object unless `predicate`, given the old and the new
    /// version, says that it matters. With several filters, all must say so. See [`predicates`].
    pub fn filter(mut self, predicate: impl Fn(&K, &K) -> bool + Send + 'static) -> Self {
        self.filters.push(on_arcs(predicate));
        self
    }

    /// Also reconciles the owners of the objects in `cache` that change. An owner is matched by its
    /// group, kind and name, whatever the version in the reference.
    /// For owners whose kind is known only at run time, use [`watches`](Self::watches).
    pub fn owns<Child: Object>(self, cache: &Cache<Child>) -> Self
    where
        K::DynamicType: Default,
    {
        self.owning(K::DynamicType::default(), cache, None)
    }

    /// As [`owns`](Self::owns), for the changes that pass `predicate`. See [`predicates`].
    pub fn owns_if<Child: Object>(
        self,
        cache: &Cache<Child>,
        predicate: impl Fn(&Child, &Child) -> bool + Send + 'static,
    ) -> Self
    where
        K::DynamicType: Default,
    {
        // Whatever the predicate says, an owner must hear that it has gained or lost a child.
        let predicate = move |old: &Child, new: &Child| {
            old.owner_references() != new.owner_references() || predicate(old, new)
        };
        self.owning(K::DynamicType::default(), cache, Some(on_arcs(predicate)))
    }

    /// Also reconciles an object when an object in `cache` that it refers to is changed, created or deleted.
    /// `names` returns those references. A reference with no namespace means the namespace of the referring object.
    ///
    /// ```no_run
    /// # use k8s_openapi::api::{core::v1::Secret, networking::v1::Ingress};
    /// # use kube::runtime::reflector::ObjectRef;
    /// # use kube_steady::{Cache, Driver};
    /// # fn run(ingresses: Cache<Ingress>, secrets: Cache<Secret>) {
    /// let driver = Driver::new(&ingresses).references(&secrets, |ingress| {
    ///     let tls = ingress.spec.iter().flat_map(|spec| spec.tls.iter().flatten());
    ///     tls.filter_map(|tls| tls.secret_name.as_deref().map(ObjectRef::new)).collect::<Vec<_>>()
    /// });
    /// # }
    /// ```
    pub fn references<Other: Object, I: IntoIterator<Item = ObjectRef<Other>>>(
        self,
        cache: &Cache<Other>,
        names: impl Fn(&K) -> I + Send + 'static,
    ) -> Self {
        let names = Box::new(move |object: &K| names(object).into_iter().collect());
        let references = References::new(self.primary.versions(), cache, names);
        self.with_secondary(cache, references)
    }

    /// Also reconciles an object when one of its `children` changes. Their caches become secondary caches of the driver.
    pub fn children(mut self, children: &Children<K>) -> Self {
        let parents = children
            .triggers()
            .map(|(parent, change)| (parent, change.child, change.is_initial));
        self.sources.push(Box::new(Parents::new(parents)));
        self.depends_on(children.clone())
    }

    fn owning<Child: Object>(
        self,
        dyntype: K::DynamicType,
        cache: &Cache<Child>,
        filter: Option<Predicate<Arc<Child>>>,
    ) -> Self {
        let owners_of = move |child: &Child| {
            let references = child.owner_references().iter();
            let ours = references
                .filter(|it| owners::is_of_kind(it, &K::group(&dyntype), &K::kind(&dyntype)));
            // An owner reference has no namespace. If the owner's kind is cluster-scoped, the driver drops this
            // namespace.
            let keys = ours.map(|owner| {
                let mut key = ObjectRef::new_with(&owner.name, dyntype.clone());
                key.namespace = child.namespace();
                key
            });
            keys.collect()
        };
        let source = Secondary::new(cache, filter, Box::new(owners_of));
        self.with_secondary(cache, source.self_contained())
    }
}

impl<Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static> Driver<Key, Key> {
    /// Reconciles each key that `keys` yields, with no object behind the key. Use this for work on things that are
    /// gone, such as the tokens of a deleted pod, and for a periodic sweep, which can be one more key.
    pub fn for_keys(keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        Self::build("Key", BareKeys).trigger(keys)
    }
}

impl<Key, T> Driver<Key, T>
where
    Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static,
    T: Clone + Send + 'static,
{
    fn build(name: &str, primary: impl Primary<Key, T> + 'static) -> Self {
        let settings = DriverSettings {
            name: name.into(),
            concurrency: CONCURRENCY,
            timeout: TIMEOUT,
            debounce: Duration::ZERO,
            min_interval: Duration::ZERO,
            max_backoff: Duration::from_secs(30),
            drain_timeout: DRAIN_TIMEOUT,
        };
        Self {
            settings,
            primary: Box::new(primary),
            filters: Vec::new(),
            sources: Vec::new(),
            gates: Gates::new(),
            secondaries: Gates::new(),
            shutdown: future::pending().boxed(),
            heartbeat: DriverHeartbeat::new(),
        }
    }

    /// Also reconciles the keys that `keys` returns for an object in `cache` that changes. `keys` is called with
    /// the old version and with the new, so a key that the object no longer maps to is reconciled too.
    ///
    /// `keys` may read from the driver's other caches. If one of those caches cannot be read at the time, `keys` is
    /// called again when that cache recovers.
    pub fn watches<Other: Object, I: IntoIterator<Item = Key>>(
        self,
        cache: &Cache<Other>,
        keys: impl Fn(&Other) -> I + Send + 'static,
    ) -> Self {
        let keys = Box::new(move |object: &Other| keys(object).into_iter().collect());
        self.with_secondary(cache, Secondary::new(cache, None, keys))
    }

    /// As [`watches`](Self::watches), for the changes that pass `predicate`. See [`predicates`].
    pub fn watches_if<Other: Object, I: IntoIterator<Item = Key>>(
        self,
        cache: &Cache<Other>,
        predicate: impl Fn(&Other, &Other) -> bool + Send + 'static,
        keys: impl Fn(&Other) -> I + Send + 'static,
    ) -> Self {
        let keys = Box::new(move |object: &Other| keys(object).into_iter().collect());
        self.with_secondary(cache, Secondary::new(cache, Some(on_arcs(predicate)), keys))
    }

    /// Also reconciles each key that `keys` yields.
    pub fn trigger(mut self, keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        self.sources.push(Box::new(KeyStream::new(keys)));
        self
    }

    /// Treats `gate` as a secondary cache that triggers nothing. Reconciles wait for its first sync, and its
    /// failures are items of the stream. When the gate recovers, the failed reconciles are tried again.
    pub fn depends_on(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.secondaries = self.secondaries.with(gate);
        self
    }

    /// Starts no reconcile while `gate` is closed; what was triggered meanwhile runs when it opens.
    /// If the gate names a [term](crate::gate::Readiness::in_term), as `Leadership` does, a
    /// reconcile is also cancelled when the term in which it began ends.
    ///
    /// With [`for_keys`](Driver::for_keys), every distinct key stays in memory while it waits. So on a standby
    /// replica, filter out the keys that a later sweep would cover anyway.
    pub fn gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.gates = self.gates.with(gate);
        self
    }

    /// Names the driver in spans and metrics. The default is the kind that it reconciles, or `Key`
    /// with [`for_keys`](Driver::for_keys).
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into().into();
        self
    }

    /// Runs at most this many reconciles at once: 16 by default. 0 is no limit.
    ///
    /// Keys then wait in order of priority: edits, other events, timers, and last the backlog from startup. So that
    /// nothing starves, edits and events each leave one start in four to the lower priorities, and timers alternate
    /// with the backlog.
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.settings.concurrency = limit;
        self
    }

    /// Drops a reconcile that has run for this long, as a [`Failure::Timeout`]. The default is five
    /// minutes. A reconcile that blocks its thread cannot be dropped; see [`liveness`](Self::liveness).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Runs a key only once its triggers have paused for this long. Each new trigger begins the pause
    /// again, as under a `Controller`.
    pub fn debounce(mut self, pause: Duration) -> Self {
        self.settings.debounce = pause;
        self
    }

    /// Starts the reconciles of one key at least this far apart, whatever triggers them. This
    /// limits what a hot loop costs.
    pub fn min_interval(mut self, interval: Duration) -> Self {
        self.settings.min_interval = interval;
        self
    }

    /// The longest pause before a key that keeps failing is tried again: 30 s by default, and at
    /// most a day.
    pub fn max_backoff(mut self, longest: Duration) -> Self {
        self.settings.max_backoff =
            longest.clamp(Duration::from_millis(2), Duration::from_secs(86_400));
        self
    }

    /// When `signal` completes, starts nothing new, and ends the stream once the running reconciles
    /// have finished or the [`drain_timeout`](Self::drain_timeout) has passed.
    pub fn graceful_shutdown_on(
        mut self,
        signal: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let either = future::select(self.shutdown, signal.boxed());
        self.shutdown = either.map(drop).boxed();
        self
    }

    /// How long a shutdown waits for the running reconciles before it cancels them. The default is
    /// 20 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.settings.drain_timeout = timeout;
        self
    }

    /// A gate for `Probes` that fails `/livez` once the driver has ended, its stream has not been
    /// polled for `limit` (2 s at least), or one reconcile has run for longer than `limit`.
    pub fn liveness(&self, limit: Duration) -> Liveness {
        self.heartbeat.liveness(limit)
    }

    /// The stream that does the work. It yields the outcome of each reconcile, and each new failure
    /// of a cache or gate.
    ///
    /// Each reconcile runs on its own task. A key that fails is tried again after a pause that doubles from 200 ms
    /// to [`max_backoff`](Self::max_backoff). Jitter shortens each pause by up to half. A success or a new UID
    /// resets the pause. An event runs the key at once, and does not lengthen the pause. But if a server has
    /// answered the failed reconcile with a `Retry-After`, only an edit of the object runs the key before that time
    /// has passed.
    pub fn drive<Fut, Ctx>(
        self,
        reconcile: impl FnMut(T, Arc<Ctx>) -> Fut + Send + 'static,
        context: Arc<Ctx>,
    ) -> BoxStream<'static, Reconciled<Key, Fut::Error>>
    where
        Fut: TryFuture<Ok = Action> + Send + 'static,
        Fut::Error: Send + 'static,
        Ctx: Send + Sync + 'static,
    {
        Dispatcher::new(self, with_context(reconcile, context), None).boxed()
    }

    /// As [`drive`](Self::drive), for a `reconcile` and an `error_policy` that were written for a
    /// `Controller`. The policy decides when a key that returned an error runs again.
    pub fn run<Fut, Ctx>(
        self,
        reconcile: impl FnMut(T, Arc<Ctx>) -> Fut + Send + 'static,
        error_policy: impl Fn(T, &Fut::Error, Arc<Ctx>) -> Action + Send + Sync + 'static,
        context: Arc<Ctx>,
    ) -> BoxStream<'static, Reconciled<Key, Fut::Error>>
    where
        Fut: TryFuture<Ok = Action> + Send + 'static,
        Fut::Error: Send + 'static,
        Ctx: Send + Sync + 'static,
    {
        let reconcile = with_context(reconcile, context.clone());
        let policy = move |input, error: &Fut::Error| error_policy(input, error, context.clone());
        Dispatcher::new(self, reconcile, Some(Box::new(policy))).boxed()
    }

    #[cfg(feature = "operator")]
    pub(crate) fn name_and_timeout(&self) -> (&str, Duration) {
        (&self.settings.name, self.settings.timeout)
    }

    #[cfg(feature = "operator")]
    pub(crate) fn recommended_access(&self) -> Vec<crate::Access> {
        self.primary.recommended_access()
    }

    fn with_secondary<Other: Object>(
        mut self,
        cache: &Cache<Other>,
        source: impl TriggerSource<Key> + 'static,
    ) -> Self {
        self.sources.push(Box::new(source));
        self.depends_on(cache.clone())
    }
}

fn on_arcs<K>(predicate: impl Fn(&K, &K) -> bool + Send + 'static) -> Predicate<Arc<K>> {
    Box::new(move |old, new| predicate(old, new))
}

fn with_context<T, Fut, Ctx>(
    mut reconcile: impl FnMut(T, Arc<Ctx>) -> Fut + Send + 'static,
    context: Arc<Ctx>,
) -> Reconcile<T, Fut::Error>
where
    Fut: TryFuture<Ok = Action> + Send + 'static,
    Ctx: Send + Sync + 'static,
{
    Box::new(move |input| TryFutureExt::into_future(reconcile(input, context.clone())).boxed())
}

impl<Key, T> fmt::Debug for Driver<Key, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver")
            .field("kind", &self.settings.name)
            .field("gates", &self.gates)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
