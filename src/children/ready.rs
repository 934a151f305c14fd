//! Whether a child is ready, at the generation that it has.

use serde_json::Value;

use super::{Kind, desired::Desired, existing::Existing};

use crate::internal::kinds::is_built_in;

pub(super) fn is_ready(kind: &Kind, desired: &Desired, child: &Existing) -> bool {
    let observed = child.json["status"]["observedGeneration"].as_i64();
    let is_behind = observed.is_some() && observed < child.meta.generation;
    if child.is_terminating() || is_behind {
        return false;
    }
    match &desired.ready_when {
        Some(ready_when) => ready_when(&child.json),
        None => is_ready_by_default(&kind.endpoint.group, &kind.endpoint.kind, &child.json),
    }
}

fn is_ready_by_default(group: &str, kind: &str, json: &Value) -> bool {
    let status = &json["status"];
    let count = |field: &str| status[field].as_i64().unwrap_or_default();
    let all_are = |wanted: i64, fields: &[&str]| {
        count("observedGeneration") > 0 && fields.iter().all(|field| count(field) == wanted)
    };
    let replicas = json["spec"]["replicas"].as_i64().unwrap_or(1);
    match (group, kind) {
        ("apps", "Deployment" | "StatefulSet") => all_are(
            replicas,
            &["replicas", "updatedReplicas", "availableReplicas"],
        ),
        ("apps", "ReplicaSet") => all_are(replicas, &["replicas", "availableReplicas"]),
        ("apps", "DaemonSet") => all_are(
            count("desiredNumberScheduled"),
            &["updatedNumberScheduled", "numberAvailable"],
        ),
        ("batch", "Job") => has_condition(json, "Complete"),
        ("", "Pod") => has_condition(json, "Ready") || status["phase"] == "Succeeded",
        ("", "PersistentVolumeClaim") => status["phase"] == "Bound",
        ("apiextensions.k8s.io", _) => has_condition(json, "Established"),
        _ => is_built_in(group) || has_condition(json, "Ready"),
    }
}

fn has_condition(json: &Value, type_: &str) -> bool {
    let generation = json["metadata"]["generation"].as_i64();
    let mut conditions = json["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions.any(|condition| {
        let observed = condition["observedGeneration"].as_i64();
        let is_current = observed.is_none() || observed >= generation;
        condition["type"] == type_ && condition["status"] == "True" && is_current
    })
}

/// Orders the replicas that are not ready. A lower one has got less far.
pub(super) fn progress(child: &Existing) -> impl Ord + use<> {
    let phase = &child.json["status"]["phase"];
    let is_scheduled = child.json["spec"]["nodeName"].is_string();
    (phase != "Failed", is_scheduled, phase == "Running")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_is_ready_by_its_own_status() {
        let condition = |type_: &str, status: &str, generation: i64| json!({"conditions": [{"type": type_, "status": status, "observedGeneration": generation}]});
        let rollout = |all: i64, updated: i64| json!({"observedGeneration": 2, "replicas": all, "updatedReplicas": updated, "availableReplicas": all});
        let daemons = |available: i64| json!({"observedGeneration": 2, "desiredNumberScheduled": 3, "updatedNumberScheduled": 3, "numberAvailable": available});
        for (group, kind, ready, not_ready) in [
            ("apps", "Deployment", rollout(2, 2), rollout(3, 2)),
            ("apps", "StatefulSet", rollout(2, 2), rollout(2, 1)),
            ("apps", "ReplicaSet", rollout(2, 0), rollout(1, 0)),
            ("apps", "DaemonSet", daemons(3), daemons(2)),
            (
                "apps",
                "DaemonSet",
                json!({"observedGeneration": 2}),
                json!({}),
            ),
            (
                "batch",
                "Job",
                condition("Complete", "True", 2),
                condition("Failed", "True", 2),
            ),
            (
                "",
                "Pod",
                condition("Ready", "True", 2),
                condition("Ready", "False", 2),
            ),
            (
                "",
                "Pod",
                json!({"phase": "Succeeded"}),
                json!({"phase": "Running"}),
            ),
            (
                "",
                "PersistentVolumeClaim",
                json!({"phase": "Bound"}),
                json!({}),
            ),
            (
                "apiextensions.k8s.io",
                "",
                condition("Established", "True", 2),
                json!({}),
            ),
            (
                "a.test",
                "Thing",
                condition("Ready", "True", 2),
                condition("Ready", "True", 1),
            ),
            (
                "gateway.networking.k8s.io",
                "Gateway",
                condition("Ready", "True", 2),
                json!({}),
            ),
        ] {
            for (status, expected) in [(ready, true), (not_ready, false)] {
                let json = json!({"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": status});
                assert_eq!(
                    is_ready_by_default(group, kind, &json),
                    expected,
                    "{kind} {status}"
                );
            }
        }
        assert!(is_ready_by_default("", "ConfigMap", &json!({})));
        assert!(is_ready_by_default(
            "rbac.authorization.k8s.io",
            "Role",
            &json!({})
        ));
    }
}
