//! A cache in either mode: its first sync, and its reads.

use std::hint::black_box;

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::runtime::reflector::ObjectRef;
use kube_steady::{
    Cache, ReadinessGate,
    cache::{CacheBuilder, Object},
};

use super::{
    Inside,
    passes::{LONG, measure},
};
use crate::meter::{Meter, Reading};

pub async fn obey(inside: &Inside, verb: &str, mode: &str) -> Reading {
    let is_compact = mode == "compact";
    let pods = || Cache::<Pod>::builder(inside.client.clone()).compact(is_compact);
    match verb {
        "pods" => measure(inside, synced(pods())).await,
        "secrets" => {
            let secrets = Cache::<Secret>::builder(inside.client.clone());
            measure(inside, synced(secrets.compact(is_compact))).await
        }
        _ => reads(inside, pods()).await,
    }
}

async fn synced<K: Object>(builder: CacheBuilder<K>) -> Cache<K> {
    let cache = builder.start();
    cache.ready(LONG).await.unwrap();
    cache
}

fn config_maps(pod: &Pod) -> Vec<String> {
    let volumes = pod.spec.iter().flat_map(|it| it.volumes.iter().flatten());
    let names = volumes.filter_map(|it| Some(it.config_map.as_ref()?.name.clone()));
    names.collect()
}

async fn reads(inside: &Inside, builder: CacheBuilder<Pod>) -> Reading {
    let meter = Meter::start(&inside.faults);
    let cache = synced(builder.index("map", config_maps)).await;
    let sync = meter.stop();

    let meter = Meter::start(&inside.faults);
    let pods = cache.list().unwrap();
    let list = meter.stop();
    let references: Vec<_> = pods.iter().map(|it| ObjectRef::from_obj(&**it)).collect();
    let texts: Vec<String> = pods
        .iter()
        .map(|it| serde_json::to_string(&**it).unwrap())
        .collect();
    let keys: Vec<String> = (0..pods.len() / 10).map(|n| format!("app-{n}")).collect();
    drop(pods);

    let mean_cpu = |count: usize, read: &dyn Fn(usize)| {
        let meter = Meter::start(&inside.faults);
        (0..count).for_each(read);
        meter.stop()["cpu"] / count as f64
    };
    let get = |n: usize| drop(black_box(cache.get(&references[n]).unwrap().unwrap()));
    let decode = |n: usize| drop(black_box(serde_json::from_str::<Pod>(&texts[n]).unwrap()));
    let lookup = |n: usize| assert_eq!(cache.by_index("map", &keys[n]).unwrap().len(), 10);
    let figures = [
        ("sync", sync["cpu"]),
        ("list", list["cpu"]),
        ("list peak", list["peak"]),
        ("get", mean_cpu(references.len(), &get)),
        ("decode", mean_cpu(texts.len(), &decode)),
        ("lookup", mean_cpu(keys.len(), &lookup)),
    ];
    figures.map(|(name, value)| (name.to_owned(), value)).into()
}
