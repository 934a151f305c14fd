use serde_json::json;

use super::*;

/// Text that only a dictionary can shrink.
fn noise(seed: u64, length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.alphanumeric()).collect()
}

fn pack(packer: &Packer, workload: &str, spec: &str) -> Arc<Packed> {
    let metadata = json!({"name": "a", "generateName": workload});
    let json = json!({"metadata": metadata, "spec": spec}).to_string();
    let packed = packer.pack(workload, json.as_bytes());
    assert_eq!(packed.json(), json.as_bytes());
    packed
}

#[test]
fn the_pods_of_a_workload_share_a_dictionary_in_whatever_order_they_come() {
    let packer = Packer::default();
    let round = || (0..10).map(|n| pack(&packer, &n.to_string(), &noise(n, 5000)));
    let _firsts: Vec<_> = round().collect();
    for second in round() {
        assert!(second.compressed.len() < 200);
    }
}

#[test]
fn a_workload_that_changes_gets_a_new_dictionary_and_the_old_one_goes() {
    let packer = Packer::default();
    let old = pack(&packer, "db-", &noise(1, 5000));
    let _new = pack(&packer, "db-", &noise(2, 5000));
    assert_eq!(Arc::strong_count(&old), 1);
    assert!(pack(&packer, "db-", &noise(2, 5000)).compressed.len() < 200);
}

#[test]
fn an_object_keeps_no_dictionary_that_is_much_larger_or_too_long() {
    let packer = Packer::default();
    for (first, second) in [(50_000, 5000), (70_000, 60_000)] {
        let _first = pack(&packer, "", &noise(1, first));
        assert!(pack(&packer, "", &noise(1, second)).dictionary.is_none());
    }
}

#[test]
fn churn_leaves_nothing_behind() {
    let packer = Packer::default();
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
    let dictionaries = packer.dictionaries.lock();
    assert!(dictionaries.by_workload.len() <= MIN_SWEEP);
}
