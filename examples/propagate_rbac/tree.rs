//! The hierarchy of namespaces, from the caches or live.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::{CustomResource, ResourceExt, core::PartialObjectMeta, runtime::reflector::ObjectRef};
use kube_steady::{Access, Cache, ErrorKind, Operator, Result, cache::Object, gate::Gates};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize)]
#[kube(
    group = "hnc.x-k8s.io",
    version = "v1alpha2",
    kind = "HierarchyConfiguration",
    root = "Derived"
)]
#[kube(namespaced, schema = "disabled")]
pub struct Spec {
    #[serde(default)]
    parent: String,
}

/// HNC leaves out the spec of a root, which the derived type would not decode.
#[derive(kube::Resource, Clone, Debug, Deserialize)]
#[resource(inherit = Derived)]
pub struct Configuration {
    metadata: kube::api::ObjectMeta,
    #[serde(default)]
    spec: Spec,
}

const CONFIGURATION: &str = "hierarchy";
const BY_PARENT: &str = "parent";
const DEPTH: &str = ".tree.hnc.x-k8s.io/depth";

/// A namespace with this annotation belongs to a tree outside the cluster, and brings that tree's labels along.
const MANAGED_BY: &str = "hnc.x-k8s.io/managed-by";

pub fn depth_label(ancestor: &str) -> String {
    format!("{ancestor}{DEPTH}")
}

#[derive(Clone, Copy)]
enum Read {
    Cached,
    Live,
}

/// A namespace whose place in the tree is known.
pub struct Lineage {
    namespace: Arc<PartialObjectMeta<Namespace>>,
    root: Arc<PartialObjectMeta<Namespace>>,
    /// The ancestors, from the parent up to the root.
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
        let external = self
            .root
            .labels()
            .iter()
            .filter(|(name, _)| is_external(&self.root) && name.ends_with(DEPTH));
        for (name, depth) in external {
            let depth = depth
                .parse::<u32>()
                .map(|it| u64::from(it) + self.ancestors.len() as u64);
            labels.extend(depth.map(|it| (name.clone(), it.to_string())));
        }
        labels.insert(depth_label(&self.namespace.name_any()), "0".into());
        for (depth, ancestor) in (1..).zip(&self.ancestors) {
            labels.insert(depth_label(ancestor), depth.to_string());
        }
        labels
    }
}

#[derive(Clone)]
pub struct Tree {
    pub configurations: Cache<Configuration>,
    pub namespaces: Cache<PartialObjectMeta<Namespace>>,
}

impl Tree {
    pub fn start(operator: &Operator) -> Self {
        let configurations = operator
            .cache::<Configuration>()
            .fields(format!("metadata.name={CONFIGURATION}"))
            .index(BY_PARENT, |it| [it.spec.parent.clone()])
            .start();
        Self {
            configurations,
            namespaces: operator.cache().start(),
        }
    }

    pub fn gate(&self) -> Gates {
        Gates::new()
            .with(self.configurations.clone())
            .with(self.namespaces.clone())
    }

    pub fn required_access(&self) -> Vec<Access> {
        let mut access = self.configurations.required_access();
        access.extend(self.namespaces.required_access());
        // These are for the live reads.
        access.push(Access::to::<Configuration>(["get"]));
        access.push(Access::to::<Namespace>(["get"]));
        access
    }

    /// A namespace and its descendants, as far as the cache can tell.
    pub fn subtree(&self, root: &str) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        let mut to_visit = vec![root.to_owned()];
        while let Some(namespace) = to_visit.pop() {
            // Parents can form a cycle.
            if !found.insert(namespace.clone()) {
                continue;
            }
            if let Ok(children) = self.configurations.by_index(BY_PARENT, &namespace) {
                to_visit.extend(children.into_iter().filter_map(|child| child.namespace()));
            }
        }
        found
    }

    /// The namespaces whose labels or copies depend on a configuration.
    pub fn touched_by(&self, configuration: &Configuration) -> BTreeSet<String> {
        let mut touched = self.subtree(&configuration.namespace().unwrap_or_default());
        // A root gets its own label with its first child.
        let parent = &configuration.spec.parent;
        if let Ok(Some(_)) = self.namespaces.get(&ObjectRef::new(parent)) {
            touched.insert(parent.clone());
        }
        touched
    }

    /// `None` if the subtree is frozen.
    pub fn cached_lineage(&self, namespace: &str) -> Result<Option<Lineage>> {
        // Cached reads never wait, so the future is ready at once.
        let lineage = self.lineage(namespace, Read::Cached).now_or_never();
        lineage.unwrap_or(Ok(None))
    }

    /// `None` if the subtree is frozen.
    pub async fn live_lineage(&self, namespace: &str) -> Result<Option<Lineage>> {
        self.lineage(namespace, Read::Live).await
    }

    /// Whether the caches say that a namespace is in a tree, and has the wrong tree labels.
    pub fn labels_look_wrong(&self, namespace: &str) -> Result<bool> {
        match self.cached_lineage(namespace)? {
            Some(lineage) => self.has_wrong_labels(&lineage),
            None => Ok(false),
        }
    }

    /// The merge patch that corrects a namespace's tree labels, if live reads show that they are
    /// wrong.
    pub async fn label_patch(&self, namespace: &str) -> Result<Option<Value>> {
        let Some(lineage) = self.live_lineage(namespace).await? else {
            return Ok(None);
        };
        if !self.has_wrong_labels(&lineage)? {
            return Ok(None);
        }
        let old = lineage.namespace.labels();
        let new = lineage.labels();
        // A label that is only in the old set gets `null`, which removes it.
        let names = old.keys().chain(new.keys());
        let labels: BTreeMap<_, _> = names.map(|name| (name, new.get(name))).collect();
        Ok(Some(json!({"metadata": {"labels": labels}})))
    }

    fn has_wrong_labels(&self, lineage: &Lineage) -> Result<bool> {
        let name = lineage.namespace.name_any();
        let children = self.configurations.by_index(BY_PARENT, &name)?;
        let is_in_a_tree = lineage.configured || !children.is_empty();
        Ok(is_in_a_tree && lineage.labels() != *lineage.namespace.labels())
    }

    /// Walks from `start` up to its root.
    async fn lineage(&self, start: &str, how: Read) -> Result<Option<Lineage>> {
        let mut path: Vec<Arc<PartialObjectMeta<Namespace>>> = Vec::new();
        let mut name = start.to_owned();
        let configured = loop {
            let Some(namespace) = self.read_namespace(&name, how).await? else {
                return Ok(None);
            };
            let is_cycle = path.iter().any(|seen| seen.name_any() == name);
            if is_cycle {
                return Ok(None);
            }
            let had_a_parent = shows_a_parent(&namespace) && !is_external(&namespace);
            path.push(namespace);

            let reference = ObjectRef::new(CONFIGURATION).within(&name);
            match read(&self.configurations, &reference, how).await? {
                Some(configuration) if configuration.spec.parent.is_empty() => break true,
                Some(configuration) => name.clone_from(&configuration.spec.parent),
                // A root needs no configuration. Our tree labels distinguish a root from a child
                // namespace that has lost its configuration.
                None if had_a_parent => return Ok(None),
                None => break path.len() > 1,
            }
        };
        let below_the_root = &path[..path.len() - 1];
        Ok(Some(Lineage {
            namespace: path[0].clone(),
            root: path[below_the_root.len()].clone(),
            ancestors: path[1..].iter().map(|it| it.name_any()).collect(),
            configured,
            labelled: below_the_root.iter().all(|it| shows_a_parent(it)),
        }))
    }

    async fn read_namespace(
        &self,
        name: &str,
        how: Read,
    ) -> Result<Option<Arc<PartialObjectMeta<Namespace>>>> {
        match read(&self.namespaces, &ObjectRef::new(name), how).await {
            // A parent that is being deleted loses its Roles first. It is as good as missing.
            Ok(found) => Ok(found.filter(|it| it.metadata.deletion_timestamp.is_none())),
            // No namespace can have that name, so this parent is missing.
            Err(error) if error.kind() == ErrorKind::Invalid => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn is_external(namespace: &PartialObjectMeta<Namespace>) -> bool {
    namespace
        .annotations()
        .get(MANAGED_BY)
        .is_some_and(|it| !it.is_empty() && it != "hnc.x-k8s.io")
}

fn shows_a_parent(namespace: &PartialObjectMeta<Namespace>) -> bool {
    let own = namespace.name_any();
    let labels = namespace.labels().keys();
    labels
        .filter_map(|label| label.strip_suffix(DEPTH))
        .any(|ancestor| ancestor != own)
}

async fn read<K: Object>(
    cache: &Cache<K>,
    reference: &ObjectRef<K>,
    how: Read,
) -> Result<Option<Arc<K>>> {
    match how {
        Read::Cached => cache.get(reference),
        Read::Live => cache.get_live(reference).await,
    }
}
