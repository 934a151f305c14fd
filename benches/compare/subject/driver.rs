//! A `Driver` or a `Controller`, with the same objects and the same `reconcile`.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{
    StreamExt,
    channel::mpsc,
    stream::{self, BoxStream},
};
use http_body::Frame;
use http_body_util::StreamBody;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    runtime::{
        Controller,
        controller::{Action, Config},
        reflector::ObjectRef,
    },
};
use kube_steady::{Cache, Driver};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Inside;
use crate::{
    driver::DRIVER,
    meter::{Meter, Reading},
};

const PAGE: usize = 500;

/// How many times every key is reconciled while the meter runs.
const LAPS: usize = 2;

pub async fn obey(inside: &Inside, verb: &str, action: &str) -> Reading {
    let keys = inside.setup["keys"].as_u64().unwrap() as usize;
    let is_ours = inside.setup["runner"] == DRIVER;
    match verb {
        "run" => cost(inside, is_ours, keys, action).await,
        _ => wait_of_an_edit(is_ours, keys).await,
    }
}

/// The CPU of one reconcile of each key, after the first two, and the peak since the start.
async fn cost(inside: &Inside, is_ours: bool, keys: usize, action: &str) -> Reading {
    let needs_triggers = action == "await";
    let action: fn() -> Action = match action {
        "await" => Action::await_change,
        "whole" => || Action::requeue(Duration::from_secs(1)),
        "fraction" => || Action::requeue(Duration::from_millis(500)),
        _ => || Action::requeue(Duration::from_secs_f64(0.5 + fastrand::f64() / 2.0)),
    };
    let mut runner = Runner::start(is_ours, keys, 0, move |_| async move { action() });
    let faults = inside.faults.clone();
    let work = tokio::spawn(async move {
        let from_the_start = Meter::start(&faults);
        runner.finish(keys).await;
        let mut before = 0.0;
        // Our cache decodes an object at its first two reads, as a `Controller` does in its first sync.
        for lap in 0..=LAPS {
            if needs_triggers {
                runner.trigger_all.unbounded_send(()).unwrap();
            }
            runner.finish(keys).await;
            if lap == 0 {
                before = from_the_start.stop()["cpu"];
            }
        }
        let mut reading = from_the_start.stop();
        reading.insert("cpu".into(), (reading["cpu"] - before) / LAPS as f64);
        reading
    });
    work.await.unwrap()
}

/// The time from the event of an edit to its reconcile, while eight workers take 5 ms for each key.
async fn wait_of_an_edit(is_ours: bool, keys: usize) -> Reading {
    let (started, mut starts) = mpsc::unbounded();
    let reconcile = move |object: Arc<ConfigMap>| {
        if object.metadata.generation == Some(2) {
            started.unbounded_send(Instant::now()).unwrap();
        }
        async {
            tokio::time::sleep(Duration::from_millis(5)).await;
            Action::await_change()
        }
    };
    let mut runner = Runner::start(is_ours, keys, 8, reconcile);
    // By then the whole backlog is queued, and the first key has left it.
    let first = runner.outcomes.next().await.unwrap();
    runner.finish(keys / 100).await;
    tokio::spawn(runner.outcomes.count());

    let event = json!({"type": "MODIFIED", "object": object(&first, 2)});
    let sent = Instant::now();
    runner
        .events
        .unbounded_send(format!("{event}\n").into())
        .unwrap();
    let wait = starts.next().await.unwrap() - sent;
    [("wait".into(), wait.as_secs_f64())].into()
}

struct Runner {
    /// The name of each object that has been reconciled.
    outcomes: BoxStream<'static, String>,
    trigger_all: mpsc::UnboundedSender<()>,
    events: mpsc::UnboundedSender<Bytes>,
}

impl Runner {
    fn start<F: Future<Output = Action> + Send + 'static>(
        is_ours: bool,
        keys: usize,
        concurrency: u16,
        reconcile: impl Fn(Arc<ConfigMap>) -> F + Send + 'static,
    ) -> Self {
        let (events, watch) = mpsc::unbounded();
        let client = server(keys, watch);
        let (trigger_all, triggers) = mpsc::unbounded();
        let reconcile = move |object, _| {
            let work = reconcile(object);
            async { Ok::<_, Infallible>(work.await) }
        };
        let outcomes = if is_ours {
            let cache = Cache::<ConfigMap>::builder(client).start();
            let driver = Driver::new(&cache).concurrency(concurrency.into());
            // This is what `reconcile_all_on` does.
            let every_key = move |()| {
                let objects = cache.list().unwrap().into_iter();
                stream::iter(objects.map(|it| ObjectRef::from_obj(&*it)))
            };
            let outcomes = driver
                .trigger(triggers.flat_map(every_key))
                .drive(reconcile, Arc::new(()));
            outcomes.map(|it| it.unwrap().0.name).boxed()
        } else {
            let outcomes = Controller::new(Api::<ConfigMap>::all(client), Default::default())
                .with_config(Config::default().concurrency(concurrency))
                .reconcile_all_on(triggers)
                .run(reconcile, |_, _, _| Action::await_change(), Arc::new(()));
            outcomes.map(|it| it.unwrap().0.name).boxed()
        };
        Self {
            outcomes,
            trigger_all,
            events,
        }
    }

    async fn finish(&mut self, reconciles: usize) {
        assert_eq!(
            self.outcomes.by_ref().take(reconciles).count().await,
            reconciles
        );
    }
}

fn object(name: &str, generation: u8) -> Value {
    let version = generation.to_string();
    json!({"metadata": {"name": name, "namespace": "shop", "uid": name, "resourceVersion": version, "generation": generation}})
}

/// Lists `keys` objects, and sends `events` to the first watch.
fn server(keys: usize, events: mpsc::UnboundedReceiver<Bytes>) -> Client {
    let events = Mutex::new(Some(events));
    let service = tower::service_fn(move |request: http::Request<_>| {
        let uri = request.uri().to_string();
        let chunks = if uri.contains("watch=true") {
            let events = stream::iter(events.lock().take()).flatten();
            events.chain(stream::pending()).boxed()
        } else {
            let token = uri.split_once("continue=");
            let start = token.map_or(0, |(_, start)| start.parse().unwrap());
            stream::iter([page(start, keys)]).boxed()
        };
        let frames = chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk)));
        std::future::ready(Ok::<_, Infallible>(http::Response::new(StreamBody::new(
            frames,
        ))))
    });
    Client::new(service, "default")
}

fn page(start: usize, keys: usize) -> Bytes {
    let end = keys.min(start + PAGE);
    let items: Vec<Value> = (start..end)
        .map(|n| object(&format!("app-{n}"), 1))
        .collect();
    let metadata =
        json!({"resourceVersion": "1", "continue": (end < keys).then(|| end.to_string())});
    json!({"kind": "ConfigMapList", "metadata": metadata, "items": items})
        .to_string()
        .into()
}
