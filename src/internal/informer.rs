//! The list/watch machinery behind every cache. What it keeps of each object is up to a [`EventHandler`].

mod delta_queue;
mod health;
mod settings;
mod sync;
mod table;

use std::{collections::BTreeSet, sync::Arc};

use futures::{
    Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::task::AbortHandle;

pub use self::settings::Timeouts;
pub(crate) use self::{
    delta_queue::Delta,
    settings::{Settings, common_settings, namespace_set},
    table::{EventHandler, Key, Spaces, Table},
};
use self::{
    health::{Health, Shard},
    sync::{Mirror, Source},
};
use crate::{
    Access, Error, ErrorKind, ReadinessGate, Result,
    gate::{Readiness, next_change, settle},
    internal::{client::ResourceClient, deadline, json::cursor::Meta},
};

/// Turns an object's bytes into what is kept of it. It runs outside every lock.
pub(crate) type Decode<V> = Box<dyn Fn(&Meta<'_>, &[u8]) -> Result<V, String> + Send + Sync>;

/// A handle to a running list/watch task. Dropping the last one stops the task.
pub(crate) struct Informer<S: EventHandler> {
    shared: Arc<Shared<S>>,
    _owner: Arc<Owner<S>>,
}

struct Shared<S: EventHandler> {
    /// Locked before the health, where both are.
    table: RwLock<Table<S>>,
    health: Health,
    decode: Decode<S::Value>,
    /// The resource, for messages.
    resource: String,
    /// The rights that each namespace of the scope needs.
    needs: Access,
}

struct Owner<S: EventHandler> {
    shared: Arc<Shared<S>>,
    task: Option<AbortHandle>,
}

impl<S: EventHandler> Drop for Owner<S> {
    fn drop(&mut self) {
        self.shared.stop("its last handle was dropped", false);
        self.task.iter().for_each(AbortHandle::abort);
    }
}

impl<S: EventHandler> Clone for Informer<S> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            _owner: self._owner.clone(),
        }
    }
}

impl<S: EventHandler> Informer<S> {
    /// Starts the task. With no `live`, nothing is started and the caller feeds the table.
    pub(crate) fn start(
        live: Option<ResourceClient>,
        needs: Access,
        settings: Settings,
        handler: S,
        decode: Decode<S::Value>,
    ) -> Self {
        let resource = live.as_ref().map_or_else(
            || needs.resource().to_owned(),
            |live| live.endpoint.to_string(),
        );
        let health = Health::new(settings.name.clone().unwrap_or_else(|| resource.clone()));
        let table = RwLock::new(Table::new(handler));
        let shared = Arc::new(Shared {
            table,
            health,
            decode,
            resource,
            needs: needs.clone(),
        });

        let scope = settings.scope();
        shared
            .health
            .set_scope(scope.as_ref().map_or(BTreeSet::new(), Clone::clone));
        let runtime = tokio::runtime::Handle::try_current();
        let task = match (scope, live, runtime) {
            (Err(error), ..) => shared.refuse(error),
            (_, None, _) => None,
            (_, _, Err(_)) => shared.refuse(Error::invalid(
                "a cache must be started inside a tokio runtime",
            )),
            (_, Some(live), Ok(runtime)) => {
                let source = Source {
                    live,
                    query: settings.query,
                    timeouts: settings.timeouts,
                    needs,
                };
                Some(
                    runtime
                        .spawn(sync::run(source, shared.clone()))
                        .abort_handle(),
                )
            }
        };
        Self {
            _owner: Arc::new(Owner {
                shared: shared.clone(),
                task,
            }),
            shared,
        }
    }

    /// The table, if it can be trusted for `namespace`, or for the whole scope.
    pub(crate) fn read(&self, namespace: Option<&str>) -> Result<RwLockReadGuard<'_, Table<S>>> {
        let table = self.shared.table.read();
        self.shared.health.check(namespace).map(|()| table)
    }

    /// The table, whatever its state.
    pub(crate) fn peek(&self) -> RwLockReadGuard<'_, Table<S>> {
        self.shared.table.read()
    }

    pub(crate) fn edit<T>(&self, edit: impl FnOnce(&mut Table<S>) -> T) -> T {
        edit(&mut self.shared.table.write())
    }

    /// `Ok` if `namespace` is in scope, and the input that the informer was built from is valid.
    pub(crate) fn check_scope(&self, namespace: &str) -> Result<()> {
        self.shared.health.check_scope(namespace)
    }

    pub(crate) fn covers(&self, namespace: &str) -> bool {
        self.shared.health.covers(namespace)
    }

    pub(crate) fn set_namespaces(
        &self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let namespaces = namespace_set(namespaces.into_iter().map(Into::into))?;
        let mut table = self.shared.table.write();
        self.shared.health.check_running()?;
        table.retain_namespaces(&namespaces);
        table.complete_if(self.shared.health.would_be_whole(&namespaces));
        self.shared.health.set_scope(namespaces);
        Ok(())
    }

    /// `access`, in each namespace of the scope.
    pub(crate) fn scoped(&self, access: &Access) -> Vec<Access> {
        self.shared
            .health
            .shards()
            .iter()
            .map(|shard| access.clone().in_scope(shard.namespace()))
            .collect()
    }

    /// Waits until `end` for every namespace to sync or fail. One that has failed hides from the
    /// gate as a whole that others still sync.
    pub(crate) async fn settle_each(&self, end: tokio::time::Instant) {
        if self.shared.health.check(None).is_err() {
            for shard in self.shared.health.shards() {
                settle(self, shard.namespace(), deadline::left(end)).await;
            }
        }
    }

    /// `access`, where the scope needs it for `namespace`: there, or cluster-wide.
    pub(crate) fn scoped_to(&self, access: &Access, namespace: &str) -> Vec<Access> {
        let mut scoped = self.scoped(access);
        scoped.retain(|it| it.namespace().is_none_or(|it| it == namespace));
        scoped
    }

    pub(crate) fn required_access(&self) -> Vec<Access> {
        self.scoped(&self.shared.needs)
    }

    /// Changes from now on, after all present objects if `replay`.
    pub(crate) fn subscribe(
        &self,
        replay: bool,
    ) -> impl Stream<Item = Delta<S::Value>> + Send + Unpin + use<S> {
        self.shared.table.write().subscribe(replay)
    }

    /// The present state, then each change. It ends after the task has stopped.
    pub(crate) fn states(&self) -> BoxStream<'static, Readiness> {
        let step = |(shared, last): (Arc<Shared<S>>, Option<Readiness>)| async move {
            loop {
                let changed = next_change(shared.health.changes());
                let stopped = shared.health.check_running().is_err();
                let now = shared.health.readiness(None);
                if !last.as_ref().is_some_and(|last| last.same_as(&now)) {
                    return Some((now.clone(), (shared, Some(now))));
                }
                if stopped {
                    return None;
                }
                changed.await;
            }
        };
        stream::unfold((self.shared.clone(), None), step).boxed()
    }

    pub(crate) fn name(&self) -> &str {
        self.shared.health.name()
    }

    /// Plays the server, for an informer that has none.
    #[cfg(feature = "testing")]
    pub(crate) fn inject(&self, meta: &Meta<'_>, json: &[u8], deleted: bool) {
        let shards = self.shared.health.shards();
        for shard in shards
            .iter()
            .filter(|shard| shard.namespace().is_none_or(|it| it == meta.namespace))
        {
            if deleted {
                self.shared.delete(shard, meta)
            } else {
                self.shared.apply(shard, 0, meta, json)
            }
        }
    }

    /// Plays the server's health, for an informer that has no server.
    #[cfg(feature = "testing")]
    pub(crate) fn inject_readiness(&self, readiness: &Readiness) {
        for shard in self.shared.health.shards() {
            if readiness.state().is_open() {
                self.shared.synced(&shard);
            }
            self.shared.health.force(&shard, readiness.clone());
        }
    }
}

impl<S: EventHandler> ReadinessGate for Informer<S> {
    fn readiness(&self) -> Readiness {
        self.shared.health.readiness(None)
    }

    fn readiness_in(&self, namespace: &str) -> Readiness {
        // A gate has nothing against a namespace that it does not watch.
        self.shared.health.readiness(Some(namespace))
    }

    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        next_change(self.shared.health.changes())
    }
}

impl<S: EventHandler> Shared<S> {
    fn refuse(&self, error: Error) -> Option<AbortHandle> {
        self.health.end(error, true);
        self.table.write().close();
        None
    }

    fn value(&self, meta: &Meta<'_>, json: &[u8]) -> Result<S::Value> {
        (self.decode)(meta, json).map_err(|why| {
            let key = Key::new(&meta.namespace, &meta.name);
            Error::invalid(format!(
                "{} \"{key}\" exists, but does not decode: {why}",
                self.resource
            ))
        })
    }
}

impl<S: EventHandler> Mirror for Shared<S> {
    fn health(&self) -> &Health {
        &self.health
    }

    fn begin_list(&self) -> u64 {
        self.table.write().next_epoch()
    }

    fn apply(&self, shard: &Shard, epoch: u64, meta: &Meta<'_>, json: &[u8]) {
        let table = self.table.read();
        // A shard that has left may still be running, and must not mark its successor's objects. The
        // rest is what makes a relist cheap: an unchanged object is not decoded again.
        if !shard.is_active() || table.confirm(meta, epoch) {
            return;
        }
        drop(table);
        let value = self.value(meta, json);
        if let Err(error) = &value {
            tracing::warn!(
                gate = self.health.name(),
                error = error.message(),
                "an object cannot be read"
            );
        }
        let mut table = self.table.write();
        if shard.is_active() {
            table.insert(meta, epoch, value);
        }
    }

    fn delete(&self, shard: &Shard, meta: &Meta<'_>) {
        let mut table = self.table.write();
        if shard.is_active() {
            table.remove(&meta.namespace, &meta.name);
        }
    }

    fn end_list(&self, shard: &Shard, epoch: u64) {
        let mut table = self.table.write();
        if shard.is_active() {
            table.remove_older(shard.namespace(), epoch);
        }
    }

    fn synced(&self, shard: &Shard) {
        if shard.mark_synced() {
            self.table.write().complete_if(self.health.is_whole());
        }
    }

    fn len(&self) -> usize {
        self.table.read().len(None)
    }

    fn holds_one(&self, shard: &Shard) -> bool {
        self.table.read().values(shard.namespace()).take(2).count() == 1
    }

    fn stop(&self, why: &str, loud: bool) {
        self.health.end(
            Error::new(
                ErrorKind::Stopped,
                format!("the cache of {} has stopped: {why}", self.resource),
            ),
            loud,
        );
        self.table.write().close();
    }
}
