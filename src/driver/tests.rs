//! The driver against a model, in virtual time.

use std::{collections::HashSet, task::Context};

use futures::channel::mpsc;
use parking_lot::Mutex;
use proptest::prelude::*;

use super::{queue::RunCause, sources::SourceEvent, *};
use crate::{Result, gate::Readiness, internal::properties::seeded, testing::MemoryGate};

const KEYS: usize = 5;

/// Its reference count shows whether the driver still holds it.
type Key = Arc<usize>;

#[derive(Clone, Debug)]
enum Step {
    Edit(usize),
    Trigger(usize),
    Delete(usize),
    Gate(bool),
    Outage(bool),
    Wait(u64),
}

#[derive(Clone, Copy, Debug)]
enum Behaviour {
    Succeed,
    Requeue(u64),
    Fail,
    Panic,
    Hang,
}

#[derive(Clone, Debug)]
struct Setup {
    concurrency: usize,
    has_policy: bool,
    debounce: Option<u64>,
    min_interval: u64,
}

#[derive(Default)]
struct Model {
    alive: HashSet<usize>,
    /// The keys that have been triggered since they last started.
    triggered: HashSet<usize>,
    running: HashSet<usize>,
    is_closed: bool,
    /// The driver turns a panic into an item, so broken rules are collected instead.
    broken: Vec<String>,
    script: Vec<(u64, Behaviour)>,
    starts: usize,
}

struct Objects(Arc<Mutex<Model>>);

impl Primary<Key, Key> for Objects {
    fn get(&self, key: &Key) -> Result<Option<Key>> {
        Ok(self.admit(key.clone()))
    }

    fn admit(&self, key: Key) -> Option<Key> {
        self.0.lock().alive.contains(&*key).then_some(key)
    }

    fn is_gone(&self, key: &Key) -> bool {
        self.admit(key.clone()).is_none()
    }

    fn versions(&self) -> BoxStream<'static, (Key, Option<Key>)> {
        unreachable!()
    }

    fn describe(&self) -> primary::Describe<Key> {
        fmt::Debug::fmt
    }
}

impl TriggerSource<Key> for mpsc::UnboundedReceiver<SourceEvent<Key>> {
    fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<SourceEvent<Key>>) {
        while let std::task::Poll::Ready(Some(event)) = self.poll_next_unpin(cx) {
            events.push(event);
        }
    }
}

/// Marks a key as running until its reconcile ends or is dropped.
struct Running(Arc<Mutex<Model>>, usize);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.lock().running.remove(&self.1);
    }
}

fn reconcile(
    key: usize,
    shared: Arc<Mutex<Model>>,
    limit: usize,
) -> impl Future<Output = Result<Action, ()>> {
    let mut model = shared.lock();
    if !model.running.insert(key) {
        model.broken.push(format!("{key} runs twice at once"));
    }
    if limit > 0 && model.running.len() > limit {
        model.broken.push(format!("{key} has no slot"));
    }
    if model.is_closed {
        model.broken.push(format!("{key} passed a closed gate"));
    }
    model.triggered.remove(&key);
    model.starts += 1;
    let (millis, behaviour) = model.script[model.starts % model.script.len()];
    drop(model);
    let running = Running(shared, key);
    async move {
        let _running = running;
        tokio::time::sleep(Duration::from_millis(millis)).await;
        match behaviour {
            Behaviour::Succeed => Ok(Action::await_change()),
            Behaviour::Requeue(millis) => Ok(Action::requeue(Duration::from_millis(millis))),
            Behaviour::Fail => Err(()),
            Behaviour::Panic => std::panic::resume_unwind(Box::new("on purpose")),
            Behaviour::Hang => future::pending().await,
        }
    }
}

async fn check(setup: Setup, script: Vec<(u64, Behaviour)>, steps: Vec<Step>) {
    let keys: Vec<Key> = (0..KEYS).map(Arc::new).collect();
    let model = Arc::new(Mutex::new(Model {
        script,
        ..Model::default()
    }));
    let (events, source) = mpsc::unbounded();
    let (gate, secondary) = (MemoryGate::default(), MemoryGate::default());
    let mut driver = Driver::build("model", Objects(model.clone()))
        .gate(gate.clone())
        .depends_on(secondary.clone())
        .concurrency(setup.concurrency)
        .min_interval(Duration::from_millis(setup.min_interval))
        .timeout(Duration::from_secs(1));
    driver.sources.push(Box::new(source));
    if let Some(millis) = setup.debounce {
        driver = driver.debounce(Duration::from_millis(millis));
    }
    let reconcile = move |key: Key, model| reconcile(*key, model, setup.concurrency);
    let outcomes = match setup.has_policy {
        true => driver.run(reconcile, |_, _, _| Action::await_change(), model.clone()),
        false => driver.drive(reconcile, model.clone()),
    };
    let _driver = tokio::spawn(outcomes.for_each(async |_| ()));

    let play = async |step: Step| {
        let send = |event| events.unbounded_send(event).unwrap();
        if let Step::Wait(millis) = step {
            return tokio::time::sleep(Duration::from_millis(millis)).await;
        }
        let mut model = model.lock();
        match step {
            Step::Edit(key) => {
                model.alive.insert(key);
                model.triggered.insert(key);
                send(SourceEvent::Changed(keys[key].clone(), RunCause::Edit));
            }
            Step::Trigger(key) => {
                if model.alive.contains(&key) {
                    model.triggered.insert(key);
                }
                send(SourceEvent::Trigger(keys[key].clone(), RunCause::Related));
            }
            Step::Delete(key) => {
                model.alive.remove(&key);
                model.triggered.remove(&key);
                send(SourceEvent::Gone(keys[key].clone()));
            }
            Step::Gate(is_open) => {
                model.is_closed = !is_open;
                gate.set_readiness(match is_open {
                    true => Readiness::ready(),
                    false => Readiness::standby(),
                });
            }
            Step::Outage(is_out) => secondary.set_readiness(match is_out {
                true => Readiness::failed(crate::Error::invalid("on purpose")),
                false => Readiness::ready(),
            }),
            Step::Wait(_) => {}
        }
    };
    for step in steps {
        play(step).await;
    }
    // Keys that requeue at once, or keep failing, compete with the keys that have been triggered.
    play(Step::Gate(true)).await;
    play(Step::Wait(30_000)).await;
    assert_eq!(model.lock().broken, [""; 0]);
    assert_eq!(
        model.lock().triggered,
        HashSet::new(),
        "these were never run"
    );

    play(Step::Gate(setup.has_policy)).await;
    for key in 0..KEYS {
        play(Step::Trigger(key)).await;
        play(Step::Wait(1)).await;
        play(Step::Delete(key)).await;
    }
    play(Step::Wait(3000)).await;
    for key in &keys {
        assert_eq!(Arc::strong_count(key), 1, "{key} is gone, but remembered");
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => (0..KEYS).prop_map(Step::Edit),
        4 => (0..KEYS).prop_map(Step::Trigger),
        2 => (0..KEYS).prop_map(Step::Delete),
        1 => any::<bool>().prop_map(Step::Gate),
        1 => any::<bool>().prop_map(Step::Outage),
        6 => (0..400u64).prop_map(Step::Wait),
    ];
    prop::collection::vec(step, 1..60)
}

fn script() -> impl Strategy<Value = Vec<(u64, Behaviour)>> {
    let delays = prop::sample::select(vec![0, 150, 1000, 60_000, 60_001]);
    let behaviour = prop_oneof![
        4 => Just(Behaviour::Succeed),
        2 => delays.prop_map(Behaviour::Requeue),
        2 => Just(Behaviour::Fail),
        1 => Just(Behaviour::Panic),
        1 => Just(Behaviour::Hang),
    ];
    prop::collection::vec((50..300u64, behaviour), 1..8)
}

prop_compose! {
    fn setup()(
        concurrency in 0..3usize,
        has_policy: bool,
        debounce in prop::option::weighted(0.3, 0..200u64),
        min_interval in prop::sample::select(vec![0, 0, 500]),
    ) -> Setup {
        Setup { concurrency, has_policy, debounce, min_interval }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn every_trigger_is_run_once_at_a_time_and_nothing_outlives_its_object(
        setup in setup(),
        script in script(),
        steps in steps(),
    ) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(check(setup, script, steps));
    }

    #[test]
    fn no_priority_starves_under_any_mix_of_the_others(busy in prop::array::uniform4(any::<bool>())) {
        let causes = [RunCause::Edit, RunCause::Related, RunCause::Retry, RunCause::Start];
        let mut queue = queue::Queue::new();
        let now = tokio::time::Instant::now();
        let mut last_round = [0; 4];
        for round in 1..500 {
            for key in (0..4).filter(|key| busy[*key]) {
                prop_assert!(round - last_round[key] <= 32, "{key} starves");
                queue.add(Arc::new(key), causes[key], now);
            }
            if let Some(key) = queue.pop() {
                last_round[*key] = round;
                queue.start(&key);
                queue.put_back(key);
            }
        }
    }
}
