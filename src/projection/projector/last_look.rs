//! The values that a pass has removed, and has not yet checked for new users.
//!
//! After a removal, the values exist only in this memory. So they are recorded before the write is
//! sent, and forgotten only when the check after the removal is done.

use std::{collections::HashMap, time::Duration};

use kube_client::{Resource, ResourceExt};
use parking_lot::Mutex;

use super::run::Run;
use crate::{
    Result,
    internal::backoff::Backoff,
    projection::{
        KeySource, KeyUsage, KeyUse, Projectable,
        content::Content,
        plan::{self, State},
    },
};

/// How many times a pass tries to put values back. With the pauses below, that takes about 8 s.
const PUT_BACK_TRIES: usize = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(125);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// Values that a write has removed from an object, or may have removed.
#[derive(Clone)]
pub(super) struct Removal {
    uid: Option<String>,
    /// The version that the write was conditional on.
    resource_version: Option<String>,
    values: Content,
}

impl Removal {
    /// What `object` loses when its content goes from `before` to `after`, if anything.
    pub(super) fn between(
        object: &impl Resource,
        before: &Content,
        after: &Content,
    ) -> Option<Self> {
        let mut values = before.clone();
        values.retain(|key, value| after.get(key) != Some(value));
        if values.is_empty() {
            return None;
        }
        Some(Self {
            uid: object.uid(),
            resource_version: object.resource_version(),
            values,
        })
    }

    /// Adds the values of an `earlier` removal, unless that removal was from another object with
    /// the same name.
    fn absorb(&mut self, earlier: Self) {
        if earlier.uid == self.uid {
            for (key, value) in earlier.values {
                self.values.entry(key).or_insert(value);
            }
        }
    }

    fn is_from(&self, object: &impl Resource) -> bool {
        object.meta().uid == self.uid
    }

    /// A write that got no clear answer can still be applied while its precondition holds.
    fn may_still_land_on(&self, object: &impl Resource) -> bool {
        self.is_from(object) && object.meta().resource_version == self.resource_version
    }

    /// Whether any value would have to be put back into an object with `content`.
    fn must_be_undone(&self, content: &Content, live_uses: Option<&[KeyUse]>) -> bool {
        let state = State {
            content: content.clone(),
            ..State::default()
        };
        !plan::put_back(&state, &self.values, live_uses)
            .notes
            .is_empty()
    }
}

/// The removals whose pass ended before it had checked them. There is at most one for each object.
#[derive(Default)]
pub(super) struct UncheckedRemovals(Mutex<HashMap<KeySource, Removal>>);

impl UncheckedRemovals {
    /// Hands a pass the unchecked removal of its object, if there is one.
    pub(super) fn take<'a>(&'a self, source: &'a KeySource) -> RemovalGuard<'a> {
        RemovalGuard {
            unchecked: self,
            source,
            removal: self.0.lock().remove(source),
        }
    }
}

/// The removal that a pass still has to check. However the pass ends, dropping the guard leaves an
/// unchecked removal to the next pass.
pub(super) struct RemovalGuard<'a> {
    unchecked: &'a UncheckedRemovals,
    source: &'a KeySource,
    removal: Option<Removal>,
}

impl RemovalGuard<'_> {
    pub(super) fn record(&mut self, mut removal: Removal) {
        if let Some(earlier) = self.removal.take() {
            removal.absorb(earlier);
        }
        self.removal = Some(removal);
    }
}

impl Drop for RemovalGuard<'_> {
    fn drop(&mut self) {
        let Some(mut removal) = self.removal.take() else {
            return;
        };
        let mut unchecked = self.unchecked.0.lock();
        // A concurrent call for the same object may have left a removal too.
        if let Some(other) = unchecked.remove(self.source) {
            removal.absorb(other);
        }
        unchecked.insert(self.source.clone(), removal);
    }
}

impl<K: Projectable, U: KeyUsage> Run<'_, K, U> {
    /// Checks the unchecked removal, if there is one, against the object as it was last read or
    /// written.
    pub(super) async fn last_look(&mut self) -> Result<()> {
        if self.removal_guard.removal.is_none() {
            return Ok(());
        }
        let content = match &self.stored {
            Some(stored) => stored.content()?,
            None => Content::new(),
        };
        self.last_look_assuming(&content).await
    }

    /// Checks the unchecked removal, if there is one, assuming that the object now has `content`.
    pub(super) async fn last_look_assuming(&mut self, content: &Content) -> Result<()> {
        // The guard keeps its own copy, in case this future is dropped.
        let Some(removal) = self.removal_guard.removal.clone() else {
            return Ok(());
        };
        let mut look = Ok(Vec::new());
        if self.stored_before(&removal).is_some() && removal.must_be_undone(content, None) {
            look = self.projector.usage.live(&self.desired.source).await;
            let live_uses = look.as_deref().ok();
            if removal.must_be_undone(content, live_uses) {
                self.put_back(&removal, live_uses).await?;
            }
        }
        let stored = self.stored.as_ref();
        if !stored.is_some_and(|stored| removal.may_still_land_on(stored)) {
            self.removal_guard.removal = None;
        }
        look?;
        Ok(())
    }

    /// Puts values back. A pod may be waiting for them, so any transient failure is retried.
    async fn put_back(&mut self, removal: &Removal, live_uses: Option<&[KeyUse]>) -> Result<()> {
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        for _ in 1..PUT_BACK_TRIES {
            match self.try_put_back(removal, live_uses).await {
                Err(error) if !error.is_fatal() => tokio::time::sleep(backoff.next_pause()).await,
                done => return done,
            }
        }
        self.try_put_back(removal, live_uses).await
    }

    async fn try_put_back(
        &mut self,
        removal: &Removal,
        live_uses: Option<&[KeyUse]>,
    ) -> Result<()> {
        self.read().await?;
        let Some(stored) = self.stored_before(removal).cloned() else {
            return Ok(());
        };
        let plan = plan::put_back(&self.stored_state()?, &removal.values, live_uses);
        self.write(stored, &plan.next).await?;
        self.report_plan(&plan);
        Ok(())
    }

    /// The stored object, unless it is gone or was created after `removal`. A deleted object's
    /// values must not be put into a new object with the same name.
    fn stored_before(&self, removal: &Removal) -> Option<&K> {
        self.stored.as_ref().filter(|it| removal.is_from(*it))
    }
}
