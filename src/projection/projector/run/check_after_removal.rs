//! The check after a removal. It puts a value back if something began to use the key between the
//! live read and the write.

use std::time::Duration;

use super::ProjectorPass;
use crate::{
    Result,
    internal::backoff::Backoff,
    projection::{
        KeyUsage, KeyUse, Projectable, content::KeyMap, plan, projector::removal::Removal,
    },
};

/// How many times a pass tries to put values back. With the pauses below, that takes about 8 s.
const PUT_BACK_TRIES: usize = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(125);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

impl<K: Projectable, U: KeyUsage> ProjectorPass<'_, K, U> {
    /// Checks the unchecked removal, if there is one, against the object as it was last read or
    /// written.
    pub(super) async fn check_after_removal(&mut self) -> Result<()> {
        if self.removal_guard.unchecked().is_none() {
            return Ok(());
        }
        let content = match &self.stored {
            Some(stored) => stored.content()?,
            None => KeyMap::new(),
        };
        self.check_after_removal_assuming(&content).await
    }

    /// Checks the unchecked removal, if there is one, assuming that the object now has `content`.
    pub(super) async fn check_after_removal_assuming(&mut self, content: &KeyMap) -> Result<()> {
        // The guard keeps its own copy, in case this future is dropped.
        let Some(removal) = self.removal_guard.unchecked().cloned() else {
            return Ok(());
        };
        let mut live = Ok(Vec::new());
        if self.stored_before(&removal).is_some() && removal.must_be_undone(content, None) {
            live = self.projector.usage.live(&self.desired.source).await;
            let live_uses = live.as_deref().ok();
            if removal.must_be_undone(content, live_uses) {
                self.put_back(&removal, live_uses).await?;
            }
        }
        let stored = self.stored.as_ref();
        if !stored.is_some_and(|stored| removal.may_still_land_on(stored)) {
            self.removal_guard.finish();
        }
        live?;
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
