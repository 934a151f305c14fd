//! Publishes Kubernetes Events.

mod publisher;

use std::{fmt, marker::PhantomData};

use kube_runtime::events::{EventType, Reporter};

pub(crate) use self::publisher::{Notice, Publisher};
use super::settings::WriteSettings;
use crate::{
    Access, Context, ReadinessGate,
    cache::{Object, is_cluster_scoped},
};

/// Publishes Events about objects of one kind, as `kubectl describe` shows them.
///
/// ```no_run
/// # use k8s_openapi::api::core::v1::Service;
/// # use kube_steady::write::Events;
/// # async fn run(client: kube::Client, service: Service) {
/// let events = Events::<Service>::new(client, "dns-operator");
/// events.normal(&service, "RecordAdded", "shop.example.com now resolves").await;
/// # }
/// ```
///
/// An Event that repeats within six minutes raises the count of the first one. An Event that cannot
/// be published is only logged, and a dry run publishes none. Clones share their counts.
#[derive(Clone)]
#[doc(alias = "Recorder")]
pub struct Events<K> {
    settings: WriteSettings,
    publisher: Publisher,
    kind: PhantomData<fn() -> K>,
}

impl<K: Object> Events<K> {
    /// Events about a static kind. `reporter` is your operator's name.
    pub fn new(context: impl Into<Context>, reporter: impl Into<Reporter>) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(context, reporter, K::DynamicType::default())
    }

    /// Events about a kind that is known only at run time, such as a `DynamicObject`.
    pub fn new_with(
        context: impl Into<Context>,
        reporter: impl Into<Reporter>,
        dyntype: K::DynamicType,
    ) -> Self {
        let mut settings = WriteSettings::new::<K>(context.into(), &dyntype);
        let access = Publisher::access(settings.namespaces.as_deref(), is_cluster_scoped::<K>());
        settings.declare(&[], access);
        Self {
            settings,
            publisher: Publisher::new(reporter.into()),
            kind: PhantomData,
        }
    }

    /// Publishes only while `gate` is open.
    #[must_use]
    pub fn gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.settings.controls.add_gate(gate);
        self
    }

    /// Logs each Event instead of publishing it.
    #[must_use]
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.settings.controls.set_dry_run(dry_run);
        self
    }

    /// Publishes a `Normal` Event. `reason` is a word in `CamelCase`, and `note` is cut at 1 KiB.
    pub async fn normal(&self, object: &K, reason: &str, note: &str) {
        self.publish(object, EventType::Normal, reason, note).await;
    }

    /// Publishes a `Warning` Event, as [`normal`](Self::normal) does.
    pub async fn warning(&self, object: &K, reason: &str, note: &str) {
        self.publish(object, EventType::Warning, reason, note).await;
    }

    /// The permissions that publishing needs: `create` and `patch` on Events.
    pub fn required_access(&self) -> Vec<Access> {
        self.settings.required_access()
    }

    async fn publish(&self, object: &K, type_: EventType, reason: &str, note: &str) {
        let notice = Notice {
            type_,
            action: "Reconcile",
            reason,
            note,
        };
        self.publisher
            .publish(&self.settings.step(), object.meta(), notice)
            .await;
    }
}

impl<K> fmt::Debug for Events<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events")
            .field("resource", &self.settings.api.endpoint.resource)
            .field("controls", &self.settings.controls)
            .finish_non_exhaustive()
    }
}
