//! Changes one field of a child, as a person with kubectl might.

use kube_client::{Client, api::Patch};
use serde_json::{Value, json};

use super::compare::{Aliases, ListedObject, Snapshot};
use crate::{
    Result,
    testing::{failed_to, history::WriteKind, items},
};

/// Operators commonly write these only once, or they are a record and not a wish.
const LEFT_ALONE: [&str; 8] = [
    "controllerrevisions",
    "jobs",
    "leases",
    "namespaces",
    "persistentvolumeclaims",
    "persistentvolumes",
    "pods",
    "secrets",
];

/// Fields that have no default, so that the operator must have set them. They are tried first.
const PREFERRED: [&str; 4] = [
    "/containers/0/image",
    "/data/",
    "/spec/selector/",
    "/subjects/0/name",
];

/// How many fields are tried, in case the server does not allow a change.
const ATTEMPTS: usize = 10;

/// A change of one field.
struct FieldEdit {
    /// The path, as a JSON pointer.
    pointer: String,
    value: Value,
}

/// The objects that the operator created, and that have a field to edit.
pub(super) fn children(snapshot: &Snapshot) -> impl Iterator<Item = &ListedObject> {
    snapshot.objects.iter().filter(|object| {
        let mut writes = snapshot.operator_writes_to(object);
        writes.any(|it| it.change == WriteKind::Create)
            && !object.is_being_deleted()
            && !LEFT_ALONE.contains(&&*object.collection.resource)
            && !edits(&object.json).is_empty()
    })
}

/// Edits the child that has this label. It gives `false` if there is no such child, or if the server
/// allows none of the edits.
pub(super) async fn edit(
    snapshot: &Snapshot,
    label: &str,
    aliases: &Aliases,
    client: &Client,
) -> Result<bool> {
    let Some(child) =
        children(snapshot).find(|it| aliases.label(&it.collection, it.name()) == label)
    else {
        return Ok(false);
    };
    let api = child.collection.api(client);
    let params = kube_client::api::PatchParams {
        field_manager: Some("kubectl-edit".to_owned()),
        ..Default::default()
    };
    for edit in edits(&child.json).into_iter().take(ATTEMPTS) {
        let mut request = kube_client::core::Request::new(api.resource_url())
            .patch(
                child.name(),
                &params,
                &Patch::Merge(
                    json!([{"op": "replace", "path": edit.pointer, "value": edit.value}]),
                ),
            )
            .map_err(failed_to("build a patch"))?;
        // kube has `Patch::Json` only behind a feature.
        let json_patch = http::HeaderValue::from_static("application/json-patch+json");
        request
            .headers_mut()
            .insert(http::header::CONTENT_TYPE, json_patch);
        match client.request_text(request).await {
            Ok(_) => return Ok(true),
            Err(kube_client::Error::Api(status)) if status.code < 500 => {}
            Err(error) => return Err(failed_to(&format!("edit {label}"))(error)),
        }
    }
    Ok(false)
}

/// An edit for each field that a client has set, with the preferred fields first.
fn edits(object: &Value) -> Vec<FieldEdit> {
    let managers = items(&object["metadata"]["managedFields"]).iter();
    let owned: Vec<&Value> = managers.map(|it| &it["fieldsV1"]).collect();
    let mut edits = Vec::new();
    for (name, value) in object.as_object().into_iter().flatten() {
        if !matches!(&**name, "apiVersion" | "kind" | "metadata" | "status") {
            collect_field("", name, value, Some(&owned), &mut edits);
        }
    }
    let rank = |edit: &FieldEdit| PREFERRED.iter().position(|it| edit.pointer.contains(it));
    edits.sort_by_key(|edit| rank(edit).unwrap_or(PREFERRED.len()));
    edits
}

/// `owned` has the part of each manager's `fieldsV1` for the field's parent. It is `None` inside a
/// list or an atomic map, where every field counts as set.
fn collect_field(
    parent: &str,
    name: &str,
    value: &Value,
    owned: Option<&[&Value]>,
    edits: &mut Vec<FieldEdit>,
) {
    let key = format!("f:{name}");
    let owned: Option<Vec<&Value>> =
        owned.map(|sets| sets.iter().filter_map(|set| set.get(&key)).collect());
    if owned.as_ref().is_some_and(Vec::is_empty) {
        return;
    }
    let owned = owned.filter(|sets| sets.iter().any(|set| **set != json!({})));
    let pointer = format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"));
    let value = match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                collect_field(&pointer, name, value, owned.as_deref(), edits);
            }
            return;
        }
        Value::Array(items) => {
            if let Some(first) = items.first() {
                collect_field(&pointer, "0", first, None, edits);
            }
            return;
        }
        Value::Null => return,
        Value::Bool(flag) => json!(!flag),
        Value::Number(number) => json!(number.as_i64().unwrap_or_default().saturating_add(1)),
        Value::String(text) => json!(format!("{text}-edited")),
    };
    edits.push(FieldEdit { pointer, value });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_comes_first_and_a_default_that_nobody_owns_is_not_edited() {
        let owned = json!({"f:spec": {"f:a/b": {}, "f:template": {}}});
        let object = json!({
            "metadata": {"managedFields": [{"fieldsV1": owned}]},
            "spec": {"a/b": 1, "defaulted": true, "template": {"containers": [{"image": "web"}]}},
            "status": {"ready": true},
        });
        let found = edits(&object)
            .into_iter()
            .map(|it| format!("{} {}", it.pointer, it.value));
        assert_eq!(
            Vec::from_iter(found),
            [
                "/spec/template/containers/0/image \"web-edited\"",
                "/spec/a~1b 2"
            ]
        );
    }
}
