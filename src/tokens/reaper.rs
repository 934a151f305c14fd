//! The reaper: its settings, and the three ways to call it.

mod candidates;
mod revoke;
mod run;

use std::{fmt, sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tracing::Instrument;

use self::run::ReaperPass;
use super::{Token, TokenStore, history::TokenHistory, proof::Proof, single_flight::SingleFlight};
use crate::{
    Access, ReadinessGate, Report, Result,
    gate::Controls,
    internal::pass::{Extent, Pass},
    pods::{GroupKind, PodInventory},
};

/// Revokes the tokens of pods that are gone. See the [module](super) for an example.
///
/// A token is revoked only when a live read, begun after the token was listed, shows that its pod
/// is gone: either no pod has that name, or the pod of that name has another UID. The reaper also
/// needs [proof](crate::guide::tokens#proof-of-the-cluster) that the token belongs to this cluster.
/// After any error the token is kept.
///
/// With an inventory of [`Owners`](crate::pods::Owners), the reaper does the same for external
/// objects that were made for Kubernetes objects of another kind. One rule differs: an external
/// object is kept while any object has its owner's name, whatever the UID.
///
/// Build one reaper and share it: the reaper remembers grace periods, and concurrent calls share
/// their work. No call acts on a token list that began before the call did. Every call is
/// cancel-safe.
#[doc(alias = "garbage collector", alias = "cleanup", alias = "orphan")]
pub struct TokenReaper<S, P> {
    store: S,
    pods: P,
    controls: Controls,
    grace: Duration,
    budget: Duration,
    concurrency: usize,
    max_revokes: usize,
    /// `None` after `trust_cluster(true)`.
    proof: Option<Proof>,
    /// One permit for each read or revoke that may be in flight, over all calls.
    in_flight: Semaphore,
    lists: SingleFlight<Arc<Vec<Token>>>,
    history: TokenHistory,
}

impl<S: TokenStore, P: PodInventory> TokenReaper<S, P> {
    /// A reaper of the tokens in `store`. It asks `pods` whether their pods exist. The reaper uses
    /// the [`Context`](crate::Context) of `pods`, and so follows that operator's Lease and dry run.
    pub fn new(store: S, pods: P) -> Self {
        const CONCURRENCY: usize = 16;
        let has_pods = pods.cluster().is_none_or(|cluster| cluster.kind.is_pod());
        Self {
            store,
            controls: Controls::of(pods.contexts()),
            pods,
            grace: Duration::from_secs(if has_pods { 30 } else { 3600 }),
            budget: Duration::from_secs(60),
            concurrency: CONCURRENCY,
            max_revokes: usize::MAX,
            proof: Some(Proof::default()),
            in_flight: Semaphore::new(CONCURRENCY),
            lists: SingleFlight::new(),
            history: TokenHistory::default(),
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
    /// For an owner of another kind the default is an hour, since that owner may be restored from a backup.
    /// The period is measured on the monotonic clock from when the pod was first confirmed gone,
    /// and starts again if the process restarts.
    #[doc(alias = "grace_period")]
    #[must_use]
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// How long one call may take: a minute by default. The tokens that a call has no time for are
    /// [deferred](crate::Reason::Deferred), and the next call handles them first.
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

    /// With `true`, skips the [proof](crate::guide::tokens#proof-of-the-cluster) that a token
    /// belongs to this cluster. A reaper with another cluster's kubeconfig or auth method then
    /// revokes the tokens of running pods. A token whose [`Owner`](crate::pods::Owner) records
    /// another cluster is still kept.
    #[must_use]
    pub fn trust_cluster(mut self, trust: bool) -> Self {
        self.proof = (!trust).then(Proof::default);
        self
    }

    /// Checks every token. Sweep at start-up and then regularly, as [`Report::action`] asks. A pod
    /// can be deleted while the reaper is down, and can log in for some seconds after its deletion.
    ///
    /// # Errors
    ///
    /// The worst failure of the pass. The pass first does all it can in the healthy namespaces. The
    /// tokens that a failure affects are kept, and [`Error::report`](crate::Error::report) lists
    /// them.
    #[doc(alias = "resync", alias = "reconcile_all")]
    pub async fn sweep(&self) -> Result<Report> {
        self.pass(Extent::All).await
    }

    /// Checks the tokens of one namespace.
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile_namespace(&self, namespace: &str) -> Result<Report> {
        self.pass(Extent::Namespace(namespace)).await
    }

    /// Checks the tokens of the pods that have or had this name. This is cheap enough to call for
    /// every pod event, since calls share token lists. For a cluster-scoped owner, `namespace` is
    /// empty.
    ///
    /// A call may have to wait, because the reaper pauses between token lists. The pause is nine
    /// times as long as the last list took: at least 125 ms, and at most 10 s or a quarter of the
    /// [`budget`](Self::budget).
    ///
    /// # Errors
    ///
    /// As [`sweep`](Self::sweep); [`Invalid`](crate::ErrorKind::Invalid) for a bad name.
    pub async fn reconcile(&self, namespace: &str, name: &str) -> Result<Report> {
        self.pass(Extent::Object(namespace, name)).await
    }

    /// The Kubernetes permissions that the reaper needs: those of its inventory.
    pub fn required_access(&self) -> Vec<Access> {
        self.pods.required_access()
    }

    /// The inventory that the reaper was made with.
    pub fn inventory(&self) -> &P {
        &self.pods
    }

    /// The kind of the owners.
    pub(crate) fn kind(&self) -> GroupKind {
        let cluster = self.pods.cluster();
        cluster.map_or_else(GroupKind::pod, |cluster| cluster.kind.clone())
    }

    /// No call takes longer than this.
    #[cfg(feature = "operator")]
    pub(crate) fn longest_call(&self) -> Duration {
        self.budget
    }

    async fn pass(&self, scope: Extent<'_>) -> Result<Report> {
        let mut pass = Pass::begin("tokens", scope, &self.controls);
        // The future is large, and boxing it keeps the caller's future small.
        let run = Box::pin(ReaperPass::new(self, scope, &mut pass.report).run());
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
