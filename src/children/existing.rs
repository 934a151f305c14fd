//! A child that exists, as it was read from a cache or from the API server.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;

use super::{
    annotation::{ChildAnnotation, ParsedAnnotation},
    ready::ChildHealth,
};
use crate::{
    Error, ErrorKind, Result,
    internal::{json::cursor::decode_metadata, key::Key, text::decode_failure},
};

/// One version of a child. Only its metadata is decoded, since most passes need no more.
pub(super) struct Existing {
    pub name: String,
    pub namespace: Option<String>,
    pub uid: String,
    pub version: String,
    pub generate_name: Option<String>,
    /// The creation time in RFC 3339, which sorts by time as a string.
    pub created: Option<String>,
    pub is_terminating: bool,
    pub controller: Option<OwnerReference>,
    /// The operator that the child's owner label names.
    pub owner: Option<String>,
    /// The UID in the child's parent label.
    pub parent_uid: Option<String>,
    pub parsed_annotation: ParsedAnnotation,
    /// The value of the annotation that forbids its deletion.
    pub keep: Option<String>,
    /// The result of the last comparison: the fingerprint of the desired child, and what this version needs to match
    /// it.
    pub need: Mutex<Option<(u64, ChildNeed)>>,
    pub health: OnceLock<ChildHealth>,
    source: StoredJson,
}

/// What has been worked out about one version of a child.
#[derive(Clone)]
pub(super) struct Findings {
    version: String,
    need: Option<(u64, ChildNeed)>,
    health: OnceLock<ChildHealth>,
}

/// What must happen to an existing object so that it matches the desired child of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum ChildNeed {
    Nothing,
    Apply,
    /// The object is as desired, except that it still has ConfigMap or Secret keys of ours that are no longer desired.
    DropKeys,
    /// The object needs only our labels, our annotation and an up-to-date owner reference.
    Metadata,
    /// The object is terminating, and its name is not free until it has gone.
    Gone,
    /// The object is not ours to change, for this reason. A person must free the name.
    Blocked(String),
}

enum StoredJson {
    Bytes(Box<[u8]>),
    Parsed(Content),
}

/// The whole of an object.
#[derive(Clone)]
pub(super) struct Content {
    /// The object without `managedFields`.
    pub json: Value,
    /// The entries of `managedFields`.
    pub managers: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ChildMetadata {
    name: String,
    namespace: Option<String>,
    uid: String,
    resource_version: String,
    generate_name: Option<String>,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    owner_references: Option<Vec<OwnerReference>>,
    labels: Option<OurLabels>,
    annotations: Option<OurAnnotations>,
}

#[derive(Default, Deserialize)]
struct OurLabels {
    #[serde(rename = "kube-steady/children")]
    owner: Option<String>,
    #[serde(rename = "kube-steady/parent")]
    parent_uid: Option<String>,
}

#[derive(Default, Deserialize)]
struct OurAnnotations {
    #[serde(rename = "kube-steady/child")]
    child: Option<String>,
    #[serde(rename = "kube-steady/keep")]
    keep: Option<String>,
}

impl Existing {
    pub(super) fn new(json: Value) -> Result<Arc<Self>> {
        let head = ChildMetadata::deserialize(&json["metadata"])
            .map_err(|error| invalid_response(&decode_failure(&error)))?;
        Ok(Self::of(head, StoredJson::Parsed(Content::new(json))))
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Arc<Self>> {
        let head =
            decode_metadata(bytes).map_err(|stop| invalid_response(&stop.why("it is cut off")))?;
        Ok(Self::of(head, StoredJson::Bytes(bytes.into())))
    }

    fn of(head: ChildMetadata, source: StoredJson) -> Arc<Self> {
        let labels = head.labels.unwrap_or_default();
        let annotations = head.annotations.unwrap_or_default();
        let mut references = head.owner_references.into_iter().flatten();
        Arc::new(Self {
            name: head.name,
            namespace: head.namespace,
            uid: head.uid,
            version: head.resource_version,
            generate_name: head.generate_name,
            created: head.creation_timestamp,
            is_terminating: head.deletion_timestamp.is_some(),
            controller: references.find(|it| it.controller == Some(true)),
            owner: labels.owner,
            parent_uid: labels.parent_uid,
            parsed_annotation: ParsedAnnotation::parse(annotations.child.as_deref()),
            keep: annotations.keep,
            need: Mutex::default(),
            health: OnceLock::new(),
            source,
        })
    }

    /// Parses the object. The result is not kept, because it is several times as large as the bytes.
    pub(super) fn content(&self) -> Result<Cow<'_, Content>> {
        match &self.source {
            StoredJson::Parsed(content) => Ok(Cow::Borrowed(content)),
            StoredJson::Bytes(bytes) => {
                let json = serde_json::from_slice(bytes)
                    .map_err(|error| invalid_response(&decode_failure(&error)))?;
                Ok(Cow::Owned(Content::new(json)))
            }
        }
    }

    pub(super) fn findings(&self) -> Findings {
        Findings {
            version: self.version.clone(),
            need: self.need.lock().clone(),
            health: self.health.clone(),
        }
    }

    /// Reuses the findings about another copy of the same resource version, which saves parsing this copy.
    pub(super) fn learn(&self, findings: Findings) {
        if findings.version == self.version {
            *self.need.lock() = findings.need;
            findings.health.into_inner().map(|it| self.health.set(it));
        }
    }

    /// Whether the child has been compared with the desired object that has this fingerprint.
    pub(super) fn was_compared_with(&self, fingerprint: u64) -> bool {
        self.need
            .lock()
            .as_ref()
            .is_some_and(|it| it.0 == fingerprint)
    }

    pub(super) fn key(&self) -> Key {
        Key::new(self.namespace.as_deref().unwrap_or_default(), &self.name)
    }

    /// The metadata that identifies this version.
    pub(super) fn meta(&self) -> ObjectMeta {
        ObjectMeta {
            name: Some(self.name.clone()),
            namespace: self.namespace.clone(),
            uid: Some(self.uid.clone()),
            resource_version: Some(self.version.clone()),
            ..ObjectMeta::default()
        }
    }

    pub(super) fn annotation(&self) -> Option<&ChildAnnotation> {
        self.parsed_annotation.valid()
    }

    pub(super) fn is_controlled_by(&self, uid: &str) -> bool {
        self.controller.as_ref().is_some_and(|it| it.uid == uid)
    }
}

impl Content {
    fn new(mut json: Value) -> Self {
        let meta = json.get_mut("metadata").and_then(Value::as_object_mut);
        let managers = match meta.and_then(|it| it.remove("managedFields")) {
            Some(Value::Array(entries)) => entries,
            _ => Vec::new(),
        };
        Self { json, managers }
    }
}

fn invalid_response(why: &str) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("the server sent an object that has no valid metadata: {why}"),
    )
}
