//! The real kube-controller-manager, set up for the stand-in.

use std::collections::HashSet;

use k8s_openapi::{
    api::core::v1::ServiceAccount,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube_client::Client;

use super::api::{self, WatchChange};
use crate::{
    Result,
    testing::{Process, Sandbox, control_plane::controller_manager, items, wait_for},
};

const FLAGS: [&str; 2] = [
    // Without the node lifecycle controller, Nodes stay Ready and need no heartbeats. Volumes need
    // no attaching. The controllers that finish deletions have a process of their own.
    "--controllers=*,-node-lifecycle-controller,-persistentvolume-attach-detach-controller,\
     -garbage-collector-controller,-persistentvolumeclaim-protection-controller",
    // After a conflict, or when a StorageClass comes late, a claim waits this long. It is 15 s by
    // default.
    "--pvclaimbinder-sync-period=1s",
];

/// Which controllers run on a control plane.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::testing) enum ControllerSet {
    /// The garbage collector, and the controller that removes the finalizer of a deleted claim.
    GarbageCollector,
    /// Those of workloads too, with the stand-in for nodes.
    All,
}

pub(super) struct Controllers {
    sandbox: Sandbox,
    garbage_collector: Process,
    others: Option<Process>,
}

impl Controllers {
    /// Starts the controllers, and waits for the first sign of their work.
    pub(super) async fn start(
        sandbox: Sandbox,
        client: &Client,
        set: ControllerSet,
    ) -> Result<Self> {
        let mut controllers = Self {
            garbage_collector: start_garbage_collector(&sandbox)?,
            others: None,
            sandbox,
        };
        if set == ControllerSet::GarbageCollector {
            return Ok(controllers);
        }
        let others = controller_manager(&controllers.sandbox, &FLAGS)?;
        let accounts = api::of::<ServiceAccount>(client, "default");
        let attempt = || async {
            others.check()?;
            controllers.garbage_collector.check()?;
            Ok(accounts.get("default").await.ok())
        };
        wait_for("kube-controller-manager to start", attempt).await?;
        controllers.others = Some(others);
        Ok(controllers)
    }

    /// Restarts the garbage collector whenever a CRD is established or its spec changes. The
    /// collector looks for new kinds only when it starts and every 30 s, and no flag changes that.
    pub(super) async fn follow_crds(&mut self, client: &Client) {
        let mut known = HashSet::new();
        api::watch::<CustomResourceDefinition>(client, |change| {
            let WatchChange::Stored(crd) = change else {
                return;
            };
            let is_established = items(&crd["status"]["conditions"])
                .iter()
                .any(|it| it["type"] == "Established" && it["status"] == "True");
            let version = ["uid", "generation"].map(|field| crd["metadata"][field].to_string());
            if is_established && known.insert(version) {
                match start_garbage_collector(&self.sandbox) {
                    Ok(process) => self.garbage_collector = process,
                    Err(error) => tracing::warn!(%error, "cannot restart the garbage collector"),
                }
            }
        })
        .await;
    }
}

fn start_garbage_collector(sandbox: &Sandbox) -> Result<Process> {
    let only =
        "--controllers=garbage-collector-controller,persistentvolumeclaim-protection-controller";
    controller_manager(sandbox, &[only])
}
