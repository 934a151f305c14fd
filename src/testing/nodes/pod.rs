//! What the scheduler and a kubelet do with a pod.
//!
//! 1. A pod with no node is bound, once it has no scheduling gates and its claims are bound.
//! 2. It stays Pending until everything that it needs exists. Those objects are read live, since a
//!    watch of ConfigMaps may lag behind the watch of pods.
//! 3. It then follows its [`PodBehavior`]. Whenever its containers have to start again, the sources
//!    of their environment are read again.
//! 4. When it is deleted its containers end at once, and then it is removed.

use k8s_openapi::api::core::v1::Pod;
use kube_client::{Client, Result};
use serde_json::{Value, json};

use super::{
    NODES, PodBehavior, api,
    dispatch::NextStep,
    hold::StartHold,
    status::{self, PodState},
    storage,
};
use crate::testing::{
    items,
    needs::{PodNeed, Purpose, needs},
    yaml::text,
};

/// The exit code of a process that SIGTERM ended.
const TERMINATED: i32 = 143;

pub(super) enum Action {
    Bind,
    /// Tells the provisioner that this claim has its first consumer.
    SelectNodeFor(Value),
    SetStatus(Value),
    Remove,
    Wait,
}

pub(super) async fn step(client: &Client, pod: &Value) -> Result<NextStep> {
    match plan(client, pod).await? {
        None => {}
        Some(Action::Bind) => bind(client, pod).await?,
        Some(Action::SelectNodeFor(claim)) => {
            storage::select_node(client, &claim, node_for(pod)).await?;
        }
        Some(Action::SetStatus(status)) => api::set_status::<Pod>(client, pod, status).await?,
        Some(Action::Remove) => api::delete::<Pod>(client, pod).await?,
        Some(Action::Wait) => return Ok(NextStep::AfterDelay),
    }
    Ok(NextStep::OnChange)
}

/// The next thing to do for a pod, if there is any. This only reads.
pub(super) async fn plan(client: &Client, pod: &Value) -> Result<Option<Action>> {
    let node = text(&pod["spec"]["nodeName"]);
    if node.is_empty() {
        schedule(client, pod).await
    } else if !NODES.contains(&node) {
        Ok(None)
    } else if api::is_being_deleted(pod) {
        Ok(terminate(pod))
    } else if status::has_ended(pod) {
        Ok(None)
    } else if !status::has_started(pod) && StartHold::covers(api::namespace(pod)) {
        Ok(Some(Action::Wait))
    } else {
        run(client, pod).await
    }
}

/// Whether a change to this object, in the pod's namespace, may decide whether the pod starts.
pub(super) fn waits_for(pod: &Value, kind: &str, name: &str) -> bool {
    let is_that_object = |need: &PodNeed| need.resource.kind == kind && need.name == name;
    !status::is_running(pod) && !status::has_ended(pod) && needs_of(pod).iter().any(is_that_object)
}

fn needs_of(pod: &Value) -> Vec<PodNeed> {
    needs(api::name(pod), &pod["spec"])
}

async fn read(client: &Client, pod: &Value, need: &PodNeed) -> Result<Option<Value>> {
    let api = api::of_resource(client, api::namespace(pod), &need.resource);
    api::get(&api, &need.name).await
}

fn show(pod: &Value, state: &PodState) -> Option<Action> {
    status::change(pod, state).map(Action::SetStatus)
}

async fn schedule(client: &Client, pod: &Value) -> Result<Option<Action>> {
    let is_gated = !items(&pod["spec"]["schedulingGates"]).is_empty();
    if is_gated || api::is_being_deleted(pod) || status::has_ended(pod) {
        return Ok(None);
    }
    for need in needs_of(pod).iter().filter(|need| need.is_claim()) {
        let claim = read(client, pod, need).await?;
        let Some(problem) = need.unmet_by(claim.as_ref()) else {
            continue;
        };
        return Ok(match claim {
            Some(claim) if storage::awaits_consumer(client, &claim).await? => {
                Some(Action::SelectNodeFor(claim))
            }
            _ => show(pod, &PodState::Unschedulable(problem)),
        });
    }
    Ok(Some(Action::Bind))
}

/// A DaemonSet's pod names its node in its affinity. Every other pod goes to the first node, so
/// that two runs of a test give the same objects.
fn node_for(pod: &Value) -> &str {
    let affinity = &pod["spec"]["affinity"]["nodeAffinity"];
    let terms = &affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    items(terms)
        .iter()
        .flat_map(|term| items(&term["matchFields"]))
        .find(|field| field["key"] == "metadata.name" && field["operator"] == "In")
        .map_or(NODES[0], |field| text(&field["values"][0]))
}

async fn bind(client: &Client, pod: &Value) -> Result<()> {
    let name = api::name(pod);
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": name, "resourceVersion": pod["metadata"]["resourceVersion"]},
        "target": {"kind": "Node", "name": node_for(pod)},
    });
    api::of::<Pod>(client, api::namespace(pod))
        .create_subresource::<_, Value>("binding", name, &Default::default(), &binding)
        .await
        .map(drop)
}

async fn run(client: &Client, pod: &Value) -> Result<Option<Action>> {
    let behavior = match PodBehavior::of(pod) {
        Ok(behavior) => behavior,
        Err(message) => return Ok(show(pod, &PodState::Misconfigured(message))),
    };
    if behavior != PodBehavior::Evict
        && !status::is_running(pod)
        && let Some(blocked) = obstacle(client, pod).await?
    {
        return Ok(show(pod, &blocked));
    }
    let has_started = status::has_started(pod);
    let state = match (behavior, text(&pod["spec"]["restartPolicy"])) {
        (PodBehavior::Run, _) => PodState::Running { ready: true },
        (PodBehavior::NeverReady, _) => PodState::Running { ready: false },
        (PodBehavior::Succeed, "Always") => PodState::CrashLooping { exit_code: 0 },
        (PodBehavior::Succeed, _) if has_started => PodState::Ended { exit_code: 0 },
        (PodBehavior::Succeed, _) => PodState::Running { ready: true },
        (PodBehavior::Fail, "Never") => PodState::Ended { exit_code: 1 },
        (PodBehavior::Fail, _) => PodState::CrashLooping { exit_code: 1 },
        // A ReplicaSet replaces an evicted pod at once, so without this pause a template that
        // evicts would make pods as fast as the server can store them.
        (PodBehavior::Evict, _) if !has_started && was_created_this_second(pod) => {
            return Ok(Some(Action::Wait));
        }
        (PodBehavior::Evict, _) => PodState::Evicted,
    };
    Ok(show(pod, &state))
}

fn was_created_this_second(pod: &Value) -> bool {
    pod["metadata"]["creationTimestamp"] == status::now()
}

/// What keeps the pod's containers from starting, if anything does.
async fn obstacle(client: &Client, pod: &Value) -> Result<Option<PodState>> {
    for need in needs_of(pod) {
        if need.purpose == Purpose::Setup && status::has_started(pod) {
            continue;
        }
        if let Some(problem) = need.unmet_by(read(client, pod, &need).await?.as_ref()) {
            return Ok(Some(match need.purpose {
                Purpose::Setup => PodState::Creating(problem),
                Purpose::Environment => PodState::Misconfigured(problem),
            }));
        }
    }
    Ok(None)
}

fn terminate(pod: &Value) -> Option<Action> {
    if status::has_ended(pod) {
        // With no grace period left, only finalizers keep the pod.
        return (pod["metadata"]["deletionGracePeriodSeconds"] != 0).then_some(Action::Remove);
    }
    // A server shuts down cleanly. A Job must not count a pod that was cut short as a success.
    let is_clean = status::is_running(pod) && pod["spec"]["restartPolicy"] == "Always";
    let exit_code = if is_clean { 0 } else { TERMINATED };
    show(pod, &PodState::Ended { exit_code })
}
