//! What this crate knows about particular kinds.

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
