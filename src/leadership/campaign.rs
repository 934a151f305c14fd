//! The task that acquires, renews and releases the Lease.
//!
//! The task repeats steps 1 to 5 once per retry period:
//!
//! 1. If this replica leads, renew the Lease from the version that it last wrote. Unless that write
//!    conflicts, skip to step 5.
//! 2. Read the Lease. After the first read, check that this replica may also update the Lease.
//! 3. If another replica holds the Lease, and its record changed less than a lease duration ago,
//!    stay a standby. Warn if that leader works in other namespaces (`shard.rs`).
//! 4. Otherwise write this replica into the Lease, on condition that the Lease is unchanged.
//! 5. Publish the result as the state of the gate (`state.rs`). A leader's gate is open until the
//!    renew deadline, counted from when the write was sent.
//! 6. On a call of `release`, stop the loop, close the gate, and then free the Lease.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{LeaseSettings, shard::Shard, state::LeaderState};
use crate::{
    Error, ErrorKind, Result,
    error::Signal,
    gate::{Readiness, State},
    internal::{
        client::{ResourceClient, Shape, access_retry::MAX_ACCESS_RETRY},
        deadline,
    },
    preflight::check_permissions,
};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Campaign {
    api: ResourceClient,
    settings: LeaseSettings,
    state: Arc<LeaderState>,
    observed: Option<ObservedLease>,
    leads_until: Option<Instant>,
    /// Whether a write of ours may have been applied, even if we got no response.
    may_hold: bool,
    permissions_checked: bool,
    /// Since when every attempt has been denied by an API server whose `/readyz` did not confirm
    /// that it had finished starting.
    denied_since: Option<Instant>,
    released: bool,
    /// An operator's namespaces. A campaign outside an operator does not know them.
    shard: Option<Shard>,
    /// The last leader that we warned about for working in other namespaces.
    reported_leader: Option<String>,
}

struct ObservedLease {
    lease: Lease,
    /// When this replica last saw the Lease's spec change. The timestamps in the spec come from
    /// other machines' clocks, and are never compared with our clock.
    since: Instant,
}

impl Drop for Campaign {
    fn drop(&mut self) {
        if !self.released {
            let message = format!("the task of {} has ended", self.state.name);
            self.state
                .set(Readiness::failed(Error::new(ErrorKind::Stopped, message)));
        }
    }
}

impl Campaign {
    pub(super) fn new(
        api: ResourceClient,
        settings: LeaseSettings,
        state: Arc<LeaderState>,
    ) -> Self {
        let context = &api.context;
        Self {
            shard: context
                .name()
                .map(|_| Shard::new(&settings.identity, context.namespaces())),
            reported_leader: None,
            api,
            settings,
            state,
            observed: None,
            leads_until: None,
            may_hold: false,
            permissions_checked: false,
            denied_since: None,
            released: false,
        }
    }

    pub(super) async fn run(
        mut self,
        mut releases: mpsc::UnboundedReceiver<oneshot::Sender<Result<()>>>,
    ) {
        let state = self.state.clone();
        let reply = tokio::select! {
            reply = releases.recv() => reply,
            never = self.campaign() => match never {},
            never = state.announce_lapses() => match never {},
        };
        let Some(reply) = reply else { return };
        // The gate closes first: once the Lease is free, another replica may write.
        self.released = true;
        state.set(Readiness::standby());
        let outcome = deadline::before(deadline::after(RELEASE_TIMEOUT), self.release()).await;
        let outcome = outcome.unwrap_or_else(|| {
            let message = format!("cannot release {}: no answer in time", state.name);
            Err(Error::new(ErrorKind::Timeout, message))
        });
        // The caller may have stopped waiting.
        let _ = reply.send(outcome);
    }

    async fn campaign(&mut self) -> Infallible {
        loop {
            let outcome = self.attempt().await;
            let outcome = self.retry_unconfirmed_denial(outcome);
            let readiness = self.readiness_after(outcome);
            let mut pause = self.settings.retry_period;
            if !readiness.state().is_open() {
                // Standbys spread their tries by client-go's jitter.
                pause = pause.mul_f32(1.0 + 1.2 * fastrand::f32());
            }
            self.state.set(readiness);
            tokio::time::sleep(pause).await;
        }
    }

    /// Treats a denial as transient while the API server may still be starting. Other requests
    /// retry such a denial themselves before they report it. A request for the Lease has too short
    /// a timeout for that, so here the retries span several attempts.
    fn retry_unconfirmed_denial(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(denial) if denial.signal() == Some(Signal::Unconfirmed) => {
                let since = self.denied_since.get_or_insert_with(Instant::now);
                if since.elapsed() >= MAX_ACCESS_RETRY {
                    return Err(denial);
                }
                Err(denial.recast(ErrorKind::Unavailable, "the API server may be starting"))
            }
            outcome => {
                self.denied_since = None;
                outcome
            }
        }
    }

    fn readiness_after(&mut self, outcome: Result<()>) -> Readiness {
        self.leads_until = self.leads_until.filter(|until| *until > Instant::now());
        let contact = outcome.is_ok().then(SystemTime::now);
        let readiness = match (outcome, self.leads_until) {
            (Ok(()), Some(until)) => Readiness::ready().until(until.into_std()),
            // The Lease is ours until the renew deadline, whatever the error. A 401 may be only an
            // outage of the authenticator. A 403 is the exception: it has been confirmed, so the
            // gate fails at once and a person hears of it.
            (Err(error), Some(until)) if error.kind() != ErrorKind::Forbidden => {
                Readiness::degraded(error).until(until.into_std())
            }
            (Err(error), _) if error.is_fatal() => {
                self.leads_until = None;
                Readiness::failed(error.only_missing(self.settings.access()))
            }
            (outcome, _) => Readiness::new(State::Standby, outcome.err()),
        };
        readiness.with_last_contact(contact)
    }

    async fn attempt(&mut self) -> Result<()> {
        // A dry run must not hold the Lease, since that would keep a real replica from working.
        if self.api.context.is_dry_run() {
            self.leads_until = Some(deadline::after(self.settings.renew_deadline));
            return Ok(());
        }
        // A leader has the latest version, and needs no read.
        if self.leads_until.is_some()
            && let Some(observed) = &self.observed
        {
            match self.write(observed.lease.clone()).await {
                Err(error) if error.is_race() => {}
                renewed => return renewed,
            }
        }
        let found = self.read().await?;
        if let Some(lease) = &found {
            self.observe(lease.clone());
        }
        // The permission check is made only once, so it comes after a read has shown that the
        // server is reachable.
        self.check_lease_permissions().await?;
        // This is true even if the Lease was just deleted, since its holder does not know that yet.
        if self.is_held_by_another() {
            self.warn_of_another_shard();
            self.leads_until = None;
            return Ok(());
        }
        let written = self.write(found.unwrap_or_else(|| self.blank())).await;
        if written.as_ref().is_err_and(Error::is_race) {
            self.leads_until = None;
        }
        written
    }

    /// Checks that this replica may update the Lease. A standby never writes, so it would otherwise
    /// discover a missing permission only when it has to take over.
    async fn check_lease_permissions(&mut self) -> Result<()> {
        if self.permissions_checked {
            return Ok(());
        }
        let check = check_permissions(&self.api.context, vec![self.settings.holding_access()]);
        let outcome = deadline::before(deadline::after(self.settings.renew_deadline), check).await;
        // Any other failure is ignored, so that the campaign also works where access reviews are
        // unavailable.
        if let Some(Err(error)) = outcome
            && error
                .missing_access()
                .iter()
                .any(|it| it.resource() == "leases")
        {
            return Err(error);
        }
        self.permissions_checked = true;
        Ok(())
    }

    async fn read(&self) -> Result<Option<Lease>> {
        let LeaseSettings {
            namespace, name, ..
        } = &self.settings;
        self.api.get(Some(namespace), name, Shape::Whole).await
    }

    fn observe(&mut self, lease: Lease) {
        let since = match &self.observed {
            Some(observed) if observed.lease.spec == lease.spec => observed.since,
            _ => Instant::now(),
        };
        self.observed = Some(ObservedLease { lease, since });
    }

    fn is_held_by_another(&self) -> bool {
        let Some(ObservedLease { lease, since }) = &self.observed else {
            return false;
        };
        let Some(spec) = &lease.spec else {
            return false;
        };
        let seconds = spec.lease_duration_seconds.unwrap_or_default();
        let duration = Duration::from_secs(seconds.try_into().unwrap_or_default());
        let is_held = spec
            .holder_identity
            .as_ref()
            .is_some_and(|it| !it.is_empty());
        is_held && !self.is_ours(spec) && since.elapsed() < duration
    }

    fn warn_of_another_shard(&mut self) {
        let both = self.shard.as_ref().zip(self.observed.as_ref());
        let leader = both.and_then(|(shard, observed)| shard.other_leader(&observed.lease));
        if leader.is_some() && leader != self.reported_leader {
            tracing::warn!(
                gate = self.state.name,
                leader,
                "the leader works in other namespaces than this replica, so this replica's \
                 namespaces may be unattended; if the two are shards, give each a Lease of its own"
            );
        }
        self.reported_leader = leader;
    }

    fn is_ours(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.settings.identity)
    }

    fn blank(&self) -> Lease {
        let mut lease = Lease::default();
        lease.metadata.namespace = Some(self.settings.namespace.clone());
        lease.metadata.name = Some(self.settings.name.clone());
        lease
    }

    /// Acquires or renews the Lease.
    async fn write(&mut self, mut lease: Lease) -> Result<()> {
        let exists = lease.metadata.uid.is_some();
        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        if !self.is_ours(spec) {
            spec.holder_identity = Some(self.settings.identity.clone());
            spec.acquire_time.clone_from(&now);
            let transitions = spec.lease_transitions.unwrap_or_default();
            spec.lease_transitions = Some(transitions.saturating_add(exists.into()));
        }
        spec.renew_time = now;
        let seconds = self
            .settings
            .lease_duration
            .as_nanos()
            .div_ceil(1_000_000_000);
        spec.lease_duration_seconds = seconds.try_into().ok();

        if let Some(shard) = &self.shard {
            shard.write_to(&mut lease);
        }
        // The deadline counts from the send: no other replica can have seen this renewal any earlier.
        let until = deadline::after(self.settings.renew_deadline);
        self.may_hold = true;
        let written = if exists {
            self.api.replace(&lease).await?
        } else {
            self.api.create(&lease).await?
        };
        self.observe(written);
        self.leads_until = Some(until);
        Ok(())
    }

    async fn release(&self) -> Result<()> {
        if !self.may_hold {
            return Ok(());
        }
        loop {
            let Some(mut lease) = self.read().await? else {
                return Ok(());
            };
            let Some(spec) = lease.spec.as_mut().filter(|spec| self.is_ours(spec)) else {
                return Ok(());
            };
            // This is what client-go writes for a free Lease.
            spec.holder_identity = Some(String::new());
            spec.lease_duration_seconds = Some(1);
            spec.renew_time = Some(MicroTime(Timestamp::now()));
            spec.acquire_time.clone_from(&spec.renew_time);
            match self.api.replace(&lease).await {
                // A renewal of ours that was still in flight has been applied, so read the Lease
                // again.
                Err(error) if error.is_race() => {}
                released => return released.map(drop),
            }
        }
    }
}
