//! The event loop behind a driver's stream.
//!
//! Changes of caches, keys from streams, timers and changes of gates come in. Reconciles are started, and their
//! results go out as the items of the stream. Each poll takes these steps, in `advance`:
//!
//! 1. Check the shutdown signal. After the signal, only steps 2 and 7 run, until the running reconciles have ended
//!    or the drain timeout cancels them.
//! 2. Collect the reconciles that have ended (`workers.rs`). Each yields an item, and its key gets a timer or a
//!    backoff (`dispatcher/finish.rs`, `retries.rs`). The key is subscribed to what its reconcile has read
//!    (`inputs.rs`), and is held until the caches have applied that reconcile's writes.
//! 3. Release the held keys whose writes the caches have now applied (`own_writes.rs`).
//! 4. Turn the changes of the caches into triggers (`inputs.rs`, `sources.rs`), and read the gates (`gates.rs`). If
//!    a gate has opened, its parked keys go back to the queue. If a cache has recovered, the failed keys are
//!    triggered.
//! 5. Add the triggered keys, and the keys whose timers have run out, to the queue (`debounce.rs`, `queue.rs`).
//! 6. While a concurrency slot is free, take the next key from the queue. Park the key if a gate is closed for its
//!    namespace. Hold the key if a cache has yet to apply a write that was made outside any reconcile. Otherwise
//!    read the key's object (`primary.rs`) and spawn its reconcile (`workers.rs`).
//! 7. Update the heartbeat (`liveness.rs`), and set an alarm for the next timer.
//!
//! A key that is parked, held or running stays "taken" in the queue. A new trigger for that key is remembered, and
//! runs after the key has been put back.

mod finish;

use std::{
    collections::VecDeque,
    fmt,
    hash::Hash,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use ahash::AHashMap;
use futures::{FutureExt, Stream, future::BoxFuture};
use kube_runtime::controller::Action;
use tokio::time::{Instant, Sleep};

use super::{
    Driver, DriverSettings, Failure, Reconciled,
    action::Delays,
    debounce::Debounce,
    failure::catch,
    gates::{GateSet, LeaderTerm, Parked},
    hot_loops::{HotLoops, RUNS, WINDOW},
    inputs::FollowedReads,
    liveness::{DriverHeartbeat, HEARTBEAT},
    own_writes::WriteWaits,
    primary::{DisplayKey, Primary},
    queue::{Queue, RunCause},
    retries::Retries,
    sources::{SourceEvent, TriggerSource},
    workers::{Ending, ReconcileRun, RunLimits, Workers},
};
use crate::{
    gate::State,
    internal::{
        deadline,
        idle::{PendingWork, Questions},
        key::Key as ObjectKey,
        telemetry::{DriverGauges, DriverMetrics},
    },
    scope::{Scope, SourceId},
};

/// The driver yields to other tasks after it has returned this many items.
const BUDGET: usize = 256;

/// The driver yields to other tasks after it has started this many keys. tokio may poll the driver again after only
/// 61 other tasks, so with a larger batch, spawned reconciles that have not begun would pile up.
const STARTS: usize = 60;

/// While items wait to be read, `advance` runs at most once in this interval.
const PACE: Duration = Duration::from_millis(1);

/// Nothing tells us when a key of `for_keys` is gone, so only this many recent keys stay subscribed to their reads.
const MAX_FOLLOWING_KEYS: usize = 16_384;

pub(super) type Reconcile<T, E> = Box<dyn FnMut(T) -> BoxFuture<'static, Result<Action, E>> + Send>;
/// Decides when a key whose reconcile returned an error runs again, instead of its backoff.
pub(super) type ErrorPolicy<T, E> = Box<dyn Fn(T, &E) -> Action + Send>;

enum Phase {
    /// The driver runs until this shutdown signal completes.
    Running(BoxFuture<'static, ()>),
    /// The driver starts nothing new, and at this time cancels the reconciles that are still running.
    Draining(Instant),
    Ended,
}

pub(super) struct Dispatcher<Key, T, E> {
    settings: DriverSettings,
    primary: Box<dyn Primary<Key, T>>,
    reconcile: Reconcile<T, E>,
    error_policy: Option<ErrorPolicy<T, E>>,
    phase: Phase,

    sources: Vec<Box<dyn TriggerSource<Key>>>,
    gates: GateSet,
    /// How many of the gates' recoveries have been acted on.
    recoveries: u64,
    queue: Queue<Key>,
    delays: Delays,
    retries: Retries<Key>,
    parked: Parked<Key>,
    own_writes: WriteWaits<Key>,
    workers: Workers<Key, T, E>,

    debounce: Debounce<Key>,
    inputs: FollowedReads<Key>,
    /// For each key that a changed input has triggered, the first such input. The reconcile's span names it.
    changed_inputs: AHashMap<Arc<Key>, Arc<str>>,

    /// Created at the first poll, because a tokio runtime may not exist before then.
    alarm: Option<Pin<Box<Sleep>>>,
    next_heartbeat: Instant,
    heartbeat: DriverHeartbeat,
    hot_loops: HotLoops,
    metrics: DriverMetrics,
    questions: Questions,

    items: VecDeque<Reconciled<Key, E>>,
    items_since_yield: usize,
    /// Whether [`STARTS`] keys have been started since the driver last yielded to other tasks.
    has_started_batch: bool,
    last_advance: Instant,
}

/// No field of the dispatcher is pinned in place.
impl<Key, T, E> Unpin for Dispatcher<Key, T, E> {}

impl<Key, T, E> Stream for Dispatcher<Key, T, E>
where
    Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static,
    T: Clone + Send + 'static,
    E: Send + 'static,
{
    type Item = Reconciled<Key, E>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.items_since_yield >= BUDGET || (this.has_started_batch && this.items.is_empty()) {
            cx.waker().wake_by_ref();
            return this.yield_to_runtime();
        }
        // If the reader is quick, it gets the waiting items before more keys start. Otherwise a backlog would start
        // faster than it ends, and would all be in memory at once. If the reader is slow, `PACE` keeps the slots
        // filled.
        if this.items.is_empty() || this.last_advance.elapsed() >= PACE {
            let questions = this.questions.take(cx);
            this.advance(cx);
            for question in questions {
                // The explorer may have stopped waiting.
                let _ = question.send(this.pending_work());
            }
            this.last_advance = Instant::now();
        }
        match this.items.pop_front() {
            Some(item) => {
                this.items_since_yield += 1;
                Poll::Ready(Some(item))
            }
            None if matches!(this.phase, Phase::Ended) => Poll::Ready(None),
            None => this.yield_to_runtime(),
        }
    }
}

impl<Key, T, E> Dispatcher<Key, T, E>
where
    Key: Clone + Eq + Hash + fmt::Debug + Send + Sync + 'static,
    T: Clone + Send + 'static,
    E: Send + 'static,
{
    pub(super) fn new(
        driver: Driver<Key, T>,
        reconcile: Reconcile<T, E>,
        error_policy: Option<ErrorPolicy<T, E>>,
    ) -> Self {
        let Driver {
            settings,
            mut primary,
            filters,
            mut sources,
            gates,
            secondaries,
            shutdown,
            heartbeat,
        } = driver;
        sources.splice(0..0, primary.sources(filters));
        primary.set_gates(&settings.name, &gates);
        let gates = GateSet::new(&gates, &secondaries);
        let questions = Questions::new(gates.contexts().iter().map(crate::Context::drivers));
        let own_writes = WriteWaits::new(gates.contexts());
        Self {
            questions,
            inputs: FollowedReads::new((!primary.has_objects()).then_some(MAX_FOLLOWING_KEYS)),
            changed_inputs: AHashMap::new(),
            primary,
            reconcile,
            error_policy,
            phase: Phase::Running(shutdown),
            sources,
            gates,
            recoveries: 0,
            queue: Queue::new(),
            delays: Delays::default(),
            retries: Retries::new(settings.max_backoff),
            parked: Parked::new(),
            own_writes,
            workers: Workers::new(),
            debounce: Debounce::new(),
            alarm: None,
            next_heartbeat: Instant::now(),
            heartbeat,
            hot_loops: HotLoops::new(),
            metrics: DriverMetrics::new(settings.name.clone()),
            items: VecDeque::new(),
            items_since_yield: 0,
            has_started_batch: false,
            last_advance: Instant::now(),
            settings,
        }
    }

    fn yield_to_runtime(&mut self) -> Poll<Option<Reconciled<Key, E>>> {
        self.items_since_yield = 0;
        self.has_started_batch = false;
        Poll::Pending
    }

    fn advance(&mut self, cx: &mut Context<'_>) {
        if let Phase::Running(shutdown) = &mut self.phase
            && shutdown.poll_unpin(cx).is_ready()
        {
            self.phase = Phase::Draining(deadline::after(self.settings.drain_timeout));
        }
        // This comes first, so that a key is not triggered by a change which its last reconcile has already read.
        self.poll_inputs(cx);
        // Ended reconciles are collected only as fast as their items are read, which bounds the number of waiting
        // items.
        while self.items.len() < BUDGET
            && let Some((run, ending)) = self.workers.poll_ended(cx)
        {
            self.finish(run, ending);
        }

        let now = Instant::now();
        match self.phase {
            Phase::Running(_) => {
                // Releases come before the sources, so the event that released a key is merged
                // into the run that follows.
                self.release_applied(cx);
                self.poll_inputs(cx);
                self.poll_sources(cx, now);
                self.take_timers(now);
                self.dispatch(cx, now);
            }
            Phase::Draining(end) => self.drain(end <= now),
            Phase::Ended => {}
        }
        if !matches!(self.phase, Phase::Ended) {
            self.beat(now);
            self.set_alarm(cx);
        }
    }

    fn drain(&mut self, is_late: bool) {
        if is_late {
            for run in self.workers.cancel_all() {
                self.finish(run, Ending::Cancelled);
            }
        }
        if self.workers.runs().len() == 0 {
            self.phase = Phase::Ended;
            self.heartbeat.stop();
        }
    }

    fn release_applied(&mut self, cx: &mut Context<'_>) {
        let mut released = Vec::new();
        let waits = self
            .own_writes
            .poll_released(cx, |it| self.primary.names(it), &mut released);
        for (key, since) in released {
            self.metrics.waited_for_barrier(since.elapsed());
            self.queue.put_back(key);
        }
        if let Err(error) = waits {
            tracing::warn!(driver = &*self.settings.name, %error, "a reconcile is held back");
            self.items.push_back(Err(Failure::Source(error)));
            // The wait has begun again, and must be polled to wake us.
            cx.waker().wake_by_ref();
        }
    }

    fn poll_inputs(&mut self, cx: &mut Context<'_>) {
        if self.inputs.is_empty() {
            return;
        }
        let now = Instant::now();
        let mut due = Vec::new();
        let declared =
            |cache, object: &_| filtered_keys(&self.sources, &*self.primary, cache, object);
        self.inputs.poll(cx, &declared, now, &mut due);
        for (key, input) in due {
            self.trigger_by(key, RunCause::Related, input, now);
        }
    }

    fn poll_sources(&mut self, cx: &mut Context<'_>, now: Instant) {
        let mut events = Vec::new();
        for source in &mut self.sources {
            source.poll(cx, &mut events);
        }

        let have_changed = self.gates.poll_changed(cx);
        if have_changed || self.sources.iter().any(|source| source.has_mapped()) {
            let before = self.gates.state();
            self.look_at_gates();
            // A recovery shows that some gate was closed a moment ago, even if it was open both before and after.
            let between = (self.gates.recoveries() != self.recoveries).then_some(State::Syncing);
            let worst = State::worst([before, self.gates.state()].into_iter().chain(between));
            // After a first sync, every object is reconciled anyway. A key of `for_keys` runs only if a mapper
            // returns it, so for such keys a sync counts as an outage.
            let worst = match worst {
                State::Syncing if !self.primary.has_objects() => State::Failed,
                worst => worst,
            };
            for source in &mut self.sources {
                source.mapped_while(worst);
            }
        }
        if self.gates.recoveries() != self.recoveries {
            self.recoveries = self.gates.recoveries();
            for source in &mut self.sources {
                source.recovered(!self.gates.has_outage(), &mut events);
            }
            for key in self.retries.keys() {
                self.trigger(key, RunCause::Recovery, now);
            }
        }
        if have_changed {
            self.unpark();
        }
        for event in events {
            self.handle(event, now);
        }
    }

    fn look_at_gates(&mut self) {
        let failure = self.gates.look().map(Failure::Source);
        self.items.extend(failure.map(Err));
    }

    fn unpark(&mut self) {
        let has_own_keys = |namespace: &str| self.primary.names(namespace);
        let is_open = |namespace: Option<&str>| self.gates.admit(namespace, has_own_keys).is_some();
        for key in self.parked.take_where(is_open) {
            self.queue.put_back_last(key);
        }
    }

    fn handle(&mut self, event: SourceEvent<Key>, now: Instant) {
        match event {
            SourceEvent::Trigger(key, cause) => {
                if let Some(key) = self.primary.admit(key) {
                    self.trigger(Arc::new(key), cause, now);
                }
            }
            SourceEvent::Related(key, cause, input) => {
                if let Some(key) = self.primary.admit(key) {
                    self.trigger_by(Arc::new(key), cause, input, now);
                }
            }
            SourceEvent::Changed(key, cause) => self.trigger(Arc::new(key), cause, now),
            SourceEvent::Replaced(key) => self.retries.reset(&key),
            // The object has only left the label selector, and still waits for our finalizer.
            SourceEvent::Gone(key) if self.primary.is_stray(&key) => {}
            SourceEvent::Gone(key) => self.forget(Arc::new(key)),
            SourceEvent::Everything => {
                for key in self.primary.keys() {
                    self.trigger(Arc::new(key), RunCause::Recovery, now);
                }
            }
            SourceEvent::Panic(error) => {
                tracing::error!(driver = &*self.settings.name, "{error}");
                self.items.push_back(Err(Failure::Source(error)));
            }
        }
    }

    fn trigger(&mut self, key: Arc<Key>, cause: RunCause, now: Instant) {
        if cause != RunCause::Edit && self.retries.is_throttled(&key, now) {
            return;
        }
        if self.settings.debounce.is_zero() {
            self.enqueue(key, cause, now);
        } else {
            self.debounce
                .delay(key, cause, deadline::after(self.settings.debounce));
        }
    }

    fn trigger_by(&mut self, key: Arc<Key>, cause: RunCause, input: Arc<str>, now: Instant) {
        if cause == RunCause::Related {
            self.changed_inputs.entry(key.clone()).or_insert(input);
        }
        self.trigger(key, cause, now);
    }

    fn enqueue(&mut self, key: Arc<Key>, cause: RunCause, now: Instant) {
        if self.queue.add(key, cause, now) {
            self.metrics.queued();
        }
    }

    /// Drops all state of a key whose object is gone. A standby replica may wait for months, and must not remember
    /// every object that was created and deleted meanwhile.
    fn forget(&mut self, key: Arc<Key>) {
        self.retries.reset(&key);
        self.debounce.cancel(&key);
        self.inputs.forget(&key);
        self.changed_inputs.remove(&key);
        self.queue.forget(key.clone());
        if self.parked.remove(self.primary.namespace(&key), &key) {
            self.queue.put_back(key);
        }
    }

    fn take_timers(&mut self, now: Instant) {
        while let Some((key, cause, due)) = self.queue.pop_timer(now) {
            self.trigger(key, cause, due);
        }
        while let Some((key, cause)) = self.debounce.pop_due(now) {
            self.enqueue(key, cause, now);
        }
    }

    fn dispatch(&mut self, cx: &mut Context<'_>, now: Instant) {
        let mut taken = 0;
        while taken < STARTS
            && self.queue.has_queued()
            && self.has_free_slot()
            && let Some(key) = self.queue.pop()
        {
            taken += 1;
            self.start_or_hold(key, now);
        }
        self.has_started_batch = taken == STARTS;
        if taken > 0 {
            // What has just been started or held must be polled before it can wake us.
            cx.waker().wake_by_ref();
        }
    }

    fn has_free_slot(&self) -> bool {
        self.settings.concurrency == 0 || self.workers.runs().len() < self.settings.concurrency
    }

    fn start_or_hold(&mut self, key: Arc<Key>, now: Instant) {
        let namespace = self.primary.namespace(&key);
        let Some(terms) = self.gates.admit(namespace, |it| self.primary.names(it)) else {
            return self.parked.insert(namespace, key.clone());
        };
        self.own_writes.enter(&terms);
        if let Some(first_taken) = self.queue.first_taken(&key)
            && !self
                .own_writes
                .hold_if_behind(&key, namespace, first_taken, |it| self.primary.names(it))
        {
            self.start(key, terms, now);
        }
    }

    fn start(&mut self, key: Arc<Key>, terms: Vec<LeaderTerm>, now: Instant) {
        self.retries.note_start(&key);
        self.inputs.forget(&key);
        let changed_input = (!self.changed_inputs.is_empty())
            .then(|| self.changed_inputs.remove(&key))
            .flatten();
        let scope = Scope::new(self.own_writes.is_dry_run(), self.primary.selection());
        let input = scope.clone().enter_now(|| self.primary.get(&key));
        let (request, input) = match (self.queue.start(&key), input) {
            (Some(request), Ok(Some(input))) => (request, input),
            (_, Err(error)) => return self.finish_unread(key, error),
            _ => {
                self.retries.reset(&key);
                return self.queue.put_back(key);
            }
        };
        self.metrics.started(now - request.since);

        let cause = request.cause;
        // A requeue with a short delay was already counted in `set_timer`. One with a long delay cannot be a hot
        // loop.
        if cause != RunCause::Requeue {
            self.count_run(&key);
        }
        let driver = &*self.settings.name;
        let named = DisplayKey(key.clone(), self.primary.describe());
        let span = tracing::info_span!("reconcile", driver, key = %named, cause = cause.as_str(), input = changed_input.as_deref());
        // A closure may do some of its work before it returns its future.
        let work = span.in_scope(|| {
            scope
                .clone()
                .enter_now(|| catch(|| (self.reconcile)(input.clone())))
        });

        let limits = RunLimits {
            timeout: self.settings.timeout,
            terms,
        };
        let run = ReconcileRun {
            key,
            input,
            cause,
            began: now,
            span,
            scope,
            began_in_outage: self.gates.has_outage(),
            recoveries: self.gates.recoveries(),
        };
        match work {
            Ok(work) => self.workers.start(run, work, limits),
            Err(message) => self.finish(run, Ending::Panicked(message)),
        }
    }

    fn count_run(&mut self, key: &Arc<Key>) {
        if self.hot_loops.count(key) {
            tracing::warn!(
                driver = &*self.settings.name,
                key = %DisplayKey(key.clone(), self.primary.describe()),
                "reconciled {RUNS} times within {WINDOW:?}; if each reconcile writes something new, \
                 such as a time in its status, stop that, filter the change or set min_interval",
            );
        }
    }

    /// Shows that the driver is alive. Once a second, it also frees spare memory and updates the gauges.
    fn beat(&mut self, now: Instant) {
        let oldest = self.workers.runs().next();
        let named = |key: &Arc<Key>| DisplayKey(key.clone(), self.primary.describe());
        let stuck = oldest.map(|run| (run.began, Box::new(named(&run.key)) as _));
        self.heartbeat.beat(now, stuck);
        if now < self.next_heartbeat {
            return;
        }
        self.next_heartbeat = now + HEARTBEAT;
        self.hot_loops.expire(now);
        self.queue.shrink();
        self.retries.shrink();
        self.inputs.shrink();
        self.changed_inputs.shrink_to_fit();
        self.metrics.levels(|| DriverGauges {
            running: self.workers.runs().len(),
            concurrency: self.settings.concurrency,
            queued: self.queue.depths(now),
            held: self.parked.len() + self.own_writes.len(),
            unfinished: self.workers.runs().map(|run| now - run.began).sum(),
            longest: oldest.map(|run| now - run.began).unwrap_or_default(),
        });
    }

    fn pending_work(&self) -> PendingWork {
        let is_busy = self.workers.runs().len() > 0
            || self.queue.has_queued()
            || self.parked.len() > 0
            || !self.gates.state().is_open();
        PendingWork {
            due: is_busy.then(Instant::now).or_else(|| self.next_timer()),
            awaits_caches: self.own_writes.len() > 0,
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        let timers = [
            self.queue.next_timer(),
            self.debounce.next_due(),
            self.inputs.next_due(),
        ];
        timers.into_iter().flatten().min()
    }

    fn set_alarm(&mut self, cx: &mut Context<'_>) {
        let next = match self.phase {
            Phase::Draining(end) => Some(end),
            _ => self.next_timer(),
        };
        let at = next.map_or(self.next_heartbeat, |at| at.min(self.next_heartbeat));
        let alarm = self
            .alarm
            .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(at)));
        if alarm.deadline() != at {
            alarm.as_mut().reset(at);
        }
        if alarm.poll_unpin(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }
}

/// The keys that the triggers with a predicate, such as `watches_if`, map an object of a cache to.
fn filtered_keys<Key, T>(
    sources: &[Box<dyn TriggerSource<Key>>],
    primary: &dyn Primary<Key, T>,
    cache: SourceId,
    object: &ObjectKey,
) -> Vec<Key> {
    let keys = sources
        .iter()
        .flat_map(|it| it.filtered_keys(cache, object));
    keys.filter_map(|key| primary.admit(key)).collect()
}
