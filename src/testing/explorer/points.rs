//! Recognizes, in one run, a request of another run.

use super::{
    compare::{Aliases, CountRule},
    disruption::Disruption,
    schedule::{Point, Schedule},
};
use crate::testing::Request;

/// Names a request alike in every run, by replacing a name that varies. Housekeeping has no label,
/// so no fault is planned for it.
pub(super) fn label(request: &Request, aliases: &Aliases) -> Option<String> {
    if request.is_housekeeping() {
        return None;
    }
    let label = format!("{} {}", request.verb(), request.resource());
    Some(match request.name() {
        Some(name) => format!("{label} {}", aliases.name(&request.collection(), name)),
        None => label,
    })
}

/// Matches the request at `point`; if `lasting`, also every later one of its verb and resource.
pub(super) fn matcher(
    point: &Point,
    lasting: bool,
    aliases: Aliases,
) -> impl FnMut(&Request) -> bool + Send + use<> {
    let point = point.clone();
    let mut seen = 0;
    let mut hit: Option<Request> = None;
    move |request| {
        if let Some(hit) = &hit {
            return lasting && request.is(hit.verb(), hit.resource());
        }
        if label(request, &aliases).as_ref() == Some(&point.label) {
            seen += 1;
        }
        if seen == point.number {
            hit = Some(request.clone());
        }
        hit.is_some()
    }
}

/// How strictly the creates and deletes of a run under `schedule` are counted, until an outside edit.
pub(super) fn count_rule(schedule: &Schedule) -> CountRule {
    let forbids_a_write = |(disruption, point): &(Disruption, &Point)| {
        *disruption == Disruption::Forbidden && point.is_a_write()
    };
    if schedule.points().iter().any(forbids_a_write) {
        CountRule::Any
    } else if schedule.span().is_some() {
        CountRule::NoMore
    } else {
        CountRule::Same
    }
}

/// Matches the watches that lag when the cache is stale from `point` on.
pub(super) fn stale_watches(point: &Point) -> impl FnMut(&Request) -> bool + Send + use<> {
    let only = point.label.strip_prefix("watch ").map(str::to_owned);
    move |request| {
        request.verb() == "watch" && only.as_ref().is_none_or(|it| it == request.resource())
    }
}
