//! Writes conditions and other fields of a status.

mod edit;
mod memory;
mod plan;
mod run;
mod update;

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use kube_client::core::NamespaceScope;
use kube_runtime::events::Reporter;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

pub use self::update::StatusUpdate;
use self::{
    memory::{StatusMemory, StatusSnapshot},
    run::StatusPass,
};
use super::{events::Publisher, settings::WriteSettings, step::WriteTarget};
use crate::{
    Access, Context, Error, ReadinessGate, Report, Result,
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
    settings: WriteSettings,
    memory: Arc<Mutex<StatusMemory>>,
    publisher: Option<Publisher>,
    observed_generation: bool,
    kind: PhantomData<fn() -> K>,
}

impl<K: Object + Serialize> StatusWriter<K> {
    /// A status writer for a static kind. One that is made from an operator publishes
    /// [Events](Self::events) under the operator's name.
    pub fn new(context: impl Into<Context>) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(context, K::DynamicType::default())
    }

    /// A status writer for a kind that is known only at run time, such as a `DynamicObject`.
    pub fn new_with(context: impl Into<Context>, dyntype: K::DynamicType) -> Self {
        let mut settings = WriteSettings::new::<K>(context.into(), &dyntype);
        settings.ask_together(own_access(&settings));
        let writer = Self {
            publisher: settings
                .api
                .context
                .name()
                .map(|name| Publisher::new(name.into())),
            settings,
            memory: Arc::new(Mutex::new(StatusMemory::new())),
            observed_generation: false,
            kind: PhantomData,
        };
        writer.declared()
    }

    /// Adds a gate, such as [`Leadership`](crate::leadership::Leadership) or a cache. It is checked just
    /// before every write, and a write is given up when the gate's term of leadership ends.
    #[must_use]
    pub fn gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.settings.controls.add_gate(gate);
        self
    }

    /// Reads and checks the gates as usual, but sends no write.
    #[must_use]
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.settings.controls.set_dry_run(dry_run);
        self
    }

    /// How long one request may take: 15 s by default.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.api.timeout = timeout;
        self
    }

    /// The namespaces that [`required_access`](Self::required_access) names. The default is those of
    /// the context. Only RBAC keeps a write from going elsewhere.
    #[must_use]
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self
    where
        K::Scope: NamespaceScope,
    {
        self.settings.set_namespaces(namespaces);
        self.declared()
    }

    /// Also sets the top-level `status.observedGeneration`. Each condition has its own in any case.
    #[must_use]
    pub fn observed_generation(mut self, set: bool) -> Self {
        self.observed_generation = set;
        self
    }

    /// Publishes an Event when a condition appears, or its status or reason changes. `reporter` is
    /// your operator's name. An outcome that is `False` gives a `Warning`, and all else is `Normal`.
    ///
    /// An Event that cannot be published, for lack of a permission or any other reason, is only logged.
    #[must_use]
    pub fn events(mut self, reporter: impl Into<Reporter>) -> Self {
        self.publisher = Some(Publisher::new(reporter.into()));
        self.declared()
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

    /// Writes `update` to the status. `object` is the copy that was reconciled, and its generation is recorded as the
    /// observed generation.
    ///
    /// If the status already matches, there is no request. Otherwise there is one write, which a change to the object's
    /// spec or metadata does not disturb. If someone else has written the status meanwhile, it is read live and tried
    /// again.
    ///
    /// Returns `Ok` and writes nothing if the object is gone, has been replaced by another object with the same name,
    /// or may have the status of a newer generation.
    ///
    /// # Errors
    ///
    /// The error of a gate or a request; [`NotServed`](crate::ErrorKind::NotServed) if the CRD has no status
    /// subresource; [`Invalid`](crate::ErrorKind::Invalid) if its schema prunes a field. For the next minute, the last
    /// two errors are returned again without a request.
    ///
    /// # Cancel safety
    ///
    /// It may be dropped at any await, which may lose an Event.
    pub async fn set(&self, object: &K, mut update: StatusUpdate) -> Result<()> {
        if let Some(why) = &update.invalid {
            return Err(Error::invalid(format!("invalid status: {why}")));
        }
        let target = WriteTarget::of(object.meta())?;
        self.memory
            .lock()
            .leave_out_brief_conflicts(target.uid, &mut update);
        if update == StatusUpdate::new() {
            return Ok(());
        }
        let generation = object.meta().generation;
        if self.observed_generation && generation.is_some() {
            update = update.field("observedGeneration", generation);
        }
        let mut copy = StatusSnapshot::of(self.settings.api.typed(object)?);
        copy.status = as_likely_stored(copy.status, &update);
        let run = StatusPass {
            step: self.settings.step(),
            memory: &self.memory,
            publisher: self.publisher.as_ref(),
            object: object.meta(),
            target,
            generation,
            update,
        };
        // The pass is boxed to keep the caller's future small.
        Box::pin(run.run(copy)).await
    }

    /// The permissions that the writer needs in its [`namespaces`](Self::namespaces): `get` on the kind, `patch` on its
    /// status, and with [`events`](Self::events), `create` and `patch` on Events.
    pub fn required_access(&self) -> Vec<Access> {
        self.settings.required_access()
    }

    fn declared(mut self) -> Self {
        let namespaces = self.settings.namespaces.as_deref();
        let events = self
            .publisher
            .as_ref()
            .map(|_| Publisher::access(namespaces, is_cluster_scoped::<K>()));
        self.settings
            .declare(&own_access(&self.settings), events.unwrap_or_default());
        self
    }
}

fn own_access(settings: &WriteSettings) -> Vec<Access> {
    let endpoint = &settings.api.endpoint;
    let status = format!("{}/status", endpoint.resource);
    vec![
        endpoint.access(&["get"]),
        Access::new(&endpoint.group, status, ["patch"]),
    ]
}

/// Guesses the stored status from a Rust value, by dropping the nulls and empty lists that its type has probably filled
/// in. A wrong guess fails the `test` operations of the JSON patch, and so costs a read.
fn as_likely_stored(status: Value, update: &StatusUpdate) -> Value {
    let mut status = without_nulls(status);
    if let Some(fields) = status.as_object_mut() {
        fields.retain(|name, field| {
            let is_empty_list = field.as_array().is_some_and(Vec::is_empty);
            // An edit writes every field of its type, the empty lists too.
            let is_edited = !update.edits.is_empty() && name != "conditions";
            !is_empty_list || is_edited || update.fields.get(name) == Some(field)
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
