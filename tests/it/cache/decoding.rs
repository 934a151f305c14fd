//! When a cache decodes an object, and for how long it keeps the copy.

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, mpsc},
};

use kube::{
    api::ObjectMeta,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{Driver, testing::MemoryCache};
use serde::{Deserialize, Deserializer};
use serde_json::json;
use support::logs::Logs;

use super::*;

thread_local! {
    static DECODES: Cell<usize> = const { Cell::new(0) };
    static ON_DECODE: RefCell<Option<Box<dyn Fn()>>> = const { RefCell::new(None) };
}

/// A kind that counts how often it is decoded.
#[derive(Clone, Debug, Default, kube::Resource, Deserialize, Serialize)]
#[resource(inherit = ConfigMap)]
struct Counted {
    metadata: ObjectMeta,
    #[serde(deserialize_with = "read_note")]
    note: String,
}

fn read_note<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    DECODES.set(DECODES.get() + 1);
    ON_DECODE.with_borrow(|hook| hook.iter().for_each(|hook| hook()));
    match String::deserialize(deserializer)? {
        note if note == "unreadable" => Err(serde::de::Error::custom("on purpose")),
        note => Ok(note),
    }
}

fn counted(name: &str, note: &str) -> Counted {
    let mut object = Counted::default();
    object.metadata.name = Some(name.into());
    object.metadata.namespace = Some("ns".into());
    object.note = note.into();
    object
}

fn reference(name: &str) -> ObjectRef<Counted> {
    ObjectRef::new(name).within("ns")
}

#[test]
fn nothing_is_decoded_until_it_is_read_and_a_change_decodes_once() {
    let memory = MemoryCache::new(|it| it);
    let cache = memory.cache();
    let mut changes = cache.changes();
    memory.insert(&counted("a", "old")).unwrap();
    drain(&mut changes);
    memory.insert(&counted("a", "new")).unwrap();
    let change = changes.next().now_or_never().flatten().unwrap();
    assert_eq!(DECODES.take(), 0);

    assert_eq!(cache.get(&reference("a")).unwrap().unwrap().note, "new");
    assert_eq!(DECODES.take(), 1);
    assert_eq!(change.before().unwrap().note, "old");
    assert_eq!(change.before().unwrap().note, "old");
    assert_eq!(DECODES.take(), 1);
}

#[test]
fn an_index_decodes_an_object_once_on_arrival() {
    let by_note = |it: &Counted| [it.note.clone()];
    let memory = MemoryCache::new(|it| it.index("note", by_note));
    memory.insert(&counted("a", "x")).unwrap();
    memory.insert(&counted("b", "y")).unwrap();
    assert_eq!(DECODES.take(), 2);
    assert_eq!(names(memory.cache().by_index("note", "y")), ["b"]);
    assert_eq!(DECODES.take(), 0);
}

#[test]
fn a_read_decodes_outside_the_lock() {
    let memory = MemoryCache::new(|it| it);
    memory.insert(&counted("a", "")).unwrap();
    let cache = memory.cache();
    ON_DECODE.set(Some(Box::new(move || {
        let memory = memory.clone();
        let (done, is_done) = mpsc::channel();
        std::thread::spawn(move || done.send(memory.insert(&counted("b", "")).is_ok()));
        assert!(is_done.recv_timeout(LONG).expect("the table is locked"));
    })));
    DECODES.take();
    cache.get(&reference("a")).unwrap();
    cache.list().unwrap();
    cache.list_in("ns").unwrap();
    assert!(DECODES.take() >= 2);
}

#[test]
fn once_there_is_a_store_each_object_is_decoded_once() {
    let memory = MemoryCache::new(|it| it);
    memory.insert(&counted("before", "")).unwrap();
    let store = memory.cache().store();
    memory.insert(&counted("after", "")).unwrap();
    assert_eq!(names(memory.cache().list()), ["after", "before"]);
    assert_eq!((store.len(), DECODES.take()), (2, 2));
}

#[test]
fn an_object_that_does_not_decode_is_warned_of_once() {
    let (logs, _capturing) = Logs::capture("warn");
    let memory = MemoryCache::new(|it| it.name("notes"));
    memory.insert(&counted("a", "unreadable")).unwrap();
    for _ in 0..3 {
        let error = memory.cache().get(&reference("a")).unwrap_err();
        assert!(error.message().contains("\"ns/a\" exists"), "{error}");
    }
    assert_eq!(logs.text().matches("gate=\"notes\"").count(), 1);
}

#[test]
fn a_transform_holds_for_every_copy_of_an_object() {
    let memory = MemoryCache::new(|it| it.transform(|it: &mut Counted| it.note += "!"));
    (0..300).for_each(|n| memory.insert(&counted(&n.to_string(), "")).unwrap());
    assert!(
        memory
            .cache()
            .list()
            .unwrap()
            .iter()
            .all(|it| it.note == "!")
    );
    assert!(DECODES.take() > 300, "no copy had been dropped");
}

#[test]
fn one_pass_keeps_few_copies_and_a_second_keeps_them_all() {
    let memory = MemoryCache::new(|it| it);
    (0..1000).for_each(|n| memory.insert(&counted(&n.to_string(), "")).unwrap());
    let cache = memory.cache();
    let pass = || -> Vec<_> {
        (0..1000)
            .map(|n| Arc::downgrade(&cache.get(&reference(&n.to_string())).unwrap().unwrap()))
            .collect()
    };
    let kept = |copies: &[std::sync::Weak<Counted>]| {
        copies.iter().filter(|it| it.strong_count() > 0).count()
    };
    assert_eq!(kept(&pass()), 128);
    assert_eq!(kept(&pass()), 1000);
    DECODES.take();
    pass();
    assert_eq!(DECODES.take(), 0);
}

#[tokio::test]
async fn a_copy_goes_when_it_is_no_longer_read() {
    let cluster = Cluster::shared().await;
    for name in ["read", "forgotten", "once"] {
        cluster.config_map(name, json!({})).await;
    }
    let cache = synced(
        maps(cluster.client.clone(), &cluster)
            .timeouts(Timeouts::default().staleness(Duration::MAX)),
    )
    .await;
    // A copy that only one `get` has made is held in another way than those of a list.
    let once = Arc::downgrade(&cache.get(&cluster.reference("once")).unwrap().unwrap());
    let copies: Vec<_> = cache
        .list()
        .unwrap()
        .iter()
        .map(|it| (it.name_any(), Arc::downgrade(it)))
        .collect();
    tokio::time::pause();
    for _ in 0..100 {
        cache.get(&cluster.reference("read")).unwrap();
        tokio::time::advance(Duration::from_secs(1)).await;
    }
    for (name, copy) in copies {
        assert_eq!(copy.strong_count() > 0, name == "read", "{name}");
    }
    assert_eq!(once.strong_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_driver_decodes_only_the_object_that_it_reconciles() {
    let memory = MemoryCache::new(|it| it);
    let reconcile = async |_: Arc<Counted>, _| Ok::<_, Error>(Action::await_change());
    let mut outcomes = Driver::new(&memory.cache()).drive(reconcile, Arc::new(()));
    for note in ["old", "new"] {
        memory.insert(&counted("a", note)).unwrap();
        outcomes.next().await.unwrap().unwrap();
        assert_eq!(DECODES.take(), 1);
    }
}
