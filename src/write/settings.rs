//! What the writers of this module have in common.

use std::collections::BTreeSet;

use kube_client::{Client, api::PropagationPolicy};

use super::step::Step;
use crate::{
    Access, Error,
    cache::Object,
    internal::{
        client::{Endpoint, ResourceClient},
        pass::Controls,
    },
};

#[derive(Clone)]
pub(super) struct Settings {
    pub api: ResourceClient,
    pub controls: Controls,
    pub field_manager: Option<String>,
    pub propagation: PropagationPolicy,
    /// `None` stands for the whole cluster.
    pub namespaces: Option<BTreeSet<String>>,
}

impl Settings {
    pub(super) fn new<K: Object>(client: Client, dyntype: &K::DynamicType) -> Self {
        Self {
            api: ResourceClient::new(client, Endpoint::of::<K>(dyntype)),
            controls: Controls::default(),
            field_manager: None,
            propagation: PropagationPolicy::Background,
            namespaces: None,
        }
    }

    pub(super) fn step(&self) -> Step<'_> {
        Step {
            field_manager: self.field_manager.as_deref(),
            propagation: self.propagation.clone(),
            ..Step::new(&self.api, &self.controls)
        }
    }

    /// Adds `access` to the fix of a refusal, in the namespace where that was met.
    pub(super) fn widen(&self, error: Error, access: Access) -> Error {
        let Some(refused) = error.missing_access().first() else {
            return error;
        };
        let access = access.in_scope(refused.namespace());
        error.also_missing([access])
    }

    /// `access`, in each of the namespaces.
    pub(super) fn scoped(&self, access: &Access) -> Vec<Access> {
        match &self.namespaces {
            Some(namespaces) => namespaces
                .iter()
                .map(|namespace| access.clone().within(namespace))
                .collect(),
            None => vec![access.clone()],
        }
    }
}

/// The setters of a writer of `K` that has a field `settings`.
macro_rules! common_setters {
    () => {
        /// Adds a gate, such as [`Leadership`](crate::leadership::Leadership) or a cache. It is
        /// checked just before every write, and a write is given up when the gate's lease runs out.
        #[must_use]
        pub fn gate(mut self, gate: impl $crate::ReadinessGate + 'static) -> Self {
            self.settings.controls.gate = self.settings.controls.gate.with(gate);
            self
        }

        /// Reads and checks the gates as usual, but sends no write.
        #[must_use]
        pub fn dry_run(mut self, dry_run: bool) -> Self {
            self.settings.controls.dry_run = dry_run;
            self
        }

        /// How long one request may take: 15 s by default.
        #[must_use]
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.api.timeout = timeout;
            self
        }

        /// The namespaces that [`required_access`](Self::required_access) names. The default is the
        /// whole cluster. It is RBAC that keeps a write from going elsewhere.
        #[must_use]
        pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self
        where
            K::Scope: kube_client::core::NamespaceScope,
        {
            self.settings.namespaces = Some(namespaces.into_iter().map(Into::into).collect());
            self
        }

        /// As `namespaces`, for a caller that knows the kind's scope only at run time.
        #[cfg(feature = "operator")]
        pub(crate) fn within(mut self, namespaces: Option<&[String]>) -> Self {
            self.settings.namespaces = namespaces.map(|it| it.iter().cloned().collect());
            self
        }
    };
}
pub(super) use common_setters;
