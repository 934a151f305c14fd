//! A cache that compresses its objects, and one that holds them decoded.

use std::{hint::black_box, sync::Arc};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{
    Api,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{
    Cache, Driver, Error, ReadinessGate,
    cache::{CacheBuilder, Object},
    write::Barrier,
};

use super::{
    Inside,
    passes::{LONG, measure},
};
use crate::meter::{Meter, Reading};

/// How many objects one reconcile reads.
const READS_IN_A_SCOPE: usize = 100;

pub async fn obey(inside: &Inside, verb: &str, mode: &str) -> Reading {
    let pods = || Cache::<Pod>::builder(inside.client.clone());
    match verb {
        "pods" => measure(inside, synced(pods(), mode)).await,
        "secrets" => {
            measure(
                inside,
                synced(Cache::<Secret>::builder(inside.client.clone()), mode),
            )
            .await
        }
        "drive" => {
            let count = count_pods(inside).await;
            measure(inside, async {
                let reconcile = async |_, _| Ok::<_, Error>(Action::await_change());
                let cache = synced(pods(), mode).await;
                Driver::new(&cache)
                    .drive(reconcile, Arc::new(()))
                    .take(count)
                    .count()
                    .await;
                cache
            })
            .await
        }
        _ => reads(inside, pods(), mode).await,
    }
}

async fn count_pods(inside: &Inside) -> usize {
    let one = kube::api::ListParams::default().limit(1);
    let page = Api::<Pod>::all(inside.client.clone())
        .list_metadata(&one)
        .await
        .unwrap();
    1 + page.metadata.remaining_item_count.unwrap() as usize
}

async fn synced<K: Object>(builder: CacheBuilder<K>, mode: &str) -> Cache<K> {
    let cache = builder.start();
    (mode == "decoded").then(|| cache.store());
    cache.ready(LONG).await.unwrap();
    cache
}

fn config_maps(pod: &Pod) -> Vec<String> {
    let volumes = pod.spec.iter().flat_map(|it| it.volumes.iter().flatten());
    let names = volumes.filter_map(|it| Some(it.config_map.as_ref()?.name.clone()));
    names.collect()
}

async fn reads(inside: &Inside, builder: CacheBuilder<Pod>, mode: &str) -> Reading {
    let meter = Meter::start(&inside.faults);
    let cache = synced(builder.index("map", config_maps), mode).await;
    let sync = meter.stop();

    let meter = Meter::start(&inside.faults);
    let pods = cache.list().unwrap();
    let list = meter.stop();
    let references: Vec<_> = pods.iter().map(|it| ObjectRef::from_obj(&**it)).collect();
    let keys: Vec<String> = (0..pods.len() / 10).map(|n| format!("app-{n}")).collect();
    drop(pods);

    let mean_cpu = |count: usize, read: &dyn Fn(usize)| {
        let meter = Meter::start(&inside.faults);
        (0..count).for_each(read);
        meter.stop()["cpu"] / count as f64
    };
    let get = |n: usize| drop(black_box(cache.get(&references[n]).unwrap().unwrap()));
    let relist = |_| drop(black_box(cache.list().unwrap()));
    let barrier = Barrier::new(inside.client.clone());
    let meter = Meter::start(&inside.faults);
    for first in (0..references.len())
        .step_by(READS_IN_A_SCOPE)
        .cycle()
        .take(1000)
    {
        let reads = (first..first + READS_IN_A_SCOPE).map(|n| n % references.len());
        barrier
            .scope(async {
                reads.for_each(get);
                Ok::<_, Error>(())
            })
            .await
            .unwrap();
    }
    let tracked = meter.stop()["cpu"] / (1000 * READS_IN_A_SCOPE) as f64;
    let lookup = |n: usize| assert_eq!(cache.by_index("map", &keys[n]).unwrap().len(), 10);
    let figures = [
        ("sync", sync["cpu"]),
        ("first list", list["cpu"]),
        ("list", mean_cpu(100, &relist)),
        (
            "get",
            mean_cpu(10 * references.len(), &|n| get(n % references.len())),
        ),
        ("tracked get", tracked),
        ("lookup", mean_cpu(keys.len(), &lookup)),
    ];
    figures.map(|(name, value)| (name.to_owned(), value)).into()
}
