//! Checks a caller's set, and turns each member into the object that is to be written.

use std::collections::HashSet;

use json_patch::jsonptr::PointerBuf;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Kind,
    kind::undeclared,
    marks::{MARKS_ANNOTATION, Marks, OWNER_LABEL, PARENT_LABEL},
    set::{Member, ReadyWhen},
};
use crate::{
    Error, Result,
    internal::{
        digest::digest,
        json::without_nulls,
        marks::{self, Format},
        names, owners,
    },
    write::step::fold_string_data,
};

/// The parent, as its children name it.
pub(super) struct Parent<'a> {
    /// The name of the operator.
    pub owner: &'a str,
    pub namespace: Option<&'a str>,
    pub reference: OwnerReference,
}

/// One child that should exist, or several that are alike.
pub(super) struct Desired {
    /// The position of its kind among those declared.
    pub kind: usize,
    pub namespace: Option<String>,
    /// For replicas, their `generateName`.
    pub name: String,
    pub count: Option<usize>,
    pub stage: usize,
    pub is_create_only: bool,
    pub ready_when: Option<ReadyWhen>,
    pub yielded: Vec<PointerBuf>,
    pub marks: Marks,
    /// What a create sends.
    pub initial: Value,
    /// The fields that stay ours: `initial` without those that are yielded.
    pub managed: Value,
}

/// Checks the whole set, so that a mistake in it stops the pass before its first write.
pub(super) fn prepare(
    members: Vec<Member>,
    kinds: &[&Kind],
    parent: &Parent<'_>,
) -> Result<Vec<Desired>> {
    let mut all = Vec::new();
    let mut seen = HashSet::new();
    for member in members {
        let subject = subject_of(&member.child.json);
        let invalid = |why: &str| Error::invalid(format!("invalid child {subject}: {why}"));
        let desired = Desired::new(member, kinds, parent).map_err(|why| invalid(&why))?;
        let place = (desired.kind, desired.namespace.clone());
        if !seen.insert((place, desired.name.clone(), desired.count.is_some())) {
            return Err(invalid("it is desired twice"));
        }
        all.push(desired);
    }
    Ok(all)
}

fn subject_of(json: &Value) -> String {
    let meta = &json["metadata"];
    let name = meta["name"].as_str().or(meta["generateName"].as_str());
    let kind = json["kind"].as_str().unwrap_or("object");
    format!("{kind} {:?}", name.unwrap_or_default())
}

impl Desired {
    fn new(member: Member, kinds: &[&Kind], parent: &Parent<'_>) -> Result<Self, String> {
        let Member {
            child,
            count,
            stage,
        } = member;
        let mut json = without_nulls(child.json);
        let meta = json.get("metadata").map(ObjectMeta::deserialize);
        let Some(Ok(meta)) = meta else {
            return Err("it does not serialize as an object with metadata".into());
        };
        let position = match (json["apiVersion"].as_str(), json["kind"].as_str()) {
            (Some(api_version), Some(kind)) => kinds
                .iter()
                .position(|it| it.is(api_version, kind))
                .ok_or_else(|| undeclared(api_version, kind))?,
            _ => kinds
                .iter()
                .position(|it| it.type_id == Some(child.type_id))
                .ok_or("it has no apiVersion and kind, and its type was not declared")?,
        };
        let kind = kinds[position];
        let name = name_of(&meta, count.is_some())?;
        let namespace = namespace_of(&meta, kind, parent)?;
        let yielded = child.yielded.iter().map(|it| yieldable(it, &json));
        let yielded: Vec<PointerBuf> = yielded.collect::<Result<_, _>>()?;

        json["metadata"] = json!(metadata(meta, namespace.clone(), parent)?);
        json["apiVersion"] = kind.endpoint.api_version().into();
        json["kind"] = kind.endpoint.kind.clone().into();
        remove(&mut json, "status");
        if kind.is_secret() {
            fold_string_data(&mut json);
        }
        let mut managed = json.clone();
        for pointer in &yielded {
            pointer.delete(&mut managed);
        }
        let marks = Marks {
            format: Format,
            digest: (!child.is_create_only).then(|| digest_of(&managed, kind)),
        };
        for body in [&mut json, &mut managed] {
            body["metadata"]["annotations"][MARKS_ANNOTATION] = marks::print(&marks).into();
        }
        Ok(Self {
            kind: position,
            namespace,
            name,
            count,
            stage,
            is_create_only: child.is_create_only,
            ready_when: child.ready_when,
            yielded,
            marks,
            initial: json,
            managed,
        })
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }
}

fn name_of(meta: &ObjectMeta, is_template: bool) -> Result<String, String> {
    let name = match (&meta.name, &meta.generate_name) {
        (Some(name), _) if !is_template => name,
        (None, Some(prefix)) if is_template => prefix,
        _ if is_template => return Err("replicas need a generateName, and no name".into()),
        _ => return Err("it has no name; for a generateName use replicas()".into()),
    };
    names::segment(name).map_err(|error| error.message().to_owned())?;
    Ok(name.clone())
}

/// The garbage collector would delete at once a child whose owner it cannot find.
fn namespace_of(
    meta: &ObjectMeta,
    kind: &Kind,
    parent: &Parent<'_>,
) -> Result<Option<String>, String> {
    let given = meta.namespace.as_deref().filter(|it| !it.is_empty());
    let namespace = given.or(parent.namespace).filter(|_| kind.is_namespaced);
    match namespace {
        Some(namespace) => names::namespace(namespace).map_err(|it| it.message().to_owned())?,
        None if kind.is_namespaced => {
            return Err("it needs a namespace, since its parent has none".into());
        }
        None => {}
    }
    if !owners::can_own(parent.namespace, namespace) {
        return Err("a namespaced parent can own only objects in its own namespace".into());
    }
    Ok(namespace.map(str::to_owned))
}

/// The caller's metadata with our labels and owner reference, and without what the server sets.
fn metadata(
    given: ObjectMeta,
    namespace: Option<String>,
    parent: &Parent<'_>,
) -> Result<ObjectMeta, String> {
    let mut references = given.owner_references.unwrap_or_default();
    references.retain(|it| it.uid != parent.reference.uid);
    if references.iter().any(|it| it.controller == Some(true)) {
        return Err("it names another object as its controller".into());
    }
    references.push(parent.reference.clone());
    // A template that was copied from another object may carry that one's marks.
    let mut annotations = given.annotations.unwrap_or_default();
    annotations.remove(MARKS_ANNOTATION);
    let mut labels = given.labels.unwrap_or_default();
    labels.insert(OWNER_LABEL.into(), parent.owner.into());
    labels.insert(PARENT_LABEL.into(), parent.reference.uid.clone());
    Ok(ObjectMeta {
        name: given.name,
        generate_name: given.generate_name,
        namespace,
        labels: Some(labels),
        annotations: Some(annotations),
        finalizers: given.finalizers,
        owner_references: Some(references),
        ..ObjectMeta::default()
    })
}

fn yieldable(text: &str, json: &Value) -> Result<PointerBuf, String> {
    let refuse = |why: &str| format!("cannot yield {text:?}: {why}");
    let pointer = PointerBuf::parse(text).map_err(|_| refuse("it is no JSON pointer"))?;
    let tokens: Vec<String> = pointer.tokens().map(|it| it.decoded().into()).collect();
    let tokens: Vec<&str> = tokens.iter().map(String::as_str).collect();
    let is_ours = match tokens[..] {
        ["metadata", "labels" | "annotations", name] => name.starts_with(marks::PREFIX),
        [] | ["apiVersion" | "kind" | "metadata", ..] => true,
        _ => false,
    };
    if is_ours {
        return Err(refuse("a child is known by it"));
    }
    let holder = pointer.parent().and_then(|it| it.resolve(json).ok());
    if holder.is_some_and(Value::is_array) {
        return Err(refuse("it is an item of a list"));
    }
    Ok(pointer)
}

/// The values of a Secret stay out of it, since a digest of a weak password gives that away.
fn digest_of(managed: &Value, kind: &Kind) -> String {
    let mut json = managed.clone();
    let data = json.get_mut("data").and_then(Value::as_object_mut);
    if let Some(data) = data.filter(|_| kind.is_secret()) {
        data.values_mut().for_each(|value| *value = Value::Null);
    }
    format!("{:016x}", fingerprint(json))
}

pub(super) fn fingerprint(mut json: Value) -> u64 {
    // Another crate may have made serde_json keep the order in which keys were inserted.
    json.sort_all_objects();
    digest(json.to_string().as_bytes())
}

fn remove(json: &mut Value, field: &str) {
    if let Some(fields) = json.as_object_mut() {
        fields.remove(field);
    }
}
