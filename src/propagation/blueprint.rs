//! What a copy of a source looks like, and how an object differs from that.

use std::collections::{BTreeMap, BTreeSet};

use kube_client::{Resource, ResourceExt, core::ObjectMeta};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::marks::{MARKS, Marks, OWNER};
use crate::{
    Error, Result,
    internal::{digest::digest, informer::Key, marks, text::decode_failure},
};

/// The first would make `kubectl apply` treat a copy as its own. The second is set by a controller,
/// which would undo each write.
const NOT_COPIED: [&str; 2] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "deployment.kubernetes.io/revision",
];

/// Everything that is copied from a source. It has no `Debug`, since it may be secret.
#[derive(PartialEq)]
pub(super) struct Blueprint {
    pub origin: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    /// All but the type, the metadata and the status.
    body: Value,
}

impl Blueprint {
    pub(super) fn of(source: &(impl Resource + Serialize), origin: &str) -> Result<Self> {
        let copied = |all: &BTreeMap<String, String>| {
            let wanted = all.iter().filter(|(name, _)| {
                !name.starts_with(marks::PREFIX) && !NOT_COPIED.contains(&name.as_str())
            });
            wanted
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect()
        };
        let (labels, annotations) = (copied(source.labels()), copied(source.annotations()));
        Ok(Self {
            origin: origin.to_owned(),
            labels,
            annotations,
            body: body(source)?.into(),
        })
    }

    /// The copy to write at `place`. Whatever others have put in the metadata of `current` stays.
    pub(super) fn build<K>(
        &self,
        place: &Key,
        owner: &str,
        current: Option<(&K, &Marks)>,
    ) -> Result<K>
    where
        K: Resource + DeserializeOwned,
    {
        let blank = || ObjectMeta {
            namespace: Some(place.namespace.to_string()),
            name: Some(place.name.to_string()),
            ..Default::default()
        };
        let (mut meta, old) = current.map_or_else(
            || (blank(), Marks::default()),
            |(copy, marks)| (copy.meta().clone(), marks.clone()),
        );
        let (labels, annotations) = (
            meta.labels.get_or_insert_default(),
            meta.annotations.get_or_insert_default(),
        );
        labels.retain(|name, _| !old.labels.contains(name));
        labels.extend(self.labels.clone());
        labels.insert(OWNER.into(), owner.into());
        annotations.retain(|name, _| !old.annotations.contains(name));
        annotations.extend(self.annotations.clone());
        let marks = Marks {
            origin: self.origin.clone(),
            copy: place.to_string(),
            labels: self.labels.keys().cloned().collect(),
            annotations: self.annotations.keys().cloned().collect(),
            ..old
        };
        annotations.insert(MARKS.into(), marks::print(&marks));

        let mut fields = self.body.clone();
        fields["metadata"] = json!(meta);
        serde_json::from_value(fields).map_err(|error| {
            Error::invalid(format!(
                "cannot build the copy {place}: {}",
                decode_failure(&error)
            ))
        })
    }

    /// Whether `copy` is what writing this blueprint gives.
    pub(super) fn matches(
        &self,
        copy: &(impl Resource + Serialize),
        marks: &Marks,
    ) -> Result<bool> {
        let recorded = marks.origin == self.origin
            && marks.labels.iter().eq(self.labels.keys())
            && marks.annotations.iter().eq(self.annotations.keys());
        Ok(recorded
            && self
                .drift(copy)?
                .is_none_or(|drift| Some(drift) == marks.defaults))
    }

    /// A digest of the values in which `copy` differs, if any. Comparing only the source's fields
    /// would miss an edit that adds one, such as a binding's subject.
    pub(super) fn drift(&self, copy: &(impl Resource + Serialize)) -> Result<Option<String>> {
        let mut differences = Vec::new();
        for (ours, theirs) in [
            (&self.labels, copy.labels()),
            (&self.annotations, copy.annotations()),
        ] {
            let differing = ours
                .iter()
                .filter(|(name, value)| theirs.get(*name) != Some(value));
            differences
                .extend(differing.map(|(name, value)| json!([name, value, theirs.get(name)])));
        }
        compare("", &self.body, &body(copy)?.into(), &mut differences);
        if differences.is_empty() {
            return Ok(None);
        }
        let mut differences = Value::from(differences);
        differences.sort_all_objects();
        Ok(Some(format!(
            "{:016x}",
            digest(differences.to_string().as_bytes())
        )))
    }
}

fn body(object: &impl Serialize) -> Result<Map<String, Value>> {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(object) else {
        return Err(Error::invalid(
            "an object does not serialize as a JSON object",
        ));
    };
    fields.retain(|name, _| !matches!(&**name, "apiVersion" | "kind" | "metadata" | "status"));
    Ok(fields)
}

fn compare(path: &str, ours: &Value, theirs: &Value, differences: &mut Vec<Value>) {
    match (ours, theirs) {
        _ if ours == theirs => {}
        (Value::Object(a), Value::Object(b)) => {
            for name in a.keys().chain(b.keys()).collect::<BTreeSet<_>>() {
                compare(
                    &format!("{path}/{name}"),
                    &ours[name],
                    &theirs[name],
                    differences,
                );
            }
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter()
                .zip(b)
                .enumerate()
                .for_each(|(at, (a, b))| compare(&format!("{path}/{at}"), a, b, differences));
        }
        _ => differences.push(json!([path, ours, theirs])),
    }
}
