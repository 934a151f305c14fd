//! The ways to keep up with every pod.

use std::{
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, reflector, reflector::ObjectRef, watcher},
};
use kube_steady::{
    Cache, ReadinessGate,
    cache::Object,
    pods::{PodInventory, PodRef, Pods, Sighting},
    testing::{Fault, Injection},
};
use parking_lot::Mutex;
use serde_json::json;

use super::Inside;
use crate::{
    caches::{CACHE, CLEARED, METADATA, PODS, STOCK, WITH_STORE},
    meter::{Meter, Reading},
};

type Has = Box<dyn Fn(&PodRef) -> bool>;

pub struct Watcher {
    has: Has,
    /// How many events it has handed on.
    events: Arc<AtomicUsize>,
    changes: Option<Box<dyn Fn() -> BoxStream<'static, ()>>>,
    meter: Meter,
    deaf: Option<Injection>,
}

impl Watcher {
    pub fn start(role: &str, inside: &Inside) -> Self {
        let (meter, client, events) = (
            Meter::start(&inside.faults),
            inside.client.clone(),
            Arc::<AtomicUsize>::default(),
        );
        let mut changes = None::<Box<dyn Fn() -> BoxStream<'static, ()>>>;
        let has: Has = match role {
            STOCK => reflect::<Pod>(client, false, events.clone()),
            CLEARED => reflect::<Pod>(client, true, events.clone()),
            METADATA => reflect::<PartialObjectMeta<Pod>>(client, true, events.clone()),
            CACHE | WITH_STORE => {
                let cache = Cache::<Pod>::builder(client).start();
                (role == WITH_STORE).then(|| cache.store());
                let source = cache.clone();
                changes = Some(Box::new(move || source.changes().map(drop).boxed()));
                Box::new(move |pod| cache.get(&reference(pod)).is_ok_and(|it| it.is_some()))
            }
            PODS => {
                let pods = Pods::builder(client).start();
                Box::new(move |pod| {
                    pods.readiness().state().is_open() && pods.cached(pod) == Sighting::Present
                })
            }
            _ => floor(client),
        };
        Self {
            has,
            events,
            changes,
            meter,
            deaf: None,
        }
    }

    pub async fn obey(&mut self, inside: &Inside, verb: &str, argument: &str) -> Reading {
        let faults = &inside.faults;
        let is_watch = |it: &kube_steady::testing::Request| it.verb() == "watch";
        let mut changes = self
            .changes
            .as_ref()
            .filter(|_| verb == "relist")
            .map(|changes| changes());
        let mut drain = || std::iter::from_fn(|| changes.as_mut()?.next().now_or_never()?).count();
        drain();
        let mut _expiry = None;
        match verb {
            "start" => self.meter = Meter::start(faults),
            "deafen" => self.deaf = Some(faults.inject(Fault::DropEvents, is_watch)),
            "relist" => {
                let expired = json!({"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}});
                self.meter = Meter::start(faults);
                self.events.store(0, Relaxed);
                _expiry = Some((
                    faults.inject_once(Fault::respond(200, format!("{expired}\n")), is_watch),
                    faults.inject_once(Fault::CutEvents, is_watch),
                ));
                self.deaf = None;
            }
            _ => {}
        }
        if let Some((namespace, name)) = argument.split_once('/') {
            let pod = PodRef::new(namespace, name).unwrap();
            let listing = || {
                faults
                    .requests()
                    .last()
                    .is_some_and(|it| it.verb() == "list")
            };
            while !(self.has)(&pod) || listing() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        let mut reading = self.meter.stop();
        reading.insert(
            "events".into(),
            (self.events.load(Relaxed) + drain()) as f64,
        );
        reading
    }
}

fn reference<K: Object<DynamicType = ()>>(pod: &PodRef) -> ObjectRef<K> {
    ObjectRef::new(pod.name()).within(pod.namespace())
}

fn reflect<K: Object<DynamicType = ()> + Debug>(
    client: Client,
    clear: bool,
    events: Arc<AtomicUsize>,
) -> Has {
    let (store, writer) = reflector::store::<K>();
    let watching = watcher(Api::<K>::all(client), Default::default()).modify(move |pod| {
        if clear {
            pod.meta_mut().managed_fields = None;
        }
    });
    tokio::spawn(
        watching
            .reflect(writer)
            .touched_objects()
            .for_each(move |event| {
                events.fetch_add(event.is_ok().into(), Relaxed);
                async {}
            }),
    );
    Box::new(move |pod| store.get(&reference(pod)).is_some())
}

/// Downloads the metadata and discards it, but for noting the benchmark's marker pods.
fn floor(client: Client) -> Has {
    let markers = Arc::new(Mutex::new(Vec::<Vec<u8>>::new()));
    let seen = markers.clone();
    let download = move |query: String, shape: &str| {
        let request = http::Request::get(format!("/api/v1/pods?{query}")).header(
            "accept",
            format!("application/json;as={shape};g=meta.k8s.io;v=v1"),
        );
        let (client, seen, request) = (
            client.clone(),
            seen.clone(),
            request.body(Vec::new().into()).unwrap(),
        );
        async move {
            let (mut body, mut head) = (client.send(request).await.unwrap().into_body(), None);
            let marker = memchr::memmem::Finder::new(b"\"marker-");
            while let Some(Ok(bytes)) = body
                .frame()
                .await
                .map(|frame| frame.map(|it| it.into_data().unwrap_or_default()))
            {
                head.get_or_insert_with(|| {
                    String::from_utf8_lossy(&bytes[..bytes.len().min(1000)]).into_owned()
                });
                seen.lock().extend(
                    marker
                        .find_iter(&bytes)
                        .map(|at| bytes[at + 1..].iter().take(15).copied().collect()),
                );
            }
            head.unwrap_or_default()
        }
    };
    let field = |head: &str, name: &str| {
        Some(
            head.split("\"items\"")
                .next()?
                .split_once(&format!("\"{name}\":\""))?
                .1
                .split('"')
                .next()?
                .to_owned(),
        )
    };
    tokio::spawn(async move {
        loop {
            let mut head = download("limit=500".into(), "PartialObjectMetadataList").await;
            while let Some(token) = field(&head, "continue") {
                head = download(
                    format!("limit=500&continue={token}"),
                    "PartialObjectMetadataList",
                )
                .await;
            }
            let watch = format!(
                "watch=true&resourceVersion={}",
                field(&head, "resourceVersion").unwrap()
            );
            while !download(watch.clone(), "PartialObjectMetadata")
                .await
                .contains("ERROR")
            {}
        }
    });
    Box::new(move |pod| markers.lock().iter().any(|it| it == pod.name().as_bytes()))
}
