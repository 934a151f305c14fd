//! A namespace on a real control plane, and everyday objects in it.

use std::{collections::BTreeMap, fmt::Debug, path::Path};

use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{ConfigMap, Namespace, Pod},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch},
    runtime::reflector::ObjectRef,
};
use kube_steady::{
    Access,
    pods::PodRef,
    testing::{Account, ControlPlane, Faults, Process},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
{
}
impl<
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned,
> Kind for K
{
}

#[derive(Clone)]
pub struct Cluster<'a> {
    pub plane: &'a ControlPlane,
    pub client: Client,
    pub ns: String,
}

impl Cluster<'static> {
    /// A fresh namespace on the control plane that tests share.
    pub async fn shared() -> Self {
        Self::on(ControlPlane::shared().await.unwrap()).await
    }

    /// The same, on a second control plane that also runs kube-controller-manager. Pods stay Pending.
    pub async fn with_controllers() -> Self {
        static SHARED: OnceCell<(ControlPlane, Process)> = OnceCell::const_new();
        let start = async || {
            let plane = ControlPlane::start().await.unwrap();
            let controllers = plane.controller_manager(&[]).unwrap();
            (plane, controllers)
        };
        Self::on(&SHARED.get_or_init(start).await.0).await
    }

    /// The same, on a third control plane where pods also run, and claims are bound.
    pub async fn with_nodes() -> Self {
        Self::on(ControlPlane::shared_with_nodes().await.unwrap()).await
    }
}

/// A control plane with no nodes, for the explorer's `Steps`. They start its garbage collector, which
/// the tests on the shared control plane do not expect.
pub async fn plane_for_steps() -> &'static ControlPlane {
    static SHARED: OnceCell<ControlPlane> = OnceCell::const_new();
    SHARED.get_or_try_init(ControlPlane::start).await.unwrap()
}

impl<'a> Cluster<'a> {
    pub async fn on(plane: &'a ControlPlane) -> Self {
        Self {
            plane,
            client: plane.client().unwrap(),
            ns: plane.namespace().await.unwrap(),
        }
    }

    /// Creates the namespace `name`.
    pub async fn named(plane: &'a ControlPlane, name: &str) -> Self {
        Self {
            plane,
            client: plane.client().unwrap(),
            ns: String::new(),
        }
        .sibling_named(name)
        .await
    }

    /// Another fresh namespace, through the same client.
    pub async fn sibling(&self) -> Self {
        self.sibling_named(&super::unique("test")).await
    }

    pub async fn sibling_named(&self, name: &str) -> Self {
        let namespace: Namespace =
            serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
        Api::all(self.client.clone())
            .create(&Default::default(), &namespace)
            .await
            .unwrap();
        Self {
            ns: name.into(),
            ..self.clone()
        }
    }

    pub async fn delete_namespace(&self) {
        Api::<Namespace>::all(self.client.clone())
            .delete(&self.ns, &Default::default())
            .await
            .unwrap();
    }

    pub async fn namespace(&self) -> Option<Namespace> {
        Api::all(self.client.clone())
            .get_opt(&self.ns)
            .await
            .unwrap()
    }

    pub fn kubeconfig(&self) -> &Path {
        self.plane.kubeconfig()
    }

    /// A client with every right, behind a fault layer.
    pub fn faulty(&self) -> (Faults, Client) {
        let faults = Faults::new();
        let client = faults.client(self.client.clone());
        (faults, client)
    }

    /// An account with `verbs` on `K` in this namespace.
    pub async fn account<K: Kind>(&self, verbs: &[&str]) -> Account {
        self.plane
            .account((!verbs.is_empty()).then(|| self.access::<K>(verbs)))
            .await
            .unwrap()
    }

    pub fn access<K: Kind>(&self, verbs: &[&str]) -> Access {
        Access::to::<K>(verbs.iter().copied()).within(&self.ns)
    }

    pub fn api<K: Kind>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.ns)
    }

    pub fn reference<K: Kind>(&self, name: &str) -> ObjectRef<K> {
        ObjectRef::new(name).within(&self.ns)
    }

    /// An object of this namespace, not yet created.
    pub fn object<K: Kind>(&self, name: &str, mut fields: Value) -> K {
        fields["apiVersion"] = K::api_version(&()).into();
        fields["kind"] = K::kind(&()).into();
        fields["metadata"]["name"] = name.into();
        fields["metadata"]["namespace"] = self.ns.clone().into();
        serde_json::from_value(fields).unwrap()
    }

    pub async fn create<K: Kind>(&self, name: &str, fields: Value) -> K {
        self.api()
            .create(&Default::default(), &self.object(name, fields))
            .await
            .unwrap()
    }

    pub async fn get<K: Kind>(&self, name: &str) -> Option<K> {
        self.api().get_opt(name).await.unwrap()
    }

    pub async fn list<K: Kind>(&self) -> Vec<K> {
        self.api().list(&Default::default()).await.unwrap().items
    }

    pub async fn uid<K: Kind>(&self, name: &str) -> Option<String> {
        self.get::<K>(name).await?.uid()
    }

    pub async fn patch<K: Kind>(&self, name: &str, patch: Value) -> K {
        self.api()
            .patch(name, &Default::default(), &Patch::Merge(patch))
            .await
            .unwrap()
    }

    pub async fn delete<K: Kind>(&self, name: &str) {
        self.api::<K>()
            .delete(name, &DeleteParams::background().grace_period(0))
            .await
            .unwrap();
    }

    pub async fn pod(&self, name: &str) -> PodRef {
        self.pod_with(name, json!({})).await
    }

    /// A pod with one container, and these fields.
    pub async fn pod_with(&self, name: &str, mut fields: Value) -> PodRef {
        fields["spec"] = pod_spec(fields["spec"].take());
        PodRef::new(&self.ns, name)
            .unwrap()
            .with_uid(self.create::<Pod>(name, fields).await.uid().unwrap())
    }

    pub async fn set_pod_status(&self, name: &str, status: Value) -> kube::Result<Pod> {
        self.api()
            .patch_status(
                name,
                &Default::default(),
                &Patch::Merge(json!({"status": status})),
            )
            .await
    }

    pub async fn config_map(&self, name: &str, data: Value) -> ConfigMap {
        self.create(name, json!({"data": data})).await
    }

    /// The text keys of a ConfigMap.
    pub async fn data(&self, name: &str) -> BTreeMap<String, String> {
        self.get::<ConfigMap>(name)
            .await
            .and_then(|it| it.data)
            .unwrap_or_default()
    }
}

/// Completes a pod spec with a container.
pub fn pod_spec(mut spec: Value) -> Value {
    if spec["containers"].is_null() {
        spec["containers"] = json!([{}]);
    }
    spec["containers"][0]["name"] = "main".into();
    spec["containers"][0]["image"] = "app".into();
    spec
}

/// A pod spec that requires these keys of a ConfigMap, in a mounted volume.
pub fn mounting(config_map: &str, keys: &[&str]) -> Value {
    let items: Vec<Value> = keys
        .iter()
        .map(|key| json!({"key": key, "path": key}))
        .collect();
    pod_spec(json!({
        "volumes": [{"name": "config", "configMap": {"name": config_map, "items": items}}],
        "containers": [{"volumeMounts": [{"name": "config", "mountPath": "/config"}]}],
    }))
}

/// A CRD that takes any fields.
pub fn crd(group: &str, version: &str, kind: &str) -> String {
    let (plural, schema) = (
        format!("{}s", kind.to_lowercase()),
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
    );
    let version = json!({"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
    .to_string()
}

pub async fn delete_crd(client: &Client, name: &str) {
    use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
    Api::<CustomResourceDefinition>::all(client.clone())
        .delete(name, &Default::default())
        .await
        .unwrap();
}

/// Every way to leave out one right.
pub fn all_but_one(access: &[Access]) -> Vec<(Access, Vec<Access>)> {
    let single: Vec<Access> = access.iter().flat_map(Access::each_verb).collect();
    single
        .iter()
        .map(|left_out| {
            (
                left_out.clone(),
                single
                    .iter()
                    .filter(|it| *it != left_out)
                    .cloned()
                    .collect(),
            )
        })
        .collect()
}
