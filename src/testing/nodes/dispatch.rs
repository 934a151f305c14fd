//! Turns watch events into steps: one at a time for each object, and several objects at once.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolume, PersistentVolumeClaim, Pod, Secret, ServiceAccount},
    storage::v1::StorageClass,
};
use kube_client::{Client, Error};
use serde_json::Value;
use tokio::sync::{Semaphore, mpsc};

use super::{
    api::{self, WatchChange},
    pod, storage,
};
use crate::testing::yaml::text;

/// How many steps may have requests in flight.
const CONCURRENCY: usize = 8;

/// When an object gets its next step.
#[derive(PartialEq)]
pub(super) enum NextStep {
    OnChange,
    AfterDelay,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct ObjectId {
    kind: String,
    namespace: String,
    name: String,
}

impl ObjectId {
    fn of(object: &Value) -> Self {
        Self {
            kind: text(&object["kind"]).to_owned(),
            namespace: api::namespace(object).to_owned(),
            name: api::name(object).to_owned(),
        }
    }
}

#[derive(Default)]
struct DueObjects {
    /// The latest version of every pod, claim and volume.
    objects: HashMap<ObjectId, Value>,
    due: HashSet<ObjectId>,
    busy: HashSet<ObjectId>,
}

/// Runs for ever.
pub(super) async fn run(client: &Client) {
    let (sender, changes) = mpsc::unbounded_channel();
    let report = |change| drop(sender.send(change));
    tokio::join!(
        api::watch::<Pod>(client, report),
        api::watch::<PersistentVolumeClaim>(client, report),
        api::watch::<PersistentVolume>(client, report),
        api::watch::<StorageClass>(client, report),
        api::watch::<ConfigMap>(client, report),
        api::watch::<Secret>(client, report),
        api::watch::<ServiceAccount>(client, report),
        work(client, changes),
    );
}

async fn work(client: &Client, mut changes: mpsc::UnboundedReceiver<WatchChange>) {
    let limit = Semaphore::new(CONCURRENCY);
    let mut queue = DueObjects::default();
    let mut steps = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(change) = changes.recv() => queue.record(change),
            Some((key, next)) = steps.next() => queue.finish(key, next),
        }
        // An object that changed several times gets one step, for its latest version.
        while let Ok(change) = changes.try_recv() {
            queue.record(change);
        }
        for key in queue
            .due
            .extract_if(|key| !queue.busy.contains(key))
            .collect::<Vec<_>>()
        {
            if let Some(object) = queue.objects.get(&key) {
                queue.busy.insert(key.clone());
                steps.push(step(client, &limit, key, object.clone()));
            }
        }
    }
}

impl DueObjects {
    fn record(&mut self, change: WatchChange) {
        match change {
            WatchChange::Listed(kind) => self.objects.retain(|key, _| key.kind != kind),
            WatchChange::Stored(object) => {
                let key = ObjectId::of(&object);
                self.wake_dependents(&key);
                if ["Pod", "PersistentVolumeClaim", "PersistentVolume"].contains(&&*key.kind) {
                    self.due.insert(key.clone());
                    self.objects.insert(key, object);
                }
            }
            WatchChange::Deleted(object) => {
                let key = ObjectId::of(&object);
                self.objects.remove(&key);
                self.wake_dependents(&key);
            }
        }
    }

    fn wake_dependents(&mut self, changed: &ObjectId) {
        let is_dependent = |key: &ObjectId, object: &Value| match &*changed.kind {
            "Pod" | "PersistentVolume" => false,
            "StorageClass" => object["status"]["phase"] == "Pending",
            kind => {
                key.kind == "Pod"
                    && key.namespace == changed.namespace
                    && pod::waits_for(object, kind, &changed.name)
            }
        };
        let dependents = self
            .objects
            .iter()
            .filter(|(key, it)| is_dependent(key, it));
        self.due.extend(dependents.map(|(key, _)| key.clone()));
    }

    fn finish(&mut self, key: ObjectId, next: NextStep) {
        self.busy.remove(&key);
        if next == NextStep::AfterDelay {
            self.due.insert(key);
        }
    }
}

async fn step(
    client: &Client,
    limit: &Semaphore,
    key: ObjectId,
    object: Value,
) -> (ObjectId, NextStep) {
    let permit = limit.acquire().await;
    let result = match &*key.kind {
        "Pod" => pod::step(client, &object).await,
        "PersistentVolumeClaim" => storage::step_claim(client, &object).await,
        _ => storage::step_volume(client, &object).await,
    };
    drop(permit);
    let next = match result {
        Ok(next) => next,
        // The object has changed or gone, and a watch is about to say so.
        Err(Error::Api(status)) if matches!(status.code, 404 | 409) => NextStep::OnChange,
        Err(error) => {
            tracing::warn!(%error, object = ?key, "the test nodes will try a request again");
            NextStep::AfterDelay
        }
    };
    if next == NextStep::AfterDelay {
        tokio::time::sleep(api::RETRY_DELAY).await;
    }
    (key, next)
}
