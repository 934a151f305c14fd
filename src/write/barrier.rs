//! Reading one's own writes.

use std::{fmt, sync::Arc, time::Duration};

use kube_client::Client;
use parking_lot::Mutex;

use crate::{
    ReadinessGate, Result,
    gate::Gates,
    internal::barrier::{self, Mark, Registry},
};

/// Keeps a reconcile from starting on caches that have not seen the last one's writes.
///
/// A cache lags its server. An operator that counts pods in a cache and creates the missing ones
/// will, with a slow watch, create them again and again. Build the caches *and* send the writes
/// with the barrier's [`client`](Self::client), and that cannot happen:
///
/// ```no_run
/// use k8s_openapi::api::core::v1::Pod;
/// use kube::Api;
/// use kube_steady::{Cache, write::Barrier};
///
/// # async fn run(client: kube::Client, pod: Pod) -> anyhow::Result<()> {
/// let barrier = Barrier::new(client);
/// let pods = Cache::<Pod>::builder(barrier.client()).start();
///
/// Api::namespaced(barrier.client(), "shop").create(&Default::default(), &pod).await?;
/// barrier.caught_up().await?; // a Driver does this for you, key by key
/// let all = pods.list_in("shop")?; // it has the new pod
/// # Ok(()) }
/// ```
///
/// With a healthy watch this costs no request. Where no event can show a write, as after a lost
/// reply or outside a cache's selector, the cache lists that name or namespace. The barrier covers
/// this crate's caches, not the store of a `Controller`.
///
/// One race remains: a write that the server commits after its client gave up on it, and after the
/// list that looked for it.
#[derive(Clone)]
#[doc(alias("expectations", "read-your-writes"))]
pub struct Barrier {
    registry: Arc<Registry>,
    client: Client,
    gate: Gates,
    /// The term in which [`caught_up`](Self::caught_up) was last called.
    term: Arc<Mutex<Option<u64>>>,
}

impl Barrier {
    /// Wraps `client`. Only what is sent through the barrier's [`client`](Self::client) counts.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as making any kube client does.
    pub fn new(client: Client) -> Self {
        let registry = Arc::new(Registry::new(Duration::from_secs(10)));
        Self {
            client: barrier::wrap(client, registry.clone()),
            registry,
            gate: Gates::new(),
            term: Arc::default(),
        }
    }

    /// How long a watch has to deliver a write: 10 s by default. Its cache then lists again, and
    /// after as long again a wait ends with an error. Clones share this setting.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        self.registry.set_patience(timeout);
        self
    }

    /// Makes [`caught_up`](Self::caught_up) fail while `gate` is closed, and cover the last leader's
    /// writes in each new term. A [`Driver`](crate::Driver) does that with its own gates.
    #[must_use]
    pub fn gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.gate = self.gate.with(gate);
        self
    }

    /// The client for caches, writers and plain `Api` calls. It also keeps kube from repeating a
    /// create with `generateName`, which could make two objects.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Waits until the caches have applied every write that began before this call. Under a
    /// `Controller`, call it first in `reconcile`.
    ///
    /// A cache that has failed is not waited for, since its reads return the cause.
    ///
    /// # Errors
    ///
    /// [`Timeout`](crate::ErrorKind::Timeout) if a cache is still behind at twice the
    /// [`timeout`](Self::timeout). Do not go on: return the error, and be called again. The gate's
    /// cause, if it is closed.
    ///
    /// # Cancel safety
    ///
    /// It only waits, and may be dropped at any time.
    pub async fn caught_up(&self) -> Result<()> {
        let readiness = self.gate.readiness();
        readiness.check()?;
        self.enter(readiness.term());
        self.registry.all.applied_before(Mark::now()).await
    }

    #[cfg(feature = "operator")]
    pub(crate) fn slot(&self) -> barrier::RegistrySlot {
        Arc::new(self.registry.clone().into())
    }

    fn enter(&self, term: Option<u64>) {
        // The lock is held throughout, so that no second caller gets past before the lists are due.
        let mut last = self.term.lock();
        if *last != term {
            self.registry.relist_all();
            *last = term;
        }
    }
}

impl fmt::Debug for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Barrier")
            .field("is_caught_up", &self.registry.all.is_empty())
            .finish_non_exhaustive()
    }
}
