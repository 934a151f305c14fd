//! Keeps a run from meeting the objects of another run.

use std::collections::HashSet;

use kube_client::{
    Client,
    api::{DeleteParams, Patch},
};
use serde_json::json;

use crate::{
    Result,
    testing::{
        Request, WriteRecord,
        collection::delete,
        explorer::{
            cluster::ClusterState,
            compare::{ListedObject, Snapshot},
        },
        failed_to,
        history::{History, WriteKind},
        nodes::ControllerSet,
        wait_for,
    },
};

/// Whether the run in `namespace` neither saw nor wrote anything that another run would.
pub(super) fn is_confined(namespace: &str, requests: &[Request], writes: &[WriteRecord]) -> bool {
    let is_ours = |name: &str| name.contains(namespace);
    let sees_others = |request: &Request| {
        matches!(request.verb(), "list" | "watch")
            && !request.namespace().is_some_and(is_ours)
            && !request.selectors().into_iter().any(is_ours)
    };
    let is_shared =
        |write: &WriteRecord| !write.namespace().is_some_and(is_ours) && !is_ours(write.name());
    !requests.iter().any(sees_others) && !writes.iter().any(is_shared)
}

/// Removes what the run in `namespace` created, finalizers and all.
pub(super) async fn remove_created(
    namespace: &str,
    history: &History,
    client: &Client,
    controllers: ControllerSet,
) -> Result<()> {
    // Deleting a Namespace takes seconds, and never ends without its controller. So that is done only
    // if the next run will want the same name.
    let is_spared = |it: &ListedObject| {
        it.collection.is_core("namespaces")
            && (controllers != ControllerSet::All || it.name().contains(namespace))
    };
    let attempt = || async {
        let mut snapshot = Snapshot::read(history).await?;
        let creates = snapshot
            .records
            .iter()
            .filter(|it| it.change == WriteKind::Create);
        let created: HashSet<String> = creates.map(|it| it.uid.clone()).collect();
        let is_to_go = |it: &&ListedObject| created.contains(it.uid()) && !is_spared(it);
        let mut is_done = true;
        for object in snapshot.objects.iter().filter(is_to_go) {
            // A snapshot shows a Lease as it was last written, even once it is gone.
            is_done &= object.collection.holds_leases();
            remove(object, client).await?;
        }
        // The pods of a deleted workload must go too, or the next operator would see them go.
        snapshot.objects.retain(|it| !is_spared(it));
        let is_done = is_done
            && !ClusterState::read(&snapshot, history, Some(controllers))
                .await?
                .is_busy;
        Ok(is_done.then_some(()))
    };
    wait_for("the objects of a run to be deleted", attempt).await
}

async fn remove(object: &ListedObject, client: &Client) -> Result<()> {
    let api = object.collection.api(client);
    // The finalizers go second, because a controller may put its own back on a live object.
    delete(
        &api,
        object.name(),
        DeleteParams::background().grace_period(0),
    )
    .await?;
    if object.json["metadata"]["finalizers"].is_null() {
        return Ok(());
    }
    let patch = Patch::Merge(json!({"metadata": {"finalizers": null}}));
    match api.patch(object.name(), &Default::default(), &patch).await {
        Err(kube_client::Error::Api(status)) if status.code == 404 => Ok(()),
        result => result.map(drop).map_err(failed_to("remove a finalizer")),
    }
}
