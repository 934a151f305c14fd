use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{Arc, Barrier},
    time::{Duration, Instant},
};

use kube_steady::{Error, ErrorKind, gate::Readiness, probes::Probes, testing::MemoryGate};
use support::LONG;
use tower::ServiceExt;

async fn ask(probes: &Probes, uri: &str) -> (u16, String) {
    let response = probes
        .clone()
        .oneshot(http::Request::get(uri).body(()).unwrap())
        .await
        .unwrap();
    (response.status().as_u16(), response.into_body())
}

/// The status code, with no async runtime involved.
fn blocking_probe(address: SocketAddr, path: &str) -> u16 {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: probe\r\n\r\n").as_bytes())
        .unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer[9..12].parse().unwrap()
}

#[tokio::test]
async fn readiness_follows_the_gates_and_liveness_only_their_tasks() {
    let gate = MemoryGate::default();
    let probes = Probes::new()
        .gate("pods", gate.clone())
        .gate("other one", MemoryGate::default());
    let cause = |kind| Error::new(kind, "the cause");
    for (readiness, ready, live) in [
        (Readiness::ready(), 200, 200),
        (Readiness::standby(), 200, 200),
        (Readiness::degraded(cause(ErrorKind::Unavailable)), 200, 200),
        (Readiness::syncing(), 500, 200),
        (Readiness::failed(cause(ErrorKind::Stopped)), 500, 500),
        (Readiness::failed(cause(ErrorKind::Forbidden)), 500, 200),
    ] {
        gate.set_readiness(readiness);
        assert_eq!(
            [
                ask(&probes, "/readyz").await.0,
                ask(&probes, "/livez").await.0,
                ask(&probes, "/healthz").await.0
            ],
            [ready, live, live]
        );
    }
    assert_eq!(
        ask(&probes, "/readyz").await.1,
        "[-]pods failed: the cause\n[+]other one ok\nreadyz check failed\n"
    );
    assert_eq!(
        ask(&probes, "/livez?verbose").await.1,
        "[+]pods ok\n[+]other one ok\n[+]runtime ok\nlivez check passed\n"
    );
    for uri in ["/livez", "/readyz?exclude=pods", "/readyz/other%20one"] {
        assert_eq!(ask(&probes, uri).await, (200, "ok".into()));
    }
    assert_eq!(
        [
            ask(&probes, "/readyz/nope").await.0,
            ask(&probes, "/").await.0
        ],
        [404, 404]
    );
    assert_eq!(
        probes
            .oneshot(http::Request::post("/livez").body(()).unwrap())
            .await
            .unwrap()
            .status(),
        405
    );
}

#[test]
fn the_listener_answers_while_every_worker_is_blocked_and_fails_only_when_that_lasts() {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .build()
        .unwrap();
    let listen = |probes: fn() -> Probes| {
        runtime.block_on(async { probes().listen("127.0.0.1:0").unwrap() })
    };
    let (patient, strict) = (
        listen(Probes::new),
        listen(|| Probes::new().stuck_after(Duration::from_secs(1))),
    );
    let barrier = Arc::new(Barrier::new(3));
    for barrier in [barrier.clone(), barrier.clone()] {
        runtime.spawn(async move { [barrier.wait(), barrier.wait()].len() });
    }
    barrier.wait();

    let (blocked, mut strict_says) = (Instant::now(), 0);
    while blocked.elapsed() < Duration::from_secs(5) {
        assert_eq!(blocking_probe(patient.local_addr(), "/livez"), 200);
        strict_says = blocking_probe(strict.local_addr(), "/livez");
        std::thread::sleep(Duration::from_millis(20));
    }
    barrier.wait();
    assert_eq!(strict_says, 500);
    while blocking_probe(strict.local_addr(), "/livez") != 200 {
        assert!(blocked.elapsed() < LONG, "it never recovers");
    }
}

#[test]
fn slow_and_oversized_requests_cannot_hold_it_up() {
    let listener = Probes::new().listen("127.0.0.1:0").unwrap();
    let address = listener.local_addr();
    let open = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        // It may be closed half-way through.
        drop(stream.write_all(bytes));
        stream
    };
    let mut hogs: Vec<TcpStream> = (0..140)
        .map(|_| open(b"GET /livez HTTP/1.1\r\nSlow: "))
        .collect();
    hogs.push(open(
        format!(
            "GET /livez HTTP/1.1\r\nLarge: {}\r\n\r\n",
            "x".repeat(1 << 20)
        )
        .as_bytes(),
    ));
    assert_eq!(blocking_probe(address, "/livez"), 200);
    for mut hog in hogs {
        let mut answer = String::new();
        let closed = hog.read_to_string(&mut answer).map_or_else(
            |error| error.kind() == std::io::ErrorKind::ConnectionReset,
            |_| true,
        );
        assert!(closed && !answer.contains("200 OK"));
    }

    assert_eq!(
        Probes::new().listen(address).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    drop(listener);
    let dropped = Instant::now();
    while TcpStream::connect(address).is_ok() {
        assert!(dropped.elapsed() < LONG, "it never stops");
    }
}

#[tokio::test]
async fn probes_answer_when_the_watches_have_taken_every_file_descriptor() {
    use support::{Cluster, eventually, net, programs::Example};
    let cluster = Cluster::shared().await;
    let consul = net::stand_in(|_| std::future::ready((503, String::new()))).await;
    let mut example = Example::new("consul_tokens")
        .kubeconfig(cluster.kubeconfig())
        .var("CONSUL_HTTP_ADDR", &consul.address.to_string())
        .args(&["--auth-method", "k8s", "--probes", "127.0.0.1:0"]);
    for number in 0..100 {
        example = example.args(&["--namespace", &format!("n{number}")]);
    }
    let running = example.max_open_files(64).spawn();
    let url = running.probes().await;
    running.logs("Too many open files").await;

    let ask = async |path: &str| support::soon(net::Http::new().get(&format!("{url}{path}"))).await;
    for _ in 0..50 {
        assert_eq!(ask("/livez").await, Some((200, "ok".into())));
    }
    eventually("/readyz gives the cause", async || {
        ask("/readyz")
            .await
            .unwrap()
            .1
            .contains("Too many open files")
    })
    .await;
}
