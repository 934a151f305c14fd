//! The hierarchy of namespaces, from the caches or live.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Client, CustomResource, ResourceExt, core::PartialObjectMeta, runtime::reflector::ObjectRef,
};
use kube_steady::{Access, Cache, ErrorKind, Result, cache::Object, gate::Gates};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize)]
#[kube(
    group = "hnc.x-k8s.io",
    version = "v1alpha2",
    kind = "HierarchyConfiguration",
    root = "Typed"
)]
#[kube(namespaced, schema = "disabled")]
pub struct Spec {
    #[serde(default)]
    parent: String,
}

/// HNC leaves out the spec of a root, which the derived type would not decode.
#[derive(kube::Resource, Clone, Debug, Deserialize)]
#[resource(inherit = Typed)]
pub struct Configuration {
    metadata: kube::api::ObjectMeta,
    #[serde(default)]
    spec: Spec,
}

const CONFIGURATION: &str = "hierarchy";
const BY_PARENT: &str = "parent";
const DEPTH: &str = ".tree.hnc.x-k8s.io/depth";

pub fn depth_label(ancestor: &str) -> String {
    format!("{ancestor}{DEPTH}")
}

/// A namespace whose place in the tree is known.
pub struct Lineage {
    namespace: Arc<PartialObjectMeta<Namespace>>,
    /// The parent first.
    pub ancestors: Vec<String>,
    /// False for a root that has no configuration.
    pub configured: bool,
    /// Whether each namespace below the root has the labels that show it to have a parent.
    pub labelled: bool,
}

impl Lineage {
    /// The namespace's labels, with the tree labels as they should be.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.namespace.labels().clone();
        labels.retain(|name, _| !name.ends_with(DEPTH));
        let line = std::iter::once(self.namespace.name_any()).chain(self.ancestors.iter().cloned());
        labels.extend(
            line.enumerate()
                .map(|(depth, name)| (depth_label(&name), depth.to_string())),
        );
        labels
    }
}

#[derive(Clone)]
pub struct Tree {
    pub configurations: Cache<Configuration>,
    pub namespaces: Cache<PartialObjectMeta<Namespace>>,
}

impl Tree {
    pub fn start(client: &Client) -> Self {
        let configurations = Cache::<Configuration>::builder(client.clone())
            .fields(format!("metadata.name={CONFIGURATION}"));
        let configurations = configurations
            .index(BY_PARENT, |it| [it.spec.parent.clone()])
            .start();
        Self {
            configurations,
            namespaces: Cache::builder(client.clone()).start(),
        }
    }

    pub fn gate(&self) -> Gates {
        Gates::new()
            .with(self.configurations.clone())
            .with(self.namespaces.clone())
    }

    pub fn required_access(&self) -> Vec<Access> {
        let live = vec![
            Access::to::<Configuration>(["get"]),
            Access::to::<Namespace>(["get"]),
        ];
        [
            self.configurations.required_access(),
            self.namespaces.required_access(),
            live,
        ]
        .concat()
    }

    /// A namespace and its descendants, as far as the cache can tell.
    pub fn subtree(&self, root: &str) -> BTreeSet<String> {
        let (mut found, mut next) = (BTreeSet::new(), vec![root.to_owned()]);
        while let Some(namespace) = next.pop() {
            let children = self
                .configurations
                .by_index(BY_PARENT, &namespace)
                .into_iter()
                .flatten();
            if found.insert(namespace) {
                next.extend(children.filter_map(|child| child.namespace()));
            }
        }
        found
    }

    /// The namespaces whose labels or copies depend on a configuration.
    pub fn touched_by(&self, configuration: &Configuration) -> BTreeSet<String> {
        let mut touched = self.subtree(&configuration.namespace().unwrap_or_default());
        let parent = self
            .namespaces
            .get(&ObjectRef::new(&configuration.spec.parent))
            .ok()
            .flatten();
        touched.extend(parent.map(|parent| parent.name_any()));
        touched
    }

    /// `None` if the subtree is frozen.
    pub fn cached_lineage(&self, namespace: &str) -> Result<Option<Lineage>> {
        // Cached reads never wait.
        self.lineage(namespace, false)
            .now_or_never()
            .unwrap_or(Ok(None))
    }

    pub async fn live_lineage(&self, namespace: &str) -> Result<Option<Lineage>> {
        self.lineage(namespace, true).await
    }

    /// The merge patch that puts a namespace's tree labels right, if it is in a tree and they are not.
    pub async fn label_patch(&self, namespace: &str) -> Result<Option<Value>> {
        let has_children = !self
            .configurations
            .by_index(BY_PARENT, namespace)?
            .is_empty();
        let is_wrong =
            |it: &Lineage| (it.configured || has_children) && it.labels() != *it.namespace.labels();
        if self.cached_lineage(namespace)?.filter(is_wrong).is_none() {
            return Ok(None);
        }
        Ok(self.live_lineage(namespace).await?.filter(is_wrong).map(|lineage| {
            let (old, new) = (lineage.namespace.labels(), lineage.labels());
            let labels: BTreeMap<_, _> =
                old.keys().chain(new.keys()).map(|name| (name, new.get(name))).collect();
            json!({"metadata": {"resourceVersion": lineage.namespace.resource_version(), "labels": labels}})
        }))
    }

    async fn lineage(&self, start: &str, live: bool) -> Result<Option<Lineage>> {
        let mut line: Vec<Arc<PartialObjectMeta<Namespace>>> = Vec::new();
        let mut name = start.to_owned();
        let configured = loop {
            // A parent that is being deleted loses its Roles first. It is as good as missing.
            let found = read(&self.namespaces, ObjectRef::new(&name), live).await?;
            let Some(namespace) = found.filter(|it| it.metadata.deletion_timestamp.is_none())
            else {
                return Ok(None);
            };
            if line.iter().any(|seen| seen.name_any() == name) {
                return Ok(None);
            }
            let had_a_parent = shows_a_parent(&namespace);
            line.push(namespace);
            match read(
                &self.configurations,
                ObjectRef::new(CONFIGURATION).within(&name),
                live,
            )
            .await?
            {
                Some(configuration) if configuration.spec.parent.is_empty() => break true,
                Some(configuration) => name.clone_from(&configuration.spec.parent),
                // A root needs no configuration. Our own labels tell it from one that has lost it.
                None if had_a_parent => return Ok(None),
                None => break line.len() > 1,
            }
        };
        let ancestors = line.iter().skip(1).map(|it| it.name_any()).collect();
        let labelled = line.iter().rev().skip(1).all(|it| shows_a_parent(it));
        Ok(line.into_iter().next().map(|namespace| Lineage {
            namespace,
            ancestors,
            configured,
            labelled,
        }))
    }
}

fn shows_a_parent(namespace: &PartialObjectMeta<Namespace>) -> bool {
    let own = namespace.name_any();
    namespace
        .labels()
        .keys()
        .any(|label| label.strip_suffix(DEPTH).is_some_and(|it| it != own))
}

async fn read<K: Object>(
    cache: &Cache<K>,
    reference: ObjectRef<K>,
    live: bool,
) -> Result<Option<Arc<K>>> {
    match if live {
        cache.get_live(&reference).await
    } else {
        cache.get(&reference)
    } {
        // No namespace can have that name, so this parent is missing.
        Err(error) if error.kind() == ErrorKind::Invalid && reference.namespace.is_none() => {
            Ok(None)
        }
        found => found,
    }
}
