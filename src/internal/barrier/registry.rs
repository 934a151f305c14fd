//! Which reflectors watch what, and the writes that are on their way to them.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    log::{LoggedWrite, Moment, WriteLog},
    pending::PendingWrites,
    reply::Reply,
    request::{ResourceCollection, WriteRequest, WriteTarget},
};

/// How long a watch has by default to deliver a write, before its cache lists again.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// How many terms of leadership are remembered. A gate may name a term for each namespace.
const REMEMBERED_TERMS: usize = 1024;

/// The state of one barrier.
#[derive(Default)]
pub(crate) struct Registry {
    reflectors: Mutex<HashMap<ResourceCollection, Vec<Weak<PendingWrites>>>>,
    /// The registry that has taken over this registry's reflectors.
    successor: OnceLock<Arc<Registry>>,
    /// The latest terms for which the caches have been told to list again.
    terms: Mutex<VecDeque<(Option<String>, u64)>>,
    /// Every write.
    pub all: Arc<WriteLog>,
    /// The writes that belong to no reconcile, by namespace. The empty name stands for the cluster.
    unscoped: Mutex<HashMap<String, Arc<WriteLog>>>,
}

impl Registry {
    /// Makes every cache list again if the term of leadership is new, because only a list is sure to show a new
    /// leader the writes of the previous leader. `namespace` is set if the term covers only that namespace.
    pub(crate) fn enter_term(&self, namespace: Option<&str>, number: u64) {
        // The lock is held throughout, so that no second caller gets past before the lists are due.
        let mut terms = self.terms.lock();
        if terms
            .iter()
            .any(|it| (it.0.as_deref(), it.1) == (namespace, number))
        {
            return;
        }
        terms.truncate(REMEMBERED_TERMS - 1);
        terms.push_front((namespace.map(str::to_owned), number));
        let reflectors: Vec<_> = self
            .reflectors
            .lock()
            .values()
            .flatten()
            .filter_map(Weak::upgrade)
            .collect();
        for reflector in reflectors {
            let log = self.unscoped_log(&reflector.collection().namespace);
            let what = format!(
                "the last leader's writes to {}",
                reflector.collection().resource
            );
            reflector.expect_relist(&self.entry(log, what, PATIENCE));
        }
    }

    /// A log with an unapplied write that was made before `moment` and outside any reconcile, in a namespace for
    /// which `matters` is true.
    pub(crate) fn unscoped_log_behind(
        &self,
        moment: Moment,
        matters: impl Fn(&str) -> bool,
    ) -> Option<Arc<WriteLog>> {
        let mut logs = self.unscoped.lock();
        // A write holds its log from before it is entered until it has been applied.
        logs.retain(|_, log| Arc::strong_count(log) > 1);
        let behind = logs.iter().filter(|(_, log)| log.has_any_before(moment));
        let behind: Vec<_> = behind
            .map(|(namespace, log)| (namespace.clone(), log.clone()))
            .collect();
        drop(logs);
        behind
            .into_iter()
            .find(|(namespace, _)| matters(namespace))
            .map(|(_, log)| log)
    }

    fn unscoped_log(&self, namespace: &str) -> Arc<WriteLog> {
        let mut logs = self.unscoped.lock();
        if logs.len() == logs.capacity() {
            logs.retain(|_, log| Arc::strong_count(log) > 1);
        }
        logs.entry(namespace.to_owned()).or_default().clone()
    }

    /// Gives the present and the future reflectors to `successor`.
    pub(crate) fn hand_over_to(&self, successor: &Arc<Self>) {
        let mut by_collection = self.reflectors.lock();
        let successor = self.successor.get_or_init(|| successor.clone());
        for reflector in by_collection
            .drain()
            .flat_map(|(_, all)| all)
            .filter_map(|it| it.upgrade())
        {
            successor.subscribe(&reflector);
        }
    }

    /// Tells `reflector` of every write from now on. It must be called before the first list.
    pub(crate) fn subscribe(&self, reflector: &Arc<PendingWrites>) {
        let new = Arc::downgrade(reflector);
        let mut by_collection = self.reflectors.lock();
        if let Some(successor) = self.successor.get() {
            return successor.subscribe(reflector);
        }
        // Stopped reflectors are removed from the map only when the map would otherwise grow.
        if by_collection.len() == by_collection.capacity() {
            by_collection.retain(|_, all| all.iter().any(|it| it.strong_count() > 0));
        }
        let collection = reflector.collection().clone();
        let all = by_collection.entry(collection).or_default();
        all.retain(|it| it.strong_count() > 0);
        all.push(new);
    }

    /// Notes a write that is about to be sent. `log` is the log of the reconcile that sends the write, if any.
    pub(crate) fn begin(
        self: &Arc<Self>,
        request: WriteRequest,
        log: Option<Arc<WriteLog>>,
        patience: Duration,
    ) -> SentWrite {
        let mut write = SentWrite {
            registry: self.clone(),
            log: log.unwrap_or_else(|| self.unscoped_log(&request.collection.namespace)),
            request,
            entry: None,
            patience,
            reply: Reply::Unknown,
        };
        let target = write.request.target();
        for reflector in self.watching(&write.request) {
            reflector.sent(&write.entry(), &target);
        }
        write
    }

    fn watching(&self, request: &WriteRequest) -> Vec<Arc<PendingWrites>> {
        let collection = &request.collection;
        let cluster_wide = ResourceCollection {
            namespace: String::new(),
            ..collection.clone()
        };
        let wider = Some(&cluster_wide).filter(|it| *it != collection);
        let by_collection = self.reflectors.lock();
        let scopes = [collection].into_iter().chain(wider);
        let reflectors = scopes.filter_map(|it| by_collection.get(it)).flatten();
        let running = reflectors.filter_map(Weak::upgrade);
        let name = request.name.as_deref();
        running.filter(|it| it.may_select(name)).collect()
    }

    fn entry(&self, log: Arc<WriteLog>, what: String, patience: Duration) -> Arc<LoggedWrite> {
        // The relist gets as long as the watch had.
        let limit = patience.saturating_mul(2);
        Arc::new(LoggedWrite::new([self.all.clone(), log], what, limit))
    }
}

/// A write that awaits its reply. If it is dropped with no reply, the outcome of the write counts as unknown.
pub(crate) struct SentWrite {
    registry: Arc<Registry>,
    log: Arc<WriteLog>,
    pub request: WriteRequest,
    /// A write that no cache covers is in no log, so nobody waits for it.
    entry: Option<Arc<LoggedWrite>>,
    reply: Reply,
    patience: Duration,
}

impl SentWrite {
    pub(crate) fn answered(mut self, reply: Reply) {
        self.reply = reply;
    }

    fn entry(&mut self) -> Arc<LoggedWrite> {
        let new = || {
            let what = self.request.to_string();
            self.registry.entry(self.log.clone(), what, self.patience)
        };
        self.entry.get_or_insert_with(new).clone()
    }
}

impl Drop for SentWrite {
    fn drop(&mut self) {
        let mut target: WriteTarget = self.request.target();
        if let Reply::Stored { name, .. } = &self.reply {
            target.name.get_or_insert_with(|| name.clone());
        }
        // The reflectors are looked up again, because a cache may have begun its first list during the write.
        for reflector in self.registry.watching(&self.request) {
            let entry = self.entry();
            reflector.answered(&entry, &target, &self.request, &self.reply, self.patience);
        }
    }
}
