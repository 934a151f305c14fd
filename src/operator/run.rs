//! Runs an operator from startup to shutdown.
//!
//! 1. Fail at once if anything was built from bad input.
//! 2. Start serving the probes, and start checking the permissions in the background (`permissions.rs`).
//! 3. Wait a short time for the caches to sync.
//! 4. Run the drivers, until the shutdown signal comes or one driver ends.
//! 5. Tell every driver to drain, and wait for them all. `Operator::run_until` then releases the Lease.

use std::time::Duration;

use tokio::task::JoinSet;

use super::{Operator, permissions::PermissionCheck};
use crate::{Access, Error, ErrorKind, Result, gate::settle, internal::deadline, probes::Probes};

/// After this long the drivers start, so that one slow cache does not hold up all of them.
const FIRST_SYNC_WAIT: Duration = Duration::from_secs(2);

impl Operator {
    /// When this returns, no reconcile is running.
    pub(super) async fn serve(&self, shutdown: impl Future<Output = ()>) -> Result<()> {
        self.check_input()?;
        let check = PermissionCheck::new();
        self.check("rbac", check.clone());
        self.serve_probes()?;

        // The Lease's own gate fails for a permission that it lacks.
        let permissions = self.inventory.permissions();
        let required = self.in_use(permissions.required);
        let recommended = self.in_use(permissions.recommended);
        let _review = JoinSet::from_iter([check.run(self.context.clone(), required, recommended)]);

        let mut shutdown = std::pin::pin!(shutdown);
        tokio::select! {
            () = &mut shutdown => return Ok(()),
            () = self.wait_for_first_syncs() => {}
        }
        let drivers = std::mem::take(&mut *self.drivers.lock());
        let mut drivers = JoinSet::from_iter(drivers);
        // If one driver ends, stop the others too, so that a replica with all its drivers can take over.
        let mut result = tokio::select! {
            () = shutdown => Ok(()),
            Some(ended) = drivers.join_next() => ended,
        };
        self.shutdown.send_replace(true);
        while let Some(ended) = drivers.join_next().await {
            result = result.and(ended);
        }
        result
            .map_err(|error| Error::new(ErrorKind::Stopped, "a driver has died").with_source(error))
    }

    /// Waits for every cache, because a reconcile may read a cache that its driver does not know about.
    async fn wait_for_first_syncs(&self) {
        let end = deadline::after(FIRST_SYNC_WAIT);
        for cache in self.inventory.caches() {
            settle(&cache, None, deadline::left(end)).await;
        }
    }

    fn serve_probes(&self) -> Result<()> {
        let Some(listener) = self.probes.as_ref().map_err(Error::clone)? else {
            return Ok(());
        };
        let mut probes = Probes::new();
        for (name, gate) in self.inventory.checks() {
            probes = probes.gate(name, gate);
        }
        listener.serve(probes);
        tracing::info!(address = %listener.local_addr(), "serving probes");
        Ok(())
    }

    /// A dry run needs only the verbs that read.
    fn in_use(&self, access: Vec<Access>) -> Vec<Access> {
        let reads = |permission: &Access| {
            permission
                .verbs()
                .all(|it| matches!(it, "get" | "list" | "watch"))
        };
        let permissions = access.iter().flat_map(Access::each_verb);
        permissions
            .filter(|it| !self.is_dry_run() || reads(it))
            .collect()
    }
}

/// Catches SIGTERM and SIGINT from this call on, and completes at the first.
#[cfg(unix)]
pub(super) fn termination() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let catch = |kind| {
        let failed = |error| Error::invalid("cannot catch signals").with_source(error);
        signal(kind).map_err(failed)
    };
    let mut terminate = catch(SignalKind::terminate())?;
    let mut interrupt = catch(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    })
}

/// Completes at Ctrl-C.
#[cfg(not(unix))]
pub(super) fn termination() -> Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
