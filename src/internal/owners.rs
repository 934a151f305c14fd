//! What an owner reference means to the garbage collector, and so to us.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

/// The reference to an object's controller, if it has one.
pub(crate) fn controller_of(child: &ObjectMeta) -> Option<&OwnerReference> {
    let mut references = child.owner_references.iter().flatten();
    references.find(|reference| reference.controller == Some(true))
}

/// Whether `reference` is to an object of this group and kind. Its version does not matter: one
/// object is served under every version of its kind.
pub(crate) fn is_of_kind(reference: &OwnerReference, group: &str, kind: &str) -> bool {
    group_of(reference) == group && reference.kind == kind
}

/// Whether two references in one namespace are to the same object.
pub(crate) fn is_same_owner(a: &OwnerReference, b: &OwnerReference) -> bool {
    is_of_kind(a, group_of(b), &b.kind) && a.name == b.name && a.uid == b.uid
}

/// Whether an object in `owner_namespace` can own one in `child_namespace`, where `None` stands
/// for a cluster-scoped object.
///
/// An owner reference has no namespace, so the garbage collector looks for a namespaced owner in
/// the child's namespace. If the owner is not there, the collector deletes the child.
pub(crate) fn can_own(owner_namespace: Option<&str>, child_namespace: Option<&str>) -> bool {
    owner_namespace.is_none() || owner_namespace == child_namespace
}

/// The core group's `apiVersion` is a bare version.
fn group_of(reference: &OwnerReference) -> &str {
    match reference.api_version.split_once('/') {
        Some((group, _version)) => group,
        None => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reference([api_version, kind, name, uid]: [&str; 4]) -> OwnerReference {
        OwnerReference {
            api_version: api_version.into(),
            kind: kind.into(),
            name: name.into(),
            uid: uid.into(),
            ..OwnerReference::default()
        }
    }

    #[test]
    fn an_owner_is_its_group_kind_name_and_uid() {
        let owner = reference(["a.test/v1", "App", "shop", "1"]);
        for (other, expected) in [
            (["a.test/v2", "App", "shop", "1"], true),
            (["b.test/v1", "App", "shop", "1"], false),
            (["v1", "App", "shop", "1"], false),
            (["a.test/v1", "Job", "shop", "1"], false),
            (["a.test/v1", "App", "blog", "1"], false),
            (["a.test/v1", "App", "shop", "2"], false),
        ] {
            assert_eq!(
                is_same_owner(&owner, &reference(other)),
                expected,
                "{other:?}"
            );
        }
        assert!(is_of_kind(&reference(["v1", "Pod", "p", "1"]), "", "Pod"));
    }

    #[test]
    fn a_namespaced_object_owns_only_its_neighbours() {
        assert!(can_own(Some("a"), Some("a")));
        assert!(can_own(None, Some("a")));
        assert!(can_own(None, None));
        assert!(!can_own(Some("a"), Some("b")));
        assert!(!can_own(Some("a"), None));
    }
}
