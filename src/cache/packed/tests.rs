use std::collections::HashSet;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube_client::core::{ApiResource, DynamicObject};
use serde_json::json;

use super::*;
use crate::{
    cache::{held::Held, objects::Stored},
    testing::MemoryCache,
};

/// Text that only a dictionary can shrink.
fn noise(seed: u64, length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.alphanumeric()).collect()
}

fn packer() -> Packer {
    let names = Names {
        resource: "pods".into(),
        gate: "pods".into(),
    };
    Packer::new(names, false)
}

fn pack(packer: &Packer, workload: &str, spec: &str) -> Arc<Packed> {
    let metadata = json!({"name": "a", "generateName": workload});
    let json = json!({"metadata": metadata, "spec": spec}).to_string();
    let packed = packer.pack(&Meta::parse(json.as_bytes()).unwrap(), json.as_bytes());
    assert_eq!(packed.json(), json.as_bytes());
    packed
}

#[test]
fn the_pods_of_a_workload_share_a_dictionary_in_whatever_order_they_come() {
    let packer = packer();
    let round = || (0..10).map(|n| pack(&packer, &n.to_string(), &noise(n, 5000)));
    let _firsts: Vec<_> = round().collect();
    for second in round() {
        assert!(second.compressed.len() < 200);
    }
}

#[test]
fn a_workload_that_changes_gets_a_new_dictionary_and_the_old_one_goes() {
    let packer = packer();
    let old = pack(&packer, "db-", &noise(1, 5000));
    let _new = pack(&packer, "db-", &noise(2, 5000));
    assert_eq!(Arc::strong_count(&old), 1);
    assert!(pack(&packer, "db-", &noise(2, 5000)).compressed.len() < 200);
}

#[test]
fn an_object_keeps_no_dictionary_that_is_much_larger_or_too_long() {
    let packer = packer();
    for (first, second) in [(50_000, 5000), (70_000, 60_000)] {
        let _first = pack(&packer, "", &noise(1, first));
        assert!(pack(&packer, "", &noise(1, second)).dictionary.is_none());
    }
}

#[test]
fn churn_leaves_nothing_behind() {
    let packer = packer();
    let mut alive = std::collections::VecDeque::new();
    let mut all = Vec::new();
    for n in 0..3000 {
        let workload = n / 3;
        let packed = pack(&packer, &workload.to_string(), &noise(workload, 500));
        all.push(Arc::downgrade(&packed));
        alive.push_front(packed);
        alive.truncate(10);
    }
    let kept = all.iter().filter(|it| it.strong_count() > 0).count();
    assert_eq!(kept, 11, "the ten, and the dictionary of the oldest");
    let dictionaries = packer.dictionaries.as_ref().unwrap().lock();
    assert!(dictionaries.by_workload.len() <= MIN_SWEEP);
}

/// How many dictionaries a cache of this kind uses for five objects that are alike.
fn dictionaries_of(kind: ApiResource) -> usize {
    let memory = MemoryCache::new_with(kind.clone(), |it| it.compact(true));
    for name in ["a", "b", "c", "d", "e"] {
        let data = json!({"data": {"key": noise(1, 4000)}});
        let object = DynamicObject::new(name, &kind).within("ns").data(data);
        memory.insert(&object).unwrap();
    }
    let cache = memory.cache();
    let table = cache.informer().peek();
    let dictionaries = table.values(None).flatten().filter_map(|it| {
        let Held::Packed(packed) = &it.object else {
            panic!("it is not packed");
        };
        packed.dictionary.as_ref().map(Arc::as_ptr)
    });
    dictionaries.collect::<HashSet<_>>().len()
}

#[test]
fn secrets_never_enter_a_dictionary() {
    assert_eq!(dictionaries_of(ApiResource::erase::<ConfigMap>(&())), 1);
    assert_eq!(dictionaries_of(ApiResource::erase::<Secret>(&())), 0);
}

#[test]
fn a_value_in_the_table_is_three_words() {
    assert_eq!(
        size_of::<Result<Stored<ConfigMap>>>(),
        3 * size_of::<usize>()
    );
}
