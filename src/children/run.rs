//! One pass over the children of one parent: stage by stage, and then the pruning.

mod child;
mod confirm;
mod immutable;
mod prune;
mod replicas;

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use self::confirm::Prerequisite;
use super::{
    ChildSet, Kind, Shared,
    cache::KindCache,
    desired::{self, Desired, Parent},
    existing::Existing,
    set::{Input, Member},
};
use crate::{
    Error, Reason, Report, Result,
    gate::{readiness_of, settle},
    internal::{client::write::uid_and_version, deadline, pass::SYNC_WAIT},
    write::step::Step,
};

/// One pass makes at most this many replicas of a template, and deletes at most this many children.
const MAX_BATCH: usize = 100;

pub(super) struct Run<'a> {
    shared: &'a Shared,
    /// The parent as the caller saw it.
    seen: &'a ObjectMeta,
    parent: Parent<'a>,
    inputs: Vec<Input>,
    report: &'a mut Report,
    /// Whether the parent has been read live since the last child was.
    is_parent_confirmed: bool,
    /// The children of the earlier stages.
    prerequisites: Vec<Prerequisite>,
    /// The UIDs of the objects that some member of the set has accounted for.
    accounted: HashSet<String>,
    /// The replicas that are too many, each with the position of its kind.
    surplus: Vec<(usize, Existing)>,
    /// Whether one of the replicas at hand may be deleted, so that a new one takes its place.
    may_replace_replica: bool,
    has_failed: bool,
}

/// Why the work on one child has ended early.
enum Stop {
    /// It failed. The others go on.
    Failed(Error),
    /// This child of an earlier stage is not ready.
    Waiting(String),
    /// The whole pass ends: the parent has changed, or cannot be read.
    Pass(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// How far a member of the set has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    /// It is missing, or not as desired.
    Unmet,
    InPlace,
    /// It is ready, says a cache.
    SeemsReady,
    /// It is ready, says an answer that this pass has got.
    Ready,
}

impl<'a> Run<'a> {
    pub(super) fn new(shared: &'a Shared, seen: &'a ObjectMeta, report: &'a mut Report) -> Self {
        let endpoint = &shared.parents.endpoint;
        let reference = OwnerReference {
            api_version: endpoint.api_version(),
            kind: endpoint.kind.clone(),
            name: seen.name.clone().unwrap_or_default(),
            uid: seen.uid.clone().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        };
        Self {
            shared,
            seen,
            parent: Parent {
                owner: &shared.owner,
                namespace: seen.namespace.as_deref(),
                reference,
            },
            inputs: Vec::new(),
            report,
            is_parent_confirmed: false,
            prerequisites: Vec::new(),
            accounted: HashSet::new(),
            surplus: Vec::new(),
            may_replace_replica: false,
            has_failed: false,
        }
    }

    pub(super) async fn run(mut self, set: ChildSet) -> Result<()> {
        self.inputs = set.inputs;
        let desired = self.prepare(set.members)?;
        self.wait_for_caches().await?;
        if self.seen.deletion_timestamp.is_some() {
            let why = "it is terminating, and its children are the garbage collector's";
            self.report
                .push(Reason::Waiting, self.parent_subject(), why);
            return Ok(());
        }

        // This is the observation of every child that may be pruned. It comes before any live read
        // of the parent, and each delete is conditional on it.
        let mut related = Vec::new();
        for cache in &self.shared.kinds {
            let found = cache.related_to(self.seen);
            if let Err(error) = &found {
                self.fail(
                    cache.kind.subject(self.parent.namespace, "*"),
                    error.clone(),
                );
            }
            related.push(found.ok());
        }

        let mut unmet = None;
        let mut this_stage = Vec::new();
        for (position, member) in desired.iter().enumerate() {
            if position > 0 && desired[position - 1].stage != member.stage {
                self.prerequisites.append(&mut this_stage);
            }
            let progress = match &related[member.kind] {
                Some(related) => self.reconcile(member, &desired, related).await?,
                None => Progress::Unmet,
            };
            if progress == Progress::Unmet {
                unmet.get_or_insert_with(|| self.subject(member));
            }
            this_stage.push(Prerequisite { position, progress });
        }
        self.prune(&desired, related, unmet).await
    }

    fn prepare(&self, members: Vec<Member>) -> Result<Vec<Desired>> {
        if let Some(error) = &self.shared.invalid {
            return Err(error.clone());
        }
        uid_and_version(self.seen).map_err(|_| {
            Error::invalid("invalid parent: it has no uid and resourceVersion, so it is not stored")
        })?;
        let kinds: Vec<&Kind> = self.shared.kinds.iter().map(|it| &it.kind).collect();
        let desired = desired::prepare(members, &kinds, &self.parent)?;
        for member in &desired {
            self.cache(member.kind).check_scope(member.namespace())?;
        }
        Ok(desired)
    }

    async fn wait_for_caches(&self) -> Result<()> {
        let namespace = self.parent.namespace;
        let end = deadline::after(SYNC_WAIT);
        let gate = &self.shared.controls.gate;
        settle(gate, namespace, SYNC_WAIT).await.check()?;
        // Each is waited for alone, since one that has failed hides that another still syncs.
        for cache in self.shared.caches.members() {
            settle(cache, namespace, deadline::left(end)).await;
        }
        readiness_of(gate, namespace).check()
    }

    async fn reconcile(
        &mut self,
        member: &Desired,
        all: &[Desired],
        related: &[Existing],
    ) -> Result<Progress> {
        let outcome = match member.count {
            Some(count) => self.reconcile_replicas(member, count, all, related).await,
            None => self.reconcile_named(member, all).await,
        };
        match outcome {
            Ok(progress) => return Ok(progress),
            Err(Stop::Pass(error)) => return Err(error),
            Err(Stop::Waiting(other)) => {
                let why = format!("{other} is not ready");
                self.report.push(Reason::Waiting, self.subject(member), why);
            }
            Err(Stop::Failed(error)) => {
                self.fail(self.subject(member), error);
            }
        }
        Ok(Progress::Unmet)
    }

    fn fail(&mut self, subject: String, error: Error) {
        self.has_failed = true;
        self.report.fail(subject, error);
    }

    fn cache(&self, kind: usize) -> &'a KindCache {
        &self.shared.kinds[kind]
    }

    fn step(&self, kind: usize) -> Step<'a> {
        Step {
            field_manager: Some(&self.shared.owner),
            ..Step::new(&self.cache(kind).api, &self.shared.controls)
        }
    }

    fn subject(&self, member: &Desired) -> String {
        let wildcard = if member.count.is_some() { "*" } else { "" };
        let name = format!("{}{wildcard}", member.name);
        self.cache(member.kind)
            .kind
            .subject(member.namespace(), &name)
    }

    fn subject_of(&self, kind: usize, child: &Existing) -> String {
        let namespace = child.meta.namespace.as_deref();
        self.cache(kind).kind.subject(namespace, child.name())
    }

    fn parent_subject(&self) -> String {
        let OwnerReference { kind, name, .. } = &self.parent.reference;
        match self.parent.namespace {
            Some(namespace) => format!("{kind} {namespace}/{name}"),
            None => format!("{kind} {name}"),
        }
    }
}
