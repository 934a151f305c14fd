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

/// An inventory's link to its API server. A reaper uses the handle to learn the kind of the owners,
/// to hear when an owner is deleted, and to identify the cluster.
///
/// The handle is opaque. See [`PodInventory::cluster`](super::PodInventory::cluster).
#[derive(Clone)]
pub struct ClusterHandle {
    pub(crate) kind: GroupKind,
    pub(crate) identity: Arc<Identity>,
    pub(super) informer: Informer<Departed>,
    pub(super) api: ResourceClient,
    /// `None` for a kind that is known only at run time.
    pub(super) is_namespaced: Option<bool>,
    /// Whether a pod that has Succeeded or Failed counts as gone. Always false for other kinds.
    pub(super) finished_is_gone: bool,
}

#[derive(Deserialize)]
struct OwnerObject {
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
            .get::<OwnerObject>(namespace, owner.name(), shape)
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
        // A finished mirror pod does not count as gone, because its static pod can start again. The
        // finished pods are listed first, so that a pod which restarts between the two lists
        // appears in both, rather than in neither.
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

    /// Lists by a field selector. The cache's label selector is not applied, because a live read
    /// must also find the objects that the cache leaves out.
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
        // One invalid name fails the whole list, because an object that was left out would look
        // deleted.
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

    /// Whether `owner` has a namespace exactly when its kind is namespaced. A read of an owner that
    /// does not fit would find nothing, and so the owner would look gone.
    fn fits_the_kind(&self, owner: &PodRef) -> bool {
        let has_namespace = owner.namespace_if_any().is_some();
        self.is_namespaced.is_none_or(|it| it == has_namespace)
    }

    /// The object's UID, or an empty string for a mirror pod, which gets a new UID while its static
    /// pod keeps running.
    fn lasting_uid(&self, metadata: Metadata) -> String {
        match metadata.annotations.and_then(|it| it.mirror) {
            Some(_) if self.kind.is_pod() => String::new(),
            _ => metadata.uid,
        }
    }
}

/// Whether a pod that a live read has found is a mirror pod. Only mirror pods are returned with no
/// UID.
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
