//! Paths and query strings.

use std::fmt::{self, Write};

use kube_client::Resource;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    Access, Error, Result,
    internal::{client::Call, names},
};

pub(super) const JSON: &str = "application/json";

const UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// How much of each object the server is asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Shape {
    #[default]
    Whole,
    Metadata,
}

impl Shape {
    pub(crate) fn of<K: Resource>() -> Self {
        if K::metadata_api() {
            Self::Metadata
        } else {
            Self::Whole
        }
    }

    pub(super) fn accept_object(self) -> &'static str {
        match self {
            Self::Whole => JSON,
            Self::Metadata => {
                "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
            }
        }
    }

    pub(super) fn accept_list(self) -> &'static str {
        match self {
            Self::Whole => JSON,
            Self::Metadata => {
                "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
            }
        }
    }
}

/// What a list or a watch selects.
#[derive(Clone, Debug, Default)]
pub(crate) struct Query {
    pub labels: String,
    pub fields: String,
    pub shape: Shape,
}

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

    /// The discovery document of the group and version.
    pub(crate) fn group_path(&self) -> Result<String> {
        // A `DynamicObject`'s `ApiResource` is input like any other.
        if !self.group.is_empty() {
            names::subdomain("API group", &self.group)?;
        }
        names::subdomain("API version", &self.version)?;
        Ok(format!(
            "/{}/{}",
            if self.group.is_empty() { "api" } else { "apis" },
            self.api_version()
        ))
    }

    pub(crate) fn collection_path(&self, namespace: Option<&str>) -> Result<String> {
        names::subdomain("resource", &self.resource)?;
        let (root, resource) = (self.group_path()?, &self.resource);
        match namespace {
            Some(namespace) => names::namespace(namespace)
                .map(|()| format!("{root}/namespaces/{namespace}/{resource}")),
            None => Ok(format!("{root}/{resource}")),
        }
    }

    pub(super) fn object_path(&self, namespace: Option<&str>, name: &str) -> Result<String> {
        names::segment(name)?;
        Ok(format!(
            "{}/{}",
            self.collection_path(namespace)?,
            utf8_percent_encode(name, UNRESERVED)
        ))
    }

    pub(super) fn query_path(
        &self,
        namespace: Option<&str>,
        query: &Query,
        more: &[(&str, &str)],
    ) -> Result<String> {
        let selectors = [
            ("labelSelector", &*query.labels),
            ("fieldSelector", &*query.fields),
        ];
        Ok(with_params(
            self.collection_path(namespace)?,
            more.iter().chain(&selectors),
        ))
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

impl Query {
    /// The server's words for a bad selector do not always quote it.
    pub(super) fn blame(&self, error: Error) -> Error {
        if error.kind() != crate::ErrorKind::Invalid
            || (self.labels.is_empty() && self.fields.is_empty())
        {
            return error;
        }
        Error::invalid(format!(
            "{} (label selector {:?}, field selector {:?})",
            error.message(),
            self.labels,
            self.fields
        ))
    }
}

/// Appends the parameters that have a value.
pub(crate) fn with_params<'a>(
    mut path: String,
    params: impl IntoIterator<Item = &'a (&'a str, &'a str)>,
) -> String {
    for (name, value) in params.into_iter().filter(|(_, value)| !value.is_empty()) {
        let separator = if path.contains('?') { '&' } else { '?' };
        let _infallible = write!(
            path,
            "{separator}{name}={}",
            utf8_percent_encode(value, UNRESERVED)
        );
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_selector_cannot_change_the_url() {
        let roles = Endpoint::new("rbac.authorization.k8s.io", "v1", "roles", "Role");
        let root = "/apis/rbac.authorization.k8s.io/v1";
        assert_eq!(
            roles.object_path(Some("a"), "x?y#z").unwrap(),
            format!("{root}/namespaces/a/roles/x%3Fy%23z")
        );
        assert!(roles.object_path(Some("a"), "").is_err());
        assert!(roles.object_path(Some(""), "x").is_err());
        assert!(
            Endpoint::new("", "v1", "pods/../secrets", "Pod")
                .collection_path(None)
                .is_err()
        );

        let query = Query {
            labels: "a=b&watch=1".into(),
            ..Query::default()
        };
        let path = roles
            .query_path(None, &query, &[("limit", "5"), ("continue", "")])
            .unwrap();
        assert_eq!(
            path,
            format!("{root}/roles?limit=5&labelSelector=a%3Db%26watch%3D1")
        );
    }
}
