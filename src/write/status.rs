//! Writes conditions and other fields of a status.

mod events;
mod memory;
mod plan;
mod run;
mod update;

use std::{fmt, marker::PhantomData, sync::Arc};

use kube_client::Client;
use kube_runtime::events::{Recorder, Reporter};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

pub use self::update::StatusUpdate;
use self::{
    memory::{Memory, Snapshot},
    run::Run,
};
use super::{
    settings::{Settings, common_setters},
    step::Target,
};
use crate::{
    Access, Error, Report, Result,
    cache::{Object, is_cluster_scoped},
    internal::json::without_nulls,
};

/// Writes the status of objects of one kind, and only when it changes.
///
/// ```no_run
/// # use k8s_openapi::api::core::v1::Service;
/// # use kube::runtime::controller::Action;
/// use kube_steady::{Report, Result, write::StatusWriter};
///
/// # async fn register(_: &Service) -> Result<Report> { unimplemented!() }
/// async fn reconcile(service: &Service, status: &StatusWriter<Service>) -> Result<Action> {
///     let outcome = register(service).await;
///     status.record(service, "Registered", &outcome).await?;
///     Ok(outcome?.action())
/// }
/// ```
///
/// Make one for each kind, and keep it: it remembers each write for 15 minutes, so that a cache
/// which lags cannot make a status look unchanged. Clones share that memory.
#[derive(Clone)]
pub struct StatusWriter<K> {
    settings: Settings,
    memory: Arc<Mutex<Memory>>,
    recorder: Option<Recorder>,
    observed_generation: bool,
    kind: PhantomData<fn() -> K>,
}

impl<K: Object + Serialize> StatusWriter<K> {
    /// A status writer for a static kind.
    pub fn new(client: Client) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(client, K::DynamicType::default())
    }

    /// A status writer for a kind that is known only at run time, such as a `DynamicObject`.
    pub fn new_with(client: Client, dyntype: K::DynamicType) -> Self {
        Self {
            settings: Settings::new::<K>(client, &dyntype),
            memory: Arc::new(Mutex::new(Memory::new())),
            recorder: None,
            observed_generation: false,
            kind: PhantomData,
        }
    }

    common_setters!();

    /// Also sets the top-level `status.observedGeneration`. Each condition has its own in any case.
    #[must_use]
    pub fn observed_generation(mut self, set: bool) -> Self {
        self.observed_generation = set;
        self
    }

    /// Publishes an Event when a condition appears, or its status or reason changes. `reporter` is
    /// your operator's name. An outcome that is `False` gives a `Warning`, and all else is `Normal`.
    ///
    /// An Event that cannot be published, for lack of a right or any other reason, is only logged.
    #[must_use]
    pub fn events(mut self, reporter: impl Into<Reporter>) -> Self {
        let client = self.settings.api.client.clone();
        self.recorder = Some(Recorder::new(client, reporter.into()));
        self
    }

    /// Sets the condition `type_` from the outcome of a pass. It is short for [`set`](Self::set) with
    /// [`StatusUpdate::outcome`].
    ///
    /// # Errors
    ///
    /// Only those of `set`. The error in `outcome` is still yours to return.
    pub fn record<'a, E: fmt::Debug + fmt::Display + 'static>(
        &'a self,
        object: &'a K,
        type_: &str,
        outcome: &Result<Report, E>,
    ) -> impl Future<Output = Result<()>> + Send + use<'a, K, E> {
        self.set(object, StatusUpdate::new().outcome(type_, outcome))
    }

    /// Makes the status say `update`, about the generation of `object`: the copy that was reconciled.
    ///
    /// If it says so already, there is no request. Otherwise there is one write, which a change to
    /// the object's spec or metadata does not disturb. If someone else has written the status
    /// meanwhile, it is read live and tried again.
    ///
    /// It is `Ok`, with nothing written, if the object is gone, has been replaced by a namesake, or
    /// may have the status of a newer generation.
    ///
    /// # Errors
    ///
    /// That of a gate or a request; [`NotServed`](crate::ErrorKind::NotServed) if the CRD has no
    /// status subresource; [`Invalid`](crate::ErrorKind::Invalid) if its schema prunes a field. For
    /// a minute, those two come again with no request.
    ///
    /// # Cancel safety
    ///
    /// It may be dropped at any await, which may lose an Event.
    pub async fn set(&self, object: &K, mut update: StatusUpdate) -> Result<()> {
        if let Some(why) = &update.invalid {
            return Err(Error::invalid(format!("invalid status: {why}")));
        }
        let target = Target::of(object.meta())?;
        if update == StatusUpdate::new() {
            return Ok(());
        }
        let generation = object.meta().generation;
        if self.observed_generation && generation.is_some() {
            update = update.field("observedGeneration", generation);
        }
        let mut copy = Snapshot::of(self.settings.api.typed(object)?);
        copy.status = as_likely_stored(copy.status, &update);
        let run = Run {
            step: self.settings.step(),
            memory: &self.memory,
            recorder: self.recorder.as_ref(),
            target,
            generation,
            update,
        };
        // The run is boxed to keep the caller's future small.
        let result = Box::pin(run.run(copy)).await;
        result.map_err(|error| {
            let needs = self.own_access().into_iter();
            needs.fold(error, |error, access| self.settings.widen(error, access))
        })
    }

    /// The rights that the writer needs in its [`namespaces`](Self::namespaces): `get` on the kind,
    /// `patch` on its status, and with [`events`](Self::events), `create` and `patch` on Events.
    pub fn required_access(&self) -> Vec<Access> {
        let mut access = Vec::new();
        for need in self.own_access() {
            access.extend(self.settings.scoped(&need));
        }
        if self.recorder.is_some() && is_cluster_scoped::<K>() {
            // That is where the Events about cluster-scoped objects go.
            access.push(events::access().within("default"));
        } else if self.recorder.is_some() {
            access.extend(self.settings.scoped(&events::access()));
        }
        Access::merge(access)
    }

    fn own_access(&self) -> [Access; 2] {
        let endpoint = &self.settings.api.endpoint;
        let status = format!("{}/status", endpoint.resource);
        [
            endpoint.access(&["get"]),
            Access::new(&endpoint.group, status, ["patch"]),
        ]
    }
}

/// The status of a Rust value, without what its type has probably filled in. A wrong guess fails
/// the tests of the write, and so costs a read.
fn as_likely_stored(status: Value, update: &StatusUpdate) -> Value {
    let mut status = without_nulls(status);
    if let Some(fields) = status.as_object_mut() {
        fields.retain(|name, field| {
            let is_empty_list = field.as_array().is_some_and(Vec::is_empty);
            !is_empty_list || update.fields.get(name) == Some(field)
        });
    }
    status
}

impl<K> fmt::Debug for StatusWriter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StatusWriter")
            .field("resource", &self.settings.api.endpoint.resource)
            .field("controls", &self.settings.controls)
            .finish_non_exhaustive()
    }
}
