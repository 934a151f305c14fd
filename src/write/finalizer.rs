//! A finalizer that cleans up only after a live read.
//!
//! [`Finalizer::reconcile`] gets an object that may come from a stale cache:
//!
//! 1. Wait for the gates.
//! 2. If the object is not terminating, add the finalizer and record the driver's selector where needed. Then run
//!    `apply`, and return.
//! 3. If the object is terminating, read it from the API server. Return if it is gone or no longer has the finalizer.
//! 4. Return if the recorded selector shows that another shard is responsible for the cleanup.
//! 5. Check the gates again, and run `cleanup`.
//! 6. After [`Cleanup::Done`], remove the finalizer.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use kube_client::{ResourceExt, core::NamespaceScope};
use serde_json::{Value, json};

use super::{
    Observed, Outcome,
    settings::WriteSettings,
    step::{WriteTarget, test},
};
use crate::{
    Access, Context, Error, ReadinessGate, Reason, Report, Result,
    cache::Object,
    gate::{readiness_of, settle},
    internal::{labels, names, pass::SYNC_WAIT, recent::Recent},
    scope::{self, Scope, Selection},
};

const VERBS: &[&str] = &["get", "patch"];

/// How often a write is tried again while others keep changing the finalizers.
const CONFLICT_RETRIES: usize = 3;

/// How far a cleanup has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cleanup {
    /// Nothing is left. The finalizer is removed.
    Done,
    /// Something is left. The finalizer stays, and the report asks for another reconcile after this long.
    RetryAfter(Duration),
}

/// Holds an object back from deletion until you have cleaned up after it.
///
/// ```no_run
/// # use std::sync::Arc;
/// # use k8s_openapi::api::core::v1::Service;
/// use kube_steady::{Report, Result, write::{Cleanup, Finalizer}};
///
/// # async fn register(_: &Service) -> Result<Report> { unimplemented!() }
/// # async fn deregister(_: &Service) -> Result<()> { unimplemented!() }
/// async fn reconcile(service: Arc<Service>, finalizer: &Finalizer<Service>) -> Result<Report> {
///     let apply = async |service: Arc<Service>| register(&service).await;
///     let cleanup = async |service: Arc<Service>| deregister(&service).await.map(|()| Cleanup::Done);
///     finalizer.reconcile(&service, apply, cleanup).await
/// }
/// ```
#[derive(Clone)]
pub struct Finalizer<K> {
    settings: WriteSettings,
    name: String,
    /// The UIDs of the objects that another driver's selector matched too, and on which this finalizer has
    /// already recorded its own selector once.
    contested: Arc<Recent<String, ()>>,
    kind: PhantomData<fn() -> K>,
}

impl<K: Object> Finalizer<K> {
    /// A finalizer for a static kind. `name` has a domain, as in `example.com/cleanup`, or each call is
    /// [`Invalid`](crate::ErrorKind::Invalid). Never change the name: objects would wait for the old finalizer for
    /// ever.
    pub fn new(context: impl Into<Context>, name: impl Into<String>) -> Self
    where
        K::DynamicType: Default,
    {
        Self::new_with(context, name, K::DynamicType::default())
    }

    /// A finalizer for a kind that is known only at run time, such as a `DynamicObject`.
    pub fn new_with(
        context: impl Into<Context>,
        name: impl Into<String>,
        dyntype: K::DynamicType,
    ) -> Self {
        let mut settings = WriteSettings::new::<K>(context.into(), &dyntype);
        settings.ask_together(vec![settings.api.endpoint.access(VERBS)]);
        let name = name.into();
        settings
            .api
            .context
            .add_finalizer(settings.api.endpoint.to_string(), name.clone());
        let finalizer = Self {
            settings,
            name,
            contested: Arc::new(Recent::new(Duration::from_secs(3600))),
            kind: PhantomData,
        };
        finalizer.declared()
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

    /// Runs `apply` or `cleanup` for `object`, which may come from a cache, or runs neither.
    ///
    /// | The object | What happens |
    /// |---|---|
    /// | Has the finalizer | `apply` runs, with no request before it |
    /// | Lacks it | One write adds it, and `apply` gets the object as stored |
    /// | Is terminating | It is read live, and `cleanup` gets that. After [`Cleanup::Done`] this finalizer is removed |
    /// | Turns out to be gone, replaced by another object with the same name, or finalized | Neither runs |
    ///
    /// Neither runs while a gate is closed. In a dry run `cleanup` does not run. `apply` does, so
    /// that its report can say what would change; see [`scope::is_dry_run`].
    ///
    /// Under a [`Driver`](crate::Driver) whose cache has a label selector, the selector is recorded in an annotation.
    /// If the object leaves the selector and is then deleted, the driver that reconciled it last still cleans up.
    ///
    /// # Errors
    ///
    /// The error of the closure, or of a request. The finalizer is never removed after a failed cleanup.
    ///
    /// # Cancel safety
    ///
    /// It may be dropped at any await. `cleanup` may then run again, as after a crash.
    pub async fn reconcile<E: From<Error>>(
        &self,
        object: &Arc<K>,
        apply: impl AsyncFnOnce(Arc<K>) -> Result<Report, E>,
        cleanup: impl AsyncFnOnce(Arc<K>) -> Result<Cleanup, E>,
    ) -> Result<Report, E> {
        names::finalizer(&self.name)?;
        let target = WriteTarget::of(object.meta())?;
        let gate = &self.settings.controls.gate;
        settle(gate, target.namespace, SYNC_WAIT).await.check()?;
        let mut report = Report::new(self.settings.controls.is_dry_run());

        if !is_terminating(&**object) {
            if let Some(object) = self.add(object.clone(), &mut report).await? {
                let is_dry_run = self.settings.controls.is_dry_run();
                report.merge(scope::with_dry_run(is_dry_run, async { apply(object).await }).await?);
            }
            return Ok(report);
        }

        // Nobody can add a finalizer to a terminating object, so even a cached copy proves that ours is absent.
        if !self.is_on(object) {
            return Ok(report);
        }
        let live = self
            .read_again(object)
            .await
            .map_err(Error::with_namespace_advice)?;
        let Some(object) = live.filter(|live| self.is_on(live)) else {
            return Ok(report);
        };
        if let Some(selector) = self.other_shard(&object) {
            let why = format!(
                "the operator with the selector {selector:?} reconciled it last, and cleans up; \
                 if that operator no longer runs, remove the annotation {}",
                Selection::annotation(&self.name)
            );
            tracing::warn!(object = subject(&*object), "{why}");
            report.push(Reason::Waiting, subject(&*object), why);
            return Ok(report);
        }
        // The gate may have closed during the read.
        readiness_of(gate, target.namespace).check()?;
        if self.settings.controls.is_dry_run() {
            let what = format!("would clean up, and remove the finalizer {}", self.name);
            report.merge(Report::new(true));
            report.push(Reason::Updated, subject(&*object), what);
            return Ok(report);
        }
        match cleanup(object.clone()).await? {
            Cleanup::Done => self.remove(object, &mut report).await?,
            Cleanup::RetryAfter(delay) => {
                let why = format!("the cleanup of {} is unfinished", self.name);
                report.push(Reason::Waiting, subject(&*object), why);
                report.due_in(delay);
            }
        }
        Ok(report)
    }

    /// The permissions that the finalizer needs: `get` and `patch` in its [`namespaces`](Self::namespaces).
    pub fn required_access(&self) -> Vec<Access> {
        self.settings.required_access()
    }

    /// Adds our finalizer, and returns the object as stored. Returns `None` if the object is gone or terminating.
    async fn add(&self, mut object: Arc<K>, report: &mut Report) -> Result<Option<Arc<K>>> {
        let mut retries = 0;
        loop {
            let record = self.selector_patch(&object);
            if self.is_on(&object) && record.is_empty() {
                return Ok(Some(object));
            }
            let mut finalizers = object.finalizers().to_vec();
            finalizers.extend((!self.is_on(&object)).then(|| self.name.clone()));
            match self.write(&object, finalizers, record).await? {
                Outcome::Conflict(_) if retries < CONFLICT_RETRIES => retries += 1,
                outcome => {
                    let stored = outcome.into_result()?;
                    let what = if self.is_on(&object) {
                        "recorded the selector of"
                    } else {
                        "added"
                    };
                    let what = format!("{what} the finalizer {}", self.name);
                    if self.is_contested(&object) {
                        self.contested.set(object.uid().unwrap_or_default(), ());
                    }
                    report.push(Reason::Updated, subject(&*object), what);
                    if self.settings.controls.is_dry_run() {
                        return Ok(Some(object));
                    }
                    return self.decode(stored).map(Some);
                }
            }
            match self.read_again(&object).await? {
                Some(live) if !is_terminating(&*live) => object = live,
                // Leave the cleanup until the cache shows the object as terminating too. Otherwise an older version
                // that the cache has yet to deliver could run `apply` after the cleanup.
                _ => return Ok(None),
            }
        }
    }

    /// The JSON patch operations that record the current driver's selector on `object`. The list is empty if the
    /// annotation needs no change.
    fn selector_patch(&self, object: &K) -> Vec<Value> {
        let Some(selection) = self.selection() else {
            return Vec::new();
        };
        if !selection.finalizers.lock().contains(&self.name) {
            selection.finalizers.lock().insert(self.name.clone());
        }
        let recorded = Selection::recorded_on(object.meta(), &self.name).unwrap_or_default();
        // Two drivers whose selectors overlap would otherwise replace each other's record for ever.
        if recorded == selection.labels
            || (self.is_contested(object)
                && self
                    .contested
                    .get(&object.uid().unwrap_or_default())
                    .is_some())
        {
            return Vec::new();
        }
        let annotation = Selection::annotation(&self.name);
        let path = format!("/metadata/annotations/{}", annotation.replace('/', "~1"));
        match &*selection.labels {
            "" => vec![test(&path, recorded), json!({"op": "remove", "path": path})],
            labels if object.annotations().is_empty() => vec![
                test("/metadata/annotations", Value::Null),
                json!({"op": "add", "path": "/metadata/annotations", "value": {annotation: labels}}),
            ],
            labels => vec![json!({"op": "add", "path": path, "value": labels})],
        }
    }

    /// Which objects the current driver reconciles, if they are of our kind.
    fn selection(&self) -> Option<Arc<Selection>> {
        Scope::selection().filter(|it| it.resource == self.settings.api.endpoint.to_string())
    }

    /// The selector of the shard that is to clean up after `object`, if that is not the current driver.
    fn other_shard<'a>(&self, object: &'a K) -> Option<&'a str> {
        let recorded = Selection::recorded_on(object.meta(), &self.name)?;
        (!self.is_contested(object) && !self.selection()?.succeeds(recorded)).then_some(recorded)
    }

    /// Whether the selector that `object` records may still select it.
    fn is_contested(&self, object: &K) -> bool {
        let recorded = Selection::recorded_on(object.meta(), &self.name);
        recorded.is_some_and(|it| labels::matches(it, object.labels()) != Some(false))
    }

    async fn remove(&self, mut object: Arc<K>, report: &mut Report) -> Result<()> {
        let mut retries = 0;
        while self.is_on(&object) {
            let mut finalizers = object.finalizers().to_vec();
            finalizers.retain(|name| *name != self.name);
            match self.write(&object, finalizers, Vec::new()).await? {
                Outcome::Conflict(_) if retries < CONFLICT_RETRIES => retries += 1,
                outcome => {
                    outcome.into_result()?;
                    let what = format!("removed the finalizer {}", self.name);
                    report.push(Reason::Updated, subject(&*object), what);
                    return Ok(());
                }
            }
            match self.read_again(&object).await? {
                Some(live) => object = live,
                None => return Ok(()),
            }
        }
        Ok(())
    }

    /// Replaces the finalizers, if they are still those of `object`.
    async fn write(
        &self,
        object: &K,
        finalizers: Vec<String>,
        further: Vec<Value>,
    ) -> Result<Outcome<Value>> {
        const PATH: &str = "/metadata/finalizers";
        let present = Some(object.finalizers()).filter(|list| !list.is_empty());
        let mut operations = vec![test(PATH, present)];
        if !is_terminating(object) {
            // The server would call a new finalizer on a terminating object invalid. It is a conflict.
            operations.push(test("/metadata/deletionTimestamp", Value::Null));
        }
        operations.push(json!({"op": "add", "path": PATH, "value": finalizers}));
        operations.extend(further);
        let step = self.settings.step();
        let target = WriteTarget::of(object.meta())?;
        if Scope::is_entered() && !is_terminating(object) {
            // Only a test of the version proves to the scope that nobody else has changed the object.
            let version = test("/metadata/resourceVersion", target.resource_version);
            match step
                .json_patch(target, None, [vec![version], operations.clone()].concat())
                .await?
            {
                Outcome::Conflict(_) => {}
                Outcome::Done(stored) => {
                    step.note_own_step(target, target.resource_version, &stored);
                    return Ok(Outcome::Done(stored));
                }
                outcome => return Ok(outcome),
            }
        }
        step.json_patch(target, None, operations).await
    }

    async fn read_again(&self, object: &K) -> Result<Option<Arc<K>>> {
        let target = WriteTarget::of(object.meta())?;
        let found = self.settings.step().read_again(target).await?;
        found.map(|json| self.decode(json)).transpose()
    }

    fn decode(&self, json: Value) -> Result<Arc<K>> {
        let observed = Observed::<K>::decode(&self.settings.api.endpoint, json)?;
        Ok(Arc::new(observed.into_inner()))
    }

    fn is_on(&self, object: &K) -> bool {
        object.finalizers().contains(&self.name)
    }

    fn declared(mut self) -> Self {
        let access = self.settings.api.endpoint.access(VERBS);
        self.settings.declare(&[access], Vec::new());
        self
    }
}

fn is_terminating(object: &impl Object) -> bool {
    object.meta().deletion_timestamp.is_some()
}

fn subject(object: &impl Object) -> String {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    }
}

impl<K> fmt::Debug for Finalizer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Finalizer")
            .field("name", &self.name)
            .field("controls", &self.settings.controls)
            .finish_non_exhaustive()
    }
}
