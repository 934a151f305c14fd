use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use futures::channel::mpsc;
use k8s_openapi::api::apps::v1::Deployment;

use super::*;
use crate::testing::MemoryGate;

fn kind() -> ApiResource {
    ApiResource::erase::<Deployment>(&())
}

#[tokio::test(start_paused = true)]
async fn remembers_a_key_only_while_it_has_work_outstanding() {
    let (key, exists) = (Arc::new(1), Arc::new(AtomicBool::new(true)));
    let ((trigger, keys), gate, seen) = (mpsc::unbounded(), MemoryGate::default(), exists.clone());
    let resolve = Box::new(move |_: &Arc<u8>| Ok(seen.load(SeqCst).then_some(())));
    let mut outcomes = Driver::build(kind(), Describe::Key, resolve)
        .trigger(keys)
        .gate(gate.clone())
        .run(
            |(), _| future::ok::<_, Error>(Action::await_change()),
            |(), _, _| Action::await_change(),
            Arc::new(()),
        );
    let mut is_remembered = async || {
        trigger.unbounded_send(key.clone()).unwrap();
        (&mut outcomes)
            .take_until(tokio::time::sleep(Duration::from_secs(60)))
            .count()
            .await;
        Arc::strong_count(&key) > 1
    };
    assert!(!is_remembered().await, "it has been reconciled");
    gate.set_readiness(Readiness::standby());
    assert!(is_remembered().await, "it waits for the gate");
    exists.store(false, SeqCst);
    assert!(!is_remembered().await, "its object went while it waited");
}

#[test]
fn the_applier_knows_a_ticket_by_its_objects_name_until_it_is_retired() {
    let (mut board, store) = Board::new(kind(), Describe::Object(|name: &&str| (Some("ns"), name)));
    assert_eq!(
        (&*board.issue("web").to_string(), store.len()),
        ("Deployment.v1.apps/web.ns", 1)
    );
    board.retire(&"web", board.turn(&"web"));
    assert!(store.is_empty());
}

#[test]
fn the_appliers_logs_show_what_comes_next() {
    let action = Action::requeue(Duration::from_secs(1));
    assert_eq!(
        Done::<()> {
            action: action.clone(),
            item: None
        }
        .to_string(),
        format!("{action:?}")
    );
}
