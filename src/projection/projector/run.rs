//! One pass of the projector.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube_client::{ResourceExt, core::ObjectMeta};

use super::{Projector, VERBS};
use crate::{
    Error, ErrorKind, Reason, Report, Result,
    gate::settle,
    internal::{client::Shape, marks, pass::SYNC_WAIT},
    projection::{
        KeyUsage, KeyUse, Projectable,
        content::{Content, MAX_SIZE, size},
        desired::{Wish, controller_of},
        marks::{MARKS, Marks, OWNER},
        plan::{self, Facts, Keys, Plan},
    },
};

/// How often a write is tried on an object that others keep changing.
const TRIES: usize = 4;

pub(super) struct Run<'r, K, U> {
    projector: &'r Projector<K, U>,
    wish: &'r Wish<K>,
    report: &'r mut Report,
    /// The object as last read or written; in a dry run, as it would have been written.
    object: Option<K>,
    /// Whether the desired controller has owned the object before.
    was_owned: bool,
}

/// What stands after the safe part of a pass.
struct Converged {
    keys: Keys,
    candidates: Vec<String>,
    /// Why the desired values could not be written.
    blocked: Option<Error>,
}

impl<'r, K: Projectable, U: KeyUsage> Run<'r, K, U> {
    pub(super) fn new(
        projector: &'r Projector<K, U>,
        wish: &'r Wish<K>,
        report: &'r mut Report,
    ) -> Self {
        Self {
            projector,
            wish,
            report,
            object: None,
            was_owned: false,
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        let (
            Projector {
                controls, usage, ..
            },
            source,
        ) = (self.projector, &self.wish.source);
        let namespace = Some(source.namespace());
        settle(&controls.gate, namespace, SYNC_WAIT).await.check()?;
        self.read().await?;

        let cached = || {
            usage
                .readiness_in(source.namespace())
                .check()
                .and_then(|()| usage.cached(source))
        };
        let uses = match cached() {
            Ok(uses) => uses,
            Err(_) => {
                // Adds and updates do not wait for usage, nor depend on it.
                self.converge(None).await?;
                settle(usage, namespace, SYNC_WAIT).await.check()?;
                cached()?
            }
        };
        let Converged {
            keys,
            candidates,
            blocked,
        } = self.converge(Some(&uses)).await?;
        if !candidates.is_empty() {
            self.remove(&keys, &candidates).await?;
        }
        let reported = |key: &String| {
            self.report
                .entries()
                .iter()
                .any(|entry| entry.subject() == key)
        };
        let current = self
            .wish
            .content
            .iter()
            .filter(|(key, item)| keys.content.get(*key) == Some(item) && !reported(key))
            .count();
        self.report.tally(Reason::Current, current);
        if blocked.is_some() && self.report.count(Reason::Removed) > 0 {
            self.report.due_soon();
        }
        blocked.map_or(Ok(()), Err)
    }

    async fn converge(&mut self, uses: Option<&[KeyUse]>) -> Result<Converged> {
        let mut tries = 1..=TRIES;
        loop {
            let now = self.keys()?;
            self.was_owned =
                now.marks.controller.is_some() && now.marks.controller == self.wish.controller;
            let Wish {
                content: desired,
                fallbacks,
                ..
            } = self.wish;
            let mut facts = Facts {
                desired,
                fallbacks,
                uses,
                writable: true,
                now: Timestamp::now(),
                grace: self.projector.grace,
            };
            let mut plan = plan::converge(&now, &facts);
            let blocked = self.check_writable(&now, &plan.next).err();
            if blocked.is_some() {
                // Marks go on: a removal may be what makes room.
                facts.writable = false;
                plan = plan::converge(&now, &facts);
            }
            self.stamp(&mut plan.next.marks)?;
            match self.write(&plan, true).await {
                Err(error) if error.kind() == ErrorKind::Conflict && tries.next().is_some() => {
                    self.read().await?
                }
                written => {
                    return written.map(|()| Converged {
                        keys: plan.next,
                        candidates: plan.candidates,
                        blocked,
                    });
                }
            }
        }
    }

    /// The object was observed before this is called, so the write fails if it changes meanwhile.
    async fn remove(&mut self, now: &Keys, candidates: &[String]) -> Result<()> {
        let (usage, source) = (&self.projector.usage, &self.wish.source);
        let plan = plan::remove(
            now,
            candidates,
            &self.wish.content,
            &usage.live(source).await?,
        );
        self.check_writable(now, &plan.next)?;
        let removal = self.write(&plan, false).await;

        let changed = |(key, item): &(&String, &_)| plan.next.content.get(*key) != Some(*item);
        let taken: Content = now
            .content
            .iter()
            .filter(changed)
            .map(|(key, item)| (key.clone(), item.clone()))
            .collect();
        // A write that failed without a clear refusal may have gone through.
        let refused = removal.as_ref().is_err_and(Error::is_fatal);
        if !taken.is_empty() && !refused && !self.projector.controls.dry_run {
            let look = usage.live(source).await;
            self.put_back(&taken, look.as_deref().ok(), &plan.next)
                .await?;
            look?;
        }
        match removal {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                candidates.iter().for_each(|key| {
                    self.report
                        .defer(key, "the object changed while its use was checked")
                });
                Ok(())
            }
            removal => removal,
        }
    }

    /// This pass alone has the values, so it tries again after any transient failure.
    async fn put_back(
        &mut self,
        taken: &Content,
        live: Option<&[KeyUse]>,
        after_removal: &Keys,
    ) -> Result<()> {
        if plan::put_back(after_removal, taken, live).notes.is_empty() {
            return Ok(());
        }
        let mut pauses = [0, 250, 500, 1000, 2000, 4000]
            .map(Duration::from_millis)
            .into_iter();
        loop {
            let attempt = async {
                self.read().await?;
                if self.object.is_none() {
                    return Ok(());
                }
                let plan = plan::put_back(&self.keys()?, taken, live);
                self.write(&plan, false).await
            };
            match (attempt.await, pauses.next()) {
                (Err(error), Some(pause)) if !error.is_fatal() => tokio::time::sleep(pause).await,
                (done, _) => return done,
            }
        }
    }

    async fn read(&mut self) -> Result<()> {
        let source = &self.wish.source;
        let found = self
            .projector
            .live
            .get(Some(source.namespace()), source.name(), Shape::Whole)
            .await;
        self.object = found.map_err(|error| self.with_full_fix(error))?;
        Ok(())
    }

    /// Sends the plan's write, if it changes anything, and reports it. With `decorate`, the desired
    /// labels, annotations and owners go along.
    async fn write(&mut self, plan: &Plan, decorate: bool) -> Result<()> {
        let Projector {
            live,
            controls,
            owner,
            ..
        } = self.projector;
        let mut next = self.object.clone().unwrap_or_else(|| self.blank());
        if decorate {
            merge_into(&mut next, &self.wish.object, self.was_owned);
        }
        let redecorated = self.object.as_ref().is_some_and(|object| *object != next);
        next.set_content(plan.next.content.clone());
        let adopted = next
            .labels_mut()
            .insert(OWNER.into(), owner.clone())
            .is_none()
            && self.object.is_some();
        next.annotations_mut()
            .insert(MARKS.into(), marks::print(&plan.next.marks));

        if self.object.as_ref() != Some(&next) {
            let permit = controls.permit(self.wish.source.namespace())?;
            let written = match &self.object {
                _ if controls.dry_run => Ok(next),
                Some(_) => live.replace(&next, permit).await,
                None => live.create(&next, permit).await,
            };
            self.object = Some(written.map_err(|error| self.with_full_fix(error))?);
        }
        if adopted {
            self.report.push(
                Reason::Adopted,
                self.wish.source.to_string(),
                "it had no projector's marks",
            );
        } else if redecorated {
            self.report.push(
                Reason::Updated,
                self.wish.source.to_string(),
                "its metadata, as desired",
            );
        }
        for (reason, key, detail) in &plan.notes {
            self.report.push(*reason, key, detail);
            if matches!(reason, Reason::InUse | Reason::Missing | Reason::Restored) {
                self.report.resync();
            }
        }
        plan.due.into_iter().for_each(|due| self.report.due_in(due));
        Ok(())
    }

    fn blank(&self) -> K {
        let (mut blank, source) = (self.wish.object.clone(), &self.wish.source);
        let (namespace, name) = (
            Some(source.namespace().to_owned()),
            Some(source.name().to_owned()),
        );
        *blank.meta_mut() = ObjectMeta {
            namespace,
            name,
            finalizers: blank.meta_mut().finalizers.take(),
            ..ObjectMeta::default()
        };
        blank
    }

    /// The object's keys and marks, if it is ours to touch.
    fn keys(&self) -> Result<Keys> {
        let Some(object) = &self.object else {
            return Ok(Keys::default());
        };
        let (Projector { owner, adopt, .. }, source) = (self.projector, &self.wish.source);
        let foreign = |why: String| {
            Err(Error::new(
                ErrorKind::NotOwned,
                format!("left {source} alone: {why}"),
            ))
        };
        let label = object.labels().get(OWNER);
        if let Some(controller) =
            controller_of(object).filter(|it| Some(&it.uid) != self.wish.controller.as_ref())
        {
            return foreign(format!(
                "its controller is {} {:?} with UID {}",
                controller.kind, controller.name, controller.uid
            ));
        }
        let content = object.content()?;
        let marks = match (label, adopt, object.annotations().get(MARKS)) {
            (Some(other), ..) if other != owner => {
                return foreign(format!("it belongs to the projector of {other:?}"));
            }
            (None, None, _) => {
                return foreign(format!(
                    "it lacks the label {OWNER}={owner}; if this operator wrote it, opt in with adopt()"
                ));
            }
            (_, _, Some(text)) => Marks::parse(text).map_err(|why| {
                Error::invalid(format!(
                    "cannot read the annotation {MARKS} of {source}: {why}; removing it keeps every key"
                ))
            })?,
            (None, Some(wrote), None) => {
                let mut marks = Marks::default();
                marks.keys.extend(content.keys().filter(|key| wrote(key)).cloned());
                marks
            }
            (Some(_), _, None) => Marks::default(),
        };
        Ok(Keys { content, marks })
    }

    /// Records this pass's controller and generation, unless a newer one has been here.
    fn stamp(&self, marks: &mut Marks) -> Result<()> {
        let Wish {
            generation,
            controller,
            source,
            ..
        } = self.wish;
        // A new controller counts from 1 again.
        if marks.controller != *controller && (controller.is_some() || generation.is_some()) {
            (marks.generation, marks.controller) = (None, controller.clone());
        }
        if let Some((ours, newer)) = generation
            .zip(marks.generation)
            .filter(|(ours, newest)| newest > ours)
        {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!(
                    "left {source} alone: generation {ours} is older than {newer}, which it has"
                ),
            ));
        }
        marks.generation = generation.or(marks.generation);
        Ok(())
    }

    fn check_writable(&self, now: &Keys, next: &Keys) -> Result<()> {
        let refuse = |why: String| {
            Err(Error::invalid(format!(
                "cannot change the keys of {}: {why}",
                self.wish.source
            )))
        };
        if next.content != now.content && self.object.as_ref().is_some_and(K::is_immutable) {
            return refuse("it is immutable".into());
        }
        if size(&next.content) > MAX_SIZE {
            let others: Vec<&str> = next
                .content
                .keys()
                .filter(|key| !self.wish.content.contains_key(*key))
                .map(|key| &**key)
                .collect();
            return refuse(format!(
                "with the keys that must stay ({}), its values would be over the limit of 1 MiB",
                others.join(", ")
            ));
        }
        Ok(())
    }

    fn with_full_fix(&self, error: Error) -> Error {
        error.also_missing([self
            .projector
            .live
            .endpoint
            .access(VERBS)
            .within(self.wish.source.namespace())])
    }
}

fn merge_into<K: Projectable>(object: &mut K, desired: &K, was_owned: bool) {
    object.take_on(desired);
    for (name, value) in desired.labels() {
        object.labels_mut().insert(name.clone(), value.clone());
    }
    for (name, value) in desired.annotations() {
        object.annotations_mut().insert(name.clone(), value.clone());
    }
    for reference in desired.owner_references() {
        match object
            .meta_mut()
            .owner_references
            .iter_mut()
            .flatten()
            .find(|it| it.uid == reference.uid)
        {
            Some(present) => present.clone_from(reference),
            // It was orphaned. With the reference back, it would be collected along with its owner.
            None if was_owned && reference.controller == Some(true) => {}
            None => object.owner_references_mut().push(reference.clone()),
        }
    }
}
