//! What the shortest program gets without asking.

mod dry_run;
mod every_piece;
mod finalizers;
mod lease;
mod reasons;
mod secrets;
mod writes;

use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use kube::{Client, ResourceExt, runtime::controller::Action};
use kube_steady::{
    Error, ErrorKind, Operator, ReadinessGate, Reason, Report, Result, async_trait,
    propagation::{Propagator, Rule, Verdict},
    testing::{Fault, Faults},
};
use serde_json::{Value, json};
use support::{Cluster, LONG, eventually, logs::Logs, soon};

const NAME: &str = "my-operator";

/// A client whose default namespace is the test's own, as a pod's is.
fn in_own_namespace(cluster: &Cluster<'_>, client: Client) -> Client {
    let service = tower::service_fn(move |request| {
        let client = client.clone();
        async move { client.send(request).await }
    });
    Client::new(service, &cluster.ns)
}

/// Every object in `from` belongs in `to`.
struct Between {
    from: String,
    to: String,
}

impl Between {
    fn new(from: &Cluster<'_>, to: &Cluster<'_>) -> Self {
        Self {
            from: from.ns.clone(),
            to: to.ns.clone(),
        }
    }
}

#[async_trait]
impl<K: kube::Resource + Sync> Rule<K> for Between {
    fn targets(&self, source: &K) -> Result<Vec<String>> {
        let is_source = source.namespace().as_ref() == Some(&self.from);
        Ok(Vec::from_iter(is_source.then(|| self.to.clone())))
    }

    async fn belongs(&self, source: &K, namespace: &str) -> Result<Verdict> {
        Ok(self.expects(source, namespace)?.into())
    }
}

async fn service(cluster: &Cluster<'_>, name: &str) -> Service {
    cluster
        .create(name, json!({"spec": {"clusterIP": "None"}}))
        .await
}

/// The first condition of a Service.
async fn condition(cluster: &Cluster<'_>, name: &str) -> Value {
    json!(cluster.get::<Service>(name).await)["status"]["conditions"][0].clone()
}
