use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::OwnerReference};

use super::*;
use crate::internal::marks::Format;

fn owner(kind: &str, name: &str, uid: &str) -> OwnerReference {
    OwnerReference {
        kind: kind.into(),
        name: name.into(),
        uid: uid.into(),
        controller: Some(true),
        ..OwnerReference::default()
    }
}

fn parent() -> Parent<'static> {
    Parent {
        owner: "operator",
        namespace: Some("shop"),
        reference: owner("App", "web", "uid"),
    }
}

/// It is one child of this name, or `count` replicas with this `generateName`.
fn desired(name: &str, count: Option<usize>) -> Desired {
    Desired {
        kind: 0,
        namespace: Some("shop".into()),
        name: name.into(),
        count,
        stage: 0,
        is_create_only: false,
        ready_when: None,
        yielded: Vec::new(),
        marks: Marks {
            format: Format,
            digest: None,
        },
        initial: json!({}),
        managed: json!({}),
    }
}

/// The parent's unmarked child "web-1", with `changes` to its metadata.
fn child(changes: Value) -> Existing {
    let mut meta = json!({
        "name": "web-1",
        "generateName": "web-",
        "namespace": "shop",
        "ownerReferences": [parent().reference],
    });
    json_patch::merge(&mut meta, &changes);
    Existing::new(json!({"metadata": meta})).unwrap()
}

fn child_of(owner: OwnerReference) -> Existing {
    child(json!({"ownerReferences": [owner]}))
}

#[test]
fn only_a_namesake_of_the_parent_is_called_its_former_uid() {
    for (kind, name, why) in [
        ("App", "web", r#"App "web", of a former UID"#),
        ("App", "api", r#"App "api""#),
        ("Job", "web", r#"Job "web""#),
    ] {
        let found = ownership(&child_of(owner(kind, name, "other")), &parent());
        assert_eq!(
            found,
            Ownership::Foreign(format!("it is controlled by {why}"))
        );
    }
}

#[test]
fn an_unmarked_child_is_applied_a_replica_only_marked_and_a_terminating_one_awaited() {
    let need = |count, changes| {
        let kind = Kind::of::<Pod>();
        need(&kind, &desired("web-", count), &child(changes), &parent())
    };
    assert_eq!(need(None, json!({})), Need::Apply);
    assert_eq!(need(Some(1), json!({})), Need::Marks);
    let terminating = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
    assert_eq!(need(None, terminating), Need::Gone);
}

#[test]
fn the_state_follows_the_desired_object_and_the_fields_that_we_hold() {
    let state = |desired: &Desired, changes| state_of(desired, &child(changes), &parent());
    let mut desired = desired("web-1", None);
    let first = state(&desired, json!({}));
    assert_eq!(state(&desired, json!({"resourceVersion": "2"})), first);
    let ours = json!({"manager": "operator", "operation": "Apply", "fieldsV1": {"f:spec": {}}});
    assert_ne!(state(&desired, json!({"managedFields": [ours]})), first);
    desired.managed = json!({"spec": {}});
    assert_ne!(state(&desired, json!({})), first);
}

#[test]
fn adoption_keeps_other_owners_and_names_the_parent_once() {
    let plain = |uid| OwnerReference {
        controller: None,
        ..owner("App", "web", uid)
    };
    let child = child(json!({"ownerReferences": [plain("uid"), plain("other")]}));
    let patch = marking(&desired("web-1", None), &child, &parent());
    let expected = json!([plain("other"), parent().reference]);
    assert_eq!(patch["metadata"]["ownerReferences"], expected);
}

#[test]
fn a_child_is_named_by_its_kind_namespace_and_name() {
    let (named, here) = (desired("web-1", None), child(json!({})));
    assert!(is_named(&named, 0, &here));
    assert!(!is_named(&named, 1, &here));
    assert!(!is_named(&named, 0, &child(json!({"name": "web-2"}))));
    assert!(!is_named(&named, 0, &child(json!({"namespace": "mall"}))));
    assert!(!is_named(&desired("web-1", Some(1)), 0, &here));
}

#[test]
fn a_replica_has_the_prefix_the_namespace_and_our_parent() {
    let counts = |count, child| is_replica_of(&desired("web-", count), &child, &parent());
    assert!(counts(Some(1), child(json!({}))));
    assert!(!counts(None, child(json!({}))));
    assert!(!counts(Some(1), child(json!({"generateName": "api-"}))));
    assert!(!counts(Some(1), child(json!({"namespace": "mall"}))));
    assert!(!counts(Some(1), child_of(owner("App", "web", "other"))));
}
