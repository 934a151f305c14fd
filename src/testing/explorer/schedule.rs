//! Which fault hits which request.

use std::{collections::HashMap, fmt};

use crate::testing::Request;

/// What the [`Explorer`](super::Explorer) does at one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Disruption {
    /// As [`Rival`](Self::Rival), and until recovery no watch delivers anything. If the request is a
    /// watch, only the watches of its resource lag, so that the operator's caches disagree.
    StaleCache,
    /// The rival makes its change just before the request is sent.
    Rival,
    /// The operator dies just before it sends the request, and is started again.
    Crash,
    /// This request is refused by RBAC, as is every later one of its verb and resource until recovery.
    Forbidden,
    /// The request is answered with a 500.
    ServerError,
    /// The request is served, and its answer is lost.
    LostReply,
    /// The request is never answered.
    Hang,
}

impl Disruption {
    pub(super) const ALL: [Self; 7] = [
        Self::StaleCache,
        Self::Rival,
        Self::Crash,
        Self::Forbidden,
        Self::ServerError,
        Self::LostReply,
        Self::Hang,
    ];

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Rival => "a rival's change just before it",
            Self::StaleCache => "a rival's change just before it, while watches lag",
            Self::Crash => "a crash just before it",
            Self::Forbidden => "403 Forbidden",
            Self::ServerError => "500 Internal Server Error",
            Self::LostReply => "its reply is lost",
            Self::Hang => "it hangs",
        }
    }
}

/// A request that can be recognized in another run, whose namespaces have other names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Point {
    /// The verb, the resource and any name.
    label: String,
    /// Counted from 1, among the requests with that label.
    number: usize,
}

fn label(request: &Request) -> String {
    let name = request
        .name()
        .filter(|_| !request.resource().starts_with("namespaces"));
    [request.verb(), request.resource()]
        .into_iter()
        .chain(name)
        .collect::<Vec<_>>()
        .join(" ")
}

impl Point {
    /// Matches this request; if `lasting`, also every later one of its verb and resource.
    pub(super) fn matcher(&self, lasting: bool) -> impl FnMut(&Request) -> bool + Send + use<> {
        let (point, mut seen, mut hit) = (self.clone(), 0, None::<Request>);
        move |request| {
            if let Some(hit) = &hit {
                return lasting && request.is(hit.verb(), hit.resource());
            }
            seen += usize::from(label(request) == point.label);
            hit = (seen == point.number).then(|| request.clone());
            hit.is_some()
        }
    }

    /// Matches the watches that lag when the cache is stale from this request on.
    pub(super) fn stale_watches(&self) -> impl FnMut(&Request) -> bool + Send + use<> {
        let only = self.label.strip_prefix("watch ").map(str::to_owned);
        move |request| {
            request.verb() == "watch" && only.as_ref().is_none_or(|it| it == request.resource())
        }
    }

    pub(super) fn describe(&self) -> String {
        format!("{} (number {} of its kind)", self.label, self.number)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Schedule {
    pub point: Point,
    pub disruption: Disruption,
}

impl Schedule {
    pub(super) fn all(requests: &[Request], disruptions: &[Disruption]) -> Vec<Self> {
        let mut counts: HashMap<String, usize> = HashMap::new();
        let mut point = |label: String| Point {
            number: *counts
                .entry(label.clone())
                .and_modify(|n| *n += 1)
                .or_insert(1),
            label,
        };
        let points: Vec<Point> = requests
            .iter()
            .map(|request| point(label(request)))
            .collect();
        let at_each = |disruption: Disruption| {
            points.iter().map(move |point| Self {
                point: point.clone(),
                disruption,
            })
        };
        disruptions.iter().copied().flat_map(at_each).collect()
    }

    pub(super) fn parse(id: &str) -> Option<Self> {
        let (name, point) = id.split_once(" at ")?;
        let (label, number) = point.rsplit_once(" #")?;
        let disruption = Disruption::ALL
            .into_iter()
            .find(|it| format!("{it:?}") == name)?;
        Some(Self {
            point: Point {
                label: label.to_owned(),
                number: number.parse().ok().filter(|n| *n > 0)?,
            },
            disruption,
        })
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} at {} #{}",
            self.disruption, self.point.label, self.point.number
        )
    }
}
