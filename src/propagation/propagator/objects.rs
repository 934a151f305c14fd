//! What an object is to a propagator, and whether a copy is up to date. This module sends no
//! request.

use std::sync::Arc;

use kube_client::{ResourceExt, core::NamespaceScope};
use serde::Serialize;
use serde_json::json;

use super::Propagator;
use crate::{
    Result,
    cache::Object,
    internal::{annotations, informer::Key, kinds, names},
    propagation::{
        Rule,
        annotation::{PropagationAnnotation, has_propagator_metadata},
        desired::DesiredCopy,
    },
};

/// What an object is to this propagator.
pub(super) enum Relation {
    /// An object that may be copied.
    Source,
    /// Our own copy, or an earlier controller's that is to be adopted.
    Copy(PropagationAnnotation),
    /// Another propagator's copy, or a user's clone of one.
    Foreign,
}

/// The version of a copy that we wrote, and what we wrote it from.
pub(super) struct LastCopyWrite {
    resource_version: Option<String>,
    desired: Arc<DesiredCopy>,
}

impl<K: Object<Scope: NamespaceScope> + Serialize, R: Rule<K>> Propagator<K, R> {
    pub(super) fn relation(&self, object: &K) -> Relation {
        if has_propagator_metadata(object) {
            return PropagationAnnotation::of(object, &self.owner)
                .map_or(Relation::Foreign, Relation::Copy);
        }
        let Some(origin) = self.adopt.as_ref().and_then(|origin_of| origin_of(object)) else {
            return Relation::Source;
        };
        // A copy whose source cannot be looked up is not adopted, or it would be deleted as an
        // orphan.
        if names::namespace(&origin).is_err() || origin == namespace_of(object) {
            return Relation::Foreign;
        }
        Relation::Copy(PropagationAnnotation::for_adoption(origin))
    }

    pub(super) fn is_source(&self, object: &K) -> bool {
        matches!(self.relation(object), Relation::Source)
    }

    /// Whether `source` belongs to Kubernetes or Helm, and is not copied unless the user asks.
    pub(super) fn leaves_out(&self, source: &K) -> bool {
        let endpoint = self.endpoint();
        if self.copies_system_objects || !endpoint.group.is_empty() {
            return false;
        }
        let is_helm_release = source.labels().get("owner").is_some_and(|it| it == "helm")
            && source.name_any().starts_with("sh.helm.release.");
        match &*endpoint.resource {
            // The server requires this annotation of every service account token.
            "secrets" => {
                is_helm_release
                    || (source
                        .annotations()
                        .contains_key("kubernetes.io/service-account.name")
                        && json!(source)["type"] == "kubernetes.io/service-account-token")
            }
            "configmaps" => is_helm_release || source.name_any() == "kube-root-ca.crt",
            _ => false,
        }
    }

    /// Why `copy` is protected from deletion, or `None` if it may be deleted.
    pub(super) fn protection(&self, copy: &K) -> Option<String> {
        annotations::protection(
            copy.annotations()
                .get(annotations::KEEP_ANNOTATION)
                .map(String::as_str),
            self.may_prune,
        )
    }

    pub(super) fn desired_copy(&self, source: &K) -> Result<Arc<DesiredCopy>> {
        // The origin is taken first, since the transform may change the metadata.
        let origin = namespace_of(source);
        let endpoint = self.endpoint();
        let mut yielded = self.yielded.clone();
        for pointer in kinds::assigned_fields(&endpoint.group, &endpoint.kind, || json!(source)) {
            Arc::make_mut(&mut yielded).add(pointer)?;
        }
        let is_secret = endpoint.is_secrets();
        let desired = match &self.transform {
            Some(transform) => {
                let mut transformed = source.clone();
                transform(&mut transformed);
                DesiredCopy::of(&transformed, origin, yielded, is_secret)?
            }
            None => DesiredCopy::of(source, origin, yielded, is_secret)?,
        };
        Ok(Arc::new(desired))
    }

    /// Whether `copy`, which is stored under `key`, needs no write.
    pub(super) fn is_current(
        &self,
        key: &Key,
        desired: &DesiredCopy,
        copy: &K,
        annotation: &PropagationAnnotation,
    ) -> Result<bool> {
        if annotation.is_for_adoption() {
            return Ok(false);
        }
        if desired.matches(copy, annotation)? {
            return Ok(true);
        }
        let last_writes = self.last_writes.lock();
        Ok(last_writes.get(key).is_some_and(|write| {
            write.resource_version == copy.meta().resource_version && *write.desired == *desired
        }))
    }

    /// Remembers this version of `copy` as up to date, however it differs from `desired`.
    pub(super) fn remember_write(&self, key: &Key, desired: &Arc<DesiredCopy>, copy: &K) {
        let write = LastCopyWrite {
            resource_version: copy.resource_version(),
            desired: desired.clone(),
        };
        self.last_writes.lock().insert(key.clone(), write);
    }
}

pub(super) fn namespace_of(object: &impl Object) -> &str {
    object.meta().namespace.as_deref().unwrap_or_default()
}

pub(super) fn key_of(object: &impl Object) -> Key {
    let name = object.meta().name.as_deref().unwrap_or_default();
    Key::new(namespace_of(object), name)
}
