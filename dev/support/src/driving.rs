//! Reconciles that do nothing, and the outcomes of a driver as text.

use std::sync::Arc;

use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::{controller::Action, reflector::ObjectRef};
use kube_steady::{
    Error,
    driver::{Failure, Reconciled},
};

use crate::soon;

pub async fn idle<T>(_: T, _: Arc<()>) -> Result<Action, Error> {
    Ok(Action::await_change())
}

pub fn never_again<T, C>(_: T, _: &Error, _: Arc<C>) -> Action {
    Action::await_change()
}

pub fn describe<Key>(outcome: Reconciled<Key, Error>, name: impl Fn(Key) -> String) -> String {
    match outcome {
        Ok((key, _)) => name(key),
        Err(Failure::Reconcile(key, error)) => format!("{} {}", name(key), error.kind().as_str()),
        Err(Failure::Source(error)) => format!("source {}", error.kind().as_str()),
        Err(Failure::Panic(key, message)) => format!("{} panicked {message}", name(key)),
        Err(Failure::Timeout(key)) => format!("{} timed out", name(key)),
        Err(Failure::Cancelled(key)) => format!("{} cancelled", name(key)),
        Err(other) => panic!("{other}"),
    }
}

/// The next `count` outcomes, sorted.
pub async fn next(
    outcomes: &mut (impl Stream<Item = Reconciled<ObjectRef<ConfigMap>, Error>> + Unpin),
    count: usize,
) -> Vec<String> {
    let mut next: Vec<String> = soon(
        outcomes
            .take(count)
            .map(|it| describe(it, |key| key.name))
            .collect(),
    )
    .await;
    next.sort();
    next
}
