//! Publishes a Warning Event on an object that does not decode. No reconcile runs for such an object, so its author
//! would otherwise see nothing.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kube_client::core::DynamicObject;
use kube_runtime::events::EventType;
use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    Error,
    gate::{Controls, Gates},
    internal::{
        barrier::Stamp,
        client::{ResourceClient, Shape},
        key::Key,
        recent::Recent,
    },
    write::{
        events::{Notice, Publisher},
        step::WriteStep,
    },
};

/// The server keeps an Event for an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);
const CONCURRENCY: usize = 4;

pub(super) struct Notices {
    sender: Arc<NoticeSender>,
    /// For each object, the version that the last Event was about.
    published: Recent<Key, Option<Stamp>>,
    tasks: JoinSet<()>,
}

struct NoticeSender {
    api: ResourceClient,
    controls: Controls,
    publisher: Publisher,
    slots: Semaphore,
}

impl Notices {
    pub(super) fn new(api: &ResourceClient, driver: &str, gates: &Gates) -> Self {
        let mut controls = Controls::default();
        controls.add_gate(gates.clone());
        let publisher = Publisher::new(api.context.name().unwrap_or(driver).into());
        let sender = NoticeSender {
            api: api.clone(),
            controls,
            publisher,
            slots: Semaphore::new(CONCURRENCY),
        };
        Self {
            sender: Arc::new(sender),
            published: Recent::new(REPEAT_AFTER),
            tasks: JoinSet::new(),
        }
    }

    /// `finalizers` are those that the driver's reconciles remove.
    pub(super) fn publish(
        &mut self,
        key: Key,
        version: Option<Stamp>,
        error: &Error,
        finalizers: BTreeSet<String>,
    ) {
        while self.tasks.try_join_next().is_some() {}
        if self.published.get(&key) != Some(version) {
            self.published.set(key.clone(), version);
            self.tasks
                .spawn(self.sender.clone().send(key, error.clone(), finalizers));
        }
    }
}

impl NoticeSender {
    async fn send(self: Arc<Self>, key: Key, error: Error, finalizers: BTreeSet<String>) {
        let _slot = self.slots.acquire().await;
        // The cache has logged the error, so nothing is lost if this read fails.
        let Ok(Some(object)) = self
            .api
            .get::<DynamicObject>(key.namespace(), &key.name, Shape::Metadata)
            .await
        else {
            return;
        };
        let mut note = format!(
            "{}. It is not reconciled until that is corrected",
            error.message()
        );
        if object
            .metadata
            .finalizers
            .iter()
            .flatten()
            .any(|it| finalizers.contains(it))
        {
            note.push_str(
                ", and its finalizer stays until it decodes and has been cleaned up after",
            );
        }
        let notice = Notice {
            type_: EventType::Warning,
            action: "Reconcile",
            reason: "Unreadable",
            note: &note,
        };
        self.publisher
            .publish(
                &WriteStep::new(&self.api, &self.controls),
                &object.metadata,
                notice,
            )
            .await;
    }
}
