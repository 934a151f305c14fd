//! Sets up the children of one kind of parent.

use std::{fmt, sync::Arc};

use kube_client::Client;

use super::{Children, Kind, Shared, cache::KindCache};
use crate::{
    Access, Error, Result,
    cache::{Object, is_cluster_scoped},
    gate::Gates,
    internal::{
        client::{Endpoint, ResourceClient},
        informer::{Settings, Timeouts},
        names,
        pass::{Controls, common_controls},
    },
};

/// Sets up [`Children`].
#[must_use = "nothing is watched until start()"]
pub struct ChildrenBuilder<P: Object> {
    client: Client,
    owner: String,
    dyntype: P::DynamicType,
    kinds: Vec<Kind>,
    pub(crate) settings: Settings,
    controls: Controls,
}

#[allow(
    clippy::double_must_use,
    reason = "the setters of every reconciler are shared"
)]
impl<P: Object> ChildrenBuilder<P> {
    pub(super) fn new(client: Client, owner: String, dyntype: P::DynamicType) -> Self {
        Self {
            client,
            owner,
            dyntype,
            kinds: Vec::new(),
            settings: Settings::default(),
            controls: Controls::default(),
        }
    }

    /// Declares a kind of child. Only declared kinds are watched, written and pruned, so keep
    /// declaring one that you no longer make until the old ones are gone.
    pub fn kind<K: Object<DynamicType = ()>>(self) -> Self {
        self.kind_with(Kind::of::<K>())
    }

    /// Declares a kind that has options, or is known only at run time.
    pub fn kind_with(mut self, kind: Kind) -> Self {
        self.kinds.push(kind);
        self
    }

    /// Watches namespaced children only in these namespaces, so that Roles are enough. The default
    /// is the whole cluster.
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.namespaces = Some(namespaces.into_iter().map(Into::into).collect());
        self
    }

    /// Sets the timeouts of the caches, and of each request.
    pub fn timeouts(mut self, timeouts: Timeouts) -> Self {
        self.settings.timeouts = timeouts;
        self
    }

    common_controls!();

    /// Starts a cache for each kind on the current tokio runtime, and returns at once. Bad input
    /// fails the gate and each pass with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(mut self) -> Children<P> {
        self.settings.invalid = self.check().err();
        let parent = Endpoint::of::<P>(&self.dyntype);
        let timeout = self.settings.timeouts.request;
        let start = |kind: &Kind| {
            let api = ResourceClient::new(self.client.clone(), kind.endpoint.clone());
            let settings = self.settings.clone();
            KindCache::start(kind.clone(), api.with_timeout(timeout), settings, &parent)
        };
        let kinds: Vec<KindCache> = self.kinds.iter().map(start).collect();
        let read_parents = self.where_parents_are(parent.access(&["get"]));
        let finalizers = format!("{}/finalizers", parent.resource);
        let block_deletion =
            self.where_parents_are(Access::new(&parent.group, finalizers, ["update"]));
        if let Some(inventory) = &self.settings.inventory {
            inventory.require(read_parents.clone());
            // Only clusters with the admission plugin OwnerReferencesPermissionEnforcement ask for it.
            inventory.recommend(block_deletion.clone());
        }
        let shared = Shared {
            parent_access: [read_parents, block_deletion].concat(),
            parents: ResourceClient::new(self.client, parent).with_timeout(timeout),
            caches: kinds
                .iter()
                .map(KindCache::gate)
                .fold(Gates::new(), Gates::with),
            kinds,
            owner: self.owner,
            controls: self.controls,
            blocked: Arc::default(),
            invalid: self.settings.invalid,
        };
        Children {
            shared: Arc::new(shared),
            dyntype: self.dyntype,
        }
    }

    fn check(&self) -> Result<()> {
        names::owner(&self.owner)?;
        for (position, kind) in self.kinds.iter().enumerate() {
            // Two versions of one kind are the same objects, and each would prune the other's.
            let Endpoint { group, kind, .. } = &kind.endpoint;
            let mut earlier = self.kinds[..position].iter().map(|it| &it.endpoint);
            let parent = Endpoint::of::<P>(&self.dyntype);
            let claim = format!("{kind}.{group} of {parent}");
            let mut inventory = self.settings.inventory.iter();
            let is_claimed = inventory.any(|it| !it.claim(claim.clone()));
            if is_claimed || earlier.any(|it| it.group == *group && it.kind == *kind) {
                let message = format!("invalid children: the kind {kind} is declared twice");
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }

    fn where_parents_are(&self, access: Access) -> Vec<Access> {
        match &self.settings.namespaces {
            Some(namespaces) if !is_cluster_scoped::<P>() => {
                let within = |namespace| access.clone().within(namespace);
                namespaces.iter().map(within).collect()
            }
            _ => vec![access],
        }
    }
}

impl<P: Object> fmt::Debug for ChildrenBuilder<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChildrenBuilder")
            .field("owner", &self.owner)
            .field("kinds", &self.kinds)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
