//! The tasks: for each namespace of the scope, list, watch, and list again when the watch is lost.

use std::{collections::HashMap, sync::Arc, time::Duration};

use crate::internal::backoff::Backoff;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{Instant, MissedTickBehavior},
};

use super::{
    Timeouts,
    health::{Health, Shard},
};
use crate::{
    Access, Error, ErrorKind, Result,
    error::Signal,
    gate::{Readiness, State},
    internal::{
        client::{Items, Query, ResourceClient, Watch, WatchEnd},
        json::{cursor::Meta, event::Event},
        telemetry,
    },
};

/// A watch that ends sooner than this has not shown that it works.
const HEALTHY_WATCH: Duration = Duration::from_millis(900);

/// The table, as the task sees it. A trait object, so that the task is compiled only once.
pub(super) trait Mirror: Send + Sync {
    fn health(&self) -> &Health;
    /// A number that marks the objects of one list.
    fn begin_list(&self) -> u64;
    fn apply(&self, shard: &Shard, epoch: u64, meta: &Meta<'_>, json: &[u8]);
    fn delete(&self, shard: &Shard, meta: &Meta<'_>);
    /// The list is whole: what it lacked is gone.
    fn end_list(&self, shard: &Shard, epoch: u64);
    /// The shard is listed and watching.
    fn synced(&self, shard: &Shard);
    fn len(&self) -> usize;
    /// Whether the next delete would leave the shard empty.
    fn holds_one(&self, shard: &Shard) -> bool;
    fn stop(&self, why: &str, loud: bool);
}

pub(super) struct Source {
    pub live: ResourceClient,
    pub query: Query,
    pub timeouts: Timeouts,
    pub needs: Access,
}

/// However the task ends, even before its first poll, its gate fails.
struct StopOnDrop(Arc<dyn Mirror>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let panicked = std::thread::panicking();
        self.0.stop(
            if panicked {
                "its task panicked"
            } else {
                "its task ended"
            },
            panicked,
        );
    }
}

pub(super) fn run(source: Source, mirror: Arc<dyn Mirror>) -> impl Future<Output = ()> {
    let guard = StopOnDrop(mirror);
    async move {
        let guard = guard;
        supervise(&Arc::new(source), &guard.0).await;
    }
}

async fn supervise(source: &Arc<Source>, mirror: &Arc<dyn Mirror>) {
    let health = mirror.health();
    let mut scope_changes = health.scope_changes();
    scope_changes.mark_changed();
    let mut running: HashMap<Option<String>, (Arc<Shard>, AbortHandle)> = HashMap::new();
    // A task each: a `FuturesUnordered` wakes itself after every event, and so is polled twice.
    let mut loops = JoinSet::new();
    let period =
        (source.timeouts.staleness / 4).clamp(Duration::from_millis(50), Duration::from_secs(1));
    let mut ticks = tokio::time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(Err(ended)) = loops.join_next() => {
                if ended.is_panic() {
                    return mirror.stop("its task panicked", true);
                }
            }
            _ = scope_changes.changed() => {
                running.extract_if(|_, (shard, _)| !shard.is_active()).for_each(|(_, (_, task))| task.abort());
                for shard in health.shards() {
                    running.entry(shard.namespace().map(str::to_owned)).or_insert_with(|| {
                        let (source, mirror, own) = (source.clone(), mirror.clone(), shard.clone());
                        (shard, loops.spawn(async move { Syncer::new(&source, &*mirror, own).run().await }))
                    });
                }
            }
            _ = ticks.tick() => {
                health.expire(source.timeouts.staleness);
                telemetry::gate(health.name(), || health.readiness(None));
                telemetry::cached_objects(health.name(), || mirror.len());
            }
        }
    }
}

/// How the next try begins.
enum Next {
    List,
    /// With a watch from this resource version.
    Resume(String),
    /// With a test of the right to watch. A full list is too costly to repeat until that is granted.
    Probe(String),
}

/// What discovery says of the resource.
#[derive(PartialEq)]
enum Served {
    Presumably,
    Leaving,
    Unlisted,
}

struct Syncer<'a> {
    source: &'a Source,
    mirror: &'a dyn Mirror,
    shard: Arc<Shard>,
    next: Next,
    epoch: u64,
    backoff: Backoff,
    /// Whether the last watch ended before it had shown that it works.
    suspect: bool,
}

impl<'a> Syncer<'a> {
    fn new(source: &'a Source, mirror: &'a dyn Mirror, shard: Arc<Shard>) -> Self {
        Self {
            source,
            mirror,
            shard,
            next: Next::List,
            epoch: 0,
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(10))
                .with_jitter(),
            suspect: false,
        }
    }

    async fn run(mut self) {
        loop {
            let Err(error) = self.attempt().await else {
                continue;
            };
            let error =
                error.also_missing([self.source.needs.clone().in_scope(self.shard.namespace())]);
            self.mirror.health().trouble(&self.shard, &error);
            let mut delay = self.backoff.next_pause();
            if error.is_fatal() {
                // Someone is waiting to see their fix work, and a refusal costs the server little.
                delay = delay.min(Duration::from_millis(fastrand::u64(2000..4000)));
            }
            tokio::time::sleep(delay.max(error.retry_after().unwrap_or_default())).await;
        }
    }

    async fn attempt(&mut self) -> Result<()> {
        let shard = self.shard.clone();
        let failed = self.mirror.health().state_of(&shard) == Some(State::Failed);
        let mut version = match std::mem::replace(&mut self.next, Next::List) {
            // After a failure, a resumed watch would be "ready" while it was still catching up.
            Next::Resume(version) if !failed => version,
            Next::Probe(version) => {
                self.open(&shard, &version).await?;
                self.list().await?
            }
            Next::List | Next::Resume(_) => self.list().await?,
        };
        let mut watch = self.open(&shard, &version).await?;
        shard.touch();
        self.mirror.synced(&shard);
        self.mirror.health().force(&shard, Readiness::ready());

        let opened = Instant::now();
        let end = self.follow(&mut watch, &mut version).await;
        self.after_watch(end, version, opened.elapsed() >= HEALTHY_WATCH)
    }

    /// Applies a list as a diff, page by page. The list is consistent, so each of its objects is
    /// at least as new as the one that it replaces, even if a later page fails.
    async fn list(&mut self) -> Result<String> {
        let (mirror, shard) = (self.mirror, &*self.shard);
        if shard.was_synced() {
            telemetry::relist(mirror.health().name());
        }
        let epoch = mirror.begin_list();
        let mut empty = true;
        let items = Items {
            on_item: &mut |cursor| {
                let (meta, json) = cursor.object()?;
                mirror.apply(shard, epoch, &meta, json);
                empty = false;
                Ok(())
            },
            doubt: &|refusal| mirror.health().doubt(shard, refusal),
            own_backoff: true,
        };
        let version = self
            .source
            .live
            .list(shard.namespace(), &self.source.query, items)
            .await?;
        if empty && self.served().await == Served::Leaving {
            return Err(self.leaving());
        }
        mirror.end_list(shard, epoch);
        self.epoch = epoch;
        Ok(version)
    }

    async fn open<'s>(&mut self, shard: &'s Shard, version: &str) -> Result<Watch<'s>>
    where
        'a: 's,
    {
        let (
            Source {
                live,
                query,
                timeouts,
                ..
            },
            health,
        ) = (self.source, self.mirror.health());
        let opened = live
            .watch(shard.namespace(), query, version, timeouts.watch, &|it| {
                health.doubt(shard, it)
            })
            .await;
        opened.inspect_err(|error| {
            // Any other failure leads to a list: the server may be back from an older backup, and
            // would then accept our resource version and send nothing.
            if error.kind() == ErrorKind::Forbidden {
                self.next = Next::Probe(version.to_owned());
            } else if error.signal() == Some(Signal::Throttled) {
                self.next = Next::Resume(version.to_owned());
            }
        })
    }

    async fn follow(&self, watch: &mut Watch<'_>, version: &mut String) -> WatchEnd {
        loop {
            let meta =
                match watch.next().await {
                    Err(end) => return end,
                    Ok(Event::Applied(meta, json)) => {
                        self.mirror.apply(&self.shard, self.epoch, &meta, json);
                        meta
                    }
                    Ok(Event::Deleted(meta)) => {
                        if self.mirror.holds_one(&self.shard) {
                            match self.served().await {
                                Served::Presumably => {}
                                Served::Leaving => return WatchEnd::Failed(self.leaving()),
                                // A list will tell whether it is gone, or only hidden from us.
                                Served::Unlisted => {
                                    return WatchEnd::Failed(self.error(
                                        ErrorKind::Unavailable,
                                        "discovery does not have it",
                                    ));
                                }
                            }
                        }
                        self.mirror.delete(&self.shard, &meta);
                        meta
                    }
                    Ok(Event::Bookmark(meta)) => meta,
                    Ok(Event::Error(_)) => continue,
                };
            self.shard.touch();
            version.replace_range(.., &meta.resource_version);
        }
    }

    fn after_watch(&mut self, end: WatchEnd, version: String, lasted: bool) -> Result<()> {
        if lasted {
            self.backoff.reset();
        }
        // Two stillborn watches in a row may never deliver anything. A list does.
        let hopeless = std::mem::replace(&mut self.suspect, !lasted) && !lasted;
        if !hopeless && !matches!(end, WatchEnd::Failed(_)) {
            self.next = Next::Resume(version);
        }
        match end {
            WatchEnd::Closed if hopeless => {
                Err(self.error(ErrorKind::Unavailable, "the server ends each watch at once"))
            }
            WatchEnd::Closed => {
                self.shard.touch();
                Ok(())
            }
            WatchEnd::Broken(error) | WatchEnd::Failed(error) => Err(error),
        }
    }

    /// While a CRD is being deleted its objects go one by one, and lists answer "none" for a while.
    /// Only discovery tells that from a kind that has no objects: it withdraws the verb `create`.
    async fn served(&self) -> Served {
        let live = &self.source.live;
        // A CRD's group has a dot.
        let Some(path) = live
            .endpoint
            .group_path()
            .ok()
            .filter(|_| live.endpoint.group.contains('.'))
        else {
            return Served::Presumably;
        };
        let quick = ResourceClient {
            timeout: live.timeout.min(Duration::from_secs(2)),
            ..live.clone()
        };
        let resources = match quick.get_path::<APIResourceList>(path).await {
            Ok(discovery) => discovery.resources,
            Err(error) if error.kind() == ErrorKind::NotServed => Vec::new(),
            Err(_) => return Served::Presumably,
        };
        let Some(resource) = resources
            .iter()
            .find(|it| it.name == live.endpoint.resource)
        else {
            return Served::Unlisted;
        };
        let offers = |verb: &str| resource.verbs.iter().any(|it| it == verb);
        if offers("deletecollection") && !offers("create") && !offers("update") {
            Served::Leaving
        } else {
            Served::Presumably
        }
    }

    fn leaving(&self) -> Error {
        self.error(ErrorKind::NotServed, "not served: its CRD is being deleted")
    }

    fn error(&self, kind: ErrorKind, why: &str) -> Error {
        self.source
            .live
            .endpoint
            .call("watch", self.shard.namespace(), None)
            .error(kind, why)
    }
}
