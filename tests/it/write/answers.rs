//! What each answer of the server, or the lack of one, is taken to mean.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Client,
    client::{Body, retry::RetryPolicy},
};
use kube_steady::{
    ErrorKind,
    testing::{Fault, Request},
    write::{Outcome, Writer},
};
use serde_json::json;
use support::Cluster;
use tower::{BoxError, Layer, retry::RetryLayer};

use super::{cluster, done, label, observe};

fn generated(cluster: &Cluster<'_>) -> ConfigMap {
    let metadata = json!({"namespace": cluster.ns, "generateName": "a-"});
    serde_json::from_value(json!({"metadata": metadata})).unwrap()
}

/// A client with kube's retries, behind a gateway that passes each write on and then times out.
fn behind_a_slow_gateway(client: Client) -> Client {
    let gateway = tower::service_fn(move |request: http::Request<Body>| {
        let client = client.clone();
        async move {
            let is_write = request.method() != http::Method::GET;
            let mut response = client.send(request).await?;
            if is_write {
                response = http::Response::builder().status(504).body(Body::empty())?;
            }
            Ok::<_, BoxError>(response)
        }
    });
    let pause = Duration::from_millis(1);
    let retries = RetryPolicy::new(pause, pause, 2, false).unwrap();
    Client::new(RetryLayer::new(retries).layer(gateway), "default")
}

#[tokio::test]
async fn a_504_is_unknown_and_never_a_second_create_or_a_conflict() {
    let cluster = cluster().await;
    let client = behind_a_slow_gateway(cluster.client.clone());
    let maps = Writer::<ConfigMap>::new(client.clone());
    let created = maps.create(&generated(&cluster)).await;
    assert!(matches!(created, Ok(Outcome::Unknown(_))), "{created:?}");
    assert_eq!(cluster.list::<ConfigMap>().await.len(), 1);

    let plain = kube::Api::namespaced(client, &cluster.ns);
    let map = generated(&cluster);
    plain.create(&Default::default(), &map).await.unwrap_err();
    let count = cluster.list::<ConfigMap>().await.len();
    assert_eq!(count, 4, "a plain create is repeated");

    cluster.config_map("b", json!({})).await;
    let map = observe(&maps, &cluster.reference("b")).await;
    let updated = maps.update(map, label("x")).await;
    assert!(matches!(updated, Ok(Outcome::Unknown(_))), "{updated:?}");
}

#[tokio::test]
async fn an_answer_that_proves_nothing_is_unknown() {
    let cluster = cluster().await;
    let (faults, client) = cluster.faulty();
    let maps = Writer::<ConfigMap>::new(client).timeout(Duration::from_millis(500));
    for fault in [
        Fault::LoseReply,
        Fault::Hang,
        Fault::CutEvents,
        Fault::Status(500),
        Fault::Status(503),
        Fault::respond(200, "<html>"),
        Fault::respond(200, "{}"),
        Fault::respond(201, r#"{"metadata": {"name": "a-x"}, "data": 1}"#),
    ] {
        faults.clear();
        let _fault = faults.inject(fault.clone(), Request::is_write);
        let outcome = maps.create(&generated(&cluster)).await;
        let is_unknown = matches!(outcome, Ok(Outcome::Unknown(_)));
        assert!(is_unknown, "{fault:?}: {outcome:?}");
        assert_eq!(faults.writes().len(), 1, "{fault:?}");
    }
}

#[tokio::test]
async fn a_429_is_waited_out_and_at_last_a_refusal() {
    let cluster = cluster().await;
    let (faults, client) = cluster.faulty();
    let maps = Writer::<ConfigMap>::new(client);
    let _once = faults.inject_once(Fault::Status(429), Request::is_write);
    done(maps.create(&generated(&cluster)).await);
    assert_eq!(cluster.list::<ConfigMap>().await.len(), 1);

    let busy = http::Response::builder().status(429);
    let busy = busy.header("Retry-After", "60").body(String::new());
    let _always = faults.inject(Fault::Respond(busy.unwrap().into()), Request::is_write);
    let error = maps.create(&generated(&cluster)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}

#[tokio::test]
async fn an_immutable_field_or_an_invalid_value_is_a_refusal() {
    let cluster = cluster().await;
    let fields = json!({"immutable": true, "data": {"k": "v"}});
    cluster.create::<ConfigMap>("a", fields).await;
    let maps = Writer::<ConfigMap>::new(cluster.client.clone());
    for patch in [
        json!({"data": {"k": "other"}}),
        json!({"metadata": {"labels": {"k": "not a label"}}}),
    ] {
        let map = observe(&maps, &cluster.reference("a")).await;
        let error = maps.patch(map, patch).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    }
}
