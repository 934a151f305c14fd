//! Checks an operator's permissions at startup. A permission that only a rare write needs would otherwise show as
//! missing months later.

use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::{
    Access, Context, ErrorKind, ReadinessGate,
    gate::{Readiness, next_change},
    internal::backoff::Backoff,
    preflight::check_permissions,
};

/// A gate that has failed while a required permission is known to be missing.
#[derive(Clone)]
pub(super) struct PermissionCheck(watch::Sender<Readiness>);

impl PermissionCheck {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(Readiness::ready()))
    }

    /// Ends once every required permission has been granted.
    pub(super) async fn run(
        self,
        context: Context,
        required: Vec<Access>,
        recommended: Vec<Access>,
    ) {
        // Usually nothing is missing, and one round of reviews shows that for both lists.
        if check_permissions(&context, [&required[..], &recommended].concat())
            .await
            .is_ok()
        {
            return;
        }
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        let mut missing = required.clone();
        while let Err(error) = check_permissions(&context, missing.clone()).await {
            // A review that cannot be made says nothing about the permissions, and the caches report a server that is
            // down.
            if error.kind() == ErrorKind::Forbidden && !error.missing_access().is_empty() {
                missing = error.missing_access().to_vec();
                let failed = Readiness::failed(error.clone());
                if !self.0.send_replace(failed.clone()).same_as(&failed) {
                    tracing::error!("{error}");
                }
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
        if self.0.send_replace(Readiness::ready()).cause().is_some() {
            tracing::info!("the missing permissions have been granted");
        }

        let required: Vec<Access> = required.iter().flat_map(Access::each_verb).collect();
        let recommended = recommended.iter().flat_map(Access::each_verb);
        let others: Vec<Access> = recommended.filter(|it| !required.contains(it)).collect();
        if let Err(error) = check_permissions(&context, others).await {
            tracing::warn!("{error}");
        }
    }
}

impl ReadinessGate for PermissionCheck {
    fn readiness(&self) -> Readiness {
        self.0.borrow().clone()
    }

    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        next_change(&self.0)
    }
}
