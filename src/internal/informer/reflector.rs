//! Lists one namespace, watches it, and lists again when the watch is lost.
//!
//! Each attempt takes these steps, in `attempt`:
//!
//! 1. Unless the last watch is resumed, admit the informers that have joined (`members.rs`). They need a list.
//! 2. If the server rejected the last watch, test whether a watch opens, because a list is costly.
//! 3. List, unless the last watch can be resumed, and apply the list as a diff.
//! 4. Open a watch. The members' gates open with it.
//! 5. Apply events until the watch ends. Meanwhile, if the watch does not deliver a write of this process, list the
//!    written object (`partial_list.rs`).
//!
//! After a failed attempt, `back_off` tells the members and waits.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    discovery::{self, Served},
    members::{Members, next_epoch},
    partial_list::PartialLists,
    settings::WatchStyle,
    source::WatchSource,
    store::Store,
};
use crate::{
    Error, ErrorKind, Result,
    error::Signal,
    gate::{Readiness, State, settle},
    internal::{
        backoff::Backoff,
        barrier::{NeededList, PendingWrites, ResourceCollection, Selector, WriteTarget},
        client::{Items, ResourceClient, Watch, WatchEnd},
        json::event::WatchEvent,
        telemetry,
    },
};

/// A watch that ends sooner than this has not shown that it works.
const HEALTHY_WATCH: Duration = Duration::from_millis(900);

/// A server may accept a watch, and then reject it in the first event. A probe waits this long for that event.
const PROBE: Duration = Duration::from_millis(50);

/// The pause after a failed list that was meant to bring in a write of this process.
const SETTLE_PAUSE: Duration = Duration::from_secs(1);

/// How long the first list waits for the first attempt to take the operator's Lease.
const FIRST_CAMPAIGN: Duration = Duration::from_secs(2);
/// How long a new leader waits for a cache whose lists fail. After that, the cache counts as failed.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(3);

/// The longest pause between two checks for an optional kind that is not served.
const LOOK_FOR_KIND: Duration = Duration::from_secs(10);

/// How the next attempt begins.
#[derive(Clone, Copy, PartialEq)]
enum NextAttempt {
    List,
    /// Watch from the version that the table has reached.
    Resume,
    /// Test whether a watch opens. A list is too costly to repeat until a watch works.
    Probe,
}

pub(super) struct Reflector {
    source: Arc<WatchSource>,
    members: Arc<Members>,
    /// The empty string stands for the whole cluster.
    namespace: Arc<str>,
    next: NextAttempt,
    /// The resource version that the table has reached.
    version: String,
    /// The number of the last list.
    epoch: u32,
    /// This process's own writes that the table does not show yet.
    writes: Arc<PendingWrites>,
    partial_lists: PartialLists,
    backoff: Backoff,
    /// Whether a watch has worked since the last list.
    has_watched: bool,
    /// Whether the last watch ended at once or went silent.
    last_watch_failed: bool,
    /// Whether the headers of a watch have ever been late. Some proxies hold them until the first event.
    headers_may_be_held: bool,
}

/// However the task ends, even before its first poll, the gates of the remaining members fail.
impl Drop for Reflector {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.members.stop("its task panicked", true);
        } else {
            self.members.stop("its task ended", false);
        }
    }
}

impl Reflector {
    pub(super) fn new(source: Arc<WatchSource>, members: Arc<Members>, namespace: String) -> Self {
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        let collection = ResourceCollection {
            group: source.api.endpoint.group.clone(),
            resource: source.api.endpoint.resource.clone(),
            namespace: namespace.clone(),
        };
        let tables = members.clone();
        let selector = Selector {
            is_set: source.query.has_selector(),
            labels: source.query.labels.clone(),
            only_name: source.query.only_name(),
        };
        let writes = PendingWrites::new(collection, selector, move |namespace, name| {
            tables.version(namespace, name)
        });
        Self {
            source,
            members,
            namespace: namespace.into(),
            writes: Arc::new(writes),
            partial_lists: PartialLists::default(),
            next: NextAttempt::List,
            version: String::new(),
            epoch: 0,
            backoff: backoff.with_jitter(),
            has_watched: false,
            last_watch_failed: false,
            headers_may_be_held: false,
        }
    }

    pub(super) async fn run(mut self) {
        // Wait briefly for the Lease. A list made before this process became the leader would have to be repeated.
        let context = &self.source.api.context;
        settle(context, scope(&self.namespace), FIRST_CAMPAIGN).await;
        context.barrier().subscribe(&self.writes);
        loop {
            match self.attempt().await {
                Ok(()) => {}
                Err(error) if self.source.is_optional && error.kind() == ErrorKind::NotServed => {
                    self.be_absent().await
                }
                Err(error) => self.back_off(error).await,
            }
        }
    }

    /// Empties the table, opens the gate, and waits before the kind is looked for again.
    async fn be_absent(&mut self) {
        let (began, epoch) = (self.writes.begin_list(), next_epoch());
        self.members.each(|store, handle| {
            store.note_served(handle, false);
            store.end_list(handle, &WriteTarget::namespace(&self.namespace), epoch);
            handle.note_contact();
        });
        self.writes.relisted(began, "");
        self.open_gates();
        self.next = NextAttempt::List;
        let pause = self.backoff.next_pause().min(LOOK_FOR_KIND);
        self.rest(pause, true).await;
    }

    async fn back_off(&mut self, error: Error) {
        let is_takeover_overdue = !error.is_fatal()
            && self
                .writes
                .takeover_overdue()
                .is_some_and(|it| it >= TAKEOVER_PATIENCE);
        self.members.each(|store, handle| {
            let health = store.health();
            let needs = health.needs().clone().in_scope(handle.namespace());
            let error = self.explain_denial(store, error.clone().only_missing(vec![needs]));
            health.note_failure(handle, &error);
            health.expire(handle, self.source.timeouts.staleness);
            if is_takeover_overdue {
                let why = "the cache may lack the last leader's writes";
                health.set(handle, Readiness::failed(error.recast(error.kind(), why)));
            }
        });
        if self.members.states().iter().all(|it| *it == State::Failed) {
            self.writes.close();
        }

        let mut pause = self.backoff.next_pause();
        if error.is_fatal() {
            // Someone may be waiting to see their RBAC change work, and a rejected request costs the server little.
            pause = pause.min(Duration::from_millis(fastrand::u64(2000..4000)));
        }
        let asked = error.retry_after().unwrap_or_default();
        if !asked.is_zero() {
            tokio::time::sleep(asked).await;
        }
        self.rest(pause.saturating_sub(asked), error.is_fatal())
            .await;
    }

    /// Waits before the next attempt. A new member ends the wait, because that member has no state to report yet.
    async fn rest(&mut self, pause: Duration, is_rate_limited: bool) {
        let wait = async {
            tokio::time::sleep(pause).await;
            if is_rate_limited {
                self.source.rate_limit.wait_for_retry().await;
            }
        };
        tokio::select! {
            () = wait => {}
            () = self.members.joining() => if self.next == NextAttempt::Resume {
                self.next = NextAttempt::List;
            }
        }
    }

    /// Explains a 403 that is caused by the deletion of a namespace. The deletion removes the operator's Role, and
    /// then waits for the operator's finalizer.
    fn explain_denial(&self, store: &dyn Store, error: Error) -> Error {
        let ResourceClient {
            endpoint, context, ..
        } = &self.source.api;
        let Some(namespace) = scope(&self.namespace)
            .filter(|_| !error.missing_access().is_empty() && context.has_finalizers())
        else {
            return error;
        };
        let is_held_by_us = !context.finalizers(&endpoint.to_string()).is_empty();
        let Some(names) = store.all_terminating(namespace).filter(|_| is_held_by_us) else {
            return error.with_namespace_advice();
        };
        let why = format!(
            "the namespace {namespace:?} seems to be being deleted, and the operator's Role has \
             gone with it while its {endpoint} wait for a finalizer. No Role can be created \
             there, so the manifest is for the whole cluster. Once the namespace has gone, delete \
             what the manifest made, and stop watching the namespace"
        );
        let mut least = vec![endpoint.access(&["list", "watch"])];
        let finalize = endpoint.access(&["get", "patch"]);
        match self.source.query.labels.is_empty() {
            true => least.extend(names.into_iter().map(|name| finalize.clone().named(name))),
            // An object that has left the selector may wait for the finalizer too, and its name is not known here.
            false => least.push(finalize),
        }
        error
            .prefixed(&why)
            .only_missing(least)
            .with_signal(Signal::NamespaceDeleted)
    }

    async fn attempt(&mut self) -> Result<()> {
        // After a failure, a resumed watch would be "ready" while it was still catching up.
        if self.next == NextAttempt::Resume && self.state() == State::Failed {
            self.next = NextAttempt::Probe;
        }
        if self.next != NextAttempt::Resume {
            self.members.admit();
        }
        if self.next == NextAttempt::Probe {
            self.probe().await?;
            self.next = NextAttempt::List;
        }
        if self.next == NextAttempt::List {
            let source = self.source.clone();
            source.rate_limit.list(self.list()).await?;
            self.next = NextAttempt::Resume;
        }

        let (source, namespace) = (self.source.clone(), self.namespace.clone());
        let sent = Instant::now();
        let opened = self.open(&source, &namespace).await;
        let mut watch = opened.inspect_err(|error| self.next = self.after_rejection(error))?;
        if self.state() == State::Failed {
            source.rate_limit.note_recovery();
        }
        self.open_gates();
        let end = self.follow(&mut watch).await;
        self.after_watch(end, sent.elapsed() >= HEALTHY_WATCH)
    }

    fn open_gates(&self) {
        self.members.each(|store, handle| {
            store.synced(handle);
            store.health().set(handle, Readiness::ready());
        });
    }

    fn note_access_retry(&self, error: &Error) {
        self.members
            .each(|store, handle| store.health().note_access_retry(handle, error));
    }

    /// Applies a list as a diff, page by page. The list is consistent, so each listed object is at least as new as
    /// the cached version that it replaces, even if a later page fails.
    async fn list(&mut self) -> Result<()> {
        let Self {
            source,
            members,
            namespace,
            ..
        } = &*self;
        members.each(|store, handle| {
            if handle.was_synced() {
                telemetry::relist(store.health().name());
            }
        });
        let (began, epoch) = (self.writes.begin_list(), next_epoch());
        let mut is_empty = true;
        let items = Items {
            on_item: &mut |cursor| {
                let (meta, json) = cursor.object()?;
                members.each(|store, handle| store.apply(handle, epoch, &meta, json));
                is_empty = false;
                Ok(())
            },
            on_retry: &|error| self.note_access_retry(error),
            own_backoff: true,
        };
        let version = source
            .api
            .list(scope(namespace), &source.query, items)
            .await?;
        if is_empty && discovery::served(&source.api).await == Served::BeingDeleted {
            return Err(self.being_deleted());
        }
        members.each(|store, handle| {
            store.end_list(handle, &WriteTarget::namespace(namespace), epoch);
            store.note_served(handle, true);
            handle.note_progress(&version);
        });
        self.writes.relisted(began, &version);
        self.partial_lists = PartialLists::default();
        self.version = version;
        self.epoch = epoch;
        self.has_watched = false;
        Ok(())
    }

    /// `Ok` if a watch would work, given a version that has not expired.
    async fn probe(&mut self) -> Result<()> {
        let rejection = match self.open(&self.source, &self.namespace).await {
            Err(error) => error,
            Ok(mut watch) => match tokio::time::timeout(PROBE, watch.next()).await {
                Ok(Err(WatchEnd::Failed(error))) if is_rejection(&error) => error,
                _ => return Ok(()),
            },
        };
        match rejection.signal() {
            Some(Signal::Expired) => Ok(()),
            _ => Err(rejection),
        }
    }

    async fn open<'a>(&self, source: &'a WatchSource, namespace: &'a str) -> Result<Watch<'a>> {
        let style = match self.state() {
            _ if !self.headers_may_be_held => WatchStyle::Plain,
            State::Ready => WatchStyle::Patient,
            // The end of a watch pushes its headers through, so a short one opens the gate soon.
            _ => WatchStyle::Short,
        };
        let times = source.timeouts.of_watch(style);
        let on_retry = |error: &Error| self.note_access_retry(error);
        let WatchSource { api, query, .. } = source;
        api.watch(scope(namespace), query, &self.version, times, &on_retry)
            .await
    }

    fn after_rejection(&mut self, error: &Error) -> NextAttempt {
        match error.signal() {
            Some(Signal::Expired) => return NextAttempt::List,
            Some(Signal::Throttled) => return NextAttempt::Resume,
            _ => {}
        }
        if error.kind() == ErrorKind::Timeout && !self.headers_may_be_held {
            self.headers_may_be_held = true;
            return NextAttempt::Resume;
        }
        // From here on the watch is not resumed: the server may be back from an older backup, and
        // would then accept our resource version and send nothing.
        if self.has_watched && !error.is_fatal() {
            NextAttempt::List
        } else {
            NextAttempt::Probe
        }
    }

    /// Applies events until the watch ends. Meanwhile it lists the writes of this process that the watch does not
    /// deliver.
    async fn follow(&mut self, watch: &mut Watch<'_>) -> WatchEnd {
        let writes = self.writes.clone();
        let due_after = |pause: Duration| {
            let writes = &writes;
            async move {
                tokio::time::sleep(pause).await;
                writes.due().await
            }
        };
        let mut next_due = pin!(due_after(Duration::ZERO));
        let (members, source, namespace) = (
            self.members.clone(),
            self.source.clone(),
            self.namespace.clone(),
        );
        let mut joining = pin!(members.admissible(&source, scope(&namespace)));
        loop {
            let due = tokio::select! {
                biased;
                () = &mut joining => return WatchEnd::Idle,
                event = watch.next() => {
                    let applied = match event {
                        Ok(event) => self.apply(event).await,
                        Err(end) => return end,
                    };
                    match applied {
                        Ok(()) => continue,
                        Err(error) => return WatchEnd::Failed(error),
                    }
                }
                due = &mut next_due => due,
            };
            let pause = match self.settle(due).await {
                Ok(true) => Duration::ZERO,
                Ok(false) => return WatchEnd::Idle,
                Err(error) => {
                    tracing::debug!(%error, "cannot read back a write");
                    SETTLE_PAUSE.max(error.retry_after().unwrap_or_default())
                }
            };
            next_due.set(due_after(pause));
        }
    }

    async fn apply(&mut self, event: WatchEvent<'_>) -> Result<()> {
        let is_delete = matches!(event, WatchEvent::Deleted(_));
        let (WatchEvent::Applied(meta, _) | WatchEvent::Deleted(meta) | WatchEvent::Bookmark(meta)) =
            &event
        else {
            return Ok(());
        };
        if !self.partial_lists.has_passed(meta) {
            if let WatchEvent::Applied(_, json) = &event {
                self.members
                    .each(|store, handle| store.apply(handle, self.epoch, meta, json));
            } else if is_delete {
                self.check_still_served().await?;
                self.members
                    .each(|store, handle| store.delete(handle, meta));
            }
        }
        if !meta.resource_version.is_empty() {
            self.version.replace_range(.., &meta.resource_version);
        }
        // This comes after the table has changed, since it lets reconciles start.
        self.members
            .each(|_, handle| handle.note_progress(&self.version));
        self.writes.applied(meta, is_delete);
        self.has_watched = true;
        Ok(())
    }

    /// Makes the partial lists that are due. Returns false if the whole collection must be listed again.
    async fn settle(&mut self, due: NeededList) -> Result<bool> {
        let NeededList::Lists(targets) = due else {
            return Ok(false);
        };
        for target in &targets {
            let began = self.writes.begin_list();
            let listed =
                self.partial_lists
                    .list(&self.source, &self.members, target, &self.version);
            if !listed.await? {
                return Ok(false);
            }
            self.writes.listed(began, target);
        }
        Ok(true)
    }

    /// Before the last object is removed from the table, checks whether the CRD is being deleted.
    async fn check_still_served(&self) -> Result<()> {
        if self.members.ask(|store, handle| store.holds_one(handle)) != Some(true) {
            return Ok(());
        }
        match discovery::served(&self.source.api).await {
            Served::Presumably => Ok(()),
            Served::BeingDeleted => Err(self.being_deleted()),
            // A list will show whether the resource is gone, or only hidden from discovery.
            Served::Unlisted => {
                Err(self.error(ErrorKind::Unavailable, "discovery does not have it"))
            }
        }
    }

    fn after_watch(&mut self, end: WatchEnd, has_lasted: bool) -> Result<()> {
        if has_lasted {
            self.backoff.reset();
            self.has_watched = true;
        }
        // After two failed watches in a row, watches may never deliver anything, so the next attempt lists.
        let has_failed = !has_lasted || matches!(end, WatchEnd::Silent(_));
        let has_failed_twice = has_failed && self.last_watch_failed;
        self.last_watch_failed = has_failed;
        self.next = match &end {
            WatchEnd::Failed(error) if is_rejection(error) => self.after_rejection(error),
            WatchEnd::Failed(_) | WatchEnd::Idle => NextAttempt::List,
            _ if has_failed_twice => NextAttempt::List,
            _ => NextAttempt::Resume,
        };
        match end {
            WatchEnd::Closed if has_failed_twice => {
                Err(self.error(ErrorKind::Unavailable, "the server ends each watch at once"))
            }
            WatchEnd::Closed => {
                self.members.each(|_, handle| handle.note_contact());
                Ok(())
            }
            WatchEnd::Idle => Ok(()),
            WatchEnd::Silent(error) | WatchEnd::Broken(error) | WatchEnd::Failed(error) => {
                Err(error)
            }
        }
    }

    /// The worst state of any member.
    fn state(&self) -> State {
        State::worst(self.members.states().into_iter())
    }

    fn being_deleted(&self) -> Error {
        self.error(ErrorKind::NotServed, "not served: its CRD is being deleted")
    }

    fn error(&self, kind: ErrorKind, why: &str) -> Error {
        let endpoint = &self.source.api.endpoint;
        endpoint
            .call("watch", scope(&self.namespace), None)
            .error(kind, why)
    }
}

/// `None` for the whole cluster.
fn scope(namespace: &str) -> Option<&str> {
    Some(namespace).filter(|it| !it.is_empty())
}

/// Whether an error in the body of a watch is a rejection, which a new list would not cure.
fn is_rejection(error: &Error) -> bool {
    error.is_fatal() || error.signal() == Some(Signal::Throttled)
}
