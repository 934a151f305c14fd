//! The list/watch machinery behind every cache.
//!
//! 1. An [`Informer`] has a [`Table`] of objects (`table.rs`), and a readiness state for each of its namespaces
//!    (`health.rs`).
//! 2. For each namespace, the informer joins a reflector as a "member" (`supervisor.rs`). The informers of one
//!    context that need the same kind, namespace and selectors share that reflector (`watches.rs`, `members.rs`).
//! 3. The reflector lists and watches (`reflector.rs`), and gives each object's JSON to every member.
//! 4. Each member decodes the object in its own way, and stores the result in its table (`store.rs`). An
//!    [`EventHandler`] updates whatever is derived from the table, such as indexes.
//! 5. The change reaches the subscribers (`delta_queue.rs`), and the reconciles that have read the object
//!    (`journal.rs`, `input.rs`).

mod delta_queue;
mod discovery;
mod handle;
mod health;
mod input;
mod journal;
mod members;
mod names;
mod partial_list;
mod rate_limit;
mod reflector;
mod settings;
mod source;
mod store;
mod supervisor;
mod table;
mod watches;

use std::sync::Arc;

use futures::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::task::AbortHandle;

pub use self::settings::Timeouts;
pub(crate) use self::{
    delta_queue::{Delta, DeltaQueue},
    names::Names,
    settings::{Settings, namespace_set},
    store::Decode,
    table::{EventHandler, Spaces, Table},
};
use self::{
    health::InformerHealth,
    rate_limit::RateLimit,
    source::WatchSource,
    store::{Shared, Store, presence_key},
    supervisor::InformerSupervisor,
};
#[cfg(feature = "testing")]
use crate::internal::json::cursor::Meta;
pub(crate) use crate::internal::key::Key;
use crate::{
    Access, Context, Error, ReadinessGate, Result,
    gate::{Readiness, next_change},
    internal::client::ResourceClient,
    scope::{Answer, Question, Read, Scope, SourceId},
};

/// A handle to a running informer. Dropping the last handle stops the informer's tasks.
pub(crate) struct Informer<S: EventHandler> {
    shared: Arc<Shared<S>>,
    _stop: Arc<StopOnDrop<S>>,
}

struct StopOnDrop<S: EventHandler> {
    shared: Arc<Shared<S>>,
    task: Option<AbortHandle>,
}

impl<S: EventHandler> Drop for StopOnDrop<S> {
    fn drop(&mut self) {
        self.shared.stop("its last handle was dropped", false);
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

impl<S: EventHandler> Clone for Informer<S> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            _stop: self._stop.clone(),
        }
    }
}

impl<S: EventHandler> Informer<S> {
    /// Starts the tasks. With no `api`, nothing is started and the caller fills the table.
    pub(crate) fn start(
        api: Option<ResourceClient>,
        needs: Access,
        settings: Settings,
        handler: S,
        decode: Decode<S::Value>,
    ) -> Self {
        let names = Names::new(api.as_ref(), &needs, &settings);
        let shared = Arc::new(Shared {
            table: RwLock::new(Table::new(handler)),
            health: InformerHealth::new(names.gate.clone(), settings.query.narrow(needs)),
            decode,
            names,
            api: api.clone(),
            query: settings.query.clone(),
            is_optional: settings.is_optional,
        });
        let is_private = settings.is_private;
        let task = Self::spawn(&shared, api, settings).unwrap_or_else(|error| {
            shared.end(error, true);
            None
        });
        let stop = StopOnDrop {
            shared: shared.clone(),
            task,
        };
        let informer = Self {
            shared,
            _stop: Arc::new(stop),
        };
        if let Some(context) = informer.context().filter(|_| !is_private) {
            context.check(informer.name(), informer.clone());
            context.require(informer.required_access());
        }
        informer
    }

    fn spawn(
        shared: &Arc<Shared<S>>,
        api: Option<ResourceClient>,
        settings: Settings,
    ) -> Result<Option<AbortHandle>> {
        shared.health.set_scope(settings.scope()?);
        let Some(api) = api else {
            return Ok(None);
        };
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| Error::invalid("a cache must be started inside a tokio runtime"))?;
        let source = WatchSource {
            api,
            query: settings.query,
            timeouts: settings.timeouts,
            is_optional: settings.is_optional,
            rate_limit: RateLimit::new(),
        };
        let task = runtime.spawn(InformerSupervisor::new(source, shared.clone()).run());
        Ok(Some(task.abort_handle()))
    }

    /// The table, if the informer is ready for `namespace`, or for all its namespaces if that is `None`.
    pub(crate) fn read(&self, namespace: Option<&str>) -> Result<RwLockReadGuard<'_, Table<S>>> {
        let table = self.shared.table.read();
        self.shared.health.check(namespace).map(|()| table)
    }

    /// Answers a question from the table, and records the read in the current scope.
    ///
    /// `find` runs under the table's lock, and `finish` runs after the lock has been released. `answer` says how a
    /// successful read counts before a removal.
    pub(crate) fn tracked<F, T>(
        &self,
        question: Question,
        answer: Answer,
        find: impl FnOnce(&Table<S>, &Question) -> Result<F>,
        finish: impl FnOnce(F) -> Result<T>,
    ) -> Result<T> {
        let table = self.shared.table.read();
        let position = table.journal.position();
        let found = self
            .shared
            .health
            .check(question.namespace())
            .and_then(|()| find(&table, &question));
        let pin = Scope::is_entered().then(|| table.journal.pin().clone());
        drop(table);
        let result = found.and_then(finish);
        let answer = match (&result, answer) {
            (Err(error), Answer::Whole) => Answer::Incomplete(error.clone()),
            (_, answer) => answer,
        };
        if let Some(pin) = pin {
            Scope::note_read(
                &self.shared,
                pin,
                Read {
                    question,
                    position,
                    answer,
                },
            );
        }
        result
    }

    /// Whether the server serves the kind. The current reconcile runs again when that changes.
    pub(crate) fn is_served(&self, namespace: Option<&str>) -> Result<bool> {
        let namespace = namespace.filter(|it| self.names(it));
        let find = |_: &Table<S>, _: &Question| Ok(self.peek_served(namespace));
        self.tracked(
            Question::Object(presence_key(namespace)),
            Answer::OnlyTrigger,
            find,
            Ok,
        )
    }

    pub(crate) fn peek_served(&self, namespace: Option<&str>) -> bool {
        self.shared.health.is_served(namespace)
    }

    /// The resource, as in `deployments.apps`.
    pub(crate) fn resource(&self) -> &str {
        &self.shared.names.resource
    }

    pub(crate) fn id(&self) -> SourceId {
        SourceId::of(&self.shared)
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
        table.complete_if(self.shared.health.all_synced_of(&namespaces));
        self.shared.health.set_scope(namespaces);
        Ok(())
    }

    /// A copy of `access` for each watched namespace.
    pub(crate) fn scoped(&self, access: &Access) -> Vec<Access> {
        self.shared
            .health
            .reflectors()
            .iter()
            .map(|reflector| access.clone().in_scope(reflector.namespace()))
            .collect()
    }

    /// The watched namespaces. A cluster-wide informer gives a single `None`.
    pub(crate) fn namespaces(&self) -> Vec<Option<String>> {
        let reflectors = self.shared.health.reflectors();
        reflectors
            .iter()
            .map(|reflector| reflector.namespace().map(str::to_owned))
            .collect()
    }

    /// `None` for a test double.
    pub(crate) fn context(&self) -> Option<&Context> {
        self.shared.api.as_ref().map(|api| &api.context)
    }

    pub(crate) fn required_access(&self) -> Vec<Access> {
        self.scoped(self.shared.health.needs())
    }

    /// A stream of the changes from now on. With `replay`, it begins with every object that is in the table.
    pub(crate) fn subscribe(&self, replay: bool) -> DeltaQueue<S::Value> {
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

    /// Whether `namespace` has a watch of its own.
    pub(crate) fn names(&self, namespace: &str) -> bool {
        self.covers(namespace) && !self.covers("")
    }

    pub(crate) fn name(&self) -> &str {
        self.shared.health.name()
    }

    /// Applies a simulated watch event to a test double.
    #[cfg(feature = "testing")]
    pub(crate) fn inject(&self, meta: &Meta<'_>, json: &[u8], deleted: bool) {
        let reflectors = self.shared.health.reflectors();
        for reflector in reflectors
            .iter()
            .filter(|reflector| reflector.namespace().is_none_or(|it| it == meta.namespace))
        {
            if deleted {
                self.shared.delete(reflector, meta)
            } else {
                self.shared.apply(reflector, 0, meta, json)
            }
        }
    }

    /// Sets the readiness of a test double.
    #[cfg(feature = "testing")]
    pub(crate) fn inject_readiness(&self, readiness: &Readiness) {
        for reflector in self.shared.health.reflectors() {
            if readiness.state().is_open() {
                self.shared.synced(&reflector);
            }
            self.shared.health.set(&reflector, readiness.clone());
        }
    }
}

impl<S: EventHandler> ReadinessGate for Informer<S> {
    fn readiness(&self) -> Readiness {
        self.shared.health.readiness(None)
    }

    fn contexts(&self) -> Vec<Context> {
        self.context().into_iter().cloned().collect()
    }

    fn readiness_in(&self, namespace: &str) -> Readiness {
        self.shared.health.readiness(Some(namespace))
    }

    fn readiness_changed(&self) -> BoxFuture<'static, ()> {
        next_change(self.shared.health.changes())
    }
}
