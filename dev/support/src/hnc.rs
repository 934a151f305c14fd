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
    let object = json!({
        "apiVersion": "hnc.x-k8s.io/v1alpha2",
        "kind": "HierarchyConfiguration",
        "metadata": {"name": "hierarchy"},
        "spec": {"parent": parent},
    });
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
    json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": role},
        "subjects": [{"kind": "User", "name": user}],
    })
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
            let key = format!(
                "{} {}/{}",
                kind.kind,
                copy.namespace().unwrap(),
                copy.name_any()
            );
            copies.insert(key, (copy.uid().unwrap(), copy.resource_version().unwrap()));
        }
    }
    copies
}

/// How many write requests for RBAC objects and namespaces the API server has counted, refused
/// ones too.
pub async fn writes_served(plane: &ControlPlane) -> u64 {
    let resources = ["roles", "rolebindings", "namespaces"];
    let is_write = |counter: &str| !has_label(counter, "verb", &["GET", "LIST", "WATCH"]);
    requests_served(plane, |it| {
        has_label(it, "resource", &resources) && is_write(it)
    })
    .await
}

/// How many reads of a single Role the API server has counted.
pub async fn role_reads_served(plane: &ControlPlane) -> u64 {
    requests_served(plane, |counter| {
        has_label(counter, "resource", &["roles"]) && has_label(counter, "verb", &["GET"])
    })
    .await
}

/// The sum of those of the API server's request counters that are `wanted`.
async fn requests_served(plane: &ControlPlane, wanted: impl Fn(&str) -> bool) -> u64 {
    let client = plane.client().unwrap();
    let request = http::Request::get("/metrics").body(Vec::new()).unwrap();
    let metrics = client.request_text(request).await.unwrap();
    metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total{") && wanted(line))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

fn has_label(counter: &str, label: &str, values: &[&str]) -> bool {
    values
        .iter()
        .any(|value| counter.contains(&format!(",{label}=\"{value}\"")))
}
