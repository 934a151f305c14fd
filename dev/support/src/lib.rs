//! Fixtures for the tests, the demo, the soak and the benchmarks.
#![allow(
    clippy::disallowed_methods,
    reason = "this code plays users and naive controllers"
)]

pub mod accounts;
pub mod apps;
pub mod cluster;
pub mod consul;
pub mod fdb;
pub mod hnc;
pub mod logs;
pub mod naive;
pub mod net;
pub mod programs;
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
