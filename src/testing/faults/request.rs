//! What a request is for, read from its method and URL.

use std::fmt;

use http::{Method, Uri};
use percent_encoding::percent_decode_str;

use crate::{pods::PodRef, testing::collection::Collection};

/// A request, in RBAC's words. Its body and headers are not kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    verb: &'static str,
    group: String,
    version: String,
    resource: String,
    namespace: Option<String>,
    name: Option<String>,
    query: String,
}

impl Request {
    pub(super) fn parse(method: &Method, uri: &Uri) -> Self {
        let mut request = Self {
            query: uri.query().unwrap_or_default().to_owned(),
            ..Self::default()
        };
        let parts: Vec<String> = uri.path().split('/').skip(1).map(decode).collect();
        let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        let (group, version, rest) = match &parts[..] {
            ["api", version, rest @ ..] if !rest.is_empty() => ("", *version, rest),
            ["apis", group, version, rest @ ..] if !rest.is_empty() => (*group, *version, rest),
            _ => {
                return Self {
                    verb: "get",
                    resource: uri.path().to_owned(),
                    ..request
                };
            }
        };
        let rest = match rest {
            // These paths name a Namespace or its subresources, and nothing inside it.
            ["namespaces", _] | ["namespaces", _, "status" | "finalize"] => rest,
            ["namespaces", namespace, rest @ ..] => {
                request.namespace = Some((*namespace).to_owned());
                rest
            }
            _ => rest,
        };
        request.group = group.to_owned();
        request.version = version.to_owned();
        request.name = rest.get(1).map(|name| (*name).to_owned());
        request.resource = match rest {
            [resource, _name, subresource, ..] => format!("{resource}/{subresource}"),
            [resource, ..] => (*resource).to_owned(),
            [] => String::new(),
        };
        // Python's client sends `True`.
        let watch = request.param("watch").map(|it| it.to_ascii_lowercase());
        let watches = matches!(watch.as_deref(), Some("true" | "1"));
        request.verb = match (method.as_str(), &request.name) {
            ("POST", _) => "create",
            ("PUT", _) => "update",
            ("PATCH", _) => "patch",
            ("DELETE", Some(_)) => "delete",
            ("DELETE", None) => "deletecollection",
            _ if watches => "watch",
            (_, Some(_)) => "get",
            (_, None) => "list",
        };
        request
    }

    /// A call of a token store, in the words of a request.
    pub(super) fn for_tokens(verb: &'static str, pod: Option<&PodRef>) -> Self {
        Self {
            verb,
            resource: "tokens".into(),
            namespace: pod.map(|pod| pod.namespace().to_owned()),
            name: pod.map(|pod| pod.name().to_owned()),
            ..Self::default()
        }
    }

    /// Whether it has this verb and resource.
    pub fn is(&self, verb: &str, resource: &str) -> bool {
        self.verb == verb && self.resource == resource
    }

    /// Whether it would change something. Access and token reviews would not; a dry run counts.
    pub fn is_write(&self) -> bool {
        let review = matches!(
            &*self.group,
            "authorization.k8s.io" | "authentication.k8s.io"
        );
        !matches!(self.verb, "get" | "list" | "watch") && !review
    }

    /// `get`, `list`, `watch`, `create`, `update`, `patch`, `delete` or `deletecollection`.
    pub fn verb(&self) -> &str {
        self.verb
    }

    /// The resource, such as `pods` or `pods/status`; or a path, such as `/readyz`.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// The namespace in its path.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// The name in its path. A create has none.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// A query parameter, such as `continue`.
    pub fn param(&self, name: &str) -> Option<String> {
        self.query
            .split('&')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
            .map(decode)
    }

    /// Whether it is of the kind that a healthy operator sends for ever: it reports an Event, or
    /// reads or renews a Lease.
    pub(in crate::testing) fn is_heartbeat(&self) -> bool {
        let collection = self.collection();
        let renews = matches!(self.verb, "get" | "update" | "patch");
        collection.holds_events() || (collection.holds_leases() && renews)
    }

    /// Whether it is no part of reconciling: a heartbeat, the creation of a Lease, or a review of the
    /// operator's own permissions.
    pub(in crate::testing) fn is_housekeeping(&self) -> bool {
        self.is_heartbeat()
            || (self.verb == "create" && self.collection().holds_leases())
            || self.resource.starts_with("selfsubject")
    }

    /// The collection that it reads or writes. For a subresource, that is its object's.
    pub(in crate::testing) fn collection(&self) -> Collection {
        let resource = self.resource.split('/').next().unwrap_or_default();
        Collection {
            group: self.group.clone(),
            version: self.version.clone(),
            resource: resource.to_owned(),
            namespace: self.namespace.clone(),
        }
    }

    /// Its label and field selectors, as the parts of a query.
    pub(in crate::testing) fn selectors(&self) -> Vec<&str> {
        let is_selector =
            |pair: &&str| pair.starts_with("labelSelector=") || pair.starts_with("fieldSelector=");
        self.query.split('&').filter(is_selector).collect()
    }

    /// The message with which RBAC would refuse it.
    pub(super) fn denial(&self) -> String {
        let Self {
            verb,
            group,
            resource,
            ..
        } = self;
        let place = match self.namespace() {
            Some(namespace) => format!("in the namespace {namespace:?}"),
            None => "at the cluster scope".to_owned(),
        };
        format!(
            "{resource} is forbidden: User \"injected\" cannot {verb} resource {resource:?} in \
             API group {group:?} {place}"
        )
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        if let Some(name) = self.name() {
            write!(f, " {name}")?;
        }
        if let Some(namespace) = self.namespace() {
            write!(f, " in {namespace}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_url_as_rbac_does() {
        for (method, uri, expected, writes) in [
            ("GET", "/api/v1/pods?limit=1", "list pods", false),
            (
                "GET",
                "/api/v1/namespaces/a/pods?&watch=true",
                "watch pods in a",
                false,
            ),
            ("GET", "/api/v1/namespaces/a", "get namespaces a", false),
            (
                "PUT",
                "/api/v1/namespaces/a/finalize",
                "update namespaces/finalize a",
                true,
            ),
            (
                "PATCH",
                "/apis/apps/v1/namespaces/a/deployments/b/status",
                "patch deployments/status b in a",
                true,
            ),
            (
                "DELETE",
                "/apis/rbac.authorization.k8s.io/v1/namespaces/a/roles/x%3Ay",
                "delete roles x:y in a",
                true,
            ),
            (
                "POST",
                "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
                "create selfsubjectaccessreviews",
                false,
            ),
            ("GET", "/apis/apps/v1", "get /apis/apps/v1", false),
        ] {
            let request = Request::parse(&method.parse().unwrap(), &uri.parse().unwrap());
            assert_eq!(request.to_string(), expected);
            assert_eq!(request.is_write(), writes, "{request}");
        }
    }
}
