//! Runs a token reaper on an operator.
//!
//! 1. The driver's first key is a *sweep*, which checks every token. The sweep requeues itself, and is the only key
//!    that is retried after an error.
//! 2. Each owner that leaves the cache is a key of its own, and is requeued when its grace period ends. A standby
//!    replica drops these keys, or they would pile up. Its first sweep as leader covers those owners.
//! 3. While the store is down, the pass fails for every owner that leaves. One sweep covers them all,
//!    so such a failure only queues a sweep, and only the sweep's error is logged.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, channel::mpsc, future, stream};
use kube_runtime::controller::Action;

use super::Operator;
use crate::{
    Driver, ReadinessGate, Report, Result,
    cache::Object,
    gate::delegate_gate,
    pods::{ClusterHandle, Owners, PodInventory, PodRef},
    tokens::{TokenReaper, TokenStore},
};

/// A pass is safe to cancel, so a shutdown waits only long enough for a revoke that has been sent to finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// A pass ends by itself when its budget runs out. The driver allows it this much more.
const AFTER_THE_BUDGET: Duration = Duration::from_secs(30);

/// A key of the driver's work queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum ReaperKey {
    Sweep,
    Owner(PodRef),
}

struct Reaping<S, P> {
    reaper: TokenReaper<S, P>,
    queue: mpsc::UnboundedSender<ReaperKey>,
    /// Whether a sweep is already queued, or being tried again, because something failed.
    sweep_is_retrying: AtomicBool,
}

impl Operator {
    /// A reaper of the things in `store` that were made for objects of the kind `K`, with an inventory
    /// of those objects. [The manual](crate::guide::owners) has a recipe.
    pub fn reaper_for<K, S>(&self, store: S) -> TokenReaper<S, Owners<K>>
    where
        K: Object<DynamicType: Default>,
        S: TokenStore,
    {
        TokenReaper::new(store, Owners::builder(self).start())
    }

    /// Makes [`run`](Self::run) drive `reaper`, while this replica holds the Lease.
    ///
    /// The reaper checks every token (a *sweep*) at the start and then every minute. In between, it checks the tokens
    /// of each pod or other owner that goes away, and again when their grace period ends. A sweep that fails is logged
    /// and tried again with a backoff. Tokens that are kept for lack of proof are logged too.
    ///
    /// ```no_run
    /// # use kube_steady::{Operator, tokens::TokenStore};
    /// # async fn run(operator: Operator, store: impl TokenStore + 'static) -> kube_steady::Result<()> {
    /// operator.reap(operator.reaper(store));
    /// operator.run().await
    /// # }
    /// ```
    pub fn reap<S, P>(&self, reaper: TokenReaper<S, P>)
    where
        S: TokenStore + 'static,
        P: PodInventory + 'static,
    {
        self.require(reaper.required_access());
        let lease = self.gate();
        let departures = reaper.inventory().cluster().map(ClusterHandle::departures);
        let departures = stream::iter(departures)
            .flatten()
            .filter(move |_| future::ready(lease.readiness().check().is_ok()))
            .map(ReaperKey::Owner);
        let name = match reaper.kind() {
            kind if kind.is_pod() => "tokens".to_owned(),
            kind => format!("tokens-of-{kind}"),
        };
        let timeout = reaper.longest_call().saturating_add(AFTER_THE_BUDGET);

        let (queue, queued) = mpsc::unbounded();
        let reaping = Arc::new(Reaping {
            reaper,
            queue,
            sweep_is_retrying: AtomicBool::new(false),
        });
        let driver = Driver::for_keys(stream::iter([ReaperKey::Sweep]))
            .name(name)
            .trigger(departures)
            .trigger(queued)
            .depends_on(reaping.clone())
            // Passes that run together share one list of tokens, so a limit would cost more lists.
            .concurrency(0)
            .timeout(timeout)
            .drain_timeout(DRAIN_TIMEOUT);
        self.drive(driver, reconcile, reaping);
    }
}

async fn reconcile<S: TokenStore, P: PodInventory>(
    key: ReaperKey,
    reaping: Arc<Reaping<S, P>>,
) -> Result<Action> {
    let Reaping {
        reaper,
        queue,
        sweep_is_retrying,
    } = &*reaping;
    let ReaperKey::Owner(owner) = key else {
        let result = reaper.sweep().await;
        sweep_is_retrying.store(result.is_err(), Relaxed);
        return Ok(result?.action());
    };
    match reaper.reconcile(owner.namespace(), owner.name()).await {
        Ok(report) => Ok(report.action()),
        Err(error) => {
            tracing::debug!(%owner, "left to the sweep: {error}");
            if !sweep_is_retrying.swap(true, Relaxed) {
                // This fails only if the driver has been dropped, and then no sweep is needed.
                let _ = queue.unbounded_send(ReaperKey::Sweep);
            }
            // A token of this name from another source may be in its grace period.
            let due = error.report().and_then(Report::requeue_after);
            Ok(due.map_or_else(Action::await_change, Action::requeue))
        }
    }
}

/// The driver waits for the inventory's first sync, and tries again at once when it recovers.
impl<S: TokenStore, P: PodInventory> ReadinessGate for Reaping<S, P> {
    delegate_gate!(self => self.reaper.inventory());
}
