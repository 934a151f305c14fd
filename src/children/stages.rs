//! One pass over the children of one parent. The inputs are the parent, which may come from a stale cache, and the
//! desired [`ChildSet`]. A *member* is one entry of that set: a named child, or a group of replicas.
//!
//! 1. Validate the set (`desired.rs`), wait for the caches, and read the children from them (`pass.rs`). Stop here if
//!    the parent is terminating.
//! 2. Look for children of kinds that the operator no longer declares (`former.rs`).
//! 3. Stage by stage, create or update each member (`work.rs`). The members of one [rank](super::Kind::rank) are
//!    written concurrently. The first write of a stage is sent only if live reads show that every earlier member is
//!    ready.
//! 4. If a child of a new kind was created, record that kind on a child of another kind ([`record_new_kinds`]).
//! 5. Delete the children that are no longer desired, once live reads show that this is still correct and harmless
//!    (`prune.rs`).

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use kube_client::core::ObjectMeta;

use super::{
    former,
    pass::ChildrenPass,
    prune,
    set::ChildSet,
    shared::Shared,
    work::{CONCURRENCY, EarlierStages, MemberResult, MemberWork},
};
use crate::{Reason, Report, Result};

pub(super) async fn reconcile(
    shared: &Shared,
    parent: &ObjectMeta,
    set: ChildSet,
    report: &mut Report,
) -> Result<()> {
    let mut pass = ChildrenPass::begin(shared, parent, set).await?;
    if parent.deletion_timestamp.is_some() {
        report.push(
            Reason::Waiting,
            pass.parent_subject(),
            "it is terminating, so its children are left to the garbage collector",
        );
        return Ok(());
    }
    pass.find_former_children().await;
    for (cache, related) in shared.kinds.iter().zip(&pass.related) {
        if let Err(error) = related {
            report.fail(
                cache.kind.subject(pass.parent.namespace, "*"),
                error.clone(),
            );
        }
    }

    let mut earlier = EarlierStages::default();
    let mut all: Vec<MemberResult> = Vec::new();
    for stage in 0..=pass.last_stage {
        let mut done = run_stage(&pass, stage, &earlier).await;
        let mut stop = None;
        for done in &mut done {
            report.merge(std::mem::take(&mut done.report));
            stop = stop.or(done.stop.take());
        }
        if let Some(error) = stop {
            return Err(error);
        }
        if stage < pass.last_stage {
            earlier.extend(&done);
        }
        all.extend(done);
    }
    record_new_kinds(&pass, &all, &earlier).await;
    prune::prune(&pass, all, &earlier, report).await
}

/// The outcomes of one stage, in the order of the set.
async fn run_stage(
    pass: &ChildrenPass<'_>,
    stage: usize,
    earlier: &EarlierStages,
) -> Vec<MemberResult> {
    let first = pass.desired.partition_point(|it| it.stage < stage);
    let members = first..pass.desired.partition_point(|it| it.stage <= stage);
    let ranks: BTreeSet<u8> = pass.desired[members.clone()]
        .iter()
        .map(|it| it.kind.rank())
        .collect();
    let mut done: Vec<MemberResult> = Vec::with_capacity(members.len());
    for rank in ranks {
        let mut pending = Vec::new();
        for at in members
            .clone()
            .filter(|at| pass.desired[*at].kind.rank() == rank)
        {
            match MemberWork::new(pass, at, earlier).if_current() {
                Ok(current) => done.push(current),
                Err(work) => pending.push(Box::pin(work.run())),
            }
        }
        done.extend(
            stream::iter(pending)
                .buffer_unordered(CONCURRENCY)
                .collect::<Vec<_>>()
                .await,
        );
        if done.iter().any(|it| it.stop.is_some()) {
            break;
        }
    }
    done.sort_by_key(|it| it.member);
    done
}

/// When the first child of a new kind has been created, makes sure that a child of another kind records that kind. This
/// costs one write for the whole operator. Without the record, a release that drops the kind could not find its
/// children.
async fn record_new_kinds(pass: &ChildrenPass<'_>, all: &[MemberResult], earlier: &EarlierStages) {
    for created in all
        .iter()
        .filter(|it| it.has_created)
        .map(|it| &pass.desired[it.member])
    {
        let entry = former::entry_of(created.kind);
        let others = pass
            .shared
            .kinds
            .iter()
            .enumerate()
            .filter(|(at, _)| *at != created.kind_at);
        if others.into_iter().any(|(_, cache)| {
            cache
                .memory
                .recorded_kinds
                .lock()
                .iter()
                .any(|it| it.split(',').any(|it| it == entry))
        }) {
            continue;
        }
        let is_sibling = |done: &&MemberResult| {
            done.is_untouched && pass.desired[done.member].kind_at != created.kind_at
        };
        if let Some(sibling) = all.iter().find(is_sibling) {
            Box::pin(MemberWork::new(pass, sibling.member, earlier).record_kinds()).await;
        }
    }
}
