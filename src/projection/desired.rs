//! What the caller asks of the projector, and the checks that need no request.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube_client::{Resource, ResourceExt};

use super::{
    KeySource, Projectable,
    annotation::{OWNER_LABEL, PROJECTION_ANNOTATION},
    content::KeyMap,
    limits,
};
use crate::{
    Error, Result,
    internal::{client::Endpoint, names, owners},
};

/// What a ConfigMap or Secret should hold, and which object owns it. A bare ConfigMap or Secret
/// converts into a `Desired`.
#[derive(Clone)]
#[must_use]
pub struct Desired<K> {
    object: K,
    owner: Option<ObservedOwner>,
    generation: Option<i64>,
    fallbacks: BTreeMap<String, Vec<u8>>,
    /// The error from a setter that was given bad input. The pass returns this error.
    invalid: Option<Error>,
}

/// The object that was given to [`Desired::owned_by`], as the caller saw it.
#[derive(Clone)]
pub(super) struct ObservedOwner {
    pub reference: OwnerReference,
    pub endpoint: Endpoint,
    pub namespace: Option<String>,
    pub resource_version: String,
}

/// A [`Desired`] that has passed every check.
pub(super) struct ValidDesired<K> {
    pub object: K,
    pub source: KeySource,
    pub content: KeyMap,
    pub fallbacks: KeyMap,
    pub generation: Option<i64>,
    pub owner: Option<ObservedOwner>,
}

impl<K: Projectable> Desired<K> {
    /// The desired object, which must have a namespace and a name. Its labels, annotations and
    /// owner references are added to those of the stored object. A label or annotation that was
    /// desired earlier, and no longer is, is removed. Labels and annotations that others have set
    /// always stay.
    pub fn new(object: K) -> Self {
        Self {
            object,
            owner: None,
            generation: None,
            fallbacks: BTreeMap::new(),
            invalid: None,
        }
    }

    /// Makes `owner` the object's controller, and uses the owner's generation as the
    /// [`generation`](Self::generation). Pass the owner as it was read from the cluster. If someone
    /// removes the owner reference, as a delete with `--cascade=orphan` does, the projector does
    /// not put it back.
    ///
    /// Before each removal of keys, the projector reads the owner from the API server, which needs
    /// the verb `list` on the owner's kind. If the owner has changed since you read it, the removal
    /// is [`Deferred`](crate::Reason::Deferred).
    ///
    /// The owner must be cluster-scoped or in the object's namespace, or the garbage collector
    /// would delete the object. With any other owner, the pass is
    /// [`Invalid`](crate::ErrorKind::Invalid).
    #[doc(alias = "SetControllerReference")]
    #[doc(alias = "ownerReferences")]
    pub fn owned_by<O: Resource<DynamicType = ()>>(mut self, owner: &O) -> Self {
        self.generation = owner.meta().generation;
        match self.reference_to(owner) {
            Ok(reference) => {
                let references = self.object.owner_references_mut();
                references.retain(|other| !owners::is_same_owner(other, &reference));
                references.push(reference.clone());
                self.owner = Some(ObservedOwner {
                    reference,
                    endpoint: Endpoint::of::<O>(&()),
                    namespace: owner.namespace().filter(|it| !it.is_empty()),
                    resource_version: owner.resource_version().unwrap_or_default(),
                });
            }
            Err(error) => self.invalid = Some(error),
        }
        self
    }

    /// The generation of the resource that the desired object was derived from. The generation is
    /// stored on the object, and a later call with an older generation changes nothing. So a stale
    /// reconcile cannot undo a newer reconcile.
    ///
    /// The stored generation is reset only when the object gets a new [controller](Self::owned_by).
    /// Without a controller, your generation must never decrease.
    pub fn generation(mut self, generation: i64) -> Self {
        self.generation = Some(generation);
        self
    }

    /// A value for a key that is not desired. The projector adds the key only if pods require it
    /// and the object lacks it, so that their volumes update again. The key is removed again once
    /// nothing uses it.
    ///
    /// A Secret takes the bytes as they are. In a ConfigMap, valid UTF-8 goes into `data`. Any
    /// other bytes go into `binaryData`, which a volume shows and an environment variable does not.
    #[doc(alias = "default")]
    pub fn fallback(mut self, key: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.fallbacks.insert(key.into(), value.into());
        self
    }

    fn reference_to(&self, owner: &impl Resource<DynamicType = ()>) -> Result<OwnerReference> {
        let reference = owner
            .controller_owner_ref(&())
            .filter(|_| owner.resource_version().is_some());
        let reference = reference.ok_or_else(|| {
            Error::invalid(
                "invalid owner: it lacks a name, a UID or a resourceVersion; pass it as it was \
                 read from the cluster",
            )
        })?;
        // The server gives a namespace to every namespaced object, and to no other.
        let owner_namespace = owner.namespace().filter(|it| !it.is_empty());
        let namespace = self.object.namespace().unwrap_or_default();
        if !owners::can_own(owner_namespace.as_deref(), Some(&namespace)) {
            return Err(Error::invalid(format!(
                "invalid owner {} {}/{}: it must be cluster-scoped or in the namespace \
                 {namespace:?}, or the garbage collector would delete the {}",
                reference.kind,
                owner_namespace.unwrap_or_default(),
                reference.name,
                K::KIND_NAME,
            )));
        }
        Ok(reference)
    }

    pub(super) fn validate(self) -> Result<ValidDesired<K>> {
        let object = self.object;
        let namespace = object.namespace().unwrap_or_default();
        let name = object.meta().name.clone().unwrap_or_default();
        let source = KeySource::new::<K>(namespace, name)?;
        if let Some(error) = self.invalid {
            return Err(error);
        }

        let content = object.content()?;
        for key in content.keys().chain(self.fallbacks.keys()) {
            names::key(key)?;
        }
        let invalid = |why: &str| Error::invalid(format!("invalid {source}: {why}"));
        limits::check_desired(&object, &content).map_err(|why| invalid(&why))?;
        if object.is_immutable() {
            return Err(invalid("it is immutable, so its keys could never change"));
        }
        if object.labels().contains_key(OWNER_LABEL)
            || object.annotations().contains_key(PROJECTION_ANNOTATION)
        {
            return Err(invalid(
                "it has the projector's own label or annotation; build the desired object from \
                 scratch, not from the stored object",
            ));
        }

        let fallbacks = self
            .fallbacks
            .into_iter()
            .map(|(key, bytes)| (key, K::fallback_value(bytes)))
            .collect();
        Ok(ValidDesired {
            object,
            source,
            content,
            fallbacks,
            generation: self.generation,
            owner: self.owner,
        })
    }
}

impl<K: Resource> ValidDesired<K> {
    /// The desired controller, whether `owned_by` or the caller put its reference on the object.
    pub(super) fn controller(&self) -> Option<&OwnerReference> {
        owners::controller_of(self.object.meta())
    }
}

impl<K: Projectable> From<K> for Desired<K> {
    fn from(object: K) -> Self {
        Self::new(object)
    }
}

/// Leaves out the values, which may be secret.
impl<K: Projectable> fmt::Debug for Desired<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Desired")
            .field("name", &self.object.meta().name)
            .field("generation", &self.generation)
            .finish_non_exhaustive()
    }
}
