//! Which fault strikes where, and the id under which it is replayed.

use std::fmt;

use super::compare::Aliases;
use crate::testing::Request;

/// What the [`Explorer`](super::Explorer) does to a run.
///
/// By default a [`Scenario`](super::Scenario) gets the first seven, at every request.
/// [`Steps`](super::Steps) get `Lag`, `Coalesce`, `Crash`, `CrashAfter`, `LostReply` and
/// `ServerError`. They have no rival, and their crashes and lost replies strike only writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Disruption {
    /// As [`Rival`](Self::Rival), and until recovery no watch delivers anything. If the request is
    /// a watch, only the watches of its resource lag, so that the operator's caches disagree.
    StaleCache,
    /// The rival makes its change just before the request is sent.
    Rival,
    /// The operator dies just before it sends the request, and is started again.
    Crash,
    /// This request is refused by RBAC, as is every later one of its verb and resource until
    /// recovery.
    Forbidden,
    /// The request is answered with a 500.
    ServerError,
    /// The request is served, and its answer is lost.
    LostReply,
    /// The request is never answered.
    Hang,
    /// A write is served, and the operator dies before it hears the answer.
    CrashAfter,
    /// The watches of one resource stop, while the others run and the steps go on. Then they catch
    /// up one event at a time, so that the operator sees each state that is out of date.
    ///
    /// For a [`Scenario`](super::Scenario), its start is step 1 and the rival's change is step 2.
    Lag,
    /// The watches of one resource stop for two steps. Then they deliver only each object's last
    /// event, so that the operator never sees the state in between.
    Coalesce,
}

impl Disruption {
    const ALL: [Self; 10] = [
        Self::StaleCache,
        Self::Rival,
        Self::Crash,
        Self::Forbidden,
        Self::ServerError,
        Self::LostReply,
        Self::Hang,
        Self::CrashAfter,
        Self::Lag,
        Self::Coalesce,
    ];

    pub(super) fn strikes_a_watch(self) -> bool {
        matches!(self, Self::Lag | Self::Coalesce)
    }

    /// Whether someone else changes the cluster while it lasts.
    pub(super) fn spans_a_change(self) -> bool {
        matches!(self, Self::Rival | Self::StaleCache) || self.strikes_a_watch()
    }

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Rival => "a rival's change just before it",
            Self::StaleCache => "a rival's change just before it, while watches lag",
            Self::Crash => "a crash just before it",
            Self::Forbidden => "403 Forbidden",
            Self::ServerError => "500 Internal Server Error",
            Self::LostReply => "its reply is lost",
            Self::Hang => "it hangs",
            Self::CrashAfter => "a crash just after it is served",
            Self::Lag => "its events are held back, and then come one at a time",
            Self::Coalesce => "its events are held back, and then only each object's last comes",
        }
    }
}

/// The faults of one run: one or two, or none for a clean run.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Schedule(pub Vec<PlannedFault>);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct PlannedFault {
    pub disruption: Disruption,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Request(Point),
    Watch(Span),
}

/// A request that can be recognized in another run, whose namespaces have other names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Point {
    /// The step in which it is sent. A `Scenario` has none.
    pub step: Option<usize>,
    /// The verb, the resource and any name.
    pub label: String,
    /// Counted from 1, among the step's requests with that label.
    pub number: usize,
}

/// The steps during which the watches of a resource are held.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub first: usize,
    pub last: usize,
    pub resource: String,
    /// How many events of the first step still pass.
    pub allowance: usize,
}

/// Names a request alike in every run. With `aliases`, a name that varies is replaced, and a
/// heartbeat has no label, since it would not come at the same place twice.
pub(super) fn label(request: &Request, aliases: Option<&Aliases>) -> Option<String> {
    if aliases.is_some() && request.is_heartbeat() {
        return None;
    }
    let label = format!("{} {}", request.verb(), request.resource());
    let Some(name) = request.name() else {
        return Some(label);
    };
    Some(match aliases {
        Some(aliases) => format!("{label} {}", aliases.name(&request.collection(), name)),
        None if request.resource().starts_with("namespaces") => label,
        None => format!("{label} {name}"),
    })
}

impl Point {
    /// Matches this request; if `lasting`, also every later one of its verb and resource.
    pub(super) fn matcher(
        &self,
        lasting: bool,
        aliases: Option<Aliases>,
    ) -> impl FnMut(&Request) -> bool + Send + use<> {
        let point = self.clone();
        let mut seen = 0;
        let mut hit: Option<Request> = None;
        move |request| {
            if let Some(hit) = &hit {
                return lasting && request.is(hit.verb(), hit.resource());
            }
            if label(request, aliases.as_ref()).as_ref() == Some(&point.label) {
                seen += 1;
            }
            if seen == point.number {
                hit = Some(request.clone());
            }
            hit.is_some()
        }
    }

    pub(super) fn is_a_watch(&self) -> bool {
        self.label.starts_with("watch ")
    }

    /// Matches the watches that lag when the cache is stale from this request on.
    pub(super) fn stale_watches(&self) -> impl FnMut(&Request) -> bool + Send + use<> {
        let only = self.label.strip_prefix("watch ").map(str::to_owned);
        move |request| {
            request.verb() == "watch" && only.as_ref().is_none_or(|it| it == request.resource())
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (label, place) = text.rsplit_once(" #")?;
        let (number, step) = match place.split_once(" in step ") {
            Some((number, step)) => (number, Some(ordinal(step)?)),
            None => (place, None),
        };
        Some(Self {
            step,
            label: label.to_owned(),
            number: ordinal(number)?,
        })
    }
}

impl Span {
    fn parse(text: &str) -> Option<Self> {
        let (resource, steps) = text.strip_prefix("watch ")?.split_once(" in steps ")?;
        let (steps, allowance) = match steps.split_once(" after event ") {
            Some((steps, allowance)) => (steps, ordinal(allowance)?),
            None => (steps, 0),
        };
        let (first, last) = steps.split_once(" to ")?;
        let span = Self {
            first: ordinal(first)?,
            last: ordinal(last)?,
            resource: resource.to_owned(),
            allowance,
        };
        (span.first <= span.last).then_some(span)
    }
}

fn ordinal(text: &str) -> Option<usize> {
    text.parse().ok().filter(|number| *number > 0)
}

impl Target {
    pub(super) fn describe(&self) -> String {
        let Self::Request(point) = self else {
            return self.to_string();
        };
        let Point { label, number, .. } = point;
        match point.step {
            Some(step) => format!("{label} (number {number} of its kind in step {step})"),
            None => format!("{label} (number {number} of its kind)"),
        }
    }
}

impl PlannedFault {
    fn parse(id: &str) -> Option<Self> {
        let (name, target) = id.split_once(" at ")?;
        let is_named = |it: &Disruption| format!("{it:?}") == name;
        let disruption = Disruption::ALL.into_iter().find(is_named)?;
        let target = if disruption.strikes_a_watch() {
            Target::Watch(Span::parse(target)?)
        } else {
            Target::Request(Point::parse(target)?)
        };
        Some(Self { disruption, target })
    }

    /// Whether one run can have both. A request gets one fault, a rival comes once, and the watches
    /// of one resource lag at a time.
    pub(super) fn pairs_with(&self, other: &Self) -> bool {
        let both_span = self.disruption.spans_a_change() && other.disruption.spans_a_change();
        self.target != other.target && !both_span
    }
}

impl Schedule {
    pub(super) fn parse(id: &str) -> Option<Self> {
        if let Some((first, second)) = id.split_once(" + ")
            && let Some(first) = PlannedFault::parse(first)
        {
            let second = PlannedFault::parse(second)?;
            return first.pairs_with(&second).then(|| Self(vec![first, second]));
        }
        Some(Self(vec![PlannedFault::parse(id)?]))
    }

    /// Whether it has every fault of `other`.
    pub(super) fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|fault| self.0.contains(fault))
    }

    /// The faults that strike a request.
    pub(super) fn points(&self) -> Vec<(Disruption, &Point)> {
        let mut points = Vec::new();
        for fault in &self.0 {
            if let Target::Request(point) = &fault.target {
                points.push((fault.disruption, point));
            }
        }
        points
    }

    /// The fault that strikes a watch.
    pub(super) fn span(&self) -> Option<(Disruption, &Span)> {
        self.0.iter().find_map(|fault| match &fault.target {
            Target::Watch(span) => Some((fault.disruption, span)),
            Target::Request(_) => None,
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Request(point) => {
                write!(f, "{} #{}", point.label, point.number)?;
                if let Some(step) = point.step {
                    write!(f, " in step {step}")?;
                }
            }
            Self::Watch(span) => {
                write!(f, "watch {} ", span.resource)?;
                write!(f, "in steps {} to {}", span.first, span.last)?;
                if span.allowance > 0 {
                    write!(f, " after event {}", span.allowance)?;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, fault) in self.0.iter().enumerate() {
            if index > 0 {
                f.write_str(" + ")?;
            }
            write!(f, "{:?} at {}", fault.disruption, fault.target)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_back_as_it_was_written() {
        for id in [
            "StaleCache at watch pods #1",
            "Crash at delete roles a + b #2",
            "CrashAfter at delete pods web-* #2 in step 3",
            "Coalesce at watch apps in steps 1 to 2",
            "Lag at watch apps in steps 2 to 4 after event 1 + Crash at create pods #1 in step 2",
        ] {
            assert_eq!(Schedule::parse(id).unwrap().to_string(), id);
        }
    }

    #[test]
    fn an_id_that_cannot_be_played_is_refused() {
        for id in [
            "",
            "Crash at get pods #0",
            "Crash at get pods #1 in step 0",
            "Lag at watch pods #1",
            "Lag at watch pods in steps 3 to 2",
            "Rival at list pods #1 + Rival at list pods #2",
            "Crash at list pods #1 + Hang at list pods #1",
        ] {
            assert_eq!(Schedule::parse(id), None, "{id}");
        }
    }
}
