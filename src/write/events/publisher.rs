//! Creates an Event, or raises the count of one that repeats.
//!
//! kube's `Recorder` puts the object's name into the Event's name. The server rejects such an Event for a name with a
//! `:`, as RBAC objects have, and for a very long name.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube_runtime::events::{EventType, Reporter};
use serde_json::{Value, json};

use crate::{
    Access, ErrorKind, Result,
    internal::{
        client::{
            Endpoint,
            write::{Operation, Write},
        },
        digest::digest,
        recent::Recent,
    },
    write::step::WriteStep,
};

/// The timeout is short, because an Event is not worth delaying a reconcile for.
const TIMEOUT: Duration = Duration::from_secs(3);
/// An Event that comes again within this time continues a series, as in client-go.
const SERIES: Duration = Duration::from_secs(6 * 60);
/// The API server's limits, in bytes.
const MAX_NOTE: usize = 1024;
const MAX_WORD: usize = 128;
const MAX_NAME_PREFIX: usize = 200;
/// Where the Events about cluster-scoped objects go.
const CLUSTER_NAMESPACE: &str = "default";

/// What one Event says.
#[derive(Clone, Copy)]
pub(crate) struct Notice<'a> {
    pub type_: EventType,
    pub action: &'a str,
    pub reason: &'a str,
    pub note: &'a str,
}

/// Clones share their series.
#[derive(Clone)]
pub(crate) struct Publisher {
    reporter: Arc<Reporter>,
    /// The recent Events, by a digest of their object and their text.
    series: Arc<Recent<u64, Series>>,
}

#[derive(Clone)]
struct Series {
    /// The end of the Event's name.
    suffix: u64,
    count: u32,
}

impl Publisher {
    pub(crate) fn new(reporter: Reporter) -> Self {
        Self {
            reporter: Arc::new(reporter),
            series: Arc::new(Recent::new(SERIES)),
        }
    }

    /// The permissions for Events about objects in `namespaces`, or about cluster-scoped objects.
    pub(crate) fn access(namespaces: Option<&[String]>, is_cluster_scoped: bool) -> Vec<Access> {
        let access = endpoint().access(&["create", "patch"]);
        if is_cluster_scoped {
            return vec![access.within(CLUSTER_NAMESPACE)];
        }
        access.in_each(namespaces)
    }

    /// Publishes an Event about an object of the kind that `step` writes. A failure is only logged.
    pub(crate) async fn publish(
        &self,
        step: &WriteStep<'_>,
        object: &ObjectMeta,
        notice: Notice<'_>,
    ) {
        let namespace = object.namespace.as_deref();
        let name = object.name.as_deref();
        let sent = step
            .controls
            .write(namespace, Box::pin(self.send(step, object, notice)))
            .await;
        match sent.and_then(Option::transpose) {
            Ok(Some(())) => {}
            Ok(None) => tracing::info!(
                namespace,
                name,
                reason = notice.reason,
                dry_run = true,
                "an Event would be published"
            ),
            Err(error) => tracing::warn!(
                namespace,
                name,
                error = error.message(),
                "an Event was not published"
            ),
        }
    }

    async fn send(
        &self,
        step: &WriteStep<'_>,
        object: &ObjectMeta,
        notice: Notice<'_>,
    ) -> Result<()> {
        let api = step
            .api
            .sibling(endpoint())
            .with_timeout(TIMEOUT.min(step.api.timeout));
        let namespace = object.namespace.as_deref().unwrap_or(CLUSTER_NAMESPACE);
        let series = self.count(object, notice);
        let name = format!("{}.{:x}", name_prefix(object), series.suffix);
        let now = MicroTime(Timestamp::now());
        let write = |operation| Write::new(operation, Some(namespace), Some(&name));

        if series.count > 1 {
            let patch = json!({"series": {"count": series.count, "lastObservedTime": now}});
            match api
                .write_once(Write::new(
                    Operation::MergePatch(&patch),
                    Some(namespace),
                    Some(&name),
                ))
                .await
            {
                // The first Event was never stored, or has expired.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                patched => return patched.map(drop),
            }
        }
        let mut event = self.event(&step.api.endpoint, object, notice);
        event["metadata"] = json!({"namespace": namespace, "name": name});
        event["eventTime"] = json!(now);
        api.write_once(write(Operation::Create(&event)))
            .await
            .map(drop)
    }

    fn event(&self, kind: &Endpoint, object: &ObjectMeta, notice: Notice<'_>) -> Value {
        let Reporter {
            controller,
            instance,
        } = &*self.reporter;
        let instance = instance.clone().or_else(|| std::env::var("HOSTNAME").ok());
        json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "type": if notice.type_ == EventType::Warning { "Warning" } else { "Normal" },
            "action": cut(notice.action, MAX_WORD),
            "reason": cut(notice.reason, MAX_WORD),
            "note": cut(notice.note, MAX_NOTE),
            "reportingController": controller,
            "reportingInstance": cut(instance.as_ref().unwrap_or(controller), MAX_WORD),
            "regarding": {
                "apiVersion": kind.api_version(),
                "kind": kind.kind,
                "namespace": object.namespace,
                "name": object.name,
                "uid": object.uid,
            },
        })
    }

    /// Counts one more occurrence of an Event.
    fn count(&self, object: &ObjectMeta, notice: Notice<'_>) -> Series {
        let Notice {
            type_,
            action,
            reason,
            note,
        } = notice;
        let ObjectMeta {
            namespace,
            name,
            uid,
            ..
        } = object;
        let key =
            digest(format!("{:?}", (namespace, name, uid, type_, action, reason, note)).as_bytes());
        self.series.update(key, |recent| match recent {
            Some(series) => Series {
                count: series.count.saturating_add(1),
                ..series
            },
            None => Series {
                suffix: Timestamp::now().as_nanosecond() as u64,
                count: 1,
            },
        })
    }
}

fn endpoint() -> Endpoint {
    Endpoint::new("events.k8s.io", "v1", "events", "Event")
}

/// As much of an object's name as a DNS subdomain can have.
fn name_prefix(object: &ObjectMeta) -> String {
    let name =
        cut(object.name.as_deref().unwrap_or_default(), MAX_NAME_PREFIX).to_ascii_lowercase();
    let words: Vec<&str> = name
        .split(|it: char| !it.is_ascii_alphanumeric())
        .filter(|it| !it.is_empty())
        .collect();
    if words.is_empty() {
        "event".into()
    } else {
        words.join("-")
    }
}

fn cut(text: &str, max: usize) -> &str {
    &text[..text.floor_char_boundary(max)]
}
