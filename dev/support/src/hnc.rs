//! Hierarchical namespaces, and RBAC objects to propagate.

use std::collections::BTreeMap;

use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use kube_steady::testing::ControlPlane;
use serde_json::{Value, json};

use super::{Cluster, cluster::crd, programs::Example};

pub const CRD: &str = "hierarchyconfigurations.hnc.x-k8s.io";

/// The example works on a whole cluster, so each use needs a control plane of its own.
pub async fn plane() -> ControlPlane {
    let plane = ControlPlane::start().await.unwrap();
    install(&plane).await;
    plane
}

pub async fn install(plane: &ControlPlane) {
    plane
        .apply(&crd("hnc.x-k8s.io", "v1alpha2", "HierarchyConfiguration"))
        .await
        .unwrap();
}

pub fn operator(plane: &ControlPlane) -> Example {
    Example::new("propagate_rbac").kubeconfig(plane.kubeconfig())
}

pub fn configurations(namespace: &Cluster<'_>) -> Api<DynamicObject> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
        "hnc.x-k8s.io",
        "v1alpha2",
        "HierarchyConfiguration",
    ));
    Api::namespaced_with(namespace.client.clone(), &namespace.ns, &kind)
}

pub async fn set_parent(child: &Cluster<'_>, parent: &str) {
    let object = json!({"apiVersion": "hnc.x-k8s.io/v1alpha2", "kind": "HierarchyConfiguration", "metadata": {"name": "hierarchy"}, "spec": {"parent": parent}});
    configurations(child)
        .patch(
            "hierarchy",
            &PatchParams::apply("test").force(),
            &Patch::Apply(object),
        )
        .await
        .unwrap();
}

pub async fn child<'a>(parent: &Cluster<'a>, name: &str) -> Cluster<'a> {
    let child = parent.sibling_named(name).await;
    set_parent(&child, &parent.ns).await;
    child
}

/// The fields of a Role that may list `resource`.
pub fn role(resource: &str) -> Value {
    json!({"rules": [{"apiGroups": [""], "resources": [resource], "verbs": ["list"]}]})
}

/// The fields of a binding of `role` to `user`.
pub fn binding(role: &str, user: &str) -> Value {
    json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": role}, "subjects": [{"kind": "User", "name": user}]})
}

/// The UID and resource version of every copy in the cluster.
pub async fn copies(plane: &ControlPlane) -> BTreeMap<String, (String, String)> {
    let mut copies = BTreeMap::new();
    for kind in [
        ApiResource::erase::<Role>(&()),
        ApiResource::erase::<RoleBinding>(&()),
    ] {
        let api: Api<DynamicObject> = Api::all_with(plane.client().unwrap(), &kind);
        for copy in api
            .list_metadata(&ListParams::default().labels("kube-steady/propagator"))
            .await
            .unwrap()
        {
            let place = format!(
                "{} {}/{}",
                kind.kind,
                copy.namespace().unwrap(),
                copy.name_any()
            );
            copies.insert(
                place,
                (copy.uid().unwrap(), copy.resource_version().unwrap()),
            );
        }
    }
    copies
}

/// How many write requests for RBAC objects and namespaces the API server has counted, refused ones too.
pub async fn writes_served(plane: &ControlPlane) -> u64 {
    let metrics = plane
        .client()
        .unwrap()
        .request_text(http::Request::get("/metrics").body(Vec::new()).unwrap())
        .await
        .unwrap();
    let has = |line: &str, label: &str, values: &[&str]| {
        values
            .iter()
            .any(|value| line.contains(&format!(",{label}=\"{value}\"")))
    };
    let counters = metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total{"));
    let writes = counters.filter(|line| {
        has(line, "resource", &["roles", "rolebindings", "namespaces"])
            && !has(line, "verb", &["GET", "LIST", "WATCH"])
    });
    writes
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}
