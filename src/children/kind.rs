//! A kind of child, and what may be done to its objects.

use std::any::TypeId;

use kube_client::{core::ApiResource, discovery::Scope};

use crate::{
    cache::{Object, is_cluster_scoped},
    internal::{client::Endpoint, kinds},
};

/// The [rank](Kind::rank) of pods, workloads and custom kinds, which are written after the objects that they refer to.
const WORKLOAD_RANK: u8 = 4;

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
    /// The Rust type, which identifies a child whose JSON has no `kind`.
    pub(super) type_id: Option<TypeId>,
    pub(super) is_namespaced: bool,
    /// `None` unless the user has called [`prune`](Self::prune).
    pub(super) prune: Option<bool>,
    pub(super) may_recreate: bool,
    pub(super) may_adopt: bool,
}

impl Kind {
    /// A kind that is known at compile time.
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

    pub(super) fn new(endpoint: Endpoint, is_namespaced: bool) -> Self {
        Self {
            prune: None,
            endpoint,
            type_id: None,
            is_namespaced,
            may_recreate: false,
            may_adopt: false,
        }
    }

    /// Whether a child that is no longer desired is deleted, or only reported as
    /// [`Protected`](crate::Reason::Protected). The default is to delete everything but Namespaces,
    /// PersistentVolumes, their claims, CRDs and [create-only](super::Child::create_only) Secrets.
    ///
    /// A child with the annotation `kube-steady/keep` is never deleted.
    pub fn prune(mut self, prune: bool) -> Self {
        self.prune = Some(prune);
        self
    }

    /// Deletes a child and creates it again when it differs in an immutable field. A dry run must first show that the
    /// new object is valid. Between the delete and the create, the child does not exist. By default, and for a child
    /// that may not be [pruned](Self::prune), the difference is only reported as
    /// [`Immutable`](crate::Reason::Immutable).
    ///
    /// Yielded fields keep their values. A StatefulSet's pods and claims survive, and the new StatefulSet adopts them.
    /// Replicas are replaced one at a time, starting with the broken ones. An old replica is deleted only when all the
    /// new replicas are ready.
    pub fn recreate(mut self, recreate: bool) -> Self {
        self.may_recreate = recreate;
        self
    }

    /// Takes over an object that has a desired name and no controller. The object is then pruned like any other child.
    ///
    /// By default such an object is left alone, and reported as [`NameTaken`](crate::Reason::NameTaken). There is one
    /// exception: an object that has our label and annotation, as after a restore from a backup, is adopted unless it
    /// is create-only or protected.
    pub fn adopt(mut self, adopt: bool) -> Self {
        self.may_adopt = adopt;
        self
    }

    pub(super) fn is(&self, api_version: &str, kind: &str) -> bool {
        self.endpoint.kind == kind && self.endpoint.api_version() == api_version
    }

    pub(super) fn is_scalable(&self) -> bool {
        ["Deployment", "StatefulSet", "ReplicaSet"]
            .iter()
            .any(|it| self.endpoint.is("apps", it))
            || self.endpoint.is("", "ReplicationController")
    }

    pub(super) fn is_secret(&self) -> bool {
        self.is("v1", "Secret")
    }

    pub(super) fn may_prune(&self) -> bool {
        self.prune
            .unwrap_or_else(|| !kinds::is_protected(&self.endpoint.group, &self.endpoint.kind))
    }

    /// Whether pods refer to objects of this kind, and break without them.
    pub(super) fn is_used_by_pods(&self) -> bool {
        self.endpoint.group.is_empty()
            && matches!(
                &*self.endpoint.kind,
                "ConfigMap" | "Secret" | "ServiceAccount"
            )
    }

    /// Whether an object of this kind may be a pod, or hold a pod template. Any custom kind may.
    pub(super) fn may_have_pod_spec(&self) -> bool {
        self.rank() == WORKLOAD_RANK
    }

    /// The order of writes within a stage. A lower rank is written first, and the children of one rank are written
    /// concurrently.
    pub(super) fn rank(&self) -> u8 {
        let Endpoint { group, kind, .. } = &self.endpoint;
        match &**kind {
            _ if !kinds::is_built_in(group) => WORKLOAD_RANK,
            "Namespace" | "CustomResourceDefinition" => 0,
            // Kubernetes deletes a token Secret whose ServiceAccount does not exist.
            "ServiceAccount" => 1,
            "RoleBinding" | "ClusterRoleBinding" => 3,
            "Pod" | "APIService" => WORKLOAD_RANK,
            _ if kinds::pod_template(group, kind).is_some() => WORKLOAD_RANK,
            // Admission webhooks and policies can reject or change every later write.
            _ if group == "admissionregistration.k8s.io" => 5,
            _ => 2,
        }
    }

    /// The name of an object of this kind in a report, such as `Pod shop/web`.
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
