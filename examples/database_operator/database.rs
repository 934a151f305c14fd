//! The custom resource, and the children that it asks for.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::{
    api::{
        apps::v1::StatefulSet,
        batch::v1::Job,
        core::v1::{ConfigMap, PersistentVolumeClaim, Secret},
        rbac::v1::Role,
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    CustomResource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use kube_steady::children::{Child, ChildSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(
    group = "steady.example.com",
    version = "v1",
    kind = "Database",
    namespaced,
    status = "DatabaseStatus"
)]
pub struct DatabaseSpec {
    pub version: String,
    pub replicas: i32,
    /// The size of each volume, in GiB. It can only grow.
    pub storage: u32,
    #[serde(default)]
    pub config: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DatabaseStatus {
    pub ready_replicas: i32,
    pub conditions: Vec<Condition>,
}

pub fn service_monitors() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(
        "monitoring.coreos.com",
        "v1",
        "ServiceMonitor",
    ))
}

impl Database {
    pub fn size(&self) -> String {
        format!("{}Gi", self.spec.storage)
    }

    /// The size of a claim in GiB. The server stores 1024Gi as 1Ti.
    pub fn size_of(claim: &PersistentVolumeClaim) -> Option<u64> {
        let size = &claim
            .spec
            .as_ref()?
            .resources
            .as_ref()?
            .requests
            .as_ref()?
            .get("storage")?
            .0;
        let mut units = ["Gi", "Ti", "Pi"].into_iter().zip([1, 1 << 10, 1 << 20]);
        units.find_map(|(unit, factor)| {
            size.strip_suffix(unit)?
                .parse::<u64>()
                .ok()?
                .checked_mul(factor)
        })
    }

    /// `password` is used only if the Secret does not exist yet.
    pub fn children(&self, password: &str, is_monitored: bool) -> serde_json::Result<ChildSet> {
        let (name, spec) = (self.name_any(), &self.spec);
        let mut hasher = DefaultHasher::new();
        spec.config.hash(&mut hasher);
        let config = format!("{name}-{:x}", hasher.finish());
        let labels = json!({"database": name});
        let container = json!({"name": "main", "image": format!("database:{}", spec.version), "envFrom": [{"secretRef": {"name": name}}]});
        let claim = json!({"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": self.size()}}}});
        let pod = json!({"containers": [container], "volumes": [{"name": "config", "configMap": {"name": config}}]});
        let set = json!({"spec": {
        "replicas": spec.replicas,
        "serviceName": name,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
        "volumeClaimTemplates": [claim],
        }});
        let job = json!({"spec": {"ttlSecondsAfterFinished": 600, "template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}});
        let clients = json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "resourceNames": [name], "verbs": ["get"]}]});
        let monitor = DynamicObject::new(&name, &service_monitors())
            .data(json!({"spec": {"selector": {"matchLabels": labels}}}));
        Ok(ChildSet::new()
            .with(
                Child::from(object::<Secret>(
                    &name,
                    json!({"stringData": {"PASSWORD": password}}),
                )?)
                .create_only(),
            )
            .with(object::<ConfigMap>(
                &config,
                json!({"data": {"config": spec.config}}),
            )?)
            .with(object::<Role>(&format!("{name}-client"), clients)?)
            .with(object::<StatefulSet>(&name, set)?)
            .then()
            .with_all(is_monitored.then_some(monitor))
            .with(
                Child::from(object::<Job>(&format!("{name}-migrate"), job)?)
                    .run_once(&spec.version),
            )
            .then())
    }
}

fn object<K: DeserializeOwned>(name: &str, mut fields: Value) -> serde_json::Result<K> {
    fields["metadata"] = json!({"name": name});
    serde_json::from_value(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_in_the_unit_that_the_server_chose() {
        let claim = json!({"spec": {"resources": {"requests": {"storage": "1Ti"}}}});
        assert_eq!(
            Database::size_of(&object("data", claim).unwrap()),
            Some(1024)
        );
    }

    #[test]
    fn the_desired_children_can_be_checked_with_no_server() {
        let spec = DatabaseSpec {
            version: "1".into(),
            replicas: 2,
            storage: 5,
            config: String::new(),
        };
        let children = Database::new("db", spec)
            .children("hunter2", false)
            .unwrap();
        assert_eq!(
            json!(children.list::<StatefulSet>())[0]["spec"]["replicas"],
            2
        );
        let yaml = children.to_yaml();
        assert!(
            yaml.contains("storage: 5Gi")
                && yaml.contains(r#"runs once for "1""#)
                && !yaml.contains("hunter2"),
            "{yaml}"
        );
    }
}
