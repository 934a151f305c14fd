//! Publishes the transitions of conditions as Kubernetes Events.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube_runtime::events::{Event, EventType, Recorder};

use super::update::{Source, WantedCondition};
use crate::{
    Access, Error, ErrorKind, Result,
    internal::deadline,
    write::step::{Step, Target},
};

/// An Event is not worth holding a reconcile up for longer.
const TIMEOUT: Duration = Duration::from_secs(3);

/// The API server's limits, in bytes.
const MAX_NOTE: usize = 1024;
const MAX_WORD: usize = 128;

/// kube's `Recorder` patches an Event that repeats.
pub(super) fn access() -> Access {
    Access::new("events.k8s.io", "events", ["create", "patch"])
}

/// A failure is only logged.
pub(super) async fn publish(
    recorder: &Recorder,
    step: &Step<'_>,
    target: Target<'_>,
    condition: &WantedCondition,
) {
    if let Err(error) = try_publish(recorder, step, target, condition).await {
        tracing::warn!(
            namespace = target.namespace,
            name = target.name,
            error = error.message(),
            "an Event was not published"
        );
    }
}

async fn try_publish(
    recorder: &Recorder,
    step: &Step<'_>,
    target: Target<'_>,
    condition: &WantedCondition,
) -> Result<()> {
    let regarding = ObjectReference {
        api_version: Some(step.api.endpoint.api_version()),
        kind: Some(step.api.endpoint.kind.clone()),
        namespace: target.namespace.map(str::to_owned),
        name: Some(target.name.to_owned()),
        uid: Some(target.uid.to_owned()),
        ..ObjectReference::default()
    };
    let event = event_of(condition);
    let publish = async {
        let end = deadline::after(TIMEOUT.min(step.api.timeout));
        match deadline::before(end, recorder.publish(&event, &regarding)).await {
            Some(result) => result.map_err(|error| Error::from_kube("publish an Event", error)),
            None => Err(Error::new(ErrorKind::Timeout, "no answer in time")),
        }
    };
    step.permit(target.namespace)?.run(publish).await
}

fn event_of(condition: &WantedCondition) -> Event {
    let mut note = format!("{} is {}", condition.type_, condition.status);
    if !condition.message.is_empty() {
        note = format!("{note}: {}", condition.message);
    }
    // For a condition of the caller's own, such as `Degraded`, `False` may be the good news.
    let is_bad = condition.source != Source::Caller && condition.status == "False";
    Event {
        type_: if is_bad {
            EventType::Warning
        } else {
            EventType::Normal
        },
        reason: cut(&condition.reason, MAX_WORD),
        note: Some(cut(&note, MAX_NOTE)),
        action: cut(&condition.type_, MAX_WORD),
        secondary: None,
    }
}

fn cut(text: &str, max: usize) -> String {
    text[..text.floor_char_boundary(max)].to_owned()
}
