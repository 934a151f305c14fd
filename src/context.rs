//! What all the pieces of one operator (its caches, writers, reconcilers and drivers) share.

mod dry_run;
mod inventory;
mod layer;
mod send;

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use kube_client::Client;
use parking_lot::Mutex;

pub(crate) use self::{
    inventory::{Inventory, Permissions, WriterSite},
    send::Retry,
};
use crate::{
    Access, ReadinessGate,
    gate::{Gates, delegate_gate},
    internal::{
        barrier::{PATIENCE, Registry},
        idle::Drivers,
    },
};

/// What the pieces of one operator (its caches, writers, reconcilers and drivers) share: the client, the watches,
/// the [barrier](crate::write::Barrier), the operator's name, its namespaces, its Lease, the dry run, its probes
/// and its list of permissions.
///
/// Every constructor in this crate takes an `impl Into<Context>`, so you rarely name this type:
///
/// | You pass | The piece gets |
/// |---|---|
/// | `&operator` | All of the above. It also adds its own probe and permissions to the operator's |
/// | `&barrier` | The client, the watches, the barrier and the barrier's gates |
/// | A `kube::Client` | A context of its own, for the whole cluster and with no Lease |
///
/// A context is a [`ReadinessGate`] that is open while its pieces may write.
#[derive(Clone)]
#[doc(alias = "Manager")]
pub struct Context {
    shared: Arc<Shared>,
    gates: Gates,
    /// How long a watch has to deliver a write of this context before its cache lists again.
    patience: Duration,
}

struct Shared {
    client: Client,
    barrier: Arc<Registry>,
    settings: ContextSettings,
    /// The context whose [`client`](Context::client) this context was made from, if any. A
    /// `kube::Client` cannot be inspected, so this is known only after the first request.
    outer: OnceLock<Context>,
    /// A client that echoes a request's body. See `send_once` in [`send`].
    echo: OnceLock<Client>,
    /// The resource and the name of each finalizer that was made from this context.
    finalizers: Mutex<BTreeSet<(String, String)>>,
    drivers: Arc<Drivers>,
}

/// What an operator adds to a context.
#[derive(Default)]
pub(crate) struct ContextSettings {
    pub name: Option<String>,
    /// `None` stands for the whole cluster.
    pub namespaces: Option<Vec<String>>,
    pub is_dry_run: bool,
    /// The inventory holds the pieces, and the pieces hold the context, so this link is weak.
    pub inventory: Weak<Inventory>,
}

impl Context {
    pub(crate) fn new(client: Client, settings: ContextSettings) -> Self {
        let shared = Shared {
            client,
            barrier: Arc::default(),
            settings,
            outer: OnceLock::new(),
            echo: OnceLock::new(),
            finalizers: Mutex::default(),
            drivers: Arc::default(),
        };
        Self {
            shared: Arc::new(shared),
            gates: Gates::new(),
            patience: PATIENCE,
        }
    }

    /// A client for your own `Api` calls. The barrier covers the client's writes, a dry run applies to them, and
    /// Secret values are removed from the server's error responses to them. Keep the client and clone it, because
    /// each call of this method starts a task.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as making any kube client does.
    pub fn client(&self) -> Client {
        layer::client(self.clone())
    }

    /// Whether this is a dry run. This crate's pieces and the [`client`](Self::client) then change
    /// nothing. Your own code must ask before it changes anything outside Kubernetes.
    pub fn is_dry_run(&self) -> bool {
        self.shared.settings.is_dry_run
            || self.shared.outer.get().is_some_and(Self::is_dry_run)
            || self.gates.contexts().iter().any(Self::is_dry_run)
    }

    pub(crate) fn with_gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.gates = self.gates.with(gate);
        self
    }

    pub(crate) fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// The operator's name, if the context is an operator's.
    pub(crate) fn name(&self) -> Option<&str> {
        self.shared.settings.name.as_deref()
    }

    /// `None` stands for the whole cluster.
    pub(crate) fn namespaces(&self) -> Option<&[String]> {
        self.shared.settings.namespaces.as_deref()
    }

    pub(crate) fn barrier(&self) -> &Arc<Registry> {
        self.shared
            .outer
            .get()
            .map_or(&self.shared.barrier, Self::barrier)
    }

    /// An ID that is the same for all clones of a context, and differs from the ID of any other context that
    /// exists.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }

    /// The operator's probes and permissions, if the context is an operator's.
    pub(crate) fn inventory(&self) -> Option<Arc<Inventory>> {
        self.shared.settings.inventory.upgrade()
    }

    pub(crate) fn drivers(&self) -> &Drivers {
        &self.shared.drivers
    }

    /// The drivers of the context through which `request` was sent, if it was sent through one.
    #[cfg(feature = "testing")]
    pub(crate) fn drivers_behind<B>(request: &http::Request<B>) -> Option<Arc<Drivers>> {
        let send::SendingContext(context) = request.extensions().get()?;
        Some(context.shared.drivers.clone())
    }

    pub(crate) fn add_finalizer(&self, resource: String, name: String) {
        self.shared.finalizers.lock().insert((resource, name));
    }

    pub(crate) fn has_finalizers(&self) -> bool {
        !self.shared.finalizers.lock().is_empty()
    }

    /// The names of this context's finalizers for `resource`.
    pub(crate) fn finalizers(&self, resource: &str) -> Vec<String> {
        let all = self.shared.finalizers.lock();
        all.iter()
            .filter(|it| it.0 == resource)
            .map(|it| it.1.clone())
            .collect()
    }

    /// Adds a check to the operator's probes.
    pub(crate) fn check(&self, name: &str, gate: impl ReadinessGate + 'static) {
        if let Some(inventory) = self.inventory() {
            inventory.check(name, gate);
        }
    }

    /// Adds permissions that the operator cannot work without.
    pub(crate) fn require(&self, required: Vec<Access>) {
        self.declare(
            &mut Arc::default(),
            Permissions {
                required,
                recommended: Vec::new(),
            },
        );
    }

    /// Replaces the permissions that a piece has declared, after a setter has changed them.
    pub(crate) fn declare(&self, declared: &mut Arc<Permissions>, next: Permissions) {
        let previous = std::mem::replace(declared, Arc::new(next));
        if let Some(inventory) = self.inventory() {
            inventory.replace(previous, declared.clone());
        }
    }

    /// Shares the barrier and the dry run of `outer`, through whose client this context sends.
    fn join(&self, outer: &Self) {
        if !Arc::ptr_eq(&self.shared, &outer.shared) {
            self.shared.barrier.hand_over_to(outer.barrier());
            self.shared.outer.get_or_init(|| outer.clone());
        }
    }
}

impl From<Client> for Context {
    fn from(client: Client) -> Self {
        Self::new(client, ContextSettings::default())
    }
}

impl From<&Context> for Context {
    fn from(context: &Context) -> Self {
        context.clone()
    }
}

impl ReadinessGate for Context {
    delegate_gate!(self => self.gates, [self.clone()].into_iter().chain(self.gates.contexts()).collect());
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("name", &self.name())
            .field("namespaces", &self.namespaces())
            .field("dry_run", &self.is_dry_run())
            .field("gates", &self.gates)
            .finish_non_exhaustive()
    }
}
