//! Finds harm that needs no clean run to be seen: a running pod lost something that it needs, or a
//! claim was lost while its parent lived on.
//!
//! 1. When the operator deletes a ConfigMap, a Secret, a service account or a claim, deletes the owner
//!    of one, or removes a key, the history lists the pods before the operator hears the answer.
//! 2. When the step is done, each pod in such a list that was running, was not being deleted, and
//!    needed what was removed, gives a suspicion.
//! 3. The suspicion is dropped if the object is back, as when an immutable ConfigMap was replaced. It
//!    is also dropped if the pod has gone with no successor, as in a teardown or a scale-down.
//! 4. The claims are listed after each step. A claim that has gone since the last list is lost if a
//!    pod still wants it or a new claim has its name, unless a step deleted the claim or a parent.

use std::collections::BTreeSet;

use kube_client::Client;
use parking_lot::Mutex;
use serde_json::Value;

use super::{
    cluster,
    compare::{Aliases, ListedObject},
};
use crate::{
    Result,
    testing::{
        WriteRecord,
        collection::{Collection, List, if_permitted},
        history::{History, ObservedRemoval, WriteKind},
        needs::{PodNeed, needs},
        object,
        yaml::text,
    },
};

const CLAIMS: &str = "persistentvolumeclaims";

/// The search for harm in one run.
pub(super) struct HarmCheck<'a> {
    history: History,
    aliases: Aliases,
    expendable: &'a [String],
    /// Whether to list the claims. There is no need if the clean runs had none.
    follows_claims: bool,
    claims: Mutex<Claims>,
}

#[derive(Default)]
struct Claims {
    /// Each claim in the last list, and how long the history was when the claim was first listed.
    live: Vec<(ListedObject, usize)>,
    has_had_any: bool,
}

/// Something that was removed, and that may turn out to be harm.
pub(super) enum Suspicion {
    Needed {
        collection: Collection,
        need: PodNeed,
        pod: Value,
    },
    ClaimGone(ListedObject),
}

impl<'a> HarmCheck<'a> {
    pub(super) fn new(
        history: &History,
        aliases: &Aliases,
        expendable: &'a [String],
        follows_claims: bool,
    ) -> Self {
        Self {
            history: history.clone(),
            aliases: aliases.clone(),
            expendable,
            follows_claims,
            claims: Mutex::default(),
        }
    }

    pub(super) fn has_seen_claims(&self) -> bool {
        self.claims.lock().has_had_any
    }

    /// What has been removed since the last call.
    pub(super) async fn suspicions(&self) -> Result<Vec<Suspicion>> {
        let removals = self.history.take_removals();
        let mut suspicions: Vec<_> = removals.iter().flat_map(needed_by_a_pod).collect();
        if let Some(client) = self.history.client().filter(|_| self.follows_claims) {
            let claims = cluster::list(&client, &self.history, "", CLAIMS).await?;
            suspicions.extend(self.claims_gone(claims));
        }
        suspicions.retain(|it| !self.is_expendable(it));
        Ok(suspicions)
    }

    /// Describes the suspicions that the present state of the cluster bears out, if any.
    pub(super) async fn confirm(
        &self,
        suspicions: &[Suspicion],
        step: usize,
    ) -> Result<Option<String>> {
        let Some(client) = self.history.client().filter(|_| !suspicions.is_empty()) else {
            return Ok(None);
        };
        let mut pods = cluster::list(&client, &self.history, "", "pods").await?;
        pods.retain(|pod| {
            !pod.is_being_deleted() && !matches!(phase(&pod.json), "Succeeded" | "Failed")
        });
        let mut removed = BTreeSet::new();
        let mut lost = BTreeSet::new();
        for suspicion in suspicions {
            let (collection, name) = suspicion.object();
            let now = find(&client, collection, name).await?;
            let key = self.aliases.key(collection, name);
            let mut pods = pods
                .iter()
                .filter(|pod| pod.collection.namespace == collection.namespace);
            match suspicion {
                Suspicion::Needed { need, pod, .. } => {
                    // A new claim has none of the old one's data.
                    let is_back = !need.is_claim() && need.unmet_by(now.as_ref()).is_none();
                    if !is_back && pods.any(|it| family(&it.json) == family(pod)) {
                        let part = need.key.as_ref().map(|key| format!("the key {key:?} of "));
                        let pod = self.aliases.name(collection, &family(pod));
                        removed.insert(format!(
                            "\n    {}{key}, which the pod {pod} needed",
                            part.unwrap_or_default()
                        ));
                    }
                }
                Suspicion::ClaimGone(claim) => {
                    if now.is_some_and(|it| object::uid(&it) != claim.uid()) {
                        lost.insert(format!("\n    {key}: a new, empty claim has its name"));
                    } else if pods.any(|pod| wants_claim(pod, name)) {
                        lost.insert(format!("\n    {key}: a pod still wants it"));
                    }
                }
            }
        }
        let headlines = [
            "the operator removed what a running pod needed",
            "a claim was lost while its parent lived on",
        ];
        let found = headlines
            .into_iter()
            .zip([removed, lost])
            .filter(|(_, lines)| !lines.is_empty());
        let found = found.map(|(headline, lines)| {
            format!("{headline}, in step {step}:{}", String::from_iter(lines))
        });
        Ok(found.reduce(|first, second| format!("{first}\n{second}")))
    }

    fn claims_gone(&self, mut now: Vec<ListedObject>) -> Vec<Suspicion> {
        now.retain(|claim| !claim.is_being_deleted());
        let records = self.history.records();
        let mut claims = self.claims.lock();
        claims.has_had_any |= !now.is_empty();
        let mut suspicions = Vec::new();
        for (claim, since) in std::mem::take(&mut claims.live) {
            if let Some(index) = now.iter().position(|it| it.uid() == claim.uid()) {
                claims.live.push((now.swap_remove(index), since));
            } else if !records[since..]
                .iter()
                .any(|it| gives_up(it, &claim, &records))
            {
                suspicions.push(Suspicion::ClaimGone(claim));
            }
        }
        claims
            .live
            .extend(now.into_iter().map(|claim| (claim, records.len())));
        suspicions
    }

    fn is_expendable(&self, suspicion: &Suspicion) -> bool {
        let (collection, name) = suspicion.object();
        let label = self.aliases.label(collection, name);
        self.expendable
            .iter()
            .any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => label.starts_with(prefix),
                None => label == *pattern,
            })
    }
}

impl Suspicion {
    fn object(&self) -> (&Collection, &str) {
        match self {
            Self::Needed {
                collection, need, ..
            } => (collection, &need.name),
            Self::ClaimGone(claim) => (&claim.collection, claim.name()),
        }
    }
}

fn needed_by_a_pod(removal: &ObservedRemoval) -> Vec<Suspicion> {
    let was_removed = |need: &PodNeed| {
        let is_that_object =
            need.resource.plural == removal.collection.resource && need.name == removal.name;
        is_that_object
            && match (&removal.before, &removal.after) {
                // The object's own need stands for those of its keys.
                (_, None) => need.key.is_none(),
                (before, Some(after)) => {
                    let was_met = before
                        .as_ref()
                        .is_none_or(|it| need.unmet_by(Some(it)).is_none());
                    was_met && need.unmet_by(Some(after)).is_some()
                }
            }
    };
    let mut suspicions = Vec::new();
    let running = removal
        .pods
        .iter()
        .filter(|pod| phase(pod) == "Running" && !object::is_being_deleted(pod));
    for pod in running {
        for need in needs(object::name(pod), &pod["spec"])
            .into_iter()
            .filter(was_removed)
        {
            suspicions.push(Suspicion::Needed {
                collection: removal.collection.clone(),
                need,
                pod: pod.clone(),
            });
        }
    }
    suspicions
}

/// Whether a write is a step's delete of `claim`, of its namespace, or of one of its parents. If no step has
/// written any parent of the claim, its real parent is unknown, and may be any custom resource or owner.
fn gives_up(write: &WriteRecord, claim: &ListedObject, all: &[WriteRecord]) -> bool {
    if write.by_operator() || write.change != WriteKind::Delete {
        return false;
    }
    let parents = parents_of(claim, all);
    let is_parent_known = all
        .iter()
        .any(|it| !it.by_operator() && parents.contains(&*it.uid));
    let may_be_a_parent = || {
        write.collection.is_custom()
            || all
                .iter()
                .any(|it| object::is_owned_by(it.object(), &write.uid))
    };
    write.uid == claim.uid()
        || parents.contains(&*write.uid)
        || (write.resource() == "namespaces"
            && claim.collection.namespace.as_ref() == Some(&write.name))
        || (!is_parent_known && may_be_a_parent())
}

/// The UIDs of a claim's owners, of the StatefulSet that its name points to, and of all their owners.
fn parents_of<'a>(claim: &'a ListedObject, all: &'a [WriteRecord]) -> BTreeSet<&'a str> {
    let owners = |json: &'a Value| object::owners(json).iter().map(|it| text(&it["uid"]));
    let without_ordinal = claim.name().rsplit_once('-').unwrap_or_default().0;
    let is_its_set = |it: &&WriteRecord| {
        it.resource() == "statefulsets"
            && it.collection.namespace == claim.collection.namespace
            && without_ordinal.ends_with(&format!("-{}", it.name))
    };
    let mut unvisited: Vec<&str> = all
        .iter()
        .filter(is_its_set)
        .map(|it| &*it.uid)
        .chain(owners(&claim.json))
        .collect();
    let mut parents = BTreeSet::new();
    while let Some(uid) = unvisited.pop() {
        if parents.insert(uid) {
            unvisited.extend(
                all.iter()
                    .filter(|it| it.uid == uid)
                    .flat_map(|it| owners(it.object())),
            );
        }
    }
    parents
}

/// A name that a pod shares with its successors: `web-0` in a StatefulSet, `web-*` in a Deployment.
fn family(pod: &Value) -> String {
    let metadata = &pod["metadata"];
    let is_numbered = object::owners(pod)
        .iter()
        .any(|it| it["kind"] == "StatefulSet");
    let Some(prefix) = metadata["generateName"].as_str().filter(|_| !is_numbered) else {
        return object::name(pod).to_owned();
    };
    let hash = metadata["labels"]["pod-template-hash"].as_str();
    let without_hash = hash.and_then(|hash| prefix.strip_suffix(&format!("{hash}-")));
    format!("{}*", without_hash.unwrap_or(prefix))
}

fn phase(pod: &Value) -> &str {
    text(&pod["status"]["phase"])
}

fn wants_claim(pod: &ListedObject, claim: &str) -> bool {
    let needs = needs(pod.name(), &pod.json["spec"]);
    needs
        .iter()
        .any(|need| need.is_claim() && need.name == claim)
}

async fn find(client: &Client, collection: &Collection, name: &str) -> Result<Option<Value>> {
    let mut objects = if_permitted(collection.list(client).await)?
        .into_iter()
        .flat_map(List::into_items);
    Ok(objects.find(|it| object::name(it) == name))
}
