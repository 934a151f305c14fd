//! Reading one's own writes.

use std::{fmt, time::Duration};

use kube_client::Client;

use crate::{Context, Error, ReadinessGate, Result, internal::barrier::Moment, scope::Scope};

/// Keeps a reconcile from starting on caches that have not seen the previous reconcile's writes.
///
/// A cache lags its server. An operator that counts pods in a cache and creates the missing ones
/// will, with a slow watch, create them again and again. Make the caches from a barrier *and* send the
/// writes with its [`client`](Self::client), and that cannot happen:
///
/// ```no_run
/// use k8s_openapi::api::core::v1::Pod;
/// use kube::Api;
/// use kube_steady::{Cache, write::Barrier};
///
/// # async fn run(client: kube::Client, pod: Pod) -> anyhow::Result<()> {
/// let barrier = Barrier::new(client);
/// let pods = Cache::<Pod>::builder(&barrier).start();
///
/// Api::namespaced(barrier.client(), "shop").create(&Default::default(), &pod).await?;
/// barrier.caught_up().await?; // a Driver does this for you, key by key
/// let all = pods.list_in("shop")?; // it has the new pod
/// # Ok(()) }
/// ```
///
/// With a healthy watch this costs no request. Sometimes no watch event can confirm a write, such as after a lost reply
/// or outside a cache's selector. The cache then lists that name or namespace. The barrier covers this crate's caches,
/// not the store of a `Controller`.
///
/// One race remains: a write that the server commits after its client gave up on it, and after the
/// list that looked for it.
#[derive(Clone)]
#[doc(alias("expectations", "read-your-writes"))]
pub struct Barrier {
    context: Context,
    client: Client,
}

impl Barrier {
    /// A barrier for whatever is made from it or sent through its [`client`](Self::client). An
    /// `Operator` has a barrier already, which `Barrier::new(&operator)` shares.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as making any kube client does.
    pub fn new(context: impl Into<Context>) -> Self {
        let context = context.into();
        Self {
            client: context.client(),
            context,
        }
    }

    /// How long a watch has to deliver a write: 10 s by default. After that time the cache lists again. After twice
    /// that time, a wait ends with an error. The setting holds for the clients and the pieces that are made from the
    /// result.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self::new(self.context.with_patience(timeout))
    }

    /// Makes [`caught_up`](Self::caught_up) fail while `gate` is closed. Each time this replica becomes the leader,
    /// `caught_up` also waits for the previous leader's writes. The pieces that are made from the result write only
    /// while `gate` is open.
    #[must_use]
    pub fn gate(self, gate: impl ReadinessGate + 'static) -> Self {
        Self::new(self.context.with_gate(gate))
    }

    /// The client for your own `Api` calls. It also keeps kube from repeating a create with
    /// `generateName`, which could make two objects.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Runs the body of a `reconcile` function as a [`Driver`](crate::Driver) would, for a stock
    /// `Controller`. It first waits until the caches have [caught up](Self::caught_up). It then runs
    /// `body` in a [scope](crate::scope), so that whatever `body` reads from a cache is confirmed
    /// before anything is removed.
    ///
    /// ```no_run
    /// # use std::sync::Arc;
    /// # use k8s_openapi::api::core::v1::Service;
    /// # use kube::runtime::controller::Action;
    /// # use kube_steady::{Result, write::Barrier};
    /// async fn reconcile(service: Arc<Service>, barrier: Arc<Barrier>) -> Result<Action> {
    ///     barrier.scope(async {
    ///         // Read caches, and reconcile children.
    ///         Ok(Action::await_change())
    ///     }).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `caught_up` and of `body`.
    pub async fn scope<T, E: From<Error>>(
        &self,
        body: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.caught_up().await?;
        let scope = Scope::new(self.context.is_dry_run(), None);
        let result = scope.clone().enter(body).await;
        scope.end();
        result
    }

    /// Waits until the caches have applied every write that began before this call. Under a
    /// `Controller`, use [`scope`](Self::scope), which calls this.
    ///
    /// A cache that has failed is not waited for, since its reads return the cause.
    ///
    /// # Errors
    ///
    /// [`Timeout`](crate::ErrorKind::Timeout) if a cache is still behind at twice the [`timeout`](Self::timeout).
    /// Return that error from your reconcile, so that it is retried. If the gate is closed, the error is the gate's
    /// cause.
    ///
    /// # Cancel safety
    ///
    /// It only waits, and may be dropped at any time.
    pub async fn caught_up(&self) -> Result<()> {
        let readiness = self.context.readiness();
        readiness.check()?;
        let barrier = self.context.barrier();
        if let Some(term) = readiness.term() {
            barrier.enter_term(None, term);
        }
        barrier.all.applied_before(Moment::now()).await
    }
}

impl From<&Barrier> for Context {
    fn from(barrier: &Barrier) -> Self {
        barrier.context.clone()
    }
}

impl fmt::Debug for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Barrier")
            .field("is_caught_up", &self.context.barrier().all.is_empty())
            .finish_non_exhaustive()
    }
}
