//! Conditional writes to one kind.

use std::{fmt, marker::PhantomData};

use kube_client::{Client, api::PropagationPolicy};
use kube_runtime::reflector::ObjectRef;
use serde::Serialize;
use serde_json::Value;

use super::{
    Observed, Outcome,
    overlay::overlay,
    settings::{Settings, common_setters},
    step::Target,
};
use crate::{
    Access, Error, Result,
    cache::{Object, is_cluster_scoped, is_namespaced, namespace_of},
};

const ALL_VERBS: [&str; 5] = ["get", "create", "update", "patch", "delete"];

/// Writes objects of one kind, each only if it is as it was [observed](Self::observe). See the
/// [module](super) for an example.
///
/// # Errors
///
/// A write returns `Err` only when it has written nothing: a gate is closed, the input is bad, or
/// the server refused. All else is an [`Outcome`]. A write is repeated only after an answer that
/// proves that the server did nothing, whatever retries the client has.
///
/// # Cancel safety
///
/// A write that is cancelled is as good as [`Unknown`](Outcome::Unknown), and has no last look.
#[derive(Clone)]
pub struct Writer<K> {
    settings: Settings,
    verbs: Option<Vec<String>>,
    kind: PhantomData<fn() -> K>,
}

impl<K: Object + Serialize> Writer<K> {
    /// A writer of a static kind.
    pub fn new(client: Client) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(client, K::DynamicType::default())
    }

    /// A writer of a kind that is known only at run time, such as a `DynamicObject`.
    pub fn new_with(client: Client, dyntype: K::DynamicType) -> Self {
        Self {
            settings: Settings::new::<K>(client, &dyntype),
            verbs: None,
            kind: PhantomData,
        }
    }

    common_setters!();

    /// The verbs that [`required_access`](Self::required_access) names, and that the
    /// [fix](Error::fix) of a refusal then grants together. By default it names all five.
    #[must_use]
    pub fn verbs(mut self, verbs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.verbs = Some(verbs.into_iter().map(Into::into).collect());
        self
    }

    /// The name under which the server records who set each field. [`apply`](Self::apply) needs
    /// one. Use your operator's name, and never change it.
    #[must_use]
    pub fn field_manager(mut self, name: impl Into<String>) -> Self {
        self.settings.field_manager = Some(name.into());
        self
    }

    /// What a delete does to the object's dependents: `Background` by default, for every kind.
    #[must_use]
    pub fn propagation_policy(mut self, policy: PropagationPolicy) -> Self {
        self.settings.propagation = policy;
        self
    }

    /// Reads an object live. It needs the verb `get`, and no open gate.
    ///
    /// # Errors
    ///
    /// Whatever keeps it from knowing. It is `None` only when the API server itself says that this
    /// object does not exist.
    pub async fn observe(&self, reference: &ObjectRef<K>) -> Result<Option<Observed<K>>> {
        let namespace = namespace_of(reference)?;
        let found = self.settings.step().read(namespace, &reference.name).await;
        let found = found.map_err(|error| self.with_full_fix(error))?;
        found
            .map(|json| Observed::decode(&self.settings.api.endpoint, json))
            .transpose()
    }

    /// Creates `object`, which may have a `generateName`. A name that is taken is a
    /// [`Conflict`](Outcome::Conflict). Its UID and resource version are ignored.
    ///
    /// Do not create what you will later [`apply`](Self::apply): no apply removes a field that a
    /// create has set.
    pub async fn create(&self, object: &K) -> Result<Outcome<Observed<K>>> {
        let body = self.new_body(object)?;
        self.observed(self.settings.step().create(body).await)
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
        self.observed(self.settings.step().replace(target, body).await)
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
        let outcome = self.settings.step().merge_patch(target, patch).await;
        self.observed_or_planned(outcome, patched)
    }

    /// Applies `object` on the server, by force: its fields become ours, those that we applied before
    /// and now leave out go, and others' stay. It is always sent, and needs a
    /// [`field_manager`](Self::field_manager) and the verb `patch`.
    ///
    /// It never adopts. With no observation it only creates, which needs the verb `create` too, and
    /// an object of that name is a [`Conflict`](Outcome::Conflict). With one, check first that the
    /// object is yours.
    ///
    /// A dry run cannot tell what the server would merge or remove, and gives `object` laid over the
    /// observed one.
    pub async fn apply(
        &self,
        observed: Option<Observed<K>>,
        object: &K,
    ) -> Result<Outcome<Observed<K>>> {
        let step = self.settings.step();
        let Some(observed) = observed else {
            return self.observed(step.apply(None, self.new_body(object)?).await);
        };
        let target = self.target(&observed)?;
        let body = self.settings.api.typed(object)?;
        let mut planned = observed.json.clone();
        json_patch::merge(&mut planned, &body);
        self.observed_or_planned(step.apply(Some(target), body).await, planned)
    }

    /// Deletes the object, and gives it back as it was observed. [`Done`](Outcome::Done) means that it
    /// is gone or terminating, even if someone else was quicker.
    ///
    /// Where the reason lies in another object, use [`delete_if`](Self::delete_if).
    pub async fn delete(&self, observed: Observed<K>) -> Result<Outcome<K>> {
        let outcome = self.send_delete(&observed).await?;
        Ok(deleted(outcome, observed))
    }

    /// Deletes the object if `check` says so, and it has not changed meanwhile.
    ///
    /// The check starts after the observation, and must read live whatever it depends on, as
    /// [`Cache::get_live`](crate::Cache::get_live) does.
    ///
    /// # Errors
    ///
    /// An error of the check keeps the object, and is returned.
    pub async fn delete_if(
        &self,
        observed: Observed<K>,
        check: impl AsyncFnOnce(&K) -> Result<bool>,
    ) -> Result<Outcome<K>> {
        if !check(&observed.object).await? {
            return Ok(Outcome::Kept(observed.object));
        }
        self.delete(observed).await
    }

    /// As [`delete_if`](Self::delete_if), and then runs the check once more, in case the reason came
    /// back just before the delete. If it now says no, or fails, the object is created again as it
    /// was observed, with a new UID. That needs the verb `create`.
    ///
    /// It suits objects that are only data, and that go at once. Whatever the delete has set off,
    /// such as the collection of dependents, is not undone.
    ///
    /// # Errors
    ///
    /// Also one that follows a write, and says so: the object is needed again, and cannot be put back.
    pub async fn delete_with_last_look(
        &self,
        observed: Observed<K>,
        // With `AsyncFn`, the compiler cannot prove that a caller's future is `Send`.
        check: impl AsyncFnOnce(&K) -> Result<bool> + Clone,
    ) -> Result<Outcome<K>> {
        if !check.clone()(&observed.object).await? {
            return Ok(Outcome::Kept(observed.object));
        }
        let outcome = self.send_delete(&observed).await?;
        // What someone else has deleted, or had begun to, is not ours to bring back.
        let is_our_delete = !matches!(outcome, Outcome::Conflict(_))
            && observed.meta().deletion_timestamp.is_none()
            && !self.settings.controls.dry_run;
        if is_our_delete && !matches!(check(&observed.object).await, Ok(true)) {
            return self.restore(observed, outcome).await;
        }
        Ok(deleted(outcome, observed))
    }

    /// The rights that the writer needs: its [`verbs`](Self::verbs) in its
    /// [`namespaces`](Self::namespaces).
    pub fn required_access(&self) -> Vec<Access> {
        let access = match &self.verbs {
            Some(verbs) => self.access(verbs),
            None => self.access(&ALL_VERBS),
        };
        Access::merge(self.settings.scoped(&access))
    }

    async fn send_delete(&self, observed: &Observed<K>) -> Result<Outcome<()>> {
        let outcome = self.settings.step().delete(self.target(observed)?).await;
        outcome.map_err(|error| self.with_full_fix(error))
    }

    async fn restore(&self, observed: Observed<K>, delete: Outcome<()>) -> Result<Outcome<K>> {
        let created = self.observed(self.settings.step().create(observed.json).await);
        match (created.and_then(Outcome::into_result), delete) {
            (Ok(restored), _) => Ok(Outcome::Restored(restored.object)),
            // The name is in use, so the delete may not have been made.
            (Err(taken), Outcome::Unknown(error)) if taken.is_already_exists() => {
                Ok(Outcome::Unknown(error))
            }
            (Err(error), _) => {
                let lost = "an object was deleted, may be needed again, and was not put back";
                let lost = error.recast(error.kind(), lost);
                Err(match error.user() {
                    Some(user) => lost.denied(user, error.missing_access().to_vec()),
                    None => lost,
                })
            }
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

    fn target<'a>(&self, observed: &'a Observed<K>) -> Result<Target<'a>> {
        if observed.is_planned && !self.settings.controls.dry_run {
            let message = "will not write an object that only a dry run has observed";
            return Err(Error::invalid(message));
        }
        self.settings.step().target(observed.object.meta())
    }

    fn observed(&self, outcome: Result<Outcome<Value>>) -> Result<Outcome<Observed<K>>> {
        let outcome = outcome.map_err(|error| self.with_full_fix(error))?;
        let decode = |json| Observed::decode(&self.settings.api.endpoint, json);
        if self.settings.controls.dry_run {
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
        if self.settings.controls.dry_run {
            return self.observed(outcome.map(|_| Outcome::Done(planned)));
        }
        self.observed(outcome)
    }

    /// Widens the fix of a refusal to the declared verbs, so that applying it once is enough.
    fn with_full_fix(&self, error: Error) -> Error {
        match &self.verbs {
            Some(verbs) => self.settings.widen(error, self.access(verbs)),
            None => error,
        }
    }

    fn access(&self, verbs: &[impl AsRef<str>]) -> Access {
        let verbs: Vec<&str> = verbs.iter().map(AsRef::as_ref).collect();
        self.settings.api.endpoint.access(&verbs)
    }
}

fn deleted<K>(outcome: Outcome<()>, observed: Observed<K>) -> Outcome<K> {
    match outcome {
        Outcome::Conflict(error) if error.is_not_found() => Outcome::Done(observed.object),
        outcome => outcome.read(|()| Ok(observed.object)),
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
