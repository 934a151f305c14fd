//! Which reflectors watch what, and the writes that are on their way to them.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Collection, PendingWrites, Target, WriteLog, log::Entry, reply::Reply, request::WriteRequest,
};

/// The barrier of a cache's client, if it has one. It is known from the cache's first list on.
pub(crate) type RegistrySlot = Arc<OnceLock<Arc<Registry>>>;

/// The state of one barrier.
pub(crate) struct Registry {
    reflectors: Mutex<HashMap<Collection, Vec<Weak<PendingWrites>>>>,
    /// How long a watch has to deliver a write before its cache lists again.
    patience: Mutex<Duration>,
    /// Every write.
    pub all: Arc<WriteLog>,
    /// The writes that no reconcile sent from its own task.
    pub untied: Arc<WriteLog>,
}

impl Registry {
    pub(crate) fn new(patience: Duration) -> Self {
        Self {
            reflectors: Mutex::default(),
            patience: Mutex::new(patience),
            all: Arc::default(),
            untied: Arc::default(),
        }
    }

    pub(crate) fn set_patience(&self, patience: Duration) {
        *self.patience.lock() = patience;
    }

    /// Has every cache list again, and holds back all work until it has. Only that shows a new
    /// leader the writes of the last one.
    pub(crate) fn relist_all(&self) {
        let reflectors: Vec<_> = {
            let by_collection = self.reflectors.lock();
            let all = by_collection.values().flatten();
            all.filter_map(Weak::upgrade).collect()
        };
        let entry = self.entry(self.untied.clone(), "the last leader's writes".into());
        for reflector in reflectors {
            reflector.expect_relist(&entry);
        }
    }

    pub(super) fn subscribe(self: &Arc<Self>, reflector: &Arc<PendingWrites>) {
        reflector.registry().get_or_init(|| self.clone());
        let new = Arc::downgrade(reflector);
        let mut by_collection = self.reflectors.lock();
        let known = by_collection.get(reflector.collection());
        if known.is_some_and(|known| known.iter().any(|it| it.ptr_eq(&new))) {
            return;
        }
        by_collection.retain(|_, reflectors| {
            reflectors.retain(|it| it.strong_count() > 0);
            !reflectors.is_empty()
        });
        let collection = reflector.collection().clone();
        by_collection.entry(collection).or_default().push(new);
    }

    /// Notes a write that is about to be sent.
    pub(super) fn begin(self: &Arc<Self>, request: WriteRequest) -> SentWrite {
        let mut write = SentWrite {
            registry: self.clone(),
            log: WriteLog::current().unwrap_or_else(|| self.untied.clone()),
            request,
            entry: None,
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
        let cluster_wide = Collection {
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

    fn entry(&self, log: Arc<WriteLog>, what: String) -> Arc<Entry> {
        // The relist gets as long as the watch had.
        let limit = self.patience.lock().saturating_mul(2);
        Arc::new(Entry::new([self.all.clone(), log], what, limit))
    }
}

/// A write that awaits its reply. If it is dropped without one, its outcome is unknown.
pub(super) struct SentWrite {
    registry: Arc<Registry>,
    log: Arc<WriteLog>,
    pub request: WriteRequest,
    /// A write that no cache covers is in no log, so nobody waits for it.
    entry: Option<Arc<Entry>>,
    reply: Reply,
}

impl SentWrite {
    pub(super) fn is_watched(&self) -> bool {
        !self.registry.watching(&self.request).is_empty()
    }

    pub(super) fn answered(mut self, reply: Reply) {
        self.reply = reply;
    }

    fn entry(&mut self) -> Arc<Entry> {
        let new = || {
            let what = self.request.to_string();
            self.registry.entry(self.log.clone(), what)
        };
        self.entry.get_or_insert_with(new).clone()
    }
}

impl Drop for SentWrite {
    fn drop(&mut self) {
        let patience = *self.registry.patience.lock();
        let mut target: Target = self.request.target();
        if let Reply::Stored { name, .. } = &self.reply {
            target.name.get_or_insert_with(|| name.clone());
        }
        // We look again, because a cache may have begun its first list while the write was under way.
        for reflector in self.registry.watching(&self.request) {
            let entry = self.entry();
            reflector.answered(&entry, &target, &self.request, &self.reply, patience);
        }
    }
}
