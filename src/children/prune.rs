//! Deletes the children that are no longer desired.
//!
//! 1. Collect the candidates: our children that are not in the desired set, and the surplus replicas.
//! 2. Keep a candidate that is protected, that waits for a stage, or that a missing desired child may be meant to
//!    replace. The last kind is deleted anyway if it holds the port or the quota that the missing child needs.
//! 3. Read the parent and every other input from the API server, and stop if any has changed (`pass.rs`).
//! 4. Delete the workloads and the other kinds first. Then delete each ConfigMap, Secret and ServiceAccount that no pod
//!    or pod template needs (`users.rs`).

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, stream};

use super::{
    existing::Existing,
    kind::Kind,
    pass::ChildrenPass,
    plan::{self, Ownership},
    ready::ChildReadiness,
    users::{Hold, Removable, recheck},
    work::{CONCURRENCY, EarlierStages, MemberResult},
};
use crate::{
    ErrorKind, Reason, Report, Result,
    internal::inputs::Inputs,
    write::{Outcome, room::lacks_address},
};

/// A pass may delete this many children, or half of the candidates if that is more.
const MIN_BATCH: usize = 100;

/// A child that the pass intends to delete.
struct Candidate<'r> {
    kind: &'r Kind,
    /// The position of the child's kind among the declared kinds, or `None` if the kind is no longer declared.
    kind_at: Option<usize>,
    child: Arc<Existing>,
    why: &'static str,
}

struct Prune<'r> {
    pass: &'r ChildrenPass<'r>,
    report: &'r mut Report,
    /// The UIDs that this pass has deleted.
    deleted: HashSet<String>,
}

/// `earlier` has the members that must be ready before anything is pruned.
pub(super) async fn prune<'r>(
    pass: &'r ChildrenPass<'r>,
    mut all: Vec<MemberResult>,
    earlier: &EarlierStages,
    report: &'r mut Report,
) -> Result<()> {
    let mut prune = Prune {
        pass,
        report,
        deleted: HashSet::new(),
    };
    let mut unwanted = prune.unwanted(&all);
    prune.keep_protected(&mut unwanted).await;
    let in_the_way = Box::pin(prune.take_one_in_the_way(&mut unwanted, &all)).await;
    if !unwanted.is_empty()
        && let Some(awaited) = earlier.awaited_live(pass).await?
    {
        for candidate in unwanted.drain(..) {
            prune.note(
                Reason::Waiting,
                &candidate,
                format!("it is not pruned while {awaited}"),
            );
        }
    }
    let mut candidates = prune.without_predecessors(unwanted, &all);

    candidates.splice(0..0, in_the_way);
    let mut surplus = Vec::new();
    for done in &mut all {
        let member = &pass.desired[done.member];
        surplus.extend(done.surplus.drain(..).map(|(child, why)| Candidate {
            kind: member.kind,
            kind_at: Some(member.kind_at),
            child,
            why,
        }));
    }
    prune.keep_protected(&mut surplus).await;
    candidates.append(&mut surplus);

    let (used_by_pods, others): (Vec<_>, Vec<_>) = candidates
        .into_iter()
        .partition(|it| it.kind.is_used_by_pods());
    prune.delete_some(others).await?;
    let unused = prune.without_used(used_by_pods).await;
    prune.delete_some(unused).await
}

impl Candidate<'_> {
    fn as_removable(&self) -> Removable {
        Removable {
            kind: self.kind.endpoint.kind.clone(),
            name: self.child.name.clone(),
            key: None,
        }
    }

    fn subject(&self) -> String {
        self.kind
            .subject(self.child.namespace.as_deref(), &self.child.name)
    }
}

impl<'r> Prune<'r> {
    /// Our own children that are not in the desired set.
    fn unwanted(&mut self, all: &[MemberResult]) -> Vec<Candidate<'r>> {
        let pass = self.pass;
        let named: HashSet<_> = pass
            .desired
            .iter()
            .filter(|it| it.count.is_none())
            .map(|it| (Some(it.kind_at), it.namespace(), &*it.name))
            .collect();
        let replicas: HashSet<&str> = all
            .iter()
            .flat_map(|it| it.replicas.iter().map(String::as_str))
            .collect();
        let declared = pass
            .shared
            .kinds
            .iter()
            .zip(&pass.related)
            .enumerate()
            .map(|(at, (cache, children))| (&cache.kind, Some(at), children));
        let former = pass
            .former
            .iter()
            .map(|(kind, children)| (kind, None, children));

        let mut unwanted = Vec::new();
        for (kind, kind_at, children) in declared.chain(former) {
            if let (None, Err(error)) = (kind_at, children) {
                let why = format!(
                    "the kind is no longer declared, and may have children left: {}",
                    error.message()
                );
                self.report.push(
                    Reason::CannotTell,
                    kind.subject(pass.parent.namespace, "*"),
                    why,
                );
                self.report.resync();
            }
            let is_wanted = |it: &Existing| {
                replicas.contains(&*it.uid)
                    || named.contains(&(kind_at, it.namespace.as_deref(), &*it.name))
            };
            for child in children
                .iter()
                .flatten()
                .filter(|it| !it.is_terminating && !is_wanted(it))
            {
                let why = if kind_at.is_some() {
                    "it is no longer desired"
                } else {
                    "its kind is no longer declared"
                };
                let candidate = Candidate {
                    kind,
                    kind_at,
                    child: child.clone(),
                    why,
                };
                match plan::ownership(child, &pass.parent) {
                    Ownership::Ours => unwanted.push(candidate),
                    Ownership::Foreign(why) => self.note(Reason::CannotTell, &candidate, why),
                    _ => self.note(
                        Reason::CannotTell,
                        &candidate,
                        "it has our labels, but no controller",
                    ),
                }
            }
        }
        unwanted
    }

    /// Takes the protected children out of `candidates`. Their owner references are still updated to the parent's API
    /// version.
    async fn keep_protected(&mut self, candidates: &mut Vec<Candidate<'r>>) {
        let mut remaining = Vec::with_capacity(candidates.len());
        for candidate in candidates.drain(..) {
            let Some(protection) = plan::protection(candidate.kind, &candidate.child) else {
                remaining.push(candidate);
                continue;
            };
            self.note(Reason::Protected, &candidate, protection);
            if candidate.kind_at.is_some()
                && let Err(error) = Box::pin(self.follow_versions(&candidate)).await
            {
                self.report.fail(candidate.subject(), error);
            }
        }
        *candidates = remaining;
    }

    async fn follow_versions(&self, Candidate { kind, child, .. }: &Candidate<'_>) -> Result<()> {
        let Some(patch) = plan::version_patch(kind, child, &*child.content()?, &self.pass.parent)
        else {
            return Ok(());
        };
        let api = self.pass.shared.parents.sibling(kind.endpoint.clone());
        let step = self.pass.step(&api);
        step.merge_patch(step.target(&child.meta())?, patch)
            .await?
            .into_result()
            .map(drop)
    }

    /// Removes from `unwanted` each child that a missing desired child may be meant to replace.
    fn without_predecessors(
        &mut self,
        unwanted: Vec<Candidate<'r>>,
        all: &[MemberResult],
    ) -> Vec<Candidate<'r>> {
        let pass = self.pass;
        let missing: Vec<&MemberResult> = all.iter().filter(|it| it.is_missing).collect();
        let mut free = Vec::new();
        for candidate in unwanted {
            let mut successors = missing.iter().map(|it| &pass.desired[it.member]);
            match successors
                .find(|it| it.namespace.is_none() || it.namespace == candidate.child.namespace)
            {
                Some(successor) => self.note(
                    Reason::Waiting,
                    &candidate,
                    format!(
                        "it is not pruned until {} has been created",
                        successor.subject()
                    ),
                ),
                None => free.push(candidate),
            }
        }
        free
    }

    /// Takes out of `unwanted` one child whose deletion would let a missing member be created.
    async fn take_one_in_the_way(
        &mut self,
        unwanted: &mut Vec<Candidate<'r>>,
        all: &[MemberResult],
    ) -> Option<Candidate<'r>> {
        for missing in all.iter().filter(|it| it.is_missing) {
            if let Some(at) = self.in_the_way_of(missing, unwanted).await {
                let why = "it is no longer desired, and holds the port, the address or the quota \
                           that its successor needs";
                return Some(Candidate {
                    why,
                    ..unwanted.remove(at)
                });
            }
        }
        None
    }

    /// The position in `unwanted` of a child that holds the port, address or quota that `missing` needs. Any error here
    /// gives `None`, so that nothing is deleted. The report already has the error of the failed create.
    async fn in_the_way_of(
        &mut self,
        missing: &MemberResult,
        unwanted: &[Candidate<'_>],
    ) -> Option<usize> {
        let (pass, rejection) = (self.pass, missing.shortage.clone()?);
        let member = &pass.desired[missing.member];
        // A quota belongs to one namespace, and ports and addresses to the whole cluster.
        let is_sibling = |it: &Candidate<'_>| {
            it.kind_at == Some(member.kind_at)
                && (it.child.namespace == member.namespace || lacks_address(&rejection))
        };
        let mut siblings: Vec<usize> = (0..unwanted.len())
            .filter(|at| is_sibling(&unwanted[*at]))
            .collect();
        if member.kind.is_used_by_pods() {
            let things: Vec<Removable> = siblings
                .iter()
                .map(|at| unwanted[*at].as_removable())
                .collect();
            let mut holds = self
                .holds(member.namespace(), &things)
                .await
                .ok()?
                .into_iter();
            siblings.retain(|_| holds.next().flatten().is_none());
        }
        siblings.sort_by_cached_key(|at| {
            plan::health(member.kind, &unwanted[*at].child)
                .is_ok_and(|it| it.verdict == ChildReadiness::Ready)
        });
        let objects: Vec<_> = siblings
            .iter()
            .map(|at| unwanted[*at].child.content().map(|it| it.json.clone()))
            .collect::<Result<_>>()
            .ok()?;
        let (cache, new) = (
            pass.cache(member),
            member.body(&pass.parent).ok()?.initial().clone(),
        );
        let holder = siblings[pass
            .step(&cache.api)
            .find_holder(rejection, new, &objects)
            .await
            .ok()?];

        // The child that was deleted last may not have released its port or quota yet.
        self.report.due_soon();
        let (made_room, uid) = (&cache.memory.made_room, &pass.parent.reference.uid);
        let is_one_going = pass.related[member.kind_at]
            .iter()
            .flatten()
            .any(|it| it.is_terminating);
        if is_one_going || made_room.get(uid).is_some() {
            return None;
        }
        made_room.set(uid.clone(), ());
        Some(holder)
    }

    async fn holds(
        &self,
        namespace: Option<&str>,
        things: &[Removable],
    ) -> Result<Vec<Option<Hold>>> {
        let templates = self.pass.templates(namespace, &self.deleted)?;
        self.pass
            .shared
            .users
            .holds(namespace.unwrap_or_default(), things, &templates)
            .await
    }

    /// `candidates` without those that a pod or a template still needs.
    async fn without_used(&mut self, candidates: Vec<Candidate<'r>>) -> Vec<Candidate<'r>> {
        let mut by_namespace: BTreeMap<Option<String>, Vec<Candidate<'_>>> = BTreeMap::new();
        for candidate in candidates {
            by_namespace
                .entry(candidate.child.namespace.clone())
                .or_default()
                .push(candidate);
        }
        let mut unused = Vec::new();
        for (namespace, candidates) in by_namespace {
            let things: Vec<Removable> = candidates.iter().map(Candidate::as_removable).collect();
            let holds = self.holds(namespace.as_deref(), &things).await;
            for (at, candidate) in candidates.into_iter().enumerate() {
                match holds.as_ref().map(|it| &it[at]) {
                    Ok(None) => unused.push(candidate),
                    Ok(Some(hold)) => {
                        self.note(
                            Reason::InUse,
                            &candidate,
                            format!("it stays while {} needs it", hold.holder),
                        );
                        recheck(self.report, hold.recheck_in);
                    }
                    Err(error) => self.report.fail(
                        candidate.subject(),
                        error.prefixed("cannot tell whether a pod needs it"),
                    ),
                }
            }
        }
        unused
    }

    /// Deletes as many candidates as one pass may. The inputs are confirmed again for each hundred children, so that no
    /// delete comes long after its check.
    async fn delete_some(&mut self, mut candidates: Vec<Candidate<'_>>) -> Result<()> {
        for candidate in
            candidates.split_off(candidates.len().min(MIN_BATCH.max(candidates.len() / 2)))
        {
            self.report
                .defer(candidate.subject(), "it is left for the next pass");
        }
        for batch in candidates.chunks(MIN_BATCH) {
            let inputs = Box::pin(self.pass.confirm_inputs()).await?;
            let deletes: Vec<_> = batch
                .iter()
                .map(|it| delete(self.pass, it, &inputs))
                .collect();
            let mut outcomes = stream::iter(deletes)
                .buffered(CONCURRENCY)
                .zip(stream::iter(batch));
            while let Some((outcome, candidate)) = outcomes.next().await {
                if candidate.kind_at.is_none() && !self.pass.is_dry_run() {
                    self.pass.shared.former.note_delete(
                        candidate.kind,
                        &candidate.child,
                        &outcome.clone().map(drop),
                    );
                }
                match outcome {
                    Ok(was_there) => {
                        self.deleted.insert(candidate.child.uid.clone());
                        if was_there {
                            self.note(Reason::Removed, candidate, candidate.why);
                        }
                    }
                    Err(error)
                        if candidate.kind_at.is_none() && error.kind() == ErrorKind::Forbidden =>
                    {
                        self.note(
                            Reason::CannotTell,
                            candidate,
                            format!("{}: {}", candidate.why, error.message()),
                        );
                    }
                    Err(error) => self.report.fail(candidate.subject(), error),
                }
            }
        }
        Ok(())
    }

    fn note(&mut self, reason: Reason, candidate: &Candidate<'_>, detail: impl Into<String>) {
        self.report.push(reason, candidate.subject(), detail);
    }
}

/// Deletes one child. Returns false if the child was already gone.
async fn delete(
    pass: &ChildrenPass<'_>,
    candidate: &Candidate<'_>,
    inputs: &Inputs,
) -> Result<bool> {
    let Candidate {
        kind,
        kind_at,
        child,
        ..
    } = candidate;
    let meta = child.meta();
    inputs.allow(&meta)?;
    let cache = kind_at.map(|at| &pass.shared.kinds[at]);
    let api = cache.map_or_else(
        || pass.shared.parents.sibling(kind.endpoint.clone()),
        |it| it.api.clone(),
    );
    let step = pass.step(&api);
    let target = step.target(&meta)?;
    cache.inspect(|it| it.memory.deleted.set(child.uid.clone(), ()));
    match step.delete(target).await? {
        Outcome::Conflict(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Outcome::Conflict(error) => {
            // The conflict may only mean that the cache has not yet seen an earlier delete of ours.
            let live = step
                .read(target.namespace, target.name)
                .await?
                .map(Existing::new)
                .transpose()?;
            if live.is_some_and(|it| it.uid == child.uid && !it.is_terminating) {
                Err(error)
            } else {
                Ok(false)
            }
        }
        outcome => outcome.into_result().map(|()| true),
    }
}
