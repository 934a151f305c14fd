//! Sets up an operator.

use std::fmt;

use kube_client::Client;
use tokio::sync::watch;

use super::Operator;
use crate::{
    internal::{informer::namespace_set, inventory::Inventory, names},
    leadership::{Leadership, LeadershipBuilder},
    write::Barrier,
};

/// Sets up an [`Operator`].
#[must_use = "call build()"]
pub struct OperatorBuilder {
    client: Client,
    name: String,
    namespaces: Option<Vec<String>>,
    lease: Option<LeadershipBuilder>,
    probes: Option<String>,
    dry_run: bool,
}

impl OperatorBuilder {
    pub(super) fn new(client: Client, name: String) -> Self {
        Self {
            client,
            name,
            namespaces: None,
            lease: None,
            probes: None,
            dry_run: false,
        }
    }

    /// Works only in these namespaces, so that Roles are enough for the namespaced kinds. The default
    /// is the whole cluster, and an empty set is [`Invalid`](crate::ErrorKind::Invalid).
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.namespaces = Some(namespaces.into_iter().map(Into::into).collect());
        self
    }

    /// Reconciles and writes only while holding this Lease.
    pub fn lease(self, namespace: impl Into<String>, name: impl Into<String>) -> Self {
        let lease = Leadership::builder(self.client.clone(), namespace, name);
        self.lease_with(lease)
    }

    /// As [`lease`](Self::lease), with timings or an identity of your own.
    pub fn lease_with(mut self, lease: LeadershipBuilder) -> Self {
        self.lease = Some(lease);
        self
    }

    /// Serves `/readyz` and `/livez` on this address, such as `0.0.0.0:8081`.
    pub fn probes(mut self, address: impl Into<String>) -> Self {
        self.probes = Some(address.into());
        self
    }

    /// Puts everything that is made through the operator in a dry run. It then takes no Lease, which
    /// would keep a real replica from its work. Your own calls on its client are still sent.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
    }

    /// Makes the operator, and starts the campaign for its Lease. Bad input is an error of
    /// [`run`](Operator::run) and of [`manifest`](Operator::manifest).
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as making any kube client does.
    pub fn build(self) -> Operator {
        let scope = self.namespaces.clone().map(namespace_set).transpose();
        let invalid = names::owner(&self.name).and(scope).err();
        let lease = self.lease.filter(|_| !self.dry_run && invalid.is_none());
        let leadership = lease.map(LeadershipBuilder::start);
        let inventory = Inventory::default();
        if let Some(leadership) = &leadership {
            inventory.check("lease", leadership.clone());
            // The Lease's own gate fails for a right that it lacks, and `create` may not be needed.
            inventory.recommend(leadership.required_access());
        }
        Operator {
            name: self.name,
            barrier: Barrier::new(self.client),
            namespaces: self.namespaces,
            leadership,
            probes: self.probes,
            dry_run: self.dry_run,
            inventory,
            drivers: Default::default(),
            shutdown: watch::Sender::new(false),
            invalid,
        }
    }
}

impl fmt::Debug for OperatorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OperatorBuilder")
            .field("name", &self.name)
            .field("namespaces", &self.namespaces)
            .field("lease", &self.lease)
            .finish_non_exhaustive()
    }
}
