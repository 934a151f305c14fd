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
    let cas = if ca { vec![CA] } else { Vec::new() };
    json!({
        "version": "7.3.63",
        "processCounts": {"storage": 2},
        "trustedCAs": cas,
        "mainContainer": {"enableTls": tls},
    })
}

impl<'a> Fdb<'a> {
    /// Installs our minimal CRD, or the one in the file that `KUBE_STEADY_FDB_CRD` names.
    pub async fn new(cluster: Cluster<'a>, spec: Value) -> Self {
        let definition = match std::env::var_os("KUBE_STEADY_FDB_CRD") {
            Some(path) => std::fs::read_to_string(path).unwrap(),
            None => crd("apps.foundationdb.org", "v1beta2", "FoundationDBCluster"),
        };
        cluster.plane.apply(&definition).await.unwrap();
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
        let object = json!({
            "apiVersion": "apps.foundationdb.org/v1beta2",
            "kind": "FoundationDBCluster",
            "metadata": {"name": "db"},
            "spec": spec,
        });
        let options = PatchParams::apply("test").force();
        self.api()
            .patch("db", &options, &Patch::Apply(object))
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
        // Errors are ignored, since any pod may have been replaced after the list.
        for pod in self.0.list::<Pod>().await {
            let name = pod.name_any();
            // A delete whose client was killed half-way leaves the pod for a kubelet to finish.
            if pod.metadata.deletion_timestamp.is_some() {
                let same_pod = DeleteParams::default().preconditions(Preconditions {
                    uid: pod.uid(),
                    resource_version: None,
                });
                let _ = self.0.api::<Pod>().delete(&name, &same_pod).await;
            }
            if !is_ready(&pod) {
                let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
                let _ = self.0.set_pod_status(&name, ready).await;
            }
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
