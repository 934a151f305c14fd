//! When a compact cache decodes, and what it does with a type that it cannot encode or decode.

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, mpsc},
};

use kube::{
    api::ObjectMeta,
    runtime::{controller::Action, reflector::ObjectRef},
};
use kube_steady::{Driver, ErrorKind, testing::MemoryCache};
use serde::{Deserialize, Deserializer, Serializer};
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
    #[serde(deserialize_with = "read_note", serialize_with = "write_note")]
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

fn write_note<S: Serializer>(note: &str, serializer: S) -> Result<S::Ok, S::Error> {
    match note {
        "unwritable" => Err(serde::ser::Error::custom("on purpose")),
        _ => serializer.serialize_str(note),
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
    let memory = MemoryCache::new(|it| it.compact(true));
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
fn an_index_decodes_on_arrival_and_then_only_what_it_finds() {
    let by_note = |it: &Counted| [it.note.clone()];
    let memory = MemoryCache::new(|it| it.compact(true).index("note", by_note));
    memory.insert(&counted("a", "x")).unwrap();
    memory.insert(&counted("b", "y")).unwrap();
    assert_eq!(DECODES.take(), 2);
    assert_eq!(names(memory.cache().by_index("note", "y")), ["b"]);
    assert_eq!(DECODES.take(), 1);
}

#[test]
fn a_read_decodes_outside_the_lock() {
    let memory = MemoryCache::new(|it| it.compact(true).index("all", |_| [String::new()]));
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
    cache.by_index("all", "").unwrap();
    cache.by_index_in("ns", "all", "").unwrap();
    assert_eq!(DECODES.take(), 1 + 4 * 2);
}

#[test]
fn once_there_is_a_store_each_object_is_decoded_once() {
    let memory = MemoryCache::new(|it| it.compact(true));
    memory.insert(&counted("before", "")).unwrap();
    let store = memory.cache().store();
    memory.insert(&counted("after", "")).unwrap();
    assert_eq!(names(memory.cache().list()), ["after", "before"]);
    assert_eq!((store.len(), DECODES.take()), (2, 2));
}

#[test]
fn an_object_that_does_not_decode_is_warned_of_once() {
    let (logs, _capturing) = Logs::capture("warn");
    let memory = MemoryCache::new(|it| it.compact(true).name("notes"));
    memory.insert(&counted("a", "unreadable")).unwrap();
    for _ in 0..3 {
        let error = memory.cache().get(&reference("a")).unwrap_err();
        assert!(error.message().contains("\"ns/a\" exists"), "{error}");
    }
    assert_eq!(logs.text().matches("gate=\"notes\"").count(), 1);
}

#[test]
fn what_a_transform_leaves_is_never_absent_even_if_its_type_cannot_carry_it() {
    let note_is_name = |it: &mut Counted| it.note = it.name_any();
    let memory = MemoryCache::new(|it| it.compact(true).transform(note_is_name));
    let read = |name| {
        memory.insert(&counted(name, "")).unwrap();
        memory.cache().get(&reference(name))
    };
    assert_eq!(read("fine").unwrap().unwrap().note, "fine");
    assert_eq!(read("unwritable").unwrap().unwrap().note, "unwritable");
    assert_eq!(read("unreadable").unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn a_driver_decodes_only_the_object_that_it_reconciles() {
    let memory = MemoryCache::new(|it| it.compact(true));
    let reconcile = async |_: Arc<Counted>, _| Ok::<_, Error>(Action::await_change());
    let mut outcomes = Driver::new(&memory.cache()).drive(reconcile, Arc::new(()));
    for note in ["old", "new"] {
        memory.insert(&counted("a", note)).unwrap();
        outcomes.next().await.unwrap().unwrap();
        assert_eq!(DECODES.take(), 1);
    }
}
