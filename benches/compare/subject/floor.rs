//! The least that any operator of Apps costs on kube's client. For each new App it builds the example's children, and
//! sends the same ten requests as the example. It downloads the same watches, but decodes only the new Apps. It keeps
//! nothing, reads no answer, and handles no failure.

use futures::{AsyncBufReadExt, StreamExt, future::join_all};
use http::Request;
use http_body_util::BodyExt;
use kube::{Client, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::json;
use support::{
    apps::{App, app},
    cluster::Kind,
};

const APPLY: (&str, &str) = ("PATCH", "application/apply-patch+yaml");
const MERGE: (&str, &str) = ("PATCH", "application/merge-patch+json");
const CREATE: (&str, &str) = ("POST", "application/json");
const GET: (&str, &str) = ("GET", "application/json");

#[derive(Deserialize)]
struct Event {
    object: App,
}

pub async fn run(client: Client) {
    let children = [
        "apis/apps/v1/deployments",
        "api/v1/services",
        "api/v1/configmaps",
        "api/v1/pods",
    ];
    let watches =
        children.map(|path| send(&client, GET, format!("/{path}?watch=true"), String::new()));
    let apps = Request::get(App::url_path(&(), None) + "?watch=true")
        .body(Vec::new())
        .unwrap();
    let lines = client.request_stream(apps).await.unwrap().lines();
    let tasks = lines
        .map(Result::unwrap)
        .filter(|line| std::future::ready(line.starts_with(r#"{"type":"ADDED""#)))
        .map(|line| serde_json::from_str::<Event>(&line).unwrap().object)
        .map(|app| tokio::spawn(create(client.clone(), app)))
        .buffer_unordered(16);
    tokio::join!(join_all(watches), tasks.count());
}

async fn create(client: Client, app: App) {
    let (name, namespace) = (app.name_any(), app.namespace().unwrap());
    let core = format!("/api/v1/namespaces/{namespace}");
    let own = format!("{}/{name}", App::url_path(&(), Some(&namespace)));

    let finalizer = json!({"metadata": {"finalizers": ["steady.example.com/floor"]}});
    send(&client, MERGE, own.clone(), finalizer.to_string()).await;
    let directory = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "app-directory"}, "data": {&name: app.spec.image}});
    let path = format!("{core}/configmaps/app-directory?fieldManager={name}");
    send(&client, APPLY, path, directory.to_string()).await;

    apply(&client, &app, app::config_map(&app).unwrap().unwrap()).await;
    apply(&client, &app, app::service(&app).unwrap().unwrap()).await;
    apply(&client, &app, app::deployment(&app, None).unwrap()).await;
    for _ in 0..2 {
        send(
            &client,
            GET,
            format!("{core}/pods?labelSelector=none"),
            String::new(),
        )
        .await;
    }
    let worker = owned(&app, app::worker(&app).unwrap());
    send(&client, CREATE, format!("{core}/pods"), worker).await;

    let status = json!({"status": {"conditions": [{
        "type": "Reconciled",
        "status": "True",
        "reason": "Reconciled",
        "message": "",
        "observedGeneration": 1,
        "lastTransitionTime": "2027-01-01T00:00:00Z",
    }]}});
    send(&client, MERGE, format!("{own}/status"), status.to_string()).await;
    let event = json!({
        "metadata": {"name": name},
        "eventTime": "2027-01-01T00:00:00.000000Z",
        "type": "Normal",
        "reason": "Reconciled",
        "action": "Reconciled",
        "reportingController": "floor",
        "reportingInstance": "floor",
        "regarding": app.object_ref(&()),
    });
    let events = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
    send(&client, CREATE, events, event.to_string()).await;
}

async fn apply<K: Kind>(client: &Client, app: &App, child: K) {
    let collection = K::url_path(&(), app.namespace().as_deref());
    let path = format!("{collection}/{}?fieldManager=floor", child.name_any());
    send(client, APPLY, path, owned(app, child)).await;
}

/// The JSON of `child`, with `app` as its controller.
fn owned<K: Kind>(app: &App, mut child: K) -> String {
    child
        .owner_references_mut()
        .extend(app.controller_owner_ref(&()));
    serde_json::to_string(&child).unwrap()
}

/// Sends a request, and discards its answer.
async fn send(client: &Client, (method, content_type): (&str, &str), uri: String, body: String) {
    let request = Request::builder()
        .method(method)
        .uri(&uri)
        .header("content-type", content_type);
    let response = client
        .send(request.body(body.into_bytes().into()).unwrap())
        .await
        .unwrap();
    assert!(
        response.status().is_success(),
        "{uri}: {}",
        response.status()
    );
    let mut body = response.into_body();
    while body.frame().await.is_some() {}
}
