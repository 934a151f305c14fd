//! The projector: its settings, and its one call.

mod removal;
mod run;

use std::{collections::BTreeSet, fmt, marker::PhantomData, time::Duration};

use tracing::Instrument;

use self::{removal::UncheckedRemovals, run::ProjectorPass};
use super::{Desired, KeyUsage, Projectable, desired::ValidDesired, ownership::OwnershipPolicy};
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
/// Desired keys are added and updated at once. The exception is a move to `binaryData`, which waits
/// until no `valueFrom` reads the key.
///
/// A key that is no longer desired keeps its value while anything uses it. Once the key is unused,
/// the projector waits out a grace period, confirms with the API server that the key is still
/// unused, and removes it with a conditional write. The projector then checks the key's users once
/// more, and puts the value back if a user appeared just before the write. Keys that were never
/// desired are left alone.
///
/// # Limits
///
/// An object's values may take 1 MiB, and its annotations 255 KiB. One annotation lists the managed
/// keys, and each key takes the length of its name plus three bytes, so about 6,000 keys of 40
/// characters fit. That annotation also records when each grace period began. If it has no room for
/// all the keys that become unused at once, the rest are [`Deferred`](crate::Reason::Deferred), and
/// begin their grace periods as the first keys are removed.
///
/// # Cancel safety
///
/// A call may be cancelled at any point. If it is cancelled just after a removal, the projector
/// keeps the removed values in memory, and its next call for that object begins with the check
/// after the removal. If the projector itself is dropped at that moment, the values are lost. A
/// user that appeared just before the removal is then reported as
/// [`Missing`](crate::Reason::Missing), and a [fallback](Desired::fallback) restores the key. All
/// other state is stored on the objects.
#[doc(alias = "CreateOrUpdate")]
pub struct Projector<K, U> {
    api: ResourceClient,
    usage: U,
    controls: Controls,
    grace: Duration,
    ownership: OwnershipPolicy,
    unchecked_removals: UncheckedRemovals,
    kind: PhantomData<fn() -> K>,
}

impl<K: Projectable, U: KeyUsage> Projector<K, U> {
    /// A projector that labels its objects with `owner`, and changes no other objects. Use your
    /// operator's name, and never change it. If `owner` is not a valid label value, each pass is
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
            ownership: OwnershipPolicy {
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

    /// How long one of the projector's own requests may take: 15 s by default.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.api.timeout = timeout;
        self
    }

    /// Takes over objects that your operator wrote before it used this crate. The projector then
    /// manages the keys for which `wrote` returns true. An object of another projector or
    /// controller is never taken over.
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
    /// - The cause, if the uses of the keys or the owner cannot be read. Keys have then been added
    ///   and updated, but none has been removed.
    pub async fn reconcile(&self, desired: impl Into<Desired<K>>) -> Result<Report> {
        let desired = match self.validate(desired.into()) {
            Ok(desired) => desired,
            Err(error) => return Pass::begin("projection", "", &self.controls).end(Err(error)),
        };
        let scope = Extent::Object(desired.source.namespace(), desired.source.name());
        let mut pass = Pass::begin("projection", scope, &self.controls);
        // The run is boxed to keep the caller's future small.
        let run = Box::pin(ProjectorPass::new(self, &desired, &mut pass.report).run());
        let result = run.instrument(pass.span.clone()).await;
        pass.end(result)
    }

    /// The permissions that the projector needs: those of its [`KeyUsage`], and `get`, `create` and
    /// `update` in the same namespaces. If the `KeyUsage` names no namespace, they are
    /// cluster-wide.
    ///
    /// Removing a key of an object that has an [owner](Desired::owned_by) also needs `list` on the
    /// owner's kind. An operator that watches the owners already has that permission.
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
