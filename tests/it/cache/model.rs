//! Whatever happens to its objects, a cache that compresses them answers as one that holds them decoded.

use std::collections::BTreeSet;

use kube::{api::ObjectMeta, runtime::reflector::ObjectRef};
use kube_steady::testing::MemoryCache;
use serde::{Deserialize, Deserializer};

use super::*;

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const NAMESPACES: [&str; 2] = ["one", "two"];

#[derive(Clone, Debug, kube::Resource, Deserialize, Serialize)]
#[resource(inherit = ConfigMap)]
struct Sample {
    metadata: ObjectMeta,
    text: String,
    #[serde(deserialize_with = "not_zero")]
    group: u8,
}

fn not_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u8, D::Error> {
    std::num::NonZero::deserialize(deserializer).map(std::num::NonZero::get)
}

fn any_sample(random: &mut fastrand::Rng) -> Sample {
    // The texts come from few seeds, so that many objects are alike.
    let mut words = fastrand::Rng::with_seed(random.u64(..2));
    let length = random.choice([0, 10, 500, 600, 700]).unwrap();
    let mut pick = |options: &[&str]| random.choice(options).map(|it| it.to_string());
    let metadata = ObjectMeta {
        name: pick(&NAMES),
        namespace: pick(&NAMESPACES),
        generate_name: pick(&["x-", "\"é\\"]),
        ..ObjectMeta::default()
    };
    Sample {
        metadata,
        text: (0..length).map(|_| words.char('\0'..'é')).collect(),
        group: random.u8(..4),
    }
}

fn listed(listing: kube_steady::Result<Vec<Arc<Sample>>>) -> String {
    let objects = listing.map(|it| BTreeSet::from_iter(it.iter().map(|it| format!("{it:?}"))));
    format!("{objects:?}")
}

fn answers(cache: &Cache<Sample>, has_store: bool) -> Vec<String> {
    let mut answers = vec![listed(cache.list()), listed(cache.by_index("group", "1"))];
    let readable = cache.list_readable(None).unwrap();
    answers.push(format!(
        "{:?} {}",
        readable.unreadable(),
        listed(Ok(readable.to_vec()))
    ));
    for namespace in NAMESPACES {
        answers.push(listed(cache.list_in(namespace)));
        answers.push(listed(cache.by_index_in(namespace, "group", "2")));
        for name in NAMES {
            let reference = ObjectRef::new(name).within(namespace);
            answers.push(format!("{:?}", cache.get(&reference)));
            let stored = has_store.then(|| cache.store().get(&reference));
            answers.push(format!("{stored:?}"));
        }
    }
    answers
}

#[test]
fn answers_and_changes_are_the_same_however_objects_are_held() {
    for seed in 0..16 {
        let start = || {
            MemoryCache::new(|mut builder: CacheBuilder<Sample>| {
                if seed & 1 != 0 {
                    builder = builder.index("group", |it| [it.group.to_string()]);
                }
                if seed & 2 != 0 {
                    builder = builder.transform(|it| it.text.retain(char::is_alphabetic));
                }
                builder
            })
        };
        let mut caches = [start(), start()].map(|it| (it.cache().changes(), it));
        let _decoded = caches[0].1.cache().store();
        let mut random = fastrand::Rng::with_seed(seed);
        for step in 0..60 {
            let sample = any_sample(&mut random);
            let is_delete = random.u8(..4) == 0;
            let [decoded, compressed] = caches.each_mut().map(|(changes, memory)| {
                match is_delete {
                    true => memory.delete(&sample).unwrap(),
                    false => memory.insert(&sample).unwrap(),
                }
                let change = changes.next().now_or_never().flatten();
                let change = change.map(|it| format!("{it:?} {:?} {:?}", it.before(), it.after()));
                (change, answers(&memory.cache(), step >= 45))
            });
            assert_eq!(decoded, compressed, "seed {seed}, step {step}");
        }
    }
}
