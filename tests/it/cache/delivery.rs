//! Ready means that events arrive, whatever stands between the cache and its server.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use kube_steady::{
    ErrorKind,
    testing::{Fault, Faults},
};
use serde_json::{Value, json};
use support::{logs::Logs, soon};
use tokio::time::{Instant, sleep};

use super::{faults::*, *};

/// A proxy that sends the headers of an answer only with the first bytes of its body, or its end.
fn holding_headers(client: Client) -> Client {
    let proxy = tower::service_fn(move |request| {
        let client = client.clone();
        async move {
            let (head, mut body) = client.send(request).await?.into_parts();
            let first = futures::stream::iter(body.frame().await);
            let body = StreamBody::new(first.chain(BodyStream::new(body)));
            Ok::<_, kube::Error>(http::Response::from_parts(head, body))
        }
    });
    Client::new(proxy, "default")
}

/// A server for virtual time, whose watches say nothing and end on time.
fn quiet_server() -> Client {
    let server = tower::service_fn(async |request: http::Request<_>| {
        let uri = request.uri().to_string();
        let chunks = match uri.split_once("timeoutSeconds=") {
            Some((_, rest)) => {
                let seconds = rest.split('&').next().unwrap().parse().unwrap();
                let end = sleep(Duration::from_secs(seconds));
                futures::stream::pending().take_until(end).boxed()
            }
            None => futures::stream::iter([Bytes::from(EMPTY_LIST)]).boxed(),
        };
        Ok::<_, Infallible>(streamed(chunks))
    });
    Client::new(server, "default")
}

fn status(code: u16, reason: &str) -> Value {
    json!({"kind": "Status", "code": code, "reason": reason, "message": "no"})
}

#[tokio::test]
async fn a_watch_whose_body_is_held_is_made_up_for_by_a_list() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let _held = faults.inject(Fault::HoldEvents, |it| it.verb() == "watch");
    let cache = synced(maps(client, &cluster).timeouts(brisk())).await;
    cluster.config_map("unheard", json!({})).await;
    holds(&cache, &["unheard"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_held_watch_with_no_list_to_make_up_for_it_fails_at_the_limit() {
    for watch in [30, 3600] {
        let faults = Faults::new();
        let timeouts = Timeouts::default().watch(Duration::from_secs(watch));
        let builder = cache_of::<ConfigMap>(faults.client(mute_server()));
        let cache = synced(builder.timeouts(timeouts)).await;
        let _no_lists = faults.inject(Fault::Status(503), |it| it.verb() == "list");
        sleep(Duration::from_secs(123)).await;
        assert_eq!(cache.readiness().state(), State::Failed, "{watch}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_watch_stays_ready_however_short_the_limit() {
    for staleness in [5, 120] {
        let faults = Faults::new();
        let timeouts = Timeouts::default().staleness(Duration::from_secs(staleness));
        let builder = cache_of::<ConfigMap>(faults.client(quiet_server()));
        let cache = synced(builder.timeouts(timeouts)).await;
        let states = cache.states().take_until(sleep(Duration::from_secs(600)));
        assert_eq!(states.count().await, 1);
        assert_eq!(count(&faults, "list"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn held_headers_delay_readiness_by_less_than_a_watch_and_cost_no_list() {
    let faults = Faults::new();
    let started = Instant::now();
    let client = faults.client(holding_headers(quiet_server()));
    let cache = synced(cache_of::<ConfigMap>(client)).await;
    assert!(started.elapsed() <= Duration::from_secs(30));
    let states = cache.states().take_until(sleep(Duration::from_secs(600)));
    assert_eq!(states.count().await, 1, "it stays ready");
    assert_eq!(count(&faults, "list"), 1);
}

#[tokio::test]
async fn behind_a_proxy_that_holds_headers_the_events_of_a_real_server_arrive() {
    let cluster = Cluster::shared().await;
    let timeouts = Timeouts::default().request(Duration::from_secs(3));
    let client = holding_headers(cluster.client.clone());
    let cache = synced(maps(client, &cluster).timeouts(timeouts)).await;
    cluster.config_map("a", json!({})).await;
    holds(&cache, &["a"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_is_queued_and_then_throttled_resumes_after_the_pause() {
    let inner = Faults::new();
    let mut throttle = status(429, "TooManyRequests");
    throttle["details"] = json!({"retryAfterSeconds": 8});
    let is_watch = |it: &kube_steady::testing::Request| it.verb() == "watch";
    let _throttled = inner.inject_once(Fault::respond(429, throttle.to_string()), is_watch);
    let faults = Faults::new();
    let _queued = faults.inject_once(Fault::Delay(Duration::from_millis(15_050)), is_watch);

    let started = Instant::now();
    let client = faults.client(inner.client(quiet_server()));
    synced(cache_of::<ConfigMap>(client)).await;
    assert_eq!(started.elapsed().as_secs(), 15 + 8);
    assert_eq!(count(&faults, "list"), 1);
}

#[tokio::test(start_paused = true)]
async fn whatever_refuses_the_watch_the_list_is_not_repeated() {
    let refusals = [400, 401, 403, 404, 405, 429, 500, 503].map(Fault::Status);
    let in_the_body = [403, 429].map(|code| error_event(status(code, "")));
    let others = [Fault::Forbidden, Fault::Hang, Fault::LoseReply];
    for fault in refusals.into_iter().chain(in_the_body).chain(others) {
        let faults = Faults::new();
        let refused = faults.inject(fault.clone(), |it| it.verb() == "watch");
        let cache = cache_of::<ConfigMap>(faults.client(quiet_server())).start();
        sleep(Duration::from_secs(600)).await;
        assert_eq!(count(&faults, "list"), 1, "{fault:?}");
        assert_eq!(cache.readiness().state(), State::Failed, "{fault:?}");
        drop(refused);
        reaches(&cache, State::Ready).await;
    }
}

#[tokio::test]
async fn a_kind_with_no_watch_is_named_as_such() {
    use k8s_openapi::api::core::v1::ComponentStatus;
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    // The real list would have the server dial the scheduler and the controller-manager.
    let _listed = faults.inject(Fault::respond(200, EMPTY_LIST), |it| it.verb() == "list");
    let error = failure(&cache_of::<ComponentStatus>(client).start()).await;
    assert_eq!(error.kind(), ErrorKind::NotServed);
    assert!(error.message().contains("not watchable"), "{error}");
}

async fn list_of(cluster: &Cluster<'_>) -> Value {
    let path = format!("/api/v1/namespaces/{}/configmaps", cluster.ns);
    let request = http::Request::get(path).body(Vec::new()).unwrap();
    let text = cluster.client.request_text(request).await.unwrap();
    text.parse().unwrap()
}

#[tokio::test]
async fn a_list_with_no_resource_version_is_watched_from_the_present() {
    let cluster = Cluster::shared().await;
    cluster.config_map("listed", json!({})).await;
    let mut list = list_of(&cluster).await;
    let present = list["metadata"]["resourceVersion"].take();
    // On etcd 3.4 the API server refuses a watch from the present, so we name it.
    let direct = cluster.client.clone();
    let server = tower::service_fn(move |mut request: http::Request<_>| {
        assert!(request.uri().to_string().ends_with("&resourceVersion="));
        let uri = format!("{}{}", request.uri(), present.as_str().unwrap());
        *request.uri_mut() = uri.parse().unwrap();
        let direct = direct.clone();
        async move { direct.send(request).await }
    });
    list["metadata"] = json!({});
    let faults = kube_steady::testing::Faults::new();
    let client = faults.client(Client::new(server, "default"));
    let _bare = faults.inject(Fault::respond(200, list.to_string()), |it| {
        it.verb() == "list"
    });
    let cache = synced(maps(client, &cluster)).await;
    cluster.config_map("watched", json!({})).await;
    holds(&cache, &["listed", "watched"]).await;
}

#[tokio::test]
async fn a_relist_heals_content_that_changed_under_the_same_version() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let cache = synced(maps(client, &cluster)).await;
    cluster.config_map("a", json!({"k": "lost"})).await;
    cluster.config_map("b", json!({"k": "same"})).await;
    holds(&cache, &["a", "b"]).await;
    let get = |name| cache.get(&cluster.reference(name)).unwrap().unwrap();
    let mut changes = cache.changes();
    drain(&mut changes);

    // This is what a restored etcd lists once `a` has been written again.
    let path = format!("/api/v1/namespaces/{}/configmaps", cluster.ns);
    let request = http::Request::get(path).body(Vec::new()).unwrap();
    let list = cluster.client.request_text(request).await.unwrap();
    let restored = Fault::respond(200, list.replace("lost", "anew"));
    let _restored = faults.inject(restored, |it| it.verb() == "list");
    let _expired = faults.inject_once(Fault::Status(410), |it| it.verb() == "watch");
    let _cut = faults.inject_once(Fault::CutEvents, |it| it.verb() == "watch");
    eventually("the content is healed", async || {
        get("a").data.as_ref().unwrap()["k"] == "anew"
    })
    .await;
    eventually("the list is over", async || {
        faults
            .requests()
            .last()
            .is_some_and(|it| it.verb() == "watch")
    })
    .await;
    assert_eq!(
        drain(&mut changes),
        ["a"],
        "an event and a list item are alike"
    );
}

#[tokio::test(start_paused = true)]
async fn a_429_from_a_crd_that_has_just_been_installed_is_transient() {
    let faults = Faults::new();
    let is_list = |it: &kube_steady::testing::Request| it.verb() == "list";
    let missing = faults.inject(Fault::Status(404), is_list);
    let _starting = faults.inject(Fault::Status(429), is_list);
    let cache = cache_of::<ConfigMap>(faults.client(quiet_server())).start();
    sleep(Duration::from_secs(600)).await;
    assert_eq!(cache.readiness().state(), State::Failed);

    let (logs, _capturing) = Logs::capture("kube_steady=error");
    drop(missing);
    sleep(Duration::from_secs(30)).await;
    assert_eq!(logs.text(), "");
    assert_eq!(cache.readiness().state(), State::Syncing);
}

#[tokio::test(start_paused = true)]
async fn many_forbidden_namespaces_are_tried_at_a_bounded_rate_and_all_heal() {
    let faults = Faults::new();
    let denied = faults.inject(Fault::Forbidden, |it| it.verb() == "list");
    let builder = cache_of::<ConfigMap>(faults.client(quiet_server()));
    let cache = builder
        .namespaces((0..200).map(|n| format!("n{n}")))
        .start();
    sleep(Duration::from_secs(10)).await;
    faults.clear();
    sleep(Duration::from_secs(60)).await;
    // A try is a list, a look at /readyz, and the list again.
    assert!(
        count(&faults, "list") <= 2 * 5 * 61,
        "{}",
        count(&faults, "list")
    );

    drop(denied);
    sleep(Duration::from_secs(5)).await;
    assert_eq!(cache.readiness().state(), State::Ready);
}

#[tokio::test]
async fn the_first_fix_for_twenty_forbidden_namespaces_is_the_only_one() {
    use k8s_openapi::api::core::v1::Secret;
    use kube_steady::{Access, gate::Gates};
    let allowed = Cluster::shared().await;
    let account = allowed.account::<ConfigMap>(&["list", "watch"]).await;
    let forbidden: Vec<String> = (0..20).map(|n| format!("forbidden-{n:02}")).collect();
    let scope = [&forbidden[..], std::slice::from_ref(&allowed.ns)].concat();
    let client = account.client().unwrap();
    let maps = cache_of::<ConfigMap>(client.clone()).namespaces(&scope);
    let secrets = cache_of::<Secret>(client).namespaces([&forbidden[0]]);
    let both = Gates::new().with(maps.start()).with(secrets.start());

    let error = soon(both.ready(LONG)).await.unwrap_err();
    let verbs = ["get", "list", "watch"];
    let mut needed = vec![Access::to::<Secret>(verbs).within(&forbidden[0])];
    needed.extend(
        forbidden
            .iter()
            .map(|it| Access::to::<ConfigMap>(verbs).within(it)),
    );
    for access in needed {
        assert!(error.missing_access().contains(&access), "{access}");
    }
}

#[tokio::test]
async fn a_cache_of_one_name_needs_rights_to_that_name_alone() {
    let cluster = Cluster::shared().await;
    cluster.config_map("tls", json!({})).await;
    let account = cluster.account::<ConfigMap>(&[]).await;
    let client = account.client().unwrap();
    let builder = maps(client.clone(), &cluster).fields("metadata.name=tls");
    let cache = builder.start();
    let named = [cluster
        .access::<ConfigMap>(&["get", "list", "watch"])
        .named("tls")];
    assert_eq!(cache.required_access(), named);
    assert_eq!(failure(&cache).await.missing_access(), named);

    account.grant(named).await.unwrap();
    kube_steady::preflight(&client, cache.required_access())
        .await
        .unwrap();
    holds(&cache, &["tls"]).await;
}
