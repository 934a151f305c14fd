//! Makes the schedules from what a clean run did.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    compare::{Aliases, Snapshot},
    disruption::Disruption,
    drift,
    points::label,
    schedule::{EditTarget, FaultTarget, PlannedFault, Point, Schedule, Span},
    settings::ScheduleSample,
};
use crate::testing::Request;

/// The faults that can strike the requests of one step, or of a whole `Scenario`.
pub(super) fn at_requests(
    disruption: Disruption,
    requests: &[Request],
    step: Option<usize>,
    aliases: &Aliases,
) -> Vec<PlannedFault> {
    let only_writes = match disruption {
        Disruption::CrashAfter => true,
        // A crash before a read leaves the same state as one after the write before it, and a read
        // whose reply is lost is a read that failed. But a `Scenario` also checks the world outside
        // the cluster, which may change between two reads.
        Disruption::Crash | Disruption::LostReply => step.is_some(),
        _ => false,
    };
    let mut counts: HashMap<String, usize> = HashMap::new();
    let mut faults = Vec::new();
    for request in requests.iter().filter(|it| it.is_write() || !only_writes) {
        let Some(label) = label(request, aliases) else {
            continue;
        };
        let count = counts.entry(label.clone()).or_default();
        *count += 1;
        let target = FaultTarget::Request(Point {
            step,
            label,
            number: *count,
        });
        faults.push(PlannedFault { disruption, target });
    }
    faults
}

/// The writes of a step that changed nothing, as an earlier write of the same label had not. Many
/// operators apply every child at each reconcile, and a fault at each repeat would show nothing new.
pub(super) fn repeated_no_ops(
    attempts: &[(Request, bool)],
    step: usize,
    aliases: &Aliases,
) -> BTreeSet<FaultTarget> {
    let mut counts: HashMap<String, (usize, usize)> = HashMap::new();
    let mut repeats = BTreeSet::new();
    for (request, is_no_op) in attempts {
        let Some(label) = label(request, aliases) else {
            continue;
        };
        let (writes, no_ops) = counts.entry(label.clone()).or_default();
        *writes += 1;
        *no_ops += usize::from(*is_no_op);
        if *is_no_op && *no_ops > 1 {
            repeats.insert(FaultTarget::Request(Point {
                step: Some(step),
                label,
                number: *writes,
            }));
        }
    }
    repeats
}

/// An outside edit for each child that the operator wrote in one step, or in a whole `Scenario`.
pub(super) fn at_children(
    snapshot: &Snapshot,
    step: Option<usize>,
    aliases: &Aliases,
) -> Vec<PlannedFault> {
    let mut labels = BTreeSet::new();
    for child in drift::children(snapshot) {
        let mut writes = snapshot.operator_writes_to(child);
        if writes.any(|write| step.is_none_or(|step| step == write.step())) {
            labels.insert(aliases.label(&child.collection, child.name()));
        }
    }
    let edit = |label| PlannedFault {
        disruption: Disruption::Edit,
        target: FaultTarget::Object(EditTarget { step, label }),
    };
    labels.into_iter().map(edit).collect()
}

/// The faults that can strike a watch. `events` has, for each step, how many each resource had.
pub(super) fn at_watches(
    disruption: Disruption,
    events: &[&BTreeMap<String, usize>],
) -> Vec<PlannedFault> {
    let mut spans = BTreeSet::new();
    for (first, counts) in (1..).zip(events) {
        let next = events.len().min(first + 1);
        for (resource, count) in counts.iter().filter(|(_, count)| **count > 0) {
            let span = |last, allowance| Span {
                first,
                last,
                resource: resource.clone(),
                allowance,
            };
            if disruption == Disruption::Coalesce {
                spans.insert(span(next, 0));
                continue;
            }
            // A cache may freeze on any state that it has seen, and not only between two steps.
            for allowance in 0..*count {
                spans.insert(span(next, allowance));
                spans.insert(span(events.len(), allowance));
            }
        }
    }
    let targets = spans.into_iter().map(FaultTarget::Watch);
    targets
        .map(|target| PlannedFault { disruption, target })
        .collect()
}

/// A schedule for each fault, or a sample of the faults and of their pairs.
pub(super) fn schedules(
    faults: Vec<PlannedFault>,
    sample: Option<ScheduleSample>,
) -> Vec<Schedule> {
    let alone = |fault: &PlannedFault| Schedule(vec![fault.clone()]);
    let Some(ScheduleSample { budget, seed }) = sample else {
        return faults.iter().map(alone).collect();
    };
    // The order of concurrent requests varies from run to run, and the draw must not.
    let mut faults = faults;
    faults.sort_by_key(|fault| (fault.target.clone(), fault.disruption as usize));
    let mut random = fastrand::Rng::with_seed(seed);
    random.shuffle(&mut faults);

    let pairs = draw_pairs(&faults, budget, &mut random);
    let singles = budget - pairs.len().min(budget / 2);
    let mut schedules: Vec<_> = faults.iter().take(singles).map(alone).collect();
    let left = budget - schedules.len();
    schedules.extend(pairs.into_iter().take(left));
    schedules
}

/// Up to `limit` distinct pairs. Each round pairs every fault with the one that lies a certain
/// distance on in the shuffled list, which spreads the pairs evenly and never lists them all.
fn draw_pairs(faults: &[PlannedFault], limit: usize, random: &mut fastrand::Rng) -> Vec<Schedule> {
    let mut pairs = Vec::new();
    for distance in 1..faults.len() {
        for (one, other) in faults.iter().zip(&faults[distance..]) {
            if one.pairs_with(other) {
                let mut pair = vec![one.clone(), other.clone()];
                pair.sort_by(|a, b| a.target.cmp(&b.target));
                pairs.push(Schedule(pair));
            }
        }
        if pairs.len() >= limit {
            break;
        }
    }
    random.shuffle(&mut pairs);
    pairs.truncate(limit);
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crashes(count: usize) -> Vec<PlannedFault> {
        let parse = |number| Schedule::parse(&format!("Crash at create pods #{number}")).unwrap();
        (1..=count).flat_map(|number| parse(number).0).collect()
    }

    fn ids(faults: Vec<PlannedFault>, budget: usize, seed: u64) -> Vec<String> {
        let drawn = schedules(faults, Some(ScheduleSample { budget, seed }));
        drawn.iter().map(Schedule::to_string).collect()
    }

    #[test]
    fn a_sample_depends_on_its_seed_and_not_on_the_order_of_requests() {
        let mut reversed = crashes(20);
        reversed.reverse();
        assert_eq!(ids(crashes(20), 10, 7), ids(reversed, 10, 7));
        assert_ne!(ids(crashes(20), 10, 7), ids(crashes(20), 10, 8));
    }

    #[test]
    fn a_sample_is_half_pairs_until_one_kind_runs_out() {
        for (faults, budget, singles, pairs) in [
            (20, 9, 5, 4),
            (4, 9, 4, 5),
            (4, usize::MAX, 4, 6),
            (1, 9, 1, 0),
            (20, 0, 0, 0),
        ] {
            let distinct: BTreeSet<_> = ids(crashes(faults), budget, 1).into_iter().collect();
            let paired = distinct.iter().filter(|id| id.contains(" + ")).count();
            assert_eq!(paired, pairs, "{distinct:?}");
            assert_eq!(distinct.len() - paired, singles, "{distinct:?}");
        }
    }
}
