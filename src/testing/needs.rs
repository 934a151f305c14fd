//! What a pod needs in order to start or restart.
//!
//! Tests judge the library's own reading of pod specs by this one, so the two share no code.

use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Secret, ServiceAccount};
use kube_client::{Resource, api::ApiResource};
use serde_json::Value;

use super::{items, yaml::text};

/// An object in the pod's namespace, or one key of that object.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct PodNeed {
    pub resource: ApiResource,
    pub name: String,
    pub key: Option<String>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    /// The pod's service account, or the source of a volume. The pod needs it to start. If it goes
    /// later, the containers can still restart, but the volume no longer updates.
    Setup,
    /// An environment variable, which is read each time that its container starts.
    Environment,
}

/// Everything without which the pod with this name and spec does not start.
///
/// That leaves out what a kubelet does without: an optional reference, an image pull secret, and a
/// volume that no container mounts. The scheduler waits for every claim, mounted or not.
pub(super) fn needs(pod_name: &str, spec: &Value) -> Vec<PodNeed> {
    let containers = || {
        let lists = ["initContainers", "containers", "ephemeralContainers"];
        lists.into_iter().flat_map(|list| items(&spec[list]))
    };
    let is_mounted = |volume: &Value| {
        containers()
            .flat_map(|it| items(&it["volumeMounts"]))
            .any(|mount| mount["name"] == volume["name"])
    };

    let mut needs = Vec::new();
    // Kubernetes itself keeps an account named `default` in every namespace.
    if spec["serviceAccountName"] != "default" {
        needs.extend(PodNeed::of::<ServiceAccount>(&spec["serviceAccountName"]));
    }
    for volume in items(&spec["volumes"]) {
        needs.extend(claim(pod_name, volume));
        if is_mounted(volume) {
            needs.extend(volume_sources(volume));
        }
    }
    needs.extend(containers().flat_map(environment));
    needs
}

fn claim(pod_name: &str, volume: &Value) -> Option<PodNeed> {
    if volume["ephemeral"].is_object() {
        let name = format!("{pod_name}-{}", text(&volume["name"]));
        return PodNeed::of::<PersistentVolumeClaim>(&name.into());
    }
    PodNeed::of::<PersistentVolumeClaim>(&volume["persistentVolumeClaim"]["claimName"])
}

fn volume_sources(volume: &Value) -> Vec<PodNeed> {
    let mut needs = required::<ConfigMap>(&volume["configMap"], "name");
    needs.extend(required::<Secret>(&volume["secret"], "secretName"));
    for source in items(&volume["projected"]["sources"]) {
        needs.extend(required::<ConfigMap>(&source["configMap"], "name"));
        needs.extend(required::<Secret>(&source["secret"], "name"));
    }
    // The credentials of storage drivers. The older drivers all name theirs in `secretRef`.
    let drivers = volume.as_object().into_iter().flat_map(|it| it.values());
    let credentials = drivers.map(|driver| &driver["secretRef"]["name"]).chain([
        &volume["csi"]["nodePublishSecretRef"]["name"],
        &volume["azureFile"]["secretName"],
    ]);
    needs.extend(credentials.filter_map(PodNeed::of::<Secret>));
    needs
}

fn environment(container: &Value) -> Vec<PodNeed> {
    let mut needs = Vec::new();
    for source in items(&container["envFrom"]) {
        needs.extend(required::<ConfigMap>(&source["configMapRef"], "name"));
        needs.extend(required::<Secret>(&source["secretRef"], "name"));
    }
    for variable in items(&container["env"]) {
        let source = &variable["valueFrom"];
        needs.extend(required::<ConfigMap>(&source["configMapKeyRef"], "name"));
        needs.extend(required::<Secret>(&source["secretKeyRef"], "name"));
    }
    for need in &mut needs {
        need.purpose = Purpose::Environment;
    }
    needs
}

/// The object that a reference names in `name_field`, and the keys in its `key` or `items`.
fn required<K: Resource<DynamicType = ()>>(reference: &Value, name_field: &str) -> Vec<PodNeed> {
    let object = PodNeed::of::<K>(&reference[name_field]);
    let Some(object) = object.filter(|_| reference["optional"] != true) else {
        return Vec::new();
    };
    let keys = items(&reference["items"]).iter().chain([reference]);
    let keys = keys.filter_map(|it| it["key"].as_str()).map(|key| PodNeed {
        key: Some(key.to_owned()),
        ..object.clone()
    });
    [object.clone()].into_iter().chain(keys).collect()
}

impl PodNeed {
    fn of<K: Resource<DynamicType = ()>>(name: &Value) -> Option<Self> {
        Some(Self {
            resource: ApiResource::erase::<K>(&()),
            name: name.as_str().filter(|name| !name.is_empty())?.to_owned(),
            key: None,
            purpose: Purpose::Setup,
        })
    }

    pub(super) fn is_claim(&self) -> bool {
        self.resource.kind == "PersistentVolumeClaim"
    }

    /// Why `object`, which is `None` if it does not exist, does not meet this need. The answer
    /// holds names, and no values.
    pub(super) fn unmet_by(&self, object: Option<&Value>) -> Option<String> {
        let problem = match (object, &self.key) {
            (None, _) => "is not found".to_owned(),
            (Some(object), Some(key)) if !self.finds(object, key) => format!("has no key {key:?}"),
            (Some(claim), _) if self.is_claim() => {
                if !claim["metadata"]["deletionTimestamp"].is_null() {
                    "is being deleted".to_owned()
                } else if claim["status"]["phase"] != "Bound" {
                    "is not bound".to_owned()
                } else {
                    return None;
                }
            }
            _ => return None,
        };
        Some(format!("{} {:?} {problem}", self.resource.kind, self.name))
    }

    fn finds(&self, object: &Value, key: &str) -> bool {
        let has_key = |field: &str| object[field].get(key).is_some();
        // Environment variables do not see a ConfigMap's binary keys.
        has_key("data") || (self.purpose == Purpose::Setup && has_key("binaryData"))
    }
}
