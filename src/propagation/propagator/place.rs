//! Puts one name in one namespace in order, from live reads.

use std::{collections::BTreeSet, sync::Arc};

use kube_client::{ResourceExt, core::NamespaceScope};
use serde::Serialize;

use super::{
    Part, Propagator,
    survey::{Job, outranked, taken},
};
use crate::{
    ErrorKind, Reason, Report, Result,
    cache::Object,
    error::Signal,
    gate::Permit,
    internal::{client::Shape, informer::Key, marks},
    propagation::{
        Rule, Verdict,
        blueprint::Blueprint,
        marks::{MARKS, Marks},
        plan::{self, Claim, Decision},
    },
};

/// How often a place is tried while others keep changing it.
const TRIES: usize = 3;

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    pub(super) async fn put_in_order(&self, job: &Job) -> Report {
        let mut report = Report::new(self.controls.dry_run);
        let subject = job.place.to_string();

        for attempt in 1..=TRIES {
            let mut visit = Visit {
                propagator: self,
                place: &job.place,
                report: &mut report,
            };
            // A create is conditional in itself, so a name that looks free needs no read first.
            match visit
                .run(
                    &job.origins,
                    job.occupied || attempt > 1 || self.controls.dry_run,
                )
                .await
            {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Conflict && attempt < TRIES => continue,
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    report.defer(&subject, "it keeps changing")
                }
                Err(error) if error.signal() == Some(Signal::NamespaceClosed) => {
                    report.push(Reason::NamespaceClosed, &subject, error.message())
                }
                Err(error) if error.kind() == ErrorKind::OutOfScope => {
                    report.push(Reason::OutOfScope, &subject, error.message())
                }
                Err(error) => report.fail(&subject, error),
            }
            break;
        }
        report
    }
}

struct Visit<'a, K: Object, R> {
    propagator: &'a Propagator<K, R>,
    place: &'a Key,
    report: &'a mut Report,
}

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Visit<'_, K, R> {
    async fn run(&mut self, origins: &[String], read_first: bool) -> Result<()> {
        // The victim first: the reads that condemn it must begin after it was observed.
        let found: Option<K> = if read_first {
            self.read(&self.place.namespace).await?
        } else {
            None
        };
        let copy = match found
            .as_ref()
            .map(|object| (object, self.propagator.part(object)))
        {
            None => None,
            Some((object, Part::Copy(marks) | Part::Legacy(marks))) => Some((object, marks)),
            Some((_, Part::Source | Part::Foreign)) => {
                origins
                    .iter()
                    .for_each(|origin| self.note(Reason::NameTaken, taken(origin)));
                return Ok(());
            }
        };
        let incumbent = copy.as_ref().map(|(_, marks)| &*marks.origin);
        let (mut claims, mut sources) = (Vec::new(), Vec::new());
        for origin in origins
            .iter()
            .map(String::as_str)
            .chain(incumbent)
            .collect::<BTreeSet<_>>()
        {
            let (claim, source) = self.claim(origin, Some(origin) == incumbent).await?;
            claims.push(claim);
            sources.extend(source);
        }

        match (plan::decide(&claims, incumbent), &copy) {
            (Decision::Freeze(origin), _) => self.note(
                Reason::CannotTell,
                format!("whether the source in {origin} belongs here"),
            ),
            (Decision::Vacate, None) => {}
            (Decision::Vacate, Some((copy, marks))) => {
                let is_gone = claims
                    .iter()
                    .any(|claim| claim.origin == marks.origin && claim.rank.is_none());
                self.delete(copy, &marks.origin, is_gone).await?;
            }
            (Decision::Copy(origin), _) => {
                for source in sources
                    .iter()
                    .filter(|source| source.meta().namespace.as_deref() == Some(origin))
                {
                    let blueprint = self.propagator.blueprint(source)?;
                    match &copy {
                        Some((copy, marks)) => self.update(&blueprint, copy, marks).await?,
                        None => self.create(&blueprint, Reason::Created).await?,
                    }
                }
                let losers = claims
                    .iter()
                    .filter(|claim| claim.verdict == Verdict::Belongs && claim.origin != origin);
                losers.for_each(|loser| {
                    self.note(Reason::NameTaken, outranked(&loser.origin, origin))
                });
            }
        }
        Ok(())
    }

    async fn claim(&self, origin: &str, is_incumbent: bool) -> Result<(Claim, Option<K>)> {
        let (Propagator { rule, cache, .. }, namespace) = (self.propagator, &*self.place.namespace);
        cache.informer().check_scope(origin)?;
        let source = self
            .read(origin)
            .await?
            .filter(|object| matches!(self.propagator.part(object), Part::Source));
        let verdict = match &source {
            Some(source) => rule.belongs(source, namespace).await?,
            None if is_incumbent && rule.is_frozen(origin, namespace).await? => Verdict::CannotTell,
            None => Verdict::DoesNotBelong,
        };
        let rank = source.as_ref().map(|source| rule.rank(source, namespace));
        Ok((
            Claim {
                origin: origin.to_owned(),
                rank,
                verdict,
            },
            source,
        ))
    }

    async fn create(&mut self, blueprint: &Arc<Blueprint>, reason: Reason) -> Result<()> {
        let copy: K = blueprint.build(self.place, &self.propagator.owner, None)?;
        let written = match self.permit()? {
            Some(permit) => Some(self.propagator.cache.live()?.create(&copy, permit).await?),
            None => None,
        };
        self.written(blueprint, written, reason).await
    }

    async fn update(&mut self, blueprint: &Arc<Blueprint>, copy: &K, marks: &Marks) -> Result<()> {
        let adopting = marks.copy.is_empty();
        if !adopting
            && self
                .propagator
                .is_current(self.place, blueprint, copy, marks)?
        {
            self.report.tally(Reason::Current, 1);
            return Ok(());
        }
        let next = blueprint.build(self.place, &self.propagator.owner, Some((copy, marks)))?;
        let written = match self.permit()? {
            None => None,
            Some(permit) => match self.propagator.cache.live()?.replace(&next, permit).await {
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    return self.recreate(blueprint, copy, error.message()).await;
                }
                written => Some(written?),
            },
        };
        self.written(
            blueprint,
            written,
            if adopting {
                Reason::Adopted
            } else {
                Reason::Updated
            },
        )
        .await
    }

    /// The server refused an update. If it would take the same object as new, a field is immutable.
    async fn recreate(
        &mut self,
        blueprint: &Arc<Blueprint>,
        copy: &K,
        refusal: &str,
    ) -> Result<()> {
        if copy.meta().deletion_timestamp.is_some() {
            self.note(
                Reason::Deferred,
                "the old copy is being deleted, and waits for a finalizer",
            );
            self.report.resync();
            return Ok(());
        }
        let (controls, namespace) = (&self.propagator.controls, &*self.place.namespace);
        let fresh: K = blueprint.build(self.place, &self.propagator.owner, None)?;
        match self
            .propagator
            .cache
            .live()?
            .try_create(&fresh, controls.permit(namespace)?)
            .await
        {
            Err(error) if error.signal() != Some(Signal::Exists) => return Err(error),
            _ if !self.propagator.recreate => {
                self.note(Reason::Immutable, refusal);
                return Ok(());
            }
            _ => {
                self.propagator
                    .cache
                    .live()?
                    .delete(copy.meta(), controls.permit(namespace)?)
                    .await?
            }
        }
        self.create(blueprint, Reason::Recreated).await
    }

    async fn delete(&mut self, copy: &K, origin: &str, source_is_gone: bool) -> Result<()> {
        let permit = self.permit()?;
        let dry_run = permit.is_none();
        if let Some(permit) = permit {
            self.propagator
                .cache
                .live()?
                .delete(copy.meta(), permit)
                .await?;
        }
        self.note(
            Reason::Removed,
            format!(
                "its source in {origin} {}",
                if source_is_gone {
                    "is gone"
                } else {
                    "no longer belongs here"
                }
            ),
        );
        if dry_run {
            return Ok(());
        }
        // The source or the rule may have come back between the reads and the delete.
        match self.claim(origin, false).await? {
            (
                Claim {
                    verdict: Verdict::Belongs,
                    ..
                },
                Some(source),
            ) => {
                self.create(&self.propagator.blueprint(&source)?, Reason::Restored)
                    .await
            }
            _ => Ok(()),
        }
    }

    /// Reports a write. If the server changed what was written, records that on the copy, so that
    /// no later pass or process takes it for an edit.
    async fn written(
        &mut self,
        blueprint: &Arc<Blueprint>,
        written: Option<K>,
        reason: Reason,
    ) -> Result<()> {
        self.note(reason, format!("from {}", blueprint.origin));
        let Some((mut copy, marks)) = written
            .and_then(|copy| Marks::of(&copy, &self.propagator.owner).map(|marks| (copy, marks)))
        else {
            return Ok(());
        };
        if blueprint.matches(&copy, &marks)? {
            return Ok(());
        }
        let marks = Marks {
            defaults: blueprint.drift(&copy)?,
            ..marks
        };
        copy.annotations_mut()
            .insert(MARKS.into(), marks::print(&marks));
        let copy = self
            .propagator
            .cache
            .live()?
            .replace(
                &copy,
                self.propagator.controls.permit(&self.place.namespace)?,
            )
            .await?;
        if !blueprint.matches(&copy, &marks)? {
            self.propagator.restless.lock().insert(
                self.place.clone(),
                (
                    copy.resource_version().unwrap_or_default(),
                    blueprint.clone(),
                ),
            );
        }
        Ok(())
    }

    async fn read(&self, namespace: &str) -> Result<Option<K>> {
        self.propagator
            .cache
            .live()?
            .get(Some(namespace), &self.place.name, Shape::Whole)
            .await
    }

    /// `None` in a dry run.
    fn permit(&self) -> Result<Option<Permit>> {
        let controls = &self.propagator.controls;
        controls
            .permit(&self.place.namespace)
            .map(|permit| Some(permit).filter(|_| !controls.dry_run))
    }

    fn note(&mut self, reason: Reason, detail: impl Into<String>) {
        self.report.push(reason, self.place.to_string(), detail);
    }
}
