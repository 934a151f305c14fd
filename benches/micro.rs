//! Decoders and plans, with no server: each answer is canned, and comes from memory.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Pod},
    rbac::v1::Role,
};
use kube::Client;
use kube_steady::{
    Cache, ReadinessGate, Reason, Result, async_trait,
    pods::Pods,
    projection::{KeySource, KeyUsage, Projector, Workloads},
    propagation::{Propagator, Rule, Verdict},
    testing::{MemoryPods, MemoryTokens},
    tokens::TokenReaper,
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const COUNT: usize = 500;

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

fn list(items: impl Iterator<Item = Value>) -> Bytes {
    json!({"kind": "List", "metadata": {"resourceVersion": "1"}, "items": items.collect::<Vec<_>>()})
        .to_string()
        .into()
}

/// Answers a path that ends in one of these names, and has nothing of any other kind.
fn canned(answers: Vec<(&'static str, Bytes)>) -> Client {
    let empty = list(std::iter::empty());
    let service = tower::service_fn(move |request: http::Request<_>| {
        let body = answers
            .iter()
            .find(|(name, _)| request.uri().path().ends_with(name))
            .map_or(&empty, |(_, body)| body)
            .clone();
        let chunks = (0..body.len())
            .step_by(16 << 10)
            .map(move |at| body.slice(at..body.len().min(at + (16 << 10))));
        let is_watch = request
            .uri()
            .query()
            .is_some_and(|query| query.contains("watch=true"));
        let chunks = if is_watch {
            stream::pending().boxed()
        } else {
            stream::iter(chunks).boxed()
        };
        let frames = chunks.map(|chunk| Ok::<_, Infallible>(http_body::Frame::data(chunk)));
        std::future::ready(Ok::<_, Infallible>(http::Response::new(
            http_body_util::StreamBody::new(frames),
        )))
    });
    Client::new(service, "default")
}

fn pods() -> Bytes {
    let fields: serde_json::Map<_, _> = (0..200)
        .map(|n| (format!("f:field{n}"), json!({".": {}})))
        .collect();
    list((0..COUNT).map(|n| {
        let env: Vec<Value> = (0..20).map(|n| json!({"name": format!("VARIABLE_{n}"), "value": "some ordinary value"})).collect();
        let container = json!({"name": "main", "env": env, "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
        let volume = json!({"name": "v", "configMap": {"name": "config", "items": [{"key": format!("key-{}", n % 50), "path": "p"}]}});
        let metadata = json!({"name": format!("p{n}"), "namespace": "ns", "uid": "u", "resourceVersion": "1", "managedFields": [{"fieldsV1": fields}]});
        json!({"metadata": metadata, "spec": {"containers": [container, container, container], "volumes": [volume]}})
    }))
}

fn decoders(criterion: &mut Criterion) {
    let (runtime, body, mut group) = (
        runtime(),
        pods(),
        criterion.benchmark_group("decode 500 pods"),
    );
    let _inside = runtime.enter();
    let client = canned(vec![("pods", body.clone())]);
    let sync = |gate: &dyn ReadinessGate| runtime.block_on(gate.ready(Duration::MAX)).unwrap();
    let (usage, source) = (
        Workloads::builder(client.clone()).start(),
        KeySource::new::<ConfigMap>("ns", "config").unwrap(),
    );
    group.throughput(Throughput::Bytes(body.len() as u64));
    group.bench_function("serde_json into Pod", |it| {
        it.iter(|| serde_json::from_slice::<kube::core::ObjectList<Pod>>(&body).unwrap())
    });
    group.bench_function("Cache<Pod>", |it| {
        it.iter(|| sync(&Cache::<Pod>::builder(client.clone()).start()))
    });
    group.bench_function("Pods", |it| {
        it.iter(|| sync(&Pods::builder(client.clone()).start()))
    });
    group.bench_function("Workloads::live", |it| {
        it.iter(|| assert_eq!(runtime.block_on(usage.live(&source)).unwrap().len(), COUNT))
    });
}

struct Everywhere;

#[async_trait]
impl Rule<Role> for Everywhere {
    fn targets(&self, _: &Role) -> Result<Vec<String>> {
        Ok((0..COUNT).map(|n| format!("ns{n}")).collect())
    }

    async fn belongs(&self, _: &Role, _: &str) -> Result<Verdict> {
        Ok(Verdict::Belongs)
    }
}

fn plans(criterion: &mut Criterion) {
    let (runtime, mut group) = (
        runtime(),
        criterion.benchmark_group("plan a converged pass"),
    );
    let _inside = runtime.enter();

    let (inventory, tokens) = (MemoryPods::default(), MemoryTokens::default());
    (0..COUNT)
        .for_each(|n| drop(tokens.issue(Some(inventory.create("ns", &format!("p{n}")).unwrap()))));
    // A new reaper each time: one rests between its lists.
    let sweep = |reaper: TokenReaper<_, _>| {
        assert_eq!(
            runtime
                .block_on(reaper.sweep())
                .unwrap()
                .count(Reason::Current),
            COUNT
        )
    };
    group.bench_function("500 tokens", |it| {
        it.iter_batched(
            || TokenReaper::new(&tokens, &inventory),
            sweep,
            BatchSize::SmallInput,
        )
    });

    let data: serde_json::Map<_, _> = (0..50)
        .map(|n| (format!("key-{n}"), "value".into()))
        .collect();
    let annotation = json!({"format": 1, "keys": data.keys().collect::<Vec<_>>()}).to_string();
    let metadata = json!({"name": "config", "namespace": "ns", "uid": "u", "resourceVersion": "1", "labels": {"kube-steady/projector": "bench"}, "annotations": {"kube-steady/projection": annotation}});
    let client = canned(vec![
        ("pods", pods()),
        (
            "configmaps/config",
            json!({"metadata": metadata, "data": data})
                .to_string()
                .into(),
        ),
    ]);
    let projector =
        Projector::new(client.clone(), "bench", Workloads::builder(client).start()).dry_run(true);
    let empty: ConfigMap =
        serde_json::from_value(json!({"metadata": {"name": "config", "namespace": "ns"}})).unwrap();
    group.bench_function("50 keys that 500 pods hold", |it| {
        it.iter(|| {
            assert_eq!(
                runtime
                    .block_on(projector.reconcile(empty.clone()))
                    .unwrap()
                    .count(Reason::InUse),
                50
            )
        })
    });

    let role = |namespace: String| {
        let annotation =
            json!({"format": 1, "origin": "org", "copy": format!("{namespace}/r")}).to_string();
        let (labels, annotations) = (namespace != "org")
            .then(|| {
                (
                    json!({"kube-steady/propagator": "bench"}),
                    json!({"kube-steady/propagation": annotation}),
                )
            })
            .unzip();
        let metadata = json!({"name": "r", "namespace": namespace, "uid": "u", "resourceVersion": "1", "labels": labels, "annotations": annotations});
        json!({"metadata": metadata, "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]}]})
    };
    let roles = list(
        (0..COUNT)
            .map(|n| format!("ns{n}"))
            .chain(["org".into()])
            .map(role),
    );
    let propagator = Propagator::new(
        Cache::<Role>::builder(canned(vec![("roles", roles)])),
        "bench",
        Everywhere,
    );
    group.bench_function("500 copies", |it| {
        it.iter(|| {
            assert_eq!(
                runtime
                    .block_on(propagator.sweep())
                    .unwrap()
                    .count(Reason::Current),
                COUNT
            )
        })
    });
}

criterion_group!(benches, decoders, plans);
criterion_main!(benches);
