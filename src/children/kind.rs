//! A kind of child, and what may be done to its objects.

use std::any::TypeId;

use kube_client::{core::ApiResource, discovery::Scope};

use crate::{
    cache::{Object, is_cluster_scoped},
    internal::{client::Endpoint, kinds},
};

/// A kind of child with its options, for [`kind_with`](super::ChildrenBuilder::kind_with).
///
/// ```
/// # use k8s_openapi::api::batch::v1::Job;
/// let jobs = kube_steady::children::Kind::of::<Job>().recreate(true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Kind {
    pub(super) endpoint: Endpoint,
    /// It recognizes a child whose type does not serialize its kind.
    pub(super) type_id: Option<TypeId>,
    pub(super) is_namespaced: bool,
    pub(super) may_prune: bool,
    pub(super) may_recreate: bool,
    pub(super) may_adopt: bool,
}

impl Kind {
    /// A static kind.
    pub fn of<K: Object<DynamicType = ()>>() -> Self {
        let is_namespaced = !is_cluster_scoped::<K>();
        Self {
            type_id: Some(TypeId::of::<K>()),
            ..Self::new(Endpoint::of::<K>(&()), is_namespaced)
        }
    }

    /// A kind that is known only at run time. Its children are `DynamicObject`s that name their type.
    pub fn dynamic(resource: &ApiResource, scope: Scope) -> Self {
        let endpoint = Endpoint::new(
            &resource.group,
            &resource.version,
            &resource.plural,
            &resource.kind,
        );
        Self::new(endpoint, scope == Scope::Namespaced)
    }

    fn new(endpoint: Endpoint, is_namespaced: bool) -> Self {
        Self {
            may_prune: !kinds::is_protected(&endpoint.group, &endpoint.kind),
            endpoint,
            type_id: None,
            is_namespaced,
            may_recreate: false,
            may_adopt: false,
        }
    }

    /// Whether a child that is no longer desired is deleted, or only reported as
    /// [`Protected`](crate::Reason::Protected). The default is to delete every kind but Namespaces,
    /// PersistentVolumes, their claims and CRDs.
    ///
    /// A child with the annotation `kube-steady/keep` is never deleted.
    pub fn prune(mut self, prune: bool) -> Self {
        self.may_prune = prune;
        self
    }

    /// Deletes a child and makes it again when it differs in an immutable field, once a dry run has
    /// shown that the new one is valid. In between there is none. By default, and for a child that
    /// may not be [pruned](Self::prune), it is only reported as [`Immutable`](crate::Reason::Immutable).
    ///
    /// Replicas are replaced one at a time, each once all the new ones are ready.
    pub fn recreate(mut self, recreate: bool) -> Self {
        self.may_recreate = recreate;
        self
    }

    /// Takes over an object that has a desired name and no controller. It is then pruned like any
    /// other child. By default it is left alone, as [`NameTaken`](crate::Reason::NameTaken).
    pub fn adopt(mut self, adopt: bool) -> Self {
        self.may_adopt = adopt;
        self
    }

    pub(super) fn is(&self, api_version: &str, kind: &str) -> bool {
        self.endpoint.kind == kind && self.endpoint.api_version() == api_version
    }

    pub(super) fn is_secret(&self) -> bool {
        self.is("v1", "Secret")
    }

    /// How one of its objects reads in a report.
    pub(super) fn subject(&self, namespace: Option<&str>, name: &str) -> String {
        let kind = &self.endpoint.kind;
        match namespace {
            Some(namespace) => format!("{kind} {namespace}/{name}"),
            None => format!("{kind} {name}"),
        }
    }
}

pub(super) fn undeclared(api_version: &str, kind: &str) -> String {
    format!("the kind {kind} of {api_version} was not declared; add it with kind()")
}
