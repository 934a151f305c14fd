//! One resource of the API, and the path to it.

use std::fmt;

use kube_client::{Resource, core::Request};

use serde_json::Value;

use super::Call;
use crate::internal::kinds;
use crate::{Access, Result, internal::names};

/// One resource of the API.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub group: String,
    pub version: String,
    pub resource: String,
    pub kind: String,
}

impl Endpoint {
    pub(crate) fn new(group: &str, version: &str, resource: &str, kind: &str) -> Self {
        Self {
            group: group.into(),
            version: version.into(),
            resource: resource.into(),
            kind: kind.into(),
        }
    }

    pub(crate) fn of<K: Resource>(dyntype: &K::DynamicType) -> Self {
        Self::new(
            &K::group(dyntype),
            &K::version(dyntype),
            &K::plural(dyntype),
            &K::kind(dyntype),
        )
    }

    pub(crate) fn access(&self, verbs: &[&str]) -> Access {
        Access::new(&self.group, &self.resource, verbs.iter().copied())
    }

    /// The permissions that a user needs to write a role or a binding which grants more than the user holds.
    pub(crate) fn escalation(&self) -> Vec<Access> {
        let bind = |resource| Access::new(&self.group, resource, ["bind"]);
        match (&*self.group, &*self.resource) {
            ("rbac.authorization.k8s.io", "roles" | "clusterroles") => {
                vec![self.access(&["escalate"])]
            }
            ("rbac.authorization.k8s.io", "rolebindings") => {
                vec![bind("roles"), bind("clusterroles")]
            }
            ("rbac.authorization.k8s.io", "clusterrolebindings") => vec![bind("clusterroles")],
            _ => Vec::new(),
        }
    }

    /// Whether the resource has this group and kind.
    pub(crate) fn is(&self, group: &str, kind: &str) -> bool {
        self.group == group && self.kind == kind
    }

    /// The keys of a ConfigMap or Secret that `before` has and `after` lacks.
    pub(crate) fn dropped_keys<'a>(&self, before: &'a Value, after: &Value) -> Vec<&'a str> {
        kinds::keys(&self.group, &self.kind, before)
            .filter(|key| !kinds::has_key(after, key))
            .collect()
    }

    pub(crate) fn is_secrets(&self) -> bool {
        self.group.is_empty() && self.resource == "secrets"
    }

    pub(crate) fn api_version(&self) -> String {
        if self.group.is_empty() {
            self.version.clone()
        } else {
            format!("{}/{}", self.group, self.version)
        }
    }

    pub(crate) fn call<'a>(
        &'a self,
        verb: &'a str,
        namespace: Option<&'a str>,
        name: Option<&'a str>,
    ) -> Call<'a> {
        Call {
            verb,
            group: &self.group,
            resource: &self.resource,
            namespace,
            name,
        }
    }

    /// The path of the discovery document of the group and version.
    pub(crate) fn group_path(&self) -> Result<String> {
        // A `DynamicObject`'s `ApiResource` is input like any other.
        names::subdomain("API version", &self.version)?;
        if self.group.is_empty() {
            return Ok(format!("/api/{}", self.version));
        }
        names::subdomain("API group", &self.group)?;
        Ok(format!("/apis/{}/{}", self.group, self.version))
    }

    /// kube's request builder for the resource in `namespace`, or in all. The path is made here,
    /// because `Resource::url_path` needs a type, and puts any text into the URL unchecked.
    pub(super) fn requests(&self, namespace: Option<&str>) -> Result<Request> {
        names::subdomain("resource", &self.resource)?;
        let mut path = self.group_path()?;
        if let Some(namespace) = namespace {
            names::namespace(namespace)?;
            path = format!("{path}/namespaces/{namespace}");
        }
        Ok(Request::new(format!("{path}/{}", self.resource)))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.group.is_empty() {
            f.write_str(&self.resource)
        } else {
            write!(f, "{}.{}", self.resource, self.group)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_change_the_url() {
        let roles = Endpoint::new("rbac.authorization.k8s.io", "v1", "roles", "Role");
        let request = roles
            .requests(Some("a"))
            .unwrap()
            .get("x?y#z", &Default::default());
        assert_eq!(
            request.unwrap().uri(),
            "/apis/rbac.authorization.k8s.io/v1/namespaces/a/roles/x%3Fy%23z"
        );
        assert!(roles.requests(Some("")).is_err());
        let climbing = Endpoint::new("", "v1", "pods/../secrets", "Pod");
        assert!(climbing.requests(None).is_err());
    }
}
