//! Kinds whose CRD may be absent, and reading a set or a child back.

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube_steady::{Cache, Driver};
use support::{cluster::delete_crd, unique};

use super::*;

#[tokio::test]
async fn a_kind_that_is_not_served_is_harmless_until_it_is_wanted_and_is_picked_up() {
    let group = format!("{}.test", unique("absent"));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1", "Monitor"));
    let kind = Kind::dynamic(&resource, kube::discovery::Scope::Namespaced);
    let family = Family::with(Cluster::shared().await, |it| {
        it.kind_with(kind.clone()).kind::<ConfigMap>()
    })
    .await;
    family.pass(maps(&["old"])).await.unwrap();
    assert_eq!(
        family.outcome(ChildSet::new()).await,
        ["removed ConfigMap old"]
    );
    let monitor = DynamicObject::new("m", &resource);
    failure(
        family.pass(one(monitor.clone())).await,
        ErrorKind::NotServed,
    );

    let parents = Cache::<Parent>::builder(family.cluster.client.clone())
        .namespaces([&family.cluster.ns])
        .start();
    let optional = Cache::builder_with(family.cluster.client.clone(), resource.clone())
        .namespaces([&family.cluster.ns])
        .optional()
        .start();
    optional.ready(LONG).await.unwrap();
    assert!(!optional.is_served().unwrap() && optional.list().unwrap().is_empty());
    let (children, wanted) = (family.children.clone(), monitor.clone());
    let reconcile = move |parent: std::sync::Arc<Parent>, _| {
        let (children, kind, wanted) = (children.clone(), kind.clone(), wanted.clone());
        async move {
            let desired =
                ChildSet::new().with_all(children.is_served(&parent, &kind)?.then_some(wanted));
            children
                .reconcile(&parent, desired)
                .await
                .map(|it| it.action())
        }
    };
    let mut outcomes = Driver::new(&parents).drive(reconcile, std::sync::Arc::new(()));
    soon(outcomes.next()).await.unwrap().unwrap();
    let _driver = tokio::task::JoinSet::from_iter([outcomes.count()]);

    family
        .cluster
        .plane
        .apply(&crd(&group, "v1", "Monitor"))
        .await
        .unwrap();
    eventually("the child is created", async || {
        optional
            .list()
            .is_ok_and(|it: Vec<std::sync::Arc<DynamicObject>>| it.len() == 1)
    })
    .await;
    delete_crd(&family.cluster.client, &format!("monitors.{group}")).await;
    eventually("the kind is absent again", async || {
        optional.is_served().is_ok_and(|it| !it)
    })
    .await;
    assert!(optional.list().unwrap().is_empty());
}

#[tokio::test]
async fn a_child_that_was_just_stored_can_be_read_with_no_request() {
    let family = Family::new().await;
    let held = family
        .faults
        .inject(Fault::HoldEvents, |it| it.verb() == "watch");
    let password =
        Child::from(object::<Secret>("s", json!({"stringData": {"k": "v"}}))).create_only();
    family.pass(one(password)).await.unwrap();
    family.faults.clear();
    let mut get = std::pin::pin!(family.children.get::<Secret>(&family.parent, "s"));
    assert!(futures::poll!(&mut get).is_pending());
    drop(held);
    assert_eq!(get.await.unwrap().unwrap().data.unwrap()["k"].0, b"v");
    assert_eq!(family.requests(), NOTHING);
}

#[test]
fn a_set_can_be_read_and_printed_with_no_server() {
    let secret = Child::from(object::<Secret>(
        "s",
        json!({"stringData": {"k": "hunter2"}}),
    ))
    .create_only();
    let set = one(secret).then().with(map("m", json!({"k": "no"})));
    assert_eq!(set.list::<ConfigMap>(), [map("m", json!({"k": "no"}))]);
    let expected = "\
---
# stage 1, create only
apiVersion: v1
kind: Secret
metadata:
  name: s
stringData:
  k: (omitted)
---
# stage 2
apiVersion: v1
data:
  k: \"no\"
kind: ConfigMap
metadata:
  name: m
";
    assert_eq!(set.to_yaml(), expected);
}
