//! Whether the cluster's own controllers still have work to do in a run.

use std::collections::{BTreeSet, HashSet};

use futures::future;
use kube_client::Client;
use serde_json::Value;

use super::compare::{ListedObject, Snapshot};
use crate::{
    Result,
    testing::{
        collection::{Collection, List, if_permitted},
        history::History,
        items,
        needs::{PodNeed, needs},
        nodes::ControllerSet,
        object,
        yaml::text,
    },
};

/// The workloads whose controllers report the generation that they have acted on.
const WORKLOADS: [&str; 4] = ["daemonsets", "deployments", "replicasets", "statefulsets"];

/// One look at the cluster.
#[derive(PartialEq)]
pub(super) struct ClusterState {
    /// Whether an object shows that a controller has yet to act on it.
    pub is_busy: bool,
    /// The UID and the version of each object, by which two looks can be compared.
    versions: BTreeSet<(String, String)>,
}

impl ClusterState {
    /// Looks at the objects in `snapshot`, and at those that the controllers make for them.
    /// `controllers` is `None` where the explorer does not know which ones run.
    pub(super) async fn read(
        snapshot: &Snapshot,
        history: &History,
        controllers: Option<ControllerSet>,
    ) -> Result<Self> {
        let mut dependents = Vec::new();
        if controllers != Some(ControllerSet::GarbageCollector)
            && has_workloads(snapshot)
            && let Some(client) = history.client()
        {
            dependents = list(&client, history, "", "pods").await?;
            dependents.extend(list(&client, history, "apps", "replicasets").await?);
        }
        let objects = || snapshot.objects.iter().chain(&dependents);
        let present: HashSet<&str> = objects().map(ListedObject::uid).collect();
        let written: HashSet<&str> = snapshot.records.iter().map(|it| &*it.uid).collect();
        // An owner that was not looked for counts as present.
        let is_gone = |owner: &Value| {
            let uid = text(&owner["uid"]);
            let was_listed =
                written.contains(uid) || (owner["kind"] == "ReplicaSet" && !dependents.is_empty());
            was_listed && !present.contains(uid)
        };
        let is_going =
            |it| awaits_the_collector(it, is_gone) || is_unused_deleted_claim(it, objects());
        let is_awaited = |it| match controllers {
            None => false,
            Some(ControllerSet::GarbageCollector) => is_going(it),
            Some(ControllerSet::All) => is_going(it) || awaits_a_controller(it),
        };
        let read_live = || objects().filter(|it| !it.collection.holds_leases());
        let version =
            |it: &ListedObject| (it.uid().to_owned(), object::version(&it.json).to_owned());
        Ok(Self {
            is_busy: read_live().any(is_awaited),
            versions: read_live().map(version).collect(),
        })
    }
}

/// Whether the run has written a pod, or something that makes pods.
pub(super) fn has_workloads(snapshot: &Snapshot) -> bool {
    let mut resources = snapshot.records.iter().map(|it| it.resource());
    resources.any(|it| WORKLOADS.contains(&it) || matches!(it, "jobs" | "pods"))
}

/// Lists a built-in resource in each namespace to which the run has written.
pub(super) async fn list(
    client: &Client,
    history: &History,
    group: &str,
    resource: &str,
) -> Result<Vec<ListedObject>> {
    let in_one = |namespace: String| async move {
        let collection = Collection {
            group: group.to_owned(),
            ..Collection::core(resource, &namespace)
        };
        let items = if_permitted(collection.list(client).await)?
            .into_iter()
            .flat_map(List::into_items);
        let objects = items.map(|json| ListedObject {
            collection: collection.clone(),
            json,
        });
        Result::Ok(objects.collect::<Vec<_>>())
    };
    let lists: Vec<_> = history.namespaces().into_iter().map(in_one).collect();
    Ok(future::try_join_all(lists)
        .await?
        .into_iter()
        .flatten()
        .collect())
}

fn awaits_the_collector(object: &ListedObject, is_gone: impl Fn(&Value) -> bool) -> bool {
    if object.is_being_deleted() {
        let mut finalizers = items(&object.json["metadata"]["finalizers"]).iter();
        return finalizers.any(|it| it == "foregroundDeletion" || it == "orphan");
    }
    let owners = object::owners(&object.json);
    !owners.is_empty() && owners.iter().all(is_gone)
}

/// Whether `object` is a deleted claim that is about to lose the finalizer which the API server gave
/// it. That finalizer stays for as long as a pod that has a node uses the claim.
fn is_unused_deleted_claim<'a>(
    object: &ListedObject,
    mut others: impl Iterator<Item = &'a ListedObject>,
) -> bool {
    let holds_the_claim = |pod: &ListedObject| {
        let spec = &pod.json["spec"];
        let is_the_claim = |need: &PodNeed| need.is_claim() && need.name == object.name();
        pod.collection.is_core("pods")
            && pod.collection.namespace == object.collection.namespace
            && spec["nodeName"].is_string()
            && needs(pod.name(), spec).iter().any(is_the_claim)
    };
    let mut finalizers = items(&object.json["metadata"]["finalizers"]).iter();
    object.is_being_deleted()
        && finalizers.any(|it| it == "kubernetes.io/pvc-protection")
        && !others.any(holds_the_claim)
}

fn awaits_a_controller(object: &ListedObject) -> bool {
    let ListedObject { collection, json } = object;
    let (metadata, status) = (&json["metadata"], &json["status"]);
    match (&*collection.group, &*collection.resource) {
        ("apps", resource) if WORKLOADS.contains(&resource) => {
            !object.is_being_deleted() && status["observedGeneration"] != metadata["generation"]
        }
        ("", "namespaces") => object.is_being_deleted(),
        // Once its grace period is over, only finalizers keep a pod.
        ("", "pods") if object.is_being_deleted() => metadata["deletionGracePeriodSeconds"] != 0,
        // A pod gets a condition when it is bound, gated or found to be unschedulable.
        ("", "pods") => items(&status["conditions"]).is_empty(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Whether the cluster is busy with a deleted claim, beside one pod.
    async fn is_busy(finalizer: &str, pod_namespace: &str, node: Option<&str>, uses: &str) -> bool {
        let metadata =
            json!({"name": "data", "deletionTimestamp": "now", "finalizers": [finalizer]});
        let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": uses}}]);
        let mut snapshot = Snapshot::default();
        snapshot.objects.push(ListedObject {
            collection: Collection::core("persistentvolumeclaims", "a"),
            json: json!({"metadata": metadata}),
        });
        snapshot.objects.push(ListedObject {
            collection: Collection::core("pods", pod_namespace),
            json: json!({"metadata": {"name": "p"}, "spec": {"nodeName": node, "volumes": volumes}}),
        });
        let controllers = Some(ControllerSet::GarbageCollector);
        let state = ClusterState::read(&snapshot, &History::default(), controllers).await;
        state.unwrap().is_busy
    }

    #[tokio::test]
    async fn a_deleted_claim_is_waited_for_unless_a_scheduled_pod_holds_it() {
        let protection = "kubernetes.io/pvc-protection";
        assert!(is_busy(protection, "a", Some("node"), "other").await);
        assert!(is_busy(protection, "b", Some("node"), "data").await);
        assert!(is_busy(protection, "a", None, "data").await);
        assert!(!is_busy(protection, "a", Some("node"), "data").await);
        assert!(!is_busy("example.com/backup", "a", None, "other").await);
    }
}
