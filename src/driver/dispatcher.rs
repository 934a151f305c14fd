//! The stream of a driver. Each poll takes these steps, in `advance`:
//!
//! 1. Collect the reconciles that have ended (`workers.rs`). Each yields an item, and its key gets a
//!    timer or a backoff (`dispatcher/finish.rs`, `retries.rs`) and follows what it has read (`inputs.rs`).
//! 2. Release the keys whose writes the caches have now applied (`own_writes.rs`).
//! 3. Turn the changes of the caches into triggers (`sources.rs`), and look at the gates (`gates.rs`).
//! 4. Add the triggered keys, and those whose timers have run out, to the queue (`queue.rs`).
//! 5. While a slot is free, take the next key. Park it if a gate is closed, hold it if a cache is
//!    behind a write, and otherwise spawn its reconcile.
//! 6. Set an alarm for the next timer.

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
    Driver, Failure, Reconciled, Settings,
    action::Delays,
    debounce::Debounce,
    failure::catch,
    gates::{GateSet, Parked, Term},
    hot_loops::{HotLoops, RUNS, WINDOW},
    inputs::Inputs,
    liveness::{HEARTBEAT, Heartbeat},
    own_writes::OwnWrites,
    primary::{Named, Primary},
    queue::{Cause, Queue},
    retries::Retries,
    sources::{Event, Source},
    workers::{Ending, Limits, Run, Workers},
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

/// Other tasks get a turn after this many items have been yielded.
const BUDGET: usize = 256;

/// This many keys are started in one turn. tokio may poll us again after only 61 other tasks, and
/// with more starts than that the runs that have not begun would pile up.
const STARTS: usize = 60;

/// While items wait, the driver moves on no more often than this.
const PACE: Duration = Duration::from_millis(1);

/// Nothing tells us when a bare key is gone, so only the latest ones follow what they have read.
const MAX_FOLLOWING_KEYS: usize = 16_384;

pub(super) type Reconcile<T, E> = Box<dyn FnMut(T) -> BoxFuture<'static, Result<Action, E>> + Send>;
/// Decides when a key whose reconcile returned an error runs again, instead of its backoff.
pub(super) type ErrorPolicy<T, E> = Box<dyn Fn(T, &E) -> Action + Send>;

enum Phase {
    /// It runs until this completes.
    Running(BoxFuture<'static, ()>),
    /// It starts nothing new, and cancels what still runs at this time.
    Draining(Instant),
    Ended,
}

pub(super) struct Dispatcher<Key, T, E> {
    settings: Settings,
    primary: Box<dyn Primary<Key, T>>,
    reconcile: Reconcile<T, E>,
    error_policy: Option<ErrorPolicy<T, E>>,
    phase: Phase,

    sources: Vec<Box<dyn Source<Key>>>,
    gates: GateSet,
    /// How many of the gates' recoveries have been acted on.
    recoveries: u64,
    queue: Queue<Key>,
    delays: Delays,
    retries: Retries<Key>,
    parked: Parked<Key>,
    own_writes: OwnWrites<Key>,
    workers: Workers<Key, T, E>,

    debounce: Debounce<Key>,
    inputs: Inputs<Key>,
    /// For each key that a changed input has triggered, the first such input. The reconcile's span names it.
    changed_inputs: AHashMap<Arc<Key>, Arc<str>>,

    /// It is made at the first poll, since only then is there sure to be a runtime.
    alarm: Option<Pin<Box<Sleep>>>,
    next_heartbeat: Instant,
    heartbeat: Heartbeat,
    hot_loops: HotLoops,
    metrics: DriverMetrics,
    questions: Questions,

    items: VecDeque<Reconciled<Key, E>>,
    items_since_turn: usize,
    /// Whether [`STARTS`] keys have been started since other tasks last had a turn.
    has_started_batch: bool,
    last_advance: Instant,
}

/// Nothing in it is pinned in place.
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
        if this.items_since_turn >= BUDGET || (this.has_started_batch && this.items.is_empty()) {
            cx.waker().wake_by_ref();
            return this.end_turn();
        }
        // A quick reader gets the items that wait first. Otherwise a backlog would start faster
        // than it ends, and all be in memory at once. A slow reader still leaves no slot empty.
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
                this.items_since_turn += 1;
                Poll::Ready(Some(item))
            }
            None if matches!(this.phase, Phase::Ended) => Poll::Ready(None),
            None => this.end_turn(),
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
        let own_writes = OwnWrites::new(gates.contexts());
        Self {
            questions,
            inputs: Inputs::new((!primary.has_objects()).then_some(MAX_FOLLOWING_KEYS)),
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
            items_since_turn: 0,
            has_started_batch: false,
            last_advance: Instant::now(),
            settings,
        }
    }

    fn end_turn(&mut self) -> Poll<Option<Reconciled<Key, E>>> {
        self.items_since_turn = 0;
        self.has_started_batch = false;
        Poll::Pending
    }

    fn advance(&mut self, cx: &mut Context<'_>) {
        if let Phase::Running(shutdown) = &mut self.phase
            && shutdown.poll_unpin(cx).is_ready()
        {
            self.phase = Phase::Draining(deadline::after(self.settings.drain_timeout));
        }
        // This comes first, so that a key does not hear of a change which its last read has seen.
        self.poll_inputs(cx);
        // Ended runs are taken only as fast as their items are read, which bounds those that wait.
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
            self.trigger_by(key, Cause::Related, input, now);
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
            // A recovery shows that something was closed a moment ago, even if both looks miss it.
            let between = (self.gates.recoveries() != self.recoveries).then_some(State::Syncing);
            let worst = State::worst([before, self.gates.state()].into_iter().chain(between));
            // Objects all run after a first sync. Bare keys run only if a mapper names them.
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
                self.trigger(key, Cause::Recovery, now);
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
        let is_tenant = |namespace: &str| self.primary.names(namespace);
        let is_open = |namespace: Option<&str>| self.gates.admit(namespace, is_tenant).is_some();
        for key in self.parked.take_where(is_open) {
            self.queue.put_back_last(key);
        }
    }

    fn handle(&mut self, event: Event<Key>, now: Instant) {
        match event {
            Event::Trigger(key, cause) => {
                if let Some(key) = self.primary.admit(key) {
                    self.trigger(Arc::new(key), cause, now);
                }
            }
            Event::Related(key, cause, input) => {
                if let Some(key) = self.primary.admit(key) {
                    self.trigger_by(Arc::new(key), cause, input, now);
                }
            }
            Event::Changed(key, cause) => self.trigger(Arc::new(key), cause, now),
            Event::Replaced(key) => self.retries.reset(&key),
            // The key may still have an object to clean up after, if that has only left the selector.
            Event::Gone(key) if self.primary.is_stray(&key) => {}
            Event::Gone(key) => self.forget(Arc::new(key)),
            Event::Everything => {
                for key in self.primary.keys() {
                    self.trigger(Arc::new(key), Cause::Recovery, now);
                }
            }
            Event::Panic(error) => {
                tracing::error!(driver = &*self.settings.name, "{error}");
                self.items.push_back(Err(Failure::Source(error)));
            }
        }
    }

    fn trigger(&mut self, key: Arc<Key>, cause: Cause, now: Instant) {
        if cause != Cause::Edit && self.retries.is_throttled(&key, now) {
            return;
        }
        if self.settings.debounce.is_zero() {
            self.enqueue(key, cause, now);
        } else {
            self.debounce
                .delay(key, cause, deadline::after(self.settings.debounce));
        }
    }

    fn trigger_by(&mut self, key: Arc<Key>, cause: Cause, input: Arc<str>, now: Instant) {
        if cause == Cause::Related {
            self.changed_inputs.entry(key.clone()).or_insert(input);
        }
        self.trigger(key, cause, now);
    }

    fn enqueue(&mut self, key: Arc<Key>, cause: Cause, now: Instant) {
        if self.queue.add(key, cause, now) {
            self.metrics.queued();
        }
    }

    /// A standby may wait for months, and must not remember every object that came and went.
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
        if let Some(turn) = self.queue.turn(&key)
            && !self
                .own_writes
                .hold_if_behind(&key, namespace, turn, |it| self.primary.names(it))
        {
            self.start(key, terms, now);
        }
    }

    fn start(&mut self, key: Arc<Key>, terms: Vec<Term>, now: Instant) {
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
        // A requeue has been counted when it was asked for, if its delay was short enough to matter.
        if cause != Cause::Requeue {
            self.count_run(&key);
        }
        let driver = &*self.settings.name;
        let named = Named(key.clone(), self.primary.describe());
        let span = tracing::info_span!("reconcile", driver, key = %named, cause = cause.as_str(), input = changed_input.as_deref());
        // A closure may do some of its work before it returns its future.
        let work = span.in_scope(|| {
            scope
                .clone()
                .enter_now(|| catch(|| (self.reconcile)(input.clone())))
        });

        let limits = Limits {
            timeout: self.settings.timeout,
            terms,
        };
        let run = Run {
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
                key = %Named(key.clone(), self.primary.describe()),
                "reconciled {RUNS} times within {WINDOW:?}; if each reconcile writes something new, \
                 such as a time in its status, stop that, filter the change or set min_interval",
            );
        }
    }

    /// Shows that the driver is alive, and once a second tidies up and reports its levels.
    fn beat(&mut self, now: Instant) {
        let oldest = self.workers.runs().next();
        let named = |key: &Arc<Key>| Named(key.clone(), self.primary.describe());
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

/// The keys for which a trigger with a predicate covers an object of a cache.
fn filtered_keys<Key, T>(
    sources: &[Box<dyn Source<Key>>],
    primary: &dyn Primary<Key, T>,
    cache: SourceId,
    object: &ObjectKey,
) -> Vec<Key> {
    let keys = sources
        .iter()
        .flat_map(|it| it.filtered_keys(cache, object));
    keys.filter_map(|key| primary.admit(key)).collect()
}
