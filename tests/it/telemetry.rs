use std::{collections::BTreeMap, time::Duration};

use kube_steady::{
    ReadinessGate,
    pods::{PodRef, Pods},
    testing::{Fault, MemoryTokens},
    tokens::TokenReaper,
};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use support::{Cluster, LONG, eventually, logs::Logs};

use crate::cache::brisk;

#[tokio::test]
async fn reports_gates_caches_and_passes_with_bounded_labels() {
    let (recorder, (logs, _capturing)) =
        (DebuggingRecorder::new(), Logs::capture("kube_steady=debug"));
    let _recording = metrics::set_default_local_recorder(&recorder);
    let (cluster, tokens) = (Cluster::shared().await, MemoryTokens::default());
    let (faults, client) = cluster.faulty();
    tokens.issue(Some(cluster.pod("live").await));
    for name in ["gone", "stuck"] {
        tokens.issue(Some(PodRef::new(&cluster.ns, name).unwrap()));
    }
    let pods = Pods::builder(client)
        .namespaces([&cluster.ns])
        .timeouts(brisk())
        .start();
    pods.ready(LONG).await.unwrap();
    let _faults = (
        faults.inject_once(Fault::Status(410), |it| it.verb() == "watch"),
        faults.inject(Fault::Status(500), |it| it.name() == Some("stuck")),
    );
    TokenReaper::new(tokens, &pods)
        .grace(Duration::ZERO)
        .sweep()
        .await
        .unwrap_err();

    // A snapshot resets what it reads.
    let seen = std::cell::RefCell::new(BTreeMap::<String, f64>::new());
    let expected = [
        ("kube_steady_gate_state gate=pod-inventory state=ready", 1.0),
        (
            "kube_steady_gate_state gate=pod-inventory state=failed",
            0.0,
        ),
        ("kube_steady_cache_objects gate=pod-inventory", 1.0),
        ("kube_steady_cache_relists_total gate=pod-inventory", 1.0),
        (
            "kube_steady_pass_duration_seconds reconciler=tokens result=unavailable",
            1.0,
        ),
        (
            "kube_steady_pass_items_total reconciler=tokens outcome=changed reason=removed",
            1.0,
        ),
        (
            "kube_steady_pass_items_total reconciler=tokens outcome=kept reason=current",
            1.0,
        ),
        (
            "kube_steady_pass_items_total reconciler=tokens outcome=failed reason=unavailable",
            1.0,
        ),
    ];
    eventually("every metric is there", async || {
        let mut seen = seen.borrow_mut();
        for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
            let labels = key
                .key()
                .labels()
                .map(|it| format!(" {}={}", it.key(), it.value()));
            let total = seen
                .entry(format!(
                    "{}{}",
                    key.key().name(),
                    labels.collect::<String>()
                ))
                .or_default();
            match value {
                DebugValue::Counter(count) => *total += count as f64,
                DebugValue::Gauge(value) => *total = value.0,
                DebugValue::Histogram(samples) => *total += samples.len() as f64,
            }
        }
        expected
            .iter()
            .all(|(series, value)| seen.get(*series) == Some(value))
    })
    .await;
    assert!(
        seen.borrow()
            .contains_key("kube_steady_gate_last_contact_age_seconds gate=pod-inventory")
    );
    assert!(
        seen.borrow()
            .keys()
            .all(|series| !series.contains(&cluster.ns))
    );
    let span = r#"pass{reconciler="tokens" scope=* dry_run=false changed=1 kept=1 failed=1 result="unavailable"}"#;
    assert!(logs.text().contains(span), "{}", logs.text());
}

#[tokio::test]
async fn a_pass_that_ends_with_a_fatal_error_is_a_warning() {
    use kube_steady::{
        Error, ErrorKind,
        testing::{MemoryPods, MemoryTokens},
        tokens::TokenReaper,
    };
    let (logs, _capturing) = Logs::capture("kube_steady=warn");
    let tokens = MemoryTokens::default();
    let reaper = TokenReaper::new(tokens.clone(), MemoryPods::default());
    tokens.set_failure(Some(Error::new(ErrorKind::Timeout, "it may pass")));
    reaper.sweep().await.unwrap_err();
    assert_eq!(logs.text(), "");
    tokens.set_failure(Some(Error::new(ErrorKind::Forbidden, "it needs a person")));
    reaper.sweep().await.unwrap_err();
    assert!(logs.text().contains("it needs a person"), "{}", logs.text());
}

#[tokio::test]
async fn an_operator_records_into_a_recorder_that_the_user_has_installed() {
    if !support::is_own_process(&[]) {
        return;
    }
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();
    let cluster = Cluster::shared().await;
    let address = format!(
        "127.0.0.1:{}",
        kube_steady::testing::Sandbox::free_port().unwrap()
    );
    let builder = kube_steady::Operator::builder(cluster.client.clone(), "test");
    let operator = builder.lease(&cluster.ns, "test").probes(&address).build();
    let checks = async {
        eventually(
            "the user's recorder has our metric, with its help line",
            async || {
                let mut all = snapshots.snapshot().into_vec().into_iter();
                all.any(|(key, _, help, _)| {
                    key.key().name() == "kube_steady_requests_total" && help.is_some()
                })
            },
        )
        .await;
        crate::production::probe_until(&format!("http://{address}"), "/metrics", 404).await;
    };
    operator.run_until(checks).await.unwrap();
}

#[tokio::test]
async fn only_a_histogram_of_seconds_gets_the_buckets_for_seconds() {
    if !support::is_own_process(&[]) {
        return;
    }
    let address = format!(
        "127.0.0.1:{}",
        kube_steady::testing::Sandbox::free_port().unwrap()
    );
    let builder = kube_steady::Operator::builder(kube_steady::offline_client(), "test");
    let operator = builder.without_lease().probes(&address).build();
    metrics::histogram!("backup_bytes").record(5e6);
    metrics::histogram!("backup_seconds").record(2.0);
    let check = async {
        let text = support::net::Http::new()
            .get(&format!("http://{address}/metrics"))
            .await
            .unwrap()
            .1;
        assert!(
            text.contains("backup_bytes{quantile=")
                && text.contains(r#"backup_seconds_bucket{le="5"} 1"#),
            "{text}"
        );
    };
    operator.run_until(check).await.unwrap();
}
