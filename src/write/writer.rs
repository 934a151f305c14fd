//! Conditional writes to one kind.

mod delete;
mod manager;

use std::{fmt, marker::PhantomData, panic::Location, time::Duration};

use kube_client::{api::PropagationPolicy, core::NamespaceScope};
use kube_runtime::reflector::ObjectRef;
use serde::Serialize;
use serde_json::{Value, json};

use self::manager::FieldManager;
use super::{
    Observed, Outcome, managers,
    overlay::overlay,
    settings::WriteSettings,
    step::{WriteStep, WriteTarget},
};
use crate::{
    Access, Context, Error, ReadinessGate, Result,
    cache::{Object, is_cluster_scoped, is_namespaced, namespace_of},
    internal::inputs::Inputs,
};

const ALL_VERBS: [&str; 5] = ["get", "create", "update", "patch", "delete"];

/// Writes objects of one kind, each only if it is as it was [observed](Self::observe). See the
/// [module](super) for an example.
///
/// Before a delete, and before a ConfigMap or Secret loses a key, the writer confirms live whatever the
/// calling reconcile [has read from caches](crate::scope). A change there is a [`Conflict`](Outcome::Conflict).
///
/// # Errors
///
/// A write returns `Err` only when it has written nothing: a gate is closed, the input is bad, or the server rejected
/// the write. Everything else is an [`Outcome`]. A write is repeated only after an answer that proves that the server
/// did nothing, whatever retries the client has.
///
/// # Cancel safety
///
/// Treat a write that was cancelled as [`Unknown`](Outcome::Unknown): the server may have made it.
#[derive(Clone)]
pub struct Writer<K> {
    settings: WriteSettings,
    verbs: Vec<String>,
    manager: FieldManager,
    propagation: PropagationPolicy,
    kind: PhantomData<fn() -> K>,
}

impl<K: Object + Serialize> Writer<K> {
    /// A writer of a static kind.
    #[track_caller]
    pub fn new(context: impl Into<Context>) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(context, K::DynamicType::default())
    }

    /// A writer of a kind that is known only at run time, such as a `DynamicObject`.
    #[track_caller]
    pub fn new_with(context: impl Into<Context>, dyntype: K::DynamicType) -> Self {
        let settings = WriteSettings::new::<K>(context.into(), &dyntype);
        let writer = Self {
            manager: FieldManager::of(
                &settings.api.context,
                &settings.api.endpoint,
                Location::caller(),
            ),
            settings,
            verbs: ALL_VERBS.map(String::from).into(),
            propagation: PropagationPolicy::Background,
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

    /// The verbs that [`required_access`](Self::required_access) names. After a 403, the error's [RBAC
    /// manifest](Error::fix) grants them all together. The default is `get`, `create`, `update`, `patch` and `delete`.
    #[must_use]
    pub fn verbs(mut self, verbs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.verbs = verbs.into_iter().map(Into::into).collect();
        if !self.verbs.iter().any(|it| it == "create" || it == "patch") {
            self.manager = self.manager.without_apply();
        }
        self.settings.ask_together(vec![self.access()]);
        self.declared()
    }

    /// The name under which the server records who set each field. [`apply`](Self::apply) needs
    /// one. A writer that is made from an operator has the operator's name. Never change the name,
    /// and give two writers of one kind different names.
    #[must_use]
    pub fn field_manager(mut self, name: impl Into<String>) -> Self {
        self.manager = FieldManager::Named(name.into());
        self
    }

    /// What a delete does to the object's dependents: `Background` by default, for every kind.
    #[must_use]
    pub fn propagation_policy(mut self, policy: PropagationPolicy) -> Self {
        self.propagation = policy;
        self
    }

    /// Reads an object live. It needs the verb `get`, and no open gate.
    ///
    /// # Errors
    ///
    /// Any failure of the read. The result is `None` only when the API server itself says that this object does not
    /// exist.
    pub async fn observe(&self, reference: &ObjectRef<K>) -> Result<Option<Observed<K>>> {
        let namespace = namespace_of(reference)?;
        let found = self
            .settings
            .step()
            .read(namespace, &reference.name)
            .await?;
        found
            .map(|json| Observed::decode(&self.settings.api.endpoint, json))
            .transpose()
    }

    /// Creates `object`, which may have a `generateName`. A name that is taken is a
    /// [`Conflict`](Outcome::Conflict). Its UID and resource version are ignored.
    pub async fn create(&self, object: &K) -> Result<Outcome<Observed<K>>> {
        self.create_json(self.new_body(object)?).await
    }

    /// Replaces the object with what `edit` makes of it. If that changes nothing, nothing is sent.
    ///
    /// Fields that `K` does not know are kept. In a list they stay with their item, which is known
    /// by its content, by its `uid`, `name` or `type`, or else by its position.
    pub async fn update(
        &self,
        observed: Observed<K>,
        edit: impl FnOnce(&mut K),
    ) -> Result<Outcome<Observed<K>>> {
        let target = self.target(&observed)?;
        let mut edited = observed.object.clone();
        edit(&mut edited);
        let mut before = self.settings.api.typed(&observed.object)?;
        let mut after = self.settings.api.typed(&edited)?;
        target.pin(&mut before)?;
        target.pin(&mut after)?;
        if before == after {
            return Ok(Outcome::Kept(observed));
        }
        let mut body = observed.json.clone();
        overlay(&mut body, &before, after);
        if self.drops_keys(&observed, &body)
            && let Some(conflict) = self.confirm_inputs(&observed).await?
        {
            return Ok(conflict);
        }
        let manager = self.manager.for_object(&observed.json);
        self.observed(self.step(&manager).replace(target, body).await)
    }

    /// Sends a JSON merge patch: maps are merged, a list is replaced, and `null` removes a field. If
    /// that changes nothing, nothing is sent.
    pub async fn patch(
        &self,
        observed: Observed<K>,
        mut patch: Value,
    ) -> Result<Outcome<Observed<K>>> {
        let target = self.target(&observed)?;
        target.pin(&mut patch)?;
        let mut patched = observed.json.clone();
        json_patch::merge(&mut patched, &patch);
        if patched == observed.json {
            return Ok(Outcome::Kept(observed));
        }
        if self.drops_keys(&observed, &patched)
            && let Some(conflict) = self.confirm_inputs(&observed).await?
        {
            return Ok(conflict);
        }
        let manager = self.manager.for_object(&observed.json);
        let outcome = self.step(&manager).merge_patch(target, patch).await;
        self.observed_or_planned(outcome, patched)
    }

    /// Sends `object` as a forced server-side apply. This writer becomes the manager of the fields in `object`. A field
    /// that this writer created or applied before, and now leaves out, is removed. All other fields stay.
    ///
    /// The apply is always sent, and needs a [`field_manager`](Self::field_manager) and the verb `patch`.
    ///
    /// An apply never takes over an object by accident. If `observed` is `None`, the apply only creates, which needs
    /// the verb `create` too, and an existing object of that name is a [`Conflict`](Outcome::Conflict). If you pass an
    /// observed object, check first that it is yours.
    ///
    /// A dry run cannot tell what the server would merge or remove, and gives `object` laid over the
    /// observed one.
    pub async fn apply(
        &self,
        observed: Option<Observed<K>>,
        object: &K,
    ) -> Result<Outcome<Observed<K>>> {
        self.manager.check_unshared(&self.settings.api.context)?;
        let Some(observed) = observed else {
            let body = self.new_body(object)?;
            let manager = self.manager.for_object(&body);
            return self.observed(self.step(&manager).apply(None, body).await);
        };
        let body = self.settings.api.typed(object)?;
        // Check the name and namespace now, before the fields of a create are taken over.
        self.target(&observed)?.pin(&mut body.clone())?;
        let observed = match self.take_over_created_fields(observed).await? {
            Outcome::Done(observed) | Outcome::Kept(observed) => observed,
            failed => return Ok(failed),
        };
        let mut planned = observed.json.clone();
        json_patch::merge(&mut planned, &body);
        let manager = self.manager.for_object(&observed.json);
        let entries = observed.json["metadata"]["managedFields"]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        let left_out = self
            .settings
            .api
            .endpoint
            .dropped_keys(&observed.json, &body);
        if left_out.iter().any(|key| {
            managers::has_applied_key(entries, manager.as_deref().unwrap_or_default(), key)
        }) && let Some(conflict) = self.confirm_inputs(&observed).await?
        {
            return Ok(conflict);
        }
        let outcome = self
            .step(&manager)
            .apply(Some(self.target(&observed)?), body)
            .await;
        self.observed_or_planned(outcome, planned)
    }

    /// The permissions that the writer needs: its [`verbs`](Self::verbs) in its
    /// [`namespaces`](Self::namespaces).
    pub fn required_access(&self) -> Vec<Access> {
        self.settings.required_access()
    }

    /// Records the fields that this writer's create has set as applied. Otherwise the server would never let an apply
    /// remove them, even under the same manager.
    async fn take_over_created_fields(
        &self,
        observed: Observed<K>,
    ) -> Result<Outcome<Observed<K>>> {
        let manager = self.manager.for_object(&observed.json).unwrap_or_default();
        let creator = self.manager.for_create(&observed.json).unwrap_or_default();
        let entries = observed.json["metadata"]["managedFields"].as_array();
        let entries = entries.and_then(|it| {
            managers::counted_as_applied(it, &manager, |entry| entry["manager"] == creator)
        });
        let Some(entries) = entries.filter(|_| !self.settings.controls.is_dry_run()) else {
            return Ok(Outcome::Kept(observed));
        };
        let patch = json!({"metadata": {"managedFields": entries}});
        self.observed(
            self.settings
                .step()
                .merge_patch(self.target(&observed)?, patch)
                .await,
        )
    }

    fn drops_keys(&self, observed: &Observed<K>, next: &Value) -> bool {
        !self
            .settings
            .api
            .endpoint
            .dropped_keys(&observed.json, next)
            .is_empty()
    }

    /// Confirms what the reconcile has read from caches, before `observed` is deleted or loses a key.
    /// It is a conflict if any of that has changed.
    async fn confirm_inputs<T>(&self, observed: &Observed<K>) -> Result<Option<Outcome<T>>> {
        match Inputs::confirm(
            &self.settings.api.endpoint.to_string(),
            observed.object.meta(),
        )
        .await
        {
            Err(error) if error.is_race() => Ok(Some(Outcome::Conflict(error))),
            confirmed => confirmed.map(|()| None),
        }
    }

    async fn create_json(&self, body: Value) -> Result<Outcome<Observed<K>>> {
        let manager = self.manager.for_create(&body);
        self.observed(self.step(&manager).create(body).await)
    }

    fn step<'a>(&'a self, field_manager: &'a Option<String>) -> WriteStep<'a> {
        WriteStep {
            field_manager: field_manager.as_deref(),
            propagation: self.propagation.clone(),
            ..self.settings.step()
        }
    }

    /// The body of a write that makes `object`.
    fn new_body(&self, object: &K) -> Result<Value> {
        if is_namespaced::<K>() && object.meta().namespace.is_none() {
            let kind = &self.settings.api.endpoint.kind;
            let message = format!("cannot write a {kind}: it has no namespace");
            return Err(Error::invalid(message));
        }
        let mut body = self.settings.api.typed(object)?;
        let meta = body.get_mut("metadata").and_then(Value::as_object_mut);
        if let Some(meta) = meta.filter(|_| is_cluster_scoped::<K>()) {
            meta.remove("namespace");
        }
        Ok(body)
    }

    fn target<'a>(&self, observed: &'a Observed<K>) -> Result<WriteTarget<'a>> {
        if observed.is_planned && !self.settings.controls.is_dry_run() {
            let message = "will not write an object that only a dry run has observed";
            return Err(Error::invalid(message));
        }
        self.settings.step().target(observed.object.meta())
    }

    fn observed(&self, outcome: Result<Outcome<Value>>) -> Result<Outcome<Observed<K>>> {
        let outcome = outcome?;
        let decode = |json| Observed::decode(&self.settings.api.endpoint, json);
        if self.settings.controls.is_dry_run() {
            let mut planned = decode(outcome.into_result()?)?;
            planned.is_planned = true;
            return Ok(Outcome::Done(planned));
        }
        Ok(outcome.read(decode))
    }

    /// For a write whose body is not the whole object, and so cannot stand for it in a dry run.
    fn observed_or_planned(
        &self,
        outcome: Result<Outcome<Value>>,
        planned: Value,
    ) -> Result<Outcome<Observed<K>>> {
        if self.settings.controls.is_dry_run() {
            return self.observed(outcome.map(|_| Outcome::Done(planned)));
        }
        self.observed(outcome)
    }

    fn declared(mut self) -> Self {
        self.settings.declare(&[self.access()], Vec::new());
        self
    }

    fn access(&self) -> Access {
        let endpoint = &self.settings.api.endpoint;
        Access::new(&endpoint.group, &endpoint.resource, &self.verbs)
    }
}

impl<K> fmt::Debug for Writer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer")
            .field("resource", &self.settings.api.endpoint.resource)
            .field("controls", &self.settings.controls)
            .finish_non_exhaustive()
    }
}
