//! A pod's status, as the scheduler and a kubelet write it.

use std::net::Ipv4Addr;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::testing::{items, yaml::text};

/// The restarts of a container in a crash loop. A kubelet would take hours to count them, and a Job
/// with `restartPolicy: OnFailure` fails only once they reach its `backoffLimit`.
const CRASH_LOOP_RESTARTS: u64 = 100;

/// The exit code of a process that SIGKILL ended.
const KILLED: i32 = 137;

/// The state of a pod. Its containers all share it. A string says what the pod is waiting for.
pub(super) enum PodState {
    Unschedulable(String),
    Creating(String),
    Misconfigured(String),
    Running { ready: bool },
    CrashLooping { exit_code: i32 },
    Ended { exit_code: i32 },
    Evicted,
}

pub(super) fn has_started(pod: &Value) -> bool {
    pod["status"]["phase"] != "Pending"
}

pub(super) fn has_ended(pod: &Value) -> bool {
    matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
}

/// Whether every container runs the image in the spec. A changed image restarts its container.
pub(super) fn is_running(pod: &Value) -> bool {
    items(&pod["spec"]["containers"]).iter().all(|container| {
        let status = find(
            &pod["status"]["containerStatuses"],
            "name",
            &container["name"],
        );
        status["state"]["running"].is_object() && status["image"] == container["image"]
    })
}

/// The time, in the whole seconds that the server stores.
pub(super) fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

/// The merge patch that makes the pod's status show `state`, or `None` if the status does.
pub(super) fn change(pod: &Value, state: &PodState) -> Option<Value> {
    let old = &pod["status"];
    let mut status = json!({"conditions": conditions(pod, state)});
    if matches!(state, PodState::Unschedulable(_)) {
        return (!contains(old, &status)).then_some(status);
    }
    status["phase"] = phase(pod, state).into();
    status["startTime"] = or_now(&old["startTime"]);
    status["containerStatuses"] = items(&pod["spec"]["containers"])
        .iter()
        .map(|it| container(it, &old["containerStatuses"], state))
        .collect();
    if let Some(containers) = pod["spec"]["initContainers"].as_array() {
        status["initContainerStatuses"] = containers
            .iter()
            .map(|it| init_container(pod, it, state))
            .collect();
    }
    if status["phase"] == "Running" && old["podIP"].is_null() {
        let address = address(pod);
        status["podIP"] = json!(address);
        status["podIPs"] = json!([{"ip": address}]);
    }
    if matches!(state, PodState::Evicted) {
        status["reason"] = "Evicted".into();
        status["message"] = "The node was low on resource: memory.".into();
    }
    // Before Kubernetes 1.34 the server drops this field, so its absence is no reason to write.
    let generation = &pod["metadata"]["generation"];
    let is_behind = old
        .get("observedGeneration")
        .is_some_and(|it| it != generation);
    let has_changed = is_behind || !contains(old, &status);
    status["observedGeneration"] = generation.clone();
    has_changed.then_some(status)
}

fn phase(pod: &Value, state: &PodState) -> &'static str {
    match state {
        PodState::Ended { exit_code: 0 } => "Succeeded",
        PodState::Ended { .. } | PodState::Evicted => "Failed",
        _ if is_initialized(pod, state) => "Running",
        _ => "Pending",
    }
}

fn is_initialized(pod: &Value, state: &PodState) -> bool {
    has_started(pod) || !matches!(state, PodState::Creating(_) | PodState::Misconfigured(_))
}

/// An address in the reserved range 240.0.0.0/8, so that a program which dials a pod reaches no real
/// host. The resource version makes it unique.
fn address(pod: &Value) -> Ipv4Addr {
    let version: u64 = text(&pod["metadata"]["resourceVersion"])
        .parse()
        .unwrap_or(1);
    let [.., b, c, d] = version.to_be_bytes();
    Ipv4Addr::new(240, b, c, d)
}

/// All of the pod's conditions, including those that others have set.
fn conditions(pod: &Value, state: &PodState) -> Vec<Value> {
    let old = &pod["status"]["conditions"];
    let mut all = items(old).to_vec();
    let mut set = |type_: &str, holds: bool, reason: Option<&str>, message: Option<&str>| {
        let status = if holds { "True" } else { "False" };
        let before = find(old, "type", &type_.into());
        let since = Some(&before["lastTransitionTime"]).filter(|_| before["status"] == status);
        let condition = json!({
            "type": type_,
            "status": status,
            "reason": reason,
            "message": message,
            "lastTransitionTime": or_now(since.unwrap_or(&Value::Null)),
        });
        match all.iter_mut().find(|it| it["type"] == type_) {
            Some(existing) => *existing = condition,
            None => all.push(condition),
        }
    };
    if let PodState::Unschedulable(message) = state {
        set("PodScheduled", false, Some("Unschedulable"), Some(message));
        return all;
    }

    let uninitialized = !is_initialized(pod, state) && pod["spec"]["initContainers"].is_array();
    let containers_unready = match state {
        PodState::Running { ready: true } => None,
        PodState::Ended { exit_code: 0 } => Some("PodCompleted"),
        PodState::Ended { .. } | PodState::Evicted => Some("PodFailed"),
        _ => Some("ContainersNotReady"),
    };
    let gate_is_closed = items(&pod["spec"]["readinessGates"])
        .iter()
        .any(|gate| find(old, "type", &gate["conditionType"])["status"] != "True");
    let unready = containers_unready.or(gate_is_closed.then_some("ReadinessGatesNotReady"));
    for (type_, why_not) in [
        ("PodScheduled", None),
        (
            "Initialized",
            uninitialized.then_some("ContainersNotInitialized"),
        ),
        ("ContainersReady", containers_unready),
        ("Ready", unready),
    ] {
        set(type_, why_not.is_none(), why_not, None);
    }
    if matches!(state, PodState::Evicted) {
        set("DisruptionTarget", true, Some("TerminationByKubelet"), None);
    }
    all
}

/// An init container has completed once the pod has started, unless it is a sidecar.
fn init_container(pod: &Value, spec: &Value, state: &PodState) -> Value {
    let old = &pod["status"]["initContainerStatuses"];
    if spec["restartPolicy"] == "Always" || !is_initialized(pod, state) {
        return container(spec, old, state);
    }
    let mut status = container(spec, old, &PodState::Ended { exit_code: 0 });
    status["ready"] = true.into();
    status
}

fn container(spec: &Value, old_statuses: &Value, state: &PodState) -> Value {
    let old = find(old_statuses, "name", &spec["name"]);
    let waiting =
        |reason, message: &str| json!({"waiting": {"reason": reason, "message": message}});
    let terminated = |exit_code: i32, before: &Value| {
        json!({"terminated": {
            "exitCode": exit_code,
            "reason": if exit_code == 0 { "Completed" } else { "Error" },
            "finishedAt": or_now(&before["terminated"]["finishedAt"]),
        }})
    };
    let mut restarts = old["restartCount"].as_u64().unwrap_or_default();
    let mut last_state = old["lastState"].clone();
    let new_state = match state {
        PodState::Unschedulable(message) | PodState::Creating(message) => {
            waiting("ContainerCreating", message)
        }
        PodState::Misconfigured(message) => waiting("CreateContainerConfigError", message),
        PodState::Running { .. } => {
            json!({"running": {"startedAt": or_now(&old["state"]["running"]["startedAt"])}})
        }
        PodState::CrashLooping { exit_code } => {
            restarts = restarts.max(CRASH_LOOP_RESTARTS);
            last_state = terminated(*exit_code, &last_state);
            waiting("CrashLoopBackOff", "back-off restarting the container")
        }
        PodState::Ended { exit_code } => terminated(*exit_code, &old["state"]),
        PodState::Evicted => terminated(KILLED, &old["state"]),
    };
    json!({
        "name": spec["name"],
        "image": spec["image"],
        "ready": matches!(state, PodState::Running { ready: true }),
        "started": matches!(state, PodState::Running { .. }),
        "restartCount": restarts,
        "state": new_state,
        "lastState": last_state,
    })
}

/// The item of a list whose `field` has this value, or null.
fn find<'a>(list: &'a Value, field: &str, value: &Value) -> &'a Value {
    let found = items(list).iter().find(|item| item[field] == *value);
    found.unwrap_or(&Value::Null)
}

fn or_now(time: &Value) -> Value {
    time.as_str().map_or_else(now, str::to_owned).into()
}

/// Whether `stored` has everything in `wanted`. The server adds empty fields of its own.
fn contains(stored: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().all(|(key, it)| contains(&stored[key], it)),
        Value::Array(list) => {
            let stored = items(stored);
            stored.len() == list.len() && stored.iter().zip(list).all(|(a, b)| contains(a, b))
        }
        _ => stored == wanted,
    }
}
