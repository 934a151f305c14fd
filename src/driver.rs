//! Runs an ordinary `reconcile` and `error_policy` from this crate's caches, on kube's `applier`.
//!
//! A `Controller` owns its watchers, and they hang on a 403. A [`Driver`] reads the same, but its
//! sources are [`Cache`]s: a fault is an item of its stream at once, and each source has its own
//! backoff.
//!
//! ```no_run
//! use std::sync::Arc;
//! use futures::StreamExt;
//! use k8s_openapi::api::{apps::v1::ReplicaSet, core::v1::Pod};
//! use kube::runtime::controller::Action;
//! use kube_steady::{Cache, Driver, Error};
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
//!     .owns(&pods)
//!     .run(reconcile, |_set, error, _pods| error.action(), Arc::new(pods))
//!     .for_each(|result| async move {
//!         if let Err(failure) = result {
//!             eprintln!("{failure}");
//!         }
//!     })
//!     .await;
//! # }
//! ```

mod board;

use std::{error::Error as StdError, fmt, hash::Hash, sync::Arc};

use futures::{
    FutureExt, Stream, StreamExt, TryFuture, TryFutureExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream, SelectAll},
};
use kube_client::{ResourceExt, core::ApiResource};
use kube_runtime::{
    applier,
    controller::{self, Action, Config},
    reflector::ObjectRef,
};
use parking_lot::Mutex;

use self::board::{Board, Describe, Ticket};
use crate::{
    Cache, Error, ReadinessGate, Result,
    cache::{Change, Object},
    gate::{Gates, Readiness, State, readiness_of},
};

type Resolve<Key, T> = Box<dyn Fn(&Key) -> Result<Option<T>> + Send + Sync>;

/// Calls a `reconcile` function with a `T` for each `Key` that is triggered, never twice at once
/// for one key. See the [module](self) for an example.
///
/// A key waits, without taking a concurrency slot, while the primary cache or a
/// [`gate`](Self::gate) is closed for its namespace, and while a secondary cache is syncing. A
/// secondary cache that has *failed* holds nothing back: its reads return the cause.
///
/// Reconciles run concurrently on the task that polls the stream; dropping it cancels them.
#[must_use = "nothing is reconciled until the stream from run() is polled"]
pub struct Driver<Key, T> {
    kind: ApiResource,
    describe: Describe<Key>,
    resolve: Resolve<Key, T>,
    triggers: SelectAll<BoxStream<'static, Key>>,
    gates: Gates,
    secondaries: Gates,
    config: Config,
    shutdown: Vec<BoxFuture<'static, ()>>,
}

/// An item of a [`Driver`]'s stream.
pub type Outcome<Key, E> = Result<(Key, Action), Failure<Key, E>>;

/// An item of a [`Driver`]'s stream that is not a success. The driver carries on after each.
#[derive(Debug)]
#[non_exhaustive]
pub enum Failure<Key, E> {
    /// `reconcile` returned this error, and `error_policy` has been called.
    Reconcile(Key, E),
    /// A cache or gate has failed, or an object does not decode.
    Source(Error),
}

impl<K: Object> Driver<ObjectRef<K>, Arc<K>> {
    /// Reconciles each object of `cache`, at the start and whenever it changes. As with a
    /// `Controller`, a deleted object is not reconciled; see [`for_keys`](Driver::for_keys).
    pub fn new(cache: &Cache<K>) -> Self {
        let reader = cache.clone();
        let resolve = move |reference: &ObjectRef<K>| match reader.get(reference) {
            Err(error) if error.kind() == crate::ErrorKind::OutOfScope => Ok(None),
            found => found,
        };
        let describe: Describe<ObjectRef<K>> =
            Describe::Object(|it| (it.namespace.as_deref(), &it.name));
        let references = cache.changes().map(|change| change.reference().clone());
        Self::build(
            ApiResource::erase::<K>(cache.dyntype()),
            describe,
            Box::new(resolve),
        )
        .trigger(references)
        .gate(cache.clone())
    }

    /// Also reconciles the owners of the objects in `cache` that change.
    /// For owners whose kind is known only at run time, use [`watches`](Self::watches).
    pub fn owns<Child: Object>(self, cache: &Cache<Child>) -> Self
    where
        K::DynamicType: Default,
    {
        let dyntype = K::DynamicType::default();
        self.watches(cache, move |child| {
            let namespace = child
                .meta()
                .namespace
                .as_deref()
                .filter(|_| !crate::cache::is_cluster_scoped::<K>());
            let owners = child.owner_references().iter();
            owners
                .filter_map(|owner| ObjectRef::from_owner_ref(namespace, owner, dyntype.clone()))
                .collect::<Vec<_>>()
        })
    }
}

impl<Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static> Driver<Key, Key> {
    /// Reconciles each key that `keys` yields, with no object behind it. This is for work on things
    /// that are gone, such as a pod's tokens, and for sweeps, which are one more key.
    pub fn for_keys(keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        let (text, kind) = (String::from, String::from("Key"));
        let kind = ApiResource {
            group: text(""),
            version: text("v1"),
            api_version: text("v1"),
            kind,
            plural: text("keys"),
        };
        Self::build(kind, Describe::Key, Box::new(|key| Ok(Some(key.clone())))).trigger(keys)
    }
}

impl<Key, T> Driver<Key, T>
where
    Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static,
    T: Clone + Send + 'static,
{
    fn build(kind: ApiResource, describe: Describe<Key>, resolve: Resolve<Key, T>) -> Self {
        let (gates, secondaries, shutdown) =
            (Gates::new(), Gates::new(), vec![future::pending().boxed()]);
        Self {
            kind,
            describe,
            resolve,
            triggers: SelectAll::new(),
            gates,
            secondaries,
            config: Config::default(),
            shutdown,
        }
    }

    /// Also reconciles the keys that `keys` gives for an object in `cache` that changes. It is
    /// asked about the old version and the new, so whoever loses an object hears of it too.
    pub fn watches<Other: Object, I: IntoIterator<Item = Key>>(
        self,
        cache: &Cache<Other>,
        keys: impl Fn(&Other) -> I + Send + 'static,
    ) -> Self {
        self.depends_on(cache.clone())
            .trigger(cache.changes().flat_map(move |change: Change<Other>| {
                let versions = change.before().into_iter().chain(change.after());
                stream::iter(versions.flat_map(|object| keys(object)).collect::<Vec<_>>())
            }))
    }

    /// Also reconciles each key that `keys` yields.
    pub fn trigger(mut self, keys: impl Stream<Item = Key> + Send + 'static) -> Self {
        self.triggers.push(keys.boxed());
        self
    }

    /// Treats `gate` as a secondary cache that triggers nothing: reconciles wait for its first
    /// sync, its failures are items of the stream, and when it heals, what failed is tried again.
    pub fn depends_on(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.secondaries = self.secondaries.with(gate);
        self
    }

    /// Starts no reconcile while `gate` is closed; what was triggered meanwhile runs when it opens.
    /// With [`for_keys`](Driver::for_keys) every distinct key waits, so on a standby drop those that a
    /// sweep makes up for.
    pub fn gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.gates = self.gates.with(gate);
        self
    }

    /// Sets the debounce and the concurrency, as for a `Controller`.
    pub fn with_config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// When `signal` completes, starts nothing new, and ends the stream once the running reconciles
    /// have finished.
    pub fn graceful_shutdown_on(
        mut self,
        signal: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        self.shutdown.push(signal.boxed());
        self
    }

    /// The stream that does the work. It yields the outcome of each reconcile, and each new failure
    /// of a cache or gate.
    pub fn run<Fut, Ctx>(
        self,
        mut reconcile: impl FnMut(T, Arc<Ctx>) -> Fut + Send + 'static,
        error_policy: impl Fn(T, &Fut::Error, Arc<Ctx>) -> Action + Send + Sync + 'static,
        context: Arc<Ctx>,
    ) -> BoxStream<'static, Outcome<Key, Fut::Error>>
    where
        Fut: TryFuture<Ok = Action> + Send + 'static,
        Fut::Error: Send + 'static,
        Ctx: Send + Sync + 'static,
    {
        let Self {
            kind,
            describe,
            resolve,
            triggers,
            gates,
            secondaries,
            config,
            shutdown,
        } = self;
        let (board, store) = Board::new(kind, describe);
        let board = Arc::new(Mutex::new(board));
        let holds = Arc::new(Holds { gates, secondaries });

        let issue = board.clone();
        let queue = stream::select(triggers.map(Ok), watch_gates(holds.clone(), board.clone()))
            .map(move |key| key.map(|key| issue.lock().issue(key)))
            .take_until(future::select_all(shutdown));

        let error_policy = Arc::new(error_policy);
        let start = move |ticket: Arc<Ticket<Key>>, context: Arc<Ctx>| {
            let key = ticket.key.clone();
            let turn = board.lock().turn(&key);
            let namespace = describe.namespace(&key);
            let (allowed, mut input) = (holds.allow(namespace), resolve(&key));
            if !allowed {
                // A standby may wait for months, and must not remember every object that came and went.
                board
                    .lock()
                    .set_parked(namespace, &key, !matches!(input, Ok(None)));
                input = Ok(None);
            }
            let started = input
                .map(|input| input.map(|input| (reconcile(input.clone(), context.clone()), input)));
            let (board, error_policy) = (board.clone(), error_policy.clone());
            async move {
                let (action, item) = match started {
                    Ok(None) => (Action::await_change(), None),
                    Err(error) => (error.action(), Some(Err(Failure::Source(error)))),
                    Ok(Some((work, input))) => match TryFutureExt::into_future(work).await {
                        Ok(action) => (action.clone(), Some(Ok((key.clone(), action)))),
                        Err(error) => (
                            error_policy(input, &error, context),
                            Some(Err(Failure::Reconcile(key.clone(), error))),
                        ),
                    },
                };
                board.lock().set_failed(&key, matches!(item, Some(Err(_))));
                if action == Action::await_change() {
                    board.lock().retire(&key, turn);
                }
                Err::<Action, _>(Done { action, item })
            }
            .boxed()
        };
        let results = applier(
            start,
            |_, done, _| done.action.clone(),
            context,
            store,
            queue,
            config,
        );
        let items = results.filter_map(|result| {
            future::ready(match result {
                Err(controller::Error::ReconcilerFailed(done, _)) => done.item,
                Err(controller::Error::QueueError(error)) => Some(Err(Failure::Source(error))),
                _ => None,
            })
        });
        items.boxed()
    }
}

/// How one turn ended. The applier hands back only errors whole, so every outcome travels as one.
struct Done<I> {
    action: Action,
    item: Option<I>,
}

struct Holds {
    gates: Gates,
    secondaries: Gates,
}

impl Holds {
    fn allow(&self, namespace: Option<&str>) -> bool {
        readiness_of(&self.gates, namespace).check().is_ok()
            && !self.secondaries.any_syncing(namespace)
    }
}

/// Each new failure of a gate; the parked keys whose gates have opened; and the failed keys, when a
/// cause has gone.
fn watch_gates<Key>(
    holds: Arc<Holds>,
    board: Arc<Mutex<Board<Key>>>,
) -> impl Stream<Item = Result<Key>> + Send
where
    Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static,
{
    let all = Gates::new()
        .with(holds.gates.clone())
        .with(holds.secondaries.clone());
    let batches = stream::unfold(
        (future::ready(()).boxed(), Readiness::ready()),
        move |(changed, last)| {
            let (all, holds, board) = (all.clone(), holds.clone(), board.clone());
            async move {
                changed.await;
                let (changed, now) = (all.readiness_changed(), all.readiness());
                let news = now
                    .cause()
                    .filter(|_| now.state() == State::Failed && !now.same_as(&last))
                    .cloned();
                let mut released = board.lock().unpark(|namespace| holds.allow(namespace));
                if last.state() == State::Failed && !now.same_as(&last) {
                    released.extend(board.lock().take_failed());
                }
                Some((
                    stream::iter(
                        news.map(Err)
                            .into_iter()
                            .chain(released.into_iter().map(Ok)),
                    ),
                    (changed, now),
                ))
            }
        },
    );
    batches.flatten().boxed()
}

impl<I> fmt::Debug for Done<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.action.fmt(f)
    }
}

impl<I> fmt::Display for Done<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl<I> StdError for Done<I> {}

impl<Key, E: fmt::Display> fmt::Display for Failure<Key, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reconcile(_, error) => error.fmt(f),
            Self::Source(error) => error.fmt(f),
        }
    }
}

impl<Key: fmt::Debug, E: StdError> StdError for Failure<Key, E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Reconcile(_, error) => error.source(),
            Self::Source(error) => error.source(),
        }
    }
}

impl<Key, T> fmt::Debug for Driver<Key, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver")
            .field("kind", &self.kind.kind)
            .field("gates", &self.gates)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
