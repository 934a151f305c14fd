//! What every cache's builder has in common.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    Context, Error, Result,
    internal::{
        client::{DEFAULT_TIMEOUT, Endpoint, Query, ResourceClient, WatchTimes},
        names,
    },
};

/// How long a cache waits before it treats a delay as a fault.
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

    /// The longest life of one watch request: 30 s by default, and from 1 s to an hour. A connection that has gone
    /// silent is replaced after a further sixth of that time (2 s at least, 30 s at most). A revoked permission is
    /// noticed at the next watch. If the staleness limit is under 90 s, a watch lives for at most half that limit.
    #[must_use]
    pub fn watch(mut self, timeout: Duration) -> Self {
        self.watch = timeout;
        self
    }

    /// How long a cache with a transient fault keeps answering, or keeps its waiters waiting, before it fails: 2
    /// minutes by default. The time counts from the last contact with the server. A list, an event, a bookmark and
    /// the clean end of a watch count as contact. The headers of a watch do not.
    #[must_use]
    pub fn staleness(mut self, limit: Duration) -> Self {
        self.staleness = limit;
        self
    }

    pub(super) fn of_watch(&self, style: WatchStyle) -> WatchTimes {
        let lifetime = match style {
            WatchStyle::Short => Duration::ZERO,
            // With such a short limit, a quiet watch gets no bookmark in time, so only its end can count as
            // contact.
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

/// When the response headers of a watch are expected. Some proxies hold the headers back.
#[derive(Clone, Copy)]
pub(super) enum WatchStyle {
    /// The headers come as promptly as those of any request.
    Plain,
    /// The headers may come as late as the end of the watch.
    Patient,
    /// The headers may come as late as the end of the watch, so the watch lasts only a second.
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
    /// Whether the informer is left out of the operator's probes and permissions, because another cache covers it
    /// there.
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

    /// A client with the request timeout of these settings. If a request is forbidden, the RBAC manifest in its
    /// error grants all of `verbs` in the watched namespaces.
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

    /// The namespaces to watch. The empty name stands for the whole cluster, and a user cannot pass that name.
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
