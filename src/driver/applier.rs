//! Has kube's `applier` interpret kube's `Action` and `Config`, which have no getters.
//!
//! No reconcile runs on it. It is given numbered placeholders, and we watch what becomes of them.

use std::{
    collections::VecDeque,
    convert::Infallible,
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use ahash::AHashMap;
use futures::{
    FutureExt, StreamExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream},
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube_client::core::ObjectMeta;
use kube_runtime::{
    controller::{self, Action, Config},
    reflector::{ObjectRef, store::Writer},
    watcher::Event,
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::queue::Cause;

/// Any kind would do. Its name is the placeholder's number.
type Placeholder = ConfigMap;
type PlaceholderStore = Arc<Mutex<Writer<Placeholder>>>;

fn placeholder(number: u64) -> Placeholder {
    let metadata = ObjectMeta {
        name: Some(number.to_string()),
        ..ObjectMeta::default()
    };
    Placeholder {
        metadata,
        ..Placeholder::default()
    }
}

/// An applier. When a placeholder's time comes, it "reconciles" it if it is in the store, and
/// reports it as missing otherwise.
struct Applier {
    store: PlaceholderStore,
    requests: mpsc::UnboundedSender<u64>,
    missing: BoxStream<'static, u64>,
}

impl Applier {
    fn new(
        config: Config,
        reconcile: impl Fn(&Placeholder, &PlaceholderStore) -> BoxFuture<'static, Action>
        + Send
        + 'static,
    ) -> Self {
        let mut writer = Writer::default();
        writer.apply_watcher_event(&Event::InitDone);
        let reader = writer.as_reader();
        let store = Arc::new(Mutex::new(writer));
        let (requests, mut received) = mpsc::unbounded_channel();
        let queue = stream::poll_fn(move |cx| received.poll_recv(cx))
            .map(|number: u64| Ok::<_, Infallible>(ObjectRef::new(&number.to_string())));

        let placeholders = store.clone();
        let results = kube_runtime::applier(
            move |placeholder: Arc<Placeholder>, _| {
                reconcile(&placeholder, &placeholders).map(Ok::<_, Infallible>)
            },
            |_, _, _| Action::await_change(),
            Arc::new(()),
            reader,
            queue,
            config,
        );
        let missing = results.filter_map(|result| {
            future::ready(match result {
                Err(controller::Error::ObjectNotFound(placeholder)) => {
                    placeholder.name.parse().ok()
                }
                _ => None,
            })
        });
        Self {
            store,
            requests,
            missing: missing.boxed(),
        }
    }

    fn apply(&self, event: Event<Placeholder>) {
        self.store.lock().apply_watcher_event(&event);
    }

    fn request(&self, number: u64) {
        // The receiver lives as long as we do.
        self.requests.send(number).ok();
    }
}

/// Keys that wait in an applier: for its debounce, or for the delay of an `Action`.
pub(super) struct Delays<Key> {
    applier: Applier,
    /// What a placeholder's first reconcile is to return.
    actions: Arc<Mutex<AHashMap<String, Action>>>,
    numbers: AHashMap<Arc<Key>, u64>,
    waiting: AHashMap<u64, (Arc<Key>, Cause)>,
    counter: u64,
}

impl<Key: Eq + Hash> Delays<Key> {
    pub(super) fn new(config: Config) -> Self {
        let actions: Arc<Mutex<AHashMap<String, Action>>> = Arc::default();
        let pending = actions.clone();
        let applier = Applier::new(config.concurrency(0), move |placeholder, store| {
            // The placeholder will be missing after the action's delay, and so be reported.
            let removal = Event::Delete(placeholder.clone());
            store.lock().apply_watcher_event(&removal);
            let name = placeholder.metadata.name.as_deref().unwrap_or_default();
            let action = pending.lock().remove(name);
            future::ready(action.unwrap_or(Action::await_change())).boxed()
        });
        Self {
            applier,
            actions,
            numbers: AHashMap::new(),
            waiting: AHashMap::new(),
            counter: 0,
        }
    }

    /// Delays a key by the debounce. Each call begins that anew.
    pub(super) fn debounce(&mut self, key: Arc<Key>, cause: Cause) {
        let number = self.number(key, cause);
        self.applier.request(number);
    }

    /// Delays a key as `action` says.
    pub(super) fn delay(&mut self, key: Arc<Key>, action: Action, cause: Cause) {
        let number = self.number(key, cause);
        self.actions.lock().insert(number.to_string(), action);
        self.applier.apply(Event::Apply(placeholder(number)));
        self.applier.request(number);
    }

    pub(super) fn cancel(&mut self, key: &Key) {
        let Some(number) = self.numbers.remove(key) else {
            return;
        };
        self.waiting.remove(&number);
        self.actions.lock().remove(&number.to_string());
        self.applier.apply(Event::Delete(placeholder(number)));
        // An earlier request replaces a later one, so the applier then forgets the placeholder.
        self.applier.request(number);
    }

    pub(super) fn poll_due(&mut self, cx: &mut Context<'_>) -> Option<(Arc<Key>, Cause)> {
        while let Poll::Ready(Some(number)) = self.applier.missing.poll_next_unpin(cx) {
            if let Some((key, cause)) = self.waiting.remove(&number) {
                self.numbers.remove(&key);
                return Some((key, cause));
            }
        }
        None
    }

    fn number(&mut self, key: Arc<Key>, cause: Cause) -> u64 {
        self.counter += 1;
        let number = *self.numbers.entry(key.clone()).or_insert(self.counter);
        let (_, known) = self.waiting.entry(number).or_insert((key, cause));
        *known = known.most_urgent(cause);
        number
    }
}

/// Finds out how many reconciles a `Config` lets run at once, as far as that comes to matter. Its
/// applier gets placeholders that never finish, and we count how many it starts.
pub(super) struct ConcurrencyLimit {
    applier: Applier,
    offered: usize,
    started: Arc<AtomicUsize>,
}

impl ConcurrencyLimit {
    pub(super) fn new(config: Config) -> Self {
        let started = Arc::new(AtomicUsize::new(0));
        let counter = started.clone();
        let applier = Applier::new(config.debounce(Duration::ZERO), move |_, _| {
            counter.fetch_add(1, Relaxed);
            future::pending().boxed()
        });
        Self {
            applier,
            offered: 0,
            started,
        }
    }

    /// How many may run, as far as is known. It tries for more while `running` use them all.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, running: usize) -> usize {
        let started = self.started.load(Relaxed);
        if running < started {
            return started;
        }
        if started == self.offered {
            let more = self.offered..(self.offered * 2).max(16);
            self.offered = more.end;
            for number in more {
                self.applier.apply(Event::Apply(placeholder(number as u64)));
                self.applier.request(number as u64);
            }
        }
        // No placeholder is ever missing. Polling only lets the applier start them.
        while let Poll::Ready(Some(_)) = self.applier.missing.poll_next_unpin(cx) {}
        self.started.load(Relaxed)
    }
}

/// After a search that has failed, this many are skipped. Delays with jitter are never found, and
/// a search for each would cost as much as the applier.
const SEARCHES_TO_SKIP: u8 = 32;

/// How many of the delays that have been found are tried before a search.
const REMEMBERED: usize = 8;

/// Recognizes the usual delays of an `Action` by comparing, which spares them the applier.
#[derive(Default)]
pub(super) struct RoundDelays {
    recent: VecDeque<Duration>,
    searches_to_skip: u8,
}

impl RoundDelays {
    /// The delay, if it is whole seconds up to an hour, or hundredths up to ten seconds. `None`
    /// proves nothing.
    pub(super) fn of(&mut self, action: &Action) -> Option<Duration> {
        let is_it = |delay: &Duration| *action == Action::requeue(*delay);
        if let Some(delay) = self.recent.iter().copied().find(is_it) {
            return Some(delay);
        }
        if self.searches_to_skip > 0 {
            self.searches_to_skip -= 1;
            return None;
        }
        let seconds = (0..=3600).map(Duration::from_secs);
        let hundredths = (1..1000).map(|n| Duration::from_millis(10 * n));
        let Some(delay) = seconds.chain(hundredths).find(is_it) else {
            self.searches_to_skip = SEARCHES_TO_SKIP;
            return None;
        };
        self.recent.truncate(REMEMBERED - 1);
        self.recent.push_front(delay);
        Some(delay)
    }
}
