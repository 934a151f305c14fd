//! Tools for testing an operator: a real control plane, faults, in-memory doubles, and an
//! [`Explorer`] that looks for the fault that breaks it.
//!
//! ```
//! use std::time::Duration;
//! use k8s_openapi::api::core::v1::Secret;
//! use kube_steady::{Cache, ErrorKind, ReadinessGate, testing::{ControlPlane, Fault, Faults}};
//!
//! # #[tokio::main] async fn main() -> kube_steady::Result<()> {
//! let plane = ControlPlane::start().await?; // etcd and kube-apiserver, on loopback
//! let faults = Faults::new();
//! let _denied = faults.inject(Fault::Forbidden, |request| request.is("watch", "secrets"));
//!
//! let secrets = Cache::<Secret>::builder(faults.client(plane.client()?)).start();
//! let error = secrets.ready(Duration::from_secs(30)).await.unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::Forbidden);
//! assert!(faults.writes().is_empty());
//! # Ok(()) }
//! ```
//!
//! Enable the feature `testing` under `[dev-dependencies]`. Starting servers takes a Unix system.

mod account;
mod collection;
mod conformance;
mod control_plane;
mod explorer;
mod faults;
mod history;
mod memory;
mod needs;
mod nodes;
mod object;
mod sandbox;
mod yaml;

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

pub use self::{
    account::Account,
    conformance::{check_pod_inventory, check_token_store},
    control_plane::ControlPlane,
    explorer::{Counterexample, Disruption, Exploration, Explorer, Scenario, Steps},
    faults::{Fault, FaultService, Faults, Injection, Request},
    history::WriteRecord,
    memory::{MemoryCache, MemoryGate, MemoryPods, MemoryTokens},
    nodes::PodBehavior,
    sandbox::{Process, Sandbox},
};
use crate::{
    Error, ErrorKind, Result,
    internal::{backoff::Backoff, deadline},
};

/// How long a server may take. It is generous, since a machine may run many tests at once.
const PATIENCE: Duration = Duration::from_secs(90);

/// Tries `attempt` until it gives a value or fails.
async fn wait_for<T, F: Future<Output = Result<Option<T>>>>(
    what: &str,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let poll = async {
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(100));
        loop {
            if let Some(value) = attempt().await? {
                return Ok(value);
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
    };
    match deadline::before(deadline::after(PATIENCE), poll).await {
        Some(result) => result,
        None => Err(Error::new(
            ErrorKind::Timeout,
            format!("waited {PATIENCE:?} for {what}"),
        )),
    }
}

/// Makes the argument of `map_err`, for an error that reads "cannot `what`".
fn failed_to<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
    what: &str,
) -> impl FnOnce(E) -> Error {
    move |error| Error::new(ErrorKind::Unavailable, format!("cannot {what}")).with_source(error)
}

/// The items of a JSON array. Anything else has none.
fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn random_name(prefix: &str) -> String {
    // The suffix does not come from fastrand, which two tests may seed alike.
    format!("{prefix}-{:010x}", RandomState::new().hash_one(()) >> 24)
}
