//! Which fault strikes where, and the id under which it is replayed.

use std::fmt;

use super::disruption::Disruption;

/// The faults of one run: one or two, or none for a clean run.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Schedule(pub Vec<PlannedFault>);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct PlannedFault {
    pub disruption: Disruption,
    pub target: FaultTarget,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FaultTarget {
    Request(Point),
    Watch(Span),
    Object(EditTarget),
}

/// An object that the operator created, which is edited once a step is done.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EditTarget {
    /// A `Scenario` has no steps.
    pub step: Option<usize>,
    /// The resource and the name.
    pub label: String,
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

impl Point {
    pub(super) fn is_a_write(&self) -> bool {
        !matches!(self.label.split(' ').next(), Some("get" | "list" | "watch"))
    }

    pub(super) fn is_a_watch(&self) -> bool {
        self.label.starts_with("watch ")
    }

    fn parse(text: &str) -> Option<Self> {
        let (label, place) = text.rsplit_once(" #")?;
        let (number, step) = split_step(place)?;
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

impl EditTarget {
    fn parse(text: &str) -> Option<Self> {
        let (label, step) = split_step(text)?;
        label.contains(' ').then(|| Self {
            step,
            label: label.to_owned(),
        })
    }
}

/// Takes a final `in step N` from a text. It gives `None` if `N` is not the number of a step.
fn split_step(text: &str) -> Option<(&str, Option<usize>)> {
    match text.split_once(" in step ") {
        Some((rest, step)) => Some((rest, Some(ordinal(step)?))),
        None => Some((text, None)),
    }
}

fn ordinal(text: &str) -> Option<usize> {
    text.parse().ok().filter(|number| *number > 0)
}

impl FaultTarget {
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
        let disruption: Disruption = name.parse().ok()?;
        let target = if disruption.strikes_a_watch() {
            FaultTarget::Watch(Span::parse(target)?)
        } else if disruption == Disruption::Edit {
            FaultTarget::Object(EditTarget::parse(target)?)
        } else {
            FaultTarget::Request(Point::parse(target)?)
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
            if let FaultTarget::Request(point) = &fault.target {
                points.push((fault.disruption, point));
            }
        }
        points
    }

    /// The fault that strikes a watch.
    pub(super) fn span(&self) -> Option<(Disruption, &Span)> {
        self.0.iter().find_map(|fault| match &fault.target {
            FaultTarget::Watch(span) => Some((fault.disruption, span)),
            _ => None,
        })
    }

    /// The objects that get an outside edit.
    pub(super) fn edits(&self) -> impl Iterator<Item = &EditTarget> {
        self.0.iter().filter_map(|fault| match &fault.target {
            FaultTarget::Object(child) => Some(child),
            _ => None,
        })
    }

    pub(super) fn is_clean(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for FaultTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Request(point) => {
                write!(f, "{} #{}", point.label, point.number)?;
                if let Some(step) = point.step {
                    write!(f, " in step {step}")?;
                }
            }
            Self::Object(child) => {
                f.write_str(&child.label)?;
                if let Some(step) = child.step {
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
            "Edit at deployments web in step 2",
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
            "Edit at deployments",
            "Lag at watch pods in steps 3 to 2",
            "Rival at list pods #1 + Rival at list pods #2",
            "Crash at list pods #1 + Hang at list pods #1",
        ] {
            assert_eq!(Schedule::parse(id), None, "{id}");
        }
    }
}
