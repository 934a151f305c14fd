//! What a request writes to, read from its URL and its body.

use std::fmt;

use http::{Method, request::Parts};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

/// Subresources that change no object. Some stream, so their bodies must not be touched.
const NOT_STORED: [&str; 5] = ["attach", "exec", "portforward", "proxy", "token"];

/// A resource in one namespace. The empty namespace stands for the whole cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Collection {
    pub group: String,
    pub resource: String,
    pub namespace: String,
}

/// One object of a resource, or all of those in a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Target {
    /// It is empty for a cluster-scoped object, and for the whole cluster.
    pub namespace: String,
    pub name: Option<String>,
}

impl Target {
    pub(crate) fn object(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: Some(name.to_owned()),
        }
    }

    pub(crate) fn namespace(namespace: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: None,
        }
    }
}

/// A request that may change what a cache should hold.
#[derive(Clone, Debug)]
pub(super) struct WriteRequest {
    pub method: Method,
    pub collection: Collection,
    /// `None` for `deletecollection`, and for a create with `generateName`.
    pub name: Option<String>,
    pub subresource: Option<String>,
    /// The resource version on which it is conditional.
    pub precondition: Option<String>,
    pub is_dry_run: bool,
}

/// The parts of an object, a merge patch or `DeleteOptions` that matter here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Sent {
    metadata: Option<SentMeta>,
    preconditions: Option<SentMeta>,
    dry_run: Option<serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SentMeta {
    name: Option<String>,
    resource_version: Option<String>,
}

impl WriteRequest {
    /// `None` for a read, and for a path that is no resource.
    pub(super) fn from_head(head: &Parts) -> Option<Self> {
        if head.method.is_safe() {
            return None;
        }
        let segments: Vec<&str> = head.uri.path().trim_matches('/').split('/').collect();
        let (group, rest) = match &segments[..] {
            ["api", _version, rest @ ..] => ("", rest),
            ["apis", group, _version, rest @ ..] => (*group, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            // These paths name a Namespace or its subresources, and nothing inside it.
            ["namespaces", _] | ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", rest),
        };
        let subresource = rest.get(2).copied();
        if subresource.is_some_and(|it| NOT_STORED.contains(&it)) {
            return None;
        }
        let mut params = head.uri.query().unwrap_or_default().split('&');
        Some(Self {
            method: head.method.clone(),
            collection: Collection {
                group: group.to_owned(),
                resource: decoded(rest.first()?),
                namespace: decoded(namespace),
            },
            name: rest.get(1).copied().map(decoded),
            subresource: subresource.map(str::to_owned),
            precondition: None,
            is_dry_run: params.any(|param| param == "dryRun=All"),
        })
    }

    /// Adds what only the body says. One that is no JSON object says nothing.
    pub(super) fn read_body(&mut self, body: &[u8]) {
        let is_object = body.trim_ascii_start().starts_with(b"{");
        let sent = is_object.then(|| serde_json::from_slice::<Sent>(body).ok());
        let sent = sent.flatten().unwrap_or_default();
        let meta = if self.method == Method::DELETE {
            self.is_dry_run |= sent.dry_run.is_some_and(|modes| modes[0] == "All");
            sent.preconditions.unwrap_or_default()
        } else {
            sent.metadata.unwrap_or_default()
        };
        self.precondition = meta.resource_version.filter(|it| !it.is_empty());
        if self.is_create() {
            self.name = meta.name.filter(|name| !name.is_empty());
        }
    }

    pub(super) fn is_create(&self) -> bool {
        self.method == Method::POST && self.subresource.is_none()
    }

    pub(super) fn target(&self) -> Target {
        Target {
            namespace: self.collection.namespace.clone(),
            name: self.name.clone(),
        }
    }
}

fn decoded(segment: &str) -> String {
    percent_decode_str(segment).decode_utf8_lossy().into_owned()
}

impl fmt::Display for WriteRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "our write to {}", self.collection.resource)?;
        if let Some(name) = &self.name {
            write!(f, " {name:?}")?;
        }
        match &*self.collection.namespace {
            "" => Ok(()),
            namespace => write!(f, " in {namespace}"),
        }
    }
}
