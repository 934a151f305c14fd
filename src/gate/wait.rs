//! Waits for a gate to change.

use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use tokio::sync::watch;

use super::{Readiness, ReadinessGate, State};
use crate::internal::deadline;

/// After one part of a gate gets a 403, how long to wait for the other parts' first responses. The
/// RBAC manifest in the error can then name exactly the permissions that are missing.
const OTHER_ANSWERS: Duration = Duration::from_millis(500);

/// [`ReadinessGate::readiness_changed`], for a gate that announces its changes on a channel.
pub(crate) fn next_change<T: Send + Sync + 'static>(
    sender: &watch::Sender<T>,
) -> BoxFuture<'static, ()> {
    let mut receiver = sender.subscribe();
    // A dropped sender is a change too.
    async move { receiver.changed().await.unwrap_or_default() }.boxed()
}

/// The state of `gate` in `namespace`, or of the whole gate for `None`.
pub(crate) fn readiness_of<G: ReadinessGate + ?Sized>(
    gate: &G,
    namespace: Option<&str>,
) -> Readiness {
    match namespace {
        Some(namespace) => gate.readiness_in(namespace),
        None => gate.readiness(),
    }
}

/// Waits until the gate is no longer syncing, for at most `timeout`.
pub(crate) async fn settle<G: ReadinessGate + ?Sized>(
    gate: &G,
    namespace: Option<&str>,
    timeout: Duration,
) -> Readiness {
    wait_while(gate, namespace, timeout, |state| state == State::Syncing).await
}

pub(super) async fn wait_while<G: ReadinessGate + ?Sized>(
    gate: &G,
    namespace: Option<&str>,
    timeout: Duration,
    is_waiting: fn(State) -> bool,
) -> Readiness {
    let end = deadline::after(timeout);
    let readiness = wait_until(gate, namespace, timeout, |it| !is_waiting(it.state())).await;
    if !readiness.manifest_is_provisional() {
        return readiness;
    }
    let patience = OTHER_ANSWERS.min(deadline::left(end));
    let later = wait_until(gate, namespace, patience, |it| {
        !it.manifest_is_provisional()
    })
    .await;
    if is_waiting(later.state()) {
        readiness
    } else {
        later
    }
}

async fn wait_until<G: ReadinessGate + ?Sized>(
    gate: &G,
    namespace: Option<&str>,
    timeout: Duration,
    is_done: impl Fn(&Readiness) -> bool,
) -> Readiness {
    let wait = async {
        loop {
            // Subscribe before reading the state, or a change in between would be missed.
            let changed = gate.readiness_changed();
            let readiness = readiness_of(gate, namespace);
            if is_done(&readiness) {
                return readiness;
            }
            changed.await;
        }
    };
    let outcome = tokio::time::timeout(timeout, wait).await;
    outcome.unwrap_or_else(|_| readiness_of(gate, namespace))
}
