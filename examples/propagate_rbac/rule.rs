//! The rule: an object belongs in the descendants of its namespace.

use std::collections::BTreeMap;

use kube::{Resource, ResourceExt};
use kube_steady::{
    Access, Result, async_trait,
    propagation::{Rule, Verdict},
};

use crate::{
    annotations::selects,
    tree::{Lineage, Tree},
};

pub const INHERITED_FROM: &str = "hnc.x-k8s.io/inherited-from";

pub struct Inherit {
    pub tree: Tree,
    /// A dry run sets no labels, and plans as if it had.
    pub dry_run: bool,
}

#[async_trait]
impl<K: Resource + Sync> Rule<K> for Inherit {
    fn targets(&self, source: &K) -> Result<Vec<String>> {
        if let Err(why) = selects(source, &BTreeMap::new()) {
            tracing::warn!(
                source = source.name_any(),
                namespace = source.namespace(),
                "its copies are frozen: {why}"
            );
        }
        let mut targets = Vec::new();
        for namespace in self.tree.subtree(&source.namespace().unwrap_or_default()) {
            if self.expects(source, &namespace)? {
                targets.push(namespace);
            }
        }
        Ok(targets)
    }

    async fn belongs(&self, source: &K, namespace: &str) -> Result<Verdict> {
        let lineage = self.tree.live_lineage(namespace).await?;
        let is_labelled = self.dry_run || lineage.as_ref().is_some_and(|it| it.labelled);
        let verdict = verdict(source, lineage);
        if verdict != Verdict::Belongs {
            return Ok(verdict);
        }
        // `expects` never asks for a new copy of a platform's own object, so this call is about an
        // existing copy. Someone may depend on that copy, so a person decides whether to delete it.
        if let Some(platform) = platform_of(source) {
            tracing::warn!(
                copy = source.name_any(),
                namespace,
                "kept, but no longer updated, since its source is {platform}'s own; delete it \
                 unless it is needed"
            );
            return Ok(Verdict::CannotTell);
        }
        // Copy nothing until the namespace has its tree labels. Without them, the namespace would
        // look like a root if its configuration vanished later.
        if !is_labelled {
            return Ok(Verdict::CannotTell);
        }
        Ok(Verdict::Belongs)
    }

    async fn is_frozen(&self, _origin: &str, namespace: &str) -> Result<bool> {
        let lineage = self.tree.live_lineage(namespace).await?;
        Ok(lineage.is_none_or(|lineage| !lineage.configured))
    }

    /// The highest ancestor wins.
    fn rank(&self, source: &K, namespace: &str) -> i64 {
        let Ok(Some(lineage)) = self.tree.cached_lineage(namespace) else {
            return i64::MAX;
        };
        let origin = source.meta().namespace.as_ref();
        let mut from_the_root = lineage.ancestors.iter().rev();
        let depth = from_the_root.position(|ancestor| Some(ancestor) == origin);
        depth.map_or(i64::MAX, |depth| depth as i64)
    }

    fn expects(&self, source: &K, namespace: &str) -> Result<bool> {
        if platform_of(source).is_some() {
            return Ok(false);
        }
        let lineage = self.tree.cached_lineage(namespace)?;
        Ok(verdict(source, lineage) == Verdict::Belongs)
    }

    fn origins(&self, namespace: &str) -> Result<Option<Vec<String>>> {
        let lineage = self.tree.cached_lineage(namespace)?;
        Ok(Some(lineage.map(|it| it.ancestors).unwrap_or_default()))
    }

    fn required_access(&self) -> Vec<Access> {
        self.tree.required_access()
    }
}

/// What the tree and the source's annotations say about the namespace that has `lineage`.
fn verdict(source: &impl Resource, lineage: Option<Lineage>) -> Verdict {
    // Deleting the CRD makes every configuration vanish, so that cannot mean "detached".
    let Some(lineage) = lineage.filter(|it| it.configured) else {
        return Verdict::CannotTell;
    };
    // As in HNC, neither an object with a finalizer nor one of HNC's copies is a source.
    let is_source = source.finalizers().is_empty() && !source.labels().contains_key(INHERITED_FROM);
    let origin = source.meta().namespace.as_ref();
    let is_inherited = origin.is_some_and(|origin| lineage.ancestors.contains(origin));
    if !is_source || !is_inherited {
        return Verdict::DoesNotBelong;
    }
    match selects(source, &lineage.labels()) {
        Ok(selected) => selected.into(),
        Err(_) => Verdict::CannotTell,
    }
}

/// The platform that made `object`, if it is one that makes its own in each namespace.
fn platform_of(object: &impl Resource) -> Option<&'static str> {
    let creator = object.labels().get("cattle.io/creator");
    if object
        .annotations()
        .contains_key("openshift.io/description")
    {
        Some("OpenShift")
    } else if creator.is_some_and(|creator| creator == "norman") {
        Some("Rancher")
    } else {
        None
    }
}
