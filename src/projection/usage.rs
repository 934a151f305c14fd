//! The trait that says who uses which keys.

use std::fmt;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::PodSpec;

use super::{KeyUse, Need, Projectable};
use crate::{
    Access, ReadinessGate, Result,
    internal::{
        forward::for_pointers,
        names,
        pod_spec::{ANY_KEY, KeyReference, Spec},
    },
};

/// One ConfigMap or Secret. Its names are always valid.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeySource {
    kind: &'static str,
    namespace: String,
    name: String,
}

impl KeySource {
    /// The object of kind `K` with this namespace and name.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for an impossible namespace or name.
    pub fn new<K: Projectable>(
        namespace: impl Into<String>,
        name: impl Into<String>,
    ) -> Result<Self> {
        let namespace = namespace.into();
        let name = name.into();
        names::namespace(&namespace)?;
        names::subdomain("name", &name)?;
        Ok(Self {
            kind: K::KIND_NAME,
            namespace,
            name,
        })
    }

    /// `ConfigMap` or `Secret`.
    pub fn kind(&self) -> &str {
        self.kind
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The uses of this object's keys by a pod spec in the same namespace, found by the rules that
    /// [`Workloads`](super::Workloads) follows. Use this to implement [`KeyUsage`] for the pod
    /// templates in your own custom resources.
    pub fn uses_by(&self, holder: &str, spec: &PodSpec) -> Vec<KeyUse> {
        match Spec::of(spec) {
            Some(spec) => self
                .uses_among(&spec.references(), || holder.into())
                .collect(),
            // A spec that cannot be read may use anything.
            None => vec![KeyUse::new(holder, ANY_KEY, Need::Volume)],
        }
    }

    /// The uses of this object among one holder's `references`. Most holders have none, so the
    /// holder's name is built only on demand.
    pub(super) fn uses_among(
        &self,
        references: &[KeyReference],
        holder: impl Fn() -> String,
    ) -> impl Iterator<Item = KeyUse> {
        let ours = references
            .iter()
            .filter(|it| it.kind == self.kind && *it.name == *self.name);
        ours.map(move |it| KeyUse::new(holder(), &*it.key, it.need))
    }
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// Knows who uses the keys of a ConfigMap or Secret. [`Workloads`](super::Workloads) knows the
/// built-in kinds; wrap it to add the templates in your own custom resources, with
/// [`KeySource::uses_by`].
///
/// # Contract
///
/// - `live` is *live and consistent*: it sees every user whose creation had been acknowledged when
///   the call began. It reads workloads before their pods, so that a use which passes from a
///   template to a pod is seen in at least one of them.
/// - A read that may be incomplete is an `Err`, never a short list.
/// - `cached` may be stale or empty. A use in `cached` keeps a key, but the lack of a use never
///   removes a key by itself. `cached` should catch up with `live`: if only `live` reports a use,
///   the key's grace period starts again and again, with a live read each time.
/// - Every future must end. Give your requests a deadline, because the pass sets none. A future may
///   be dropped at any await.
#[async_trait]
pub trait KeyUsage: ReadinessGate {
    /// Every use of the keys of `source`, read now.
    async fn live(&self, source: &KeySource) -> Result<Vec<KeyUse>>;

    /// Every use that a cache knows of, without waiting or sending a request.
    fn cached(&self, source: &KeySource) -> Result<Vec<KeyUse>>;

    /// The Kubernetes permissions that the implementation needs. A projector asks for its own
    /// permissions in the same namespaces.
    fn required_access(&self) -> Vec<Access> {
        Vec::new()
    }
}

for_pointers!(KeyUsage {
    async fn live(&self, source: &KeySource) -> Result<Vec<KeyUse>> {
        (**self).live(source).await
    }

    fn cached(&self, source: &KeySource) -> Result<Vec<KeyUse>> {
        (**self).cached(source)
    }

    fn required_access(&self) -> Vec<Access> {
        (**self).required_access()
    }
});
