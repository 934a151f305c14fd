//! Sends one conditional write. Every write of the reconcilers and of the module `write` goes through these steps:
//!
//! 1. Add the preconditions, usually the UID and resource version of the [`WriteTarget`].
//! 2. Check the gates. In a dry run, stop here.
//! 3. Send the request.
//! 4. Turn the answer into an [`Outcome`], or into an `Err` if the server has rejected the write.

use bytes::Bytes;
use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube_client::api::{DeleteParams, Preconditions, PropagationPolicy};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Observed, Outcome, managers};
use crate::{
    Error, ErrorKind, Result,
    cache::Object,
    error::Signal,
    gate::Controls,
    internal::{
        barrier::{NEVER_STORED, Stamp},
        client::{
            ResourceClient, Shape,
            write::{Operation, Write, uid_and_version},
        },
        key::Key,
        names,
    },
    scope::Scope,
};

/// Part of the 500 that answers an apply whose manager last used an API version that is gone.
const UNSERVED_VERSION: &str = "invalid group/version";

/// The one version of one object that a write may change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteTarget<'a> {
    pub namespace: Option<&'a str>,
    pub name: &'a str,
    pub uid: &'a str,
    pub resource_version: &'a str,
}

impl<'a> WriteTarget<'a> {
    pub(crate) fn of(meta: &'a ObjectMeta) -> Result<Self> {
        let (uid, resource_version) = uid_and_version(meta)?;
        Ok(Self {
            namespace: meta.namespace.as_deref(),
            name: meta.name.as_deref().unwrap_or_default(),
            uid,
            resource_version,
        })
    }

    /// Puts the target's name, UID and resource version into `body`, so that the server accepts the object or patch
    /// only for this target.
    pub(super) fn pin(&self, body: &mut Value) -> Result<()> {
        let meta = metadata(body)?;
        for (field, observed) in [("namespace", self.namespace), ("name", Some(self.name))] {
            let given = meta.remove(field);
            let Some(observed) = observed else { continue };
            if let Some(other) = given.filter(|given| given != observed) {
                return Err(Error::invalid(format!(
                    "invalid write: its {field} is {other}, but {observed:?} was observed"
                )));
            }
            meta.insert(field.into(), observed.into());
        }
        meta.insert("uid".into(), self.uid.into());
        meta.insert("resourceVersion".into(), self.resource_version.into());
        Ok(())
    }

    fn write(&self, operation: Operation<'a>) -> Write<'a> {
        Write::new(operation, self.namespace, Some(self.name))
    }
}

/// Sends conditional writes to one resource. Each write checks the gates first, and returns the object as stored. A dry
/// run returns the body that would have been sent.
///
/// Another object with the same name is a [`Conflict`](Outcome::Conflict). So an `Err` of kind `Invalid` is about the
/// content, and [`find_immutable`](Self::find_immutable) tells whether a field is merely immutable.
#[derive(Clone)]
pub(crate) struct WriteStep<'a> {
    pub api: &'a ResourceClient,
    pub controls: &'a Controls,
    pub field_manager: Option<&'a str>,
    pub propagation: PropagationPolicy,
    /// Whether the server is only asked what it would store.
    pub server_dry_run: bool,
}

impl<'a> WriteStep<'a> {
    pub(crate) fn new(api: &'a ResourceClient, controls: &'a Controls) -> Self {
        Self {
            api,
            controls,
            field_manager: None,
            propagation: PropagationPolicy::Background,
            server_dry_run: false,
        }
    }

    /// The version of an object that `meta` shows.
    pub(crate) fn target<'m>(&self, meta: &'m ObjectMeta) -> Result<WriteTarget<'m>> {
        if !self.controls.is_dry_run() {
            return WriteTarget::of(meta);
        }
        // What a dry run has created lacks all that the server would have given it.
        let name = meta.name.as_deref().or(meta.generate_name.as_deref());
        Ok(WriteTarget {
            namespace: meta.namespace.as_deref(),
            name: name.unwrap_or_default(),
            uid: meta.uid.as_deref().unwrap_or_default(),
            resource_version: meta.resource_version.as_deref().unwrap_or_default(),
        })
    }

    /// A consistent read of the whole object.
    pub(crate) async fn read(&self, namespace: Option<&str>, name: &str) -> Result<Option<Value>> {
        self.api.get(namespace, name, Shape::Whole).await
    }

    pub(crate) async fn create(&self, mut object: Value) -> Result<Outcome<Value>> {
        self.set_type(&mut object)?;
        let meta = metadata(&mut object)?;
        meta.remove("uid");
        meta.remove("resourceVersion");
        let write = write_for(&object, Operation::Create(&object));
        let prefix = object["metadata"]["generateName"].as_str();
        if write.name.is_none() && prefix.is_none_or(str::is_empty) {
            return Err(self.invalid("it has neither a name nor a generateName"));
        }
        self.store(write, &object).await
    }

    /// A step whose writes the server only validates.
    pub(crate) fn trial(&self) -> Self {
        Self {
            server_dry_run: true,
            ..self.clone()
        }
    }

    /// `Ok` if the server would create `object` once its name is free. It stores nothing.
    pub(super) async fn check_create(&self, object: Value) -> Result<()> {
        match self.trial().create(object).await?.into_result() {
            // The server validates an object before it finds the name taken.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) async fn replace(
        &self,
        target: WriteTarget<'_>,
        mut object: Value,
    ) -> Result<Outcome<Value>> {
        self.set_type(&mut object)?;
        target.pin(&mut object)?;
        let write = target.write(Operation::Replace(&object));
        self.store(write, &object).await
    }

    /// [`create`](Self::create), for a Rust value. A conflict or an unknown outcome is an error.
    pub(crate) async fn create_object<K: Object + Serialize>(&self, object: &K) -> Result<K> {
        let outcome = self.create(self.api.typed(object)?).await?;
        self.decode(outcome)
    }

    /// [`replace`](Self::replace), for a Rust value and the version that it carries.
    pub(crate) async fn replace_object<K: Object + Serialize>(&self, object: &K) -> Result<K> {
        let target = self.target(object.meta())?;
        let outcome = self.replace(target, self.api.typed(object)?).await?;
        self.decode(outcome)
    }

    pub(crate) async fn merge_patch(
        &self,
        target: WriteTarget<'_>,
        mut patch: Value,
    ) -> Result<Outcome<Value>> {
        target.pin(&mut patch)?;
        let write = target.write(Operation::MergePatch(&patch));
        self.store(write, &patch).await
    }

    /// A JSON patch, which is conditional on the UID and on its own tests rather than on the version.
    /// So a change of some other field is no conflict.
    pub(crate) async fn json_patch(
        &self,
        target: WriteTarget<'_>,
        subresource: Option<&str>,
        operations: Vec<Value>,
    ) -> Result<Outcome<Value>> {
        let mut patch = vec![test("/metadata/uid", target.uid)];
        patch.extend(operations);
        let patch = Value::from(patch);
        let write = Write {
            subresource,
            ..target.write(Operation::JsonPatch(&patch))
        };
        self.store(write, &patch).await
    }

    /// Notes that the current reconcile alone has taken `target` from the version `before` to `stored`.
    pub(super) fn note_own_step(&self, target: WriteTarget<'_>, before: &str, stored: &Value) {
        if let Some(after) = stored["metadata"]["resourceVersion"].as_str() {
            let key = Key::new(target.namespace.unwrap_or_default(), target.name);
            Scope::note_own_step(
                self.api.endpoint.to_string(),
                key,
                Stamp::of(before),
                Stamp::of(after),
            );
        }
    }

    /// Reads `target` again. It is `None` if that object is gone, even if another object now has the same name.
    pub(super) async fn read_again(&self, target: WriteTarget<'_>) -> Result<Option<Value>> {
        let found = self.read(target.namespace, target.name).await?;
        Ok(found.filter(|object| object["metadata"]["uid"] == target.uid))
    }

    /// A forced server-side apply. With no `target` it only creates.
    pub(crate) async fn apply(
        &self,
        target: Option<WriteTarget<'_>>,
        mut object: Value,
    ) -> Result<Outcome<Value>> {
        if self.field_manager.is_none_or(str::is_empty) {
            return Err(
                self.invalid("an apply needs a field manager; set one with field_manager()")
            );
        }
        self.set_type(&mut object)?;
        if self.api.endpoint.is_secrets() {
            fold_string_data(&mut object);
        }
        let meta = metadata(&mut object)?;
        meta.remove("managedFields");
        meta.remove("uid");
        meta.insert("resourceVersion".into(), NEVER_STORED.into());
        if let Some(target) = target {
            target.pin(&mut object)?;
        }
        let write = write_for(&object, Operation::Apply(&object));
        if target.is_none() && write.name.is_none() {
            return Err(self.invalid("an apply needs a name"));
        }
        Ok(match self.store(write, &object).await? {
            Outcome::Unknown(error)
                if let Some(target) = target
                    && error.message().contains(UNSERVED_VERSION) =>
            {
                self.apply_at_served_version(target, object).await?
            }
            Outcome::Conflict(_) if target.is_none() => {
                let call = self
                    .api
                    .endpoint
                    .call("create", write.namespace, write.name);
                let taken = call.error(ErrorKind::AlreadyExists, "it already exists");
                Outcome::Conflict(taken.with_signal(Signal::Race))
            }
            outcome => outcome,
        })
    }

    /// Moves our entry in `managedFields` to the API version that we use now, and applies again.
    async fn apply_at_served_version(
        &self,
        target: WriteTarget<'_>,
        mut object: Value,
    ) -> Result<Outcome<Value>> {
        let stored = self.read_again(target).await?.unwrap_or_default();
        let mut entries = stored["metadata"]["managedFields"]
            .as_array()
            .cloned()
            .unwrap_or_default();
        for entry in &mut entries {
            if managers::is_apply_of(entry, self.field_manager.unwrap_or_default()) {
                entry["apiVersion"] = self.api.endpoint.api_version().into();
            }
        }
        let moved = match self
            .merge_patch(target, json!({"metadata": {"managedFields": entries}}))
            .await?
        {
            Outcome::Done(moved) => moved,
            failed => return Ok(failed),
        };
        object["metadata"]["resourceVersion"] = moved["metadata"]["resourceVersion"].clone();
        self.store(target.write(Operation::Apply(&object)), &object)
            .await
    }

    /// An object that is gone already is a conflict, whose error has the kind `NotFound`.
    pub(crate) async fn delete(&self, target: WriteTarget<'_>) -> Result<Outcome<()>> {
        let params = DeleteParams {
            dry_run: self.server_dry_run,
            // With no policy, the pods of a Job would be orphaned.
            propagation_policy: Some(self.propagation.clone()),
            preconditions: Some(Preconditions {
                uid: Some(target.uid.to_owned()),
                resource_version: Some(target.resource_version.to_owned()),
            }),
            ..DeleteParams::default()
        };
        let outcome = self.send(target.write(Operation::Delete(&params))).await?;
        Ok(outcome.read(|_| Ok(())))
    }

    /// Sends a write whose answer is the object.
    async fn store(&self, write: Write<'_>, body: &Value) -> Result<Outcome<Value>> {
        let outcome = self.send(write).await?;
        Ok(outcome.read(|answer| match answer {
            Some(answer) => self.api.stored_by(write, &answer),
            None => Ok(body.clone()),
        }))
    }

    /// There is no answer in a dry run.
    async fn send(&self, write: Write<'_>) -> Result<Outcome<Option<Bytes>>> {
        // A dry run makes these checks too, so that it fails where a real run would.
        write.namespace.map(names::namespace).transpose()?;
        write.name.map(names::segment).transpose()?;
        let write = Write {
            field_manager: self.field_manager,
            server_dry_run: self.server_dry_run,
            ..write
        };
        let Some(answer) = self
            .controls
            .write(write.namespace, self.api.write_once(write))
            .await?
        else {
            return Ok(Outcome::Done(None));
        };
        match answer {
            Ok(answer) => Ok(Outcome::Done(Some(answer))),
            Err(error) if error.is_race() => Ok(Outcome::Conflict(error)),
            Err(error) if is_rejection(&error) => Err(error),
            Err(error) => Ok(Outcome::Unknown(error)),
        }
    }

    pub(crate) fn decode<K: Object>(&self, outcome: Outcome<Value>) -> Result<K> {
        let stored = outcome.into_result()?;
        Observed::decode(&self.api.endpoint, stored).map(Observed::into_inner)
    }

    fn set_type(&self, object: &mut Value) -> Result<()> {
        let Some(fields) = object.as_object_mut() else {
            return Err(self.invalid("it is not a JSON object"));
        };
        fields.insert("apiVersion".into(), self.api.endpoint.api_version().into());
        fields.insert("kind".into(), self.api.endpoint.kind.clone().into());
        Ok(())
    }

    fn invalid(&self, why: &str) -> Error {
        Error::invalid(format!("cannot write a {}: {why}", self.api.endpoint.kind))
    }
}

/// The operation of a JSON patch that makes it conditional. A missing field counts as `null`.
pub(crate) fn test(path: &str, value: impl Into<Value>) -> Value {
    json!({"op": "test", "path": path, "value": value.into()})
}

/// Whether the error of a write proves that the server did nothing.
fn is_rejection(error: &Error) -> bool {
    error.is_fatal() || error.signal() == Some(Signal::Throttled)
}

/// A write to the place that `object` names.
fn write_for<'a>(object: &'a Value, operation: Operation<'a>) -> Write<'a> {
    let meta = &object["metadata"];
    let name = meta["name"].as_str().filter(|name| !name.is_empty());
    Write::new(operation, meta["namespace"].as_str(), name)
}

fn metadata(body: &mut Value) -> Result<&mut Map<String, Value>> {
    let meta = body
        .as_object_mut()
        .map(|fields| fields.entry("metadata").or_insert_with(|| json!({})));
    meta.and_then(Value::as_object_mut).ok_or_else(|| {
        Error::invalid("invalid write: the body and its metadata must be JSON objects")
    })
}

/// Moves a Secret's `stringData` into its `data`. The server would do the same, but then forget who
/// applied those keys, and never remove one.
pub(crate) fn fold_string_data(secret: &mut Value) {
    let Some(fields) = secret.as_object_mut() else {
        return;
    };
    // What is malformed stays as it is, for the server to reject.
    let texts = fields.get("stringData").and_then(Value::as_object);
    let Some(texts) = texts.filter(|texts| texts.values().all(Value::is_string)) else {
        return;
    };
    let mut data = match fields.get("data") {
        Some(Value::Object(data)) => data.clone(),
        None | Some(Value::Null) => Map::new(),
        Some(_) => return,
    };
    for (key, text) in texts {
        let bytes = ByteString(text.as_str().unwrap_or_default().into());
        data.insert(key.clone(), json!(bytes));
    }
    fields.remove("stringData");
    fields.insert("data".into(), data.into());
}
