//! Reads which ConfigMaps, Secrets and keys a pod spec needs, and skips the rest of it.

use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;

/// Stands for the key when a pod spec may use any key.
pub(crate) const ANY_KEY: &str = "*";

/// How a key is used, and so what breaks without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Need {
    /// A required entry in a volume's `items`. Without the key, the whole volume stops updating.
    Volume,
    /// A required `valueFrom`. Without the key, the container cannot start again.
    Env,
    /// A `subPath` that names, or may name, the key's file. Without the key, the container gets an
    /// empty directory. Such a use keeps an existing key from being removed, but a missing key is
    /// not reported.
    SubPath,
}

/// A use of one key by one pod spec.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KeyReference {
    /// `ConfigMap` or `Secret`.
    pub kind: &'static str,
    pub name: Box<str>,
    pub key: Box<str>,
    pub need: Need,
}

/// The spec of a pod, or of any object with a pod template. This type and the types below have only
/// the fields that matter here, since every watched workload is decoded into them.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    volumes: Option<Vec<Volume>>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    ephemeral_containers: Option<Vec<Container>>,
    image_pull_secrets: Option<Vec<NameReference>>,
    service_account_name: Option<String>,
    /// The former name of `serviceAccountName`.
    service_account: Option<String>,
    template: Option<Box<WorkloadTemplate>>,
    job_template: Option<Box<WorkloadTemplate>>,
    pub replicas: Option<i64>,
    pub update_strategy: Option<UpdateStrategy>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct WorkloadTemplate {
    pub spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct UpdateStrategy {
    pub r#type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    config_map: Option<VolumeSource>,
    secret: Option<VolumeSource>,
    projected: Option<Projected>,
    #[serde(
        alias = "azureFile",
        alias = "cephfs",
        alias = "cinder",
        alias = "flexVolume",
        alias = "iscsi",
        alias = "rbd",
        alias = "scaleIO",
        alias = "storageos"
    )]
    csi: Option<Box<VolumeDriver>>,
}

/// A volume whose driver logs in with a Secret.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeDriver {
    #[serde(alias = "nodePublishSecretRef")]
    secret_ref: Option<NameReference>,
    secret_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NameReference {
    name: String,
    optional: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Projected {
    /// A projected source has the same `configMap` and `secret` fields as a volume, so it is
    /// decoded as a volume.
    sources: Option<Vec<Volume>>,
}

/// The ConfigMap or Secret behind a volume.
#[derive(Default, Deserialize)]
#[serde(default)]
struct VolumeSource {
    #[serde(alias = "secretName")]
    name: String,
    items: Option<Vec<KeyToPath>>,
    optional: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KeyToPath {
    key: String,
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    volume_mounts: Option<Vec<VolumeMount>>,
    env: Option<Vec<EnvVar>>,
    env_from: Option<Vec<EnvFrom>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EnvFrom {
    config_map_ref: Option<NameReference>,
    secret_ref: Option<NameReference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    name: String,
    sub_path: String,
    sub_path_expr: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EnvVar {
    value_from: Option<Box<ValueFrom>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ValueFrom {
    config_map_key_ref: Option<KeySelector>,
    secret_key_ref: Option<KeySelector>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KeySelector {
    name: String,
    key: String,
    optional: Option<bool>,
}

/// How much of a volume a mount shows.
enum SubPath<'a> {
    WholeVolume,
    /// What is at or below the path with these components.
    Below(Vec<&'a str>),
    /// The path depends on a variable.
    Unknown,
}

/// A ConfigMap or Secret that a container mounts.
struct Mounted<'a> {
    kind: &'static str,
    source: &'a VolumeSource,
    mount: &'a VolumeMount,
}

impl VolumeMount {
    fn sub_path(&self) -> SubPath<'_> {
        if self.sub_path_expr.contains("$(") {
            return SubPath::Unknown;
        }
        let path = if self.sub_path.is_empty() {
            components(&self.sub_path_expr)
        } else {
            components(&self.sub_path)
        };
        if path.is_empty() {
            SubPath::WholeVolume
        } else {
            SubPath::Below(path)
        }
    }
}

/// The components of a path, without those that stay in the same directory: empty components, `.`,
/// and `..data`, which is the kubelet's link to the volume's current files.
fn components(path: &str) -> Vec<&str> {
    path.split('/')
        .filter(|component| !matches!(*component, "" | "." | "..data"))
        .collect()
}

impl Volume {
    /// The ConfigMaps and Secrets whose keys are this volume's files.
    fn sources(&self) -> impl Iterator<Item = (&'static str, &VolumeSource)> {
        let projected = self
            .projected
            .iter()
            .flat_map(|it| it.sources.iter().flatten());
        std::iter::once(self)
            .chain(projected)
            .flat_map(|volume| with_kind(&volume.config_map, &volume.secret))
    }
}

impl VolumeSource {
    fn items(&self) -> &[KeyToPath] {
        self.items.as_deref().unwrap_or_default()
    }

    /// The keys whose files are at or below `path`.
    fn keys_below<'a>(&'a self, path: &[&'a str]) -> Vec<&'a str> {
        match (self.items(), path) {
            // With no items, each key is a file of its own name.
            ([], [key]) => vec![key],
            (items, _) => items
                .iter()
                .filter(|item| components(&item.path).starts_with(path))
                .map(|item| &*item.key)
                .collect(),
        }
    }

    fn all_keys(&self) -> Vec<&str> {
        if self.items().is_empty() {
            vec![ANY_KEY]
        } else {
            self.keys_below(&[])
        }
    }
}

/// Whichever of `config_map` and `secret` is set, with the name of its kind.
fn with_kind<'a, T>(
    config_map: &'a Option<T>,
    secret: &'a Option<T>,
) -> impl Iterator<Item = (&'static str, &'a T)> {
    let config_map = config_map.iter().map(|it| ("ConfigMap", it));
    let secret = secret.iter().map(|it| ("Secret", it));
    config_map.chain(secret)
}

impl KeyReference {
    fn new(kind: &'static str, name: &str, key: &str, need: Need) -> Self {
        Self {
            kind,
            name: name.into(),
            key: key.into(),
            need,
        }
    }
}

impl Spec {
    pub(crate) fn of(spec: &PodSpec) -> Option<Self> {
        let json = serde_json::to_vec(spec).ok()?;
        serde_json::from_slice(&json).ok()
    }

    /// The uses that would break without their key.
    pub(crate) fn references(&self) -> Vec<KeyReference> {
        if let Some(template) = self.template.as_ref().or(self.job_template.as_ref()) {
            return template.spec.references();
        }
        let mut found = Vec::new();
        self.add_volume_references(&mut found);
        self.add_env_references(&mut found);
        found.sort();
        found.dedup();
        found
    }

    /// The kind and the name of each ConfigMap, Secret and ServiceAccount without which a pod would
    /// not start, or not run as it does.
    pub(crate) fn objects(&self) -> Vec<(&'static str, &str)> {
        if let Some(template) = self.template.as_ref().or(self.job_template.as_ref()) {
            return template.spec.objects();
        }
        let mut found = Vec::new();
        for Mounted {
            kind,
            source,
            mount,
        } in self.mounted()
        {
            if source.optional != Some(true) || !matches!(mount.sub_path(), SubPath::WholeVolume) {
                found.push((kind, &*source.name));
            }
        }
        for container in self.all_containers() {
            let whole = container
                .env_from
                .iter()
                .flatten()
                .flat_map(|it| with_kind(&it.config_map_ref, &it.secret_ref));
            found.extend(
                whole
                    .filter(|(_, it)| it.optional != Some(true))
                    .map(|(kind, it)| (kind, &*it.name)),
            );
        }
        found.extend(
            self.required_variables()
                .map(|(kind, it)| (kind, &*it.name)),
        );

        let drivers = self
            .volumes
            .iter()
            .flatten()
            .filter_map(|it| it.csi.as_ref());
        let logins = drivers.filter_map(|it| {
            it.secret_ref
                .as_ref()
                .map(|it| &it.name)
                .or(it.secret_name.as_ref())
        });
        let pulls = self.image_pull_secrets.iter().flatten().map(|it| &it.name);
        found.extend(logins.chain(pulls).map(|name| ("Secret", &**name)));
        let account = self
            .service_account_name
            .iter()
            .chain(&self.service_account)
            .find(|it| !it.is_empty());
        found.extend(account.map(|name| ("ServiceAccount", &**name)));
        found
    }

    fn add_volume_references(&self, found: &mut Vec<KeyReference>) {
        for Mounted {
            kind,
            source,
            mount,
        } in self.mounted()
        {
            if source.optional != Some(true) {
                for item in source.items() {
                    found.push(KeyReference::new(
                        kind,
                        &source.name,
                        &item.key,
                        Need::Volume,
                    ));
                }
            }
            // A subPath to a missing file mounts an empty directory, even if the key is optional.
            let named = match mount.sub_path() {
                SubPath::WholeVolume => Vec::new(),
                SubPath::Below(path) => source.keys_below(&path),
                SubPath::Unknown => source.all_keys(),
            };
            for key in named {
                found.push(KeyReference::new(kind, &source.name, key, Need::SubPath));
            }
        }
    }

    fn add_env_references(&self, found: &mut Vec<KeyReference>) {
        found.extend(
            self.required_variables()
                .map(|(kind, it)| KeyReference::new(kind, &it.name, &it.key, Need::Env)),
        );
    }

    fn required_variables(&self) -> impl Iterator<Item = (&'static str, &KeySelector)> {
        let variables = self.all_containers().flat_map(|it| it.env.iter().flatten());
        let sources = variables.filter_map(|it| it.value_from.as_ref());
        sources
            .flat_map(|it| with_kind(&it.config_map_key_ref, &it.secret_key_ref))
            .filter(|(_, it)| it.optional != Some(true))
    }

    /// Whether some container is sure to have `key` as a file.
    pub(crate) fn mounts(&self, kind: &str, name: &str, key: &str) -> bool {
        let shows_the_key = |mounted: Mounted<'_>| match mounted.mount.sub_path() {
            SubPath::WholeVolume => {
                let keys = mounted.source.all_keys();
                keys.contains(&key) || keys.contains(&ANY_KEY)
            }
            SubPath::Below(path) => mounted.source.keys_below(&path).contains(&key),
            SubPath::Unknown => false,
        };
        self.mounted()
            .filter(|mounted| mounted.kind == kind && mounted.source.name == name)
            .any(shows_the_key)
    }

    /// Each ConfigMap and Secret that a container mounts. A volume with no mount is skipped,
    /// because the kubelet does not set it up.
    fn mounted(&self) -> impl Iterator<Item = Mounted<'_>> {
        let mounts = self
            .all_containers()
            .flat_map(|container| container.volume_mounts.iter().flatten());
        mounts.flat_map(|mount| {
            let volumes = self.volumes.iter().flatten();
            volumes
                .filter(|volume| volume.name == mount.name)
                .flat_map(Volume::sources)
                .map(move |(kind, source)| Mounted {
                    kind,
                    source,
                    mount,
                })
        })
    }

    fn all_containers(&self) -> impl Iterator<Item = &Container> {
        let containers = self.containers.iter().flatten();
        containers
            .chain(self.init_containers.iter().flatten())
            .chain(self.ephemeral_containers.iter().flatten())
    }
}

#[cfg(test)]
mod tests;
