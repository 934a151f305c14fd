//! The projector: its settings, and its one call.

mod last_look;
mod requests;
mod run;

use std::{collections::BTreeSet, fmt, marker::PhantomData, time::Duration};

use tracing::Instrument;

use self::{last_look::UncheckedRemovals, run::Run};
use super::{Desired, KeyUsage, Projectable, desired::ValidDesired, ownership::Ownership};
use crate::{
    Access, Context, ReadinessGate, Report, Result,
    gate::Controls,
    internal::{
        client::{Endpoint, ResourceClient},
        names,
        pass::{Extent, Pass},
    },
};

const VERBS: &[&str] = &["get", "create", "update"];

const DEFAULT_GRACE: Duration = Duration::from_secs(30);

/// Keeps ConfigMaps or Secrets as desired, and never removes a key that a pod still needs. See the
/// [module](super) for an example.
///
/// Desired keys are added and updated at once, but for a move to `binaryData`, which waits for the
/// last `valueFrom` that reads the key.
///
/// A key that is no longer desired keeps its value while anything uses it. Then it is marked, waits
/// out a grace period, is checked live, and is removed by a conditional write. A *last look* at its
/// users puts it back if one slipped in. Keys that were never desired are left alone.
///
/// # Limits
///
/// An object's values may take 1 MiB. Its annotations may take 255 KiB, and one of them lists the
/// managed keys, at three bytes more than each name: about 6,000 keys of 40 characters fit. When
/// more keys retire at once than that annotation can time, the rest are
/// [`Deferred`](crate::Reason::Deferred), and begin their grace periods as the first go.
///
/// # Cancel safety
///
/// A call may be cancelled at any point. If that is just after a removal, the projector keeps the
/// values, and its next call for that object makes the last look first. If the projector itself is
/// dropped just then, a user that slipped in shows as [`Missing`](crate::Reason::Missing), and a
/// [fallback](Desired::fallback) heals it. All other state is on the objects.
#[doc(alias = "CreateOrUpdate")]
pub struct Projector<K, U> {
    api: ResourceClient,
    usage: U,
    controls: Controls,
    grace: Duration,
    ownership: Ownership,
    unchecked_removals: UncheckedRemovals,
    kind: PhantomData<fn() -> K>,
}

impl<K: Projectable, U: KeyUsage> Projector<K, U> {
    /// A projector that labels its objects with `owner`, and touches no others. Use your operator's
    /// name, and never change it. If it is no valid label value, each pass is
    /// [`Invalid`](crate::ErrorKind::Invalid).
    pub fn new(context: impl Into<Context>, owner: impl Into<String>, usage: U) -> Self {
        let context = context.into();
        let endpoint = Endpoint::of::<K>(&());
        let needs = vec![endpoint.access(VERBS)];
        let projector = Self {
            api: ResourceClient::new(&context, endpoint).needing(needs, false),
            controls: Controls::of([context.clone()].into_iter().chain(usage.contexts())),
            usage,
            grace: DEFAULT_GRACE,
            ownership: Ownership {
                operator: owner.into(),
                adopt: None,
            },
            unchecked_removals: UncheckedRemovals::default(),
            kind: PhantomData,
        };
        context.require(projector.required_access());
        projector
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

    /// How long a key must go unused before it is removed: 30 s by default. The start is stored on
    /// the object, by the wall clock.
    #[must_use]
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// How long one request of its own may take: 15 s by default.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.api.timeout = timeout;
        self
    }

    /// Takes over an object that your operator wrote before it used this crate, and those of its
    /// keys for which `wrote` is true. An object of another projector or controller is never taken.
    #[must_use]
    pub fn adopt(mut self, wrote: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.ownership.adopt = Some(Box::new(wrote));
        self
    }

    /// Brings one object as close to `desired` as is safe. After `Ok`, every desired key is there.
    /// A converged pass costs one read.
    ///
    /// # Errors
    ///
    /// - [`NotOwned`](crate::ErrorKind::NotOwned) if the object is someone else's.
    /// - [`Conflict`](crate::ErrorKind::Conflict) if a newer generation has been reconciled.
    /// - [`Invalid`](crate::ErrorKind::Invalid) for a bad key or owner, an immutable object, or one
    ///   that is over the [limits](Self#limits).
    /// - The cause, if usage or the owner cannot be read. Adds and updates have then been made, and
    ///   nothing removed.
    pub async fn reconcile(&self, desired: impl Into<Desired<K>>) -> Result<Report> {
        let desired = match self.validate(desired.into()) {
            Ok(desired) => desired,
            Err(error) => return Pass::begin("projection", "", &self.controls).end(Err(error)),
        };
        let scope = Extent::Object(desired.source.namespace(), desired.source.name());
        let mut pass = Pass::begin("projection", scope, &self.controls);
        // The run is boxed to keep the caller's future small.
        let run = Box::pin(Run::new(self, &desired, &mut pass.report).run());
        let result = run.instrument(pass.span.clone()).await;
        pass.end(result)
    }

    /// The rights that the projector needs: those of its usage, and `get`, `create` and `update` in
    /// the same namespaces; cluster-wide if the usage names none. Removing a key
    /// of an object that has an [owner](Desired::owned_by) also needs `list` on the owner's kind, which
    /// whoever watches the owners has.
    pub fn required_access(&self) -> Vec<Access> {
        let for_usage = self.usage.required_access();
        let mut namespaces: BTreeSet<_> = for_usage.iter().map(Access::namespace).collect();
        if namespaces.is_empty() {
            namespaces.insert(None);
        }
        let mut access = for_usage.clone();
        for namespace in namespaces {
            access.push(self.api.endpoint.access(VERBS).in_scope(namespace));
        }
        Access::merge(access)
    }

    fn validate(&self, desired: Desired<K>) -> Result<ValidDesired<K>> {
        names::owner(&self.ownership.operator)?;
        desired.validate()
    }
}

impl<K, U> fmt::Debug for Projector<K, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Projector")
            .field("owner", &self.ownership.operator)
            .field("controls", &self.controls)
            .finish_non_exhaustive()
    }
}
