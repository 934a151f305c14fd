//! Keeps the number of interchangeable children.
//!
//! The names of replicas are generated, so no conflict would stop a duplicate create. The cache is therefore trusted
//! when it shows the desired number, but only a live list can lead to a create or a delete.
//!
//! 1. Count the replicas in the cache.
//! 2. If the number is wrong, or a replica has ended, lost its label or needs replacing, count again with a live list.
//!    The first such count also searches for replicas that lack our label.
//! 3. Hand the surplus replicas and the pods that have ended to `prune.rs`, which deletes them.
//! 4. Update each remaining replica (`work.rs`).
//! 5. Create the missing replicas, in batches that double in size.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use futures::future::join_all;

use super::{CONCURRENCY, EarlyExit, MemberProgress, MemberWork, create::CREATES_A_MINUTE};
use crate::{
    Error, ErrorKind, Reason, Result,
    children::{
        annotation::{OWNER_LABEL, PARENT_LABEL},
        existing::{ChildNeed, Existing},
        memory::ReplicaGroup,
        plan,
        ready::ChildReadiness,
    },
    internal::{
        barrier::Stamp,
        client::{Query, Shape},
    },
};

/// A pass may create this many replicas of a template, or as many as there are already if that is more.
const MIN_BATCH: usize = 100;

type Replicas = Vec<Arc<Existing>>;

impl MemberWork<'_> {
    pub(super) async fn replicas(
        &mut self,
        count: usize,
        related: &[Arc<Existing>],
    ) -> Result<MemberProgress, EarlyExit> {
        let cached = self.those_that_count(related.iter().cloned());
        self.done.replicas = cached.iter().map(|it| it.uid.clone()).collect();
        if count > 0 {
            // This fails if the kind is not served.
            self.pass.named[self.done.member].clone()?;
        }
        let (mut replicas, mut dead) = self.split_off_dead(cached.clone())?;
        let memory = &self.cache.memory;
        // A parent with no labelled child may be new to us, and have replicas even if it wants none.
        if self.pass.related.iter().flatten().all(Vec::is_empty)
            && memory.searched.get(&self.template()).is_none()
        {
            memory
                .unlabelled
                .update(self.template(), Option::unwrap_or_default);
        }
        let has_unlabelled = memory.unlabelled.get(&self.template()).is_some();
        let is_live = replicas.len() != count
            || !dead.is_empty()
            || has_unlabelled
            || self.may_replace_one(&replicas)?;
        self.done.is_missing = replicas.len() < count;
        if is_live {
            // A list would be wasted on replicas that may not change yet.
            if let Some(awaited) = self.earlier.awaited(self.pass) {
                return Err(EarlyExit::Waiting(awaited));
            }
            let live = self.count_live(&cached, count).await?;
            (replicas, dead) = self.split_off_dead(live)?;
            plan::sort_for_removal(self.member, &mut replicas);
        }

        // An orphan beyond the desired number is not ours to adopt, nor to delete.
        let mut too_many = replicas.len().saturating_sub(count);
        replicas.retain(|it| {
            let is_left_alone = too_many > 0 && it.controller.is_none();
            too_many -= usize::from(is_left_alone);
            !is_left_alone
        });
        if too_many > 0 || !dead.is_empty() {
            self.confirm_stages().await?;
        }
        // The kept replicas get our labels only once the unlabelled surplus has gone. After a restart, the right number
        // of labelled replicas would hide that surplus.
        let is_hidden = |it: &Arc<Existing>| {
            it.owner.is_none() && plan::protection(self.member.kind, it).is_none()
        };
        let delays_labels = replicas[..too_many].iter().any(is_hidden) && !self.pass.is_dry_run();
        self.done.surplus.extend(
            replicas
                .drain(..too_many)
                .map(|it| (it, "there were too many")),
        );
        self.done.surplus.extend(
            dead.into_iter()
                .map(|it| (it, "it has ended, and is replaced")),
        );
        let missing = count - replicas.len();
        self.done.is_missing = missing > 0;
        self.may_replace = is_live && missing == 0 && self.may_replace_one(&replicas)?;

        let mut progress = if is_live {
            MemberProgress::Ready
        } else {
            MemberProgress::SeemsReady
        };
        let observed = self.observed;
        for child in &replicas {
            if delays_labels && child.owner.is_none() {
                self.done.report.due_soon();
                progress = MemberProgress::unmet();
                continue;
            }
            self.observed = observed;
            progress = progress.min(self.converge(Some(child.clone()), is_live).await?.0);
        }
        if missing > 0 {
            self.check_prefix(related)?;
            let are_ready = !matches!(progress, MemberProgress::Unready(_));
            let created = self.create_replicas(missing, replicas.len(), count).await;
            // An old child is deleted to make room only if the new replicas are ready, and this pass has created none.
            self.done
                .shortage
                .take_if(|_| !are_ready || self.done.has_created);
            progress = progress.min(created?);
        }
        Ok(progress)
    }

    /// The replicas that have our labels, as the server has them now. Only metadata is listed if `cached` is up to date.
    pub(super) async fn list_replicas(&mut self, cached: &[Arc<Existing>]) -> Result<Replicas> {
        let query =
            Query::default().with_labels(&format!("{PARENT_LABEL}={}", self.pass.parent.uid()));
        let (api, namespace) = (&self.cache.api, self.member.namespace());
        let mut replicas = None;
        if !cached.is_empty() {
            let related = self.pass.related[self.member.kind_at].iter().flatten();
            let known: HashMap<_, _> = related
                .map(|it| ((it.key(), Stamp::of(&it.version)), it))
                .collect();
            let live = api.versions_in(namespace, &query).await?;
            replicas = live
                .keys()
                .map(|key| {
                    known
                        .get(&(key.clone(), live.get(key)?.0))
                        .map(|it| Arc::clone(it))
                })
                .collect();
        }
        let replicas = match replicas {
            Some(replicas) => replicas,
            None => api
                .list_json(namespace, &query)
                .await?
                .iter()
                .map(|json| Existing::parse(json))
                .collect::<Result<Replicas>>()?,
        };
        self.observed = self.pass.now();
        Ok(self.those_that_count(replicas))
    }

    async fn count_live(&mut self, cached: &[Arc<Existing>], count: usize) -> Result<Replicas> {
        let mut live = self.list_replicas(cached).await?;
        let (memory, template) = (&self.cache.memory, self.template());
        // The list cannot find a replica that lacks one of our labels, or has the label of a former parent.
        let mut unlisted: BTreeSet<String> = cached.iter().map(|it| it.name.clone()).collect();
        self.search_unlabelled().await?;
        if live.len() < count {
            let orphans = self.those_that_count(self.cache.orphans(self.member.namespace())?);
            unlisted.extend(orphans.iter().map(|it| it.name.clone()));
        }
        let known_unlabelled = memory.unlabelled.get(&template).unwrap_or_default();
        unlisted.extend(known_unlabelled.iter().cloned());
        for listed in &live {
            unlisted.remove(&listed.name);
        }
        for name in unlisted {
            let found = self.read(&name).await?;
            live.extend(self.those_that_count(found));
        }

        let newer = memory.unlabelled.remove(&template).unwrap_or_default();
        let unlabelled = live
            .iter()
            .filter(|it| it.owner.is_none())
            .map(|it| &it.name);
        unlabelled
            .chain(newer.difference(&known_unlabelled))
            .for_each(|name| memory.note_unlabelled(template.clone(), name));
        Ok(live)
    }

    /// Looks for the replicas that an earlier operator made for this parent, or that lost their label while we were not
    /// running. The search is not repeated once it has found nothing.
    async fn search_unlabelled(&self) -> Result<()> {
        let (memory, template) = (&self.cache.memory, self.template());
        let mut has_found = false;
        if memory.searched.get(&template).is_none() {
            let query = Query {
                labels: format!("!{OWNER_LABEL}"),
                shape: Shape::Metadata,
                ..Query::default()
            };
            let note = |json: &[u8]| {
                if let Ok(child) = Existing::parse(json)
                    && plan::is_replica_of(self.member, &child, &self.pass.parent)
                {
                    memory.note_unlabelled(template.clone(), &child.name);
                    has_found = true;
                }
            };
            self.cache
                .api
                .list_each(self.member.namespace(), &query, note)
                .await?;
        }
        if !has_found {
            memory.searched.set(template, ());
        }
        Ok(())
    }

    /// The batches double, so that a template that the server rejects costs one request.
    async fn create_replicas(
        &mut self,
        missing: usize,
        present: usize,
        count: usize,
    ) -> Result<MemberProgress, EarlyExit> {
        let allowed = missing.min(MIN_BATCH.max(present));
        let mut progress = MemberProgress::Ready;
        let mut created = 0;
        while created < allowed {
            if created % MIN_BATCH < CONCURRENCY && created >= MIN_BATCH {
                self.observed = self.pass.now();
            }
            match created < MIN_BATCH {
                true => self.confirm_create().await?,
                false => self.confirm_write().await?,
            }
            let write = self.check_create_brake()?;
            let (step, object) = (self.step(), self.new_object()?);
            let batch = (created + 1).min(CONCURRENCY).min(allowed - created);
            created += batch;
            let mut failure = None;
            for outcome in join_all((0..batch).map(|_| step.create(object.clone()))).await {
                match outcome
                    .and_then(|it| it.into_result())
                    .and_then(|json| self.created_replica(json, write, count))
                {
                    Ok(child) => progress = progress.min(self.progress(&child, true).await?),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
            // After any failure the rest wait for the next pass, which counts again.
            if let Some(error) = failure {
                self.note_shortage(&error);
                return Err(error.into());
            }
        }
        self.done.is_missing = missing > allowed;
        if self.done.is_missing {
            self.note(Reason::Waiting, "the rest are left for the next pass");
            self.done.report.due_soon();
            return Ok(MemberProgress::unmet());
        }
        Ok(progress)
    }

    fn created_replica(
        &mut self,
        json: serde_json::Value,
        write: u64,
        count: usize,
    ) -> Result<Arc<Existing>> {
        let memory = &self.cache.memory;
        memory.charge(write, CREATES_A_MINUTE + 2 * count);
        memory.made_room.remove(&self.pass.parent.reference.uid);
        self.done.has_created = true;
        let meta = &json["metadata"];
        let name = meta["name"].as_str();
        let subject = name.map_or_else(
            || self.member.subject(),
            |name| self.member.kind.subject(self.member.namespace(), name),
        );
        self.done
            .report
            .push(Reason::Created, subject, "there were too few");
        if let Some(name) = name.filter(|_| meta["labels"][OWNER_LABEL].is_null()) {
            memory.note_unlabelled(self.template(), name);
        }
        let child = self.stored(json, Some(ChildNeed::Apply))?;
        self.check_prefix(std::slice::from_ref(&child))?;
        Ok(child)
    }

    /// Fails if a child that was made from this very template has another `generateName`. It would be pruned as unwanted,
    /// and made again for ever.
    fn check_prefix(&self, children: &[Arc<Existing>]) -> Result<()> {
        let digest = &self.member.body(&self.pass.parent)?.digest;
        let is_of_template = |it: &&Arc<Existing>| {
            digest.is_some()
                && !it.is_terminating
                && it.annotation().is_some_and(|it| it.digest == *digest)
        };
        let Some(renamed) = children
            .iter()
            .filter(is_of_template)
            .find(|it| it.generate_name.as_ref() != Some(&self.member.name))
        else {
            return Ok(());
        };
        Err(Error::new(
            ErrorKind::Halted,
            format!(
                "no more replicas are created: {} was stored with the generateName {:?} in place \
                 of {:?}; an admission webhook may be rewriting it",
                self.subject_of(renamed),
                renamed.generate_name.as_deref().unwrap_or_default(),
                self.member.name,
            ),
        ))
    }

    /// Whether an outdated replica may be replaced now. Replicas are recreated one at a time, and only while every
    /// up-to-date replica is ready.
    fn may_replace_one(&self, replicas: &[Arc<Existing>]) -> Result<bool> {
        let mut is_any_outdated = false;
        for child in replicas.iter().filter(|_| self.member.kind.may_recreate) {
            if self.need(child)? != ChildNeed::Nothing {
                is_any_outdated = true;
            } else if matches!(
                plan::verdict(self.member, child)?,
                ChildReadiness::Waiting(_) | ChildReadiness::Failed(_)
            ) {
                return Ok(false);
            }
        }
        Ok(is_any_outdated)
    }

    /// The replicas that are alive, and those that have ended and may be deleted.
    fn split_off_dead(&self, all: Replicas) -> Result<(Replicas, Replicas)> {
        let (mut alive, mut dead) = (Vec::new(), Vec::new());
        for child in all {
            if !self.member.kind.endpoint.is("", "Pod")
                || !plan::health(self.member.kind, &child)?.is_dead
            {
                alive.push(child);
            } else if child.controller.is_some()
                && plan::protection(self.member.kind, &child).is_none()
            {
                dead.push(child);
            }
        }
        Ok((alive, dead))
    }

    fn those_that_count(&self, children: impl IntoIterator<Item = Arc<Existing>>) -> Replicas {
        let named = self.pass.desired.iter().filter(|it| {
            it.count.is_none()
                && it.kind_at == self.member.kind_at
                && it.namespace == self.member.namespace
        });
        let named: HashSet<&str> = named.map(|it| &*it.name).collect();
        let counts = |it: &Arc<Existing>| {
            plan::is_replica_of(self.member, it, &self.pass.parent)
                && !it.is_terminating
                && !named.contains(&*it.name)
        };
        children.into_iter().filter(counts).collect()
    }

    fn template(&self) -> ReplicaGroup {
        (self.pass.parent.uid().into(), self.member.key())
    }
}
