//! Sets up the children of one kind of parent.

use std::{fmt, sync::Arc};

use super::{Children, Kind, Shared, cache::KindCache};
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
            KindCache::start(kind.clone(), &self.context, self.settings.clone(), &parent)
        };
        let kinds: Vec<KindCache> = self.kinds.iter().map(start).collect();
        let read_parents = self.where_parents_are(parent.access(&["get"]));
        let finalizers = format!("{}/finalizers", parent.resource);
        let block_deletion =
            self.where_parents_are(Access::new(&parent.group, finalizers, ["update"]));
        let permissions = Permissions {
            required: read_parents.clone(),
            // Only clusters with the admission plugin OwnerReferencesPermissionEnforcement ask for it.
            recommended: block_deletion.clone(),
        };
        self.context.declare(&mut Arc::default(), permissions);
        let shared = Shared {
            parent_access: [read_parents, block_deletion].concat(),
            parents: self.settings.client(&self.context, parent, &["get"]),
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
