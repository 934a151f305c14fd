//! The operator's open watches: whether they have caught up, and making one resource's lag.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures::future;
use kube_client::Client;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{Faults, Flow, Request};
use crate::{
    internal::{backoff::Backoff, deadline},
    testing::{
        collection::{Collection, VersionsByUid},
        yaml::text,
    },
};

/// A watch that the explorer follows.
pub(super) struct FollowedWatch {
    request: Request,
    direct: Option<Client>,
    /// The resource version up to which events have arrived from the server.
    position: u64,
    /// The UID and version of each object, as of some earlier position. It is listed when first needed.
    listed: Option<VersionsByUid>,
    /// Each object's version in its latest event. It is `None` after a delete.
    changes: HashMap<String, Option<String>>,
    /// The whole collection, selected or not, as of the last time that the watch had caught up with it.
    caught_up_with: VersionsByUid,
    /// The events that have arrived, and that the operator has not been given yet.
    queue: VecDeque<QueuedEvent>,
    /// How many changes the operator has been given since the count was last reset.
    delivered: usize,
    /// Whether a fault holds or drops its events, so that there is no use in waiting for them.
    pub has_fault: bool,
}

pub(super) struct QueuedEvent {
    pub line: Bytes,
    /// The changed object's UID. A bookmark or an error has none.
    uid: Option<String>,
    /// Whether it is a change that may give the operator work, unlike the renewal of a Lease.
    pub is_news: bool,
}

/// Each watch of `resource` stops once it has delivered `allowance` changes.
pub(super) struct Lag {
    resource: String,
    allowance: usize,
}

impl FollowedWatch {
    pub(super) fn new(request: Request, direct: Option<Client>) -> Self {
        let position = version(&request.param("resourceVersion").unwrap_or_default());
        Self {
            position,
            // A watch from no version begins with an event for each object.
            listed: (position == 0).then(VersionsByUid::new),
            changes: HashMap::new(),
            caught_up_with: VersionsByUid::new(),
            request,
            direct,
            queue: VecDeque::new(),
            delivered: 0,
            has_fault: false,
        }
    }

    pub(super) fn push(&mut self, lines: &Bytes) {
        let collection = self.request.collection();
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            let event: Value = serde_json::from_slice(line).unwrap_or_default();
            let metadata = &event["object"]["metadata"];
            let version = version(text(&metadata["resourceVersion"]));
            self.position = self.position.max(version);

            let uid = metadata["uid"].as_str().map(str::to_owned);
            if let Some(uid) = &uid {
                let remains = event["type"] != "DELETED";
                let version = remains.then(|| text(&metadata["resourceVersion"]).to_owned());
                self.changes.insert(uid.clone(), version);
            }
            let is_renewal = collection.holds_leases() && event["type"] == "MODIFIED";
            self.queue.push_back(QueuedEvent {
                line: lines.slice_ref(line),
                is_news: uid.is_some() && !is_renewal && !collection.holds_events(),
                uid,
            });
        }
    }

    pub(super) fn pop(&mut self, lag: Option<&Lag>) -> Option<QueuedEvent> {
        if !self.can_deliver(lag) {
            return None;
        }
        let event = self.queue.pop_front()?;
        self.delivered += usize::from(event.is_news);
        Some(event)
    }

    pub(super) fn backlog(&self) -> usize {
        self.queue.len()
    }

    /// The objects, as the events that have arrived show them.
    fn versions(&self) -> Option<VersionsByUid> {
        let mut versions = self.listed.clone()?;
        for (uid, version) in &self.changes {
            match version {
                Some(version) => versions.insert(uid.clone(), version.clone()),
                None => versions.remove(uid),
            };
        }
        Some(versions)
    }

    /// Whether the events that have arrived account for every change up to `whole`, which is a list
    /// with no selector. A change of an object that the watch does not select is not accounted for.
    fn accounts_for(&self, whole: &VersionsByUid) -> bool {
        let has_arrived = |(uid, now): (&String, &String)| {
            version(now) <= self.position || self.caught_up_with.get(uid) == Some(now)
        };
        let unchanged = self
            .caught_up_with
            .keys()
            .filter(|uid| !self.changes.contains_key(*uid));
        let changed = self.changes.iter().filter(|(_, version)| version.is_some());
        let mut known = unchanged.chain(changed.map(|(uid, _)| uid));
        whole.iter().all(has_arrived) && known.all(|uid| whole.contains_key(uid))
    }

    fn can_deliver(&self, lag: Option<&Lag>) -> bool {
        let Some(next) = self.queue.front() else {
            return false;
        };
        match lag {
            Some(lag) if next.is_news && self.is_of(lag) => self.delivered < lag.allowance,
            _ => true,
        }
    }

    fn is_of(&self, lag: &Lag) -> bool {
        self.request.resource() == lag.resource
    }

    /// Leaves only each object's last event, which is all that a new list would show of it.
    fn coalesce(&mut self) {
        let mut last = HashMap::new();
        for (index, event) in self.queue.iter().enumerate() {
            last.insert(event.uid.clone(), index);
        }
        let mut never_added = HashSet::new();
        for (index, mut event) in std::mem::take(&mut self.queue).into_iter().enumerate() {
            let mut json: Value = serde_json::from_slice(&event.line).unwrap_or_default();
            if event.uid.is_some() && last[&event.uid] != index {
                if json["type"] == "ADDED" {
                    never_added.insert(event.uid);
                }
                continue;
            }
            // The stream stays one that a server could send: an object's first event adds it.
            if never_added.contains(&event.uid) {
                if json["type"] == "DELETED" {
                    continue;
                }
                json["type"] = "ADDED".into();
                event.line = format!("{json}\n").into();
            }
            self.queue.push_back(event);
        }
    }
}

impl Faults {
    /// Makes each watch of `resource` stop after `allowance` more changes.
    pub(in crate::testing) fn start_lag(&self, resource: &str, allowance: usize) {
        self.take_event_counts();
        self.state.lock().lag = Some(Lag {
            resource: resource.to_owned(),
            allowance,
        });
    }

    /// Names the resources of which no event is expected, so that their watches need no checking.
    pub(in crate::testing) fn set_silent(&self, resources: Vec<String>) {
        self.state.lock().silent = resources;
    }

    pub(in crate::testing) fn is_lagging(&self) -> bool {
        self.state.lock().lag.is_some()
    }

    /// The most events that any lagging watch keeps back.
    pub(in crate::testing) fn backlog(&self) -> usize {
        let mut longest = 0;
        self.each_lagging(|watch| longest = longest.max(watch.backlog()));
        longest
    }

    /// Lets each lagging watch deliver one more change.
    pub(in crate::testing) fn release_one(&self) {
        let mut state = self.state.lock();
        if let Some(lag) = &mut state.lag {
            lag.allowance += 1;
        }
        state.activity.note();
        state.wake_bodies();
    }

    /// Drops every event that is kept back, but for each object's last.
    pub(in crate::testing) fn coalesce_backlog(&self) {
        self.each_lagging(FollowedWatch::coalesce);
    }

    pub(in crate::testing) fn end_lag(&self) {
        let mut state = self.state.lock();
        state.lag = None;
        state.activity.note();
        state.wake_bodies();
    }

    /// For each resource, the most changes that one of its watches delivered since the last call.
    pub(in crate::testing) fn take_event_counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for flow in self.state.lock().open_bodies() {
            if let Some(watch) = &mut flow.lock().watch {
                let count = counts.entry(watch.request.resource().to_owned());
                let count = count.or_insert(0);
                *count = watch.delivered.max(*count);
                watch.delivered = 0;
            }
        }
        counts
    }

    /// Waits until each open watch has passed on every change that the server has made so far, but
    /// for those that a fault or a lag keeps back. It gives up at `end`.
    ///
    /// `listed` has whole collections that the caller has just read. They often save a request.
    pub(in crate::testing) async fn catch_up(
        &self,
        end: Instant,
        listed: &BTreeMap<Collection, VersionsByUid>,
    ) {
        let bodies = self.state.lock().bodies.clone();
        let waits = bodies
            .into_iter()
            .map(|flow| self.catch_up_one(flow, listed));
        deadline::before(end, future::join_all(waits)).await;
    }

    async fn catch_up_one(
        &self,
        flow: Weak<Mutex<Flow>>,
        listed: &BTreeMap<Collection, VersionsByUid>,
    ) -> Option<()> {
        let collection = with_watch(&flow, |it| it.request.collection())?;
        let whole = listed.get(&collection);
        let has_caught_up = match whole {
            Some(whole) => with_watch(&flow, |watch| watch.accounts_for(whole))?,
            None => self.state.lock().silent.contains(&collection.resource),
        };
        if !has_caught_up {
            Self::wait_for_events(&flow).await?;
        }
        if let Some(whole) = whole {
            flow.upgrade()?
                .lock()
                .watch
                .as_mut()?
                .caught_up_with
                .clone_from(whole);
        }
        // The events have arrived, but the operator may not have taken them all yet.
        while self.can_deliver(&flow)? {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Some(())
    }

    /// A watch gets no event that says "you are up to date". So this lists its collection: nothing
    /// is on its way if the list is the same as what the watch's events have shown.
    ///
    /// It gives `None` where there is nothing to wait for or no way to tell, as for a watch that
    /// has closed or a list that is refused.
    async fn wait_for_events(flow: &Weak<Mutex<Flow>>) -> Option<()> {
        let (request, direct) = with_watch(flow, |it| (it.request.clone(), it.direct.clone()))?;
        let client = direct?;
        let collection = request.collection();
        let selectors = request.selectors().join("&");
        let now = collection.list_metadata(&client, &selectors).await.ok()?;
        let target = version(text(&now.metadata["resourceVersion"]));

        let now = now.versions();

        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(100));
        loop {
            let (position, seen) = with_watch(flow, |it| (it.position, it.versions()))?;
            if position >= target || seen.as_ref() == Some(&now) {
                return Some(());
            }
            if seen.is_some() {
                tokio::time::sleep(backoff.next_pause()).await;
                continue;
            }
            let query =
                format!("{selectors}&resourceVersionMatch=Exact&resourceVersion={position}");
            let then = collection.list_metadata(&client, &query).await.ok()?;
            flow.upgrade()?.lock().watch.as_mut()?.listed = Some(then.versions());
        }
    }

    fn can_deliver(&self, flow: &Weak<Mutex<Flow>>) -> Option<bool> {
        let state = self.state.lock();
        with_watch(flow, |watch| watch.can_deliver(state.lag.as_ref()))
    }

    fn each_lagging(&self, mut visit: impl FnMut(&mut FollowedWatch)) {
        let state = self.state.lock();
        let Some(lag) = &state.lag else {
            return;
        };
        for flow in state.open_bodies() {
            if let Some(watch) = flow.lock().watch.as_mut().filter(|it| it.is_of(lag)) {
                visit(watch);
            }
        }
    }
}

/// Reads from a watch that is still open, and that no fault holds.
fn with_watch<T>(flow: &Weak<Mutex<Flow>>, read: impl FnOnce(&FollowedWatch) -> T) -> Option<T> {
    let flow: Arc<_> = flow.upgrade()?;
    let flow = flow.lock();
    flow.watch.as_ref().filter(|it| !it.has_fault).map(read)
}

/// The versions of an API server on etcd are numbers. Anything else counts as unknown, or zero.
fn version(text: &str) -> u64 {
    text.parse().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn coalescing_leaves_a_stream_that_a_server_could_send() {
        let uri = "/api/v1/pods?watch=true".parse().unwrap();
        let mut watch = FollowedWatch::new(Request::parse(&http::Method::GET, &uri), None);
        for (version, (kind, uid)) in [
            ("MODIFIED", "old"),
            ("ADDED", "new"),
            ("ADDED", "brief"),
            ("DELETED", "old"),
            ("MODIFIED", "new"),
            ("DELETED", "brief"),
        ]
        .into_iter()
        .enumerate()
        {
            let metadata = json!({"uid": uid, "resourceVersion": version.to_string()});
            let event = json!({"type": kind, "object": {"metadata": metadata}});
            watch.push(&format!("{event}\n").into());
        }
        watch.coalesce();

        let mut left = Vec::new();
        while let Some(event) = watch.pop(None) {
            let event: Value = serde_json::from_slice(&event.line).unwrap();
            let version = text(&event["object"]["metadata"]["resourceVersion"]);
            left.push(format!("{} at {version}", text(&event["type"])));
        }
        assert_eq!(left, ["DELETED at 3", "ADDED at 4"]);
    }
}
