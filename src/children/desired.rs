//! Checks a caller's set, and turns each member into the object that is to be written.

use std::{collections::HashSet, sync::OnceLock};

use ahash::RandomState;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    annotation::{CHILD_ANNOTATION, OWNER_LABEL, PARENT_LABEL, RUNS_ANNOTATION},
    kind::{Kind, undeclared},
    set::{Child, SetMember},
};
use crate::{
    Error, Result,
    internal::{
        annotations,
        digest::digest,
        json::without_nulls,
        key::Key,
        kinds::NEVER_COPIED,
        names, owners,
        yielded::{EmptyParents, YieldedFields},
    },
    write::step::fold_string_data,
};

/// The parent's identity, as it appears in the labels and owner references of its children.
pub(super) struct Parent<'a> {
    /// The name of the operator.
    pub owner: &'a str,
    pub namespace: Option<&'a str>,
    pub reference: OwnerReference,
}

/// One child that should exist, or a group of replicas.
pub(super) struct DesiredChild<'a> {
    /// The position of its kind among those declared.
    pub kind_at: usize,
    pub kind: &'a Kind,
    pub namespace: Option<String>,
    /// The child's name, or the `generateName` of replicas.
    pub name: String,
    pub count: Option<usize>,
    pub stage: usize,
    /// The ID of the run, if the child is a Job that runs once.
    pub run: Option<String>,
    /// A hash of the caller's object, its options and the parent's UID. The hash is valid only within this process.
    pub fingerprint: u64,
    pub child: Child,
    /// Built on demand. A child that has already been compared with this fingerprint does not need the body.
    body: OnceLock<Result<Body>>,
}

/// A desired object as it is written. Our annotation is left empty here, and is filled in for each write.
pub(super) struct Body {
    /// The fields that we manage: the desired object without its yielded fields.
    pub managed: Value,
    /// What a create sends, if some fields are yielded.
    with_yielded: Option<Value>,
    pub yielded: YieldedFields,
    /// The digest of `managed`. A create-only child has no digest.
    pub digest: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TypeMeta {
    api_version: String,
    kind: String,
}

impl Parent<'_> {
    pub(super) fn uid(&self) -> &str {
        &self.reference.uid
    }
}

/// Finds the kind, namespace and name of each member, and rejects a member that is in the set twice.
pub(super) fn prepare<'a>(
    members: Vec<SetMember>,
    kinds: &[&'a Kind],
    parent: &Parent<'_>,
    hasher: &RandomState,
) -> Result<Vec<DesiredChild<'a>>> {
    let all: Vec<DesiredChild<'_>> = members
        .into_iter()
        .map(|member| DesiredChild::new(member, kinds, parent, hasher))
        .collect::<Result<_>>()?;
    let mut seen = HashSet::with_capacity(all.len());
    match all
        .iter()
        .find(|it| !seen.insert((it.kind_at, it.namespace(), &it.name, it.count.is_some())))
    {
        Some(twice) => Err(invalid(&twice.child, "it is desired twice")),
        None => Ok(all),
    }
}

fn invalid(child: &Child, why: &str) -> Error {
    let kind =
        serde_json::from_slice::<TypeMeta>(&child.json).map_or("object".into(), |it| it.kind);
    let name = child
        .name
        .as_deref()
        .or(child.generate_name.as_deref())
        .unwrap_or_default();
    Error::invalid(format!("invalid child {kind} {name:?}: {why}"))
}

impl<'a> DesiredChild<'a> {
    fn new(
        SetMember {
            child,
            count,
            stage,
        }: SetMember,
        kinds: &[&'a Kind],
        parent: &Parent<'_>,
        hasher: &RandomState,
    ) -> Result<Self> {
        let reject = |why: String| invalid(&child, &why);
        let kind_at = kind_of(&child, kinds).map_err(reject)?;
        let kind = kinds[kind_at];
        let name = name_of(&child, count.is_some()).map_err(reject)?;
        let namespace = namespace_of(&child, kind, parent).map_err(reject)?;
        if child.run_input.is_some() && (count.is_some() || !kind.endpoint.is("batch", "Job")) {
            return Err(reject("only a Job with a name can run once".into()));
        }
        // The ID leaves out the parent's UID, so that a parent which is restored from a backup keeps its runs.
        let run = child.run_input.as_ref().map(|input| {
            let identity = json!([parent.owner, parent.reference.name, namespace, name, input]);
            format!("{:016x}", digest(identity.to_string().as_bytes()))
        });
        if count.is_some_and(|count| i32::try_from(count).is_err()) {
            return Err(reject(
                "the number of replicas is too large; was a negative number cast to usize?".into(),
            ));
        }
        let fingerprint = hasher.hash_one((
            &child.json,
            child.is_create_only,
            &child.yielded,
            &run,
            count.is_some(),
            parent.uid(),
        ));
        Ok(Self {
            kind_at,
            kind,
            namespace,
            name,
            count,
            stage,
            run,
            fingerprint,
            child,
            body: OnceLock::new(),
        })
    }

    pub(super) fn body(&self, parent: &Parent<'_>) -> Result<&Body> {
        let body = self
            .body
            .get_or_init(|| Body::new(self, parent).map_err(|why| invalid(&self.child, &why)));
        body.as_ref().map_err(Error::clone)
    }

    pub(super) fn is_create_only(&self) -> bool {
        self.child.is_create_only || self.run.is_some()
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    pub(super) fn key(&self) -> Key {
        Key::new(self.namespace().unwrap_or_default(), &self.name)
    }

    /// The name of the member in a report, such as `Pod shop/worker-*`.
    pub(super) fn subject(&self) -> String {
        let wildcard = if self.count.is_some() { "*" } else { "" };
        self.kind
            .subject(self.namespace(), &format!("{}{wildcard}", self.name))
    }
}

impl Body {
    fn new(desired: &DesiredChild<'_>, parent: &Parent<'_>) -> Result<Self, String> {
        let DesiredChild { kind, child, .. } = desired;
        let mut json = without_nulls(serde_json::from_slice(&child.json).unwrap_or_default());
        let Some(Ok(meta)) = json.get("metadata").map(ObjectMeta::deserialize) else {
            return Err("it does not serialize as an object with metadata".into());
        };
        json["metadata"] = json!(metadata(meta, desired.namespace.clone(), parent)?);
        json["apiVersion"] = kind.endpoint.api_version().into();
        json["kind"] = kind.endpoint.kind.clone().into();
        if let Some(fields) = json.as_object_mut() {
            fields.remove("status");
            // The server fills in the rules of an aggregated ClusterRole.
            if kind.endpoint.is("rbac.authorization.k8s.io", "ClusterRole")
                && fields.contains_key("aggregationRule")
            {
                fields.remove("rules");
            }
        }
        if kind.is_secret() {
            fold_string_data(&mut json);
        }

        let mut yielded = yielded_fields(&child.yielded)?;
        let mut with_yielded = (!yielded.is_empty()).then(|| json.clone());
        if kind.is_scalable() && json["spec"]["replicas"].is_null() {
            // The default is 1, so dropping the field or recreating the object would scale it down.
            yielded
                .add("/spec/replicas".into())
                .map_err(|it| it.message().to_owned())?;
        }
        yielded
            .remove_from(&mut json, EmptyParents::Keep)
            .map_err(|it| it.message().to_owned())?;
        // Another crate may have made serde_json keep the order in which keys were inserted.
        json.sort_all_objects();
        let digest = (!desired.is_create_only()).then(|| digest_of(&json, kind));
        json["metadata"]["annotations"][CHILD_ANNOTATION] = "".into();
        if kind.endpoint.is("networking.k8s.io", "NetworkPolicy")
            && !yielded
                .paths()
                .any(|it| it.starts_with(&["spec".into(), "policyTypes".into()]))
        {
            [&mut json]
                .into_iter()
                .chain(&mut with_yielded)
                .for_each(default_policy_types);
        }
        Ok(Self {
            managed: json,
            with_yielded,
            yielded,
            digest,
        })
    }

    /// What a create sends.
    pub(super) fn initial(&self) -> &Value {
        self.with_yielded.as_ref().unwrap_or(&self.managed)
    }
}

/// The server defaults `policyTypes` only on create, so egress rules that are added later would never be enforced.
fn default_policy_types(policy: &mut Value) {
    let has_items = |list: &Value| list.as_array().is_some_and(|it| !it.is_empty());
    if let Some(spec) = policy
        .get_mut("spec")
        .filter(|it| it.is_object() && !has_items(&it["policyTypes"]))
    {
        spec["policyTypes"] = if has_items(&spec["egress"]) {
            json!(["Ingress", "Egress"])
        } else {
            json!(["Ingress"])
        };
    }
}

fn kind_of(child: &Child, kinds: &[&Kind]) -> Result<usize, String> {
    if let Some(position) = kinds
        .iter()
        .position(|it| it.type_id == Some(child.type_id))
    {
        return Ok(position);
    }
    let TypeMeta { api_version, kind } = serde_json::from_slice(&child.json)
        .map_err(|_| "it has no apiVersion and kind, and its type was not declared")?;
    kinds
        .iter()
        .position(|it| it.is(&api_version, &kind))
        .ok_or_else(|| undeclared(&api_version, &kind))
}

fn name_of(child: &Child, is_template: bool) -> Result<String, String> {
    let name = match (&child.name, &child.generate_name) {
        (Some(name), _) if !is_template => name,
        (None, Some(prefix)) if is_template => prefix,
        _ if is_template => return Err("replicas need a generateName, and no name".into()),
        _ => return Err("it has no name; for a generateName use replicas()".into()),
    };
    names::segment(name).map_err(|error| error.message().to_owned())?;
    Ok(name.clone())
}

/// The garbage collector would delete at once a child whose owner it cannot find.
fn namespace_of(child: &Child, kind: &Kind, parent: &Parent<'_>) -> Result<Option<String>, String> {
    let given = child.namespace.as_deref().filter(|it| !it.is_empty());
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
    references.retain(|it| it.uid != parent.uid());
    if references.iter().any(|it| it.controller == Some(true)) {
        return Err("it names another object as its controller".into());
    }
    references.push(parent.reference.clone());

    // The caller may have copied the annotations of another object.
    let mut annotations = given.annotations.unwrap_or_default();
    annotations.retain(|name, _| {
        ![CHILD_ANNOTATION, RUNS_ANNOTATION].contains(&name.as_str())
            && !NEVER_COPIED.contains(&name.as_str())
    });
    let mut labels = given.labels.unwrap_or_default();
    labels.insert(OWNER_LABEL.into(), parent.owner.into());
    labels.insert(PARENT_LABEL.into(), parent.uid().into());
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

fn yielded_fields(pointers: &[String]) -> Result<YieldedFields, String> {
    let mut yielded = YieldedFields::default();
    for pointer in pointers {
        yielded
            .add(pointer.clone())
            .map_err(|it| it.message().to_owned())?;
    }
    for (pointer, path) in pointers.iter().zip(yielded.paths()) {
        let is_ours = match &Vec::from_iter(path.iter().map(String::as_str))[..] {
            ["metadata", "labels" | "annotations", name] => name.starts_with(annotations::PREFIX),
            ["apiVersion" | "kind" | "metadata", ..] => true,
            _ => false,
        };
        if is_ours {
            return Err(format!(
                "cannot yield {pointer:?}: that field identifies the child"
            ));
        }
    }
    Ok(yielded)
}

/// The values of a Secret stay out of the digest, since a digest of a weak password would reveal the password.
fn digest_of(sorted: &Value, kind: &Kind) -> String {
    let mut without_values = kind.is_secret().then(|| sorted.clone());
    let data = without_values
        .as_mut()
        .and_then(|it| it.get_mut("data")?.as_object_mut());
    data.into_iter()
        .flat_map(|it| it.values_mut())
        .for_each(|value| *value = Value::Null);
    let bytes = serde_json::to_vec(without_values.as_ref().unwrap_or(sorted)).unwrap_or_default();
    format!("{:016x}", digest(&bytes))
}
