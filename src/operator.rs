//! Optional wiring: one place for the client, the namespaces, the Lease, the probes and the rights.
//!
//! It needs the feature `operator`.
//!
//! ```no_run
//! use std::sync::Arc;
//! use k8s_openapi::api::core::v1::{ConfigMap, Secret};
//! use kube::runtime::controller::Action;
//! use kube_steady::{Driver, Operator, Result, children::{ChildSet, Children}};
//!
//! async fn reconcile(map: Arc<ConfigMap>, children: Arc<Children<ConfigMap>>) -> Result<Action> {
//!     Ok(children.reconcile(&map, ChildSet::new()).await?.action())
//! }
//!
//! # async fn run(client: kube::Client) -> Result<()> {
//! let operator = Operator::builder(client, "my-operator")
//!     .namespaces(["shop"])
//!     .lease("ops", "my-operator")
//!     .probes("0.0.0.0:8081")
//!     .build();
//! let maps = operator.cache::<ConfigMap>().start(); // its rights and its probe come with it
//! let children = operator.children().kind::<Secret>().start();
//! operator.drive(Driver::new(&maps).children(&children), reconcile, Arc::new(children));
//!
//! print!("{}", operator.manifest("ops", "my-operator")?);
//! operator.run().await // until SIGTERM
//! # }
//! ```
//!
//! It installs no logger, and parses no flags.

mod builder;
mod rights;
mod run;

use std::{fmt, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, TryFuture, TryFutureExt, future::BoxFuture};
use kube_client::Client;
use kube_runtime::controller::Action;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

pub use self::builder::OperatorBuilder;
use crate::{
    Access, Cache, Driver, Error, ErrorKind, Manifest, ReadinessGate, Result,
    cache::{CacheBuilder, Object, is_cluster_scoped},
    children::{Children, ChildrenBuilder},
    error::find_within,
    gate::Gates,
    internal::{informer::Settings, inventory::Inventory},
    leadership::Leadership,
    write::{Barrier, Finalizer, StatusWriter, Writer},
};

const CONCURRENCY: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(300);

/// A reconcile that is still there this long after its timeout is blocking its thread.
const STUCK_AFTER_TIMEOUT: Duration = Duration::from_secs(60);

/// The process around an operator's drivers. See the [module](self) for an example.
///
/// Whatever is made through it gets its client, its namespaces, its Lease and its dry run, and
/// brings along its rights and its probe. Its client has a [`Barrier`].
#[doc(alias("Manager", "Runtime"))]
pub struct Operator {
    name: String,
    barrier: Barrier,
    namespaces: Option<Vec<String>>,
    leadership: Option<Leadership>,
    probes: Option<String>,
    dry_run: bool,
    inventory: Inventory,
    drivers: Mutex<Vec<BoxFuture<'static, ()>>>,
    /// It turns true when the drivers are to drain.
    shutdown: watch::Sender<bool>,
    invalid: Option<Error>,
}

impl Operator {
    /// Begins an operator. `name` is its field manager, labels its children and reports its Events, so
    /// never change it. To print a [`manifest`](Self::manifest) with no cluster, pass
    /// [`offline_client`](crate::offline_client).
    pub fn builder(client: Client, name: impl Into<String>) -> OperatorBuilder {
        OperatorBuilder::new(client, name.into())
    }

    /// The client, for whatever you make yourself. A reconcile sees its own writes through it.
    pub fn client(&self) -> Client {
        self.barrier.client()
    }

    /// The gate for whatever else writes: the Lease, if there is one.
    pub fn gate(&self) -> Gates {
        let leadership = self.leadership.iter().cloned();
        leadership.fold(Gates::new(), Gates::with)
    }

    /// Begins a cache.
    pub fn cache<K: Object<DynamicType: Default>>(&self) -> CacheBuilder<K> {
        let mut builder = Cache::builder(self.client());
        self.configure(&mut builder.settings);
        builder
            .settings
            .namespaces
            .take_if(|_| is_cluster_scoped::<K>());
        builder
    }

    /// Begins the children of the kind `P`. Two that share a kind of parent and a kind of child would
    /// prune each other's, so that is [`Invalid`](ErrorKind::Invalid).
    pub fn children<P: Object<DynamicType: Default>>(&self) -> ChildrenBuilder<P> {
        let mut builder = Children::builder(self.client(), &self.name);
        self.configure(&mut builder.settings);
        builder.gate(self.gate()).dry_run(self.dry_run)
    }

    /// A writer that will use these [`verbs`](Writer::verbs).
    pub fn writer<K: Object<DynamicType: Default> + Serialize>(
        &self,
        verbs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Writer<K> {
        let writer = Writer::new(self.client()).field_manager(&self.name);
        let writer = writer.verbs(verbs).within(self.namespaces_of::<K>());
        self.require(writer.required_access());
        writer.gate(self.gate()).dry_run(self.dry_run)
    }

    /// A status writer that publishes Events. A missing right to those only warns.
    pub fn status<K: Object<DynamicType: Default> + Serialize>(&self) -> StatusWriter<K> {
        let status = StatusWriter::new(self.client()).within(self.namespaces_of::<K>());
        self.require(status.required_access());
        let status = status.events(self.name.clone());
        self.recommend(status.required_access());
        status.gate(self.gate()).dry_run(self.dry_run)
    }

    /// A finalizer. `name` has a domain, as in `example.com/cleanup`.
    pub fn finalizer<K: Object<DynamicType: Default>>(
        &self,
        name: impl Into<String>,
    ) -> Finalizer<K> {
        let finalizer = Finalizer::new(self.client(), name).within(self.namespaces_of::<K>());
        self.require(finalizer.required_access());
        finalizer.gate(self.gate()).dry_run(self.dry_run)
    }

    /// Adds a probe for something that you made yourself.
    pub fn check(&self, name: impl Into<String>, gate: impl ReadinessGate + 'static) {
        self.inventory.check(name, gate);
    }

    /// Adds rights to the manifest. While one is missing, `/readyz` fails and gives the fix.
    pub fn require(&self, access: impl IntoIterator<Item = Access>) {
        self.inventory.require(access);
    }

    /// Adds rights to the manifest that the operator can do without. A missing one only warns.
    pub fn recommend(&self, access: impl IntoIterator<Item = Access>) {
        self.inventory.recommend(access);
    }

    /// Has [`run`](Self::run) call [`Driver::drive`], behind the Lease and with a liveness probe.
    /// Each failure is logged.
    ///
    /// Unless the driver has its own, or a `Config`, it gets a concurrency of 16 and a timeout of five minutes.
    pub fn drive<Key, T, Fut, Ctx>(
        &self,
        mut driver: Driver<Key, T>,
        mut reconcile: impl FnMut(T, Arc<Ctx>) -> Fut + Send + 'static,
        context: Arc<Ctx>,
    ) where
        Key: Clone + Eq + std::hash::Hash + fmt::Debug + Send + Sync + 'static,
        T: Clone + Send + 'static,
        Fut: TryFuture<Ok = Action> + Send + 'static,
        Fut::Error: fmt::Debug + fmt::Display + Send + 'static,
        Ctx: Send + Sync + 'static,
    {
        let (name, timeout) = driver.or_limits(CONCURRENCY, TIMEOUT);
        let liveness = driver.liveness(timeout.saturating_add(STUCK_AFTER_TIMEOUT));
        self.check(format!("driver/{name}"), liveness);

        let mut shutdown = self.shutdown.subscribe();
        let shutdown = async move { drop(shutdown.wait_for(|is_due| *is_due).await) };
        let logged = move |input, context| reconcile(input, context).inspect_err(log_failure);
        let outcomes = driver
            .behind(&self.barrier)
            .gate(self.gate())
            .graceful_shutdown_on(shutdown)
            .drive(logged, context);
        // The driver and the gates log every other failure themselves.
        self.drivers.lock().push(outcomes.count().map(drop).boxed());
    }

    /// The Roles and bindings that give a ServiceAccount every right that has been added so far.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if anything was built from bad input.
    pub fn manifest(&self, namespace: &str, service_account: &str) -> Result<Manifest> {
        self.check_input()?;
        let lists = self.inventory.lists();
        let access = [lists.required, lists.recommended].concat();
        let manifest = Manifest::for_service_account(namespace, service_account, access);
        Ok(manifest.named(format!("{namespace}-{service_account}")))
    }

    /// Serves the probes, checks the rights and runs the drivers, until SIGTERM or SIGINT. It then
    /// drains the drivers, and releases the Lease.
    ///
    /// A missing right or a server that is down does not end it: it logs the cause, fails `/readyz`,
    /// and heals by itself.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for bad input, such as an address that cannot be bound;
    /// [`Stopped`](ErrorKind::Stopped) if a driver's task has panicked.
    pub async fn run(self) -> Result<()> {
        self.run_until(run::termination()?).await
    }

    /// As [`run`](Self::run), until `shutdown` completes. It catches no signal.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let result = self.serve(shutdown).await;
        if let Some(leadership) = &self.leadership
            && let Err(error) = leadership.release().await
        {
            tracing::warn!(%error, "the Lease will run out instead");
        }
        result
    }

    /// Bad input is the one failure that cannot heal.
    fn check_input(&self) -> Result<()> {
        let checks = self.inventory.lists().checks;
        let causes = checks
            .iter()
            .filter_map(|(_, gate)| gate.readiness().cause().cloned());
        let mut errors = self.invalid.iter().cloned().chain(causes);
        let invalid = errors.find(|error| error.kind() == ErrorKind::Invalid);
        invalid.map_or(Ok(()), Err)
    }

    fn configure(&self, settings: &mut Settings) {
        settings.namespaces = self.namespaces.clone();
        settings.inventory = Some(self.inventory.clone());
    }

    fn namespaces_of<K: Object>(&self) -> Option<&[String]> {
        self.namespaces
            .as_deref()
            .filter(|_| !is_cluster_scoped::<K>())
    }
}

/// This runs in the reconcile's span, which names the key.
fn log_failure<E: fmt::Debug + fmt::Display>(error: &E) {
    match find_within(error).map(|ours| ours.kind) {
        // Someone else was quicker, and the retry will see what they did.
        Some(ErrorKind::Conflict) => tracing::info!("{error:#}"),
        Some(kind) if kind.is_fatal() => tracing::error!("{error:#}"),
        _ => tracing::warn!("{error:#}"),
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator")
            .field("name", &self.name)
            .field("namespaces", &self.namespaces)
            .field("checks", &self.inventory)
            .finish_non_exhaustive()
    }
}
