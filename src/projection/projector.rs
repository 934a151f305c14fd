//! The projector: its settings, and its one call.

mod run;

use std::{collections::BTreeSet, fmt, marker::PhantomData, time::Duration};

use kube_client::{Client, ResourceExt};
use tracing::Instrument;

use self::run::Run;
use super::{Desired, KeyUsage, Projectable};
use crate::{
    Access, Report, Result,
    internal::{
        client::{Endpoint, ResourceClient},
        names,
        pass::{Controls, Pass, common_controls},
    },
};

const VERBS: &[&str] = &["get", "create", "update"];

type KeyFilter = dyn Fn(&str) -> bool + Send + Sync;

/// Keeps ConfigMaps or Secrets as desired, and never removes a key that a pod still needs. See the
/// [module](super) for an example.
///
/// Desired keys are added and updated at once, but for a move to `binaryData`, which waits for the last
/// `valueFrom` that reads the key.
///
/// A key that is no longer desired keeps its value while anything uses it.
/// Then it is marked, waits out a grace period, is checked live, and is removed by
/// a conditional write; one more look puts it back if a user slipped in. Keys that were never
/// desired are left alone.
///
/// All its state is on the objects, so it may be restarted or cancelled at any point. If that
/// happens just after a removal, the last look is lost: a user that slipped in at that very moment
/// shows as [`Missing`](crate::Reason::Missing), and a [fallback](Desired::fallback) heals it.
pub struct Projector<K, U> {
    live: ResourceClient,
    owner: String,
    usage: U,
    controls: Controls,
    grace: Duration,
    adopt: Option<Box<KeyFilter>>,
    kind: PhantomData<fn() -> K>,
}

impl<K: Projectable, U: KeyUsage> Projector<K, U> {
    /// A projector that labels its objects with `owner`, and touches no others. Use your operator's
    /// name, and never change it. If it is no valid label value, each pass is
    /// [`Invalid`](crate::ErrorKind::Invalid).
    pub fn new(client: Client, owner: impl Into<String>, usage: U) -> Self {
        let (live, grace) = (
            ResourceClient::new(client, Endpoint::of::<K>(&())),
            Duration::from_secs(30),
        );
        Self {
            live,
            owner: owner.into(),
            usage,
            controls: Controls::default(),
            grace,
            adopt: None,
            kind: PhantomData,
        }
    }

    common_controls!();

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
        self.live.timeout = timeout;
        self
    }

    /// Takes over an object that your operator wrote before it used this crate, and those of its
    /// keys for which `wrote` is true. An object of another projector or controller is never taken.
    #[must_use]
    pub fn adopt(mut self, wrote: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.adopt = Some(Box::new(wrote));
        self
    }

    /// Brings one object as close to `desired` as is safe. After `Ok`, every desired key is there.
    /// A converged pass costs one read.
    ///
    /// # Errors
    ///
    /// - [`NotOwned`](crate::ErrorKind::NotOwned) if the object is someone else's.
    /// - [`Conflict`](crate::ErrorKind::Conflict) if a newer generation has been reconciled.
    /// - [`Invalid`](crate::ErrorKind::Invalid) for a bad key, values over 1 MiB, or an immutable object.
    /// - The cause, if usage cannot be read. Adds and updates have then been made, and nothing removed.
    pub async fn reconcile(&self, desired: impl Into<Desired<K>>) -> Result<Report> {
        let wish = names::owner(&self.owner).and(desired.into().check());
        let scope = wish
            .as_ref()
            .map(|it| format!("{}/{}", it.source.namespace(), it.object.name_any()))
            .unwrap_or_default();
        let mut pass = Pass::begin("projection", scope, &self.controls);
        let result = match &wish {
            Ok(wish) => {
                Box::pin(Run::new(self, wish, &mut pass.report).run())
                    .instrument(pass.span.clone())
                    .await
            }
            Err(error) => Err(error.clone()),
        };
        pass.end(result)
    }

    /// The rights that the projector needs: those of its usage, and `get`, `create` and `update` in
    /// the same namespaces; cluster-wide if the usage names none.
    pub fn required_access(&self) -> Vec<Access> {
        let mut access = self.usage.required_access();
        let mut namespaces: BTreeSet<Option<String>> = access
            .iter()
            .map(|it| it.namespace().map(str::to_owned))
            .collect();
        namespaces.extend(access.is_empty().then_some(None));
        access.extend(
            namespaces
                .iter()
                .map(|it| self.live.endpoint.access(VERBS).in_scope(it.as_deref())),
        );
        Access::merge(access)
    }
}

impl<K, U> fmt::Debug for Projector<K, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Projector")
            .field("owner", &self.owner)
            .field("controls", &self.controls)
            .finish_non_exhaustive()
    }
}
