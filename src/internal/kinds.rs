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
