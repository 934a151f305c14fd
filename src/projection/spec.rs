//! Reads which keys a pod spec refers to, and skips the rest of it.

use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;

use super::{Need, usage::ANY_KEY};

/// A use of one key by one pod spec.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reference {
    /// `ConfigMap` or `Secret`.
    pub kind: &'static str,
    pub name: Box<str>,
    pub key: Box<str>,
    pub need: Need,
}

/// The spec of a pod, or of anything with a template of one.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    volumes: Option<Vec<Volume>>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    ephemeral_containers: Option<Vec<Container>>,
    template: Option<Box<Template>>,
    job_template: Option<Box<Template>>,
    pub replicas: Option<i64>,
    pub update_strategy: Option<Typed>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Template {
    pub spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Typed {
    pub r#type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    config_map: Option<Files>,
    secret: Option<Files>,
    projected: Option<Projected>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Projected {
    /// A source has the fields of a volume that matter here.
    sources: Option<Vec<Volume>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Files {
    #[serde(alias = "secretName")]
    name: String,
    items: Option<Vec<File>>,
    optional: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    key: String,
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    volume_mounts: Option<Vec<Mount>>,
    env: Option<Vec<Variable>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Mount {
    name: String,
    sub_path: String,
    sub_path_expr: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Variable {
    value_from: Option<Box<ValueFrom>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ValueFrom {
    config_map_key_ref: Option<KeyRef>,
    secret_key_ref: Option<KeyRef>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KeyRef {
    name: String,
    key: String,
    optional: Option<bool>,
}

/// How much of a volume a mount shows.
enum Shown<'a> {
    All,
    Path(Vec<&'a str>),
    /// It depends on a variable.
    Unknown,
}

impl Mount {
    fn shown(&self) -> Shown<'_> {
        let path = steps(if self.sub_path.is_empty() {
            &self.sub_path_expr
        } else {
            &self.sub_path
        });
        match path {
            _ if self.sub_path_expr.contains("$(") => Shown::Unknown,
            path if path.is_empty() => Shown::All,
            path => Shown::Path(path),
        }
    }
}

/// `..data` is the kubelet's link to the volume's current files.
fn steps(path: &str) -> Vec<&str> {
    path.split('/')
        .filter(|step| !matches!(*step, "" | "." | "..data"))
        .collect()
}

impl Files {
    fn items(&self) -> &[File] {
        self.items.as_deref().unwrap_or_default()
    }

    /// The keys whose files are at or below `path`.
    fn keys_at<'a>(&'a self, path: &[&'a str]) -> Vec<&'a str> {
        match (self.items(), path) {
            ([], [key]) => vec![key],
            (items, _) => items
                .iter()
                .filter(|item| steps(&item.path).starts_with(path))
                .map(|item| &*item.key)
                .collect(),
        }
    }

    fn all_keys(&self) -> Vec<&str> {
        if self.items().is_empty() {
            vec![ANY_KEY]
        } else {
            self.keys_at(&[])
        }
    }
}

fn by_kind<'a, T>(
    config_map: &'a Option<T>,
    secret: &'a Option<T>,
) -> impl Iterator<Item = (&'static str, &'a T)> {
    config_map
        .iter()
        .map(|it| ("ConfigMap", it))
        .chain(secret.iter().map(|it| ("Secret", it)))
}

impl Spec {
    pub(super) fn of(spec: &PodSpec) -> Option<Self> {
        serde_json::from_slice(&serde_json::to_vec(spec).ok()?).ok()
    }

    /// The uses that would break without their key.
    pub(super) fn references(&self) -> Vec<Reference> {
        if let Some(template) = self.template.as_ref().or(self.job_template.as_ref()) {
            return template.spec.references();
        }
        let mut found = Vec::new();
        let mut add = |kind, name: &str, key: &str, need| {
            found.push(Reference {
                kind,
                name: name.into(),
                key: key.into(),
                need,
            })
        };
        for (kind, files, mount) in self.mounted() {
            let required = files
                .items()
                .iter()
                .filter(|_| files.optional != Some(true));
            required.for_each(|item| add(kind, &files.name, &item.key, Need::Volume));
            let named = match mount.shown() {
                Shown::All => Vec::new(),
                Shown::Path(path) => files.keys_at(&path),
                Shown::Unknown => files.all_keys(),
            };
            named
                .into_iter()
                .for_each(|key| add(kind, &files.name, key, Need::SubPath));
        }
        let variables = self
            .all_containers()
            .flat_map(|it| it.env.iter().flatten())
            .filter_map(|it| it.value_from.as_ref());
        for (kind, selector) in
            variables.flat_map(|from| by_kind(&from.config_map_key_ref, &from.secret_key_ref))
        {
            if selector.optional != Some(true) {
                add(kind, &selector.name, &selector.key, Need::Env);
            }
        }
        found.sort();
        found.dedup();
        found
    }

    /// Whether some container is sure to have `key` as a file.
    pub(super) fn mounts(&self, kind: &str, name: &str, key: &str) -> bool {
        self.mounted()
            .filter(|(its_kind, files, _)| *its_kind == kind && files.name == name)
            .any(|(_, files, mount)| match mount.shown() {
                Shown::All => files
                    .all_keys()
                    .iter()
                    .any(|it| *it == key || *it == ANY_KEY),
                Shown::Path(path) => files.keys_at(&path).contains(&key),
                Shown::Unknown => false,
            })
    }

    /// The kubelet does not set up a volume that no container mounts.
    fn mounted(&self) -> impl Iterator<Item = (&'static str, &Files, &Mount)> {
        let mounts = self
            .all_containers()
            .flat_map(|container| container.volume_mounts.iter().flatten());
        mounts.flat_map(|mount| {
            let volumes = self
                .volumes
                .iter()
                .flatten()
                .filter(|volume| volume.name == mount.name);
            let sources = volumes.flat_map(|it| {
                std::iter::once(it).chain(
                    it.projected
                        .iter()
                        .flat_map(|it| it.sources.iter().flatten()),
                )
            });
            sources
                .flat_map(|it| by_kind(&it.config_map, &it.secret))
                .map(move |(kind, files)| (kind, files, mount))
        })
    }

    fn all_containers(&self) -> impl Iterator<Item = &Container> {
        [
            &self.containers,
            &self.init_containers,
            &self.ephemeral_containers,
        ]
        .into_iter()
        .flatten()
        .flatten()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(volume: Value, mount: Value) -> Spec {
        let named = |mut value: Value| {
            value["name"] = "v".into();
            value
        };
        serde_json::from_value(
            json!({"volumes": [named(volume)], "ephemeralContainers": [{"volumeMounts": [named(mount)]}]}),
        )
        .unwrap()
    }

    fn held(spec: &Spec) -> Vec<String> {
        spec.references()
            .iter()
            .map(|it| format!("{} {} {} {:?}", it.kind, it.name, it.key, it.need))
            .collect()
    }

    #[test]
    fn a_sub_path_holds_the_keys_at_or_below_it() {
        let items = json!([{"key": "a", "path": "tls/a.pem"}, {"key": "b", "path": "tlsx"}]);
        let optional = || json!({"secret": {"secretName": "s", "optional": true, "items": items}});
        let whole = || json!({"configMap": {"name": "c"}});
        assert_eq!(
            held(&spec(optional(), json!({"subPath": "./tls/"}))),
            ["Secret s a SubPath"]
        );
        assert_eq!(
            held(&spec(optional(), json!({"subPathExpr": "tlsx"}))),
            ["Secret s b SubPath"]
        );
        assert_eq!(
            held(&spec(optional(), json!({"subPathExpr": "$(X)"}))),
            ["Secret s a SubPath", "Secret s b SubPath"]
        );
        assert_eq!(
            held(&spec(whole(), json!({"subPath": "..data/a"}))),
            ["ConfigMap c a SubPath"]
        );
        assert_eq!(
            held(&spec(whole(), json!({"subPathExpr": "$(X).conf"}))),
            ["ConfigMap c * SubPath"]
        );
        assert!(held(&spec(whole(), json!({"subPath": "."}))).is_empty());
        assert!(held(&spec(json!({"projected": {"sources": null}}), json!({}))).is_empty());
    }

    #[test]
    fn a_key_is_mounted_only_where_its_file_shows() {
        let mounts = |volume: &Value, mount: Value| {
            spec(volume.clone(), mount).mounts("ConfigMap", "c", "a")
        };
        let whole = json!({"configMap": {"name": "c"}});
        let listing = |key: &str| json!({"projected": {"sources": [{"configMap": {"name": "c", "items": [{"key": key, "path": "p"}]}}]}});
        assert!(
            mounts(&whole, json!({}))
                && mounts(&whole, json!({"subPath": "a"}))
                && mounts(&listing("a"), json!({}))
        );
        assert!(
            !mounts(&whole, json!({"subPath": "b"}))
                && !mounts(&whole, json!({"subPathExpr": "$(X)"}))
        );
        assert!(!mounts(&listing("b"), json!({})));
        assert!(
            !mounts(&json!({"configMap": {"name": "d"}}), json!({}))
                && !mounts(&json!({"secret": {"secretName": "c"}}), json!({}))
        );
    }
}
