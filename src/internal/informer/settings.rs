//! What every cache's builder has in common.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    Context, Error, Result,
    internal::{
        client::{DEFAULT_TIMEOUT, Endpoint, Query, ResourceClient, WatchTimes},
        names,
    },
};

/// How long a cache waits before it calls something a fault.
///
/// ```
/// # use std::time::Duration;
/// let patient = kube_steady::cache::Timeouts::default().staleness(Duration::from_secs(600));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timeouts {
    pub(crate) request: Duration,
    pub(crate) watch: Duration,
    pub(crate) staleness: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            request: DEFAULT_TIMEOUT,
            watch: Duration::from_secs(30),
            staleness: Duration::from_secs(120),
        }
    }
}

impl Timeouts {
    /// How long a request may go unanswered, retries included: 15 s by default. A page of a list
    /// may take four times as long, provided that it keeps arriving. The headers of a watch may take
    /// a third longer, since a server may queue it for 15 s before it answers 429.
    #[must_use]
    pub fn request(mut self, timeout: Duration) -> Self {
        self.request = timeout;
        self
    }

    /// The longest life of one watch request: 30 s by default, and from 1 s to an hour. A connection
    /// that has gone silent is replaced a sixth later (2 s at least, 30 s at most), and rights that
    /// were revoked are noticed at the next watch. Under a staleness limit of less than 90 s, a watch
    /// lives for half that limit at most.
    #[must_use]
    pub fn watch(mut self, timeout: Duration) -> Self {
        self.watch = timeout;
        self
    }

    /// How long after its last contact with the server a cache in trouble keeps answering, or
    /// keeps its waiters waiting, before it fails: 2 minutes by default. A list, an event, a bookmark
    /// and the clean end of a watch are contact. The headers of a watch are not.
    #[must_use]
    pub fn staleness(mut self, limit: Duration) -> Self {
        self.staleness = limit;
        self
    }

    pub(super) fn of_watch(&self, style: WatchStyle) -> WatchTimes {
        let lifetime = match style {
            WatchStyle::Short => Duration::ZERO,
            // A quiet watch can prove itself in time only by ending.
            _ if self.staleness < BOOKMARK_INTERVAL => self.watch.min(self.staleness / 2),
            _ => self.watch,
        };
        let longest = lifetime.as_secs().clamp(1, 3600) as u32;
        // The jitter keeps the watches of many caches from all ending together.
        let seconds = fastrand::u32((longest * 2).div_ceil(3)..=longest);
        let slack = Duration::from_secs((longest / 6).clamp(2, 30).into());
        let queued = self.request.saturating_add(self.request / 3);
        let until_its_end = Duration::from_secs(seconds.into()) + slack;
        WatchTimes {
            seconds,
            slack,
            headers: match style {
                WatchStyle::Plain => queued,
                WatchStyle::Patient | WatchStyle::Short => queued.max(until_its_end),
            },
            idle: self.staleness.max(BOOKMARK_INTERVAL),
        }
    }
}

/// An API server sends a quiet watch a bookmark about once a minute. This leaves room for its jitter.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(90);

/// What a watch expects of its headers.
#[derive(Clone, Copy)]
pub(super) enum WatchStyle {
    /// They come as promptly as those of any request.
    Plain,
    /// They may come as late as its end.
    Patient,
    /// They may come as late as its end, which is after a second.
    Short,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub namespaces: Option<Vec<String>>,
    pub query: Query,
    pub timeouts: Timeouts,
    pub name: Option<String>,
    /// Whether a kind that the server does not serve counts as having no objects.
    pub is_optional: bool,
    /// Whether it stays out of the operator's probes and permissions, because a cache there stands for it.
    pub is_private: bool,
    /// Bad input that a builder has met. It fails the gate.
    pub invalid: Option<Error>,
}

impl Settings {
    /// The default settings for a namespaced kind in `context`.
    pub(crate) fn of(context: &Context) -> Self {
        Self {
            namespaces: context.namespaces().map(<[String]>::to_vec),
            ..Self::default()
        }
    }

    pub(crate) fn set_namespaces(
        &mut self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) {
        self.namespaces = Some(namespaces.into_iter().map(Into::into).collect());
    }

    /// A client with the request timeout of these settings. A request that is denied asks for all of
    /// `verbs` in the scope.
    pub(crate) fn client(
        &self,
        context: &Context,
        endpoint: Endpoint,
        verbs: &[&str],
    ) -> ResourceClient {
        let needs = vec![self.query.narrow(endpoint.access(verbs))];
        ResourceClient::new(context, endpoint)
            .with_timeout(self.timeouts.request)
            .needing(needs, self.namespaces.is_none())
    }

    /// The namespaces to watch. The empty name stands for the whole cluster, and cannot be input.
    pub(super) fn scope(&self) -> Result<BTreeSet<String>> {
        if let Some(error) = &self.invalid {
            return Err(error.clone());
        }
        if self.timeouts.request.is_zero() {
            return Err(Error::invalid(
                "invalid request timeout: it must be above zero",
            ));
        }
        match &self.namespaces {
            Some(namespaces) => namespace_set(namespaces.clone()),
            None => Ok(BTreeSet::from([String::new()])),
        }
    }
}

pub(crate) fn namespace_set(
    namespaces: impl IntoIterator<Item = String>,
) -> Result<BTreeSet<String>> {
    let set: BTreeSet<String> = namespaces.into_iter().collect();
    if set.is_empty() {
        return Err(Error::invalid(
            "invalid scope: the set of namespaces is empty",
        ));
    }
    set.iter()
        .try_for_each(|namespace| names::namespace(namespace))?;
    Ok(set)
}
