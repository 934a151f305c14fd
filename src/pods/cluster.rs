//! The watch and the live reads behind an inventory, whatever its kind.

use std::{fmt, sync::Arc};

use futures::{Stream, StreamExt, future};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{GroupKind, Identity, PodRef, Presence, Sighting, departed::Departed};
use crate::{
    ErrorKind, Result,
    internal::{
        client::{Query, ResourceClient, Shape, UNFINISHED},
        informer::Informer,
        json::cursor::{Stop, decode_metadata},
    },
};

/// The field selector for pods that have Succeeded or Failed. A selector has no "or".
const FINISHED: &str = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown";

/// An inventory's link to its API server. Through it a reaper learns the kind of the owners, hears
/// of those that leave, and finds out which cluster it is in.
///
/// It is opaque. See [`PodInventory::cluster`](super::PodInventory::cluster).
#[derive(Clone)]
pub struct ClusterHandle {
    pub(crate) kind: GroupKind,
    pub(crate) identity: Arc<Identity>,
    pub(super) informer: Informer<Departed>,
    pub(super) api: ResourceClient,
    /// `None` for a kind that is known only at run time.
    pub(super) is_namespaced: Option<bool>,
    /// It is false for every kind but pods.
    pub(super) finished_is_gone: bool,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    status: Value,
}

#[derive(Deserialize)]
struct Metadata {
    uid: String,
    annotations: Option<Annotations>,
}

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<IgnoredAny>,
}

impl ClusterHandle {
    pub(super) async fn lookup(&self, owner: &PodRef) -> Result<Presence> {
        match self.informer.check_scope(owner.namespace()) {
            Ok(()) if self.fits_the_kind(owner) => {}
            Err(error) if error.kind() != ErrorKind::OutOfScope => return Err(error),
            _ => return Ok(Presence::OutOfScope),
        }
        self.identity.check_pin().await?;
        // The phase is not in the metadata, and a `get` takes no field selector.
        let shape = if self.finished_is_gone {
            Shape::Whole
        } else {
            Shape::Metadata
        };
        let namespace = owner.namespace_if_any();
        let Some(found) = self
            .api
            .get::<Object>(namespace, owner.name(), shape)
            .await?
        else {
            return Ok(Presence::Absent);
        };
        let has_finished = matches!(found.status["phase"].as_str(), Some("Succeeded" | "Failed"));
        let found = owner.clone().with_uid(self.lasting_uid(found.metadata));
        if self.finished_is_gone && has_finished && !is_mirror(&found) {
            return Ok(Presence::Absent);
        }
        Ok(Presence::Present(found))
    }

    pub(super) async fn list(&self, namespace: &str) -> Result<Vec<PodRef>> {
        if !self.finished_is_gone {
            return self.list_matching(namespace, "").await;
        }
        // A static pod can start again. The finished ones are read first, so that a pod which does
        // so between the two lists is in both, rather than in neither.
        let mut pods = self.list_finished(namespace).await?;
        pods.retain(is_mirror);
        let unfinished = self.list_matching(namespace, UNFINISHED).await?;
        pods.retain(|pod| unfinished.iter().all(|it| it.name() != pod.name()));
        pods.extend(unfinished);
        Ok(pods)
    }

    /// The pods that are still in the cluster, but count as gone because they have finished.
    pub(crate) async fn list_finished(&self, namespace: &str) -> Result<Vec<PodRef>> {
        if !self.finished_is_gone {
            return Ok(Vec::new());
        }
        self.list_matching(namespace, FINISHED).await
    }

    /// It applies no label selector, since it must also find what the cache leaves out.
    async fn list_matching(&self, namespace: &str, fields: &str) -> Result<Vec<PodRef>> {
        self.informer.check_scope(namespace)?;
        self.identity.check_pin().await?;
        let query = Query {
            labels: String::new(),
            fields: fields.into(),
            shape: Shape::Metadata,
        };
        let scope = Some(namespace).filter(|it| !it.is_empty());
        let listed = self.api.list_as(scope, &query, |cursor| {
            let (meta, json) = cursor.object()?;
            if meta.namespace != namespace {
                return Err(Stop::Bad("an object is in another namespace".into()));
            }
            let uid = self.lasting_uid(decode_metadata(json)?);
            let owner = self.kind.reference(namespace, &meta.name);
            Ok(owner.map(|owner| owner.with_uid(uid)))
        });
        // One impossible name fails the whole list, since a short list would pass for absence.
        listed.await?.into_iter().collect()
    }

    pub(super) fn cached(&self, owner: &PodRef) -> Sighting {
        let table = self.informer.peek();
        match table.get(owner.namespace(), owner.name()) {
            Some(Ok(uid)) if owner.accepts(Some(uid)) => Sighting::Present,
            _ if !self.informer.covers(owner.namespace()) => Sighting::OutOfScope,
            _ if !self.fits_the_kind(owner) => Sighting::OutOfScope,
            _ if table.handler.contains(owner) => Sighting::Departed,
            _ => Sighting::Unknown,
        }
    }

    pub(crate) fn departures(&self) -> impl Stream<Item = PodRef> + Send + Unpin + use<> {
        let kind = self.kind.clone();
        self.informer.subscribe(false).filter_map(move |delta| {
            let departed = match &delta.before {
                // The same UID before and after means that the object was only updated.
                Some(uid) if delta.after.as_ref() != Some(uid) => {
                    let owner = kind.reference(&delta.key.namespace, &delta.key.name);
                    owner.ok().map(|owner| owner.with_uid(&**uid))
                }
                _ => None,
            };
            future::ready(departed)
        })
    }

    /// Whether `owner` has a namespace exactly if the kind does. Otherwise it would look gone.
    fn fits_the_kind(&self, owner: &PodRef) -> bool {
        let has_namespace = owner.namespace_if_any().is_some();
        self.is_namespaced.is_none_or(|it| it == has_namespace)
    }

    /// It is empty for a mirror pod, which gets a new UID while its static pod keeps running.
    fn lasting_uid(&self, metadata: Metadata) -> String {
        match metadata.annotations.and_then(|it| it.mirror) {
            Some(_) if self.kind.is_pod() => String::new(),
            _ => metadata.uid,
        }
    }
}

/// Whether a pod that a live read has found is a mirror pod. Only those are given with no UID.
fn is_mirror(found: &PodRef) -> bool {
    found.uid().is_none()
}

impl fmt::Debug for ClusterHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterHandle")
            .field("kind", &self.kind)
            .finish_non_exhaustive()
    }
}
