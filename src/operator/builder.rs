//! Sets up an operator.

use std::{fmt, sync::Arc};

use kube_client::Client;
use tokio::sync::watch;

use super::Operator;
use crate::{
    Context, Error, ReadinessGate,
    context::{ContextSettings, Inventory},
    gate::Readiness,
    internal::{informer::namespace_set, names},
    leadership::{Leadership, LeadershipBuilder},
    probes::Listener,
};

/// Sets up an [`Operator`].
#[must_use = "call build()"]
pub struct OperatorBuilder {
    client: Client,
    name: String,
    namespaces: Option<Vec<String>>,
    lease: LeaseChoice,
    probes: Option<String>,
    dry_run: bool,
}

#[derive(Debug)]
enum LeaseChoice {
    Default,
    Own(Box<LeadershipBuilder>),
    None,
}

impl OperatorBuilder {
    pub(super) fn new(client: Client, name: String) -> Self {
        Self {
            client,
            name,
            namespaces: None,
            lease: LeaseChoice::Default,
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

    /// Names the Lease that a replica must hold in order to reconcile and write. Give each shard its own.
    ///
    /// The default Lease has the operator's name, and is in the client's default namespace, which in a
    /// pod is the pod's own.
    pub fn lease(self, namespace: impl Into<String>, name: impl Into<String>) -> Self {
        let lease = Leadership::builder(self.client.clone(), namespace, name);
        self.lease_with(lease)
    }

    /// As [`lease`](Self::lease), with timings or an identity of your own.
    pub fn lease_with(mut self, lease: LeadershipBuilder) -> Self {
        self.lease = LeaseChoice::Own(Box::new(lease));
        self
    }

    /// Takes no Lease. Two replicas then work at once, as they do during every rolling update, and if their versions
    /// want different children, each replica deletes the other's children.
    pub fn without_lease(mut self) -> Self {
        self.lease = LeaseChoice::None;
        self
    }

    /// Serves `/readyz` and `/livez` on this address, such as `0.0.0.0:8081`. [`build`](Self::build) binds the address,
    /// and [`run`](Operator::run) answers.
    ///
    /// With the feature `metrics` it serves `/metrics` too, and [`build`](Self::build) installs a Prometheus recorder
    /// for the whole process. To keep a recorder of your own, install it before that.
    pub fn probes(mut self, address: impl Into<String>) -> Self {
        self.probes = Some(address.into());
        self
    }

    /// Changes nothing, and reports what would change. The operator's pieces send no write, and so need only the
    /// permissions to read. Your own writes on its [`client`](Operator::client) become server-side dry runs, and a
    /// request that has no dry run, such as an exec, is rejected. A finalizer's cleanup does not run, and no Lease is
    /// taken, since that would keep a real replica from its work.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
    }

    /// Makes the operator, and starts the campaign for its Lease. It also raises the process's soft limit on
    /// open files to the hard limit, since each watch takes a socket. Bad input is an error of
    /// [`run`](Operator::run) and of [`manifest`](Operator::manifest).
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as making any kube client does.
    pub fn build(self) -> Operator {
        let scope = self.namespaces.clone().map(namespace_set).transpose();
        let invalid = names::owner(&self.name).and(scope).err();
        let has_default_lease = matches!(self.lease, LeaseChoice::Default);
        let lease = match self.lease {
            LeaseChoice::Default => {
                // The operator's name is a label value, which allows more than the name of a Lease does.
                let words = self
                    .name
                    .split('.')
                    .map(|it| it.replace('_', "-").trim_matches('-').to_lowercase());
                let name = words
                    .filter(|it| !it.is_empty())
                    .collect::<Vec<_>>()
                    .join(".");
                Some(Leadership::builder(
                    self.client.clone(),
                    self.client.default_namespace(),
                    name,
                ))
            }
            LeaseChoice::Own(lease) => Some(*lease),
            LeaseChoice::None => None,
        };

        #[cfg(feature = "metrics")]
        if self.probes.is_some() {
            crate::probes::prometheus::install();
        }
        let inventory = Arc::new(Inventory::default());
        #[cfg(unix)]
        {
            super::open_files::raise_limit();
            inventory.check("open-files", super::open_files::OpenFiles);
        }
        // Once the caches have started, their watches may take the last file descriptor.
        let probes = self.probes.map(Listener::bind).transpose();
        let settings = ContextSettings {
            name: Some(self.name.clone()),
            namespaces: self.namespaces,
            is_dry_run: self.dry_run,
            inventory: Arc::downgrade(&inventory),
        };
        let mut context = Context::new(self.client, settings);
        let lease = lease.filter(|_| !self.dry_run && invalid.is_none());
        if let Some(error) = &invalid {
            context = context.with_gate(Closed(error.clone()));
        }
        let leadership = lease.map(|lease| lease.within(context.clone()).start());
        if let Some(leadership) = &leadership {
            inventory.check("lease", leadership.clone());
            context = context.with_gate(leadership.clone());
        }
        Operator {
            name: self.name,
            client: context.client(),
            context,
            leadership,
            has_default_lease,
            probes,
            inventory,
            drivers: Default::default(),
            shutdown: watch::Sender::new(false),
            invalid,
        }
    }
}

/// The gate of an operator that was built from bad input. Such an operator takes no Lease, so nothing may write.
struct Closed(Error);

impl ReadinessGate for Closed {
    fn readiness(&self) -> Readiness {
        Readiness::failed(self.0.clone())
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
