//! Reads suspects live, within a time limit and a limit on concurrency.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures::{StreamExt, future, stream};
use tokio::{sync::Semaphore, time::Instant};

use super::plan;
use crate::{
    Error, ErrorKind, Result,
    internal::deadline,
    pods::{PodInventory, PodRef, Presence},
};

/// One stretch of a pass's budget.
pub(super) struct Phase<'a> {
    /// Shared by all passes of a reaper.
    slots: &'a Semaphore,
    pub concurrency: usize,
    end: Instant,
    length: Duration,
}

impl<'a> Phase<'a> {
    pub(super) fn new(slots: &'a Semaphore, concurrency: usize, length: Duration) -> Self {
        Self {
            slots,
            concurrency,
            end: deadline::after(length),
            length,
        }
    }

    /// `None` if the time ran out before `call` had a fair chance.
    pub(super) async fn run<T>(
        &self,
        what: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Option<Result<T>> {
        let _slot = deadline::before(self.end, self.slots.acquire()).await?;
        let started = Instant::now();
        deadline::before(self.end, call).await.or_else(|| {
            let message = format!("cannot {what}: no answer within the budget of the pass");
            (started.elapsed() >= self.length / 2)
                .then(|| Err(Error::new(ErrorKind::Timeout, message)))
        })
    }
}

/// What a read found. A name that is missing from the findings was not reached.
#[derive(Clone)]
pub(super) struct Finding {
    pub presence: Result<Presence>,
    /// False if it only shares the error of another pod in its namespace.
    pub tried: bool,
}

pub(super) type Findings<'a> = HashMap<(&'a str, &'a str), Finding>;

pub(super) fn name_of(pod: &PodRef) -> (&str, &str) {
    (pod.namespace(), pod.name())
}

/// Reads each name once. Earlier suspects are read first.
pub(super) async fn confirm<'a>(
    pods: &impl PodInventory,
    phase: &Phase<'_>,
    suspects: Vec<&'a PodRef>,
) -> Findings<'a> {
    let (mut groups, mut places, mut seen) =
        (Vec::<Vec<&PodRef>>::new(), HashMap::new(), HashSet::new());
    for pod in suspects.into_iter().filter(|pod| seen.insert(name_of(pod))) {
        let place = *places.entry(pod.namespace()).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(pod);
    }
    let namespaces: Vec<_> = groups
        .iter()
        .map(|group| in_namespace(pods, phase, group))
        .collect();
    future::join_all(namespaces)
        .await
        .into_iter()
        .flatten()
        .map(|(pod, finding)| (name_of(pod), finding))
        .collect()
}

async fn in_namespace<'a>(
    pods: &impl PodInventory,
    phase: &Phase<'_>,
    group: &[&'a PodRef],
) -> Vec<(&'a PodRef, Finding)> {
    // The first is always a lookup, so that a missing `get` shows however many suspects there are.
    let Some((first, rest)) = group.split_first() else {
        return Vec::new();
    };
    let Some((_, found)) = lookup(pods, phase, first).await else {
        return Vec::new();
    };
    let shared = |presence: &Result<Presence>| {
        rest.iter()
            .map(|pod| {
                (
                    *pod,
                    Finding {
                        presence: presence.clone(),
                        tried: false,
                    },
                )
            })
            .collect()
    };
    let mut findings: Vec<(&PodRef, Finding)> = match &found.presence {
        Err(error) if concerns_the_namespace(error) => shared(&found.presence),
        Ok(Presence::OutOfScope) => shared(&found.presence),
        _ if plan::prefers_list(rest.len(), pods.cached_len(first.namespace())) => {
            match phase.run("list pods", pods.list(first.namespace())).await {
                Some(Ok(listed)) => from_list(&listed, rest),
                Some(Err(error)) => shared(&Err(error)),
                None => Vec::new(),
            }
        }
        _ => {
            let lookups: Vec<_> = rest.iter().map(|pod| lookup(pods, phase, pod)).collect();
            stream::iter(lookups)
                .buffer_unordered(phase.concurrency)
                .filter_map(future::ready)
                .collect()
                .await
        }
    };
    findings.push((first, found));
    findings
}

async fn lookup<'a>(
    pods: &impl PodInventory,
    phase: &Phase<'_>,
    pod: &'a PodRef,
) -> Option<(&'a PodRef, Finding)> {
    Some((
        pod,
        Finding {
            presence: phase.run("look up a pod", pods.lookup(pod)).await?,
            tried: true,
        },
    ))
}

fn from_list<'a>(listed: &[PodRef], wanted: &[&'a PodRef]) -> Vec<(&'a PodRef, Finding)> {
    let by_name: HashMap<&str, &PodRef> = listed.iter().map(|pod| (pod.name(), pod)).collect();
    let presence = |pod: &PodRef| {
        by_name.get(pod.name()).map_or(Presence::Absent, |found| {
            Presence::Present((*found).clone())
        })
    };
    wanted
        .iter()
        .map(|pod| {
            (
                *pod,
                Finding {
                    presence: Ok(presence(pod)),
                    tried: true,
                },
            )
        })
        .collect()
}

/// Whether the reads of the other pods would only fail the same way.
fn concerns_the_namespace(error: &Error) -> bool {
    use ErrorKind::{Forbidden, Halted, Stopped, Timeout, Unauthenticated};
    matches!(
        error.kind(),
        Forbidden | Unauthenticated | Halted | Stopped | Timeout
    )
}
