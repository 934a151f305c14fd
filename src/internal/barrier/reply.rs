//! What the reply to a write tells a cache to expect.

use std::collections::BTreeMap;

use http::{Method, StatusCode};
use serde::{Deserialize, de::IgnoredAny};

use super::request::WriteRequest;
use crate::internal::json::cursor::decode_metadata;

/// What a write did, as far as its reply says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    /// Nothing was stored.
    Rejected,
    /// The object is at this resource version. The write may have changed nothing.
    Stored {
        name: String,
        uid: String,
        version: String,
        labels: BTreeMap<String, String>,
    },
    /// The object with this UID is gone.
    Deleted { uid: String },
    /// Nothing was stored, because the object is not as the writer believed.
    Conflict,
    /// A delete found no object.
    NotFound,
    /// Only a consistent read can tell.
    Unknown,
}

/// The `Status` that answers a delete.
#[derive(Default, Deserialize)]
#[serde(default)]
struct DeleteStatus {
    details: Option<Details>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ReplyMeta {
    name: String,
    uid: String,
    resource_version: String,
    labels: Option<BTreeMap<String, String>>,
    deletion_timestamp: Option<IgnoredAny>,
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Option<Vec<IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    uid: String,
}

impl Reply {
    /// What a status code says by itself. `None` for a success, whose body must be read.
    pub(crate) fn from_status(request: &WriteRequest, status: StatusCode) -> Option<Self> {
        let has_name = request.name.is_some();
        let is_delete = request.method == Method::DELETE;
        match status.as_u16() {
            // A `deletecollection` can fail halfway, and its reply may be as large as a list.
            _ if is_delete && !has_name => Some(match status.as_u16() {
                401 | 429 => Self::Rejected,
                _ => Self::Unknown,
            }),
            200..=299 => None,
            409 if has_name => Some(Self::Conflict),
            // kube retries after a 504, so the first attempt may have deleted the object.
            404 if is_delete => Some(Self::NotFound),
            408 => Some(Self::Unknown),
            400..=499 => Some(Self::Rejected),
            _ => Some(Self::Unknown),
        }
    }

    /// What the body of a success says.
    pub(crate) fn from_body(request: &WriteRequest, body: &[u8]) -> Self {
        // Only the metadata is read, since the rest of an object may be long.
        let meta: ReplyMeta = decode_metadata(body).unwrap_or_default();
        let is_delete = request.method == Method::DELETE;
        if meta.name.is_empty() {
            // An eviction or a binding is also answered with a `Status`, which says nothing more.
            let status: DeleteStatus = serde_json::from_slice(body).unwrap_or_default();
            return Self::deleted(status.details.filter(|_| is_delete).unwrap_or_default().uid);
        }
        let is_terminating = meta.deletion_timestamp.is_some();
        if is_delete && !is_terminating {
            return Self::deleted(meta.uid);
        }
        let has_finalizers = meta.finalizers.is_some_and(|it| !it.is_empty());
        let has_grace = meta.deletion_grace_period_seconds.unwrap_or_default() > 0;
        if !is_delete && is_terminating && !has_finalizers && !has_grace {
            // The server has deleted the object, and answers with its old version. A Namespace is
            // the exception, since it has more finalizers in its spec.
            return match &*request.collection.resource {
                "namespaces" => Self::Unknown,
                _ => Self::deleted(meta.uid),
            };
        }
        if meta.resource_version.is_empty() {
            return Self::Unknown;
        }
        Self::Stored {
            name: meta.name,
            uid: meta.uid,
            version: meta.resource_version,
            labels: meta.labels.unwrap_or_default(),
        }
    }

    fn deleted(uid: String) -> Self {
        if uid.is_empty() {
            Self::Unknown
        } else {
            Self::Deleted { uid }
        }
    }
}
