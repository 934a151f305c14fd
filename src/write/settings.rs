//! What `Writer`, `StatusWriter` and `Finalizer` have in common.

use std::sync::Arc;

use super::step::WriteStep;
use crate::{
    Access, Context,
    cache::{Object, is_cluster_scoped},
    context::Permissions,
    gate::Controls,
    internal::client::{Endpoint, ResourceClient},
};

#[derive(Clone)]
pub(super) struct WriteSettings {
    pub api: ResourceClient,
    pub controls: Controls,
    /// `None` stands for the whole cluster.
    pub namespaces: Option<Vec<String>>,
    /// What the piece has added to its operator's permissions.
    declared: Arc<Permissions>,
}

impl WriteSettings {
    pub(super) fn new<K: Object>(context: Context, dyntype: &K::DynamicType) -> Self {
        let namespaces = context.namespaces().filter(|_| !is_cluster_scoped::<K>());
        Self {
            api: ResourceClient::new(&context, Endpoint::of::<K>(dyntype)),
            namespaces: namespaces.map(<[String]>::to_vec),
            controls: Controls::of([context]),
            declared: Arc::default(),
        }
    }

    pub(super) fn step(&self) -> WriteStep<'_> {
        WriteStep::new(&self.api, &self.controls)
    }

    pub(super) fn set_namespaces(
        &mut self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) {
        self.namespaces = Some(namespaces.into_iter().map(Into::into).collect());
    }

    /// Declares that the piece needs `required` in each of its namespaces, and would use `recommended`.
    pub(super) fn declare(&mut self, required: &[Access], recommended: Vec<Access>) {
        let permissions = Permissions {
            required: self.scoped(required),
            recommended,
        };
        self.api.context.declare(&mut self.declared, permissions);
    }

    /// Makes the RBAC manifest in the error of a 403 grant all of `access`.
    pub(super) fn ask_together(&mut self, access: Vec<Access>) {
        self.api = self.api.clone().needing(access, false);
    }

    pub(super) fn required_access(&self) -> Vec<Access> {
        let Permissions {
            required,
            recommended,
        } = &*self.declared;
        Access::merge(required.iter().chain(recommended).cloned())
    }

    /// `access`, in each of the namespaces.
    pub(super) fn scoped(&self, access: &[Access]) -> Vec<Access> {
        access
            .iter()
            .flat_map(|it| it.in_each(self.namespaces.as_deref()))
            .collect()
    }
}
