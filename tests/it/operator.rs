//! The wiring of a whole operator.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::stream;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Namespace, Secret},
};
use kube::runtime::controller::Action;
use kube_steady::{Driver, Error, ErrorKind, Operator, offline_client};
use support::{Cluster, eventually, logs::Logs, soon};
use tokio::sync::{Semaphore, oneshot};

async fn holder(cluster: &Cluster<'_>) -> Option<String> {
    let lease = cluster.get::<Lease>("lease").await?;
    lease.spec?.holder_identity.filter(|it| !it.is_empty())
}

#[tokio::test]
async fn whatever_is_made_through_it_brings_its_rights() {
    let builder = Operator::builder(offline_client(), "test").namespaces(["shop"]);
    let operator = builder.lease("ops", "test").build();
    drop(operator.cache::<Namespace>().start());
    drop(
        operator
            .cache::<Secret>()
            .fields("metadata.name=tls")
            .start(),
    );
    drop(operator.writer::<Lease>(["delete"]));
    drop(operator.status::<Namespace>());
    drop(operator.finalizer::<ConfigMap>("steady.test/f"));
    let manifest = operator.manifest("ops", "test").unwrap().to_string();

    let rules_of = |header: &str| {
        let role = manifest
            .split("---")
            .find(|it| it.contains(header))
            .unwrap();
        role.split_whitespace().collect::<String>()
    };
    let cluster_wide = rules_of("kind: ClusterRole\n");
    assert!(
        cluster_wide.contains(r#"["namespaces"]verbs:["get","list","watch"]"#),
        "{manifest}"
    );
    assert!(cluster_wide.contains("namespaces/status"), "{manifest}");
    let shop = rules_of("namespace: \"shop\"");
    for rule in [
        r#"["tls"]"#,
        r#"["leases"]verbs:["delete"]"#,
        r#"["configmaps"]verbs:["get","patch"]"#,
    ] {
        assert!(shop.contains(rule), "{rule} in {manifest}");
    }
    assert!(
        rules_of("namespace: \"ops\"\nrules").contains("leases"),
        "{manifest}"
    );
    assert!(
        rules_of("namespace: \"default\"").contains("events"),
        "{manifest}"
    );
}

#[tokio::test]
async fn bad_input_is_an_error_at_once() {
    let builder = || Operator::builder(offline_client(), "test");
    let with_bad_cache = builder().build();
    drop(
        with_bad_cache
            .cache::<Secret>()
            .namespaces(["Not one"])
            .start(),
    );
    let with_rivals = builder().build();
    for _ in 0..2 {
        drop(with_rivals.children::<ConfigMap>().kind::<Secret>().start());
    }
    for operator in [
        with_rivals,
        Operator::builder(offline_client(), "not a label").build(),
        builder().namespaces([""; 0]).build(),
        builder().lease("ops", "Not a name").build(),
        builder().probes("nowhere").build(),
        with_bad_cache,
    ] {
        let what = format!("{operator:?}");
        let error = soon(operator.run_until(std::future::pending()))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{what}");
    }
}

#[tokio::test]
async fn it_runs_several_drivers_within_limits_and_drains_them_before_it_releases_the_lease() {
    let cluster = Cluster::shared().await;
    let operator = Operator::builder(cluster.client.clone(), "test")
        .lease(&cluster.ns, "lease")
        .build();
    let context = Arc::new((AtomicUsize::new(0), Semaphore::new(0)));
    let reconcile = async |_, context: Arc<(AtomicUsize, Semaphore)>| {
        context.0.fetch_add(1, SeqCst);
        drop(context.1.acquire().await);
        Ok::<_, Error>(Action::await_change())
    };
    operator.drive(
        Driver::for_keys(stream::iter(0..100)),
        reconcile,
        context.clone(),
    );
    let limited = Driver::for_keys(stream::iter(0..100)).concurrency(2);
    operator.drive(limited, reconcile, context.clone());

    let (stop, stopped) = oneshot::channel::<()>();
    let running = tokio::spawn(operator.run_until(async { drop(stopped.await) }));
    eventually("the slots are full", async || context.0.load(SeqCst) >= 18).await;
    drop(stop);
    let renewed = async || {
        cluster
            .get::<Lease>("lease")
            .await
            .unwrap()
            .spec
            .unwrap()
            .renew_time
    };
    let before = renewed().await;
    eventually("the Lease is renewed", async || renewed().await != before).await;
    assert!(holder(&cluster).await.is_some() && !running.is_finished());

    context.1.add_permits(1);
    soon(running).await.unwrap().unwrap();
    assert_eq!(holder(&cluster).await, None);
    assert_eq!(context.0.load(SeqCst), 18);
}

#[tokio::test(start_paused = true)]
async fn a_reconcile_has_a_timeout_and_its_failure_is_logged_with_its_key() {
    let (logs, _capturing) = Logs::capture("kube_steady=info");
    let operator = Operator::builder(offline_client(), "test")
        .without_lease()
        .build();
    let reconcile = async |key, _: Arc<()>| match key {
        "hangs" => std::future::pending().await,
        _ => Err::<Action, _>(anyhow::anyhow!("the cause").context("the context")),
    };
    operator.drive(
        Driver::for_keys(stream::iter(["hangs", "fails"])),
        reconcile,
        Arc::new(()),
    );
    operator
        .run_until(tokio::time::sleep(Duration::from_secs(301)))
        .await
        .unwrap();
    let text = logs.text();
    for (key, message) in [
        ("hangs", "past its timeout"),
        ("fails", "the context: the cause"),
    ] {
        assert!(
            support::logs::lines_with(&text, &[key, message]) > 0,
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_driver_that_dies_ends_the_operator_and_frees_the_lease() {
    let cluster = Cluster::shared().await;
    let operator = Operator::builder(cluster.client.clone(), "test")
        .lease(&cluster.ns, "lease")
        .build();
    eventually("it leads", async || holder(&cluster).await.is_some()).await;
    let keys = stream::poll_fn(|_| -> std::task::Poll<Option<u8>> { panic!("on purpose") });
    let reconcile = async |_, _: Arc<()>| Ok::<_, Error>(Action::await_change());
    operator.drive(Driver::for_keys(keys), reconcile, Arc::new(()));
    let error = soon(operator.run_until(std::future::pending()))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Stopped);
    assert_eq!(holder(&cluster).await, None);
}

#[tokio::test]
async fn it_raises_its_soft_limit_on_open_files_and_names_the_hard_one() {
    let cluster = Cluster::shared().await;
    let example = support::programs::Example::new("app_operator")
        .kubeconfig(cluster.kubeconfig())
        .args(&["--probes", "127.0.0.1:0"]);
    support::apps::install(cluster.plane).await;
    let many = (0..20).fold(example, |example, n| {
        example.args(&["--namespace", &format!("{}-{n}", cluster.ns)])
    });

    let running = many.clone().max_open_files(64).spawn();
    let url = format!("{}/readyz", running.probes().await);
    eventually("the probe names the limit", async || {
        let answer = support::net::Http::new().get(&url).await;
        answer.is_some_and(|(code, text)| code == 500 && text.contains("limit of 64 open files"))
    })
    .await;
    drop(running);

    let running = many.soft_max_open_files(64).spawn();
    crate::production::probe_until(&running.probes().await, "/readyz", 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_in_many_namespaces_makes_one_list_for_each_watch() {
    use kube_steady::ReadinessGate;

    let cluster = Cluster::shared().await;
    // An administrator is exempt from the server's limits on concurrent requests, and a service account is not.
    let account = cluster
        .plane
        .account([kube_steady::Access::new("*", "*", ["*"])])
        .await
        .unwrap();
    let faults = kube_steady::testing::Faults::new();
    let client = faults.client(account.client().unwrap());
    let namespaces = (0..100).map(|n| format!("{}-{n}", cluster.ns));
    let operator = Operator::builder(client, "test")
        .namespaces(namespaces)
        .lease(&cluster.ns, "test")
        .build();
    let (maps, secrets) = (
        operator.cache::<ConfigMap>().start(),
        operator.cache::<Secret>().start(),
    );
    let again = operator.cache::<Secret>().name("again").start();
    let gates = kube_steady::gate::Gates::new()
        .with(maps)
        .with(secrets)
        .with(again);
    gates.ready(support::LONG).await.unwrap();
    kube_steady::write::Barrier::new(&operator)
        .caught_up()
        .await
        .unwrap();
    assert_eq!(
        faults
            .requests()
            .iter()
            .filter(|it| it.verb() == "list")
            .count(),
        200
    );
}

#[tokio::test]
async fn its_probes_have_their_socket_before_any_watch_can_take_the_last_one() {
    let address = std::net::TcpListener::bind("127.0.0.1:0")
        .and_then(|it| it.local_addr())
        .unwrap();
    let build = || {
        Operator::builder(kube_steady::offline_client(), "test")
            .without_lease()
            .probes(address.to_string())
            .build()
    };
    let first = build();
    std::net::TcpStream::connect(address).unwrap();

    // A manifest can be printed while the real operator has the port.
    let second = build();
    second.manifest("ops", "test").unwrap();
    let error = second.run_until(async {}).await.unwrap_err();
    assert!(error.to_string().contains("cannot serve probes"), "{error}");
    first.run_until(async {}).await.unwrap();
}
