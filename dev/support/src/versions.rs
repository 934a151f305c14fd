//! A custom kind whose API version moves on from `v1` to `v2`.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, json};

use crate::{Cluster, cluster::crd, eventually};

pub struct Versions {
    group: String,
    kind: String,
}

impl Versions {
    /// Serves the kind as `v1`.
    pub async fn install(cluster: &Cluster<'_>, group: &str, kind: &str) -> Self {
        cluster.plane.apply(&crd(group, "v1", kind)).await.unwrap();
        Self {
            group: group.into(),
            kind: kind.into(),
        }
    }

    pub fn resource(&self, version: &str) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(&self.group, version, &self.kind))
    }

    /// Stores every object as `v2`, and removes `v1` from the CRD.
    pub async fn drop_v1(&self, cluster: &Cluster<'_>) {
        let definition = |version| {
            serde_json::from_str::<Value>(&crd(&self.group, version, &self.kind)).unwrap()
        };
        let mut both = definition("v2");
        let mut old = definition("v1")["spec"]["versions"][0].clone();
        old["storage"] = false.into();
        both["spec"]["versions"].as_array_mut().unwrap().push(old);
        cluster.plane.apply(&both.to_string()).await.unwrap();

        let api = |version| {
            Api::<DynamicObject>::namespaced_with(
                cluster.client.clone(),
                &cluster.ns,
                &self.resource(version),
            )
        };
        for object in api("v2").list(&Default::default()).await.unwrap() {
            let name = object.metadata.name.unwrap();
            api("v2")
                .patch(&name, &Default::default(), &Patch::Merge(json!({})))
                .await
                .unwrap();
        }
        let name = both["metadata"]["name"].as_str().unwrap();
        let stored = Patch::Merge(json!({"status": {"storedVersions": ["v2"]}}));
        let definitions = Api::<CustomResourceDefinition>::all(cluster.client.clone());
        definitions
            .patch_status(name, &Default::default(), &stored)
            .await
            .unwrap();
        cluster
            .plane
            .apply(&definition("v2").to_string())
            .await
            .unwrap();
        eventually("v1 is gone", async || {
            api("v1").list(&Default::default()).await.is_err()
        })
        .await;
    }
}
