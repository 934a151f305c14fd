use std::fmt;

use http::{Method, Uri};
use percent_encoding::percent_decode_str;

/// A request, in RBAC's words. Its body and headers are not kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub(super) verb: &'static str,
    pub(super) group: String,
    pub(super) resource: String,
    pub(super) namespace: Option<String>,
    pub(super) name: Option<String>,
    pub(super) query: String,
}

impl Request {
    pub(super) fn parse(method: &Method, uri: &Uri) -> Self {
        let mut request = Self {
            query: uri.query().unwrap_or_default().to_owned(),
            ..Self::default()
        };
        let parts: Vec<String> = uri.path().split('/').skip(1).map(decode).collect();
        let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        let (group, rest) = match &parts[..] {
            ["api", _, rest @ ..] if !rest.is_empty() => ("", rest),
            ["apis", group, _, rest @ ..] if !rest.is_empty() => (*group, rest),
            _ => {
                return Self {
                    verb: "get",
                    resource: uri.path().to_owned(),
                    ..request
                };
            }
        };
        let rest = match rest {
            ["namespaces", namespace, rest @ ..]
                if !matches!(rest, [] | ["status" | "finalize"]) =>
            {
                request.namespace = Some((*namespace).to_owned());
                rest
            }
            _ => rest,
        };
        request.group = group.to_owned();
        request.name = rest.get(1).map(|name| (*name).to_owned());
        request.resource = rest
            .iter()
            .step_by(2)
            .take(2)
            .copied()
            .collect::<Vec<_>>()
            .join("/");
        request.verb = match (method.as_str(), &request.name) {
            ("POST", _) => "create",
            ("PUT", _) => "update",
            ("PATCH", _) => "patch",
            ("DELETE", Some(_)) => "delete",
            ("DELETE", None) => "deletecollection",
            _ if request
                .param("watch")
                .is_some_and(|it| it == "true" || it == "1") =>
            {
                "watch"
            }
            (_, Some(_)) => "get",
            (_, None) => "list",
        };
        request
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

    pub(super) fn denial(&self) -> String {
        let Self {
            verb,
            group,
            resource,
            ..
        } = self;
        let place = self
            .namespace()
            .map_or("at the cluster scope".to_owned(), |it| {
                format!("in the namespace {it:?}")
            });
        format!(
            "{resource} is forbidden: User \"injected\" cannot {verb} resource {resource:?} in API group {group:?} {place}"
        )
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        self.name().map_or(Ok(()), |name| write!(f, " {name}"))?;
        self.namespace()
            .map_or(Ok(()), |namespace| write!(f, " in {namespace}"))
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
            assert_eq!(
                (&*request.to_string(), request.is_write()),
                (expected, writes)
            );
        }
    }
}
