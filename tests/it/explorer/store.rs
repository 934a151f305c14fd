//! An operator that has three ways to do harm, none of which is its own fault.
//!
//! A Store has a Deployment that mounts a ConfigMap, whose name has the config's version. It has a
//! StatefulSet that is recreated when its service's name changes, and whose claims go with it. It also
//! has a ServiceAccount for each Secret in its namespace.

use std::sync::Arc;

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{ConfigMap, Secret, ServiceAccount},
};
use kube::{
    Client, CustomResource, ResourceExt,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Cache, Driver, Operator, Result,
    children::{ChildSet, Children, Kind},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "harm.example.com", version = "v1", kind = "Store", namespaced)]
pub struct StoreSpec {
    config: String,
    service: String,
}

type Context = (Cache<Secret>, Children<Store>);

pub async fn run(client: Client, namespace: String) {
    let operator = Operator::builder(client, "stores")
        .namespaces([namespace])
        .build();
    let children = operator
        .children()
        .kind::<ConfigMap>()
        .kind::<Deployment>()
        .kind::<ServiceAccount>()
        .kind_with(Kind::of::<StatefulSet>().recreate(true))
        .start();
    let secrets = operator.cache::<Secret>().start();
    let the_store = |secret: &Secret| {
        secret
            .namespace()
            .map(|it| ObjectRef::new("shop").within(&it))
    };
    let driver = Driver::new(&operator.cache::<Store>().start())
        .children(&children)
        .watches(&secrets, the_store);
    operator.drive(driver, reconcile, Arc::new((secrets, children)));
    operator.run_until(std::future::pending()).await.unwrap();
}

async fn reconcile(store: Arc<Store>, context: Arc<Context>) -> Result<Action> {
    let (secrets, children) = &*context;
    let config = format!("config-{}", store.spec.config);
    let mut desired = ChildSet::new()
        .with(build::<ConfigMap>(
            json!({"metadata": {"name": config}, "data": {"mode": "fast"}}),
        ))
        .with(deployment(&config))
        .with(stateful_set(&store.spec.service));
    for secret in secrets.list()?.iter() {
        desired = desired.with(build::<ServiceAccount>(
            json!({"metadata": {"name": secret.name_any()}}),
        ));
    }
    Ok(children.reconcile(&store, desired).await?.action())
}

fn deployment(config: &str) -> Deployment {
    let mut web = workload("web");
    web["spec"]["template"]["spec"]["volumes"] =
        json!([{"name": "data", "configMap": {"name": config}}]);
    build(web)
}

fn stateful_set(service: &str) -> StatefulSet {
    let mut db = workload("db");
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    db["spec"]["serviceName"] = service.into();
    db["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    db["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenDeleted": "Delete"});
    build(db)
}

/// Its pods mount the volume `data`.
fn workload(name: &str) -> Value {
    let container = json!({"name": name, "image": name, "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let template =
        json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}});
    json!({
        "metadata": {"name": name},
        "spec": {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template},
    })
}

fn build<K: DeserializeOwned>(json: Value) -> K {
    serde_json::from_value(json).unwrap()
}
