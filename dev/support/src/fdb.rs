//! A `FoundationDBCluster` named `db`, and a stand-in for the kubelet that makes its pods Ready.

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams,
        Preconditions,
    },
};
use serde_json::{Value, json};

use super::{Cluster, cluster::crd, eventually, programs::Example};

pub const CONFIG: &str = "db-config";
pub const CA: &str = "-----BEGIN CERTIFICATE-----\nnot a real one\n-----END CERTIFICATE-----";

pub struct Fdb<'a>(pub Cluster<'a>);

/// A spec with two storage processes.
pub fn spec(ca: bool, tls: bool) -> Value {
    let cas = Vec::from_iter(ca.then_some(CA));
    json!({"version": "7.3.63", "processCounts": {"storage": 2}, "trustedCAs": cas, "mainContainer": {"enableTls": tls}})
}

impl<'a> Fdb<'a> {
    /// Installs our minimal CRD, or the one in the file that `KUBE_STEADY_FDB_CRD` names.
    pub async fn new(cluster: Cluster<'a>, spec: Value) -> Self {
        let real = std::env::var_os("KUBE_STEADY_FDB_CRD")
            .map(|path| std::fs::read_to_string(path).unwrap());
        cluster
            .plane
            .apply(
                &real.unwrap_or_else(|| {
                    crd("apps.foundationdb.org", "v1beta2", "FoundationDBCluster")
                }),
            )
            .await
            .unwrap();
        let fdb = Self(cluster);
        fdb.set_spec(spec).await;
        fdb
    }

    fn api(&self) -> Api<DynamicObject> {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
            "apps.foundationdb.org",
            "v1beta2",
            "FoundationDBCluster",
        ));
        Api::namespaced_with(self.0.client.clone(), &self.0.ns, &kind)
    }

    pub async fn set_spec(&self, spec: Value) {
        let object = json!({"apiVersion": "apps.foundationdb.org/v1beta2", "kind": "FoundationDBCluster", "metadata": {"name": "db"}, "spec": spec});
        self.api()
            .patch(
                "db",
                &PatchParams::apply("test").force(),
                &Patch::Apply(object),
            )
            .await
            .unwrap();
    }

    pub async fn object(&self) -> DynamicObject {
        self.api().get("db").await.unwrap()
    }

    pub fn operator(&self, grace: &str) -> Example {
        Example::new("fdb_config")
            .kubeconfig(self.0.kubeconfig())
            .args(&["--namespace", &self.0.ns, "--grace", grace])
    }

    pub async fn make_pods_ready(&self) {
        let pods = self.0.list::<Pod>().await;
        // A delete whose client was killed half-way leaves the pod for a kubelet to finish.
        for pod in pods
            .iter()
            .filter(|pod| pod.metadata.deletion_timestamp.is_some())
        {
            let same = Preconditions {
                uid: pod.uid(),
                resource_version: None,
            };
            drop(
                self.0
                    .api::<Pod>()
                    .delete(
                        &pod.name_any(),
                        &DeleteParams::default().preconditions(same),
                    )
                    .await,
            );
        }
        for pod in pods.iter().filter(|pod| !is_ready(pod)) {
            // It may have been replaced since the list.
            drop(
                self.0
                    .set_pod_status(
                        &pod.name_any(),
                        json!({"conditions": [{"type": "Ready", "status": "True"}]}),
                    )
                    .await,
            );
        }
    }

    pub async fn is_reconciled(&self) -> bool {
        let object = self.object().await;
        object.data["status"]["generations"]["reconciled"].as_i64() == object.metadata.generation
    }

    /// Plays the kubelet until a running operator is done.
    pub async fn settle(&self) {
        eventually("the cluster is reconciled", async || {
            self.make_pods_ready().await;
            self.is_reconciled().await
        })
        .await;
    }
}

pub fn is_ready(pod: &Pod) -> bool {
    json!(pod)["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// The keys that a pod's first volume lists.
pub fn required_keys(pod: &Pod) -> Vec<String> {
    json!(pod)["spec"]["volumes"][0]["configMap"]["items"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| it["key"].as_str().unwrap().into())
        .collect()
}
