//! The reaper: its settings, and the three ways to call it.

mod revoke;
mod run;

use std::{fmt, sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tracing::Instrument;

use self::run::Run;
use super::{
    Token, TokenStore, history::History, single_flight::SingleFlight,
    wrong_cluster::WrongClusterCheck,
};
use crate::{
    Access, ReadinessGate, Report, Result,
    gate::Controls,
    internal::pass::{Extent, Pass},
    pods::PodInventory,
};

/// Revokes the tokens of pods that are gone. See the [module](super) for an example.
///
/// A token is revoked only when a live read, begun after the token was listed, shows that no pod
/// has its pod's name, or that the pod of that name has another UID. On any doubt it is kept.
///
/// Build one and share it: it remembers grace periods, and calls that overlap share their work.
/// No call acts on a token list that began before the call did. Every call is cancel-safe.
#[doc(alias = "garbage collector", alias = "cleanup", alias = "orphan")]
pub struct TokenReaper<S, P> {
    store: S,
    pods: P,
    controls: Controls,
    grace: Duration,
    budget: Duration,
    concurrency: usize,
    max_revokes: usize,
    /// `None` if the user trusts the cluster.
    wrong_cluster: Option<WrongClusterCheck>,
    /// One permit for each read or revoke that may be in flight, over all calls.
    in_flight: Semaphore,
    lists: SingleFlight<Arc<Vec<Token>>>,
    history: History,
}

impl<S: TokenStore, P: PodInventory> TokenReaper<S, P> {
    /// A reaper of the tokens in `store`, whose pods `pods` knows about. The reaper has the
    /// [`Context`](crate::Context) of `pods`, and so its operator's Lease and dry run.
    pub fn new(store: S, pods: P) -> Self {
        const CONCURRENCY: usize = 16;
        Self {
            store,
            controls: Controls::of(pods.contexts()),
            pods,
            grace: Duration::from_secs(30),
            budget: Duration::from_secs(60),
            concurrency: CONCURRENCY,
            max_revokes: usize::MAX,
            wrong_cluster: Some(WrongClusterCheck::default()),
            in_flight: Semaphore::new(CONCURRENCY),
            lists: SingleFlight::new(),
            history: History::default(),
        }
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

    /// How long a token outlives its pod: 30 s by default, since a force-deleted pod may still run.
    /// It counts on the monotonic clock from when the pod was first confirmed gone, and starts over
    /// if the process does.
    #[doc(alias = "grace_period")]
    #[must_use]
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// How long one call may take: a minute by default. What it does not reach is
    /// [deferred](crate::Reason::Deferred), and comes first in the next.
    #[doc(alias = "timeout", alias = "deadline")]
    #[must_use]
    pub fn budget(mut self, budget: Duration) -> Self {
        self.budget = budget;
        self
    }

    /// How many reads and revokes may be in flight, over all calls: 16 by default, and at least 1.
    #[must_use]
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.concurrency = limit.clamp(1, Semaphore::MAX_PERMITS);
        self.in_flight = Semaphore::new(self.concurrency);
        self
    }

    /// How many tokens one call may revoke. There is no cap by default.
    #[must_use]
    pub fn max_revokes(mut self, cap: usize) -> Self {
        self.max_revokes = cap;
        self
    }

    /// Turns off the check for the wrong cluster.
    ///
    /// With another cluster's kubeconfig every pod looks gone. So when tokens name ten pods or
    /// more, and the inventory has or has seen fewer than one in twenty of them, calls return
    /// [`Halted`](crate::ErrorKind::Halted) and revoke nothing. That is a heuristic: it also stops
    /// a reaper that was down while everything was scaled to zero, and it misses a small mistake.
    /// [`PodsBuilder::cluster_uid`](crate::pods::PodsBuilder::cluster_uid) is exact, and does not
    /// turn this check off, which also catches the tokens of another cluster.
    #[must_use]
    pub fn trust_cluster(mut self, trust: bool) -> Self {
        if trust {
            self.wrong_cluster = None;
        } else {
            self.wrong_cluster.get_or_insert_default();
        }
        self
    }

    /// Judges every token. Sweep at start-up and then regularly, as [`Report::action`] asks: a pod
    /// can go while nobody watches, and can log in for some seconds after its deletion.
    ///
    /// # Errors
    ///
    /// The worst failure of the pass, which first does all it can in the healthy namespaces. The
    /// tokens that a failure concerns are kept, and [`Error::report`](crate::Error::report) lists
    /// them.
    #[doc(alias = "resync", alias = "reconcile_all")]
    pub async fn sweep(&self) -> Result<Report> {
        self.pass(Extent::All).await
    }

    /// Judges the tokens of one namespace.
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile_namespace(&self, namespace: &str) -> Result<Report> {
        self.pass(Extent::Namespace(namespace)).await
    }

    /// Judges the tokens of the pods that have or had this name. It is cheap enough for every pod
    /// event, since calls share token lists. The pause after a list is nine times as long as the
    /// list took: at least 125 ms, and at most 10 s or a quarter of the [`budget`](Self::budget).
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile(&self, namespace: &str, name: &str) -> Result<Report> {
        self.pass(Extent::Object(namespace, name)).await
    }

    /// The Kubernetes rights that the reaper needs: those of its inventory.
    pub fn required_access(&self) -> Vec<Access> {
        self.pods.required_access()
    }

    async fn pass(&self, scope: Extent<'_>) -> Result<Report> {
        let mut pass = Pass::begin("tokens", scope, &self.controls);
        // The future is large, and boxing it keeps the caller's own small.
        let run = Box::pin(Run::new(self, scope, &mut pass.report).run());
        let result = run.instrument(pass.span.clone()).await;
        pass.end(result)
    }
}

impl<S, P> fmt::Debug for TokenReaper<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenReaper")
            .field("controls", &self.controls)
            .field("grace", &self.grace)
            .finish_non_exhaustive()
    }
}
