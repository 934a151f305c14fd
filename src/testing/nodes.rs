//! A stand-in for the scheduler, the kubelets and a storage provisioner, beside the real
//! kube-controller-manager. It runs no containers: it writes what those programs would write.
//!
//! 1. [`register`] creates the Nodes and a default StorageClass, once.
//! 2. [`Nodes::start`] starts a thread with a runtime of its own, since the control plane may
//!    outlive the runtime of any one test. The thread starts kube-controller-manager
//!    (`controllers.rs`).
//! 3. The thread watches pods, claims, volumes and whatever a pod can need (`api.rs`). A change to
//!    an object, or to something that it waits for, makes the object due (`dispatch.rs`).
//! 4. An object that is due gets one write. A pod is bound, given a status, or deleted (`pod.rs`,
//!    `status.rs`). A claim is given a volume or grown, and a released volume is deleted
//!    (`storage.rs`).
//! 5. That write comes back through the watch, which leads to step 4 until nothing is left to do.
//!
//! All state is in the API server. So when that restarts, the thread is simply started again.

mod api;
mod behavior;
mod controllers;
mod dispatch;
mod hold;
mod pod;
mod status;
mod storage;

use std::{path::PathBuf, thread};

use k8s_openapi::api::core::v1::Node;
use kube_client::{Client, api::Patch};
use serde_json::json;
use tokio::sync::oneshot;

pub use self::behavior::PodBehavior;
pub(super) use self::{controllers::ControllerSet, hold::StartHold};
use super::{Sandbox, control_plane::client_from, failed_to};
use crate::Result;

/// There are two, so that a DaemonSet's rolling update has more than one step.
const NODES: [&str; 2] = ["node-1", "node-2"];

/// Creates the Nodes and the default StorageClass.
pub(super) async fn register(client: &Client) -> Result<()> {
    for name in NODES {
        let labels = json!({
            "kubernetes.io/hostname": name,
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": "amd64",
        });
        // A Node has no address, so that the API server never dials one for logs or exec.
        let node = json!({
            "metadata": {"name": name, "labels": labels},
            "status": {"conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}]},
        });
        api::create::<Node>(client, node)
            .await
            .map_err(failed_to("create a node"))?;
        // Admission taints a new Node as not ready, and the controller that would undo it is off.
        let untainted = Patch::Merge(json!({"spec": {"taints": null}}));
        api::of::<Node>(client, "")
            .patch(name, &Default::default(), &untainted)
            .await
            .map_err(failed_to("remove a node's taint"))?;
    }
    storage::create_default_class(client)
        .await
        .map_err(failed_to("create a storage class"))
}

/// The running stand-in and its controllers. Dropping it stops them, and waits until they have.
#[derive(Debug)]
pub(super) struct Nodes(Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>);

impl Nodes {
    /// With only the garbage collector in `set`, there is no stand-in either.
    pub(super) async fn start(
        sandbox: Sandbox,
        kubeconfig: PathBuf,
        set: ControllerSet,
    ) -> Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let (report, started) = oneshot::channel();
        let main = move || {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            match builder.enable_all().build() {
                Ok(runtime) => runtime.block_on(async {
                    tokio::select! {
                        _ = stopped => {}
                        () = run(sandbox, kubeconfig, set, report) => {}
                    }
                }),
                Err(error) => drop(report.send(Err(failed_to("make a runtime")(error)))),
            }
        };
        let thread = thread::Builder::new()
            .name("test-nodes".to_owned())
            .spawn(main)
            .map_err(failed_to("start a thread"))?;
        let nodes = Self(Some((stop, thread)));
        started.await.map_err(failed_to("start the nodes"))??;
        Ok(nodes)
    }
}

/// Reports whether the start succeeded. If it did, this never returns.
async fn run(
    sandbox: Sandbox,
    kubeconfig: PathBuf,
    set: ControllerSet,
    report: oneshot::Sender<Result<()>>,
) {
    let start = async {
        let client = client_from(&kubeconfig)?;
        let controllers = controllers::Controllers::start(sandbox, &client, set).await?;
        Ok((client, controllers))
    };
    match start.await {
        Ok((client, mut controllers)) => {
            let _ = report.send(Ok(()));
            let stand_in = async {
                if set == ControllerSet::All {
                    dispatch::run(&client).await;
                }
            };
            tokio::join!(stand_in, controllers.follow_crds(&client));
        }
        Err(error) => drop(report.send(Err(error))),
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
