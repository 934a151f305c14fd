//! The last look after a delete that was cancelled, or whose reply was lost.

use kube_steady::{
    Reason::*,
    testing::{Faults, Injection, Request},
};

use super::*;
use support::soon;

fn is_delete(request: &Request) -> bool {
    request.verb() == "delete"
}

/// A propagator whose cache has the copy `a`, not its source, and sees nothing new.
async fn orphaned(
    family: &Family,
    faults: &Faults,
    client: Client,
) -> (Propagator<ConfigMap, Routes>, Injection) {
    family.parent.config_map("a", json!({})).await;
    family.sweep::<ConfigMap>().await;
    family.parent.delete::<ConfigMap>("a").await;
    let propagator = family.through::<ConfigMap>(&client);
    propagator.cache().ready(LONG).await.unwrap();
    let blind = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    (propagator, blind)
}

#[tokio::test]
async fn the_look_is_made_after_a_lost_reply() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let (faults, client) = parent.faulty();
    let outer = Faults::new();
    let (propagator, _blind) = orphaned(family, &faults, outer.client(client)).await;
    let _lost = outer.inject_once(Fault::LoseReply, is_delete);
    let pause = faults.inject_once(Fault::Pause, is_delete);
    let bring_back = async move {
        pause.reached().await;
        parent.config_map("a", json!({})).await;
    };
    let (result, ()) = soon(async { tokio::join!(propagator.sweep(), bring_back) }).await;
    assert_eq!(result.unwrap_err().report().unwrap().count(Restored), 1);
    assert!(child.get::<ConfigMap>("a").await.is_some());
}

#[tokio::test]
async fn after_a_cancellation_the_next_call_makes_the_look_first_and_only_once() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let (faults, client) = parent.faulty();
    let (propagator, _blind) = orphaned(family, &faults, client).await;
    let mut deleted = false;
    let last_look = faults.inject_once(Fault::Hang, move |request| {
        deleted |= is_delete(request);
        deleted && request.verb() == "get"
    });
    tokio::select! {
        result = propagator.sweep() => panic!("it ended: {result:?}"),
        () = soon(last_look.reached()) => {}
    }
    assert_eq!(child.get::<ConfigMap>("a").await, None);
    parent.config_map("a", json!({})).await;

    assert_eq!(reasons(propagator.sweep().await), [Restored]);
    faults.clear();
    assert_eq!(reasons(propagator.sweep().await), []);
    assert_eq!(faults.writes(), []);
}

#[tokio::test]
async fn a_copy_is_recreated_even_if_the_reply_to_its_delete_is_lost() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let create = async |role| {
        parent
            .create::<RoleBinding>("b", hnc::binding(role, "ann"))
            .await
    };
    create("old").await;
    family.sweep::<RoleBinding>().await;
    parent.delete::<RoleBinding>("b").await;
    create("new").await;

    let (faults, client) = parent.faulty();
    let _lost = faults.inject_once(Fault::LoseReply, is_delete);
    let propagator = family.through::<RoleBinding>(&client).recreate(true);
    assert_eq!(propagator.sweep().await.unwrap().changed(), 1);
    let copy = child.get::<RoleBinding>("b").await;
    assert_eq!(copy.expect("there is a copy").role_ref.name, "new");
}
