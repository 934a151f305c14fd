//! The least that any operator of Apps costs on kube's client. It downloads the same watches, and sends the same ten
//! requests for each new App. It decodes only the Apps, keeps nothing, and handles no failure.

use futures::{AsyncBufReadExt, StreamExt, future::join_all};
use http::Request;
use http_body_util::BodyExt;
use kube::Client;
use serde_json::{Value, json};

const APPLY: &str = "application/apply-patch+yaml";
const MERGE: &str = "application/merge-patch+json";
const CREATE: &str = "application/json";

pub async fn run(client: Client) {
    let children = [
        "apis/apps/v1/deployments",
        "api/v1/services",
        "api/v1/configmaps",
        "api/v1/pods",
    ];
    let watches = children.map(|path| {
        send(
            &client,
            "GET",
            format!("/{path}?watch=true"),
            CREATE,
            String::new(),
        )
    });
    let apps = Request::get("/apis/steady.example.com/v1/apps?watch=true")
        .body(Vec::new())
        .unwrap();
    let lines = client.request_stream(apps).await.unwrap().lines();
    let new_apps = lines
        .map(Result::unwrap)
        .filter(|line| std::future::ready(line.starts_with(r#"{"type":"ADDED""#)));
    let tasks = new_apps
        .map(|line| tokio::spawn(create(client.clone(), line)))
        .buffer_unordered(16);
    tokio::join!(join_all(watches), tasks.count());
}

async fn create(client: Client, event: String) {
    let app = &serde_json::from_str::<Value>(&event).unwrap()["object"]["metadata"];
    if app["finalizers"].is_array() {
        return;
    }
    let (name, namespace) = (
        app["name"].as_str().unwrap(),
        app["namespace"].as_str().unwrap(),
    );
    let (core, own) = (
        format!("/api/v1/namespaces/{namespace}"),
        format!("/apis/steady.example.com/v1/namespaces/{namespace}/apps/{name}"),
    );
    let object = |version: &str, kind: &str, name: &str, rest: &str| {
        format!(
            r#"{{"apiVersion":"{version}","kind":"{kind}","metadata":{{"name":"{name}"}},{rest}}}"#
        )
    };
    let apply = |path: String, body| {
        send(
            &client,
            "PATCH",
            format!("{path}?fieldManager={name}"),
            APPLY,
            body,
        )
    };
    let list = || {
        send(
            &client,
            "GET",
            format!("{core}/pods?labelSelector=none"),
            CREATE,
            String::new(),
        )
    };
    let pod = r#""spec":{"containers":[{"name":"app","image":"app"}]}"#;
    let deployment = format!(
        r#""spec":{{"selector":{{"matchLabels":{{"app":"{name}"}}}},"template":{{"metadata":{{"labels":{{"app":"{name}"}}}},{pod}}}}}"#
    );
    let data = format!(r#""data":{{"{name}":"app"}}"#);
    let time = "2027-01-01T00:00:00";
    let event = format!(
        r#""eventTime":"{time}.000000Z","type":"Normal","reason":"Reconciled","action":"Reconciled","reportingController":"floor","reportingInstance":"floor","regarding":{{"namespace":"{namespace}"}}"#
    );
    let condition = json!({"type": "Reconciled", "status": "True", "reason": "Reconciled", "message": "", "observedGeneration": 1, "lastTransitionTime": format!("{time}Z")});

    send(
        &client,
        "PATCH",
        own.clone(),
        MERGE,
        r#"{"metadata":{"finalizers":["steady.example.com/floor"]}}"#.into(),
    )
    .await;
    apply(
        format!("{core}/configmaps/app-directory"),
        object("v1", "ConfigMap", "app-directory", &data),
    )
    .await;
    apply(
        format!("{core}/configmaps/{name}"),
        object("v1", "ConfigMap", name, &data),
    )
    .await;
    apply(
        format!("{core}/services/{name}"),
        object("v1", "Service", name, r#""spec":{"ports":[{"port":8080}]}"#),
    )
    .await;
    apply(
        format!("/apis/apps/v1/namespaces/{namespace}/deployments/{name}"),
        object("apps/v1", "Deployment", name, &deployment),
    )
    .await;
    list().await;
    list().await;
    send(
        &client,
        "POST",
        format!("{core}/pods"),
        CREATE,
        object("v1", "Pod", name, pod),
    )
    .await;
    send(
        &client,
        "PATCH",
        format!("{own}/status"),
        MERGE,
        json!({"status": {"conditions": [condition]}}).to_string(),
    )
    .await;
    let events = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
    send(
        &client,
        "POST",
        events,
        CREATE,
        object("events.k8s.io/v1", "Event", name, &event),
    )
    .await;
}

/// Sends a request, and discards its answer.
async fn send(client: &Client, method: &str, uri: String, content_type: &str, body: String) {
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
