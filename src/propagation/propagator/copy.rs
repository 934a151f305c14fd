//! Reconciles one name in one namespace, from live reads. The input is a `Nominee`: the name, and
//! the namespaces whose sources may need a copy there.
//!
//! 1. Read the object that has the name, unless the cache shows the name as free (`requests.rs`).
//!    If the object is not our copy, report that and stop.
//! 2. Read each source, including the existing copy's own source, and ask the rule about it.
//! 3. Decide which source gets the name, if any (`plan.rs`).
//! 4. Create, update, recreate or delete the copy. Each write is conditional on what step 1 found.
//!    After a conflict, start again from step 1, at most twice.
//! 5. If the server changed what was written, record that on the copy (`record_defaults`). After a
//!    delete, check the source once more (`check_after_delete.rs`).

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube_client::{ResourceExt, core::NamespaceScope};
use serde::Serialize;

use super::{
    Propagator,
    nominate::{Nominee, name_taken, outranked},
    objects::Relation,
};
use crate::{
    Error, ErrorKind, Reason, Report, Result,
    cache::Object,
    error::Signal,
    internal::{annotations, informer::Key},
    propagation::{
        Rule, Verdict,
        annotation::{PROPAGATION_ANNOTATION, PropagationAnnotation},
        desired::DesiredCopy,
        plan::{self, CopyDecision, SourceClaim},
    },
    scope::Scope,
    write::{
        Outcome,
        recreate::{Creation, Recreation, Restored},
        step::WriteStep,
    },
};

/// How many times a copy is retried while others keep changing it.
const CONFLICT_RETRIES: usize = 2;

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    pub(super) async fn reconcile_copy(&self, nominee: &Nominee) -> Report {
        let mut run = CopyRun::new(self, &nominee.key);
        // A create fails if the name is taken, so a name that looks free needs no read first. A dry
        // run does need the read, because it sends no create.
        let read_first = nominee.is_occupied || self.controls.is_dry_run();
        // Each attempt has its own scope, so that what the rule reads from caches for this copy is
        // confirmed only for this attempt.
        let mut result = Scope::branch()
            .enter(run.attempt(&nominee.origins, read_first))
            .await;
        for _ in 0..CONFLICT_RETRIES {
            if !result.as_ref().is_err_and(Error::is_race) {
                break;
            }
            result = Scope::branch()
                .enter(run.attempt(&nominee.origins, true))
                .await;
        }
        run.finish(result)
    }
}

/// The work of one pass on one copy.
pub(super) struct CopyRun<'a, K: Object, R> {
    pub propagator: &'a Propagator<K, R>,
    /// Where the copy is, or should be.
    pub key: &'a Key,
    report: Report,
}

/// Our copy, as it was read live.
struct StoredCopy<K> {
    object: K,
    annotation: PropagationAnnotation,
}

impl<'a, K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> CopyRun<'a, K, R> {
    pub(super) fn new(propagator: &'a Propagator<K, R>, key: &'a Key) -> Self {
        Self {
            propagator,
            key,
            report: Report::new(propagator.controls.is_dry_run()),
        }
    }

    /// The report, with the error if there was one. Not every error is a failure of the pass.
    pub(super) fn finish(mut self, result: Result<()>) -> Report {
        let Err(error) = result else {
            return self.report;
        };
        if error.is_race() {
            self.report.defer(self.key.to_string(), error.message());
        } else if error.signal() == Some(Signal::NamespaceClosed) {
            self.note(Reason::NamespaceClosed, error.message());
        } else if error.kind() == ErrorKind::OutOfScope {
            self.note(Reason::OutOfScope, error.message());
        } else {
            self.report.fail(self.key.to_string(), error);
        }
        self.report
    }

    /// One attempt. `origins` are the namespaces whose sources may need a copy under the name.
    async fn attempt(&mut self, origins: &[String], read_first: bool) -> Result<()> {
        // The copy is read first. The reads that justify a delete must begin after this read,
        // because the delete is conditional on this version of the copy.
        let mut copy = None;
        if read_first && let Some(object) = self.read(&self.key.namespace).await? {
            let Relation::Copy(annotation) = self.propagator.relation(&object) else {
                for origin in origins {
                    self.note(Reason::NameTaken, name_taken(origin));
                }
                return Ok(());
            };
            copy = Some(StoredCopy { object, annotation });
        }

        // The copy's own source is always read, even if the caches did not nominate it.
        let incumbent = copy.as_ref().map(|copy| &*copy.annotation.origin);
        let origins: BTreeSet<&str> = origins
            .iter()
            .map(String::as_str)
            .chain(incumbent)
            .collect();
        let mut claims = Vec::new();
        let mut sources = BTreeMap::new();
        for origin in origins {
            let source = self.read_source(origin).await?;
            let is_incumbent = Some(origin) == incumbent;
            claims.push(self.claim(origin, source.as_ref(), is_incumbent).await?);
            if let Some(source) = source {
                sources.insert(origin, source);
            }
        }

        match plan::decide(&claims, incumbent) {
            CopyDecision::Freeze(origin) => {
                let detail = format!("whether the source in {origin} belongs here");
                self.note(Reason::CannotTell, detail);
            }
            CopyDecision::NoCopy => {
                if let Some(copy) = &copy {
                    let source_exists = sources.contains_key(&*copy.annotation.origin);
                    self.delete(copy, source_exists).await?;
                }
            }
            CopyDecision::Copy(winner) => {
                // Only a source that was read can belong, so the winner is among them.
                let desired = self.propagator.desired_copy(&sources[winner])?;
                match &copy {
                    Some(copy) => self.update(&desired, copy).await?,
                    None => self.create(&desired, Reason::Created).await?,
                }
                for claim in &claims {
                    if claim.verdict == Verdict::Belongs && claim.origin != winner {
                        self.note(Reason::NameTaken, outranked(&claim.origin, winner));
                    }
                }
            }
        }
        Ok(())
    }

    /// The source of this name in `origin`, read live.
    pub(super) async fn read_source(&self, origin: &str) -> Result<Option<K>> {
        self.propagator.cache.informer().check_scope(origin)?;
        let object = self.read(origin).await?;
        Ok(object.filter(|object| self.propagator.is_source(object)))
    }

    /// What the rule says about the source in `origin`, which is `None` if it is gone.
    async fn claim(
        &self,
        origin: &str,
        source: Option<&K>,
        is_incumbent: bool,
    ) -> Result<SourceClaim> {
        let rule = &self.propagator.rule;
        let namespace = &*self.key.namespace;
        let verdict = match source {
            Some(source) => self.verdict_on(source).await?,
            None if is_incumbent && rule.is_frozen(origin, namespace).await? => Verdict::CannotTell,
            None => Verdict::DoesNotBelong,
        };
        Ok(SourceClaim {
            origin: origin.to_owned(),
            rank: source.map(|source| rule.rank(source, namespace)),
            verdict,
        })
    }

    /// Whether `source`, which has just been read live, belongs where the copy is.
    pub(super) async fn verdict_on(&self, source: &K) -> Result<Verdict> {
        Ok(
            match self
                .propagator
                .rule
                .belongs(source, &self.key.namespace)
                .await?
            {
                // Something may depend on an existing copy of a system object, so that copy stays
                // for as long as the rule wants it.
                Verdict::Belongs if self.propagator.leaves_out(source) => Verdict::CannotTell,
                verdict => verdict,
            },
        )
    }

    pub(super) async fn create(
        &mut self,
        desired: &Arc<DesiredCopy>,
        reason: Reason,
    ) -> Result<()> {
        let copy = desired.new_copy(self.key, &self.propagator.owner)?;
        let written = self.step()?.create_object(&copy).await?;
        self.note(reason, format!("from {}", desired.origin));
        self.record_defaults(desired, written).await
    }

    async fn update(&mut self, desired: &Arc<DesiredCopy>, copy: &StoredCopy<K>) -> Result<()> {
        let StoredCopy { object, annotation } = copy;
        if self
            .propagator
            .is_current(self.key, desired, object, annotation)?
        {
            self.report.tally(Reason::Current, 1);
            return Ok(());
        }
        let next = desired.updated_copy(self.key, &self.propagator.owner, object, annotation)?;
        let api = self.step()?.api;
        if !api
            .endpoint
            .dropped_keys(&api.typed(object)?, &api.typed(&next)?)
            .is_empty()
        {
            self.confirm_inputs(object).await?;
        }
        let written = match self.step()?.replace_object(&next).await {
            Ok(written) => written,
            Err(rejection) if rejection.kind() == ErrorKind::Invalid => {
                return self.recreate(desired, object, rejection).await;
            }
            Err(error) => return Err(error),
        };
        let reason = if annotation.is_for_adoption() {
            Reason::Adopted
        } else {
            Reason::Updated
        };
        self.note(reason, format!("from {}", desired.origin));
        self.record_defaults(desired, written).await
    }

    /// Handles an update that the server rejected as invalid. If the cause is an immutable field,
    /// the copy is recreated or reported.
    async fn recreate(
        &mut self,
        desired: &Arc<DesiredCopy>,
        copy: &K,
        rejection: Error,
    ) -> Result<()> {
        if copy.meta().deletion_timestamp.is_some() {
            let why = "the old copy is being deleted, and waits for a finalizer";
            self.note(Reason::Deferred, why);
            self.report.resync();
            return Ok(());
        }
        let propagator = self.propagator;
        let step = WriteStep::new(propagator.cache.api()?, &propagator.controls);
        let old = step.api.typed(copy)?;
        let new = step.api.typed(&desired.replacement::<K>(
            self.key,
            &propagator.owner,
            &old,
            &step.api.endpoint,
        )?)?;
        let Some(immutable) = step.find_immutable(&rejection, &old, new.clone()).await? else {
            return Err(rejection);
        };
        let harm = step.harm_of_recreating(&old, &new);
        if !propagator.recreate || propagator.protection(copy).is_some() || harm.is_some() {
            self.note(Reason::Immutable, harm.unwrap_or(rejection.message()));
            return Ok(());
        }
        if let Some(restored) = propagator.restored.get(self.key) {
            restored.check(desired.clone(), &immutable)?;
        }
        self.confirm_inputs(copy).await?;

        // A recreate needs no separate check after its delete, because it creates the copy again
        // anyway. The guard covers a recreate that is interrupted.
        let delete = self.guard_delete(&desired.origin);
        let created = match step.recreate(copy.meta(), old, new, Creation::Create).await {
            Ok(Recreation::Done(created)) => Ok(created),
            Ok(Recreation::Conflict(error)) | Err(error) => Err(error),
            Ok(Recreation::Terminating) => Err(Error::new(
                ErrorKind::Conflict,
                "the old copy is still terminating",
            )),
            Ok(Recreation::Failed { error, is_restored }) => {
                let reason = if is_restored {
                    Reason::Restored
                } else {
                    Reason::Removed
                };
                self.note(
                    reason,
                    "it was deleted, and its replacement could not be created",
                );
                if is_restored {
                    let earlier = propagator.restored.get(self.key);
                    let restored =
                        Restored::new(desired.clone(), &immutable, error.clone(), earlier);
                    propagator.restored.set(self.key.clone(), restored);
                }
                Err(error)
            }
        };
        delete.finish(&created.as_ref().map(drop).map_err(Error::clone));
        let created = step.decode(Outcome::Done(created?))?;
        self.note(Reason::Recreated, format!("from {}", desired.origin));
        self.record_defaults(desired, created).await
    }

    async fn delete(&mut self, copy: &StoredCopy<K>, source_exists: bool) -> Result<()> {
        if let Some(protection) = self.propagator.protection(&copy.object) {
            self.note(Reason::Protected, protection);
            return Ok(());
        }
        self.confirm_inputs(&copy.object).await?;
        let origin = &copy.annotation.origin;
        let why = if source_exists {
            format!("its source in {origin} no longer belongs here")
        } else {
            format!("its source in {origin} is gone")
        };
        if self.propagator.controls.is_dry_run() {
            // In a dry run this only checks the gate. Nothing is deleted, so no check follows.
            self.send_delete(&copy.object).await?;
            self.note(Reason::Removed, why);
            return Ok(());
        }
        let delete = self.delete_guarded(&copy.object, origin).await?;
        self.note(Reason::Removed, why);
        self.check_after_delete(delete).await
    }

    /// If the server changed what was written, for instance by adding defaults, records that on the
    /// copy. No later pass or process then mistakes the difference for someone's edit.
    async fn record_defaults(&self, desired: &Arc<DesiredCopy>, mut copy: K) -> Result<()> {
        if self.propagator.controls.is_dry_run() {
            return Ok(());
        }
        // If a webhook has stripped our label or annotation, the object is no longer ours to write.
        let Some(mut annotation) = PropagationAnnotation::of(&copy, &self.propagator.owner) else {
            return Ok(());
        };
        if desired.matches(&copy, &annotation)? {
            return Ok(());
        }
        let defaults = desired.drift(&copy)?.digest();
        if defaults != annotation.defaults {
            annotation.defaults = defaults;
            copy.annotations_mut().insert(
                PROPAGATION_ANNOTATION.into(),
                annotations::print(&annotation),
            );
            copy = self.step()?.replace_object(&copy).await?;
        }
        if !desired.matches(&copy, &annotation)? {
            // The server changes each write differently, or has changed a value of a Secret.
            self.propagator.remember_write(self.key, desired, &copy);
        }
        Ok(())
    }

    fn note(&mut self, reason: Reason, detail: impl Into<String>) {
        self.report.push(reason, self.key.to_string(), detail);
    }
}
