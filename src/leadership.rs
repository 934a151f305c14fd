//! One writer among replicas, on a `coordination.k8s.io` Lease.
//!
//! ```no_run
//! use kube_steady::{leadership::Leadership, pods::Pods, tokens::{TokenReaper, TokenStore}};
//!
//! # async fn run(client: kube::Client, store: impl TokenStore) -> kube_steady::Result<()> {
//! let leadership = Leadership::builder(client.clone(), "ops", "my-operator").start();
//! let pods = Pods::builder(client).start(); // a standby keeps it warm
//! let reaper = TokenReaper::new(store, pods).gate(leadership.clone());
//! // ... reconcile until SIGTERM, and then hand over at once:
//! leadership.release().await
//! # }
//! ```
//!
//! # What a Lease cannot promise
//!
//! A Lease is not a lock on the data. A leader can pass its check, be paused, and send its write
//! after another replica has taken over. A write that was sent in time can also be applied late.
//! The reconcilers stay safe in these cases because each write is conditional, not because of the
//! Lease.
//!
//! The timing also assumes that the replicas' monotonic clocks run at nearly the same rate, and
//! keep running. The clock of a suspended machine may stop.

mod campaign;
pub(crate) mod shard;
mod state;

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::{
    sync::{mpsc, oneshot},
    task::AbortHandle,
};

use self::{campaign::Campaign, state::LeaderState};
use crate::{
    Access, Context, Error, ReadinessGate, Result,
    gate::Readiness,
    internal::{
        client::{Endpoint, ResourceClient},
        names,
    },
};

/// A [`ReadinessGate`] that is open while this replica holds a Lease, and
/// [`Standby`](crate::gate::State::Standby) while another does.
///
/// The election follows client-go's rules, so a Go replica can share the Lease. A replica stops
/// being the leader when its last renewal is older than the renew deadline. That is measured on the
/// replica's own monotonic clock, and holds even if the renewal task does not get to run. The
/// replica then campaigns again, where client-go would exit. Each unbroken stretch of leadership is
/// a separate [term](Readiness::in_term).
///
/// Clones share one task, which stops when the last clone is dropped. Dropping does not release the
/// Lease.
#[derive(Clone)]
#[doc(alias("LeaderElection", "LeaderElector", "LeaseLock"))]
pub struct Leadership(Arc<Inner>);

struct Inner {
    state: Arc<LeaderState>,
    identity: String,
    access: Vec<Access>,
    releases: mpsc::UnboundedSender<oneshot::Sender<Result<()>>>,
    task: Option<AbortHandle>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

/// Sets up [`Leadership`].
#[must_use = "there is no campaign until start()"]
pub struct LeadershipBuilder {
    context: Context,
    settings: LeaseSettings,
}

#[derive(Clone, Debug)]
struct LeaseSettings {
    namespace: String,
    name: String,
    identity: String,
    lease_duration: Duration,
    renew_deadline: Duration,
    retry_period: Duration,
}

impl LeaseSettings {
    fn check(&self) -> Result<()> {
        names::namespace(&self.namespace)?;
        names::subdomain("Lease name", &self.name)?;
        if self.identity.is_empty() {
            return Err(Error::invalid(
                "invalid identity: it is empty, and an empty holder means that a Lease is free",
            ));
        }
        let Self {
            lease_duration,
            renew_deadline,
            retry_period,
            ..
        } = *self;
        let ordered = lease_duration > renew_deadline
            && renew_deadline > retry_period.saturating_add(retry_period / 5);
        if !ordered || retry_period.is_zero() || lease_duration > Duration::from_secs(86_400) {
            return Err(Error::invalid(format!(
                "invalid Lease timing: expected 24h >= lease duration ({lease_duration:?}) > \
                 renew deadline ({renew_deadline:?}) > 1.2 x retry period ({retry_period:?}) > 0"
            )));
        }
        Ok(())
    }

    /// The permissions needed to hold a Lease that already exists.
    fn holding_access(&self) -> Access {
        Access::to::<Lease>(["get", "update"])
            .within(&self.namespace)
            .named(&self.name)
    }

    /// All the permissions. `create` is separate, because RBAC cannot limit it to a name.
    fn access(&self) -> Vec<Access> {
        vec![
            Access::to::<Lease>(["create"]).within(&self.namespace),
            self.holding_access(),
        ]
    }
}

impl LeadershipBuilder {
    /// The name under which this replica holds the Lease. Each replica must have a different name.
    /// The default is `HOSTNAME`, which in a pod is the pod's name, followed by a random suffix.
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.settings.identity = identity.into();
        self
    }

    /// How long other replicas wait, after the last renewal that they saw, before they take over:
    /// 15 s by default. The Lease stores the duration in whole seconds, rounded up.
    pub fn lease_duration(mut self, duration: Duration) -> Self {
        self.settings.lease_duration = duration;
        self
    }

    /// How long a replica remains the leader after sending its last successful renewal: 10 s by
    /// default.
    pub fn renew_deadline(mut self, deadline: Duration) -> Self {
        self.settings.renew_deadline = deadline;
        self
    }

    /// The time between tries to renew or acquire: 2 s by default, with jitter for a standby.
    pub fn retry_period(mut self, period: Duration) -> Self {
        self.settings.retry_period = period;
        self
    }

    /// Moves the campaign into an operator's context, whose caches list again in each new term.
    #[cfg(feature = "operator")]
    pub(crate) fn within(self, context: Context) -> Self {
        Self { context, ..self }
    }

    /// Starts the campaign on the current tokio runtime, and returns at once. Bad input fails the
    /// gate with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(self) -> Leadership {
        let Self { context, settings } = self;
        let state = Arc::new(LeaderState::new(
            format!("lease/{}", settings.name),
            context.clone(),
        ));
        let (releases, requests) = mpsc::unbounded_channel();
        let identity = settings.identity.clone();
        let access = settings.access();
        let task = match settings.check().and_then(|()| current_runtime()) {
            Ok(runtime) => {
                // A request that hangs must leave time for a second request before the renew
                // deadline.
                let api = ResourceClient::new(&context, Endpoint::of::<Lease>(&()))
                    .with_timeout(settings.renew_deadline / 2);
                let campaign = Campaign::new(api, settings, state.clone());
                Some(runtime.spawn(campaign.run(requests)).abort_handle())
            }
            Err(error) => {
                state.set(Readiness::failed(error));
                None
            }
        };
        Leadership(Arc::new(Inner {
            state,
            identity,
            access,
            releases,
            task,
        }))
    }
}

fn current_runtime() -> Result<tokio::runtime::Handle> {
    tokio::runtime::Handle::try_current()
        .map_err(|_| Error::invalid("leadership must be started inside a tokio runtime"))
}

impl Leadership {
    /// Begins a campaign for the Lease of this namespace and name, which is created if need be. In a
    /// dry run the Lease is left alone, and the gate is open.
    pub fn builder(
        context: impl Into<Context>,
        namespace: impl Into<String>,
        name: impl Into<String>,
    ) -> LeadershipBuilder {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "replica".into());
        // `fastrand` would not do: it seeds from the clock and the thread, which two replicas can share.
        let suffix = RandomState::new().hash_one(());
        let settings = LeaseSettings {
            namespace: namespace.into(),
            name: name.into(),
            identity: format!("{host}_{suffix:016x}"),
            lease_duration: Duration::from_secs(15),
            renew_deadline: Duration::from_secs(10),
            retry_period: Duration::from_secs(2),
        };
        LeadershipBuilder {
            context: context.into(),
            settings,
        }
    }

    /// The name under which this replica holds the Lease.
    pub fn identity(&self) -> &str {
        &self.0.identity
    }

    /// Closes the gate permanently. If this replica holds the Lease, it releases the Lease, so that
    /// a standby need not wait for the Lease to expire. Stop your reconcilers first. The call takes
    /// 2 s at most.
    ///
    /// # Errors
    ///
    /// An error if the Lease could not be written. The gate is closed anyway, and the Lease
    /// expires.
    pub async fn release(&self) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        // If the task has ended or never started, there is nothing to release.
        drop(self.0.releases.send(reply));
        outcome.await.unwrap_or(Ok(()))
    }

    /// The permissions that the election needs: `create` on Leases in the namespace (unless the
    /// Lease exists), and `get` and `update` on this Lease.
    pub fn required_access(&self) -> Vec<Access> {
        self.0.access.clone()
    }
}

impl ReadinessGate for Leadership {
    fn readiness(&self) -> Readiness {
        self.0.state.get()
    }

    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        self.0.state.changed()
    }

    fn contexts(&self) -> Vec<Context> {
        vec![self.0.state.context.clone()]
    }
}

impl fmt::Debug for Leadership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leadership")
            .field("identity", &self.identity())
            .field("state", &self.readiness().state())
            .finish()
    }
}

impl fmt::Debug for LeadershipBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LeadershipBuilder")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
