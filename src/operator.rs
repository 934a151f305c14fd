//! Optional wiring: one place for the client, the namespaces, the Lease, the probes and the permissions.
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
//!     .probes("0.0.0.0:8081")
//!     .build();
//! let maps = operator.cache::<ConfigMap>().start(); // its permissions and its probe come with it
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
#[cfg(unix)]
mod open_files;
mod permissions;
mod pieces;
mod reaper;
mod run;

use std::{fmt, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, TryFuture, TryFutureExt, future::BoxFuture};
use kube_client::Client;
use kube_runtime::controller::Action;
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::builder::OperatorBuilder;
use crate::{
    Access, Context, Driver, Error, ErrorKind, Manifest, ReadinessGate, Result,
    context::{Inventory, Permissions},
    gate::Gates,
    internal::redact,
    leadership::Leadership,
    probes::Listener,
    scope::Scope,
};

/// A reconcile that is still running this long after its timeout is blocking its thread.
const STUCK_AFTER_TIMEOUT: Duration = Duration::from_secs(60);

/// The process around an operator's drivers. See the [module](self) for an example.
///
/// Every *piece* that is made from the operator, such as a cache or a writer, gets the operator's [`Context`]: the
/// client, the [barrier](crate::write::Barrier), the namespaces, the Lease and the dry run. The piece also adds its
/// permissions to the operator's RBAC manifest, and its check to the probes. Use the methods below, or pass `&operator`
/// to the piece's own constructor.
#[doc(alias("Manager", "Runtime"))]
pub struct Operator {
    name: String,
    context: Context,
    client: Client,
    leadership: Option<Leadership>,
    /// Whether the Lease is in whichever namespace the operator runs in.
    has_default_lease: bool,
    probes: Result<Option<Listener>>,
    inventory: Arc<Inventory>,
    drivers: Mutex<Vec<BoxFuture<'static, ()>>>,
    /// Becomes true when the drivers must finish their running reconciles and stop.
    shutdown: watch::Sender<bool>,
    invalid: Option<Error>,
}

impl Operator {
    /// Returns a builder. `name` is the operator's field manager, the label on its children and the reporter of its
    /// Events, so never change it. To print a [`manifest`](Self::manifest) with no cluster, pass
    /// [`offline_client`](crate::offline_client).
    pub fn builder(client: Client, name: impl Into<String>) -> OperatorBuilder {
        OperatorBuilder::new(client, name.into())
    }

    /// The client for your own `Api` calls. A reconcile sees its own writes through this client, and in
    /// a dry run the server only validates them.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// A gate for writers that were not made from this operator. The gate is open while this replica holds the Lease,
    /// and it passes on the dry run.
    pub fn gate(&self) -> Gates {
        Gates::new().with(self.context.clone())
    }

    /// Whether this is a [dry run](OperatorBuilder::dry_run). Inside a reconcile, ask
    /// [`scope::is_dry_run`](crate::scope::is_dry_run).
    pub fn is_dry_run(&self) -> bool {
        self.context.is_dry_run()
    }

    /// Adds a probe for something that you made yourself.
    pub fn check(&self, name: impl Into<String>, gate: impl ReadinessGate + 'static) {
        self.inventory.check(name, gate);
    }

    /// Adds permissions to the RBAC manifest. While one is missing, `/readyz` fails and shows the manifest that grants
    /// it.
    pub fn require(&self, access: impl IntoIterator<Item = Access>) {
        self.context.require(access.into_iter().collect());
    }

    /// Adds optional permissions to the RBAC manifest. If one is missing, the operator only logs a warning.
    pub fn recommend(&self, access: impl IntoIterator<Item = Access>) {
        let permissions = Permissions {
            required: Vec::new(),
            recommended: access.into_iter().collect(),
        };
        self.context.declare(&mut Arc::default(), permissions);
    }

    /// Adds a driver, which [`run`](Self::run) starts with [`Driver::drive`]. The driver reconciles only while this
    /// replica holds the Lease, and gets a liveness probe. Each failure is logged.
    pub fn drive<Key, T, Fut, Ctx>(
        &self,
        driver: Driver<Key, T>,
        mut reconcile: impl FnMut(T, Arc<Ctx>) -> Fut + Send + 'static,
        context: Arc<Ctx>,
    ) where
        Key: Clone + Eq + std::hash::Hash + fmt::Debug + Send + Sync + 'static,
        T: Clone + Send + 'static,
        Fut: TryFuture<Ok = Action> + Send + 'static,
        Fut::Error: fmt::Debug + fmt::Display + Send + 'static,
        Ctx: Send + Sync + 'static,
    {
        self.recommend(driver.recommended_access());
        let (name, timeout) = driver.name_and_timeout();
        let liveness = driver.liveness(timeout.saturating_add(STUCK_AFTER_TIMEOUT));
        self.check(format!("driver/{name}"), liveness);

        let mut shutdown = self.shutdown.subscribe();
        let shutdown = async move { drop(shutdown.wait_for(|is_due| *is_due).await) };
        let logged = move |input, context| reconcile(input, context).inspect_err(log_failure);
        let driver = driver.gate(self.gate()).graceful_shutdown_on(shutdown);
        // The driver and the gates log every other failure themselves.
        self.drivers
            .lock()
            .push(driver.drive(logged, context).count().map(drop).boxed());
    }

    /// The Roles and bindings that give a ServiceAccount every permission that has been added so far.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if anything was built from bad input.
    pub fn manifest(&self, namespace: &str, service_account: &str) -> Result<Manifest> {
        self.check_input()?;
        let Permissions {
            required,
            recommended,
        } = self.inventory.permissions();
        let mut lease = self.lease_access();
        if self.has_default_lease {
            // The operator's pod will run in the namespace of its ServiceAccount.
            lease = lease.into_iter().map(|it| it.within(namespace)).collect();
        }
        let access = [required, recommended, lease].concat();
        let manifest = Manifest::for_service_account(namespace, service_account, access);
        Ok(manifest.named(format!("{namespace}-{service_account}")))
    }

    /// Serves the probes, checks the permissions and runs the drivers, until SIGTERM or SIGINT. It then drains the
    /// drivers, and releases the Lease.
    ///
    /// A missing permission or an API server that is down does not end the call. The operator logs the cause, fails
    /// `/readyz`, and recovers by itself.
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
            tracing::warn!(%error, "the Lease was not released, and will expire instead");
        }
        result
    }

    /// Bad input is the one failure that cannot heal.
    fn check_input(&self) -> Result<()> {
        let checks = self.inventory.checks();
        let causes = checks
            .iter()
            .filter_map(|(_, gate)| gate.readiness().cause().cloned());
        let mut errors = self.invalid.iter().cloned().chain(causes);
        let invalid = errors.find(|error| error.kind() == ErrorKind::Invalid);
        invalid.map_or(Ok(()), Err)
    }

    fn lease_access(&self) -> Vec<Access> {
        self.leadership
            .iter()
            .flat_map(Leadership::required_access)
            .collect()
    }
}

impl From<&Operator> for Context {
    fn from(operator: &Operator) -> Self {
        operator.context.clone()
    }
}

/// This runs in the reconcile's span, which names the key.
fn log_failure<E: fmt::Debug + fmt::Display + 'static>(error: &E) {
    let text = redact::text(&format!("{error:#}"));
    match Scope::recognize(error) {
        // After a conflict, the retry will see the other writer's change. A blocked reconcile is only waiting.
        Some(ours) if ours.is_race() || ours.kind() == ErrorKind::Blocked => {
            tracing::info!("{text}")
        }
        Some(ours) if ours.is_fatal() => tracing::error!("{text}"),
        _ => tracing::warn!("{text}"),
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator")
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}
