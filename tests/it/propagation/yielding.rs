//! Fields of a copy that are left to other controllers.

use k8s_openapi::api::core::v1::{Service, ServiceAccount};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use kube_steady::Reason::*;

use super::*;
use support::{cluster::crd, unique};

#[tokio::test]
async fn a_secret_that_a_controller_adds_to_a_copied_account_stays_where_a_transform_strips_it() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let secrets = async || json!(child.get::<ServiceAccount>("a").await)["secrets"].take();
    let (faults, client) = parent.faulty();
    let propagator = || family.through::<ServiceAccount>(&client);
    let sweep = async || reasons(propagator().yield_fields(["/secrets"]).sweep().await);
    let source = json!({"secrets": [{"name": "the-parents"}]});
    parent.create::<ServiceAccount>("a", source).await;
    assert_eq!(sweep().await, [Created]);
    assert_eq!(secrets().await, json!(null));

    let minted = json!([{"name": "minted"}]);
    child
        .patch::<ServiceAccount>("a", json!({"secrets": minted}))
        .await;
    faults.clear();
    assert_eq!(sweep().await, []);
    assert!(
        faults
            .requests()
            .iter()
            .all(|it| matches!(it.verb(), "list" | "watch"))
    );

    let change = json!({"automountServiceAccountToken": false});
    parent.patch::<ServiceAccount>("a", change).await;
    assert_eq!(sweep().await, [Updated]);
    assert_eq!(secrets().await, minted);

    let clearing = propagator().transform(|account| account.secrets = None);
    assert_eq!(reasons(clearing.sweep().await), [Updated]);
    assert_eq!(secrets().await, json!(null));
}

#[tokio::test]
async fn fields_that_the_server_assigns_can_be_yielded_also_inside_a_list() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let pointers = [
        "/spec/clusterIP",
        "/spec/clusterIPs",
        "/spec/ports/0/nodePort",
    ];
    let sweep = async || {
        reasons(
            family
                .propagator::<Service>()
                .yield_fields(pointers)
                .sweep()
                .await,
        )
    };
    let spec = json!({"type": "NodePort", "ports": [{"port": 80}]});
    parent.create::<Service>("web", json!({"spec": spec})).await;
    assert_eq!(sweep().await, [Created]);
    let mut expected = json!(child.get::<Service>("web").await)["spec"].take();

    expected["selector"] = json!({"app": "web"});
    let change = json!({"spec": {"selector": expected["selector"]}});
    parent.patch::<Service>("web", change).await;
    assert_eq!(sweep().await, [Updated]);
    assert_eq!(json!(child.get::<Service>("web").await)["spec"], expected);
    assert_eq!(sweep().await, []);
}

#[tokio::test]
async fn a_nested_field_and_the_status_of_a_dynamic_kind_can_be_yielded() {
    let Family {
        parent,
        child,
        routes,
    } = &Family::new().await;
    let group = format!("{}.example.test", unique("g"));
    let with_no_subresource = crd(&group, "v1", "Widget").replace(r#""status":{}"#, "");
    parent.plane.apply(&with_no_subresource).await.unwrap();
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1", "Widget"));
    let api =
        |it: &Cluster<'_>| Api::<DynamicObject>::namespaced_with(it.client.clone(), &it.ns, &kind);
    let patch = async |namespace, patch: serde_json::Value| {
        let patch = Patch::Merge(patch);
        api(namespace)
            .patch("w", &Default::default(), &patch)
            .await
            .unwrap();
    };
    let sweep = async || {
        let cache = Cache::<DynamicObject>::builder_with(parent.client.clone(), kind.clone());
        let propagator = Propagator::new(cache, "test", routes.clone())
            .yield_fields(["/spec/scale/replicas"])
            .yield_fields(["/status"]);
        reasons(propagator.sweep().await)
    };
    let source = DynamicObject::new("w", &kind).data(json!({"spec": {"size": 1}}));
    api(parent)
        .create(&Default::default(), &source)
        .await
        .unwrap();
    assert_eq!(sweep().await, [Created]);

    patch(
        child,
        json!({"spec": {"scale": {"replicas": 5}}, "status": {"seen": true}}),
    )
    .await;
    assert_eq!(sweep().await, []);
    patch(child, json!({"spec": {"scale": {"edited": true}}})).await;
    assert_eq!(
        sweep().await,
        [Updated],
        "a neighbour of the field is not yielded"
    );
    assert_eq!(
        api(child).get("w").await.unwrap().data,
        json!({"spec": {"size": 1, "scale": {"replicas": 5}}, "status": {"seen": true}})
    );
}

#[tokio::test]
async fn a_label_or_annotation_that_was_copied_before_is_left_as_the_copy_has_it() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let tagged = |value: &str| {
        let tags = json!({"example.test/x": value});
        json!({"metadata": {"labels": tags, "annotations": tags}})
    };
    parent.create::<ConfigMap>("a", tagged("source")).await;
    family.sweep::<ConfigMap>().await;
    child.patch::<ConfigMap>("a", tagged("copy")).await;

    let pointers = ["/metadata/labels/example.test~1x", "/metadata/annotations"];
    let propagator = || family.propagator::<ConfigMap>().yield_fields(pointers);
    assert_eq!(
        reasons(propagator().sweep().await),
        [Updated],
        "its marks change"
    );
    assert_eq!(reasons(propagator().sweep().await), []);
    let copy = child.get::<ConfigMap>("a").await.unwrap();
    assert_eq!(copy.labels()["example.test/x"], "copy");
    assert_eq!(copy.annotations()["example.test/x"], "copy");
}

#[tokio::test]
async fn a_bad_pointer_is_invalid_and_nothing_is_copied() {
    let family @ Family { parent, child, .. } = &Family::new().await;
    let source = json!({"secrets": [{"name": "s"}]});
    parent.create::<ServiceAccount>("a", source).await;
    for pointer in ["secrets", "", "/secrets/0"] {
        let propagator = family
            .propagator::<ServiceAccount>()
            .yield_fields([pointer]);
        let error = propagator.sweep().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.message().contains(&format!("{pointer:?}")), "{error}");
    }
    assert_eq!(child.get::<ServiceAccount>("a").await, None);
}
