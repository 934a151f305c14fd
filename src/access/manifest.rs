//! Prints the Roles and bindings that grant some access.

use std::fmt;

use super::Access;
use crate::internal::{digest::digest, json::escape_for_yaml};

const RBAC: &str = "rbac.authorization.k8s.io";

/// The Roles and bindings that grant some [`Access`] to one user. Its `Display` is YAML for
/// `kubectl apply -f -`.
///
/// Printing a manifest needs no cluster, so a build step can print it into a Helm chart. There is
/// one Role for each namespace, and a ClusterRole only if a permission is cluster-wide.
///
/// ```
/// use k8s_openapi::api::core::v1::Pod;
/// use kube_steady::{Access, Manifest};
///
/// let access = [Access::to::<Pod>(["get", "list", "watch"]).within("shop")];
/// let manifest = Manifest::for_service_account("{{ .Release.Namespace }}", "operator", access).named("operator");
/// assert!(manifest.to_string().contains("kind: RoleBinding"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias("Role", "RoleBinding", "ClusterRole"))]
pub struct Manifest {
    name: String,
    user: String,
    access: Vec<Access>,
}

impl Manifest {
    /// Grants `access` to a user, named as the API server names it.
    ///
    /// The default name of the Roles and bindings ends in a digest of the user and the permissions,
    /// so that applying one manifest never takes away what another manifest granted.
    pub fn for_user(user: impl Into<String>, access: impl IntoIterator<Item = Access>) -> Self {
        let user = user.into();
        let access = Access::merge(access);
        let permissions: Vec<String> = access.iter().map(Access::to_string).collect();
        let digest = digest(format!("{user}\n{}", permissions.join("\n")).as_bytes());
        Self {
            name: format!("kube-steady-{digest:016x}"),
            user,
            access,
        }
    }

    /// Grants `access` to a service account.
    pub fn for_service_account(
        namespace: &str,
        name: &str,
        access: impl IntoIterator<Item = Access>,
    ) -> Self {
        Self::for_user(format!("system:serviceaccount:{namespace}:{name}"), access)
    }

    /// Sets the name of the Roles and bindings.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    fn write_header(
        &self,
        f: &mut fmt::Formatter<'_>,
        kind: &str,
        namespace: Option<&str>,
    ) -> fmt::Result {
        writeln!(f, "---")?;
        writeln!(f, "apiVersion: {RBAC}/v1")?;
        writeln!(f, "kind: {kind}")?;
        writeln!(f, "metadata:")?;
        writeln!(f, "  name: {}", quoted(&self.name))?;
        if let Some(namespace) = namespace {
            writeln!(f, "  namespace: {}", quoted(namespace))?;
        }
        Ok(())
    }

    fn write_subject(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let account = self.user.strip_prefix("system:serviceaccount:");
        if let Some((namespace, name)) = account.and_then(|it| it.split_once(':')) {
            writeln!(f, "- kind: ServiceAccount")?;
            writeln!(f, "  name: {}", quoted(name))?;
            writeln!(f, "  namespace: {}", quoted(namespace))
        } else {
            writeln!(f, "- apiGroup: {RBAC}")?;
            writeln!(f, "  kind: User")?;
            writeln!(f, "  name: {}", quoted(&self.user))
        }
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rules in self.access.chunk_by(|a, b| a.namespace == b.namespace) {
            let namespace = rules.first().and_then(Access::namespace);
            let role = match namespace {
                Some(_) => "Role",
                None => "ClusterRole",
            };
            self.write_header(f, role, namespace)?;
            writeln!(f, "rules:")?;
            for rule in rules {
                write_rule(f, rule)?;
            }

            self.write_header(f, &format!("{role}Binding"), namespace)?;
            writeln!(f, "roleRef:")?;
            writeln!(f, "  apiGroup: {RBAC}")?;
            writeln!(f, "  kind: {role}")?;
            writeln!(f, "  name: {}", quoted(&self.name))?;
            writeln!(f, "subjects:")?;
            self.write_subject(f)?;
        }
        Ok(())
    }
}

fn write_rule(f: &mut fmt::Formatter<'_>, rule: &Access) -> fmt::Result {
    writeln!(f, "- apiGroups: [{}]", quoted(&rule.group))?;
    writeln!(f, "  resources: [{}]", quoted(&rule.resource))?;
    if let Some(name) = &rule.name {
        writeln!(f, "  resourceNames: [{}]", quoted(name))?;
    }
    let verbs: Vec<String> = rule.verbs().map(quoted).collect();
    writeln!(f, "  verbs: [{}]", verbs.join(", "))
}

fn quoted(text: &str) -> String {
    escape_for_yaml(serde_json::Value::from(text).to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Access, Manifest};

    fn parse(manifest: &Manifest) -> Vec<Value> {
        serde_saphyr::from_multiple(&manifest.to_string()).unwrap()
    }

    #[test]
    fn grants_one_role_a_namespace_and_one_cluster_role() {
        let access = [
            Access::new("", "pods", ["list"]).within("a"),
            Access::new("apps", "deployments", ["get"]).within("a"),
            Access::new("", "pods", ["list"]).within("b"),
            Access::new("", "namespaces", ["get"]).named("kube-system"),
        ];
        let objects = parse(&Manifest::for_service_account("ops", "operator", access));
        let kinds: Vec<_> = objects
            .iter()
            .map(|it| it["kind"].as_str().unwrap())
            .collect();
        assert_eq!(
            kinds,
            [
                "ClusterRole",
                "ClusterRoleBinding",
                "Role",
                "RoleBinding",
                "Role",
                "RoleBinding"
            ]
        );
        assert_eq!(
            objects[0]["rules"][0]["resourceNames"],
            json!(["kube-system"])
        );
        assert_eq!(objects[2]["rules"].as_array().unwrap().len(), 2);
        assert_eq!(
            objects[5]["subjects"],
            json!([{"kind": "ServiceAccount", "name": "operator", "namespace": "ops"}])
        );
    }

    #[test]
    fn a_user_name_cannot_add_yaml() {
        let user = "eve\"\n- kind: Group\n  name: system:authenticated";
        let objects = parse(&Manifest::for_user(
            user,
            [Access::new("", "pods", ["get"])],
        ));
        assert_eq!(objects[1]["subjects"].as_array().unwrap().len(), 1);
        assert_eq!(objects[1]["subjects"][0]["name"], user);
    }

    #[test]
    fn two_fixes_do_not_overwrite_each_other() {
        let name = |user, verb| {
            parse(&Manifest::for_user(user, [Access::new("", "pods", [verb])]))[0]["metadata"]
                .clone()
        };
        assert_eq!(name("a", "get"), name("a", "get"));
        assert_ne!(name("a", "get"), name("a", "list"));
        assert_ne!(name("a", "get"), name("b", "get"));
    }
}
