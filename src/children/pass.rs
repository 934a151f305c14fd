//! What one pass knows about its parent and the children, and the live reads that come before its writes.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube_client::core::DynamicObject;
use parking_lot::Mutex;

use super::{
    annotation::{RUNS_ANNOTATION, Runs},
    cache::KindCache,
    desired::{self, DesiredChild, Parent},
    existing::Existing,
    former,
    kind::Kind,
    plan,
    ready::ChildReadiness,
    set::ChildSet,
    shared::Shared,
    users::PodTemplate,
};
use crate::{
    Error, ErrorKind, Result,
    gate::{readiness_of, settle},
    internal::{
        barrier::Stamp,
        client::{ResourceClient, Shape, write::uid_and_version},
        deadline,
        inputs::{Inputs, Live, Named},
        key::Key,
        pass::SYNC_WAIT,
    },
    scope::{Answer, Scope},
    write::step::WriteStep,
};

pub(super) const NO_SCOPE: &str = "nothing is removed, because this program reads a Cache outside \
                                   any reconcile's scope, and those reads cannot be confirmed; \
                                   wrap the body of reconcile in Barrier::scope, or run it from a \
                                   Driver";

/// A reading of the pass's logical clock, which orders its reads. The caches are read at moment 0.
pub(super) type Moment = u64;

pub(super) struct ChildrenPass<'a> {
    pub shared: &'a Shared,
    /// The parent as the caller saw it.
    pub seen: &'a ObjectMeta,
    pub parent: Parent<'a>,
    pub desired: Vec<DesiredChild<'a>>,
    /// The number of the last stage, which has no members if the set ends with `then()`.
    pub last_stage: usize,
    /// The cached children of each kind.
    pub related: Vec<Result<Vec<Arc<Existing>>>>,
    /// What the cache has under the name of each member.
    pub named: Vec<Result<Option<Arc<Existing>>>>,
    /// The kinds that are no longer declared, with the children that the parent may still have of each.
    pub former: Vec<(Kind, Result<Vec<Arc<Existing>>>)>,
    /// The newest version that this pass has seen of each child that it has read or written live.
    pub refreshed: Mutex<Vec<(usize, Arc<Existing>)>>,
    /// This lock is held while the outcome of a Job is being recorded on the parent.
    pub recording: tokio::sync::Mutex<()>,
    inputs: Vec<Named>,
    clock: AtomicU64,
    /// The last live read of the parent, and when it began.
    parent_read: tokio::sync::Mutex<Option<(Moment, Result<Arc<ObjectMeta>>)>>,
}

impl<'a> ChildrenPass<'a> {
    /// Checks the set, and observes the children.
    pub(super) async fn begin(
        shared: &'a Shared,
        seen: &'a ObjectMeta,
        set: ChildSet,
    ) -> Result<Self> {
        if let Some(error) = &shared.invalid {
            return Err(error.clone());
        }
        let (uid, _) = uid_and_version(seen).map_err(|_| {
            Error::invalid("invalid parent: it has no uid and resourceVersion, so it is not stored")
        })?;
        let reference = OwnerReference {
            api_version: shared.parents.endpoint.api_version(),
            kind: shared.parents.endpoint.kind.clone(),
            name: seen.name.clone().unwrap_or_default(),
            uid: uid.into(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        };
        let parent = Parent {
            owner: &shared.owner,
            namespace: seen.namespace.as_deref(),
            reference,
        };
        let kinds: Vec<&Kind> = shared.kinds.iter().map(|it| &it.kind).collect();
        let desired = desired::prepare(set.members, &kinds, &parent, &shared.hasher)?;
        for member in &desired {
            shared.kinds[member.kind_at].check_scope(member.namespace())?;
        }
        wait_for_caches(shared, parent.namespace).await?;

        // Every child that may be pruned is read here, before any live read of the parent. Each delete is conditional
        // on the version that is read here.
        let answer = (!shared.is_followed.load(Relaxed)).then_some(Answer::OnlyTrigger);
        let related = shared
            .kinds
            .iter()
            .map(|it| it.related_to(uid, parent.namespace, answer.clone()))
            .collect();
        let named = desired
            .iter()
            .map(|it| shared.kinds[it.kind_at].find(&it.key()))
            .collect();
        let inputs = set.inputs.into_iter().map(|it| Named {
            api: shared.parents.sibling(it.endpoint),
            key: it.key,
            seen: it.version,
            live: Live::Get,
        });
        let run = Self {
            shared,
            seen,
            parent,
            desired,
            last_stage: set.stage,
            related,
            named,
            former: Vec::new(),
            refreshed: Mutex::default(),
            recording: tokio::sync::Mutex::default(),
            inputs: inputs.collect(),
            clock: AtomicU64::new(0),
            parent_read: tokio::sync::Mutex::default(),
        };
        run.recall_written();
        run.check_members()?;
        Ok(run)
    }

    fn recall_written(&self) {
        for (cache, children) in self.shared.kinds.iter().zip(&self.related) {
            for child in children
                .iter()
                .flatten()
                .filter(|it| it.need.lock().is_none())
            {
                cache
                    .memory
                    .written
                    .remove(&child.uid)
                    .into_iter()
                    .for_each(|it| child.learn(it));
            }
        }
    }

    /// A mistake in the set stops the pass before its first write.
    fn check_members(&self) -> Result<()> {
        for (member, named) in self.desired.iter().zip(&self.named) {
            let is_checked = |child: &Arc<Existing>| child.was_compared_with(member.fingerprint);
            let was_checked = match member.count {
                Some(_) => self.related[member.kind_at]
                    .iter()
                    .flatten()
                    .any(is_checked),
                None => named.iter().flatten().any(is_checked),
            };
            if !was_checked {
                member.body(&self.parent)?;
            }
        }
        Ok(())
    }

    pub(super) async fn find_former_children(&mut self) {
        let former = &self.shared.former;
        let mut records = Vec::new();
        for cache in &self.shared.kinds {
            records.extend(
                cache
                    .memory
                    .recorded_kinds
                    .lock()
                    .iter()
                    .filter(|it| **it != former.record)
                    .cloned(),
            );
        }
        for kind in former.among(&records) {
            let api = self.shared.parents.sibling(kind.endpoint.clone());
            let children = former
                .children(&api, &kind, self.parent.uid(), self.parent.namespace)
                .await;
            self.former.push((kind, children));
        }
    }

    /// The record of kinds for a write. A former kind stays in it while the parent may have children of that kind.
    pub(super) fn record_of_kinds(&self) -> String {
        let unfinished = self
            .former
            .iter()
            .filter(|(_, children)| !children.as_ref().is_ok_and(Vec::is_empty));
        let entries = unfinished.map(|(kind, _)| former::entry_of(kind));
        Vec::from_iter(
            [self.shared.former.record.clone()]
                .into_iter()
                .chain(entries),
        )
        .join(",")
    }

    /// Advances the clock, and returns the moment for a read that has just been made.
    pub(super) fn now(&self) -> Moment {
        self.clock.fetch_add(1, Relaxed) + 1
    }

    /// Reads the parent live before a write. An earlier read is reused if it began after the child was `observed`. The
    /// order matters, because whoever last changed the child may have seen a newer parent than we have.
    pub(super) async fn confirm_parent(&self, observed: Moment) -> Result<Arc<ObjectMeta>> {
        let mut last = self.parent_read.lock().await;
        if let Some((_, live)) = last
            .as_ref()
            .filter(|(began, live)| *began > observed || live.is_err())
        {
            return live.clone();
        }
        let began = self.now();
        let live = async {
            let live = self.read_parent().await?;
            if live.generation.is_none() {
                // A parent with no generation can be compared only by its resource version, which a write of its status
                // changes too.
                let writes = ObjectMeta {
                    uid: Some(format!("{}/writes", self.parent.uid())),
                    resource_version: Some(String::new()),
                    ..ObjectMeta::default()
                };
                Inputs::read_only(self.as_input(live.clone()))
                    .await?
                    .allow(&writes)
                    .map_err(|_| self.out_of_date("has changed"))?;
            }
            Ok(live)
        };
        last.insert((began, live.await)).1.clone()
    }

    /// Whether the caller's parent is the answer to a write of this very reconcile, and so was live a moment ago.
    /// That is enough for a create, which removes nothing.
    pub(super) fn has_just_stored_parent(&self) -> bool {
        let version = Stamp::of(self.seen.resource_version.as_deref().unwrap_or_default());
        Scope::has_stored(
            &self.shared.parents.endpoint.to_string(),
            &Key::of(self.seen),
            version,
        )
    }

    /// Reads live every object that the desired set was computed from. Call this after reading the objects that are to
    /// be deleted.
    pub(super) async fn confirm_inputs(&self) -> Result<Inputs> {
        if Scope::may_miss_reads() {
            return Err(Error::invalid(NO_SCOPE));
        }
        let parent = self.as_input(self.read_parent().await?);
        Inputs::read(self.inputs.iter().cloned().chain([parent]).collect()).await
    }

    /// The live parent, if it is still the same object and has the same spec.
    pub(super) async fn read_parent(&self) -> Result<Arc<ObjectMeta>> {
        let live = self
            .shared
            .parents
            .get::<DynamicObject>(
                self.parent.namespace,
                &self.parent.reference.name,
                Shape::Metadata,
            )
            .await;
        let live = live.map_err(|error| error.also_missing(self.shared.parent_access.clone()))?;
        Err(self.out_of_date(match live.map(|it| it.metadata) {
            None => "is gone",
            Some(live) if live.uid != self.seen.uid => "has been replaced",
            Some(live) if live.deletion_timestamp.is_some() => "is terminating",
            Some(live) if live.generation != self.seen.generation => "has changed",
            Some(live) => return Ok(Arc::new(live)),
        }))
    }

    /// The pod specs that the children in `namespace` have or are to have, without those of the `deleted` UIDs.
    pub(super) fn templates(
        &self,
        namespace: Option<&str>,
        deleted: &HashSet<String>,
    ) -> Result<Vec<PodTemplate>> {
        let mut templates = Vec::new();
        for member in self.desired.iter().filter(|it| {
            it.kind.may_have_pod_spec() && it.namespace() == namespace && it.count != Some(0)
        }) {
            if member.run.is_none() || self.run_outcome(member, self.seen)?.is_none() {
                templates.extend(PodTemplate::of(
                    member.subject(),
                    member.body(&self.parent)?.initial(),
                ));
            }
        }
        // Pods are left out here, because a live list finds them.
        let is_workload = |at: &usize| {
            self.shared.kinds[*at].kind.may_have_pod_spec()
                && !self.shared.kinds[*at].kind.endpoint.is("", "Pod")
        };
        let mut children: Vec<_> = self
            .refreshed
            .lock()
            .iter()
            .rev()
            .filter(|(at, _)| is_workload(at))
            .cloned()
            .collect();
        for at in (0..self.shared.kinds.len()).filter(is_workload) {
            children.extend(
                self.related[at]
                    .clone()?
                    .into_iter()
                    .map(|child| (at, child)),
            );
        }
        let mut seen = HashSet::new();
        for (at, child) in children {
            let kind = &self.shared.kinds[at].kind;
            if !seen.insert(child.key().to_string() + &kind.endpoint.resource)
                || child.is_terminating
                || deleted.contains(&child.uid)
                || child.namespace.as_deref() != namespace
            {
                continue;
            }
            let has_finished = kind.endpoint.is("batch", "Job")
                && !matches!(
                    plan::health(kind, &child)?.verdict,
                    ChildReadiness::Waiting(_)
                );
            if !has_finished {
                templates.extend(PodTemplate::of(
                    kind.subject(namespace, &child.name),
                    &child.content()?.json,
                ));
            }
        }
        Ok(templates)
    }

    /// Whether the Job `member` has succeeded, or `None` if `parent` has no record of its run.
    pub(super) fn run_outcome(
        &self,
        member: &DesiredChild<'_>,
        parent: &ObjectMeta,
    ) -> Result<Option<bool>> {
        Ok(self
            .runs_of(parent)?
            .outcome(member.run.as_deref().unwrap_or_default()))
    }

    pub(super) fn runs_of(&self, parent: &ObjectMeta) -> Result<Runs> {
        let annotation = parent
            .annotations
            .as_ref()
            .and_then(|it| it.get(RUNS_ANNOTATION));
        Runs::parse(annotation.map(String::as_str)).map_err(|why| {
            Error::invalid(format!(
                "invalid annotation {RUNS_ANNOTATION} on {}: {why}",
                self.parent_subject()
            ))
        })
    }

    pub(super) fn cache(&self, member: &DesiredChild<'_>) -> &'a KindCache {
        &self.shared.kinds[member.kind_at]
    }

    pub(super) fn step<'s>(&'s self, api: &'s ResourceClient) -> WriteStep<'s> {
        WriteStep {
            field_manager: Some(&self.shared.owner),
            ..WriteStep::new(api, &self.shared.controls)
        }
    }

    pub(super) fn is_dry_run(&self) -> bool {
        self.shared.controls.is_dry_run()
    }

    pub(super) fn parent_subject(&self) -> String {
        format!("{} {}", self.parent.reference.kind, Key::of(self.seen))
    }

    fn as_input(&self, live: Arc<ObjectMeta>) -> Named {
        Named::object(self.shared.parents.clone(), self.seen, Live::Known(live))
    }

    fn out_of_date(&self, why: &str) -> Error {
        Error::new(
            ErrorKind::Conflict,
            format!(
                "the desired children are out of date: {} {why}",
                self.parent_subject()
            ),
        )
    }
}

async fn wait_for_caches(shared: &Shared, namespace: Option<&str>) -> Result<()> {
    let end = deadline::after(SYNC_WAIT);
    let gate = &shared.controls.gate;
    settle(gate, namespace, SYNC_WAIT).await.check()?;
    // Wait for each cache separately. The combined state shows only the worst cache, so a cache that has failed would
    // hide that another is still syncing.
    for cache in shared.caches.members() {
        settle(cache, namespace, deadline::left(end)).await;
    }
    readiness_of(gate, namespace).check()
}
