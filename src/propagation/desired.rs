//! What a copy of a source should look like, and how an object differs from that.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube_client::{Resource, ResourceExt, core::ObjectMeta};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::annotation::{OWNER_LABEL, PROPAGATION_ANNOTATION, PropagationAnnotation};
use crate::{
    Error, Result,
    internal::{
        annotations,
        client::Endpoint,
        digest::digest,
        informer::Key,
        kinds::{self, NEVER_COPIED},
        text::decode_failure,
        yielded::{EmptyParents, YieldedFields},
    },
};

/// Everything that is copied from a source. This type has no `Debug`, since the content may be
/// secret.
#[derive(PartialEq)]
pub(super) struct DesiredCopy {
    /// The source's namespace.
    pub origin: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    /// All but the type, the metadata, the status and the yielded fields.
    body: Value,
    yielded: Arc<YieldedFields>,
    is_secret: bool,
}

/// How a copy differs from what was written.
pub(super) enum Drift {
    None,
    /// A digest of the values that differ. The digest is stored in clusters, so the way in which it
    /// is computed is part of the stored format.
    Digest(String),
    /// A value of a Secret differs. There is no digest, because a weak password could be recovered
    /// from its digest.
    Secret,
}

impl Drift {
    pub(super) fn digest(self) -> Option<String> {
        match self {
            Self::Digest(digest) => Some(digest),
            Self::None | Self::Secret => None,
        }
    }
}

impl DesiredCopy {
    pub(super) fn of(
        source: &(impl Resource + Serialize),
        origin: &str,
        yielded: Arc<YieldedFields>,
        is_secret: bool,
    ) -> Result<Self> {
        let copied = |map: &str, all: &BTreeMap<String, String>| {
            let mut copied = all.clone();
            copied.retain(|name, _| {
                !name.starts_with(annotations::PREFIX)
                    && !NEVER_COPIED.contains(&name.as_str())
                    && !yielded.has_metadata(map, name)
            });
            copied
        };
        let labels = copied("labels", source.labels());
        let annotations = copied("annotations", source.annotations());
        let mut body = body_of(source)?;
        yielded.remove_from(&mut body, EmptyParents::Keep)?;
        Ok(Self {
            origin: origin.to_owned(),
            labels,
            annotations,
            body,
            yielded,
            is_secret,
        })
    }

    /// The copy to create under `key`.
    pub(super) fn new_copy<K: DeserializeOwned>(&self, key: &Key, owner: &str) -> Result<K> {
        let meta = ObjectMeta {
            namespace: Some(key.namespace.to_string()),
            name: Some(key.name.to_string()),
            ..ObjectMeta::default()
        };
        let meta = self.merge_metadata(meta, &PropagationAnnotation::default(), key, owner);
        assemble(self.body.clone(), &meta, key)
    }

    /// The copy to create in place of `old`. It keeps the values of the fields that the user has yielded.
    pub(super) fn replacement<K: DeserializeOwned>(
        &self,
        key: &Key,
        owner: &str,
        old: &Value,
        endpoint: &Endpoint,
    ) -> Result<K> {
        let mut new: Value = self.new_copy(key, owner)?;
        self.yielded.carry_over(old, &mut new);
        let mut assigned = YieldedFields::default();
        kinds::assigned_fields(&endpoint.group, &endpoint.kind, || old.clone())
            .into_iter()
            .try_for_each(|it| assigned.add(it))?;
        assigned.remove_from(&mut new, EmptyParents::Keep)?;
        serde_json::from_value(new).map_err(|error| unbuildable(key, &error))
    }

    /// What to replace `copy` with. What others have put in its metadata or yielded fields stays.
    pub(super) fn updated_copy<K>(
        &self,
        key: &Key,
        owner: &str,
        copy: &K,
        annotation: &PropagationAnnotation,
    ) -> Result<K>
    where
        K: Resource + Serialize + DeserializeOwned,
    {
        let mut body = self.body.clone();
        self.yielded.carry_over(&to_json(copy)?, &mut body);
        let meta = self.merge_metadata(copy.meta().clone(), annotation, key, owner);
        assemble(body, &meta, key)
    }

    /// Replaces the labels and annotations that were copied earlier, which `old` lists, with the
    /// source's current labels and annotations.
    fn merge_metadata(
        &self,
        mut meta: ObjectMeta,
        old: &PropagationAnnotation,
        key: &Key,
        owner: &str,
    ) -> ObjectMeta {
        let yielded = &self.yielded;
        let labels = meta.labels.get_or_insert_default();
        labels.retain(|name, _| !old.labels.contains(name) || yielded.has_metadata("labels", name));
        labels.extend(self.labels.clone());
        labels.insert(OWNER_LABEL.into(), owner.into());

        let annotation = PropagationAnnotation {
            origin: self.origin.clone(),
            copy: key.to_string(),
            defaults: old.defaults.clone().filter(|_| !self.is_secret),
            labels: self.labels.keys().cloned().collect(),
            annotations: self.annotations.keys().cloned().collect(),
            ..old.clone()
        };
        let annotations = meta.annotations.get_or_insert_default();
        annotations.retain(|name, _| {
            !old.annotations.contains(name) || yielded.has_metadata("annotations", name)
        });
        annotations.extend(self.annotations.clone());
        annotations.insert(
            PROPAGATION_ANNOTATION.into(),
            annotations::print(&annotation),
        );
        meta
    }

    /// Whether `copy` equals this desired copy, apart from the server's defaults that `annotation`
    /// records.
    pub(super) fn matches(
        &self,
        copy: &(impl Resource + Serialize),
        annotation: &PropagationAnnotation,
    ) -> Result<bool> {
        let annotation_matches = annotation.origin == self.origin
            && annotation.labels.iter().eq(self.labels.keys())
            && annotation.annotations.iter().eq(self.annotations.keys());
        if !annotation_matches {
            return Ok(false);
        }
        Ok(match self.drift(copy)? {
            // An earlier release may have stored a digest of a Secret's values, which a write removes.
            Drift::None => !self.is_secret || annotation.defaults.is_none(),
            Drift::Digest(digest) => Some(digest) == annotation.defaults,
            Drift::Secret => false,
        })
    }

    pub(super) fn drift(&self, copy: &(impl Resource + Serialize)) -> Result<Drift> {
        let mut differences = Vec::new();
        compare_entries(&self.labels, copy.labels(), &mut differences);
        compare_entries(&self.annotations, copy.annotations(), &mut differences);

        let mut desired = Cow::Borrowed(&self.body);
        let mut actual = body_of(copy)?;
        if !self.yielded.is_empty() {
            self.yielded
                .remove_from(desired.to_mut(), EmptyParents::Remove)?;
            self.yielded
                .remove_from(&mut actual, EmptyParents::Remove)?;
        }
        if self.is_secret
            && ["data", "stringData"]
                .iter()
                .any(|it| desired[it] != actual[it])
        {
            return Ok(Drift::Secret);
        }
        compare("", &desired, &actual, &mut differences);

        if differences.is_empty() {
            return Ok(Drift::None);
        }
        let mut differences = Value::from(differences);
        // Another crate may have turned on serde_json's `preserve_order`.
        differences.sort_all_objects();
        let digest = digest(differences.to_string().as_bytes());
        Ok(Drift::Digest(format!("{digest:016x}")))
    }
}

fn to_json(object: &impl Serialize) -> Result<Value> {
    let json = serde_json::to_value(object).ok().filter(Value::is_object);
    json.ok_or_else(|| Error::invalid("an object does not serialize as a JSON object"))
}

fn body_of(object: &impl Serialize) -> Result<Value> {
    let mut body = to_json(object)?;
    if let Value::Object(fields) = &mut body {
        fields.retain(|name, _| !matches!(&**name, "apiVersion" | "kind" | "metadata" | "status"));
    }
    Ok(body)
}

fn assemble<K: DeserializeOwned>(mut body: Value, meta: &ObjectMeta, key: &Key) -> Result<K> {
    body["metadata"] = json!(meta);
    serde_json::from_value(body).map_err(|error| unbuildable(key, &error))
}

fn unbuildable(key: &Key, error: &serde_json::Error) -> Error {
    Error::invalid(format!(
        "cannot build the copy {key}: {}",
        decode_failure(error)
    ))
}

/// Compares only the desired labels or annotations, since others may add their own.
fn compare_entries(
    desired: &BTreeMap<String, String>,
    actual: &BTreeMap<String, String>,
    differences: &mut Vec<Value>,
) {
    for (name, value) in desired {
        if actual.get(name) != Some(value) {
            differences.push(json!([name, value, actual.get(name)]));
        }
    }
}

/// Compares the fields of both sides. Comparing only the desired fields would miss an edit that
/// adds a field, such as a binding's subject.
fn compare(path: &str, desired: &Value, actual: &Value, differences: &mut Vec<Value>) {
    match (desired, actual) {
        _ if desired == actual => {}
        (Value::Object(a), Value::Object(b)) => {
            let names: BTreeSet<&String> = a.keys().chain(b.keys()).collect();
            for name in names {
                let path = format!("{path}/{name}");
                compare(&path, &desired[name], &actual[name], differences);
            }
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            for (index, (a, b)) in a.iter().zip(b).enumerate() {
                compare(&format!("{path}/{index}"), a, b, differences);
            }
        }
        _ => differences.push(json!([path, desired, actual])),
    }
}
