//! Asks the API server whether pods, or owners of another kind, exist, with as few requests as
//! possible.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, future, stream};

use super::{phase::BudgetPhase, plan};
use crate::{
    ErrorKind, Result,
    pods::{PodInventory, PodRef, Presence},
};

/// What a live read found under one pod's name.
#[derive(Clone)]
pub(super) struct LiveRead {
    pub presence: Result<Presence>,
    /// False if no request was sent for this pod, because the result of another pod's request
    /// applies to the whole namespace. A 403 is such a result.
    pub attempted: bool,
}

/// The live reads of one pass, by namespace and name. A pod has no entry if the pass ran out of
/// time before reading it.
#[derive(Default)]
pub(super) struct LiveReads<'a>(HashMap<(&'a str, &'a str), LiveRead>);

impl<'a> LiveReads<'a> {
    /// Reads each name in `pods` once. Within a namespace, the names are read in the order of the slice.
    pub(super) async fn read(
        &mut self,
        inventory: &impl PodInventory,
        phase: &BudgetPhase<'_>,
        pods: &[&'a PodRef],
    ) {
        let groups = group_by_namespace(pods);
        let reads = groups
            .iter()
            .map(|group| read_namespace(inventory, phase, group));
        for (pod, read) in future::join_all(reads).await.into_iter().flatten() {
            self.0.insert((pod.namespace(), pod.name()), read);
        }
    }

    pub(super) fn get(&self, pod: &'a PodRef) -> Option<&LiveRead> {
        self.0.get(&(pod.namespace(), pod.name()))
    }

    pub(super) fn presence(&self, pod: &'a PodRef) -> Option<&Result<Presence>> {
        Some(&self.get(pod)?.presence)
    }
}

/// Groups `pods` by namespace, and drops repeated names. The groups and the pods in them keep the
/// order of `pods`.
fn group_by_namespace<'a>(pods: &[&'a PodRef]) -> Vec<Vec<&'a PodRef>> {
    let mut groups: Vec<Vec<&PodRef>> = Vec::new();
    let mut index_of = HashMap::new();
    let mut seen = HashSet::new();
    for pod in pods {
        if !seen.insert((pod.namespace(), pod.name())) {
            continue;
        }
        let index = *index_of.entry(pod.namespace()).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[index].push(pod);
    }
    groups
}

type NamespaceReads<'a> = Vec<(&'a PodRef, LiveRead)>;

async fn read_namespace<'a>(
    inventory: &impl PodInventory,
    phase: &BudgetPhase<'_>,
    pods: &[&'a PodRef],
) -> NamespaceReads<'a> {
    let Some((first, rest)) = pods.split_first() else {
        return Vec::new();
    };
    // The first pod is always read with a `get`. A missing `get` permission is then reported even
    // when there are so many pods that a list reads the rest.
    let Some((_, first_read)) = look_up(inventory, phase, first).await else {
        return Vec::new();
    };
    let namespace = first.namespace();
    let mut reads = if holds_for_the_namespace(&first_read.presence) {
        same_for_all(rest, &first_read.presence)
    } else if plan::prefers_list(rest.len(), inventory.cached_len(namespace)) {
        match phase
            .run("list the owners of tokens", inventory.list(namespace))
            .await
        {
            Some(Ok(listed)) => find_in_list(rest, &listed),
            Some(Err(error)) => same_for_all(rest, &Err(error)),
            None => Vec::new(),
        }
    } else {
        let lookups: Vec<_> = rest
            .iter()
            .map(|pod| look_up(inventory, phase, pod))
            .collect();
        stream::iter(lookups)
            .buffer_unordered(phase.concurrency)
            .filter_map(future::ready)
            .collect()
            .await
    };
    reads.push((first, first_read));
    reads
}

async fn look_up<'a>(
    inventory: &impl PodInventory,
    phase: &BudgetPhase<'_>,
    pod: &'a PodRef,
) -> Option<(&'a PodRef, LiveRead)> {
    let read = LiveRead {
        presence: phase
            .run("look up the owner of a token", inventory.lookup(pod))
            .await?,
        attempted: true,
    };
    Some((pod, read))
}

/// Whether a read of any other pod in the namespace would only end the same way.
fn holds_for_the_namespace(presence: &Result<Presence>) -> bool {
    use ErrorKind::{Forbidden, Halted, Stopped, Timeout, Unauthenticated};
    match presence {
        Ok(presence) => *presence == Presence::OutOfScope,
        Err(error) => matches!(
            error.kind(),
            Forbidden | Unauthenticated | Halted | Stopped | Timeout
        ),
    }
}

fn same_for_all<'a>(pods: &[&'a PodRef], presence: &Result<Presence>) -> NamespaceReads<'a> {
    let read = LiveRead {
        presence: presence.clone(),
        attempted: false,
    };
    pods.iter().map(|pod| (*pod, read.clone())).collect()
}

fn find_in_list<'a>(pods: &[&'a PodRef], listed: &[PodRef]) -> NamespaceReads<'a> {
    let by_name: HashMap<&str, &PodRef> = listed.iter().map(|pod| (pod.name(), pod)).collect();
    let mut reads = Vec::new();
    for &pod in pods {
        let presence = match by_name.get(pod.name()) {
            Some(&found) => Presence::Present(found.clone()),
            None => Presence::Absent,
        };
        let read = LiveRead {
            presence: Ok(presence),
            attempted: true,
        };
        reads.push((pod, read));
    }
    reads
}
