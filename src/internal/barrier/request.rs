//! What a request writes to, read from its URL and its body.

use std::fmt;

use bytes::Bytes;
use http::{Method, Request, Uri, header};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer, de::IgnoredAny};

/// Subresources that change no object. Some stream, so their bodies must not be touched.
const NOT_STORED: [&str; 5] = ["attach", "exec", "portforward", "proxy", "token"];

/// No stored object has this resource version. So an apply that carries it either creates the object or gets a 409.
pub(crate) const NEVER_STORED: &str = "1";

/// A resource in one namespace. The empty namespace stands for the whole cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ResourceCollection {
    pub group: String,
    pub resource: String,
    pub namespace: String,
}

impl ResourceCollection {
    /// The resource and its group, as in `deployments.apps`.
    pub(crate) fn resource_name(&self) -> String {
        match &*self.group {
            "" => self.resource.clone(),
            group => format!("{}.{group}", self.resource),
        }
    }

    pub(crate) fn is_secrets(&self) -> bool {
        self.group.is_empty() && self.resource == "secrets"
    }
}

/// The verb of a request, as RBAC and the API server's own metrics name it.
pub(crate) fn verb_of(method: &Method, uri: &Uri) -> &'static str {
    let is_collection = || ResourcePath::parse(uri.path()).is_some_and(|it| it.name.is_none());
    let is_watch = || {
        uri.query()
            .unwrap_or_default()
            .split('&')
            .any(|it| matches!(it, "watch=true" | "watch=1"))
    };
    match *method {
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE if is_collection() => "deletecollection",
        Method::DELETE => "delete",
        _ if is_watch() => "watch",
        _ if is_collection() => "list",
        _ => "get",
    }
}

/// The parts of a URL's path that name a resource. They are still percent-encoded.
pub(crate) struct ResourcePath<'a> {
    group: &'a str,
    namespace: &'a str,
    resource: &'a str,
    name: Option<&'a str>,
    pub subresource: Option<&'a str>,
}

impl<'a> ResourcePath<'a> {
    pub(crate) fn parse(path: &'a str) -> Option<Self> {
        let segments: Vec<&str> = path.trim_matches('/').split('/').collect();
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
        Some(Self {
            group,
            namespace,
            resource: rest.first()?,
            name: rest.get(1).copied(),
            subresource: rest.get(2).copied(),
        })
    }

    fn of_write(method: &Method, uri: &'a Uri) -> Option<Self> {
        if method.is_safe() {
            return None;
        }
        Self::parse(uri.path())
            .filter(|path| path.subresource.is_none_or(|it| !NOT_STORED.contains(&it)))
    }
}

/// One object of a resource, or all its objects in a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WriteTarget {
    /// It is empty for a cluster-scoped object, and for the whole cluster.
    pub namespace: String,
    pub name: Option<String>,
}

impl WriteTarget {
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
pub(crate) struct WriteRequest {
    pub method: Method,
    pub collection: ResourceCollection,
    /// `None` for `deletecollection`, and for a create with `generateName`.
    pub name: Option<String>,
    pub subresource: Option<String>,
    /// The resource version on which the write is conditional.
    pub precondition: Option<String>,
    /// Whether the write cannot take an object out of a label selector: it is a create, a write of the
    /// status, or a merge patch that names no label.
    pub keeps_labels: bool,
    pub is_dry_run: bool,
}

/// The parts of an object, a merge patch or `DeleteOptions` that matter here.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SentBody {
    metadata: Option<SentMeta>,
    preconditions: Option<SentMeta>,
    dry_run: Option<serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SentMeta {
    name: Option<String>,
    resource_version: Option<String>,
    /// A `null` removes every label, so it must not read as a missing field.
    #[serde(rename = "labels", deserialize_with = "is_present")]
    has_labels: bool,
}

fn is_present<'de, D: Deserializer<'de>>(field: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(field).map(|_| true)
}

impl WriteRequest {
    /// False for a read, and for a path that is not a stored resource.
    pub(crate) fn is_write(method: &Method, uri: &Uri) -> bool {
        ResourcePath::of_write(method, uri).is_some()
    }

    /// `None` unless the request [is a write](Self::is_write).
    pub(crate) fn of(request: &Request<Bytes>) -> Option<Self> {
        let path = ResourcePath::of_write(request.method(), request.uri())?;
        let mut params = request.uri().query().unwrap_or_default().split('&');
        let mut write = Self {
            method: request.method().clone(),
            collection: ResourceCollection {
                group: path.group.to_owned(),
                resource: decoded(path.resource),
                namespace: decoded(path.namespace),
            },
            name: path.name.map(decoded),
            subresource: path.subresource.map(str::to_owned),
            precondition: None,
            keeps_labels: false,
            is_dry_run: params.any(|param| param == "dryRun=All"),
        };
        write.read_body(request);
        Some(write)
    }

    /// Adds what only the body says. A body that is not a JSON object adds nothing.
    fn read_body(&mut self, request: &Request<Bytes>) {
        let body = request.body();
        let is_object = body.trim_ascii_start().starts_with(b"{");
        let sent = is_object.then(|| serde_json::from_slice::<SentBody>(body).ok());
        let sent = sent.flatten();
        let is_merge_patch = sent.is_some()
            && request
                .headers()
                .get(header::CONTENT_TYPE)
                .is_some_and(|it| it == "application/merge-patch+json");
        let sent = sent.unwrap_or_default();
        let meta = if self.method == Method::DELETE {
            self.is_dry_run |= sent.dry_run.is_some_and(|modes| modes[0] == "All");
            sent.preconditions.unwrap_or_default()
        } else {
            sent.metadata.unwrap_or_default()
        };
        self.precondition = meta.resource_version.filter(|it| !it.is_empty());
        self.keeps_labels = self.is_create()
            || self.precondition.as_deref() == Some(NEVER_STORED)
            || self.subresource.as_deref() == Some("status")
            || (is_merge_patch && !meta.has_labels);
        if self.is_create() {
            self.name = meta.name.filter(|name| !name.is_empty());
        }
    }

    pub(crate) fn is_create(&self) -> bool {
        self.method == Method::POST && self.subresource.is_none()
    }

    pub(super) fn target(&self) -> WriteTarget {
        WriteTarget {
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
