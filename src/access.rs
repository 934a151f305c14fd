//! RBAC permissions, and the manifest that grants them.

mod manifest;

use std::{collections::BTreeSet, fmt};

use kube_client::Resource;

pub use manifest::Manifest;

/// One RBAC permission: some verbs on one resource, cluster-wide unless narrowed.
///
/// Every cache and reconciler lists the permissions that it needs in `required_access()`. Check
/// them with [`preflight`](crate::preflight()), or print them with [`Manifest`].
///
/// ```
/// use k8s_openapi::api::core::v1::Secret;
/// use kube_steady::Access;
///
/// let access = Access::to::<Secret>(["list", "watch"]).within("shop");
/// assert_eq!(access.to_string(), r#"list, watch secrets in namespace "shop""#);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias("RBAC", "PolicyRule", "permission"))]
pub struct Access {
    namespace: Option<String>,
    group: String,
    resource: String,
    name: Option<String>,
    verbs: BTreeSet<String>,
}

impl Access {
    /// `verbs` on a resource, given as in a Role: group `""` is the core group, and a subresource
    /// is written `pods/status`.
    pub fn new(
        group: impl Into<String>,
        resource: impl Into<String>,
        verbs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            namespace: None,
            group: group.into(),
            resource: resource.into(),
            name: None,
            verbs: verbs.into_iter().map(Into::into).collect(),
        }
    }

    /// `verbs` on the resource of `K`.
    pub fn to<K: Resource<DynamicType = ()>>(
        verbs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self::new(K::group(&()), K::plural(&()), verbs)
    }

    /// Narrows the permission to one namespace.
    #[must_use]
    pub fn within(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Narrows the permission to the object of this name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The API group; empty for the core group.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// The plural resource, with its subresource if it has one.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// The verbs, sorted.
    pub fn verbs(&self) -> impl Iterator<Item = &str> {
        self.verbs.iter().map(String::as_str)
    }

    /// The namespace; `None` means cluster-wide.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// The object's name; `None` means every object.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Splits this permission into one `Access` for each verb.
    pub fn each_verb(&self) -> impl Iterator<Item = Self> {
        self.verbs().map(|verb| Self {
            verbs: BTreeSet::from([verb.to_owned()]),
            ..self.clone()
        })
    }

    pub(crate) fn in_scope(mut self, namespace: Option<&str>) -> Self {
        self.namespace = namespace.map(str::to_owned);
        self
    }

    /// This permission in each of `namespaces`. `None` stands for the whole cluster.
    pub(crate) fn in_each(&self, namespaces: Option<&[String]>) -> Vec<Self> {
        match namespaces {
            Some(namespaces) => namespaces
                .iter()
                .map(|it| self.clone().within(it))
                .collect(),
            None => vec![self.clone()],
        }
    }

    /// The same permissions in the fewest entries, in a stable order.
    pub(crate) fn merge(all: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut single = BTreeSet::new();
        for access in all {
            single.extend(access.each_verb());
        }
        // The set is sorted with the verbs last, so the verbs of one target are neighbours.
        let mut merged: Vec<Self> = Vec::new();
        for access in single.iter().filter(|it| !it.has_wider_in(&single)) {
            match merged.last_mut() {
                Some(last) if last.target() == access.target() => {
                    last.verbs.extend(access.verbs.iter().cloned())
                }
                _ => merged.push(access.clone()),
            }
        }
        merged
    }

    /// Whether `permissions` has the same verbs in every namespace, or for every name.
    fn has_wider_in(&self, permissions: &BTreeSet<Self>) -> bool {
        let everywhere = self.clone().in_scope(None);
        let wider = [
            everywhere.clone(),
            everywhere.with_any_name(),
            self.clone().with_any_name(),
        ];
        wider
            .iter()
            .any(|it| it != self && permissions.contains(it))
    }

    fn with_any_name(self) -> Self {
        Self { name: None, ..self }
    }

    fn target(&self) -> (Option<&str>, &str, &str, Option<&str>) {
        (self.namespace(), self.group(), self.resource(), self.name())
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            self.verbs().collect::<Vec<_>>().join(", "),
            self.resource
        )?;
        if !self.group.is_empty() {
            write!(f, ".{}", self.group)?;
        }
        if let Some(name) = &self.name {
            write!(f, " {name:?}")?;
        }
        match &self.namespace {
            Some(namespace) => write!(f, " in namespace {namespace:?}"),
            None => f.write_str(" at the cluster scope"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Access;

    #[test]
    fn merging_joins_verbs_and_drops_what_a_wider_right_covers() {
        let pods = |verb| Access::new("", "pods", [verb]);
        let merged = Access::merge([
            pods("list").within("a"),
            pods("watch").within("a"),
            pods("get").within("a").named("web"),
            pods("get").within("b"),
            pods("get"),
        ]);
        assert_eq!(
            merged,
            [
                pods("get"),
                Access::new("", "pods", ["list", "watch"]).within("a")
            ]
        );
    }
}
