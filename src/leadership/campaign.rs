//! The task that acquires, renews and releases the Lease.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::BoxFuture;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};

use super::Terms;
use crate::{
    Error, ErrorKind, Result,
    gate::{Permit, Readiness, State, next_change},
    internal::{
        client::{ResourceClient, Shape},
        deadline, telemetry,
    },
    preflight,
};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// The gate's state, shared between the task and the handles.
pub(super) struct Standing {
    name: String,
    readiness: watch::Sender<Readiness>,
}

impl Standing {
    pub(super) fn new(name: String) -> Self {
        Self {
            name,
            readiness: watch::Sender::new(Readiness::syncing().after(None)),
        }
    }

    /// The clock is read here, so that leadership ends on time even if the task never runs again.
    pub(super) fn get(&self) -> Readiness {
        let readiness = self.readiness.borrow().clone();
        match readiness.check() {
            Err(lapsed) if readiness.state().is_open() => {
                Readiness::new(State::Standby, Some(lapsed))
                    .with_last_contact(readiness.last_contact())
            }
            _ => readiness,
        }
    }

    pub(super) fn changed(&self) -> BoxFuture<'static, ()> {
        next_change(&self.readiness)
    }

    pub(super) fn set(&self, next: Readiness) {
        let (gate, state, error) = (
            &self.name,
            next.state().as_str(),
            next.cause().map(Error::to_string),
        );
        let failed = next.state() == State::Failed
            && next
                .cause()
                .is_some_and(|it| it.kind() != ErrorKind::Stopped);
        let news = self.readiness.send_if_modified(|now| {
            // A leader whose term had lapsed unannounced is news when it leads again.
            let news = !next.same_as(now) || (now.state().is_open() && now.check().is_err());
            let contact = next.last_contact().or(now.last_contact());
            *now = next.after(Some(now)).with_last_contact(contact);
            news
        });
        match news {
            true if failed => tracing::error!(gate, state, error, "gate changed"),
            true => tracing::info!(gate, state, error, "gate changed"),
            false => {}
        }
        telemetry::gate(gate, || self.get());
    }
}

pub(super) struct Campaign {
    live: ResourceClient,
    terms: Terms,
    standing: Arc<Standing>,
    /// The Lease as last seen, and when its record was last seen to change. The times in the record
    /// are from other machines' clocks, and are never compared with ours.
    seen: Option<(Lease, Instant)>,
    leads_until: Option<Instant>,
    /// Whether a write of ours may have gone through, answered or not.
    may_hold: bool,
    rights_checked: bool,
    released: bool,
}

impl Drop for Campaign {
    fn drop(&mut self) {
        if !self.released {
            let cause = Error::new(
                ErrorKind::Stopped,
                format!("the task of {} has ended", self.standing.name),
            );
            self.standing.set(Readiness::failed(cause));
        }
    }
}

impl Campaign {
    pub(super) fn new(live: ResourceClient, terms: Terms, standing: Arc<Standing>) -> Self {
        Self {
            live,
            terms,
            standing,
            seen: None,
            leads_until: None,
            may_hold: false,
            rights_checked: false,
            released: false,
        }
    }

    pub(super) async fn run(
        mut self,
        mut releases: mpsc::UnboundedReceiver<oneshot::Sender<Result<()>>>,
    ) {
        let standing = self.standing.clone();
        let reply = tokio::select! {
            reply = releases.recv() => reply,
            never = self.campaign() => match never {},
            never = announce_lapses(&standing) => match never {},
        };
        let Some(reply) = reply else { return };
        self.released = true;
        standing.set(Readiness::standby());
        let late = || {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("cannot release {}: no answer in time", standing.name),
            ))
        };
        drop(
            reply.send(
                deadline::before(deadline::after(RELEASE_TIMEOUT), self.release())
                    .await
                    .unwrap_or_else(late),
            ),
        );
    }

    async fn campaign(&mut self) -> std::convert::Infallible {
        loop {
            let outcome = self.attempt().await;
            let readiness = self.readiness_after(outcome);
            let jitter = if readiness.state().is_open() {
                0.0
            } else {
                1.2 * fastrand::f32()
            };
            self.standing.set(readiness);
            tokio::time::sleep(self.terms.retry_period.mul_f32(1.0 + jitter)).await;
        }
    }

    fn readiness_after(&mut self, outcome: Result<()>) -> Readiness {
        self.leads_until = self.leads_until.filter(|until| *until > Instant::now());
        let contact = outcome.is_ok().then(SystemTime::now);
        let readiness = match (outcome, self.leads_until) {
            (Err(error), _) if error.is_fatal() => {
                self.leads_until = None;
                Readiness::failed(error.only_missing(self.terms.access()))
            }
            (Ok(()), Some(until)) => Readiness::ready().until(until.into_std()),
            (Err(error), Some(until)) => Readiness::degraded(error).until(until.into_std()),
            (outcome, None) => Readiness::new(State::Standby, outcome.err()),
        };
        readiness.with_last_contact(contact)
    }

    async fn attempt(&mut self) -> Result<()> {
        // A leader has the latest version, and needs no read.
        if let Some((lease, _)) = self.seen.clone().filter(|_| self.leads_until.is_some()) {
            match self.write(lease).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                renewed => return renewed,
            }
        }
        let found = self.read().await?;
        found.iter().for_each(|lease| self.observe(lease.clone()));
        // Only now that the server answers, since the check is made once.
        self.check_rights().await?;
        // This also holds if the Lease was deleted: its holder does not know yet.
        if self.is_anothers() {
            self.leads_until = None;
            return Ok(());
        }
        self.write(found.unwrap_or_else(|| self.blank()))
            .await
            .inspect_err(|error| {
                if error.kind() == ErrorKind::Conflict {
                    self.leads_until = None;
                }
            })
    }

    /// A standby never writes, and would learn that it may not only when it is needed.
    async fn check_rights(&mut self) -> Result<()> {
        if !self.rights_checked {
            let check = preflight(&self.live.client, [self.terms.holding_access()]);
            // The campaign does not depend on reviews being available.
            let refused = deadline::before(deadline::after(self.terms.renew_deadline), check)
                .await
                .and_then(Result::err);
            refused
                .filter(|error| {
                    error
                        .missing_access()
                        .iter()
                        .any(|it| it.resource() == "leases")
                })
                .map_or(Ok(()), Err)?;
            self.rights_checked = true;
        }
        Ok(())
    }

    async fn read(&self) -> Result<Option<Lease>> {
        self.live
            .get(Some(&self.terms.namespace), &self.terms.name, Shape::Whole)
            .await
    }

    fn observe(&mut self, lease: Lease) {
        let unchanged = self.seen.take().filter(|(seen, _)| seen.spec == lease.spec);
        self.seen = Some((
            lease,
            unchanged.map_or_else(Instant::now, |(_, since)| since),
        ));
    }

    fn is_anothers(&self) -> bool {
        let Some((
            Lease {
                spec: Some(spec), ..
            },
            since,
        )) = &self.seen
        else {
            return false;
        };
        let duration = Duration::from_secs(
            spec.lease_duration_seconds
                .and_then(|it| it.try_into().ok())
                .unwrap_or_default(),
        );
        spec.holder_identity
            .as_ref()
            .is_some_and(|it| !it.is_empty())
            && !self.is_ours(spec)
            && since.elapsed() < duration
    }

    fn is_ours(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.terms.identity)
    }

    fn blank(&self) -> Lease {
        let mut lease = Lease::default();
        lease.metadata.namespace = Some(self.terms.namespace.clone());
        lease.metadata.name = Some(self.terms.name.clone());
        lease
    }

    /// Acquires or renews.
    async fn write(&mut self, mut lease: Lease) -> Result<()> {
        let (exists, now) = (
            lease.metadata.uid.is_some(),
            Some(MicroTime(Timestamp::now())),
        );
        let spec = lease.spec.get_or_insert_default();
        if !self.is_ours(spec) {
            spec.holder_identity = Some(self.terms.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(
                spec.lease_transitions
                    .unwrap_or_default()
                    .saturating_add(exists.into()),
            );
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = self
            .terms
            .lease_duration
            .as_nanos()
            .div_ceil(1_000_000_000)
            .try_into()
            .ok();

        // Counted from the send: no other replica can have seen this renewal any earlier.
        let until = deadline::after(self.terms.renew_deadline);
        self.may_hold = true;
        let written = match exists {
            true => self.live.replace(&lease, Permit::unconditional()).await?,
            false => self.live.create(&lease, Permit::unconditional()).await?,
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
            let now = Some(MicroTime(Timestamp::now()));
            (spec.holder_identity, spec.lease_duration_seconds) = (Some(String::new()), Some(1));
            (spec.acquire_time, spec.renew_time) = (now.clone(), now);
            match self.live.replace(&lease, Permit::unconditional()).await {
                // A renewal that was under way has landed.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                released => return released.map(drop),
            }
        }
    }
}

/// Tells waiters and the log when leadership lapses while a request hangs.
async fn announce_lapses(standing: &Standing) -> std::convert::Infallible {
    loop {
        let changed = standing.changed();
        let now = standing.get();
        match now.valid_until() {
            Some(until) => tokio::time::sleep_until(until.into()).await,
            None if standing.readiness.borrow().state().is_open() => standing.set(now),
            None => changed.await,
        }
    }
}
