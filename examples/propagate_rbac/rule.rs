//! The rule: an object belongs in the descendants of its namespace.

use kube::{Resource, ResourceExt};
use kube_steady::{
    Access, Result, async_trait,
    propagation::{Rule, Verdict},
};

use crate::{
    reach::reaches,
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
        if let Err(why) = reaches(source, &Default::default()) {
            tracing::warn!(
                source = source.name_any(),
                namespace = source.namespace(),
                "its copies are frozen: {why}"
            );
        }
        let mut targets = Vec::new();
        for namespace in self.tree.subtree(&source.namespace().unwrap_or_default()) {
            targets.extend(self.expects(source, &namespace)?.then_some(namespace));
        }
        Ok(targets)
    }

    async fn belongs(&self, source: &K, namespace: &str) -> Result<Verdict> {
        let lineage = self.tree.live_lineage(namespace).await?;
        let labelled = self.dry_run || lineage.as_ref().is_some_and(|it| it.labelled);
        Ok(match verdict(source, lineage) {
            // Without the labels, a configuration that vanished later would look like a root's.
            Verdict::Belongs if !labelled => Verdict::CannotTell,
            verdict => verdict,
        })
    }

    async fn is_frozen(&self, _origin: &str, namespace: &str) -> Result<bool> {
        Ok(self
            .tree
            .live_lineage(namespace)
            .await?
            .is_none_or(|lineage| !lineage.configured))
    }

    /// The highest ancestor wins.
    fn rank(&self, source: &K, namespace: &str) -> i64 {
        let ancestors = self
            .tree
            .cached_lineage(namespace)
            .ok()
            .flatten()
            .map(|it| it.ancestors)
            .unwrap_or_default();
        (0..)
            .zip(ancestors.iter().rev())
            .find(|(_, it)| Some(*it) == source.meta().namespace.as_ref())
            .map_or(i64::MAX, |(rank, _)| rank)
    }

    fn expects(&self, source: &K, namespace: &str) -> Result<bool> {
        Ok(verdict(source, self.tree.cached_lineage(namespace)?) == Verdict::Belongs)
    }

    fn origins(&self, namespace: &str) -> Result<Option<Vec<String>>> {
        Ok(Some(
            self.tree
                .cached_lineage(namespace)?
                .map(|it| it.ancestors)
                .unwrap_or_default(),
        ))
    }

    fn required_access(&self) -> Vec<Access> {
        self.tree.required_access()
    }
}

fn verdict(source: &impl Resource, lineage: Option<Lineage>) -> Verdict {
    // Deleting the CRD makes every configuration vanish, so that cannot mean "detached".
    let Some(lineage) = lineage.filter(|it| it.configured) else {
        return Verdict::CannotTell;
    };
    let is_source = source.finalizers().is_empty() && !source.labels().contains_key(INHERITED_FROM);
    if !is_source
        || !lineage
            .ancestors
            .iter()
            .any(|it| Some(it) == source.meta().namespace.as_ref())
    {
        return Verdict::DoesNotBelong;
    }
    reaches(source, &lineage.labels()).map_or(Verdict::CannotTell, Verdict::from)
}
