//! Lists and watches that stall, break, expire or lie.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use kube_steady::{
    ErrorKind,
    testing::{Fault, Faults},
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::*;
use support::{
    each,
    logs::Logs,
    net::{Proxy, client_from},
    soon,
};

pub(super) const EMPTY_LIST: &str =
    r#"{"kind":"ConfigMapList","metadata":{"resourceVersion":"1"},"items":[]}"#;

pub(super) fn count(faults: &Faults, verb: &str) -> usize {
    faults
        .requests()
        .iter()
        .filter(|it| it.is(verb, "configmaps"))
        .count()
}

pub(super) fn error_event(status: Value) -> Fault {
    Fault::respond(
        200,
        format!("{}\n", json!({"type": "ERROR", "object": status})),
    )
}

#[tokio::test]
async fn a_list_that_stalls_or_fails_half_way_is_never_ready_on_a_part() {
    let cluster = Cluster::shared().await;
    each(0..501, async |n| {
        cluster.config_map(&format!("m{n}"), json!({})).await
    })
    .await;
    for fault in [
        Fault::Hang,
        Fault::HoldEvents,
        Fault::CutEvents,
        Fault::Status(500),
        Fault::Status(410),
        Fault::respond(200, "{}"),
    ] {
        let (faults, client) = cluster.faulty();
        let second_page = faults.inject(fault.clone(), |it| it.param("continue").is_some());
        let cache = maps(client, &cluster)
            .timeouts(Timeouts::default().request(Duration::from_secs(2)))
            .start();
        eventually("a try has failed", async || {
            second_page.hits() > 0 && cache.readiness().cause().is_some()
        })
        .await;
        assert_eq!(
            cache.get(&cluster.reference("m0")).unwrap_err().kind(),
            ErrorKind::NotReady,
            "{fault:?}"
        );
        drop(second_page);
        cache.ready(LONG).await.unwrap();
        assert_eq!(cache.list().unwrap().len(), 501, "{fault:?}");
    }
}

#[tokio::test]
async fn a_black_holed_watch_is_replaced_and_a_quiet_one_stays_ready() {
    let cluster = Cluster::shared().await;
    let (proxy, kubeconfig) = Proxy::for_kubeconfig(cluster.kubeconfig()).await;
    let faults = Faults::new();
    let timeouts = brisk().request(Duration::from_secs(3));
    let cache =
        synced(maps(faults.client(client_from(&kubeconfig)), &cluster).timeouts(timeouts)).await;
    let since = cache.readiness().since();
    eventually("the watch was renewed", async || {
        count(&faults, "watch") >= 3
    })
    .await;
    assert_eq!(
        (cache.readiness().since(), count(&faults, "list")),
        (since, 1)
    );
    assert!(cache.readiness().last_contact() > since);

    proxy.set_silent(true);
    cluster.config_map("unheard", json!({})).await;
    reaches(&cache, State::Degraded).await;
    assert!(
        cache.list().unwrap().is_empty(),
        "it answers from what it knew"
    );
    proxy.set_silent(false);
    holds(&cache, &["unheard"]).await;
}

/// A client whose server has no ConfigMaps, and whose watches never say anything. For virtual time.
pub(super) fn mute_server() -> Client {
    Client::new(
        tower::service_fn(async |request: http::Request<_>| {
            let list = Bytes::from(EMPTY_LIST);
            let chunks = if request.uri().to_string().contains("watch=true") {
                futures::stream::pending().boxed()
            } else {
                futures::stream::iter([list]).boxed()
            };
            Ok::<_, Infallible>(streamed(chunks))
        }),
        "default",
    )
}

pub(super) fn streamed(
    chunks: impl Stream<Item = Bytes> + Send,
) -> http::Response<impl http_body::Body<Data = Bytes, Error = Infallible> + Send> {
    http::Response::new(http_body_util::StreamBody::new(
        chunks.map(|chunk| Ok(http_body::Frame::data(chunk))),
    ))
}

#[tokio::test(start_paused = true)]
async fn by_default_silence_is_noticed_and_the_watch_replaced_within_45_seconds() {
    for _ in 0..20 {
        let (faults, started) = (Faults::new(), Instant::now());
        let cache = synced(cache_of::<ConfigMap>(faults.client(mute_server()))).await;
        let states: Vec<State> = cache.states().take(3).map(|it| it.state()).collect().await;
        assert_eq!(
            (&*states, count(&faults, "watch")),
            (&[State::Ready, State::Degraded, State::Ready][..], 2)
        );
        assert!((20..45).contains(&started.elapsed().as_secs()));
    }
}

#[tokio::test]
async fn an_expired_or_future_version_relists_as_a_diff_and_reads_go_on() {
    let too_large = json!({"kind": "Status", "code": 504, "reason": "Timeout", "message": "Too large resource version: 9, current: 1"});
    for fault in [
        Fault::Status(410),
        error_event(json!({"kind": "Status", "code": 410, "reason": "Expired"})),
        Fault::respond(504, too_large.to_string()),
        error_event(too_large),
        Fault::respond(200, "not json\n"),
    ] {
        let cluster = Cluster::shared().await;
        each(["same", "edited", "gone"], async |name| {
            cluster.config_map(name, json!({})).await
        })
        .await;
        let (faults, client) = cluster.faulty();
        let cache = synced(maps(client, &cluster)).await;
        let (same, mut changes) = (
            cache.get(&cluster.reference("same")).unwrap().unwrap(),
            cache.changes(),
        );
        drain(&mut changes);

        let deaf = faults.inject_once(Fault::DropEvents, |it| it.verb() == "watch");
        deaf.reached().await;
        cluster.delete::<ConfigMap>("gone").await;
        cluster
            .patch::<ConfigMap>("edited", json!({"data": {"k": "v"}}))
            .await;
        cluster.config_map("new", json!({})).await;
        let _refusal = faults.inject_once(fault.clone(), |it| it.verb() == "watch");
        let relist = faults.inject(Fault::Pause, |it| it.verb() == "list");
        let _cut = faults.inject_once(Fault::CutEvents, |it| it.verb() == "watch");
        drop(deaf);
        soon(relist.reached()).await;
        assert_eq!(names(cache.list()), ["edited", "gone", "same"], "{fault:?}");

        drop(relist);
        holds(&cache, &["edited", "new", "same"]).await;
        assert_eq!(drain(&mut changes), ["-gone", "edited", "new"], "{fault:?}");
        let still = cache.get(&cluster.reference("same")).unwrap().unwrap();
        assert_eq!(same, still);
        assert!(Arc::ptr_eq(&same, &still));
    }
}

#[tokio::test]
async fn a_cut_watch_is_resumed_without_a_list() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let cache = synced(maps(client, &cluster)).await;
    let cut = faults.inject_once(Fault::CutEvents, |it| it.verb() == "watch");
    cut.reached().await;
    cluster.config_map("a", json!({})).await;
    holds(&cache, &["a"]).await;
    assert_eq!((count(&faults, "list"), count(&faults, "watch")), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn backoff_grows_with_jitter_and_the_log_has_one_line_a_state() {
    let (logs, _capturing) = Logs::capture("kube_steady=info");
    let gaps = async |fault: Fault, verb: &'static str| {
        let (faults, times) = (Faults::new(), Arc::new(parking_lot::Mutex::new(Vec::new())));
        let noted = times.clone();
        let _down = faults.inject(fault, move |it| {
            (it.verb() == verb)
                .then(|| noted.lock().push(Instant::now()))
                .is_some()
        });
        let cache = cache_of::<ConfigMap>(faults.client(mute_server())).start();
        tokio::time::sleep(Duration::from_secs(300)).await;
        let gaps: Vec<Duration> = times
            .lock()
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .collect();
        (gaps, cache.readiness().state(), count(&faults, "list"))
    };
    let (first, state, _) = gaps(Fault::Status(500), "list").await;
    assert!(
        first[..7].is_sorted() && first[0] < Duration::from_secs(1) && first.len() < 40,
        "{first:?}"
    );
    assert!(
        first[8..]
            .iter()
            .all(|gap| (10..=20).contains(&gap.as_secs())),
        "{first:?}"
    );
    assert_eq!(
        state,
        State::Failed,
        "waiters are not left waiting for ever"
    );
    assert_eq!(logs.text().lines().count(), 2, "{}", logs.text());
    assert_ne!(first, gaps(Fault::Status(500), "list").await.0);

    let throttle = Fault::Respond(Box::new(
        http::Response::builder()
            .status(429)
            .header("retry-after", "25")
            .body(String::new())
            .unwrap(),
    ));
    assert!(
        gaps(throttle, "watch")
            .await
            .0
            .iter()
            .all(|gap| gap.as_secs() >= 25)
    );
    let (stillborn, _, lists) = gaps(Fault::respond(200, ""), "watch").await;
    assert!(
        stillborn.len() < 40 && lists > 1,
        "a server that ends each watch at once causes no hot loop: {stillborn:?}"
    );
}

#[tokio::test]
async fn a_cache_that_is_too_stale_fails_and_heals() {
    let cluster = Cluster::shared().await;
    let (faults, client) = cluster.faulty();
    let cache =
        synced(maps(client, &cluster).timeouts(brisk().staleness(Duration::from_secs(2)))).await;
    let mut states = cache.states();
    let mut next = async || soon(states.next()).await.unwrap();
    assert_eq!(next().await.state(), State::Ready);
    let down = faults.inject(Fault::Status(503), |_| true);
    assert_eq!(next().await.state(), State::Degraded);
    assert!(next().await.to_string().contains("out of touch"));
    assert_eq!(cache.list().unwrap_err().kind(), ErrorKind::Unavailable);
    drop(down);
    assert_eq!(next().await.state(), State::Ready);
}

#[tokio::test]
async fn a_panic_in_the_task_releases_every_waiter() {
    let cluster = Cluster::shared().await;
    cluster.config_map("a", json!({})).await;
    let cache = maps(cluster.client.clone(), &cluster)
        .transform(|_| panic!("a user's bug, on purpose"))
        .start();
    let (store, mut changes, states) = (cache.store(), cache.changes(), cache.states());
    assert_eq!(
        soon(cache.ready(Duration::MAX)).await.unwrap_err().kind(),
        ErrorKind::Stopped
    );
    assert_eq!(
        cache.get(&cluster.reference("a")).unwrap_err().kind(),
        ErrorKind::Stopped
    );
    assert!(soon(store.wait_until_ready()).await.is_err() && soon(changes.next()).await.is_none());
    assert_eq!(
        soon(states.collect::<Vec<_>>())
            .await
            .last()
            .unwrap()
            .state(),
        State::Failed
    );
}

#[tokio::test]
async fn dropping_the_last_handle_ends_the_task_the_streams_and_the_connection() {
    let cluster = Cluster::shared().await;
    let (proxy, kubeconfig) = Proxy::for_kubeconfig(cluster.kubeconfig()).await;
    let captured = Arc::new(());
    let (alive, builder) = (
        Arc::downgrade(&captured),
        maps(client_from(&kubeconfig), &cluster),
    );
    let cache =
        synced(builder.transform(move |_| assert_eq!(Arc::strong_count(&captured), 1))).await;
    let (clone, mut changes, states) = (cache.clone(), cache.changes(), cache.states());
    drop(cache);
    cluster.config_map("a", json!({})).await;
    assert!(soon(changes.next()).await.is_some() && proxy.connections() > 0);

    drop(clone);
    assert!(soon(changes.next()).await.is_none());
    assert_eq!(
        soon(states.collect::<Vec<_>>()).await[0]
            .cause()
            .unwrap()
            .kind(),
        ErrorKind::Stopped
    );
    eventually("nothing is left", async || {
        proxy.connections() == 0 && alive.strong_count() == 0
    })
    .await;
}

#[tokio::test]
async fn an_endless_object_is_refused_after_a_bounded_read() {
    for (in_watch, start) in [
        (false, r#"{"items":[{"data":""#),
        (true, r#"{"type":"ADDED","object":{"data":""#),
    ] {
        let (mute, chunks) = (
            mute_server(),
            Arc::new(std::sync::atomic::AtomicUsize::new(0)),
        );
        let counter = chunks.clone();
        let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (mute, counter) = (mute.clone(), counter.clone());
            async move {
                if request.uri().to_string().contains("watch=true") != in_watch {
                    let list = mute
                        .send(request)
                        .await?
                        .into_body()
                        .collect_bytes()
                        .await?;
                    return Ok::<_, kube::Error>(streamed(futures::stream::iter([list]).boxed()));
                }
                let megabytes =
                    futures::stream::repeat(Bytes::from(vec![b'x'; 1 << 20])).inspect(move |_| {
                        _ = counter.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
                    });
                Ok(streamed(
                    futures::stream::iter([Bytes::from(start)])
                        .chain(megabytes)
                        .boxed(),
                ))
            }
        });
        let cache = cache_of::<ConfigMap>(Client::new(server, "default")).start();
        let refusal = soon(
            cache
                .states()
                .filter_map(async |it| it.cause().cloned())
                .boxed()
                .next(),
        )
        .await
        .unwrap();
        assert!(
            refusal.message().contains("limit of 33554432 bytes"),
            "{refusal}"
        );
        assert!(chunks.load(std::sync::atomic::Ordering::Relaxed) <= 35);
    }
}

#[tokio::test]
async fn a_429_reaches_the_backoff_past_the_retries_of_a_default_client() {
    let asked = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let (counter, status) = (
        asked.clone(),
        json!({"kind": "Status", "code": 429, "details": {"retryAfterSeconds": 60}}),
    );
    let server = support::net::stand_in(move |_| {
        counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        std::future::ready((429, status.to_string()))
    })
    .await;
    let config = kube::Config::new(format!("http://{}", server.address).parse().unwrap());
    let cache = cache_of::<ConfigMap>(config.try_into().unwrap()).start();
    eventually("a try has failed", async || {
        cache.readiness().cause().is_some()
    })
    .await;
    assert!(
        cache.readiness().to_string().contains("throttling"),
        "{}",
        cache.readiness()
    );
    assert_eq!(asked.load(std::sync::atomic::Ordering::SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_page_may_be_slow_so_long_as_it_never_stalls() {
    for (seconds_a_chunk, chunks, failure) in [
        (14, 4, None),
        (16, 2, Some("no answer within 15s")),
        (14, 5, Some("a page took")),
    ] {
        let server = tower::service_fn(move |request: http::Request<_>| {
            let list = Bytes::from(EMPTY_LIST);
            let slow = futures::stream::iter(
                std::iter::repeat_n(Bytes::from(" "), chunks - 1).chain([list]),
            )
            .then(move |chunk| {
                tokio::time::sleep(Duration::from_secs(seconds_a_chunk)).map(|()| chunk)
            });
            let is_watch = request.uri().to_string().contains("watch=true");
            std::future::ready(Ok::<_, Infallible>(streamed(if is_watch {
                futures::stream::pending().boxed()
            } else {
                slow.boxed()
            })))
        });
        let cache = cache_of::<ConfigMap>(Client::new(server, "default")).start();
        let outcome = cache.states().skip(1).next().await.unwrap().to_string();
        assert!(outcome.contains(failure.unwrap_or("ready")), "{outcome}");
    }
}
