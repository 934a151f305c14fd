//! Fixtures for the tests, the demo, the soak and the benchmarks.
#![allow(
    clippy::disallowed_methods,
    reason = "this code plays users and naive controllers"
)]

pub mod accounts;
pub mod apps;
pub mod cluster;
pub mod consul;
pub mod driving;
pub mod fdb;
pub mod hnc;
pub mod logs;
pub mod naive;
pub mod net;
pub mod programs;
pub mod reaping;
pub mod vault;
pub mod versions;
pub mod webhook;

use std::time::{Duration, Instant};

pub use cluster::Cluster;

/// For waits that should never run out.
pub const LONG: Duration = Duration::from_secs(90);

/// Polls until `holds`.
pub async fn eventually(what: &str, holds: impl AsyncFn() -> bool) {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(5));
    while !holds().await {
        assert!(started.elapsed() < LONG, "waited {LONG:?} until {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Fails, rather than hangs, if `work` never ends.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(LONG, work).await.expect("it hangs")
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:08x}", fastrand::u32(..))
}

/// Runs `work` for each item, a few at a time, and keeps the order.
pub async fn each<I, F: Future>(
    items: impl IntoIterator<Item = I>,
    work: impl FnMut(I) -> F,
) -> Vec<F::Output> {
    use futures::StreamExt;
    let futures: Vec<F> = items.into_iter().map(work).collect();
    futures::stream::iter(futures).buffered(8).collect().await
}

/// Runs the calling test again in a process of its own, with these variables. It is true in that process. In the
/// first process it is false, once the test has passed in the other.
pub fn is_own_process(variables: &[(&str, &std::path::Path)]) -> bool {
    const MARKER: &str = "KUBE_STEADY_OWN_PROCESS";
    if std::env::var_os(MARKER).is_some() {
        return true;
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(MARKER, "1")
        .env_remove("KUBE_STEADY_KUBERNETES")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{text}");
    false
}
