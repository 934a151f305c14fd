//! The call for the cache's own changes.

use futures::StreamExt;
use kube_steady::Reason::*;

use super::*;
use support::{each, soon};

#[tokio::test]
async fn changes_cost_no_request_unless_a_copy_looks_wrong() {
    let Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    let unrelated = &parent.sibling().await;
    each(0..20, async |n| {
        unrelated.config_map(&format!("m{n}"), json!({})).await
    })
    .await;
    let (faults, client) = parent.faulty();
    let propagator = start::<ConfigMap>(&client, &[parent, child, unrelated], routes);
    let mut changes = propagator.cache().changes();
    let mut next = async || {
        let change = soon(changes.next()).await.unwrap();
        reasons(propagator.reconcile_change(&change).await)
    };
    for _ in 0..20 {
        assert_eq!(next().await, []);
    }
    assert!(faults.requests().iter().all(|it| it.verb() != "get"));

    parent.config_map("a", json!({})).await;
    assert_eq!(next().await, [Created]);
    assert_eq!(next().await, [], "the copy's own event");
    parent.delete::<ConfigMap>("a").await;
    assert_eq!(next().await, [Removed]);
    assert_eq!(next().await, [], "the copy's own event");

    propagator
        .cache()
        .set_namespaces([&parent.ns, &child.ns])
        .unwrap();
    assert_eq!(next().await, [], "an object that has left the scope");
}

#[tokio::test]
async fn an_old_change_does_not_bring_back_what_it_saw() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    parent.config_map("a", json!({"k": "old"})).await;
    let propagator = family.propagator::<ConfigMap>();
    let old = soon(propagator.cache().changes().next()).await.unwrap();
    parent
        .patch::<ConfigMap>("a", json!({"data": {"k": "new"}}))
        .await;
    assert_eq!(reasons(propagator.reconcile_change(&old).await), [Created]);
    assert_eq!(child.data("a").await["k"], "new");
}
