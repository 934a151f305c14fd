use std::{collections::BTreeMap, fmt};

use kube_client::{Resource, ResourceExt};

use super::{
    KeySource, Projectable,
    content::{Content, Item, MAX_SIZE, size},
    marks::{MARKS, OWNER},
};
use crate::{Error, Result, internal::names};

/// What a ConfigMap or Secret should hold, and on whose behalf. A bare object converts into one.
#[derive(Clone)]
#[must_use]
pub struct Desired<K> {
    object: K,
    generation: Option<i64>,
    fallbacks: BTreeMap<String, Vec<u8>>,
    invalid: Option<Error>,
}

/// A [`Desired`] that has been checked.
pub(super) struct Wish<K> {
    pub object: K,
    pub source: KeySource,
    pub content: Content,
    pub fallbacks: Content,
    pub generation: Option<i64>,
    /// The UID of the object's controller.
    pub controller: Option<String>,
}

impl<K: Projectable> Desired<K> {
    /// The object, with its namespace and name. Its labels, annotations and owner references are
    /// added to the stored object's, and never removed.
    pub fn new(object: K) -> Self {
        Self {
            object,
            generation: None,
            fallbacks: BTreeMap::new(),
            invalid: None,
        }
    }

    /// Makes `owner` the object's controller, and takes its [`generation`](Self::generation). Pass
    /// the owner as it was read from the cluster. A reference that someone has removed, as a delete
    /// with `--cascade=orphan` does, is not put back.
    pub fn owned_by(mut self, owner: &impl Resource<DynamicType = ()>) -> Self {
        match owner.controller_owner_ref(&()) {
            Some(reference) => {
                self.object
                    .owner_references_mut()
                    .retain(|it| it.uid != reference.uid);
                self.object.owner_references_mut().push(reference);
            }
            None => self.invalid = Some(Error::invalid("invalid owner: it has no name or no UID")),
        }
        Self {
            generation: owner.meta().generation,
            ..self
        }
    }

    /// The generation of whatever this was derived from. It is stored on the object, and a later
    /// call with an older one changes nothing, so a stale reconcile cannot undo a newer one. The count
    /// starts over only with a new [controller](Self::owned_by); without one it must never go back.
    pub fn generation(mut self, generation: i64) -> Self {
        self.generation = Some(generation);
        self
    }

    /// A value for a key that is not desired, to be put in only if pods require the key and the
    /// object lacks it. That thaws their volumes. The key goes again after its last user.
    pub fn fallback(mut self, key: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.fallbacks.insert(key.into(), value.into());
        self
    }

    pub(super) fn check(self) -> Result<Wish<K>> {
        let Self {
            object,
            generation,
            fallbacks,
            invalid,
        } = self;
        invalid.map_or(Ok(()), Err)?;
        let source = KeySource::new::<K>(
            object.namespace().unwrap_or_default(),
            object.meta().name.clone().unwrap_or_default(),
        )?;
        let refuse = |why: &str| Err(Error::invalid(format!("invalid {source}: {why}")));
        let content = object.content()?;
        content
            .keys()
            .chain(fallbacks.keys())
            .try_for_each(|key| names::key(key))?;
        if size(&content) > MAX_SIZE {
            return refuse(&format!(
                "its values take {} bytes, over the limit of 1 MiB",
                size(&content)
            ));
        }
        if object.is_immutable() {
            return refuse("it is immutable, so its keys could never change");
        }
        if object.labels().contains_key(OWNER) || object.annotations().contains_key(MARKS) {
            return refuse(
                "it carries the projector's own marks; build it anew rather than from the stored object",
            );
        }
        let item = |bytes: Vec<u8>| Item {
            binary: K::KIND_NAME == "ConfigMap" && str::from_utf8(&bytes).is_err(),
            bytes,
        };
        let fallbacks = fallbacks
            .into_iter()
            .map(|(key, bytes)| (key, item(bytes)))
            .collect();
        Ok(Wish {
            controller: controller_of(&object).map(|it| it.uid.clone()),
            object,
            source,
            content,
            fallbacks,
            generation,
        })
    }
}

pub(super) fn controller_of(
    object: &impl Resource,
) -> Option<&k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference> {
    object
        .owner_references()
        .iter()
        .find(|it| it.controller == Some(true))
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
