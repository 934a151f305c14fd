//! What this crate knows about particular kinds.

use serde_json::Value;

/// The API groups of kube-apiserver itself whose names have a dot. CRDs may use other groups under
/// `k8s.io`, as the Gateway API does.
const BUILT_IN_GROUPS: [&str; 17] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "internal.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

/// Deleting an object of one of these kinds destroys data, or other objects.
const HOLD_DATA: [(&str, &str); 4] = [
    ("", "Namespace"),
    ("", "PersistentVolume"),
    ("", "PersistentVolumeClaim"),
    ("apiextensions.k8s.io", "CustomResourceDefinition"),
];

/// The annotations that make sense only on the object that a tool or a controller put them on.
pub(crate) const NEVER_COPIED: [&str; 6] = [
    // With this annotation, `kubectl apply` would treat the copy as an object that it manages.
    "kubectl.kubernetes.io/last-applied-configuration",
    // The server or a controller sets these annotations, and would undo each write.
    "deployment.kubernetes.io/revision",
    "deployment.kubernetes.io/desired-replicas",
    "deployment.kubernetes.io/max-replicas",
    "deprecated.daemonset.template.generation",
    "endpoints.kubernetes.io/last-change-trigger-time",
];

/// The fields that hold the keys of a ConfigMap or Secret.
const KEY_MAPS: [&str; 3] = ["data", "binaryData", "stringData"];

/// Whether kube-apiserver itself serves this API group. The group of a CRD always has a dot.
pub(crate) fn is_built_in(group: &str) -> bool {
    !group.contains('.')
        || group
            .strip_suffix(".k8s.io")
            .is_some_and(|it| BUILT_IN_GROUPS.contains(&it))
}

/// Whether objects of this kind are kept unless the user asks for their deletion.
pub(crate) fn is_protected(group: &str, kind: &str) -> bool {
    HOLD_DATA.contains(&(group, kind))
}

/// The keys of a ConfigMap or Secret. An object of another kind has none.
pub(crate) fn keys<'a>(
    group: &str,
    kind: &str,
    object: &'a Value,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let has_keys = group.is_empty() && matches!(kind, "ConfigMap" | "Secret");
    let maps = KEY_MAPS
        .iter()
        .filter(move |_| has_keys)
        .filter_map(|map| object[map].as_object());
    maps.flat_map(|map| map.keys().map(String::as_str))
}

/// Whether a ConfigMap or Secret has this key.
pub(crate) fn has_key(object: &Value, key: &str) -> bool {
    KEY_MAPS.iter().any(|map| !object[map][key].is_null())
}

/// JSON pointers to the fields whose values the cluster picks for each object. Another object cannot
/// have the same values.
pub(crate) fn assigned_fields(
    group: &str,
    kind: &str,
    object: impl FnOnce() -> Value,
) -> Vec<String> {
    let mut fields = Vec::new();
    match (group, kind) {
        ("", "Service") => {
            let spec = &object()["spec"];
            if spec["clusterIP"] != "None" {
                fields.extend(["/spec/clusterIP".into(), "/spec/clusterIPs".into()]);
            }
            let ports = 0..spec["ports"].as_array().map_or(0, Vec::len);
            fields.extend(ports.map(|index| format!("/spec/ports/{index}/nodePort")));
            fields.push("/spec/healthCheckNodePort".into());
        }
        ("batch", "Job") if object()["spec"]["manualSelector"] != true => {
            fields.push("/spec/selector".into());
            for labels in ["/metadata/labels", "/spec/template/metadata/labels"] {
                fields.extend(
                    ["controller-uid", "batch.kubernetes.io~1controller-uid"]
                        .map(|it| format!("{labels}/{it}")),
                );
            }
        }
        ("", "PersistentVolumeClaim") => {
            fields.push("/spec/volumeName".into());
            let binding = [
                "pv.kubernetes.io~1bind-completed",
                "pv.kubernetes.io~1bound-by-controller",
                "volume.kubernetes.io~1selected-node",
            ];
            fields.extend(binding.map(|it| format!("/metadata/annotations/{it}")));
        }
        _ => {}
    }
    fields
}

/// A JSON pointer to the pod spec within an object of a built-in kind that makes pods.
pub(crate) fn pod_template(group: &str, kind: &str) -> Option<&'static str> {
    match (group, kind) {
        ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
        | ("batch", "Job")
        | ("", "ReplicationController") => Some("/spec/template/spec"),
        ("batch", "CronJob") => Some("/spec/jobTemplate/spec/template/spec"),
        ("", "PodTemplate") => Some("/template/spec"),
        _ => None,
    }
}
