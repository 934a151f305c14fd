//! Sets up the children of one kind of parent.

use std::{fmt, sync::Arc};

use super::{
    Children, cache::KindCache, former::FormerKinds, kind::Kind, shared::Shared, users::Users,
};
use crate::{
    Access, Context, Error, ReadinessGate, Result,
    cache::{Object, is_cluster_scoped},
    context::Permissions,
    gate::{Controls, Gates},
    internal::{
        client::Endpoint,
        informer::{Settings, Timeouts},
        names,
    },
    write::events::Publisher,
};

/// Sets up [`Children`].
#[must_use = "nothing is watched until start()"]
pub struct ChildrenBuilder<P: Object> {
    context: Context,
    owner: String,
    dyntype: P::DynamicType,
    kinds: Vec<Kind>,
    settings: Settings,
    controls: Controls,
}

impl<P: Object> ChildrenBuilder<P> {
    pub(super) fn new(context: Context, owner: String, dyntype: P::DynamicType) -> Self {
        Self {
            settings: Settings::of(&context),
            controls: Controls::of([context.clone()]),
            context,
            owner,
            dyntype,
            kinds: Vec::new(),
        }
    }

    /// Declares a kind of child. The server need not serve the kind while no parent wants a child of it.
    ///
    /// When a later release of your operator drops a kind, the children of that kind are pruned if the operator may
    /// still list and delete them. Otherwise they are only reported.
    pub fn kind<K: Object<DynamicType = ()>>(self) -> Self {
        self.kind_with(Kind::of::<K>())
    }

    /// Declares a kind that has options, or is known only at run time.
    pub fn kind_with(mut self, kind: Kind) -> Self {
        self.kinds.push(kind);
        self
    }

    /// Watches namespaced children only in these namespaces, so that Roles are enough. The default
    /// is the namespaces of the context.
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.set_namespaces(namespaces);
        self
    }

    /// Sets the timeouts of the caches, and of each request.
    pub fn timeouts(mut self, timeouts: Timeouts) -> Self {
        self.settings.timeouts = timeouts;
        self
    }

    /// Adds a gate, such as [`Leadership`](crate::leadership::Leadership) or a cache. A pass waits a
    /// bounded time for the gate to sync, and checks it again just before every write.
    pub fn gate(mut self, gate: impl ReadinessGate + 'static) -> Self {
        self.controls.add_gate(gate);
        self
    }

    /// Reads everything and reports what would change, but sends no write.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.controls.set_dry_run(dry_run);
        self
    }

    /// Starts a cache for each kind on the current tokio runtime, and returns at once. Bad input
    /// fails the gate and each pass with [`Invalid`](crate::ErrorKind::Invalid).
    pub fn start(mut self) -> Children<P> {
        self.settings.invalid = self.check().err();
        let parent = Endpoint::of::<P>(&self.dyntype);
        let start = |kind: &Kind| {
            KindCache::start(
                kind.clone(),
                &self.context,
                self.settings.clone(),
                &parent,
                &self.owner,
            )
        };
        let kinds: Vec<KindCache> = self.kinds.iter().map(start).collect();
        let read_parents = self.where_parents_are(parent.access(&["get"]));
        let finalizers = format!("{}/finalizers", parent.resource);
        let block_deletion =
            self.where_parents_are(Access::new(&parent.group, finalizers, ["update"]));
        let pods = Endpoint::new("", "v1", "pods", "Pod");
        let mut required = read_parents.clone();
        let has_deployments = self
            .kinds
            .iter()
            .any(|it| it.endpoint.is("apps", "Deployment"));
        let replica_sets =
            has_deployments.then(|| Endpoint::new("apps", "v1", "replicasets", "ReplicaSet"));
        if self.kinds.iter().any(Kind::is_used_by_pods) {
            for users in [&pods].into_iter().chain(&replica_sets) {
                required.extend(
                    users
                        .access(&["list"])
                        .in_each(self.settings.namespaces.as_deref()),
                );
            }
        }
        // Only clusters with the admission plugin OwnerReferencesPermissionEnforcement ask for `block_deletion`.
        let mut recommended = block_deletion.clone();
        recommended.extend(Publisher::access(
            self.settings.namespaces.as_deref(),
            is_cluster_scoped::<P>(),
        ));
        recommended.extend(kinds.iter().flat_map(KindCache::escalation));
        if self.kinds.iter().any(|it| it.endpoint.is("batch", "Job")) {
            recommended.extend(self.where_parents_are(parent.access(&["patch"])));
        }
        let other_access = [&required[..], &recommended].concat();
        self.context.declare(
            &mut Arc::default(),
            Permissions {
                required,
                recommended,
            },
        );

        let shared = Shared {
            parent_access: [read_parents, block_deletion].concat(),
            other_access,
            former: FormerKinds::new(
                &self.owner,
                &parent,
                &self.kinds,
                self.settings.namespaces.clone(),
            ),
            users: Users::new(
                self.settings.client(&self.context, pods, &["list"]),
                replica_sets.map(|it| self.settings.client(&self.context, it, &["list"])),
            ),
            events: Publisher::new(self.owner.as_str().into()),
            hasher: ahash::RandomState::new(),
            is_followed: false.into(),
            parents: self.settings.client(&self.context, parent, &["get"]),
            caches: kinds
                .iter()
                .map(KindCache::gate)
                .fold(Gates::new(), Gates::with),
            kinds,
            owner: self.owner,
            controls: self.controls,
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
            // Two API versions of one kind serve the same objects, so each declaration would prune the other's
            // children.
            let Endpoint { group, kind, .. } = &kind.endpoint;
            let mut earlier = self.kinds[..position].iter().map(|it| &it.endpoint);
            let parent = Endpoint::of::<P>(&self.dyntype);
            let claim = format!("{kind}.{group} of {parent} for {}", self.owner);
            let is_claimed = self.context.inventory().is_some_and(|it| !it.claim(claim));
            if is_claimed || earlier.any(|it| it.group == *group && it.kind == *kind) {
                let message = format!("invalid children: the kind {kind} is declared twice");
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }

    fn where_parents_are(&self, access: Access) -> Vec<Access> {
        access.in_each(
            self.settings
                .namespaces
                .as_deref()
                .filter(|_| !is_cluster_scoped::<P>()),
        )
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
