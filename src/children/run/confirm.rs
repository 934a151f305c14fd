//! The live reads that come before a write.

use kube_client::core::{DynamicObject, ObjectMeta};

use super::{Progress, Run, Stop};
use crate::{
    Error, ErrorKind, Result,
    children::{
        desired::Desired,
        plan::{self, Need},
        ready,
    },
    internal::client::{ResourceClient, Shape},
};

/// A member of an earlier stage.
pub(super) struct Prerequisite {
    /// Its position in the set.
    pub position: usize,
    pub progress: Progress,
}

impl Run<'_> {
    /// Call it before each create or update.
    pub(super) async fn confirm_write(&mut self, all: &[Desired]) -> Result<(), Stop> {
        self.confirm_stages(all).await?;
        if !self.is_parent_confirmed {
            self.read_parent().await.map_err(Stop::Pass)?;
            self.is_parent_confirmed = true;
        }
        Ok(())
    }

    /// Call it after the children to be deleted have been observed.
    pub(super) async fn confirm_delete(&mut self) -> Result<()> {
        for input in &self.inputs {
            let api = self.shared.parents.sibling(input.endpoint.clone());
            let live = metadata(&api, input.namespace.as_deref(), &input.name).await?;
            if live.and_then(|it| it.resource_version) != input.version {
                let subject = format!("{} {:?}", input.endpoint.kind, input.name);
                return Err(out_of_date(&subject, "has changed"));
            }
        }
        // The parent comes last, since it is the likeliest to change before the delete.
        let live = self.read_parent().await?;
        if live.labels != self.seen.labels || live.annotations != self.seen.annotations {
            let why = "has other labels or annotations";
            return Err(out_of_date(&self.parent_subject(), why));
        }
        Ok(())
    }

    /// The first child of an earlier stage that is not ready, as far as is known.
    pub(super) fn unready(&self, all: &[Desired]) -> Option<String> {
        let mut earlier = self.prerequisites.iter();
        let first = earlier.find(|it| it.progress < Progress::SeemsReady)?;
        Some(self.subject(&all[first.position]))
    }

    /// A cache may still show a child as ready from before we last changed it.
    async fn confirm_stages(&mut self, all: &[Desired]) -> Result<(), Stop> {
        if let Some(subject) = self.unready(all) {
            return Err(Stop::Waiting(subject));
        }
        for index in 0..self.prerequisites.len() {
            let Prerequisite { position, progress } = self.prerequisites[index];
            if progress == Progress::Ready {
                continue;
            }
            if !self.is_ready_live(&all[position]).await? {
                self.prerequisites[index].progress = Progress::InPlace;
                return Err(Stop::Waiting(self.subject(&all[position])));
            }
            self.prerequisites[index].progress = Progress::Ready;
        }
        Ok(())
    }

    async fn is_ready_live(&mut self, member: &Desired) -> Result<bool> {
        let live = match member.count {
            Some(_) => self.list_replicas(member).await?,
            None => Vec::from_iter(self.read_child(member, &member.name).await?),
        };
        let kind = &self.cache(member.kind).kind;
        let ready = live.iter().filter(|child| {
            self.need(member, child) == Need::Nothing && ready::is_ready(kind, member, child)
        });
        Ok(ready.count() >= member.count.unwrap_or(1))
    }

    /// The live parent, if the desired set can have been computed from it.
    async fn read_parent(&self) -> Result<ObjectMeta> {
        let name = &self.parent.reference.name;
        let live = metadata(&self.shared.parents, self.parent.namespace, name).await;
        let live = live.map_err(|error| error.also_missing(self.shared.parent_access.clone()))?;
        let why = match live {
            None => "is gone",
            Some(live) if live.uid != self.seen.uid => "has been replaced",
            Some(live) if live.deletion_timestamp.is_some() => "is terminating",
            Some(live) if plan::has_same_spec(&live, self.seen) => return Ok(live),
            Some(_) => "has changed",
        };
        Err(out_of_date(&self.parent_subject(), why))
    }
}

async fn metadata(
    api: &ResourceClient,
    namespace: Option<&str>,
    name: &str,
) -> Result<Option<ObjectMeta>> {
    let found: Option<DynamicObject> = api.get(namespace, name, Shape::Metadata).await?;
    Ok(found.map(|object| object.metadata))
}

fn out_of_date(subject: &str, why: &str) -> Error {
    let message = format!("the desired children are out of date: {subject} {why}");
    Error::new(ErrorKind::Conflict, message)
}
